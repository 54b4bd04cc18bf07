"""Every call ends, each success is right, and the next request works, whatever breaks when."""

import contextlib
import ctypes
import os
import signal
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
from helpers import FIXED, check, compute_seconds, qkv

from tests.support.reference import Options
from tests.support.service import PROGRAM, is_gone, run_json, serve, start, wait_for
from tests.support.wire import open_channel, request, result_of, start_stream

PHASES = ["plan", "queue", "upload", "compute", "download"]
# Until it is admitted, a backward call is no different.
MOMENTS = [("attend", phase) for phase in PHASES] + [("backward", phase) for phase in PHASES[2:]]


@pytest.fixture(scope="module")
def group():
    limits = ["--heartbeat-timeout=4", "--progress-timeout=5", "--memory-limit=60MiB"]
    with serve(3, *limits, "--backend=cpu") as server:
        yield server


def for_backward(t):
    """The results of a forward call are made up: only the work and the bits matter here."""
    batch, queries, heads, _ = t["q"].shape
    out = np.ones((batch, queries, heads, t["v"].shape[-1]), np.float32)
    return t | {"out": out, "dout": out, "lse": np.full((batch, heads, queries), 9, np.float32)}


def gradient_bits(server):
    parts = request(for_backward(qkv(50)), strategy="STRATEGY_RING")
    with open_channel(server.address) as channel:
        gradients = result_of(start_stream(channel, parts, method="backward"))
    return [gradients[name].tobytes() for name in ("dq", "dk", "dv")]


def assert_serves(server):
    t = qkv(50)
    with open_channel(server.address) as channel:
        replies = start_stream(channel, request(t, strategy="STRATEGY_RING"))
        check(t, Options(), result_of(replies))


@contextlib.contextmanager
def call_in(phase, server, method="attend"):
    """A call that stays in a phase until its replies are read, or for good."""
    # The result, out or dq, is large, and each rank's 32 MiB leave room for no other such call.
    dim, v_dim = (1, 128) if method == "attend" else (128, 1)
    wide = qkv(12288, 4, heads=8, dim=dim, v_dim=v_dim)
    tensors = {
        "plan": qkv() | {"kv_valid_length": np.array([9], np.int32)},
        "compute": qkv(2**20, heads=1, dim=1),
    }.get(phase, wide)
    if method == "backward":
        tensors = for_backward(tensors)
    parts = list(request(tensors, strategy="STRATEGY_ZIGZAG"))
    over = threading.Event()

    def first(count):
        yield from parts[:count]
        over.wait()

    with open_channel(server.address) as channel:
        try:
            computed = compute_seconds(server)
            if phase == "queue":
                ahead = start_stream(channel, first(1))
                wait_for(lambda: server.status()["running_requests"])
            held = {"plan": first(1), "queue": first(1), "upload": first(2)}
            call = start_stream(channel, held.get(phase, parts), method=method)
            wait_for(
                {
                    # The server takes a connection's calls in order.
                    "plan": lambda: list(start_stream(channel, request(qkv()))),
                    "queue": lambda: server.status()["waiting_requests"] and not ahead.done(),
                    "upload": lambda: server.status()["running_requests"],
                    "compute": lambda: compute_seconds(server) > computed,
                    "download": lambda: next(call).HasField("header"),
                }[phase]
            )
            yield call
        finally:
            over.set()


def failure_of(call):
    with pytest.raises(grpc.RpcError) as error:
        list(call)
    return error.value


def test_orders_that_a_frozen_worker_does_not_take_get_no_other_blamed(group):
    epoch, (healthy, victim, _) = group.status()["epoch"], group.worker_pids()
    parts = list(request(qkv(1, 3000, heads=3, dim=12), strategy="STRATEGY_HEADS"))  # A small job.
    with open_channel(group.address) as channel:
        os.kill(victim, signal.SIGSTOP)
        calls = [start_stream(channel, parts) for _ in range(32)]
        errors = [failure_of(call).details() for call in calls]
    group.await_epoch_after(epoch)
    assert all("rank 1" in error and "rank 0" not in error for error in errors)
    assert healthy in group.worker_pids()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(("method", "phase"), MOMENTS)
