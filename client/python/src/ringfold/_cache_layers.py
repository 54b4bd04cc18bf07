"""Transformers' cache layers, with their keys and values in contexts.

A model hands its cache the new keys and values, and its attention function the query, in two calls.
The first only notes them, so that the second can append and attend in one step.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Self, Unpack, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import cache_utils

from ringfold._cache_plans import NO_TOKENS, Plan, Tokens
from ringfold._cache_rows import Rows, Store
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._options import CallOptions, ContextOptions

# Earlier versions of Transformers lack some of these classes.
_RECURRENT: Any = getattr(cache_utils, "LinearAttentionLayer", ())
_COMPRESSED: Any = getattr(cache_utils, "DynamicCompressedLayer", None)
PLAIN_LAYERS = {
    getattr(cache_utils, name, None)
    for name in (
        "DynamicLayer",
        "DynamicCompressedLayer",
        "DynamicSlidingWindowLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
    )
}


def warn_of_local_keys(cause: str) -> None:
    warnings.warn(
        f"{cause}, which a context cannot serve, so the ContextCache keeps the keys and values of "
        "such layers in this process",
        stacklevel=2,
    )


class Update:
    """The keys and values, [B,H,new tokens,D], that a model has just given a layer."""

    __slots__ = ("__weakref__", "_local", "before", "k", "layer", "v")

    def __init__(self, layer: "Layer", k: Tensor, v: Tensor) -> None:
        self.layer, self.k, self.v, self.before = layer, k, v, layer.tokens
        self._local: tuple[Tensor, Tensor] | None = None

    def is_local(self) -> bool:
        return self._local is not None

    def local(self, cause: str) -> tuple[Tensor, Tensor]:
        """What Transformers' own layer returns. The layer is one of those from now on."""
        if self._local is None:
            self.layer.hand_back(cause)
            self._local = self.layer.update(self.k, self.v)
        return self._local


