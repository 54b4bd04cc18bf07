"""The gradient of a floating `attn_mask`, which the kernels do not give.

It is the gradient of the scores, P * (dP - sum(P * dP) + dlse), summed over the axes on which the
mask broadcasts. This module forms it in float32, by the rules of docs/requests.md, for a block of
whole rows at a time. Whole rows have their own softmax, which stays exact where a large bias has
made lse coarse.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ringfold import _handles, _shares
from ringfold._errors import UnsupportedError

# The elements in a block of scores, and in a block of keys and values. A block has at least one
# row, and one head of keys.
BLOCK = 2**20


def _mix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _mix32(x: Tensor) -> Tensor:
    """On the bits of int32, whose shift to the right repeats the sign."""
    x = (x ^ (x >> 16 & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13 & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ (x >> 16 & 0xFFFF)


def _part(mask: Tensor, axis: int, index: slice | Tensor) -> Tensor:
    """Indexes an axis, unless the mask broadcasts on it."""
    return mask if mask.shape[axis] == 1 else mask[(*[slice(None)] * axis, index)]


def _index(rows: Tensor) -> slice | Tensor:
    """Rising rows as a slice if they have no gap, which saves a copy."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first + 1 == len(rows) else rows


def _filled(x: Tensor, hidden: Tensor | None, value: float) -> Tensor:
    return x if hidden is None else x.masked_fill_(hidden, value)


