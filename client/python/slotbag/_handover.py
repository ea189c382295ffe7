"""Handing a lease to another process by pickling it.

The pickle has a ticket, which makes the lease its first reader's. Until then the slot counts as
this process's. Dropping the Lease says nothing about that, since a queue drops whatever it has
pickled. Only an executor knows when nobody will read a pickle: when the call has ended.
"""

import _thread
import contextlib
import errno
import sys
import threading
import time
from types import FrameType
from typing import Any

from . import _slotbag
from ._slotbag import Lease

IDLE_SECONDS = 1.0


def hand_over(lease: Lease) -> tuple[Any, ...]:
    calls, work_id = _executor_call(sys._getframe().f_back)
    state = lease._export()
    if calls is not None:
        if call := calls.get(work_id):
            call.future.add_done_callback(lambda _: lease._recall())
        else:  # the executor has broken already
            lease._recall()
    return take_over, state


def _executor_call(pickler: FrameType | None) -> tuple[dict[int, Any] | None, int]:
    """If a ProcessPoolExecutor is pickling a call, its table of calls and that one's number.

    It has no public hook. Its queue's thread is given a method of the queue, and dumps each call.
    """
    call_type = getattr(sys.modules.get("concurrent.futures.process"), "_CallItem", ())
    if pickler and pickler.f_code.co_qualname == "ForkingPickler.dumps":
        if isinstance(call := pickler.f_locals.get("obj"), call_type):
            for argument in getattr(threading.current_thread(), "_args", ()):
                queue = getattr(argument, "__self__", None)
                if (calls := getattr(queue, "pending_work_items", None)) is not None:
                    return calls, getattr(call, "work_id")
    return None, 0


def take_over(
    name: str,
    run_dir: tuple[int, bytes],
    pool_id: int,
    ticket: bytes,
    array_format: str | None,
    length: int,
) -> Lease:
    while (lease := _slotbag.import_lease(pool_id, ticket, array_format, length)) is None:
        pool = _slotbag.Pool()  # which the extension finds, and keeps open
        try:
            pool._open(name, "", run_dir, False, pool_id)
        except OSError as error:
            if error.errno not in (errno.ESHUTDOWN, errno.ENOENT):
                raise
            raise FileNotFoundError(errno.ENOENT, f"the lease's pool {name!r} has gone") from None
    return lease


def start_closer() -> None:
    """Closes the pools that are open only for hand-overs once idle, so that temporary ones go."""

    def close_when_idle() -> None:
        while _slotbag.close_idle():
            time.sleep(IDLE_SECONDS)

    # A Thread would take locks, and the caller may be a finalizer.
    with contextlib.suppress(RuntimeError):  # the interpreter is exiting, which closes them all
        _thread.start_new_thread(close_when_idle, ())
