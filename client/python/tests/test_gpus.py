"""The device path and groups of heads, against the real program on the double of CUDA's driver.

The double's GPU memory is host memory. So a CPU tensor that lies in it stands for a CUDA tensor.
"""

import concurrent.futures
import contextlib
import ctypes
import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest
import torch

import ringfold
from ringfold import _cuda, _exports, _gpu_tensors, _head_groups, _paths
from tests.support.service import ROOT, serve, wait_for

LIBRARY = ROOT / "bazel-bin/tests/cuda/libfake_cuda.so"
pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="the build has no CUDA")


@pytest.fixture(scope="module")
def gpu_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    for name in "libcuda.so.1", "libnccl.so.2":
        (folder / name).symlink_to(LIBRARY)
    flags = (
        "--hardware=h100-nvlink",
        "--memory-limit=64MiB",
        "--kernel=ringfold",
        "--stall-timeout=3",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(folder))
        patch.setenv("FAKE_CUDA_TRACE", str(folder / "trace"))
        with serve(1, *flags) as server:
            patch.undo()
            server.trace = folder / "trace"
            yield server


@contextlib.contextmanager
def tracing(server):
    """Gives a list, which afterwards has the worker's copies and kernels."""
    start, events = server.trace.stat().st_size, []
    yield events
    lines = server.trace.read_bytes()[start:].decode().splitlines()
    events += [(what, int(size)) for what, size in map(str.split, lines)]


class FakeCuda:
    """Stands in for the parts of PyTorch that need a GPU."""

    def __init__(self, patch):
        self.driver = driver = ctypes.CDLL(str(LIBRARY))
        self.index, self.has_handles, self.stream, self.spans = 0, True, 0, []
        self.is_capturing, self.waits, self.claims = False, [], []
        patch.setattr(_cuda, "_driver", lambda: driver)
        patch.setattr(_gpu_tensors, "index_of", self.index_of)
        cuda = self

        class Stream:
            current = staticmethod(contextlib.nullcontext)
            empty = staticmethod(cuda.empty)

            def __init__(self, tensor):
                self.handle = cuda.stream

            def is_capturing(self):
                return cuda.is_capturing

            def claim(self, tensor):
                cuda.claims.append(self.handle)

            def wait_for(self, other):
                cuda.waits.append((self.handle, other.handle))

        patch.setattr(_gpu_tensors, "Stream", Stream)

    def index_of(self, value):
        if not isinstance(value, torch.Tensor):
            return None
        address = value.untyped_storage().data_ptr()
        return next((index for span, index in self.spans if address in span), None)

    def empty(self, shape, dtype):
        kind, address = getattr(torch, dtype), c_uint64()
        size = max(1, math.prod(shape)) * kind.itemsize
        with _cuda.gpu(self.index).current():
            if self.has_handles:
                assert self.driver.cuMemAlloc_v2(byref(address), c_size_t(size)) == 0
            else:
                assert (
                    self.driver.cuMemAllocFromPoolAsync(byref(address), c_size_t(size), None, None)
                    == 0
                )
        self.spans.append((range(address.value, address.value + size), self.index))
        memory = (ctypes.c_byte * size).from_address(address.value)
        return torch.frombuffer(memory, dtype=kind)[: math.prod(shape)].view(shape)

    def put(self, x):
        return self.empty(x.shape, str(x.dtype).removeprefix("torch.")).copy_(x)

    @contextlib.contextmanager
    def busy_stream(self):
        """Makes the caller's stream one that runs nothing until the function given is called."""
        stream = c_void_p()
        with (gpu := _cuda.gpu(self.index)).current():
            assert self.driver.cuStreamCreateWithPriority(byref(stream), 1, 0) == 0
            event, _ = gpu.new_event()

        def finish():
            with gpu.current():
                gpu.record(event, stream.value)
                gpu.synchronize(event)

        self.stream = stream.value
        yield finish
        self.stream = 0
        finish()


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def client(gpu_server):
    with ringfold.Client(gpu_server.address, timeout=120) as client:
        yield client


def tensors(tokens=40, heads=(4, 2, 2), batch=(2,)):
    random = torch.Generator().manual_seed(tokens)
    return [torch.randn(*batch, tokens, n, 32, generator=random).bfloat16() for n in heads]


def assert_same(got, want):
    assert len(got) == len(want)
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        assert torch.equal(a, b)


