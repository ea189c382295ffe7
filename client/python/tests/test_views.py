"""A view that outlives its lease keeps its bytes, sees nobody else's, and keeps nobody waiting."""

import asyncio
import ctypes
import gc
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import numpy
import pytest
from support import DEADLINE, is_exhausted, wait_until

import slotbag

fork = multiprocessing.get_context("fork")

VIEWS = {
    "memoryview": lambda lease: lease.data,
    "slice": lambda lease: lease.buffer[:8],
    "frombuffer": lambda lease: numpy.frombuffer(lease.data, numpy.uint8)[:8],
    "asarray": lambda lease: numpy.asarray(lease.data),
    "ndarray": lambda lease: numpy.ndarray(8, numpy.uint8, buffer=lease.data),
    "ctypes": lambda lease: (ctypes.c_uint8 * 8).from_buffer(lease.data),
}


def array_of(lease, dtype=numpy.uint8):
    return numpy.frombuffer(lease.data, dtype)


def run_in_child(function):
    child = fork.Process(target=function)
    child.start()
    child.join(DEADLINE)
    assert child.exitcode == 0


def is_copy(view):
    """Whether the kernel has private memory at the view's address."""
    address = numpy.asarray(view).ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[1].endswith("p")


def test_each_kind_of_view_keeps_its_bytes_and_gives_up_the_slot(pool):
    for make_view in VIEWS.values():
        with pool.borrow() as lease:
            view = make_view(lease)
            view[0] = 7
        with pytest.raises(ValueError, match="ended"):
            lease.data
        with pool.borrow(timeout=0) as lease:
            assert lease.data[0] == 7
            lease.data[:2] = b"ab"
            view[1] = 9
            assert (view[0], view[1], bytes(lease.data[:2])) == (7, 9, b"ab")


@pytest.mark.parametrize("size", [24, 3000, 3 << 20])
def test_each_way_to_end_leaves_the_view_its_bytes(size):
    pool = slotbag.Pool("ends", slots=3, size=size, queues="q")

    def fail(lease):
        with pytest.raises(KeyError), lease:
            raise KeyError

    def receive():
        pool.borrow().send("q")
        return pool.recv("q")

    ends = slotbag.Lease.release, slotbag.Lease.discard, fail, lambda lease: lease.send("q")
    cases = [(pool.borrow, end) for end in ends]
    cases += [(receive, end) for end in (*ends, slotbag.Lease.put_back)]
    with pool.borrow() as before, pool.borrow() as after:  # small buffers share a page
        neighbours = array_of(before), array_of(after)
        for number, (begin, end) in enumerate(cases, 1):
            lease = begin()
            view = array_of(lease)
            view[:] = number
            end(lease)
            try:
                following = pool.recv("q", timeout=0)
                assert (array_of(following) == number).all()
            except TimeoutError:
                following = pool.borrow(timeout=0)
            with following:
                array_of(following)[:] = 100
                assert (view == number).all()
                view[:] = 101
                assert (array_of(following) == 100).all()
            for neighbour in neighbours:
                neighbour[:] = number
        indexes = before.index, after.index
    with pool.borrow_many(3, timeout=0) as leases:
        assert all((array_of(it) == len(cases)).all() for it in leases if it.index in indexes)


