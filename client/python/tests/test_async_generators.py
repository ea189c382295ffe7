"""How a message ends when its lease reaches the work through an asynchronous generator."""

import asyncio
import contextlib
import functools
import gc

import pytest
from message_support import drain, send
from support import DEADLINE

import slotbag


@pytest.fixture
def pool(run_dir):
    with slotbag.Pool("ends", slots=3, size=8, queues="q", redeliver=1) as opened:
        yield opened


async def by_block(pool, work):
    async with pool.recv_async("q"):
        await work()
        yield


async def by_loop(pool, work):
    async for _ in pool.messages("q"):
        await work()
        yield


@pytest.mark.parametrize("frames", [by_block, by_loop])
def test_leaving_one_early_is_a_normal_end_although_the_loop_cancels_its_closing(pool, frames):
    async def main(passes):
        async for _ in frames(pool, lambda: asyncio.sleep(0)):
            break
        for _ in range(passes):
            await asyncio.sleep(0)

    for passes in range(3):
        send(pool, 1)
        asyncio.run(main(passes))
        assert (drain(pool), pool.counts().held) == ([], 0)


@pytest.mark.parametrize("frames", [by_block, by_loop])
@pytest.mark.parametrize("work", [asyncio.Future, lambda: asyncio.sleep(0)])
def test_one_that_is_cancelled_at_its_work_has_failed(pool, frames, work):
    async def main():
        async with asyncio.timeout(0):
            await anext(frames(pool, work))

    send(pool, 1)
    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert drain(pool) == [(1, True)]


async def around_loop(pool):
    async for lease in pool.messages("q"):
        yield lease


async def around_plain_loop(pool):
    for lease in pool.messages("q"):
        yield lease


async def around_block(pool):
    while True:
        async with pool.recv_async("q") as lease:
            yield lease


async def around_helper(pool):
    async def receive():
        return await pool.recv_async("q")

    with await receive() as lease:
        yield lease


async def around_blocking_call(pool):
    with await asyncio.to_thread(pool.recv, "q") as lease:
        yield lease


async def around_batch(pool):
    with slotbag.Leases() as batch:
        batch.append(pool.recv("q"))
        yield batch[0]


async def around_plain_generator(pool):
    for lease in (each for each in pool.messages("q")):
        yield lease


async def in_two_stages(pool):
    try:
        async for lease in around_loop(pool):
            yield lease
    finally:
        pool.counts()


def as_expression(pool):
    return (lease async for lease in pool.messages("q"))


async def in_loop(leases, work):
    async for lease in leases():
        await work(lease)
        break


async def in_guarded_loop(leases, work):
    async for lease in leases():
        try:
            async with contextlib.nullcontext():
                return await work(lease)
        except OSError:
            pass


async def from_variable(leases, work):
    kept = leases()
    await work(await anext(kept))


async def in_later_stage(leases, work):
    async def stage():
        async for lease in leases():
            yield await work(lease)

    async for _ in stage():
        break


async def closed_by_block(leases, work):
    async with contextlib.aclosing(leases()) as kept:
        await work(await anext(kept))


async def closed_finally(leases, work):
    kept = leases()
    try:
        await work(await anext(kept))
    finally:
        await kept.aclose()


async def closed_after_an_older_exception(leases, work):
    try:
        raise KeyError
    except KeyError:
        await closed_by_block(leases, work)


async def succeed(lease):
    await asyncio.sleep(0)
    return lease.data[0]


async def fail(lease):
    return await succeed(lease) / 0


async def be_cancelled(lease):
    asyncio.current_task().cancel()
    await asyncio.Future()


async def run_on(steps, passes):
    """The loop closes a dropped generator in a task, which may or may not get to run."""
    with contextlib.suppress(ZeroDivisionError, asyncio.CancelledError):
        await steps
    for _ in range(passes):
        await asyncio.sleep(0)


@pytest.mark.parametrize("wrapper", [around_loop, around_plain_loop, around_block, around_helper,
                                     around_blocking_call, around_batch, around_plain_generator,
                                     in_two_stages, as_expression])
@pytest.mark.parametrize("consume", [in_loop, in_guarded_loop, from_variable, in_later_stage,
                                     closed_by_block, closed_finally,
                                     closed_after_an_older_exception])
@pytest.mark.parametrize("work", [succeed, fail, be_cancelled])
def test_a_failure_is_told_from_an_early_end(pool, wrapper, consume, work):
    left = [] if work is succeed else [(1, True)]
    steps = functools.partial(consume, functools.partial(wrapper, pool), work)
    for passes in 0, 1, 2, 9:
        send(pool, 1)
        asyncio.run(run_on(steps(), passes))
        if wrapper is as_expression:
            gc.collect()  # in Python 3.12, the task that was to close it keeps its iterator
        assert (passes, drain(pool), pool.counts().held) == (passes, left, 0)

    send(pool, 1)
    with contextlib.suppress(ZeroDivisionError, asyncio.CancelledError):
        asyncio.run(steps())
    if wrapper is as_expression:
        gc.collect()
    assert (drain(pool), pool.counts().held) == (left, 0)


def test_a_generator_that_took_an_earlier_message_has_no_say(pool):
    async def first_of(leases):
        yield await anext(leases)

    async def main():
        async with contextlib.aclosing(around_loop(pool)) as leases:
            async for header in first_of(leases):
                await succeed(header)
            await fail(await anext(leases))

    send(pool, 1, 2)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())
    assert drain(pool) == [(2, True)]


@pytest.mark.parametrize("work, left", [(succeed, []), (fail, [(1, True)])])
def test_a_generator_may_be_read_with_a_timeout(pool, work, left):
    async def main():
        leases = around_loop(pool)
        await work(await asyncio.wait_for(anext(leases), DEADLINE))

    send(pool, 1)
    asyncio.run(run_on(main(), 9))
    assert drain(pool) == left
