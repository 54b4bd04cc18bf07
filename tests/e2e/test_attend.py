"""Results of the real processes, through the command line, against float64."""

import os
import pty
import subprocess

import numpy as np
import pytest
from helpers import check, qkv
from safetensors.numpy import load_file

from tests.support import reference
from tests.support.reference import Options
from tests.support.service import PROGRAM, STRATEGIES, peak_resident_bytes, run, run_json, serve

CAUSAL = Options(causal=True)


def random_request(rng):
    def maybe(chance=0.3):
        return rng.random() < chance

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    count, packed, square = rng.integers(1, 4), maybe(0.4), maybe(0.5)
    lengths = rng.integers(0, pick(5, 50, 50), (2, count if packed else 1)) * np.ones(count, int)
    q_lengths, k_lengths = lengths[0], lengths[0 if square else 1]
    kv_heads = pick(1, 2, 3)
    heads, total = kv_heads * pick(1, 2, 3), sum if packed else max
    t = qkv(
        total(q_lengths),
        total(k_lengths),
        batch=None if packed else count,
        heads=heads,
        kv_heads=kv_heads,
        dim=pick(1, 7, 32),
        v_dim=pick(None, 5),
        dtype=pick(*reference.DTYPES),
        seed=rng,
    )
    integer = pick(np.int16, np.int32, np.int64, np.uint8, np.uint64)
    if packed:
        t["cu_seqlens_q"] = np.cumsum([0, *q_lengths]).astype(integer)
        t["cu_seqlens_k"] = np.cumsum([0, *k_lengths]).astype(integer)
    elif maybe(0.5):
        shape = [pick(1, n, n) for n in (count, heads, q_lengths[0], k_lengths[0])][
            pick(0, 0, 1, 2) :
        ]
        hidden, dtype = rng.random(shape) < 0.3, pick(np.float16, np.float32, np.float64)
        additive = np.where(hidden, pick(-np.inf, np.finfo(dtype).min), rng.standard_normal(shape))
        t["attn_mask"] = pick(~hidden, additive.astype(dtype))
    if square and not packed and maybe(0.5):
        t["position_ids"] = np.tile(np.arange(q_lengths[0]) % pick(3, 20), (pick(1, count), 1))
    if maybe():
        t["kv_valid_length"] = rng.integers(0, k_lengths + 1).astype(integer)
    if maybe():
        t["key_mask"] = (rng.random(t["k"].shape[:-2]) < 0.7).astype(pick(bool, integer))
        t["k"][t["key_mask"] == 0] = t["v"][t["key_mask"] == 0] = np.nan
    if maybe():
        t["alibi_slopes"] = rng.random(pick((heads,), (count, heads))).astype(np.float32) / 4
    if maybe():
        t["sinks"] = rng.standard_normal(heads).astype(pick(np.float32, np.float16))
    window = (pick(-1, -1, 0, 9), pick(-1, -1, 0, 4))
    diagonal = pick("bottom-right", "top-left", "valid-end", -3, 6)
    return t, Options(maybe(0.5), window, diagonal, pick(None, None, 0, -0.4), pick(0, 0, 3))


def test_the_seed_that_is_printed_repeats_a_call(server, save, call, tmp_path):
    given, first = save(qkv()), tmp_path / "first"
    done = run("attend", given, "--dropout=0.5", "-o", first, "--server", server.address)
    seed = done.stderr.split(", seed ")[1].strip()
    want = load_file(first)["out"]
    np.testing.assert_array_equal(
        call("attend", given, "--dropout=0.5", "--seed", seed)["out"], want
    )
    assert (call("attend", given, "--dropout=0.5")["out"] != want).any()


