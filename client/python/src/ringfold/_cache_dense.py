"""Reads a step's rules from dense masks and biases, which broadcast to [B,H,queries,keys]."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ringfold._cache_plans import NotServedError, Visibility

# Models mask with their type's lowest value, of which float16's is the highest.
MOST_HIDING = torch.finfo(torch.float16).min


def hides(term: Tensor) -> Tensor:
    """Where something that is added to scores is a mask."""
    return term <= torch.finfo(term.dtype).min


def visibility(hidden: Sequence[Tensor], shape: tuple[int, ...]) -> Visibility:
    """For masks that together are padding, and perhaps causality."""
    batch, _, queries, keys = shape
    if not hidden:
        return Visibility(causal=queries == 1)
    shown = ~functools.reduce(torch.logical_or, hidden)
    real = shown[:, 0, -1].expand(batch, keys)
    padding = real[:, None, None]
    if queries > 1 and not (shown != padding).any():
        return Visibility(False, real)
    if (shown != padding.expand(-1, 1, queries, -1).tril(keys - queries)).any():
        raise NotServedError("has a mask that is more than padding and causality")
    return Visibility(True, real)


def slopes(biases: Sequence[Tensor], seen: Visibility, shape: tuple[int, ...]) -> Tensor:
    """[B,H], for a bias that rises evenly from one token that is not padding to the next."""
    batch, heads, _, keys = shape
    if len(biases) > 1 or biases[0].shape[2] > 1 or not seen.causal:
        raise NotServedError("adds a position bias")
    bias = biases[0][:, :, 0].expand(batch, heads, keys).cpu().double()
    real = torch.ones(batch, keys, device="cpu") if seen.padding is None else seen.padding.cpu()
    counts = real.cumsum(1)[:, None].double()
    first, last = (x.argmax(2, True).expand(-1, heads, 1) for x in (counts.clamp(max=1), counts))
    start = bias.gather(2, first)
    rise = (bias.gather(2, last) - start) / (counts[..., -1:] - 1).clamp(min=1)
    errors, sizes = (x.abs() * real[:, None] for x in (start + rise * (counts - 1) - bias, bias))
    # The model has rounded each element, and the two from which the slope is taken.
    is_close = errors <= 2 * torch.finfo(biases[0].dtype).eps * sizes.amax(2, True)
    # That keeps them in order.
    rising = bias.where(rise >= 0, -bias).where(real[:, None].bool(), -torch.inf)
    is_in_order = (rising == rising.cummax(2).values) | rising.isinf()
    if not (is_close & is_in_order).all():
        raise NotServedError("adds a position bias")
    return rise[..., 0].float()
