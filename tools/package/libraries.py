"""Installs the C++ client and engine: archives, headers, libraries and the files to find them."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from tools.package.program import BINUTILS, PREFIX, install_libraries, needed_by, relocate

ARCHIVES = [Path(f"bazel-bin/{name}/libringfold_{name}.a") for name in ("client", "engine")]
GENERATED = Path("bazel-bin/proto")
HEADERS = ["client/client.h", "client/safetensors.h", "engine/devices.h", "engine/base/status.h"]
# What the archives call. Between them they name all of Abseil that a user is likely to want.
PACKAGES = ["grpc++", "libcrypto", "protobuf", "libhwy", "libhwy-contrib"]
TEMPLATES = {
    "ringfold.pc.in": "lib/pkgconfig",
    "RingfoldConfig.cmake.in": "lib/cmake/Ringfold",
    "RingfoldConfigVersion.cmake.in": "lib/cmake/Ringfold",
}


def pkg_config(option: str) -> list[str]:
    search = {"PKG_CONFIG_LIBDIR": f"{PREFIX}/lib/pkgconfig:{PREFIX}/share/pkgconfig"}
    command = [str(PREFIX / "bin/pkg-config"), option, *PACKAGES]
    return subprocess.check_output(command, env=os.environ | search, text=True).split()


def install_headers(include: Path) -> set[Path]:
    """Takes those of ours that the public ones include, and other libraries' whole folders."""
    command = [str(PREFIX / "bin/g++"), "-std=c++20", "-M", "-I.", f"-I{GENERATED}", *HEADERS]
    words = shlex.split(subprocess.check_output(command, text=True).replace("\\\n", " "))
    theirs = set()
    for header in {Path(os.path.normpath(word)) for word in words if not word.endswith(":")}:
        if header.is_relative_to(PREFIX / "include"):
            theirs.add(header)
        elif not header.is_absolute():
            target = include / header.relative_to(GENERATED if GENERATED in header.parents else "")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(header, target)
    for name in {header.relative_to(PREFIX / "include").parts[0] for header in theirs}:
        source = PREFIX / "include" / name
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, include / name)
    return theirs


def soname(library: Path) -> str:
    listing = subprocess.check_output([f"{BINUTILS}readelf", "--dynamic", library], text=True)
    return str(re.findall(r"\(SONAME\).*\[(.+)\]", listing)[0])


def install_cpp(root: Path, version: str) -> set[Path]:
    """Returns the files that it took from the environment."""
    for archive in ARCHIVES:
        relocate(archive, root / "lib" / archive.name, "/opt/ringfold")
    headers = install_headers(root / "include")

    # The archives may need a newer C++ runtime than the user's compiler has.
    names = [*(flag.removeprefix("-l") for flag in pkg_config("--libs-only-l")), "stdc++"]
    links = (PREFIX / f"lib/lib{name}.so" for name in names)
    linked = sorted({link.with_name(soname(link)) for link in links if link.exists()})
    libraries = install_libraries(root, needed_by(linked) | set(linked))

    defines = sorted({f[2:] for f in pkg_config("--cflags-only-other") if f.startswith("-D")})
    fields = {
        "@VERSION@": version,
        "@DEFINES@": ";".join(defines),
        "@DEFINE_FLAGS@": " ".join(f"-D{define}" for define in defines),
        "@LIBRARIES@": ";".join(library.name for library in linked),
        "@LIBRARY_FLAGS@": " ".join(f"-l:{library.name}" for library in linked),
    }
    for name, folder in TEMPLATES.items():
        text = Path(__file__).with_name(name).read_text()
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / name.removesuffix(".in")).write_text(
            re.sub("@[A-Z_]+@", lambda field: fields[field[0]], text)
        )
    return headers | libraries
