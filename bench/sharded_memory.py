"""The memory that a model's training step takes on each rank, beside the unsharded model's."""

import concurrent.futures
import math
import multiprocessing
import os
import re
from pathlib import Path

from bench.measure import table

RANKS, TOKENS = 4, 16384
SIZES = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": TOKENS,
}


def _bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)[0])


def _step(attention: str, rank: int, world: int, store: Path) -> tuple[int, float]:
    """How far the step raises the process's resident memory at most, and this rank's loss."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import ringfold
    import torch
    import torch.distributed as dist
    import transformers

    torch.set_num_threads(max(1, 2 // world))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    with ringfold.Engine(threads=max(1, 2 // world), group=dist.group.WORLD, order="zigzag") as to:
        ringfold.transformers.register(to)
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**SIZES, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        ids = torch.randint(SIZES["vocab_size"], (1, TOKENS))
        before = _bytes("VmRSS")
        loss = model(**ringfold.transformers.shard_batch(to, input_ids=ids, labels=ids)).loss
        loss.backward()
        peak = _bytes("VmHWM")
        dist.barrier()
    dist.destroy_process_group()
    return peak - before, loss.item()


def _run(attention: str, world: int, folder: Path) -> tuple[int, float]:
    """The largest of the ranks' peaks, and the whole loss."""
    store, spawn = folder / f"{attention}-{world}", multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(world, spawn, max_tasks_per_child=1) as pool:
        steps = [pool.submit(_step, attention, rank, world, store) for rank in range(world)]
        peaks, losses = zip(*(step.result() for step in steps), strict=True)
    return max(peaks), sum(losses)


def sharded_memory(folder: Path) -> None:
    """Forward and backward of a Llama with 4 layers of width 512, on 16K tokens in float32: a
    process's peak resident memory beyond what it held with the weights loaded. Gradients and the
    engine's workspace count. Target: on 4 ranks, at most 0.35 of the unsharded model's."""
    runs = [("sdpa", 1), ("ringfold", 1), ("ringfold", RANKS)]
    peaks, losses = zip(*(_run(*run, folder) for run in runs), strict=True)
    if not all(math.isclose(loss, losses[0], rel_tol=1e-5) for loss in losses):
        raise AssertionError(f"the losses differ: {losses}")
    table(
        ["attention", "ranks", "largest peak of a rank", "of the smaller unsharded peak"],
        (
            [*run, f"{peak / 2**20:.0f} MiB", f"{peak / min(peaks[:2]):.2f}"]
            for run, peak in zip(runs, peaks, strict=True)
        ),
    )