@pytest.mark.parametrize("seed", range(140))
def test_random_mixes_of_every_option_and_layout(seed, servers, save, call):
    rng = np.random.default_rng(seed)
    t, options = random_request(rng)
    want, packed = reference.attend(t, options), t["q"].ndim == 3
    layout, base = rng.choice(["bshd", "bhsd"]), rng.choice(["e", "2"])
    lse_layout = rng.choice(["bhs", "bsh", "padded"][: 2 + packed])
    out_dtype = rng.choice([t["q"].dtype.name, *reference.DTYPES])

    def arrange(x):
        return x.swapaxes(-2, -3) if layout == "bhsd" else x

    flags = [
        "--layout",
        layout,
        "--lse-layout",
        lse_layout,
        "--lse-base",
        base,
        "--out-dtype",
        out_dtype,
    ]
    flags += ["--strategy", STRATEGIES[seed % len(STRATEGIES)], *options.flags()]
    got = call(
        "attend", save(t | {x: arrange(t[x]) for x in "qkv"}), *flags, on=servers(1 + seed % 4)
    )

    out, lse = (
        arrange(got["out"]),
        got["lse"].astype(np.float64) * (np.log(2) if base == "2" else 1),
    )
    assert (out.shape, out.dtype.name) == (t["q"].shape[:-1] + t["v"].shape[-1:], out_dtype)
    assert got["lse"].dtype == np.float32
    if lse_layout != "bsh":
        lse = lse.swapaxes(-1, -2)
    if lse_layout == "padded":
        lengths = np.diff(reference.boundaries(t, "q"))
        real = np.arange(max(lengths)) < lengths[:, None]
        assert (lse[~real] == -np.inf).all()
        lse = lse[real]
    assert lse.shape == out.shape[:-1]
    want.check(out.reshape(want.out.shape), lse.reshape(want.lse.shape))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_tensors_of_many_chunks_give_the_same_bits_every_time(strategy, servers, save, call):
    t = qkv(1100, 1300, heads=6, kv_heads=3, dim=96, v_dim=100)
    first, second = (
        call("attend", save(t), "--causal", "--strategy", strategy, on=servers(4)) for _ in range(2)
    )
    assert all(first[name].tobytes() == second[name].tobytes() for name in ("out", "lse"))
    rows = list(range(0, 1100, 37))
    reference.attend(t, CAUSAL, rows).check(*(x[rows] for x in reference.by_row(first)))


@pytest.mark.parametrize("strategy", STRATEGIES[:-1])
def test_the_reply_says_what_ran(strategy, servers, save):
    flags = ["--strategy", strategy, "--server", servers(4).address]
    summary = run_json("attend", save(qkv(64)), "-o", os.devnull, *flags)
    assert summary["strategy"] == strategy
    assert summary["ulysses_degree"] == (2 if strategy == "hybrid" else 0)
    assert summary["flops"] == 64 * 64 * 4 * 4 * 8
    assert all(seconds > 0 for seconds in summary["phases"].values())
    assert (sum(rank["sent_bytes"] for rank in summary["ranks"]) == 0) == (strategy == "heads")


@pytest.mark.parametrize("degree", [1, 2, 4])
def test_the_ulysses_degree_can_be_set(degree, servers, save, call):
    t = qkv(50, heads=6, kv_heads=2)
    check(
        t,
        CAUSAL,
        call(
            "attend",
            save(t),
            "--causal",
            "--strategy=hybrid",
            f"--ulysses-degree={degree}",
            on=servers(4),
        ),
    )


def test_other_names_in_any_case(save, call):
    t = qkv(batch=2) | {"key_mask": np.arange(32).reshape(2, 16) % 3}
    renamed = dict(zip(["Query", "KEY", "value", "Attention_Mask"], t.values(), strict=True))
    check(t, Options(), call("attend", save(renamed)))


@pytest.mark.parametrize("shape", [{"batch": 0}, {"queries": 0}, {"keys": 0}])
def test_empty_tensors(shape, save, call):
    t = qkv(**shape)
    check(t, CAUSAL, call("attend", save(t), "--causal"))


def test_attend_needs_no_server(save, call):
    t = qkv(70)
    check(t, CAUSAL, call("attend", save(t), "--causal", "--workers=3", "--threads=2", on=None))


def test_the_progress_bar_is_only_for_terminals(server, save):
    arguments = ["attend", save(qkv()), "-o", os.devnull, "--server", server.address]
    assert "\r" not in run(*arguments).stderr
    screen, terminal = pty.openpty()
    subprocess.run(
        [PROGRAM, *arguments],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        check=True,
        timeout=60,
    )
    assert b"\rupload   [" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["auto", "ulysses"])
def test_sixteen_million_tokens_in_a_million_sequences(strategy, save, call):
    t = qkv(2**24, batch=None, heads=1, dim=4, dtype="float16") | {
        "cu_seqlens_q": np.arange(2**20 + 1) * 16
    }
    rows = list(range(0, 2**24, 400_009))
    got = reference.by_row(call("attend", save(t), "--causal", "--strategy", strategy))
    reference.attend(t, CAUSAL, rows).check(*(x[rows] for x in got))


@pytest.mark.full
def test_a_request_above_2_gib_streams_through(save, call):
    t = qkv(2, 36 << 10, heads=8, dim=128, dtype="bfloat16")
    # Distinct blocks, so that one taken for another shows.
    scales = np.linspace(0.5, 1.5, 16).astype(t["k"].dtype)
    t |= {x: np.concatenate([t[x] * scale for scale in scales], axis=1) for x in "kv"}
    share = (t["k"].nbytes + t["v"].nbytes) // 4
    assert 4 * share > 2**31
    with serve(4, "--backend=cpu") as server:
        check(t, CAUSAL, call("attend", save(t), "--causal", "--strategy=ring", on=server))
        assert peak_resident_bytes(server.process.pid) < 256 << 20
        assert max(map(peak_resident_bytes, server.worker_pids())) < 3 * share + (128 << 20)
