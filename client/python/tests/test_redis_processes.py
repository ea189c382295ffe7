"""Redis pools, through forks, kills, signals and greenlets."""

import contextlib
import gc
import http.client
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from redis_fixtures import both_kinds, every_flavour
from support import DEADLINE, SOURCE, interrupt, wait_for_waiters, wait_until
from test_gevent import run

import slotbag

pytestmark = pytest.mark.usefixtures("direct")


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(DEADLINE)
    return child.exitcode


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_does_not_use_the_connection_that_its_parent_holds(connect):
    with connect(max_connections=2).client() as client:
        ours = client.client_id()
        assert in_child(lambda: sys.exit(client.client_id() == ours)) == 0
        assert client.client_id() == ours


def test_threads_get_their_own_replies(connect):
    client = connect(max_connections=2, decode_responses=True)

    def ask(caller):
        return all(client.echo(f"{caller}-{n}") == f"{caller}-{n}" for n in range(200))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(ask, range(6)))


def test_another_thread_can_end_a_blocking_command(connect, direct):
    client = connect()
    with ThreadPoolExecutor() as threads:
        popping = threads.submit(client.blpop, "nothing")
        wait_until(lambda: direct.info()["blocked_clients"])
        client.connection_pool.disconnect()
        # Without hiredis, redis-py closes the parser's buffer under the other thread.
        assert isinstance(popping.exception(DEADLINE), (redis.ConnectionError, ValueError))
    assert client.ping()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_command_holds_nothing_once_a_signal_handler_has_raised(connect):
    """With no number as an argument: hiredis crashes if a handler raises while it packs one."""
    client, other = connect(db="1"), connect(db="1")
    numbers = itertools.count()

    def work():
        number = b"%d" % next(numbers)
        assert client.echo(number) == number
        with client.pipeline() as pipe:
            assert pipe.echo(number).set("key", number).execute()[0] == number

    def check():
        with other.client() as single:
            assert single.client_info()["db"] == 1

    work()
    interrupt(work, 400, check)


def test_a_signal_handlers_timeout_ends_a_wait(connect):
    def time_out(*_):
        raise TimeoutError("the program's own")

    def signal_the_waiter():
        wait_for_waiters(client.connection_pool.pool, 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    client = connect()
    previous = signal.signal(signal.SIGUSR1, time_out)
    with client.client(), ThreadPoolExecutor() as threads:
        threads.submit(signal_the_waiter)
        with pytest.raises(TimeoutError, match="the program's own"):
            client.ping()
    signal.signal(signal.SIGUSR1, previous)


@every_flavour
def test_a_connection_that_redis_py_has_lost_comes_back(connect):
    client = connect()
    lost = client.connection_pool.get_connection()
    lost.send_command("PING")
    del lost
    gc.collect()
    assert client.echo("next") == b"next"


@both_kinds
def test_commands_go_on_while_the_daemon_is_stopped_and_after_its_death(connect):
    client = connect(db=2)
    assert client.set("key", "value")
    daemon = slotbag.status()["daemon"]["pid"]
    os.kill(daemon, signal.SIGSTOP)
    try:
        assert client.get("key") == b"value"
    finally:
        os.kill(daemon, signal.SIGKILL)
    for _ in range(2):
        assert client.get("key") == b"value"
        client.select(0)  # so that a new daemon must dial


def test_greenlets_share_fewer_connections(url):
    run(f"""
        import redis, slotbag.redis
        pool = slotbag.redis.ConnectionPool.from_url({url!r}, max_connections=4, timeout=None)
        client = redis.Redis(connection_pool=pool)
        large = bytes(2_000_000)

        def work(name):
            for n in range(20):
                assert client.echo(b"%d-%d" % (name, n)) == b"%d-%d" % (name, n)
            assert client.echo(large) == large

        gevent.joinall([gevent.spawn(work, name) for name in range(8)], raise_error=True)

        stuck = [gevent.spawn(client.blpop, "nothing") for _ in range(8)]
        direct = redis.Redis.from_url({url!r})
        while direct.info()["blocked_clients"] < 4:
            gevent.sleep(0.001)
        gevent.killall(stuck)
        with gevent.Timeout(0.01, False):
            client.blpop("nothing")
        pool.pool.borrow_many(4).__exit__(BaseException, None, None)

        popping = gevent.spawn(client.blpop, "list")
        gevent.spawn(client.rpush, "list", "item")
        assert popping.get() == (b"list", b"item")

        def pop_until_closed():
            try:
                client.blpop("nothing")
            except (redis.ConnectionError, ValueError):
                return "closed"

        popping = gevent.spawn(pop_until_closed)
        while direct.info()["blocked_clients"] != 1:
            gevent.sleep(0.001)
        pool.disconnect()
        assert client.ping() and popping.get() == "closed"
        direct.connection_pool.disconnect()
    """)


@pytest.fixture
def get(direct, url, tmp_path):
    """Starts gunicorn, and gives a function that asks it for a path."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=4", "--timeout=0", f"--bind=fd://{listener.fileno()}"]
        options.append(f"--pythonpath={SOURCE}/tests")
        gunicorn = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "echo_app"],
            cwd=tmp_path,  # its control socket goes here or in HOME
            env={**os.environ, "REDIS_URL": url, "HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )

        def get_path(path):
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=DEADLINE)
            with contextlib.closing(connection):
                connection.request("GET", path)
                return connection.getresponse().read().decode()

        with gunicorn:
            yield get_path
            os.killpg(gunicorn.pid, signal.SIGKILL)


def test_no_reply_reaches_the_wrong_caller_when_gunicorn_workers_are_killed(direct, get):
    finished = threading.Event()

    def keep_asking(caller):
        for count in itertools.count():
            assert get(f"/{caller}-{count}") == f"{caller}-{count}"
            if finished.is_set():
                return

    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(keep_asking, caller) for caller in "abc"]
        try:
            for kill in range(6):
                stalled = threads.submit(get, f"/stall/{kill}")
                os.kill(int(direct.blpop("stalled", DEADLINE)[1]), signal.SIGKILL)
                assert isinstance(stalled.exception(), ConnectionError)
                direct.rpush(f"gate-{kill}", "late")  # the dead worker's reply sets out now
                assert get("/next") == "next"
        finally:
            finished.set()
    for caller in callers:
        caller.result()
    wait_until(lambda: slotbag.status()["pools"][0]["reclaimed"] == 6)
