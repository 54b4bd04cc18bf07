"""The whole call on GPU tensors, through a client or an engine, beside PyTorch in process."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .service import seconds_left
from .speed import milliseconds

TARGET, TURNS = 1.05, 15


def wall_seconds(work: Callable[[], Any]) -> float:
    """From an idle GPU until the result is there."""
    seconds_left()
    start = time.perf_counter()
    work().flatten()[0].item()
    return time.perf_counter() - start


def measure_whole_call(server: str | None, tokens: int, heads: tuple[int, int]) -> str:
    """With no server, on an engine."""
    import ringfold

    on_gpu = torch.get_default_device().type == "cuda"
    q, k, v = (torch.randn(1, tokens, n, 128, dtype=torch.bfloat16) for n in (*heads, heads[1]))

    def peer() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True
            )

    address = server and server.removeprefix("--server=")
    with (
        ringfold.Client(address, timeout=60, retries=0) if address else ringfold.Engine() as client
    ):

        def call(path: str = "device" if on_gpu and server else "auto") -> Any:
            return client.attention(q, k, v, causal=True, path=path)

        result = call()
        torch.testing.assert_close(result.out, peer().transpose(1, 2), rtol=2**-6, atol=2**-6)
        turns = [(wall_seconds(lambda: call().out), wall_seconds(peer)) for _ in range(TURNS)]
        # The workers have the last call's memory open, and must outlive its being freed.
        if on_gpu:
            torch.cuda.empty_cache()
        if not torch.equal(call().out, result.out):
            raise AssertionError("a repeated call gave other bits")
    ours, theirs = (statistics.median(times) for times in zip(*turns, strict=True))
    ratio = statistics.median(a / b for a, b in turns)
    text = f"{result.path}: {milliseconds(ours)}, PyTorch {milliseconds(theirs)}"
    return f"{text}: {ratio:.2f} times its time (target on a GPU: {TARGET})"
