"""Redis pools, with servers that are down, replaced or guarded, and with wrong options."""

import os
import queue
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from redis_fixtures import HAS_RESP3, both_kinds, every_flavour, free_port, listens
from support import DEADLINE, wait_until

import slotbag
from slotbag.redis import ConnectionPool, _server


@both_kinds
def test_a_server_that_is_down_fails_without_a_wait_and_is_used_once_it_is_back(
    connect, start_redis
):
    client = connect(timeout=None)
    for _ in range(2):
        for _ in range(3):
            with pytest.raises(redis.ConnectionError, match="No such file|refused"):
                client.ping()
        server = start_redis("redis")
        assert client.ping()
        server.process.kill()
        server.process.wait()


@both_kinds
def test_a_server_that_accepts_nobody_is_a_timeout(connect):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        with socket.create_connection(server.getsockname()):  # which fills the backlog
            url = "redis://%s:%d" % server.getsockname()
            with pytest.raises(redis.TimeoutError):
                connect(url, socket_connect_timeout=0.05, timeout=None).ping()


def test_a_full_server_fails_without_a_wait(connect, direct):
    direct.config_set("maxclients", 1)
    with pytest.raises(redis.ConnectionError):
        connect(timeout=None).ping()


@every_flavour
def test_a_wrong_or_missing_password_is_refused_whoever_came_first(connect, direct, url):
    direct.config_set("requirepass", "right")
    for _ in range(2):
        for password in None, "wrong":
            stock_pool = redis.ConnectionPool.from_url(url, password=password)
            with pytest.raises(redis.RedisError) as stock:
                redis.Redis(connection_pool=stock_pool).get("key")
            stock_pool.disconnect()
            with pytest.raises(redis.AuthenticationError) as ours:
                connect(password=password, timeout=None).get("key")
            assert isinstance(ours.value, type(stock.value))
        assert connect(password="right").ping()
    assert "right" not in str(slotbag.status())


def test_a_user_who_may_not_ping_can_read(connect, direct):
    direct.execute_command("ACL SETUSER", "ann", "on", ">secret", "~*", "+get")
    client = connect(username="ann", password="secret")
    assert client.get("key") is None
    pool = client.connection_pool.pool
    slotbag._programs.run("set", pool.name, "--keepalive", "10ms", run_dir=None)
    wait_until(lambda: direct.info("commandstats")["cmdstat_ping"]["rejected_calls"] > 1)
    assert client.get("key") is None and pool.status()["made"] == 1


@pytest.fixture
def fail_over(run_dir, start_redis):
    """The clients' address is a link, which this moves to a new primary."""
    old, new = start_redis("old"), start_redis("new")
    os.symlink("old", run_dir / "redis")

    def move():
        old.execute_command("REPLICAOF", "127.0.0.1", free_port())
        os.symlink("new", run_dir / "next")
        os.rename(run_dir / "next", run_dir / "redis")
        return new

    return move


def use_three_connections(client):
    with client.client() as first, client.client() as second, client.client() as third:
        assert all(each.set("key", "old") for each in (first, second, third))


@both_kinds
@pytest.mark.parametrize("cue", ["error", "script", "disconnect", "restart"])
def test_connections_leave_a_server_that_has_become_read_only(connect, fail_over, cue):
    client = connect(max_connections=3)
    use_three_connections(client)
    new = fail_over()
    if cue == "error":
        with pytest.raises(redis.ReadOnlyError):
            client.set("key", "new")
    elif cue == "script":
        with pytest.raises(redis.ResponseError):
            client.eval("return redis.call('set', 'key', 'new')", 0)
    elif cue == "disconnect":
        client.connection_pool.disconnect()
    else:
        client = connect(max_connections=3)
    use_three_connections(client)
    assert new.get("key") == b"old"


def test_a_client_that_keeps_its_connection_leaves_too(connect, fail_over):
    with connect().client() as single:
        fail_over()
        with pytest.raises(redis.ReadOnlyError):
            single.set("key", "new")
        assert single.set("key", "new")


def test_a_replica_that_is_meant_keeps_its_connections(connect, direct):
    direct.execute_command("REPLICAOF", "127.0.0.1", free_port())
    assert len({connect().client_id() for _ in range(5)}) <= 2


def test_a_redeploy_can_raise_max_connections(connect, direct):
    assert connect().ping()
    use_three_connections(connect(max_connections=3))
    for size, slots in (None, 16), (2**31, 4096):
        assert connect(max_connections=size).connection_pool.pool.status()["slots"] == slots


def test_a_long_wait_behind_a_subscriber_is_logged(connect, direct, caplog, monkeypatch):
    monkeypatch.setattr(_server, "LONG_WAIT", 0.01)
    with ThreadPoolExecutor() as threads:
        with connect().pubsub() as listener:
            listener.subscribe("news")
            waiting = threads.submit(connect(timeout=None).ping)
            wait_until(lambda: "A subscriber" in caplog.text)
            assert connect(client_name="apart").ping()
        assert waiting.result(DEADLINE) and str(os.getpid()) in caplog.text


