"""The attention function that a model's layers call, on whole sequences or on a shard."""

import math
from typing import Any

import torch
from torch import Tensor

from ringfold import _autograd, _cache_attention, _cache_plans, _masks, _models, _probe
from ringfold._batches import KEYWORD, Shard
from ringfold._cache_layers import Resident
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._masks import LazyMask
from ringfold._options import AttentionOptions, StepOptions, Strategy
from ringfold._ranks import Attender, Rank
from ringfold._sharded import NO_GENERATION, Admitted

AnyMask = Tensor | LazyMask | None


def _module_rules(module: torch.nn.Module, given: dict[str, Any]) -> AttentionOptions:
    """What holds for a model that has made no mask of the queries against the keys."""
    causal = given.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    rules: AttentionOptions = {"causal": True} if causal else {}
    if (window := given.get("sliding_window")) is not None:
        rules["window"] = window if isinstance(window, tuple) else (window - 1, window - 1)
    return rules


def _check_is_causal(module: torch.nn.Module, mask: LazyMask, given: dict[str, Any]) -> None:
    """As for `sdpa`, the mask decides. A layer's own `is_causal` is no caller's wish."""
    wanted = given.get("is_causal") and not getattr(module, "is_causal", True)
    if wanted and "causal" not in mask.rules and "attn_mask" not in mask.rules:
        raise UnsupportedError("is_causal is set, but the model's mask is bidirectional")


def _mask_rules(
    module: torch.nn.Module, mask: AnyMask, shape: tuple[int, ...], given: dict[str, Any]
) -> tuple[AttentionOptions, int]:
    """The rules for scores of shape [B,H,queries,keys], and how many of the keys to send."""
    batch, _, queries, keys = shape
    if isinstance(mask, LazyMask):
        if mask.built is None and mask.shape == (batch, 1, queries, keys):
            _check_is_causal(module, mask, given)
            return mask.rules.copy(), mask.keys
        mask = mask.dense()
    if mask is not None and mask.ndim != 2:
        return {"attn_mask": mask}, keys
    rules = _module_rules(module, given)
    if queries > 1:  # As for `sdpa`: one query is a step of decoding, and more are a prompt.
        rules["diagonal"] = "top-left"
    rules["key_mask"] = mask
    return rules, keys


def _starts(mask: AnyMask, shape: tuple[int, ...], given: dict[str, Any]) -> Tensor | None:
    """[B or 1,S-1]: whether the next token starts a sequence, by what the mask does not know."""
    batch, _, queries, keys = shape
    if (cuts := given.get("cu_seq_lens_q")) is not None:
        others = given.get("cu_seq_lens_k", cuts)
        message = "cu_seq_lens_q and cu_seq_lens_k must both cut all the tokens"
        fits = queries == keys and cuts.shape == others.shape
        if not fits or not _masks.expect((cuts == others) & (cuts[-1] == batch * keys), message):
            raise UnsupportedError(message)
        return _masks.cut_at(cuts, batch, queries)
    if given.get("cu_seq_lens_k") is not None:
        raise UnsupportedError("cu_seq_lens_k is given without cu_seq_lens_q; expected both")
    # Transformers finds packed sequences for a mask only without a cache, which is on by default.
    ids = given.get("position_ids")
    if isinstance(mask, LazyMask) and mask.maybe_packed and ids is not None and queries == keys:
        fits = ids.ndim == 2 and ids.shape[1] == queries and len(ids) in (1, batch)
        return _masks.restarts(ids) if fits else None
    return None


def _picked_keys(mask: AnyMask, shape: tuple[int, ...], given: dict[str, Any]) -> Tensor | None:
    """A sparse layer's `indices` as `key_indices`, if those can stand for its dense mask.

    The layer may give a key twice, or one that does not exist or that the mask hides.
    """
    (batch, _, queries, keys), indices = shape, given.get("indices")
    if indices is None or not isinstance(mask, Tensor) or mask.requires_grad:
        return None
    if indices.shape[:-1] != (batch, queries) or mask.shape != (batch, 1, queries, keys):
        return None
    indices = indices.long().sort().values
    shown, seen = mask[:, 0], mask[:, 0].gather(2, indices.clamp(0, keys - 1))
    if seen.is_floating_point():
        shown, seen = shown > torch.finfo(seen.dtype).min, seen == 0
    is_new = indices.diff(prepend=indices[..., :1] - 1) != 0
    is_picked = seen & is_new & (indices >= 0) & (indices < keys)
    message = "the mask of a sparse layer holds a bias, or shows keys that the layer did not pick"
    if not _masks.expect(is_picked.sum(-1) == shown.sum(-1), message):
        return None
    picked: Tensor = indices.where(is_picked, -1)
    return picked.int()