def test_a_lost_worker_fails_the_call_by_rank_and_is_replaced(method, phase, fault, group):
    epoch, victim, bits = group.status()["epoch"], group.worker_pids()[1], gradient_bits(group)
    with call_in(phase, group, method) as call:
        os.kill(victim, fault)
        error = failure_of(call)
    group.await_epoch_after(epoch)
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    assert "rank 1" in error.details()
    assert is_gone(victim)
    assert_serves(group)
    assert gradient_bits(group) == bits


@pytest.mark.parametrize(("method", "phase"), MOMENTS)
def test_a_cancelled_call_frees_the_group(method, phase, group):
    epoch, bits = group.status()["epoch"], gradient_bits(group)
    series = f'ringfold_requests_total{{code="CANCELLED",method="{method}"}}'
    before = group.metrics()[series]
    with call_in(phase, group, method) as call:
        assert call.cancel()
        wait_for(lambda: group.metrics()[series] > before)
    wait_for(lambda: not any(worker["reserved_bytes"] for worker in group.status()["workers"]))
    assert_serves(group)
    assert gradient_bits(group) == bits
    assert group.status()["epoch"] == epoch


@pytest.mark.parametrize("phase", PHASES)
def test_a_killed_coordinator_ends_the_call_and_its_workers(phase):
    with serve(3, "--memory-limit=60MiB", *FIXED) as server:
        workers = server.worker_pids()
        with call_in(phase, server) as call:
            server.process.kill()
            assert failure_of(call).code() == grpc.StatusCode.UNAVAILABLE
        wait_for(lambda: all(map(is_gone, workers)))


def test_the_client_rides_out_a_fault_by_default(group, save, call):
    epoch = group.status()["epoch"]
    os.kill(group.worker_pids()[0], signal.SIGSTOP)
    check(qkv(), Options(), call("attend", save(qkv()), "--strategy=ring", on=group))
    assert group.status()["epoch"] > epoch


def test_the_client_does_not_retry_a_request_that_ends_two_epochs(group):
    command = [PROGRAM, "bench", "--tokens=1M", "--heads=1", "--head-dim=1", "--strategies=ring"]
    with start(*command, "--retries=20", "--server", group.address) as bench:
        for _ in range(2):
            epoch, before = group.status()["epoch"], compute_seconds(group)
            wait_for(lambda before=before: compute_seconds(group) > before)
            os.kill(group.worker_pids()[1], signal.SIGKILL)
            group.await_epoch_after(epoch)
        assert bench.process.wait(60) == 1
        assert "not retried" in bench.log.read_text()


@contextlib.contextmanager
def hung_thread(pid, name):
    """Stops one thread of a worker, as a debugger would. The others, and heartbeats, go on."""
    seize, interrupt, any_child = 0x4206, 0x4207, 0x40000000
    tasks = Path(f"/proc/{pid}/task").iterdir()
    (thread,) = (int(t.name) for t in tasks if (t / "comm").read_text().strip() == name)
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(seize, thread, None, None) != 0:
        pytest.skip("this user may not trace its own processes")
    ptrace(interrupt, thread, None, None)
    os.waitpid(thread, any_child)
    try:
        yield
    finally:
        wait_for(lambda: os.waitpid(thread, any_child | os.WNOHANG)[0])  # Until it has ended.


@pytest.mark.parametrize("thread", ["compute", "exchange"])
def test_a_worker_that_beats_but_hangs_is_replaced(thread, group):
    epoch, victim = group.status()["epoch"], group.worker_pids()[2]
    with open_channel(group.address) as channel, hung_thread(victim, thread):
        error = failure_of(start_stream(channel, request(qkv(64), strategy="STRATEGY_RING")))
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    assert "rank 2" in error.details()
    assert "made no progress" in error.details()
    group.await_epoch_after(epoch)
    assert victim not in group.worker_pids()
    assert_serves(group)


def test_a_long_computation_is_no_fault():
    # Rates this wrong make a whole request one slice, which outlasts both time limits.
    limits = ["--heartbeat-timeout=2", "--progress-timeout=2", "--hardware=h100-nvlink"]
    with serve(2, *limits, "--threads=1", "--backend=cpu") as server:
        shape, seconds, tokens = ["--heads=1", "--strategies=ring", "--repeats=1"], 0, 16384
        while seconds < 4:
            target = ["--server", server.address, "--retries=0", f"--tokens={tokens}"]
            seconds = run_json("bench", *shape, *target)[0]["summary"]["phases"]["compute"]
            tokens = tokens * 3 // 2
        assert server.status()["epoch"] == 1
