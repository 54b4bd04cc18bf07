"""Attention for PyTorch, with drop-ins for its own functions, FlashAttention and ring-flash-attn.

    ringfold.torch.register(client)  # or an engine
    out = ringfold.torch.scaled_dot_product_attention(q, k, v, is_causal=True)

Each has the signature and conventions of its original, and also takes `client=`. All but those on a
cache are differentiable, and compile to one graph, which `flex_attention` breaks to read its mask.
An argument that Ringfold cannot honour raises `UnsupportedError`.
"""

from typing import Unpack

from torch import Tensor

from ringfold import _autograd, _handles, _options, _ring
from ringfold._flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ringfold._flex import flex_attention
from ringfold._kvcache import flash_attn_with_kvcache
from ringfold._ranks import Attender
from ringfold._sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "register",
    "ring_flash_attn_func",
    "ring_flash_attn_kvpacked_func",
    "ring_flash_attn_qkvpacked_func",
    "ring_flash_attn_varlen_func",
    "ring_flash_attn_varlen_kvpacked_func",
    "ring_flash_attn_varlen_qkvpacked_func",
    "scaled_dot_product_attention",
    "zigzag_ring_flash_attn_func",
    "zigzag_ring_flash_attn_kvpacked_func",
    "zigzag_ring_flash_attn_qkvpacked_func",
    "zigzag_ring_flash_attn_varlen_func",
    "zigzag_ring_flash_attn_varlen_kvpacked_func",
    "zigzag_ring_flash_attn_varlen_qkvpacked_func",
]

_RING, _ZIGZAG = _ring.Family("contiguous"), _ring.Family("zigzag")

ring_flash_attn_func = _RING.func
ring_flash_attn_kvpacked_func = _RING.kvpacked_func
ring_flash_attn_qkvpacked_func = _RING.qkvpacked_func
ring_flash_attn_varlen_func = _RING.varlen_func
ring_flash_attn_varlen_kvpacked_func = _RING.varlen_kvpacked_func
ring_flash_attn_varlen_qkvpacked_func = _RING.varlen_qkvpacked_func
zigzag_ring_flash_attn_func = _ZIGZAG.func
zigzag_ring_flash_attn_kvpacked_func = _ZIGZAG.kvpacked_func
zigzag_ring_flash_attn_qkvpacked_func = _ZIGZAG.qkvpacked_func
zigzag_ring_flash_attn_varlen_func = _ZIGZAG.varlen_func
zigzag_ring_flash_attn_varlen_kvpacked_func = _ZIGZAG.varlen_kvpacked_func
zigzag_ring_flash_attn_varlen_qkvpacked_func = _ZIGZAG.varlen_qkvpacked_func


def register(client: Attender | None) -> None:
    """Sets the client or engine of the drop-ins, for every thread. None forgets it."""
    _handles.registered = client if client is None else _autograd.blocking(client)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    client: Attender | None = None,
    **options: Unpack[_options.RankOptions],
) -> tuple[Tensor, Tensor]:
    """`Client.attention`, with gradients from out and lse to q, k, v, `attn_mask` and `sinks`.

    Without a `seed`, dropout draws one from PyTorch's generator.
    """
    return _autograd.attend(_autograd.choose(client), q, k, v, **options)
