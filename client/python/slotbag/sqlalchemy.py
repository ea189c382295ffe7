"""SQLAlchemy engines for PostgreSQL, whose connections the processes of a host share.

    engine = slotbag.sqlalchemy.create_engine("postgresql+psycopg:///shop", pool_size=4)
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sqlalchemy
from sqlalchemy import exc, util
from sqlalchemy.pool.base import _ConnectionRecord

from ._background import call, finish
from ._cluster_pool import take_cluster_settings
from ._postgres.borrowed import Loan
from ._postgres.lender import Driver, Lender, shared_pool
from ._signals import raise_if_foreign

if TYPE_CHECKING:
    from sqlalchemy.engine import URL, Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

__all__ = ["create_async_engine", "create_engine"]

_PENDING = "slotbag.loan"
_Pool: Any = sqlalchemy.pool.Pool  # its stubs lack what a subclass needs


class _Source:
    """Where an engine's connections come from. It outlives the pools that dispose() makes."""

    lender: Lender
    dialect: Any
    timeout: float | None

    def run(self, steps: Any) -> None:
        (util.await_only if self.dialect.is_async else finish)(steps)

    def lend(self) -> Loan:
        if self.dialect.dispatch.do_connect:
            raise exc.ArgumentError("a do_connect listener cannot be used: the daemon connects")
        try:
            self.run(self.lender.lend(loan := Loan(), self.timeout))
            return loan
        except OSError as error:
            raise_if_foreign(error)
            if isinstance(error, TimeoutError):
                raise exc.TimeoutError(f"no connection after {self.timeout} s: {error}") from None
            raise self.lender.driver.error(str(error)) from None

    def create(self, connection_record: Any) -> Any:
        """The engine's `creator`. A record calls it again after its connection has failed."""
        loan = connection_record.record_info.pop(_PENDING, None)
        while not loan:
            loan = self.lend()
            if not loan.is_new:  # set-up has run on it for another record, so it is dropped
                loan = None
        connection = loan.keep()
        if not self.dialect.is_async:
            return connection

        async def made() -> Any:
            return connection

        return self.dialect.connect(async_creator_fn=made)


class SlotbagPool(_Pool):  # type: ignore[misc]
    """Keeps a record for as long as its session lasts, so `connect` listeners run for each session.
    """

    _source: _Source

    def __init__(self, creator: Any, **options: Any) -> None:
        super().__init__(creator, **options)
        self._source = creator.__self__
        self._records: dict[int, Any] = {}  # of the idle connections, by slot

    def _do_get(self) -> Any:
        loan = self._source.lend()
        record = self._records.pop(loan.connection._slotbag_lease.index, None)
        if record and not loan.is_new:
            loan.keep()
        else:
            record = _ConnectionRecord(self, connect=False)
            record.record_info[_PENDING] = loan
        return record

    def _do_return_conn(self, record: Any) -> None:
        connection = record.driver_connection
        if not (connection and (lease := connection._slotbag_lease)):
            return
        if record._is_hard_or_soft_invalidated():
            record.close()
            return
        lender = self._source.lender
        try:
            if connection._slotbag_in_transaction():  # as with pool_reset_on_return=None
                self._source.run(lender.roll_back(connection))
        finally:
            self._records[lease.index] = record
            lender.release(connection)

    def _invalidate(self, connection: Any, *arguments: Any, **options: Any) -> None:
        """After a disconnect, SQLAlchemy trusts no connection that was made before it."""
        before = self._invalidate_time
        super()._invalidate(connection, *arguments, **options)
        if self._invalidate_time != before:
            self._source.lender.shared.refresh_soon()

    def dispose(self) -> None:
        self._records.clear()
        source = self._source
        try:
            source.run(call(source.lender.shared.refresh, source.dialect.is_async))
        except exc.MissingGreenlet:  # through an async engine's sync_engine
            source.lender.shared.refresh()

    def recreate(self) -> "SlotbagPool":
        self._source.lender.forget_idle()
        return type(self)(
            self._creator,
            echo=self.echo,
            logging_name=self._orig_logging_name,
            reset_on_return=self._reset_on_return,
            pre_ping=self._pre_ping,
            dialect=self._dialect,
            _dispatch=self.dispatch,
        )

    def size(self) -> int:
        return self._source.lender.shared.counts()["slots"]

    def checkedin(self) -> int:
        return self._source.lender.shared.counts()["idle"]

    def checkedout(self) -> int:
        return self._source.lender.shared.counts()["held"]

    def timeout(self) -> float | None:
        return self._source.timeout

    def status(self) -> str:
        shared = self._source.lender.shared
        counts = "{slots} slots, {held} held, {idle} idle".format(**shared.counts())
        return f"slotbag pool {shared.name}: {counts}"


