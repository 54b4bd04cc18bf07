"""Which tokens each of several producers holds."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar, cast

import numpy as np

from ringfold import _arrays, _options
from ringfold._errors import InvalidArgumentError
from ringfold._options import Order, Ranges

A = TypeVar("A")


def cut(tokens: int, producer: int, producers: int, order: Order) -> Ranges:
    if _options.integer("producers", producers, bits=32) < 1:
        raise _options.invalid("producers", producers, "1 or more")
    if not 0 <= _options.integer("producer", producer) < producers:
        raise _options.invalid("producer", producer, f"0 to {producers - 1}")
    if order == "contiguous":
        count, own = producers, [producer]
    elif order == "zigzag":
        count, own = 2 * producers, [producer, 2 * producers - 1 - producer]
    else:
        raise _options.invalid("order", order, "contiguous or zigzag")
    return [(tokens * i // count, tokens * (i + 1) // count) for i in own]


@dataclass(frozen=True)
class Share:
    """One producer's part in requests that several processes make together.

    As with a collective operation, all must make the same calls in the same order: the nth call
    with this object meets the nth of each other producer. After an error, make new ones.
    """

    name: str
    """The same for all the producers, and different from that of any others with their token."""
    producer: int
    producers: int
    _: KW_ONLY
    order: Order = "contiguous"
    """How `shard` dealt the tokens."""
    tokens: int | None = None
    """The whole length of q. It is needed unless all the producers hold equally many."""
    kv_tokens: int | None = None
    """The whole length of k and v. By default `tokens`."""
    ranges: Ranges | None = None
    """Instead of `order`: the pairs (first, past the last) that it holds, in its tensors' order."""
    kv_ranges: Ranges | None = None
    """The same for k and v. By default `ranges`."""
    _calls: int = field(default=0, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise _options.invalid("name", self.name, "a string that is not empty")
        cut(0, self.producer, self.producers, self.order)


def next_call(share: Share) -> dict[str, object]:
    """The fields of a Direct."""
    name = f"{share.name}#{share._calls}"
    object.__setattr__(share, "_calls", share._calls + 1)
    return {"share": name, "producer": int(share.producer), "producers": int(share.producers)}


def held(share: Share, name: str, length: int, is_key: bool) -> tuple[int, Ranges]:
    """For a producer's tensor of some length: the whole length, and the ranges that it holds."""
    tokens = share.kv_tokens if is_key and share.kv_tokens is not None else share.tokens
    ranges = share.kv_ranges if is_key and share.kv_ranges is not None else share.ranges
    tokens = length * share.producers if tokens is None else _options.integer("tokens", tokens)
    if ranges is None:
        ranges = cut(tokens, share.producer, share.producers, share.order)
    pairs = [_options.integers("a range", pair) for pair in ranges]
    bounds = [0, *itertools.chain(*sorted(pairs)), tokens]
    if any(len(pair) != 2 for pair in pairs) or bounds != sorted(bounds):
        raise _options.invalid("ranges", ranges, f"pairs that lie apart, from 0 to {tokens}")
    if (count := sum(end - first for first, end in pairs)) != length:
        raise InvalidArgumentError(
            f"{name} has {length} tokens; expected the {count} of {tokens} that producer "
            f"{share.producer} holds"
        )
    return tokens, [(first, end) for first, end in pairs]


def _length(x: Any, axis: int) -> int:
    if not hasattr(x, "ndim"):
        raise _options.invalid("the tensor", type(x), "a NumPy array or a PyTorch tensor")
    if not -x.ndim <= _options.integer("axis", axis) < x.ndim:
        raise _options.invalid("axis", axis, f"an axis of shape {list(x.shape)}")
    return int(x.shape[axis])


def _gather(pieces: Sequence[tuple[Any, int, int]], axis: int) -> Any:
    views = [x[(*[slice(None)] * (axis % x.ndim), slice(first, end))] for x, first, end in pieces]
    if len(views) == 1:
        return views[0]
    if _arrays.is_tensor(views[0]):
        import torch

        return torch.cat(views, axis)
    return np.concatenate(views, axis)


def shard(x: A, producer: int, producers: int, *, axis: int, order: Order = "contiguous") -> A:
    """A producer's tokens of an array or tensor, whose axis of tokens is `axis`.

    "contiguous" cuts `producers` pieces, as equal as can be. "zigzag" cuts twice as many, and gives
    producer i the ith from each end, which evens out causal work.
    """
    ranges = cut(_length(x, axis), producer, producers, order)
    return cast(A, _gather([(x, first, end) for first, end in ranges], axis))


def unshard(parts: Sequence[A], *, axis: int, order: Order = "contiguous") -> A:
    """The whole, from every producer's `shard` in turn."""
    if not (lengths := [_length(part, axis) for part in parts]):
        raise InvalidArgumentError("parts is empty; expected one for each producer")
    pieces = {}
    for producer, part in enumerate(parts):
        at = 0
        for first, end in cut(sum(lengths), producer, len(parts), order):
            pieces[first, end] = part, at, at + end - first
            at += end - first
        if at != lengths[producer]:
            raise InvalidArgumentError(
                f"parts[{producer}] has {lengths[producer]} tokens; expected {at} of the "
                f"{sum(lengths)}, in {order} order"
            )
    return cast(A, _gather([pieces[bounds] for bounds in sorted(pieces)], axis))
