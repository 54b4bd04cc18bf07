"""Writes out/gpu-check.tar.xz: the check, and the wheels in out/dist as pip installs them."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.package.archive import write_archive

BUNDLE = Path("out/gpu-check.tar.xz")
MOST_BYTES = 60 << 20
# NumPy is the host's, since its PyTorch may need that one.
DEPENDENCIES = ["grpcio", "ml_dtypes", "nanobind-backend", "protobuf", "typing_extensions"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev gpu-bundle", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU host's version; by default 3.12")
    version = parser.parse_args().python
    with tempfile.TemporaryDirectory() as scratch:
        root, here = Path(scratch, "gpu-check"), Path(__file__).parent
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        pip += [f"--target={root}", f"--python-version={version}", "--only-binary=:all:"]
        subprocess.run([*pip, *Path("out/dist").glob("*.whl"), *DEPENDENCIES], check=True)
        shutil.copytree(here, root / here.name, ignore=shutil.ignore_patterns("bundle.py", "__*"))
        (root / here.name / "run").rename(root / "run")
        write_archive(root, BUNDLE)
    if BUNDLE.stat().st_size >= MOST_BYTES:
        raise SystemExit(f"that is over the limit of {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
