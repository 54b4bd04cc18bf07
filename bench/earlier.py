"""A decode step beside that of an earlier checkout, each with its own client and server."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from bench.measure import in_turns, median_ratio, table
from tests.support.service import ANY_PORTS, ROOT, start

DECODER = """
import sys, numpy, ringfold
x, q = numpy.ones((int(sys.argv[2]), 8, 128), "f"), numpy.ones((1, 32, 128), "f")
with ringfold.Client(sys.argv[1]).context(kv_heads=8, head_dim=128, dtype="float32") as context:
    context.append(x, x)
    for _ in sys.stdin:
        print(context.extend(q, x[:1], x[:1]).out.mean(), flush=True)
"""


@contextlib.contextmanager
def _decoder(checkout: Path, tokens: int) -> Iterator[Callable[[], None]]:
    flags = "--workers=2", "--threads=1", "--backend=cpu", *ANY_PORTS
    with (
        start(checkout / "out/bin/ringfold", "serve", *flags) as server,
        subprocess.Popen(
            [sys.executable, "-c", DECODER, server.await_ready().address, str(tokens)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(checkout / "client/python/src")},
        ) as client,
    ):

        def step() -> None:
            assert client.stdout is not None
            print(file=client.stdin, flush=True)
            if not abs(float(client.stdout.readline()) - 1) < 1e-3:
                raise AssertionError("the mean of ones is not 1")

        step()
        yield step


def against_earlier() -> None:
    if not (earlier := os.environ.get("RINGFOLD_EARLIER")):
        print("To compare a step with an earlier one's, set RINGFOLD_EARLIER to a built checkout.")
        return
    rows = []
    for tokens in 1 << 12, 1 << 15, 1 << 17:
        with _decoder(Path(earlier), tokens) as before, _decoder(ROOT, tokens) as now:
            times = in_turns(201, before, now)
        size, ratio = f"{tokens >> 10}K ({tokens >> 7} MiB)", median_ratio(times[1], times[0])
        rows.append([size, *(f"{median(x) * 1e3:.2f} ms" for x in times), f"{ratio:.2f}"])
    table(["keys, on one host", "an earlier step", "this build's", "ratio"], rows)
