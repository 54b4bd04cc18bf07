"""Copies the program and its libraries out of the build environment, so that they run anywhere."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

if "RINGFOLD_PREFIX" not in os.environ:
    raise SystemExit("RINGFOLD_PREFIX is not set: run this through ./dev")
PREFIX = Path(os.environ["RINGFOLD_PREFIX"])
BINUTILS = f"{PREFIX}/bin/{platform.machine()}-conda-linux-gnu-"
PROGRAM = Path("out/bin/ringfold")

# These are loaded at run time, so nothing names them.
LOADED = ["libucp.so.0", "ucx/libuct_cma.so.0"]
# These go without their dependencies, and load only on a host that has rdma-core. A copy of that
# could not find its drivers, and NCCL would take it in place of the host's.
RDMA_MODULES = ["ucx/libuct_ib.so.0", "ucx/libuct_ib_efa.so.0", "ucx/libuct_ib_mlx5.so.0"]


def relocate(source: Path, target: Path, prefix: str) -> None:
    """Copies a binary, with `prefix` in place of the build environment's path.

    Slashes make up the length, so that nothing moves: a linker may share one string's tail with
    another.
    """
    old, new = os.fsencode(PREFIX), prefix.encode()
    if len(new) > len(old):
        raise SystemExit(f"{PREFIX} is too short to be overwritten with {prefix}")
    if not source.exists():
        raise SystemExit(f"{source} is missing: run this through ./dev, which builds it")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(source.read_bytes().replace(old, new.ljust(len(old), b"/")))
    target.chmod(source.stat().st_mode | 0o200)


def needed_by(binaries: Iterable[Path]) -> set[Path]:
    """The libraries that the binaries load, directly or not, from the build environment."""
    listing = subprocess.check_output(["ldd", *binaries], text=True)
    if missing := re.findall(r"(\S+) => not found", listing):
        raise SystemExit(f"cannot find {', '.join(sorted(set(missing)))}")
    found = (Path(os.path.normpath(path)) for path in re.findall(r"=> (/.+) \(0x", listing))
    return {path for path in found if path.is_relative_to(PREFIX)}


def install_libraries(root: Path, libraries: set[Path]) -> set[Path]:
    for library in libraries:
        # They already find each other by relative paths. But OpenSSL and UCX would look for
        # settings and plug-ins in the builder's home, which elsewhere could belong to anybody.
        relocate(library, root / library.relative_to(PREFIX), "/opt/ringfold")
    return libraries


def install_program(root: Path) -> set[Path]:
    """Fills `root`'s bin and lib, and returns the files that it took from the environment."""
    relocate(PROGRAM, root / "bin/ringfold", "$ORIGIN/..")
    loaded = {PREFIX / "lib" / name for name in LOADED}
    modules = {PREFIX / "lib" / name for name in RDMA_MODULES}
    return install_libraries(root, needed_by([PROGRAM, *loaded]) | loaded | modules)
