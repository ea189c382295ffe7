"""What the blocking and the asyncio classes have in common.

Steps that wait are coroutines. For the blocking class they never suspend, and finish() runs them.
"""

import os
import socket
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import redis

from .._cluster_pool import take_cluster_settings
from .._pool import Pool
from . import _options
from ._link import Link
from ._server import Exhausted, Server

# These callers send once, read the replies and release. Their connection has a lease only from the
# send to the last reply, which is inside their `try`, so an exception anywhere else strands none.
# Any other caller may rely on having one session, and gets a lease until it releases.
ONE_EXCHANGE = frozenset(["Redis.execute_command", "Redis._execute_command", "Pipeline.execute"])


class WrongPassword(redis.AuthenticationError, redis.ResponseError):
    """redis-py 4.3 raises only the second of these, and later versions only the first."""


class BaseConnection:
    """Stays connected to its Link, and borrows whenever that has no lease."""

    _is_async: bool
    db: Any
    socket_keepalive: bool
    socket_keepalive_options: Any

    def __init__(self, *, server: Server, timeout: float | None, **options: Any) -> None:
        self._link = Link(server)
        self._link.closed = True
        self._keeps_lease = True
        self._timeout = timeout
        if "path" in options:
            self.path = options["path"]
        super().__init__(**_options.for_connection(options))
        self._first_login = self._login()

    def repr_pieces(self) -> list[tuple[str, Any]]:
        return [("pool", self._link.server.shared.name), ("db", self.db)]

    def _login(self) -> list[object]:
        return [getattr(self, key) for key in ("db", "username", "client_name")]

    async def _call(self, method: Any, *args: Any) -> Any:
        """Calls one of redis-py's methods, which in its asyncio classes are coroutines."""
        return await method(*args) if self._is_async else method(*args)

    async def _set_up(self: Any, handshake: Callable[[], Any] | None) -> None:
        """Borrows. The handshake is for a connection that is new to us, or when redis-py asks.

        It asks at each connect, which tests this process's password on a used connection too.
        """
        link: Link = self._link
        if handshake and link.setting_up:
            await self._call(handshake)
            return
        try:
            link.setting_up = True
            if link.lease is None and self._is_async:
                link.lease = await link.server.borrow_async(self._timeout)
            elif link.lease is None:
                link.lease = link.server.borrow(self._timeout)
            greeted, index, serial = link.server.greeted(), link.lease.index, link.lease.serial
            if handshake or greeted.get(index) != serial:
                self._set_keepalive()
                await self._call(handshake or self.on_connect)
                self._end_handshake()
                greeted[index] = serial
            link.setting_up = False
        except Exhausted as error:
            link.setting_up = False
            raise self._exhausted(error) from error.__cause__
        except BaseException:
            link.close()
            raise

    async def _accepts_role(self: Any) -> bool:
        link: Link = self._link
        try:
            link.setting_up = True
            await self._call(self.send_command, "HELLO")
            accepted = link.server.accepts_role(await self._call(self.read_response))
        except redis.ResponseError:
            accepted = True  # by a server before 6.2
        except redis.ConnectionError:
            return False  # a proxy may hang up at a command that it does not know
        except BaseException:
            link.close()
            raise
        self._end_handshake()
        link.setting_up = False
        return accepted

    def _end_handshake(self) -> None:
        self._link.forget_session()
        if self._login() != self._first_login:  # a program has assigned to one of them
            self._link.changed_by = b"SELECT"

    def _has_lease(self) -> bool:
        if (link := self._link).lease is None:
            return False
        try:
            link.lease.fileno()
        except (OSError, ValueError):  # a client has kept its connection across a fork
            link.close()
        return not link.closed

    def _exhausted(self, error: Exhausted) -> redis.ConnectionError:
        if not self._keeps_lease:
            self._timeout = 0  # so that redis-py's retries of this command do not each wait
        return redis.ConnectionError(*error.args)

    def _set_keepalive(self) -> None:
        """The daemon has turned keepalive on."""
        if self.socket_keepalive and self.socket_keepalive_options:
            with self._link.copy() as copy:
                if copy.family != socket.AF_UNIX:  # redis-py 8 has options by default
                    for option, value in self.socket_keepalive_options.items():
                        copy.setsockopt(socket.IPPROTO_TCP, option, value)

    def _took_reply(self) -> None:
        link = self._link
        link.replies_taken += 1
        if link.replies_taken == link.counter.commands and not (
            self._keeps_lease or link.setting_up or link.watching
        ):
            link.give_back()

    def _took_error(self, error: redis.ResponseError) -> None:
        link = self._link
        if link.setting_up and str(error).startswith(("WRONGPASS", "AUTH ")):
            raise WrongPassword(*error.args) from None
        if link.had_transaction:  # the server may have refused the command that ends it
            link.changed_by = b"MULTI"
        # Before Redis 7, a script's error has the word in the middle.
        if read_only := isinstance(error, redis.ReadOnlyError) or "-READONLY " in str(error):
            link.server.leave_replica()
            link.must_go = True
        self._took_reply()
        if read_only and link.is_as_found():
            link.close()  # for a client that keeps its connection, and loses nothing by this


