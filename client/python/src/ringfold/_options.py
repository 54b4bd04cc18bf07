"""The keywords of calls, and the fields of the API's messages that they become."""

import difflib
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, cast, get_args

from ringfold import _arrays, _schema
from ringfold._errors import InvalidArgumentError

if TYPE_CHECKING:
    from ringfold._shares import Share

Strategy: TypeAlias = Literal["auto", "ring", "zigzag", "ulysses", "hybrid", "allgather", "heads"]
Path: TypeAlias = Literal["auto", "routed", "direct", "shared", "device"]
_PATHS = get_args(Path)
Phase: TypeAlias = Literal["upload", "compute", "download"]
Order: TypeAlias = Literal["contiguous", "zigzag"]
Ranges: TypeAlias = Sequence[tuple[int, int]]
# A NumPy array, a PyTorch tensor or a list. To name them would make type checkers need PyTorch.
TensorLike: TypeAlias = Any


class CallOptions(TypedDict, total=False):
    """The keywords of every call. Here and below, None means the default."""

    timeout: float | None
    """Seconds for all attempts together. By default the client's; `math.inf` lifts that."""
    retries: int | None
    """Further attempts while the server is unavailable. By default the client's."""


class _LabelOptions(CallOptions, total=False):
    label: str | None
    """What the server's status, log and traces know the call by. By default the client's."""


class _ResultOptions(_LabelOptions, total=False):
    lse_layout: Literal["bhs", "bsh", "padded"] | None
    lse_base: Literal["e", "2", 2] | None
    out_dtype: Any
    """A name, or NumPy's or PyTorch's type. float32 keeps out unrounded for a later merge."""
    timeline: bool | None
    """Fill the summary's timeline."""
    progress: Callable[[Phase, float], object] | None
    """Called, from any thread, with a phase and the fraction of it that is done."""


class _LayoutOptions(_ResultOptions, total=False):
    layout: Literal["bshd", "bhsd"] | None
    """The axes of q, k, v and out. "bhsd" is PyTorch's order, with heads before tokens."""


class PathOptions(_LabelOptions, total=False):
    """The keywords of `Context.append`, and of every call that moves tokens."""

    path: Path | None
    """How the large tensors reach the workers and return. By default the client's."""
    share: "Share | None"
    """For a request of several producers: which of its tokens these tensors hold."""


class _StepTensors(TypedDict, total=False):
    alibi_slopes: TensorLike
    """[Hq], or a row for each sequence."""
    sinks: TensorLike
    """[Hq]: one more logit for each head, whose value is zero."""
    key_indices: TensorLike
    """[B,Sq,K] or [Tq,K]: the keys of its sequence that each query sees. -1 is none."""


class AttentionTensors(_StepTensors, total=False):
    cu_seqlens_q: TensorLike
    """[N+1]: the boundaries of packed sequences."""
    cu_seqlens_k: TensorLike
    """[N+1]: by default `cu_seqlens_q`."""
    position_ids: TensorLike
    """[B,S] or [1,S]: a document starts wherever an id is not the last plus 1."""
    kv_valid_length: TensorLike
    """[B] or [N]: keys from this index on are padding."""
    key_mask: TensorLike
    """[B,Sk] or [Tk]: zero marks padding."""
    attention_mask: TensorLike
    """Another name for `key_mask`."""
    attn_mask: TensorLike
    """Broadcasts to [B,Hq,Sq,Sk]. Bool: true is visible. Floating: added to the score."""
    block_mask: TensorLike
    """Broadcasts to [B,Hq,Sq/Bq,Sk/Bk], rounded up. Bool: true marks a visible block."""
    block_patterns: TensorLike
    """Bool [P,Bq,Bk]. `block_mask` then holds 0 (hidden), 1 (visible) or 2 + a pattern's index."""


_TENSORS = frozenset({*AttentionTensors.__annotations__, "tree_mask"})
# The tensors whose contents shape a plan.
SMALL_TENSORS = _TENSORS - {"attn_mask"}


class _ScoreOptions(_StepTensors, PathOptions, _ResultOptions, total=False):
    causal: bool | None
    window: tuple[int, int] | None
    """How many keys a query sees to the left and right of the diagonal. -1 is unbounded."""
    diagonal: Literal["bottom-right", "top-left", "valid-end"] | int | None
    scale: float | None
    """By default 1/sqrt(D)."""
    softcap: float | None


class StepOptions(_ScoreOptions, total=False):
    """The keywords of `Client.step`, `Context.attend` and `Context.extend`."""

    travel: Literal["auto", "queries", "keys"] | None
    """What crosses between the workers. By default, whichever is predicted to be faster."""
    tree_mask: TensorLike
    """Bool [Tq,T]: which of the T tokens appended to its context each query may see."""


