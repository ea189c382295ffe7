"""Python's values in the words of the library, which checks whatever their text can show."""

import os
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from numbers import Integral, Real
from typing import Literal, TypedDict

from . import _slotbag

Text = str | os.PathLike[str] | None
Number = int | str | None
Switch = bool | str | None
Time = float | timedelta | str | None
Items = Text | int | Iterable[str | int | os.PathLike[str]]
Bounds = str | Mapping[str, int] | Iterable[str] | None
Setting = Time | Items


class ClusterSettings(TypedDict, total=False):
    """The settings of a pool that several hosts share. The database adapters take them too."""

    cluster: Text
    cluster_username: Text
    cluster_password: Text
    cluster_password_file: Text
    cluster_ca_file: Text
    cluster_cert_file: Text
    cluster_key_file: Text
    host_timeout: Time


class Settings(ClusterSettings, total=False):
    """A pool's settings; slotbag-settings(5) says what each does. A time may be in seconds."""

    slots: Number
    size: Number | float
    values: Items
    env: Text
    connect: Text
    queues: Items
    redeliver: Number
    dead_letters: Literal["keep", "drop"] | None
    max_depth: Bounds
    keep_latest: Bounds
    handoff_timeout: Time
    fair: Literal["eventual", "strict", "users"] | None
    max_per_user: Number
    patience: Time
    max_waiters: Number
    order: Literal["lifo", "fifo"] | None
    user: Number
    group: Number
    mode: Number
    description: Text
    expire_after: Time
    temporary: Switch
    min_idle: Number
    max_idle: Number
    idle_timeout: Time
    max_idle_time: Time
    max_lifetime: Time
    max_uses: Number
    wipe: Switch
    leak_after: Time
    abandon_after: Time
    fail_fast: Switch
    keepalive: Time
    validate_after: Time
    validate_on_return: Switch
    create: Text
    validate: Text
    reset: Text
    destroy: Text
    command_timeout: Time
    connect_timeout: Time
    close_timeout: Time
    protocol: Literal["none", "redis", "memcached", "postgresql"] | None
    username: Text
    password: Text
    password_file: Text
    check_login: Switch
    tls_ca_file: Text
    tls_cert_file: Text
    tls_key_file: Text
    tls_key_password: Text
    tls_verify: Switch
    tls_check_host: Switch
    handshake_send: Text
    handshake_expect: Text
    ping_send: Text
    ping_expect: Text


def _text(what: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)  # of an enum's member, the value and not the name
    if value is None or isinstance(value, bool | Iterable | timedelta) or callable(value):
        raise TypeError(f"{what} must be a str or a number, not {type(value).__name__}")
    return str(int(value) if isinstance(value, Integral) else value)


def _item(key: str, value: object) -> str:
    """In quotes and with a comma after it, so that the library takes it for one item."""
    text = _text(f"an item of {key}", value).strip()
    if "," in text or len(text.splitlines()) > 1:
        raise ValueError(f"{key}: {text!r} has a comma or a line break; split it into items")
    is_number_or_range = re.fullmatch(r"[0-9]+(-[0-9]+)?", text)
    return f"{text}," if is_number_or_range else '"' + text.replace('"', '""') + '",'


def _time(seconds: float) -> str:
    if 0 < seconds < 1e-9:  # 0 would often mean never
        return "1ns"
    return f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"


def _pair(key: str, value: object) -> str:
    form = _slotbag.form(key)
    is_whole = isinstance(value, str | bytes | bytearray | memoryview | Mapping)
    if form == "bounds" and isinstance(value, Mapping):
        what = f"a queue or a bound in {key}"
        text = "".join(_item(key, f"{_text(what, q)}:{_text(what, n)}") for q, n in value.items())
    elif form == "time" and isinstance(value, timedelta):
        text = _time(value.total_seconds())
    elif form == "time" and isinstance(value, Real) and not isinstance(value, bool):
        text = _time(float(value))
    elif form in ("list", "bounds") and isinstance(value, Iterable) and not is_whole:
        text = "".join(_item(key, item) for item in value)
    elif form == "list" and isinstance(value, os.PathLike):
        text = _item(key, value)
    elif form == "switch" and isinstance(value, bool):
        text = "yes" if value else "no"
    elif key == "size" and isinstance(value, float) and value.is_integer():
        text = str(int(value))
    elif form == "mode" and isinstance(value, Integral) and not isinstance(value, bool):
        text = f"{int(value):o}"
    elif form == "bounds" and not isinstance(value, str):
        raise TypeError(f"{key} must be a mapping, such as {{'frames': 2}}")
    else:
        text = _text(key, value)
    return f"{key}={text}"


def _is_absent(key: str, value: object) -> bool:
    is_empty = isinstance(value, Mapping) and not value
    return value is None or (is_empty and _slotbag.form(key) == "bounds")


def pairs(settings: Mapping[str, object]) -> tuple[str, ...]:
    return tuple(_pair(key, value) for key, value in settings.items() if not _is_absent(key, value))


def changes(settings: Mapping[str, object]) -> tuple[str, ...]:
    """As pairs(), but None takes a setting back to its default."""
    unset = ",".join(key for key, value in settings.items() if _is_absent(key, value))
    return pairs(settings) + ((f"unset={unset}",) if unset else ())
