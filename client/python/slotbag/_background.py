"""Requests to the daemon, for callers that must not block their thread: tasks and greenlets.

Each request has a thread of its own. In an executor it would wait behind the program's work, with
no deadline, and the program's work would wait behind it.
"""

import _thread
import contextlib
import copy
import os
import sys
import time
import weakref
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from ._waiting import in_gevent, wait_for

T = TypeVar("T")


def finish(steps: Coroutine[Any, Any, T]) -> T:
    """Runs steps that were written once for both kinds of caller, and that do not suspend."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a blocking pool cannot wait for a coroutine")


def must_not_block() -> bool:
    asyncio = sys.modules.get("asyncio")
    return in_gevent() or bool(asyncio and asyncio._get_running_loop())


async def sleep(seconds: float, in_loop: bool) -> None:
    if in_loop:
        await sys.modules["asyncio"].sleep(seconds)
    else:
        (sys.modules["gevent"] if in_gevent() else time).sleep(seconds)


def _start_thread(function: Callable[[], None]) -> None:
    monkey = sys.modules.get("gevent.monkey")
    start = monkey and monkey.get_original("_thread", "start_new_thread")
    (start or _thread.start_new_thread)(function, ())


class Call(Generic[T]):
    """A function that runs to its end, whatever becomes of those who wait for it."""

    _ended_fd = -1

    def __init__(self, function: Callable[[], T]) -> None:
        self.is_done = False
        self._function = function
        self._error: BaseException | None = None
        self._wakers: list[Callable[[], object]] = []
        self._ended_fd = os.eventfd(0)  # type: ignore[attr-defined]
        _start_thread(self._run)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._ended_fd >= 0:
            close(self._ended_fd)

    def _run(self) -> None:
        try:
            self._value = self._function()
        except BaseException as error:
            self._error = copy.copy(error)  # without the frames, which refer to this object
        self.is_done = True
        os.eventfd_write(self._ended_fd, 1)  # type: ignore[attr-defined]
        for wake in self._wakers:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                wake()

    async def wait(self, timeout: float | None, in_loop: bool) -> bool:
        """False after the timeout. It suspends only `in_loop`."""
        if not in_loop:
            return self.is_done or wait_for(self._ended_fd, timeout)
        import asyncio  # loaded already if this runs

        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        self._wakers.append(lambda: loop.call_soon_threadsafe(ended.set))
        if not self.is_done:  # only after the append, or the waker could be missed
            timer = None if timeout is None else loop.call_later(timeout, ended.set)
            try:
                await ended.wait()
            finally:
                if timer:
                    timer.cancel()
        return self.is_done

    def result(self) -> T:
        if self._error:
            raise copy.copy(self._error)  # else every waiter would add to one traceback
        return self._value


class Late(Exception):
    """Another's call has outlasted this caller's time."""


_shared: "weakref.WeakValueDictionary[Hashable, Call[Any]]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_shared.clear)


async def call(
    function: Callable[[], T], in_loop: bool, key: Hashable = None, timeout: float | None = None
) -> T:
    """Calls a function that limits its own time. An ordinary thread simply does that itself.

    If a call with the same `key` is under way, this waits for its outcome instead, and raises Late
    after the timeout.
    """
    if not (in_loop or in_gevent()):
        return function()
    running: Call[T] | None = _shared.get(key)
    if not running or running.is_done:
        running, timeout = Call(function), None
        if key:
            _shared[key] = running
    if not await running.wait(timeout, in_loop):
        raise Late
    return running.result()
