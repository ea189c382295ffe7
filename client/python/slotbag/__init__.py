"""Crash-proof pools of buffers, tokens and connections, shared by the processes of one host."""

import os

from . import _slotbag
from ._pool import Leases, Pool
from ._programs import destroy, status
from ._slotbag import Lease

__all__ = ["Lease", "Leases", "Pool", "destroy", "status"]
__version__ = _slotbag.VERSION

os.register_at_fork(
    before=_slotbag.before_fork,
    after_in_parent=_slotbag.after_fork_in_parent,
    after_in_child=_slotbag.after_fork_in_child,
)
