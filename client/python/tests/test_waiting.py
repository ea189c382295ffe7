import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DEADLINE, output_of, run_python, wait_for_waiters

import slotbag


def test_a_wait_lets_other_threads_run_and_survives_close(pool):
    other = slotbag.Pool("one")
    with ThreadPoolExecutor() as threads:
        with pool.borrow():
            waiting = threads.submit(other.borrow, DEADLINE)
            wait_for_waiters(pool, 1)
            other.close()
        with waiting.result() as lease:
            assert len(lease.data) == 64


def test_threads_never_share_a_slot(pool):
    def count(_):
        for _ in range(2000):
            with pool.borrow(DEADLINE) as lease:
                lease.data.cast("q")[0] += 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(4)))
    with pool.borrow() as lease:
        assert lease.data.cast("q")[0] == 8000


def start_waiter(start, pool, call):
    program = f"""
import signal, slotbag
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))
pool = slotbag.Pool({pool.name!r})
try:
    lease = pool.{call}
    print("served", flush=True)
except KeyboardInterrupt:
    print("interrupted", flush=True)
signal.pause()
"""
    waiter = start(sys.executable, "-c", program, stdout=subprocess.PIPE, text=True)
    wait_for_waiters(pool, 1)
    return waiter


@pytest.mark.parametrize("call", ["borrow()", "borrow_many(1)", "recv('first')"])
def test_ctrl_c_ends_a_wait(pool, start, call):
    with pool.borrow():
        waiter = start_waiter(start, pool, call)
        waiter.send_signal(signal.SIGINT)
        assert waiter.stdout.readline() == "interrupted\n"
        assert pool.status()["waiters"] == []


def test_a_handled_signal_keeps_the_place_in_line(pool, start):
    with pool.borrow():
        waiter = start_waiter(start, pool, "borrow()")
        waiter.send_signal(signal.SIGUSR1)
        assert waiter.stdout.readline() == "handled\n"
    assert waiter.stdout.readline() == "served\n"
    assert pool.status()["waits"] == 1


def test_a_handles_waits_can_be_ended(pool):
    under_gevent = """if True:
        import gevent, slotbag
        pool = slotbag.Pool("one")
        def wait():
            try:
                pool.borrow()
            except TimeoutError:
                print("ended")
        waiter = gevent.spawn(wait)
        gevent.sleep(0)
        slotbag._waiting.end_waits(pool)
        waiter.get()"""

    async def in_loop():
        waiter = asyncio.create_task(pool.borrow_async())
        await asyncio.sleep(0)
        slotbag._waiting.end_waits(pool)
        await asyncio.wait([waiter], timeout=DEADLINE)
        return waiter.exception()

    with ThreadPoolExecutor() as threads, pool.borrow():
        assert output_of(run_python("-c", under_gevent)) == "ended\n"
        in_thread = threads.submit(pool.borrow)
        wait_for_waiters(pool, 1)
        assert isinstance(asyncio.run(in_loop()), TimeoutError)
        assert isinstance(in_thread.exception(DEADLINE), TimeoutError)
