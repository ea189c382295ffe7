"""What travels with a message, fan-out, bounds, and the end of a stream."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support import DEADLINE, output_of, run_python, wait_until

import slotbag


@pytest.fixture
def pool(run_dir):
    with slotbag.Pool(slots=4, size="8K", queues="a,b,c,narrow", max_depth={"narrow": 1}) as opened:
        yield opened


def send(pool, queue, *numbers):
    for number in numbers:
        with pool.borrow(timeout=0) as lease:
            lease.array((), "int32")[...] = number
            lease.send(queue)


ARRAYS = [
    numpy.arange(24, dtype=">f4").reshape(2, 3, 4),
    numpy.array(7, numpy.int16),
    numpy.zeros((0, 3)),
    numpy.array(["ab", "é"]),
    numpy.array(["2020-01-02"], "datetime64[s]"),
    numpy.ones(3, [("a, b", "u1"), ("größe", "<f8", (2,)), ("in", [("x", "<i2")])]),
    numpy.ones(2, numpy.dtype([("a", "u1"), ("b", "<f8")], align=True)),
]


def test_shape_dtype_and_header_travel_and_survive_forwarding(pool):
    for sent in ARRAYS:
        with pool.borrow() as lease:
            assert lease.header == b""
            lease.array(sent.shape, sent.dtype)[...] = sent
            lease.send("a", header=b"\0id")
        pool.recv("a").send(["b", "c"])
        pool.recv("b").send("a", header=bytearray(b"new"))
        for queue, header in ("c", b"\0id"), ("a", b"new"):
            with pool.recv(queue) as lease:
                got = lease.array()
                assert (got.shape, got.dtype, lease.header) == (sent.shape, sent.dtype, header)
                assert len(lease.data) == sent.nbytes and (got == sent).all()


def test_an_array_fills_in_what_is_left_out(pool):
    with pool.borrow() as lease:
        assert (lease.array().shape, lease.array().dtype) == ((8192,), "uint8")
        assert lease.array(dtype="f4").shape == (2048,)
        assert (lease.array((-1, 3)).shape, lease.array().dtype) == ((682, 3), "f4")
        assert lease.array(2, ("u2", 3)).shape == lease.array().shape == (2, 3)
        lease.send("a", 5)
    with pool.recv("a") as lease:
        assert (lease.array().shape, lease.array().dtype) == ((5,), "uint8")
        assert lease.array(8192).shape == (8192,)


def test_a_bad_array_or_send_is_refused_and_the_lease_goes_on(pool):
    wide = [(f"field_{number}", "f8") for number in range(20)]
    with pool.borrow() as lease:
        for error, words, call in [
            (TypeError, "pointers", lambda: lease.array(1, object)),
            (TypeError, "pointers", lambda: lease.array(1, [("a", "O")])),
            (ValueError, "8193 bytes", lambda: lease.array(8193)),
            (ValueError, "needs", lambda: lease.array((1 << 40, 1 << 40))),
            (ValueError, "no shape", lambda: lease.array((-1, -1))),
            (ValueError, "field names", lambda: lease.array(1, wide)),
            (TypeError, "float", lambda: lease.array((1.5,))),
            (ValueError, "256", lambda: lease.send("a", header=bytes(257))),
            (TypeError, "shape, and then a dtype", lambda: lease.array("uint8")),
            (TypeError, "its array", lambda: numpy.asarray(lease)),
            (TypeError, "queues in a list", lambda: lease.send("a", "b")),
            (TypeError, "length must be an int", lambda: lease.send("a", b"header")),
            (TypeError, "timeout must be", lambda: lease.send("a", timeout="1s")),
            (TypeError, "header must be bytes", lambda: lease.send("a", header="text")),
            (TypeError, "too many", lambda: lease.send("a", 1, b"")),
            (TypeError, "list", lambda: lease.send(None)),
            (ValueError, "from 1", lambda: lease.send([])),
            (ValueError, "twice", lambda: lease.send(["a", "a"])),
            (ValueError, "no queue", lambda: lease.send(["a", "z"])),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert (len(lease.data), pool.depth("a")) == (8192, 0)
    with slotbag.Pool(slots=1).borrow() as lease, pytest.raises(ValueError, match="not a buffer"):
        lease.array()


def test_a_format_with_pointers_is_refused_by_its_receiver(pool):
    with pool.borrow() as lease:
        lease._describe("numpy:('|O',(1,))", 8)
        lease.send("a")
    with pool.recv("a") as lease, pytest.raises(ValueError, match="pointers"):
        lease.array()


def test_numpy_is_loaded_only_for_an_array(run_dir):
    program = """import pickle, slotbag, sys
