"""Attention that a model writes out itself, as BLOOM and MPT do, on a layer of a ContextCache.

Such a model multiplies its queries by the cached keys, scales and masks the scores, takes their
softmax, and multiplies that by the values. Here none of those tensors has data. Each only notes
what has been done, and the last product is one step on the contexts. Any other operation replays
the notes on keys in the process, which a layer can have only while it is empty.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ringfold import _cache_attention, _cache_dense
from ringfold._cache_layers import Resident
from ringfold._cache_plans import NotServedError
from ringfold._options import StepOptions


@dataclass(frozen=True)
class _Notes:
    stage: Literal["keys", "transposed keys", "values", "scores", "weights"]
    resident: Resident  # The values at their stage, and otherwise the keys.
    query: Tensor | None = None
    scale: float = 1.0
    hidden: tuple[Tensor, ...] = ()
    """Each is true where a key is masked. These and the biases broadcast to [B,H,queries,keys]."""
    biases: tuple[Tensor, ...] = ()
    trail: list[weakref.ref["Traced"]] = field(default_factory=list)
    """All that have been made from `resident`, which share this list."""


class Traced(Tensor):
    """Its shape is [B,H,m,n] or [B*H,m,n]."""

    notes: _Notes
    replay: Callable[[str], Tensor]
    """Computes it in the process. It is given the cause."""
    _value: Tensor | None = None

    @classmethod
    def of(cls, resident: Resident) -> "Traced":
        notes = _Notes("values" if resident.is_value else "keys", resident)
        traced = cls.make(notes, resident.shape, resident.dtype)
        traced.replay = resident.local
        return traced

    @classmethod
    def make(cls, notes: _Notes, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        traced = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=notes.resident.device
        )
        traced.notes = notes
        return traced

    def then(self, shape: tuple[int, ...] = (), dtype: Any = None, **changes: Any) -> "Traced":
        return Traced.make(replace(self.notes, **changes), shape or self.shape, dtype or self.dtype)

    def value(self, cause: str) -> Tensor:
        if self._value is None:
            self._value = self.replay(cause)
        return self._value

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("size", "dim") or getattr(func, "__self__", None) in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)

        notes = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Traced)).notes
        source, cause = notes.resident.source, f"the model calls {name}() on its {notes.stage}"
        result = None
        if (rule := _RULES.get(name)) is not None and not source.is_local():
            try:
                result = rule(*args, **kwargs)
            except NotServedError as error:
                cause = f"the model's attention {error}"
        if result is None:
            for made in notes.trail:  # First, since `func` may change what they are made from.
                if (earlier := made()) is not None:
                    earlier.value(cause)
            return _replay(func, (args, kwargs), cause)
        if isinstance(result, Traced):
            given = args, kwargs
            if not source.before.length:  # Otherwise the replay is refused.
                given = tree_map(lambda x: x.clone() if _is_plain(x) else x, given)
            result.replay = functools.partial(_replay, func, given)
            notes.trail.append(weakref.ref(result))
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any) -> Any:
        return NotImplemented  # A tensor without data must have this, but nothing reaches it.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.notes.stage}, shape={list(self.shape)})"


_DESCRIPTIONS = Tensor.shape, Tensor.ndim, Tensor.dtype, Tensor.device


def _replay(func: Callable[..., Any], given: tuple[Any, Any], cause: str) -> Any:
    args, kwargs = tree_map(lambda x: x.value(cause) if isinstance(x, Traced) else x, given)
    return func(*args, **kwargs)


# The rules take their function's arguments, and give None for a use that they do not know.


def _is(x: object, *stages: str) -> bool:
    return isinstance(x, Traced) and x.notes.stage in stages


def _is_plain(x: object) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, Traced)


def _reshape(x: Traced, *shape: Any, **others: Any) -> Tensor | None:
    if others or any(isinstance(size, torch.dtype) for size in shape):
        return None
    new, rows = (
        torch.empty(x.shape, device="meta").reshape(*shape).shape,
        x.notes.resident.shape[:2],
    )
    fits = new[-2:] == x.shape[-2:] and new[:-2] in (rows, (rows.numel(),))
    return x.then(new) if fits else None


def _transpose(x: Traced, dim0: int, dim1: int) -> Tensor | None:
    if not _is(x, "keys") or {dim0 % x.ndim, dim1 % x.ndim} != {x.ndim - 2, x.ndim - 1}:
        return None
    return x.then((*x.shape[:-2], x.shape[-1], x.shape[-2]), stage="transposed keys")


def _cast(x: Any, dtype: object = None, *more: Any, **others: Any) -> Tensor | None:
    """Scores and weights are in float32 within the kernels, whatever the model asks for."""
    if more or others or not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        return None
    return x.then(dtype=dtype) if _is(x, "scores", "weights") else None


def _multiply(a: Any, b: Any = None, **others: Any) -> Tensor | None:
    if others or a.shape[:-2] != b.shape[:-2] or a.shape[-1:] != b.shape[-2:-1]:
        return None
    if _is(a, "weights") and _is(b, "values"):
        out = _attend(a.notes, b.notes.resident).transpose(1, 2)
        return out.reshape(*a.shape[:-1], -1).contiguous()
    if not (_is_plain(a) and _is(b, "transposed keys")):
        return None
    query = a.reshape(*b.notes.resident.shape[:2], *a.shape[-2:]).clone()
    scores: Tensor = b.then((*a.shape[:-1], b.shape[-1]), stage="scores", query=query)
    return scores


def _multiply_and_add(
    input: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1, **others: Any
) -> Tensor | None:
    if not (_is_plain(input) and _is_plain(batch1)):
        return None
    scores = _scale(_multiply(batch1, batch2, **others), alpha)
    return _add(scores, input * beta) if beta else scores


def _scale(x: Any, factor: object = None, *, divides: bool = False, **others: Any) -> Tensor | None:
    if others or not _is(x, "scores") or x.notes.hidden or x.notes.biases:
        return None
    if not isinstance(factor, int | float) or (divides and not factor):
        return None
    scaled: Tensor = x.then(scale=x.notes.scale / factor if divides else x.notes.scale * factor)
    return scaled


def _spread(term: Tensor, x: Traced) -> Tensor | None:
    """A term of the scores, with four axes. None if it does not broadcast to them."""
    if term.ndim > x.ndim or torch.broadcast_shapes(term.shape, x.shape) != x.shape:
        return None
    term = term[(None,) * (x.ndim - term.ndim)]
    if x.ndim == 4 or len(term) == 1:
        return term[(None,) * (4 - x.ndim)]
    return term.reshape(*x.notes.resident.shape[:2], *term.shape[1:])


def _add(x: Any, term: Any = None, **others: Any) -> Tensor | None:
    if others or not (_is(x, "scores") and _is_plain(term) and term.is_floating_point()):
        return None
    if (spread := _spread(term, x)) is None:
        return None
    notes, hides = x.notes, _cache_dense.hides(spread)
    biases = () if (hides | (spread == 0)).all() else (spread.masked_fill(hides, 0),)
    hidden = (hides,) if hides.any() else ()
    added: Tensor = x.then(hidden=notes.hidden + hidden, biases=notes.biases + biases)
    return added


def _fill(x: Any, mask: Any, value: object) -> Tensor | None:
    if not (_is(x, "scores") and _is_plain(mask) and isinstance(value, float)):
        return None
    if (spread := _spread(mask, x)) is None or value > _cache_dense.MOST_HIDING:
        return None
    filled: Tensor = x.then(hidden=(*x.notes.hidden, spread.clone()))
    return filled


def _floor(x: Any, least: Any = None, *more: Any, **others: Any) -> Tensor | None:
    """Only one that keeps masked scores from overflowing."""
    if more or others or not (_is(x, "scores") and _is_plain(least) and least.ndim == 0):
        return None
    return x.then() if _cache_dense.hides(least) else None


def _softmax(x: Any, dim: int | None = None, dtype: Any = None, **others: Any) -> Tensor | None:
    if others.keys() - {"_stacklevel"} or not _is(x, "scores") or dim not in (-1, x.ndim - 1):
        return None
    weights: Tensor = x.then(dtype=dtype, stage="weights")
    return weights


def _dropout(x: Any, p: float = 0.5, training: bool = True, **others: Any) -> Tensor | None:
    return None if p and others.get("train", training) else x.then()


_RULES: dict[str, Callable[..., Tensor | None]] = {
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("matmul", "bmm"), _multiply),
    **dict.fromkeys(("max", "maximum"), _floor),
    "transpose": _transpose,
    "to": _cast,
    "float": lambda x, **others: _cast(x, torch.float32, **others),
    "baddbmm": _multiply_and_add,
    "mul": _scale,
    "div": functools.partial(_scale, divides=True),
    "add": _add,
    "masked_fill": _fill,
    "softmax": _softmax,
    "dropout": _dropout,
}


def _attend(notes: _Notes, values: Resident) -> Tensor:
    """Gives [B,S,H,D]."""
    query, keys = notes.query, notes.resident
    assert query is not None
    shape = *query.shape[:3], keys.shape[2]
    visibility = _cache_dense.visibility(notes.hidden, shape)
    scores: StepOptions = {"scale": notes.scale}
    if notes.biases:
        scores["alibi_slopes"] = _cache_dense.slopes(notes.biases, visibility, shape)
    return _cache_attention.attend((query, keys, values), shape, visibility, {}, None, scores)
