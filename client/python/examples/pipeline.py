#!/usr/bin/python3
"""Video frames pass through a pipeline without a copy, while its processes are killed.

                                  +--record--> record   every frame
    decode --raw--> invert (two) -+
                                  +--show----> show     only the latest

Usage: pipeline.py [FRAMES]
"""

import ctypes
import multiprocessing
import multiprocessing.connection
import random
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import numpy

import slotbag

SHAPE = (720, 1280, 3)
DAMAGED = 13  # this frame is cut short, so that every attempt to process it fails
SECONDS_BETWEEN_KILLS = 0.05

context = multiprocessing.get_context("fork")


class Progress:
    """Stands in for the input and output files. It has no lock for a killed process to keep."""

    def __init__(self, frames: int) -> None:
        self.frames = frames
        self.next_frame = context.RawValue(ctypes.c_long)
        self.intact = context.RawArray(ctypes.c_bool, frames)
        self.shown = context.RawValue(ctypes.c_long)


def decode(pool: slotbag.Pool, progress: Progress) -> None:
    for number in range(progress.next_frame.value, progress.frames):
        with pool.borrow() as lease:
            shape = (1, 1280, 3) if number == DAMAGED else SHAPE
            lease.array(shape, "uint8")[:] = number % 256
            lease.send("raw", header=b"%d" % number)
        progress.next_frame.value = number + 1
    pool.finish("raw")


def invert(pool: slotbag.Pool, progress: Progress) -> None:
    for lease in pool.messages("raw"):
        if lease.array().shape != SHAPE:
            lease.put_back(failed=True)
            continue
        with pool.borrow() as result:
            numpy.invert(lease.array(), out=result.array(SHAPE, "uint8"))
            result.send(["record", "show"], header=lease.header)
    pool.finish(["record", "show"])


def record(pool: slotbag.Pool, progress: Progress) -> None:
    for lease in pool.messages("record"):
        number = int(lease.header)
        progress.intact[number] = (lease.array() == 255 - number % 256).all().item()


def show(pool: slotbag.Pool, progress: Progress) -> None:
    for _ in pool.messages("show"):
        time.sleep(1 / 30)  # a slow display
        progress.shown.value += 1


def supervise(pool: slotbag.Pool, progress: Progress) -> int:
    """Kills and replaces workers until they have all seen the end. Gives the number of kills."""

    def start(stage: Callable[[slotbag.Pool, Progress], None]) -> BaseProcess:
        worker = context.Process(target=stage, args=(pool, progress), daemon=True)
        worker.start()
        return worker

    workers = {start(stage): stage for stage in (decode, invert, invert, record, show)}
    kills = 0
    while workers:
        sentinels = [worker.sentinel for worker in workers]
        if not multiprocessing.connection.wait(sentinels, SECONDS_BETWEEN_KILLS):
            random.choice(list(workers)).kill()
        for worker in [worker for worker in workers if not worker.is_alive()]:
            stage = workers.pop(worker)
            if worker.exitcode == -signal.SIGKILL:
                workers[start(stage)] = stage
                kills += 1
            elif worker.exitcode:
                sys.exit(f"{stage.__name__} failed")
    return kills


def dead_letters(pool: slotbag.Pool) -> list[int]:
    numbers = set()
    for _ in range(pool.depth("raw.dead")):
        with pool.recv("raw.dead") as lease:
            numbers.add(int(lease.header))
    return sorted(numbers)


def main() -> None:
    progress = Progress(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
    with slotbag.Pool(
        slots=12,
        size="3M",
        queues=["raw", "record", "show"],
        max_depth={"raw": 2},
        keep_latest={"show": 1},
        redeliver=20,
    ) as pool:
        kills = supervise(pool, progress)
        failed = dead_letters(pool)
    recorded = sum(progress.intact)
    print(f"{recorded} of {progress.frames} frames were recorded intact; dead letters: {failed}")
    print(f"{progress.shown.value} were shown, and {kills} workers were killed")
    sys.exit(recorded + len(failed) != progress.frames)


if __name__ == "__main__":
    main()
