"""Checks Ringfold through its real service, and prints one table. Needs only PyTorch.

Without a GPU, or with --cpu, the same checks run on the CPU backend, on smaller tensors.
"""

import argparse
import contextlib
import json
import os
import re
import select
import shutil
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

HERE = Path(__file__).resolve().parent
PROGRAM = HERE / "bin/ringfold"
TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
STRATEGIES = ["ring", "zigzag", "ulysses", "hybrid", "allgather", "heads", "auto"]
# Type, tokens, head size, and whether there are masks.
CASES = [
    (dtype, 777, dim, masks)
    for dtype in list(TYPES.values())[:3]
    for dim in (40, 128, 256, 300)
    for masks in (False, True)
]
DEADLINE = time.monotonic() + 450  # The whole check stays under 8 minutes.


def seconds_left(most: float = 120) -> float:
    if (left := DEADLINE - time.monotonic()) <= 0:
        raise TimeoutError("the check is out of time")
    return min(most, left)


def environment() -> dict[str, str]:
    """Our libraries, and NCCL and cuDNN from PyTorch's wheels in case the system has none."""
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    folders = [HERE / "lib", *sorted(wheels.glob("*/lib")), os.environ.get("LD_LIBRARY_PATH")]
    return {**os.environ, "LD_LIBRARY_PATH": ":".join(str(f) for f in folders if f)}


def execute(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)),
        env=environment(),
        capture_output=True,
        text=True,
        timeout=seconds_left(),
    )
    # Our own kernel steps in for a refusal, and must not pass for cuDNN.
    if done.returncode != 0 or "cuDNN refused" in done.stderr:
        raise RuntimeError(done.stdout[-2000:] + done.stderr[-2000:])
    return done.stdout


def ringfold(*arguments: object) -> Any:
    return json.loads(execute(PROGRAM, *arguments, "--json"))


