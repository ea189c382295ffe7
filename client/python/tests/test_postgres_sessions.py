"""No holder meets another's session, and no way of leaving loses a slot or ends a connection."""

import asyncio
import errno
import gc
import multiprocessing
import os
import signal
import sys

import psycopg
import pytest
from postgres_support import (  # noqa: F401
    ALL_TRACES, LITTER, TRACES, database_fixture, in_child, one, the_pool
)
from support import DEADLINE, output_of, run_python, wait_until

import slotbag
from slotbag.postgres import AsyncConnectionPool, ConnectionPool, PoolClosed


@pytest.fixture
def pool(database):
    with ConnectionPool(database.conninfo, max_size=1, timeout=DEADLINE) as opened:
        yield opened


def ask(pool, query="select pg_backend_pid()"):
    with pool.connection() as conn:
        return one(conn, query)


def test_a_session_carries_over_in_a_process_but_not_to_another(pool):
    with pool.connection() as conn:
        conn.execute(LITTER)
    assert ask(pool, TRACES) == ALL_TRACES
    assert in_child(lambda: (ask(pool, TRACES), ask(pool))) == (0, conn.info.backend_pid)
    with pool.connection() as again:
        assert again is conn and conn.info.parameter_status("TimeZone") == "Etc/UTC"


def test_the_driver_forgets_what_the_server_has(pool):
    with pool.connection() as conn:
        conn.execute("set client_encoding = latin1")
    for _ in range(2):
        with pool.connection() as conn:
            assert [one(conn, "select ascii(%s)", "é") for _ in range(8)] == [233] * 8
            assert one(conn, "select count(*) from pg_prepared_statements") == 1
        assert in_child(lambda: ask(pool, "select count(*) from pg_prepared_statements")) == 0


def test_configure_runs_once_for_each_session_of_each_pool_object(database):
    notices, calls = [], []

    def pool_with(work_mem):
        def configure(conn):
            assert not conn.autocommit and not conn.read_only
            calls.append(work_mem)
            conn.add_notice_handler(lambda notice: notices.append(work_mem))
            conn.autocommit = conn.read_only = True
            if work_mem:
                conn.execute(f"set work_mem = '{work_mem}'")

        return ConnectionPool(database.conninfo, max_size=1, configure=configure)

    pools = {"7MB": pool_with("7MB"), "4MB": pool_with(None)}
    for work_mem in "7MB", "7MB", "4MB", "7MB":
        assert ask(pools[work_mem], "show work_mem") == work_mem
    assert calls == ["7MB", None, "7MB"] and len(database.backends()) == 1
    with pools["7MB"].connection() as conn:
        conn.execute("drop table if exists absent")
    assert notices == ["7MB"]


def test_a_returned_connection_cannot_reach_the_next_holder(pool, database):
    with pool.connection() as stale:
        cursor, backend = stale.cursor(), stale.info.backend_pid
    with ConnectionPool(database.conninfo, max_size=1).connection() as holder:
        holder.pgconn.send_query(b"select pg_sleep(0.05)")
        stale.cancel()
        with pytest.raises(psycopg.OperationalError, match="returned to its pool"):
            stale.execute(LITTER)
        with pytest.raises(psycopg.OperationalError):
            cursor.execute(LITTER)
        stale.close()
        assert holder.pgconn.get_result().status == psycopg.pq.ExecStatus.TUPLES_OK
        assert holder.pgconn.get_result() is None
        assert one(holder, TRACES) == 0
    assert ask(pool) == backend


def test_a_named_cursor_cannot_reach_a_later_borrow(pool):
    with pool.connection() as conn:
        kept = conn.cursor("kept").execute("select 1")
    with pool.connection() as conn:
        conn.execute("select 1")
        with pytest.raises(psycopg.Error, match="closed"):
            kept.scroll(1)
        kept.close()
        assert one(conn, "select 2") == 2


def test_a_forked_child_cannot_reach_what_its_parent_holds(pool):
    def misuse():
        with pytest.raises(psycopg.OperationalError, match="before a fork"):
            conn.execute(LITTER)
        conn.pgconn.finish()
        pool.putconn(conn)

    with pool.connection() as conn:
        conn.execute("select 1")
        in_child(misuse)
        assert one(conn, TRACES) == 0


def test_collection_and_exit_leave_a_returned_connection_open(database):
    program = f"""if True:
        import slotbag
        pool = slotbag.postgres.ConnectionPool({database.conninfo!r}, max_size=1)
        with pool.connection() as conn:
            print(conn.execute("select pg_backend_pid()").fetchone()[0])"""
    backend = int(output_of(run_python("-c", program)))
    assert ask(ConnectionPool(database.conninfo, max_size=1)) == backend
    gc.collect()
    assert ask(ConnectionPool(database.conninfo, max_size=1)) == backend


def test_a_dropped_connection_gives_its_slot_back(pool):
    pool.getconn().execute(LITTER)
    assert ask(pool, TRACES) == 0


def test_a_killed_holders_query_is_cancelled_within_the_roles_limit(pool, database):
    database.ask(f"alter role {database.role} connection limit 1")
    query = "select pg_advisory_lock(7), pg_sleep(1000)"
    holder = multiprocessing.get_context("fork").Process(target=ask, args=(pool, query))
    holder.start()
    database.wait_for_sleeper()
    os.kill(holder.pid, signal.SIGKILL)
    holder.join()
    assert ask(pool, "select pg_try_advisory_lock(7)")
    assert f'too many connections for role "{database.role}"' not in database.server.log.read_text()


