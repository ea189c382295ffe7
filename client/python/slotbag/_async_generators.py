"""Whether an asynchronous generator that handed out a lease is closed because the work failed.

An event loop closes a dropped generator later, in a task of its own, and by then the exception has
gone. A weak reference to the generator is told of the drop at once, while it can still be seen.
Where the outcome is unknown, the work counts as failed, so that its message is kept.
"""

import itertools
import sys
import weakref
from types import FrameType
from typing import Any

from ._slotbag import generator_of
from ._unwinding import (
    ASYNC_GENERATOR,
    COROUTINE,
    GENERATOR,
    LOOP_ENDS,
    is_unwinding,
    raised_at,
    step_of,
)

_drops = itertools.count(1)


class Watch(weakref.ref[Any]):
    task_id: int | None = None  # of its consumer, if known
    was_in_task = False
    drop_number = 0
    has_failed = True  # the garbage collector may clear it without a call


def watch_callers() -> list[Watch] | None:
    frames = _from_generator(_awaiting_frames())
    if not frames:
        return None
    watches = [
        Watch(generator_of(frame), _note_drop)
        for frame in frames
        if frame.f_code.co_flags & ASYNC_GENERATOR
    ]
    task = _current_task()
    for watch in watches:
        watch.was_in_task = task is not None
        watch.task_id = id(task) if frames[-1].f_code.co_flags & COROUTINE else None
    return watches


def has_failed(watches: list[Watch] | None) -> bool:
    """Called while a generator ends a lease as it is closed."""
    # The first to be dropped decides, since closing it drops those within it.
    if dropped := [watch for watch in watches or () if watch() is None]:
        return min(dropped, key=lambda watch: watch.drop_number).has_failed
    has_ended = any(getattr(watch(), "ag_frame", None) is None for watch in watches or ())
    frames = _awaiting_frames() if has_ended else _from_generator(_awaiting_frames())
    return (has_ended or _is_closing(frames)) and _closer_has_failed(frames)


def _note_drop(watch: Any) -> None:
    frames = _from_generator(_awaiting_frames())
    task = _current_task()
    watch.drop_number = next(_drops)
    watch.has_failed = (
        watch.task_id not in (None, id(task))  # most likely a traceback has kept it
        or (watch.was_in_task and task is None)
        or _is_closed_by_loop()
        or is_unwinding(skipped=1)
        or (_is_closing(frames) and _closer_has_failed(frames))
    )


def _awaiting_frames() -> list[FrameType]:
    """From our caller's caller to the start of its task."""
    frames = []
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_flags & (GENERATOR | COROUTINE | ASYNC_GENERATOR):
        frames.append(frame)
        frame = frame.f_back
    return frames


def _from_generator(frames: list[FrameType]) -> list[FrameType]:
    while frames and not frames[0].f_code.co_flags & ASYNC_GENERATOR:
        del frames[0]
    return frames


def _is_closing(frames: list[FrameType]) -> bool:
    """As against leaving a loop of its own, or awaiting a coroutine that does."""
    return bool(frames) and (
        step_of(frames[0]) not in (*LOOP_ENDS, "SEND") or _leaves_async_block(frames[0])
    )


def _leaves_async_block(frame: FrameType) -> bool:
    """Whether it awaits `__aexit__` for an exception."""
    return "WITH_EXCEPT_START" in (step_of(frame, 3), step_of(frame, 4))


def _closer_has_failed(frames: list[FrameType]) -> bool:
    """Callers beyond the closer may hold older exceptions, so only their blocks count."""
    if _is_closed_by_loop():
        return True  # the loop is ending, and a failed task's traceback may have kept it
    plain_count = sys.getrefcount(sys._getframe()) + 1  # and one for the list
    is_closer = True
    for at in range(len(frames)):
        may_have_raised = sys.getrefcount(frames[at]) > plain_count
        if may_have_raised and (is_closer or _leaves_async_block(frames[at])):
            if raised_at(frames[at]):
                return True
        is_closer &= not frames[at].f_code.co_flags & COROUTINE
    return False


def _is_closed_by_loop() -> bool:
    task = _current_task()
    return task is not None and type(task.get_coro()).__name__ == "async_generator_athrow"


def _current_task() -> Any:
    try:
        return sys.modules["asyncio"].current_task()
    except (KeyError, RuntimeError):  # no loop of asyncio's is running
        return None
