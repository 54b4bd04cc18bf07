"""Attention written out, for PyTorch's autograd in float64."""

import math

import torch

from tests.support import reference


def dense_blocks(blocks, size, patterns, queries, keys):
    tiles = [torch.zeros(1, *size), torch.ones(1, *size), *[patterns] * (patterns is not None)]
    counts = math.ceil(queries / size[0]), math.ceil(keys / size[1])
    tiled = torch.cat(tiles).bool()[blocks.long().expand(*blocks.shape[:-2], *counts)]
    return tiled.transpose(-2, -3).flatten(-2).flatten(-3, -2)[..., :queries, :keys]


def attention(q, k, v, attn_mask=None, sinks=None, **options):
    """`(out, lse)` for [B,S,H,D], in the default layouts, with a client's keywords."""
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scale = options.pop("scale", None)
    s = torch.einsum("bihd,bjhd->bhij", q, k) * (dim**-0.5 if scale is None else scale)
    if softcap := options.pop("softcap", 0):
        s = softcap * torch.tanh(s / softcap)

    valid = options.pop("kv_valid_length", torch.tensor([keys]))[:, None, None, None]
    diagonal = options.pop("diagonal", "bottom-right")
    named = {"bottom-right": keys - queries, "top-left": 0, "valid-end": valid - queries}
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - named.get(diagonal, diagonal)
    left, right = (math.inf if side < 0 else side for side in options.pop("window", (-1, -1)))
    right = 0 if options.pop("causal", False) else right
    seen = (torch.arange(keys) < valid) & (-left <= ahead) & (ahead <= right)
    if (key_mask := options.pop("key_mask", None)) is not None:
        seen = seen & key_mask[:, None, None].bool()
    if (ids := options.pop("position_ids", None)) is not None:
        documents = torch.nn.functional.pad((ids.diff() != 1).cumsum(1), (1, 0))
        seen = seen & (documents[:, None, :, None] == documents[:, None, None])
    if (indices := options.pop("key_indices", None)) is not None:
        seen = seen & (indices[:, None, :, :, None] == torch.arange(keys)).any(3)
    if (blocks := options.pop("block_mask", None)) is not None:
        patterns = options.pop("block_patterns", None)
        seen = seen & dense_blocks(blocks, options.pop("block_size"), patterns, queries, keys)
    if (slopes := options.pop("alibi_slopes", None)) is not None:
        s = s - slopes[..., None, None] * ahead.abs()

    e = (s if attn_mask is None else s + attn_mask).exp() * seen
    total = e.sum(3) + (0 if sinks is None else sinks.exp()[:, None])
    divisor = total.where(total > 0, 1)
    if dropout := options.pop("dropout", 0):
        kept = reference.kept_by_dropout((batch, heads, queries, keys), dropout, options["seed"])
        e = e * torch.tensor(kept) / (1 - dropout)
    assert options.keys() <= {"seed"}
    out = torch.einsum("bhij,bjhd->bihd", e / divisor[..., None], v)
    return out, divisor.log().where(total > 0, -math.inf)


def packed(q, k, v, cuts_q, cuts_k, **options):
    """The same for [T,H,D], a sequence at a time."""
    parts = [
        x[: cuts[-1]].split(cuts.diff().tolist())
        for x, cuts in [(q, cuts_q), (k, cuts_k), (v, cuts_k)]
    ]
    results = [attention(*(x[None] for x in qkv), **options) for qkv in zip(*parts, strict=True)]
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], 1)


def assert_close(got, want, dtype=torch.float32):
    """For results and gradients, whose inputs were of `dtype`.

    In 16 bits, out is rounded before the backward pass, the gradient after it, and a broadcast
    input's once more: each by half an eps of the largest terms.
    """
    error = reference.FLOAT32_ERROR + 3 * torch.finfo(dtype).eps / 2
    for x, y in zip(got, want, strict=True):
        largest = max([1, *y[y.isfinite()].abs().tolist()])
        torch.testing.assert_close(x.double(), y, rtol=0, atol=error * largest)


def assert_same_gradients(ours, theirs, *inputs):
    """Each gives a tensor or a tuple, and `theirs` runs in float64."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    doubles = [x.double().requires_grad_() for x in inputs]
    got, want = ((x,) if torch.is_tensor(x) else x for x in (ours(*leaves), theirs(*doubles)))
    weights = [torch.randn(x.shape).to(inputs[0].dtype) for x in got]
    gradients, wanted = (
        torch.autograd.grad(ys, xs, list(map(torch.Tensor.to, weights, ys)), materialize_grads=True)
        for ys, xs in [(got, leaves), (want, doubles)]
    )
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs]
    assert_close([*got, *gradients], [*want, *wanted], inputs[0].dtype)
