"""slotbag.django. Django's settings are global, so its test runner gets a process of its own."""

import os

import django
import pytest
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError
from django.db.utils import ConnectionHandler
from postgres_support import (  # noqa: F401
    ALL_TRACES, LITTER, PASSWORD, TRACES, database_fixture, in_child, one
)
from support import output_of, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.cgi. is deprecated")  # Django 3.2 imports it


def settings_of(database, **changes):
    return {
        "ENGINE": "slotbag.django",
        "NAME": "postgres",
        "USER": database.role,
        "PASSWORD": PASSWORD,
        "HOST": "127.0.0.1",
        "PORT": database.server.port,
        "OPTIONS": {"pool": {"max_size": 1}},
        **changes,
    }


def wrapper_for(database, **changes):
    if not settings.configured:
        settings.configure()
        django.setup()
    settings.USE_TZ = True
    return ConnectionHandler({"default": settings_of(database, **changes)})["default"]


def request(wrapper, query="select pg_backend_pid()"):
    try:
        return one(wrapper, query)
    finally:
        wrapper.close_if_unusable_or_obsolete()  # as at the end of a request


def test_each_session_is_set_up(database):
    options, role = {"pool": {"max_size": 1}}, database.role
    if django.VERSION >= (4, 2):
        options["assume_role"] = role = f"{role}_owner"
        database.ask(f"create role {role} role {database.role}")
    rome = wrapper_for(database, TIME_ZONE="Europe/Rome", OPTIONS=options)
    plain = wrapper_for(database)
    state = "select current_setting('timezone') || current_user"
    with plain.cursor() as cursor:
        cursor.execute(LITTER)
    assert request(plain, TRACES) == ALL_TRACES
    for _ in range(2):
        assert request(rome, state) == f"Europe/Rome{role}"
        assert in_child(lambda: (request(plain, TRACES), request(plain, state))) == (
            0, f"UTC{database.role}"
        )
    assert [request(rome)] == [request(plain)] == database.backends()


@pytest.mark.parametrize("by_sql", [False, True])
def test_closing_rolls_back(database, by_sql):
    wrapper = wrapper_for(database, CONN_HEALTH_CHECKS=True)
    backend = request(wrapper)
    wrapper.set_autocommit(by_sql)
    with wrapper.cursor() as cursor:
        cursor.execute("begin; " * by_sql + "create table t()")
    wrapper.close()
    assert not wrapper.is_usable()
    assert (request(wrapper, "select to_regclass('t')"), request(wrapper)) == (None, backend)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_half_read_cursor_cannot_abort_a_later_request(database):
    wrapper = wrapper_for(database)
    kept = wrapper.chunked_cursor()  # as QuerySet.iterator() makes
    kept.execute("select generate_series(1, 50)")
    kept.fetchmany(5)
    wrapper.close()
    assert in_child(lambda: request(wrapper, "select 1")) == 1
    wrapper.set_autocommit(False)
    assert one(wrapper, "select 1") == 1
    kept.close()
    assert one(wrapper, "select 2") == 2
    wrapper.close()


def test_failures_are_djangos(database):
    with pytest.raises(OperationalError, match="password authentication"):
        request(wrapper_for(database, PASSWORD="wrong"))
    with pytest.raises(ImproperlyConfigured, match="CONN_MAX_AGE"):
        request(wrapper_for(database, CONN_MAX_AGE=60))
    with pytest.raises(ImproperlyConfigured, match="num_workers"):
        request(wrapper_for(database, OPTIONS={"pool": {"num_workers": 1}}))
    holder = wrapper_for(database)
    holder.ensure_connection()
    with pytest.raises(OperationalError, match=str(os.getpid())):
        request(wrapper_for(database, OPTIONS={"pool": {"max_size": 1, "timeout": 0.01}}))
    holder.close()


def test_the_test_runner_makes_copies_and_drops_its_databases(database, tmp_path):
    main = settings_of(database, NAME=database.role, OPTIONS={"pool": {"max_size": 2}})
    databases = {"default": main, "replica": {**main, "TEST": {"MIRROR": "default"}}}
    (tmp_path / "site_settings.py").write_text(f"SECRET_KEY = 'x'\nDATABASES = {databases!r}")
    (tmp_path / "test_site.py").write_text("""if True:
        from django.db import connections
        from django.test import TransactionTestCase
        class First(TransactionTestCase):
            databases = "__all__"
            def test(self):
                for connection in connections.all():
                    with connection.cursor() as cursor:
                        cursor.execute("select current_database()")
                        print(cursor.fetchone()[0], flush=True)
        class Second(First):
            pass""")
    command = "-m", "django", "test", "--settings=site_settings", "--parallel=2", "--noinput"
    used = output_of(run_python(*command, cwd=tmp_path))
    assert used.count(f"test_{database.role}_") == 4
    assert database.ask("select datname from pg_database where datname like 'test%'") == []
