"""Pools and adapters on two hosts, each a daemon's directory, with a real etcd and real servers."""

import asyncio
import errno
import multiprocessing
import os
import signal
import socket
import subprocess
import time
from datetime import timedelta

import psycopg
import pytest
import redis
from postgres_support import PASSWORD, database_fixture, one, the_pool  # noqa: F401
from psycopg_pool import PoolTimeout
from redis_fixtures import free_port
from support import DEADLINE, wait_until
from test_django import request, wrapper_for

import slotbag
from slotbag._programs import find_command

pytestmark = pytest.mark.filterwarnings("ignore:.cgi. is deprecated")  # Django 3.2 imports it


class Etcd:
    def __init__(self, start, directory):
        self.port = free_port()
        self.address = f"etcd://127.0.0.1:{self.port}"
        url, peer = f"http://127.0.0.1:{self.port}", f"http://127.0.0.1:{free_port()}"
        self._endpoints = f"--endpoints={url}"
        self.process = start(
            "etcd", f"--data-dir={directory}", "--unsafe-no-fsync", "--heartbeat-interval=20",
            "--election-timeout=100", "--bcrypt-cost=4", f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}", f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}",
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: self.ask("--command-timeout=200ms", "get", "ready").returncode == 0)

    def ask(self, *words, **options):
        command = ["etcdctl", self._endpoints, *words]
        return subprocess.run(command, capture_output=True, text=True, **options)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def etcd(start, run_dir):
    return Etcd(start, run_dir / "etcd")


