import subprocess
import sys
import time
from pathlib import Path

DEADLINE = 60  # for what should happen at once
SOURCE = Path(__file__).resolve().parents[1]


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the deadline passed"
        time.sleep(0.005)
    return result


def wait_for_waiters(pool, count):
    wait_until(lambda: len(pool.status()["waiters"]) == count)


def is_exhausted(pool):
    try:
        pool.borrow(timeout=0).release()
    except TimeoutError:
        return True
    return False


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=600, **options
    )


def output_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
