"""KServe v2 tensors to and from numpy arrays, as raw bytes or as JSON data.

In an array, BYTES elements are `bytes` objects, and BF16 ones are float32, since numpy has no such type.
A shape alone never causes an allocation: its size is first checked against the data that came.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

DATATYPES = MappingProxyType(
    {
        "BOOL": "?",
        "UINT8": "u1",
        "UINT16": "<u2",
        "UINT32": "<u4",
        "UINT64": "<u8",
        "INT8": "i1",
        "INT16": "<i2",
        "INT32": "<i4",
        "INT64": "<i8",
        "FP16": "<f2",
        "FP32": "<f4",
        "FP64": "<f8",
        "BF16": "<f4",
        "BYTES": "O",
    }
)
MAX_RANK = 32  # numpy 1's limit
LENGTH = struct.Struct("<I")  # stands before each BYTES element

# For each kind of numpy type: the Python types that may fill it, and what to call them.
ELEMENTS = MappingProxyType(
    {
        "b": (frozenset({bool}), "true or false"),
        "u": (frozenset({int}), "integers"),
        "i": (frozenset({int}), "integers"),
        "f": (frozenset({int, float}), "numbers"),
        "O": (frozenset({str, bytes}), "strings"),
    }
)


class TensorError(ValueError):
    """A tensor's type, shape, values or byte count is wrong."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name = name
        self.problem = problem

    def __str__(self) -> str:
        return f"Tensor {self.name!r:.100} {self.problem}."


def from_bytes(name: str, datatype: str, shape: Sequence[int], raw: bytes | memoryview) -> NDArray[Any]:
    """Read a tensor's raw contents. The array may be a read-only view of them."""
    dtype = _dtype(name, datatype)
    count = element_count(name, shape)
    if datatype == "BYTES":
        return _reshape(name, _objects(_split(name, raw, count)), shape)
    size = count * dtype.itemsize
    if datatype == "BF16":
        size = count * 2  # Its dtype is float32, which is twice as wide.
    if len(raw) != size:
        raise TensorError(name, f"has {len(raw)} bytes, but {datatype} of shape {list(shape)} takes {size}")
    if datatype == "BF16":
        return _reshape(name, _from_bfloat16_bits(np.frombuffer(raw, "<u2")), shape)
    if datatype == "BOOL" and count and np.frombuffer(raw, "u1").max() > 1:
        raise TensorError(name, "is BOOL, so each of its bytes must be 0 or 1")
    return _reshape(name, np.frombuffer(raw, dtype), shape)


def from_json(name: str, datatype: str, shape: Sequence[int], data: object) -> NDArray[Any]:
    """Read a list of values, flat or nested as the shape says. BYTES elements may be `str` or `bytes`."""
    count = element_count(name, shape)
    if not isinstance(data, list):
        raise TensorError(name, "must have a list as its data")
    values = data
    if data and isinstance(data[0], list):
        values = _flatten(name, data, shape)
    if len(values) != count:
        raise TensorError(name, f"has {len(values)} elements, but shape {list(shape)} takes {count}")
    return _reshape(name, _convert(name, datatype, values), shape)


def to_bytes(name: str, datatype: str, array: NDArray[Any]) -> bytes:
    """A tensor's raw contents. An array of another type is converted, if its values fit."""
    flat = _cast(name, datatype, array)
    if datatype == "BYTES":
        return b"".join(chain.from_iterable((LENGTH.pack(len(item)), item) for item in flat))
    if datatype == "BF16":
        return _to_bfloat16_bits(flat).tobytes()
    return flat.tobytes()


def to_json(name: str, datatype: str, array: NDArray[Any]) -> list[Any]:
    """A tensor's values as a flat list that JSON can hold. Converts as `to_bytes` does."""
    flat = _cast(name, datatype, array)
    if datatype == "BYTES":
        try:
            return [item.decode() for item in flat]
        except UnicodeDecodeError:
            raise TensorError(name, "is not UTF-8, so it can travel only as binary data") from None
    if flat.dtype.kind == "f" and not np.isfinite(flat).all():
        raise TensorError(name, "holds NaN or infinity, so it can travel only as binary data")
    values: list[Any] = flat.tolist()
    return values


def element_count(name: str, shape: Sequence[int]) -> int:
    """How many elements a shape holds. Raises `TensorError` if it is no valid shape."""
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
        raise TensorError(name, f"must have a list of at most {MAX_RANK} sizes as its shape")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise TensorError(name, "must have only integers from 0 to 2^63 - 1 in its shape")
    return math.prod(shape)


