"""Lease.array(). This module is loaded by its first call, and numpy with it.

A message's format is "numpy:" and a Python literal of the dtype, as a .npy file has it, and the
shape. For example: numpy:('|u1',(1080,1920,3))
"""

import ast
import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy
import numpy.lib.format

from ._slotbag import FORMAT_MAX, Lease

PREFIX = "numpy:"

Shape = tuple[int, ...]


def _literal(value: object) -> str:
    """As repr(), without the spaces, since a format has little room."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({','.join(map(_literal, value))}{',' * (len(value) == 1)})"
    return repr(value)


def _plain(dtype: Any) -> Any:
    dtype = numpy.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(f"the dtype {dtype} has pointers, which mean nothing in another process")
    if not dtype.itemsize:
        raise ValueError(f"the dtype {dtype} has no size")
    return dtype


@functools.lru_cache
def _format_of(shape: Shape, dtype: Any) -> str:
    description = numpy.lib.format.dtype_to_descr(dtype.base)  # type: ignore[no-untyped-call]
    text = PREFIX + _literal((description, shape + dtype.shape))
    if (size := len(text.encode())) > FORMAT_MAX:
        raise ValueError(
            f"this shape and dtype take {size} bytes to describe, and a message has room for "
            f"{FORMAT_MAX}; use shorter field names, or numpy.frombuffer(lease.data, dtype)"
        )
    return text


@functools.lru_cache
def _parse(text: bytes) -> tuple[Shape, Any]:
    try:
        description, shape = ast.literal_eval(text.decode().removeprefix(PREFIX))
        dtype = numpy.lib.format.descr_to_dtype(description)  # type: ignore[no-untyped-call]
        return tuple(map(operator.index, shape)), _plain(dtype)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"this message's format, {text!r}, describes no array: {error}") from None


def _fit(shape: Any, dtype: Any, length: int) -> Shape:
    """One size may be -1, as in reshape(), for as many as fit."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError as error:
        raise TypeError(f"array() takes a shape, and then a dtype: {error}") from None
    if min(sizes, default=0) >= 0:
        return sizes
    if min(sizes) < -1 or sizes.count(-1) > 1 or 0 in sizes:
        raise ValueError(f"{sizes} is no shape: only one size may be negative, and only -1")
    most = length // (-math.prod(sizes) * dtype.itemsize)
    return tuple(most if size < 0 else size for size in sizes)


def array(lease: Lease, shape: Any, dtype: Any) -> Any:
    text, length, size = lease._layout()
    if not size:
        raise ValueError("this slot is not a buffer")
    known_shape, known_dtype = (length,), numpy.dtype(numpy.uint8)  # type: Shape, Any
    if text and text.startswith(PREFIX.encode()) and (shape is None or dtype is None):
        known_shape, known_dtype = _parse(text)
    if shape is None and dtype is None:
        if (needed := math.prod(known_shape) * known_dtype.itemsize) > length:
            raise ValueError(f"this message has {length} bytes, and its array needs {needed}")
        return numpy.ndarray(known_shape, known_dtype, lease.data)
    dtype = known_dtype if dtype is None else _plain(dtype)
    if shape is None:
        shape = known_shape if dtype == known_dtype else -1
    shape = _fit(shape, dtype, length)
    if (needed := math.prod(shape) * dtype.itemsize) > size:
        raise ValueError(f"this array needs {needed} bytes, and the pool's buffers have {size}")
    lease._describe(_format_of(shape, dtype), needed)
    return numpy.ndarray(shape, dtype, lease.data)
