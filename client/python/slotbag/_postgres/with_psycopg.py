"""The driver for psycopg 3."""

import os
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import AdaptersMap
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from .. import _slotbag
from .borrowed import RETURNED, Borrowed
from .passwords import check_uri

# The arguments of connect() that are psycopg's own. All others are libpq's.
_OWN_ARGUMENTS = "autocommit", "prepare_threshold", "context", "row_factory", "cursor_factory"
_SET_BY_CONNECT = "_autocommit", "prepare_threshold", "row_factory", "cursor_factory"

_IDLE = pq.TransactionStatus.IDLE
_IN_TRANSACTION = pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR


class _Info(psycopg.ConnectionInfo):
    """Describes the server's connection, where libpq would describe the login socket."""

    def __init__(self, pgconn: pq.abc.PGconn, parameters: Mapping[str, str]) -> None:
        super().__init__(pgconn)
        self._parameters = parameters

    def _get_pgconn_attr(self, name: str) -> str:
        """The source of host, hostaddr, port, dbname, user, password and options."""
        name = "dbname" if name == "db" else name
        return self.parameter_status(f"slotbag.{name}") or self._parameters.get(name) or ""

    def get_parameters(self) -> dict[str, str]:
        return {key: value for key, value in self._parameters.items() if key != "password"}


class _Common(Borrowed, psycopg.BaseConnection[Any]):
    _slotbag_driver: "Psycopg"
    _slotbag_as_made: dict[str, object]
    _pool: Any = None  # psycopg's mark of a pool's connection, which `with` then leaves open

    def __init__(self, pgconn: pq.abc.PGconn, *arguments: Any, **options: Any) -> None:
        super().__init__(pgconn, *arguments, **options)
        if not self._slotbag_lease:
            self._slotbag_adopt(pgconn, pgconn.parameter_status(b"slotbag.user") is not None)

    def _slotbag_descriptor(self) -> int:
        try:
            return self.pgconn.socket
        except psycopg.OperationalError:
            return -1

    def _slotbag_is_idle(self) -> bool:
        return self.pgconn.transaction_status == _IDLE and not self.pgconn.pipeline_status

    def _slotbag_in_transaction(self) -> bool:
        return self.pgconn.transaction_status in _IN_TRANSACTION and not self.pgconn.pipeline_status

    def _slotbag_renew(self, lease: _slotbag.Lease, parameters: bytes) -> bool:
        driver, pgconn = self._slotbag_driver, self.pgconn
        if not driver.can_renew:
            return False
        _slotbag.postgres_tell(pgconn.socket, parameters)
        pgconn.consume_input()
        pgconn.is_busy()  # parses what was read
        while pgconn.notifies():
            pass
        self._slotbag_attach(lease)
        # This forgets prepared statements, and the handlers and adapters that set-up adds again.
        type(self).__init__(self, pgconn)
        for key, value in self._slotbag_as_made.items():
            setattr(self, key, value)
        if context := driver.arguments.get("context"):
            self._adapters = AdaptersMap(context.adapters)
        return True

    @property
    def info(self) -> psycopg.ConnectionInfo:
        return _Info(self.pgconn, self._slotbag_driver.parameters)

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        if not self._slotbag_lease and not self.closed:
            raise psycopg.OperationalError(RETURNED)
        cursor = super().cursor(*arguments, **options)  # type: ignore[misc]
        if hasattr(cursor, "withhold"):
            self._slotbag_note_named(cursor)
        return cursor

    def _slotbag_finish(self) -> None:
        self.pgconn.finish()

    def _slotbag_may_cancel(self) -> bool:
        if self._slotbag_lease:
            self._slotbag_cancelled = True
        return self._slotbag_lease is not None

    def cancel(self) -> None:
        if self._slotbag_may_cancel():
            super().cancel()

    def _slotbag_close_returns(self) -> bool:
        return bool(self._pool and self._pool.close_returns)


class Connection(_Common, psycopg.Connection[Any]):
    def close(self) -> None:
        if self._slotbag_close_returns():
            self._pool.putconn(self)
        else:
            self._slotbag_discard()
            super().close()

    if hasattr(psycopg.Connection, "cancel_safe"):

        def cancel_safe(self, **options: Any) -> None:
            if self._slotbag_may_cancel():
                super().cancel_safe(**options)  # type: ignore[misc]


class AsyncConnection(_Common, psycopg.AsyncConnection[Any]):
    async def close(self) -> None:
        if self._slotbag_close_returns():
            await self._pool.putconn(self)
        else:
            self._slotbag_discard()
            await super().close()

    if hasattr(psycopg.AsyncConnection, "cancel_safe"):

        async def cancel_safe(self, **options: Any) -> None:
            if self._slotbag_may_cancel():
                await super().cancel_safe(**options)  # type: ignore[misc]


class Psycopg:
    error: type[Exception] = psycopg.OperationalError

    def __init__(self, cls: Any, conninfo: str, arguments: Mapping[str, Any]) -> None:
        self.is_async = issubclass(cls, psycopg.AsyncConnection)
        self.libpq_version = pq.version()
        self.arguments = {key: arguments[key] for key in _OWN_ARGUMENTS if key in arguments}
        for_libpq = {key: value for key, value in arguments.items() if key not in _OWN_ARGUMENTS}
        check_uri(conninfo)
        parsed: Any = conninfo_to_dict(make_conninfo(conninfo, **for_libpq))  # checks the names
        self.parameters: Mapping[str, str] = parsed
        ours = AsyncConnection if self.is_async else Connection
        stock: Any = psycopg.AsyncConnection if self.is_async else psycopg.Connection
        # Whatever a connect() of the program's own does has to be done again for each session.
        self.can_renew = not any("connect" in vars(own) for own in {*cls.mro()} - {*stock.mro()})
        # Ours comes last, so that it sees only a close() that the program's class passes on.
        bases = (ours,) if cls is stock else (cls, ours)
        members = {"_slotbag_driver": self, "__module__": cls.__module__}
        self._class: Any = type(cls.__name__, bases, members)

    @staticmethod
    def resolve(conninfo: str) -> tuple[dict[str, str], str]:
        pgconn = pq.PGconn.connect_start(os.fsencode(conninfo))
        try:
            options = {each.keyword.decode(): os.fsdecode(each.val or b"") for each in pgconn.info}
            return options, os.fsdecode(pgconn.password)
        finally:
            pgconn.finish()

    async def connect(self, conninfo: str) -> Borrowed:
        made = self._class.connect(conninfo, **self.arguments)
        connection: _Common = await made if self.is_async else made
        connection._slotbag_as_made = {key: getattr(connection, key) for key in _SET_BY_CONNECT}
        return connection

    async def roll_back(self, connection: Any) -> None:
        if self.is_async:
            await connection.rollback()
        else:
            connection.rollback()
