"""Admission, the queue, deadlines and slow clients."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from helpers import FIXED, check, long_call, qkv
from safetensors.numpy import load_file

from tests.support.reference import Options
from tests.support.service import STRATEGIES, run, run_json, serve, wait_for
from tests.support.wire import chunk, header, open_channel, request, result_of, start_stream


def test_concurrent_requests_under_a_tight_memory_limit(tmp_path, save):
    with serve(3, "--memory-limit=1MiB", *FIXED) as server:

        def client(i):
            t, result = qkv(60 + i, 2000, seed=i), tmp_path / f"out{i}"
            flags = ["--strategy", STRATEGIES[i % 7], "--server", server.address]
            run_json("attend", save(t, f"in{i}"), "-o", result, *flags)
            check(t, Options(), load_file(result))

        with ThreadPoolExecutor(14) as pool:
            list(pool.map(client, range(14)))


@pytest.mark.parametrize(("flags", "waiting"), [(["--max-waiting=2"], 2), ([], 300)])
def test_the_queue_is_bounded_and_small_calls_pass_it(flags, waiting):
    large, release = qkv(4, 2400), threading.Event()
    parts = list(request(large))

    def held():
        yield parts[0]
        release.wait(60)
        yield from parts[1:]

    with (
        serve(1, "--memory-limit=1MiB", *flags, *FIXED) as server,
        open_channel(server.address) as channel,
    ):
        calls = [start_stream(channel, held()) for _ in range(1 + waiting)]
        wait_for(lambda: server.status()["waiting_requests"] == waiting)
        if flags:
            refused = start_stream(channel, parts)
            assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert "the queue is full: 2 requests" in refused.details()
        check(qkv(), Options(), result_of(start_stream(channel, request(qkv()))))
        release.set()
        results = [result_of(call) for call in calls]
    check(large, Options(), results[0])
    assert len({result["out"].tobytes() for result in results}) == 1


def test_a_request_that_can_never_fit_is_refused_with_the_figures(save, refuse):
    with serve(2, "--memory-limit=1MiB", *FIXED) as server:
        message = refuse("attend", save(qkv(4, 20_000)), status=1, on=server)
    assert re.search(r"needs 2\.\d MiB on one of the 2 workers.* is 1\.0 MiB", message)


def test_a_short_call_passes_a_long_one_and_a_vanished_client_frees_the_group(server, save, call):
    with long_call(server) as process:
        check(qkv(), Options(), call("attend", save(qkv())))
        assert process.poll() is None
    wait_for(lambda: server.status()["running_requests"] == 0)
    assert server.status()["epoch"] == 1


def test_a_deadline_ends_a_call(server):
    shape = ["--tokens=1M", "--heads=1", "--head-dim=16"]
    done = run("bench", *shape, "--timeout=1", "--server", server.address)
    assert (done.returncode, "eadline" in done.stderr) == (1, True)
    wait_for(lambda: server.status()["running_requests"] == 0)


def trickle():
    yield header(dict.fromkeys("qkv", (1, 1000, 1, 2)))
    for offset in range(600):
        yield chunk("q", offset, b"0")
        time.sleep(0.1)


@pytest.mark.parametrize("client", ["trickles", "never reads"])
def test_a_stalled_client_holds_up_nobody_and_loses_its_reservation(client):
    parts = trickle() if client == "trickles" else request(qkv(16384, 4, dim=1, v_dim=128))
    with serve(2, "--stall-timeout=3", *FIXED) as server, open_channel(server.address) as channel:
        stalled = start_stream(channel, parts)
        wait_for(lambda: stalled.done() or server.status()["running_requests"] == 1)
        check(qkv(), Options(), result_of(start_stream(channel, request(qkv()))))
        wait_for(lambda: "under 64.0 KiB in 3 s" in server.log.read_text())
        assert server.status()["running_requests"] == 0
        with pytest.raises(grpc.RpcError):
            list(stalled)
