"""The history of `slotbag run` jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._programs import run

if TYPE_CHECKING:
    from datetime import datetime, timedelta


def _moment(when: datetime | timedelta | float | str) -> str:
    from datetime import datetime, timedelta

    if isinstance(when, str):
        return when
    if isinstance(when, timedelta):
        return f"{when.total_seconds():.6f}s"
    return f"@{when.timestamp() if isinstance(when, datetime) else when:.6f}"


def history(
    name: str | None = None,
    *,
    user: str | int | None = None,
    value: str | int | None = None,
    since: datetime | timedelta | float | str | None = None,
    until: datetime | timedelta | float | str | None = None,
) -> dict[str, Any]:
    """What `slotbag history --json` prints: the jobs, and their totals by user.

    A timedelta means that long ago, and a number is seconds since 1970.
    """
    import json

    filters = {
        "user": user,
        "value": value,
        "since": None if since is None else _moment(since),
        "until": None if until is None else _moment(until),
    }
    options = [f"--{key}={given}" for key, given in filters.items() if given is not None]
    names = [] if name is None else ["--", name]
    parsed: dict[str, Any] = json.loads(run("history", "--json", *options, *names, run_dir=None))
    return parsed
