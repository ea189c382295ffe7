"""The password that libpq would find for this process, so that the daemon can have it checked.

Left to itself, the daemon would read the password file of whoever made the pool, for everyone.
"""

import itertools
import os
from collections.abc import Callable, Mapping

from .. import _slotbag

# Gives libpq's options for a connection string, and the password for its first host.
Resolver = Callable[[str], tuple[dict[str, str], str]]

_NO_FILE = "/dev/null/none"
_PLACE = "host", "hostaddr", "port"
# libpq reads its variables and files before it looks at this, and then it dials nothing.
_NO_DIAL = {"sslmode": "never dial"}


def conninfo_of(parameters: Mapping[str, str]) -> str:
    escapes = str.maketrans({"\\": "\\\\", "'": "\\'"})
    return " ".join(f"{key}='{parameters[key].translate(escapes)}'" for key in sorted(parameters))


def check_uri(conninfo: str) -> None:
    """libpq would take part of a password with a raw @ or / for the host, and status shows that."""
    if conninfo.startswith(("postgresql://", "postgres://")):
        _slotbag.shown_settings("slots=1", f"connect={conninfo}")


def check_hosts(hosts: str) -> None:
    """The same, for a URI that a framework has taken apart."""
    if any("@" in host and host[0] not in "/@" for host in hosts.split(",")):
        raise ValueError("the server's host has an @ in it; in a URI's password, write @ as %40")


def options_of(resolve: Resolver, parameters: Mapping[str, str]) -> dict[str, str]:
    """With what libpq adds from its variables, its files and its defaults."""
    return resolve(conninfo_of({**parameters, **_NO_DIAL}))[0]


class PasswordFile:
    """A look-up whose terms are fixed, whatever happens to the environment afterwards."""

    def __init__(self, resolve: Resolver, options: Mapping[str, str]) -> None:
        self._resolve = resolve
        self.path = os.path.abspath(options["passfile"])
        terms = {key: options.get(key, "") for key in ("dbname", "user", "password")}
        terms |= {"passfile": self.path, **_NO_DIAL}
        hosts, addresses, ports = (options.get(key, "").split(",") for key in _PLACE)
        places = zip(itertools.zip_longest(hosts, addresses, fillvalue=""), itertools.cycle(ports))
        self._questions = [
            conninfo_of({**terms, "host": host, "hostaddr": address, "port": port})
            for (host, address), port in places
        ]

    def passwords(self) -> list[str]:
        """One for each host, and empty where the file has none."""
        return [self._resolve(question)[1] for question in self._questions]

    def __call__(self) -> str:
        return self.passwords()[0]


def take_over_file(resolve: Resolver, parameters: dict[str, str]) -> PasswordFile | None:
    """Changes the parameters so that the daemon reads no other process's file.

    Gives the file if it is for us to read.
    """
    options = options_of(resolve, parameters)
    if options.get("password") or not options.get("passfile"):
        parameters["passfile"] = _NO_FILE
        return None
    file = PasswordFile(resolve, options)
    if len(set(file.passwords())) > 1:  # a pool has one password, so only this file's users share
        parameters["passfile"] = file.path
        return None
    parameters["passfile"] = _NO_FILE
    return file
