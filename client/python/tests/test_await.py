import asyncio
import inspect
import os

import pytest
from support import DEADLINE, is_exhausted

import slotbag


async def pending(awaitable):
    task = asyncio.create_task(awaitable)
    await asyncio.sleep(0)
    assert not task.done()
    return task


def test_each_form_waits_without_blocking_the_loop():
    pool = slotbag.Pool("two", slots=2, size=8, queues="ready")

    async def main():
        receiving = await pending(pool.recv_async("ready", DEADLINE))
        both = await pool.borrow_many_async(2)
        borrowing = await pending(pool.borrow_async(DEADLINE))
        both[0].release()
        with await borrowing as lease:
            lease.data[:] = b"12345678"
            lease.send("ready", 3)
        gathering = await pending(pool.borrow_many_async(2, DEADLINE))
        both[1].release()
        with await receiving as lease:
            assert lease.data == b"123"
        with await gathering as leases:
            assert sorted(lease.index for lease in leases) == [0, 1]

    asyncio.run(main())


def test_errors_are_those_of_the_blocking_forms(pool):
    async def main():
        with pool.borrow():
            for timeout in 0, 0.01:
                with pytest.raises(TimeoutError, match="1 of 1 slots held"):
                    await pool.borrow_async(timeout)
        for mistake in pool.borrow_async(-1), pool.borrow_many_async(2), pool.recv_async("third"):
            with pytest.raises(ValueError):
                await mistake
        receiving = await pending(pool.recv_async("first", DEADLINE))
        slotbag.destroy("one", force=True)
        with pytest.raises(OSError, match="destroyed"):
            await receiving

    asyncio.run(main())


def test_a_cancel_that_meets_a_hand_off_loses_nothing(pool):
    async def race(wait, hand_over, turns):
        lease = pool.borrow(DEADLINE)
        first, second = await pending(wait()), await pending(wait())
        hand_over(lease)
        for _ in range(turns):
            await asyncio.sleep(0)
        if first.done() or second.done():
            first, second = sorted([first, second], key=asyncio.Task.done)
        first.cancel()
        with pytest.raises(asyncio.CancelledError):
            await first
        (await second).release()

    async def main():
        descriptors = len(os.listdir("/proc/self/fd"))
        for turns in range(40):
            await race(lambda: pool.borrow_async(DEADLINE), slotbag.Lease.release, turns)
            await race(lambda: pool.recv_async("first", DEADLINE), lambda x: x.send("first"), turns)
        assert len(os.listdir("/proc/self/fd")) <= descriptors

    asyncio.run(main())
    assert not is_exhausted(pool)
    assert pool.status()["waiters"] == []


def test_async_with_ends_the_leases_as_with_does(pool):
    async def main():
        async with pool.borrow_many_async(1) as (lease,):
            assert is_exhausted(pool)
        async with pool.borrow_async(DEADLINE) as lease:
            lease.send("first", 3)
        with pytest.raises(KeyError):
            async with pool.recv_async("first") as lease:
                raise KeyError
        async with pool.recv_async("first", DEADLINE) as lease:
            assert lease.redelivered and len(lease.data) == 3
            with pytest.raises(TimeoutError):
                async with pool.borrow_async(0.001):
                    pytest.fail("the block ran without a lease")
        assert not is_exhausted(pool)

    asyncio.run(main())


def test_an_awaited_call_is_a_coroutine_to_asyncio(pool):
    async def main():
        with pool.borrow():
            task = await pending(pool.borrow_async())
            assert "running at" in repr(task) and task.get_stack()
            assert inspect.getcoroutinestate(task.get_coro()) == inspect.CORO_SUSPENDED
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pool.recv_async("first"), 0.001)
        (await task).release()
        (await asyncio.wait_for(pool.borrow_async(), DEADLINE)).release()
        (await asyncio.gather(pool.borrow_many_async(1)))[0][0].release()

    asyncio.run(main())
    asyncio.run(pool.borrow_async()).release()
    pool.borrow_async().close()
    with pytest.warns(RuntimeWarning, match="never awaited"):
        pool.borrow_async()
