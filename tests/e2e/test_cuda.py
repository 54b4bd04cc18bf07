"""The GPU code as nvcc built it, and the choice of backend. No GPU is needed."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import qkv

from tests.support import reference
from tests.support.service import ROOT, run, serve

needs_nvcc = pytest.mark.skipif(not os.environ.get("RINGFOLD_CUDA"), reason="built without nvcc")


def cuobjdump(*flags):
    tools = os.environ["RINGFOLD_CUDA_PREFIX"] + "/bin"
    command = [f"{tools}/cuobjdump", *flags, ROOT / "bazel-bin/kernels/cuda/kernels.fatbin"]
    return subprocess.check_output(command, text=True, env={"PATH": tools}, timeout=280)


@needs_nvcc
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_kernels_use_tensor_cores_and_spill_nothing(arch):
    usage = re.findall(
        r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)",
        cuobjdump("-arch", arch, "-res-usage"),
    )
    sections = cuobjdump("-arch", arch, "-sass").split("Function : ")[1:]
    code = {text.split()[0]: text for text in sections}
    assert {name for name, _, _ in usage} == set(code)
    assert [name for name, stack, local in usage if int(stack) or int(local)] == []

    # A sum made of atomics would change from run to run.
    assert [name for name, text in code.items() if re.search(r"\s(ATOM|RED)[GS]?\.", text)] == []
    code = {name: text for name, text in code.items() if re.match(r"\w+_b?f16_", name)}
    for role in "attend", "decode", "dq", "dkv":
        assert {f"{role}_f16_128", f"{role}_bf16_128"} <= set(code)
    assert {"decode_f16_576", "decode_bf16_576_float8"} <= set(code)
    for name, text in code.items():
        mma = "HMMA.16816.F32.BF16" if "bf16" in name else "HMMA.16816.F32 "
        assert [
            x for x in (mma, "LDSM.16.M88.4", "LDSM.16.MT88.4", "LDGSTS") if x not in text
        ] == [], name
        assert not re.search(r"\b(STL|LDL)\b", text), name


def test_without_gpus_auto_says_why_and_cuda_fails_clearly(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    why = "no usable NVIDIA driver|too few GPUs|built without CUDA"
    with serve(1) as server:
        assert server.status()["backend"] == "cpu"
        assert re.search(f"using the cpu backend.*({why})", server.log.read_text())
    done = run("selftest", "--backend=cuda")
    assert done.returncode == 1
    assert re.search(f"cannot use the backend cuda: .*({why})", done.stderr)


@pytest.mark.parametrize("flags", ["--backend=cpu --kernel=cudnn", "--backend=cuda --threads=2"])
def test_flags_of_the_other_backend_are_refused(flags):
    done = run("selftest", *flags.split())
    assert (done.returncode, "with the backend" in done.stderr) == (2, True)


def test_selftest_by_hand():
    done = run("selftest", "--backend=cpu", "--workers=3")
    assert (done.returncode, done.stderr.count("kernels passed the self-test")) == (0, 3)
    assert "passed" in done.stdout


@needs_nvcc
@pytest.mark.parametrize("card", ["H100", "B200"])
def test_the_real_cudnn_builds_the_graphs(card, tmp_path):
    # The toolkit's stub has every function of the driver, and fails them all. cuDNN needs three.
    toolkit = Path(os.environ["RINGFOLD_CUDA"])
    stub = (toolkit / "lib64/stubs/libcuda.so").read_bytes()
    (tmp_path / "libstub.so.1").write_bytes(stub.replace(b"libcuda.so.1", b"libstub.so.1"))
    source = "int cuLibraryUnload() { return 0; }"
    for name in "cuLibraryLoadData", "cuLibraryGetKernel":
        source += f"int {name}(void** made) {{ *made = made; return 0; }}"
    link = ["-Wl,--no-as-needed", "-x", "none", "libstub.so.1", "-o", "libcuda.so.1"]
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", *link]
    subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    done = subprocess.run(
        [ROOT / "bazel-bin/tests/cuda/real_cudnn", f"--gtest_filter=*/{card}"],
        env={"LD_LIBRARY_PATH": f"{tmp_path}:{toolkit}/lib64"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert "[  PASSED  ] 2 tests" in done.stdout, done.stdout + done.stderr


@pytest.fixture
def fake_gpus(tmp_path, monkeypatch):
    """Eight emulated GPUs, with the doubles of NCCL and of cuDNN's engine."""
    for name in "libcuda.so.1", "libnccl.so.2", "libcudnn.so.9":
        (tmp_path / name).symlink_to(ROOT / "bazel-bin/tests/cuda/libfake_cuda.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


def serve_on_fake_gpu(*flags):
    return serve(1, "--hardware=cpu", "--memory-limit=64MiB", *flags)


def families(server):
    return {k["family"] for k in server.status()["hardware"]["kernels"] if k["kernel"] == "cudnn"}


@needs_nvcc
def test_the_main_job_runs_on_cudnn(save, call, fake_gpus):
    with serve_on_fake_gpu("--kernel=cudnn") as server:
        assert server.status()["backend"] == "cuda"
        assert re.search(r'loaded NCCL version="2\.29\.6"', server.log.read_text())
        t = qkv(700, kv_heads=2, dim=64, dtype="bfloat16")
        got = call("attend", save(t), "--causal", on=server)
        want = reference.attend(t, reference.Options(causal=True))
        want.check(*reference.by_row(got), weights_are_rounded=True)

        t |= got | {"dout": qkv(700, dim=64, dtype="bfloat16", seed=1)["q"]}
        got = call("backward", save(t), "--causal", on=server)
        check_causal_gradients(t, got)

        metrics = server.metrics()
        on_cudnn = metrics['ringfold_kernel_flops_total{kernel="cudnn"}']
        assert on_cudnn == metrics["ringfold_flops_total"] > 0
        assert metrics['ringfold_rank_vendor_kernel_disabled{rank="0"}'] == 0

        # Our own kernels take the rest.
        t = qkv(70, kv_heads=2)
        flags = "--causal", "--dropout=0.2", "--seed=3"
        t |= call("attend", save(t), *flags, on=server) | {"dout": qkv(70, seed=1)["q"]}
        got = call("backward", save(t), *flags, on=server)
        on_cpu = call("backward", save(t), *flags)
        for name in "dq", "dk", "dv":
            np.testing.assert_allclose(got[name], on_cpu[name], rtol=0, atol=2e-5, equal_nan=False)
        assert server.metrics()['ringfold_kernel_flops_total{kernel="general"}'] > 0


def check_causal_gradients(t, got):
    """Of one sequence in bfloat16, against float64."""
    heads, kv_heads = t["q"].shape[2], t["k"].shape[2]

    def by_head(x):
        return x[0].astype(np.float64).repeat(heads // x.shape[2], 1).swapaxes(0, 1)

    operands = [by_head(t[name]) for name in ("q", "k", "v", "out", "dout")]
    scale = t["q"].shape[3] ** -0.5
    weights = np.tril(np.exp(scale * operands[0] @ operands[1].mT - t["lse"][0, :, :, None]))

    def gradients(q, k, v, out, dout, sign):
        ds = scale * weights * (dout @ v.mT + sign * (dout * out).sum(2, keepdims=True))
        dk, dv = (
            x.reshape(kv_heads, -1, *x.shape[1:]).sum(1) for x in (ds.mT @ q, weights.mT @ dout)
        )
        return {"dq": ds @ k, "dk": dk, "dv": dv}

    # Roundings of the weights, of a head's sums, of a group's, and of the result.
    masses = gradients(*map(np.abs, operands), sign=1)
    for name, want in gradients(*operands, sign=-1).items():
        error = np.abs(got[name][0].astype(np.float64).swapaxes(0, 1) - want)
        assert (error <= 4 * 2**-8 * masses[name]).all(), name


FORWARD = {"forward", "forward_window", "forward_softcap"}
BACKWARD = {"backward", "backward_window", "backward_softcap", "backward_alibi"}


@needs_nvcc
@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        ("crash:softcap", {"forward_softcap"}),
        ("wrong:backward", BACKWARD),
        pytest.param("illegal:softcap", {"forward_softcap"}, marks=pytest.mark.full),
        pytest.param("refuse:backward", BACKWARD, marks=pytest.mark.full),
        pytest.param("hang:softcap", {"forward_softcap"}, marks=pytest.mark.full),
    ],
)
def test_a_family_that_fails_is_switched_off_alone(fault, failed, fake_gpus, monkeypatch):
    monkeypatch.setenv("FAKE_CUDNN_FAULT", fault)
    with serve_on_fake_gpu() as server:
        everything = {"wide"} | FORWARD | BACKWARD
        assert families(server) == everything - failed
        log = server.log.read_text()
        assert set(re.findall(r'is switched off family="(\w+)"', log)) == failed
        assert "worker exited" not in log
        assert server.metrics()['ringfold_rank_vendor_kernel_disabled{rank="0"}'] == 1


@needs_nvcc
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers=9", "9 are needed, and 8"),
        ("--workers=1 --kernel=cudnn", "cuDNN's graphs for wide"),
    ],
)
def test_what_the_gpus_cannot_do_stops_the_start(flags, message, fake_gpus, monkeypatch):
    monkeypatch.setenv("FAKE_CUDNN_FAULT", "wrong:forward")
    done = run("selftest", "--backend=cuda", *flags.split())
    assert done.returncode == 1
    assert re.search(message, done.stderr)
