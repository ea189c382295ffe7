"""All that ConnectionPool and AsyncConnectionPool do, as coroutines that only the second awaits."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from time import monotonic
from types import GenericAlias
from typing import Any, ClassVar, Generic, TypeVar, Unpack

import psycopg
from psycopg_pool import PoolClosed, PoolTimeout, TooManyRequests

from .._adapters import SharedPool
from .._cluster_pool import take_cluster_settings
from .._login_errors import ConnectError
from .._pool import Pool
from .._postgres.borrowed import Loan
from .._postgres.lender import Lender, shared_pool
from .._postgres.with_psycopg import Psycopg
from .._settings import ClusterSettings
from .._signals import raise_if_foreign

C = TypeVar("C", bound=psycopg.BaseConnection[Any])
T = TypeVar("T")

logger = logging.getLogger("psycopg.pool")

_numbers = itertools.count(1)
_DEFAULT_SIZE = 4
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5


def _check_sizes(min_size: int | None, max_size: int | None) -> tuple[int, int]:
    if min_size is None:
        min_size = _DEFAULT_SIZE if max_size is None else min(_DEFAULT_SIZE, max_size)
    if max_size is None:
        max_size = min_size
    if not 0 <= min_size <= max_size or max_size < 1:
        raise ValueError(
            f"min_size is {min_size} and max_size is {max_size}, "
            "but max_size must be at least 1, and min_size between 0 and max_size"
        )
    return min_size, max_size


class BasePool(Generic[C]):
    _stock_class: ClassVar[type]

    def __init__(
        self,
        conninfo: str = "",
        *,
        pool: Pool | str | None = None,
        connection_class: type[C] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        open: bool | None = None,
        configure: Callable[[C], object] | None = None,
        check: Callable[[C], object] | None = None,
        reset: Callable[[C], object] | None = None,
        name: str | None = None,
        close_returns: bool = False,
        timeout: float = 30.0,
        max_waiting: int = 0,
        max_lifetime: float | None = None,
        max_idle: float | None = None,
        reconnect_timeout: float = 5 * 60.0,
        reconnect_failed: Callable[[Any], object] | None = None,
        num_workers: None = None,
        **cluster_settings: Unpack[ClusterSettings],
    ) -> None:
        cluster = take_cluster_settings(unknown := dict(cluster_settings))
        if unknown:
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}")
        if num_workers is not None:
            raise TypeError("leave num_workers out: the daemon connects, so there are no workers")
        if callable(conninfo) or callable(kwargs):
            raise TypeError("conninfo and kwargs cannot be functions, since the daemon connects")
        cls: Any = connection_class or self._stock_class
        cls = getattr(cls, "__origin__", cls)  # as in Connection[DictRow]
        if not issubclass(cls, self._stock_class):
            raise TypeError(f"connection_class must derive from {self._stock_class.__name__}")
        self.conninfo, self.kwargs, self.connection_class = conninfo, kwargs or {}, cls
        self.name = name or f"pool-{next(_numbers)}"
        self.close_returns = close_returns
        self.timeout = timeout
        self.max_waiting = max_waiting
        self.reconnect_timeout = reconnect_timeout
        self._min_size, self._max_size = _check_sizes(min_size, max_size)
        self._max_lifetime, self._max_idle = times = (
            60 * 60.0 if max_lifetime is None else max_lifetime,
            10 * 60.0 if max_idle is None else max_idle,
        )
        self._configure, self._check, self._reset = configure, check, reset
        self._reconnect_failed = reconnect_failed
        driver = Psycopg(cls, conninfo or "", self.kwargs)
        if pool is None:
            shared = shared_pool(
                driver, name, self._max_size, *times, min_idle=self._min_size, **cluster
            )
        elif driver.parameters or cluster or {min_size, max_size, max_lifetime, max_idle} != {None}:
            raise ValueError(
                "with `pool`, its own settings say where to connect, and give the sizes, the times "
                "and the cluster"
            )
        else:
            shared, self._min_size = SharedPool.of(pool), 0
        self._lender = Lender(driver, shared)
        self._stats: Counter[str] = Counter()
        self._waiting = 0
        self._failing_since: float | None = None
        self._is_open = self._was_opened = open is None or open

    def __class_getitem__(cls, connection_class: object) -> GenericAlias:
        return GenericAlias(cls, connection_class)

    def __repr__(self) -> str:
        return f"<slotbag.postgres.{type(self).__name__} {self.name!r} at {id(self):#x}>"

    @property
    def min_size(self) -> int:
        return self._min_size

    @property
    def max_size(self) -> int:
        """The limit for the whole host, or with `cluster` for all hosts."""
        return self._max_size

    @property
    def max_lifetime(self) -> float:
        return self._max_lifetime

    @property
    def max_idle(self) -> float:
        return self._max_idle

    @property
    def closed(self) -> bool:
        return not self._is_open

    def get_stats(self) -> dict[str, int]:
        """The pool_* figures and connections_num are the host's; the others are this object's."""
        counts = self._lender.shared.counts()
        return {
            **{key: int(value) for key, value in self._stats.items()},
            "pool_min": self._min_size,
            "pool_max": counts["slots"],
            "pool_size": counts["held"] + counts["idle"],
            "pool_available": counts["idle"],
            "requests_waiting": self._waiting,
        }

    def pop_stats(self) -> dict[str, int]:
        """As get_stats(), and sets the counters to zero."""
        stats = self.get_stats()
        self._stats.clear()
        return stats

    async def _call(self, function: Callable[..., Any], *arguments: object) -> None:
        """Calls one of the program's functions, or a method of a connection."""
        raise NotImplementedError

    async def _sleep(self, seconds: float) -> None:
        raise NotImplementedError

    async def _in_background(self, function: Callable[[], T]) -> T:
        """Calls a function that waits for the daemon."""
        raise NotImplementedError

    def _require_open(self) -> None:
        if not self._is_open:
            state = "is already closed" if self._was_opened else "is not open yet"
            raise PoolClosed(f"the pool {self.name!r} {state}")

    async def _open(self, wait: bool, timeout: float) -> None:
        if self._was_opened and not self._is_open:
            raise psycopg.OperationalError(f"the pool {self.name!r} cannot be reused")
        self._is_open = self._was_opened = True
        if wait:
            await self._wait(timeout)

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._lender.close()

    async def _wait(self, timeout: float) -> None:
        self._require_open()
        shared, deadline, cause = self._lender.shared, monotonic() + timeout, ""
        pause = _FIRST_PAUSE
        while self._min_size:
            try:
                await self._in_background(lambda: shared.open(deadline - monotonic()))
                counts = await self._in_background(shared.counts)
                room = counts["slots"] - counts["elsewhere"]
                if counts["held"] + counts["idle"] >= min(self._min_size, room):
                    try:
                        await self._try_to_get(loan := Loan(), 0, None)  # to try `configure`
                        self._release(loan.connection)
                    except (TimeoutError, TooManyRequests) as error:  # all are in use
                        raise_if_foreign(error)
                    return
            except ConnectError as error:
                cause = f": {error}"
                await self._note_failure(error)
            except (TimeoutError, _Unfit) as error:
                raise_if_foreign(error)
                cause = f": {error}"
            if monotonic() >= deadline:
                self._close()
                raise PoolTimeout(f"pool initialization incomplete after {timeout} sec{cause}")
            await self._sleep(min(pause, deadline - monotonic()))
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._require_open()

    async def _note_failure(self, error: ConnectError) -> None:
        """A refused login is final. Anything else may be a restart, and is waited out."""
        self._stats["connections_errors"] += 1
        if error.reason == "login":
            raise psycopg.OperationalError(f"connection failed: {error}") from None
        if self._failing_since is None:
            self._failing_since = monotonic()
            logger.warning("error connecting in %r: %s", self.name, error)
        elif monotonic() - self._failing_since >= self.reconnect_timeout:
            self._failing_since = None
            if self._reconnect_failed:
                await self._call(self._reconnect_failed, self)

    async def _getconn(self, loan: Loan, timeout: float | None) -> None:
        if timeout is None:
            timeout = self.timeout
        self._stats["requests_num"] += 1
        deadline, left, pause = monotonic() + timeout, max(timeout, 0), _FIRST_PAUSE
        try:
            while True:
                self._require_open()
                try:
                    return await self._try_to_get(loan, left, self._check)
                except ConnectError as error:
                    cause = str(error)
                    await self._note_failure(error)
                except (TimeoutError, _Unfit) as error:
                    raise_if_foreign(error)
                    cause = str(error)
                except OSError as error:
                    raise_if_foreign(error)
                    self._require_open()
                    raise psycopg.OperationalError(str(error)) from error
                if (left := deadline - monotonic()) <= 0:
                    self._require_open()
                    raise PoolTimeout(f"couldn't get a connection after {timeout:.2f} sec: {cause}")
                await self._sleep(min(pause, left))
                left, pause = max(deadline - monotonic(), 0), min(2 * pause, _LONGEST_PAUSE)
        except psycopg.OperationalError:
            self._stats["requests_errors"] += 1
            raise

    async def _borrow(self, loan: Loan, timeout: float) -> None:
        if 0 < self.max_waiting <= self._waiting:
            try:
                return await self._lender.lend(loan, 0)
            except TimeoutError as error:
                raise_if_foreign(error)
                raise TooManyRequests(
                    f"the pool {self.name!r} has already {self._waiting} requests waiting"
                ) from None
        began = monotonic()
        self._waiting += 1
        try:
            return await self._lender.lend(loan, timeout)
        finally:
            self._waiting -= 1
            if (waited_ms := int(1000 * (monotonic() - began))) > 0:
                self._stats["requests_queued"] += 1
                self._stats["requests_wait_ms"] += waited_ms

    async def _try_to_get(
        self, loan: Loan, timeout: float, check: Callable[[C], object] | None
    ) -> None:
        await self._borrow(loan, timeout)
        conn = loan.connection
        try:
            self._failing_since = None
            conn._pool = self
            if loan.is_new:
                self._stats["connections_num"] += 1
                if self._configure and (failure := await self._run(self._configure, conn)):
                    logger.warning("error configuring a connection of %r: %s", self.name, failure)
                    raise _Unfit(f"configure failed: {failure}")
            if check and (failure := await self._run(check, conn)):
                self._stats["connections_lost"] += 1
                logger.warning("discarding a connection that failed its check: %s", failure)
                raise _Unfit(f"check failed: {failure}")
            self._require_open()
        except BaseException:
            conn._pool = None
            conn._slotbag_discard()
            raise

    async def _run(self, callback: Callable[[Any], object], conn: Any) -> str | None:
        """What went wrong, if anything."""
        try:
            await self._call(callback, conn)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        if conn._slotbag_is_idle():
            return None
        return f"{callback} left the connection in status {conn.info.transaction_status.name}"

    async def _putconn(self, conn: Any) -> None:
        if (owner := getattr(conn, "_pool", None)) is not self:
            origin = f"comes from pool {owner.name!r}" if owner else "doesn't come from any pool"
            raise ValueError(f"can't return connection to pool {self.name!r}, it {origin}: {conn}")
        is_fit = False
        try:
            is_fit = conn._slotbag_is_idle() and not self._reset or await self._clean(conn)
        finally:
            if not is_fit:
                conn._slotbag_discard()
            is_returned = self._release(conn)
        if not (is_returned and self._is_open):
            await self._call(conn.close)

    async def _clean(self, conn: Any) -> bool:
        failure = None
        if not conn._slotbag_lease:
            failure = "it is closed, or was borrowed before a fork"
        elif conn._slotbag_in_transaction():
            logger.warning("rolling back returned connection: %s", conn)
            failure = await self._run(lambda conn: conn.rollback(), conn)
        elif not conn._slotbag_is_idle():
            failure = "it is closed, or a query is still running"
        if self._reset and not failure:
            failure = await self._run(self._reset, conn)
        if failure:
            self._stats["returns_bad"] += 1
            logger.warning("discarding returned connection %s: %s", conn, failure)
        return not failure

    async def _check_idle(self, check: Callable[[C], object]) -> None:
        self._require_open()
        passed = []
        try:
            for _ in range((await self._in_background(self.get_stats))["pool_available"]):
                try:
                    await self._try_to_get(loan := Loan(), 0, check)
                    passed.append(loan)
                except _Unfit:
                    continue
                except (OSError, TooManyRequests) as error:  # others have taken the rest
                    raise_if_foreign(error)
                    break
        finally:
            for loan in passed:
                self._release(loan.connection)

    def _release(self, conn: Any) -> bool:
        conn._pool = None
        return self._lender.release(conn)

    def _resize(self, min_size: int, max_size: int | None) -> None:
        min_size, max_size = _check_sizes(min_size, max_size)
        shared = self._lender.shared
        shared.resize(max(max_size, self._max_size))  # min_idle may at no moment exceed the size
        shared.set(min_idle=min_size)
        shared.resize(max_size)
        self._min_size, self._max_size = min_size, max_size


class _Unfit(Exception):
    """A connection failed `configure` or `check`, and another may be tried."""


class Block(Loan):
    """The state of a `with pool.connection()`."""

    def __init__(self, pool: BasePool[Any], timeout: float | None) -> None:
        self._pool = pool
        self._timeout = timeout

    async def _begin(self) -> None:
        await self._pool._getconn(self, self._timeout)
        self._began = monotonic()

    def _is_current(self) -> bool:
        """False if close() has returned the connection, which another thread may have by now."""
        conn = self.connection
        return conn._pool is self._pool and conn._slotbag_lease in (self.lease, None)

    async def _end(self) -> None:
        self._pool._stats["usage_ms"] += int(1000 * (monotonic() - self._began))
        await self._pool._putconn(self.connection)
