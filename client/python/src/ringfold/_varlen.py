"""What the varlen drop-ins must read from their boundaries. It runs inside the operators.

With `max_seqlen_q` and `max_seqlen_k`, the boundaries are FlashAttention's: they may end before
the tensors do, and the rest is padding. With a `group` too they are ring-flash-attn's, which count
only one rank's tokens, and every rank has an equal part of each sequence.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ringfold import _options
from ringfold._errors import InvalidArgumentError


def real_tokens(side: str, tokens: int, options: dict[str, Any]) -> int:
    """Takes `max_seqlen_q` or `max_seqlen_k` from `options`. Returns the tokens before padding."""
    if (limit := options.pop(f"max_seqlen_{side}", None)) is None:
        return tokens
    cuts = options[f"cu_seqlens_{side}"].long()
    longest = int(cuts.diff().max()) if len(cuts) > 1 else 0
    if limit < longest:
        raise _options.invalid(f"max_seqlen_{side}", limit, f"at least the longest, {longest}")
    # The client refuses a boundary that is out of range.
    return end if len(cuts) and 0 <= (end := int(cuts[-1])) < tokens else tokens


def pad(x: Tensor, axis: int, tokens: int, value: float = 0) -> Tensor:
    if x.shape[axis] == tokens:
        return x
    shape = list(x.shape)
    shape[axis] = tokens - shape[axis]
    return torch.cat([x, x.new_full(shape, value)], axis)


def make_global(rank: int, world: int, options: dict[str, Any]) -> None:
    """Replaces a rank's own boundaries and `order` with the whole boundaries and its `ranges`."""
    cuts, is_zigzag = options["cu_seqlens_q"], options.pop("order") == "zigzag"
    if cuts.is_floating_point() or cuts.dtype == torch.bool:
        raise InvalidArgumentError(f"cu_seqlens has type {cuts.dtype}; expected integers")
    ranges = []
    for i, (first, end) in enumerate(itertools.pairwise(cuts.tolist())):
        if end < first or (is_zigzag and (end - first) % 2):
            raise InvalidArgumentError(
                f"cu_seqlens gives sequence {i} {end - first} tokens on each rank; expected "
                + ("two equal pieces" if is_zigzag else "0 or more")
            )
        pieces = (rank, 2 * world - 1 - rank) if is_zigzag else (rank,)
        if size := (end - first) // len(pieces):
            ranges += [(first * world + j * size, first * world + (j + 1) * size) for j in pieces]
    whole = cuts.long() * world
    options |= {"cu_seqlens_q": whole, "cu_seqlens_k": whole, "ranges": ranges}