def _driver(dialect: Any, url: Any, connect_args: dict[str, Any]) -> Driver:
    positional, arguments = dialect.create_connect_args(url)
    arguments = {**arguments, **connect_args}
    conninfo = arguments.pop("conninfo", None) or arguments.pop("dsn", None) or "".join(positional)
    if dialect.driver == "psycopg2":
        from ._postgres.with_psycopg2 import Psycopg2

        return Psycopg2(conninfo, arguments)
    import psycopg

    from ._postgres.with_psycopg import Psycopg

    cls = psycopg.AsyncConnection if dialect.is_async else psycopg.Connection
    return Psycopg(cls, conninfo, arguments)


def _create(
    create: Callable[..., Any],
    url: Any,
    *,
    pool_size: int = 16,
    max_overflow: int = 0,
    pool_timeout: float | None = 30,
    pool_recycle: float = 3600,
    pool_use_lifo: bool = True,
    pool_name: str | None = None,
    connect_args: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    for key in "pool", "poolclass", "creator", "async_creator":
        if options.pop(key, None) is not None:
            raise exc.ArgumentError(f"{key} cannot be given, since slotbag makes the connections")
    if pool_size < 1 or max_overflow < 0:
        raise exc.ArgumentError("the host needs a limit: pool_size >= 1 and max_overflow >= 0")
    url = sqlalchemy.engine.make_url(url)
    if url.get_backend_name() != "postgresql" or url.get_driver_name() not in (
        "psycopg", "psycopg_async", "psycopg2"
    ):
        raise exc.ArgumentError(
            f"slotbag pools postgresql+psycopg and postgresql+psycopg2, not {url.drivername}"
        )
    source, cluster = _Source(), take_cluster_settings(options)
    engine = create(url, poolclass=SlotbagPool, creator=source.create, **options)
    driver = _driver(engine.dialect, engine.url, connect_args or {})
    shared = shared_pool(
        driver,
        pool_name,
        pool_size + max_overflow,
        pool_recycle if pool_recycle >= 0 else math.inf,
        math.inf,
        max_idle=pool_size if max_overflow else None,
        order=None if pool_use_lifo else "fifo",
        **cluster,
    )
    source.lender, source.dialect = Lender(driver, shared), engine.dialect
    source.timeout = pool_timeout
    return engine


def create_engine(url: "str | URL", **options: Any) -> "Engine":
    """As SQLAlchemy's, but `pool_size` (16) and `max_overflow` (0) are for the whole host.

    Engines share connections if their URL, `connect_args` and `pool_name` are the same.
    It takes slotbag.ClusterSettings too, and the sizes are then for all hosts.
    """
    engine: "Engine" = _create(sqlalchemy.create_engine, url, **options)
    return engine


def create_async_engine(url: "str | URL", **options: Any) -> "AsyncEngine":
    """As create_engine(), for asyncio. It needs psycopg 3, and SQLAlchemy 2.0.16 or later."""
    from sqlalchemy.ext import asyncio

    engine: "AsyncEngine" = _create(asyncio.create_async_engine, url, **options)
    return engine
