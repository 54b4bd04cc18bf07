"""Nothing in a context is lost, or doubled, silently."""

import asyncio
import concurrent.futures
import os
import signal
import subprocess
import sys
import threading

import grpc
import numpy as np
import pytest

import ringfold
from tests.support.service import serve, wait_for

SPEC = {"kv_heads": 1, "head_dim": 128, "dtype": "float32"}
Q = np.zeros((1, 1, 128), np.float32)


def filled(value, count):
    """A k and a v. For Q, out is the mean of the values, and lse the log of their count."""
    return [np.broadcast_to(np.float32(value), (count, 1, 128))] * 2


def assert_holds(context, count, mean):
    out, lse = context.attend(Q)
    assert (context.length, round(np.exp(lse.item()))) == (count, count)
    np.testing.assert_allclose(out, mean, rtol=1e-5)


def test_full_memory_refuses_an_append_and_evicts_nothing():
    with ringfold.local(2, backend="cpu", flags=["--memory-limit=32M"]) as client:
        first, second = client.context(**SPEC), client.context(**SPEC)
        first.append(*filled(1, 30 * 1024))
        second.append(*filled(2, 5))
        with pytest.raises(ringfold.ResourceExhaustedError, match="iB"):
            second.append(*filled(9, 30 * 1024))
        assert_holds(first, 30 * 1024, 1)
        assert_holds(second, 5, 2)
        first.drop()
        second.append(*filled(2, 30 * 1024))
        assert_holds(second, 30 * 1024 + 5, 2)


def test_an_idle_context_expires(client):
    with client.context(**SPEC) as lasting:
        brief = client.context(**SPEC, ttl_seconds=1)
        brief.append(*filled(1, 3))
        wait_for(lambda: [info.id for info in client.contexts()] == [lasting.id])
    with pytest.raises(ringfold.NotFoundError, match="expired"):
        brief.attend(Q)
    wait_for(lambda: not any(worker.context_bytes for worker in client.status().workers))


def test_a_dropped_context(client):
    with client.context(**SPEC) as context:
        context.drop()
    for call in lambda: context.attend(Q), context.fork, lambda: context.truncate(0):
        with pytest.raises(ringfold.NotFoundError):
            call()


@pytest.mark.parametrize("victims", [[1], [0, 1]])
@pytest.mark.parametrize("during_a_step", [False, True])
def test_pages_outlive_their_workers(during_a_step, victims):
    with ringfold.local(2, backend="cpu") as client:
        context, before = client.context(**SPEC), client.status()
        context.append(*filled(1, 5000))
        fork, pids = context.fork(4000), [before.workers[rank].pid for rank in victims]

        def kill(*_):
            while pids:
                os.kill(pids.pop(), signal.SIGKILL)

        if not during_a_step:
            kill()
        context.extend(Q, *filled(1, 2**15), progress=kill)
        assert client.status().epoch > before.epoch
        assert_holds(context, 5000 + 2**15, 1)
        assert_holds(fork, 4000, 1)
        held = sum(worker.context_bytes for worker in client.status().workers)
        assert [held] == [x.bytes for x in client.contexts() if x.id == context.id]
        context.drop()
        fork.drop()
        assert not any(worker.context_bytes for worker in client.status().workers)


def test_a_draining_server_serves_its_contexts_until_they_are_dropped():
    with (
        serve(2, "--backend=cpu", "--drain-timeout=100") as server,
        ringfold.Client(server.address) as client,
    ):
        context = client.context(**SPEC)
        context.append(*filled(1, 4))
        server.process.terminate()
        wait_for(lambda: client.status().state == "draining")
        with pytest.raises(ringfold.UnavailableError, match="draining"):
            client.context(**SPEC, retries=0)
        os.kill(server.worker_pids()[0], signal.SIGKILL)
        context.append(*filled(1, 3))
        assert_holds(context, 7, 1)
        context.drop()
        assert server.process.wait(60) == 0
        assert "contexts lost" not in server.log.read_text()


def test_a_drain_that_runs_out_logs_what_it_loses():
    with (
        serve(1, "--backend=cpu", "--drain-timeout=0.2") as server,
        ringfold.Client(server.address) as client,
    ):
        client.context(**SPEC)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "contexts lost, since the server is stopping" in server.log.read_text()


