"""Gathers the licences of what is bundled, from the records of the packages that it came from."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from tools.package.program import PREFIX

# Header-only libraries, which are inside the program.
COMPILED_IN = {"cli11", "cpp-httplib", "nlohmann_json"}
FRONTEND = "nvidia_cudnn_frontend"

# For each name: its version, its licence's identifier and the licence's files.
type Components = dict[str, tuple[str, str, list[Path]]]


def texts(record: dict[str, Any]) -> list[Path]:
    """Most packages leave their licence in the package cache, and do not install it."""
    cached = Path(record["link"]["source"], "info/licenses").rglob("*")
    installed = (PREFIX / name for name in record["files"] if name.startswith("share/licenses/"))
    found = [path for path in [*cached, *installed] if path.is_file()]
    if not found:
        raise SystemExit(
            f"found no licence of {record['name']}. If conda's package cache has been cleaned, "
            f"remove {PREFIX}, and ./dev will install it again"
        )
    return found


def wheel_component(prefix: Path, name: str, spdx: str) -> Components:
    """A package that pip installed in the environment at `prefix`."""
    (wheel,) = prefix.glob(f"lib/python3.12/site-packages/{name}-*.dist-info")
    return {name: (wheel.stem.split("-")[1], spdx, list(wheel.glob("licenses/*")))}


def install_licenses(root: Path, bundled: set[Path], others: Components | None = None) -> None:
    """`bundled` are the files that were taken from the build environment."""
    every = (json.loads(path.read_text()) for path in (PREFIX / "conda-meta").glob("*.json"))
    records = {record["name"]: record for record in every}
    owners = {PREFIX / file: name for name, record in records.items() for file in record["files"]}

    components = dict(others or {})
    for name in {owners[path] for path in bundled} | COMPILED_IN:
        record = records[name]
        files = texts(record)
        if record["license"].startswith("GPL-3.0"):  # GCC's runtime has only its exception.
            linker = next(r for key, r in records.items() if key.startswith("ld_impl_"))
            files += [path for path in texts(linker) if path.name == "COPYING3"]
        components[name] = (record["version"], record["license"], files)
    if cuda := os.environ.get("RINGFOLD_CUDA_PREFIX"):
        components |= wheel_component(Path(cuda), FRONTEND, "MIT")

    folder = root / "share/licenses"
    for name, (_, _, files) in components.items():
        (folder / name).mkdir(parents=True)
        for file in files:
            target = folder / name / file.name
            if target.exists():  # The licence of a part of it.
                target = target.with_name(f"{file.parent.name}-{file.name}")
            shutil.copyfile(file, target)
    rows = (f"{name}\t{version}\t{spdx}\n" for name, (version, spdx, _) in components.items())
    (folder / "INDEX.tsv").write_text("component\tversion\tlicense\n" + "".join(sorted(rows)))
    shutil.copyfile("LICENSE", root / "LICENSE")
