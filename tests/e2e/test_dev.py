"""`./dev` on a host without conda, with a mirror on loopback and a script for micromamba."""

import hashlib
import http.server
import re
import shutil
import subprocess
import threading

import pytest

from tests.support.service import ROOT

TOOLS = "bash chmod cut dirname flock mkdir mktemp mv rm sha256sum tail touch uname"
# `env create --prefix FOLDER` makes a Python that prints where the packages would be kept.
MICROMAMBA = b"""#!/bin/sh
mkdir -p "$4/bin" && printf '#!/bin/sh\\necho %s' "$MAMBA_ROOT_PREFIX" >"$4/bin/python"
chmod +x "$4/bin/python"
"""


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        status, body = self.server.reply
        self.send_response(status)
        self.send_header("Content-Length", str(len(MICROMAMBA)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def mirror():
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.paths, server.reply = [], (200, MICROMAMBA)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def dev(tmp_path, mirror):
    """Runs a copy of `./dev` that pins the script, with one more tool on its PATH."""
    pin = f"sha256={hashlib.sha256(MICROMAMBA).hexdigest()}"
    (tmp_path / "dev").write_text(re.sub("sha256=[0-9a-f]{64}", pin, (ROOT / "dev").read_text()))
    shutil.copytree(ROOT / "tools/env", tmp_path / "tools/env")
    (tmp_path / "bin").mkdir()
    environment = {
        "PATH": f"{tmp_path}/bin",
        "HOME": tmp_path,
        "RINGFOLD_CACHE": tmp_path / "the cache",
        "RINGFOLD_MICROMAMBA_MIRROR": f"http://127.0.0.1:{mirror.server_port}/releases/",
    }

    def dev(*tools):
        for tool in [*TOOLS.split(), *tools]:
            if not (found := shutil.which(tool)):
                pytest.skip(f"this host has no {tool}")
            if not (link := tmp_path / "bin" / tool).exists():
                link.symlink_to(found)
        command = ["bash", tmp_path / "dev", "python"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    return dev


@pytest.mark.parametrize("downloader", ["curl", "wget"])
def test_it_is_fetched_once(dev, mirror, tmp_path, downloader):
    done = dev(downloader)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path}/the cache/mamba\n"), done.stderr
    assert len(list(tmp_path.glob("the cache/*/.complete"))) > 1
    (path,) = mirror.paths
    assert re.fullmatch(r"/releases/[\d.-]+/micromamba-linux-(64|aarch64)", path)


@pytest.mark.parametrize("downloader", ["curl", "wget"])
@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, MICROMAMBA.replace(b"+x", b"+r")), "its SHA-256 is"),
        ((200, MICROMAMBA[:40]), "the download failed"),
        ((404, MICROMAMBA), "the download failed"),
    ],
    ids=["changed", "cut", "missing"],
)
def test_a_bad_download_leaves_nothing(dev, mirror, tmp_path, downloader, reply, cause):
    mirror.reply = reply
    done = dev(downloader)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "RINGFOLD_MICROMAMBA_MIRROR" in done.stderr
    assert not [path for path in (tmp_path / "the cache").rglob("*") if path.is_file()]
    mirror.reply = 200, MICROMAMBA
    assert dev(downloader).returncode == 0


def test_without_a_downloader(dev):
    done = dev()
    assert done.returncode == 1
    assert "neither curl nor wget" in done.stderr


def test_the_hosts_own_comes_first(dev, mirror, tmp_path):
    (tmp_path / "bin/conda").write_bytes(MICROMAMBA)
    (tmp_path / "bin/conda").chmod(0o755)
    done = dev("curl")
    assert (done.returncode, done.stdout, mirror.paths) == (0, "\n", []), done.stderr
