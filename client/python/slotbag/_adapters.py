"""The pool behind a database adapter: its name, its settings and its life.

Every process that asks for the same server and kind of session gets the same pool. Whichever comes
first makes it, and it goes away when long unused, so any borrow may have to make it again.
"""

import contextlib
import errno
import hashlib
import math
import os
import re
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal

from . import _slotbag
from ._pool import Pool
from ._settings import Setting, pair
from ._slotbag import Lease
from ._waiting import in_gevent

_DEFAULTS: dict[str, Setting] = {
    "max_lifetime": "1h",
    "expire_after": "1h",
    "leak_after": "1m",
    "fail_fast": True,
    "check_login": True,
}
# Processes that differ only in these share a pool, and the one that opened it last has its way.
_TUNING = frozenset(
    "connect_timeout description expire_after fail_fast fair idle_timeout keepalive leak_after "
    "max_idle max_idle_time max_lifetime max_waiters min_idle order patience validate_after".split()
)
_GONE = (errno.ENOENT, errno.ESHUTDOWN)
_MOST_TRIES = 4  # in one call: a pool that keeps vanishing is being destroyed on purpose
_FRESH_FAILURE = 0.1  # a borrow that took this long to fail has waited for a dial of its own
_LEAST_LOGIN = 1.0  # seconds, even for a borrow that does not wait
_LONGEST_LOGIN = 600.0
_LOGIN_WORDS = re.compile(
    r"WRONGPASS|NOAUTH|ERR (AUTH|invalid password|Client sent AUTH)|authentication failed"
    r"|no password supplied|role \".*\" (does not exist|is not permitted)|no pg_hba\.conf entry"
)
_COUNTS = {
    "slots": r"slots_limit\{.*",
    "held": r'slots\{.*state="held"',
    "idle": r'slots\{.*state="free"',
    "waiting": r"waiters\{.*",
    "borrows": r"borrows_total\{.*",
    "timeouts": r"timeouts_total\{.*",
    "made": r"slots_made_total\{.*",
}


class ConnectError(ConnectionError):
    """A dial or a login failed. `words` are the server's, libpq's or the system's own."""

    def __init__(self, words: str) -> None:
        super().__init__(words)
        self.words = words
        self.reason: Literal["login", "timeout", "other"] = "other"
        if _LOGIN_WORDS.search(words):
            self.reason = "login"
        elif re.search("timed out|timeout expired", words):
            self.reason = "timeout"


def _connect_error(error: OSError) -> ConnectError:
    """Drops what the library puts before the cause, and its escapes of line breaks."""
    words = re.sub(r"^pool '[^']*': (cannot lend now \([^)]*\): )?", "", error.strerror or "")
    words = re.sub(r"^the \w+ got the wrong reply: -?", "", words)
    return ConnectError(re.sub(r"(\\x0d)?\\x0a", "\n", words).replace("\\x09", "\t").strip())


def _pairs(settings: dict[str, Setting]) -> tuple[str, ...]:
    return tuple(pair(key, value) for key, value in settings.items() if value is not None)


