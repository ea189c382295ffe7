"""Django's PostgreSQL backend, in which connecting borrows and closing returns."""

from types import SimpleNamespace
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.postgresql import base

from .._background import finish
from .._cluster_pool import CLUSTER_KEYS, take_cluster_settings
from .._postgres.borrowed import Loan
from .._postgres.lender import Driver, Lender, shared_pool
from .._signals import raise_if_foreign
from .creation import DatabaseCreation

_DEFAULTS: dict[str, Any] = {
    "name": None,
    "min_size": 0,
    "max_size": 16,
    "timeout": 30.0,
    "max_lifetime": 60 * 60.0,
    "max_idle": 10 * 60.0,
    **dict.fromkeys(CLUSTER_KEYS),
}
_IS_PSYCOPG2 = base.Database.__name__ == "psycopg2"

# Each thread has a wrapper of its own, and those with the same settings share a lender.
_lenders: dict[str, Lender] = {}


def _driver(parameters: dict[str, Any]) -> Driver:
    if _IS_PSYCOPG2:
        from .._postgres.with_psycopg2 import Psycopg2

        return Psycopg2("", parameters)
    from .._postgres.with_psycopg import Psycopg

    return Psycopg(base.Database.Connection, "", parameters)


class DatabaseWrapper(base.DatabaseWrapper):  # type: ignore[misc]
    creation_class = DatabaseCreation
    pool = None  # keeps Django from making a psycopg_pool of its own
    settings_dict: dict[str, Any]
    connection: Any
    _lender: Lender | None = None  # of the present connection

    def _pool_options(self) -> dict[str, Any]:
        given = self.settings_dict["OPTIONS"].get("pool", True)
        if not isinstance(given, dict):
            if given is not True:
                raise ImproperlyConfigured("OPTIONS['pool'] must be True or a dict")
            return _DEFAULTS
        if unknown := given.keys() - _DEFAULTS.keys():
            raise ImproperlyConfigured(
                f"OPTIONS['pool'] cannot have {min(unknown)!r}; it takes {', '.join(_DEFAULTS)}"
            )
        # As in psycopg_pool, min_size alone is the size.
        return {**_DEFAULTS, **given, "max_size": (
            given.get("max_size") or given.get("min_size") or _DEFAULTS["max_size"]
        )}

    def check_settings(self) -> None:
        super().check_settings()
        if self.settings_dict["CONN_MAX_AGE"] != 0:
            raise ImproperlyConfigured(
                "CONN_MAX_AGE must be 0: a connection that a worker keeps is lost to all the others"
            )

    def get_connection_params(self) -> dict[str, Any]:
        whole = self.settings_dict
        options = {key: value for key, value in whole["OPTIONS"].items() if key != "pool"}
        try:
            self.settings_dict = {**whole, "OPTIONS": options}
            parameters: dict[str, Any] = super().get_connection_params()
        finally:
            self.settings_dict = whole
        return parameters

    def lender_for(self, parameters: dict[str, Any]) -> Lender:
        # All that Django's set-up of a session depends on.
        key = repr((self.alias, parameters, self.settings_dict["OPTIONS"], self.timezone_name))
        if lender := _lenders.get(key):
            return lender
        options, driver = self._pool_options(), _driver(parameters)
        try:
            shared = shared_pool(
                driver,
                options["name"] or self.alias,
                options["max_size"],
                options["max_lifetime"],
                options["max_idle"],
                min_idle=options["min_size"],
                **take_cluster_settings(dict(options)),
            )
        except ValueError as error:
            raise ImproperlyConfigured(f"the database {self.alias!r}: {error}") from None
        return _lenders.setdefault(key, Lender(driver, shared))

    def _borrow(self, lender: Lender) -> Any:
        while True:
            try:
                finish(lender.lend(loan := Loan(), self._pool_options()["timeout"]))
            except OSError as error:
                raise_if_foreign(error)
                raise lender.driver.error(str(error)) from None
            try:
                if self.settings_dict.get("CONN_HEALTH_CHECKS") and not loan.is_new:
                    loan.connection.autocommit = True
                    loan.connection.cursor().execute("SELECT 1")
                return loan.keep()
            except base.Database.Error:
                loan.connection.close()

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        if self.alias == NO_DB_ALIAS:  # for CREATE DATABASE and the like
            return super().get_new_connection(conn_params)
        self._lender = self.lender_for(conn_params)
        connection = self._borrow(self._lender)
        # Django's own method does more than connect, so it is made to find this connection.
        try:
            if _IS_PSYCOPG2:
                return super().get_new_connection(
                    {"dsn": "", "connection_factory": lambda *_: connection}
                )
            self.Database = SimpleNamespace(connect=lambda: connection)
            return super().get_new_connection({})
        except BaseException:
            connection.close()
            raise
        finally:
            self.Database = base.Database

    def create_cursor(self, name: str | None = None) -> Any:
        cursor = super().create_cursor(name)
        if name and self._lender:  # Django may make it without asking the connection
            self.connection._slotbag_note_named(cursor)
        return cursor

    def _close(self) -> None:
        # Inside an atomic block Django goes on using the object, which must then be really closed.
        if not (self._lender and self.connection) or self.in_atomic_block:
            super()._close()
            return
        connection, self.connection = self.connection, None
        try:
            if connection._slotbag_lease and connection._slotbag_in_transaction():
                finish(self._lender.roll_back(connection))
        finally:
            self._lender.release(connection)

    def is_usable(self) -> bool:
        return self.connection is not None and bool(super().is_usable())

    def destroy_pool(self, database_name: str) -> None:
        """End the host's connections to a database, as made with this alias's settings."""
        other = self.copy()
        other.settings_dict["NAME"] = database_name
        other.lender_for(other.get_connection_params()).shared.destroy()
