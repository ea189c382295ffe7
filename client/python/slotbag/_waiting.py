"""Waiting without blocking the thread, under asyncio or gevent.

Slots are claimed only by the waiting task itself, which does not yield between the claim and its
return. So wherever a cancellation or a kill lands, there is nothing to give back.

A signal handler can raise anywhere, and its traceback keeps the variables of every frame alive. So
leases are never put in a variable here. On the interpreter's stack, an exception ends them at once.
"""

import contextlib
import errno
import functools
import os
import select
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ._async_generators import Watch, watch_callers
from ._signals import raise_if_foreign
from ._slotbag import Lease, Leases, Messages, Pool, ReadyList, Request

Timeout = float | timedelta | None
# A queue to receive from, or for a borrow the values that it picks, if any.
Source = str | tuple[str, ...] | None

# How to end each wait that yields. An entry lasts as long as the waiter's frame refers to it.
_enders: "weakref.WeakKeyDictionary[Callable[[], None], int]" = weakref.WeakKeyDictionary()
# By process and loop. The loop refers to its entry, so one that is abandoned takes that along.
_watchers: "weakref.WeakValueDictionary[tuple[int, int], _Watcher]" = weakref.WeakValueDictionary()

# Has a loop call a function while a descriptor is readable, and gives how to stop that.
_Watch = Callable[[Any, int, Callable[[], None]], Callable[[], object]]


def end_waits(pool: Pool) -> None:
    """Times out every wait through a handle that is about to be given up."""
    pool._end_waits()
    for end, waits_for in list(_enders.items()):
        if waits_for == id(pool):
            end()


class _Watcher:
    """Watches one descriptor for all the requests of a loop, for as long as it has any."""

    def __init__(self, loop: object, watch: _Watch) -> None:
        self._pid = os.getpid()
        self._key = self._pid, id(loop)
        self._events: dict[Request, Any] = {}
        self._ready = ReadyList()
        self._stop = watch(loop, self._ready.fileno(), self._set_events)
        _watchers[self._key] = self

    @classmethod
    def of(cls, loop: object, watch: _Watch) -> "_Watcher":
        return _watchers.get((os.getpid(), id(loop))) or cls(loop, watch)

    def add(self, request: Request, event: Any) -> None:
        self._events[request] = event
        request.report_to(self._ready)

    def remove(self, request: Request) -> None:
        self._events.pop(request, None)
        if not self._events:
            _watchers.pop(self._key, None)
            self._stop()
            del self._stop, self._ready  # though a traceback may keep this object

    def _set_events(self) -> None:
        if self._pid != os.getpid():  # the requests are the parent's, as finishing them will say
            for event in self._events.values():
                event.set()
            return
        while request := self._ready.first():
            if event := self._events.get(request):
                event.set()
            request.unlist()


def _watch_in_loop(loop: Any, fd: int, call: Callable[[], None]) -> Callable[[], object]:
    loop.add_reader(fd, call)
    return lambda: loop.remove_reader(fd)


async def _finish_in_loop(request: Request) -> None:
    asyncio = sys.modules["asyncio"]
    event, watcher = asyncio.Event(), _Watcher.of(asyncio.get_running_loop(), _watch_in_loop)
    try:
        watcher.add(request, event)
        while not request.finish():
            await event.wait()
            event.clear()
    finally:
        watcher.remove(request)


def _watch_under_gevent(hub: Any, fd: int, call: Callable[[], None]) -> Callable[[], object]:
    reader = hub.loop.io(fd, 1)
    reader.start(call)
    return lambda: (reader.stop(), reader.close())


def _finish_under_gevent(request: Request) -> None:
    import gevent.event

    event, watcher = gevent.event.Event(), _Watcher.of(gevent.get_hub(), _watch_under_gevent)
    try:
        watcher.add(request, event)
        while not request.finish():
            event.wait()
            event.clear()
    finally:
        watcher.remove(request)


def _seconds(timeout: Timeout) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def _take_after_timeout(pool: Pool, n: int, queue: Source) -> Leases:
    """A last chance, or the library's account of why not."""
    if pool.closed:
        raise TimeoutError(errno.ETIMEDOUT, "timed out, and the pool was closed during the wait")
    return pool._take(n, queue, 0)


