"""A redis-py connection pool whose connections the processes of a host share.

    client = redis.Redis(connection_pool=slotbag.redis.ConnectionPool(max_connections=4))

A connection goes back for another process to use only if every reply has been read and its
session is as it was found. In any doubt it is discarded, and the daemon dials another.
"""

import contextlib
import hashlib
import os
import socket
from collections.abc import Iterable, Sequence
from typing import Any

import redis

from . import Lease, Pool

# Commands that change the session, or after which replies no longer match requests one to one.
_LASTING = frozenset(
    b"ASKING AUTH HELLO MONITOR PSUBSCRIBE PSYNC PUNSUBSCRIBE QUIT READONLY READWRITE REPLCONF "
    b"RESET SELECT SSUBSCRIBE SUBSCRIBE SUNSUBSCRIBE SYNC UNSUBSCRIBE".split()
)
_LASTING_SUBCOMMANDS = {
    b"CLIENT": b"CACHING NO-EVICT NO-TOUCH REPLY SETINFO SETNAME TRACKING".split(),
    b"SCRIPT": [b"DEBUG"],
}
_SESSION_OPTIONS = ("db", "username", "password", "client_name")


class _Packed(list[bytes]):
    """Commands ready to send, with the arguments that they were packed from."""

    commands: Sequence[Sequence[Any]]


class _Session:
    """What one borrower has done to a connection."""

    def __init__(self) -> None:
        self.replies_owed = 0
        self.changed = self.in_multi = self.watching = False

    def note(self, words: list[bytes]) -> None:
        self.replies_owed += 1
        name = words[0]
        if name in _LASTING or words[-1] in _LASTING_SUBCOMMANDS.get(name, ()):
            self.changed = True
        elif name == b"MULTI":
            self.in_multi = True
        elif name == b"WATCH":
            self.watching = True
        elif name in (b"EXEC", b"DISCARD") and self.in_multi:
            self.in_multi = self.watching = False
        elif name == b"UNWATCH" and not self.in_multi:
            self.watching = False

    def is_as_found(self) -> bool:
        return not (self.replies_owed or self.changed or self.in_multi or self.watching)


class _Connection(redis.Connection):
    """Connecting borrows, and disconnecting discards."""

    _sock: socket.socket | None
    _parser: Any

    def __init__(self, *, pool: Pool, timeout: float | None, **options: Any) -> None:
        self._lease: Lease | None = None
        self._session = _Session()
        self._pool = pool
        self._timeout = timeout
        super().__init__(**options)

    def repr_pieces(self) -> list[tuple[str, str]]:
        return [("pool", self._pool.name), ("db", str(self.db))]

    def connect(self) -> None:
        if self.pid != os.getpid():  # a client that kept its connection across a fork
            self.disconnect()
            self.pid = os.getpid()
        super().connect()

    def _connect(self) -> socket.socket:
        self._session = _Session()
        self._session.changed = True  # until on_connect() has finished
        try:
            self._lease = self._pool.borrow(self._timeout)
        except OSError as error:
            raise redis.ConnectionError(error.strerror) from error
        # A copy of the descriptor, since a socket object closes its own.
        sock = socket.socket(fileno=os.dup(self._lease.fileno()))
        sock.settimeout(self.socket_timeout)
        return sock

    def on_connect(self) -> None:
        if self._lease and self._lease.fresh:
            super().on_connect()  # logs in and selects, for every later borrower too
        else:
            self._parser.on_connect(self)
        self._session = _Session()

    def disconnect(self, *args: object) -> None:
        lease, self._lease = self._lease, None
        super().disconnect(*args)
        if lease:
            with contextlib.suppress(OSError):  # revoked, or a parent's
                lease.discard()

    def give_back(self) -> None:
        if not (self._lease and self._sock and self._session.is_as_found()):
            return self.disconnect()
        lease, self._lease = self._lease, None
        sock, self._sock = self._sock, None
        self._parser.on_disconnect()
        sock.close()
        with contextlib.suppress(OSError):
            lease.release()

    def pack_command(self, *args: Any) -> list[bytes]:
        packed = _Packed(super().pack_command(*args))
        packed.commands = [args]
        return packed

    def pack_commands(self, commands: Iterable[Iterable[Any]]) -> list[bytes]:
        listed = [tuple(command) for command in commands]
        packed = _Packed(super().pack_commands(listed))
        packed.commands = listed
        return packed

    def _first_words(self, command: Sequence[Any]) -> list[bytes]:
        words = bytes(self.encoder.encode(command[0])).upper().split()
        if len(words) == 1 and len(command) > 1 and words[0] in _LASTING_SUBCOMMANDS:
            words.append(bytes(self.encoder.encode(command[1])).upper())
        return words[:2]

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        # Either of these may begin a new session, so they come before the notes.
        self.connect()
        if check_health:
            self.check_health()
        if isinstance(command, _Packed):
            for each in command.commands:
                self._session.note(self._first_words(each))
        else:
            self._session.changed = True
        super().send_packed_command(command, check_health=False)

    def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            response = super().read_response(*args, **options)
        except redis.ResponseError:
            self._session.replies_owed -= 1
            raise
        self._session.replies_owed -= 1
        return response


def _pool_for(slots: int, path: str | None, options: dict[str, Any]) -> Pool:
    """One pool for each server and kind of session, so that no borrower meets another's SELECT."""
    host = options.get("host", "localhost")
    if ":" in host:
        host = f"[{host}]"
    address = f"unix:{path}" if path else f"tcp://{host}:{options.get('port', 6379)}"
    session = [str(options.get(key) or "") for key in _SESSION_OPTIONS if key != "password"]
    session.append(str(bool(options.get("password"))))
    digest = hashlib.sha256(repr([address, *session]).encode()).hexdigest()
    # The daemon is not told the password, and a server that wants one would refuse its pings.
    protocol = None if options.get("password") else "redis"
    return Pool(f"redis-{digest[:16]}", slots=slots, connect=address, protocol=protocol)


class ConnectionPool(redis.ConnectionPool):
    """Takes the options of redis.BlockingConnectionPool, and has its from_url().

    `max_connections` is for the whole host, and is set by whoever comes first. `timeout` bounds
    the wait for a connection. With `pool`, a Pool of connections or its name, that pool's own
    settings say where to connect and how to log in.
    """

    def __init__(
        self,
        pool: Pool | str | None = None,
        *,
        max_connections: int = 16,
        timeout: float | None = 20,
        path: str | None = None,
        connection_class: type[redis.Connection] = redis.Connection,
        **options: Any,
    ) -> None:
        if connection_class not in (redis.Connection, redis.UnixDomainSocketConnection):
            raise ValueError("only plain connections can be shared; TLS keeps state in a process")
        for key in ("credential_provider", "redis_connect_func", "protocol"):
            if options.get(key) not in (None, 2, "2"):
                raise ValueError(f"with {key}, sessions may differ, and so cannot be shared")
        if pool is None:
            pool = _pool_for(max_connections, path, options)
        elif given := [key for key in _SESSION_OPTIONS if options.get(key)]:
            raise ValueError(
                f"{given[0]} would carry over to the pool's other users; "
                "set it in the pool's handshake, or leave `pool` out"
            )
        self.pool = Pool(pool) if isinstance(pool, str) else pool
        super().__init__(_Connection, pool=self.pool, timeout=timeout, **options)

    def release(self, connection: redis.Connection) -> None:
        if isinstance(connection, _Connection):
            connection.give_back()
        super().release(connection)
