"""Writes out/gpu-check.tar.xz: the program, the libraries it brings, and the check's scripts."""

import shutil
import tempfile
from pathlib import Path

from tools.package.archive import write_archive
from tools.package.licenses import install_licenses
from tools.package.program import install_program

BUNDLE = Path("out/gpu-check.tar.xz")
MOST_BYTES = 60 << 20


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "gpu-check")
        install_licenses(root, install_program(root))
        shutil.copy(Path(__file__).with_name("run"), root)
        (root / "gpu_check").mkdir()
        for script in ["check.py", "results.py", "service.py", "speed.py"]:
            shutil.copy(Path(__file__).with_name(script), root / "gpu_check")
        write_archive(root, BUNDLE)
    if BUNDLE.stat().st_size >= MOST_BYTES:
        raise SystemExit(f"that is over the limit of {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
