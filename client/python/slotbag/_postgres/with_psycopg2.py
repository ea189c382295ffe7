"""The driver for psycopg2, which SQLAlchemy and Django may use."""

import ctypes
import os
from collections.abc import Mapping
from typing import Any

import psycopg2
from psycopg2 import _psycopg, extensions

from .. import _slotbag
from .borrowed import RETURNED, Borrowed
from .passwords import check_uri

_IN_TRANSACTION = extensions.TRANSACTION_STATUS_INTRANS, extensions.TRANSACTION_STATUS_INERROR


class _Option(ctypes.Structure):
    """libpq's PQconninfoOption."""

    _fields_ = [
        *((name, ctypes.c_char_p) for name in "keyword envvar compiled val label dispchar".split()),
        ("dispsize", ctypes.c_int),
    ]


# The libpq that psycopg2 is linked with. psycopg2 itself shows nothing of a connection that failed.
_libpq = ctypes.CDLL(_psycopg.__file__)
_libpq.PQconnectStart.restype = ctypes.c_void_p
_libpq.PQconninfo.restype = ctypes.POINTER(_Option)
_libpq.PQpass.restype = ctypes.c_char_p


class Connection(Borrowed, extensions.connection):
    _slotbag_driver: "Psycopg2"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._slotbag_encoding = self.encoding
        self._slotbag_adopt(None, self.get_parameter_status("slotbag.user") is not None)

    def _slotbag_descriptor(self) -> int:
        return -1 if self.closed else self.fileno()

    def _slotbag_is_idle(self) -> bool:
        return (
            not self.closed
            and self.status == extensions.STATUS_READY
            and self.get_transaction_status() == extensions.TRANSACTION_STATUS_IDLE
        )

    def _slotbag_in_transaction(self) -> bool:
        return not self.closed and self.get_transaction_status() in _IN_TRANSACTION

    def _slotbag_renew(self, lease: _slotbag.Lease, parameters: bytes) -> bool:
        driver = self._slotbag_driver
        if not driver.can_renew or self.encoding != self._slotbag_encoding:
            return False
        _slotbag.postgres_tell(self.fileno(), parameters)
        self.poll()
        self._slotbag_attach(lease)
        self.set_session("default", "default", "default", autocommit=False)
        self.cursor_factory = driver.cursor_factory
        self.notices, self.notifies = [], []
        self.string_types.clear()
        self.binary_types.clear()
        return True

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        if not self._slotbag_lease and not self.closed:
            raise psycopg2.InterfaceError(RETURNED)
        cursor = super().cursor(*arguments, **options)
        if cursor.name is not None:
            self._slotbag_note_named(cursor)
        return cursor

    def _slotbag_is_live(self, cursor: Any) -> bool:
        """psycopg2 itself refuses one whose transaction has ended."""
        return not cursor.closed and (cursor.withhold or not cursor.query)

    def _slotbag_finish(self) -> None:
        extensions.connection.close(self)

    def cancel(self) -> None:
        if self._slotbag_lease:
            self._slotbag_cancelled = True
            super().cancel()

    def close(self) -> None:
        self._slotbag_discard()
        super().close()


class Psycopg2:
    is_async = False
    error: type[Exception] = psycopg2.OperationalError

    def __init__(self, conninfo: str, arguments: Mapping[str, Any]) -> None:
        arguments = dict(arguments)
        if arguments.pop("async_", None) or arguments.pop("async", None):
            raise ValueError("psycopg2's asynchronous connections cannot be pooled")
        cls = arguments.pop("connection_factory", None) or extensions.connection
        if not isinstance(cls, type):
            raise TypeError("a pool's connection_factory must be a class")
        self.libpq_version: int = extensions.libpq_version()  # type: ignore[no-untyped-call]
        self.cursor_factory = arguments.pop("cursor_factory", None)
        check_uri(conninfo)
        self.parameters: Mapping[str, str] = extensions.parse_dsn(
            extensions.make_dsn(conninfo, **arguments)
        )
        # Whatever a constructor of the program's own does has to be done again for each session.
        self.can_renew = cls is extensions.connection
        bases = (Connection,) if self.can_renew else (cls, Connection)
        members = {"_slotbag_driver": self, "__module__": cls.__module__}
        self._class: Any = type(cls.__name__, bases, members)

    @staticmethod
    def resolve(conninfo: str) -> tuple[dict[str, str], str]:
        pgconn = ctypes.c_void_p(_libpq.PQconnectStart(os.fsencode(conninfo)))
        found, options = _libpq.PQconninfo(pgconn), {}
        try:
            for each in found:
                if not each.keyword:
                    break
                options[each.keyword.decode()] = os.fsdecode(each.val or b"")
            return options, os.fsdecode(_libpq.PQpass(pgconn))
        finally:
            _libpq.PQconninfoFree(found)
            _libpq.PQfinish(pgconn)

    async def connect(self, conninfo: str) -> Borrowed:
        try:
            connection: Borrowed = psycopg2.connect(conninfo, self._class, self.cursor_factory)
        except psycopg2.OperationalError as error:
            # Its login ends with a SET if the style is not ISO, which the daemon does not answer.
            if "server closed the connection" in str(error):
                raise psycopg2.OperationalError(
                    "psycopg2 could not take the connection over. If the server's DateStyle is not "
                    "ISO, add options='-c DateStyle=ISO' to the connection's parameters"
                ) from error
            raise
        return connection

    async def roll_back(self, connection: Any) -> None:
        if connection.status == extensions.STATUS_READY:  # begun by SQL, which rollback() ignores
            connection.cursor().execute("ROLLBACK")
        connection.rollback()