def _whole_rules(
    module: torch.nn.Module, mask: AnyMask, shape: tuple[int, ...], given: dict[str, Any]
) -> tuple[AttentionOptions, int]:
    """As `_mask_rules`, with what the layer's keywords add."""
    rules, keys = _mask_rules(module, mask, shape, given)
    if (picked := _picked_keys(mask, shape, given)) is not None:
        rules = {"key_indices": picked}
    starts = _starts(mask, (*shape[:3], keys), given)
    if starts is not None and (torch.compiler.is_compiling() or starts.any()):
        if (known := rules.get("position_ids")) is not None:
            starts = starts.to(known.device) | (known.diff() != 1)
        rules["position_ids"] = _masks.documents(starts)

    dense = rules.get("attn_mask")
    if (bias := given.get("position_bias")) is not None:
        if dense is None:
            dense = bias
        else:
            dense = bias.where(dense, -math.inf) if dense.dtype == torch.bool else bias + dense
    if dense is not None:
        rules["attn_mask"] = _autograd.unexpand(dense, shape)[..., :keys]
    return rules, keys


def _check_shardable(module: torch.nn.Module, mask: AnyMask, given: dict[str, Any]) -> None:
    """A dense mask or bias is of one rank's queries against its own keys, not the others'."""
    name = type(module).__name__
    if given.get("position_bias") is not None:
        raise UnsupportedError(f"{name} adds a position bias, which it makes for one rank's tokens")
    if isinstance(mask, LazyMask):
        if mask.built is not None:
            raise UnsupportedError(f"the mask of {name} is computed with, on one rank's tokens")
        if mask.terms is None:
            raise UnsupportedError(f"{name} has a mask function of its own")
    elif mask is not None and mask.ndim != 2:
        raise UnsupportedError(f"{name} has a dense mask, which is made for one rank's tokens")


