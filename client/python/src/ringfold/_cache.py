"""A Transformers cache whose keys and values are contexts, and how it meets a model."""

import inspect
import warnings
from typing import Any, Literal, Self, SupportsIndex, Unpack, cast

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    EncoderDecoderCache,
)

from ringfold import _autograd, _cache_latent
from ringfold._cache_inline import Traced
from ringfold._cache_layers import PLAIN_LAYERS, Layer, Resident, warn_of_local_keys
from ringfold._cache_plans import refusal
from ringfold._cache_rows import Store
from ringfold._client import Client
from ringfold._context import leaving
from ringfold._engine import Engine
from ringfold._errors import UnsupportedError
from ringfold._options import CallOptions, ContextOptions

_KEYWORDS = ("cache", "past_key_values", "cache_params")  # The last two are earlier names.


class _Unbound(list[Any]):
    """The layers of a cache that no model has described. Only `update` adds to them."""

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        try:
            return super().__getitem__(index)
        except IndexError:
            raise UnsupportedError(
                f"the model reads layer {index} of a ContextCache that does not know its layers: "
                'it needs attn_implementation="ringfold", and the cache as a keyword'
            ) from None


class ContextCache(Cache):
    """Keeps a model's keys and values in contexts, so that each step sends only the new ones.

    It learns the kinds of its layers from the first model that it is given to. `reset`, the end of
    a `with` block, or its collection frees the contexts. `copy.deepcopy` forks them.
    """

    layers: list[Any]

    def __init__(
        self,
        client: Client | Engine,
        *,
        storage: Literal["float8_e4m3"] | None = None,
        page_tokens: int | None = None,
        ttl_seconds: float | None = None,
    ) -> None:
        """The keywords are those of `Client.context`."""
        is_alone = isinstance(client, Engine) and client.group is None
        if not isinstance(_autograd.blocking(client), Client) and not is_alone:
            raise UnsupportedError(
                "a ContextCache needs a Client, or an Engine without a group, not this "
                f"{type(client).__name__}, which is one rank of a group"
            )
        super().__init__(layers=_Unbound())
        options = {"storage": storage, "page_tokens": page_tokens, "ttl_seconds": ttl_seconds}
        given = {name: value for name, value in options.items() if value is not None}
        self._store = Store(client, cast(ContextOptions, given))
        self._cross: ContextCache | None = None  # For attention to an encoder's output.
        self._recording: dict[str, Any] | None = None  # The keywords of activate_past_recording.
        self._latest: list[Layer] = []  # The sliding layers of the forward pass under way.
        self._is_inline = False  # Whether the model computes its attention itself.

    def _bind(self, model: Any, is_cross: bool = False) -> None:
        """Takes the layers that Transformers' own cache would have for this model."""
        if not isinstance(self.layers, _Unbound):
            return
        if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
            raise refusal(f"{type(model).__name__}, which has a cache class of its own")
        _cache_latent.defer_expansion(model)
        self._is_inline = model._bypasses_ringfold and not is_cross
        layers = [] if is_cross or self.layers else DynamicCache(config=model.config).layers
        for layer in layers:
            if type(layer) in PLAIN_LAYERS:
                Layer.take_over(layer, self._store, may_hand_back=True)
            elif isinstance(layer, CacheLayerMixin):
                warn_of_local_keys(f"{type(model).__name__} needs a {type(layer).__name__}")
        if layers and not any(isinstance(layer, CacheLayerMixin) for layer in layers):
            warnings.warn(
                f"{type(model).__name__} has no attention, so the ContextCache keeps all its state "
                "in this process",
                stacklevel=2,
            )
        self.layers = [*self.layers, *layers]
        if self._recording is not None:
            self.activate_past_recording(**self._recording)

    @_autograd.uncompiled
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layers = self.layers
        while len(layers) <= layer_idx:
            is_bound = not isinstance(layers, _Unbound)
            layers.append(Layer.take_over(DynamicLayer(), self._store, may_hand_back=is_bound))
        if self._latest:
            self._evict(is_over=False)
        layer = layers[layer_idx]
        if isinstance(layer, Layer) and layer.window is not None and key_states.shape[-2] > 1:
            self._latest.append(layer)
        keys, values = layer.update(key_states, value_states, *args, **kwargs)
        if self._is_inline and isinstance(keys, Resident):
            return Traced.of(keys), Traced.of(values)
        return keys, values

    @_autograd.uncompiled
    def _evict(self, is_over: bool) -> None:
        """Frees what the windows have passed, unless a later layer may yet attend to it."""
        latest, self._latest = self._latest, []
        for layer in latest:
            if isinstance(layer, Layer) and layer.surplus is not None:
                if is_over or layer.surplus[0]() is None:
                    layer.evict()
                else:
                    self._latest.append(layer)

    def _all_layers(self) -> list[Any]:
        return [*self.layers, *(() if self._cross is None else self._cross.layers)]

    @property
    def is_compileable(self) -> bool:
        return False

    def activate_past_recording(self, **kwargs: Any) -> None:
        self._recording = kwargs  # `generate` calls this before the model has described its layers.
        super().activate_past_recording(**kwargs)  # type: ignore[no-untyped-call]

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self.layers:  # So that a refusal leaves them all as they were.
            if isinstance(layer, Layer):
                layer.cropped(tokens_to_remove)
        super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for layer in self._all_layers():
            layer.reorder_cache(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        indices = torch.as_tensor(indices)
        self.reorder_cache(indices.nonzero()[:, 0] if indices.dtype == torch.bool else indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        # Transformers' recurrent layers can be reordered, but not repeated.
        if keys := [x.keys for x in self.layers if getattr(x, "keys", None) is not None]:
            self.reorder_cache(torch.arange(len(keys[0]), device="cpu").repeat_interleave(repeats))

    def reset(self, **options: Unpack[CallOptions]) -> None:
        """Frees the contexts. The cache may then serve any model."""
        layers = self._all_layers()
        self.layers, self._cross, self._recording, self._latest = _Unbound(), None, None, []
        self._is_inline = False
        for layer in layers:
            if isinstance(layer, Layer):
                Layer.reset(layer, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        with leaving(error) as options:
            self.reset(**options)


class _Pair(EncoderDecoderCache):
    """What an encoder-decoder expects. The first cache owns the second, and selects its rows."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.self_attention_cache.reorder_cache(cast(torch.LongTensor, beam_idx))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.self_attention_cache.batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.self_attention_cache.batch_repeat_interleave(repeats)


def _context_caches(cache: object) -> list[tuple[ContextCache, bool]]:
    """Those that it is or holds, and whether each is for cross-attention."""
    parts = [(cache, False)]
    if isinstance(cache, EncoderDecoderCache):
        parts = [(cache.self_attention_cache, False), (cache.cross_attention_cache, True)]
    return [(part, is_cross) for part, is_cross in parts if isinstance(part, ContextCache)]


@_autograd.uncompiled
def _meet(model: Any, given: dict[str, Any], name: str) -> None:
    cache = given[name]
    if type(mask := given.get("attention_mask")) is Tensor and mask.ndim == 4:
        raise refusal("a 4-D attention_mask")
    has_encoder = model.config.is_encoder_decoder or given.get("encoder_hidden_states") is not None
    if isinstance(cache, ContextCache) and has_encoder:
        if cache._cross is None:
            cache._cross = ContextCache(cache._store.client)
            cache._cross._store = cache._store
        given[name] = _Pair(cache, cache._cross)
    for part, is_cross in _context_caches(given[name]):
        part._bind(model, is_cross)


def is_among(given: dict[str, Any]) -> bool:
    """Whether a model's keywords hold a ContextCache."""
    return any(_context_caches(given.get(name)) for name in _KEYWORDS)


def check_is_taken(model: Any, given: dict[str, Any]) -> None:
    if is_among(given) and inspect.signature(model.forward).parameters.keys().isdisjoint(_KEYWORDS):
        raise refusal(f"{type(model).__name__}, which takes no cache")


def before_forward(model: Any, given: dict[str, Any]) -> None:
    """Binds a ContextCache among the keywords to the model, and pairs it if there is an encoder."""
    for name in _KEYWORDS:
        if _context_caches(given.get(name)):
            _meet(model, given, name)


def after_forward(model: object, arguments: object, given: dict[str, Any], output: object) -> None:
    """A forward hook."""
    for name in _KEYWORDS:
        for part, _ in _context_caches(given.get(name)):
            if part._latest:
                part._evict(is_over=True)
            layers = [x for x in part.layers if isinstance(x, CacheLayerMixin)]
            if part._is_inline and layers and not any(x.get_seq_length() for x in layers):
                raise refusal(f"{type(model).__name__}, which does not use its cache")
