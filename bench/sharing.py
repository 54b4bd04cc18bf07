"""Decoders and a long prefill on one group."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from bench.measure import table
from tests.support.service import serve

SECONDS, TURNS = 2.5, 3


class _EnoughError(Exception):
    pass


def _steps_per_second(address: str, decoders: int, seconds: float) -> float:
    import ringfold

    x, barrier = np.ones((256, 8, 128), np.float32), threading.Barrier(decoders)

    def decode(client: ringfold.Client) -> float:
        with client.context(kv_heads=8, head_dim=128, dtype="float32") as context:
            context.append(x, x)
            barrier.wait()
            start, steps = time.perf_counter(), 0
            while (passed := time.perf_counter() - start) < seconds:
                context.attend(x[:1])
                steps += 1
        return steps / passed

    with ringfold.Client(address) as client, ThreadPoolExecutor(decoders) as threads:
        return sum(threads.map(decode, [client] * decoders))


def _turn(address: str, decoders: int, process: ProcessPoolExecutor) -> list[float]:
    """The decoders' rate alone and beside the prefill, and then the prefill's two."""
    import ringfold

    x = np.random.default_rng(0).standard_normal((1, 2**17, 2, 128), np.float32)
    marks: list[tuple[float, float]] = []
    computing, enough = threading.Event(), threading.Event()

    def progress(phase: str, fraction: float) -> None:
        if phase == "compute" and fraction > 0:
            marks.append((time.perf_counter(), fraction))
            computing.set()
        if enough.is_set():
            raise _EnoughError

    def rate_since(mark: int) -> float:
        (begin, first), (end, last) = marks[mark], marks[-1]
        return (last - first) / (end - begin)

    idle = process.submit(_steps_per_second, address, decoders, SECONDS).result()
    with ringfold.Client(address) as client, ThreadPoolExecutor(1) as thread:
        prefill = thread.submit(client.attention, x, x, x, causal=True, progress=progress)
        computing.wait()
        time.sleep(SECONDS)
        alone = rate_since(0)
        steps = process.submit(_steps_per_second, address, decoders, SECONDS + 1)
        time.sleep(1)
        mark = len(marks)
        beside, slowed = steps.result(), rate_since(mark)
        enough.set()
        if not isinstance(prefill.exception(), _EnoughError):
            raise AssertionError("the prefill did not last") from prefill.exception()
    return [idle, beside, beside / idle, slowed / alone]


def sharing(folder: Path) -> None:
    """Decoders, on contexts of 256 tokens with 8 heads of 128, beside a causal prefill of 131,072
    tokens, on 2 workers of 1 thread. Target: each side keeps 0.4 of the rate that it has alone."""
    with (
        serve(2, "--threads=1", "--backend=cpu") as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):

        def row(decoders: int) -> list[object]:
            turns = [_turn(server.address, decoders, process) for _ in range(TURNS)]
            idle, beside, *kept = map(median, zip(*turns, strict=True))
            return [decoders, f"{idle:.0f}", f"{beside:.0f}", *(f"{x:.2f}" for x in kept)]

        header = ["decoders", "steps/s alone", "beside the prefill", "they keep", "it keeps"]
        table(header, map(row, (1, 50)))
