import json
import os
import resource
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import qkv

from tests.support.service import PROGRAM, STRATEGIES, run, run_json, serve

RATES = {
    "flops": 1e9,
    "copy_bytes_per_second": 1e12,
    "link_bytes_per_second": 1e9,
    "client_bytes_per_second": 1e12,
}


def steps(path):
    """A trace's steps, as (process, thread, name, round), and its events' fields."""
    events = [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]
    for a, b in zip(
        ordered := sorted(events, key=lambda e: (e["tid"], e["ts"])), ordered[1:], strict=False
    ):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"]
    return {(e["pid"], e["tid"], e["name"], e["args"]["round"]) for e in events}, set(events[0])


def test_the_table_covers_every_strategy_without_a_server():
    shape = ["--tokens=1M", "--heads=32", "--kv-heads=8", "--causal"]
    done = run("plan", *shape, "--workers=16", "--hardware=h100-infiniband", "--verify")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Simulated")
    assert all(strategy in done.stdout for strategy in STRATEGIES)


@pytest.mark.parametrize("direction", [[], ["--backward"]], ids=["forward", "backward"])
def test_the_largest_group_is_planned_in_little_memory(direction):
    shape = ["--tokens=16M", "--heads=32", "--kv-heads=8", "--causal", *direction]
    command = [PROGRAM, "plan", *shape, "--workers=4096", "--hardware=h100-infiniband", "--json"]
    done = subprocess.run(
        command,
        capture_output=True,
        check=True,
        timeout=300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
    )
    plan = json.loads(done.stdout)
    rows = {row["strategy"]: row for row in plan["strategies"]}
    assert plan["sampled"]
    assert rows["zigzag"]["balance"] == pytest.approx(1, 0.01)
    assert rows["ring"]["balance"] == pytest.approx(2, 0.01)
    assert rows["ulysses"]["balance"] == pytest.approx(4096 / 32)


def test_a_group_that_is_too_large_to_verify_is_refused():
    done = run("plan", "--tokens=1M", "--workers=4096", "--hardware=cpu", "--verify")
    assert (done.returncode, "at most 512" in done.stderr) == (2, True)


def test_this_machine_is_measured():
    plan = run_json("plan", "--workers=64", "--tokens=4K", "--backend=cpu")
    assert (plan["workers"], plan["hardware"]["name"]) == (64, "measured")


def test_a_plan_for_a_file_is_what_runs(tmp_path, servers, save):
    path = save(qkv(300, batch=None) | {"cu_seqlens_q": np.array([0, 1, 200, 300])})
    for strategy in STRATEGIES[:-1]:
        flags = [path, "--causal", "--strategy", strategy, "--trace"]
        (plan,) = run_json("plan", *flags, tmp_path / "a", "--workers=4", "--hardware=cpu")[
            "strategies"
        ]
        ranks = run_json(
            "attend", *flags, tmp_path / "b", "-o", os.devnull, "--server", servers(4).address
        )["ranks"]
        assert plan["transport_bytes"] == sum(rank["sent_bytes"] for rank in ranks)
        assert plan["workspace_bytes"] == max(rank["workspace_bytes"] for rank in ranks)
        assert steps(tmp_path / "a") == steps(tmp_path / "b")


@pytest.mark.parametrize(("link", "choice"), [(1e12, "zigzag"), (1e6, "heads")])
def test_fixed_rates_decide_what_auto_chooses(link, choice, tmp_path, save):
    profile, path = tmp_path / "rates.json", save(qkv(256, heads=1))
    profile.write_text(json.dumps(RATES | {"link_bytes_per_second": link}))
    assert (
        run_json("plan", path, "--causal", "--workers=2", "--hardware", profile)["chosen"] == choice
    )
    with serve(2, f"--hardware={profile}", "--backend=cpu") as server:
        assert (
            run_json("attend", path, "--causal", "-o", os.devnull, "--server", server.address)[
                "strategy"
            ]
            == choice
        )


