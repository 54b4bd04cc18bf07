"""Attention to a layer of a ContextCache."""

from typing import Any

import torch
from torch import Tensor

from ringfold import _autograd, _cache_latent, _cache_plans
from ringfold._cache_layers import Layer, Resident, Update
from ringfold._cache_plans import NotServedError, Plan, Visibility, refusal
from ringfold._errors import InvalidArgumentError
from ringfold._masks import LazyMask
from ringfold._options import AttentionOptions, StepOptions

AnyMask = Tensor | LazyMask | Visibility | None


def _misaligned() -> Exception:
    return refusal(
        "a mask whose last query does not line up with the last key, as after a step that failed "
        "in one of the layers"
    )


def _lazy_visibility(mask: LazyMask, shape: tuple[int, ...], total: int) -> Visibility:
    terms, first = mask.conditions, total - shape[3]
    if mask.shape[2:] != shape[2:] or mask.kv_offset != first:
        raise _misaligned()
    if terms is None:  # As for a prompt whose image tokens all see each other.
        dense = mask.rules["attn_mask"][:, 0].expand(shape[0], -1, -1)
        return Visibility(True, mask.padding, first, dense=dense)
    if terms.packed or terms.positions or min(terms.left, default=0) < 0:
        raise NotServedError("has a mask function of its own")
    if not (terms.left or terms.right or terms.chunked):
        return Visibility(False, mask.padding, first)
    if min(terms.right, default=-1) != 0:
        raise NotServedError("has a window that is not causal")
    if mask.q_offset + shape[2] != total:
        raise _misaligned()
    chunks = tuple((size, start) for size, start, _ in terms.chunked)
    return Visibility(True, mask.padding, first, min(terms.left, default=-1), chunks)


def _module_visibility(
    rules: AttentionOptions, padding: Tensor | None, shape: tuple[int, ...], total: int
) -> Visibility:
    """Without a 4-D mask, as for `sdpa`: one query is a step of decoding, and more are a prompt."""
    queries, first = shape[2], total - shape[3]
    left, right = rules.get("window") or (-1, -1)
    if padding is not None and padding.shape[1] != total:
        raise _misaligned()
    if queries == 1 and left < 0 and not first:
        return Visibility(False, padding)
    if queries > 1 and not rules.get("causal"):
        if max(left, right) >= 0:
            raise NotServedError("has a window that is not causal")
        return Visibility(False, padding, first)
    if queries not in (1, total):
        raise _misaligned()
    return Visibility(True, padding, first, left)


def _plan(update: Update, mask: AnyMask, shape: tuple[int, ...], rules: AttentionOptions) -> Plan:
    before, (batch, _, added, _) = update.before, update.k.shape
    if before.length and batch != before.batch:
        raise InvalidArgumentError(
            f"the batch has {batch} rows; expected the cache's {before.batch}"
        )
    if batch != shape[0]:
        raise NotServedError("shares keys or queries among the rows of a batch")
    total = before.length + added
    if isinstance(mask, LazyMask):
        visibility = _lazy_visibility(mask, shape, total)
    elif isinstance(mask, Visibility):
        if shape[3] != total:
            raise NotServedError("computes a sliding window itself")
        visibility = mask
    else:
        visibility = _module_visibility(rules, mask, shape, total)
    if visibility.causal and added != shape[2]:
        raise NotServedError("has queries that are not the new tokens")
    if not visibility.causal and update.layer.window is not None and total > update.layer.window:
        raise NotServedError("has a window that is not causal")
    return _cache_plans.make(before, batch, added, visibility)


def _shared_plan(
    update: Update, mask: AnyMask, shape: tuple[int, ...], rules: AttentionOptions
) -> Plan:
    """The layers that have the same mask and tokens have the same plan."""
    if not isinstance(mask, LazyMask):
        return _plan(update, mask, shape, rules)
    plan: Plan | None = mask.plans.get(sizes := (shape, update.k.shape))
    if plan is None or not (plan.before is update.before or plan.before.equals(update.before)):
        plan = mask.plans[sizes] = _plan(update, mask, shape, rules)
    return plan


