"""AsyncConnectionPool."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import psycopg

from .._background import call
from .._postgres.borrowed import Loan
from ._base import BasePool, Block

T = TypeVar("T")
Connection = psycopg.AsyncConnection[Any]


class _Block(Block):
    async def __aenter__(self) -> Connection:
        await self._begin()
        conn: Connection = self.connection
        return conn

    async def __aexit__(self, *exception: Any) -> None:
        if self._is_current():
            try:
                await self.connection.__aexit__(*exception)
            finally:
                await self._end()


class AsyncConnectionPool(BasePool[Connection]):
    """As ConnectionPool, for asyncio. Every call is safe to cancel."""

    _stock_class = psycopg.AsyncConnection

    async def _call(self, function: Callable[..., Any], *arguments: object) -> None:
        if inspect.isawaitable(result := function(*arguments)):
            await result

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _in_background(self, function: Callable[[], T]) -> T:
        return await call(function, in_loop=True)

    async def __aenter__(self) -> "AsyncConnectionPool":
        await self.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        await self._open(wait, timeout)

    async def wait(self, timeout: float = 30.0) -> None:
        await self._wait(timeout)

    async def close(self, timeout: float = 5.0) -> None:
        self._close()

    def connection(self, timeout: float | None = None) -> AbstractAsyncContextManager[Connection]:
        return _Block(self, timeout)

    async def getconn(self, timeout: float | None = None) -> Connection:
        await self._getconn(loan := Loan(), timeout)
        conn: Connection = loan.keep()
        return conn

    async def putconn(self, conn: Connection) -> None:
        await self._putconn(conn)

    async def resize(self, min_size: int, max_size: int | None = None) -> None:
        await self._in_background(lambda: self._resize(min_size, max_size))

    async def drain(self) -> None:
        await self._in_background(self._lender.shared.refresh)

    async def check(self) -> None:
        await self._check_idle(self.check_connection)

    @staticmethod
    async def check_connection(conn: Connection) -> None:
        was = conn.autocommit
        await conn.set_autocommit(True)
        try:
            await conn.execute("")
        finally:
            if not conn.closed:
                await conn.set_autocommit(was)
