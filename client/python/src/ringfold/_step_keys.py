"""Which keys the queries of an engine's step see."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ringfold import _arrays
from ringfold._errors import InvalidArgumentError
from ringfold._settings import Settings

# For each context: its length before the step, the tokens appended, and the queries.
Parts = Sequence[tuple[int, int, int]]


def diagonal(settings: Settings, keys: int, queries: int) -> int:
    if isinstance(settings.diagonal, int):
        return settings.diagonal
    return 0 if settings.diagonal == "top-left" else keys - queries


def sorted_indices(value: object, parts: Parts) -> NDArray[np.int32]:
    """A step's `key_indices`, checked, as the kernels take them."""
    given = _arrays.to_numpy("key_indices", value)
    total = sum(queries for _, _, queries in parts)
    if given.dtype.kind not in "iu" or given.ndim != 2 or len(given) != total:
        raise InvalidArgumentError(
            f"'key_indices' is {given.dtype.name}{list(given.shape)}; expected an integer type and "
            f"the shape [{total},K]: K keys for each query"
        )
    rows, first = np.sort(given) if given.shape[1] else np.full((total, 1), -1), 0
    for sequence, (length, appended, queries) in enumerate(parts):
        own, keys = rows[first : (first := first + queries)], length + appended
        for wrong, cause in (
            ((own < -1) | (own >= keys), f"; expected one of its {keys} keys, or -1 for none"),
            ((own[:, :-1] == own[:, 1:]) & (own[:, 1:] >= 0), " twice"),
        ):
            if wrong.any():
                query, place = np.argwhere(wrong)[0]
                raise InvalidArgumentError(
                    f"'key_indices' holds {own[query, place]} for query {query} of sequence "
                    f"{sequence}{cause}"
                )
    return np.ascontiguousarray(rows, np.int32)


def pairs(settings: Settings, parts: Parts, indices: NDArray[np.int32] | None) -> float:
    """How many are visible, for one head."""
    left, right = (math.inf if side < 0 else side for side in settings.window)
    count, first = 0.0, 0
    for length, appended, queries in parts:
        keys = length + appended
        centres = np.arange(queries) + float(diagonal(settings, keys, queries))
        begins = np.maximum(centres - left, 0)
        ends = np.minimum(centres + (0 if settings.causal else right) + 1, keys)
        if indices is None:
            count += float(np.maximum(ends - begins, 0).sum())
        else:
            own = indices[first : (first := first + queries)]
            count += float(((begins[:, None] <= own) & (own < ends[:, None])).sum())
    return count
