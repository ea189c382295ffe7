"""The pool for redis.asyncio.Redis. Its Connection follows _sync.py's, step for step."""

import asyncio
import collections
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import redis.asyncio

from .._slotbag import Lease
from ._common import BaseConnection, BasePool
from ._link import Link, unsupported
from ._server import Server

READ_SIZE = 64 * 1024


class Stream(Link):
    """As much of a StreamReader and a StreamWriter as redis-py uses.

    A transport would go on reading between leases. This reads only when asked to.
    """

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._buffer = bytearray()
        self._unsent: collections.deque[memoryview] = collections.deque()
        self._just_sent = False
        self._waits: list[tuple[Callable[[int], object], int, asyncio.Future[None]]] = []

    async def _wait(self, writing: bool) -> None:
        loop = asyncio.get_running_loop()
        fd, woken = self.held().fileno(), loop.create_future()
        wait = (loop.remove_writer if writing else loop.remove_reader), fd, woken
        self._waits.append(wait)
        try:
            (loop.add_writer if writing else loop.add_reader)(fd, self._wake)
            await woken
        finally:
            if wait in self._waits:
                self._wake()

    def _wake(self) -> None:
        while self._waits:
            remove, fd, woken = self._waits.pop()
            remove(fd)
            if not woken.done() and not woken.get_loop().is_closed():
                woken.set_result(None)

    def _end(self, end: Callable[[Lease], None]) -> None:
        self._wake()  # the loop must forget the descriptor while it is still ours
        super()._end(end)

    def writelines(self, pieces: Iterable[bytes | memoryview]) -> None:
        for piece in pieces:
            self.note_sending(piece)
            self._unsent.append(memoryview(piece).cast("B"))

    async def drain(self) -> None:
        while self._unsent:
            sent = self.held()._write(self._unsent[0], 0)
            if rest := self._unsent.popleft()[sent:]:
                self._unsent.appendleft(rest)
                await self._wait(writing=True)
        # Not for a subscriber, which may ping before each read and give that read no time.
        self._just_sent = not self.changed_by

    async def wait_closed(self) -> None:
        pass

    async def _receive(self, size: int) -> bytes:
        if self._just_sent:  # the reply is seldom there yet, and other tasks should get a turn
            self._just_sent = False
            await self._wait(writing=False)
        while (data := self.held()._read(size, 0)) is None:
            await self._wait(writing=False)
        self.counter.received(data)
        return data

    def _pop(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def at_eof(self) -> bool:
        return self.closed

    def exception(self) -> None:
        return None

    async def read(self, size: int) -> bytes:
        return self._pop(size) if self._buffer else await self._receive(size)

    async def readline(self) -> bytes:
        while not (length := self._buffer.find(b"\n") + 1):
            if not (data := await self._receive(READ_SIZE)):
                return self._pop(len(self._buffer))
            self._buffer += data
        return self._pop(length)

    async def readexactly(self, size: int) -> bytes:
        while len(self._buffer) < size:
            if not (data := await self._receive(READ_SIZE)):
                raise asyncio.IncompleteReadError(self._pop(size), size)
            self._buffer += data
        return self._pop(size)


class Connection(BaseConnection, redis.asyncio.Connection):
    _is_async = True

    def __del__(self) -> None:
        """In place of redis-py's warning, since one that is idle has nothing open."""
        self._link.close()

    async def _connect(self) -> None:
        self._link = Stream(self._link.server)
        self._reader: Any = weakref.proxy(self._link)
        self._writer: Any = self._reader

    async def connect(self) -> None:
        if self._has_lease():
            return
        link = self._link
        if not link.closed:
            return await self._set_up(None)
        await self.disconnect()
        try:
            await super().connect()
        except BaseException:
            self._link.close()  # else a Link with no handshake would pass for a connected one
            raise
        if self._link is link:
            await self.disconnect()
            raise unsupported("dials without _connect()")
        if link.server.should_ask_role(self._link.lease) and not await self._accepts_role():
            await self.disconnect()
            await self.connect()

    async def on_connect(self) -> None:
        await self._set_up(super().on_connect)

    async def on_connect_check_health(self, *args: Any, **options: Any) -> None:
        handshake = super().on_connect_check_health  # type: ignore[misc]
        await self._set_up(functools.partial(handshake, *args, **options))

    async def disconnect(self, *args: Any, **options: Any) -> None:
        self._link.close()
        await super().disconnect(*args, **options)

    async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        if check_health and self.health_check_interval and not self._link.setting_up:
            await self.check_health()
        if self._link.lease is None and not self._link.closed:  # connect()'s usual case
            await self._set_up(None)
        else:
            await self.connect()
        await super().send_packed_command(command, False)

    async def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            response = await super().read_response(*args, **options)
        except redis.ResponseError as error:
            self._took_error(error)
            raise
        # A caller's own timeout gives None. If that was a reply after all, the count is only short.
        if response is not None or (len(args) < 2 and options.get("timeout") is None):
            self._took_reply()
        return response


class AsyncConnectionPool(BasePool, redis.asyncio.ConnectionPool):
    """As ConnectionPool, for redis.asyncio. The two share connections, and need no one loop."""

    _stock = redis.asyncio.connection
    _connection_type = Connection

    async def get_connection(self, command_name: object = None, *keys: Any, **options: Any) -> Any:
        connection = self._lend(sys._getframe(1).f_code.co_qualname)
        if connection._keeps_lease:
            try:
                await connection.connect()
            except BaseException:
                self._take_back(connection)
                raise
        return connection

    async def release(self, connection: Any) -> None:
        self._take_back(connection)

    async def disconnect(self, inuse_connections: bool = True) -> None:
        for connection in self._to_disconnect(inuse_connections):
            await connection.disconnect()
