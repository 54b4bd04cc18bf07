"""Decoding against keys and values that stay on the workers."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from bench.measure import in_turns, median_ratio, table
from tests.support import reference
from tests.support.service import peak_resident_bytes, serve

HEADS, KV_HEADS, DIM, MIB = 32, 8, 128, 2**20
SPEC = {"kv_heads": KV_HEADS, "head_dim": DIM, "dtype": "bfloat16"}


def _decode_row(client: Any, name: str, tokens: int) -> list[object]:
    import torch

    turns, run, short_run = 41, 15, 5
    torch.manual_seed(0)
    q = torch.randn(1, HEADS, DIM).bfloat16()
    # PyTorch's cache is preallocated, in its own axis order.
    k, v = (
        torch.randn(KV_HEADS, tokens + turns * (1 + run), DIM, dtype=torch.bfloat16) for _ in "kv"
    )
    new_k, new_v = torch.randn(2, 1, KV_HEADS, DIM).bfloat16()
    results: dict[str, Any] = {}
    ends = count(tokens + 1)

    with client.context(**SPEC) as context:
        context.append(*(x[:, :tokens].transpose(0, 1) for x in (k, v)))

        def ours() -> None:
            results["ours"] = context.extend(q, new_k, new_v)

        def theirs() -> None:
            end = next(ends)
            k[:, end - 1], v[:, end - 1] = new_k[0], new_v[0]
            folded = q.view(1, KV_HEADS, -1, DIM)
            attend = torch.nn.functional.scaled_dot_product_attention
            results["theirs"] = attend(folded, k[None, :, :end], v[None, :, :end])

        alternating = in_turns(turns, ours, theirs)
        # Each turn is a run of steps, as in decoding, and stands for its median.
        steps = np.reshape(in_turns(turns, *[ours] * run, *[theirs] * run), (2, run, turns))
        short, long = (np.median(steps[:, :count], axis=1).tolist() for count in (short_run, run))

    def array(x: Any) -> reference.Array:
        return np.asarray(x.view(torch.int16).numpy().view(reference.DTYPES["bfloat16"]))

    tensors = {"q": array(q), "k": array(k).swapaxes(0, 1), "v": array(v).swapaxes(0, 1)}
    want, (out, lse) = reference.attend(tensors, reference.Options()), results["ours"]
    want.check(array(out), lse.numpy().T)
    want.check(array(results["theirs"]).reshape(out.shape), want.lse, weights_are_rounded=True)
    times = [f"{1e3 * median(x):.2f} ms" for x in long]
    ratios = (median_ratio(peer, own) for own, peer in (long, short, alternating))
    return [name, tokens, *times, *(f"{x:.2f}" for x in ratios)]


def decode(folder: Path) -> None:
    """One `extend` by one token from Python, 32:8 heads of 128, bfloat16, on 2 workers of 1 thread
    or an engine of 2, against in-process SDPA on 2 threads with each group's query heads folded
    into rows. They take turns of 15 steps. PyTorch's threads spin for some milliseconds after its
    turn, on the workers' cores, so the first 5 steps are also given alone. The shortest context
    shows what a call costs. Targets for the service: 1.2 times as fast at 4K tokens, and 2.3 at
    64K."""
    import ringfold
    import torch

    torch.set_num_threads(2)
    with (
        serve(2, "--threads=1", "--backend=cpu") as server,
        ringfold.Client(server.address) as to,
        ringfold.Engine(2) as engine,
    ):
        header = [
            "through",
            "resident tokens",
            "Ringfold",
            f"PyTorch {torch.__version__}",
            "times as fast",
        ]
        header += ["in the first 5 steps", "alternating step by step"]
        ways = (to, "the service"), (engine, "an engine")
        table(header, (_decode_row(*way, tokens) for way in ways for tokens in (16, 4096, 65536)))


def _growing(client: Any, pids: list[int]) -> Iterator[list[object]]:
    """The context repeats one block, so a step's result is known from that block alone."""
    block, rng = 2**13, np.random.default_rng(0)
    q = reference.normal(rng, (1, HEADS, DIM), "bfloat16")
    k, v = (reference.normal(rng, (block, KV_HEADS, DIM), "bfloat16") for _ in "kv")
    once = reference.attend({"q": q, "k": k, "v": v}, reference.Options())
    with client.context(**SPEC) as context:
        for blocks in 12, 32, 64, 128:
            while context.length < blocks * block:
                context.append(k, v, path="direct")
            want = reference.Expected(once.out, once.lse + np.log(blocks), once.mass)
            out, lse = context.attend(q)
            want.check(out, lse.T)
            times = []
            for _ in range(9):
                start = time.perf_counter()
                context.extend(q, k[:1], v[:1])
                times.append(time.perf_counter() - start)
                context.truncate(blocks * block)
            quarter, peak = blocks * (k.nbytes + v.nbytes) / 4, max(map(peak_resident_bytes, pids))
            yield [
                context.length,
                f"{1e3 * median(times):.1f} ms",
                f"{1e9 * median(times) / context.length:.0f} ns",
                f"{peak / MIB:.0f} MiB",
                f"{peak / quarter:.2f}",
            ]


