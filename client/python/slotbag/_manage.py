"""A pool's counts, and what can be done to a pool by its name."""

import os
from typing import NamedTuple

from . import _slotbag


class Counts(NamedTuple):
    """What slotbag_counts(3) gives. The last three are totals, since the pool was made."""

    slots: int
    free: int
    held: int
    queued: int
    set_aside: int
    waiting: int
    paused: bool
    waits: int
    timeouts: int
    reclaimed: int


def destroy(name: str, *, force: bool = False, local: bool = False) -> None:
    """Destroy a pool. Without `force`, one that is open or has messages raises OSError.

    With `local`, this host leaves the pool's cluster, and the other hosts keep the pool.
    """
    _slotbag.destroy(name, force, local)


def forget_host(name: str, host: str) -> None:
    """Free the slots of a dead host, given by its name or id. One that is alive raises OSError."""
    if "\0" in host:
        raise ValueError("a host's name cannot have a NUL")
    _slotbag.control("forget-host", name, (), None, os.fsencode(host) + b"\0")
