"""Checks Ringfold through its service and its engine, and prints a row for each check.

Without a GPU, or with --cpu, the same checks run on the CPU backend, on smaller tensors.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from . import contexts, engine, models, sparse
from .results import Request, Results
from .service import PROGRAM, environment, execute, ringfold, save, seconds_left, serve
from .speed import Shape, measure, timed
from .whole_call import measure_whole_call

STRATEGIES = ["ring", "zigzag", "ulysses", "hybrid", "allgather", "heads", "auto"]
DOCUMENTS = (30000, 500, 12000, 7000, 21000, 900, 3000, 16000, 25000, 1500, 5172, 9000)
MASKED = Request(window=201, softcap=5, alibi=True, masks=True)


class Checks:
    def __init__(self, folder: Path, gpus: int, flags: list[str]) -> None:
        self.folder, self.gpus = folder, gpus
        backend = "--backend=cuda" if gpus else "--backend=cpu"
        self.one = [backend, "--workers=1", *flags]
        self.all = [
            backend,
            "--gpus=0,0" if gpus == 1 else f"--workers={gpus or 2}",
            "--memory-limit=3G",
        ]
        self.own = [*self.one, "--kernel=ringfold"] if gpus else self.one
        self.running = contextlib.ExitStack()
        self.servers: dict[tuple[str, ...], str] = {}

    def server(self, flags: list[str]) -> str:
        """Consecutive checks share a server."""
        if tuple(flags) not in self.servers:
            self.stop()
            self.servers[tuple(flags)] = self.running.enter_context(serve(*flags))
        return self.servers[tuple(flags)]

    def stop(self) -> None:
        self.servers.clear()
        self.running.close()

    def scaled(self, *lengths: int) -> tuple[int, ...]:
        return tuple(n if self.gpus else max(1, n // (512 if n >> 18 else 32)) for n in lengths)

    def start(self) -> str:
        start = time.monotonic()
        status = ringfold("status", self.server(self.one))
        families = [k["family"] for k in status["hardware"]["kernels"] if k["kernel"] == "cudnn"]
        seconds = time.monotonic() - start
        return f"ready in {seconds:.1f} s; cuDNN's families: {' '.join(families) or 'none'}"

    def right(self, flags: list[str], forward: list[Request], both: list[Request]) -> str:
        results = Results(self.folder, self.server(flags))
        for r in forward:
            results.forward(r)
        for r in both:
            results.both_ways(r)
        count, kernels = len(forward) + 2 * len(both), ", ".join(sorted(results.kernels))
        return f"{count} requests right, twice with the same bits, on {kernels}"

    def main_job(self) -> str:
        long, (window,) = Request(self.scaled(9001)), self.scaled(1000)
        packed = Request(self.scaled(5000, 130, 7, 3000, 500, 600), heads=(8, 2))
        both = [long, replace(long, window=window), packed, replace(packed, cached=window)]
        forward = [Request(self.scaled(40000), heads=(32, 8)), replace(packed, spoilt=True)]
        forward.append(Request(self.scaled(600), self.scaled(600000)[0], torch.float16))
        return self.right(self.one, forward, both)

    def head_sizes(self) -> str:
        long = Request(self.scaled(5001), heads=(8, 2))
        both = [replace(long, dims=dims) for dims in [(64, 64), (72, 72), (192, 128), (256, 256)]]
        forward = [
            replace(long, dims=(512, 512)),
            replace(long, softcap=30),
            replace(long, alibi=True),
        ]
        return self.right(self.one, forward, both)

    def own_kernels(self) -> str:
        both = [
            replace(r, dtype=dtype, dims=(dim, dim))
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
            for dim in (40, 128, 256, 300)
            for r in (Request(), MASKED)
        ]
        latent = Request((1, 2), 5000, heads=(128, 1), dims=(576, 512))
        spoilt = [Request((300, 5), dims=(dim, dim), spoilt=True) for dim in (128, 320)]
        return self.right(self.own, [latent, *spoilt, replace(MASKED, dims=(320, 320))], both)

    def sparse_results(self) -> str:
        packed = Request(self.scaled(3000, 1100), heads=(8, 2))
        both = [replace(packed, block=size) for size in (128, 23)] + [replace(packed, picks=30)]
        both += [replace(MASKED, dtype=torch.float32, block=64, picks=100)]
        latent = Request((1, 2), 5000, heads=(128, 1), dims=(576, 512), picks=2048)
        return self.right(self.one, [latent], both)

    def group(self) -> str:
        server = self.server(self.all)
        for strategy in STRATEGIES:
            results = Results(self.folder, server, strategy)
            results.forward(replace(MASKED, dtype=torch.float32))
            results.both_ways(MASKED)
            results.both_ways(Request(block=64))
            results.forward(Request(self.scaled(20001)))
            results.both_ways(Request(self.scaled(9001), window=self.scaled(3000)[0]))
        ranks = len(ringfold("status", server)["workers"])
        return f"{len(STRATEGIES)} strategies right on {ranks} ranks, both ways"

    def killed_rank(self) -> str:
        server = self.server(self.all)
        shape = [
            "--tokens=1M",
            "--heads=1",
            "--head-dim=16",
            "--dtype=float32",
            "--strategies=zigzag",
        ]
        command = [str(PROGRAM), "bench", *shape, "--repeats=1000", "--retries=0", server]
        with subprocess.Popen(
            command, env=environment(), stderr=subprocess.PIPE, text=True
        ) as call:
            try:
                time.sleep(3)
                os.kill(ringfold("status", server)["workers"][1]["pid"], signal.SIGKILL)
                start = time.monotonic()
                message = call.communicate(timeout=seconds_left(30))[1]
            finally:
                call.kill()
        failed = time.monotonic() - start
        if call.returncode != 1 or "rank" not in message:
            raise AssertionError(f"the call ended with {call.returncode}: {message}")
        Results(self.folder, server, "zigzag").forward(Request())
        return f"call failed in {failed:.1f} s; right again after {time.monotonic() - start:.1f} s"

    def sanitizer(self) -> str:
        if not self.gpus or not (tool := shutil.which("compute-sanitizer")):
            return "skipped: needs a GPU and compute-sanitizer"
        self.stop()
        flags = ["--target-processes=all", "--report-api-errors=no", "--error-exitcode=9"]
        for kind in "memcheck", "racecheck":
            execute(tool, f"--tool={kind}", *flags, PROGRAM, "selftest", *self.own)
        return "memcheck and racecheck clean"

    def speed(self, s: Shape, own: bool) -> str:
        context, window = self.scaled(s.context, s.window)
        s = replace(
            s,
            lengths=self.scaled(*s.lengths),
            context=s.context and context,
            window=s.window and window,
        )
        if not self.gpus:
            s = replace(s, heads=(4, 1), turns=1)
        has_peer = not own and not s.extra and max(s.dims) <= 256
        return measure(s, self.server(self.own if own else self.one), has_peer)

    def whole_call(self, has_server: bool) -> str:
        heads, server = (32, 8) if self.gpus else (4, 1), has_server and self.server(self.one)
        return measure_whole_call(server or None, self.scaled(32768)[0], heads)

    def merge_speed(self) -> str:
        out = torch.zeros(1, self.scaled(16384)[0], 32, 128)
        given, trace = self.folder / "in", self.folder / "trace"
        save(given, {"out": out, "lse": torch.zeros(1, 32, out.shape[1])})
        ringfold("merge", given, given, "-o", os.devnull, "--trace", trace, self.server(self.own))
        (step,) = (e for e in json.loads(trace.read_text())["traceEvents"] if e["name"] == "merge")
        merged = 3 * out.nbytes / (step["dur"] / 1e6)  # Two reads and one write.
        source = torch.zeros(4 * out.numel())
        target = source.clone()
        copied = 2 * source.nbytes / timed(lambda: target.copy_(source))
        return f"{merged / 1e9:.0f} GB/s, {merged / copied:.0%} of a copy"

    def rows(self) -> dict[str, Callable[[], str]]:
        """The most important first."""

        def speeds(shapes: dict[str, Shape], own: bool = False) -> dict[str, Callable[[], str]]:
            return {name: functools.partial(self.speed, s, own) for name, s in shapes.items()}

        def both_ways(shapes: dict[str, Shape]) -> dict[str, Shape]:
            return shapes | {
                f"{name}, backward": replace(s, backward=True) for name, s in shapes.items()
            }

        causal, short = Shape((30000,)), Shape((16384,), heads=(16, 4), turns=1)
        # What each of 8 ranks is given of 32:8 heads.
        million = Shape((1 << 20,), heads=(4, 1), turns=1)
        chunk, capped = Shape((4096,), context=1 << 17), replace(short, extra=("--softcap=30",))
        latent = Shape((1,), context=1 << 16, dims=(576, 512), turns=1)
        (decoded,) = self.scaled(1 << 16)
        return {
            "start": self.start,
            "main job": self.main_job,
            "whole call 32K": lambda: self.whole_call(has_server=True),
            "engine 32K": lambda: self.whole_call(has_server=False),
            "engine: results": lambda: engine.check_alone(self.scaled(4099)[0]),
            **speeds(
                both_ways({"causal 30,000": causal, "window 30,000": replace(causal, window=4096)})
            ),
            **speeds({"chunk 4K on 128K": chunk, "decode 64K": Shape((1,), context=1 << 16)}),
            **{
                f"context: {name}": functools.partial(contexts.measure_format, name, decoded)
                for name in contexts.FORMATS
            },
            "context: caller's pages": lambda: contexts.measure_callers_pages(decoded),
            "sparse: results": self.sparse_results,
            "sparse: blocks": lambda: sparse.measure_blocks(self.scaled(1 << 15)[0]),
            "sparse: picks": lambda: sparse.measure_picks(*self.scaled(1 << 14, 1 << 20, 2048)),
            "model: engine": lambda: models.check(None),
            "model: service": lambda: models.check(self.server(self.one)),
            **speeds(both_ways({"packed 128K": Shape(DOCUMENTS)})),
            **speeds(both_ways({"causal 1M": million, "window 1M": replace(million, window=4096)})),
            "head sizes": self.head_sizes,
            **speeds({f"latent, {h} heads": replace(latent, heads=(h, 1)) for h in (16, 128)}),
            **speeds({"heads of 512": replace(short, dims=(512, 512)), "softcap": capped}),
            "group": self.group,
            "killed rank": self.killed_rank,
            "killed rank: contexts": lambda: contexts.check_kills(
                self.server(self.all), self.scaled(20001)[0]
            ),
            "engine: ranks": lambda: engine.check_ranks(self.gpus, self.scaled(4099)[0]),
            "ours: results": self.own_kernels,
            **speeds(
                both_ways(
                    {
                        "ours: causal": short,
                        "ours: softcap": capped,
                        "ours: float32": replace(short, extra=("--dtype=float32",)),
                    }
                )
                | {
                    "ours: chunk": replace(chunk, turns=1),
                    "ours: heads of 512": replace(short, dims=(512, 512)),
                },
                own=True,
            ),
            "ours: merge": self.merge_speed,
            "compute-sanitizer": self.sanitizer,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="use the CPU backend even if there is a GPU"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="run the rows that match")
    parser.add_argument("--memory-limit", metavar="SIZE", help="for the servers with one worker")
    options = parser.parse_args()
    gpus = 0 if options.cpu else torch.cuda.device_count()
    torch.set_default_device("cuda" if gpus else "cpu")
    torch.manual_seed(0)
    print(f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "CPU: no GPU code runs")
    print(f"PyTorch {torch.__version__}. The target for kernels on a GPU is 0.95 of its rate.")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        # The default limit would leave PyTorch too little of the GPU.
        most = torch.cuda.get_device_properties().total_memory * 2 // 5 if gpus else 4 << 30
        limit = [f"--memory-limit={options.memory_limit or most}"]
        checks = Checks(Path(folder), gpus, limit)
        with checks.running:
            for name, check in checks.rows().items():
                if not re.search(options.only, name):
                    continue
                start = time.monotonic()
                try:
                    result = check()
                except Exception as error:  # One failure must not hide the other checks.
                    traceback.print_exc()
                    result = f"FAILED: {' '.join(str(error).split())[-300:]}"
                    failures += 1
                torch.cuda.empty_cache()
                print(f"{name:<26}{result} [{time.monotonic() - start:.0f} s]", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
