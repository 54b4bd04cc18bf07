"""Shared memory that the user allocates tensors in, which the workers then read in place."""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Self

from numpy.typing import NDArray

from ringfold import _arrays, _options
from ringfold._attempt import Attempt
from ringfold._errors import FailedPreconditionError, ResourceExhaustedError
from ringfold._memory import Memfd, Memory
from ringfold._offers import Offer

_ALIGNMENT = 64  # Of every tensor.

_open_regions: "weakref.WeakSet[Region]" = weakref.WeakSet()
_lock = threading.Lock()


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Region:
    """Shared memory to allocate tensors in, from `Client.region`.

    A call on the path "shared" copies no contiguous tensor that lies in an open region. Once the
    region is closed or collected, its tensors are ordinary ones.
    """

    def __init__(self, memory: Memory, server: str) -> None:
        self._memory, self._server, self._used = memory, server, 0
        self._lending = threading.Lock()
        with _lock:
            _open_regions.add(self)

    @property
    def path(self) -> str:
        """A path that opens it until it is closed: its file's, or its memfd's under /proc."""
        return self._memory.path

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
            if size > (left := len(self._memory.bytes) - self._used):
                raise ResourceExhaustedError(f"the region has {left} bytes left, not {size}")
            array = self._memory.bytes[self._used : self._used + size].view(kind).reshape(sizes)
            self._used += aligned(size)
        return _arrays.to_torch(array) if type(dtype).__module__ == "torch" else array

    def close(self) -> None:
        """Takes it from the server. The memory is freed with the last tensor."""
        with _lock:
            _open_regions.discard(self)
        with self._lending:
            self._memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _renew_loan(self, attempt: Attempt) -> None:
        """After a restart. A loan shows all of the region, so no other address gets one."""
        memory = self._memory
        if not isinstance(memory, Memfd) or memory.is_lent:
            return

        def lend() -> None:
            with self._lending:
                if memory.path and not memory.is_lent:
                    memory.lend(offer, attempt.seconds_left())

        is_own = self._server in (attempt.address, attempt.connection.address)
        if is_own and (offer := await attempt.offer()).socket:
            await attempt.driver.block(lend)


def _holder(array: NDArray[Any]) -> tuple[Region, int] | None:
    with _lock:
        for region in _open_regions:
            offset = _address(array) - _address(region._memory.bytes)
            if 0 <= offset < len(region._memory.bytes):
                return region, offset
    return None


async def find(array: NDArray[Any], attempt: Attempt, offer: Offer) -> dict[str, object] | None:
    """The array's SharedBytes, if the server that made the offer can read it where it lies."""
    if not _open_regions or not array.flags.c_contiguous or not array.dtype.isnative:
        return None
    if (found := _holder(array)) is None:
        return None
    region, offset = found
    if offer.socket:
        await region._renew_loan(attempt)
    return region._memory.place(offset) if region._memory.is_known_to(offer) else None