class AttentionOptions(AttentionTensors, _ScoreOptions, _LayoutOptions, total=False):
    """The keywords of `Client.attention` and `Client.backward`."""

    block_size: tuple[int, int] | None
    """The queries and the keys in a block of `block_mask`."""
    dropout: float | None
    """The probability that a weight is dropped, after lse is taken."""
    seed: int | None
    """From 0, the default, to 2**64 - 1. It decides which weights are dropped."""
    strategy: Strategy | None
    ulysses_degree: int | None
    """The size of a team, for the strategy "hybrid"."""


class RankOptions(AttentionOptions, total=False):
    """The keywords of an `Engine` or a `Producer`. The further ones say which tokens it holds."""

    order: Order | None
    """By default its own. "contiguous" takes any lengths, and "zigzag" those of `shard`."""
    ranges: Ranges | None
    """Instead of `order`: the pairs (first, past the last) that it holds, in rising order."""
    kv_ranges: Ranges | None
    """The same for k and v. By default `ranges`."""


class MergeOptions(_LayoutOptions, total=False):
    """The keywords of `Client.merge`."""

    cu_seqlens_q: TensorLike
    """The boundaries of the whole result, for `lse_layout="padded"`."""
    row_offsets: Sequence[int] | None
    """For parts that cover only some rows: the row at which each begins."""
    rows: int | None
    """The result's rows. By default, as far as the parts reach."""


class ContextOptions(CallOptions, total=False):
    """The further keywords of `Client.context`."""

    value_dim: int | None
    """By default `head_dim`."""
    page_tokens: int | None
    """Memory is taken, and dealt to the workers in turn, in pages of this many tokens."""
    latent: bool | None
    """V is the first `value_dim` elements of K, and is stored once. Steps then take no `v`."""
    storage: Literal["float8_e4m3"] | None
    """K and V are kept in 8 bits, with scales. Calls still take and give `dtype`."""
    keep_tokens: int | None
    """Only so many tokens before a step need be kept. A call that would see others is refused."""
    ttl_seconds: float | None
    """It expires once no call has used it for this long. By default the server's limit."""
    beside: Any
    """A context on whose replica to make it. Only contexts of one replica can share a step."""


def invalid(name: str, value: object, expected: str) -> InvalidArgumentError:
    try:
        shown = f"{value!r:.100}"
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        shown = "too long to show"
    return InvalidArgumentError(f"{name} is {shown}; expected {expected}")


def _scalar(value: Any) -> object:
    """Python's own number in place of NumPy's or PyTorch's."""
    if getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False):
        return value.item()
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(plain := _scalar(value), int) or plain not in (0, 1):
        raise invalid(name, value, "True or False")
    return bool(plain)


def integer(name: str, value: object, bits: int = 64) -> int:
    plain, limit = _scalar(value), 2 ** (bits - 1)
    if isinstance(plain, bool) or not isinstance(plain, int) or not -limit <= plain < limit:
        raise invalid(name, value, f"a {bits}-bit integer")
    return plain


def number(name: str, value: object) -> float:
    if isinstance(plain := _scalar(value), bool) or not isinstance(plain, numbers.Real):
        raise invalid(name, value, "a number")
    try:
        return float(plain)
    except OverflowError:
        raise invalid(name, value, "a number that fits in a float") from None


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid(name, value, "a string")
    return value.encode(errors="backslashreplace").decode()  # Protobuf takes only valid UTF-8.


def integers(name: str, value: object) -> list[int]:
    if not isinstance(value, Iterable) or getattr(value, "ndim", 1) != 1:
        raise invalid(name, value, "a sequence of integers")
    return [integer(f"{name}[{i}]", item) for i, item in enumerate(value)]


def _choice(name: str, value: object, choices: Mapping[str, int]) -> int:
    if not isinstance(value, str) or value not in choices:
        raise invalid(name, value, f"one of {', '.join(choices)}")
    return choices[value]


def path(value: Any) -> Path:
    if not isinstance(value, str) or value not in _PATHS:
        raise invalid("path", value, f"one of {', '.join(_PATHS)}")
    return cast(Path, value)


def progress(value: Any) -> Any:
    if value is not None and not callable(value):
        raise invalid("progress", value, "a function")
    return value


def travel(value: object) -> int:
    return 0 if value is None else _choice("travel", value, {"auto": 0, **_schema.enum("Travel")})


