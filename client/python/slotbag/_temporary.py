"""Naming a temporary pool, and keeping it for a child that multiprocessing is starting."""

import errno
import os
import sys
import weakref
from typing import Any


def name_for(pairs: tuple[str, ...]) -> str:
    if not pairs:
        raise TypeError("Pool() needs a name, or the settings of a new temporary pool")
    if "temporary=no" in pairs:
        raise ValueError("a pool without a name is always temporary")
    if any(pair.startswith("cluster=") for pair in pairs):
        raise ValueError("a pool in a cluster needs a name, by which the other hosts find it")
    return f"tmp-{os.urandom(12).hex()}"


def gone(name: str) -> OSError:
    return FileNotFoundError(
        errno.ENOENT,
        f"the temporary pool {name!r} has gone; keep it open until the pickle has been loaded",
    )


def is_spawning() -> bool:
    """Whether this thread is pickling the arguments of a new process."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None


class Hold:
    """A descriptor that keeps a temporary pool. A spawned child has its copy from birth."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.close = weakref.finalize(self, os.close, fd)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return _inherit, (DupFd(self._fd),)


def _inherit(passed: Any) -> Hold:
    return Hold(passed.detach())
