"""What check-wheel runs, in a root with nothing but Python and the installed wheel."""

import importlib.metadata
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import slotbag


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr


def programs():
    return {path.read_text().strip() for path in Path("/proc").glob("*/comm")}


def produce(pool):
    with pool.borrow() as lease:
        lease.data[:5] = b"hello"
        lease.send("ready", 5)


def failure_of(name, **settings):
    try:
        slotbag.Pool(name, slots=1, **settings).borrow(30)
    except OSError as error:
        return str(error)
    sys.exit(f"the pool {name} works without its libraries")


assert not os.path.exists("/bin/sh")
frames = slotbag.Pool("frames", slots=2, size=4096, queues="ready")
multiprocessing.get_context("fork").Process(target=produce, args=[frames]).start()
with frames.recv("ready", 30) as lease:
    assert lease.data == b"hello"

assert Path("/venv/bin/slotbag").read_bytes().startswith(b"\x7fELF")
assert "frames" in output_of("slotbag", "status")
subprocess.run(["slotbag", "create", "gpus", "--values", "7"], check=True, capture_output=True)
job = "import os; print(os.environ['SLOTBAG_VALUE'])"
assert output_of("slotbag", "run", "gpus", "--", "python", "-c", job) == "7\n"
for command in ["slotbagd"], ["slotbag", "top"], ["slotbag", "trace"]:
    assert "usage" in output_of(*command, "--help").lower()

with socket.create_server("/tmp/server", family=socket.AF_UNIX) as server:
    with slotbag.Pool("lines", slots=1, connect="unix:/tmp/server").borrow(30) as lease:
        os.write(lease.fileno(), b"ping")
        assert server.accept()[0].recv(4) == b"ping"
        assert "slotbag-sockets" in programs()

# Only these need more, and each says what.
assert "libpq5" in failure_of("database", connect="postgresql:///shop?host=/tmp", fail_fast=True)
assert "libcurl4" in failure_of("seats", cluster="etcd://127.0.0.1:1")
assert "libmicrohttpd12" in output_of("slotbagd", "--dir", "/tmp/other", "--metrics=0")

notices = {file.name for file in importlib.metadata.files("slotbag") if "dist-info" in str(file)}
for library in "libbpf", "libc6", "libelf", "libjansson", "liburing", "zlib1g":
    assert f"{library}-dev" in notices
assert {"LICENSE", "LGPL-2.1", "LGPL-3"} <= notices