class Resident(Tensor):
    """Stands for all the keys, or values, that a layer shows: [B,H,tokens,D]."""

    source: Update
    is_value: bool
    expander: Any = None
    """The attention module that has expanded the update's latents into this, if any."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, source: Update, is_value: bool, shape: tuple[int, ...]) -> Self:
        like = source.k
        resident = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        resident.source, resident.is_value = source, is_value
        return resident

    def local(self, cause: str) -> Tensor:
        pair = self.source.local(cause)
        return (pair if self.expander is None else self.expander.expand_kv(*pair))[self.is_value]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        cause = f"the model applies {func} to cached keys or values"
        args, kwargs = tree_map(
            lambda x: x.local(cause) if isinstance(x, Resident) else x, (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Resident(shape={list(self.shape)})"


class Layer(cache_utils.CacheLayerMixin):
    """Mixed into a layer of Transformers, whose recurrent state stays as it is."""

    supports_early_init = False
    own_class: Any

    rows: Rows
    tokens: Tokens
    window: int | None
    """In tokens, with the query's own."""
    surplus: tuple[weakref.ref[Update], Tensor] | None = None
    """A long update that the contexts still hold whole, and keys like theirs."""
    is_initialized: bool
    _may_hand_back: bool
    _like: tuple[Tensor, Tensor]  # Keys and values of no tokens.
    _keep: int | None  # The contexts' `keep_tokens`.
    _evictable: list[int]  # For each row, how many of its first tokens may be gone.
    _spare: int | None  # How many tokens a crop may remove beyond those of the last step.

    @staticmethod
    def take_over(own: Any, store: Store, may_hand_back: bool) -> "Layer":
        """Changes an empty layer in place."""
        own.__class__ = _mixed(own.__class__)
        layer = cast(Layer, own)
        layer.rows, layer.tokens, layer._may_hand_back = Rows(store), NO_TOKENS, may_hand_back
        layer.window, layer._keep, layer._spare = getattr(own, "sliding_window", None), None, 0
        return layer

    def hand_back(self, cause: str) -> None:
        """Makes this a layer of Transformers again, which it can be only while it is empty."""
        if not self._may_hand_back:
            raise UnsupportedError(
                f"{cause}, which a context cannot serve. A ContextCache needs a model with "
                'attn_implementation="ringfold"'
            )
        if self.tokens.length:
            raise UnsupportedError(
                f"{cause}, which a context cannot serve, and the layer's earlier tokens are in "
                "contexts: use Transformers' own cache"
            )
        warn_of_local_keys(cause)
        self.rows.drop()
        self.is_initialized, self.__class__ = False, self.own_class

    def update(
        self, key_states: Tensor, value_states: Tensor, *arguments: Any, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        source = Update(self, key_states, value_states)
        if key_states.ndim != 4 or value_states.ndim != 4:
            return source.local("the model caches keys that are not [batch, heads, tokens, dim]")
        batch, heads, added, dim = key_states.shape
        shown = self.get_mask_sizes(added)[0]
        return (
            Resident.of(source, False, (batch, heads, shown, dim)),
            Resident.of(source, True, (batch, heads, shown, value_states.shape[3])),
        )

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        """Cross-attention reads these after its first step."""
        return self.update(*self._like)[0] if self.tokens.length else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self.update(*self._like)[1] if self.tokens.length else None

    def start(self, update: Update, k: Tensor, **options: Unpack[ContextOptions]) -> None:
        """Makes the contexts, for keys that are stored as `k`."""
        # One more than a step needs, since later layers may attend to these keys again.
        window, spare = self.window, self._spare
        self._keep = None if window is None or spare is None else window + spare
        self.rows.create(k, options | {"keep_tokens": self._keep})
        self._like = update.k[:, :, :0].clone(), update.v[:, :, :0].clone()
        self._evictable, self.is_initialized = [0] * len(k), True

    def advance(self, plan: Plan, update: Update, k: Tensor) -> None:
        """Notes that the contexts have the update, which they store as `k`."""
        self.tokens = plan.after
        if self._keep is None:
            return
        self._note_step(plan.before)
        is_long = k.shape[2] > self._keep and not getattr(self, "record_past", False)
        self.surplus = (weakref.ref(update), k[:, :, :0].clone()) if is_long else None

    def evict(self) -> None:
        if self.surplus is not None:
            (_, like), self.surplus = self.surplus, None
            self._note_step(self.tokens)
            self.rows.evict(like)

    def _note_step(self, before: Tokens) -> None:
        if self._keep is not None and before.length > self._keep:
            counts = zip(self._evictable, before.counts(), strict=True)
            self._evictable = [max(gone, count - self._keep) for gone, count in counts]

    def evicts(self) -> bool:
        return self._keep is not None

    def get_seq_length(self) -> int:
        return self.tokens.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self.first_key(self.tokens.length)
        return self.tokens.length + query_length - first, first

    def first_key(self, length: int) -> int:
        """The first that the layer shows to new tokens after so many."""
        return 0 if self.window is None else max(length - self.window + 1, 0)

    def activate_past_recording(self, **keywords: Any) -> None:
        """Without a bound on the tokens that will be taken back, new contexts keep all."""
        self._spare = keywords.get("recurrent_states_to_keep")
        if hasattr(self.own_class, "activate_past_recording"):
            self.own_class.activate_past_recording(self, **keywords)

    def cropped(self, tokens_to_remove: int) -> Tokens:
        """A negative number of tokens to remove. Earlier versions give a positive one to keep."""
        length = len(range(self.tokens.length)[: tokens_to_remove or None])
        if length and self._keep is not None:
            unseen = zip(
                self.tokens.counts(0, self.first_key(length)), self._evictable, strict=True
            )
            if any(count < gone for count, gone in unseen):
                raise InvalidArgumentError(
                    f"a crop to {length} of {self.tokens.length} tokens needs keys that a sliding "
                    "window has evicted; call activate_past_recording() before the first step"
                )
        return self.tokens.first(length)

    def crop(self, tokens_to_remove: int) -> None:
        tokens = self.cropped(tokens_to_remove)
        if isinstance(self, _RECURRENT):
            _RECURRENT.crop(self, tokens_to_remove)
        if tokens.length < self.tokens.length:
            self.rows.truncate(self.tokens.counts(0, tokens.length))
            self.tokens = tokens

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if isinstance(self, _RECURRENT):
            _RECURRENT.reorder_cache(self, beam_idx)
        if self.tokens.length:
            rows = beam_idx.tolist()
            self.rows.select(rows)
            self.tokens = self.tokens.rows(rows)
            self._evictable = [self._evictable[row] for row in rows]
            self._like = self._like[0][rows], self._like[1][rows]

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = indices.nonzero()[:, 0] if indices.dtype == torch.bool else indices
        Layer.reorder_cache(self, rows)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(self.tokens.batch, device="cpu").repeat_interleave(repeats)
        Layer.reorder_cache(self, rows)

    def reset(self, **options: Unpack[CallOptions]) -> None:
        if isinstance(self, _RECURRENT):
            _RECURRENT.reset(self)
        self.tokens, self.is_initialized, self.surplus = NO_TOKENS, False, None
        self.rows.drop(**options)


@functools.cache
def _mixed(own: type) -> type:
    # A sparse layer keeps its indexer's state, and passes the rest of each method on to its base.
    bases = (own, _mixed(cache_utils.DynamicLayer)) if own is _COMPRESSED else (Layer, own)
    return type(f"Context{own.__name__.removeprefix('Dynamic')}", bases, {"own_class": own})