def test_a_restart_of_the_daemon_fails_no_borrow(pool):
    with pool.connection() as conn:
        os.kill(slotbag.status()["daemon"]["pid"], signal.SIGKILL)
        assert one(conn, "select 1") == 1
    assert in_child(lambda: ask(pool)) and ask(pool)


class Interruption(BaseException):
    pass


def interrupt_at(step, work):
    """Raises at the adapter's `step`th line, or bytecode if asked. False if there was none."""
    package = os.path.dirname(slotbag.__file__)
    event = "opcode" if os.environ.get("TEST_EVERY_BYTECODE") else "line"

    def trace(frame, what, _):
        nonlocal step
        if not frame.f_code.co_filename.startswith(package) or frame.f_code.co_name == "__del__":
            return None
        frame.f_trace_opcodes = True
        if what == event and (step := step - 1) == 0:
            raise Interruption
        return trace

    sys.settrace(trace)
    try:
        work()
    except Interruption:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:coroutine .* was never awaited")
def test_an_exception_at_any_step_loses_no_slot(database):
    trusted = f"{database.server.admin} application_name={database.role}"
    pool, other = (ConnectionPool(trusted, max_size=1, timeout=DEADLINE) for _ in range(2))
    kept = []

    def work():
        with pool.connection() as conn:
            kept.append(conn)
            assert one(conn, TRACES) == 0

    gc.disable()  # and `kept` holds on to the connection object, as a loop's variable does
    try:
        for step in range(1, 100_000):
            ask(pool)
            with other.connection() as conn:
                conn.execute("set application_name = 'litter'")
            if not interrupt_at(step, work):
                break
    finally:
        gc.enable()
    assert step > 50


@pytest.mark.parametrize("during", ["wait", "reset"])
def test_a_signal_handlers_timeout_is_not_taken_for_the_pools(pool, database, during):
    def handle(*_):
        raise alarm

    alarm = TimeoutError(errno.ETIMEDOUT, "alarm")
    backend, other = ask(pool), ConnectionPool(database.conninfo, max_size=1)
    held = other.getconn()
    if during == "reset":
        other.putconn(held)
        os.kill(backend, signal.SIGSTOP)
    previous = signal.signal(signal.SIGALRM, handle)
    try:
        with pytest.raises(TimeoutError) as caught:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            pool.getconn(2)
    finally:
        signal.signal(signal.SIGALRM, previous)
        os.kill(backend, signal.SIGCONT)
    assert caught.value is alarm
    if during == "wait":
        other.putconn(held)


def test_the_async_pool(database):
    async def configure(conn):
        await conn.execute("set work_mem = '7MB'")
        await conn.commit()

    async def work_mem(pool):
        async with pool.connection() as conn:
            return (await (await conn.execute("show work_mem")).fetchone())[0]

    async def main():
        options = {"max_size": 1, "check": AsyncConnectionPool.check_connection}
        plain = AsyncConnectionPool(database.conninfo, **options)
        async with AsyncConnectionPool(database.conninfo, configure=configure, **options) as pool:
            await pool.wait()
            answers = await asyncio.gather(*map(work_mem, [pool, plain] * 4))
            assert answers == ["7MB", "4MB"] * 4
            await pool.check()
            conn = await pool.getconn()
            await conn.execute("create table t()")
            waiter = asyncio.create_task(pool.getconn(10 * DEADLINE))
            await asyncio.to_thread(wait_until, lambda: the_pool()["waiters"])
        with pytest.raises(PoolClosed):
            await asyncio.wait_for(waiter, DEADLINE)
        await pool.putconn(conn)
        assert await work_mem(plain)

    asyncio.run(main())
    assert database.ask(f"select to_regclass('{database.role}.t')") == [None]


def test_a_task_may_be_cancelled_at_any_await(database):
    pool, other = (AsyncConnectionPool(database.conninfo, max_size=1) for _ in range(2))

    async def run(pool, query):
        async with pool.connection(DEADLINE) as conn:
            await conn.execute(query)

    async def main():
        task = asyncio.create_task(run(pool, "select pg_sleep(1000)"))
        await asyncio.to_thread(database.wait_for_sleeper)
        task.cancel()
        cancelled = [task]
        for steps in range(1, 16):
            await run(other, "select 1")
            cancelled.append(task := asyncio.create_task(run(pool, "select 1")))
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
        await run(other, "select 1")
        await asyncio.wait(cancelled)
        assert all(task.cancelled() or not task.exception() for task in cancelled)
        assert not database.backends("wait_event = 'PgSleep'")

    asyncio.run(main())


def test_greenlets_share_connections(database):
    program = f"""if True:
        from gevent import monkey; monkey.patch_all()
        import gevent, slotbag
        pools = [slotbag.postgres.ConnectionPool({database.conninfo!r}, max_size=2) for _ in "ab"]
        def work(n):
            with pools[n % 2].connection({DEADLINE}) as conn:
                gevent.sleep(0.001)
                return conn.execute("select %s::int", [n]).fetchone()[0]
        print([job.get() for job in [gevent.spawn(work, n) for n in range(32)]])"""
    assert output_of(run_python("-c", program)).strip() == str(list(range(32)))
