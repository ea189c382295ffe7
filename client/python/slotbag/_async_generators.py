"""Whether an asynchronous generator that handed out a lease is closed because the work failed.

An event loop closes a dropped generator later, in a task of its own, and by then the exception has
gone. A weak reference to the generator is told of the drop at once, while it can still be seen.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from ._unwinding import ASYNC_GENERATOR, COROUTINE, is_unwinding, raised_at

_drops = itertools.count(1)


class Watch(weakref.ref[Any]):
    """The garbage collector may clear it without a call, and that counts as a failure."""

    task_id = 0
    drop_number = 0
    has_failed = True


def watch_callers() -> list[Watch]:
    watches = []
    for frame in _awaiting_frames():
        if frame.f_code.co_flags & ASYNC_GENERATOR:
            watches.append(Watch(_generator_finder()(frame), _note_drop))
            watches[-1].task_id = _task_id()
    return watches


def has_failed(watches: list[Watch]) -> bool:
    """Called while one of those generators is being closed."""
    # The first to be dropped decides, since closing it drops those within it.
    if dropped := [watch for watch in watches if watch() is None]:
        return min(dropped, key=lambda watch: watch.drop_number).has_failed
    closers = _awaiting_frames()
    # If no coroutine closes it, its loop is ending, and a failed task's traceback has kept it.
    return not (closers and closers[-1].f_code.co_flags & COROUTINE) or _any_has_raised(closers)


def _note_drop(watch: Any) -> None:
    watch.drop_number = next(_drops)
    # What keeps it beyond its task's use of it is most likely a traceback.
    watch.has_failed = watch.task_id != _task_id() or is_unwinding(skipped=1)
    frames = _awaiting_frames()
    if frames and frames[0].f_code.co_flags & ASYNC_GENERATOR:  # which may itself be closing
        watch.has_failed |= _any_has_raised(frames)


def _awaiting_frames() -> list[FrameType]:
    """From the caller's caller to the start of its task."""
    frames = []
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_flags & (COROUTINE | ASYNC_GENERATOR):
        frames.append(frame)
        frame = frame.f_back
    return frames


def _any_has_raised(frames: list[FrameType]) -> bool:
    """Only a frame with a further reference can be in a traceback, and the search is slow."""
    listed_count = sys.getrefcount(sys._getframe()) + 1
    return any(
        sys.getrefcount(frames[at]) > listed_count and raised_at(frames[at])
        for at in range(len(frames))
    )


def _task_id() -> int:
    try:
        return id(sys.modules["asyncio"].current_task())
    except (KeyError, RuntimeError):  # no loop of asyncio's is running
        return id(None)


@functools.cache
def _generator_finder() -> Callable[[FrameType], Any]:
    """The stable ABI lacks this function, so the extension cannot call it."""
    import ctypes

    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    return prototype(("PyFrame_GetGenerator", ctypes.pythonapi))
