"""A tensor by its tokens, as direct shards address it."""

import bisect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringfold import _shares
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._options import Ranges
from ringfold._shares import Share

KEYS = ("k", "v", "dk", "dv")


class Tokens:
    """The tokens of a tensor that this process holds. They are numbered as in the API's Shard."""

    def __init__(self, array: NDArray[Any], length: int, ranges: Ranges) -> None:
        """`array` is [batch, tokens, heads, dim], and holds `ranges` of each row of `length`."""
        self._array = array
        batch, own = array.shape[:2]
        # Each run is a first token, the one past the last, and the first's number in the array.
        self._runs = [(0, batch * length, 0)]
        if list(ranges) != [(0, length)]:
            self._runs = []
            for row in range(batch):
                at = row * own
                for first, end in ranges:
                    self._runs.append((row * length + first, row * length + end, at))
                    at += end - first
            self._runs.sort()

    def token_bytes(self, heads: int) -> int:
        return int(heads * self._array.shape[3] * self._array.itemsize)

    def held(self, first: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The parts of its runs from `first` to before `end`."""
        for i in range(bisect.bisect(self._runs, first, key=lambda run: run[1]), len(self._runs)):
            start, stop, at = self._runs[i]
            if start >= end:
                break
            if (low := max(start, first)) < (high := min(stop, end)):
                yield low, high, at + low - start

    def views(self, first: int, end: int, heads: slice) -> Iterator[tuple[int, NDArray[Any]]]:
        """The same, as views of whole rows or of a part of one, each with its first token."""
        own = self._array.shape[1]
        for token, stop, at in self.held(first, end):
            while token < stop:
                row, column = divmod(at, own)
                rows = 1 if column else max((stop - token) // own, 1)
                view = self._array[row : row + rows, column : column + stop - token, heads]
                yield token, view
                token, at = token + rows * view.shape[1], at + rows * view.shape[1]


class Holding:
    """Where a call's tensors have their tokens, and which of those this process holds."""

    def __init__(self, options: Mapping[str, Any], share: Share | None) -> None:
        self._heads_first = options.get("layout") == "bhsd"
        self._lse_layout = options.get("lse_layout") or "bhs"
        self._share = share
        self._held: dict[bool, tuple[int, Ranges]] = {}  # For keys, and for queries.
        if share is not None and self._lse_layout == "padded":
            raise UnsupportedError("a padded lse has no axis of tokens to share among producers")

    def has_tokens(self, name: str) -> bool:
        return name in ("q", "k", "v", "out", "dout") or (
            name == "lse" and self._lse_layout != "padded"
        )

    def _axis(self, name: str) -> int:
        if name == "lse":
            return -1 if self._lse_layout == "bhs" else -2
        return -2 if self._heads_first else -3

    def axis(self, name: str, shape: tuple[int, ...]) -> int:
        """That of the tokens, in an input that has some."""
        if len(shape) + (name == "lse") not in (3, 4):
            raise InvalidArgumentError(f"{name} has shape {list(shape)}, with no axis of tokens")
        return self._axis(name)

    def _resized(self, name: str, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        sizes = list(shape)
        sizes[self._axis(name)] = length
        return tuple(sizes)

    def whole_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Call it for every input, before `tokens` and `result`."""
        if self._share is None or not self.has_tokens(name):
            return shape
        held = _shares.held(self._share, name, shape[self.axis(name, shape)], name in KEYS)
        self._held.setdefault(name in KEYS, held)
        return self._resized(name, shape, held[0])

    def ranges(self, name: str) -> Ranges:
        """Those that a producer holds of a tensor."""
        return self._held.get(name in KEYS, (0, ()))[1]

    def result(self, name: str, whole_shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Zeros for this process's part of a result."""
        if (held := self._held.get(name in KEYS)) is None:
            return np.zeros(whole_shape, dtype)
        length = sum(end - first for first, end in held[1])
        return np.zeros(self._resized(name, whole_shape, length), dtype)

    def tokens(self, name: str, array: NDArray[Any]) -> Tokens:
        if name == "lse":
            array = array.swapaxes(self._axis(name), -2)[..., None]
        else:
            array = array.swapaxes(self._axis(name), -3)
        array = array[None] if array.ndim == 3 else array
        everything = array.shape[1], [(0, array.shape[1])]
        return Tokens(array, *self._held.get(name in KEYS, everything))
