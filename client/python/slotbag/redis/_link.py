"""What a redis-py connection has in place of a socket: whichever shared one it has borrowed."""

import errno
import socket
from collections.abc import Callable

from .._cluster_pool import log_if_past_timeout
from .._slotbag import Lease, RespCounter
from ._commands import TRANSACTION
from ._server import Server


class Link:
    """Lasts from redis-py's connect to its disconnect, through any number of leases.

    If an exception makes redis-py lose a connection, its lease must be collected, and so discarded.
    So the pool refers only weakly to a connection that is in use, and the parser only weakly to the
    Link: with hiredis, a parser is part of a cycle that the collector cannot see.
    """

    def __init__(self, server: Server) -> None:
        self.server = server
        self.lease: Lease | None = None
        self.closed = False
        self.must_go = False  # once its holder has finished
        self.setting_up = False
        self.counter = RespCounter(server.harmless)
        self.replies_taken = 0
        self.forget_session()

    def forget_session(self) -> None:
        self.changed_by: bytes | None = None
        self.in_multi = self.watching = self.had_transaction = False

    def held(self) -> Lease:
        if (lease := self.lease) is None:
            raise OSError(errno.EBADF, "the connection has been closed")
        return lease

    def fileno(self) -> int:
        return self.lease.fileno() if self.lease else -1

    def copy(self) -> socket.socket:
        """For the socket's options and addresses. The caller closes it."""
        return socket.socket(fileno=socket.dup(self.held().fileno()))

    def note_sending(self, data: bytes | memoryview) -> None:
        if self.lease is None and not self.closed:
            raise unsupported("sends commands without send_packed_command()")
        for name in self.counter.sent(data) or ():
            if name not in TRANSACTION:
                self.changed_by = name
            elif name == b"MULTI":
                self.in_multi = self.had_transaction = True
            elif name == b"WATCH":
                self.watching = self.had_transaction = True
            elif self.in_multi != (name == b"UNWATCH"):  # else it is only queued, or an error
                self.in_multi = self.watching = False

    def is_as_found(self) -> bool:
        return (
            self.counter.is_idle
            and self.replies_taken == self.counter.commands
            and not (self.changed_by or self.in_multi or self.watching or self.setting_up)
        )

    def give_back(self) -> None:
        if self.must_go:
            return self.close()
        if not self.is_as_found():
            self.server.note_replacement(self.changed_by)
            return self.close()
        self.had_transaction = False
        self.server.replaced_in_a_row = 0
        self._end(Lease.release)

    def close(self) -> None:
        """Never a shutdown: the daemon closes its half, and waits until the server has too."""
        self.closed = True
        self._end(Lease.discard)

    def _end(self, end: Callable[[Lease], None]) -> None:
        try:
            if self.lease:
                end(self.lease)
        except (OSError, ValueError) as error:  # it was revoked, or has ended
            log_if_past_timeout(error)
        self.lease = None


def unsupported(what: str) -> RuntimeError:
    return RuntimeError(f"slotbag cannot share connections with this redis-py, which {what}")