pool = slotbag.Pool(slots=1, size=8, queues="q")
pickle.loads(pickle.dumps(pool.borrow())).send("q", header=b"x")
with pool.recv("q") as lease:
    print("numpy" in sys.modules, lease.array().size)"""
    assert output_of(run_python("-c", program)) == "False 8\n"


@pytest.mark.parametrize("size", [100, 1 << 20])
def test_leftover_views_of_a_fanned_out_buffer_are_read_only_and_keep_their_bytes(size):
    pool = slotbag.Pool(slots=1, size=size, queues="a,b")
    views = []
    for number in range(3):
        with pool.borrow(timeout=0) as lease:
            assert not lease.read_only
            mine = lease.array()
            mine[:] = number
            lease.send(("a", "b"))
        mine[:] = 99
        with pool.recv("a") as first, pool.recv("b") as second:
            assert first.read_only and second.data.readonly
            views += [first.array(), second.array()]
            with pytest.raises(ValueError, match="read-only"):
                views[-1][0] = 1
    assert [set(view) for view in views] == [{0}, {0}, {1}, {1}, {2}, {2}]


def test_a_send_waits_for_room_and_keeps_its_view_if_it_times_out(pool):
    send(pool, "narrow", 1)
    with pool.borrow() as lease, ThreadPoolExecutor() as threads:
        number = lease.array((), "int32")
        for timeout in 0, 0.01:
            with pytest.raises(TimeoutError):
                lease.send(["a", "narrow"], timeout=timeout)
        number[...] = 2
        sending = threads.submit(lease.send, "narrow", timeout=DEADLINE)
        wait_until(lambda: pool.counts().waiting)
        with pytest.raises(ValueError, match="ended"):
            lease.data
        pool.recv("narrow").release()
        sending.result()
    with pool.recv("narrow") as lease:
        assert (lease.array(), pool.depth("a")) == (2, 0)


def test_a_stream_ends_and_reopens(pool):
    send(pool, "a", 1, 2, 3)
    pool.finish("a")
    with pytest.raises(BrokenPipeError):
        send(pool, "a", 4)
    assert pool.depth("a") == 3
    assert [int(lease.array()) for lease in pool.messages("a")] == [1, 2, 3]
    with pytest.raises(EOFError, match="'a'"):
        pool.recv("a")
    pool.reopen(queue="a")
    with pytest.raises(TimeoutError):
        next(pool.messages("a", timeout=0))
    send(pool, "a", 4, 5)
    assert (pool.purge("a"), pool.depth("a"), pool.counts().free) == (2, 0, 4)
    for call in pool.messages, pool.finish, pool.reopen, pool.depth, pool.purge:
        with pytest.raises(ValueError, match="no queue"):
            call("z")


def test_several_queues_finish_and_reopen_at_once(pool):
    with pytest.raises(ValueError, match="no queue"):
        pool.finish(["c", "z"])
    pool.finish(["a", "b"])
    assert list(pool.messages("a")) == list(pool.messages("b")) == []
    pool.reopen(("a", "b"))
    send(pool, ["a", "b", "c"], 1)


def test_a_waiting_loop_ends_with_the_stream(pool):
    seen = []
    thread = threading.Thread(target=lambda: seen.extend(it.array() for it in pool.messages("a")))
    thread.start()
    send(pool, "a", 1, 2)
    wait_until(lambda: len(seen) == 2 and pool.counts().waiting)
    pool.finish("a")
    thread.join()
    assert seen == [1, 2]


def test_a_pass_of_a_loop_ends_as_a_with_block_does(pool):
    send(pool, "a", 1, 2, 3, 4)
    messages = pool.messages("a", timeout=0)  # which outlives each loop
    with pytest.raises(KeyError):
        for _, lease in enumerate(messages):
            raise KeyError
    for lease in messages:
        assert (lease.array(), lease.redelivered) == (1, True)
        break
    with pytest.raises(SystemExit):
        for lease in messages:
            sys.exit(0)
    for lease in messages:
        lease.send("b")
        break
    assert (pool.depth("a"), pool.depth("b"), pool.counts().held) == (1, 1, 0)
    with next(pool.messages("a")) as lease:
        assert lease.array() == 4


def test_a_dead_letter_keeps_its_array_and_can_be_sent_again(pool):
    pool.set(redeliver=0)
    send(pool, "a", 7)
    pool.recv("a").put_back(failed=True)
    assert (pool.depth("a"), pool.depth("a.dead")) == (0, 1)
    pool.recv("a.dead").send("a")
    with pool.recv("a") as lease:
        assert lease.array() == 7
