"""Makes binaries that were built for GCC 14's C++ runtime run on the host's, from GCC 11 on.

The wheel cannot bring its own libstdc++. PyTorch has already loaded the host's, and the bindings
share exceptions with nanobind-backend, which needs one runtime for both. So the few newer functions
come from a small library, and the binaries stop asking for the newer versions.
"""

import re
import subprocess
from pathlib import Path

from elftools.elf.elffile import ELFFile  # type: ignore[import-not-found]

from tools.package.program import BINUTILS, PREFIX, relocate

LIBRARY = "libringfold_cxx.so"
# The newest versions of symbols that manylinux_2_34 allows.
NEWEST = {"GLIBCXX": [3, 4, 29], "CXXABI": [1, 3, 13], "GCC": [7, 0, 0]}
# std::condition_variable::wait. Older runtimes have it too, as noexcept.
OLDER_WILL_DO = {"_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"}


def is_too_new(version: str) -> bool:
    family, _, number = version.partition("_")
    return family in NEWEST and list(map(int, re.findall(r"\d+", number))) > NEWEST[family]


def symbols(binary: Path, which: str) -> list[str]:
    command = [f"{BINUTILS}nm", "--dynamic", "--just-symbols", which, str(binary)]
    return subprocess.check_output(command, text=True).split()


def build_library(folder: Path) -> Path:
    library, source = folder / LIBRARY, Path(__file__).with_suffix(".cc")
    flags = ["-std=c++20", "-O2", "-fPIC", "-shared", "-s", "-static-libgcc"]
    command = [str(PREFIX / "bin/g++"), *flags, f"-Wl,-soname,{LIBRARY}", str(source)]
    subprocess.run([*command, "-o", str(library)], check=True)
    relocate(library, library, "/opt/ringfold")
    return library


def drop_new_versions(binary: Path) -> None:
    """Makes each needed version that is too new a repeat of an older one of the same library."""
    with binary.open("r+b") as file:
        section = ELFFile(file).get_section_by_name(".gnu.version_r")
        position = section["sh_offset"]
        for library, entries in list(section.iter_versions()):
            offset, starts = position + library["vn_aux"], {}
            for entry in entries:
                starts[entry.name] = offset
                offset += entry["vna_next"]
            position += library["vn_next"]
            older = [start for name, start in starts.items() if not is_too_new(name)]
            for name in filter(is_too_new, starts):
                if not older:
                    raise SystemExit(f"{binary.name} needs only {name} of {library.name}")
                for field in 0, 8:  # vna_hash and vna_name, of 4 bytes each.
                    file.seek(older[0] + field)
                    value = file.read(4)
                    file.seek(starts[name] + field)
                    file.write(value)


def use_hosts_runtime(binary: Path, library: Path) -> None:
    needed = [symbol.partition("@") for symbol in symbols(binary, "--undefined-only")]
    if not any(version.partition("_")[0] in NEWEST for _, _, version in needed):
        return
    newer = {name for name, _, version in needed if is_too_new(version)}
    if missing := newer - OLDER_WILL_DO - set(symbols(library, "--defined-only")):
        raise SystemExit(
            f"{binary.name} needs {', '.join(sorted(missing))}, which GCC 11's runtime lacks: "
            "define it in tools/package/cxx_runtime.cc"
        )
    drop_new_versions(binary)
    flags = [word for name in sorted(newer) for word in ("--clear-symbol-version", name)]
    subprocess.run(["patchelf", *flags, "--add-needed", LIBRARY, binary], check=True)
