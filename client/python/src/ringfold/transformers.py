"""Ringfold as an attention implementation of Hugging Face Transformers.

    ringfold.transformers.register(client)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="ringfold")
    with ringfold.transformers.ContextCache(client) as cache:  # Keeps K and V in the service.
        model.generate(**inputs, cache=cache)

The model must use Transformers' attention interface, as most do. Any other is refused.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ringfold import _autograd, _masks, _models
from ringfold._cache import ContextCache, Resident
from ringfold._client import Client
from ringfold._errors import UnsupportedError
from ringfold._options import AttentionOptions, Strategy

__all__ = ["ContextCache", "register"]


def register(client: Client, *, strategy: Strategy = "auto") -> None:
    """Makes `attn_implementation="ringfold"` compute attention through `client`.

    A later call changes the client, for models that are already loaded too.
    """
    forward = functools.partial(_forward, _autograd.blocking(client), strategy)
    AttentionInterface.register("ringfold", forward)
    AttentionMaskInterface.register("ringfold", _masks.make_mask)
    _models.guard_models()


def _module_rules(module: torch.nn.Module, queries: int, given: dict[str, Any]) -> AttentionOptions:
    """What holds for a model that has made no mask of the queries against the keys."""
    causal = given.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    rules: AttentionOptions = {"causal": bool(causal)}
    if queries > 1:  # As for `sdpa`: one query is a step of decoding, and more are a prompt.
        rules["diagonal"] = "top-left"
    if (window := given.get("sliding_window")) is not None:
        rules["window"] = window if isinstance(window, tuple) else (window - 1, window - 1)
    return rules


def _mask_rules(
    module: torch.nn.Module, mask: Tensor | None, shape: tuple[int, ...], given: dict[str, Any]
) -> tuple[AttentionOptions, int]:
    """The rules for scores of shape [B,H,queries,keys], and how many of the keys to send."""
    batch, _, queries, keys = shape
    if isinstance(mask, _masks.Mask):
        if mask.built is None and mask.shape == (batch, 1, queries, keys):
            # As for `sdpa`, the mask decides. A layer's own `is_causal` is no caller's wish.
            wanted = given.get("is_causal") and not getattr(module, "is_causal", True)
            if wanted and not mask.rules.keys() & {"causal", "attn_mask"}:
                raise UnsupportedError("is_causal is set, but the model's mask is bidirectional")
            return mask.rules.copy(), mask.keys
        mask = mask.dense()
    if mask is not None and mask.ndim != 2:
        return {"attn_mask": mask}, keys
    return {**_module_rules(module, queries, given), "key_mask": mask}, keys


def _restarts(ids: Tensor) -> Tensor:
    """[B,S-1]: whether the next id goes back or is 0 again. One that skips or repeats does not."""
    last, following = ids[:, :-1], ids[:, 1:]
    return (following < last) | ((following == 0) & (last == 0))


def _starts(mask: Tensor | None, shape: tuple[int, ...], given: dict[str, Any]) -> Tensor | None:
    """[B or 1,S-1]: whether the next token starts a sequence, by what the mask does not know."""
    batch, _, queries, keys = shape
    if (cuts := given.get("cu_seq_lens_q")) is not None:
        same = torch.equal(cuts, given.get("cu_seq_lens_k", cuts))
        if not same or queries != keys or cuts[-1] != batch * queries:
            raise UnsupportedError("cu_seq_lens_q and cu_seq_lens_k must both cut all the tokens")
        tokens = torch.arange(batch * queries, device=cuts.device).view(batch, queries)
        return torch.isin(tokens[:, 1:], cuts)
    if given.get("cu_seq_lens_k") is not None:
        raise UnsupportedError("cu_seq_lens_k is given without cu_seq_lens_q; expected both")
    # Transformers finds packed sequences for a mask only without a cache, which is on by default.
    ids = given.get("position_ids")
    if getattr(mask, "maybe_packed", False) and ids is not None and queries == keys:
        return _restarts(ids) if ids.shape in ((batch, queries), (1, queries)) else None
    return None


@_autograd.uncompiled
def _forward(
    client: Client,
    strategy: Strategy,
    /,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """The function for AttentionInterface. It takes [B,H,S,D], and returns [B,S,H,D]."""
    _models.check_layer_keywords(module, given)
    batch = max(len(query), len(key))  # Learned queries are shared by the batch.
    shape = (batch, *query.shape[1:3], key.shape[2])
    rules, keys = _mask_rules(module, attention_mask, shape, given)
    starts = _starts(attention_mask, (*shape[:3], keys), given)
    if starts is not None and starts.any():
        if (known := rules.get("position_ids")) is not None:
            starts = starts.to(known.device) | (known.diff() != 1)
        rules["position_ids"] = _masks.documents(starts)

    mask = rules.get("attn_mask")
    if (bias := given.get("position_bias")) is not None:
        if mask is None:
            mask = bias
        else:
            mask = bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask
    if mask is not None:
        rules["attn_mask"] = _autograd.unexpand(mask, shape)[..., :keys]
    rules |= {"scale": scaling, "softcap": given.get("softcap"), "sinks": given.get("s_aux")}
    rules["dropout"] = dropout or None
    if isinstance(key, Resident):
        return key.layer.attend(_autograd.autocast(query), key, value, rules, keys), None

    q, k, v = (
        _autograd.autocast(x).expand(batch, -1, -1, -1).transpose(1, 2)
        for x in (query, key[:, :, :keys], value[:, :, :keys])
    )
    rules["strategy"] = strategy
    out, _ = _autograd.attend(client, q, k, v, **rules)
    return out, None
