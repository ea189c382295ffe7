"""The pool behind a database adapter: its name, its settings and its life.

Every process that asks for the same server and kind of session gets the same pool. Whichever comes
first makes it, and it goes away when long unused, so any borrow may have to make it again.
"""

import contextlib
import errno
import functools
import math
import os
import re
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from . import _settings, _slotbag
from ._background import Call, Late, call, finish, must_not_block, sleep
from ._login_errors import NoAnswer, connect_error, no_answer
from ._pool import Pool
from ._pool_names import description_of, name_of
from ._settings import Setting
from ._signals import raise_if_foreign
from ._slotbag import Lease

T = TypeVar("T")

_DEFAULTS: dict[str, Setting] = {
    "max_lifetime": "1h",
    "expire_after": "1h",
    "leak_after": "1m",
    "fail_fast": True,
    "check_login": True,
    # The daemon's own defaults. They are spelt out, so that they undo an earlier program's choice.
    "connect_timeout": "5s",
    "min_idle": 0,
    "max_idle": 1 << 20,
    "order": "lifo",
}
# Processes that differ only in these share a pool, and the one that opened it last has its way.
_TUNING = frozenset(
    "connect_timeout description expire_after fail_fast fair idle_timeout keepalive leak_after "
    "max_idle max_idle_time max_lifetime max_waiters min_idle order patience validate_after".split()
)
_GONE = (errno.ENOENT, errno.ESHUTDOWN)
_MOST_TRIES = 4  # in one call: a pool that keeps vanishing is being destroyed on purpose
_FRESH_FAILURE = 0.1  # a borrow that took this long to fail has waited for a dial of its own
LEAST_LOGIN = 1.0  # seconds, even for a borrow that does not wait
_LONGEST_LOGIN = 600.0
_GLANCE = 0.05  # for a question that can do without its answer
_POLL_AT_LIMIT = 0.005
_COUNTS = {
    "slots": r"slots_limit\{.*",
    "held": r'slots\{.*state="held"',
    "idle": r'slots\{.*state="free"',
    "elsewhere": r'slots\{.*state="elsewhere"',
    "waiting": r"waiters\{.*",
    "borrows": r"borrows_total\{.*",
    "timeouts": r"timeouts_total\{.*",
    "made": r"slots_made_total\{.*",
}


def _counts(report: str) -> dict[str, int]:
    return {
        key: int(found[1])
        for key, series in _COUNTS.items()
        if (found := re.search(rf"^slotbag_{series}\}} (\d+)$", report, re.MULTILINE))
    }


def _time_left(began: float, timeout: float | None) -> float | None:
    return None if timeout is None else max(0.0, began + timeout - time.monotonic())


def _login_limit(*times: float | None) -> float:
    return max(min(_LONGEST_LOGIN, *(math.inf if t is None else t for t in times)), LEAST_LOGIN)


def _another_handle(state: dict[str, Any]) -> Pool:
    pool = Pool.__new__(Pool)
    pool.__setstate__({**state, "_nonblocking": True, "_hold": None})
    return pool


