"""The parts of a Pool that need no speed. The blocking calls are the extension's."""

import errno
import warnings
from typing import Any, Unpack

from . import _programs, _settings, _slotbag, _temporary, _waiting
from ._awaitable import Acquisition
from ._manage import Counts
from ._settings import Settings
from ._slotbag import Lease, Leases
from ._waiting import Timeout


class Pool(_slotbag.Pool):
    """An open pool. Settings create it unless it exists; with none, it must exist.

    Without a name it is a new temporary pool, which goes when the last process has closed it.

    If it exists with other settings, a difference that affects safety raises FileExistsError,
    and any other gives a RuntimeWarning.

    Threads may share a Pool, it keeps working in a forked child, and it pickles.
    `label` is shown beside this process in status and in the log. With `nonblocking`,
    connections are lent with O_NONBLOCK.
    """

    _hold: _temporary.Hold | None = None

    def __init__(
        self,
        name: str | None = None,
        *,
        label: str = "",
        nonblocking: bool = False,
        **settings: Unpack[Settings],
    ) -> None:
        pairs = _settings.pairs(settings)
        if name is None:
            name, pairs = _temporary.name_for(pairs), (*pairs, "temporary=yes")
        self.name = name
        self._label = label
        self._nonblocking = nonblocking
        try:
            if pairs and (warning := _slotbag.create(name, *pairs)):
                warnings.warn(warning, RuntimeWarning, stacklevel=2)
            self._run_dir = _slotbag.locate(name)
            self._open(name, label, self._run_dir, nonblocking)
        except BaseException:
            if "temporary=yes" in pairs:
                _slotbag.forget_creation(name)
            raise
        self._temporary_id = _slotbag.temporary_id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.closed:
            raise ValueError("the pool is closed")
        state: dict[str, Any] = {**self.__dict__, "_hold": None}
        if self._temporary_id and _temporary.is_spawning():
            self._hold = self._hold or _temporary.Hold(_slotbag.hold(self))
            state["_hold"] = self._hold
        return _blank, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        try:
            self._open(self.name, self._label, self._run_dir, self._nonblocking, self._temporary_id)
        except OSError as error:
            if error.errno != errno.ESHUTDOWN:
                raise
            raise _temporary.gone(self.name) from None
        finally:
            self._drop_hold()

    def _drop_hold(self) -> None:
        if hold := self.__dict__.pop("_hold", None):
            hold.close()

    def close(self) -> None:
        """Refuse new calls, and leave the pool once the leases and waits under way have ended."""
        self._drop_hold()
        super().close()

    def __repr__(self) -> str:
        return f"<slotbag.Pool {self.name!r}{', closed' if self.closed else ''}>"

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    _wait_under_gevent = _waiting.wait_under_gevent  # which the extension calls

    def borrow_async(
        self, timeout: Timeout = None, *, pick: "_slotbag._Pick" = None
    ) -> Acquisition[Lease]:
        """As borrow(), for `await` or `async with`. Safe to cancel."""
        return Acquisition(_waiting.borrow(self, timeout, self._picks(pick)))

    def borrow_many_async(
        self, n: int, timeout: Timeout = None, *, pick: "_slotbag._Pick" = None
    ) -> Acquisition[Leases]:
        """As borrow_many(), for `await` or `async with`. Safe to cancel."""
        return Acquisition(_waiting.wait_in_loop(self, n, self._picks(pick), timeout))

    def recv_async(self, queue: str, timeout: Timeout = None) -> Acquisition[Lease]:
        """As recv(), for `await` or `async with`. Safe to cancel."""
        return Acquisition(_waiting.receive(self, queue, timeout))

    def counts(self) -> Counts:
        """The pool's numbers, read from shared memory."""
        return Counts(*_slotbag.counts(self))

    def set(self, **settings: Unpack[Settings]) -> None:
        """Change the live pool. None takes a setting back to its default."""
        _slotbag.change(self, *_settings.changes(settings))

    def destroy(self, *, force: bool = False, local: bool = False) -> None:
        """Destroy the pool, and close it. Without `force`, others must not be using it.

        With `local`, this host leaves the pool's cluster, and the other hosts keep the pool.
        """
        _slotbag.destroy(self, force, local)
        self.close()

    def status(self) -> dict[str, Any]:
        """This pool's entry in slotbag.status()."""
        entry: dict[str, Any] = _programs.report(self.name, run_dir=self._run_dir)["pools"][0]
        return entry


def _blank(cls: type[Pool]) -> Pool:
    return cls.__new__(cls)
