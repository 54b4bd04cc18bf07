"""Runs clang-tidy on every file of compile_commands.json that has not passed in its present form.

Its arguments are clang-tidy's path and a folder in which to remember passes.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def inputs_of(source: Path) -> set[Path]:
    """A source and the project's files that it includes. The pins stand for all other headers."""
    found, todo = set(), [source]
    while todo:
        path = todo.pop()
        if path not in found and path.is_file():
            found.add(path)
            for name in INCLUDE.findall(path.read_text()):
                todo += Path("proto").rglob("*.proto") if name.endswith(".pb.h") else [Path(name)]
    settings = filter(Path.exists, (folder / ".clang-tidy" for folder in source.parents))
    return found | {*settings, *Path("tools/env").glob("*.yml")}


def check(tidy: str, passes: Path, source: str, arguments: list[str]) -> bool:
    flags = [flag for flag in arguments if flag.startswith(("-D", "-W", "-std"))]
    digest = hashlib.sha256(repr([source, flags]).encode())
    for path in sorted(inputs_of(Path(source))):
        digest.update(path.read_bytes())
    stamp = passes / digest.hexdigest()
    if stamp.exists():
        return True
    done = subprocess.run([tidy, "--quiet", "-p", ".", source], capture_output=True, text=True)
    if done.returncode == 0:
        stamp.touch()
    else:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    tidy, passes = sys.argv[1], Path(sys.argv[2])
    passes.mkdir(parents=True, exist_ok=True)
    entries = json.loads(Path("compile_commands.json").read_text())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda e: check(tidy, passes, e["file"], e["arguments"]), entries))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
