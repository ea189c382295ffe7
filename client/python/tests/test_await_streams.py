"""Streams and bounded queues, under asyncio and gevent."""

import asyncio
from datetime import timedelta

import pytest
from support import DEADLINE, is_exhausted, output_of, run_python

import slotbag


@pytest.fixture
def bounded():
    with slotbag.Pool("bounded", slots=32, size=8, queues="narrow,wide", max_depth="narrow:1") as p:
        yield p


def run(main):
    return asyncio.run(asyncio.wait_for(main, DEADLINE), debug=False)


async def pending(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    assert not task.done()
    return task


async def headers(pool, queue):
    return [lease.header[0] async for lease in pool.messages(queue)]


@pytest.mark.parametrize("fair", ["strict", "eventual"])
def test_senders_wait_for_room_and_receivers_for_the_end(bounded, fair):
    bounded.set(fair=fair)

    async def send(number):
        lease = await bounded.borrow_async()
        await lease.send_async(["wide", "narrow"], 3, header=bytes([number]))

    async def main():
        senders = await pending(asyncio.wait([asyncio.create_task(send(n)) for n in range(100)]))
        assert bounded.depth("narrow") == bounded.depth("wide") == 1
        receivers = asyncio.gather(*(headers(bounded, q) for q in ("narrow", "wide", "wide")))
        await senders
        bounded.finish("narrow")
        bounded.finish("wide")
        return await receivers

    narrow, wide, also_wide = run(main())
    assert sorted(narrow) == sorted(wide + also_wide) == list(range(100))
    with bounded.borrow_many(32, DEADLINE):
        assert bounded.status()["waiters"] == []


def test_a_send_that_gives_up_leaves_the_lease_held(bounded):
    async def main():
        await bounded.borrow().send_async("narrow")
        with bounded.borrow() as lease:
            lease.data[0] = 7
            for timeout in 0, 0.01:
                with pytest.raises(TimeoutError, match="narrow"):
                    await lease.send_async("narrow", timeout=timeout)
            for mistake in lease.send_async("narrow", timeout=-1), lease.send_async("none"):
                with pytest.raises(ValueError):
                    await mistake
            cancelled = await pending(lease.send_async("narrow"))
            refused = await pending(lease.send_async("narrow"))
            cancelled.cancel()
            bounded.finish("narrow")
            with pytest.raises(BrokenPipeError):
                await refused
            assert cancelled.cancelled() and lease.data[0] == 7
        assert bounded.status()["waiters"] == [] and bounded.depth("narrow") == 1

    run(main())


def test_a_stream_does_not_end_while_another_task_may_fail(pool):
    async def fail():
        async for _ in pool.messages("first"):
            await go.wait()
            raise KeyError

    async def main():
        pool.borrow().send("first", header=b"x")
        pool.finish("first")
        failing = await pending(fail())
        other = await pending(headers(pool, "first"))
        go.set()
        with pytest.raises(KeyError):
            await failing
        assert await other == list(b"x")

    go = asyncio.Event()
    run(main())
    assert not is_exhausted(pool)


def test_a_cancelled_loop_puts_its_message_back_and_one_that_breaks_does_not(pool):
    async def hold():
        async for _ in pool.messages("first"):
            await asyncio.Event().wait()

    async def main():
        pool.borrow().send("first")
        holding = await pending(hold())
        holding.cancel()
        await asyncio.wait([holding])
        async for _ in pool.messages("first"):
            break
        assert not is_exhausted(pool)
        with pytest.raises(TimeoutError):
            await anext(pool.messages("first", 0.01))
        waiting = await pending(pool.recv_async("first"))
        pool.finish("first")
        with pytest.raises(EOFError):
            await waiting

    run(main())


def test_greenlets_wait_for_room_and_for_the_end(bounded):
    program = """if True:
        import gevent, slotbag
        pool = slotbag.Pool("bounded")
        def send(number):
            pool.borrow().send("narrow", header=bytes([number]))
        def receive():
            return [lease.header[0] for lease in pool.messages("narrow")]
        gevent.idle()
        send(0)
        with pool.borrow() as lease:
            try:
                lease.send("narrow", timeout=0.01)
            except TimeoutError:
                print("full")
        senders = [gevent.spawn(send, number) for number in range(1, 100)]
        receivers = [gevent.spawn(receive) for _ in range(3)]
        gevent.joinall(senders, raise_error=True)
        pool.finish("narrow")
        print(sorted(sum((each.get() for each in receivers), [])) == list(range(100)))"""
    assert output_of(run_python("-c", program)) == "full\nTrue\n"


def test_a_wait_times_out_as_usual_after_its_pool_was_closed(pool):
    async def main():
        waiting = await pending(pool.recv_async("first", 0.01))
        pool.close()
        with pytest.raises(TimeoutError, match="closed"):
            await waiting

    run(main())
    program = """if True:
        import gevent, slotbag
        pool = slotbag.Pool("one")
        gevent.spawn(pool.close)
        try:
            pool.recv("first", 0.01)
        except TimeoutError:
            print(pool.closed)"""
    assert output_of(run_python("-c", program)) == "True\n"


def test_a_timeout_may_be_a_timedelta(bounded):
    short = timedelta(milliseconds=2)

    async def main():
        bounded.borrow(short).send("narrow", timeout=short)
        with pytest.raises(TimeoutError, match="after 2 ms"):
            bounded.recv("wide", short)
        with pytest.raises(ValueError, match="timeout is"):
            bounded.borrow(-short)
        async with bounded.borrow_async(short) as lease:
            sending = lease.send_async("narrow", timeout=short)
            for wait in sending, anext(bounded.messages("wide", short)):
                with pytest.raises(TimeoutError):
                    await wait

    run(main())


def test_a_plain_with_block_says_that_it_must_be_async(pool):
    with pytest.raises(TypeError, match="async with"), pool.borrow_async():
        pass