def test_retries_do_not_each_wait_for_a_full_pool(connect, direct):
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 5)
    client = connect(timeout=0.01, retry=retry, retry_on_error=[redis.ConnectionError])
    with client.client():
        with pytest.raises(redis.ConnectionError, match="No connection available"):
            client.ping()
    assert client.connection_pool.pool.status()["timeouts"] == 1


def test_keepalive_options_reach_the_socket(connect, start_redis):
    port = free_port()
    start_redis("redis", "--bind", "127.0.0.1", "--port", str(port))
    options = {"socket_keepalive": True, "socket_keepalive_options": {socket.TCP_KEEPIDLE: 77}}
    client = connect(f"redis://127.0.0.1:{port}/3?timeout=30", **options)
    assert client.client_info()["db"] == 3
    with client.connection_pool.pool.borrow() as lease:
        with socket.socket(fileno=os.dup(lease.fileno())) as copy:
            assert copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 77


def test_what_cannot_be_honoured_is_refused(url):
    refused = {
        "credential_provider": object(),
        "redis_connect_func": id,
        "cache_config": object(),
        "socket_type": socket.AF_INET6,
        "queue_class": queue.Queue,
        "connection_class": type("Mine", (redis.Connection,), {}),
    }
    for key, value in refused.items():
        with pytest.raises(ValueError, match=f"{key}.*cannot be shared"):
            ConnectionPool(**{key: value})
    with pytest.raises(ValueError, match="ssl_ca_path.*cannot be shared"):
        ConnectionPool.from_url("rediss://localhost", ssl_ca_path="/certificates")
    for mistake in {"max_connections": -1}, {"max_connections": "4"}, {"timeout": -1}:
        with pytest.raises(ValueError, match=next(iter(mistake))):
            ConnectionPool(**mistake)
    for mistake in {"pasword": "typed badly"}, {"ssl_ca_certs": "without TLS"}:
        with pytest.raises(TypeError, match=next(iter(mistake))):
            ConnectionPool(**mistake)
    pool = ConnectionPool.from_url(url)
    pool.connection_kwargs["db"] = 1
    with pytest.raises(ValueError, match="db cannot change"):
        redis.Redis(connection_pool=pool).ping()


def test_a_named_pool_keeps_its_own_session(direct, run_dir):
    slotbag.Pool("cache", slots=1, connect=f"unix:{run_dir}/redis", protocol="redis")
    first = redis.Redis(connection_pool=ConnectionPool("cache")).client_id()
    with pytest.warns(RuntimeWarning, match="max_connections has no effect"):
        pool = ConnectionPool("cache", max_connections=4)
    assert redis.Redis(connection_pool=pool).client_id() == first
    for option in [{"db": 1}, {"protocol": 3}][:1 + HAS_RESP3]:
        with pytest.raises(ValueError, match="carry over"):
            ConnectionPool("cache", **option)


@both_kinds
def test_tls_is_verified_as_redis_py_would(connect, start_redis, run_dir, flavour):
    key, certificate, port = run_dir / "key", run_dir / "certificate", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    files = ["--tls-cert-file", certificate, "--tls-key-file", key]
    files += ["--tls-ca-cert-file", certificate]
    start_redis("redis", "--bind", "127.0.0.1", "--tls-port", str(port), *files)
    wait_until(lambda: listens(("127.0.0.1", port)))

    def client(host, **options):
        identity = {"ssl_certfile": str(certificate), "ssl_keyfile": str(key), "timeout": None}
        return connect(f"rediss://{host}:{port}/1", **{**identity, **options})

    trusted = {"ssl_ca_certs": str(certificate), "ssl_check_hostname": True}
    assert client("localhost", **trusted).client_id() == client("localhost", **trusted).client_id()
    assert client("127.0.0.1", **{**trusted, "ssl_check_hostname": False}).ping()
    assert client("127.0.0.1", ssl_cert_reqs="none", ssl_check_hostname=False).ping()
    locked = ["-aes128", "-passout", "pass:secret", "-in", key, "-out", run_dir / "locked"]
    subprocess.run(["openssl", "pkey", *locked], check=True)
    if flavour == "sync":  # redis.asyncio has long had no ssl_password
        locked_key = {"ssl_keyfile": str(run_dir / "locked"), "ssl_password": "secret"}
        assert client("localhost", **trusted, **locked_key).ping()
    anonymous = client("localhost", **trusted, ssl_certfile=None, ssl_keyfile=None)
    for refused in client("localhost"), client("127.0.0.1", **trusted), anonymous:
        with pytest.raises(redis.ConnectionError):
            refused.ping()


@both_kinds
@pytest.mark.parametrize("first", ["plain", "named"])
def test_the_database_is_selected_whoever_had_a_connection_first(connect, direct, first):
    client = connect(db=5)
    client.set("key", "five")
    pool = client.connection_pool.pool
    pool.borrow(DEADLINE).discard()
    if first == "plain":
        pool.borrow(DEADLINE).release()
    else:
        redis.Redis(connection_pool=ConnectionPool(pool.name)).ping()
    assert [client.get("key") for _ in range(3)] == [b"five"] * 3
    assert direct.info("commandstats")["cmdstat_select"]["calls"] == 2
