"""Tensors as streams of Chunk and Block messages.

The protobuf library copies a bytes field into a message, and out again. So a chunk's data is
framed here, and the library sees only the other fields.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf import message_factory
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ringfold import _arrays, _schema
from ringfold._errors import bad_reply

CHUNK_BYTES = 2**21
WORTH_FRAMING = 2**16  # For less, the library's copies are quicker than framing in Python.

_VARINT, _DELIMITED = 0, 2  # Wire types.
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.


@functools.lru_cache(1024)
def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _read_varint(wire: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while wire[at] & 0x80:
        value |= (wire[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | wire[at] << shift, at + 1


def _fields(wire: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where the field begins, its contents begin, and both end."""
    at = 0
    while at < len(wire):
        start = at
        tag, contents = _read_varint(wire, at)
        if tag & 7 == _DELIMITED:
            size, contents = _read_varint(wire, contents)
            at = contents + size
        elif tag & 7 == _VARINT:
            at = _read_varint(wire, contents)[1]
        else:
            at = contents + _FIXED_BYTES[tag & 7]
        if at > len(wire):
            raise IndexError
        yield tag, start, contents, at


def _split(wire: memoryview, wanted: int) -> tuple[bytes, list[memoryview]]:
    """A message without the fields that have a tag, and their contents."""
    others, found = [], []
    for tag, start, contents, end in _fields(wire):
        if tag == wanted:
            found.append(wire[contents:end])
        else:
            others.append(wire[start:end])
    return b"".join(others), found


def parse(kind: Any, wire: bytes) -> Any:
    try:
        return kind.FromString(wire)
    except DecodeError:
        raise bad_reply("a message cannot be parsed") from None


class Framing:
    """For one type of message, the field that holds a Chunk or Block, or several."""

    def __init__(self, kind: Any, field: str) -> None:
        descriptor = kind.DESCRIPTOR.fields_by_name[field]
        self._kind, self._field = kind, field
        self._inner: Any = message_factory.GetMessageClass(descriptor.message_type)
        self._is_single = descriptor.has_presence
        self._tag = descriptor.number << 3 | _DELIMITED
        self._data_tag = descriptor.message_type.fields_by_name["data"].number << 3 | _DELIMITED

    def encode(self, data: _arrays.Bytes, **fields: object) -> bytes:
        """A serialized message that holds one Chunk or Block."""
        return b"".join((self.prefix(len(data), **fields), data.data))

    def prefix(self, size: int, **fields: object) -> bytes:
        """What comes before so many bytes of data in that."""
        inner: bytes = self._inner(**fields).SerializeToString()
        inner += _varint(self._data_tag) + _varint(size)
        return _varint(self._tag) + _varint(len(inner) + size) + inner

    def encode_fields(self, **fields: object) -> bytes:
        """The same without data."""
        inner: bytes = self._inner(**fields).SerializeToString()
        return _varint(self._tag) + _varint(len(inner)) + inner

    def decode(self, wire: bytes) -> tuple[Any, list[tuple[Any, bytes | memoryview]]]:
        """The message, and each of its Chunks or Blocks with its data."""
        if len(wire) < WORTH_FRAMING:
            message = parse(self._kind, wire)
            inners = getattr(message, self._field)
            if self._is_single:
                inners = [inners] if message.HasField(self._field) else []
            return message, [(inner, inner.data) for inner in inners]
        try:
            others, found = _split(memoryview(wire), self._tag)
            parts = [_split(inner, self._data_tag) for inner in found]
        except LookupError:
            raise bad_reply("a message cannot be parsed") from None
        return parse(self._kind, others), [
            (parse(self._inner, fields), data[-1] if data else b"") for fields, data in parts
        ]


def packed(messages: Iterable[bytes]) -> Iterator[bytes]:
    """Joins runs of small serialized messages, which merges them."""
    run: list[bytes] = []
    size = 0
    for message in messages:
        if run and size + len(message) > CHUNK_BYTES:
            yield b"".join(run)
            run, size = [], 0
        run.append(message)
        size += len(message)
    if run:
        yield b"".join(run)


def announced(info: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type in a TensorInfo or a Tensor."""
    dtype, shape = _schema.enum_name("DataType", info.dtype), tuple(info.shape[:])
    if dtype is None or min(shape, default=0) < 0:
        raise bad_reply(f"{info.name} has an unknown type or a negative size")
    return shape, _arrays.numpy_dtype(dtype)


def whole(tensor: Any) -> NDArray[Any]:
    """The array in a Tensor message."""
    (shape, dtype), data = announced(tensor), bytearray(tensor.data)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise bad_reply(f"{tensor.name} has {len(data)} bytes, which do not fill its shape")
    return np.ndarray(shape, dtype, data)


class Assembly:
    """Tensors that are filled in as their chunks arrive."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._bytes = {name: _arrays.bytes_of(array) for name, array in arrays.items()}
        self._filled = dict.fromkeys(arrays, 0)
        self.total = sum(map(len, self._bytes.values()))

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        end = offset + len(data)
        if self._filled.get(name) != offset or end > len(self._bytes[name]):
            raise bad_reply(f"bytes {offset} to {end} of {name!r} were not expected")
        self._bytes[name][offset:end] = np.frombuffer(data, np.uint8)
        self._filled[name] = end

    @property
    def is_complete(self) -> bool:
        return sum(self._filled.values()) == self.total
