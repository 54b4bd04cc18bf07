"""Attention in float64, one query at a time, so that rows of a huge request can be checked."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]

DTYPES: dict[str, Any] = {
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
}
# Scores of up to 40 have an absolute error of about 2**-18 in float32, which exp makes relative.
FLOAT32_ERROR = 2e-5


@dataclass(frozen=True)
class Options:
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    diagonal: str | int = "bottom-right"
    scale: float | None = None
    softcap: float = 0
    block_size: tuple[int, int] | None = None

    def flags(self) -> list[str]:
        flags = ["--window", "{},{}".format(*self.window), "--diagonal", str(self.diagonal)]
        flags += [f"--softcap={self.softcap}", *["--causal"] * self.causal]
        if self.block_size is not None:
            flags += ["--block-size", "{},{}".format(*self.block_size)]
        return flags if self.scale is None else [*flags, "--scale", str(self.scale)]


@dataclass
class Expected:
    """For some queries: out [rows, heads, dim] and lse [rows, heads]."""

    out: Array
    lse: Array
    mass: Array  # The sum of weight * |value|, which the error of out scales with.

    def check(self, out: Array, lse: Array, weights_are_rounded: bool = False) -> float:
        """Raises unless the errors are those of float32 and one rounding. Returns out's largest."""
        np.testing.assert_allclose(lse, self.lse, rtol=2**-22, atol=FLOAT32_ERROR)
        kind = ml_dtypes.finfo(out.dtype)
        error = np.abs(out.astype(np.float64) - self.out)
        on_terms = FLOAT32_ERROR + weights_are_rounded * float(kind.eps) / 2
        allowed = on_terms * self.mass + float(kind.eps) / 2 * np.abs(self.out)
        if not (error <= allowed + max(1e-30, float(kind.smallest_subnormal))).all():
            raise AssertionError(f"out is off by up to {error.max()}")
        return float(error.max(initial=0))


def normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> Array:
    return rng.standard_normal(shape, np.float32).astype(DTYPES[dtype])


def boundaries(t: Tensors, name: str) -> Array:
    """Where the sequences of q or k begin and end, with the batch axis flattened."""
    if t[name].ndim == 4:
        return np.arange(len(t[name]) + 1) * int(t[name].shape[1])
    given = t.get(f"cu_seqlens_{name}", t.get("cu_seqlens_q"))
    return np.array([0, len(t[name])]) if given is None else given.astype(np.int64)


