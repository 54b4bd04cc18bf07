"""What a step of contexts means for a client and an engine alike: whose tokens are whose."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ringfold import _arrays, _options
from ringfold._errors import InvalidArgumentError


def tensors(qkv: Iterable[object]) -> dict[str, Any]:
    if not (given := {name: x for name, x in zip("qkv", qkv, strict=True) if x is not None}):
        raise InvalidArgumentError("a step has no tensors; expected q, or k and v, or all three")
    return given


def causal_by_default(options: _options.StepOptions) -> _options.StepOptions:
    return {**options, "causal": True} if options.get("causal") is None else options


def _tokens(shapes: Mapping[str, Sequence[int]], name: str) -> int:
    if len(shape := shapes.get(name, (0, 0, 0))) != 3:
        raise InvalidArgumentError(f"{name} has shape {list(shape)}; expected [tokens, heads, dim]")
    return shape[0]


def _counts(name: str, given: Sequence[int] | None, tokens: int, contexts: int) -> list[int]:
    if given is None and tokens % contexts:
        raise InvalidArgumentError(
            f"{tokens} tokens do not divide among {contexts} contexts; expected {name}="
        )
    counts = [tokens // contexts] * contexts if given is None else _options.integers(name, given)
    if len(counts) != contexts:
        raise _options.invalid(name, given, f"one count for each of {contexts} contexts")
    return counts


def counts(
    shapes: Mapping[str, Sequence[int]],
    contexts: int,
    appended: Sequence[int] | None,
    queries: Sequence[int] | None,
) -> tuple[list[int], list[int]]:
    """The last two, with their defaults."""
    query_tokens, key_tokens = _tokens(shapes, "q"), _tokens(shapes, "k")
    appended = _counts("appended", appended, key_tokens, contexts)
    if queries is None and query_tokens == key_tokens:
        return appended, appended
    return appended, _counts("queries", queries, query_tokens, contexts)


class Draft(NamedTuple):
    """A copy of the tokens that a step with a tree_mask appended to a context."""

    start: int
    k: Any
    v: Any


def _copy(x: Any) -> Any:
    return x.detach().clone() if _arrays.is_tensor(x) else np.array(x)


def drafts(
    given: Mapping[str, Any],
    starts: Sequence[int],
    appended: Sequence[int],
    options: Mapping[str, Any],
) -> Sequence[Draft | None]:
    """One for each context of a step that succeeded."""
    if options.get("tree_mask") is None or options.get("share") is not None or "k" not in given:
        return [None] * len(starts)
    k, v = _copy(given["k"]), _copy(given["v"]) if "v" in given else None
    cuts = itertools.pairwise([0, *itertools.accumulate(appended)])
    return [
        Draft(start, k[first:end], None if v is None else v[first:end])
        for start, (first, end) in zip(starts, cuts, strict=True)
    ]


def accepted(draft: Draft | None, indices: Sequence[int]) -> Draft:
    """The length to truncate to, and what to append then. Tokens that are in place stay."""
    if draft is None:
        raise InvalidArgumentError(
            "there is nothing to accept; expected the context's last change to be a step of this "
            "handle with a tree_mask, and no share"
        )
    chosen = _options.integers("indices", indices)
    if len(set(chosen)) < len(chosen) or not all(0 <= i < len(draft.k) for i in chosen):
        raise _options.invalid(
            "indices", indices, f"different numbers from 0 to {len(draft.k) - 1}"
        )
    kept = next((place for place, i in enumerate(chosen) if i != place), len(chosen))
    k, v = (x[chosen[kept:]] if x is not None and chosen[kept:] else None for x in draft[1:])
    return Draft(draft.start + kept, k, v)
