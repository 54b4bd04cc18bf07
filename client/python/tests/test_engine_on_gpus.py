"""The engine on the double of CUDA's driver, in a process that has that on its path."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from test_gpus import LIBRARY, FakeCuda, assert_same, tensors, tracing

import ringfold
from ringfold import _plans

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="the build has no CUDA")


def assert_close(got, want):
    """Tensor cores round the weights to bfloat16, and both sides round the result."""
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = (x.float().nan_to_num(neginf=0) for x in (a, b))
        assert (a - b).norm() <= 2**-7 * b.norm()


def no_tensor_crosses_the_host(engine, cuda, trace):
    q, k, v = tensors()
    options = {"causal": True, "kv_valid_length": [40, 31], "sinks": [0.5, 1, 2, 3]}
    want = engine.attention(q, k, v, **options)
    gradients = engine.backward(q, k, v, *want, q, **options)
    on_gpu = [cuda.put(x) for x in (q, k, v)]
    for is_first in True, False:
        with tracing(trace) as events:
            got = engine.attention(*on_gpu, **options)
            got_gradients = engine.backward(*on_gpu, *got, on_gpu[0], **options)
        assert events
        assert is_first or not [what for what, _ in events if what in ("up", "down")]
        assert {cuda.index_of(x) for x in (*got, *got_gradients)} == {0}
        assert_close([*got, *got_gradients], [*want, *gradients])
        assert_close([got_gradients.dsinks], [gradients.dsinks])


def views_masks_and_merges(engine, cuda, trace):
    (fused,) = tensors(heads=[8])
    mask = torch.rand(2, 1, 40, 50) > 0.3

    def calls(fused):
        q, k, v = (x.transpose(1, 2) for x in fused.split([4, 2, 2], 2))
        result = engine.attention(q, k, v[..., ::2], attn_mask=mask[..., 3:43], layout="bhsd")
        return *result, *engine.merge([result, result], layout="bhsd")

    got = calls(cuda.put(fused))
    assert {cuda.index_of(x) for x in got} == {0}
    assert_close(got, calls(fused))

    qkv, options = tensors(batch=()), {"cu_seqlens_q": [0, 7, 7, 40], "lse_layout": "padded"}
    assert_close(
        engine.attention(*map(cuda.put, qkv), **options), engine.attention(*qkv, **options)
    )
    with pytest.raises(ringfold.UnsupportedError, match="no timeline on a GPU"):
        engine.attention(*map(cuda.put, qkv), timeline=True)


def a_call_only_queues_on_the_current_stream(engine, cuda, trace):
    qkv = [cuda.put(x) for x in tensors()]
    want = engine.attention(*qkv)
    with cuda.busy_stream() as finish:
        with tracing(trace) as events:
            got = engine.attention(*qkv)
        assert not events
        assert cuda.waits == [(cuda.stream, 0)]
        finish()
    assert_same(got, want)


def a_captured_plan_stays(engine, cuda, trace):
    qkv = [cuda.put(x) for x in tensors(tokens=4)]
    cuda.is_capturing = True
    engine.attention(*qkv, causal=True)
    cuda.is_capturing = False
    plans = engine._session.plans._kept
    captured = next(reversed(plans))
    _plans._MOST_PLANS = 2
    for left in range(5):
        engine.attention(*qkv, window=(left, 0))
    assert captured in plans
    assert len(plans) <= 3


def contexts_stay_on_the_gpu(engine, cuda, trace):
    q, k, v = (x[0] for x in tensors())
    spec = {"kv_heads": k.shape[1], "head_dim": k.shape[2], "dtype": k.dtype, "page_tokens": 16}
    for storage in None, "float8_e4m3":
        results = []
        for put in (lambda x: x), cuda.put:
            parent = engine.context(**spec, storage=storage)
            parent.append(put(k[:37]), put(v[:37]))
            context, new = parent.fork(), [put(x[37:]) for x in (q, k, v)]
            with cuda.busy_stream() as finish, tracing(trace) as events:
                results.append(context.extend(*new, sinks=[0.5, 1, 2, 3]))
                finish()
        assert cuda.index_of(results[1].out) == 0
        assert not [what for what, _ in events if what in ("up", "down")]
        assert len(cuda.claims) == (3 if storage is None else 6)
        assert_close(results[1], results[0])
    with pytest.raises(
        ringfold.InvalidArgumentError, match="is on GPU 0; expected its tensors there"
    ):
        context.attend(q)


def repeated_steps_only_queue(engine, cuda, trace):
    q, k, v = (x[0] for x in tensors())
    spec = {"kv_heads": k.shape[1], "head_dim": k.shape[2], "dtype": k.dtype, "page_tokens": 2}
    on_host, on_gpu = ([engine.context(**spec) for _ in range(2)] for _ in range(2))
    for at in range(0, 12, 2):
        new = [x[at : at + 2] for x in (q, k, v)]
        given = [cuda.put(x) for x in new]
        with cuda.busy_stream() as finish:
            with tracing(trace) as events:
                got = engine.step(on_gpu, *given)
            assert not events or not at
            finish()
        assert {cuda.index_of(x) for x in got} == {0}
        assert_close(got, engine.step(on_host, *new))
    assert {key[-1] for key in engine._session.repeats} == {-1, 0}


def a_callers_cache_is_used_in_place(engine, cuda, trace):
    q, k, v = tensors(tokens=1)
    caches = [torch.randn(6, 8, *x.shape[2:]).to(x.dtype) for x in (k, v)]
    table, lengths = torch.tensor([[4, 0, 2], [5, 1, 3]]), torch.tensor([20, 7])
    results = []
    for put in (lambda x: x.clone()), cuda.put:
        own = [put(x) for x in caches]
        out = ringfold.torch.flash_attn_with_kvcache(
            put(q),
            *own,
            put(k),
            put(v),
            cache_seqlens=put(lengths),
            block_table=put(table),
            client=engine,
        )
        results.append([out, *own])
    assert_close(results[1][:1], results[0][:1])
    assert all(map(torch.equal, results[1][1:], results[0][1:]))
    with pytest.raises(ringfold.InvalidArgumentError, match="k_cache is on cpu"):
        ringfold.torch.flash_attn_with_kvcache(cuda.put(q), *caches, client=engine)


def main():
    cuda = FakeCuda(pytest.MonkeyPatch())
    trace = types.SimpleNamespace(trace=Path(os.environ["FAKE_CUDA_TRACE"]))
    with ringfold.Engine(1, kernel="ringfold") as engine:
        no_tensor_crosses_the_host(engine, cuda, trace)
        views_masks_and_merges(engine, cuda, trace)
        a_call_only_queues_on_the_current_stream(engine, cuda, trace)
        a_captured_plan_stays(engine, cuda, trace)
        contexts_stay_on_the_gpu(engine, cuda, trace)
        repeated_steps_only_queue(engine, cuda, trace)
        a_callers_cache_is_used_in_place(engine, cuda, trace)


def test_the_engine_on_a_gpu(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(LIBRARY)
    (tmp_path / "trace").touch()
    more = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_CUDA_TRACE": str(tmp_path / "trace")}
    subprocess.run([sys.executable, __file__], env=os.environ | more, timeout=500, check=True)


if __name__ == "__main__":
    main()
