"""Each program runs in a process of its own, since gevent changes whichever one it is in."""

import socket
import textwrap

import pytest
from support import DEADLINE, output_of, run_python

PRELUDE = f"""
import faulthandler, os, sys
faulthandler.dump_traceback_later({DEADLINE}, exit=True)
if sys.argv[1] == "patched":
    from gevent import monkey
    monkey.patch_all()
import gevent, slotbag
"""


def run(program, mode="patched"):
    source = PRELUDE + textwrap.dedent(program)
    done = run_python("-W", "error::ResourceWarning", "-c", source, mode)
    assert output_of(done) + done.stderr == ""


@pytest.fixture
def listener(run_dir):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(run_dir / "server"))
        server.listen()
        yield f"unix:{run_dir}/server"


@pytest.mark.parametrize("mode", ["patched", "unpatched"])
def test_greenlets_take_turns_with_every_kind_of_slot(listener, mode):
    run(f"""
        kinds = dict(count={{}}, buffer=dict(size=8), made=dict(create="echo $$"),
                     connection=dict(connect={listener!r}))
        pools = [slotbag.Pool(name, slots=4, **settings) for name, settings in kinds.items()]
        pools.append(slotbag.Pool("given", values="a,b,c,d"))

        def work(pool, n):
            for _ in range(3):
                with pool.borrow() if n == 1 else pool.borrow_many(n):
                    gevent.sleep(0.001)

        work = [gevent.spawn(work, pool, 1 + i % 2) for pool in pools for i in range(8)]
        gevent.joinall(work, raise_error=True)
    """, mode)


def test_a_crowd_of_receivers_needs_few_descriptors():
    run("""
        import resource
        pool = slotbag.Pool("mail", slots=2, size=8, queues="busy,quiet")
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

        def receive(queue):
            with pool.recv(queue) as lease:
                return lease.data[0]

        def send(queue, number):
            with pool.borrow() as lease:
                lease.data[0] = number
                lease.send(queue)

        crowd = [gevent.spawn(receive, "busy") for _ in range(200)]
        other = gevent.spawn(receive, "quiet")
        gevent.idle()
        send("quiet", 7)
        assert other.get() == 7
        for number in range(200):
            send("busy", number)
        assert sorted(each.get() for each in crowd) == list(range(200))
    """)


def test_a_kill_or_a_timeout_that_meets_a_hand_off_loses_nothing():
    run("""
        pool = slotbag.Pool("one", slots=1, size=8, queues="ready")
        with pool.borrow():
            gevent.idle()
            try:
                pool.borrow(0.01)
                sys.exit("no timeout")
            except TimeoutError as error:
                assert "1 of 1 slots held" in str(error)
            with gevent.Timeout(0.01, False):
                pool.borrow(60)
                sys.exit("no timeout")

        descriptors = len(os.listdir("/proc/self/fd"))
        for turns in range(30):
            for wait, hand_over in [(pool.borrow, slotbag.Lease.release),
                                    (lambda: pool.recv("ready"), lambda x: x.send("ready"))]:
                lease = pool.borrow()
                waiters = [gevent.spawn(wait), gevent.spawn(wait)]
                gevent.idle()
                hand_over(lease)
                for _ in range(turns):
                    gevent.sleep(0)
                waiters.sort(key=lambda each: each.ready())
                waiters[0].kill()
                waiters[1].get().release()
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        pool.borrow(0).release()
        assert pool.status()["waiters"] == []
    """, "unpatched")


def test_the_hub_and_other_threads_still_block():
    run("""
        import threading
        pool = slotbag.Pool("one", slots=1)
        outcomes = []

        def wait():
            try:
                pool.borrow(0.01)
            except TimeoutError as error:
                outcomes.append("timed out after" in str(error))

        with pool.borrow():
            gevent.get_hub().loop.run_callback(wait)
            gevent.idle()
            thread = threading.Thread(target=wait)
            thread.start()
            thread.join()
        assert outcomes == [True, True]
    """, "unpatched")
