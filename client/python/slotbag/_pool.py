"""The parts of a Pool that need no speed. borrow(), recv() and close() are the extension's."""

import warnings
from typing import Any

from . import _programs, _slotbag
from ._awaiting import acquire
from ._settings import Setting, pair
from ._slotbag import Lease


class Leases(list[Lease]):
    """A list of leases that were borrowed together. A `with` block returns them all."""

    def __enter__(self) -> "Leases":
        return self

    def __exit__(self, *exception: object) -> None:
        revoked = None
        for lease in self:
            try:
                lease.__exit__(*exception)
            except OSError as error:
                revoked = error
        if revoked:
            raise revoked


class Pool(_slotbag.Pool):
    """An open pool. Settings create it unless it exists; with none, it must exist.

    If it exists with other settings, a difference that affects safety raises FileExistsError,
    and any other gives a RuntimeWarning.

    Threads may share a Pool, it keeps working in a forked child, and it pickles.
    `label` is shown beside this process in status and in the log.
    """

    def __init__(self, name: str, *, label: str = "", **settings: Setting) -> None:
        if pairs := [pair(key, value) for key, value in settings.items() if value is not None]:
            if warning := _slotbag.create(name, *pairs):
                warnings.warn(warning, RuntimeWarning, stacklevel=2)
        self.name = name
        self._label = label
        self._run_dir = _slotbag.locate(name)
        self._open(name, label, self._run_dir)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed:
            raise ValueError("the pool is closed")
        return _blank, (type(self),), self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open(self.name, self._label, self._run_dir)

    def __repr__(self) -> str:
        return f"<slotbag.Pool {self.name!r}{', closed' if self.closed else ''}>"

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def borrow_many(self, n: int, timeout: float | None = None) -> Leases:
        """Borrow n slots, or none. Raises TimeoutError after `timeout` seconds."""
        return Leases(self._borrow_many(n, timeout))

    async def borrow_async(self, timeout: float | None = None) -> Lease:
        """As borrow(), without blocking the event loop. Safe to cancel."""
        return (await self.borrow_many_async(1, timeout))[0]

    async def borrow_many_async(self, n: int, timeout: float | None = None) -> Leases:
        """As borrow_many(), without blocking the event loop. Safe to cancel."""
        return Leases(
            await acquire(lambda now: self._borrow_many(n, now), lambda: self._request(n), timeout)
        )

    async def recv_async(self, queue: str, timeout: float | None = None) -> Lease:
        """As recv(), without blocking the event loop. Safe to cancel."""
        (lease,) = await acquire(
            lambda now: [self.recv(queue, now)], lambda: self._request(1, queue), timeout
        )
        return lease

    def status(self) -> dict[str, Any]:
        """This pool's entry in slotbag.status()."""
        entry: dict[str, Any] = _programs.report(self.name, run_dir=self._run_dir)["pools"][0]
        return entry


def _blank(cls: type[Pool]) -> Pool:
    return cls.__new__(cls)
