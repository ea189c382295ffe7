"""psycopg, a transaction a borrow: slotbag beside psycopg_pool through PgBouncer.

Each has 4 connections to the server's Unix socket. PgBouncer is in transaction mode, on its own
Unix socket. Before 1.21 it cannot keep prepared statements, so its clients make none, and slotbag
is measured both without them and with psycopg's default. The target is for the slower of the two.
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from postgres_server import Postgres, find_program, start_server

try:
    import psycopg
    import psycopg_pool

    import slotbag.postgres
except ImportError as error:
    print(f"psycopg is not measured: {error}")
    sys.exit()

CONNECTIONS = 4
ROUNDS = 5
WARM_UP_SECONDS = 0.08
ROUND_SECONDS = 0.33
UNPREPARED = {"prepare_threshold": None}

context = multiprocessing.get_context("fork")


@contextlib.contextmanager
def pgbouncer(server: Postgres) -> Iterator[str]:
    directory = server.directory
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = {server.admin}\n"
        f"[pgbouncer]\nunix_socket_dir = {directory}\nlisten_port = 6432\nauth_type = any\n"
        f"pool_mode = transaction\ndefault_pool_size = {CONNECTIONS}\n"
    )
    with start_server("pgbouncer", directory / "pgbouncer.ini", stderr=subprocess.DEVNULL) as proxy:
        try:
            while proxy.poll() is None and not (directory / ".s.PGSQL.6432").exists():
                time.sleep(0.01)
            yield f"{server.admin} port=6432"
        finally:
            proxy.terminate()


def work(make_pool: Callable[[], Any], orders: Connection) -> None:
    with make_pool() as pool:

        def run_until(end: float) -> int:
            count = 0
            while time.monotonic() < end:
                with pool.connection() as conn:
                    assert conn.execute("select 1").fetchone() == (1,)
                count += 1
            return count

        while (start := orders.recv()) is not None:
            run_until(start)
            orders.send(run_until(start + ROUND_SECONDS))


def compare(contenders: dict[str, Callable[[], Any]], workers: int) -> dict[str, float]:
    """Median transactions a second. The contenders take their rounds in turn."""
    teams = {name: [context.Pipe() for _ in range(workers)] for name in contenders}
    processes = [
        context.Process(target=work, args=(contenders[name], theirs), daemon=True)
        for name, pipes in teams.items()
        for _, theirs in pipes
    ]
    for process in processes:
        process.start()
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, pipes in teams.items():
            start = time.monotonic() + WARM_UP_SECONDS
            for ours, theirs in pipes:
                theirs.close()
                ours.send(start)
            rates[name].append(sum(ours.recv() for ours, _ in pipes) / ROUND_SECONDS)
    for pipes in teams.values():
        for ours, _ in pipes:
            ours.send(None)
    for process in processes:
        process.join()
    return {name: statistics.median(each[1:]) for name, each in rates.items()}


def measure(direct: str, proxied: str) -> None:
    def stock(conninfo: str) -> Callable[[], Any]:
        return lambda: psycopg_pool.ConnectionPool(
            conninfo, min_size=1, kwargs=UNPREPARED, open=False
        )

    def shared(kwargs: dict[str, Any]) -> Callable[[], Any]:
        return lambda: slotbag.postgres.ConnectionPool(direct, max_size=CONNECTIONS, kwargs=kwargs)

    contenders = {
        "slotbag": shared(UNPREPARED),
        "slotbag, prepared statements": shared({}),
        "psycopg_pool, PgBouncer": stock(proxied),
        "psycopg_pool, a connection each": stock(direct),
    }
    version = f"psycopg {psycopg.__version__} ({psycopg.pq.__impl__})"
    for workers, who in (1, "1 worker"), (16, "16 workers"):
        rates = compare(contenders, workers)
        print(f"\n{version}, a transaction a borrow, {who}")
        for name, rate in rates.items():
            print(f"  {name:<34}{rate:>10,.0f} a second")
        ours = min(rates["slotbag"], rates["slotbag, prepared statements"])
        ratio = ours / rates["psycopg_pool, PgBouncer"]
        print(f"target {ratio:.3f} 1.7 2 psycopg, {who}, times PgBouncer's", flush=True)


def main() -> None:
    if missing := [name for name in ("postgres", "pgbouncer") if not find_program(name)]:
        print(f"psycopg is not measured: {missing[0]} is not installed")
        return
    server = Postgres()
    try:
        with pgbouncer(server) as proxied:
            measure(server.admin, proxied)
    finally:
        server.remove()


main()
