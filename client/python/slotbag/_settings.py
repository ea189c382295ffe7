"""Python's values in the words of the library, which does all the checking."""

import os
from collections.abc import Iterable

Setting = str | float | os.PathLike[str] | Iterable[str | int] | None


def pair(key: str, value: Setting) -> str:
    if isinstance(value, bool):
        text = "yes" if value else "no"
    elif key == "mode" and isinstance(value, int):
        text = f"{value:o}"
    elif isinstance(value, str | os.PathLike):
        text = os.fspath(value)
    elif isinstance(value, bytes | bytearray):
        raise TypeError(f"{key} must be a str, not bytes")
    elif isinstance(value, Iterable):
        items = [str(item) for item in value]
        if any("," in item for item in items):
            raise ValueError(f"{key}: an item has a comma, which would make it two")
        text = ",".join(items)
    else:
        text = str(value)
    return f"{key}={text}"