def test_the_plain_loop_goes_on_with_as_many_workers_as_slots():
    pool = slotbag.Pool("plain", slots=3, size="64K", queues="q")
    results = fork.SimpleQueue()

    def work():
        frame, number = numpy.zeros(1), 0
        while True:
            with pool.recv("q") as lease:
                is_intact = bool((frame == number).all())
                frame = numpy.frombuffer(lease.data, numpy.uint8)
                number = int(frame[0])
            results.put((number, is_intact))

    workers = [fork.Process(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    for number in range(30):
        with pool.borrow(timeout=10) as lease:
            array_of(lease)[:] = number
            lease.send("q")
        assert results.get() == (number, True)
    for worker in workers:
        worker.kill()
        worker.join()
    with pool.borrow_many(3, timeout=DEADLINE):  # so no finished frame is delivered again
        pass


def test_a_message_is_consumed_although_its_receiver_dies_with_a_view(pool):
    def receive():
        with pool.recv("first") as lease:
            view = lease.data  # noqa: F841
        os.kill(os.getpid(), signal.SIGKILL)

    pool.borrow().send("first")
    fork.Process(target=receive).start()
    pool.borrow(timeout=10).release()


def test_a_worker_that_ends_with_a_leftover_view_has_not_died_with_the_slot(pool):
    kept = []

    def work():
        with pool.borrow() as lease:
            kept.append(lease.data)

    run_in_child(work)
    with pool.borrow(timeout=DEADLINE) as lease:
        assert not lease.owner_died


def test_a_process_that_never_gives_up_the_gil_keeps_nobody_waiting(pool):
    reading, writing = os.pipe()

    def borrow():
        with pool.borrow(timeout=10) as lease:
            lease.data[0] = 2
        os.write(writing, b"x")

    with pool.borrow() as lease:
        child = fork.Process(target=borrow)
        child.start()
        os.close(writing)
        view = lease.data
        view[0] = 1
    assert ctypes.PyDLL(None).read(reading, ctypes.create_string_buffer(1), 1) == 1
    assert view[0] == 1
    os.close(reading)


def test_those_who_only_poll_get_the_slot_too(pool):
    with pool.borrow() as lease:
        child = fork.Process(target=wait_until, args=[lambda: not is_exhausted(pool)])
        child.start()
        view = lease.data
    child.join(DEADLINE)
    assert (child.exitcode, is_copy(view)) == (0, True)


def test_another_handle_or_a_task_gets_the_slot_at_once(pool):
    with pool.borrow() as lease:
        view = lease.data
    with slotbag.Pool("one").borrow(timeout=0) as lease:
        second = lease.data
    asyncio.run(pool.borrow_async(timeout=0)).release()
    assert is_copy(view) and is_copy(second)


@pytest.mark.parametrize("settings", [{"max_per_user": 1}, {"min_idle": 0, "max_idle": 1}], ids=str)
def test_a_slot_that_was_just_released_can_be_borrowed_without_waiting(settings):
    pool = slotbag.Pool("few", slots=4, size=8, **settings)
    with pool.borrow(timeout=DEADLINE) as lease:
        view = lease.data
        view[0] = 1
    with pool.borrow(timeout=0) as lease:
        lease.data[0] = 2
    assert view[0] == 1


def test_the_busy_loop_copies_nothing():
    pool = slotbag.Pool("busy", slots=2, size="64K", queues="q")
    addresses = []
    for _ in range(2000):
        pool.borrow().send("q")
        with pool.recv("q") as lease:
            frame = array_of(lease)
        addresses.append(frame.ctypes.data)
    # A copy stays at its address, so the slot's next view has another. A long stall may cause one.
    assert sum(now != earlier for now, earlier in zip(addresses[2:], addresses)) < 20


@pytest.mark.parametrize("end", ["release", "send"])
def test_another_thread_loses_no_write_to_a_view_that_is_copied(end):
    pool = slotbag.Pool("threads", slots=1, size="1M", queues="q")

    def count(view, stop, counted):
        while not stop.is_set():
            view += 1  # without the GIL
            counted.append(1)

    for _ in range(10):
        lease, stop, counted = pool.borrow(timeout=0), threading.Event(), []
        view = array_of(lease, numpy.uint32)
        view[:] = 0
        thread = threading.Thread(target=count, args=(view, stop, counted))
        thread.start()
        wait_until(lambda: counted)
        lease.release() if end == "release" else lease.send("q")
        with pool.borrow(0) if end == "release" else pool.recv("q", 0) as following:
            array_of(following)[:] = 255
            stop.set()
            thread.join()
            assert (array_of(following) == 255).all()
        assert (view == len(counted)).all()


def test_a_lease_goes_on_with_its_view_after_a_send_that_failed(pool):
    with pool.borrow() as lease:
        lease.buffer[:] = bytes(range(64))
        lease.send("first", 4)
    with pool.recv("first") as lease:
        view = lease.data
        with pytest.raises(ValueError):
            lease.send("second", 65)
        view[0] = 99
        lease.buffer[5] = 98
        lease.send("second", 8)
    with pool.recv("second") as lease:
        assert list(lease.data) == [99, 1, 2, 3, 4, 98, 6, 7]


def test_a_view_outlives_its_pool():
    with slotbag.Pool("gone", slots=1, size="8K") as pool, pool.borrow() as lease:
        view = lease.data
        view[-1] = 7

    def overwrite():
        with slotbag.Pool("gone").borrow(timeout=0) as lease:
            assert not lease.owner_died and lease.data[-1] == 7
            lease.data[-1] = 8

    run_in_child(overwrite)
    slotbag.destroy("gone")
    assert view[-1] == 7


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_view_outlives_a_temporary_pool_and_does_not_keep_it(run_dir, is_copied):
    with slotbag.Pool(slots=2, size="8K") as pool:
        with pool.borrow() as lease:
            view = lease.data
            view[-1] = 7
        wait_until(lambda: not is_copied or not pool.counts().held)
    wait_until(lambda: not os.listdir(run_dir / "pools"))
    assert view[-1] == 7


def test_a_wipe_clears_the_buffer_and_no_view_of_it():
    pool = slotbag.Pool(slots=1, size="8K", queues="a,b", wipe=True)
    with pool.borrow() as lease:
        mine = lease.array()
        mine[:] = 5
    with pool.borrow(timeout=0) as lease:
        assert not lease.array().any()
        lease.array()[:] = 6
        lease.send(["a", "b"])
    with pool.recv("a") as first, pool.recv("b") as second:
        shared = first.array(), second.array()
    with pool.borrow(timeout=0) as lease:
        assert not lease.array().any()
    assert [set(view) for view in (mine, *shared)] == [{5}, {6}, {6}]


def test_a_released_memoryview_is_no_view(pool):
    lease = pool.borrow()
    with lease.data as view:
        view[0] = 1
    lease.release()
    with pytest.raises(ValueError):
        view[0]


def test_a_view_keeps_a_lease_that_has_not_ended(pool):
    view = slotbag.Pool("one").borrow().data
    view[0] = 7
    assert is_exhausted(pool)
    with pytest.warns(ResourceWarning):
        del view
    assert not is_exhausted(pool)


@pytest.mark.parametrize("is_leftover", [False, True])
def test_a_view_in_a_forked_child_is_a_private_copy(pool, is_leftover):
    ours, theirs = fork.Pipe()

    def child():
        with pool.recv("first") as message:
            inherited = bytes(view[:3])
            view[:3] = b"bad"
            theirs.send((inherited, bytes(message.data)))

    with pool.borrow() as lease:
        view = lease.data
        view[:3] = b"old"
        if is_leftover:
            lease.release()
        fork.Process(target=child).start()
    with pool.borrow() as lease:
        lease.data[:3] = b"new"
        lease.send("first", 3)
    assert ours.poll(DEADLINE)
    assert (ours.recv(), view[:3]) == ((b"old", b"new"), b"old")


def test_a_leftover_view_leaves_no_thread_for_a_fork_to_warn_of(pool):
    def fork_twice():
        for _ in range(2):
            with pool.borrow() as lease:
                view = lease.data  # noqa: F841
            assert len(os.listdir("/proc/self/task")) == 2
            if not os.fork():
                os._exit(0)
            wait_until(lambda: len(os.listdir("/proc/self/task")) == 1)

    run_in_child(fork_twice)


def test_copies_and_closed_pools_leave_no_mappings(run_dir):
    kept = []
    with slotbag.Pool("maps", slots=2, size="8K", queues="q") as pool:
        for _ in range(20):
            with pool.borrow() as lease:
                kept.append(lease.data)
                lease.send("q")
            with pool.recv("q") as lease:
                kept.append(lease.data)
    kept.clear()
    gc.collect()
    assert str(run_dir) not in Path("/proc/self/maps").read_text()
