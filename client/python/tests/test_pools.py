import errno
import os
import pickle
import socket
from pathlib import Path

import pytest
from support import DEADLINE, is_exhausted, output_of, run_python, wait_until

import slotbag


def test_with_borrows_and_returns(pool):
    with pool.borrow() as lease:
        assert (lease.index, lease.fresh, lease.owner_died, lease.value) == (0, True, False, None)
        assert is_exhausted(pool)
    assert not is_exhausted(pool)


def test_data_outlives_the_process_that_made_the_pool():
    program = """
with __import__("slotbag").Pool("kept", slots=1, size=5).borrow() as lease:
    lease.data[:] = b"hello"
"""
    output_of(run_python("-c", program))
    with slotbag.Pool("kept").borrow() as lease:
        assert lease.data == b"hello"


@pytest.mark.parametrize("timeout", [0, 1e-9, 0.01])
def test_a_timeout_gives_the_counts(pool, timeout):
    with pool.borrow(), pytest.raises(TimeoutError, match="1 of 1 slots held"):
        pool.borrow(timeout)


def test_tokens_are_borrowed_together_or_not_at_all():
    ports = slotbag.Pool("ports", values=range(9000, 9003))
    with ports.borrow_many(2) as two:
        with pytest.raises(TimeoutError):
            ports.borrow_many(2, timeout=0)
        with ports.borrow(timeout=0) as last:
            assert last.data is None
            assert sorted(lease.value for lease in [*two, last]) == ["9000", "9001", "9002"]
    assert ports.status()["held"] == 0


def test_a_message_passes_through_stages_with_its_length(pool):
    with pool.borrow() as lease:
        lease.data[:2] = b"ab"
        lease.send("first", 2)
    with pool.recv("first") as lease:
        assert (lease.data, len(lease.buffer), lease.redelivered) == (b"ab", 64, False)
        lease.buffer[2:3] = b"c"
        lease.send(queue="second", length=3)
    pool.recv(queue="second", timeout=0).send("first")
    with pool.recv("first") as lease:
        assert lease.data == b"abc"
    with pytest.raises(TimeoutError):
        pool.recv("first", timeout=0)


def test_a_refused_send_keeps_the_lease(pool):
    with pool.borrow() as lease:
        for arguments in [("third",), ("first\0",), ("first", 65), ("first", -1)]:
            with pytest.raises(ValueError):
                lease.send(*arguments)
        lease.send("first")
    assert pool.status()["queued"] == 1


def test_discard_gives_the_next_holder_a_new_buffer(pool):
    with pool.borrow() as lease:
        lease.data[0] = 1
        lease.discard()
    with pool.borrow(DEADLINE) as lease:
        assert (lease.fresh, lease.data[0]) == (True, 0)


def test_an_ended_lease_cannot_touch_the_next(pool):
    old = pool.borrow()
    old.release()
    with pool.borrow():
        uses = [old.release, old.discard, old.fileno, old.__enter__, lambda: old.send("first")]
        for use in [*uses, lambda: old.data, lambda: old.value]:
            with pytest.raises(ValueError, match="has ended"):
                use()
        assert is_exhausted(pool)


def test_a_dropped_lease_is_given_back_with_a_warning(pool):
    with pytest.warns(ResourceWarning, match="slot 0 of pool 'one'"):
        pool.borrow()
    assert not is_exhausted(pool)


def test_close_lets_leases_finish_and_then_leaves(pool):
    other = slotbag.Pool("one")
    with other.borrow() as lease:
        other.close()
        with pytest.raises(ValueError, match="closed"):
            other.borrow()
        lease.data[0] = 7
    wait_until(lambda: pool.status()["members"] == 1)
    with pool.borrow(timeout=0) as lease:
        assert lease.data[0] == 7


