"""slotbag.postgres: psycopg's features and psycopg_pool's interface."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import psycopg_pool
import pytest
from postgres_support import database_fixture, in_child, one, the_pool  # noqa: F401
from psycopg.rows import dict_row
from support import DEADLINE, wait_until

import slotbag
from slotbag.postgres import ConnectionPool, PoolClosed, PoolTimeout, TooManyRequests


@pytest.fixture
def pool(database):
    with ConnectionPool(database.conninfo, max_size=1, timeout=DEADLINE) as opened:
        yield opened


def backend_of(pool):
    with pool.connection() as conn:
        return one(conn, "select pg_backend_pid()")


def test_it_lends_one_real_connection_again_and_again(pool, database):
    with pool.connection() as first:
        assert isinstance(first, psycopg.Connection)
        assert [first.info.backend_pid] == [one(first, "select pg_backend_pid()")]
        info = first.info
        assert (info.host, info.port) == ("127.0.0.1", database.server.port)
        assert "secret" not in info.dsn and "127.0.0.1" in info.dsn
    with pool.connection() as second:
        assert second is first
        assert [second.info.backend_pid] == database.backends()
    assert "secret" not in repr(the_pool())


def test_transactions_end_as_in_the_stock_pool(pool, caplog):
    with pool.connection() as conn:
        conn.execute("create table t as select 1 n")
        backend = conn.info.backend_pid
    with pytest.raises(KeyError), pool.connection() as conn:
        conn.execute("insert into t values (2)")
        raise KeyError
    for query in "insert into t values (3)", "insert into t values (4); select 1/0":
        conn = pool.getconn()
        try:
            conn.execute(query)
        except psycopg.errors.DivisionByZero:
            pass
        pool.putconn(conn)
    with pool.connection() as conn:
        assert one(conn, "select array_agg(n) from t") == [1]
        assert conn.info.backend_pid == backend
    assert caplog.text.count("rolling back") == 2


def test_copy_pipelines_and_server_side_cursors(pool):
    with pool.connection() as conn:
        conn.execute("create table t(n int, padding text)")
        with conn.cursor().copy("copy t from stdin") as copy:
            copy.write("".join(f"{n}\t{'x' * 500}\n" for n in range(4000)))
    with pool.connection() as conn:
        with conn.cursor().copy("copy t(n) to stdout") as copy:
            assert sum(1 for _ in copy.rows()) == 4000
        with conn.pipeline():
            cursors = [conn.execute("select %s::int", [n]) for n in range(20)]
        assert [cursor.fetchone()[0] for cursor in cursors] == list(range(20))
        with conn.cursor("named") as cursor:
            assert cursor.execute("select n from t order by n").fetchmany(2) == [(0,), (1,)]


@pytest.mark.parametrize("left_in", ["query", "copy", "pipeline", "closed"])
def test_a_connection_that_is_not_idle_is_replaced(pool, database, left_in):
    conn = pool.getconn()
    backend = conn.info.backend_pid
    if left_in == "query":
        conn.pgconn.send_query(b"select pg_sleep(1000)")
        database.wait_for_sleeper()
    elif left_in == "copy":
        conn.pgconn.exec_(b"copy (select 1) to stdout")
    elif left_in == "pipeline":
        conn.pgconn.enter_pipeline_mode()
    else:
        conn.close()
    pool.putconn(conn)
    assert conn.closed and pool.get_stats()["returns_bad"] == 1
    assert [backend_of(pool)] == database.backends() != [backend]


@pytest.mark.parametrize("way", ["cancel", "cancel_safe", "ctrl-c"])
def test_a_query_can_be_cancelled(pool, database, way):
    if way == "cancel_safe" and not hasattr(psycopg.Connection, way):
        way = "cancel"

    def cancel():
        database.wait_for_sleeper()
        if way == "ctrl-c":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        else:
            getattr(conn, way)()

    expected = KeyboardInterrupt if way == "ctrl-c" else psycopg.errors.QueryCanceled
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor() as threads, pool.connection() as conn:
        cancelling = threads.submit(cancel)
        with pytest.raises(expected):
            conn.execute("select pg_sleep(1000)")
        cancelling.result()
        conn.rollback()
        assert one(conn, "select 1") == 1
    signal.signal(signal.SIGINT, previous)
    assert backend_of(pool)


def test_kwargs_and_a_connection_class_are_honoured(database):
    class Own(psycopg.Connection):
        @classmethod
        def connect(cls, *arguments, **options):
            conn = super().connect(*arguments, **options)
            conn.execute("set work_mem = '7MB'")
            return conn

    kwargs = {"autocommit": True, "row_factory": dict_row, "application_name": "shop"}
    query = "select current_setting('application_name') a, current_setting('work_mem') b"
    for cls, work_mem in (psycopg.Connection, "4MB"), (Own, "7MB"):
        pool = ConnectionPool(database.conninfo, max_size=1, kwargs=kwargs, connection_class=cls)
        for _ in range(2):
            with pool.connection() as conn:
                assert isinstance(conn, cls) and conn.autocommit
                assert conn.execute(query).fetchone() == {"a": "shop", "b": work_mem}
            in_child(lambda: pool.putconn(pool.getconn()))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_patched_connect_that_makes_another_class_is_refused(pool, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError, match="ignores the class"):
        patch.setattr(psycopg.Connection, "connect", psycopg.Connection.connect)
        pool.getconn()
    assert backend_of(pool)


def test_a_pool_that_was_made_elsewhere(database):
    made = slotbag.Pool("shop", slots=1, connect=database.conninfo)
    first, second = ConnectionPool(pool=made), ConnectionPool(pool="shop")
    with first.connection() as conn:
        assert conn.info.user == database.role
        conn.execute("set work_mem = '7MB'")
    with second.connection() as conn:
        assert one(conn, "show work_mem") == "4MB"
    with pytest.raises(ValueError, match="its own settings"):
        ConnectionPool(pool=made, max_size=2)
    with pytest.raises(ValueError, match="not a pool of connections"):
        ConnectionPool(pool=slotbag.Pool("count", slots=1)).getconn()


def test_the_environment_says_where_to_connect(database, monkeypatch):
    for key, value in database.parameters.items():
        monkeypatch.setenv("PG" + key.upper().replace("DBNAME", "DATABASE"), str(value))
    for name in "first", "second":
        monkeypatch.setenv("PGAPPNAME", name)
        with ConnectionPool(max_size=1) as pool, pool.connection() as conn:
            assert one(conn, "select current_user || current_setting('application_name')") == (
                database.role + name
            )


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"num_workers": 3}, TypeError, "num_workers"),
        ({"kwargs": dict}, TypeError, "functions"),
        ({"min_size": 3, "max_size": 2}, ValueError, "min_size is 3"),
        ({"min_size": 0}, ValueError, "at least 1"),
        ({"kwargs": {"colour": "red"}}, psycopg.ProgrammingError, "colour"),
        ({"connection_class": psycopg.AsyncConnection}, TypeError, "derive from Connection"),
        ({"max_lifetime": -1}, ValueError, "max_lifetime"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        ConnectionPool("host=/nonexistent", **options)


def test_a_wrong_password_fails_as_in_psycopg_even_if_the_pool_exists(database):
    wrong = ConnectionPool(database.conninfo, kwargs={"password": "wrong"}, max_size=2, min_size=0)
    right = ConnectionPool(database.conninfo, max_size=2, min_size=0)
    for _ in range(2):
        with pytest.raises(psycopg.OperationalError, match="password authentication") as caught:
            wrong.getconn(timeout=DEADLINE)
        assert not isinstance(caught.value, PoolTimeout)
        assert backend_of(right)


def test_reset_and_check(database):
    returned = []
    pool = ConnectionPool(
        database.conninfo, max_size=1, reset=returned.append, check=ConnectionPool.check_connection
    )
    backend = backend_of(pool)
    assert len(returned) == 1
    pool.check()
    assert backend_of(pool) == backend
    database.ask(f"select pg_terminate_backend({backend})")
    assert backend_of(pool) != backend


@pytest.mark.parametrize("callback", ["configure", "check", "reset"])
@pytest.mark.parametrize("query", ["select 1", "select 1/0"])
def test_a_connection_that_a_callback_fails_on_is_replaced(database, callback, query):
    spoiled = []

    def fail_once(conn):
        if not spoiled:
            spoiled.append(conn.info.backend_pid)
            conn.execute(query)

    pool = ConnectionPool(database.conninfo, max_size=1, **{callback: fail_once})
    backend_of(pool)
    assert backend_of(pool) != spoiled[0]


def test_waiting_finds_a_broken_configure(database):
    pool = ConnectionPool[psycopg.Connection](database.conninfo, max_size=1, configure=int)
    backend_of(ConnectionPool(database.conninfo, max_size=1))
    with pytest.raises(PoolTimeout, match="configure failed: TypeError"):
        pool.wait(0)
    assert pool.closed


def test_timeouts_and_max_waiting(database):
    pool = ConnectionPool(database.conninfo, max_size=1, max_waiting=1, timeout=DEADLINE)
    with ThreadPoolExecutor() as threads:
        with pool.connection():
            with pytest.raises(psycopg_pool.PoolTimeout, match=str(os.getpid())):
                pool.getconn(timeout=0.01)
            waiter = threads.submit(backend_of, pool)
            wait_until(lambda: the_pool()["waiters"])
            with pytest.raises(TooManyRequests):
                pool.getconn()
        assert waiter.result()
    stats = pool.pop_stats()
    assert (stats["requests_num"], stats["requests_errors"], stats["pool_size"]) == (4, 2, 1)
    assert "requests_num" not in pool.get_stats()


def test_opening_and_closing(database):
    pool = ConnectionPool(database.conninfo, max_size=1, open=False, timeout=10 * DEADLINE)
    with pytest.raises(PoolClosed, match="not open yet"):
        pool.getconn()
    pool.open(wait=True)
    assert len(database.backends()) == 1
    with ThreadPoolExecutor() as threads, pool.connection() as conn:
        waiter = threads.submit(pool.getconn)
        wait_until(lambda: the_pool()["waiters"])
        pool.close()
        assert isinstance(waiter.exception(DEADLINE), PoolClosed)
        backend = one(conn, "select pg_backend_pid()")
    assert conn.closed and pool.closed
    with pytest.raises(psycopg.OperationalError, match="cannot be reused"):
        pool.open()
    assert backend_of(ConnectionPool(database.conninfo, max_size=1)) == backend


def test_a_connection_goes_back_only_once_and_only_to_its_pool(pool, database):
    conn = pool.getconn()
    with pytest.raises(ValueError, match="comes from pool"):
        ConnectionPool(database.conninfo).putconn(conn)
    pool.putconn(conn)
    with pytest.raises(ValueError, match="any pool"):
        pool.putconn(conn)


def test_close_returns(database):
    pool = ConnectionPool(database.conninfo, max_size=1, close_returns=True)
    with pool.connection() as conn:
        conn.close()
    assert not conn.closed and backend_of(pool) == conn.info.backend_pid


def test_resize_and_drain(pool, database):
    backend = backend_of(pool)
    pool.resize(2, 3)
    pool.wait()
    with pool.connection(), pool.connection(), pool.connection():
        assert len(database.backends()) == pool.get_stats()["pool_max"] == 3
    pool.resize(1)
    pool.drain()
    wait_until(lambda: backend not in database.backends())


def test_a_restart_of_the_server_is_waited_out(database):
    given_up = []
    pool = ConnectionPool(
        database.conninfo, max_size=1, reconnect_timeout=0, reconnect_failed=given_up.append
    )
    backend_of(pool)
    database.close()
    with ThreadPoolExecutor() as threads:
        database.server.stop()
        try:
            waiter = threads.submit(backend_of, pool)
            wait_until(lambda: given_up or waiter.done())
            with pytest.raises(PoolTimeout, match="refused"):
                ConnectionPool(database.conninfo, max_size=1).wait(0)
        finally:
            database.server.start()
        assert waiter.result() and given_up[0] is pool
