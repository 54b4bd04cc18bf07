"""What goes wrong with direct shards, several producers and shared memory."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import signal
from collections import defaultdict

import numpy as np
import pytest

import ringfold
from ringfold import Share, _links, _rings, _shards
from tests.support.certificates import Authority
from tests.support.service import serve, wait_for

X = np.ones((1, 8, 2, 16), np.float32)
LARGE = np.broadcast_to(np.float32(1), (2**15, 2, 128))  # More than a stream buffers.


def await_idle(client):
    def is_idle(status):
        return not status.running_requests and not any(x.reserved_bytes for x in status.workers)

    wait_for(lambda: is_idle(client.status()), 30)


def test_a_server_without_shards_or_shared_memory():
    flags = ["--shard-listen=off", "--shared-memory=off"]
    with ringfold.local(1, backend="cpu", path="direct", flags=flags) as client:
        assert client.attention(LARGE[:1], LARGE, LARGE, path="auto").path == "routed"
        assert not client.status().direct
        assert client.attention(X, X, X).path == "routed"
        with client.context(kv_heads=2, head_dim=16, dtype="float32") as context:
            assert (context.extend(X[0], X[0], X[0]).path, context.length) == ("routed", 8)
        with pytest.raises(ringfold.FailedPreconditionError, match="shard"):
            client.attention(X, X, X, share=Share("test", 0, 1))
        for call in lambda: client.attention(X, X, X, path="shared"), lambda: client.region(1):
            with pytest.raises(ringfold.FailedPreconditionError, match="shared memory is off"):
                call()


def test_a_worker_that_is_out_of_reach(server, relay, closed_port):
    placements = []

    def hide(name, reply, _):
        if name in ("AttendMany", "Step") and reply.HasField("placement"):
            reply.placement.workers[1].address = closed_port
            placements.append(name)

    address, _ = relay(server.address, hide)
    with ringfold.Client(address, path="direct", retries=0) as client:
        for _ in range(2):
            result = client.attention(X, X, X, strategy="ring")
            assert (result.path, placements) == ("routed", ["AttendMany"])
            np.testing.assert_allclose(result.out, 1, rtol=1e-6)
        with pytest.raises(ringfold.UnavailableError, match=closed_port):
            client.attention(X, X, X, strategy="ring", share=Share("test", 0, 1))
    with (
        ringfold.Client(address, path="direct", retries=0) as client,
        client.context(kv_heads=2, head_dim=16, dtype="float32", page_tokens=1) as context,
    ):
        assert context.extend(X[0], X[0], X[0]).path == "routed"
        assert (placements[-1], client.contexts()[0].length) == ("Step", 8)
        await_idle(client)


def test_channels_to_the_ports_of_past_epochs_are_closed(monkeypatch):
    monkeypatch.setattr(_links, "_STALE_SECONDS", 0)
    with ringfold.local(2, backend="cpu", path="direct") as client:
        for _ in range(3):
            # The second worker's channel opens while the first's is in use.
            assert client.attention(X, X, X, strategy="ring").path == "direct"
            assert len(client._connection.links._channels) == 3
            status = client.status()
            os.kill(status.workers[0].pid, signal.SIGKILL)
            wait_for(lambda status=status: client.status().epoch > status.epoch, 30)
            gc.collect()


@pytest.mark.parametrize("ticket", ["wrong", "spent"])
def test_a_ticket_is_good_for_its_one_request(server, relay, monkeypatch, ticket):
    monkeypatch.setattr(_shards, "_VERDICT_SECONDS", 0)
    tickets = []

    def swap(name, reply, _):
        if name == "AttendMany" and reply.HasField("placement"):
            tickets.append(reply.placement.ticket)
            if len(tickets) == 2:
                reply.placement.ticket = tickets[0] if ticket == "spent" else tickets[1][::-1]

    with ringfold.Client(relay(server.address, swap)[0], path="direct") as client:
        assert client.attention(X, X, X).path == "direct"
        await_idle(client)
        with pytest.raises(ringfold.PermissionDeniedError, match="ticket"):
            client.attention(X, X, X)
        await_idle(client)


def test_the_workers_have_the_servers_tls(tmp_path, monkeypatch):
    authority = Authority(tmp_path, "ours")
    (cert, key), (own_cert, own_key) = authority.issue("server"), authority.issue("client")
    flags = [f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-client-ca={authority.cert}"]
    tls = ringfold.Tls(ca=authority.cert, cert=own_cert, key=own_key)
    with serve(2, "--backend=cpu", *flags) as server:
        with ringfold.Client(server.address, tls=tls) as client:
            assert client.attention(X, X, X, path="direct").path == "direct"
        for lacking in None, ringfold.Tls(ca=authority.cert):
            with ringfold.Client(server.address, tls=tls, retries=0) as client:
                client.status()
                settings = defaultdict(lambda x=lacking: x, {server.address: tls})  # By address.
                monkeypatch.setattr(client._connection.links, "tls_of", settings.__getitem__)
                with pytest.raises(ringfold.UnavailableError):
                    client.attention(X, X, X, share=Share("test", 0, 1))


def test_a_missing_producer_times_out():
    with ringfold.local(2, backend="cpu", flags=["--stall-timeout=1"]) as client:
        for present in 0, 1:
            with pytest.raises(ringfold.DeadlineExceededError, match=f"producer.* {1 - present}"):
                client.attention(X, X, X, share=Share(f"test {present}", present, 2))
            await_idle(client)


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ((10, 16), {}, r"\b8\b.*\b(9|10)\b"),
        ((6, 16), {}, r"\b6\b"),
        ((8, 16), {"causal": True}, "header"),
    ],
    ids=["missing", "overlapping", "other options"],
)
def test_producers_that_do_not_fit_together(client, second, options, message):
    def produce(i, first, end, **options):
        x = np.ones((end - first, 2, 16), np.float32)
        share = Share("test", i, 2, tokens=16, ranges=[(first, end)])
        client.attention(x, x, x, share=share, strategy="ring", **options)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        calls = threads.submit(produce, 0, 0, 8), threads.submit(produce, 1, *second, **options)
        for call in calls:
            with pytest.raises(ringfold.InvalidArgumentError, match=message):
                call.result()
    await_idle(client)


def loosen(path):
    os.chmod(path, 0o644)


def rekey(path):
    with open(path, "r+b") as file:
        file.write(bytes(32))


def shrink(path):
    os.truncate(path, 4096)


@pytest.mark.parametrize("spoil", [loosen, rekey, shrink, os.unlink])
def test_a_file_that_cannot_be_used(client, without_lending, spoil):
    epoch = client.status().epoch
    with client.region(2**20) as region:
        x = region.empty((1024, 2, 128), "float32")
        x[:] = 1
        assert client.attention(x[:1], x, x, path="shared").out.all()
        spoil(region.path)
        with pytest.raises(ringfold.FailedPreconditionError, match="region"):
            client.attention(LARGE[:1], x, x, path="shared")
    assert client.status().epoch == epoch
    await_idle(client)


def test_a_file_that_shrinks_during_the_call(client, without_lending):
    epoch = client.status().epoch
    with client.region(2**23) as region:
        x = region.empty((2**13, 2, 128), "float32")
        with pytest.raises(ringfold.FailedPreconditionError, match="region"):
            client.attention(LARGE, x, x, path="shared", progress=lambda *_: shrink(region.path))
    assert client.status().epoch == epoch
    await_idle(client)


def test_a_folder_that_the_client_does_not_see(server, relay, tmp_path, without_lending):
    def move(name, reply, _):
        reply.shared_memory = str(tmp_path / "elsewhere")

    with (
        ringfold.Client(relay(server.address, move)[0]) as client,
        pytest.raises(ringfold.FailedPreconditionError, match=r"server's host.*elsewhere"),
    ):
        client.attention(X, X, X, path="shared")


# A path, and a phase that it reports. The requests last long enough to be caught in it.
MOMENTS = [
    ("direct", "upload"),
    ("direct", "compute"),
    ("direct", "download"),
    ("shared", "upload"),
    ("shared", "compute"),
    ("shared", "download"),
]
WINDOWS = {"upload": (3, 0), "compute": (1500, 0), "download": (3, 0)}


@pytest.fixture(scope="module")
def private():
    flags = ["--heartbeat-timeout=2"]
    with ringfold.local(2, backend="cpu", flags=flags) as client:
        yield client


@pytest.mark.parametrize(("path", "phase"), MOMENTS)
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_call_rides_out_a_workers_fault(private, monkeypatch, path, phase, fault):
    monkeypatch.setattr(_rings, "SLOT_BYTES", 2**21)  # Or the ring could hold the whole result.
    before = private.status()
    victims = [before.workers[1].pid]

    def strike(now, fraction):
        if now == phase and victims:
            os.kill(victims.pop(), fault)

    options = {"window": WINDOWS[phase], "strategy": "ring", "path": path, "progress": strike}
    with ringfold.Client(private.address, token=private.token, timeout=120) as client:
        out, _ = client.attention(LARGE, LARGE, LARGE, **options)
    np.testing.assert_allclose(out, 1, rtol=1e-5)
    assert private.status().epoch > before.epoch
    await_idle(private)


def test_producers_ride_out_a_workers_death_in_a_backward_pass(private):
    before, half = private.status(), LARGE[: 2**13]
    victims, lse = [before.workers[0].pid], np.full((2, len(half)), np.sqrt(128), np.float32)

    def strike(*_):
        if victims:
            os.kill(victims.pop(), signal.SIGKILL)

    def produce(i):
        options = {"share": Share("test", i, 2), "progress": strike if i else None, "timeout": 120}
        return private.backward(half, half, half, half, lse, half, window=(0, 0), **options).dv

    with concurrent.futures.ThreadPoolExecutor() as threads:
        np.testing.assert_allclose(list(threads.map(produce, range(2))), 1, rtol=1e-5)
    assert private.status().epoch > before.epoch
    await_idle(private)


@pytest.mark.parametrize(("path", "phase"), MOMENTS)
def test_a_cancelled_call_frees_everything(client, server, path, phase):
    epoch = client.status().epoch

    async def main():
        def cancel(now, fraction):
            if now == phase:
                task.cancel()

        async with ringfold.AsyncClient(server.address, path=path) as twin:
            call = twin.attention(LARGE, LARGE, LARGE, window=WINDOWS[phase], progress=cancel)
            task = asyncio.create_task(call)
            with contextlib.suppress(asyncio.CancelledError):
                await task
            assert task.cancelled()
            await_idle(client)

    asyncio.run(main())
    assert client.status().epoch == epoch
