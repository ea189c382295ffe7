"""An exception from a signal handler, at any moment, leaves no slot held."""

import asyncio
import contextlib

import pytest
from support import interrupt

import slotbag


def finish(coroutine):
    """Runs one that never waits. An event loop does not itself survive such exceptions."""
    try:
        coroutine.send(None)
    except StopIteration:
        return
    raise AssertionError("it waited")


def borrow(pool):
    with pool.borrow() as lease:
        assert lease.index < 3


def borrow_many(pool):
    with pool.borrow_many(3) as leases:
        assert len(leases) == 3


async def borrow_async(pool):
    with await pool.borrow_async() as lease, await pool.borrow_many_async(2) as leases:
        assert lease not in leases


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    "work", [borrow, borrow_many, lambda pool: finish(borrow_async(pool))]
)
def test_an_interrupted_borrow_holds_nothing(work):
    pool = slotbag.Pool("three", slots=3, size=8)

    def check():
        with pool.borrow_many(3, timeout=0) as leases:
            assert len(leases) == 3

    interrupt(lambda: work(pool), 1000, check)


@pytest.mark.parametrize("where", ["add_reader", "remove_reader"])
def test_an_exception_beside_an_awaited_grant_holds_nothing(pool, where):
    async def main():
        loop = asyncio.get_running_loop()
        real = getattr(loop, where)

        def fail(*arguments):
            real(*arguments)
            raise KeyError

        with pool.borrow():
            setattr(loop, where, fail)
            waiting = asyncio.create_task(pool.borrow_async())
            await asyncio.sleep(0)
        with contextlib.suppress(KeyError):
            await waiting
        delattr(loop, where)
        return waiting.exception()

    kept = asyncio.run(main())
    assert isinstance(kept, KeyError) and pool.status()["waiters"] == []
    pool.borrow(timeout=0).release()