@contextlib.contextmanager
def serve(*flags: str) -> Iterator[str]:
    listeners = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", "--log-level=warning"]
    with subprocess.Popen(
        [str(PROGRAM), "serve", *listeners, *flags],
        env=environment(),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout is not None
            has_line = select.select([process.stdout], [], [], seconds_left())[0]
            if not (
                ready := re.match(
                    r"ready grpc=(\S+)", process.stdout.readline() if has_line else ""
                )
            ):
                raise RuntimeError("the server did not start")
            yield f"--server={ready[1]}"
        finally:
            process.kill()


def save(path: Path, tensors: dict[str, Any]) -> None:
    header, size = {}, 0
    for name, x in tensors.items():
        kind = next(key for key, dtype in TYPES.items() if dtype == x.dtype)
        header[name] = {"dtype": kind, "shape": x.shape, "data_offsets": [size, size + x.nbytes]}
        size += x.nbytes
    data = bytearray(size)
    torch.frombuffer(data, dtype=torch.uint8).copy_(
        torch.cat([x.contiguous().flatten().view(torch.uint8) for x in tensors.values()])
    )
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def load(path: Path) -> dict[str, Any]:
    data = bytearray(path.read_bytes())
    start = 8 + struct.unpack_from("<Q", data)[0]
    return {
        name: torch.frombuffer(
            data[start:][slice(*e["data_offsets"])], dtype=TYPES[e["dtype"]]
        ).view(e["shape"])
        for name, e in json.loads(data[8:start]).items()
    }


def make_request(
    dtype: Any, tokens: int, dim: int, masks: bool
) -> tuple[dict[str, Any], list[str]]:
    """The tensors and flags of a causal request with 4:2 heads."""
    t = {x: torch.randn(1, tokens, h, dim).to(dtype) for x, h in zip("qkv", (4, 2, 2), strict=True)}
    if not masks:
        return t, ["--causal"]
    t["sinks"], t["alibi_slopes"] = torch.randn(4), torch.rand(4) / 50
    t["key_mask"] = torch.rand(1, tokens) < 0.8
    return t, ["--causal", "--window=200,0", "--softcap=5"]


def by_head(x: Any) -> Any:
    """From [1, tokens, heads, dim] to float64 [query heads, tokens, dim]."""
    return x[0].double().repeat_interleave(4 // x.shape[2], 1).transpose(0, 1)


def softmax_of(t: dict[str, Any], rows: Any) -> tuple[Any, Any, Any]:
    """For some rows of such a request: the weights, the lse, and each score's slope by q.k."""
    q, k = by_head(t["q"])[:, rows], by_head(t["k"])
    slope = q.shape[2] ** -0.5
    scores = slope * q @ k.mT
    ahead = torch.arange(k.shape[1]) - rows[:, None]
    visible, sinks = ahead <= 0, torch.full((4, 1), -torch.inf)
    if "key_mask" in t:
        tanh = torch.tanh(scores / 5)
        scores = 5 * tanh - t["alibi_slopes"][:, None, None] * ahead.abs()
        slope = slope * (1 - tanh**2)
        visible, sinks = visible & (ahead >= -200) & t["key_mask"], t["sinks"][:, None]
    scores = scores.masked_fill(~visible, -torch.inf)
    lse = torch.logaddexp(scores.logsumexp(2), sinks.double())
    return (scores - lse[..., None]).exp(), lse, slope


class Checks:
    def __init__(self, folder: Path, gpus: int) -> None:
        self.given, self.result, self.gpus = folder / "in", folder / "out", gpus
        self.device = "cuda" if gpus else "cpu"
        self.one = ["--backend=cuda" if gpus else "--backend=cpu", "--workers=1"]
        many = "--gpus=0,0" if gpus == 1 else f"--workers={gpus or 2}"
        self.all = [self.one[0], many]

    def call(self, command: str, t: dict[str, Any], *flags: str) -> dict[str, Any]:
        save(self.given, t)
        ringfold(command, self.given, "-o", self.result, "--retries=20", *flags)
        return load(self.result)

    def compare(self, server: str, strategy: str, *case: Any) -> None:
        """One request of make_request, on sampled rows against float64."""
        t, flags = make_request(*case)
        got = self.call("attend", t, *flags, f"--strategy={strategy}", server)
        rows, v = torch.linspace(0, t["q"].shape[1] - 1, 64).long(), by_head(t["v"])
        weights, lse, _ = softmax_of(t, rows)
        # Roundings of the weights, of a vendor's partial result, and of the output.
        allowed = (2e-5 + 1.5 * torch.finfo(t["q"].dtype).eps) * (weights @ v.abs()) + 1e-7
        error = (by_head(got["out"][:, rows]) - weights @ v).abs()
        if not ((error <= allowed).all() and ((got["lse"][0][:, rows] - lse).abs() <= 1e-4).all()):
            raise AssertionError(f"{strategy}, {case}: wrong")

    def compare_gradients(self, server: str, strategy: str, *case: Any) -> None:
        """Its backward pass against float64, and a second run against the first."""
        t, flags = make_request(*case)
        dtype, (_, tokens, _, dim) = t["q"].dtype, t["q"].shape
        weights, lse, slope = softmax_of(t, torch.arange(tokens))
        t["out"] = (weights @ by_head(t["v"])).transpose(0, 1)[None].to(dtype)
        t["lse"], t["dout"] = lse[None].float(), torch.randn(t["out"].shape).to(dtype)
        got, again = (
            self.call("backward", t, *flags, f"--strategy={strategy}", server) for _ in range(2)
        )

        def gradients(operands: list[Any], sign: int, slope: Any) -> dict[str, Any]:
            q, k, v, out, dout = operands
            dots = sign * (dout * out).sum(2, keepdim=True)
            ds = slope * weights * (dout @ v.mT + dots)
            dk, dv = (x.unflatten(0, (2, 2)).sum(1) for x in (ds.mT @ q, weights.mT @ dout))
            found = {"dq": ds @ k, "dk": dk, "dv": dv}
            found = {name: x.transpose(0, 1)[None] for name, x in found.items()}
            if "sinks" in t:
                found["dsinks"] = ((t["sinks"][:, None] - lse).exp() * dots[..., 0]).sum(1)
            return found

        operands = [by_head(t[x]) for x in ("q", "k", "v", "out", "dout")]
        # An error scales with the sum of the sizes of its terms.
        masses = gradients([x.abs() for x in operands], sign=1, slope=dim**-0.5)
        for name, want in gradients(operands, sign=-1, slope=slope).items():
            # Roundings of the weights and of the result.
            allowed = (2e-5 + torch.finfo(got[name].dtype).eps) * masses[name] + 1e-7
            if not ((got[name].double() - want).abs() <= allowed).all():
                raise AssertionError(f"{strategy}, {case}: {name} is wrong")
            if not torch.equal(got[name], again[name]):
                raise AssertionError(f"{strategy}, {case}: {name} varies")

    def self_test(self) -> str:
        return execute(PROGRAM, "selftest", *self.one).splitlines()[-1]

    def kernel(self, *flags: str) -> str:
        with serve(*self.one, *flags) as server:
            for case in [*CASES, (torch.bfloat16, 9000 if self.gpus else 900, 128, False)]:
                self.compare(server, "ring", *case)
        return f"{len(CASES) + 1} requests right"

    def backward(self) -> str:
        with serve(*self.one) as server:
            for case in CASES:
                self.compare_gradients(server, "ring", *case)
        return f"{len(CASES)} requests right, twice with the same bits"

    def group(self) -> str:
        with serve(*self.all) as server:
            for strategy in STRATEGIES:
                self.compare(
                    server, strategy, torch.bfloat16, 20001 if self.gpus else 1001, 128, False
                )
                self.compare(server, strategy, torch.float32, 1001, 64, True)
                self.compare_gradients(server, strategy, torch.bfloat16, 1001, 64, True)
            ranks = len(ringfold("status", server)["workers"])
        return f"{len(STRATEGIES)} strategies right on {ranks} ranks, both ways"

    def killed_rank(self) -> str:
        with serve(*self.all) as server:
            shape = [
                "--tokens=1M",
                "--heads=1",
                "--head-dim=16",
                "--dtype=float32",
                "--strategies=zigzag",
                "--repeats=1000",
            ]
            command = [str(PROGRAM), "bench", *shape, "--retries=0", server]
            with subprocess.Popen(
                command, env=environment(), stderr=subprocess.PIPE, text=True
            ) as call:
                try:
                    time.sleep(3)
                    os.kill(ringfold("status", server)["workers"][1]["pid"], signal.SIGKILL)
                    start = time.monotonic()
                    message = call.communicate(timeout=seconds_left(30))[1]
                finally:
                    call.kill()
            failed = time.monotonic() - start
            if call.returncode != 1 or "rank" not in message:
                raise AssertionError(f"the call ended with {call.returncode}: {message}")
            self.compare(server, "zigzag", torch.bfloat16, 1001, 64, False)
        return f"call failed in {failed:.1f} s; right again after {time.monotonic() - start:.1f} s"

    def sanitizer(self) -> str:
        if not self.gpus or not (tool := shutil.which("compute-sanitizer")):
            return "skipped: needs a GPU and compute-sanitizer"
        for kind in "memcheck", "racecheck":
            flags = [
                f"--tool={kind}",
                "--target-processes=all",
                "--report-api-errors=no",
                "--error-exitcode=9",
            ]
            execute(
                tool,
                *flags,
                PROGRAM,
                "selftest",
                *self.one,
                "--kernel=ringfold",
                "--memory-limit=1G",
            )
        return "memcheck and racecheck clean"

    def shape(self) -> tuple[int, int, int]:
        return (32768, 32, 8) if self.gpus else (2048, 4, 2)

    def rate(self, flops: float, seconds: float) -> str:
        return (
            f"{flops / seconds / 1e12:.0f} TFLOP/s"
            if self.gpus
            else f"{flops / seconds / 1e9:.0f} GFLOP/s"
        )

    def bench(self, *flags: str) -> tuple[float, float]:
        """The work of one call on one rank, and the seconds that its kernels took."""
        (series,) = ringfold("bench", "--strategies=heads", "--repeats=3", *self.one, *flags)
        return series["summary"]["flops"], series["summary"]["ranks"][0]["compute_seconds"]

    def speed(self, *flags: str) -> str:
        tokens, heads, kv_heads = self.shape()
        shape = [f"--tokens={tokens}", f"--heads={heads}", f"--kv-heads={kv_heads}", "--causal"]
        return self.rate(*self.bench(*shape, *flags))

    def decode_speed(self) -> str:
        shape = ["--tokens=1", "--kv-tokens=64K", "--heads=32", "--kv-heads=8", "--head-dim=128"]
        _, seconds = self.bench(*shape, "--dtype=bfloat16")
        read = 65536 * 8 * 2 * 128 * 2
        return f"{read / seconds / 1e9:.1f} GB/s"

    def timed(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            work()
            if self.gpus:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def torch_speed(self, backend: Any) -> str:
        tokens, heads, kv_heads = self.shape()
        q, k, v = (
            torch.randn(1, h, tokens, 128, dtype=torch.bfloat16, device=self.device)
            for h in (heads, kv_heads, kv_heads)
        )
        attend = torch.nn.functional.scaled_dot_product_attention
        with sdpa_kernel(backend):
            seconds = self.timed(lambda: attend(q, k, v, is_causal=True, enable_gqa=True))
        return self.rate(tokens * (tokens + 1) * heads * 256, seconds)

    def merge_speed(self) -> str:
        out = torch.zeros(1, 16384 if self.gpus else 512, 32, 128)
        save(self.given, {"out": out, "lse": torch.zeros(1, 32, out.shape[1])})
        trace = self.result.with_name("trace")
        ringfold("merge", self.given, self.given, "-o", os.devnull, "--trace", trace, *self.one)
        (step,) = (e for e in json.loads(trace.read_text())["traceEvents"] if e["name"] == "merge")
        merged = 3 * out.nbytes / (step["dur"] / 1e6)  # Two reads and one write.
        source = torch.zeros(16 * out.numel(), device=self.device)
        target = torch.empty_like(source)
        copied = 2 * source.nbytes / self.timed(lambda: target.copy_(source))
        return f"{merged / 1e9:.0f} GB/s, {merged / copied:.0%} of a copy"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="use the CPU backend even if there is a GPU"
    )
    gpus = 0 if parser.parse_args().cpu else torch.cuda.device_count()
    torch.manual_seed(0)
    rows = [
        (
            "device",
            f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "CPU: no GPU code runs",
            "",
        )
    ]
    with tempfile.TemporaryDirectory() as folder:
        c = Checks(Path(folder), gpus)
        own = ["--kernel=ringfold"] if gpus else []
        # Each with whether it can run here, and its target on an H100.
        checks: list[tuple[str, Callable[[], str], bool, str]] = [
            ("self-test", c.self_test, True, ""),
            ("our kernels", lambda: c.kernel(*own), True, ""),
            ("cuDNN path", lambda: c.kernel("--kernel=cudnn"), gpus > 0, ""),
            ("backward", c.backward, True, ""),
            ("group", c.group, True, ""),
            ("killed rank", c.killed_rank, True, ""),
            ("speed: our kernel", lambda: c.speed(*own), True, "335 TFLOP/s"),
            ("speed: cuDNN path", lambda: c.speed("--kernel=cudnn"), gpus > 0, "600 TFLOP/s"),
            ("speed: backward", lambda: c.speed("--backward"), True, ""),
            ("speed: decode", c.decode_speed, True, ""),
            ("speed: merge", c.merge_speed, True, "80% of a copy"),
            # From here on PyTorch holds memory on the GPU.
            ("speed: PyTorch flash", lambda: c.torch_speed(SDPBackend.FLASH_ATTENTION), True, ""),
            (
                "speed: PyTorch cuDNN",
                lambda: c.torch_speed(SDPBackend.CUDNN_ATTENTION),
                gpus > 0,
                "",
            ),
            ("compute-sanitizer", c.sanitizer, True, ""),
        ]
        for name, check, can_run, target in checks:
            print(f"{name}...", file=sys.stderr)
            try:
                result = check() if can_run else "skipped: needs a GPU"
            except Exception as error:  # One failure must not hide the other checks.
                print(error, file=sys.stderr)
                result = f"FAILED: {' '.join(str(error).split())[-70:]}"
            rows.append((name, result, f"target on an H100: {target}" if target and gpus else ""))
    for name, result, target in rows:
        print(f"{name:<22}{result:<50}{target}".rstrip())
    sys.exit(any(result.startswith("FAILED") for _, result, _ in rows))


if __name__ == "__main__":
    main()
