"""Builds deploy/Dockerfile with buildah, which needs no daemon, and writes an OCI archive."""

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path

RECIPE = Path("deploy/Dockerfile")
OUT = Path("out")


class Buildah:
    """It keeps its images in a folder of its own, and reads none of the host's settings."""

    def __init__(self, prefix: Path, folder: Path) -> None:
        (settings := folder / "containers.conf").write_text(
            f'[engine]\nhelper_binaries_dir = ["{prefix}/lib/podman", "{prefix}/bin"]\n'
        )
        self._environment = os.environ | {
            "CONTAINERS_CONF": str(settings),
            "BUILDAH_ISOLATION": "chroot",
        }
        self._command = [prefix / "bin/buildah", "--storage-driver=vfs"]
        self._command += [f"--root={folder}/images", f"--runroot={folder}/run"]
        self.policy = f"--signature-policy={prefix}/etc/containers/policy.json"

    def __call__(self, *arguments: object) -> str:
        command = list(map(str, [*self._command, *arguments]))
        return subprocess.check_output(command, env=self._environment, text=True).strip()

    def import_folder(self, root: Path) -> str:
        container = self("from", self.policy, "scratch")
        self("add", "--quiet", container, root, "/")
        return self("commit", self.policy, "--quiet", "--rm", container, "localhost/base")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev image", description=__doc__)
    parser.add_argument("--variant", choices=["cpu", "cuda", "cuda-rdma"], default="cpu")
    parser.add_argument("--base", help="for cpu: an image or a root folder, in place of Debian's")
    options = parser.parse_args()
    if options.base and options.variant != "cpu":
        parser.error("--base goes with the variant cpu")
    (package,) = OUT.glob("ringfold-*-linux-*.tar.gz")
    tag = re.sub(r"ringfold-(.*)-linux-.*", rf"\1-{options.variant}", package.name)
    result = OUT / f"ringfold-{tag}.oci.tar"

    with tempfile.TemporaryDirectory(prefix="ringfold-") as scratch:
        buildah = Buildah(Path(os.environ["RINGFOLD_IMAGE_PREFIX"]), Path(scratch))
        flags = [f"--file={RECIPE}", f"--build-arg=VARIANT={options.variant}"]
        flags += [f"--ignorefile={RECIPE}.dockerignore", f"--tag=ringfold:{tag}"]
        try:
            if (base := options.base) is not None:
                image = buildah.import_folder(Path(base)) if Path(base).is_dir() else base
                flags.append(f"--build-arg=BASE={image}")
            buildah("build", buildah.policy, *flags, OUT)
            with tempfile.TemporaryDirectory(dir=OUT) as beside:
                partial = Path(beside, "image")
                target = f"oci-archive:{partial}:ringfold:{tag}"
                buildah("push", buildah.policy, "--quiet", f"ringfold:{tag}", target)
                partial.replace(result)
        except subprocess.CalledProcessError:
            raise SystemExit("buildah failed, for the reason above") from None
        finally:  # Without root, only buildah can remove the files of other users.
            buildah("rm", "--all")
            buildah("rmi", "--all", "--force")
    print(result)


if __name__ == "__main__":
    main()
