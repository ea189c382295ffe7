"""Crash-proof pools of buffers, tokens and connections, shared between processes."""

import contextlib
import importlib
import os
import threading
from types import ModuleType

from . import _slotbag
from ._history import history
from ._manage import Counts, destroy, forget_host
from ._pool import Pool
from ._programs import status
from ._settings import ClusterSettings, Settings
from ._slotbag import Lease, Leases, Messages

__all__ = [
    "ClusterSettings", "Counts", "Lease", "Leases", "Messages", "Pool", "Settings", "destroy",
    "forget_host", "history", "status",
]
__version__ = _slotbag.VERSION

os.register_at_fork(
    before=_slotbag.before_fork,
    after_in_parent=_slotbag.after_fork_in_parent,
    after_in_child=_slotbag.after_fork_in_child,
)
# Unlike atexit's functions, these also run in the children of multiprocessing.
with contextlib.suppress(RuntimeError):  # the program is exiting already
    threading._register_atexit(_slotbag.before_exit)  # type: ignore[attr-defined]


def __getattr__(name: str) -> ModuleType:
    """An adapter is loaded when first named, since each needs a library of its own."""
    if name in ("django", "postgres", "redis", "sqlalchemy"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
