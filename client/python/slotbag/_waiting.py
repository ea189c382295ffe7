"""Waiting without blocking the thread, under asyncio or gevent.

Slots are claimed only by the waiting task itself, which does not yield between the claim and its
return. So wherever a cancellation or a kill lands, there is nothing to give back.

A signal handler can raise anywhere, and its traceback keeps the variables of every frame alive. So
leases are never put in a variable here. On the interpreter's stack, an exception ends them at once.
"""

import contextlib
import select
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ._slotbag import Leases, Pool

# Each request in the pool's line costs a thread and a descriptor. A loop's further waiters for the
# same thing wait in order behind a semaphore, which lasts as long as one of them refers to it.
MOST_REQUESTS = 64
_semaphores: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()
# How to end each wait that yields. An entry lasts as long as the waiter's frame refers to it.
_enders: "weakref.WeakKeyDictionary[Callable[[], None], int]" = weakref.WeakKeyDictionary()


def end_waits(pool: Pool) -> None:
    """Times out every wait through a handle that is about to be given up."""
    pool._end_waits()
    for end, waits_for in list(_enders.items()):
        if waits_for == id(pool):
            end()


def _semaphore(kind: Callable[[int], Any], loop: object, pool: Pool, queue: str | None) -> Any:
    key = id(loop), id(pool), queue
    if (semaphore := _semaphores.get(key)) is None:
        semaphore = _semaphores[key] = kind(getattr(pool, "_most_requests", MOST_REQUESTS))
    return semaphore


async def wait_in_loop(pool: Pool, n: int, queue: str | None, timeout: float | None) -> Leases:
    if timeout is not None and not timeout > 0:
        return pool._take(n, queue, timeout)
    try:
        return pool._take(n, queue, 0)
    except TimeoutError:
        pass

    import asyncio  # loaded already if this runs, and slow to load for those who never await

    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(timeout) as limit:

            def end() -> None:
                with contextlib.suppress(RuntimeError):  # the wait is over already
                    limit.reschedule(0)

            _enders[end] = id(pool)
            async with _semaphore(asyncio.Semaphore, loop, pool, queue):
                with pool._request(n, queue) as request:
                    while not request.finish():
                        await wait_for_async(request.fileno())
                    return request.take()
    except TimeoutError:
        pass
    return pool._take(n, queue, 0)  # a last chance, or the library's account of why not


def in_gevent() -> bool:
    """Whether this thread has greenlets that a wait should yield to. The hub itself cannot."""
    if (hubs := sys.modules.get("gevent._hub_local")) is None:
        return False
    hub = hubs.get_hub_if_exists()
    return hub is not None and hub is not sys.modules["greenlet"].getcurrent()


def wait_under_gevent(pool: Pool, n: int, queue: str | None, timeout_ms: int) -> Leases | None:
    """None if the caller should block instead."""
    if not in_gevent():
        return None
    try:
        return pool._take(n, queue, 0)
    except TimeoutError:
        pass

    import gevent.lock
    import gevent.socket

    semaphore = _semaphore(gevent.lock.Semaphore, gevent.get_hub(), pool, queue)
    # With False, the block swallows its own timeout, and no other.
    limit = gevent.Timeout(sys.maxsize if timeout_ms < 0 else timeout_ms / 1000, False)
    waiter = gevent.getcurrent()

    def end() -> None:
        gevent.get_hub().loop.run_callback(lambda: limit.pending and waiter.throw(limit))

    _enders[end] = id(pool)
    with limit, semaphore:
        with pool._request(n, queue) as request:
            while not request.finish():
                gevent.socket.wait_read(request.fileno())
            return request.take()
    return pool._take(n, queue, 0)


def wait_for(fd: int, timeout: float | None, *, writing: bool = False) -> bool:
    """Waits until a descriptor is ready, and yields under gevent. False after the timeout."""
    if in_gevent() and timeout != 0:
        import gevent.socket

        with gevent.Timeout(timeout, False):
            (gevent.socket.wait_write if writing else gevent.socket.wait_read)(fd)
            return True
        return False
    poll = select.poll()
    poll.register(fd, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(None if timeout is None else timeout * 1000))


async def wait_for_async(fd: int, *, writing: bool = False) -> None:
    """Waits until a descriptor is ready. It must stay open until this has ended."""
    import asyncio

    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    try:
        (loop.add_writer if writing else loop.add_reader)(fd, ready.set)
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(fd)
