"""Drop-ins for FlashAttention-3, whose functions have the names of FlashAttention-2's.

    from ringfold.flash_attn_interface import flash_attn_func

They have no dropout, so their fourth argument is the scale. They use the client of
`ringfold.torch.register`, or `client=`. `num_splits`, `pack_gqa` and `sm_margin` tune the
original's kernels and change no result, so any value is taken. Results are always deterministic.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringfold import _arguments, _autograd, _flash, _handles, _kvcache, _options
from ringfold._arguments import check_axes
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._ranks import Attender

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]


def _joined(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Tensors whose scores are dot(q, k) + dot(qv, v)."""
    if qv is None:
        return q, k, v
    check_axes("[..., tokens, heads, dim]", range(3, 5), q=q, k=k, v=v, qv=qv)
    if qv.shape != (*q.shape[:-1], v.shape[-1]) or k.shape[:-1] != v.shape[:-1]:
        raise InvalidArgumentError(
            f"qv has shape {list(qv.shape)}; expected q's with the dim of v, and v like k"
        )
    return torch.cat([q, qv], -1), torch.cat([k, v], -1), v


def _refuse_descales(descales: Sequence[Tensor | None]) -> None:
    for name, descale in zip("qkv", descales, strict=True):
        if descale is not None:
            raise UnsupportedError(f"{name}_descale is set, but Ringfold takes no float8 inputs")