def test_another_replica(client, servers):
    with client.context(**SPEC) as context, ringfold.Client(servers(1).address) as other:
        assert context.info.replica_address == ""
        with pytest.raises(ringfold.FailedPreconditionError, match="another replica"):
            other.open_context(context.info).attend(Q)


def test_calls_go_to_the_advertised_replica(relay, closed_port):
    with serve(1, "--backend=cpu", "--advertise=127.0.0.1") as server:
        balancer, log = relay(server.address)
        with ringfold.Client(balancer) as client, client.context(**SPEC) as context:
            assert context.info.replica_address == server.address
            context.append(*filled(1, 4))
            with context.fork() as fork:
                fork.truncate(3)
                assert_holds(fork, 3, 1)
        assert [name for name, *_ in log] == ["CreateContext"]

        def hide(name, reply, _):
            if name == "CreateContext":
                reply.context.replica_address = closed_port

        tunnel, _ = relay(server.address, hide)
        with ringfold.Client(tunnel, retries=0) as client, client.context(**SPEC) as context:
            context.append(*filled(1, 4))
            assert_holds(context, 4, 1)


def test_another_token(tmp_path):
    (tmp_path / "tokens").write_text("first\nsecond\n")
    with (
        serve(1, "--backend=cpu", f"--token-file={tmp_path / 'tokens'}") as server,
        ringfold.Client(server.address, token="first") as owner,
        ringfold.Client(server.address, token="second") as other,
    ):
        context = owner.context(**SPEC)
        context.append(*filled(1, 4))
        theirs = other.open_context(context.info)
        for call in lambda: theirs.attend(Q), theirs.fork, lambda: theirs.truncate(0):
            with pytest.raises(ringfold.NotFoundError):
                call()
        theirs.drop()
        assert (len(other.contexts()), len(owner.contexts())) == (0, 1)
        assert_holds(context, 4, 1)


def test_a_stale_handle_changes_nothing(client):
    with client.context(**SPEC) as context, client.context(**SPEC) as bystander:
        stale = client.open_context(context.info)
        context.append(*filled(1, 4))
        with pytest.raises(ringfold.AbortedError, match="4"):
            client.step([bystander, stale], None, *filled(9, 8))
        with pytest.raises(ringfold.AbortedError):
            stale.attend(Q)
        assert_holds(context, 4, 1)
        assert sorted(info.length for info in client.contexts()) == [0, 4]


def test_a_handle_notices_other_tokens_of_the_same_length(client):
    with client.context(**SPEC) as context:
        context.append(*filled(1, 10))
        stale = client.open_context(context.info)
        context.truncate(5)
        context.append(*filled(3, 5))
        for call in lambda: stale.attend(Q), stale.fork, lambda: stale.truncate(6):
            with pytest.raises(ringfold.AbortedError, match="truncated by another"):
                call()
        assert_holds(context, 10, 2)
        with stale.fork(5) as prefix:
            assert_holds(prefix, 5, 1)


def test_handles_that_make_the_same_truncation_still_agree(client):
    with client.context(**SPEC) as context:
        context.append(*filled(1, 10))
        handles = [context, *(client.open_context(context.info) for _ in range(2))]
        for handle in handles:
            handle.truncate(4)
        for handle in handles:
            assert_holds(handle, 4, 1)


