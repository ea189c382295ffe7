import contextlib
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
from support import DEADLINE, SOURCE, wait_until

import slotbag
from slotbag.redis import ConnectionPool


def listens(path):
    """Not through redis-py, which leaks the socket of a refused connection."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@pytest.fixture
def url(run_dir):
    return f"unix://{run_dir}/redis"


@pytest.fixture
def direct(run_dir, start, url):
    """Starts a server, and gives an ordinary client of it."""
    options = ["--port", "0", "--unixsocket", run_dir / "redis", "--save", ""]
    start("redis-server", *options, cwd=run_dir, stdout=subprocess.DEVNULL)
    wait_until(lambda: listens(run_dir / "redis"))
    client = redis.Redis.from_url(url)
    assert client.ping()
    yield client
    client.connection_pool.disconnect()


@pytest.fixture
def connect(direct, url):
    """Each client stands for another process. All have the same one connection."""

    def make_client(**options):
        options = {"max_connections": 1, "timeout": DEADLINE, **options}
        return redis.Redis(connection_pool=ConnectionPool.from_url(url, **options))

    return make_client


def test_ordinary_use_keeps_one_connection(connect):
    client, other = connect(), connect(decode_responses=True)
    first = client.client_id()
    client.set("key", "value")
    with pytest.raises(redis.ResponseError):
        client.incr("key")
    assert client.pipeline().set("n", 1).incr("n").execute() == [True, 2]
    assert client.transaction(lambda pipe: (pipe.multi(), pipe.incr("n")), "n") == [3]
    with client.pipeline() as pipe:
        pipe.watch("n")
    assert (other.get("key"), other.client_id()) == ("value", first)


def leave_a_reply_unread(client):
    connection = client.connection_pool.get_connection("BLPOP")
    connection.send_command("BLPOP", "nothing", 0)
    client.connection_pool.release(connection)


def time_out(client):
    with pytest.raises(redis.TimeoutError):
        client.blpop("nothing")


def subscribe(client):
    with client.pubsub() as listener:
        listener.subscribe("news")
        assert listener.get_message(timeout=DEADLINE)["type"] == "subscribe"


SPOILERS = {
    "unread": leave_a_reply_unread,
    "timeout": time_out,
    "subscribe": subscribe,
    "select": lambda client: client.select(1),
    "multi": lambda client: client.execute_command("multi"),
    "watch": lambda client: client.execute_command("WATCH", "key"),
    "setname": lambda client: client.execute_command("client", "setname", "mine"),
    "pipelined": lambda client: client.pipeline(transaction=False).select(1).ping().execute(),
}


@pytest.mark.parametrize("how", SPOILERS)
def test_a_spoilt_connection_is_never_reused(connect, how):
    other = connect()
    first = other.client_id()
    SPOILERS[how](connect(socket_timeout=0.01 if how == "timeout" else None))
    assert other.client_id() != first


def test_each_database_and_login_has_its_own_connections(connect, direct):
    direct.execute_command("ACL SETUSER", "ann", "on", ">secret", "~*", "+@all")
    login = {"db": 1, "username": "ann", "password": "secret"}
    connect(**login).set("key", "one")
    assert connect().get("key") is None
    again = connect(**login)
    assert (again.get("key"), again.acl_whoami()) == (b"one", "ann")
    direct.client_kill_filter(user="ann")
    assert (again.get("key"), again.acl_whoami()) == (b"one", "ann")


def test_a_full_pool_raises_a_connection_error(connect):
    with connect().client(), pytest.raises(redis.ConnectionError, match="1 of 1 slots held"):
        connect(timeout=0).ping()


def test_another_max_connections_is_a_warning(connect):
    assert connect().ping()
    with pytest.warns(RuntimeWarning, match="slots=1, not 2"):
        assert connect(max_connections=2).ping()


def test_a_named_pool_keeps_its_own_session(direct, run_dir):
    slotbag.Pool("cache", slots=1, connect=f"unix:{run_dir}/redis", protocol="redis")
    assert redis.Redis(connection_pool=ConnectionPool("cache")).ping()
    with pytest.raises(ValueError, match="carry over"):
        ConnectionPool("cache", db=1)
    for option in ({"protocol": 3}, {"credential_provider": object()}, {"redis_connect_func": id}):
        with pytest.raises(ValueError, match="cannot be shared"):
            ConnectionPool(**option)
    with pytest.raises(ValueError, match="TLS"):
        ConnectionPool.from_url("rediss://localhost")


def test_a_child_does_not_use_the_connection_that_its_parent_holds(connect):
    with connect(max_connections=2).client() as client:
        ours = client.client_id()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(client.client_id() == ours)
        )
        child.start()
        child.join(DEADLINE)
        assert (child.exitcode, client.client_id()) == (0, ours)


@pytest.fixture
def get(direct, url):
    """Starts gunicorn, and gives a function that asks it for a path."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=4", "--timeout=0", f"--bind=fd://{listener.fileno()}"]
        gunicorn = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "echo_app"],
            cwd=SOURCE / "tests",
            env={**os.environ, "REDIS_URL": url},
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
            for kill in range(12):
                stalled = threads.submit(get, f"/stall/{kill}")
                os.kill(int(direct.blpop("stalled", DEADLINE)[1]), signal.SIGKILL)
                assert isinstance(stalled.exception(), ConnectionError)
                direct.rpush(f"gate-{kill}", "late")  # the dead worker's reply sets out now
                assert get("/next") == "next"
        finally:
            finished.set()
    for caller in callers:
        caller.result()
    wait_until(lambda: slotbag.status()["pools"][0]["reclaimed"] == 12)