def _attend(
    client: Attender,
    qkv: Sequence[Tensor],
    boundaries: _flash.Boundaries | None,
    descales: Sequence[Tensor | None],
    rules: Any,
) -> tuple[Tensor, Tensor]:
    (q, k, v), (scale, causal, window_size, chunk, softcap) = qkv, rules
    _refuse_descales(descales)
    check_axes("[..., tokens, heads, dim]", range(3, 5), q=q, k=k, v=v)
    options = {"scale": scale, "causal": causal, "softcap": softcap}
    if (chunk := _arguments.integer("attention_chunk", chunk)) < 0:
        raise _options.invalid("attention_chunk", chunk, "0 or more")
    if chunk > 0:
        if boundaries is not None or q.shape[1] != k.shape[1] or _handles.has_peers(client):
            raise UnsupportedError(
                "attention_chunk needs a batch with as many queries as keys, on one rank: "
                "ringfold.torch.attention takes position_ids"
            )
        options["position_ids"] = torch.arange(q.shape[1], device="cpu")[None] % chunk
    return _flash.attend(client, (q, k, v), boundaries, window_size, options)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    client: Attender | None = None,
) -> Any:
    """As FlashAttention-3's `flash_attn_func`. Tensors are [batch, tokens, heads, dim].

    Returns:
        out, or with `return_attn_probs` `(out, lse)`. lse is [batch, heads, tokens], and -inf for a
        row that sees no key.
    """
    rules = softmax_scale, causal, window_size, attention_chunk, softcap
    descales = q_descale, k_descale, v_descale
    out, lse = _attend(_autograd.choose(client), _joined(q, k, v, qv), None, descales, rules)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    client: Attender | None = None,
) -> Any:
    """`flash_attn_func` for [batch, tokens, 3, heads, dim].

    With `num_heads_q`, qkv may be [batch, tokens, heads, dim]: the heads of q, k and v in turn.
    """
    _arguments.check_tensor("qkv", qkv)
    if qkv.ndim == 4 and num_heads_q is not None:
        rest = qkv.shape[2] - _arguments.integer("num_heads_q", num_heads_q)
        if num_heads_q < 1 or rest < 2 or rest % 2:
            raise _options.invalid(
                "num_heads_q", num_heads_q, f"the rest of {qkv.shape[2]} heads to be k's and v's"
            )
        views = qkv.split([num_heads_q, rest // 2, rest // 2], 2)
    else:
        views = _flash.unpack("qkv", qkv)
        if num_heads_q is not None and num_heads_q != qkv.shape[3]:
            raise _options.invalid("num_heads_q", num_heads_q, f"the {qkv.shape[3]} of qkv")
    rules = softmax_scale, causal, window_size, attention_chunk, softcap
    descales = q_descale, k_descale, v_descale
    out, lse = _attend(_autograd.choose(client), views, None, descales, rules)
    return (out, lse) if return_attn_probs else out


def _used_first(side: str, x: Tensor, cuts: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """An order of x's tokens in which the unused come last, and the boundaries of the used."""
    check_axes("[sequences + 1]", range(1, 2), **{f"cu_seqlens_{side}": cuts})
    check_axes("[sequences]", range(1, 2), **{f"seqused_{side}": used})
    message = f"seqused_{side} must give each sequence a number from 0 to its length"
    if used.shape[0] != cuts.shape[0] - 1 or used.is_floating_point():
        raise InvalidArgumentError(message)
    cuts, used = cuts.to(x.device, torch.int64), used.to(x.device, torch.int64)
    fits = ((used >= 0) & (used <= cuts.diff())).all() & (cuts[-1] <= x.shape[0])
    if torch.compiler.is_compiling():
        torch._assert_async(fits, message)
    elif not fits:
        raise InvalidArgumentError(message)
    tokens, none = torch.arange(x.shape[0], device=x.device), used.new_zeros(1)
    ends = torch.cat([none, cuts[:-1] + used, none])
    is_unused = tokens >= ends[torch.searchsorted(cuts, tokens, right=True)]
    return is_unused.argsort(stable=True), torch.cat([none, used.cumsum(0)])


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    client: Attender | None = None,
) -> Any:
    """`flash_attn_func` for packed sequences: [tokens, heads, dim], with lse as [heads, tokens].

    `seqused_q` and `seqused_k` count the tokens at the start of each sequence that take part. The
    others, and those after the last boundary, get zeros for out and gradients, and -inf for lse.
    """
    client = _autograd.choose(client)
    check_axes("[tokens, heads, dim]", range(3, 4), q=q, k=k, v=v)
    q, k, v = _joined(q, k, v, qv)
    if (seqused_q is not None or seqused_k is not None) and _handles.has_peers(client):
        raise UnsupportedError("seqused_q and seqused_k need all the tokens on one rank")
    if seqused_k is not None and k.shape[0] == v.shape[0]:  # Other lengths are refused below.
        order, cu_seqlens_k = _used_first("k", k, cu_seqlens_k, seqused_k)
        k, v = k[order], v[order]
    if seqused_q is not None:
        order, cu_seqlens_q = _used_first("q", q, cu_seqlens_q, seqused_q)
        q = q[order]
    boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    rules = softmax_scale, causal, window_size, attention_chunk, softcap
    descales = q_descale, k_descale, v_descale
    out, lse = _attend(client, (q, k, v), boundaries, descales, rules)
    if seqused_q is not None:
        back = order.argsort()
        out, lse = out[back], lse[:, back]
    return (out, lse) if return_attn_probs else out


def _as_latent(tensors: dict[str, Any], qv: Tensor) -> None:
    """Makes each key its value and then itself, which is how the caches must lie already."""
    k, v = tensors["k_cache"], tensors["v_cache"]
    follows = k.data_ptr() == v.data_ptr() + v.shape[-1] * v.element_size()
    if not follows or (k.shape[:-1], k.stride(), k.dtype) != (v.shape[:-1], v.stride(), v.dtype):
        raise UnsupportedError(
            "qv needs v_cache and k_cache to be x[..., :n] and x[..., n:] of one tensor"
        )
    _arguments.check_tensor("qv", qv)
    if qv.shape != (*tensors["q"].shape[:-1], v.shape[-1]):
        raise InvalidArgumentError(f"qv has shape {list(qv.shape)}; expected q's with the dim of v")
    tensors["k_cache"] = v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    tensors["q"] = torch.cat([qv, tensors["q"]], -1)
    if tensors["k"] is not None:
        _arguments.check_tensor("v", tensors["v"])
        if tensors["v"].shape != (*tensors["k"].shape[:-1], v.shape[-1]):
            raise InvalidArgumentError(
                f"v has shape {list(tensors['v'].shape)}; expected k's with the dim of v_cache"
            )
        tensors["k"] = torch.cat([tensors.pop("v"), tensors["k"]], -1)


@_autograd.uncompiled
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    client: Attender | None = None,
) -> Any:
    """As FlashAttention-3's. `ringfold.torch.flash_attn_with_kvcache` tells of groups."""
    engine, options = (
        _kvcache.engine_of(client),
        _kvcache.rules(softmax_scale, causal, window_size, softcap),
    )
    _refuse_descales((q_descale, k_descale, v_descale))
    if attention_chunk:
        raise UnsupportedError("attention_chunk is set, but a cache takes only windows")
    sides: list[tuple[str, Any, Any]] = [("q", q, cu_seqlens_q), ("k", k, cu_seqlens_k_new)]
    for name, x, cuts in sides:
        if cuts is not None:
            check_axes("[sequences + 1]", range(1, 2), **{f"the boundaries of {name}": cuts})
            check_axes("[tokens, heads, dim]", range(3, 4), **{name: x})
        elif name == "q" or x is not None:
            check_axes("[batch, tokens, heads, dim]", range(4, 5), **{name: x})
    tensors = {"q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}
    tensors |= {"block_table": page_table, "first_keys": cache_leftpad}
    tensors |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_new": cu_seqlens_k_new}
    sequences = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    _kvcache.locate(engine, tensors, sequences, cache_seqlens, cache_batch_idx)
    _kvcache.rotate(tensors, options, (rotary_cos, rotary_sin), rotary_interleaved, rotary_seqlens)
    if qv is not None:
        _as_latent(tensors, qv)
    most_queries = (
        len(q) if max_seqlen_q is None else _options.integer("max_seqlen_q", max_seqlen_q)
    )
    out, lse = _kvcache.step(engine, tensors, options, (most_queries, 0 if k is None else len(k)))
    return (out, lse) if return_softmax_lse else out
