"""Ringfold's benchmarks. Each prints its target and a table. Run nothing else meanwhile."""

import argparse
import platform
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.contexts import decode, long_context, pages, steps
from bench.engine import engine, ranks
from bench.generation import float8, generation
from bench.paths import paths
from bench.planner import auto, memory, planning, simulated, window
from bench.python_client import python
from bench.recovery import recovery
from bench.sharded_memory import sharded_memory
from bench.sharing import sharing
from bench.sparse import balance, blocks, picks
from bench.speed import kernel, latency, lengths, pytorch, scaling
from bench.tracing import tracing
from bench.training import backward

BENCHMARKS: list[Callable[[Path], None]] = [
    *(pytorch, kernel, scaling, latency, lengths, backward, decode, long_context, paths, python),
    *(engine, ranks, sharded_memory, pages, steps, generation, float8),
    *(blocks, picks, balance),
    *(sharing, window, auto, planning, memory, recovery, tracing, simulated),
]


def processor() -> str:
    """A virtual machine often hides the generation from the name, so this gives its numbers too."""
    text = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model|flags)\s*: (.*)", text, re.MULTILINE))
    if "model name" not in fields:
        return platform.machine()
    numbers = [f"{name} {fields[name]}" for name in ("cpu family", "model") if name in fields]
    flags = fields.get("flags", "").split()
    features = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in flags]
    return ", ".join([fields["model name"], *numbers, *features])


def main() -> None:
    known = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(known)}")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    print(f"Processor: {processor()}")
    for name in names:
        print(f"\n## {name}\n\n{' '.join(str(known[name].__doc__).split())}\n")
        with tempfile.TemporaryDirectory() as folder:
            known[name](Path(folder))


if __name__ == "__main__":
    main()
