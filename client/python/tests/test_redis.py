"""Which Redis connections are reused, and which never are."""

import asyncio
import socket
import threading

import django
import pytest
import redis
from redis_fixtures import HAS_RESP3, both_kinds, every_flavour
from support import DEADLINE, output_of, run_python, wait_until

import slotbag
from slotbag._slotbag import RespCounter
from slotbag.redis import _commands, _server

pytestmark = pytest.mark.usefixtures("direct")


@every_flavour
def test_ordinary_use_keeps_one_connection(connect, direct):
    client, other = connect(), connect(decode_responses=True, health_check_interval=1e-9)
    first = client.client_id()
    client.set("key", "value")
    with pytest.raises(redis.ResponseError):
        client.incr("key")
    assert client.pipeline().set("n", 1).incr("n").execute() == [True, 2]
    with client.pipeline() as pipe:
        pipe.watch("n")
        pipe.multi()
        assert pipe.incr("n").execute() == [3]
    with client.pipeline() as pipe:
        pipe.watch("n")
    large = bytes(range(256)) * 4000
    client.set("large", memoryview(large))
    assert client.mget("large", "absent") == [large, None]
    client.hset("hash", "a", "")
    assert client.hgetall("hash") == {b"a": b""}
    assert client.eval("return {1, {-2, {}}, false}", 0) == [1, [-2, []], None]
    with pytest.raises(redis.ResponseError, match="unknown command"):
        client.execute_command("json.get", "key")
    assert (other.get("key"), other.client_id()) == ("value", first)
    assert len(direct.client_list()) == 2


def leave_a_reply_unread(client):
    connection = client.connection_pool.get_connection()
    connection.send_command("BLPOP", "nothing", 0)
    client.connection_pool.release(connection)


def leave_a_reply_in_the_parser(client):
    connection = client.connection_pool.get_connection()
    connection.send_packed_command(connection.pack_commands([("ECHO", 1), ("ECHO", 2)]))
    connection.read_response()
    client.connection_pool.release(connection)


def send_plain_text(client):
    connection = client.connection_pool.get_connection()
    connection.send_packed_command([b"SELECT 1\r\n"])
    connection.read_response()
    client.connection_pool.release(connection)


def time_out(client):
    with pytest.raises(redis.TimeoutError):
        client.blpop("nothing")


def subscribe(client):
    with client.pubsub() as listener:
        listener.subscribe("news")
        assert listener.get_message(timeout=DEADLINE)["type"] == "subscribe"


def fail_to_end_a_transaction(client):
    pipe = client.pipeline(transaction=False).execute_command("MULTI")
    pipe.execute_command("DISCARD", "surplus").execute(raise_on_error=False)


def send_an_unknown_command(client):
    with pytest.raises(redis.ResponseError):
        client.execute_command("CLIENT", "OF-THE-FUTURE")


SPOILERS = [
    leave_a_reply_unread,
    leave_a_reply_in_the_parser,
    send_plain_text,
    subscribe,
    fail_to_end_a_transaction,
    send_an_unknown_command,
    lambda client: client.select(1),
    lambda client: client.execute_command("multi"),
    lambda client: client.execute_command("WATCH", "key"),
    lambda client: client.execute_command("client", b"setname", "mine"),
    lambda client: client.execute_command("CLIENT TRACKING", "on"),
    lambda client: client.pipeline(transaction=False).select(1).ping().execute(),
    lambda client: client.pipeline().select(1).execute(),
]


@every_flavour
def test_a_spoilt_connection_is_never_reused(connect, direct):
    client, other = connect(), connect()
    for number, spoil in enumerate(SPOILERS):
        first = other.client_id()
        spoil(client)
        assert other.client_id() != first, number
        assert client.echo("mine") == b"mine", number
        assert len(direct.client_list()) == 2, number


@both_kinds
def test_a_timeout_costs_the_connection(connect):
    other = connect()
    first = other.client_id()
    time_out(connect(socket_timeout=0.2))
    assert other.client_id() != first


