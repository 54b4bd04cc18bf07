"""Ringfold's kernels and calls, in turns with PyTorch's attention."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .service import ringfold, seconds_left


@dataclass(frozen=True)
class Shape:
    """Causal attention in bfloat16."""

    lengths: tuple[int, ...]  # Of the sequences' queries.
    context: int = 0  # All the keys, if they are in a context.
    window: int = 0
    heads: tuple[int, int] = (32, 8)
    dims: tuple[int, int] = (128, 128)
    backward: bool = False
    extra: tuple[str, ...] = ()
    turns: int = 3

    def flags(self) -> list[str]:
        flags = ["--causal", f"--window={self.window - 1},0", *self.extra]
        flags += [f"--heads={self.heads[0]}", f"--kv-heads={self.heads[1]}"]
        flags += [f"--head-dim={self.dims[0]}", f"--value-dim={self.dims[1]}"]
        if self.context:
            step = [f"--tokens={self.lengths[0]}", f"--kv-tokens={self.context}", "--context"]
            return [*flags, *step, f"--repeats={3 if self.lengths[0] > 1 else 31}"]
        flags += [
            "--documents=" + ",".join(map(str, self.lengths)),
            "--strategies=auto",
            "--repeats=1",
        ]
        return [*flags, "--backward"] if self.backward else flags

    def peer_calls(self) -> list[tuple[int, int, bool]]:
        """Queries, keys, and whether it is causal.

        PyTorch's cuDNN backend has no window, packing or bottom-right diagonal. So it gets a call
        for each document, or as many pairs with no mask.
        """
        n = self.lengths[0]
        if self.context:
            return [(n, self.context - n // 2, False)]
        if self.window:
            return [(n - self.window // 2, self.window, False)]
        return [(n, n, True) for n in self.lengths]


def timed(work: Callable[[], object]) -> float:
    """On a GPU, the device's time alone."""
    if torch.get_default_device().type == "cpu":
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)  # The launches are queued behind this.
    begin.record()
    work()
    end.record()
    end.synchronize()
    return float(begin.elapsed_time(end)) / 1e3


def make_peer(s: Shape) -> Callable[[], object]:
    on_gpu = torch.get_default_device().type == "cuda"
    backend = SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.FLASH_ATTENTION

    def tensor(tokens: int, heads: int, dim: int) -> Any:
        x = torch.randn(1, tokens, heads, dim, dtype=torch.bfloat16)
        return x.transpose(1, 2).requires_grad_(s.backward)

    def prepare(queries: int, keys: int, causal: bool) -> Callable[[], object]:
        qkv = tensor(queries, s.heads[0], s.dims[0]), *(tensor(keys, s.heads[1], d) for d in s.dims)

        def forward() -> Any:
            with sdpa_kernel(backend):
                return torch.nn.functional.scaled_dot_product_attention(
                    *qkv, is_causal=causal, enable_gqa=True
                )

        if not s.backward:
            return forward
        out = forward()
        dout = torch.randn_like(out)
        return lambda: torch.autograd.grad(out, qkv, dout, retain_graph=True)

    calls = [prepare(*call) for call in s.peer_calls()]
    return lambda: [call() for call in calls]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds > 0.1 else 2 if seconds > 1e-3 else 3}f} ms"


def measure(s: Shape, server: str, with_peer: bool = True) -> str:
    peer = make_peer(s) if with_peer else None
    if peer:
        peer()  # It builds its plans.
    kernels, calls, peers = [], [], []
    for _ in range(s.turns):
        seconds_left()
        (series,) = ringfold("bench", *s.flags(), server)
        summary = series["summary"]
        kernels.append(summary["ranks"][0]["compute_seconds"])
        calls.append(series["median_seconds"])
        if peer:
            peers.append(timed(peer))
    kernel, (name, share) = (
        statistics.median(kernels),
        max(summary["kernel_shares"].items(), key=lambda x: x[1]),
    )
    if s.context and s.lengths[0] == 1:
        rate = f"{s.context * s.heads[1] * 2 * sum(s.dims) / kernel / 1e9:.0f} GB/s"
    else:
        rate = f"{summary['flops'] / kernel / 1e12:.3g} TFLOP/s"
    text = f"kernels {milliseconds(kernel)} ({rate}, {share:.0%} {name})"
    text += f", call {milliseconds(statistics.median(calls))}"
    if peer:
        ratio = statistics.median(p / k for p, k in zip(peers, kernels, strict=True))
        text += f", PyTorch {milliseconds(statistics.median(peers))}: {ratio:.2f} of its rate"
    return text
