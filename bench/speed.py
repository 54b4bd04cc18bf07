"""Benchmarks of the plain routed call, and of the kernel under it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from bench import charts
from bench.context_parallel import ring_attention
from bench.measure import in_turns, json_lines, median_interval, median_ratio, table
from tests.support import reference
from tests.support.service import Server, peak_resident_bytes, run_json, serve

ONE_THREAD = ["--threads=1", "--backend=cpu"]


def pytorch(folder: Path) -> None:
    """Causal, 16K tokens, 4 heads of 128: the whole `attend --server` command, zigzag on 2 workers
    of 1 thread, against in-process SDPA on 2 threads, and against PyTorch's context parallelism on
    2 Gloo ranks. Targets: 1.1 times as fast as SDPA, or 1.5 in float16, and ahead of the ranks."""
    import torch

    torch.set_num_threads(2)
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    given, result, rng = folder / "in", folder / "out", np.random.default_rng(0)
    names = ["Ringfold, through gRPC", "SDPA, in process", "PyTorch on 2 Gloo ranks"]
    medians: dict[str, list[float]] = {name: [] for name in names}

    def measure(address: str, dtype: str) -> list[object]:
        tensors = {name: reference.normal(rng, (1, 16384, 4, 128), dtype) for name in "qkv"}
        save_file(tensors, given)
        q, k, v = (
            torch.from_numpy(x.astype(np.float32))
            .to(getattr(torch, dtype))
            .transpose(1, 2)
            .contiguous()
            for x in tensors.values()
        )
        flags = ["--causal", "--strategy=zigzag", f"--server={address}"]
        sdpa(q[:, :, :1024], k[:, :, :1024], v[:, :, :1024])
        with ring_attention(given) as ranks:
            their_last_row = ranks()
            times = in_turns(
                21,
                lambda: run_json("attend", given, "-o", result, *flags),
                lambda: sdpa(q, k, v),
                ranks,
            )
        rows = [*rng.choice(16384, 8), 16383]
        out, lse = reference.by_row(load_file(result))
        expected = reference.attend(tensors, reference.Options(causal=True), rows)
        expected.check(out[rows], lse[rows])
        np.testing.assert_allclose(their_last_row, expected.out[-1], atol=1e-3)  # The same work.
        for name, its_times in zip(names, times, strict=True):
            medians[name].append(median(its_times))
        ours, *theirs = times
        cells = (f"{median(x):.2f} s ({median_ratio(x, ours):.2f})" for x in theirs)
        return [dtype, f"{median(ours):.2f} s", *cells]

    print(f"PyTorch {torch.__version__}. In brackets, how many times as fast Ringfold is.\n")
    with serve(2, *ONE_THREAD) as server:
        table(["type", *names], (measure(server.address, dtype) for dtype in reference.DTYPES))
    title = "16K causal tokens, 4 heads of 128, on the same two cores"
    charts.bars("pytorch", title, list(reference.DTYPES), medians)


def kernel(_: Path) -> None:
    """The CPU kernel on one thread, causal, 6K tokens, beside the FMA peak of the same run.
    Target: 85%."""
    rows = (
        [r["target"], r["dtype"], r["head_dim"], r["gflops"], f"{r['share_of_peak']:.0%}"]
        for r in json_lines("kernel_bench")
    )
    table(["instructions", "type", "head size", "GFLOP/s", "of the peak"], rows)


def call(server: Server, *flags: str) -> Any:
    (series,) = run_json("bench", "--causal", *flags, f"--server={server.address}")
    return series


def efficiency(alone: Sequence[float], shared: Sequence[float]) -> str:
    ratios = [a / b / 2 for a, b in zip(alone, shared, strict=True)]
    low, high = median_interval(ratios)
    return f"{median(ratios):.1%} ({low:.1%} to {high:.1%})"


def scaling(_: Path) -> None:
    """Causal, 32K tokens, 4 heads of 128, bfloat16: whole calls on 2 workers of 1 thread against 1,
    for which all strategies are the same. Target: 95% parallel efficiency. The last row is the
    machine's own limit: two separate servers that each take half of the heads at once, and exchange
    nothing. In brackets are 95% confidence intervals."""
    with (
        serve(1, *ONE_THREAD) as one,
        serve(1, *ONE_THREAD) as other,
        serve(2, *ONE_THREAD) as two,
        ThreadPoolExecutor(2) as pool,
    ):

        def seconds(strategy: str, *servers: Server) -> float:
            def run(*shape: str) -> float:
                flags = [f"--heads={4 // len(servers)}", f"--strategies={strategy}", "--repeats=1"]
                calls = pool.map(lambda server: call(server, *shape, *flags), servers)
                return float(max(series["median_seconds"] for series in calls))

            # A worker gives up its pages while the others take their turns, and what new ones cost
            # depends on how long ago that was. So a quick call takes enough of them first.
            run("--tokens=64", "--batch=1024")
            return run("--tokens=32K")

        contenders = {
            "zigzag on 2 workers": partial(seconds, "zigzag", two),
            "1 worker": partial(seconds, "zigzag", one),
            "ulysses on 2 workers": partial(seconds, "ulysses", two),
            "two separate servers": partial(seconds, "zigzag", one, other),
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(41):
            for name in reversed(contenders) if turn % 2 else contenders:
                times[name].append(contenders[name]())
    alone = times.pop("1 worker")
    rows = ([name, f"{median(x):.2f} s", efficiency(alone, x)] for name, x in times.items())
    table(["", "time", "efficiency"], [["1 worker", f"{median(alone):.2f} s", ""], *rows])


def latency(_: Path) -> None:
    """128 causal tokens, 4 heads of 64, bfloat16, from the C++ client, beside the busiest rank's
    time in kernels: medians of 31 turns, each the median of 501 calls. Target: at most 1 ms
    more."""

    def measure(server: Server) -> tuple[float, float, float]:
        series = call(server, "--tokens=128", "--head-dim=64", "--strategies=auto", "--repeats=501")
        whole = 1e3 * series["median_seconds"]
        compute = 1e3 * max(rank["compute_seconds"] for rank in series["summary"]["ranks"])
        return whole, compute, whole - compute

    def row(workers: int, turns: Sequence[tuple[float, float, float]]) -> list[object]:
        whole, compute, more = zip(*turns, strict=True)
        times = (f"{median(x):.2f} ms" for x in (whole, compute, more))
        return [workers, *times, f"{min(more):.2f} to {max(more):.2f} ms"]

    with serve(2, *ONE_THREAD) as two, serve(8, *ONE_THREAD) as eight:
        turns = [(measure(two), measure(eight)) for _ in range(31)]
    header = ["workers", "call", "in kernels", "more", "best and worst turn"]
    table(header, map(row, (2, 8), zip(*turns, strict=True)))


def lengths(_: Path) -> None:
    """Causal, 1 head of 128, bfloat16, zigzag on 2 workers: one call of each length. Target: time
    grows with the visible pairs, and memory with the tokens."""
    counts, seconds, memories = [16, 32, 64, 96, 128, 160], [], []
    for count in counts:
        with serve(2, *ONE_THREAD, "--hardware=cpu") as server:
            pids = server.worker_pids()
            idle = max(map(peak_resident_bytes, pids))
            flags = [f"--tokens={count}K", "--heads=1", "--strategies=zigzag", "--repeats=1"]
            seconds.append(call(server, *flags)["median_seconds"])
            memories.append((max(map(peak_resident_bytes, pids)) - idle) / 2**20)
    pairs = [(1024 * count) ** 2 / 2e9 for count in counts]
    rows = (
        [f"{n}K", f"{s:.2f} s", f"{s / p:.2f}", f"{m:.0f} MiB", f"{m / n:.2f}"]
        for n, p, s, m in zip(counts, pairs, seconds, memories, strict=True)
    )
    table(["tokens", "time", "ns a pair", "a worker grows by", "KiB a token"], rows)
    charts.lines(
        "lengths",
        {
            ("visible pairs (billions)", "seconds"): (pairs, seconds),
            ("tokens (K)", "a worker's growth (MiB)"): (counts, memories),
        },
    )
