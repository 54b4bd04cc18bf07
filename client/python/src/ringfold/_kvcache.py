"""The drop-ins on a cache of the caller's, which an engine reads and appends to where it lies."""

import math
from typing import Any

import torch
from torch import Tensor

from ringfold import _arguments, _arrays, _autograd, _options
from ringfold._arguments import check_axes
from ringfold._engine import Engine
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._ranks import Attender


def engine_of(client: Attender | None) -> Engine:
    if not isinstance(engine := _autograd.choose(client), Engine):
        raise UnsupportedError(
            f"a cache of the caller's, or a block_table, needs an Engine, not this "
            f"{type(engine).__name__}: a service keeps keys and values in contexts"
        )
    return engine


def rules(scale: float | None, causal: bool, window_size: Any, softcap: float) -> dict[str, Any]:
    window = [max(side, -1) for side in _arguments.pair("window_size", window_size)]
    return {"scale": scale, "causal": causal, "window": window, "softcap": softcap}


def locate(
    engine: Engine,
    tensors: dict[str, Any],
    sequences: int,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
) -> None:
    """Adds `lengths`, and a `block_table` if there are indices."""
    q, cache, table = tensors["q"], tensors["k_cache"], tensors["block_table"]
    check_axes(
        "[pages, tokens, heads, dim]", range(4, 5), k_cache=cache, v_cache=tensors["v_cache"]
    )
    if table is not None:
        check_axes("[sequences, pages]", range(2, 3), block_table=table)
    elif engine.world > 1:
        raise InvalidArgumentError(
            "there is no block_table; expected one, since ranks take turns by page"
        )
    if cache_batch_idx is not None:
        if table is not None:
            raise InvalidArgumentError(
                "cache_batch_idx and a block_table are both given; expected one"
            )
        check_axes("[sequences]", range(1, 2), cache_batch_idx=cache_batch_idx)
        tensors["block_table"] = cache_batch_idx[:, None]
    if cache_seqlens is None:
        if tensors["k"] is not None:
            raise InvalidArgumentError("k is given without cache_seqlens, which says where it goes")
        cache_seqlens = cache.shape[1] * (1 if table is None else table.shape[1] * engine.world)
    if not isinstance(cache_seqlens, Tensor) or cache_seqlens.ndim == 0:
        length = _options.integer("cache_seqlens", cache_seqlens, bits=32)
        cache_seqlens = torch.full((sequences,), length, dtype=torch.int32, device=q.device)
    if cache_seqlens.shape != (sequences,):
        raise InvalidArgumentError(
            f"cache_seqlens has shape {list(cache_seqlens.shape)}; expected [{sequences}]"
        )
    tensors["lengths"] = cache_seqlens


def _rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`places` broadcasts to x's axes before its heads."""
    if places.is_cpu and places.numel() and not 0 <= places.min() <= places.max() < len(cos):
        raise InvalidArgumentError(
            f"rotary_cos has {len(cos)} rows; expected one for position {int(places.max())}"
        )
    half = cos.shape[1]
    cos, sin = (table[places].unsqueeze(-2).float() for table in (cos, sin))
    halves = slice(half), slice(half, 2 * half)
    first, second = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else halves
    result = x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def rotate(
    tensors: dict[str, Any],
    options: dict[str, Any],
    tables: tuple[Any, Any],
    interleaved: bool,
    starts: Tensor | None = None,
) -> None:
    """Applies rotary embeddings to q and k, which begin at `starts` or else at the lengths."""
    cos, sin = tables
    if cos is None and sin is None:
        return
    check_axes(
        "[positions, half the rotated elements]", range(2, 3), rotary_cos=cos, rotary_sin=sin
    )
    if tensors["k"] is None or cos.shape != sin.shape or 2 * cos.shape[1] > tensors["q"].shape[-1]:
        raise InvalidArgumentError(
            f"rotary_cos and rotary_sin have shapes {list(cos.shape)} and {list(sin.shape)}; "
            "expected one shape, for no more elements than q has, and a k to append"
        )
    starts = (tensors["lengths"] if starts is None else starts).to(cos.device, torch.int64)
    # As in FlashAttention, queries that have no diagonal are all at the first position.
    has_diagonal = options["causal"] or max(options["window"]) >= 0
    for name, cuts, step in ("q", "cu_seqlens_q", int(has_diagonal)), ("k", "cu_seqlens_new", 1):
        tokens = torch.arange(tensors[name].shape[-3], device=cos.device)
        if (boundaries := tensors.get(cuts)) is None:
            places = starts[:, None] + step * tokens
        else:
            boundaries = boundaries.to(tokens)
            owners = torch.searchsorted(boundaries[1:-1].contiguous(), tokens, right=True)
            places = (starts[owners] + step * (tokens - boundaries[owners])) * (
                tokens < boundaries[-1]
            )
        tensors[name] = _rotated(tensors[name], places, cos, sin, interleaved)


def step(
    engine: Engine, tensors: dict[str, Any], options: dict[str, Any], most: tuple[int, int] = (0, 0)
) -> tuple[Tensor, Tensor]:
    given = {name: x for name, x in tensors.items() if x is not None}
    for name, x in given.items():
        _arguments.check_tensor(name, x)
    if "alibi_slopes" in given:
        given["alibi_slopes"] = given["alibi_slopes"].float()
    out, lse = engine._step_on_cache(given, options, most)
    return _arrays.like(given["q"], out), _arrays.like(given["q"], lse)


def with_infinite_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 gives +inf for a row that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)


@_autograd.uncompiled
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    client: Attender | None = None,
) -> Any:
    """As FlashAttention-2's `flash_attn_with_kvcache`, for an engine, with pages of any size.

    It writes k and v into the caches from `cache_seqlens` on, and then attends. It does not advance
    `cache_seqlens`. `num_splits` tunes the original and changes no result, so any value is taken.

    In a group, page p of a sequence is on rank p % world, in column p // world of that rank's
    `block_table`. All the other tensors are the same on every rank, and so are the results.
    """
    engine, options = engine_of(client), rules(softmax_scale, causal, window_size, softcap)
    check_axes("[batch, tokens, heads, dim]", range(4, 5), q=q, **{} if k is None else {"k": k})
    tensors = {"q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache}
    tensors |= {
        "block_table": block_table,
        "first_keys": cache_leftpad,
        "alibi_slopes": alibi_slopes,
    }
    locate(engine, tensors, len(q), cache_seqlens, cache_batch_idx)
    rotate(tensors, options, (rotary_cos, rotary_sin), rotary_interleaved)
    out, lse = step(engine, tensors, options)
    return (out, with_infinite_lse(lse)) if return_softmax_lse else out


@_autograd.uncompiled
def attend_varlen(
    client: Attender | None,
    tensors: dict[str, Any],
    cu_seqlens_k: Tensor,
    most_queries: int,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """For `flash_attn_varlen_func` with a block_table."""
    engine = engine_of(client)
    check_axes("[tokens, heads, dim]", range(3, 4), q=tensors["q"])
    check_axes(
        "[sequences + 1]",
        range(1, 2),
        cu_seqlens_q=tensors["cu_seqlens_q"],
        cu_seqlens_k=cu_seqlens_k,
    )
    locate(engine, tensors, len(tensors["cu_seqlens_q"]) - 1, cu_seqlens_k.diff(), None)
    return step(engine, tensors, options, (_options.integer("max_seqlen_q", most_queries), 0))
