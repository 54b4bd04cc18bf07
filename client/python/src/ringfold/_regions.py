"""Shared memory: files that the server's workers read and write."""

import contextlib
import errno
import fcntl
import math
import mmap
import os
import secrets
import stat
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ringfold import _arrays, _options
from ringfold._errors import FailedPreconditionError, ResourceExhaustedError

ALIGNMENT = 64  # Of every tensor. The key comes before the first.
_KEY_BYTES = 32
_PIECE_BYTES = 2**22


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _remove(owner: int, descriptor: int, path: str) -> None:
    os.close(descriptor)
    if os.getpid() == owner:  # Not in a forked child that exits.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


class File:
    """A region's file. It is removed when it is closed or collected, or when Python exits.

    Its lock and its sticky bit have the server remove it if this process is killed.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self._name = folder, f"ringfold-{secrets.token_hex(16)}"
        self.path, self._key = os.path.join(folder, self._name), secrets.token_bytes(_KEY_BYTES)
        self._end = ALIGNMENT
        with self.explaining():
            self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            self.close = weakref.finalize(self, _remove, os.getpid(), self.descriptor, self.path)
            fcntl.flock(self.descriptor, fcntl.LOCK_SH)
            os.fchmod(self.descriptor, stat.S_ISVTX | 0o600)
            os.write(self.descriptor, self._key)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG):
                raise ResourceExhaustedError(f"{self.folder} has no room: {error}") from None
            raise FailedPreconditionError(
                f"shared memory needs the server's host and its folder {self.folder}: {error}"
            ) from None

    def place(self, offset: int) -> dict[str, object]:
        """The fields of a SharedBytes."""
        return {"region": self._name, "key": self._key, "offset": offset}

    def extend(self, size: int) -> int:
        """Adds bytes, which take no memory until they are written. Returns their offset."""
        offset, self._end = self._end, self._end + aligned(size)
        with self.explaining():
            os.ftruncate(self.descriptor, self._end)
        return offset

    # These two use no mapping, through which a full folder or a shrunk file would raise SIGBUS.

    def write(self, offset: int, array: NDArray[Any], goes_on: Callable[[], bool]) -> None:
        with self.explaining():
            for piece in _arrays.pieces(array, _PIECE_BYTES):
                if not goes_on():
                    return
                while len(piece):
                    written = os.pwrite(self.descriptor, piece.data, offset)
                    piece, offset = piece[written:], offset + written

    def read(self, offset: int, array: NDArray[Any]) -> None:
        rest = _arrays.bytes_of(array)
        with self.explaining():
            while len(rest):
                if not (count := os.preadv(self.descriptor, [rest.data], offset)):
                    raise FailedPreconditionError(f"the region {self.path} has shrunk")
                rest, offset = rest[count:], offset + count


_open_regions: "weakref.WeakSet[Region]" = weakref.WeakSet()
_lock = threading.Lock()


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Region:
    """Shared memory to allocate tensors in, from `Client.region`.

    A call on the path "shared" copies no contiguous tensor that lies in an open region. Once the
    region is closed or collected, its tensors are ordinary ones.
    """

    def __init__(self, file: File, size: int) -> None:
        self._file, self._used = file, ALIGNMENT
        size = file.extend(size) + aligned(size)
        with file.explaining():
            os.posix_fallocate(file.descriptor, 0, size)  # A write to a hole could raise SIGBUS.
            self._bytes = np.frombuffer(mmap.mmap(file.descriptor, size), np.uint8)
        with _lock:
            _open_regions.add(self)

    @property
    def path(self) -> str:
        """Of its file."""
        return self._file.path

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        """Allocates a PyTorch tensor if `dtype` is PyTorch's, and otherwise a NumPy array.

        Each takes a multiple of 64 bytes. They are not freed one by one.
        """
        if min(sizes := _options.integers("shape", shape), default=0) < 0:
            raise _options.invalid("shape", shape, "sizes of 0 or more")
        _options.dtype("dtype", dtype)
        kind = _arrays.numpy_dtype(_arrays.dtype_name(dtype))
        size = math.prod(sizes) * kind.itemsize
        with _lock:
            if self not in _open_regions:
                raise FailedPreconditionError("the region is closed")
            if size > (left := len(self._bytes) - self._used):
                raise ResourceExhaustedError(f"the region has {left} bytes left, not {size}")
            array = self._bytes[self._used : self._used + size].view(kind).reshape(sizes)
            self._used += aligned(size)
        return _arrays.to_torch(array) if type(dtype).__module__ == "torch" else array

    def close(self) -> None:
        """Removes the file. The memory is freed with the last tensor."""
        with _lock:
            _open_regions.discard(self)
            self._bytes = np.empty(0, np.uint8)
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def find(array: NDArray[Any], folder: str) -> dict[str, object] | None:
    """The array's place, if its bytes are in a region of that folder, as the server reads them."""
    if not array.flags.c_contiguous or not array.dtype.isnative:
        return None
    with _lock:
        for region in _open_regions:
            offset = _address(array) - _address(region._bytes)
            if 0 < offset < len(region._bytes) and region._file.folder == folder:
                return region._file.place(offset)
    return None
