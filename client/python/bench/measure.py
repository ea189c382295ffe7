"""One round of one contender, for `make bench`. Prints OPERATIONS ELAPSED_NS CPU_NS.

Usage: measure.py pass slotbag|shared_memory|queue BYTES
       measure.py pass plain_loop|deleting_loop BYTES
       measure.py map slotbag|pickling BYTES
       measure.py with slotbag|semaphore

In `pass`, one process copies a payload into each message and another reads its last byte, with
at most SLOTS messages under way. The two loops read it through a numpy array, which one of them
leaves bound after its `with` block. In `map`, an executor's workers invert and return arrays.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy

import slotbag

SLOTS = 8
ROUND_NS = 300_000_000
MORE, LAST = b"\1", b"\0"

context = multiprocessing.get_context("fork")

Send = Callable[[bytes], None]
Receive = Callable[[], int]


def by_slotbag(size: int) -> tuple[Send, Receive]:
    pool = slotbag.Pool(f"pass-{size}", slots=SLOTS, size=size, queues="ready")

    def send(payload: bytes) -> None:
        with pool.borrow() as lease:
            lease.data[:] = payload
            lease.send("ready")

    def receive() -> int:
        with pool.recv("ready") as lease:
            return lease.data[-1]

    return send, receive


def by_numpy_loop(size: int, deletes: bool) -> tuple[Send, Receive]:
    send, _ = by_slotbag(size)
    pool = slotbag.Pool(f"pass-{size}")

    def last_bytes() -> Iterator[int]:
        while True:
            with pool.recv("ready") as lease:
                frame = numpy.frombuffer(lease.data, numpy.uint8)
                last = int(frame[-1])
                if deletes:
                    del frame
            yield last

    return send, last_bytes().__next__


def by_shared_memory(size: int) -> tuple[Send, Receive]:
    """At its barest: an index is one byte, written straight to a pipe."""
    memory = SharedMemory(create=True, size=SLOTS * size)
    memory.unlink()
    free_out, free_in = os.pipe()
    ready_out, ready_in = os.pipe()
    os.write(free_in, bytes(range(SLOTS)))

    def send(payload: bytes) -> None:
        index = os.read(free_out, 1)
        start = index[0] * size
        memory.buf[start:start + size] = payload
        os.write(ready_in, index)

    def receive() -> int:
        index = os.read(ready_out, 1)
        last = memory.buf[(index[0] + 1) * size - 1]
        os.write(free_in, index)
        return last

    return send, receive


def by_queue(size: int) -> tuple[Send, Receive]:
    queue: "multiprocessing.Queue[bytes]" = context.Queue(SLOTS)
    return queue.put, lambda: queue.get()[-1]


WAYS: dict[str, Callable[[int], tuple[Send, Receive]]] = {
    "slotbag": by_slotbag,
    "shared_memory": by_shared_memory,
    "queue": by_queue,
    "plain_loop": lambda size: by_numpy_loop(size, deletes=False),
    "deleting_loop": lambda size: by_numpy_loop(size, deletes=True),
}


def cpu_ns() -> int:
    return time.process_time_ns() + int(sum(os.times()[2:4]) * 1e9)


def measure_passing(contender: str, size: int) -> tuple[int, int, int]:
    send, receive = WAYS[contender](size)
    batch = max(1, 1_000_000 // size)

    def produce() -> None:
        more, last = MORE * size, LAST * size
        for duration_ns in ROUND_NS // 3, ROUND_NS:  # a warm-up, then the round
            end_ns = time.monotonic_ns() + duration_ns
            while time.monotonic_ns() < end_ns:
                for _ in range(batch):
                    send(more)
            send(last)

    began_cpu_ns = cpu_ns()
    producer = context.Process(target=produce)
    producer.start()
    counts = []
    for _ in range(2):
        began_ns = time.monotonic_ns()
        count = 1
        while receive():
            count += 1
        counts.append(count)
    elapsed_ns = time.monotonic_ns() - began_ns
    producer.join()
    return count, elapsed_ns, (cpu_ns() - began_cpu_ns) * count // sum(counts)


def invert_array(array: Any) -> Any:
    return numpy.invert(array, out=array)


def invert_lease(lease: slotbag.Lease) -> slotbag.Lease:
    invert_array(lease.array())
    return lease


def measure_map(contender: str, size: int) -> tuple[int, int, int]:
    """The arrays start in the parent's own memory, so slotbag must copy each into a buffer."""
    pool = slotbag.Pool(slots=SLOTS, size=size)
    source = numpy.ones(size, numpy.uint8)

    def filled() -> slotbag.Lease:
        lease = pool.borrow()
        lease.array(source.shape, source.dtype)[:] = source
        return lease

    def map_batch() -> list[int]:
        if contender == "pickling":
            return [array[-1] for array in executor.map(invert_array, [source] * SLOTS)]
        leases = (filled() for _ in range(SLOTS))
        return [lease.array()[-1] for lease in executor.map(invert_lease, leases)]

    began_cpu_ns, total = cpu_ns(), 0
    with ProcessPoolExecutor(2, context) as executor:
        for duration_ns in ROUND_NS, 2 * ROUND_NS:  # a warm-up, then the round
            began_ns, count = time.monotonic_ns(), 0
            while (elapsed_ns := time.monotonic_ns() - began_ns) < duration_ns:
                if map_batch() != [254] * SLOTS:
                    sys.exit("an array came back wrong")
                count += SLOTS
            total += count
    return count, elapsed_ns, (cpu_ns() - began_cpu_ns) * count // total


def measure_with(contender: str) -> tuple[int, int, int]:
    cycles = range(500_000)
    pool = slotbag.Pool("with", slots=SLOTS, size=64)
    semaphore = context.Semaphore(SLOTS)
    began_ns, began_cpu_ns = time.monotonic_ns(), cpu_ns()
    if contender == "slotbag":
        for _ in cycles:
            with pool.borrow():
                pass
    else:
        for _ in cycles:
            with semaphore:
                pass
    return len(cycles), time.monotonic_ns() - began_ns, cpu_ns() - began_cpu_ns


match sys.argv[1:]:
    case ["pass", who, size] if who in WAYS:
        print(*measure_passing(who, int(size)))
    case ["map", "slotbag" | "pickling" as who, size]:
        print(*measure_map(who, int(size)))
    case ["with", "slotbag" | "semaphore" as who]:
        print(*measure_with(who))
    case _:
        sys.exit(__doc__)