def test_mistakes_raise_the_built_in_exceptions(pool):
    mistakes = {
        FileNotFoundError: [lambda: slotbag.Pool("absent"), lambda: slotbag.status("absent")],
        FileExistsError: [lambda: slotbag.Pool("one", slots=1, size=128)],
        ValueError: [
            lambda: slotbag.Pool("a/b", slots=1),
            lambda: slotbag.Pool("new", slotz=1),
            lambda: slotbag.Pool("new", values=["a,b"]),
            lambda: slotbag.Pool("new", slots=1, mode=660),
            lambda: slotbag.Pool("one", label="x" * 64),
            lambda: pool.borrow(-1),
            lambda: pool.borrow(float("nan")),
            lambda: pool.recv("third"),
            *[lambda n=n: pool.borrow_many(n) for n in (-1, 0, 2, 2**70)],
        ],
        TypeError: [
            lambda: slotbag.Pool(1),
            lambda: slotbag.Pool("new", values=b"ab"),
            lambda: slotbag.Lease(),
            lambda: pool.borrow("1"),
            lambda: pool.borrow(1, 2),
            lambda: pool.borrow(1, timeout=1),
            lambda: pool.borrow(seconds=1),
            lambda: pool.recv(),
            lambda: pool.recv(0),
        ],
    }
    for expected, calls in mistakes.items():
        for call in calls:
            with pytest.raises(expected):
                call()
    assert not is_exhausted(pool)


def test_settings_take_python_values():
    wiped = slotbag.Pool("wiped", slots=1, size="1K", wipe=True, mode=0o600, max_idle=None)
    with wiped.borrow() as lease:
        lease.data[0] = 1
    with wiped.borrow(DEADLINE) as lease:
        assert lease.data == bytes(1024)


def test_a_destroyed_pool_says_so(pool):
    with pytest.raises(OSError, match="in use"):
        slotbag.destroy("one")
    slotbag.destroy("one", force=True)
    with pytest.raises(OSError) as caught:
        pool.borrow()
    assert caught.value.errno == errno.ESHUTDOWN


def test_status_names_the_holder():
    with slotbag.Pool("count", slots=2, label="me").borrow():
        report = slotbag.status()
    (holder,) = report["pools"][0]["holders"]
    assert (holder["pid"], holder["label"]) == (os.getpid(), "me")
    daemon = Path(f"/proc/{report['daemon']['pid']}/exe").resolve()
    assert daemon.parent == Path(slotbag.__file__).resolve().with_name("bin")


@pytest.fixture
def connections():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        yield slotbag.Pool("wire", slots=1, connect=address, close_timeout="1ms")  # it never closes


def next_connection(connections):
    with connections.borrow(DEADLINE) as lease:
        return os.fstat(lease.fileno()).st_ino


def test_an_exception_discards_a_connection_but_not_a_buffer(connections, pool):
    first = next_connection(connections)
    assert next_connection(connections) == first
    with pytest.raises(KeyError), connections.borrow_many(1), pool.borrow() as lease:
        lease.data[0] = 7
        raise KeyError
    assert next_connection(connections) != first
    with pool.borrow() as lease:
        assert lease.data[0] == 7


def test_a_dropped_connection_is_not_reused(connections):
    first = next_connection(connections)
    with pytest.warns(ResourceWarning):
        connections.borrow()
    assert next_connection(connections) != first


def test_a_lease_says_which_connection_it_has_and_who_had_it_last(run_dir):
    def borrow(pool, end=slotbag.Lease.release):
        lease = pool.borrow(DEADLINE)
        seen = lease.serial, lease.same_holder, os.get_blocking(lease.fileno())
        end(lease)
        return seen

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(run_dir / "server"))
        server.listen()
        pool = slotbag.Pool("link", slots=1, connect=f"unix:{run_dir}/server")
        other = pickle.loads(pickle.dumps(slotbag.Pool("link", nonblocking=True)))
        serial, *rest = borrow(pool)
        assert rest == [False, True]
        assert borrow(pool) == (serial, True, True)
        assert borrow(other) == (serial, False, False)
        assert borrow(pool, slotbag.Lease.discard) == (serial, False, True)
        server.accept()[0].close()
        assert borrow(pool)[0] not in (0, serial)
