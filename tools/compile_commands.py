"""Turns `bazel aquery --output=jsonproto` on stdin into a compilation database on stdout.

Its one argument is Bazel's execution root.
"""

import json
import os
import sys
from pathlib import Path

# Flags that only GCC knows, or that name outputs.
DROPPED = {"-fno-canonical-system-headers", "-MD", "-Wno-free-nonheap-object"}
DROPPED_WITH_VALUE = {"-MF", "-o"}


def for_clang(arguments: list[str], execution_root: str) -> list[str]:
    """The same command, fit to be run by Clang's tools from the root of the checkout."""
    prefix = Path(os.environ["RINGFOLD_PREFIX"])
    sysroot = next(prefix.glob("*-conda-linux-gnu/sysroot"))
    gcc = next(prefix.glob("lib/gcc/*/*"))
    command = [str(prefix / "bin/g++"), f"--sysroot={sysroot}", f"--gcc-install-dir={gcc}"]
    command += ["-isystem", str(prefix / "include")]
    rest = iter(arguments[1:])
    for argument in rest:
        if argument in DROPPED_WITH_VALUE:
            next(rest)
        elif argument.startswith("bazel-out/"):
            command.append(f"{execution_root}/{argument}")
        elif argument.startswith("external/"):
            command.append(str(Path(execution_root).parents[1] / argument))
        elif argument not in DROPPED and not argument.startswith(("-frandom-seed", "-Wa,")):
            command.append(argument)
    return command


def main() -> None:
    entries = {}
    for action in json.load(sys.stdin)["actions"]:
        arguments = action["arguments"]
        source = arguments[arguments.index("-c") + 1]
        if not source.startswith("bazel-out/"):
            command = for_clang(arguments, sys.argv[1])
            entries[source] = {"directory": os.getcwd(), "file": source, "arguments": command}
    json.dump(list(entries.values()), sys.stdout, indent=1)


if __name__ == "__main__":
    main()