@every_flavour
def test_a_subscriber_gets_its_messages_after_losing_its_connection(connect, direct):
    def next_message(timeout):
        return wait_until(lambda: listener.get_message(timeout=timeout))["data"]

    with connect(retry_on_error=[redis.ConnectionError]).pubsub() as listener:
        listener.subscribe("news")
        assert next_message(0.01) == 1
        assert listener.get_message(timeout=0.001) is None
        direct.publish("news", "first")
        assert next_message(0) == b"first"
        listener.connection.disconnect()
        listener.connection.connect()
        assert next_message(0.01) == 1
        direct.publish("news", "second")
        assert next_message(0.01) == b"second"


@both_kinds
def test_a_subscriber_that_polls_and_checks_its_health_still_reads(connect, direct):
    with connect(health_check_interval=1e-9).pubsub() as listener:
        listener.subscribe("news")
        assert wait_until(lambda: listener.get_message(timeout=0))["type"] == "subscribe"


@both_kinds
def test_a_client_that_keeps_its_connection_keeps_its_session(connect):
    with connect().client() as single:
        single.select(2)
        assert single.client_info()["db"] == 2
        with pytest.raises(redis.ConnectionError, match="1 of 1 slots held.*held by.*subscriber"):
            connect(timeout=0).ping()
    assert connect().client_info()["db"] == 0


@every_flavour
def test_each_database_and_login_has_its_own_connections(connect, direct):
    direct.execute_command("ACL SETUSER", "ann", "on", ">secret", "~*", "+@all")
    login = {"db": 1, "username": "ann", "password": "secret", "client_name": "shop"}
    connect(**login).set("key", "one")
    assert connect().get("key") is None
    again = connect(**login)
    for _ in range(2):
        assert again.get("key") == b"one" and again.acl_whoami() in ("ann", b"ann")
        assert again.client_getname() in ("shop", b"shop")
        direct.client_kill_filter(user="ann")


def test_a_connection_whose_database_was_assigned_is_not_reused(connect):
    with connect().client() as single:
        single.connection.db = 3
        single.connection.disconnect()
        assert single.client_info()["db"] == 3
    assert connect().client_info()["db"] == 0


def test_the_server_never_counts_more_than_max_connections(connect, direct):
    """Shutting the socket down would let the daemon dial before the server had closed."""
    client = connect()
    client.ping()
    direct.config_set("maxclients", 2)
    for _ in range(50):
        client.select(0)
    assert direct.info()["rejected_connections"] == 0


def test_every_data_command_of_the_server_is_harmless(direct):
    table = direct.execute_command("command")  # in small letters, so that the reply stays raw
    if not isinstance(table, dict):
        table = {row[0].decode(): {"flags": [flag.decode() for flag in row[2]]} for row in table}
    with_data = {name for name, row in table.items() if {"write", "readonly"} & set(row["flags"])}
    assert len(with_data) > 150
    assert {name.upper().encode() for name in with_data} - _commands.HARMLESS == set()


def test_constant_replacement_is_logged_and_can_be_cured(connect, caplog, monkeypatch):
    monkeypatch.setattr(_server, "MANY_REPLACEMENTS", 3)
    client = connect()
    for _ in range(3):
        send_an_unknown_command(client)
    assert "not reusing" in caplog.text and "'CLIENT'" in caplog.text
    client = connect(harmless_commands=["client of-the-future"])
    first = client.client_id()
    send_an_unknown_command(client)
    assert client.client_id() == first


def test_a_redis_py_that_dials_for_itself_is_an_error(connect, monkeypatch):
    monkeypatch.setattr(redis.Connection, "connect", lambda self: None)
    with pytest.raises(RuntimeError, match="cannot share connections with this redis-py"):
        connect().ping()