@pytest.fixture
def nowhere():
    """An address that refuses connections, and that nobody else can take."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"etcd://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def on_host(etcd, run_dir, monkeypatch):
    """From the call on, this process is on the host of that name. Open pools stay where they are.
    """
    directories = set()

    def move(name):
        directories.add(directory := str(run_dir / name))
        monkeypatch.setenv("SLOTBAG_DIR", directory)
        monkeypatch.setenv("SLOTBAG_HOST_NAME", name)

    move("a")
    yield move
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    for directory in directories:
        subprocess.run([find_command(), "shutdown"], env={"SLOTBAG_DIR": directory}, check=True)


def test_a_pool_has_one_total_and_counts_only_its_own_as_free(etcd, on_host):
    settings = {"slots": 2, "cluster": etcd.address, "host_timeout": timedelta(minutes=1)}
    with slotbag.Pool("p", **settings) as first, first.borrow_many(2, DEADLINE) as leases:
        on_host("b")
        with slotbag.Pool("p", **settings) as second:
            wait_until(lambda: second.status()["elsewhere"] == 2)
            assert second.counts()[:3] == (2, 0, 0)
            hosts = second.status()["cluster"]["hosts"]
            assert [(host["name"], host["share"]) for host in hosts] == [("b", 0), ("a", 2)]
            with pytest.raises(TimeoutError, match="has 0 of the cluster's 2; a has 2"):
                second.borrow(0.05)
            with pytest.raises(OSError, match="host 'a' is alive"):
                slotbag.forget_host("p", "a")
            leases[0].release()
            second.borrow(DEADLINE).release()
            second.destroy(local=True)
        wait_until(lambda: len(first.status()["cluster"]["hosts"]) == 1)


def test_mistakes_are_named(nowhere):
    with pytest.raises(OSError, match="cannot join its cluster: .*etcd") as caught:
        slotbag.Pool("p", slots=1, cluster=nowhere)
    assert caught.value.errno == errno.EHOSTUNREACH
    with pytest.raises(ValueError, match="needs a name"):
        slotbag.Pool(slots=1, cluster=nowhere)
    with pytest.raises(TypeError, match="no option 'clutser'"):
        slotbag.postgres.ConnectionPool("host=127.0.0.1", clutser=nowhere)
    with pytest.raises(ValueError, match="host_timeout: needs cluster"):
        slotbag.postgres.ConnectionPool("host=127.0.0.1", host_timeout=30)
    with pytest.raises(ValueError, match="with `pool`"):
        slotbag.postgres.ConnectionPool(pool="p", cluster=nowhere)
    with pytest.raises(ValueError, match="with `pool`"):
        slotbag.redis.ConnectionPool("p", cluster=nowhere)


def test_an_adapter_without_etcd_says_so(nowhere, database, direct, url):
    with slotbag.postgres.ConnectionPool(database.conninfo, cluster=nowhere) as pool:
        with pytest.raises(PoolTimeout, match="etcd"):
            pool.getconn(0.1)
    with pytest.raises(redis.ConnectionError, match="etcd"):
        redis_client(url, cluster=nowhere).ping()
    assert not database.backends() and len(direct.client_list()) == 1


def name_of(conninfo, **options):
    return slotbag.postgres.ConnectionPool(conninfo, **options)._lender.shared.name


def redis_client(url, **options):
    return redis.Redis(connection_pool=slotbag.redis.ConnectionPool.from_url(url, **options))


def test_a_name_depends_on_nothing_that_differs_between_hosts(monkeypatch):
    plain = "host=db.example dbname=shop user=app"
    name = name_of(plain, cluster="etcd://one")
    assert name != name_of(plain)
    assert name != name_of(plain, cluster="etcd://one", name="reports")
    assert name != name_of(plain + " dbname=other", cluster="etcd://one")
    monkeypatch.setenv("PGHOST", "DB.example")
    monkeypatch.setenv("PGAPPNAME", "web-17")
    assert name == name_of(
        "port=5432 dbname=shop user=app sslrootcert=/home/b/ca.pem password=new",
        max_size=9, cluster="etcds://two,three", cluster_ca_file="/etc/ca.pem", host_timeout=30,
    )

    def redis_name(url):
        return redis_client(url).connection_pool._server.shared.name

    name = redis_name("redis://cache.example/1?cluster=etcd://one")
    assert name == redis_name("redis://cache.example:6379/1?cluster=etcd://two&host_timeout=30s")
    assert name != redis_name("redis://cache.example/1")
    assert name != redis_name("redis://cache.example/2?cluster=etcd://one")


def start_workers(on_host, make_work):
    """Three on each of two hosts, and how often each has done its work."""
    context = multiprocessing.get_context("fork")
    done = context.Array("l", 6, lock=False)

    def run(index):
        work = make_work()
        while True:
            work()
            done[index] += 1

    workers = [context.Process(target=run, args=[index]) for index in range(len(done))]
    for index, worker in enumerate(workers):
        on_host("ab"[index % 2])
        worker.start()
    return workers, done


def check_fleet(on_host, make_work, count_connections):
    """All workers get on, before and after kills, and the server never sees more than 3."""
    workers, done = start_workers(on_host, make_work)
    most = 0

    def await_progress(indexes):
        nonlocal most
        goals = {index: done[index] + 5 for index in indexes}
        deadline = time.monotonic() + DEADLINE
        while any(done[index] < goal for index, goal in goals.items()):
            assert time.monotonic() < deadline and all(workers[i].is_alive() for i in indexes)
            most = max(most, count_connections())

    await_progress(range(6))
    workers[0].kill()
    workers[1].kill()
    await_progress(range(2, 6))
    os.kill(slotbag.status()["daemon"]["pid"], signal.SIGKILL)  # which the workers on b started
    await_progress(range(2, 6))
    assert 0 < most <= 3
    wait_until(lambda: len(the_pool()["cluster"]["hosts"]) == 2)


def test_a_fleet_stays_under_the_limit_of_postgresql(etcd, on_host, database):
    database.ask(f"alter role {database.role} connection limit 3")
    database.close()  # so that no child has the connection

    def make_work():
        pool = slotbag.postgres.ConnectionPool(
            database.conninfo, max_size=3, cluster=etcd.address, timeout=DEADLINE
        )

        def work():
            with pool.connection() as conn:
                conn.execute("select pg_sleep(0.005)")

        return work

    check_fleet(on_host, make_work, lambda: len(database.backends()))
    assert f'too many connections for role "{database.role}"' not in database.server.log.read_text()


def test_a_fleet_stays_under_the_limit_of_redis(etcd, on_host, direct, url):
    direct.config_set("maxclients", 3 + 1)

    def make_work():
        client = redis_client(url, max_connections=3, cluster=etcd.address, timeout=DEADLINE)
        return lambda: client.blpop("nothing", 0.01)

    check_fleet(on_host, make_work, lambda: len(direct.client_list()) - 1)
    assert direct.info()["rejected_connections"] == 0


def test_sqlalchemy_and_django_and_asyncio_share_one_connection(etcd, on_host, database):
    database.ask(f"alter role {database.role} connection limit 1")
    url = f"postgresql+psycopg2://{database.role}:{PASSWORD}@127.0.0.1:{database.server.port}"
    engine = slotbag.sqlalchemy.create_engine(
        f"{url}/postgres", pool_size=1, pool_name="default", cluster=etcd.address
    )
    options = {"max_size": 1, "cluster": etcd.address}

    async def with_asyncio():
        on_host("c")
        cls = slotbag.postgres.AsyncConnectionPool
        async with cls(database.conninfo, name="default", **options) as pool:
            await pool.wait(DEADLINE)
            async with pool.connection() as conn:
                return conn.info.backend_pid

    with engine.connect() as conn:
        assert database.backends() == [conn.exec_driver_sql("select pg_backend_pid()").scalar()]
        on_host("b")
        impatient = wrapper_for(database, OPTIONS={"pool": {**options, "timeout": 0.1}})
        with pytest.raises(Exception, match="has 0 of the cluster's 1; a has 1"):
            request(impatient)
    assert [request(wrapper_for(database, OPTIONS={"pool": options}))] == database.backends()
    assert [asyncio.run(with_asyncio())] == database.backends()
    assert len(the_pool()["cluster"]["hosts"]) == 3


def test_a_host_takes_a_smaller_size_and_refuses_a_larger(etcd, on_host, database, caplog):
    def pool_of(size):
        return slotbag.postgres.ConnectionPool(
            database.conninfo, max_size=size, cluster=etcd.address
        )

    with pool_of(2) as first, first.connection():
        on_host("b")
        with pool_of(1) as small, pytest.raises(psycopg.OperationalError, match="slots=2, not 1"):
            small.getconn()
        with pool_of(4) as large, large.connection():
            assert "has 2 connections in its cluster, and not the 4" in caplog.text
            assert len(database.backends()) == the_pool()["slots"] == 2
            large.resize(1, 3)
        on_host("a")
        wait_until(lambda: first.get_stats()["pool_max"] == 3)


def test_a_hosts_parameters_change_only_while_nobody_uses_the_pool(etcd, on_host, database):
    def pool_of(name):
        conninfo = f"{database.conninfo} application_name={name}"
        return slotbag.postgres.ConnectionPool(conninfo, max_size=1, cluster=etcd.address)

    with pool_of("new") as new:
        with pool_of("old") as old, old.connection():
            with pytest.raises(psycopg.OperationalError, match="must give the same parameters"):
                new.getconn()
        wait_until(lambda: not the_pool()["members"])
        with new.connection() as conn:
            assert one(conn, "show application_name") == "new"


def test_a_wrong_password_is_refused_on_a_host_with_no_slot(etcd, on_host, database):
    options = {"max_size": 1, "cluster": etcd.address}
    with slotbag.postgres.ConnectionPool(database.conninfo, **options) as pool:
        pool.wait(DEADLINE)
        on_host("b")
        with slotbag.postgres.ConnectionPool(f"{database.conninfo} password=x", **options) as wrong:
            with pytest.raises(psycopg.OperationalError, match="authentication failed"):
                wrong.getconn()
        with slotbag.postgres.ConnectionPool(database.conninfo, **options) as right:
            with right.connection() as conn:
                assert one(conn, "select 1") == 1


def test_a_new_process_brings_the_new_password_of_etcd(etcd, on_host, direct, url):
    for words in "user add root:old", "user grant-role root root", "auth enable":
        etcd.ask(*words.split()).check_returncode()

    def client_with(password):
        login = {"cluster_username": "root", "cluster_password": password}
        return redis_client(url, cluster=etcd.address, **login)

    with pytest.raises(redis.ConnectionError, match="invalid user ID or password") as caught:
        client_with("hunter2").ping()
    assert "hunter2" not in str(caught.value)
    assert client_with("old").ping()
    etcd.ask("--user=root:old", "user", "passwd", "root", "--interactive=false", input="new\n")
    os.kill(slotbag.status()["daemon"]["pid"], signal.SIGKILL)  # so that it has to log in again
    wait_until(lambda: the_pool()["cluster"]["state"] == "refused")

    assert client_with("new").ping()
    wait_until(lambda: the_pool()["cluster"]["state"] == "joined")


def test_host_timeout_closes_connections_and_is_named(etcd, on_host, database, direct, url, caplog):
    options = {"cluster": etcd.address, "host_timeout": 2}
    client = redis_client(url, timeout=0.1, **options)
    raw = slotbag.Pool("raw", slots=1, connect=url.replace("//", "", 1), **options)
    with slotbag.postgres.ConnectionPool(database.conninfo, max_size=1, **options) as pool, raw:
        assert redis_client(url, **options).ping()
        lease = raw.borrow(DEADLINE)
        with pytest.raises(psycopg.OperationalError), pool.connection() as conn:
            etcd.kill()
            conn.execute(f"select pg_sleep({DEADLINE})")
        assert "has not reached etcd in time for host_timeout" in caplog.text
        wait_until(lambda: not database.backends() and len(direct.client_list()) == 1)
        assert raw.counts().free == 0
        with pytest.raises(OSError, match="lease was ended, .* host_timeout"):
            lease.release()
        with pytest.raises(PoolTimeout, match="host_timeout"):
            pool.getconn(0.1)
        with pytest.raises(redis.ConnectionError, match="host_timeout"):
            client.ping()
