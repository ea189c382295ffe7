"""Who gets into a PostgreSQL pool, and where it leads, when libpq's files and variables say so."""

import os

import psycopg
import psycopg2
import pytest
from postgres_support import PASSWORD, database_fixture, one  # noqa: F401
from psycopg.conninfo import make_conninfo
from support import DEADLINE

from slotbag.postgres import ConnectionPool
from slotbag.sqlalchemy import create_engine

RIGHT = PASSWORD.replace("\\", "\\\\").replace(":", "\\:")  # as a password file has it


def write_secret(path, *lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    path.chmod(0o600)
    return str(path)


def parameters_of(database, *left_out):
    return {key: value for key, value in database.parameters.items() if key not in left_out}


def ask(pool, query="select current_user"):
    with pool.connection(DEADLINE) as conn:
        return one(conn, query)


def with_psycopg(parameters):
    return ask(ConnectionPool(make_conninfo(**parameters), min_size=0, max_size=1))


def with_psycopg2(parameters):
    engine = create_engine("postgresql+psycopg2://", connect_args=parameters, pool_size=1)
    try:
        conn = engine.raw_connection()
    except Exception as error:
        raise getattr(error, "orig", error) from None
    try:
        return one(conn.driver_connection, "select current_user")
    finally:
        conn.close()


REFUSED = psycopg.OperationalError, psycopg2.OperationalError


@pytest.mark.parametrize("log_in, place", [(with_psycopg, "home"), (with_psycopg2, "passfile")])
def test_each_callers_own_password_file_is_checked(database, monkeypatch, tmp_path, log_in, place):
    def log_in_with(password):
        parameters, path = parameters_of(database, "password"), tmp_path / "file"
        if place == "home":
            path = tmp_path / f"home{len(password or '')}" / ".pgpass"
            monkeypatch.setenv("HOME", str(path.parent))
        else:
            parameters["passfile"] = str(path)
        entry = f"127.0.0.1:{database.server.port}:postgres:{database.role}:{password}"
        write_secret(path, "elsewhere:*:*:*:other", entry if password else "")
        return log_in(parameters)

    assert log_in_with(RIGHT) == database.role
    for password, words in ("wrong", "authentication failed"), (None, "no password"):
        with pytest.raises(REFUSED, match=words):
            log_in_with(password)
    assert log_in_with(RIGHT) == database.role


def test_a_running_program_follows_its_password_file(database, tmp_path):
    path = write_secret(tmp_path / "file", f"*:*:*:*:{RIGHT}")
    conninfo = make_conninfo(**parameters_of(database, "password"), passfile=path)
    pool = ConnectionPool(conninfo, min_size=0, max_size=1)
    ask(pool)
    database.set_password("rotated")
    write_secret(tmp_path / "file", "*:*:*:*:rotated")
    pool.drain()
    assert ask(pool) == database.role


def test_hosts_may_have_passwords_of_their_own(database, monkeypatch, tmp_path):
    parameters = {**parameters_of(database, "password"), "host": f"{tmp_path},127.0.0.1"}
    for password in RIGHT, "wrong":
        lines = f"127.0.0.1:*:*:*:{password}", "*:*:*:*:other"
        write_secret(tmp_path / password / ".pgpass", *lines)
    monkeypatch.setenv("HOME", str(tmp_path / RIGHT))
    assert with_psycopg(parameters) == database.role
    monkeypatch.setenv("HOME", str(tmp_path / "wrong"))
    with pytest.raises(REFUSED, match="authentication failed"):
        with_psycopg(parameters)


def test_a_service_is_that_of_the_callers_own_file(database, monkeypatch, tmp_path):
    query = "select current_database()"
    for name in "postgres", "template1":
        lines = [f"{key}={value}" for key, value in parameters_of(database, "dbname").items()]
        write_secret(tmp_path / name / ".pg_service.conf", "[shop]", f"dbname={name}", *lines)
        monkeypatch.setenv("HOME", str(tmp_path / name))
        assert ask(ConnectionPool("service=shop", min_size=0, max_size=1), query) == name


def test_the_variables_are_those_of_the_pools_construction(database, monkeypatch):
    conninfo = make_conninfo(**parameters_of(database, "dbname"))
    monkeypatch.setenv("PGDATABASE", "postgres")
    pool = ConnectionPool(conninfo, max_size=1)
    monkeypatch.setenv("PGDATABASE", "template1")
    monkeypatch.setenv("PGAPPNAME", "later")
    query = "select current_database() || current_setting('application_name')"
    assert ask(pool, query) == "postgresslotbag" and os.environ["PGDATABASE"] == "template1"


@pytest.mark.parametrize("make, scheme, password", [
    (ConnectionPool, "postgresql", "Zq9@Zq8"),
    (ConnectionPool, "postgresql", "Zq9/Zq8"),
    (ConnectionPool, "postgresql", "12/Zq8"),
    (ConnectionPool, "postgresql", "Zq9%Zq8"),
    (create_engine, "postgresql+psycopg2", "Zq9@Zq8"),
])
def test_a_password_that_needs_encoding_is_refused_and_not_shown(run_dir, make, scheme, password):
    with pytest.raises(ValueError, match="write @ as %40") as caught:
        make(f"{scheme}://localhost:{password}@127.0.0.1:1/shop")
    assert "Zq" not in str(caught.value)
