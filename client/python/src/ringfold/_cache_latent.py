"""Multi-head latent attention, as in DeepSeek V2 and V3, on the latents themselves.

Such a model caches a latent and a rotary key for each token, and its `expand_kv` projects all of
them up to each head's key and value in every step. That projection is linear. So it can be applied
to the queries and to the result instead, and a context holds one head of [latent, rotary key].
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringfold._cache_layers import Resident

_NEEDED = ("expand_kv", "kv_b_proj", "num_heads", "qk_nope_head_dim", "v_head_dim")


def _deferring(expand_kv: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(expand_kv)
    def deferred(module: Any, latent: Tensor, rotary: Tensor) -> Any:
        if not (isinstance(latent, Resident) and isinstance(rotary, Resident)):
            return expand_kv(module, latent, rotary)
        batch, _, tokens, rotary_dim = rotary.shape
        shape = batch, module.num_heads, tokens
        key = Resident.of(latent.source, False, (*shape, module.qk_nope_head_dim + rotary_dim))
        value = Resident.of(latent.source, True, (*shape, module.v_head_dim))
        key.expander = value.expander = module
        return key, value

    deferred.is_deferred = True  # type: ignore[attr-defined]
    return deferred


def defer_expansion(model: torch.nn.Module) -> None:
    """Wraps the classes of its latent attention. With any other cache they work as before."""
    for module in model.modules():
        cls: Any = type(module)
        if all(hasattr(module, x) for x in _NEEDED) and not hasattr(cls.expand_kv, "is_deferred"):
            cls.expand_kv = _deferring(cls.expand_kv)


def projections(module: Any, latent: Tensor) -> tuple[Tensor, Tensor]:
    """From a latent to each head's key without its rotary part, and to its value: [H,D,rank]."""
    linear, rank = module.kv_b_proj, latent.shape[3]
    is_plain = type(linear) is torch.nn.Linear and type(linear.weight) is torch.nn.Parameter
    hooks = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
    if is_plain and not hooks:
        weight = linear.weight
    else:  # It may be quantized, offloaded or have an adapter.
        weight = linear(torch.eye(rank, dtype=latent.dtype, device=latent.device)).T
    weight = weight.reshape(module.num_heads, -1, rank)
    return weight[:, : module.qk_nope_head_dim], weight[:, module.qk_nope_head_dim :]


def is_linear(module: Any, latent: Tensor, rotary: Tensor) -> bool:
    """Whether `expand_kv` agrees with `projections`, on zero and on twice the first unit vector."""
    latents = latent.new_zeros(1, 1, 2, latent.shape[3])
    latents[0, 0, 1, 0] = 2
    key, value = module.expand_kv(latents, rotary.new_ones(1, 1, 2, rotary.shape[3]))
    to_key, to_value = (latents @ x.mT for x in projections(module, latent))
    expected = torch.cat(
        [torch.nn.functional.pad(to_key, (0, rotary.shape[3]), value=1), to_value], 3
    )
    got = torch.cat([key, value], 3)
    return got.shape == expected.shape and torch.allclose(got.float(), expected.float(), 1e-2, 1e-6)


def absorb(query: Tensor, to_key: Tensor) -> Tensor:
    """[B,H,S,D] to [B,H,S,rank + rotary]."""
    plain, rotary = query.tensor_split([to_key.shape[1]], dim=3)
    return torch.cat([torch.einsum("bhsd,hdr->bhsr", plain, to_key), rotary], 3)


def expand(out: Tensor, to_value: Tensor) -> Tensor:
    """[B,S,H,rank] to [B,S,H,Dv]."""
    return torch.einsum("bshr,hdr->bshd", out, to_value).contiguous()
