"""Python's values in the words of the library, which checks whatever their text can show."""

import os
import re
from collections.abc import Iterable, Mapping
from numbers import Integral

from . import _slotbag

Setting = str | float | os.PathLike[str] | Iterable[str | int | os.PathLike[str]] | None


def _text(what: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return str.__str__(value)  # of an enum's member, the value and not the name
    if value is None or isinstance(value, bool | Iterable) or callable(value):
        raise TypeError(f"{what} must be a str or a number, not {type(value).__name__}")
    return str(int(value) if isinstance(value, Integral) else value)


def _item(key: str, value: object) -> str:
    """In quotes and with a comma after it, so that the library takes it for one item."""
    text = _text(f"an item of {key}", value).strip()
    if "," in text or len(text.splitlines()) > 1:
        raise ValueError(f"{key}: {text!r} has a comma or a line break; split it into items")
    is_number_or_range = re.fullmatch(r"[0-9]+(-[0-9]+)?", text)
    return f"{text}," if is_number_or_range else '"' + text.replace('"', '""') + '",'


def pair(key: str, value: Setting) -> str:
    form = _slotbag.form(key)
    is_whole = isinstance(value, str | bytes | bytearray | memoryview | Mapping)
    if form in ("list", "bounds") and isinstance(value, Iterable) and not is_whole:
        text = "".join(_item(key, item) for item in value)
    elif form == "list" and isinstance(value, os.PathLike):
        text = _item(key, value)
    elif form == "switch" and isinstance(value, bool):
        text = "yes" if value else "no"
    elif form == "mode" and isinstance(value, Integral) and not isinstance(value, bool):
        text = f"{int(value):o}"
    else:
        text = _text(key, value)
    return f"{key}={text}"
