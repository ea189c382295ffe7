"""A driver's connection object, and the socket that is under its descriptor.

The object logs in to the daemon's login socket, which the server sees nothing of. While it has a
lease, the server's socket is under its descriptor. At all other times a dead socket is, so nothing
that the driver sends, Terminate included, can reach the next holder.

No pool refers to a lease, or to an object that is lent. So wherever an exception lands, the lease
ends when its Loan or its object goes.
"""

import os
import socket
import weakref
from contextvars import ContextVar
from typing import Any

from .._cluster_pool import log_if_past_timeout
from .._slotbag import Lease

# For the object that is being made. A subclass's constructor or connect() may already run queries.
lease_to_adopt: ContextVar[Lease] = ContextVar("lease_to_adopt")

# The values are libpq's objects. Being reachable from here, they are never finalized before their
# owners, even in a cycle.
_everyone: "weakref.WeakKeyDictionary[Borrowed, object]" = weakref.WeakKeyDictionary()

RETURNED = "the connection has been returned to its pool, or was borrowed before a fork"


def _make_dead_socket() -> int:
    ours, theirs = socket.socketpair()
    theirs.close()
    return ours.detach()


_DEAD_SOCKET = _make_dead_socket()


class Borrowed:
    """A mixin for a driver's connection class. Its names have a prefix, since users subclass it."""

    _slotbag_lease: Lease | None = None
    _slotbag_identity: object = None  # of the server's connection that it logged in for
    _slotbag_cancelled = False  # a cancel may still be on its way, and would hit the next query
    _slotbag_named: "weakref.WeakSet[Any] | None" = None  # this borrow's named cursors

    def _slotbag_descriptor(self) -> int:
        """-1 once libpq has closed it. The number may then be anyone's, so it is never cached."""
        raise NotImplementedError

    def _slotbag_is_idle(self) -> bool:
        """Whether it is outside any transaction, query, COPY and pipeline."""
        raise NotImplementedError

    def _slotbag_in_transaction(self) -> bool:
        """Whether a ROLLBACK is all that it needs to be idle."""
        raise NotImplementedError

    def _slotbag_renew(self, lease: Lease, parameters: bytes) -> bool:
        """Attach to a session that was reset, and become as new. False if that cannot be done."""
        raise NotImplementedError

    def _slotbag_finish(self) -> None:
        """Closes the driver's object, once it is detached."""
        raise NotImplementedError

    def _slotbag_is_live(self, cursor: Any) -> bool:
        """Whether a named cursor may yet send something, if only its CLOSE."""
        return not cursor.closed

    def _slotbag_note_named(self, cursor: object) -> None:
        if self._slotbag_named is None:
            self._slotbag_named = weakref.WeakSet()
        self._slotbag_named.add(cursor)

    def _slotbag_end_cursors(self) -> bool:
        """A named cursor must not act in a later borrow, and only closing its connection stops it.

        True if that had to be done.
        """
        named, self._slotbag_named = self._slotbag_named, None
        if has_live := bool(named and any(map(self._slotbag_is_live, named))):
            self._slotbag_finish()
        return has_live

    def _slotbag_adopt(self, libpq_object: object, is_login_socket: bool) -> None:
        if not is_login_socket:
            raise ValueError("a class for pooled connections must not change where it connects to")
        _everyone[self] = libpq_object
        self._slotbag_attach(lease_to_adopt.get())

    def _slotbag_attach(self, lease: Lease) -> None:
        self._slotbag_lease = lease
        os.dup2(lease.fileno(), self._slotbag_descriptor(), inheritable=False)

    def _slotbag_detach(self) -> Lease | None:
        lease, self._slotbag_lease = self._slotbag_lease, None
        if lease and (descriptor := self._slotbag_descriptor()) >= 0:
            os.dup2(_DEAD_SOCKET, descriptor, inheritable=False)
        return lease

    def _slotbag_discard(self) -> None:
        if lease := self._slotbag_detach():
            discard(lease)

    def __del__(self) -> None:
        if self._slotbag_lease:
            self._slotbag_discard()


class Loan:
    """One borrow, which ends when this is dropped.

    That the connection is dropped cannot be relied on: a program often still has the same object
    from an earlier borrow.
    """

    connection: Any = None
    lease: Lease | None = None
    is_new = False  # the program's set-up has yet to run on this session

    def keep(self) -> Any:
        """Leaves it to the caller to return the connection."""
        self.lease = None
        return self.connection

    def __del__(self) -> None:
        if self.lease and self.connection and self.connection._slotbag_lease is self.lease:
            self.connection._slotbag_discard()


def discard(lease: Lease) -> None:
    try:
        lease.discard()
    except (OSError, ValueError) as error:  # it was revoked, or has ended
        log_if_past_timeout(error)


def _detach_in_child() -> None:
    for connection in list(_everyone):
        connection._slotbag_detach()


os.register_at_fork(after_in_child=_detach_in_child)
