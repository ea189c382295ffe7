import random
import signal
import subprocess
import sys
import time
import warnings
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


class Interruption(BaseException):
    pass


def interrupt(work, times, after_each=lambda: None):
    """Calls `work` until a timer's handler has raised in it `times` times, once in a call at most.

    The exceptions are kept, and with them every variable that their tracebacks reach.
    """
    caught = []
    armed = False

    def handle(*_):
        nonlocal armed
        if armed:
            armed = False
            raise Interruption

    def report(unraisable):
        if unraisable.exc_type is not Interruption:  # which may land in any object's finalizer
            previous_hook(unraisable)

    previous_hook, sys.unraisablehook = sys.unraisablehook, report
    previous = signal.signal(signal.SIGALRM, handle)
    deadline = time.monotonic() + DEADLINE
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)  # of leases that were dropped
            while len(caught) < times:
                assert time.monotonic() < deadline, "the deadline passed"
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4), 1e-4)
                try:
                    armed = True
                    for _ in range(1000):
                        work()
                    armed = False
                except Interruption as error:
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    caught.append(error)
                    after_each()
                finally:
                    armed = False
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        sys.unraisablehook = previous_hook
        caught.clear()  # now, and not in a later test