@pytest.mark.parametrize(
    "reply, is_idle",
    [
        (b"*3\r\n$-1\r\n*-1\r\n*2\r\n:-5\r\n$4\r\n\r\n\r\n\r\n", True),
        (b"%2\r\n+a-1\r\n~1\r\n_\r\n#t\r\n=5\r\ntxt:a\r\n", True),
        (b"|1\r\n+ttl\r\n,1e-3\r\n(123456789012345678901234567890\r\n", True),
        (b"!3\r\nERR\r\n", True),
        (b"$0\r\n\r\n", True),
        (b"+OK\r\n+OK\r\n", False),
        (b">1\r\n+push\r\n", False),
        (b"*1\r\n?\r\n", False),
        (b"*99999999999999999999\r\n", False),
    ],
)
def test_a_reply_ends_at_its_last_byte_however_it_is_split(reply, is_idle):
    command = b"*2\r\n$6\r\nselect\r\n$1\r\n1\r\n"
    for size in 1, 2, 3, 100:
        counter = RespCounter(frozenset())
        noticed = [counter.sent(command[at:at + size]) for at in range(0, len(command), size)]
        assert noticed.pop() == [b"SELECT"] and not any(noticed)
        for at in range(0, len(reply), size):
            assert not (is_idle and counter.is_idle)
            counter.received(reply[at:at + size])
        assert counter.is_idle == is_idle


@pytest.mark.parametrize("push", [b">2\r\n+news\r\n+1\r\n", b">2\r\n+ne"])
def test_a_push_that_follows_a_reply_reaches_nobody_else(run_dir, push):
    """A real server pushes only to those who ask, whose connections are replaced anyway."""

    def serve():
        for reply in b"$5\r\nfirst\r\n" + push, b"$6\r\nsecond\r\n":
            with server.accept()[0] as peer:
                while request := peer.recv(1000):
                    peer.sendall(reply if b"ECHO" in request else b"+OK\r\n")

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(run_dir / "pushing"))
        server.listen()
        serving = threading.Thread(target=serve, daemon=True)
        serving.start()
        options = {"protocol": 2} if HAS_RESP3 else {}
        pool = slotbag.redis.ConnectionPool(path=server.getsockname(), max_connections=1, **options)
        client = redis.Redis(connection_pool=pool)
        assert [client.echo("first"), client.echo("second")] == [b"first", b"second"]
        slotbag.destroy(pool.pool.name, force=True)
        serving.join(DEADLINE)


def test_many_tasks_share_few_connections_and_survive_cancelling(url, direct):
    pool = slotbag.redis.AsyncConnectionPool.from_url(url, max_connections=2, timeout=DEADLINE)

    async def main():
        client = redis.asyncio.Redis(connection_pool=pool)
        words = [b"%d" % number for number in range(40)]
        assert await asyncio.gather(*map(client.echo, words)) == words
        for turns in range(8):
            tasks = [asyncio.create_task(client.blpop("nothing")) for _ in range(3)]
            for _ in range(turns):
                await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert await asyncio.gather(*map(client.echo, words[:3])) == words[:3]
        popping = asyncio.create_task(client.blpop("nothing"))
        while not direct.info()["blocked_clients"]:
            await asyncio.sleep(0)
        await pool.disconnect()
        with pytest.raises(redis.ConnectionError):
            await popping

    for _ in range(2):  # each time in a new loop
        asyncio.run(main())
    pool.pool.borrow_many(2, DEADLINE).__exit__(BaseException)


@pytest.mark.skipif(django.VERSION < (4,), reason="this Django has no Redis cache")
def test_djangos_cache_needs_one_line(url, direct):
    program = f"""
import threading
from django.conf import settings
settings.configure(CACHES={{"default": {{
    "BACKEND": "django.core.cache.backends.redis.RedisCache",
    "LOCATION": {url!r},
    "OPTIONS": {{"pool_class": "slotbag.redis.ConnectionPool", "max_connections": 2}},
}}}})
from django.core.cache import cache
cache.set_many({{"count": 0, "word": "text"}}, 60)
threads = [threading.Thread(target=lambda: [cache.incr("count") for _ in range(10)])
           for _ in range(8)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print(cache.get("count"), cache.get("word"))
"""
    before = direct.info()["total_connections_received"]
    assert output_of(run_python("-c", program)) == "80 text\n"
    assert direct.info()["total_connections_received"] - before <= 2
