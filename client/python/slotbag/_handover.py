"""Handing a lease to another process by pickling it.

The pickle has a ticket, which makes the lease its first reader's. Until then the slot counts as
this process's. Dropping the Lease says nothing about that, since a queue drops whatever it has
pickled. Only an executor knows when nobody will read a pickle: when the call has ended, when its
workers have gone, or in a worker, when its parent has died.
"""

import _thread
import collections
import contextlib
import errno
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from . import _slotbag
from ._slotbag import Lease

IDLE_SECONDS = 1.0
MOST_UNREAD = 8192  # several times as many pickles as fit in a pipe

_tasks_by_results = weakref.WeakKeyDictionary[object, collections.deque[Lease]]()


def hand_over(lease: Lease) -> tuple[Any, ...]:
    item = _item_being_pickled(sys._getframe().f_back)
    executors = sys.modules.get("concurrent.futures.process")
    state = lease._export()
    if isinstance(item, getattr(executors, "_CallItem", ())):
        _recall_after(item, lease)
    elif isinstance(item, getattr(executors, "_ResultItem", ())):
        _results_of(os.getpid()).append(lease)
    else:
        _recall_with_workers(lease)
    return take_over, state


def _item_being_pickled(pickler: FrameType | None) -> Any:
    """A ProcessPoolExecutor has no public hook, but its queues dump each call and each result."""
    if pickler and pickler.f_code.co_qualname == "ForkingPickler.dumps":
        return pickler.f_locals.get("obj")
    return None


def _recall_after(item: Any, lease: Lease) -> None:
    """The thread that pickles calls was given a method of their queue, which has their table."""
    for argument in getattr(threading.current_thread(), "_args", ()):
        calls = getattr(getattr(argument, "__self__", None), "pending_work_items", None)
        if calls is None:
            continue
        if call := calls.get(item.work_id):
            call.future.add_done_callback(lambda _: lease._recall())
        else:  # the executor has broken already
            lease._recall()
        return


def _recall_with_workers(lease: Lease) -> None:
    """A multiprocessing.Pool kills its workers at the end of its block, whatever is unread."""
    thread = threading.current_thread()
    if getattr(getattr(thread, "_target", None), "__qualname__", "") != "Pool._handle_tasks":
        return
    results = thread._args[2]  # type: ignore[attr-defined]  # lives as long as that Pool
    if results not in _tasks_by_results:
        tasks = _tasks_by_results[results] = collections.deque(maxlen=MOST_UNREAD)
        weakref.finalize(results, _recall_all, tasks).atexit = False
    _tasks_by_results[results].append(lease)


def _recall_all(leases: Iterable[Lease]) -> None:
    for lease in leases:
        lease._recall()


@functools.cache
def _results_of(pid: int) -> collections.deque[Lease]:
    """A worker's latest results. It outlives a killed parent, and would keep those unread."""
    results: collections.deque[Lease] = collections.deque(maxlen=MOST_UNREAD)
    threading.Thread(target=_recall_once_orphaned, args=[results], daemon=True).start()
    return results


def _recall_once_orphaned(results: collections.deque[Lease]) -> None:
    import multiprocessing.context

    parent: Any = multiprocessing.parent_process()
    # A forked worker's later siblings keep the pipe open by which is_alive() tells.
    is_forked = isinstance(multiprocessing.current_process(), multiprocessing.context.ForkProcess)
    while True:
        time.sleep(IDLE_SECONDS)
        while results and not (os.getppid() == parent.pid if is_forked else parent.is_alive()):
            lease = results.popleft()
            try:
                lease.put_back(failed=True)
            except ValueError:  # it is no message
                lease.release()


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
