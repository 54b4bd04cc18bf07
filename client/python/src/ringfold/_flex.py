"""The drop-in for FlexAttention. A `BlockMask` becomes `block_mask` and `block_patterns`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from ringfold import _autograd, _handles, _options
from ringfold._arguments import check_axes, flag
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._ranks import Attender

_MOST_ELEMENTS = 2**24  # For which `mask_mod` is evaluated at once.
_UNBOUNDED = 2**30  # The block size of a BlockMask that fits any lengths.


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Bool [B,H,rows,columns], from each row's list of blocks."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    if (is_listed & ((indices < 0) | (indices >= columns))).any():
        raise InvalidArgumentError(f"block_mask lists a block of keys outside its {columns}")
    dense = indices.new_zeros((*counts.shape, columns + 1), dtype=torch.bool)
    dense.scatter_(-1, indices.long().where(is_listed, columns), True)
    return dense[(None,) * (4 - dense.ndim)][..., :columns]


class _Patterns:
    """Numbers the partly visible blocks, so that equal ones are sent once."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._size = size
        self._kinds = {np.packbits(np.full(size, kind, bool)).tobytes(): kind for kind in (0, 1)}

    def kinds_of(self, blocks: Tensor) -> Tensor:
        packed = np.packbits(blocks.flatten(-2).flatten(0, -2).numpy(force=True), axis=1)
        kinds = [self._kinds.setdefault(bits.tobytes(), len(self._kinds)) for bits in packed]
        return torch.tensor(kinds, dtype=torch.int32, device="cpu").view(blocks.shape[:-2])

    def options(self, kinds: Tensor) -> _options.RankOptions:
        if not (patterns := list(self._kinds)[2:]):
            return {"block_size": self._size, "block_mask": kinds.bool()}
        packed = np.frombuffer(b"".join(patterns), np.uint8).reshape(len(patterns), -1)
        bits = np.unpackbits(packed, axis=1, count=self._size[0] * self._size[1]).view(bool)
        given = torch.from_numpy(bits).view(-1, *self._size)
        return {"block_size": self._size, "block_mask": kinds, "block_patterns": given}


def _evaluate(
    mask_mod: Callable[..., Tensor], blocks: Tensor, spans: list[int], shape: list[int]
) -> Tensor:
    """[N,*spans], for `blocks` [N,4] that each span so much of every axis of the scores.

    An axis of batch or heads that `mask_mod` does not read has size 1.
    """
    for axis in reversed(range(4)):
        mask_mod = torch.vmap(mask_mod, tuple(0 if i == axis else None for i in range(4)))
    indices = (
        (blocks[:, axis, None] * span + torch.arange(span, device=blocks.device)).clamp(max=end - 1)
        for axis, (span, end) in enumerate(zip(spans, shape, strict=True))
    )
    seen: Tensor = torch.vmap(mask_mod)(*indices)
    if seen.dtype != torch.bool:
        raise InvalidArgumentError(f"mask_mod gives {seen.dtype}; expected torch.bool")
    return seen[:, : None if seen.stride(1) else 1, : None if seen.stride(2) else 1]


@_autograd.uncompiled
def _blocks(mask: flex.BlockMask, shape: list[int], is_whole: bool) -> _options.RankOptions:
    """For scores of `shape`. Nothing is cached: the tensors that `mask_mod` reads may change."""
    if min(mask.BLOCK_SIZE) < _UNBOUNDED:
        if is_whole and list(mask.seq_lengths) != shape[2:]:
            raise InvalidArgumentError(
                f"block_mask is for {mask.seq_lengths} tokens; expected {tuple(shape[2:])}"
            )
        shape = [*shape[:2], *mask.seq_lengths]
    if 0 in shape:
        return {}
    size = min(mask.BLOCK_SIZE[0], shape[2]), min(mask.BLOCK_SIZE[1], shape[3])
    columns = -(-shape[3] // size[1])
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, columns)
    if any(partial.shape[i] not in (1, shape[i]) for i in (0, 1)):
        raise InvalidArgumentError(
            f"block_mask has the batch and heads {list(partial.shape[:2])}; "
            f"expected them to broadcast to {shape[:2]}"
        )
    kinds = partial.to("cpu", torch.int32)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        kinds |= _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns).cpu()
    if mask.mask_mod is flex.noop_mask or not partial.any():
        return {"block_size": size, "block_mask": kinds.bool()}

    # The lists may broadcast, but `mask_mod` is always given the true row and head.
    spans = [shape[0] // partial.shape[0], shape[1] // partial.shape[1], *size]
    blocks, patterns = partial.nonzero(), _Patterns(size)
    parts = blocks.split(max(1, _MOST_ELEMENTS // int(np.prod(spans))))
    found = torch.cat([patterns.kinds_of(_evaluate(mask.mask_mod, x, spans, shape)) for x in parts])
    kinds = kinds[..., None, None].repeat(1, 1, 1, 1, *found.shape[1:])
    kinds[blocks.cpu().unbind(1)] = found
    return patterns.options(kinds.permute(0, 4, 1, 5, 2, 3).flatten(2, 3).flatten(0, 1))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: flex.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
    client: Attender | None = None,
) -> Any:
    """As `torch.nn.attention.flex_attention.flex_attention`, without a `score_mod`."""
    check_axes("[batch, heads, tokens, dim]", range(4, 5), query=query, key=key, value=value)
    if score_mod is not None and score_mod is not flex._identity:
        raise UnsupportedError(
            "score_mod is given, but Ringfold's kernels run no function of yours. For a softcap, "
            "ALiBi or a bias, ringfold.torch.attention takes softcap, alibi_slopes and attn_mask"
        )
    if kernel_options:
        raise UnsupportedError("kernel_options is given, but it tunes PyTorch's kernels: omit it")
    if return_aux is not None and return_aux.max_scores:
        raise UnsupportedError("return_aux asks for max_scores, but Ringfold gives only lse")
    if (return_lse := flag("return_lse", return_lse)) and return_aux is not None:
        raise InvalidArgumentError("return_lse and return_aux are both set; expected at most one")
    if not flag("enable_gqa", enable_gqa) and query.shape[1] != key.shape[1]:
        raise InvalidArgumentError(
            f"query has {query.shape[1]} heads and key {key.shape[1]}; "
            "expected as many, unless enable_gqa is set"
        )
    client = _autograd.choose(client)
    options: _options.RankOptions = {}
    if block_mask is not None:
        if not isinstance(block_mask, flex.BlockMask):
            raise _options.invalid("block_mask", type(block_mask), "a BlockMask")
        is_whole = not _handles.has_peers(client)  # A rank has its own tokens, but the whole mask.
        options = _blocks(block_mask, [*query.shape[:3], key.shape[2]], is_whole)
    options |= {"layout": "bhsd", "scale": scale}
    q, k, v = (_autograd.autocast(x) for x in (query, key, value))
    k, v = (x.expand(len(q), -1, -1, -1) if len(x) == 1 else x for x in (k, v))
    out, lse = _autograd.attend(client, q, k, v, **options)
    if return_aux is not None:
        return out, flex.AuxOutput(lse=lse if return_aux.lse else None)
    return (out, lse) if return_lse else out