class BasePool:
    """Keeps connection objects, of which any number may exist. The shared pool is the limit."""

    _stock: Any  # redis-py's module for this kind of pool
    _connection_type: type[BaseConnection]
    connection_kwargs: dict[str, Any]

    def __init__(
        self,
        pool: Pool | str | None = None,
        *,
        max_connections: int | None = None,
        timeout: float | str | None = 20,
        connection_class: type | None = None,
        harmless_commands: Iterable[str] = (),
        **options: Any,
    ) -> None:
        stock = self._stock
        if options.get("path") and connection_class in (None, stock.Connection):
            connection_class = stock.UnixDomainSocketConnection
        connection_class = connection_class or stock.Connection
        tls = connection_class is stock.SSLConnection
        if not tls and connection_class not in (stock.Connection, stock.UnixDomainSocketConnection):
            raise ValueError("with a connection_class of your own, connections cannot be shared")
        self.timeout = None if timeout is None else float(timeout)  # a URL's may be a string
        if self.timeout is not None and not self.timeout >= 0:
            raise ValueError(f"timeout is {timeout}; None waits without limit")
        _options.refuse_unshareable(options)
        cluster = take_cluster_settings(options)
        unused = connection_class(**options)  # which refuses whatever redis-py does not know
        if pool is None:
            shared = _options.pool_for(options, unused, max_connections, tls, cluster)
        elif cluster:
            raise ValueError(f"with `pool`, set {min(cluster)} in that pool's settings")
        else:
            shared = _options.existing_pool(pool, options, max_connections, tls)
            if int(getattr(unused, "protocol", 2)) != 2:
                options["protocol"] = 2
        self._server = Server(shared, harmless_commands)
        stock.ConnectionPool.__init__(
            self,
            connection_class=connection_class,
            max_connections=max_connections or _options.DEFAULT_SIZE,
            **_options.without_notifications(stock.ConnectionPool),
            **options,
        )
        self._fixed = [self.connection_kwargs.get(key) for key in _options.FIXED]
        self.reset()

    def __repr__(self) -> str:
        return f"<slotbag.redis.{type(self).__name__} {self._server.shared.name!r}>"

    @property
    def pool(self) -> Pool:
        """The slotbag pool that has the connections."""
        return self._server.shared.pool

    def reset(self) -> None:
        self.pid = os.getpid()
        self._available_connections: Any = []
        # Weak (see Link), and not a WeakSet, whose Python code would slow each command.
        self._lent: set[weakref.ref[Any]] = set()

    @property
    def _in_use_connections(self) -> Any:
        """Under redis-py's name, for its methods that only look."""
        return {reference() for reference in list(self._lent)} - {None}

    @_in_use_connections.setter
    def _in_use_connections(self, empty: object) -> None:
        pass

    def make_connection(self) -> Any:
        for key, value in zip(_options.FIXED, self._fixed):
            if self.connection_kwargs.get(key) != value:
                raise ValueError(f"{key} cannot change once connections are shared")
        return self._connection_type(
            server=self._server, timeout=self.timeout, **self.connection_kwargs
        )

    def _lend(self, caller: str) -> Any:
        try:
            connection = self._available_connections.pop()
        except IndexError:
            connection = self.make_connection()
            connection._reference = weakref.ref(connection, self._lent.discard)
        connection._keeps_lease = caller not in ONE_EXCHANGE
        connection._timeout = self.timeout
        self._lent.add(connection._reference)
        return connection

    def _take_back(self, connection: Any) -> None:
        try:
            self._lent.remove(connection._reference)
        except (KeyError, AttributeError):
            return  # released already, or not ours
        connection._keeps_lease = False
        if connection._link.lease:
            connection._link.give_back()
        self._available_connections.append(connection)

    def _to_disconnect(self, in_use: bool) -> list[Any]:
        # The host's connections are replaced only if this pool is used again, so that a process
        # which is merely closing costs the others nothing.
        self._server.is_stale = True
        return [*self._available_connections, *(self._in_use_connections if in_use else ())]
