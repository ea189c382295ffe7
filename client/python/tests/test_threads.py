"""Threads that share a pool, a lease and its views. These matter most where there is no GIL."""

import asyncio
import contextlib
import os
import pickle
import queue
import random
import sys
import sysconfig
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DEADLINE, is_exhausted, output_of, run_python, wait_for_waiters, wait_until

import slotbag

THREADS = 6
SECONDS = float(os.environ.get("STRESS_SECONDS", 0.4))
SIZE = 8192
QUEUES = "q", "r", "q.dead", "r.dead"  # a message whose leases are dropped ends in the last two


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def stress(*steps):
    """Has each thread take steps at random. Each kind of step must have been taken."""
    end = time.monotonic() + SECONDS
    untried = set(steps)

    def take_steps():
        while untried or time.monotonic() < end:
            step = random.choice(steps)
            untried.discard(step)
            step()

    with ThreadPoolExecutor(THREADS) as executor:
        for thread in [executor.submit(take_steps) for _ in range(THREADS)]:
            thread.result(DEADLINE + SECONDS)


def if_held(step):
    def attempt():
        try:
            step()
        except TimeoutError:
            pass
        except ValueError as error:
            assert any(words in str(error) for words in ("ended", "handed over", "is closed"))

    return attempt


def assert_all_free(pool):
    with pool.borrow_many(pool.counts().slots, DEADLINE):
        assert pool.counts().reclaimed == 0


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="there is always a GIL")
def test_importing_leaves_the_gil_off():
    assert output_of(run_python("-c", "import slotbag, sys; print(sys._is_gil_enabled())")) == (
        "False\n"
    )


def test_a_buffer_has_one_holder_and_old_views_keep_their_bytes():
    pool = slotbag.Pool("p", slots=3, size=SIZE, queues="q")
    kept = queue.SimpleQueue()

    def fill():
        mark = random.randbytes(8) * (SIZE // 8)
        with pool.borrow(DEADLINE) as lease:
            view = lease.data
            view[:] = mark
            os.sched_yield()
            assert lease.data == mark
        if kept.qsize() < 8:
            kept.put((view, mark))

    def check_kept():
        with contextlib.suppress(queue.Empty):
            view, mark = kept.get_nowait()
            assert bytes(view) == mark

    def pass_on():
        pool.borrow(DEADLINE).send("q", 1)
        pool.recv("q", DEADLINE).release()

    stress(fill, fill, check_kept, pass_on)
    assert_all_free(pool)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # of the leases that are replaced
def test_any_thread_may_use_or_end_a_lease_while_others_do():
    pool = slotbag.Pool("p", slots=4, size=SIZE, queues="q,r")
    shared = [pool.borrow()]
    views = [shared[0].data] * 4
    names = ["q"]

    def replace():
        shared[0] = pool.borrow(0.001)

    def receive():
        shared[0] = pool.recv(random.choice("qr"), 0)

    def view():
        views[random.randrange(4)] = shared[0].buffer

    def write():
        random.choice(views)[-8:] = b"12345678"

    def leave_block():
        with shared[0] as lease:
            assert lease.header in (b"", b"header") and "Lease" in repr(lease)

    def rename():
        names[0] = random.choice([b"q", b"r"]).decode()

    def hand_over():
        shared[0] = pickle.loads(pickle.dumps(shared[0]))

    def unpickle_if_unclaimed():
        with contextlib.suppress(OSError):  # a release() came first
            hand_over()

    def purge():
        pool.purge(random.choice(QUEUES))

    def send():
        shared[0].send(names, header=b"header")

    ends = lambda: shared[0].release(), lambda: shared[0].discard(), leave_block, send  # noqa: E731
    others = replace, replace, receive, view, view, write, rename, unpickle_if_unclaimed, purge
    stress(*map(if_held, ends + others))
    shared.clear()
    views.clear()
    for name in QUEUES:
        pool.purge(name)
    assert_all_free(pool)


def test_a_pool_may_be_closed_under_its_users():
    pool = slotbag.Pool("p", slots=2, size=SIZE, queues="q")
    shared = [slotbag.Pool("p")]

    def use():
        with shared[0].borrow(DEADLINE) as lease:
            view = lease.data
        view[0] = 1

    def use_in_a_loop():
        async def borrow():
            async with shared[0].borrow_async(DEADLINE):
                await asyncio.sleep(0)

        asyncio.run(borrow())

    def reopen():
        shared[0].close()
        shared[0] = slotbag.Pool("p")

    def ask():
        assert shared[0].counts().slots == 2 and shared[0].depth("q") == 0
        shared[0].reopen(["q"])

    stress(*map(if_held, [use, use, use, use_in_a_loop, reopen, ask, ask]))
    assert_all_free(pool)


def test_a_dropped_lease_ends_though_the_thread_that_made_it_sleeps(pool):
    pickled = pickle.dumps(pool.borrow())
    results, done = queue.SimpleQueue(), threading.Event()

    def unpickle():
        results.put(pickle.loads(pickled))
        done.wait()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(unpickle)
        try:
            wait_until(lambda: done._cond._waiters)
            results.get()
            assert not is_exhausted(pool)
        finally:
            done.set()


def test_a_waiter_gets_the_slot_of_a_list_that_it_made_and_another_dropped(pool):
    lists = [[pickle.loads(pickle.dumps(pool.borrow()))]]

    def drop():
        wait_for_waiters(pool, 1)
        lists.clear()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(drop)
        pool.borrow(DEADLINE / 4).release()


def test_a_child_forked_beside_busy_threads_can_borrow():
    pool = slotbag.Pool("p", slots=2 * THREADS, size=SIZE)
    forking = threading.Lock()

    def use():
        for _ in range(100):
            with pool.borrow(DEADLINE) as lease:
                lease.data[0] = 1

    def fork():
        if not forking.acquire(blocking=False):
            return
        if not (child := os.fork()):
            try:
                use()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        forking.release()

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of such a fork
        stress(use, use, fork)


def test_a_program_exits_beside_busy_threads(pool):
    program = """if True:
        import slotbag, threading
        pool = slotbag.Pool("many", slots=8, size=64)
        busy = threading.Barrier(7)
        def use():
            busy.wait()
            while True:
                with pool.borrow() as lease:
                    lease.data[0] = 1
        for _ in range(6):
            threading.Thread(target=use, daemon=True).start()
        other = slotbag.Pool("one")
        busy.wait()
    """
    output_of(run_python("-c", program))
