"""Drop-ins for PyTorch's and FlashAttention's functions, computed by the service.

    ringfold.torch.register(client)
    out = ringfold.torch.scaled_dot_product_attention(q, k, v, is_causal=True)

Each has the signature and conventions of its original, is differentiable, and also takes
`client=`. An argument that Ringfold cannot honour raises `UnsupportedError`.
"""

import math
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.functional import pad

from ringfold import _autograd, _options
from ringfold._client import Client
from ringfold._errors import InvalidArgumentError, UnsupportedError

__all__ = [
    "attention",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "register",
    "scaled_dot_product_attention",
]

_registered: Client | None = None


def register(client: Client | None) -> None:
    """Sets the client of the drop-ins, for every thread. None forgets it."""
    global _registered
    _registered = client if client is None else _autograd.blocking(client)


def _choose(client: Client | None) -> Client:
    if (client := client or _registered) is None:
        raise InvalidArgumentError(
            "there is no client: call ringfold.torch.register(client), or pass client="
        )
    return _autograd.blocking(client)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    client: Client | None = None,
    **options: Unpack[_options.AttentionOptions],
) -> tuple[Tensor, Tensor]:
    """`Client.attention`, with gradients from `out` to q, k, v and `sinks`.

    Without a `seed`, dropout draws one from PyTorch's generator.
    """
    return _autograd.attend(_choose(client), q, k, v, **options)


def _check_axes(expected: str, axes: range, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise _options.invalid(name, type(tensor), "a torch.Tensor")
        if tensor.is_nested:
            raise UnsupportedError(f"{name} is nested; flash_attn_varlen_func takes packed input")
        if tensor.ndim not in axes:
            raise InvalidArgumentError(
                f"{name} has shape {list(tensor.shape)}; expected {expected}"
            )


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The axes of the output before its tokens. The last of them counts heads."""
    shapes = [tuple(x.shape[:-2]) or (1,) for x in (query, key, value)]
    heads = shapes[0][-1]
    if enable_gqa and all(shape[-1] and heads % shape[-1] == 0 for shape in shapes):
        shapes = [(*shape[:-1], heads) for shape in shapes]
    elif enable_gqa:
        raise InvalidArgumentError(
            f"key and value have {shapes[1][-1]} and {shapes[2][-1]} heads; "
            f"expected each to divide the {heads} of query"
        )
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise InvalidArgumentError(
            f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}; expected all but the last two axes to broadcast"
            + ("" if enable_gqa else ", unless enable_gqa is set")
        ) from None


def _fold(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """`x` as [B,heads,...], with all the axes of `batch` in one."""
    x = x.expand(*batch, *((1, *x.shape)[-3:]))
    x = x.reshape(math.prod(batch), *x.shape[-3:])
    if x.shape[1] in (1, heads):
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    client: Client | None = None,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`.

    Tensors are [..., heads, tokens, dim], and `is_causal` lines up the first query with the first
    key.
    """
    _check_axes("[..., tokens, dim]", range(2, 65), query=query, key=key, value=value)
    if attn_mask is not None and is_causal:
        raise InvalidArgumentError("attn_mask and is_causal are both set; expected at most one")
    query, key, value = map(_autograd.autocast, (query, key, value))
    leading = _leading_shape(query, key, value, _options.flag("enable_gqa", enable_gqa))
    batch, heads, lengths = leading[:-1], leading[-1], (query.shape[-2], key.shape[-2])

    options: _options.AttentionOptions = {"causal": is_causal, "diagonal": "top-left"}
    if isinstance(attn_mask, CausalBias):
        if (attn_mask.seq_len_q, attn_mask.seq_len_kv) != lengths:
            raise InvalidArgumentError(
                f"attn_mask is a causal bias for lengths other than {lengths}"
            )
        lower = attn_mask.variant == CausalVariant.LOWER_RIGHT
        options = {"causal": True, "diagonal": "bottom-right" if lower else "top-left"}
    elif attn_mask is not None:
        _check_axes("[..., queries, keys]", range(65), attn_mask=attn_mask)
        mask = _autograd.unexpand(_autograd.autocast(attn_mask), (*leading, *lengths))
        shared = math.prod(mask.shape[:-3]) == 1
        options["attn_mask"] = _fold(mask, mask.shape[:-3] if shared else batch, mask.shape[-3])

    # A KV head that several query heads read is sent once.
    kv_heads = math.lcm(*((1, *x.shape)[-3] for x in (key, value)))
    q, k, v = _fold(query, batch, heads), _fold(key, batch, kv_heads), _fold(value, batch, kv_heads)
    options |= {"layout": "bhsd", "scale": scale, "dropout": dropout_p}
    out, _ = _autograd.attend(_choose(client), q, k, v, **options)
    out = out.reshape(*leading, *out.shape[-2:])
    return out[0] if query.ndim == key.ndim == value.ndim == 2 else out


def _flash(
    client: Client | None,
    qkv: tuple[Tensor, Tensor, Tensor],
    window_size: tuple[int, int],
    return_attn_probs: bool,
    options: _options.AttentionOptions,
) -> Any:
    if return_attn_probs and options["dropout"]:
        raise UnsupportedError(
            "return_attn_probs is set with dropout_p, but Ringfold never forms the probabilities: "
            "ringfold.torch.attention returns lse"
        )
    # FlashAttention takes any negative side as unbounded.
    window: Any = [max(side, -1) for side in _options.integers("window_size", window_size)]
    options["window"] = window
    out, lse = _autograd.attend(_choose(client), *qkv, **options)
    if not return_attn_probs:
        return out
    return out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    client: Client | None = None,
) -> Any:
    """As FlashAttention-2's `flash_attn_func`, and for float32 too.

    Tensors are [batch, tokens, heads, dim], and `causal` lines up the last query with the last key.
    The backward pass is deterministic, whatever `deterministic` is.

    Returns:
        out, or with `return_attn_probs` `(out, lse, probabilities)`. As in the original, lse is
        [batch, heads, tokens] and +inf for a row that sees no key, and the probabilities are
        empty. With dropout it raises.
    """
    _check_axes("[batch, tokens, heads, dim]", range(4, 5), q=q, k=k, v=v)
    options = _options.AttentionOptions(
        dropout=dropout_p,
        scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )
    return _flash(client, (q, k, v), window_size, return_attn_probs, options)