def _name(product: str, server: str, database: str, user: str, identity: object) -> str:
    """Whatever is cut short or left out of the readable part is still in the digest."""
    host, port = re.findall(r"^(.*?)(:\d+)?$", server, re.DOTALL)[0]
    host = host[-16:] if host.startswith("/") else host[:16]
    parts = [product[:8], host + port[:6], database[:10], user[:8]]
    words = [re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_") for part in parts]
    digest = hashlib.sha256(repr((product, server, database, user, identity)).encode()).hexdigest()
    return "-".join([*filter(None, words), digest[:10]])


def _description(product: str, server: str, database: str, user: str) -> str:
    text = f"{product} at {server}"
    text += f", database {database}" if database else ""
    text += f", user {user}" if user else ""
    return text.encode(errors="replace")[:255].decode(errors="ignore")


def _blocking(call: Callable[..., str], *arguments: Any) -> str:
    """A login can take seconds, for which a gevent hub must not stand still."""
    if not in_gevent():
        return call(*arguments)
    import gevent

    def catching() -> str | OSError:  # the hub would print it
        try:
            return call(*arguments)
        except OSError as error:
            return error

    result: str | OSError = gevent.get_hub().threadpool.apply(catching)
    if isinstance(result, OSError):
        raise result
    return result


def _time_left(began: float, timeout: float | None) -> float | None:
    return None if timeout is None else max(0.0, began + timeout - time.monotonic())


class SharedPool:
    """One adapter's handle on its pool. It talks to nobody until it is first used.

    Its connections are lent with O_NONBLOCK.

    It has no lock, since a greenlet may wait under it. Threads that open the pool together each do
    so, and all but the last Pool close when their leases have ended.
    """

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
        **settings: Setting,
    ) -> None:
        """The daemon dials with `environment`, or else with ours as it is when the pool is made.

        `find_password` is asked before each login.
        """
        self._environment, self._find_password = environment, find_password
        given = {key: value for key, value in settings.items() if value is not None}
        description = _description(product, server, database, user)
        self._settings: dict[str, Setting] = {**_DEFAULTS, "description": description, **given}
        self._settings["slots"] = size
        shown = _slotbag.shown_settings(*_pairs(self._settings))
        identity = sorted(item for item in shown.items() if item[0] not in _TUNING | {"slots"})
        self.name = _name(product, server, database, user, (identity, session))
        self._label = label
        self._pool: Pool | None = None
        _in_this_process.add(self)

    @classmethod
    def of(cls, pool: Pool | str) -> "SharedPool":
        """For a pool that the user made, which is never made again or resized from here."""
        self = cls.__new__(cls)
        self._settings = {}
        if isinstance(pool, str):
            self._pool = Pool(pool, nonblocking=True)
        else:  # a handle of our own, since the user's may lend blocking sockets
            self._pool = Pool.__new__(Pool)
            self._pool.__setstate__({**pool.__dict__, "_nonblocking": True})
        self._label = self._pool._label
        self.name = self._pool.name
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pool": None if self._settings else self._pool}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._settings:
            _in_this_process.add(self)

    def __repr__(self) -> str:
        return f"<slotbag pool {self.name!r}>"

    def _ask(self, what: str, timeout: float | None = None, **settings: Setting) -> str:
        return _slotbag.control(what, self.name, _pairs(settings), timeout)

    def _log_in(self, timeout: float | None) -> str:
        """Makes the pool if need be, and has the server judge our password if that is in doubt.

        Gives the daemon's remark if the pool's settings are not ours.
        """
        began = time.monotonic()
        found = {"password": self._find_password() or None} if self._find_password else {}
        pairs = _pairs({**self._settings, **found})
        while True:
            left = _time_left(began, timeout)
            limit = min(max(math.inf if left is None else left, _LEAST_LOGIN), _LONGEST_LOGIN)
            try:
                return _blocking(
                    _slotbag.control, "create", self.name, pairs, limit, self._environment
                )
            except OSError as error:
                if error.errno == errno.EHOSTDOWN:
                    raise _connect_error(error) from None
                if "does not answer" in str(error):
                    words = f"timed out after {limit:.1f} s, waiting for the daemon to log in"
                    raise ConnectError(words) from None
                if "no slot came free" not in str(error):
                    raise
                if _time_left(began, timeout) == 0:
                    raise self._with_holders(error) from None

    def _open(self, timeout: float | None) -> Pool:
        remark = self._log_in(timeout)
        pool = Pool(self.name, label=self._label, nonblocking=True)
        with contextlib.suppress(PermissionError):  # another user's daemon has the last word
            self._ask("want", slots=self._settings["slots"])
            tuning = {key: value for key, value in self._settings.items() if key in _TUNING}
            if any(key in remark for key in tuning):
                _slotbag.control("set", self.name, _pairs(tuning))
        self._pool = pool
        return pool

    def open(self, timeout: float | None = None) -> Pool:
        """The open pool. It is another object after a fork, and after the pool was made again."""
        for _ in range(_MOST_TRIES - 1):
            try:
                return self._pool or self._open(timeout)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
        return self._open(timeout)

    async def open_async(self, timeout: float | None = None) -> Pool:
        import asyncio  # loaded already if this runs

        if pool := self._pool:
            return pool
        return await asyncio.to_thread(self.open, timeout)

    @property
    def pool(self) -> Pool:
        return self._pool or self.open()

    def _with_holders(self, error: OSError) -> OSError:
        if "held by" in str(error):
            return error
        with contextlib.suppress(OSError):
            if holders := self._ask("holders", timeout=0.05):
                return TimeoutError(errno.ETIMEDOUT, f"{error.strerror}; {holders}")
        return error

    def _recover(
        self, pool: Pool, error: OSError, began: float, timeout: float | None, tries: int
    ) -> None:
        """Returns if it is worth borrowing again."""
        may_retry = self._settings and tries < _MOST_TRIES
        if error.errno == errno.ETIMEDOUT:
            raise self._with_holders(error) from None
        if error.errno == errno.EHOSTDOWN:
            failure = _connect_error(error)
            # The pool's password may be out of date, and ours not.
            is_final = failure.reason != "login" and time.monotonic() - began > _FRESH_FAILURE
            if is_final or not may_retry:
                raise failure from None
            # The refusal rests on an earlier dial. One of our own says how things are now.
            self._log_in(_time_left(began, timeout))
        elif error.errno in _GONE and may_retry:
            if self._pool is pool:
                self._pool = None
            pool.close()  # one whose segment was lost opens again only when its members have gone
        else:
            raise error

    def borrow(self, timeout: float | None = None) -> Lease:
        """Raises ConnectError, or TimeoutError with the names of the holders."""
        began = time.monotonic()
        left, tries = timeout, 1
        while True:
            pool = self._pool
            if pool is None:
                pool = self.open(left)
                left = _time_left(began, timeout)
            try:
                return pool.borrow(left)
            except ValueError:
                if not pool.closed or self._pool is pool:  # else another thread found it gone
                    raise
            except OSError as error:
                self._recover(pool, error, began, timeout, tries)
            left, tries = _time_left(began, timeout), tries + 1

    async def borrow_async(self, timeout: float | None = None) -> Lease:
        """As borrow(), without blocking the event loop. Safe to cancel."""
        import asyncio

        began = time.monotonic()
        left, tries = timeout, 1
        while True:
            pool = self._pool
            if pool is None:
                pool = await self.open_async(left)
                left = _time_left(began, timeout)
            try:
                return await pool.borrow_async(left)
            except ValueError:
                if not pool.closed or self._pool is pool:
                    raise
            except OSError as error:
                await asyncio.to_thread(self._recover, pool, error, began, timeout, tries)
            left, tries = _time_left(began, timeout), tries + 1

    def _ask_if_there(self, what: str, **settings: Setting) -> str:
        try:
            return _slotbag.control(what, self.name, _pairs(settings))
        except FileNotFoundError:
            return ""

    def refresh(self) -> None:
        """Closes every connection: idle ones now, and held ones as they come back."""
        self._ask_if_there("disconnect")

    def _change(self, what: str, settings: dict[str, Setting]) -> None:
        changed = {**self._settings, **settings}
        if self._settings:
            _slotbag.shown_settings(*_pairs(changed))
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
            raise ValueError(f"{min(fixed)} cannot change on an adapter's pool")
        self._change("set", settings)

    def counts(self) -> dict[str, int]:
        """Of the whole host."""
        report = self._ask_if_there("metrics")
        counts = dict.fromkeys(_COUNTS, 0) | {"slots": int(str(self._settings.get("slots", 0)))}
        for key, series in _COUNTS.items():
            if found := re.search(rf"^slotbag_{series}\}} (\d+)$", report, re.MULTILINE):
                counts[key] = int(found[1])
        return counts

    def close(self) -> None:
        """This process leaves, once its leases have ended. A later borrow opens the pool again."""
        if self._settings:
            self._pool = None

    def destroy(self) -> None:
        """By force. Returns when the server has closed the connections."""
        self.close()
        self._ask_if_there("destroy by force")


_in_this_process: "weakref.WeakSet[SharedPool]" = weakref.WeakSet()


def _open_anew_in_child() -> None:
    """So that the child says what size it wants, which then outlasts its parent."""
    for shared in _in_this_process:
        shared._pool = None


os.register_at_fork(after_in_child=_open_anew_in_child)
