"""Any number of tasks or greenlets wait on one thread, and one descriptor for each loop."""

import asyncio
import os
import sys
import threading

import pytest
from support import DEADLINE, output_of, run_python, wait_for_waiters

import slotbag

QUEUES = [f"q{number}" for number in range(30)]


def run(main):
    asyncio.run(main, debug=False)  # which would record a stack for each task


def count(directory):
    return len(os.listdir(f"/proc/self/{directory}"))


async def started(waits):
    tasks = [asyncio.create_task(wait) for wait in waits]
    await asyncio.sleep(0)
    return tasks


async def use(wait):
    with await wait:
        pass


def test_thousands_of_tasks_share_a_thread_and_a_descriptor():
    pool = slotbag.Pool("many", slots=2, size=8, queues=QUEUES)

    async def main():
        held = pool.borrow_many(2)
        threads, descriptors = count("task"), count("fd")
        tasks = await started([
            *(use(pool.recv_async(queue)) for queue in QUEUES for _ in range(100)),
            *(use(pool.borrow_async()) for _ in range(500)),
            *(use(pool.borrow_many_async(2)) for _ in range(500)),
        ])
        assert count("task") <= threads + 1 and count("fd") <= descriptors + 1
        for lease in held:
            lease.release()
        async with asyncio.timeout(DEADLINE):
            for queue in QUEUES * 100:
                (await pool.borrow_async()).send(queue)
            await asyncio.gather(*tasks)
        assert count("fd") <= descriptors

    run(main())
    assert pool.status()["waiters"] == []


def test_more_tasks_than_a_line_holds_keep_their_places_and_leave_room(start):
    pool = slotbag.Pool("one", slots=1, fair="strict")
    program = "import slotbag; slotbag.Pool('one').borrow()"

    async def main():
        with pool.borrow():
            *ahead, last = await started(pool.borrow_async() for _ in range(5000))
            before = len(pool.status()["waiters"])
            behind = start(sys.executable, "-c", program)
            wait_for_waiters(pool, before + 1)
            for task in ahead:
                task.cancel()
            await asyncio.wait(ahead)
            assert [each["pid"] for each in pool.status()["waiters"]] == [os.getpid(), behind.pid]
        (await asyncio.wait_for(last, DEADLINE)).release()

    run(main())


def test_every_task_hears_that_the_pool_was_destroyed(pool):
    async def main():
        tasks = await started(pool.recv_async("first", DEADLINE) for _ in range(1100))
        slotbag.destroy("one", force=True)
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        assert all("destroyed" in str(error) for error in errors)

    run(main())


def test_max_waiters_counts_each_task():
    pool = slotbag.Pool("one", slots=1, max_waiters=100)

    async def main():
        with pool.borrow():
            tasks = await started(use(pool.borrow_async(DEADLINE)) for _ in range(100))
            with pytest.raises(OSError, match="100 waiters, which is the limit"):
                await pool.borrow_async(DEADLINE)
        await asyncio.gather(*tasks)

    run(main())


def test_a_blocked_loop_holds_up_no_other_loop_of_its_process(pool):
    served = threading.Event()

    async def other_loop():
        await use(pool.borrow_async(DEADLINE))
        served.set()

    async def blocked_loop():
        with pool.borrow():
            tasks = await started(use(pool.borrow_async()) for _ in range(1000))
            other = threading.Thread(target=asyncio.run, args=[other_loop()])
            other.start()
            wait_for_waiters(pool, 1001)
        assert served.wait(DEADLINE)
        other.join()
        await asyncio.wait_for(asyncio.gather(*tasks), DEADLINE)

    run(blocked_loop())


def test_greenlets_share_them_too_and_a_forked_child_leaves_them_alone(pool):
    program = """if True:
        import gevent, os, slotbag
        pool = slotbag.Pool("one")
        def count():
            return [len(os.listdir(f"/proc/self/{each}")) for each in ("task", "fd")]
        def use(wait):
            try:
                wait().release()
            except OSError as error:
                return error
        gevent.idle()
        held, before = pool.borrow(), count()
        greenlets = [gevent.spawn(use, pool.borrow) for _ in range(2000)]
        gevent.idle()
        print(*(now - then for now, then in zip(count(), before)), flush=True)
        if not (child := gevent.os.fork_gevent()):
            pool.borrow().release()
            os._exit(0)
        held.release()
        print(set(each.get() for each in greenlets), os.waitpid(child, 0)[1])"""
    done = run_python("-c", "import gevent.os\n" + program)
    assert output_of(done) == "1 1\n{None} 0\n"


def test_a_fork_just_after_a_wait_finds_no_thread_to_warn_of(pool):
    program = """if True:
        import asyncio, os, slotbag
        def runs(thread):
            try:
                with open(f"/proc/self/task/{thread}/stat") as stat:
                    return not int(stat.read().rpartition(")")[2].split()[6]) & 4  # PF_EXITING
            except OSError:
                return False
        async def main():
            asyncio.get_running_loop().call_soon(pool.borrow().release)
            (await pool.borrow_async()).release()
        pool = slotbag.Pool("one")
        asyncio.run(main())
        if not os.fork():
            os._exit(0)
        print(sum(map(runs, os.listdir("/proc/self/task"))))"""
    assert output_of(run_python("-c", program)) == "1\n"