def _chunk_starts(shard: Shard, size: int) -> Tensor:
    """[B or 1,S-1]: Transformers counts chunks by position if packed, or else after the padding."""
    counts = shard.positions
    if not shard.is_packed:
        counts = torch.arange(counts.shape[1], device=counts.device)[None]
        if shard.padding is not None:
            counts = counts - (shard.padding.cumsum(1) == 0).sum(1, keepdim=True)
    return (counts // size).diff() != 0


def _shard_rules(
    module: torch.nn.Module, mask: AnyMask, shard: Shard, given: dict[str, Any]
) -> AttentionOptions:
    """The rules for the whole sequence, which are the same on every rank."""
    _check_shardable(module, mask, given)
    starts = shard.starts
    if isinstance(mask, LazyMask) and mask.terms is not None:
        if mask.terms.packed:
            raise UnsupportedError(f"{type(module).__name__} has sequence ids of its own")
        _check_is_causal(module, mask, given)
        rules = mask.terms.window()
        for size, _, _ in mask.terms.chunked:
            chunks = _chunk_starts(shard, size)
            starts = chunks if starts is None else chunks | starts
    else:
        rules = _module_rules(module, given)
    if starts is not None:
        rules["position_ids"] = _masks.documents(starts)
    rules["key_mask"] = shard.padding
    return rules


def _retempered(module: Any, q: Tensor, indices: Tensor) -> Tensor:
    """Replaces Llama 4's scale for a query's index on this rank by that for its true index."""

    def scale(index: Tensor) -> Tensor:
        steps = torch.floor((index.to(q.device).float() + 1) / module.floor_scale)
        return (steps.log1p() * module.attn_scale + 1)[:, None, None]  # type: ignore[no-any-return]

    return (q * (scale(indices) / scale(torch.arange(len(indices))))).to(q.dtype)


def _check_admitted(attender: Attender, module: torch.nn.Module, admitted: object) -> None:
    if isinstance(admitted, Admitted):
        if admitted.shard.rank is not attender:
            raise InvalidArgumentError(
                "the batch was cut for another engine than the one that is registered"
            )
    elif admitted is not None:
        raise UnsupportedError(
            f"{type(module).__name__} is given a shard, but not by a Transformers model's forward"
        )
    elif isinstance(attender, Rank) and attender.world > 1:
        raise UnsupportedError(
            f"{type(module).__name__} is given no shard, though Ringfold is registered with "
            f"{attender.world} ranks. Either the batch is not from shard_batch, or the model does "
            f"not pass its keywords on to its attention. Also, {NO_GENERATION}"
        )


def _take_query_sinks(query: Tensor, given: dict[str, Any]) -> Tensor | None:
    """[B,H,S,1]: one more score for each query, whose value is zero."""
    sinks = given.get("sinks")
    fits = isinstance(sinks, Tensor) and sinks.shape == (*query.shape[:3], 1)
    return given.pop("sinks") if fits else None


@_autograd.uncompiled
def _attend_to_contexts(
    module: torch.nn.Module,
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: AnyMask,
    scaling: float | None,
    given: dict[str, Any],
) -> Tensor:
    batch, heads, queries, dim = qkv[0].shape
    shape = batch, heads, queries, qkv[1].shape[2]
    starts = _starts(mask, shape, given)
    if starts is not None and starts.any():
        raise _cache_plans.refusal("packed sequences")
    rules: AttentionOptions = {}
    # Each option costs a step some microseconds, so those that have their default are left out.
    scores: StepOptions = {} if scaling in (None, dim**-0.5) else {"scale": scaling}
    if isinstance(mask, LazyMask):
        if given.get("is_causal"):
            _check_is_causal(module, mask, given)
    elif (picked := _picked_keys(mask, shape, given)) is not None:
        # With no mask the contexts keep the padding too, so they count keys as the layer does.
        mask, scores["key_indices"] = None, picked.flatten(0, 1)
    else:
        rules = _module_rules(module, given)
    if (softcap := given.get("softcap")) is not None:
        scores["softcap"] = softcap
    if (sinks := given.get("s_aux")) is not None:
        scores["sinks"] = sinks.clone()  # FSDP cannot free a parameter that NumPy has viewed.
    return _cache_attention.attend(qkv, shape, mask, rules, given.get("position_bias"), scores)


def forward(
    attender: Attender,
    strategy: Strategy,
    /,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: AnyMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """The function for AttentionInterface. It takes [B,H,S,D], and returns [B,S,H,D]."""
    mask, admitted = _masks.unwrap(attention_mask), given.get(KEYWORD)
    query_sinks = _take_query_sinks(query, given) if admitted is None else None
    _models.check_layer_keywords(module, mask, given)
    if isinstance(key, Resident) or isinstance(value, Resident):
        _check_admitted(attender, module, admitted)
        if dropout:
            raise _cache_plans.refusal("attention dropout")
        try:
            if query_sinks is not None:
                raise _cache_plans.NotServedError("has a sink for each query")
            return _attend_to_contexts(module, (query, key, value), mask, scaling, given), None
        except _cache_plans.NotServedError as error:
            cause = f"{type(module).__name__} {error}"
        key, value = (x.local(cause) if isinstance(x, Resident) else x for x in (key, value))

    batch = max(query.shape[0], key.shape[0])  # Learned queries are shared by the batch.
    shape = (batch, *query.shape[1:3], key.shape[2])
    if isinstance(admitted, _probe.Probe):
        _check_shardable(module, mask, given)
        qkv = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        rules, _ = _whole_rules(module, mask, shape, given)
        return admitted.attend(_probe.Call(module, qkv, rules)), None

    _check_admitted(attender, module, admitted)
    if admitted is None:
        rules, keys = _whole_rules(module, mask, shape, given)
    else:
        rules = _shard_rules(module, mask, admitted.shard, given)
        keys = len(admitted.shard.indices)
        query = query[:, :, :keys]
    rules |= {"scale": scaling, "softcap": given.get("softcap"), "dropout": dropout or None}
    if (sinks := given.get("s_aux")) is not None:
        rules["sinks"] = sinks.clone()  # FSDP cannot free a parameter that NumPy has viewed.

    q, k, v = (
        _autograd.autocast(x).expand(batch, -1, -1, -1).transpose(1, 2)
        for x in (query, key[:, :, :keys], value[:, :, :keys])
    )
    if admitted is not None and _probe.has_temperature(module):
        q = _retempered(module, q, admitted.shard.indices)
    rules["strategy"] = strategy
    out, lse = _autograd.attend(attender, q, k, v, **rules)
    if query_sinks is not None:
        out = (out * (lse[..., None] - query_sinks).sigmoid().transpose(1, 2)).to(out.dtype)
    if admitted is not None and admitted.has_filler:
        out = torch.nn.functional.pad(out, (0, 0, 0, 0, 0, 1))
    return out, None