def _dtype(name: str, datatype: str) -> np.dtype[Any]:
    if not isinstance(datatype, str) or datatype not in DATATYPES:
        raise TensorError(name, f"has datatype {datatype!r:.40}, which is none of {', '.join(DATATYPES)}")
    return np.dtype(DATATYPES[datatype])


def _reshape(name: str, flat: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    try:
        return flat.reshape(shape)
    except ValueError:  # an empty tensor whose other sizes overflow
        raise TensorError(name, f"has shape {list(shape)}, which is too large") from None


def _split(name: str, raw: bytes | memoryview, count: int) -> list[bytes]:
    """The elements of a BYTES tensor, each of which follows its length."""
    if count * LENGTH.size > len(raw):
        raise TensorError(name, f"has {len(raw)} bytes, too few for {count} BYTES elements")
    items = []
    end = 0
    for index in range(count):
        start = end + LENGTH.size
        length = 0
        if start <= len(raw):
            (length,) = LENGTH.unpack_from(raw, end)
        end = start + length
        if end > len(raw):
            raise TensorError(name, f"has {len(raw)} bytes, which end inside BYTES element {index}")
        items.append(bytes(raw[start:end]))
    if end != len(raw):
        raise TensorError(name, f"has {len(raw) - end} bytes left over after its {count} BYTES elements")
    return items


def _flatten(name: str, data: list[Any], shape: Sequence[int]) -> list[Any]:
    level: list[Any] = [data]
    for size in shape:
        if not all(isinstance(row, list) and len(row) == size for row in level):
            raise TensorError(name, f"has nested data that does not match shape {list(shape)}")
        level = list(chain.from_iterable(level))
    return level


def _objects(items: list[bytes]) -> NDArray[Any]:
    array = np.empty(len(items), object)
    array[:] = items
    return array


def _convert(name: str, datatype: str, values: list[Any]) -> NDArray[Any]:
    """Python values as a flat array. numpy alone would read "1" and 1.5 as integers, and wrap large ones."""
    dtype = _dtype(name, datatype)
    allowed, words = ELEMENTS[dtype.kind]
    if not allowed.issuperset(map(type, values)):
        index = next(index for index, value in enumerate(values) if type(value) not in allowed)
        raise TensorError(name, f"is {datatype}, so its elements must be {words}, and element {index} is not")
    if datatype == "BYTES":
        try:
            return _objects([item.encode() if isinstance(item, str) else item for item in values])
        except UnicodeEncodeError:
            raise TensorError(name, "holds half of a surrogate pair, which UTF-8 cannot encode") from None
    try:
        if dtype.kind == "f":
            return _round(datatype, np.array(values, np.float64))
        if dtype.kind != "b" and values:
            limits = np.iinfo(dtype)
            if min(values) < limits.min or max(values) > limits.max:
                raise OverflowError
    except OverflowError:
        raise TensorError(name, f"holds a value outside the range of {datatype}") from None
    return np.array(values, dtype)


def _cast(name: str, datatype: str, array: NDArray[Any]) -> NDArray[Any]:
    flat = array.ravel()
    if flat.dtype == _dtype(name, datatype) and datatype not in ("BYTES", "BF16"):
        return flat
    return _convert(name, datatype, flat.tolist())


def _round(datatype: str, exact: NDArray[np.float64]) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = exact.astype(DATATYPES[datatype])
    if datatype == "BF16":
        rounded = _from_bfloat16_bits(_to_bfloat16_bits(rounded))
    if (np.isinf(rounded) & np.isfinite(exact)).any():
        raise OverflowError
    return rounded


def _to_bfloat16_bits(values: NDArray[Any]) -> NDArray[Any]:
    """The bits of the nearest bfloat16 to each float32, with ties to even."""
    bits = values.view("<u4")
    nearest = (bits + (np.uint32(0x7FFF) + ((bits >> 16) & 1))) >> 16
    quiet_nan = (bits >> 16) | 0x40  # Rounding could turn a NaN into infinity.
    narrow: NDArray[Any] = np.where(np.isnan(values), quiet_nan, nearest).astype("<u2")
    return narrow


def _from_bfloat16_bits(bits: NDArray[Any]) -> NDArray[Any]:
    wide: NDArray[Any] = (bits.astype("<u4") << 16).view("<f4")
    return wide