def _check_longest(side: str, cu_seqlens: Tensor, max_seqlen: int) -> None:
    _check_axes("[sequences + 1]", range(1, 2), **{f"cu_seqlens_{side}": cu_seqlens})
    longest = int(cu_seqlens.long().diff().max()) if len(cu_seqlens) > 1 else 0
    if _options.integer(f"max_seqlen_{side}", max_seqlen) < longest:
        raise _options.invalid(f"max_seqlen_{side}", max_seqlen, f"at least the longest, {longest}")


def _without_tail(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    """The tokens before the last boundary. The service refuses one that is out of range."""
    end = int(cu_seqlens.long()[-1]) if len(cu_seqlens) else -1
    return x[:end] if 0 <= end < len(x) else x


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    client: Client | None = None,
) -> Any:
    """As FlashAttention-2's `flash_attn_varlen_func`: `flash_attn_func` for packed sequences.

    Tensors are [tokens, heads, dim], and lse is [heads, tokens]. Tokens after the last boundary are
    padding and are not sent: their out and gradients are zero, and their lse is +inf.
    """
    if block_table is not None:
        raise UnsupportedError("block_table is set, but Ringfold takes no paged keys")
    _check_axes("[tokens, heads, dim]", range(3, 4), q=q, k=k, v=v)
    if len(k) != len(v):
        raise InvalidArgumentError(f"v has {len(v)} tokens; expected the {len(k)} of k")
    _check_longest("q", cu_seqlens_q, max_seqlen_q)
    _check_longest("k", cu_seqlens_k, max_seqlen_k)
    options = _options.AttentionOptions(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        dropout=dropout_p,
        scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )
    qkv = (
        _without_tail(q, cu_seqlens_q),
        _without_tail(k, cu_seqlens_k),
        _without_tail(v, cu_seqlens_k),
    )
    result = _flash(client, qkv, window_size, return_attn_probs, options)
    if not (tail := len(q) - len(qkv[0])):
        return result
    out = pad(result[0] if return_attn_probs else result, (0, 0, 0, 0, 0, tail))
    return (out, pad(result[1], (0, tail), value=math.inf), result[2]) if return_attn_probs else out
