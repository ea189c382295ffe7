"""slotbag.sqlalchemy, with each driver that this version of SQLAlchemy has."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from postgres_support import (  # noqa: F401
    ALL_TRACES, LITTER, PASSWORD, TRACES, database_fixture, in_child
)
from sqlalchemy import event, exc, text
from support import DEADLINE, wait_until

from slotbag.sqlalchemy import create_async_engine, create_engine

IS_CURRENT = not sqlalchemy.__version__.startswith("1.")


def url_of(database, driver):
    parts = database.role, PASSWORD, "127.0.0.1", database.server.port, "postgres"
    return sqlalchemy.engine.URL.create(f"postgresql+{driver}", *parts)


@pytest.fixture(params=["psycopg2", "psycopg"] if IS_CURRENT else ["psycopg2"])
def url(request, database):
    return url_of(database, request.param)


def ask(engine, query="select pg_backend_pid()"):
    with engine.begin() as conn:
        return conn.execute(text(query)).scalar()


def test_connect_listeners_run_for_each_session(url):
    engine = create_engine(url, pool_size=1, isolation_level="SERIALIZABLE")
    drivers = []

    @event.listens_for(engine, "connect")
    def set_up(driver, record):
        assert not record.info
        record.info["seen"] = True
        drivers.append(driver)
        driver.cursor().execute("set work_mem = '7MB'")
        driver.commit()

    state = "select current_setting('work_mem') || current_setting('transaction_isolation')"
    with engine.begin() as conn:
        conn.execute(text(LITTER))
    backend = ask(engine)
    assert (ask(engine, TRACES), len(drivers)) == (ALL_TRACES, 1)
    assert in_child(lambda: (ask(engine, TRACES), ask(engine, state))) == (0, "7MBserializable")
    assert ask(create_engine(url, pool_size=1), state) == "4MBread committed"
    assert (ask(engine, state), ask(engine)) == ("7MBserializable", backend)
    assert drivers == [drivers[0]] * 2


def test_an_open_transaction_is_rolled_back_whatever_the_options(url):
    engine = create_engine(url, pool_size=1, pool_reset_on_return=None)
    backend = ask(engine)
    raw = engine.raw_connection()
    raw.cursor().execute("create table t()")
    driver = raw.driver_connection
    raw.close()
    with pytest.raises(engine.dialect.dbapi.Error, match="returned to its pool"):
        driver.cursor()
    assert (ask(engine, "select to_regclass('t')"), ask(engine)) == (None, backend)


def test_a_named_cursor_is_dead_after_a_return(url):
    engine = create_engine(url, pool_size=1)
    backend = ask(engine)
    for is_closed in True, False:
        raw = engine.raw_connection()
        kept = raw.cursor("kept", withhold=True)
        kept.execute("select 1")
        raw.commit()
        if is_closed:
            kept.close()
        raw.close()
        assert (ask(engine) == backend) == is_closed
    with engine.begin() as conn:
        assert not conn.execute(text("select 1 from pg_cursors where name = 'kept'")).scalar()
        with pytest.raises(engine.dialect.dbapi.Error, match="closed"):
            kept.fetchone()
        kept.close()
        assert conn.execute(text("select 1")).scalar() == 1


@pytest.mark.parametrize("way", ["invalidate", "soft", "detach", "dispose", "terminate"])
def test_a_connection_is_replaced_when_sqlalchemy_gives_it_up(url, database, way):
    engine = create_engine(url, pool_size=1, pool_pre_ping=True)
    backend = ask(engine)
    with engine.connect() as conn:
        if way == "soft":
            conn.connection.invalidate(soft=True)
        elif way == "dispose":
            engine.dispose()
        elif way == "terminate":
            with pytest.raises(exc.OperationalError):
                conn.execute(text("select pg_terminate_backend(pg_backend_pid())"))
        else:
            getattr(conn, way)()
    wait_until(lambda: backend not in database.backends())
    assert [ask(engine)] == database.backends()


def test_a_checkout_listener_may_ask_for_another_connection(url):
    engine = create_engine(url, pool_size=1)
    backend, failures = ask(engine), [exc.DisconnectionError()]

    @event.listens_for(engine, "checkout")
    def fail_once(*_):
        if failures:
            raise failures.pop()

    assert ask(engine) != backend and engine.pool.checkedout() == 0


def test_failures_are_sqlalchemys(url):
    engine = create_engine(url, pool_size=1, max_overflow=1, pool_timeout=DEADLINE)
    impatient = create_engine(url, pool_size=1, max_overflow=1, pool_timeout=0.01)
    with engine.connect(), engine.connect(), pytest.raises(exc.TimeoutError):
        impatient.connect()
    with pytest.raises(exc.OperationalError, match="password authentication"):
        create_engine(url.set(password="wrong")).connect()
    with pytest.raises(exc.OperationalError, match='"absent" does not exist'):
        create_engine(url.set(database="absent")).connect()


def test_a_pool_above_the_roles_limit_uses_the_connections_that_it_has(database):
    def work(n):
        return ask(engine, f"select {n} from pg_sleep(0.02)")

    database.ask(f"alter role {database.role} connection limit 1")
    engine = create_engine(url_of(database, "psycopg2"), pool_size=4, pool_timeout=DEADLINE)
    ask(engine)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(12))) == list(range(12))


def test_what_cannot_be_honoured_is_refused(url):
    for options in {"pool_size": 0}, {"max_overflow": -1}, {"poolclass": sqlalchemy.pool.NullPool}:
        with pytest.raises(exc.ArgumentError, match=min(options)):
            create_engine(url, **options)
    with pytest.raises(exc.ArgumentError, match="not sqlite"):
        create_engine("sqlite://")
    engine = create_engine(url)
    event.listen(engine, "do_connect", lambda *_: None)
    with pytest.raises(exc.ArgumentError, match="do_connect"):
        engine.connect()


def test_psycopg2_is_told_how_to_get_the_date_style_that_it_needs(database):
    database.ask(f"alter role {database.role} set datestyle = 'German'")
    url = url_of(database, "psycopg2")
    with pytest.raises(exc.OperationalError, match="DateStyle=ISO"):
        create_engine(url).connect()
    engine = create_engine(url, connect_args={"options": "-c DateStyle=ISO"})
    assert ask(engine, "select date '2001-02-03'").day == 3


if IS_CURRENT:

    def test_the_async_engine(database):
        url = url_of(database, "psycopg")
        engines = [create_async_engine(url, pool_size=1) for _ in range(2)]

        async def run(engine, query):
            async with engine.begin() as conn:
                return (await conn.execute(text(query))).scalar()

        async def main():
            sleeper = asyncio.create_task(run(engines[0], "select pg_sleep(1000)"))
            await asyncio.to_thread(database.wait_for_sleeper)
            sleeper.cancel()
            answers = await asyncio.gather(*(run(engines[n % 2], f"select {n}") for n in range(8)))
            assert answers == list(range(8)) and len(database.backends()) == 1

        asyncio.run(main())
