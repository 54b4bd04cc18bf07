"""`ringfold.Engine`, beside what PyTorch has in process."""

import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench.measure import in_turns, median_ratio, table
from tests.support import reference

HEADS, DIM, RANKS = 4, 128, 2


def _check(got: Any, want: Any) -> None:
    if not (error := (got - want).norm() / want.norm()) <= reference.FLOAT32_ERROR:
        raise AssertionError(f"the result differs from PyTorch's by {error} of its norm")


def _repeated(count: int, work: Callable[[], object]) -> None:
    for _ in range(count):
        work()


def engine(_: Path) -> None:
    """Causal, float32, 4 heads of 128, on 2 threads: `Engine.attention`, and the SDPA drop-in on
    that engine, against PyTorch's SDPA. A turn is enough calls to outlast the other side's spinning
    threads. Targets: at least as fast, and 1.15 times at 16K."""
    import ringfold
    import torch

    torch.set_num_threads(2)

    def row(tokens: int, calls: int, turns: int) -> list[object]:
        qkv = torch.randn(3, 1, HEADS, tokens, DIM).unbind()
        contenders: list[Callable[[], Any]] = [
            partial(torch.nn.functional.scaled_dot_product_attention, *qkv, is_causal=True),
            lambda: ours.attention(*qkv, causal=True, layout="bhsd").out,
            partial(ringfold.torch.scaled_dot_product_attention, *qkv, is_causal=True, client=ours),
        ]
        want, *results = (contender() for contender in contenders)
        for got in results:
            _check(got, want)
        theirs, *others = in_turns(turns, *(partial(_repeated, calls, x) for x in contenders))
        cells = (
            f"{median(x) / calls * 1e3:.4g} ms ({median_ratio(theirs, x):.2f})" for x in others
        )
        return [tokens, f"{median(theirs) / calls * 1e3:.4g} ms", *cells]

    print(f"PyTorch {torch.__version__}. In brackets, how many times as fast Ringfold is.\n")
    with ringfold.Engine(threads=2) as ours:
        rows = (row(*x) for x in [(256, 300, 21), (2048, 8, 21), (16384, 1, 7)])
        table(["tokens", "SDPA", "Engine", "drop-in"], rows)


def _rank(rank: int, store: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import ringfold
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor.experimental._context_parallel import _attention

    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    q, k, v, dout = torch.randn(4, 1, HEADS, 16384 // RANKS, DIM)
    kernels = torch.ops.aten
    options = {"causal": True, "layout": "bhsd"}
    results = {}

    def ours() -> None:
        out, lse = zigzag.attention(q, k, v, **options)
        results["ours"] = out, *zigzag.backward(q, k, v, out, lse, dout, **options)
        dist.barrier()

    def theirs() -> None:
        forward = kernels._scaled_dot_product_flash_attention_for_cpu
        out, lse = _attention._templated_ring_attention(
            dist.group.WORLD, 2, forward, q, k, v, is_causal=True
        )[:2]
        kernel = kernels._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = _attention._templated_ring_attention_backward(
            dist.group.WORLD, 2, kernel, dout, "grad_out", q, k, v, out, lse, True, dropout_p=0.0
        )
        results["theirs"] = out, *gradients[:3]
        dist.barrier()

    with ringfold.Engine(threads=1, group=dist.group.WORLD, order="zigzag") as zigzag:
        times = in_turns(7, ours, theirs)
    for got, want in zip(*results.values(), strict=True):
        _check(got, want)
    if rank == 0:
        cells = [f"{median(x):.2f} s" for x in times] + [f"{median_ratio(*times[::-1]):.2f}"]
        table(["Ringfold", f"PyTorch {torch.__version__}", "times as fast"], [cells])
    dist.destroy_process_group()


def ranks(folder: Path) -> None:
    """Causal, float32, 16K tokens in zigzag order, 4 heads of 128, forward and backward: an
    `Engine` in each of 2 processes of 1 thread, against PyTorch's context parallelism on Gloo in
    the same two. Target: 1.1 times as fast."""
    context = multiprocessing.get_context("spawn")
    with context.Pool(RANKS) as pool:
        pool.starmap(_rank, [(rank, folder / "store") for rank in range(RANKS)], chunksize=1)
