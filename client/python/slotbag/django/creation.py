"""The test runner's databases. PostgreSQL neither drops nor copies one that has connections."""

from typing import Any

from django.db import connections
from django.db.backends.postgresql import creation


class DatabaseCreation(creation.DatabaseCreation):  # type: ignore[misc]
    def _disconnect(self, database_name: str) -> None:
        """Other aliases count too: a mirror uses the same test database."""
        server = [self.connection.settings_dict[key] for key in ("HOST", "PORT")]
        for wrapper in {self.connection, *connections.all()}:
            if hasattr(wrapper, "destroy_pool") and server == [
                wrapper.settings_dict[key] for key in ("HOST", "PORT")
            ]:
                wrapper.destroy_pool(database_name)

    def _create_test_db(self, verbosity: int, autoclobber: bool, keepdb: bool = False) -> Any:
        if not keepdb:
            self._disconnect(self._get_test_db_name())  # an earlier run may have left it
        return super()._create_test_db(verbosity, autoclobber, keepdb)

    def _clone_test_db(self, suffix: str, verbosity: int, keepdb: bool = False) -> None:
        self.connection.close()
        self._disconnect(self.connection.settings_dict["NAME"])
        self._disconnect(self.get_test_db_clone_settings(suffix)["NAME"])
        super()._clone_test_db(suffix, verbosity, keepdb)

    def _destroy_test_db(self, test_database_name: str, verbosity: int) -> None:
        self._disconnect(test_database_name)
        super()._destroy_test_db(test_database_name, verbosity)
