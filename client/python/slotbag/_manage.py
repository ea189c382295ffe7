"""A pool's counts, and destroying a pool by its name."""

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


def destroy(name: str, *, force: bool = False) -> None:
    """Destroy a pool. Without `force`, one that is open or has messages raises OSError."""
    _slotbag.destroy(name, force)
