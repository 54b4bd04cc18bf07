"""A small request without a named strategy runs on only some of the workers."""

import contextlib
import json
import threading

import pytest
from helpers import FIXED, check, qkv
from safetensors.numpy import load_file

from tests.support.reference import Options
from tests.support.service import run, run_json, serve, wait_for
from tests.support.wire import open_channel, request, result_of, start_stream

# At these rates, 256 causal tokens of one head are worth two workers, and are best split by zigzag.
RATES = {
    "flops": 4e9,
    "copy_bytes_per_second": 1e12,
    "link_bytes_per_second": 1e12,
    "client_bytes_per_second": 1e12,
}


@pytest.fixture
def attend(tmp_path, save):
    """Checks a causal call's result, and gives its summary and the ranks that worked."""

    def attend(server, tensors, *flags):
        flags = ["--causal", "-o", tmp_path / "out", "--server", server.address, *flags]
        summary = run_json("attend", save(tensors), *flags)
        check(tensors, Options(causal=True), load_file(tmp_path / "out"))
        return summary, [i for i, rank in enumerate(summary["ranks"]) if rank["compute_seconds"]]

    return attend


@contextlib.contextmanager
def held_call(server, tensors, **options):
    """A call that has its workers' memory, and sends its inputs only on the way out."""
    parts, release = list(request(tensors, **options)), threading.Event()
    before = server.status()["running_requests"]

    def held():
        yield parts[0]
        release.wait(60)
        yield from parts[1:]

    with open_channel(server.address) as channel:
        call = start_stream(channel, held())
        wait_for(lambda: server.status()["running_requests"] > before)
        yield
        release.set()
        check(tensors, Options(), result_of(call))


def test_small_calls_go_to_the_least_loaded_worker(attend):
    with serve(3, *FIXED) as server:
        summary, ranks = attend(server, qkv())
        assert (summary["workers"], len(summary["ranks"]), len(ranks)) == (1, 3, 1)
        wait_for(lambda: attend(server, qkv())[1] != ranks)  # Idle workers take turns.
        with held_call(server, qkv(seed=1)), held_call(server, qkv(seed=2)):
            (free,) = (w["rank"] for w in server.status()["workers"] if not w["reserved_bytes"])
            assert attend(server, qkv())[1] == [free]
        assert attend(server, qkv(), "--strategy=zigzag")[0]["workers"] == 3
        assert attend(server, qkv(2048))[1] == [0, 1, 2]


@pytest.mark.parametrize(("dim", "flops"), [(8, 4e9), (512, 1e11)], ids=["in a slice", "streamed"])
def test_a_subgroup_past_the_first_rank_exchanges_among_itself(dim, flops, tmp_path, attend):
    profile, tensors = tmp_path / "rates.json", qkv(256, heads=1, dim=dim)
    profile.write_text(json.dumps(RATES | {"flops": flops}))
    with (
        serve(5, f"--hardware={profile}", "--backend=cpu") as server,
        held_call(server, qkv(heads=1), strategy="STRATEGY_HEADS"),  # It loads only rank 0.
    ):
        summary, ranks = attend(server, tensors)
        routed = (tmp_path / "out").read_bytes()
        assert attend(server, tensors, "--direct")[1] == ranks
        assert (tmp_path / "out").read_bytes() == routed
    assert (summary["strategy"], ranks) == ("zigzag", [2, 3])
    assert summary["ranks"][2]["sent_bytes"] > 0


def test_a_request_takes_the_group_if_it_fits_no_fewer(tmp_path, attend):
    profile, tensors = tmp_path / "rates.json", qkv(4, 5000)
    profile.write_text(json.dumps(RATES | {"flops": 1e15}))
    flags = [f"--hardware={profile}", "--backend=cpu"]
    with serve(3, *flags) as roomy, serve(3, *flags, "--memory-limit=1MiB") as tight:
        assert [attend(server, tensors)[0]["workers"] for server in (roomy, tight)] == [1, 3]


def test_plan_tells_of_the_subgroup():
    flags = ["--workers=8", "--hardware=cpu", "--head-dim=16"]
    assert "only 1 of the workers" in run("plan", "--tokens=16", *flags).stdout
    assert run_json("plan", "--tokens=64K", *flags)["workers_worth_using"] == 8
