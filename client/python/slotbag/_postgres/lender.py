"""Lends a pool's connections as a driver's objects: one object for each process and connection.

The steps are coroutines, so that they are written once. With a blocking driver they never
suspend, and `finish()` runs them.
"""

import itertools
import math
import os
import weakref
from collections.abc import Mapping
from time import monotonic
from typing import Any, Protocol

from .._adapters import SharedPool
from .._cluster_pool import adapters_pool
from .._signals import raise_if_foreign
from .._slotbag import Lease, environment
from .._waiting import end_waits, wait_for, wait_for_async
from .borrowed import Borrowed, Loan, discard, lease_to_adopt
from .passwords import check_hosts, conninfo_of, options_of, take_over_file

# A change of process costs as much as a transaction, so a busy worker keeps its turn this long.
_PATIENCE = "10ms"
_NEVER_SECONDS = 365 * 24 * 3600
_MOST_FRESH_FAILURES = 3  # more than a restart of the daemon explains
_RESET_SECONDS = 5.0  # the last holder may have left half a message, which is never answered


class Driver(Protocol):
    """A driver, and the arguments that the program gave for its connect()."""

    is_async: bool
    libpq_version: int
    error: type[Exception]  # what it raises when it cannot connect
    parameters: Mapping[str, str]  # those of the arguments that are libpq's

    @staticmethod
    def resolve(conninfo: str) -> tuple[dict[str, str], str]:
        """Begins to connect, and gives libpq's options and the password that it has found."""

    async def connect(self, conninfo: str) -> object: ...

    async def roll_back(self, connection: Any) -> None: ...


def _time(seconds: float) -> str:
    """To the daemon 0 means never, and to the stock pools at once."""
    if seconds >= _NEVER_SECONDS:
        return "0s"
    return f"{math.ceil(seconds * 1000) or 1}ms"


def _identity_in_cluster(driver: Driver, name: str | None) -> dict[str, Any]:
    """As libpq sees it, so that it does not matter where each host keeps its parameters."""
    options = options_of(driver.resolve, driver.parameters)
    hosts = (options.get("host") or options.get("hostaddr") or "local").split(",")
    places = zip(hosts, itertools.cycle(options.get("port", "").split(",")))
    return {
        "server": ",".join(sorted(f"{host.lower()}:{port or 5432}" for host, port in places)),
        "database": options.get("dbname", ""),
        "user": options.get("user", ""),
        "session": name,
    }


def shared_pool(
    driver: Driver,
    name: str | None,
    size: int,
    lifetime_seconds: float,
    idle_seconds: float,
    **settings: Any,
) -> SharedPool:
    """Programs share a pool if they give the same parameters, PG* variables and name.

    In a cluster, only the server, the database, the user and the name count.
    """
    parameters = dict(driver.parameters)
    check_hosts(parameters.get("host", ""))
    password_file = take_over_file(driver.resolve, parameters)
    variables = {key: value for key, value in os.environ.items() if key.startswith("PG")}
    password = parameters.pop("password", "") or variables.get("PGPASSWORD")
    variables.pop("PGPASSWORD", None)

    def given(key: str, variable: str) -> str:
        return parameters.get(key, "") or variables.get(variable, "")

    host = given("host", "PGHOST") or given("hostaddr", "PGHOSTADDR")
    service = given("service", "PGSERVICE")
    host = host or service or "local"
    port = given("port", "PGPORT")
    # libpq gives each host this long, and 2 s at least. The daemon's limit is for them all.
    if (seconds := given("connect_timeout", "PGCONNECT_TIMEOUT")) and float(seconds) > 0:
        settings["connect_timeout"] = _time(max(float(seconds), 2) * (host.count(",") + 1))
    identity = _identity_in_cluster(driver, name) if "cluster" in settings else {
        "server": f"{host}:{port}" if port else host,
        "database": given("dbname", "PGDATABASE"),
        "user": given("user", "PGUSER"),
        # The daemon looks for a service in the home of whoever made the pool.
        "session": (name, sorted(variables.items()), service and os.environ.get("HOME")),
    }
    return adapters_pool(
        "postgres",
        **identity,
        environment=environment("connect=postgresql://"),
        find_password=password_file,
        size=size,
        label="",
        patience=_PATIENCE,
        max_lifetime=_time(lifetime_seconds),
        idle_timeout=_time(idle_seconds),
        connect=conninfo_of(parameters),
        password=password or None,
        **settings,
    )


