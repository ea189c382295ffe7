"""No view ever sees another holder's bytes."""

import ctypes
import multiprocessing

import numpy
import pytest
from support import DEADLINE, is_exhausted

import slotbag

VIEWS = {
    "memoryview": lambda lease: lease.data,
    "slice": lambda lease: lease.buffer[:8],
    "frombuffer": lambda lease: numpy.frombuffer(lease.data, numpy.uint8)[:8],
    "asarray": lambda lease: numpy.asarray(lease.data),
    "ndarray": lambda lease: numpy.ndarray(8, numpy.uint8, buffer=lease.data),
    "ctypes": lambda lease: (ctypes.c_uint8 * 8).from_buffer(lease.data),
}


@pytest.mark.parametrize("make_view", VIEWS.values(), ids=VIEWS)
def test_a_view_keeps_the_slot(pool, make_view):
    with pool.borrow() as lease:
        view = make_view(lease)
        view[0] = 7
        for end in lease.release, lease.discard, lambda: lease.send("first"):
            with pytest.raises(BufferError):
                end()
    assert is_exhausted(pool)
    with pytest.raises(ValueError):
        lease.data
    del view
    with pool.borrow(timeout=0) as lease:
        assert lease.data[0] == 7


def test_a_released_memoryview_is_no_view(pool):
    lease = pool.borrow()
    with lease.data as view:
        view[0] = 1
    lease.release()
    with pytest.raises(ValueError):
        view[0]


def test_a_view_outlives_its_lease_and_pool_objects(pool):
    view = slotbag.Pool("one").borrow().data
    view[0] = 7
    assert is_exhausted(pool)
    with pytest.warns(ResourceWarning):
        del view
    assert not is_exhausted(pool)


def test_a_view_in_a_forked_child_is_a_private_copy(pool):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        with pool.recv("first") as message:
            inherited = bytes(view[:3])
            view[:3] = b"bad"
            theirs.send((inherited, bytes(message.data)))

    with pool.borrow() as lease:
        view = lease.data
        view[:3] = b"old"
        context.Process(target=child).start()
        view.release()
    with pool.borrow() as lease:
        lease.data[:3] = b"new"
        lease.send("first", 3)
    assert ours.poll(DEADLINE)
    assert ours.recv() == (b"old", b"new")


def test_a_message_that_an_exception_interrupted_is_delivered_again():
    pool = slotbag.Pool("retry", slots=1, size=8, queues="q", redeliver=1)
    pool.borrow().send("q")
    for again in (False, True):
        with pytest.raises(KeyboardInterrupt), pool.recv("q", 30) as lease:
            assert lease.redelivered == again
            view = lease.data if again else None
            raise KeyboardInterrupt
        del view
    assert pool.status()["queues"][0]["dropped"] == 1
    pool.borrow(30).release()
