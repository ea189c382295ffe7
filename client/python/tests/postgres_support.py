"""One PostgreSQL for all the tests, and a role for each test."""

import atexit
import functools
import itertools
import multiprocessing
import os
import sys

import psycopg
import pytest
from psycopg import sql
from psycopg.conninfo import make_conninfo
from support import DEADLINE, SOURCE, wait_until

import slotbag

sys.path.append(str(SOURCE / "bench"))
from postgres_server import PASSWORD, Postgres  # noqa: E402

_numbers = itertools.count()


@functools.cache
def server():
    started, owner = Postgres(), os.getpid()
    atexit.register(lambda: os.getpid() == owner and started.remove())
    return started


class Database:
    """A role with a schema of its own, and a superuser's view of what the role does."""

    def __init__(self):
        self.server = server()
        self.role = f"app{next(_numbers)}"
        self.parameters = {
            "host": "127.0.0.1",
            "port": self.server.port,
            "dbname": "postgres",
            "user": self.role,
            "password": PASSWORD,
        }
        self.conninfo = make_conninfo(**self.parameters)
        self._admin = None
        self.ask(f"create role {self.role} login createdb; create schema authorization {self.role}")
        self.set_password(PASSWORD)

    def set_password(self, password):
        self.ask(sql.SQL(f"alter role {self.role} password {{}}").format(password))

    def ask(self, query):
        if not self._admin:
            self._admin = psycopg.connect(self.server.admin, autocommit=True)
        cursor = self._admin.execute(query)
        return [row[0] for row in cursor] if cursor.description else None

    def backends(self, condition="true"):
        return self.ask(
            f"select pid from pg_stat_activity where usename = '{self.role}' and {condition}"
        )

    def wait_for_sleeper(self):
        return wait_until(lambda: self.backends("wait_event = 'PgSleep'"))[0]

    def close(self):
        if self._admin:
            self._admin.close()
        self._admin = None


@pytest.fixture(name="database")
def database_fixture(monkeypatch):
    for key in [key for key in os.environ if key.startswith("PG")]:
        monkeypatch.delenv(key)
    made = Database()
    yield made
    made.close()


def one(conn, query, *parameters):
    with conn.cursor() as cursor:
        cursor.execute(query, parameters or None)
        return cursor.fetchone()[0]


def in_child(function):
    """The result of a call in a forked process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(function()))
    with ours:
        with theirs:
            child.start()
        assert ours.poll(DEADLINE)
        result = ours.recv()
    child.join()
    child.close()
    return result


def the_pool():
    (entry,) = slotbag.status()["pools"]
    return entry


# Leaves one of each kind of thing that a session can have. Afterwards, TRACES counts them.
LITTER = """
    set application_name = 'litter'; set timezone = 'Asia/Tokyo';
    select set_config('shop.user', 'litter', false); select pg_advisory_lock(7);
    create temporary table litter(n int); listen litter; prepare litter as select 1;
    declare litter cursor with hold for select 1"""
TRACES = """
    select (current_setting('application_name') = 'litter')::int
        + (current_setting('timezone') = 'Asia/Tokyo')::int
        + (coalesce(current_setting('shop.user', true), '') = 'litter')::int
        + (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid())
        + (to_regclass('pg_temp.litter') is not null)::int
        + (select count(*) from pg_listening_channels())
        + (select count(*) from pg_prepared_statements where name = 'litter')
        + (select count(*) from pg_cursors where name = 'litter')"""
ALL_TRACES = 8
