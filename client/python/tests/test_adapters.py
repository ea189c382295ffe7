"""The pool that the adapters share, spoken to in Redis's own protocol."""

import asyncio
import multiprocessing
import os
import pickle
import select
import socket
import subprocess
import time

import pytest
from support import DEADLINE, output_of, run_python, wait_until

import slotbag
from slotbag._adapters import SharedPool
from slotbag._login_errors import ConnectError

PASSWORD = "Zq9marker"
fork = multiprocessing.get_context("fork")


def ask(fd, command):
    os.write(fd, command.encode() + b"\r\n")
    assert select.select([fd], [], [], DEADLINE)[0]
    return os.read(fd, 65536).decode().strip()


def use(shared, command="CLIENT ID"):
    with shared.borrow(DEADLINE) as lease:
        return ask(lease.fileno(), command)


class Server:
    def __init__(self, run_dir, start):
        self.path = str(run_dir / "redis")
        self._start = start
        self.start()

    def listens(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.path) == 0

    def start(self):
        options = ["--port", "0", "--unixsocket", self.path, "--requirepass", PASSWORD]
        self.process = self._start(
            "redis-server", *options, "--save", "", stdout=subprocess.DEVNULL
        )
        wait_until(self.listens)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def pool(self, size=1, password=PASSWORD, **settings):
        settings = {"connect": f"unix:{self.path}", "protocol": "redis", **settings}
        return SharedPool("redis", server=self.path, size=size, password=password, **settings)


@pytest.fixture
def server(run_dir, start):
    return Server(run_dir, start)


def name_of(connect="postgresql://app@db/shop", size=4, **options):
    options = {"server": "db.example:5432", "database": "shop", "user": "app", **options}
    return SharedPool("postgres", size=size, connect=connect, **options).name


def test_the_name_is_readable_and_follows_the_session_but_no_secret(run_dir):
    assert name_of().startswith("postgres-db_example_5432-shop-app-")
    same = [
        name_of("postgresql://app:a@db/shop?sslpassword=b"),
        name_of(password="c"),
        name_of(size=9, max_lifetime="5m", min_idle=1),
    ]
    assert set(same) == {name_of()}
    others = [
        name_of("postgresql://app@db/shop?sslmode=require"),
        name_of(session={"role": "x"}),
        name_of(tls_cert_file="/c"),
        name_of(database="shop-"),
    ]
    assert len({name_of(), *others}) == 5
    assert len(name_of(server="é/" * 99 + ":5432", database="d" * 99, user="u" * 99)) < 64
    assert len(name_of(server="h" * 99 + ":" + "5" * 9, database="d" * 99, user="u" * 99)) < 64
    with pytest.raises(ValueError, match="slots"):
        name_of(size=0)
    assert not list(run_dir.iterdir())


def test_status_and_counts_describe_the_pool(server):
    shared = server.pool(2, database="3", user="me")
    assert shared.counts()["slots"] == 2 and shared.counts()["made"] == 0
    with shared.borrow(DEADLINE):
        counts = shared.counts()
    assert counts == dict(
            slots=2, held=1, idle=0, elsewhere=0, waiting=0, borrows=1, timeouts=0, made=1
        )
    assert shared.pool.status()["description"] == f"redis at {server.path}, database 3, user me"
    assert PASSWORD not in repr(shared) + repr(slotbag.status())
    assert use(pickle.loads(pickle.dumps(shared))) == use(shared)


@pytest.mark.parametrize("password, words", [("zzzz", "WRONGPASS"), (None, "NOAUTH")])
def test_a_bad_password_fails_before_and_after_a_good_one(server, password, words):
    bad = server.pool(password=password)
    for _ in range(2):
        with pytest.raises(ConnectError) as caught:
            bad.borrow(DEADLINE)
        assert caught.value.reason == "login" and caught.value.words.startswith(words)
        assert use(server.pool(), "PING") == "+PONG"
    assert len(slotbag.status()["pools"]) == 1


def test_every_borrow_learns_how_the_server_is_now(server):
    shared = server.pool()
    use(shared)
    server.stop()
    for each in [shared] * 5 + [server.pool()]:
        with pytest.raises(ConnectError, match="refused") as caught:
            each.borrow(DEADLINE)
        assert caught.value.reason == "other" and shared.name not in caught.value.words
    with pytest.raises(ConnectError):
        asyncio.run(shared.borrow_async(DEADLINE))
    server.start()
    assert use(shared, "PING") == "+PONG"