def long_context(folder: Path) -> None:
    """A context that grows to 1M tokens (32:8 heads of 128, bfloat16: 4 GiB) on 4 workers of 1
    thread. Targets: at 1M, no worker's peak resident memory is over 1.15 times its quarter; and the
    time of a step is linear in the length."""
    import ringfold

    with serve(4, "--threads=1", "--backend=cpu") as server, ringfold.Client(server.address) as to:
        header = ["tokens", "step", "for each token", "largest worker", "of its quarter"]
        table(header, _growing(to, server.worker_pids()))


def pages(folder: Path) -> None:
    """Contexts of one-token pages on 1 worker. A step with a window of 64 on 100,000 pages, against
    one on 1,000. Target: at most 1.5 times the time. Then 500,000 pages are dropped, and a small
    call follows."""
    import ringfold

    x = np.ones((250_000, 1, 16), np.float32)
    spec = {"kv_heads": 1, "head_dim": 16, "dtype": "float32", "page_tokens": 1}
    with serve(1, "--threads=1", "--backend=cpu") as server, ringfold.Client(server.address) as to:
        contexts = [to.context(**spec) for _ in range(4)]
        for context, length in zip(contexts, (1000, 100_000, 250_000, 250_000), strict=True):
            context.append(x[:length], x[:length])
        steps = (partial(c.extend, x[:1], x[:1], x[:1], window=(64, 0)) for c in contexts[:2])
        few, many = in_turns(301, *steps)
        *drops, after = in_turns(
            1, contexts[2].drop, contexts[3].drop, partial(to.attention, x[:1], x[:1], x[:1])
        )
    times = median(few), median(many), drops[0][0] + drops[1][0], after[0]
    cells = [f"{1e3 * seconds:.2f} ms" for seconds in times]
    header = ["1,000 pages", "100,000 pages", "ratio", "the drops", "the next call"]
    table(header, [[*cells[:2], f"{median_ratio(many, few):.2f}", *cells[2:]]])


def steps(folder: Path) -> None:
    """Appends on 2 workers, with 8 KV heads of 128 in bfloat16. Neither opening a page nor passing
    1 MiB should cost a step much."""
    import ringfold

    x = np.ones((512, KV_HEADS, DIM), reference.DTYPES["bfloat16"])
    with serve(2, "--threads=1", "--backend=cpu") as server, ringfold.Client(server.address) as to:
        cases = {
            "1 token": (to.context(**SPEC), 1),
            "1 token that opens a page": (to.context(**SPEC, page_tokens=1), 1),
            **{f"{n * 4} KiB": (to.context(**SPEC), n) for n in (128, 252, 260, 512)},
        }
        times = in_turns(101, *(partial(c.append, x[:n], x[:n]) for c, n in cases.values()))
    table(list(cases), [[f"{1e3 * median(some):.2f} ms" for some in times]])
