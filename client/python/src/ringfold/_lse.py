"""The padded layout of lse, which an engine converts to and from rows of [tokens, heads]."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringfold._errors import InvalidArgumentError


class Padding:
    """For packed tokens, and boundaries that the engine has checked."""

    def __init__(self, boundaries: NDArray[Any] | None, tokens: range) -> None:
        given = [0, tokens.stop] if boundaries is None else boundaries.astype(np.int64)
        cuts = np.clip(given, tokens.start, tokens.stop)
        lengths = np.diff(cuts)
        self._sizes = len(lengths), int(lengths.max(initial=0))
        self._sequences = np.repeat(np.arange(len(lengths)), lengths)
        self._columns = np.arange(tokens.start, tokens.stop) - cuts[self._sequences]

    def shape(self, heads: int) -> tuple[int, int, int]:
        return self._sizes[0], heads, self._sizes[1]

    def check(self, padded: Any, heads: int) -> None:
        if padded.shape != self.shape(heads) or "float32" not in str(padded.dtype):
            raise InvalidArgumentError(
                f"lse has type {padded.dtype} and shape {list(padded.shape)}; expected float32 "
                f"and {list(self.shape(heads))}"
            )

    def read(self, padded: Any) -> Any:
        return padded[self._sequences, :, self._columns]

    def write(self, rows: Any, padded: Any) -> None:
        padded[...] = -math.inf
        padded[self._sequences, :, self._columns] = rows