def test_a_pool_that_is_gone_is_made_again(server):
    async def use_async():
        with await shared.borrow_async(DEADLINE) as lease:
            return ask(lease.fileno(), "CLIENT ID")

    shared = server.pool()
    ids = [use(shared)]
    slotbag.destroy(shared.name, force=True)
    ids.append(use(shared))
    server.pool().destroy()
    ids.append(asyncio.run(use_async()))
    assert len(set(ids)) == 3

    theirs = SharedPool.of(slotbag.Pool(shared.name))
    with theirs.borrow(DEADLINE) as lease:
        assert not os.get_blocking(lease.fileno())
    shared.destroy()
    with pytest.raises(FileNotFoundError, match="there is no pool"):
        theirs.borrow(DEADLINE)
    shared.open()
    assert use(theirs, "PING") == "+PONG"


def worker(shared):
    def work(ready):
        use(shared)
        ready.set()
        time.sleep(DEADLINE)

    ready = fork.Event()
    process = fork.Process(target=work, args=(ready,))
    process.start()
    assert ready.wait(DEADLINE)
    return process


def test_the_size_is_the_largest_that_a_living_process_wants(server):
    small, large = server.pool(2), server.pool(5)
    use(small)
    old = worker(large)
    assert small.counts()["slots"] == 5
    respawned = worker(small)
    assert small.counts()["slots"] == 5

    os.kill(slotbag.status()["daemon"]["pid"], 9)
    assert small.counts()["slots"] == 5
    old.kill()
    wait_until(lambda: small.counts()["slots"] == 2)

    small.resize(1)
    assert small.counts()["slots"] == 2
    respawned.kill()
    wait_until(lambda: small.counts()["slots"] == 1)


def test_the_size_can_fall_below_an_earlier_min_idle(server):
    old = worker(server.pool(4, min_idle=4))
    old.kill()
    old.join()
    shared = server.pool(2, min_idle=2)
    use(shared)
    wait_until(lambda: shared.counts()["slots"] == 2)


def test_a_redeploy_changes_the_tuning(server):
    use(server.pool(1))
    shared = server.pool(3, min_idle=3)
    shared.open()
    wait_until(lambda: shared.counts()["idle"] == 3)
    with pytest.raises(ValueError, match="min_idle"):
        shared.resize(2)
    shared.set(min_idle=0)
    shared.resize(2)
    assert shared.counts()["slots"] == 2


def test_refresh_takes_effect_at_once_for_one_process_and_dials_nothing(server):
    shared = server.pool()
    shared.refresh()
    ids = set()
    for _ in range(8):
        ids.add(use(shared))
        shared.refresh()
    assert len(ids) == shared.counts()["made"] == 8


def test_refreshes_from_many_processes_are_merged_and_none_is_lost(server):
    shared = server.pool()
    began = time.monotonic()
    for _ in range(20):
        last = use(shared)
        process = fork.Process(target=shared.refresh)
        process.start()
        process.join()
    assert shared.counts()["made"] <= 4 + time.monotonic() - began
    wait_until(lambda: use(shared) != last)


def test_a_timeout_names_the_holders(server):
    shared = server.pool(5, label="subscriber")
    leases = [shared.borrow(DEADLINE) for _ in range(5)]
    holder = rf"\S+ \(pid {os.getpid()}, subscriber\) for \S+s"
    with pytest.raises(TimeoutError, match=f"held by ({holder}, ){{3}}and 2 more"):
        shared.borrow(0.01)
    with pytest.raises(TimeoutError, match="held by"):
        asyncio.run(shared.borrow_async(0.01))
    for lease in leases:
        lease.release()


GEVENT = """
import gevent, socket, sys
from slotbag._adapters import SharedPool
from slotbag._login_errors import ConnectError
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
listener.listen()
def serve():
    import gevent.socket
    gevent.socket.wait_read(listener.fileno())
    with listener.accept()[0] as client:
        client.recv(99)
        client.send(b"-NOAUTH from a greenlet\\r\\n")
gevent.spawn(serve)
pool = SharedPool("redis", server="x", size=1, connect=f"unix:{sys.argv[1]}", protocol="redis")
try:
    pool.borrow(60)
except ConnectError as error:
    print(error)
"""


def test_logging_in_lets_other_greenlets_run(run_dir):
    pytest.importorskip("gevent")
    done = run_python("-c", GEVENT, run_dir / "server")
    assert output_of(done) == "NOAUTH from a greenlet\n" and not done.stderr


def test_a_redeploy_resets_what_it_leaves_out_and_may_shrink(server):
    def deploy(size, **tuning):
        shared = server.pool(size, **tuning)
        shared.open()
        assert shared.counts()["slots"] == size
        return shared

    deploy(5, max_idle=2, order="fifo").close()
    shared = deploy(4, min_idle=4)
    wait_until(lambda: shared.counts()["idle"] == 4)
    assert use(shared) == use(shared)
    shared.close()
    deploy(2, min_idle=2).close()
    deploy(3, max_idle=1)
