"""Writes two wheels: the pure client, and the runtime with the program and the bindings."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tools.package import cxx_runtime
from tools.package.licenses import install_licenses, wheel_component
from tools.package.program import BINUTILS, LOADED, PREFIX, PROGRAM, needed_by, relocate

CLIENT = Path("client/python")
BINDINGS = Path("out/python/ringfold_runtime/_engine.abi3.so")
# Every manylinux host has these.
HOSTS_OWN = {"libstdc++.so.6", "libgcc_s.so.1", "libz.so.1"}
# Where NVIDIA's wheels put NCCL, cuDNN, and the CUDA runtime with NVRTC, under site-packages.
NVIDIA = ["nvidia/nccl/lib", "nvidia/cudnn/lib", "nvidia/cu13/lib"]


def run(*command: object, cwd: Path | None = None) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def build_wheel(project: Path, folder: Path) -> Path:
    run("hatchling", "build", "--target=wheel", f"--directory={folder}", cwd=project)
    (wheel,) = folder.iterdir()
    return wheel


def check_versions(version: str) -> None:
    if (banner := run(PROGRAM, "--version").split()[-1]) != version:
        raise SystemExit(f"the program is version {banner}; expected the client's {version}")
    project = tomllib.loads((CLIENT / "pyproject.toml").read_text())["project"]
    if (pin := f"ringfold-runtime=={version}") not in project["optional-dependencies"]["runtime"]:
        raise SystemExit(f"the runtime extra in {CLIENT}/pyproject.toml must be {pin}")


def install_binaries(package: Path, grafts: Path) -> set[Path]:
    """Returns the files that it took from the environment.

    UCX is loaded by name, so it goes in the package. The other libraries go in `grafts`, from which
    auditwheel takes them under names that no other package has.
    """
    ours = {PROGRAM: package / "bin/ringfold", BINDINGS: package / BINDINGS.name}
    ucx = {PREFIX / "lib" / name for name in LOADED}
    ucx |= needed_by(ucx)
    linked = {path for path in needed_by(ours) if path.name not in HOSTS_OWN}
    targets = ours | {path: package / path.relative_to(PREFIX) for path in ucx}
    targets |= {path: grafts / path.name for path in linked}

    grafts.mkdir()
    library = cxx_runtime.build_library(grafts)
    for source, target in targets.items():
        relocate(source, target, "/opt/ringfold")
        run(f"{BINUTILS}strip", "--strip-unneeded", target)
        cxx_runtime.use_hosts_runtime(target, library)
    folders = [package / "lib", *(package.parent / name for name in NVIDIA)]
    for target in ours.values():
        search = ":".join(f"$ORIGIN/{os.path.relpath(x, target.parent)}" for x in folders)
        run("patchelf", "--force-rpath", "--set-rpath", search, target)
    return ucx | linked


def build_runtime(scratch: Path, version: str) -> Path:
    project, grafts = scratch / "project", scratch / "grafts"
    package = project / "ringfold_runtime"
    shutil.copytree(CLIENT / "runtime" / package.name, package)
    bundled = install_binaries(package, grafts)
    nanobind = wheel_component(Path(sys.prefix), "nanobind", "BSD-3-Clause")
    install_licenses(project, bundled, nanobind)
    here = Path(__file__).parent
    settings = (here / "runtime.toml.in").read_text().replace("@VERSION@", version)
    (project / "pyproject.toml").write_text(settings)
    shutil.copyfile(here / "runtime_hook.py", project / "hatch_build.py")

    plain, folder = build_wheel(project, scratch / "plain"), scratch / "repaired"
    run("auditwheel", "repair", f"--ldpaths={grafts}", f"--wheel-dir={folder}", plain)
    (wheel,) = folder.iterdir()
    tag = wheel.stem.rpartition("-")[2]
    verdict = " ".join(run("auditwheel", "show", wheel).split())
    if f'consistent with the following platform tag: "{tag}"' not in verdict:
        raise SystemExit(f"auditwheel does not confirm {tag}: {verdict}")
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("--output", type=Path, default="out/dist", help="by default out/dist")
    folder = parser.parse_args().output
    os.environ["PATH"] = f"{sys.prefix}/bin:{os.environ['PATH']}"

    with tempfile.TemporaryDirectory() as scratch:
        client = build_wheel(CLIENT, Path(scratch, "client"))
        version = client.name.split("-")[1]
        check_versions(version)
        wheels = [client, build_runtime(Path(scratch), version)]
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as partial:
            copies = [Path(shutil.copy(wheel, partial)) for wheel in wheels]
            for old in [*folder.glob("ringfold-*.whl"), *folder.glob("ringfold_runtime-*.whl")]:
                old.unlink()
            for copy in copies:
                target = copy.replace(folder / copy.name)
                print(f"{target}: {target.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
