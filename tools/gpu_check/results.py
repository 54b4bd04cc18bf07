"""Requests through the real service, against float64."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .service import load, ringfold, save


@dataclass(frozen=True)
class Request:
    """Packed causal attention."""

    lengths: tuple[int, ...] = (777,)
    cached: int = 0  # The keys that each sequence has before its first query.
    dtype: Any = torch.bfloat16
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int] = (128, 128)
    window: int = 0
    softcap: float = 0
    alibi: bool = False
    masks: bool = False  # Sinks, and holes in a key mask.
    spoilt: bool = False  # Whether each sequence's last value is NaN.
    block: int = 0  # The size of the blocks of a block mask, which hides most of them.
    picks: int = 0  # How many keys each query picks.

    def flags(self) -> list[str]:
        flags = ["--causal", f"--window={self.window - 1},0", f"--softcap={self.softcap}"]
        return [*flags, f"--block-size={self.block},{self.block}"] if self.block else flags

    def tensors(self) -> dict[str, Any]:
        ends = torch.tensor([0, *self.lengths]).cumsum(0)
        key_ends = ends + self.cached * torch.arange(len(ends))
        t = {
            "q": torch.randn(ends[-1], self.heads[0], self.dims[0]).to(self.dtype),
            "k": torch.randn(key_ends[-1], self.heads[1], self.dims[0]).to(self.dtype),
            # With a mean, so that a long sum that drifts shows.
            "v": (torch.randn(key_ends[-1], self.heads[1], self.dims[1]) + 1).to(self.dtype),
            "cu_seqlens_q": ends,
            "cu_seqlens_k": key_ends,
        }
        if self.alibi:
            t["alibi_slopes"] = torch.rand(self.heads[0]) / 50
        if self.masks:
            t["sinks"], t["key_mask"] = torch.randn(self.heads[0]), torch.rand(key_ends[-1]) < 0.8
        if self.block:
            counts = (-(-(max(self.lengths) + n) // self.block) for n in (0, self.cached))
            t["block_mask"] = torch.rand(self.heads[0], *counts) < 0.3
        if self.picks:
            orders = (torch.rand(n, n + self.cached + 1).argsort() for n in self.lengths)
            t["key_indices"] = torch.cat([x[:, : self.picks] - 1 for x in orders])
        if self.spoilt:
            t["v"][key_ends[1:] - 1] = torch.nan
        return t

    def sequences(self, t: dict[str, Any]) -> list[tuple[slice, slice]]:
        """Each one's queries and keys."""
        queries, keys = (
            itertools.starmap(slice, itertools.pairwise(t[f"cu_seqlens_{x}"].tolist()))
            for x in "qk"
        )
        return list(zip(queries, keys, strict=True))

    def by_head(self, x: Any) -> Any:
        """From [tokens, heads, dim] to float64 [query heads, tokens, dim]."""
        return x.double().repeat_interleave(self.heads[0] // x.shape[1], 1).transpose(0, 1)

    def softmax(
        self, t: dict[str, Any], queries: slice, keys: slice, rows: Any
    ) -> tuple[Any, Any, Any]:
        """For some rows of a sequence: the weights, the lse, and each score's slope by q.k."""
        q, k = self.by_head(t["q"][queries][rows]), self.by_head(t["k"][keys])
        slope: Any = self.dims[0] ** -0.5
        scores = slope * q @ k.mT
        ahead = torch.arange(k.shape[1]) - rows[:, None] - self.cached
        visible = (ahead <= 0) & (ahead > -(self.window or torch.inf))
        if self.softcap:
            tanh = torch.tanh(scores / self.softcap)
            scores, slope = self.softcap * tanh, slope * (1 - tanh**2)
        if self.alibi:
            scores -= t["alibi_slopes"][:, None, None] * ahead.abs()
        if self.masks:
            visible &= t["key_mask"][keys]
        if self.picks:
            picked = torch.zeros(len(rows), k.shape[1] + 1, dtype=torch.bool)
            visible &= picked.scatter_(1, t["key_indices"][queries][rows] + 1, True)[:, 1:]
        if self.block:
            columns = torch.arange(k.shape[1]) // self.block
            visible = visible & t["block_mask"][:, rows // self.block][:, :, columns]
        lse = scores.masked_fill_(~visible, -torch.inf).logsumexp(2)
        if self.masks:
            lse = torch.logaddexp(lse, t["sinks"][:, None].double())
        return (scores - lse[..., None]).exp().where(visible, 0), lse, slope


class Results:
    def __init__(self, folder: Path, server: str, strategy: str = "auto") -> None:
        self.given, self.result = folder / "in", folder / "out"
        self.flags = ["--retries=20", "--lse-layout=bsh", f"--strategy={strategy}", server]
        self.kernels: set[str] = set()  # Those that have had some of the work.

    def call(self, command: str, r: Request, t: dict[str, Any]) -> dict[str, Any]:
        """Runs it twice, and insists on the same bits."""
        save(self.given, t)
        files = set()
        for _ in range(2):
            summary = ringfold(command, self.given, "-o", self.result, *r.flags(), *self.flags)
            files.add(self.result.read_bytes())
        if len(files) > 1:
            raise AssertionError(f"{command} varies for {r}")
        self.kernels |= set(summary["kernel_shares"])
        return {name: x.to(t["q"].device) for name, x in load(self.result).items()}

    def forward(self, r: Request) -> dict[str, Any]:
        """Checks sampled rows, and returns the inputs and results."""
        t = r.tensors()
        got = self.call("attend", r, t)
        for queries, keys in r.sequences(t):
            count = queries.stop - queries.start
            rows = torch.cat(
                [torch.linspace(0, count - 1, 62).long(), torch.tensor([max(0, count - 2)])]
            )
            weights, lse, _ = r.softmax(t, queries, keys, rows)
            v, out = r.by_head(t["v"][keys]).nan_to_num(), r.by_head(got["out"][queries][rows])
            # Roundings of the weights, of a library's partial result, and of the output.
            allowed = (2e-5 + 1.5 * torch.finfo(r.dtype).eps) * (weights @ v.abs()) + 1e-7
            is_right = (out - weights @ v).abs() <= allowed
            if r.spoilt:
                is_right[:, rows == count - 1] = out[:, rows == count - 1].isnan()
            if not is_right.all():
                raise AssertionError(f"out is wrong for {r}")
            if not torch.allclose(got["lse"][queries][rows].T.double(), lse, rtol=0, atol=1e-4):
                raise AssertionError(f"lse is wrong for {r}")
        return t | got

    def both_ways(self, r: Request) -> None:
        t = self.forward(r)
        t["dout"] = torch.randn(t["out"].shape).to(r.dtype)
        got = self.call("backward", r, t)
        # Roundings of the weights and of the result, and by cuDNN of a head's and a group's sums.
        roundings = 4 if "cudnn" in self.kernels else 2
        sinks = torch.zeros(2, r.heads[0], dtype=torch.float64)
        for queries, keys in r.sequences(t):
            weights, lse, slope = r.softmax(
                t, queries, keys, torch.arange(queries.stop - queries.start)
            )
            operands = [
                r.by_head(t[x][keys if x in "kv" else queries])
                for x in ("q", "k", "v", "out", "dout")
            ]
            wants = gradients(r, weights, operands, -1, slope)
            # An error scales with the sum of the sizes of its terms.
            masses = gradients(r, weights, [x.abs() for x in operands], 1, r.dims[0] ** -0.5)
            for name in "dq", "dk", "dv":
                allowed = (2e-5 + roundings * torch.finfo(r.dtype).eps / 2) * masses[name] + 1e-7
                if not (
                    (got[name][queries if name == "dq" else keys] - wants[name]).abs() <= allowed
                ).all():
                    raise AssertionError(f"{name} is wrong for {r}")
            if r.masks:
                share = (t["sinks"][:, None] - lse).exp()
                sinks += torch.stack([(share * x["dots"]).sum(1) for x in (wants, masses)])
        if r.masks and not ((got["dsinks"] - sinks[0]).abs() <= 2e-5 * sinks[1] + 1e-7).all():
            raise AssertionError(f"dsinks is wrong for {r}")


def gradients(
    r: Request, weights: Any, operands: list[Any], sign: int, slope: Any
) -> dict[str, Any]:
    q, k, v, out, dout = operands
    dots = sign * (dout * out).sum(2)
    ds = slope * weights * (dout @ v.mT + dots[..., None])
    dk, dv = (
        x.unflatten(0, (r.heads[1], -1)).sum(1).transpose(0, 1)
        for x in (ds.mT @ q, weights.mT @ dout)
    )
    return {"dq": (ds @ k).transpose(0, 1), "dk": dk, "dv": dv, "dots": dots}