def _seed(name: str, value: object) -> int:
    if isinstance(plain := _scalar(value), bool) or not isinstance(plain, int) or plain >> 64:
        raise invalid(name, value, "an integer from 0 to 2**64 - 1")
    return plain


def _window(name: str, value: object) -> dict[str, object]:
    if len(sides := integers(name, value)) != 2:
        raise invalid(name, value, "(left, right)")
    return {"window": {"left": sides[0], "right": sides[1]}}


def _block_size(name: str, value: object) -> dict[str, object]:
    if len(sides := integers(name, value)) != 2:
        raise invalid(name, value, "(queries, keys)")
    return {name: {"queries": sides[0], "keys": sides[1]}}


def _diagonal(name: str, value: object) -> dict[str, object]:
    if isinstance(value, str):
        return {"alignment": _choice(name, value, _schema.enum("Alignment"))}
    return {"diagonal_offset": integer(name, value)}


def _lse_base(name: str, value: object) -> int:
    bases = _schema.enum("LseBase")
    return _choice(name, str(value), {"e": bases["e"], "2": bases["two"]})


def _storage(name: str, value: object) -> int:
    choices = _schema.enum("Storage").items()
    return _choice(name, value, {spelt.replace("-", "_"): number for spelt, number in choices})


def dtype(name: str, value: object) -> int:
    try:
        return _choice(name, _arrays.dtype_name(value), _schema.enum("DataType"))
    except TypeError:
        raise invalid(name, value, "a type") from None


# For each keyword, its fields of an options message.
_FIELDS: dict[str, Callable[[str, object], dict[str, object]]] = {
    "causal": lambda n, v: {n: flag(n, v)},
    "window": _window,
    "diagonal": _diagonal,
    "block_size": _block_size,
    "scale": lambda n, v: {n: number(n, v)},
    "softcap": lambda n, v: {n: number(n, v)},
    "dropout": lambda n, v: {n: number(n, v)},
    "seed": lambda n, v: {n: _seed(n, v)},
    "strategy": lambda n, v: {n: _choice(n, v, {"auto": 0, **_schema.enum("Strategy")})},
    "ulysses_degree": lambda n, v: {n: integer(n, v, bits=32)},
    "row_offsets": lambda n, v: {n: integers(n, v)},
    "rows": lambda n, v: {n: integer(n, v)},
    "value_dim": lambda n, v: {n: integer(n, v)},
    "page_tokens": lambda n, v: {n: integer(n, v)},
    "latent": lambda n, v: {n: flag(n, v)},
    "storage": lambda n, v: {n: _storage(n, v)},
    "keep_tokens": lambda n, v: {n: integer(n, v)},
    "ttl_seconds": lambda n, v: {n: number(n, v)},
    "layout": lambda n, v: {"format": {n: _choice(n, v, _schema.enum("Layout"))}},
    "lse_layout": lambda n, v: {"format": {n: _choice(n, v, _schema.enum("LseLayout"))}},
    "lse_base": lambda n, v: {"format": {n: _lse_base(n, v)}},
    "out_dtype": lambda n, v: {"format": {n: dtype(n, v)}},
    "label": lambda n, v: {"reporting": {n: text(n, v)}},
    "timeline": lambda n, v: {"reporting": {n: flag(n, v)}},
    "progress": lambda n, v: {"reporting": {n: True}},
}


_PLAIN = bool, float, str, type(None)


def check_names(given: Iterable[str], keywords: type) -> None:
    """Refuses a name that is not a key of the TypedDict `keywords`: it may be a misspelt mask."""
    known = keywords.__annotations__
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"expected {', '.join(known)}"
            raise TypeError(f"unknown keyword {name!r}; {hint}")


def fill(message: Any, given: Mapping[str, object]) -> None:
    """Sets an options message from the keywords that belong in it. The server checks the rest."""
    for name, value in given.items():
        if value is not None and name in _FIELDS:
            message.MergeFrom(type(message)(**_FIELDS[name](name, value)))


def plain_key(given: Mapping[str, object]) -> str | None:
    """All that `fill` would take of the keywords, unless some are more than plain values."""
    taken = [pair for pair in given.items() if pair[0] in _FIELDS]
    for _, value in taken:
        parts = value if type(value) is tuple or type(value) is list else (value,)
        if not all(type(x) in _PLAIN or (type(x) is int and abs(x) < 2**64) for x in parts):
            return None
    return repr(taken)


def tensors(given: Mapping[str, object]) -> dict[str, object]:
    """The keywords that are tensors."""
    return {name: x for name, x in given.items() if name in _TENSORS and x is not None}
