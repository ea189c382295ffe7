"""A pickled lease goes to one other process, and is not lost if either side dies."""

import copy
import gc
import multiprocessing
import operator
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
from support import DEADLINE, is_exhausted, wait_until

import slotbag

fork = multiprocessing.get_context("fork")
# An executor starts a thread, and then may fork more workers.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*deadlocks:DeprecationWarning")
leftovers = []


def filled(pool, number):
    lease = pool.borrow(timeout=DEADLINE)
    lease.data[0] = number
    return lease


def double(lease):
    lease.data[0] *= 2
    return lease


def peek(lease):
    leftovers.append(lease.data)
    return leftovers[-1][0]


def produce(pool):
    return filled(pool, 9)


def die(lease):
    os.kill(os.getpid(), signal.SIGKILL)


def pool_names():
    return [entry["name"] for entry in slotbag.status()["pools"]]


def in_child(function):
    child = fork.Process(target=function)
    child.start()
    child.join(DEADLINE)
    return child.exitcode


@pytest.mark.parametrize("method, name", [("fork", None), ("fork", "named"), ("spawn", None)])
def test_an_executor_takes_and_returns_leases(method, name):
    pool = slotbag.Pool(name, slots=4, size="8K")
    context = multiprocessing.get_context(method)
    with ProcessPoolExecutor(1, context) as executor:
        results = list(executor.map(double, [filled(pool, number) for number in range(4)]))
        assert [lease.data[0] for lease in results] == [0, 2, 4, 6]
        assert pool.status()["members"] <= 2
        assert list(executor.map(peek, results)) == [0, 2, 4, 6]
        with pool.borrow_many(4, timeout=DEADLINE):  # an argument is returned as it is dropped
            pass
        assert [executor.submit(produce, pool).result().data[0] for _ in range(2)] == [9, 9]


def test_a_result_outlives_a_worker_that_does_one_task():
    pool = slotbag.Pool("named", slots=2, size=8)
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        results = list(executor.map(operator.itemgetter(0), [[filled(pool, n)] for n in (1, 2)]))
    assert [lease.data[0] for lease in results] == [1, 2]


def test_a_stream_ends_for_a_dispatcher_whose_futures_hold_the_results(pool):
    filled(pool, 1).send("first")
    pool.finish("first")
    with ProcessPoolExecutor(1, fork) as executor:
        with executor.submit(double, pool.recv("first")).result(), pytest.raises(EOFError):
            pool.recv("first", timeout=10)


def test_a_pool_of_processes_keeps_shape_and_dtype():
    pool = slotbag.Pool(slots=3, size=64)
    leases = pool.borrow_many(3)
    for lease in leases:
        array = lease.array((2, 3), "<u2")
        array[:] = 5
    with fork.Pool(2) as workers:
        results = workers.map(double, leases)
    assert [lease.array().tolist() for lease in results] == [[[10, 5, 5], [5, 5, 5]]] * 3
    assert (array == 5).all()


def test_a_broken_executor_gives_every_lease_back_while_its_parent_lives():
    pool = slotbag.Pool(slots=2, size=8, queues="q", handoff_timeout=0)
    filled(pool, 1).send("q")
    leases = [filled(pool, 2), pool.recv("q")]
    with ProcessPoolExecutor(1, fork) as executor:
        ours, theirs = fork.Pipe()
        executor.submit(die_when_told, leases[0], theirs)
        unread = executor.submit(double, leases[1])
        wait_until(lambda: "handed over" in repr(leases[1]))
        ours.send(None)
        with pytest.raises(BrokenProcessPool):
            unread.result()
    with pool.recv("q", timeout=10) as message, pool.borrow(timeout=10):
        assert (message.data[0], message.redelivered) == (1, False)


def die_when_told(lease, connection):
    connection.recv()
    die(lease)


def double_when_told(leases, connection):
    connection.send(os.getpid())
    connection.recv()
    return [double(lease) for lease in leases]


def submit_and_wait(pool, method, connection):
    executor = ProcessPoolExecutor(1, multiprocessing.get_context(method))
    executor.submit(double_when_told, [pool.recv("q"), filled(pool, 1)], connection)
    signal.pause()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_gives_back_the_results_that_its_dead_parent_cannot_read(method, monkeypatch):
    monkeypatch.setattr("slotbag._handover.IDLE_SECONDS", 0.01)
    pool = slotbag.Pool(slots=2, size=8, queues="q", handoff_timeout=0)
    filled(pool, 1).send("q")
    ours, theirs = fork.Pipe()
    parent = fork.Process(target=submit_and_wait, args=(pool, method, theirs))
    parent.start()
    assert ours.poll(DEADLINE)
    worker = ours.recv()
    try:
        parent.kill()
        os.waitid(os.P_PID, parent.pid, os.WEXITED | os.WNOWAIT)
        ours.send(None)
        with pool.recv("q", timeout=10) as message, pool.borrow(timeout=10):
            assert (message.data[0], message.redelivered) == (2, True)
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_call_that_cannot_be_pickled_gives_its_lease_back(pool):
    with ProcessPoolExecutor(1, fork) as executor, pytest.raises(TypeError):
        executor.submit(max, pool.borrow(), memoryview(b"")).result()
    assert not is_exhausted(pool)


