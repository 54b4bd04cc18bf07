"""The drop-in for PyTorch's own attention."""

import math

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from ringfold import _autograd, _handles, _options
from ringfold._arguments import check_axes, flag
from ringfold._errors import InvalidArgumentError
from ringfold._ranks import Attender


def _is_ready(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    """Whether tensors of these shapes are a request as they are, with nothing to broadcast."""
    if not len(q) == len(k) == len(v) == 4 or not q[0] == k[0] == v[0] or k[1] != v[1]:
        return False
    return q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)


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
    client: Attender | None = None,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`.

    Tensors are [..., heads, tokens, dim], and `is_causal` lines up the first query with the first
    key.
    """
    check_axes("[..., tokens, dim]", range(2, 65), query=query, key=key, value=value)
    if attn_mask is not None and is_causal:
        raise InvalidArgumentError("attn_mask and is_causal are both set; expected at most one")
    query, key, value = map(_autograd.autocast, (query, key, value))
    enable_gqa = flag("enable_gqa", enable_gqa)
    is_ready = _is_ready(query.shape, key.shape, value.shape, enable_gqa)
    leading = tuple(query.shape[:2]) if is_ready else _leading_shape(query, key, value, enable_gqa)
    batch, heads, lengths = leading[:-1], leading[-1], (query.shape[-2], key.shape[-2])

    client = _autograd.choose(client)
    is_whole = not _handles.has_peers(client)  # A rank has its own tokens, but the whole mask.

    options: _options.RankOptions = {"causal": is_causal, "diagonal": "top-left"}
    if isinstance(attn_mask, CausalBias):
        if is_whole and (attn_mask.seq_len_q, attn_mask.seq_len_kv) != lengths:
            raise InvalidArgumentError(
                f"attn_mask is a causal bias for lengths other than {lengths}"
            )
        lower = attn_mask.variant == CausalVariant.LOWER_RIGHT
        options = {"causal": True, "diagonal": "bottom-right" if lower else "top-left"}
    elif attn_mask is not None:
        check_axes("[..., queries, keys]", range(65), attn_mask=attn_mask)
        tokens = lengths if is_whole else (1, 1, *attn_mask.shape)[-2:]
        mask = _autograd.unexpand(_autograd.autocast(attn_mask), (*leading, *tokens))
        shared = math.prod(mask.shape[:-3]) == 1
        options["attn_mask"] = _fold(mask, mask.shape[:-3] if shared else batch, mask.shape[-3])

    options |= {"layout": "bhsd", "scale": scale, "dropout": dropout_p}
    if is_ready:
        return _autograd.attend(client, query, key, value, **options)[0]

    # A KV head that several query heads read is sent once.
    kv_heads = math.lcm(*((1, *x.shape)[-3] for x in (key, value)))
    q, k, v = _fold(query, batch, heads), _fold(key, batch, kv_heads), _fold(value, batch, kv_heads)
    out, _ = _autograd.attend(client, q, k, v, **options)
    out = out.reshape(*leading, *out.shape[-2:])
    return out[0] if query.ndim == key.ndim == value.ndim == 2 else out
