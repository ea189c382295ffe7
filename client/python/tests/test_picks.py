import asyncio
import itertools

import pytest
from support import DEADLINE

import slotbag


@pytest.fixture
def gpus():
    with slotbag.Pool("gpus", values="0-3") as pool:
        yield pool


def test_a_borrow_gets_a_value_that_it_picks(gpus):
    with gpus.borrow(pick=3) as last, gpus.borrow_many(2, pick=iter(["1", 2, 3])) as both:
        assert last.value == "3"
        assert sorted(lease.value for lease in both) == ["1", "2"]
        with pytest.raises(TimeoutError, match="values that it picks"):
            gpus.borrow(0.01, pick="3")
        with gpus.borrow(pick=None) as any_slot:
            assert any_slot.value == "0"


def test_a_task_waits_for_its_pick_while_others_pass(gpus):
    async def main():
        held = gpus.borrow(pick=2)
        waiting = asyncio.ensure_future(gpus.borrow_async(DEADLINE, pick=iter([2])))
        await asyncio.sleep(0)
        async with gpus.borrow_many_async(2, DEADLINE, pick=range(1, 4)) as others:
            assert sorted(lease.value for lease in others) == ["1", "3"]
        assert not waiting.done()
        held.release()
        with await waiting as lease:
            assert lease.value == "2"

    asyncio.run(main())


def test_a_greenlet_waits_for_its_pick(gpus):
    gevent = pytest.importorskip("gevent")
    held = gpus.borrow(pick=2)
    releasing = gevent.spawn(held.release)
    with gpus.borrow(DEADLINE, pick=2) as lease:
        assert lease.value == "2"
    releasing.get()
    gevent.get_hub().destroy(destroy_loop=True)


@pytest.mark.parametrize("pick, error, words", [
    ([], ValueError, "empty"),
    ([9], ValueError, "none of the values"),
    (itertools.count(), ValueError, "at most 128"),
    ([1.0], TypeError, "str or an int"),
    (b"1", TypeError, "str or an int"),
    (True, TypeError, "str or an int"),
])
def test_a_bad_pick_is_refused(gpus, pick, error, words):
    with pytest.raises(error, match=words):
        gpus.borrow(pick=pick)
