"""Timing in turns, tables, and the benchmarks that are C++ programs."""

import itertools
import json
import math
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any

from tests.support.service import ROOT


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def in_turns(repeats: int, *contenders: Callable[[], object]) -> list[list[float]]:
    """Each contender's times. They take turns, since a machine's speed drifts."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(repeats):
        for contender, its_times in zip(contenders, times, strict=True):
            start = time.perf_counter()
            contender()
            its_times.append(time.perf_counter() - start)
    return times


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return median(a / b for a, b in zip(above, below, strict=True))


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Where the true median lies with at least 95% confidence, from six or more values."""
    ordered, count = sorted(values), len(values)
    tails = itertools.accumulate(math.comb(count, i) / 2**count for i in range(count))
    outside = sum(tail <= 0.025 for tail in tails) - 1
    return ordered[outside], ordered[-1 - outside]


def json_lines(program: str) -> list[Any]:
    output = subprocess.check_output([ROOT / "bazel-bin/bench" / program], text=True)
    return [json.loads(line) for line in output.splitlines()]
