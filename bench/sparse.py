"""Sparse attention: calls, steps and plans."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from bench.measure import in_turns, median_ratio, table
from tests.support import reference
from tests.support.service import PROGRAM, run_json, serve

BLOCK, HEADS, DIM = 128, 4, 128
# Prints a command's seconds and peak MiB. A child of this large process would inherit its peak.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def blocks(_: Path) -> None:
    """16K tokens with a random tenth of the blocks of 128, 4 heads of 128, on an engine with 2
    threads. Targets: 7 times as fast as our dense call, and 1.2 times as fast as FlexAttention
    under torch.compile. The last column is the same mask as a dense `attn_mask`."""
    import ringfold
    import torch
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    torch.set_num_threads(2)
    torch.manual_seed(0)
    tokens, count = 16384, 16384 // BLOCK
    mask = (torch.randperm(count**2) < count**2 // 10).view(1, 1, count, count)
    dense = mask.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)
    lists = mask.sum(3).int(), mask.int().argsort(dim=3, descending=True, stable=True).int()
    none = torch.zeros_like(lists[0]), torch.zeros_like(lists[1])
    flex_mask, compiled = BlockMask.from_kv_blocks(*none, *lists), torch.compile(flex_attention)

    def row(dtype: Any) -> list[object]:
        qkv = torch.randn(3, 1, HEADS, tokens, DIM).to(dtype).unbind()
        call = partial(engine.attention, *qkv, layout="bhsd")
        ours = partial(ringfold.torch.flex_attention, *qkv, block_mask=flex_mask, client=engine)
        theirs = partial(compiled, *qkv, block_mask=flex_mask)
        error = reference.FLOAT32_ERROR + torch.finfo(dtype).eps
        torch.testing.assert_close(ours(), theirs(), rtol=0, atol=error)
        sparse, *others = in_turns(7, ours, call, theirs, partial(call, attn_mask=dense))
        cells = (f"{median(x) * 1e3:.0f} ms ({median_ratio(x, sparse):.2f})" for x in others)
        return [str(dtype).removeprefix("torch."), f"{median(sparse) * 1e3:.0f} ms", *cells]

    print(f"PyTorch {torch.__version__}. In brackets, how many times as fast the first is.\n")
    with ringfold.Engine(threads=2) as engine:
        header = ["type", "block mask", "dense call", "FlexAttention", "as attn_mask"]
        table(header, map(row, [torch.float32, torch.bfloat16]))


def picks(_: Path) -> None:
    """A step of one query with 16 heads that picks 2048 keys, others each time, from a latent
    context in bfloat16. Target: from 1M keys, at most twice the time from 16K."""
    import ringfold

    rng, lengths = np.random.default_rng(0), (2**14, 2**20)
    q, k = (reference.normal(rng, x, "bfloat16") for x in [(1, 16, 576), (2**14, 1, 576)])
    spec: dict[str, Any] = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "dtype": "bfloat16"}

    def row(name: str, holder: Any) -> list[object]:
        def stepper(length: int) -> Callable[[], object]:
            context = holder.context(**spec, latent=True)
            while context.length < length:
                context.append(k)
            choices = [rng.choice(length, (1, 2048), replace=False) for _ in range(301)]
            return lambda: context.attend(q, key_indices=choices.pop())

        few, many = in_turns(301, *map(stepper, lengths))
        cells = (f"{median(x) * 1e3:.2f} ms" for x in (few, many))
        return [name, *cells, f"{median_ratio(many, few):.2f}"]

    with serve(1, "--threads=2", "--backend=cpu") as server, ringfold.Client(server.address) as to:
        rows = [row("service", to)]
    with ringfold.Engine(threads=2) as engine:
        table(["", "of 16K", "of 1M", "ratio"], [*rows, row("engine", engine)])


def _masks(count: int) -> dict[str, Any]:
    i, j = np.indices((count, count), sparse=True)
    frame = count // 64
    return {
        "video windows": (abs(i // frame - j // frame) <= 4) & (abs(i % frame - j % frame) <= 12),
        "global tokens and a band": (i < 8) | (j < 8) | (abs(i - j) <= 32),
        "shared prefixes": (j <= i) & ((j < count // 4) | (np.frexp(i)[1] == np.frexp(j)[1])),
        "a random tenth": np.random.default_rng(0).random((count, count), np.float32) < 0.1,
    }


def balance(folder: Path) -> None:
    """`ringfold plan` for 1M tokens in blocks of 128, 32:8 heads of 128. The busiest rank is that
    of auto's choice and, in brackets, of zigzag, which deals no heads. Targets: within 5% of the
    mean, and on 64 ranks the whole command under 1 s and 1 GiB."""
    flags = ["--tokens=1M", f"--block-size={BLOCK},{BLOCK}", f"--mask={folder / 'mask'}"]
    flags += ["--hardware=h100-infiniband", "--heads=32", "--kv-heads=8"]

    def chosen(workers: int) -> str:
        plan = run_json("plan", *flags, f"--workers={workers}")
        shares = {s["strategy"]: s["balance"] for s in plan["strategies"]}
        return f"{shares[plan['chosen']]:.3f}, {plan['chosen']} ({shares['zigzag']:.3f})"

    def cost() -> tuple[float, ...]:
        command = [sys.executable, "-Ic", MEASURE, str(PROGRAM), "plan", *flags, "--workers=64"]
        return tuple(map(float, subprocess.check_output(command).split()))

    def row(name: str, mask: Any) -> list[object]:
        save_file({"block_mask": mask}, folder / "mask")
        seconds, peak = map(median, zip(*(cost() for _ in range(3)), strict=True))
        return [name, chosen(8), chosen(64), f"{seconds:.2f} s", f"{peak:.0f} MiB"]

    header = ["mask", "busiest of 8", "busiest of 64", "planning", "its peak"]
    table(header, (row(*item) for item in _masks(2**20 // BLOCK).items()))
