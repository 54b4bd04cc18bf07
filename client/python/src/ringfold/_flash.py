"""The drop-ins for FlashAttention-2, and what those for its relatives share with them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ringfold import _arguments, _autograd, _kvcache
from ringfold._arguments import check_axes
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._ranks import Attender

# cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k.
Boundaries = tuple[Tensor, Tensor, int, int]


def unpack(name: str, packed: Tensor, is_varlen: bool = False) -> tuple[Tensor, ...]:
    """The views of "kv" or "qkv": one for each letter."""
    expected = f"[{'' if is_varlen else 'batch, '}tokens, {len(name)}, heads, dim]"
    _arguments.check_tensor(name, packed)
    if packed.ndim != (4 if is_varlen else 5) or packed.shape[-3] != len(name):
        raise InvalidArgumentError(f"{name} has shape {list(packed.shape)}; expected {expected}")
    return packed.unbind(-3)


def attend(
    client: Attender | None,
    qkv: Sequence[Tensor],
    boundaries: Boundaries | None,
    window_size: tuple[int, int],
    options: dict[str, Any],
    **further: Any,
) -> tuple[Tensor, Tensor]:
    """Attention on FlashAttention's tensors, which are packed if they have `boundaries`."""
    q, k, v = qkv
    # FlashAttention takes any negative side as unbounded.
    options["window"] = [max(side, -1) for side in _arguments.pair("window_size", window_size)]
    if boundaries is None:
        check_axes("[batch, tokens, heads, dim]", range(4, 5), q=q, k=k, v=v)
        return _autograd.call(client, qkv, options, **further)
    check_axes("[tokens, heads, dim]", range(3, 4), q=q, k=k, v=v)
    if k.shape[0] != v.shape[0]:
        raise InvalidArgumentError(f"v has {len(v)} tokens; expected the {len(k)} of k")
    cuts = {"cu_seqlens_q": boundaries[0], "cu_seqlens_k": boundaries[1]}
    check_axes("[sequences + 1]", range(1, 2), **cuts)
    further["max_seqlen_q"] = _arguments.integer("max_seqlen_q", boundaries[2])
    further["max_seqlen_k"] = _arguments.integer("max_seqlen_k", boundaries[3])
    return _autograd.call(client, qkv, {**options, **cuts}, **further)


def _flash(
    client: Attender | None, qkv: Sequence[Tensor], boundaries: Boundaries | None, rules: Any
) -> Any:
    dropout, scale, causal, window_size, softcap, alibi_slopes, return_attn_probs = rules
    if return_attn_probs and dropout:
        raise UnsupportedError(
            "return_attn_probs is set with dropout_p, but Ringfold never forms the probabilities: "
            "ringfold.torch.attention returns lse"
        )
    options = {"dropout": dropout, "scale": scale, "causal": causal, "softcap": softcap}
    options["alibi_slopes"] = alibi_slopes
    out, lse = attend(_autograd.choose(client), qkv, boundaries, window_size, options)
    if not return_attn_probs:
        return out
    return out, _kvcache.with_infinite_lse(lse), out.new_empty(0)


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
    client: Attender | None = None,
) -> Any:
    """As FlashAttention-2's `flash_attn_func`, and for float32 too.

    Tensors are [batch, tokens, heads, dim], and `causal` lines up the last query with the last key.
    The backward pass is deterministic, whatever `deterministic` is.

    Returns:
        out, or with `return_attn_probs` `(out, lse, probabilities)`. As in the original, lse is
        [batch, heads, tokens] and +inf for a row that sees no key, and the probabilities are
        empty. With dropout it raises.
    """
    rules = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    return _flash(client, (q, k, v), None, rules)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    client: Attender | None = None,
) -> Any:
    """`flash_attn_func`, with k and v as [batch, tokens, 2, heads, dim]."""
    rules = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    return _flash(client, (q, *unpack("kv", kv)), None, rules)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    client: Attender | None = None,
) -> Any:
    """`flash_attn_func`, with q, k and v as [batch, tokens, 3, heads, dim]."""
    rules = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    return _flash(client, unpack("qkv", qkv), None, rules)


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
    client: Attender | None = None,
) -> Any:
    """As FlashAttention-2's `flash_attn_varlen_func`: `flash_attn_func` for packed sequences.

    Tensors are [tokens, heads, dim], and lse is [heads, tokens]. Tokens after the last boundary are
    padding and are not sent: their out and gradients are zero, and their lse is +inf.

    With `block_table`, k and v are caches as in `flash_attn_with_kvcache`, without gradients.
    """
    if block_table is not None:
        if dropout_p:
            raise UnsupportedError(
                "block_table and dropout_p are both set; a cache takes no dropout"
            )
        tensors = {"q": q, "k": None, "k_cache": k, "v_cache": v, "block_table": block_table}
        tensors |= {"cu_seqlens_q": cu_seqlens_q, "alibi_slopes": alibi_slopes}
        options = _kvcache.rules(softmax_scale, causal, window_size, softcap)
        out, lse = _kvcache.attend_varlen(client, tensors, cu_seqlens_k, max_seqlen_q, options)
        return (
            (out, _kvcache.with_infinite_lse(lse), out.new_empty(0)) if return_attn_probs else out
        )
    boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    rules = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    return _flash(client, (q, k, v), boundaries, rules)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    *,
    client: Attender | None = None,
) -> Any:
    """`flash_attn_varlen_func`, with k and v as [tokens, 2, heads, dim]."""
    boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    rules = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    return _flash(client, (q, *unpack("kv", kv, is_varlen=True)), boundaries, rules)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    client: Attender | None = None,
) -> Any:
    """`flash_attn_varlen_func`, with q, k and v as [tokens, 3, heads, dim]."""
    boundaries = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    rules = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    return _flash(client, unpack("qkv", qkv, is_varlen=True), boundaries, rules)