@pytest.mark.parametrize(("index", "has_handles"), [(0, True), (0, False), (3, True)])
def test_no_tensor_crosses_the_host(cuda, client, gpu_server, index, has_handles):
    cuda.index, cuda.has_handles = index, has_handles
    q, k, v = tensors()
    options = {"causal": True, "kv_valid_length": [40, 31], "sinks": [0.5, 1, 2, 3]}
    want = client.attention(q, k, v, **options)
    gradients = client.backward(q, k, v, *want, q, **options)
    on_gpu = [cuda.put(x) for x in (q, k, v)]
    for _ in range(4):  # The first calls send their plans' tables.
        with tracing(gpu_server) as events:
            got = client.attention(*on_gpu, **options)
            got_gradients = client.backward(*on_gpu, *got, on_gpu[0], **options)
        assert sum(size for what, size in events if what in ("up", "down")) < k.nbytes
        assert (got.path, got_gradients.path, got.summary.path) == ("device",) * 3
        assert {cuda.index_of(x) for x in (*got, *got_gradients)} == {index}
        assert_same([*got, *got_gradients], [*want, *gradients])
        assert_same([got_gradients.dsinks], [gradients.dsinks])


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("lse_layout", ["bhs", "bsh"])
def test_strided_tensors_and_a_mask(cuda, client, layout, lse_layout):
    (fused,) = tensors(heads=[8])
    mask = torch.rand(2, 1, 40, 50) > 0.3
    options = {"layout": layout, "lse_layout": lse_layout, "out_dtype": "float32"}

    def call(fused, mask):
        qkv = [x.transpose(1, 2) if layout == "bhsd" else x for x in fused.split([4, 2, 2], 2)]
        return client.attention(*qkv, attn_mask=mask[..., 3:43], **options)

    got = call(cuda.put(fused), cuda.put(mask))
    assert got.path == "device"
    assert_same(got, call(fused, mask))


def test_packed_tensors_with_a_padded_lse(cuda, client):
    qkv, options = tensors(batch=()), {"cu_seqlens_q": [0, 7, 7, 40], "lse_layout": "padded"}
    got = client.attention(*map(cuda.put, qkv), **options)
    assert got.path == "device"
    assert_same(got, client.attention(*qkv, **options))


def test_steps_of_a_context(cuda, client):
    q, k, v = tensors(batch=())
    shape = {"kv_heads": 2, "head_dim": 32, "dtype": "bfloat16"}

    def steps(put):
        with client.context(**shape) as context:
            context.append(put(k[:39]), put(v[:39]))
            return context.extend(put(q[39:]), put(k[39:]), put(v[39:])), context.attend(put(q[:3]))

    for got, want in zip(steps(cuda.put), steps(lambda x: x), strict=True):
        assert got.path == "device"
        assert_same(got, want)


def test_the_workers_wait_for_the_callers_stream(cuda, client):
    q, k, v = tensors()
    late, *others = (cuda.put(x) for x in (torch.zeros_like(q), k, v))
    client.attention(late, *others)
    with cuda.busy_stream() as finish, concurrent.futures.ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.attention, late, *others)
        while not client.status().running_requests:
            time.sleep(0.01)
        assert client.attention(q, k, v).path == "routed"  # Others go on.
        assert not call.done()
        late.copy_(q)
        finish()
        assert_same(call.result(), client.attention(q, k, v))


def test_results_of_a_call_that_was_given_up_are_kept_from_other_uses(cuda, client, monkeypatch):
    kept = []
    monkeypatch.setattr(_exports.Export, "close_later", lambda _, results: kept.append(results))
    qkv = [cuda.put(x) for x in tensors()]
    client.attention(*qkv)
    with cuda.busy_stream(), pytest.raises(ringfold.DeadlineExceededError, match="ready event"):
        client.attention(*qkv)
    assert [list(results) for results in kept] == [["out", "lse"]]
    assert client.attention(*qkv).path == "device"


def test_auto_goes_by_the_host_where_the_device_path_cannot_be_used(cuda, client, server):
    want = client.attention(*tensors())
    cuda.index = 7  # No other GPU can reach it.
    qkv = [cuda.put(x) for x in tensors()]
    with pytest.raises(ringfold.FailedPreconditionError, match="that this worker can reach"):
        client.attention(*qkv, path="device")
    got = client.attention(*qkv)
    assert got.path == "routed"
    assert_same(got, want)
    with ringfold.Client(server.address) as on_cpus:
        assert on_cpus.attention(*qkv).path == "routed"
        with pytest.raises(ringfold.FailedPreconditionError, match="backend cuda"):
            on_cpus.attention(*qkv, path="device")
    with pytest.raises(ringfold.InvalidArgumentError, match="on one NVIDIA GPU"):
        client.attention(*tensors(), path="device")


def test_mistakes_get_the_usual_errors(cuda, client):
    q, k, v = (cuda.put(x) for x in tensors())
    with pytest.raises(ringfold.InvalidArgumentError, match="'v'"):
        client.attention(q, k, v[:, :9])
    with pytest.raises(ringfold.InvalidArgumentError, match="'q'"):
        client.attention(q[0, 0], k, v)
    with pytest.raises(ringfold.UnsupportedError, match="requires grad"):
        client.attention(q.requires_grad_(), k, v)