@dataclass
class _Sequence:
    """The rules within one sequence. Its tensors are on q's device, but for the mask."""

    index: int
    queries: int
    keys: int
    options: dict[str, Any]

    def ahead(self, rows: Tensor) -> Tensor:
        """[rows,keys]: how far each key is past the diagonal."""
        diagonal = self.options.get("diagonal", "bottom-right")
        if diagonal == "valid-end":
            diagonal = int(self.options["kv_valid_length"][self.index]) - self.queries
        offset: int = {"bottom-right": self.keys - self.queries, "top-left": 0}.get(
            diagonal, diagonal
        )
        offset = min(max(offset, -(2**62)), 2**62)
        return torch.arange(self.keys, device=rows.device) - (rows[:, None] + offset)

    def _own(self, name: str, device: torch.device) -> Tensor:
        """Its row of a tensor that has an element for each key."""
        rows: Tensor = self.options[name].reshape(-1, self.keys)
        return rows[self.index % len(rows)].to(device, torch.int64)

    def _picked(self, rows: Tensor) -> Tensor:
        given = self.options["key_indices"]
        own = given.reshape(-1, given.shape[-1])[
            (rows + self.index * self.queries).to(given.device)
        ]
        seen = torch.zeros(len(rows), self.keys + 1, dtype=torch.bool, device=rows.device)
        return seen.scatter_(1, own.to(rows) + 1, True)[:, 1:]

    def _in_blocks(self, heads: slice, rows: Tensor) -> Tensor:
        mask, (height, width) = self.options["block_mask"], self.options["block_size"]
        mask, keys = mask[(None,) * (4 - mask.ndim)], torch.arange(self.keys, device=rows.device)
        own = _part(mask[self.index % len(mask)], 0, heads).to(rows)
        kinds = _part(_part(own, 1, rows // height), 2, keys // width)
        if (patterns := self.options.get("block_patterns")) is None or not len(patterns):
            return kinds != 0
        places = (kinds - 2).clamp(min=0), rows[:, None] % height, keys % width
        return torch.where(kinds < 2, kinds != 0, patterns.to(rows.device)[places])

    def visible(self, heads: slice, rows: Tensor, ahead: Tensor) -> Tensor:
        """Broadcasts to [heads,rows,keys]. By every rule but the dense mask."""
        left, right = self.options.get("window", (-1, -1))
        right = 0 if self.options.get("causal") else right
        seen = torch.ones_like(ahead, dtype=torch.bool) if right < 0 else ahead <= right
        if left >= 0:
            seen &= ahead >= -left
        if "kv_valid_length" in self.options:
            seen[:, int(self.options["kv_valid_length"][self.index]) :] = False
        if "key_mask" in self.options:
            seen &= self._own("key_mask", rows.device) != 0
        if "position_ids" in self.options:
            ids = self._own("position_ids", rows.device)
            documents = (ids.diff(prepend=ids[:1]) != 1).cumsum(0)
            seen &= documents[rows, None] == documents
        if "key_indices" in self.options:
            seen &= self._picked(rows)
        return seen & self._in_blocks(heads, rows) if "block_mask" in self.options else seen

    def kept(self, heads: slice, rows: Tensor) -> Tensor:
        """[heads,rows,keys]: the weights that dropout keeps."""
        salts = np.arange(heads.start, heads.stop, dtype=np.uint64) | np.uint64(self.index << 32)
        salts = _mix64(_mix64(np.array([self.options["seed"]], np.uint64)) ^ salts)
        queries = (rows + self.index * self.queries).numpy(force=True).astype(np.uint64)
        hashes = torch.from_numpy(_mix64(salts[:, None] ^ queries).view(np.int64))[..., None]
        hashes = hashes.to(rows.device)
        keys = torch.arange(self.keys, device=rows.device) + self.index * self.keys
        draws = _mix32(_mix32(keys.int() ^ hashes.int()) + (hashes >> 32).int())
        # To flip the sign bits makes a signed comparison an unsigned one.
        return (draws ^ -(2**31)) >= int(self.options["dropout"] * 2**32) - 2**31

    def weights(self, heads: slice, rows: Tensor, dots: Tensor) -> tuple[Tensor, Tensor | None]:
        """[heads,rows,keys]: the softmax of `dots`, which it overwrites, and any hidden keys."""
        mask, ahead = self.options["attn_mask"], self.ahead(rows)
        given = _part(
            _part(mask[self.index % len(mask)], 0, heads), 1, _index(rows.to(mask.device))
        )
        largest = torch.finfo(torch.float32).max
        if given.dtype == torch.float64:
            given = given.where(given.isinf(), given.clamp(-largest, largest))
        bias, seen = given.to(dots), self.visible(heads, rows, ahead)
        bias = bias if seen.all() else bias.where(seen, -math.inf)

        # As in engine/problem/bias.h: a bias far below its row's top hides its key, and the top is
        # taken out first, unless it is large enough to absorb the scores.
        top = bias.amax(-1, keepdim=True)
        floor = -65504.0 if given.dtype == torch.float16 else -(2.0**100)
        limit = torch.full_like(top, floor).where(top > floor / 2, -math.inf)
        hidden = None if (bias.amin(-1, keepdim=True) > limit).all() else bias <= limit
        top = top.where(top.abs() < 2**24, 0)

        if softcap := self.options.get("softcap"):
            dots.div_(softcap).tanh_().mul_(softcap)
        if (slopes := self.options.get("alibi_slopes")) is not None:
            slopes = slopes[self.index] if slopes.ndim == 2 else slopes
            dots -= slopes[heads, None, None].to(dots) * ahead.abs()
        scores = _filled(dots.add_(bias - top), hidden, -math.inf)
        if (sinks := self.options.get("sinks")) is not None:
            sinks = (sinks[heads, None, None].to(dots) - top).expand(*scores.shape[:2], 1)
            scores = torch.cat([scores, sinks], -1)
        return _filled(scores.softmax(-1)[..., : self.keys], hidden, 0), hidden


def _positions(
    client: Any, lengths: list[int], options: dict[str, Any]
) -> list[tuple[Tensor, int]]:
    """For queries and for keys: the places of this process's tokens, and the whole length."""
    if not _handles.has_peers(client):
        return [(torch.arange(length), length) for length in lengths]
    by_rank, order = client.all_gather(lengths), options.get("order", client.order)
    given = options.get("ranges"), options.get("kv_ranges", options.get("ranges"))
    held = []
    for counts, ranges in zip(zip(*by_rank, strict=True), given, strict=True):
        if ranges is None and order == "contiguous":
            ranges = [(sum(counts[: client.rank]), sum(counts[: client.rank + 1]))]
        elif ranges is None:
            ranges = _shares.cut(sum(counts), client.rank, client.world, order)
        held.append((torch.cat([torch.arange(*x) for x in [(0, 0), *ranges]]), sum(counts)))
    return held


def _whole(client: Any, own: Tensor, places: Tensor, tokens: int) -> Tensor:
    """Every rank's tokens of [tokens,heads,dim], in order."""
    if not _handles.has_peers(client):
        return own.float()
    device = "cuda" if dist.get_backend(client.group) == "nccl" and own.is_cpu else own.device
    whole = torch.zeros(tokens, *own.shape[1:], dtype=torch.float32, device=device)
    whole[places] = own.to(whole)
    dist.all_reduce(whole, group=client.group)
    return whole.to(own.device)


def _slices(length: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(i, min(i + step, length)) for i in range(0, length, step))


def _of_sequence(n: int, length: int, places: Tensor, is_packed: bool) -> tuple[Any, Tensor]:
    """The index of sequence n's tokens in this process's tensors, and their places within it."""
    if not is_packed:
        return n, places
    first, end = torch.searchsorted(places, torch.tensor([n * length, (n + 1) * length])).tolist()
    return slice(first, end), places[first:end] - n * length


def _add(total: Tensor, heads: slice, rows: Tensor, block: Tensor) -> None:
    """Adds [heads,rows,keys] to one sequence's part of the gradient, which may broadcast."""
    total = _part(total, 0, heads)
    if total.shape[1] == 1:
        total += block.sum_to_size(total.shape)
    else:
        total[:, _index(rows)] += block.sum_to_size(len(total), len(rows), total.shape[2])


def compute(
    client: Any,
    qkv: tuple[Tensor, ...],
    dout: Tensor | None,
    dlse: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """The part of the gradient that this process's queries give. `dlse` has out's axes.

    The client has accepted the same tensors and options.
    """
    if "share" in options:
        raise UnsupportedError(
            "attn_mask requires grad, which needs the other producers' keys: "
            "use ringfold.Producer(client, group) instead of share="
        )
    mask = options["attn_mask"]
    options = options | {"attn_mask": mask[(None,) * (4 - mask.ndim)]}
    tensors: list[Any] = [*qkv, dout, dlse]
    if options.get("layout") == "bhsd":
        tensors = [x if x is None else x.transpose(-2, -3) for x in tensors]
    q, k, v, dout, dlse = tensors
    total: Tensor = q.new_zeros(options["attn_mask"].shape, dtype=torch.float32)

    (q_places, queries), (k_places, keys) = _positions(client, [q.shape[-3], k.shape[-3]], options)
    is_packed = q.ndim == 3
    sequences = len(options.get("cu_seqlens_q", (0, 0))) - 1 if is_packed else len(q)
    if is_packed and sequences:
        queries, keys = queries // sequences, keys // sequences
    dim, group = q.shape[-1], q.shape[-2] // k.shape[-2]
    kv_blocks = _slices(k.shape[-2], BLOCK // max(keys * max(dim + v.shape[-1], group), 1))

    with torch.autocast(q.device.type, enabled=False):
        for n, kv_heads in itertools.product(range(sequences if keys else 0), kv_blocks):
            sequence = _Sequence(n, queries, keys, options)
            own_keys, places = _of_sequence(n, keys, k_places, is_packed)
            kv = torch.cat([k[own_keys][:, kv_heads], v[own_keys][:, kv_heads]], -1)
            kv = _whole(client, kv, places, keys).permute(1, 2, 0)  # [kv_heads,D+Dv,keys]
            own, places = _of_sequence(n, queries, q_places, is_packed)
            heads = slice(kv_heads.start * group, kv_heads.stop * group)
            for part in _slices(len(places), BLOCK // (len(kv) * group * keys)):
                rows = places[part].to(q.device)
                by_head = [
                    x if x is None else x[own][part, heads].transpose(0, 1).float()
                    for x in (q, dout, dlse)
                ]
                block = _score_gradient(sequence, heads, rows, kv, *by_head)
                _add(total[n % len(total)], heads, rows, block)
    return total.view(mask.shape).to(mask)


def _times(x: Tensor, kv: Tensor) -> Tensor:
    """[heads,rows,dim] times [kv_heads,dim,keys]."""
    return (x.reshape(len(kv), -1, x.shape[2]) @ kv).view(*x.shape[:2], -1)


def _score_gradient(
    sequence: _Sequence, heads: slice, rows: Tensor, kv: Tensor, *by_head: Any
) -> Tensor:
    """[heads,rows,keys], from q, dout and dlse as [heads,rows,dim]. The last two may be None."""
    (q, dout, dlse), options = by_head, sequence.options
    dim = q.shape[2]
    dots = _times(q * options.get("scale", dim**-0.5), kv[:, :dim])
    weights, hidden = sequence.weights(heads, rows, dots)
    if dout is None:
        return _filled(weights.mul_(dlse), hidden, 0)
    dweights = _filled(_times(dout, kv[:, dim:]), hidden, 0)
    if dropout := options.get("dropout"):
        dweights.masked_fill_(~sequence.kept(heads, rows), 0).div_(1 - dropout)
    shift = dweights.mul_(weights).sum(-1, keepdim=True)
    return _filled(dweights.addcmul_(weights, -shift if dlse is None else dlse - shift), hidden, 0)
