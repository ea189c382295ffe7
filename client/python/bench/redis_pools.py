"""GETs a second over loopback TCP, through redis-py's pools and slotbag's, for `make bench`.

The two take short rounds in turn, and each figure is the median of its rounds.
"""

import asyncio
import socket
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import redis.asyncio

import slotbag.redis

ROUNDS = 15
ROUND_SECONDS = 0.05
CONNECTIONS = 4

Round = Callable[[], float]


def blocking(pool: Any) -> Round:
    client: Any = redis.Redis(connection_pool=pool)

    def one_round() -> float:
        count, began = 0, time.monotonic()
        while (elapsed := time.monotonic() - began) < ROUND_SECONDS:
            client.get("key")
            count += 1
        return count / elapsed

    return one_round


def awaiting(runner: asyncio.Runner, pool: Any, tasks: int) -> Round:
    client: Any = redis.asyncio.Redis(connection_pool=pool)

    async def work(until: float) -> int:
        count = 0
        while time.monotonic() < until:
            await client.get("key")
            count += 1
        return count

    async def one_round() -> float:
        began = time.monotonic()
        counts = await asyncio.gather(*(work(began + ROUND_SECONDS) for _ in range(tasks)))
        return float(sum(counts)) / (time.monotonic() - began)

    return lambda: runner.run(one_round())


def compare(work: str, stock: Round, ours: Round) -> float:
    rounds = [(stock(), ours()) for _ in range(1 + ROUNDS)][1:]
    rates = "".join(f"{statistics.median(each):10.0f}" for each in zip(*rounds))
    ratio = statistics.median(second / first for first, second in rounds)
    print(f"  {work:34}{rates}{ratio:9.2f}x")
    return ratio


def measure(port: int) -> None:
    options: dict[str, Any] = {"host": "127.0.0.1", "port": port, "max_connections": CONNECTIONS}
    version = f"redis-py {getattr(redis, '__version__')}"
    print(f"{version + ', GETs a second':36}{'stock':>10}{'slotbag':>10}")
    ratio = compare(
        "1 worker",
        blocking(redis.ConnectionPool(**options)),
        blocking(slotbag.redis.ConnectionPool(**options)),
    )
    with asyncio.Runner() as runner:
        for tasks in 1, 32:
            stock = redis.asyncio.BlockingConnectionPool(**options)
            compare(
                f"asyncio, {tasks} at once, {CONNECTIONS} connections",
                awaiting(runner, stock, tasks),
                awaiting(runner, slotbag.redis.AsyncConnectionPool(**options), tasks),
            )
            runner.run(stock.disconnect())
    print(f"target {ratio:.3f} 0.9 nan {version}, 1 worker, against its stock pool")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout and any("Ready to accept" in line for line in server.stdout)
            measure(port)
        finally:
            server.terminate()


main()
