"""What `./dev wheel` makes, in new virtual environments whose PATH holds nothing else."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from packaging.metadata import Metadata

import ringfold
from tests.support.service import PROGRAM, ROOT

PREFIX = os.environ.get("RINGFOLD_PREFIX", "")
pytestmark = pytest.mark.skipif(not PREFIX, reason="run this through ./dev test")

DOUBLES = ROOT / "bazel-bin/tests/cuda/libfake_cuda.so"
# Begins each script. With equal keys, attention is the mean of the values.
PRELUDE = """
import json, pathlib, sys
def mapped(*pids):
    lines = (line for pid in pids for line in open(f"/proc/{pid}/maps"))
    return sorted({line.split(None, 5)[5].strip() for line in lines if " /" in line})
def check(attender):
    import numpy as np
    ones, v = np.ones((6, 1, 1), "float32"), np.arange(6, dtype="float32").reshape(6, 1, 1)
    result = attender.attention(ones, ones, v, causal=True, strategy="ring")
    assert np.allclose(result.out, v / 2), result
    try:
        attender.attention(ones, ones, v[:5])
    except ringfold.InvalidArgumentError:
        return result
    raise AssertionError("a short v was taken")
"""


class Venv:
    def __init__(self, folder, python, wheels):
        self.folder, self.python = folder, folder / "bin/python"
        subprocess.run([python, "-I", "-m", "venv", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", f"--python={self.python}", "install", "--no-compile"]
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        wanted = ["--only-binary=:all:", f"--find-links={wheels}", "ringfold[runtime]"]
        subprocess.run([*pip, *wanted], env=clean, check=True, timeout=500)
        (self.packages,) = {path.resolve() for path in folder.glob("lib/python*/site-packages")}

    def start(self, *command, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        variables = {"PATH": f"{self.folder}/bin", **variables}
        return subprocess.Popen(command, cwd=self.folder, env=variables, **pipes)

    def script(self, source, *arguments, **variables):
        return self.start("python", "-c", PRELUDE + source, *arguments, **variables)


def finish(process, status=0):
    with process:
        try:
            out, errors = process.communicate(timeout=400)
        finally:
            process.kill()
    assert process.returncode == status, out + errors
    return out


def assert_is_self_contained(files, venv):
    assert not [name for name in files if name.startswith((PREFIX, f"{ROOT}/"))]
    ours = [name for name in files if re.search("/lib(absl|hwy|uc[mpst])", name)]
    assert all(Path(name).is_relative_to(venv.packages) for name in ours)
    assert any("libucp" in name for name in ours)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    (folder / "ringfold_runtime-0.0.1-py3-none-any.whl").touch()
    python = Path(os.environ["RINGFOLD_WHEEL_PREFIX"], "bin/python")
    command = [python, "-m", "tools.package.wheels", f"--output={folder}"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=500)
    return folder


@pytest.fixture(scope="module")
def installs(wheels, tmp_path_factory):
    ask = [sys.executable, "-m", "pip", "index", "versions", "--retries=1", "grpcio"]
    if (asked := subprocess.run(ask, capture_output=True, text=True, timeout=300)).returncode != 0:
        pytest.skip(f"pip cannot reach a package index: {asked.stderr.strip()[-200:]}")
    made = {}

    def install(python):
        if python not in made:
            made[python] = Venv(tmp_path_factory.mktemp("venv"), python, wheels)
        return made[python]

    return install


@pytest.fixture(params=["the host's", "the tests'"])
def venv(request, installs):
    """The host's Python 3.11 loads the host's C++ runtime. The tests' own is newer in both."""
    if request.param == "the tests'":
        return installs(sys.executable)
    if not (python := shutil.which("python3.11", path=os.defpath)):
        pytest.skip("this host has no python3.11")
    return installs(python)


def test_what_the_wheels_hold(wheels):
    client, runtime = sorted(wheels.iterdir())
    version = ringfold.__version__
    assert client.name == f"ringfold-{version}-py3-none-any.whl"
    assert runtime.name.startswith(f"ringfold_runtime-{version}-cp311-abi3-manylinux_")
    assert runtime.stat().st_size < 40 << 20
    for wheel, other in (client, "ringfold-runtime"), (runtime, "ringfold"):
        with zipfile.ZipFile(wheel) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        assert not [name for name, content in files.items() if PREFIX.encode() in content]
        (text,) = (files[name] for name in files if name.endswith("/METADATA"))
        needs = Metadata.from_email(text).requires_dist
        assert {str(need.specifier) for need in needs if need.name == other} == {f"=={version}"}
    licensed = {Path(name).parent.name for name in files if "/licenses/" in name and files[name]}
    assert licensed >= {"libabseil", "libgrpc", "libhwy", "nanobind", "openssl", "ucx"}