@pytest.mark.parametrize("ending", ["UNAVAILABLE", "OK"])
def test_a_step_whose_reply_is_lost_is_not_doubled(server, relay, ending):
    """OK is how a server ends an idle stream, so that needs no retry."""
    applied = []

    def lose(name, reply, context):
        if name == "Step" and reply.HasField("summary"):
            applied.append(reply)
            if len(applied) == 2:
                return ending == "OK" or context.abort(grpc.StatusCode[ending], "lost")

    address, _ = relay(server.address, lose)
    with ringfold.Client(address) as client, client.context(**SPEC) as context:
        context.append(*filled(1, 3))
        assert context.extend(Q, *filled(5, 1), retries=int(ending != "OK")).out.max() == 2
        assert len(applied) == 3
        assert_holds(context, 4, 2)


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_step_that_was_applied_after_its_timeout_is_taken_back(server, relay, overtaken):
    released = threading.Event()

    def delay(name, reply, context):
        if name == "Step" and not released.is_set():
            released.wait(60)

    address, _ = relay(server.address, delay)
    with ringfold.Client(address) as client, client.context(**SPEC) as context:
        with pytest.raises(ringfold.DeadlineExceededError):
            context.append(*filled(9, 3), timeout=1)
        released.set()
        wait_for(lambda: client.contexts()[0].length == 3)
        other = client.open_context(client.contexts()[0])
        if overtaken:
            other.append(*filled(9, 1))
        winner, loser = (other, context) if overtaken else (context, other)
        winner.append(*filled(9 if overtaken else 1, 3))
        with pytest.raises(ringfold.AbortedError):
            loser.append(*filled(5, 3))
        assert_holds(winner, *((7, 9) if overtaken else (3, 1)))


@pytest.mark.parametrize("first", [0, 1])
def test_producers_take_back_a_step_that_was_applied_after_its_timeout(server, relay, first):
    released = threading.Event()

    def delay(name, reply, context):
        if name == "Step" and reply.HasField("summary"):
            released.wait(60)

    def append(producer, value, **options):
        share = ringfold.Share(f"value {value}", producer, 2)
        return threads.submit(handles[producer].append, *filled(value, 3), share=share, **options)

    address, _ = relay(server.address, delay)
    with (
        ringfold.Client(address, timeout=60) as client,
        client.context(**SPEC) as context,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        handles = [context, client.open_context(context.info)]
        for call in [append(producer, 9, timeout=3) for producer in (0, 1)]:
            assert isinstance(call.exception(), ringfold.DeadlineExceededError)
        released.set()
        wait_for(lambda: client.contexts()[0].length == 6)
        early = append(first, 1)
        wait_for(lambda: early.done() or client.contexts()[0].length == 0)
        append(1 - first, 1).result()
        early.result()
        for handle in handles:
            assert_holds(handle, 6, 1)


@pytest.mark.parametrize("path", ["routed", "direct", "shared"])
def test_a_cancelled_append_leaves_nothing(client, server, path):
    async def append(info):
        def progress(phase, fraction):
            if phase == "upload" and fraction > 0.5:
                task.cancel()

        async with ringfold.AsyncClient(server.address, path=path) as twin:
            call = twin.open_context(info).extend(Q, *filled(9, 2**16), progress=progress)
            task = asyncio.create_task(call)
            with pytest.raises(asyncio.CancelledError):
                await task

    def held():
        return sum(x.context_bytes + x.reserved_bytes for x in client.status().workers)

    with client.context(**SPEC) as context:
        context.append(*filled(1, 5))
        asyncio.run(append(context.info))
        assert_holds(context, 5, 1)
        wait_for(lambda: held() == client.contexts()[0].bytes)


def test_an_idle_stream_does_not_keep_a_server_from_stopping():
    with (
        serve(1, "--backend=cpu", "--drain-timeout=600") as server,
        ringfold.Client(server.address, retries=0) as client,
    ):
        with client.context(**SPEC) as context:
            context.append(*filled(1, 5))
        server.process.terminate()
        assert server.process.wait(30) == 0
        with pytest.raises(ringfold.UnavailableError):
            client.status()


IDLE_STREAMS = """
import os, sys, threading, time, numpy, ringfold
x = numpy.ones((1, 1, 4), "float32")
def step():
    client = ringfold.Client(sys.argv[1])
    with client.context(kv_heads=1, head_dim=4, dtype="float32") as context:
        context.extend(x, x, x)
    return client
step()
while threading.active_count() > 1:
    time.sleep(0.01)
kept = step()
os.waitpid(os.fork() or os._exit(0), 0)
print(kept.status().state)
"""


def test_idle_streams_end_with_their_client_and_hold_up_no_fork_or_exit(server):
    command = [sys.executable, "-c", IDLE_STREAMS, server.address]
    assert subprocess.check_output(command, text=True, timeout=60) == "ready\n"
