"""A Transformers cache whose keys and values are contexts in the service.

A model hands its cache the new keys and values, and its attention function the query, in two calls.
The first only notes them, so that the second can append and attend in one step.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, Unpack, cast

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from ringfold import _autograd
from ringfold._client import Client
from ringfold._context import Context, leaving
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._options import AttentionOptions, CallOptions, ContextOptions, StepOptions


class Resident(Tensor):
    """Stands for all of a layer's keys, or values, [B,H,tokens,D]. It holds only the new ones."""

    layer: "Layer"
    added: Tensor

    def __new__(cls, layer: "Layer", new: Tensor) -> Self:
        shape = (*new.shape[:2], layer.get_seq_length() + new.shape[2], new.shape[3])
        resident = Tensor._make_wrapper_subclass(cls, shape, dtype=new.dtype, device=new.device)
        resident.layer, resident.added = layer, _autograd.autocast(new)
        return resident

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        raise UnsupportedError(
            f"the model applies {func} to cached keys or values, but a ContextCache keeps them in "
            'the service: it needs attn_implementation="ringfold", and a model that only '
            "attends to them"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Resident(shape={list(self.shape)})"


def _refuse(what: str) -> UnsupportedError:
    return UnsupportedError(f"a ContextCache cannot take {what}: use Transformers' own cache")


def _all_kept(batch: int, tokens: int) -> Tensor:
    return torch.ones(batch, tokens, dtype=torch.bool, device="cpu")  # Whatever the default device.


class Layer(CacheLayerMixin):
    """A context for each row of the batch. Padding is never sent."""

    is_croppable, is_sliding, supports_early_init = True, False, False

    def __init__(self, client: Client, options: ContextOptions) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._client, self._options = client, options
        self.contexts: list[Context] = []
        self._kept = _all_kept(0, 0)  # [B,tokens]: which are not padding.

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, dim = key_states.shape
        options: ContextOptions = {**self._options, "value_dim": value_states.shape[3]}
        while len(self.contexts) < batch:
            self.contexts.append(
                self._client.context(
                    kv_heads=heads, head_dim=dim, dtype=key_states.dtype, **options
                )
            )
        self._kept, self.is_initialized = _all_kept(batch, 0), True

    @_autograd.uncompiled
    def update(
        self, key_states: Tensor, value_states: Tensor, *arguments: Any, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        return Resident(self, key_states), Resident(self, value_states)

    def attend(
        self, query: Tensor, key: Resident, value: Tensor, rules: AttentionOptions, keys: int
    ) -> Tensor:
        """Takes [B,H,S,D] and returns [B,S,H,D], with zeros for padding."""
        if not isinstance(value, Resident) or key.added.shape[::2] != query.shape[::2]:
            raise _refuse("attention whose queries are not the new tokens")
        if not self.is_initialized:
            self.lazy_initialization(key.added, value.added)
        batch, _, queries, _ = query.shape
        if batch != len(self.contexts):
            raise InvalidArgumentError(
                f"the batch has {batch} rows; expected the cache's {len(self.contexts)}"
            )
        options, kept = self._step(dict(rules), queries, key.shape[2], keys)
        real = kept[:, -queries:].to(query.device)
        # Some models attend to one layer's keys in later layers too.
        new = (key.added, value.added) if self.get_seq_length() < keys else ()
        q, k, v = (*(x.transpose(1, 2)[real] for x in (query, *new)), None, None)[:3]
        counts = real.sum(1).tolist()
        result = self._client.step(
            self.contexts, q, k, v, appended=counts if new else None, queries=counts, **options
        )
        self._kept = kept
        out = query.new_zeros(batch, queries, query.shape[1], value.shape[3])
        out[real] = result.out
        return out

    def _step(
        self, rules: dict[str, Any], queries: int, total: int, keys: int
    ) -> tuple[StepOptions, Tensor]:
        """The same rules for contexts without the padding, and which tokens they then hold."""
        rules = {name: value for name, value in rules.items() if value is not None}
        mask = rules.pop("key_mask", None)
        kept = _all_kept(len(self._kept), total) if mask is None else mask.to("cpu", torch.bool)
        diagonal = rules.pop("diagonal", total - queries)
        if keys != total or (0 if diagonal == "top-left" else diagonal) != total - queries:
            raise _refuse("a mask whose last query does not line up with the last key")
        if others := rules.keys() - StepOptions.__annotations__.keys():
            raise _refuse(f"attention that needs {', '.join(sorted(others))}")
        if kept.shape[1] != total or not torch.equal(kept[:, : self.get_seq_length()], self._kept):
            raise _refuse("an attention_mask that has changed for the tokens in the cache")
        if "window" in rules and (kept[:, 0] + (kept[:, 1:] > kept[:, :-1]).sum(1) > 1).any():
            raise _refuse("a sliding window over padding between tokens; pad on the left")
        return cast(StepOptions, rules), kept

    def get_seq_length(self) -> int:
        return self._kept.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length  # Its name in earlier versions of Transformers.

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number of tokens to remove. Earlier versions give a positive one to keep."""
        if tokens_to_remove:
            self._kept = self._kept[:, :tokens_to_remove]
            for context, length in zip(self.contexts, self._kept.sum(1).tolist(), strict=True):
                if length != context.length:
                    context.truncate(length)

    def _select(self, rows: Sequence[int]) -> None:
        """A row that is chosen again is forked, and one that is not chosen is dropped."""
        if self.is_initialized:
            unused = dict(enumerate(self.contexts))
            self.contexts = [
                unused.pop(row) if row in unused else self.contexts[row].fork() for row in rows
            ]
            self._kept = self._kept[list(rows)]
            for context in unused.values():
                context.drop()

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(
            indices.nonzero()[:, 0].tolist() if indices.dtype == torch.bool else indices.tolist()
        )

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(len(self.contexts)) for _ in range(repeats)])

    def reset(self, **options: Unpack[CallOptions]) -> None:
        self._kept, self.is_initialized = _all_kept(0, 0), False
        while self.contexts:
            self.contexts.pop().drop(**options)

    def __deepcopy__(self, memo: object) -> Self:
        twin = copy.copy(self)
        twin.contexts = [context.fork() for context in self.contexts]
        return twin


class ContextCache(Cache):
    """Keeps a model's keys and values in the service, so that each step sends only the new ones.

    `reset`, or the end of a `with` block, frees them. `copy.deepcopy` forks them.
    """

    def __init__(
        self, client: Client, *, page_tokens: int | None = None, ttl_seconds: float | None = None
    ) -> None:
        """The keywords are those of `Client.context`."""
        if not isinstance(_autograd.blocking(client), Client):
            raise UnsupportedError(
                f"a ContextCache keeps keys and values in a service, so it needs a Client, not "
                f"this {type(client).__name__}: use Transformers' own cache"
            )
        options = ContextOptions(page_tokens=page_tokens, ttl_seconds=ttl_seconds)
        # A function, so that a deep copy of the cache does not copy the client.
        make: Any = lambda: Layer(client, options)  # noqa: E731
        super().__init__(layer_class_to_replicate=make)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        with leaving(error) as options:
            for layer in self.layers:
                cast(Layer, layer).reset(**options)
