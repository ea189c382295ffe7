import errno
import multiprocessing
import os
import pickle
import signal

import pytest
from support import DEADLINE, is_exhausted, output_of, run_python


def shout(pool):
    with pool.recv("first", DEADLINE) as lease:
        lease.data[:] = bytes(lease.data).upper()
        lease.send("second")


def die_receiving(pool):
    with pool.recv("first", DEADLINE):
        os.kill(os.getpid(), signal.SIGKILL)


def die_borrowing(pool):
    with pool.borrow(DEADLINE):
        os.kill(os.getpid(), signal.SIGKILL)


def exit_code_of(target, *arguments, method="fork"):
    child = multiprocessing.get_context(method).Process(target=target, args=arguments)
    child.start()
    child.join(DEADLINE)
    return child.exitcode


def send_hello(pool):
    with pool.borrow(DEADLINE) as lease:
        lease.data[:5] = b"hello"
        lease.send("first", 5)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_goes_to_a_child(pool, method):
    send_hello(pool)
    assert exit_code_of(shout, pool, method=method) == 0
    with pool.recv("second", timeout=0) as lease:
        assert lease.data == b"HELLO"


def test_a_pickle_is_the_same_pool_whatever_the_environment(pool, monkeypatch, tmp_path):
    monkeypatch.setenv("SLOTBAG_DIR", str(tmp_path))
    with pickle.loads(pickle.dumps(pool)) as copy, copy.borrow():
        assert is_exhausted(pool)
        assert copy.status()["held"] == 1


def test_a_child_cannot_use_or_end_its_parents_lease(pool):
    def child():
        for use in lease.release, lambda: lease.data:
            with pytest.raises(OSError) as caught:
                use()
            assert caught.value.errno == errno.ESTALE
        lease.__exit__(None, None, None)
        pool.close()

    with pool.borrow() as lease:
        assert exit_code_of(child) == 0
        assert is_exhausted(pool)


def test_what_a_killed_process_held_comes_back(pool):
    assert exit_code_of(die_borrowing, pool) == -signal.SIGKILL
    with pool.borrow(DEADLINE) as lease:
        assert lease.owner_died
    send_hello(pool)
    assert exit_code_of(die_receiving, pool) == -signal.SIGKILL
    with pool.recv("first", DEADLINE) as lease:
        assert (lease.redelivered, lease.data) == (True, b"hello")


def test_the_interpreter_exits_under_a_waiting_daemon_thread(pool):
    program = """
import slotbag, threading
pool = slotbag.Pool("one")
view = pool.borrow().data
threading.Thread(target=pool.borrow, daemon=True).start()
while not pool.status()["waiters"]:
    pass
"""
    output_of(run_python("-c", program))
    pool.borrow(DEADLINE).release()
