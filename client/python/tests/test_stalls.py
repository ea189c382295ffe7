"""A server or a daemon that is stopped, under crowds of tasks and greenlets."""

import asyncio
import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis.asyncio
from postgres_support import database_fixture  # noqa: F401
from redis_fixtures import free_port
from support import DEADLINE, output_of, run_python

import slotbag
from slotbag import _adapters, _slotbag
from slotbag._login_errors import ConnectError
from slotbag.redis import AsyncConnectionPool, _server


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_adapters, "LEAST_LOGIN", 0.05)
    monkeypatch.setattr(_server, "LONG_WAIT", 0.05)


def test_tasks_share_a_failing_login_and_leave_the_executor_alone(direct, url, monkeypatch):
    requests, control = [], _slotbag.control
    monkeypatch.setattr(_slotbag, "control", lambda *a: requests.append(a[0]) or control(*a))

    async def main():
        refusing = ThreadPoolExecutor()
        refusing.shutdown()
        asyncio.get_running_loop().set_default_executor(refusing)
        pool = AsyncConnectionPool.from_url(url, socket_timeout=0.1)
        client = redis.asyncio.Redis(connection_pool=pool)
        return await asyncio.gather(*(client.ping() for _ in range(20)), return_exceptions=True)

    with stopped(direct.process.pid):
        errors = asyncio.run(main())
    assert all(isinstance(error, redis.TimeoutError) for error in errors)
    assert requests.count("create") == 1


def test_a_task_keeps_its_own_deadline_behind_anothers_login(direct, run_dir, impatient):
    shared = _adapters.SharedPool(
        "redis", server="x", size=1, connect=f"unix:{run_dir}/redis", protocol="redis"
    )

    async def main():
        with stopped(direct.process.pid):
            first = asyncio.create_task(shared.open_async(DEADLINE))
            await asyncio.sleep(0)
            second = asyncio.create_task(shared.open_async(DEADLINE))
            with pytest.raises(ConnectError, match="timed out"):
                await shared.borrow_async(0)
            first.cancel()
        assert await second is shared.pool

    asyncio.run(main())


def test_the_socket_timeouts_bound_the_first_login(connect, start_redis, impatient):
    port = free_port()
    server = start_redis("redis", "--bind", "127.0.0.1", "--port", str(port)).process
    url = f"redis://127.0.0.1:{port}"
    slotbag.Pool("to-start-the-daemon", slots=1)
    with stopped(server.pid):
        with pytest.raises(redis.TimeoutError):
            connect(url, db=1, socket_timeout=0.05, socket_connect_timeout=1000).ping()
        resume = threading.Timer(0.25, server.send_signal, [signal.SIGCONT])
        resume.start()
        assert connect(url, socket_timeout=DEADLINE, timeout=None).ping()
    resume.join()


async def waits_without_blocking(steps):
    """The steps cannot end before the daemon goes on, which only the loop can make it do."""
    with stopped(slotbag.status()["daemon"]["pid"]):
        task = asyncio.ensure_future(steps)
        await asyncio.sleep(0.02)
        assert not task.done()
    return await task


def test_a_redis_refresh_does_not_block_the_loop(direct, url):
    async def main():
        client = redis.asyncio.Redis(connection_pool=AsyncConnectionPool.from_url(url))
        before = await client.client_id()
        await client.connection_pool.disconnect()
        both = asyncio.gather(client.client_id(), client.client_id())
        assert before not in await waits_without_blocking(both)

    asyncio.run(main())


def test_an_engines_dispose_does_not_block_the_loop(database):
    sqlalchemy = pytest.importorskip("sqlalchemy", "2.0.16")
    from slotbag.sqlalchemy import create_async_engine

    async def main():
        engine = create_async_engine("postgresql+psycopg://", connect_args=database.parameters)
        async with engine.connect() as conn:
            await conn.execute(sqlalchemy.text("select 1"))
        await waits_without_blocking(engine.dispose())
        engine.sync_engine.dispose()

    asyncio.run(main())


def test_greenlets_open_the_pool_once_and_a_refresh_does_not_block_their_hub(direct, url):
    program = f"""if True:
        from gevent import monkey; monkey.patch_all()
        import gevent, os, redis, signal, slotbag.redis
        opened, init = [], slotbag.Pool.__init__
        slotbag.Pool.__init__ = lambda *args, **more: opened.append(init(*args, **more))
        pool = slotbag.redis.ConnectionPool.from_url({url!r}, max_connections=1)
        client = redis.Redis(connection_pool=pool)
        gevent.joinall([gevent.spawn(client.ping) for _ in range(50)], raise_error=True)

        before, daemon = client.client_id(), slotbag.status()["daemon"]["pid"]
        pool.disconnect()
        os.kill(daemon, signal.SIGSTOP)
        waiter = gevent.spawn(client.client_id)
        gevent.sleep(0.02)
        was_done = waiter.ready()
        os.kill(daemon, signal.SIGCONT)
        print(len(opened), was_done, waiter.get() == before)"""
    assert output_of(run_python("-c", program)) == "1 False False\n"
