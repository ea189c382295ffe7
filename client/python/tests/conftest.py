import faulthandler
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import DEADLINE

import slotbag
from slotbag._programs import find_command

pytest_plugins = ["redis_fixtures"]


@pytest.fixture(autouse=True)
def run_dir(monkeypatch):
    """A daemon's directory for this test alone."""
    faulthandler.dump_traceback_later(10 * DEADLINE, exit=True, file=sys.__stderr__)
    with tempfile.TemporaryDirectory(prefix="slotbag-", dir="/dev/shm") as directory:
        monkeypatch.setenv("SLOTBAG_DIR", directory)
        monkeypatch.setenv("SLOTBAG_BPF", "off")
        monkeypatch.delenv("SLOTBAGD", raising=False)
        yield Path(directory)
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
        subprocess.run([find_command(), "shutdown"], env={"SLOTBAG_DIR": directory}, check=True)
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def pool(run_dir):
    """One buffer, so that every holder has the same bytes."""
    with slotbag.Pool("one", slots=1, size=64, queues="first,second") as opened:
        yield opened


@pytest.fixture
def start(run_dir):
    """Starts a program, which is killed after the test."""
    started = []

    def start_program(*command, **options):
        started.append(subprocess.Popen(command, **options))
        return started[-1]

    yield start_program
    for process in started:
        with process:
            process.kill()