class Lender:
    """Has a handle of its own, so that two lenders in one process never meet each other's sessions.
    """

    def __init__(self, driver: Driver, shared: SharedPool) -> None:
        self.driver = driver
        self.shared = shared
        self._idle: dict[int, Borrowed] = {}  # by slot

    async def lend(self, loan: Loan, timeout: float | None) -> None:
        """Fills the loan in. Raises what SharedPool.borrow() does."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        fresh_failures = 0
        while True:
            if self.driver.is_async:
                lease = await self.shared.borrow_async(timeout)
            else:
                lease = self.shared.borrow(timeout)
            try:
                return await self._attach(loan, lease, deadline)
            except (OSError, self.driver.error) as error:
                discard(lease)
                raise_if_foreign(error)
                if lease.fresh and (fresh_failures := fresh_failures + 1) == _MOST_FRESH_FAILURES:
                    raise ConnectionError(str(error)) from error
                if timeout is not None and (timeout := deadline - monotonic()) <= 0:
                    raise TimeoutError(f"the last connection could not be used: {error}") from error
            except BaseException:
                discard(lease)
                raise

    async def _attach(self, loan: Loan, lease: Lease, deadline: float) -> None:
        connection = self._idle.pop(lease.index, None)
        loan.connection, loan.lease, loan.is_new = connection, lease, True
        identity = weakref.ref(self.shared.pool), lease.serial
        if connection and not (
            connection._slotbag_identity == identity and connection._slotbag_is_idle()
        ):
            connection = None
        try:
            parameters = lease._postgres_reset()
        except BlockingIOError:
            parameters = await self._finish_reset(lease, deadline)
        if parameters is None:
            if connection:
                connection._slotbag_attach(lease)
                loan.is_new = False
                return
            if not lease.fresh:
                raise ConnectionError("the object that knew its prepared statements has gone")
        elif connection and connection._slotbag_renew(lease, parameters):
            return
        loan.connection = await self._log_in(lease, deadline)
        loan.connection._slotbag_identity = identity

    async def _finish_reset(self, lease: Lease, deadline: float) -> bytes | None:
        deadline = min(max(deadline, monotonic() + 1), monotonic() + _RESET_SECONDS)
        while True:
            if self.driver.is_async:
                import asyncio  # slow to load for those who never await

                try:
                    async with asyncio.timeout(deadline - monotonic()) as limit:
                        await wait_for_async(lease.fileno())
                except TimeoutError:
                    if not limit.expired():
                        raise
                is_late = limit.expired()
            else:
                is_late = not wait_for(lease.fileno(), max(deadline - monotonic(), 0))
            if is_late:
                raise TimeoutError("the server did not answer DISCARD ALL")
            try:
                return lease._postgres_reset()
            except BlockingIOError:
                continue

    async def _log_in(self, lease: Lease, deadline: float) -> Borrowed:
        given = self.driver.parameters
        extra = {key: given[key] for key in ("user", "dbname") if key in given}
        extra["connect_timeout"] = str(math.ceil(min(max(deadline - monotonic(), 2), 60)))
        options = lease._postgres_options(self.driver.libpq_version)
        token = lease_to_adopt.set(lease)
        try:
            connection = await self.driver.connect(f"{options} {conninfo_of(extra)}")
        finally:
            lease_to_adopt.reset(token)
        if not isinstance(connection, Borrowed):
            raise TypeError("connect() has been replaced by one that ignores the class it is given")
        return connection

    async def roll_back(self, connection: Borrowed) -> None:
        """If this fails, the connection is not idle, and release() has it replaced."""
        try:
            await self.driver.roll_back(connection)
        except Exception as error:
            raise_if_foreign(error)

    def release(self, connection: Borrowed) -> bool:
        """Returns the connection if it is idle. If not, has it replaced, and gives False."""
        # Detached first, so that no other thread can begin a query after the check.
        if not (lease := connection._slotbag_detach()):
            return False
        is_spent = not connection._slotbag_is_idle() or connection._slotbag_end_cursors()
        if is_spent or connection._slotbag_cancelled:
            discard(lease)
            return False
        self._idle[lease.index] = connection
        try:
            lease.release()
        except OSError as error:  # revoked
            raise_if_foreign(error)
            return False
        return True

    def forget_idle(self) -> None:
        self._idle.clear()

    def close(self) -> None:
        """Those who are waiting time out now."""
        self.forget_idle()
        if self.shared._pool:
            end_waits(self.shared._pool)
        self.shared.close()