def _extend(
    layer: Layer, plan: Plan, qkv: tuple[Tensor, Tensor, Tensor | None], scores: StepOptions
) -> Tensor:
    q, k, v = qkv
    layer.rows.check(plan)
    if plan.steps:
        return layer.rows.attend(plan, q, k, v, scores)
    values = k[..., : layer.rows.contexts[0].info.spec.value_dim] if v is None else v
    out = layer.rows.attend_in_parts(plan, q, k, values, scores)
    layer.rows.append(plan, k, v)
    return out


def _run(
    update: Update, plan: Plan, qkv: tuple[Tensor, Tensor, Tensor | None], scores: StepOptions
) -> Tensor:
    layer, (q, k, _) = update.layer, qkv
    if layer.tokens is update.before and k.shape[2]:
        out = _extend(layer, plan, qkv, scores)
        layer.advance(plan, update, k)
        return out
    # Cross-attention after its first step, or a layer that attends to an earlier layer's keys.
    if layer.tokens.length != plan.after.length:
        raise refusal("attention to keys from an earlier step")
    if not plan.causal or (plan.steps and (q.shape[2] == 1 or not layer.evicts())):
        return layer.rows.attend(plan, q, None, None, scores)
    # A step that appends nothing would evict keys that its first queries see.
    layer.rows.truncate(plan.held)
    return _extend(layer, plan, qkv, scores)


def _run_latent(module: Any, update: Update, plan: Plan, q: Tensor, scores: StepOptions) -> Tensor:
    layer, latent, rotary = update.layer, update.k, update.v
    k = _autograd.autocast(torch.cat([latent, rotary], 3))
    scores = {"scale": q.shape[3] ** -0.5, **scores}
    if not layer.tokens.length:
        if latent.shape[1] != 1 or not _cache_latent.is_linear(module, latent, rotary):
            raise NotServedError("expands its latents in a way of its own")
        layer.start(update, k, value_dim=latent.shape[3], latent=True)
        if plan.causal:  # A prompt takes several times less arithmetic on the expanded heads.
            keys, values = map(_autograd.autocast, module.expand_kv(latent, rotary))
            out = layer.rows.attend_in_parts(plan, q, keys, values, scores)
            layer.rows.append(plan, k, None)
            layer.advance(plan, update, k)
            return out
    to_key, to_value = _cache_latent.projections(module, latent)
    out = _run(update, plan, (_cache_latent.absorb(q, to_key), k, None), scores)
    return _cache_latent.expand(out, to_value)


def attend(
    qkv: tuple[Tensor, Tensor, Tensor],
    shape: tuple[int, ...],
    mask: AnyMask,
    rules: AttentionOptions,
    bias: Tensor | None,
    scores: StepOptions,
) -> Tensor:
    """Takes [B,H,S,D] and returns [B,S,H,D]. `shape` is the scores', [B,H,S,keys].

    `rules` hold if the mask is None or of padding.
    """
    query, key, value = qkv
    if not (isinstance(key, Resident) and isinstance(value, Resident)):
        raise NotServedError("attends to keys or values that are not the cached ones")
    update, layer = key.source, key.source.layer
    if value.source.layer is not layer or key.is_value or not value.is_value or update.is_local():
        raise NotServedError("attends to keys or values that are not the cached ones")
    if (
        mask.built is not None
        if isinstance(mask, LazyMask)
        else isinstance(mask, Tensor) and mask.ndim != 2
    ):
        raise NotServedError("has a dense mask")
    plan = _shared_plan(update, mask, shape, rules)
    # T5's cross-attention has a bias of zeros. A causal one may be zero only at first.
    if bias is not None and (plan.causal or bias.any()):
        raise NotServedError("adds a position bias")
    if "alibi_slopes" in scores and [step.rows for step in plan.steps] != [None]:
        raise NotServedError("has ALiBi, and padding after a token")

    k, v = update.k, update.v
    is_plain = key.expander is None and not torch._C._is_any_autocast_enabled()
    if plan.is_decoding and is_plain and layer.tokens is update.before:
        out = layer.rows.decode(plan, query, k, v, scores)
        layer.advance(plan, update, k)
        return out
    q = _autograd.autocast(query)
    if key.expander is not None:
        return _run_latent(key.expander, update, plan, q, scores)
    k, v = _autograd.autocast(k), _autograd.autocast(v)
    if not layer.tokens.length:
        layer.start(update, k, value_dim=v.shape[3])
    return _run(update, plan, (q, k, v), scores)