def test_a_client_that_dies_in_a_call_harms_no_other(client, gpu_server):
    script = f"""
import pytest, ringfold, sys
sys.path.insert(0, {os.path.dirname(__file__)!r})
from test_gpus import FakeCuda, tensors
cuda, client = FakeCuda(pytest.MonkeyPatch()), ringfold.Client({gpu_server.address!r})
client.attention(*map(cuda.put, tensors(300)), path="device")
"""
    epoch = client.status().epoch
    with tracing(gpu_server), subprocess.Popen([sys.executable, "-c", script]) as dying:
        while dying.poll() is None and not client.status().running_requests:
            time.sleep(0.002)
        dying.kill()
    assert dying.returncode == -9
    client.attention(*tensors())
    while client.status().running_requests:
        time.sleep(0.01)
    assert client.status().epoch == epoch


@pytest.mark.parametrize("path", ["shared", "routed", "direct"])
def test_groups_of_heads_give_the_same_bits(client, gpu_server, monkeypatch, path):
    q, k, v = tensors(200, heads=(8, 4, 4), batch=(1,))
    slopes, mask = torch.linspace(0, 0.1, 8), torch.rand(8, 1, 200) > 0.2
    options = {"causal": True, "sinks": slopes, "alibi_slopes": slopes, "attn_mask": mask}
    whole = client.attention(q, k, v, **options)
    gradients = client.backward(q, k, v, *whole, q, **options)

    monkeypatch.setattr(_head_groups, "LEAST_BYTES", 0)
    fractions = []
    with tracing(gpu_server) as events:
        got = client.attention(
            q, k, v, path=path, progress=lambda *x: fractions.append(x), **options
        )
    assert sum(what.startswith("attend") for what, _ in events) == 4
    assert (got.path, got.summary.flops) == (path, whole.summary.flops)
    assert {("upload", 1), ("download", 1)} <= set(fractions)
    assert_same(got, whole)
    in_groups = client.backward(q, k, v, *whole, q, path=path, **options)
    assert_same([*in_groups, in_groups.dsinks], [*gradients, gradients.dsinks])


@pytest.mark.parametrize("path", ["shared", "routed", "direct"])
def test_with_host_tensors_copies_overlap_kernels(client, gpu_server, monkeypatch, path):
    """No group ends before the last has begun, and the last waits for another's result."""
    q, k, v = tensors(64, heads=(4, 4, 4))
    up, down = (f"{way} {q.nbytes // 4}".encode() for way in ("up", "down"))
    start, turns, last_began = gpu_server.trace.stat().st_size, itertools.count(), threading.Event()

    def trace():
        return gpu_server.trace.read_bytes()[start:]

    async def send(*arguments, send=_paths._run_on_host, **keywords):
        if next(turns) == 3:
            last_began.set()
            wait_for(lambda: down in trace())
        reply = await send(*arguments, **keywords)
        assert last_began.wait(60)
        return reply

    monkeypatch.setattr(_head_groups, "LEAST_BYTES", 0)
    monkeypatch.setattr(_paths, "_run_on_host", send)
    client.attention(q, k, v, path=path)
    assert trace().index(b"attend") < trace().index(down) < trace().rindex(up)


def test_a_failed_group_fails_the_call_with_its_own_error(client, monkeypatch):
    monkeypatch.setattr(_head_groups, "LEAST_BYTES", 0)
    with pytest.raises(ringfold.InvalidArgumentError, match="sinks"):
        client.attention(*tensors(), sinks=[0, 0, 0, math.nan])
    with pytest.raises(ringfold.InvalidArgumentError, match="attn_mask"):
        client.attention(*tensors(heads=(8, 4, 4)), attn_mask=torch.zeros(4, 1, 1))
    assert client.attention(*tensors(), dropout=0.5).summary.seed


@pytest.mark.parametrize("storage", [{}, {"storage": "float8_e4m3"}])
def test_pages_on_a_gpu_outlive_their_worker(gpu_server, storage):
    def held_files():
        files = Path(f"/proc/{gpu_server.process.pid}/fd").iterdir()
        return sum("fake-gpu" in os.path.realpath(file) for file in files)

    q = torch.zeros(1, 1, 16, dtype=torch.float16)
    with ringfold.Client(gpu_server.address, timeout=120) as client:
        with client.context(kv_heads=1, head_dim=16, dtype=q.dtype, **storage) as context:
            context.append(*torch.ones(2, 30, 1, 16, dtype=q.dtype))
            assert held_files() == 1
            os.kill(gpu_server.worker_pids()[0], signal.SIGKILL)
            with context.fork() as fork:
                out, _ = fork.extend(q, *torch.full((2, 1, 1, 16), 32, dtype=q.dtype))
            assert (out == 2).all()
            assert (context.attend(q).out == 1).all()
        wait_for(lambda: held_files() == 0)
