"""One pool object's view of the shared pool: borrowing, its failures, and failovers."""

import logging
import time
from collections.abc import Iterable
from typing import Any, NoReturn

import redis

from .._adapters import SharedPool
from .._login_errors import ConnectError
from .._signals import raise_if_foreign
from .._slotbag import Lease
from ._commands import HARMLESS

LONG_WAIT = 2.0  # seconds without a connection, after which the program's log is told
MANY_REPLACEMENTS = 100

log = logging.getLogger("slotbag.redis")

# By pool, and not in the object, since Django makes one of those for each thread or request.
_next_allowed: dict[tuple[str, str], float] = {}
_meant_for_replicas: set[str] = set()


class Server:
    def __init__(self, shared: SharedPool, harmless: Iterable[str]) -> None:
        if isinstance(harmless, str):
            harmless = harmless.split(",")
        more = [name.strip().upper().encode() for name in harmless]
        self.harmless = HARMLESS.union(more) if more else HARMLESS
        self.shared = shared
        self.is_stale = False  # after disconnect(): no connection from before may be used
        self.knows_role = False
        self.replaced_in_a_row = 0

    def borrow(self, timeout: float | None) -> Lease:
        try:
            if self.is_stale:
                self._refresh()
            if timeout is None or timeout > LONG_WAIT:
                try:
                    return self.shared.borrow(LONG_WAIT)
                except TimeoutError as error:
                    timeout = self._go_on_waiting(error, timeout)
            return self.shared.borrow(timeout)
        except OSError as error:
            _raise_translated(error)

    async def borrow_async(self, timeout: float | None) -> Lease:
        try:
            if self.is_stale:
                self._refresh()
            if timeout is None or timeout > LONG_WAIT:
                try:
                    return await self.shared.borrow_async(LONG_WAIT)
                except TimeoutError as error:
                    timeout = self._go_on_waiting(error, timeout)
            return await self.shared.borrow_async(timeout)
        except OSError as error:
            _raise_translated(error)

    def greeted(self) -> dict[int, int]:
        """For each slot, the serial of the connection that this process has done a handshake on.

        That a lease is not fresh proves nothing, since its first holder may have been anyone.
        """
        pool = self.shared._pool
        greeted: dict[int, int] = vars(pool).setdefault("_greeted", {}) if pool else {}
        return greeted

    def _go_on_waiting(self, error: TimeoutError, timeout: float | None) -> float | None:
        raise_if_foreign(error)
        if self._is_due("wait", 60):
            log.warning("No Redis connection for %g seconds. %s", LONG_WAIT, _why_full(error))
        return timeout and timeout - LONG_WAIT

    def _is_due(self, what: str, seconds: float) -> bool:
        key, now = (self.shared.name, what), time.monotonic()
        if is_due := now >= _next_allowed.get(key, now):
            _next_allowed[key] = now + seconds
        return is_due

    def _refresh(self) -> None:
        self.is_stale = False
        self.shared.refresh_soon()

    def leave_replica(self) -> None:
        """After a failover the address leads to the new primary, but old connections do not."""
        if self._is_due("refresh", 1):
            self._refresh()

    def should_ask_role(self, lease: Lease | None) -> bool:
        """Connections outlive the program, so a new one may get some from before a failover."""
        asked, self.knows_role = self.knows_role, True
        return not (asked or not lease or lease.fresh or self.shared.name in _meant_for_replicas)

    def accepts_role(self, hello: Any) -> bool:
        """Takes the reply to HELLO. A replica is left once; after that it must be what is meant."""
        fields = hello if isinstance(hello, dict) else dict(zip(hello[::2], hello[1::2]))
        if fields.get(b"role", fields.get("role")) not in (b"replica", "replica"):
            return True
        _meant_for_replicas.add(self.shared.name)
        self._refresh()
        return False

    def note_replacement(self, command: bytes | None) -> None:
        self.replaced_in_a_row += 1
        if self.replaced_in_a_row >= MANY_REPLACEMENTS and self._is_due("replaced", 60):
            log.warning(
                "Pool '%s' is not reusing its Redis connections: %d in a row were replaced, the "
                "last after %s.",
                self.shared.name,
                self.replaced_in_a_row,
                f"{command.decode('latin-1')!a}, which is not among harmless_commands"
                if command
                else "an unread reply or an open transaction",
            )


class Exhausted(redis.ConnectionError):
    """Every connection stayed in use until the timeout."""


def _why_full(error: OSError) -> str:
    text = error.strerror or str(error)
    if "held by" not in text:
        return text
    return (
        f"{text}. A subscriber or a blocking command keeps a connection of the whole host; "
        "give those a client_name, and so a pool, of their own."
    )


def _raise_translated(error: OSError) -> NoReturn:
    if isinstance(error, ConnectError):
        kinds = {"login": redis.AuthenticationError, "timeout": redis.TimeoutError}
        raise kinds.get(error.reason, redis.ConnectionError)(error.words) from error
    raise_if_foreign(error)
    if isinstance(error, TimeoutError):
        raise Exhausted(f"No connection available. {_why_full(error)}") from error
    raise redis.ConnectionError(error.strerror) from error