def _seen_in_blocks(t: Tensors, size: tuple[int, int], n: int, i: int, j: Array) -> Array:
    """[heads or 1, keys]."""
    mask = t["block_mask"][(None,) * (4 - t["block_mask"].ndim)]
    rows, _, down, across = mask.shape
    kinds: Array = mask[n % rows, :, i // size[0] % down][:, j // size[1] % across].astype(int)
    if "block_patterns" not in t:
        return kinds.astype(bool)
    patterned = t["block_patterns"][np.maximum(kinds - 2, 0), i % size[0], j % size[1]]
    return np.asarray(np.where(kinds < 2, kinds != 0, patterned))


def _bias(t: Tensors, o: Options, n: int, i: int, queries: range, keys: range) -> Array:
    """What is added to query i's scores in sequence n, as [heads, keys]. Hidden keys get -inf."""
    j = np.arange(len(keys))
    valid = int(t["kv_valid_length"][n]) if "kv_valid_length" in t else len(keys)
    named = {
        "bottom-right": len(keys) - len(queries),
        "top-left": 0,
        "valid-end": valid - len(queries),
    }
    ahead = j - i - (named[o.diagonal] if isinstance(o.diagonal, str) else o.diagonal)
    left, right = (np.inf if side < 0 else side for side in o.window)
    seen = (j < valid) & (-left <= ahead) & (ahead <= (0 if o.causal else right))
    if "key_mask" in t:
        seen &= t["key_mask"].ravel()[keys.start : keys.stop] != 0
    if "position_ids" in t:
        ids = t["position_ids"][n % len(t["position_ids"])]
        seen &= np.cumsum(np.append(0, ids[1:] != ids[:-1] + 1)) == np.sum(
            np.diff(ids[: i + 1]) != 1
        )
    if "key_indices" in t:
        seen &= np.isin(j, t["key_indices"].reshape(-1, t["key_indices"].shape[-1])[queries[i]])
    if o.block_size is not None:
        seen = seen & _seen_in_blocks(t, o.block_size, n, i, j)
    bias = np.where(seen, 0, -np.inf) + np.zeros((t["q"].shape[-2], 1))
    if "alibi_slopes" in t:
        slopes = t["alibi_slopes"][n] if t["alibi_slopes"].ndim == 2 else t["alibi_slopes"]
        bias -= np.outer(slopes, np.abs(ahead))
    if "attn_mask" in t:
        mask = t["attn_mask"][(None,) * (4 - t["attn_mask"].ndim)]
        row = mask[n % mask.shape[0], :, i % mask.shape[2]].astype(np.float64)
        if mask.dtype == bool:
            return bias + np.where(row != 0, 0, -np.inf)
        bias += row
    return bias


def attend(t: Tensors, o: Options, rows: Iterable[int] | None = None) -> Expected:
    """`t` is in layout bshd, and `rows` counts queries with the batch axis flattened."""
    q, k, v = (t[name].reshape(-1, *t[name].shape[-2:]) for name in "qkv")
    chosen = list(range(len(q)) if rows is None else rows)
    heads, group = q.shape[1], q.shape[1] // k.shape[1]
    scale = q.shape[2] ** -0.5 if o.scale is None else o.scale
    sinks = t["sinks"].astype(np.float64) if "sinks" in t else np.full(heads, -np.inf)
    q_cuts, k_cuts = boundaries(t, "q"), boundaries(t, "k")
    shape = (len(chosen), heads, v.shape[2])
    want = Expected(np.zeros(shape), np.zeros(shape[:2]), np.zeros(shape))
    for r, row in enumerate(chosen):
        n = int(np.searchsorted(q_cuts, row, side="right")) - 1
        keys = range(k_cuts[n], k_cuts[n + 1])
        bias = _bias(t, o, n, row - q_cuts[n], range(q_cuts[n], q_cuts[n + 1]), keys)
        for h in range(heads):
            seen = np.flatnonzero(bias[h] > -np.inf)
            key, value = (x[keys.start + seen, h // group].astype(np.float64) for x in (k, v))
            s = scale * key @ q[row, h].astype(np.float64)
            s = (o.softcap * np.tanh(s / o.softcap) if o.softcap else s) + bias[h, seen]
            # A huge bias absorbs the score, as it does in float32.
            s = np.where(np.abs(bias[h, seen]) < 2**24, s, s.astype(np.float32))
            top = s.max(initial=max(sinks[h], np.finfo(float).min))
            rest = np.logaddexp.reduce(s - top, initial=sinks[h] - top)
            want.lse[r, h], weights = top + rest, np.exp(s - top - rest)
            want.out[r, h], want.mass[r, h] = weights @ value, weights @ np.abs(value)
    return want


def _mix64(x: Array) -> Array:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> 31)


def _mix32(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ x >> 16)


def kept_by_dropout(shape: tuple[int, int, int, int], probability: float, seed: int) -> Array:
    """Which weights [batch, heads, queries, keys] dropout keeps."""
    n, head, i, j = (x.astype(np.uint64) for x in np.indices(shape, sparse=True))
    # A position counts the tokens of the earlier sequences too.
    query, key = n * shape[2] + i, (n * shape[3] + j).astype(np.uint32)
    row = _mix64(_mix64(_mix64(np.array([seed], np.uint64)) ^ (n << 32 | head)) ^ query)
    draw = _mix32(_mix32(key ^ row.astype(np.uint32)) + (row >> 32).astype(np.uint32))
    return np.asarray(draw >= int(probability * 2**32))


def by_row(result: Tensors) -> tuple[Array, Array]:
    """A result in the default layouts, as out [rows, heads, dim] and lse [rows, heads]."""
    out = result["out"].reshape(-1, *result["out"].shape[-2:])
    return out, result["lse"].swapaxes(-1, -2).reshape(out.shape[:2])