async def wait_in_loop(pool: Pool, n: int, queue: Source, timeout: Timeout) -> Leases:
    if (timeout := _seconds(timeout)) is not None and not timeout > 0:
        return pool._take(n, queue, timeout)
    try:
        return pool._take(n, queue, 0)
    except TimeoutError:
        pass

    import asyncio  # loaded already if this runs, and slow to load for those who never await

    try:
        async with asyncio.timeout(timeout) as limit:

            def end() -> None:
                with contextlib.suppress(RuntimeError):  # the wait is over already
                    limit.reschedule(0)

            _enders[end] = id(pool)
            with pool._request(n, queue) as request:
                await _finish_in_loop(request)
                return request.take()
    except TimeoutError:
        pass
    return _take_after_timeout(pool, n, queue)


async def borrow(pool: Pool, timeout: Timeout, picks: Source = None) -> Lease:
    return (await wait_in_loop(pool, 1, picks, timeout))[0]


async def receive(pool: Pool, queue: str, timeout: Timeout) -> Lease:
    if not isinstance(queue, str):
        raise TypeError(f"a queue's name must be a str, not {queue!r}")
    return (await wait_in_loop(pool, 1, queue, timeout))[0]._came_through(watch_callers())


async def next_message(
    messages: Messages, pool: Pool, queue: str, timeout: Timeout, watches: list[Watch] | None
) -> Lease:
    try:
        return messages._keep((await wait_in_loop(pool, 1, queue, timeout))[0])._came_through(
            watches
        )
    except EOFError:
        raise StopAsyncIteration from None


def _has_sent(send: Callable[..., None]) -> bool:
    try:
        send(timeout=0)
    except TimeoutError as error:
        raise_if_foreign(error)
        return False
    return True


async def send_async(
    lease: Lease,
    queue: Any,
    length: int | None = None,
    *,
    header: bytes | None = None,
    timeout: Timeout = None,
) -> None:
    send = functools.partial(lease.send, queue, length, header=header)
    if (timeout := _seconds(timeout)) is not None and not timeout > 0:
        return send(timeout=timeout)
    if _has_sent(send):
        return

    import asyncio

    try:
        async with asyncio.timeout(timeout) as limit:
            while True:
                with lease._request_room(queue) as request:
                    await _finish_in_loop(request)
                    if _has_sent(send):  # while the request still keeps the others back
                        return
    except TimeoutError:
        if not limit.expired():
            raise
    send(timeout=0)  # a last chance, or the library's account of why not


def in_gevent() -> bool:
    """Whether this thread has greenlets that a wait should yield to. The hub itself cannot."""
    if (hubs := sys.modules.get("gevent._hub_local")) is None:
        return False
    hub = hubs.get_hub_if_exists()
    return hub is not None and hub is not sys.modules["greenlet"].getcurrent()


def _gevent_limit(timeout_ms: int) -> Any:
    """With False, its block swallows its own timeout, and no other."""
    seconds = sys.maxsize if timeout_ms < 0 else timeout_ms / 1000
    return sys.modules["gevent"].Timeout(seconds, False)


def wait_under_gevent(pool: Pool, n: int, queue: Source, timeout_ms: int) -> Leases | None:
    """None if the caller should block instead."""
    if not in_gevent():
        return None
    try:
        return pool._take(n, queue, 0)
    except TimeoutError:
        pass

    import gevent

    limit = _gevent_limit(timeout_ms)
    waiter = gevent.getcurrent()

    def end() -> None:
        gevent.get_hub().loop.run_callback(lambda: limit.pending and waiter.throw(limit))

    _enders[end] = id(pool)
    with limit, pool._request(n, queue) as request:
        _finish_under_gevent(request)
        return request.take()
    return _take_after_timeout(pool, n, queue)


def send_under_gevent(
    lease: Lease, queue: Any, length: int | None, header: bytes | None, timeout_ms: int
) -> bool | None:
    """After a send that found no room. None if the caller should block instead."""
    if not in_gevent():
        return None
    send = functools.partial(lease.send, queue, length, header=header)
    with _gevent_limit(timeout_ms):
        while True:
            with lease._request_room(queue) as request:
                _finish_under_gevent(request)
                if _has_sent(send):
                    return True
    send(timeout=0)
    return True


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