def test_the_command_keeps_signals_and_exit_codes(venv):
    assert ringfold.__version__ in finish(venv.start("ringfold", "--version"))
    finish(venv.start("ringfold", "serve", "--workers=-1"), status=2)

    flags = ["--workers=1", "--backend=cpu", "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
    masks = []
    for program in "ringfold", PROGRAM:
        server = venv.start(program, "serve", *flags)
        try:
            assert server.stdout.readline().startswith("ready grpc=")
            status = Path(f"/proc/{server.pid}/status").read_text()
            masks.append(re.findall(r"(?:Name|SigIgn|SigCgt):.*", status))
        finally:
            server.send_signal(signal.SIGTERM)
            finish(server)
    assert masks[0] == masks[1]


def test_a_service_and_an_engine_without_activation(venv):
    source = """
import ringfold
with ringfold.local(2, threads=1, backend="cpu") as client, ringfold.Engine(1) as engine:
    check(client), check(engine)
    print(json.dumps(mapped("self", *(worker.pid for worker in client.status().workers))))
"""
    process = venv.start(venv.python, "-c", PRELUDE + source, PATH="/nowhere")
    assert_is_self_contained(json.loads(finish(process)), venv)


def test_two_ranks_beside_pytorch_and_grpc_in_either_order(installs, tmp_path):
    source = """
rank, store, packages = int(sys.argv[1]), *sys.argv[2:]
sys.path.append(packages)
for name in ["torch", "grpc", "ringfold_runtime._engine"][:: 1 if rank else -1]:
    __import__(name)
import ringfold, torch, torch.distributed as dist
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
torch.manual_seed(0)
whole = torch.randn(3, 1, 64, 2, 16)
expected = torch.nn.functional.scaled_dot_product_attention(*whole.transpose(2, 3), is_causal=True)
with ringfold.Engine(1, group=dist.group.WORLD) as engine:
    out, _ = engine.attention(*whole.chunk(2, 2)[rank], causal=True)
    torch.testing.assert_close(out, expected.transpose(1, 2).chunk(2, 1)[rank])
    files = mapped("self")
with ringfold.local(1, backend="cpu") as client, ringfold.Engine(1) as engine:
    check(client), check(engine)
dist.destroy_process_group()
print(json.dumps(files))
"""
    # PyTorch is too large to install again. The tests' Python would bring a C++ runtime of its own.
    venv, borrowed = installs(sys.executable), sysconfig.get_path("platlib")
    listing = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    runtime = os.path.realpath(re.findall(r"libstdc\+\+\.so\.6 .*64.* => (.*)", listing)[0])
    variables = {"LD_PRELOAD": runtime, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [venv.script(source, n, tmp_path / "store", borrowed, **variables) for n in "01"]
    try:
        for files in map(json.loads, map(finish, ranks)):
            assert_is_self_contained(files, venv)
            assert [name for name in files if "libstdc++" in name] == [runtime]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.skipif(not DOUBLES.exists(), reason="the build has no CUDA")
def test_it_looks_in_nvidias_wheels(installs, request):
    source = """
import concurrent.futures, socket, ringfold
from ringfold_runtime import _engine
flags = ["--hardware=cpu", "--memory-limit=64MiB", "--kernel=cudnn"]
with ringfold.local(1, backend="cuda", flags=flags) as client:
    files = mapped(client.status().workers[0].pid)
def open_gpu(number, link):
    rank = _engine.Rank(1, number, 2, True, [link.detach()])
    rank.open(number, True, lambda _: None)
    return rank
with concurrent.futures.ThreadPoolExecutor(2) as threads:
    ranks = list(threads.map(open_gpu, [0, 1], socket.socketpair()))
print(json.dumps([files, mapped("self")]))
"""
    venv = installs(sys.executable)
    request.addfinalizer(lambda: shutil.rmtree(venv.packages / "nvidia"))
    # The doubles need no CUDA runtime, so the driver stands for it in its folder.
    for name in "nccl/lib/libnccl.so.2", "cudnn/lib/libcudnn.so.9", "cu13/lib/libcuda.so.1":
        (link := venv.packages / "nvidia" / name).parent.mkdir(parents=True)
        link.symlink_to(DOUBLES)
    process = venv.script(source, LD_PRELOAD=f"{PREFIX}/lib/libstdc++.so.6")
    for files in json.loads(finish(process)):
        loaded = [name for name in files if re.search("lib(nccl|cudnn|cuda|fake_cuda)", name)]
        assert loaded == [str(DOUBLES.resolve())]
