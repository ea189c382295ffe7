"""A Redis server for one test, and clients that reach it through slotbag."""

import asyncio
import inspect
import socket
import subprocess

import pytest
import redis.asyncio
from support import DEADLINE, wait_until

import slotbag

HAS_RESP3 = redis.VERSION >= (5,)


def listens(address):
    """Not through redis-py, which leaks the socket of a refused connection."""
    with socket.socket(socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX) as probe:
        return probe.connect_ex(address) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def python_parser(is_async, protocol=2):
    """As if hiredis were not installed."""
    if HAS_RESP3:
        return getattr(redis._parsers, f"_{'Async' * is_async}RESP{protocol}Parser")
    return (redis.asyncio if is_async else redis).connection.PythonParser


class Awaited:
    """Makes an asyncio client block, so that one test serves both kinds."""

    def __init__(self, wrapped, loop):
        self._wrapped, self._loop = wrapped, loop

    def _finish(self, result):
        if inspect.iscoroutine(result):
            result = self._loop.run_until_complete(result)
        is_ours = type(result).__module__.startswith(("redis.asyncio", "slotbag.redis"))
        return Awaited(result, self._loop) if is_ours else result

    def __getattr__(self, name):
        found = getattr(self._wrapped, name)
        if not inspect.ismethod(found):
            return self._finish(found)

        def call(*args, **options):
            args = [each._wrapped if isinstance(each, Awaited) else each for each in args]
            return self._finish(found(*args, **options))

        return call

    def __enter__(self):
        return self._finish(self._wrapped.__aenter__())

    def __exit__(self, *exception):
        self._finish(self._wrapped.__aexit__(*exception))


@pytest.fixture
def start_redis(run_dir, start):
    """Starts a server on the Unix socket RUN_DIR/NAME, and gives an ordinary client of it."""
    clients = []

    def start_server(name, *more):
        path = str(run_dir / name)
        options = ["--port", "0", "--unixsocket", path, "--save", "", "--hz", "100", *more]
        process = start("redis-server", *options, cwd=run_dir, stdout=subprocess.DEVNULL)
        wait_until(lambda: listens(path))
        clients.append(redis.Redis(unix_socket_path=path))
        clients[-1].process = process
        assert clients[-1].ping()
        return clients[-1]

    yield start_server
    for client in clients:
        client.connection_pool.disconnect()


@pytest.fixture
def direct(start_redis):
    return start_redis("redis")


@pytest.fixture
def url(run_dir):
    return f"unix://{run_dir}/redis"


@pytest.fixture
def flavour():
    """Words for how clients are made. Tests override this with parameters."""
    return "sync"


@pytest.fixture
def connect(url, flavour):
    """Makes clients, each with a pool object of its own. All have the same one connection."""
    loop = asyncio.new_event_loop()
    is_async = "async" in flavour
    defaults = {"max_connections": 1, "timeout": DEADLINE}
    if "resp3" in flavour:
        defaults["protocol"] = 3
    if "python" in flavour:
        defaults["parser_class"] = python_parser(is_async, defaults.get("protocol", 2))

    def make_client(url=url, **options):
        options = {**defaults, **options}
        if not is_async:
            pool = slotbag.redis.ConnectionPool.from_url(url, **options)
            return redis.Redis(connection_pool=pool)
        pool = slotbag.redis.AsyncConnectionPool.from_url(url, **options)
        return Awaited(redis.asyncio.Redis(connection_pool=pool), loop)

    yield make_client
    loop.close()


both_kinds = pytest.mark.parametrize("flavour", ["sync", "async"])
every_flavour = pytest.mark.parametrize(
    "flavour",
    [
        f"{kind}-{parser}-{protocol}"
        for kind in ("sync", "async")
        for parser in ("default", "python")
        for protocol in ("resp2", "resp3")[:1 + HAS_RESP3]
    ],
)
