import json
import os

import numpy as np
import pytest
from helpers import check, qkv

from tests.support.reference import Options
from tests.support.service import run_json, serve

CAUSAL = Options(causal=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its rates are so low that even these small merges are worth all three workers."""
    profile = tmp_path_factory.mktemp("rates") / "slow.json"
    rates = (f"{name}_bytes_per_second" for name in ("copy", "link", "client"))
    profile.write_text(json.dumps({"flops": 1e9, **dict.fromkeys(rates, 1e6)}))
    with serve(3, f"--hardware={profile}", "--backend=cpu") as server:
        yield server


def attend_keys(call, save, t, keys, *flags, rows=slice(0, None)):
    """The causal result of some rows over some keys of a batched request, unrounded."""
    offset = t["k"].shape[1] - t["q"].shape[1] + rows.start - keys.start
    part = {"q": t["q"][:, rows], "k": t["k"][:, keys], "v": t["v"][:, keys]}
    return call(
        "attend", save(part), "--causal", f"--diagonal={offset}", "--out-dtype=float32", *flags
    )


def test_the_workers_share_a_merge(server, save, call):
    part = save(call("attend", save(qkv(40))), "part")
    ranks = run_json("merge", part, part, "-o", os.devnull, "--server", server.address)["ranks"]
    assert [rank["compute_seconds"] > 0 for rank in ranks] == [True] * 3


@pytest.mark.parametrize("lse_layout", ["bhs", "bsh"])
@pytest.mark.parametrize("base", ["e", "2"])
def test_splitting_the_keys_by_hand_equals_one_call(lse_layout, base, save, call):
    t, flags = (
        qkv(45, 50, batch=2, dim=19, dtype="bfloat16"),
        ["--lse-layout", lse_layout, "--lse-base", base],
    )
    cuts = [slice(0, 1), slice(1, 20), slice(20, 20), slice(20, 50)]
    parts = [
        save(attend_keys(call, save, t, keys, *flags), f"part{i}") for i, keys in enumerate(cuts)
    ]
    got = call("merge", *parts, *flags, "--out-dtype=bfloat16")
    assert got["out"].dtype == t["q"].dtype
    got["lse"] = got["lse"].astype(np.float64) * (np.log(2) if base == "2" else 1)
    check(t, CAUSAL, got | {"lse": got["lse"].swapaxes(1, 2)} if lse_layout == "bsh" else got)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_row_ranges_padded_lse_and_either_mark_for_empty_rows(layout, save, call):
    t = qkv(40, batch=2)
    early = attend_keys(call, save, t, slice(0, 25))
    late = attend_keys(call, save, t, slice(25, 40), rows=slice(20, None))
    assert np.isinf(late["lse"][..., :5]).all()
    late["out"][:, :5], late["lse"][..., :3] = np.nan, np.inf
    late["lse"] = np.pad(late["lse"], [(0, 0), (0, 0), (0, 108)], constant_values=np.nan)

    def arrange(result):
        return result | {"out": result["out"].swapaxes(1, 2)} if layout == "bhsd" else result

    files = [save(arrange(late), "late"), save(arrange(early), "early")]
    check(t, CAUSAL, arrange(call("merge", "--row-offsets", "20,0", *files, "--layout", layout)))


def test_rows_that_no_part_covers_are_empty(save, call):
    part = {"out": np.ones((2, 1, 3), np.float16), "lse": np.full((1, 2), 7, np.float32)}
    got = call("merge", save(part), "--row-offsets=1", "--rows=4", on=None)
    assert got["out"][:, 0, 0].tolist() == [0, 1, 1, 0]
    assert got["lse"].tolist() == [[-np.inf, 7, 7, -np.inf]]


def test_packed_results_with_padded_lse(save, call):
    t = qkv(30, batch=None) | {"cu_seqlens_q": np.array([0, 7, 7, 30], np.int32)}
    flags = ["--causal", "--lse-layout=padded"]
    parts = [
        save(call("attend", save(t | {"key_mask": np.arange(30) % 2 == i}), *flags), f"part{i}")
        for i in range(2)
    ]
    got = call("merge", *parts, "--lse-layout=padded")
    assert got["lse"].shape == (3, 4, 23)
    assert (got["lse"][1] == -np.inf).all()
    check(t, CAUSAL, got | {"lse": np.concatenate([got["lse"][0, :, :7], got["lse"][2]], axis=1)})


def test_many_large_parts_with_scores_far_below_zero(save, call):
    rng = np.random.default_rng(0)
    out = rng.standard_normal((40, 1, 700, 4, 128), np.float32)
    lse = rng.standard_normal((40, 1, 4, 700), np.float32) - 60_000
    got = call("merge", *(save({"out": out[i], "lse": lse[i]}, f"part{i}") for i in range(40)))
    total = np.logaddexp.reduce(lse.astype(np.float64))
    weights = np.exp(lse - total).swapaxes(2, 3)[..., None]
    # Forty float32 terms, each rounded once.
    assert (
        np.abs(got["out"] - (weights * out).sum(0)) <= 42 * 2**-24 * (weights * np.abs(out)).sum(0)
    ).all()
    np.testing.assert_allclose(got["lse"], total, rtol=2**-24)


OUT, LSE = np.zeros((1, 6, 2, 4), np.float32), np.zeros((1, 2, 6), np.float32)


@pytest.mark.parametrize(
    ("second", "flags", "message"),
    [
        ({"out": OUT}, [], "both out and lse"),
        ({"out": OUT, "lse": LSE, "q": OUT}, [], "unknown tensor 'q'"),
        ({"out": OUT, "lse": LSE.swapaxes(1, 2)}, [], "float32[1,2,6]"),
        ({"out": OUT, "lse": LSE[..., :5]}, [], "'lse.1' is float32[1,2,5]"),
        ({"out": OUT, "lse": LSE.astype(np.float16)}, [], "float16"),
        ({"out": OUT[..., :3], "lse": LSE}, [], "head size"),
        ({"out": OUT[:, :4], "lse": LSE}, [], "row-offsets"),
        ({"out": OUT, "lse": LSE}, ["--row-offsets=0"], "one for each of the 2"),
        ({"out": OUT, "lse": LSE}, ["--rows=5"], "reach row 6"),
    ],
)
def test_refusals(second, flags, message, save, refuse):
    assert message in refuse(
        "merge", save({"out": OUT, "lse": LSE}, "a"), save(second, "b"), *flags
    )