@pytest.mark.parametrize(
    ("rates", "message"), [(RATES | {"flops": 600}, "flops is 600"), ({"flop": 1}, "flop")]
)
def test_bad_rates(rates, message, tmp_path):
    (tmp_path / "rates").write_text(json.dumps(rates))
    done = run("plan", "--hardware", tmp_path / "rates")
    assert (done.returncode, message in done.stderr) == (2, True)


def test_bench_times_each_strategy(server):
    series = run_json("bench", "--tokens=64", "--repeats=2", "--server", server.address)
    assert [s["strategy"] for s in series] == STRATEGIES
    assert all(len(s["seconds"]) == 2 and s["predicted_seconds"] > 0 for s in series)


DOCUMENTS = "30000,500,12000,7000,21000,900,3000,16000,25000,1500,5172,9000"


@pytest.mark.parametrize("workers", [1, 8])
@pytest.mark.parametrize("direction", [[], ["--backward"]])
@pytest.mark.parametrize(
    "shape",
    [
        "--tokens=30000",
        "--tokens=1M",
        "--tokens=30000 --window=4095,0",
        "--tokens=1M --window=4095,0",
        f"--documents={DOCUMENTS}",
    ],
)
def test_cudnn_has_the_common_requests_on_an_h100(shape, direction, workers):
    flags = ["--heads=32", "--kv-heads=8", "--causal", "--hardware=h100-nvlink", "--json"]
    done = run("plan", *shape.split(), *direction, f"--workers={workers}", *flags)
    plan = json.loads(done.stdout)
    assert plan["chosen"] is not None
    assert plan["kernel_shares"]["cudnn"] >= 0.95
    assert sum(plan["kernel_shares"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ("--hardware=cpu", "cpu"),
        ("--hardware=h100-nvlink --dropout=0.1", "tensor_cores"),
        ("--hardware=h100-nvlink --dtype=float32", "general"),
        ("--hardware=h100-nvlink --head-dim=512 --backward", "general"),
    ],
)
def test_the_plan_names_the_kernel(flags, kernel):
    shares = json.loads(run("plan", *flags.split(), "--json").stdout)["kernel_shares"]
    assert shares == {"cudnn": 0, "tensor_cores": 0, "general": 0, "cpu": 0} | {kernel: 1}
    assert f"{kernel} 100.0%" in run("plan", *flags.split()).stdout


def test_a_ring_hop_has_a_rate_of_its_own(tmp_path):
    def seconds(**rates):
        rates = RATES | {"flops": 1e15, "link_bytes_per_second": 1e9} | rates
        (tmp_path / "rates").write_text(json.dumps(rates))
        plan = run_json("plan", "--workers=8", "--heads=8", "--hardware", tmp_path / "rates")
        return {row["strategy"]: row["compute_seconds"] for row in plan["strategies"]}

    even, slow = seconds(), seconds(link_hop_bytes_per_second=25e7)
    assert slow["ring"] == pytest.approx(4 * even["ring"], rel=0.02)
    assert slow["ulysses"] == even["ulysses"]


def test_a_mask_is_planned_by_its_area_and_drawn(tmp_path, save):
    i, j = np.indices((64, 64))
    mask = (i < 2) | (abs(i - j) <= 1)
    flags = ["--tokens=8K", "--heads=1", "--block-size=128", f"--mask={save({'block_mask': mask})}"]
    flags += ["--workers=4", "--hardware=cpu", "--verify", f"--svg={tmp_path / 'plan.svg'}"]
    plan = run_json("plan", *flags)
    assert plan["flops"] == mask.sum() * 128**2 * 4 * 128
    shares = {x["strategy"]: x["balance"] for x in plan["strategies"]}
    assert shares[plan["chosen"]] < 1.05 < 1.5 < shares["ring"]
    picture = ElementTree.parse(tmp_path / "plan.svg").getroot()
    assert all(f"rank {rank}" in "".join(picture.itertext()) for rank in range(4))
    assert len({x.get("fill") for x in picture.iter()}) > 4
