"""A private PostgreSQL, for the benchmark and the tests. It ends with the thread that starts it."""

import ctypes
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

NOBODY = 65534
PASSWORD = "it's a \\secret"
PR_SET_PDEATHSIG = 1


def find_program(name: str) -> str | None:
    """Debian keeps the servers' programs off an ordinary user's PATH."""
    places = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join([*places, *os.get_exec_path()]))


def start_server(name: str, *arguments: str | Path, **options: Any) -> "subprocess.Popen[bytes]":
    """Not as root, which PostgreSQL and PgBouncer refuse."""
    if os.geteuid() == 0:
        options.update(user=NOBODY, group=NOBODY, extra_groups=[])
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        [find_program(name) or name, *arguments],
        cwd="/",
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGQUIT),
        **options,
    )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


class Postgres:
    """The superuser `admin` is trusted on the Unix socket. Every other login takes a password."""

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="slotbag-postgres-", dir="/dev/shm"))
        self.port = free_port()
        self.log = self.directory / "log"
        self._data = self.directory / "data"
        if os.geteuid() == 0:
            os.chown(self.directory, NOBODY, os.getegid())
            self.directory.chmod(0o750)  # for the connector, which has none of root's capabilities
        options = "--no-sync", "--no-locale", "-EUTF8", "--wal-segsize=1", "-Uadmin", "-Atrust"
        if start_server("initdb", *options, self._data, stdout=subprocess.DEVNULL).wait():
            raise RuntimeError("initdb failed")
        (self._data / "postgresql.conf").write_text(
            f"listen_addresses='127.0.0.1'\nport={self.port}\n"
            f"unix_socket_directories='{self.directory}'\n"
            "fsync=off\nautovacuum=off\njit=off\nshared_buffers=16MB\nmax_wal_size=32MB\n"
            "dynamic_shared_memory_type=mmap\ntimezone='Etc/UTC'\n"
        )
        (self._data / "pg_hba.conf").write_text(
            "local all admin trust\nlocal all all scram-sha-256\n"
            "host all all 127.0.0.1/32 scram-sha-256\n"
        )
        self.start()

    def start(self) -> None:
        with self.log.open("w") as log:
            self._process = start_server("postgres", "-D", self._data, stderr=log)
        deadline = time.monotonic() + 60
        while "is ready to accept" not in self.log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"postgres did not start: {self.log.read_text()}")
            time.sleep(0.005)

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def remove(self) -> None:
        self.stop()
        shutil.rmtree(self.directory)

    @property
    def admin(self) -> str:
        return f"host={self.directory} port={self.port} user=admin dbname=postgres"
