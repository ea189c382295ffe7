"""ConnectionPool."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import psycopg

from .._background import finish
from .._postgres.borrowed import Loan
from ._base import BasePool, Block

T = TypeVar("T")
Connection = psycopg.Connection[Any]


class _Block(Block):
    def __enter__(self) -> Connection:
        finish(self._begin())
        conn: Connection = self.connection
        return conn

    def __exit__(self, *exception: Any) -> None:
        if self._is_current():
            try:
                self.connection.__exit__(*exception)
            finally:
                finish(self._end())


class ConnectionPool(BasePool[Connection]):
    """As psycopg_pool.ConnectionPool, but `min_size` and `max_size` are for the whole host.

    With `cluster`, `max_size` is for all the hosts that name it.
    Threads may share it, and it keeps working in a forked child.
    """

    _stock_class = psycopg.Connection

    async def _call(self, function: Callable[..., Any], *arguments: object) -> None:
        function(*arguments)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(max(seconds, 0))

    async def _in_background(self, function: Callable[[], T]) -> T:
        return function()

    def __enter__(self) -> "ConnectionPool":
        self.open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        """Allow borrowing. Nothing connects until the first borrow, or wait()."""
        finish(self._open(wait, timeout))

    def wait(self, timeout: float = 30.0) -> None:
        """Wait until the host has `min_size` connections, or close and raise PoolTimeout."""
        finish(self._wait(timeout))

    def close(self, timeout: float = 5.0) -> None:
        """Leave the pool, which other processes go on using. It never has to wait."""
        self._close()

    def connection(self, timeout: float | None = None) -> AbstractContextManager[Connection]:
        """Borrow for a `with` block, which commits at its end, or rolls back after an exception."""
        return _Block(self, timeout)

    def getconn(self, timeout: float | None = None) -> Connection:
        """Borrow until putconn(). Raises PoolTimeout after `timeout` seconds, or the pool's."""
        finish(self._getconn(loan := Loan(), timeout))
        conn: Connection = loan.keep()
        return conn

    def putconn(self, conn: Connection) -> None:
        """Return a connection. An open transaction is rolled back."""
        finish(self._putconn(conn))

    def resize(self, min_size: int, max_size: int | None = None) -> None:
        """The host has the largest `max_size` that any living process asks for; a cluster, this."""
        self._resize(min_size, max_size)

    def drain(self) -> None:
        """Replace all of the host's connections, the held ones when they are returned."""
        self._lender.shared.refresh()

    def check(self) -> None:
        """Try each idle connection, and replace those that fail."""
        finish(self._check_idle(self.check_connection))

    @staticmethod
    def check_connection(conn: Connection) -> None:
        """Raise unless the server answers. It may be given as the pool's `check`."""
        was, conn.autocommit = conn.autocommit, True
        try:
            conn.execute("")
        finally:
            if not conn.closed:
                conn.autocommit = was
