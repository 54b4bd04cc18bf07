"""The engine alone, against the float64 reference and against a server of one worker."""

import concurrent.futures
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from test_client import check, named, random_request, to_numpy, to_torch

import ringfold
from ringfold import _plans
from tests.support import reference
from tests.support.service import STRATEGIES


@pytest.fixture
def service(servers):
    with ringfold.Client(servers(1).address, timeout=120) as client:
        yield client


@pytest.fixture
def long_qkv():
    """Enough for several slices."""
    return [np.ones((1, 16384, 2, 128), np.float32)] * 3


def assert_same(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def random_format(rng, tensors):
    options = {
        "lse_layout": str(rng.choice(["bhs", "bsh", *["padded"] * (tensors["q"].ndim == 3)])),
        "lse_base": str(rng.choice(["e", "2"])),
        "out_dtype": rng.choice([None, "float32"]),
    }
    if rng.random() < 0.5:
        tensors |= {name: tensors[name].swapaxes(-2, -3) for name in "qkv"}
        options["layout"] = "bhsd"
    return options


@pytest.mark.parametrize("seed", range(60))
def test_random_requests(engine, seed):
    tensors, options = random_request(np.random.default_rng(seed))
    strategy = STRATEGIES[seed % len(STRATEGIES)]
    result = engine.attention(**tensors, **options, strategy=strategy)
    check(result, tensors, **options)
    assert strategy in ("auto", result.summary.strategy)
    assert result.path == result.summary.path == "engine"

    as_torch = {name: to_torch(x) for name, x in tensors.items()}
    out, lse = engine.attention(**as_torch, **options, strategy=strategy)
    assert_same((to_numpy(out), lse.numpy()), result)


@pytest.mark.parametrize("seed", range(80))
def test_every_call_and_format_gives_the_services_bits(engine, service, seed):
    rng = np.random.default_rng(seed)
    tensors, options = random_request(rng)
    layout = random_format(rng, tensors)
    options |= layout | {"strategy": "ring", "dropout": 0.2 * (seed % 2), "seed": seed}
    out, lse = result = engine.attention(**tensors, **options)
    want = service.attention(**tensors, **options)
    assert_same(result, want)
    assert result.summary.flops == want.summary.flops

    dout = reference.normal(rng, out.shape, tensors["q"].dtype.name)
    got, want = (
        x.backward(**tensors, out=out, lse=lse, dout=dout, **options) for x in (engine, service)
    )
    assert_same(got, want)
    if "sinks" in tensors:
        np.testing.assert_allclose(got.dsinks, want.dsinks, rtol=2**-22, strict=True)

    parts = [result, (dout, lse + 1)]
    layout["cu_seqlens_q"] = tensors.get("cu_seqlens_q")
    assert_same(engine.merge(parts, **layout), service.merge(parts, **layout))


@pytest.mark.parametrize("lse_layout", ["bhs", "bsh", "padded"])
def test_a_merge_of_parts_that_cover_some_rows(engine, service, lse_layout):
    rng = np.random.default_rng(0)
    lse_shape = {"bhs": (2, 9), "bsh": (9, 2), "padded": (3, 2, 9)}[lse_layout]
    parts = [
        (reference.normal(rng, (rows, 2, 8), dtype), reference.normal(rng, lse_shape, "float32"))
        for rows, dtype in [(7, "float16"), (0, "float32"), (9, "bfloat16")]
    ]
    options = {"row_offsets": [0, 3, 4], "rows": 15, "cu_seqlens_q": [0, 5, 5, 15]}
    assert_same(*(x.merge(parts, lse_layout=lse_layout, **options) for x in (engine, service)))


VIEWS = {
    "reversed": lambda x: x[:, ::-1, :, ::-1].copy()[:, ::-1, :, ::-1],
    "spread": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "off by a word": lambda x: np.append(np.float32(0), x)[1:].reshape(x.shape),
    "column-major": np.asfortranarray,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
}


def test_any_view_gives_the_same(engine, qkv):
    small = {"sinks": np.arange(4, dtype="f4"), "key_mask": np.arange(74).reshape(2, 37) % 3}
    want = engine.attention(*qkv, **small, causal=True)
    for view in VIEWS.values():
        assert_same(engine.attention(*map(view, qkv), **small, causal=True), want)
    small = {
        "sinks": small["sinks"].astype(">f4"),
        "key_mask": np.asfortranarray(small["key_mask"]),
    }
    assert_same(engine.attention(*qkv, **small, causal=True, attn_mask=np.True_), want)


def test_a_kept_plan_sees_small_tensors_change_in_place(engine, qkv):
    tensors = named(qkv) | {"kv_valid_length": np.array([3, 9]), "sinks": np.zeros(4)}
    for name in "kv_valid_length", "sinks", "sinks":
        tensors[name] += 1
        check(engine.attention(**tensors), tensors)


def test_plans_are_reused_and_bounded(engine, qkv, monkeypatch):
    monkeypatch.setattr(_plans, "_MOST_PLANS", 8)
    kept = engine._session.plans._kept
    for _ in range(3):
        engine.attention(*qkv)
    assert len(kept) == 1
    for left in range(30):
        check(engine.attention(*qkv, window=(left, 0)), named(qkv), window=(left, 0))
        assert len(kept) <= 8


def test_dropout_draws_and_reports_a_seed(engine, qkv):
    first, second = (engine.attention(*qkv, dropout=0.5) for _ in range(2))
    assert not np.array_equal(first.out, second.out)
    assert_same(engine.attention(*qkv, dropout=0.5, seed=first.summary.seed), first)


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


MISTAKES = [
    {"q": zeros(2, 37, 4, 16, dtype="f8")},
    {"q": zeros(37, 16)},
    {"q": zeros(2, 37, 3, 16)},
    {"q": np.broadcast_to(np.float32(0), (1, 2**31, 4, 16))},
    {"k": zeros(2, 37, 2, 8)},
    {"k": zeros(2, 37, 2, 16, dtype="f2")},
    {"v": zeros(2, 36, 2, 16)},
    {"v": zeros(2, 37, 2, 577)},
    {"v": zeros(37)},
    {"v": "text"},
    {"v": torch.zeros(2, 37, 2, 16, requires_grad=True)},
    {"attn_mask": zeros(5, 5)},
    {"attn_mask": zeros(37, 37, dtype="i4")},
    {"key_mask": -np.ones((2, 37), int)},
    {"cu_seqlens_q": [0, 37]},
    {"sinks": zeros(3)},
    {"sinks": np.float32(0)},
    {"kv_valid_length": [1, 99]},
    {"window": (1, 2, 3)},
    {"window": (-2, 0)},
    {"scale": float("nan")},
    {"softcap": -1},
    {"dropout": 1},
    {"out_dtype": "int8"},
    {"lse_layout": "padded"},
    {"strategy": "fast"},
    {"strategy": "ring", "ulysses_degree": 1},
    {"timeout": 0},
    {"progress": 3},
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda x: "-".join(x))
def test_a_mistake_gets_the_clients_error(engine, service, qkv, mistake):
    errors = []
    for attender in engine, service:
        with pytest.raises(ringfold.RingfoldError) as caught:
            attender.attention(**named(qkv) | mistake)
        errors.append((type(caught.value), str(caught.value).partition(" (request ")[0]))
    assert errors[0] == errors[1]
    check(engine.attention(*qkv), named(qkv))


def test_other_mistakes(engine, qkv):
    out, lse = engine.attention(*qkv)
    for call, words in [
        (lambda: engine.backward(*qkv, out, lse, out, dropout=0.1), "no seed"),
        (lambda: engine.backward(*qkv, out, lse[:1], out), r"'lse' is float32\[1,4,37\]"),
        (lambda: engine.attention(np.float32(0), *qkv[1:]), "q is a scalar"),
        (lambda: engine.attention(*qkv, path="shared"), "moves nothing"),
        (lambda: engine.attention(*qkv, ranges=[(1, 38)]), "token 0 of q is in the ranges of no"),
        (lambda: engine.merge([(out, lse), (out, lse[:1])]), "lse.1"),
        (lambda: ringfold.Engine(threads=0), "threads is 0"),
        (lambda: ringfold.Engine(order="striped"), "order is 'striped'"),
        (lambda: ringfold.Engine(group=2), "group is 2"),
    ]:
        with pytest.raises(ringfold.InvalidArgumentError, match=words):
            call()
    with pytest.raises(TypeError, match="did you mean 'causal'"):
        engine.attention(*qkv, casual=True)
    engine.close()
    with pytest.raises(ringfold.CancelledError, match="closed"):
        engine.attention(*qkv)


def test_progress_and_timeline(engine, long_qkv):
    seen = []
    result = engine.attention(
        *long_qkv, causal=True, timeline=True, progress=lambda *x: seen.append(x)
    )
    assert len(seen) > 2
    assert seen == sorted(seen)
    assert seen[-1] == ("compute", 1)
    assert "attend" in {span.name for span in result.summary.timeline}


def test_a_timeout_and_ctrl_c_end_only_the_call(engine, long_qkv, qkv, ctrl_c):
    with pytest.raises(ringfold.DeadlineExceededError):
        engine.attention(*long_qkv, timeout=1e-6)
    with pytest.raises(KeyboardInterrupt):
        engine.attention(*long_qkv, progress=lambda *_: ctrl_c())
    with pytest.raises(ringfold.FailedPreconditionError, match="from within"):
        engine.attention(*long_qkv, progress=lambda *_: engine.attention(*qkv))
    assert (engine.attention(*long_qkv, window=(9, 0)).out == 1).all()


def test_other_threads_run_during_a_call(engine, long_qkv):
    """If a slice held the GIL, another thread would get at most a turn at each of its ends."""
    progress, counts, is_over = [], [], threading.Event()

    def count():
        while not is_over.wait(0.001):
            counts.append(len(progress))

    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        threads.submit(count)
        try:
            engine.attention(*long_qkv, causal=True, progress=lambda *x: progress.append(x))
        finally:
            is_over.set()
    assert counts.count(1) > 2


def test_threads_may_share_an_engine(qkv):
    def call(left):
        check(engine.attention(*qkv, window=(left, 0)), named(qkv), window=(left, 0))

    with ringfold.Engine(2) as engine, concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(call, [0, 1, 2] * 6))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_and_close_it(qkv):
    def child():
        with engine:
            assert_same(engine.attention(*qkv), want)

    with ringfold.Engine(2) as engine:
        want = engine.attention(*qkv)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(120)
        assert process.exitcode == 0
        assert_same(engine.attention(*qkv), want)


def test_a_forked_child_can_exit_normally():
    program = (
        "import os, sys, numpy, ringfold\n"
        "x, engine = numpy.ones((9, 1, 4), 'f'), ringfold.Engine(2)\n"
        "engine.attention(x, x, x)\n"
        "child = os.fork()\n"
        "sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))\n"
    )
    subprocess.run([sys.executable, "-c", program], timeout=120, check=True)