def test_a_slow_reader_gets_a_lease_whose_object_and_handle_were_dropped():
    pool = slotbag.Pool("slow", slots=1, size=8, handoff_timeout="1ms")
    queue = fork.Queue()
    queue.put(filled(slotbag.Pool("slow"), 7))
    wait_until(lambda: not queue.empty())
    for _ in range(3):
        slotbag._slotbag.close_idle()
    with pytest.raises(TimeoutError):
        pool.borrow(timeout=0.5)  # which is two of the daemon's sweeps
    assert in_child(lambda: os._exit(queue.get().data[0])) == 7
    queue.close()
    queue.join_thread()


def test_a_lease_outlives_its_sender_for_the_handoff_timeout(pool):
    ours, theirs = fork.Pipe()

    def send_and_die():
        theirs.send(filled(pool, 7))
        die(None)

    in_child(send_and_die)
    with ours.recv() as lease:
        assert lease.data[0] == 7
    pool.set(handoff_timeout="1ms")
    in_child(send_and_die)
    pool.borrow(timeout=DEADLINE).release()
    with pytest.raises(OSError, match="handoff_timeout"):
        ours.recv()


def test_a_message_stays_a_message(pool):
    filled(pool, 7).send(["first", "second"], header=b"id")
    pickled = pickle.dumps(pool.recv("first"))

    def read_and_die():
        lease = pickle.loads(pickled)
        assert (lease.read_only, lease.header, lease.data[0]) == (True, b"id", 7)
        die(lease)

    assert in_child(read_and_die) == -signal.SIGKILL
    with pool.recv("first", timeout=DEADLINE) as lease:
        assert (lease.redelivered, lease.header) == (True, b"id")


def test_a_pickle_is_read_once_and_release_takes_back_an_unread_one(pool):
    with pool.borrow() as lease:
        for duplicate in copy.copy, copy.deepcopy:
            with pytest.raises(TypeError, match="one holder"):
                duplicate(lease)
        pickled = pickle.dumps(lease)
    for use in lambda: lease.data, lambda: pickle.dumps(lease):
        with pytest.raises(ValueError, match="handed over"):
            use()
    assert in_child(lease.release) == 0
    taken = pickle.loads(pickled)
    lease.release()
    assert is_exhausted(pool)
    with pytest.raises(OSError, match="already"):
        pickle.loads(pickled)
    pickled = pickle.dumps(taken)
    taken.release()
    assert not is_exhausted(pool)
    with pytest.raises(OSError, match="took it back"):
        pickle.loads(pickled)
    with pytest.raises(ValueError, match="before it could be pickled"):
        pickle.dumps(taken)


def test_a_token_or_a_count_is_handed_over_too():
    for settings, value in ({"values": ["gpu0"]}, "gpu0"), ({"slots": 1}, None):
        pool = slotbag.Pool(**settings)
        with pickle.loads(pickle.dumps(pool.borrow())) as lease:
            assert lease.value == value and is_exhausted(pool)
        assert not is_exhausted(pool)


def test_an_idle_worker_does_not_keep_a_temporary_pool(monkeypatch):
    monkeypatch.setattr("slotbag._handover.IDLE_SECONDS", 0.01)
    with ProcessPoolExecutor(1, fork) as executor:
        executor.submit(os.getpid).result()
        with slotbag.Pool(slots=2, size="8K") as pool:
            assert executor.submit(peek, filled(pool, 7)).result() == 7
            pickled = pickle.dumps(pool.borrow())
        wait_until(lambda: not pool_names())
        with pytest.raises(FileNotFoundError, match="has gone"):
            pickle.loads(pickled)


def pause(lease):
    signal.pause()


def give_and_terminate(leases):
    with fork.Pool(1) as workers:
        workers.imap(pause, leases)
        wait_until(lambda: all("handed over" in repr(lease) for lease in leases))


def test_tasks_that_a_multiprocessing_pool_never_read_come_back(run_dir):
    with slotbag.Pool(slots=4, size=8, handoff_timeout=1) as pool:
        give_and_terminate(pool.borrow_many(4))
        gc.collect()
        wait_until(lambda: pool.counts().free == 4)
