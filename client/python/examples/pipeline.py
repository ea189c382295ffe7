#!/usr/bin/python3
"""Frames pass through three stages without a copy, while the stages' processes are killed.

    decode --raw--> invert --inverted--> check

Usage: pipeline.py [FRAMES]
"""

import ctypes
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import numpy
import numpy.typing

import slotbag

HEADER = 8  # the frame's number
PIXELS = 1280 * 720 * 3
SECONDS_BETWEEN_KILLS = 0.05

context = multiprocessing.get_context("fork")


class Progress:
    """Shared, and with no lock for a killed process to take with it."""

    def __init__(self, frames: int) -> None:
        self.next_frame = context.RawValue(ctypes.c_long)
        self.verdicts = context.RawArray(ctypes.c_byte, frames)  # 1 is good, -1 bad, 0 not seen


def number_of(lease: slotbag.Lease) -> int:
    return int.from_bytes(lease.data[:HEADER], "little")


def picture(lease: slotbag.Lease, which: int) -> numpy.typing.NDArray[numpy.uint8]:
    return numpy.frombuffer(lease.data, numpy.uint8, PIXELS, HEADER + which * PIXELS)


def decode(pool: slotbag.Pool, progress: Progress) -> None:
    while (number := progress.next_frame.value) < len(progress.verdicts):
        with pool.borrow() as lease:  # waits while the later stages are behind
            lease.data[:HEADER] = number.to_bytes(HEADER, "little")
            picture(lease, 0)[:] = number % 256
            lease.send("raw")
        progress.next_frame.value = number + 1  # after the send: a kill repeats a frame at worst


def invert(pool: slotbag.Pool, progress: Progress) -> None:
    while True:
        with pool.recv("raw") as lease:
            # Not in place: a frame is delivered again if its receiver is killed half-way.
            numpy.invert(picture(lease, 0), out=picture(lease, 1))
            lease.send("inverted")


def check(pool: slotbag.Pool, progress: Progress) -> None:
    while True:
        with pool.recv("inverted") as lease:
            number = number_of(lease)
            good = (picture(lease, 1) == 255 - number % 256).all()
            progress.verdicts[number] = 1 if good else -1


def supervise(pool: slotbag.Pool, progress: Progress) -> int:
    """Kills and replaces workers until every frame has been checked. Gives the number of kills."""

    def start(stage: Callable[[slotbag.Pool, Progress], None]) -> BaseProcess:
        worker = context.Process(target=stage, args=(pool, progress), daemon=True)
        worker.start()
        return worker

    stages = [decode, invert, invert, check]
    workers = [start(stage) for stage in stages]
    kills = 0
    while not all(progress.verdicts):
        time.sleep(SECONDS_BETWEEN_KILLS)
        victim = random.randrange(len(workers))
        workers[victim].kill()
        workers[victim].join()
        workers[victim] = start(stages[victim])
        kills += 1
    for worker in workers:
        worker.kill()
        worker.join()
    return kills


def main() -> None:
    frames = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
    progress = Progress(frames)
    name = f"pipeline-{os.getpid()}"
    pool = slotbag.Pool(
        name, slots=6, size=HEADER + 2 * PIXELS, queues=["raw", "inverted"], redeliver=255
    )
    try:
        kills = supervise(pool, progress)
        again = sum(queue["redelivered"] for queue in pool.status()["queues"])
    finally:
        slotbag.destroy(name, force=True)
    good = list(progress.verdicts).count(1)
    print(f"{good} of {frames} frames arrived intact; {kills} kills, {again} redeliveries")
    sys.exit(good != frames)


if __name__ == "__main__":
    main()
