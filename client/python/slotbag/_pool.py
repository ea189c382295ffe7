"""The parts of a Pool that need no speed. The blocking calls and close() are the extension's."""

import warnings
from typing import Any

from . import _programs, _slotbag, _waiting
from ._settings import Setting, pair
from ._slotbag import Lease, Leases


class Pool(_slotbag.Pool):
    """An open pool. Settings create it unless it exists; with none, it must exist.

    If it exists with other settings, a difference that affects safety raises FileExistsError,
    and any other gives a RuntimeWarning.

    Threads may share a Pool, it keeps working in a forked child, and it pickles.
    `label` is shown beside this process in status and in the log. With `nonblocking`,
    connections are lent with O_NONBLOCK.
    """

    def __init__(
        self, name: str, *, label: str = "", nonblocking: bool = False, **settings: Setting
    ) -> None:
        if pairs := [pair(key, value) for key, value in settings.items() if value is not None]:
            if warning := _slotbag.create(name, *pairs):
                warnings.warn(warning, RuntimeWarning, stacklevel=2)
        self.name = name
        self._label = label
        self._run_dir = _slotbag.locate(name)
        self._nonblocking = nonblocking
        self._open(name, label, self._run_dir, nonblocking)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed:
            raise ValueError("the pool is closed")
        return _blank, (type(self),), self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open(self.name, self._label, self._run_dir, self._nonblocking)

    def __repr__(self) -> str:
        return f"<slotbag.Pool {self.name!r}{', closed' if self.closed else ''}>"

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    _wait_under_gevent = _waiting.wait_under_gevent  # which the extension calls

    async def borrow_async(self, timeout: float | None = None) -> Lease:
        """As borrow(), without blocking the event loop. Safe to cancel."""
        return (await _waiting.wait_in_loop(self, 1, None, timeout))[0]

    async def borrow_many_async(self, n: int, timeout: float | None = None) -> Leases:
        """As borrow_many(), without blocking the event loop. Safe to cancel."""
        return await _waiting.wait_in_loop(self, n, None, timeout)

    async def recv_async(self, queue: str, timeout: float | None = None) -> Lease:
        """As recv(), without blocking the event loop. Safe to cancel."""
        if queue is None:
            raise TypeError("a queue's name must be a str, not None")
        return (await _waiting.wait_in_loop(self, 1, queue, timeout))[0]

    def status(self) -> dict[str, Any]:
        """This pool's entry in slotbag.status()."""
        entry: dict[str, Any] = _programs.report(self.name, run_dir=self._run_dir)["pools"][0]
        return entry


def _blank(cls: type[Pool]) -> Pool:
    return cls.__new__(cls)