class SharedPool:
    """One adapter's handle on its pool. It talks to nobody until it is first used.

    Its connections are lent with O_NONBLOCK.

    It has no lock, since a greenlet may wait under it. Tasks and greenlets share one login. Threads
    that open the pool together each log in, and any surplus Pool closes when its leases have ended.
    The coroutines that take `in_loop` suspend only if it is true.
    """

    _made_by_user: dict[str, Any]  # the state of such a Pool
    _environment: bytes | None = None
    _login_timeout: float | None = None
    _has_connections_until = 0.0  # how long the daemon's last word on that is trusted
    _refreshing: Call[None] | None = None

    def __init__(
        self,
        product: str,
        *,
        server: str,
        database: str = "",
        user: str = "",
        session: object = None,
        size: int,
        label: str = "",
        environment: bytes | None = None,
        find_password: Callable[[], str] | None = None,
        login_timeout: float | None = None,
        **settings: Setting,
    ) -> None:
        """The daemon dials with `environment`, or else with ours as it is when the pool is made.

        `find_password` is asked before each login. With `login_timeout`, a login has that long
        whatever the borrow's timeout, which then bounds only the wait for a slot.
        """
        self._login_timeout = login_timeout
        self._environment, self._find_password = environment, find_password
        given = {key: value for key, value in settings.items() if value is not None}
        description = description_of(product, server, database, user)
        self._settings: dict[str, Setting] = {**_DEFAULTS, "description": description, **given}
        self._settings["slots"] = size
        shown = _slotbag.shown_settings(*_settings.pairs(self._settings))
        self.name = name_of(product, server, database, user, (self._identity(shown), session))
        self._label = label
        self._pool: Pool | None = None
        _in_this_process.add(self)

    def _identity(self, shown: dict[str, str]) -> object:
        return sorted(item for item in shown.items() if item[0] not in _TUNING | {"slots"})

    @classmethod
    def of(cls, pool: Pool | str) -> "SharedPool":
        """For a pool that the user made, which is opened again but never made or resized here."""
        self = cls.__new__(cls)
        self._settings = {}
        if isinstance(pool, str):
            self._pool = Pool(pool, nonblocking=True)
        else:  # a handle of our own, since the user's may lend blocking sockets
            self._pool = _another_handle(pool.__dict__)
        self._made_by_user = dict(self._pool.__dict__)
        self._label = self._pool._label
        self.name = self._pool.name
        _in_this_process.add(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        pool = None if self._settings else self._pool
        return {**self.__dict__, "_pool": pool, "_refreshing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _in_this_process.add(self)

    def __repr__(self) -> str:
        return f"<slotbag pool {self.name!r}>"

    def _ask(self, what: str, timeout: float | None = None, **settings: Setting) -> str:
        pairs = _settings.pairs(settings)
        return finish(call(lambda: _slotbag.control(what, self.name, pairs, timeout), False))

    def _ask_or_ignore(self, what: str, timeout: float | None = None, **settings: Setting) -> str:
        try:
            return self._ask(what, timeout, **settings)
        except OSError as error:
            raise_if_foreign(error)
            return ""

    def _is_full(self) -> bool:
        counts = _counts(self._ask_or_ignore("metrics", _GLANCE))
        return 0 < counts.get("slots", 0) <= counts.get("held", 0) + counts.get("elsewhere", 0)

    def _create(self, settings: Mapping[str, Setting], timeout: float) -> str:
        pairs = _settings.pairs(settings)
        return _slotbag.control("create", self.name, pairs, timeout, self._environment)

    def _why_none_free(self) -> str:
        return self._holders()

    def _log_in(self, timeout: float | None) -> str:
        """Makes the pool if need be, and has the server judge our password if that is in doubt.

        Gives the daemon's remark if the pool's settings are not ours.
        """
        began, patience = time.monotonic(), self._login_timeout or timeout
        found = {"password": self._find_password() or None} if self._find_password else {}
        while True:
            limit = _login_limit(_time_left(began, timeout), _time_left(began, patience))
            try:
                return self._create({**self._settings, **found}, limit)
            except OSError as error:
                if error.errno == errno.EHOSTDOWN:
                    raise connect_error(error) from None
                is_silent = "does not answer" in str(error)
                if not is_silent and "no slot came free" not in str(error):
                    raise
            if is_silent and not self._is_full():
                if _time_left(began, patience) == 0:
                    raise no_answer(began)
            elif _time_left(began, timeout) == 0:
                words = f"pool '{self.name}': no slot came free in which to log in"
                why = self._why_none_free()
                raise TimeoutError(errno.ETIMEDOUT, f"{words}; {why}" if why else words)

    def _tuning(self) -> dict[str, Any]:
        return {key: value for key, value in self._settings.items() if key in _TUNING}

    def _join(self) -> Pool:
        return Pool(self.name, label=self._label, nonblocking=True)

    def _join_and_adjust(self, remark: str, timeout: float | None) -> Pool:
        pool, tuning = self._join(), self._tuning()
        with contextlib.suppress(PermissionError):  # another user's daemon has the last word
            self._ask("want", slots=self._settings["slots"])
            if any(key in remark for key in tuning):
                self._ask("set", **tuning)
        return pool

    def _open(self, timeout: float | None) -> Pool:
        if not self._settings:
            self._pool = pool = self._pool or _another_handle(self._made_by_user)
            return pool
        began = time.monotonic()
        remark = self._log_in(timeout)
        self._pool = pool = self._pool or self._join_and_adjust(remark, _time_left(began, timeout))
        return pool

    def _open_persistently(self, timeout: float | None) -> Pool:
        for _ in range(_MOST_TRIES - 1):
            try:
                return self._pool or self._open(timeout)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
        return self._open(timeout)

    async def _share(
        self, login: Callable[[float | None], T], timeout: float | None, in_loop: bool
    ) -> T:
        """Takes the outcome of the same kind of login, if one is under way."""
        began = time.monotonic()
        while True:
            left = _time_left(began, timeout)
            limit = _login_limit(left if left is None else max(left, self._login_timeout or 0))
            try:
                return await call(functools.partial(login, left), in_loop, login, limit)
            except Late:
                if _time_left(began, timeout) == 0:
                    raise no_answer(began) from None
            except (NoAnswer, TimeoutError) as error:  # perhaps by another's deadline
                raise_if_foreign(error)
                is_silent = isinstance(error, NoAnswer)
                is_ours = _time_left(began, is_silent and self._login_timeout or timeout) == 0
                if is_ours or not (is_silent or "no slot came free" in str(error)):
                    raise

    async def _opened(self, timeout: float | None, in_loop: bool) -> Pool:
        if pool := self._pool:
            return pool
        return await self._share(self._open_persistently, timeout, in_loop)

    def open(self, timeout: float | None = None) -> Pool:
        """The open pool. It is another object after a fork, and after the pool was made again."""
        return finish(self._opened(timeout, False))

    async def open_async(self, timeout: float | None = None) -> Pool:
        return await self._opened(timeout, True)

    @property
    def pool(self) -> Pool:
        return self._pool or self.open()

    def _holders(self) -> str:
        return self._ask_or_ignore("holders", _GLANCE)

    async def _with_holders(self, error: OSError, in_loop: bool) -> OSError:
        if "held by" not in str(error):
            if holders := await call(self._holders, in_loop, self._holders):
                return TimeoutError(errno.ETIMEDOUT, f"{error.strerror}; {holders}")
        return error

    def _has_connections(self) -> bool:
        counts = _counts(self._ask_or_ignore("metrics", LEAST_LOGIN))
        if has_some := bool(counts.get("held") or counts.get("idle")):
            self._has_connections_until = time.monotonic() + 1
        return has_some

    async def _pause_at_limit(self, timeout: float | None, in_loop: bool) -> bool:
        """The server allows no more connections, but those that the pool has will come back.

        A pool whose dials fail has no line to wait in. False if there is nothing to wait for.
        """
        if timeout == 0 or not (
            time.monotonic() < self._has_connections_until
            or await call(self._has_connections, in_loop, self._has_connections)
        ):
            return False
        await sleep(_POLL_AT_LIMIT, in_loop)
        return True

    async def _recover(
        self,
        pool: Pool,
        error: OSError,
        began: float,
        timeout: float | None,
        tries: int,
        in_loop: bool,
    ) -> int:
        """Returns if it is worth borrowing again, with the number of that try."""
        raise_if_foreign(error)
        may_retry = tries < _MOST_TRIES
        if error.errno == errno.ETIMEDOUT:
            raise await self._with_holders(error, in_loop) from None
        if error.errno == errno.EHOSTDOWN:
            failure = connect_error(error)
            left = _time_left(began, timeout)
            if failure.is_at_limit and await self._pause_at_limit(left, in_loop):
                return tries
            # The pool's password may be out of date, and ours not.
            is_final = failure.reason != "login" and time.monotonic() - began > _FRESH_FAILURE
            if is_final or not may_retry or not self._settings:
                raise failure from None
            # The refusal rests on an earlier dial. One of our own says how things are now.
            await self._share(self._log_in, left, in_loop)
        elif error.errno in _GONE and may_retry:
            if self._pool is pool:
                self._pool = None
            pool.close()  # one whose segment was lost opens again only when its members have gone
        else:
            raise error
        return tries + 1

    async def _prepare(self, timeout: float | None, in_loop: bool) -> Pool:
        began = time.monotonic()
        if refreshing := self._refreshing:
            await refreshing.wait(_login_limit(timeout), in_loop)
            if refreshing.is_done and self._refreshing is refreshing:
                self._refreshing = None
        return await self._opened(_time_left(began, timeout), in_loop)

    def borrow(self, timeout: float | None = None) -> Lease:
        """Raises ConnectError, or TimeoutError with the names of the holders."""
        began = time.monotonic()
        left, tries = timeout, 1
        while True:
            pool = self._pool
            if pool is None or self._refreshing:
                pool = finish(self._prepare(left, False))
                left = _time_left(began, timeout)
            try:
                return pool.borrow(left)
            except ValueError:
                if not pool.closed or self._pool is pool:  # else another thread found it gone
                    raise
                tries += 1
            except OSError as error:
                tries = finish(self._recover(pool, error, began, timeout, tries, False))
            left = _time_left(began, timeout)

    async def borrow_async(self, timeout: float | None = None) -> Lease:
        """As borrow(), without blocking the event loop. Safe to cancel."""
        began = time.monotonic()
        left, tries = timeout, 1
        while True:
            pool = self._pool
            if pool is None or self._refreshing:
                pool = await self._prepare(left, True)
                left = _time_left(began, timeout)
            try:
                return await pool.borrow_async(left)
            except ValueError:
                if not pool.closed or self._pool is pool:
                    raise
                tries += 1
            except OSError as error:
                tries = await self._recover(pool, error, began, timeout, tries, True)
            left = _time_left(began, timeout)

    def _ask_if_there(self, what: str, **settings: Any) -> str:
        try:
            return self._ask(what, **settings)
        except FileNotFoundError:
            return ""

    def refresh(self) -> None:
        """Closes every connection: idle ones now, and held ones as they come back."""
        self._ask_if_there("disconnect")

    def refresh_soon(self) -> None:
        """As refresh(), but it neither fails nor holds up a loop. Our next borrows wait for it.

        If the daemon never hears of it, each connection leaves at its own first error.
        """

        def ask() -> None:
            self._ask_or_ignore("disconnect")

        if must_not_block():
            self._refreshing = Call(ask)
        else:
            ask()

    def _change(self, what: str, settings: dict[str, Setting]) -> None:
        changed = {**self._settings, **settings}
        if self._settings:
            _slotbag.shown_settings(*_settings.pairs(changed))
            self._settings = changed
        if self._pool:
            self._ask_if_there(what, **settings)

    def resize(self, size: int) -> None:
        """The pool has the largest size that any living process asks for."""
        if not self._settings:
            raise ValueError(f"pool '{self.name}' is resized with `slotbag set`")
        self._change("want", {"slots": size})

    def set(self, **settings: Setting) -> None:
        if fixed := settings.keys() - _TUNING:
            raise ValueError(f"{min(fixed)} cannot change once the pool exists")
        self._change("set", {**self._tuning(), **settings})  # another's may not go with these

    def counts(self) -> dict[str, int]:
        """Of the whole host, but for `slots` and `elsewhere`, which are its cluster's."""
        unopened = dict.fromkeys(_COUNTS, 0) | {"slots": int(str(self._settings.get("slots", 0)))}
        return unopened | _counts(self._ask_if_there("metrics"))

    def close(self) -> None:
        """This process leaves, once its leases have ended. A later borrow opens the pool again."""
        if self._settings:
            self._pool = None

    def destroy(self) -> None:
        """By force. Returns when the server has closed the connections."""
        self.close()
        with contextlib.suppress(FileNotFoundError):
            finish(call(lambda: _slotbag.destroy(self.name, True), False))


_in_this_process: "weakref.WeakSet[SharedPool]" = weakref.WeakSet()


def _open_anew_in_child() -> None:
    """So that the child says what size it wants, which then outlasts its parent."""
    for shared in _in_this_process:
        shared._refreshing = None
        if shared._settings:
            shared._pool = None


os.register_at_fork(after_in_child=_open_anew_in_child)
