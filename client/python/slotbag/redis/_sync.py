"""The pool for redis.Redis."""

import errno
import functools
import socket
import sys
import time
import weakref
from typing import Any

import redis

from .._background import finish
from ._common import BaseConnection, BasePool
from ._link import Link, unsupported
from ._server import Server

RECHECK = 1.0  # seconds; a waiting greenlet is not woken when another closes the connection
GEVENT_READ, GEVENT_WRITE = 1, 2


class Socket(Link):
    """As much of a socket as redis-py uses."""

    def __init__(self, server: Server, timeout: float | None) -> None:
        super().__init__(server)
        self.timeout = timeout
        self.yields = socket.socket.__module__.startswith("gevent")
        self.watchers: list[Any] = []  # of the greenlets that are waiting

    def settimeout(self, timeout: float | None) -> None:
        self.timeout = timeout

    def gettimeout(self) -> float | None:
        return self.timeout

    def getsockname(self) -> Any:
        with self.copy() as copy:
            return copy.getsockname()

    def shutdown(self, how: int) -> None:
        self.close()

    def _yield(self, began: float, writing: bool) -> bool:
        """False once the timeout has passed."""
        import gevent

        left = RECHECK if self.timeout is None else began + self.timeout - time.monotonic()
        if left <= 0:
            return False
        hub = gevent.get_hub()
        watcher = hub.loop.io(self.held().fileno(), GEVENT_WRITE if writing else GEVENT_READ)
        self.watchers.append(watcher)
        try:
            with gevent.Timeout(min(left, RECHECK), False):
                hub.wait(watcher)
        finally:
            self.watchers.remove(watcher)
            watcher.close()
        return True

    def close(self) -> None:
        for watcher in self.watchers:
            watcher.stop()  # libev aborts if it finds itself watching a closed descriptor
        super().close()

    def sendall(self, data: bytes | memoryview) -> None:
        self.note_sending(data)
        sent = (self.lease or self.held())._write(data, 0 if self.yields else self.timeout)
        if type(data) is bytes and sent == len(data):
            return
        rest, began = memoryview(data).cast("B")[sent:], time.monotonic()
        while rest:
            if not (self.yields and self._yield(began, writing=True)):
                raise socket.timeout("timed out")
            rest = rest[self.held()._write(rest, 0):]

    def recv(self, size: int, flags: int = 0) -> bytes:
        if flags == socket.MSG_PEEK:  # by which redis-py 8 tells a message from a close
            with self.copy() as copy:
                return copy.recv(size, flags | socket.MSG_DONTWAIT)
        if self.yields:
            began, going, data = time.monotonic(), True, None
            while going and data is None:
                going = self._yield(began, writing=False)
                data = self.held()._read(size, 0)
        else:
            data = (self.lease or self.held())._read(size, self.timeout)
        if data is None:
            if self.timeout == 0:
                raise BlockingIOError(errno.EAGAIN, "nothing to read")
            raise socket.timeout("timed out")
        self.counter.received(data)
        return data

    def recv_into(self, buffer: bytearray) -> int:
        data = self.recv(len(buffer))
        buffer[:len(data)] = data
        return len(data)


class Connection(BaseConnection, redis.Connection):
    _is_async = False

    def _connect(self) -> Any:
        self._link = Socket(self._link.server, self.socket_timeout)
        return weakref.proxy(self._link)

    def connect(self) -> None:
        if self._has_lease():
            return
        link = self._link
        if not link.closed:
            return finish(self._set_up(None))
        self.disconnect()
        try:
            super().connect()
        except BaseException:
            self._link.close()  # else a Link with no handshake would pass for a connected one
            raise
        if self._link is link:
            self.disconnect()
            raise unsupported("dials without _connect()")
        if link.server.should_ask_role(self._link.lease) and not finish(self._accepts_role()):
            self.disconnect()
            self.connect()

    def on_connect(self) -> None:
        finish(self._set_up(super().on_connect))

    def on_connect_check_health(self, *args: Any, **options: Any) -> None:
        """What redis-py calls instead, from version 6."""
        handshake = super().on_connect_check_health  # type: ignore[misc]
        finish(self._set_up(functools.partial(handshake, *args, **options)))

    def disconnect(self, *args: Any, **options: Any) -> None:
        self._link.close()
        super().disconnect(*args, **options)

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        if check_health and self.health_check_interval and not self._link.setting_up:
            self.check_health()  # first, since its reply may end the lease
        if self._link.lease is None and not self._link.closed:  # connect()'s usual case
            finish(self._set_up(None))
        else:
            self.connect()
        super().send_packed_command(command, False)

    def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            response = super().read_response(*args, **options)
        except redis.ResponseError as error:
            self._took_error(error)
            raise
        self._took_reply()
        return response


class ConnectionPool(BasePool, redis.ConnectionPool):
    """Takes the options of redis.BlockingConnectionPool, and has its from_url().

    `max_connections` is for the whole host, or with slotbag.ClusterSettings for all hosts.
    `timeout` bounds the wait for a connection.
    `harmless_commands` names more commands, such as a module's, that leave the session as it was.
    With `pool`, a Pool of connections or its name, that pool's own settings say where to connect
    and how to log in.
    """

    _stock = redis.connection
    _connection_type = Connection

    def get_connection(self, command_name: object = None, *keys: Any, **options: Any) -> Any:
        connection = self._lend(sys._getframe(1).f_code.co_qualname)
        if connection._keeps_lease:
            try:
                connection.connect()
            except BaseException:
                self._take_back(connection)
                raise
        return connection

    def release(self, connection: Any) -> None:
        self._take_back(connection)

    def disconnect(self, inuse_connections: bool = True) -> None:
        """Nothing that is sent through this pool afterwards uses a connection from before."""
        for connection in self._to_disconnect(inuse_connections):
            connection.disconnect()
