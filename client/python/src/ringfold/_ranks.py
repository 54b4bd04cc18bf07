"""Processes that attend together, each with its own tokens, and how they agree on a call."""

import abc
import contextlib
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, Unpack

from ringfold import _arrays, _errors, _options, _shares
from ringfold._client import Client
from ringfold._errors import InvalidArgumentError, RingfoldError, UnsupportedError
from ringfold._options import MergeOptions, Order, Ranges, RankOptions
from ringfold._replies import Gradients, Result
from ringfold._settings import Settings
from ringfold._tokens import Holding

A = TypeVar("A")
# What every rank must say alike, and what it says of itself. JSON can hold both.
Statement: TypeAlias = tuple[dict[str, str], Any]


class Sharding(NamedTuple):
    """The tokens of each rank."""

    queries: tuple[Ranges, ...] = ()
    keys: tuple[Ranges, ...] = ()


class Rank(abc.ABC):
    """An `Engine` or a `Producer`. As with any collective, all the ranks make the same calls.

    Each gives only its own tokens of q, k and v, and gets their results. Masks, boundaries,
    positions and sinks are whole, and the same on all.
    """

    group: Any
    """The process group of `torch.distributed`, or None."""
    rank: int
    world: int
    order: Order

    def __init__(self, group: Any, order: Order) -> None:
        _shares.cut(0, 0, 1, order)
        self.group, self.rank, self.world, self.order = None, 0, 1, order
        if group is None:
            return
        import torch.distributed as dist
        from torch.distributed.device_mesh import DeviceMesh

        if isinstance(group, DeviceMesh) and group.ndim == 1:
            group = group.get_group()
        if not isinstance(group, dist.ProcessGroup):
            raise _options.invalid(
                "group", group, "a process group that this process is in, or a mesh of one axis"
            )
        self.group, self.rank, self.world = group, dist.get_rank(group), dist.get_world_size(group)

    @abc.abstractmethod
    def attention(self, q: A, k: A, v: A, **options: Unpack[RankOptions]) -> Result[A]:
        """As `Client.attention`, for this rank's tokens."""

    @abc.abstractmethod
    def backward(
        self, q: A, k: A, v: A, out: A, lse: A, dout: A, **options: Unpack[RankOptions]
    ) -> Gradients[A]:
        """As `Client.backward`. The gradient of the sinks is the sum of the ranks' `dsinks`."""

    @abc.abstractmethod
    def merge(self, parts: Iterable[tuple[A, A]], **options: Unpack[MergeOptions]) -> Result[A]:
        """As `Client.merge`. The other ranks take no part."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order. Values are small, and travel as JSON."""
        return self._agree(lambda: ({"the call": "all_gather"}, value))[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abc.abstractmethod
    def _exchange(self, own: bytes) -> Sequence[bytes]:
        """Every rank's bytes, in order."""

    def refuse(self, error: Exception) -> None:
        """In the place of a call that this rank cannot make: the others' call raises the error."""
        self._refuse(error)

    def _refuse(self, error: Exception) -> None:
        with contextlib.suppress(RingfoldError):
            self._exchange(failure(error))

    def _agree(self, state: Callable[[], Statement]) -> tuple[dict[str, str], list[Any]]:
        """The terms, and what each rank says of itself. If one raises or differs, all raise."""
        try:
            message = json.dumps(state())
        except Exception as error:
            self._refuse(error)
            raise
        said = [json.loads(x) for x in self._exchange(message.encode())]
        for rank, (terms, own) in enumerate(said):
            if terms is None:
                raise _errors.from_status(own[0], f"on rank {rank}: {own[1]}")
        first = said[0][0]
        for rank, (terms, _) in enumerate(said):
            if terms != first:
                name = next(x for x in first | terms if first.get(x) != terms.get(x))
                raise InvalidArgumentError(
                    f"the ranks disagree about {name}: it is {first.get(name, 'missing')} on "
                    f"rank 0, and {terms.get(name, 'missing')} on rank {rank}"
                )
        return first, [own for _, own in said]

    def _describe(
        self, settings: Settings, arrays: Mapping[str, Any], options: RankOptions
    ) -> Statement:
        """A call, with this rank's tokens for `sharding`. Small tensors must be NumPy's."""
        if settings.lse_layout == "padded" and self.world > 1:
            raise UnsupportedError("a padded lse has no axis of tokens to share among ranks")
        terms = {"the call": "backward" if "dout" in arrays else "attention"}
        terms |= {name: repr(value) for name, value in settings._asdict().items()}
        holding, lengths = Holding(options, share=None), dict[str, int]()
        for name, x in arrays.items():
            shape = [str(size) for size in x.shape]
            if holding.has_tokens(name):
                axis, side = holding.axis(name, x.shape), "k" if name in "kv" else "q"
                if x.shape[axis] != lengths.setdefault(side, x.shape[axis]):
                    raise InvalidArgumentError(
                        f"{name} has {x.shape[axis]} tokens; expected the {lengths[side]} of {side}"
                    )
                shape[axis] = "tokens"
            terms[name] = f"{_arrays.dtype_name(x.dtype)}[{','.join(shape)}]"
            if name in _options.SMALL_TENSORS:
                terms[name] += f" with checksum {zlib.crc32(_arrays.to_bytes(x)):08x}"
        held = [self._held(name, lengths[name], options) for name in "qk"]
        for name, (how, _) in zip("qk", held, strict=True):
            terms[f"the order of {name}"] = how
        return terms, [own for _, own in held]

    def _held(self, name: str, length: int, options: RankOptions) -> tuple[str, Any]:
        """An order and the length, or "ranges" and those."""
        ranges, order = options.get("ranges"), options.get("order")
        if order is not None and ranges is not None:
            raise InvalidArgumentError("order and ranges are both given; expected at most one")
        if name == "k" and options.get("kv_ranges") is not None:
            ranges = options["kv_ranges"]
        if (share := options.get("share")) is not None:
            is_own = isinstance(share, _shares.Share) and share.producer == self.rank
            if not is_own or share.producers != self.world or (ranges, order) != (None, None):
                raise _options.invalid(
                    "share", share, f"producer {self.rank} of {self.world}, and no order or ranges"
                )
            _, ranges = _shares.held(share, name, length, name == "k")
        if ranges is None:
            _shares.cut(0, 0, 1, order := self.order if order is None else order)
            return order, length
        if not isinstance(ranges, Iterable):
            raise _options.invalid("ranges", ranges, "a sequence of pairs")
        pairs = [_options.integers("a range", pair) for pair in ranges]
        bounds = [0, *itertools.chain(*pairs)]
        if any(len(pair) != 2 for pair in pairs) or bounds != sorted(bounds):
            raise _options.invalid("ranges", ranges, "pairs (first, past the last) in rising order")
        if (count := sum(end - first for first, end in pairs)) != length:
            raise InvalidArgumentError(
                f"{name} has {length} tokens; expected the {count} of its ranges"
            )
        return "ranges", pairs


Attender: TypeAlias = Client | Rank


def failure(error: Exception) -> bytes:
    """What a rank says in the place of a statement."""
    code = error.code if isinstance(error, RingfoldError) else "INVALID_ARGUMENT"
    code = "RESOURCE_EXHAUSTED" if "Memory" in type(error).__name__ else code
    return json.dumps([None, [code, str(error)[:2000]]]).encode()


def sharding(terms: Mapping[str, str], held: Sequence[Any]) -> Sharding:
    """From what `Rank._describe` gave on each rank."""
    return Sharding(
        _shards("q", terms["the order of q"], [own[0] for own in held]),
        _shards("k", terms["the order of k"], [own[1] for own in held]),
    )


def _shards(name: str, how: str, held: Sequence[Any]) -> tuple[Ranges, ...]:
    shards: Sequence[Ranges] = held
    if how == "contiguous":
        shards = [[pair] for pair in itertools.pairwise([0, *itertools.accumulate(held)])]
    elif how == "zigzag":
        shards = [_shares.cut(sum(held), rank, len(held), "zigzag") for rank in range(len(held))]
        if (expected := [sum(end - first for first, end in x) for x in shards]) != held:
            raise InvalidArgumentError(
                f"the ranks hold {held} tokens of {name}; expected {expected}, as ringfold.shard "
                "cuts them in zigzag order"
            )
    shards = tuple(tuple((first, end) for first, end in x if first < end) for x in shards)
    at = 0
    for first, end in sorted(itertools.chain(*shards)):
        if first != at:
            raise InvalidArgumentError(
                f"token {min(first, at)} of {name} is in the ranges of "
                f"{'no rank' if first > at else 'two ranks'}; expected one"
            )
        at = end
    return shards


def gather_objects(group: Any, own: A) -> list[A]:
    """Through the process group."""
    import torch.distributed as dist

    gathered = [own] * dist.get_world_size(group)
    try:
        dist.all_gather_object(gathered, own, group)
    except RuntimeError as error:
        raise _errors.UnavailableError(f"the process group has failed: {error}") from error
    return gathered
