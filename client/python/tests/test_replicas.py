"""Clients of several replicas, and many calls at once."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import threading

import grpc
import numpy as np
import pytest
from opentelemetry import trace

import ringfold
from ringfold import _replicas, _schema
from tests.support import reference
from tests.support.service import PROGRAM, free_ports, run, run_json, start, wait_for

RNG = np.random.default_rng(0)
Q, K, V = reference.normal(RNG, (3, 24, 2, 8), "float32")
WANT = reference.attend({"q": Q, "k": K, "v": V}, reference.Options())
SPEC = {"kv_heads": 2, "head_dim": 8, "dtype": "float32"}


class Fleet(contextlib.ExitStack):
    """Replicas on one port of several loopback addresses, which the name `fleet.test` leads to."""

    def __init__(self):
        super().__init__()
        self.port, self.hosts = free_ports(1)[0], []
        self.name = f"dns:///fleet.test:{self.port}"

    def add(self, *flags):
        host = f"127.0.0.{len(self.hosts) + 1}"
        flags = [f"--listen={host}:{self.port}", "--metrics-listen=127.0.0.1:0", *flags]
        flags += ["--backend=cpu", "--hardware=cpu", "--workers=1", "--threads=1"]
        server = self.enter_context(start(PROGRAM, "serve", *flags)).await_ready()
        self.hosts.append(host)
        return server

    def look_up(self, host, *arguments, real=socket.getaddrinfo, **keywords):
        hosts = self.hosts if host == "fleet.test" else [host]
        if not hosts:
            raise socket.gaierror("there is no such name")
        return [entry for x in hosts for entry in real(x, *arguments, **keywords)]


@pytest.fixture
def fleet(monkeypatch):
    with Fleet() as fleet:
        monkeypatch.setattr(socket, "getaddrinfo", fleet.look_up)
        monkeypatch.setattr(_replicas, "_LOOKUP_SECONDS", 0.1)
        yield fleet


def served(server):
    return server.metrics()['ringfold_requests_total{code="OK",method="attend"}']


def check(result):
    WANT.check(result.out, result.lse.T)


def blocking_load(address, is_done):
    def work():
        while not is_done.is_set():
            check(client.attention(Q, K, V))

    with ringfold.Client(address) as client, concurrent.futures.ThreadPoolExecutor(4) as threads:
        for worker in [threads.submit(work) for _ in range(4)]:
            worker.result()


def asyncio_load(address, is_done):
    async def work(client):
        while not is_done.is_set():
            check(await client.attention(Q, K, V, progress=lambda *_: None))

    async def main():
        async with ringfold.AsyncClient(address) as client:
            await asyncio.gather(*(work(client) for _ in range(4)))

    asyncio.run(main())


@pytest.mark.parametrize("load", [blocking_load, asyncio_load])
def test_no_call_fails_while_a_replica_is_killed_and_another_is_added(fleet, load):
    servers, is_done = [fleet.add() for _ in range(3)], threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(load, fleet.name, is_done)

        def await_calls_on(some):
            goals = [(server, served(server) + 30) for server in some]
            wait_for(lambda: running.done() or all(served(x) >= goal for x, goal in goals))

        try:
            await_calls_on(servers)
            servers.pop(1).process.kill()
            await_calls_on(servers)
            await_calls_on([*servers, fleet.add()])
        finally:
            is_done.set()
        running.result()


def test_the_program_spreads_its_calls_and_leaves_a_dead_replica(fleet):
    servers = [fleet.add() for _ in range(3)]
    addresses = ",".join(server.address for server in servers)
    shape = ["--tokens=64", "--strategies=auto", "--repeats=1500", f"--server={addresses}"]
    with start(PROGRAM, "bench", *shape) as bench:
        wait_for(lambda: min(map(served, servers)) > 5)
        servers[0].process.kill()
        assert bench.process.wait(120) == 0, bench.log.read_text()
    assert min(map(served, servers[1:])) > 500
    shown = run("status", f"--server={addresses}")
    assert (shown.returncode, shown.stdout.count(" is ready")) == (1, 2)
    assert servers[0].address in shown.stderr
    with ringfold.local(1, backend="cpu") as local:
        name = "dns:///localhost:" + local.address.rpartition(":")[2]
        flags = ["--tokens=64", "--strategies=auto", f"--server={name}"]
        with pytest.raises(RuntimeError, match="token"):  # It has found the server.
            run_json("bench", *flags)


def test_the_program_finds_a_replica_that_is_added_and_no_call_fails(fleet, tmp_path):
    names = tmp_path / "hosts"
    with_names = "unshare", "-rm", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names

    def add():
        server = fleet.add()
        with names.open("a") as file:
            print(fleet.hosts[-1], "fleet.test", file=file)
        return server

    def await_calls_on(some):
        goals = [(server, served(server) + 30) for server in some]
        wait_for(lambda: bench.process.poll() or all(served(x) >= goal for x, goal in goals))
        assert bench.process.poll() is None, bench.log.read_text()

    servers = [add() for _ in range(3)]
    if subprocess.run([*with_names, "true"], capture_output=True).returncode != 0:
        pytest.skip("cannot make a mount namespace")
    shape = "--tokens=64", "--strategies=auto", "--repeats=1000000", f"--server={fleet.name}"
    with start(*with_names, PROGRAM, "bench", *shape) as bench:
        await_calls_on(servers)
        servers.pop(1).process.kill()
        await_calls_on(servers)
        await_calls_on([*servers, add()])


def test_a_replica_that_is_stopping_costs_no_retry(fleet):
    servers = [fleet.add() for _ in range(2)]
    with ringfold.Client([server.address for server in servers], retries=0) as client:
        servers[0].process.send_signal(signal.SIGTERM)
        for _ in range(20):
            check(client.attention(Q, K, V))
        assert served(servers[1]) >= 10


def test_contexts_spread_and_each_keeps_to_its_replica(fleet):
    servers = [fleet.add() for _ in range(2)]
    with ringfold.Client(fleet.name) as client:
        contexts = [client.context(**SPEC) for _ in range(4)]
        homes = [context.info.replica_address for context in contexts]
        assert sorted(homes) == sorted(2 * [server.address for server in servers])
        for context in contexts:
            context.append(K, V)
        listed = [client.open_context(info) for info in client.contexts()]
        assert {x.id for x in listed} == {x.id for x in contexts}
        for context in listed:
            check(context.attend(Q))

        with pytest.raises(ringfold.FailedPreconditionError, match="beside="):
            client.step(contexts[:2], Q[:2])
        neighbours = [client.context(**SPEC, beside=contexts[0]) for _ in range(3)]
        client.step(neighbours, Q[:3], K[:3], V[:3])

        next(x for x in servers if x.address == homes[0]).process.kill()
        with pytest.raises(ringfold.DataLossError):
            contexts[0].attend(Q)
        with pytest.raises(ringfold.DataLossError):
            client.context(**SPEC, beside=contexts[0])
        check(contexts[1].attend(Q))


def test_contexts_are_found_after_a_hand_over_that_their_client_never_heard_of(fleet):
    first = fleet.add(f"--hand-over-to=127.0.0.3:{fleet.port}")
    with ringfold.Client(fleet.name) as client:
        context = client.context(**SPEC)
        context.append(K, V)
        *_, successor = fleet.add(), fleet.add()
        first.process.terminate()
        first.process.wait(60)
        info = dataclasses.replace(context.info, successor_address="")
    with ringfold.Client(fleet.name) as client:
        context = client.open_context(info)
        neighbour = client.context(**SPEC, beside=context)
        assert neighbour.info.replica_address == successor.address
        check(context.attend(Q))


def test_producers_meet_on_one_replica(fleet):
    servers = [fleet.add() for _ in range(3)]

    def produce(rank):
        share, own = (
            ringfold.Share("job", rank, 2, order="contiguous"),
            slice(12 * rank, 12 * rank + 12),
        )
        with ringfold.Client(fleet.name, timeout=60) as client:
            return [client.attention(Q[own], K[own], V[own], share=share) for _ in range(40)][-1]

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        first, second = threads.map(produce, range(2))
    WANT.check(np.concatenate([first.out, second.out]), np.concatenate([first.lse.T, second.lse.T]))
    assert min(map(served, servers)) > 0


def test_a_name_that_leads_nowhere_and_bad_addresses(fleet):
    with ringfold.Client(fleet.name, retries=0) as client:
        with pytest.raises(ringfold.UnavailableError, match="errors resolving fleet"):
            client.status()
        fleet.add()
        assert client.status().state == "ready"
    for address in [], ["a:1", 7], "a:1,,b:2", "dns://a:1", "dns:///a":
        with pytest.raises(ringfold.InvalidArgumentError, match="HOST:PORT"):
            ringfold.Client(address)


@pytest.mark.parametrize(
    ("words", "retries", "least", "most"),
    [
        ("the group is forming: 1 of 8 workers have joined", None, 290, 310),
        ("the group is forming: 1 of 8 workers have joined", 2, 0.5, 1),
        ("the server is draining", None, 9, 15),
    ],
)
def test_retries_outlast_a_group_that_forms(fake, pauses, words, retries, least, most):
    def behave(requests, context):
        context.abort(grpc.StatusCode.UNAVAILABLE, words)
        yield

    with (
        ringfold.Client(fake(behave), retries=retries) as client,
        pytest.raises(ringfold.UnavailableError, match=words),
    ):
        client.attention(Q, K, V)
    assert least <= sum(pauses) <= most


def test_a_thousand_calls_are_in_flight_without_threads(fleet):
    server = fleet.add("--heartbeat-timeout=60", "--progress-timeout=60")
    (worker,) = server.worker_pids()

    async def main():
        async with ringfold.AsyncClient(server.address, label="many") as client:
            await client.status()
            before = threading.active_count()
            os.kill(worker, signal.SIGSTOP)
            try:
                streamed = [{}, {"progress": lambda *_: None}]
                calls = [client.attention(Q, K, V, **streamed[i % 2]) for i in range(1000)]
                tasks = list(map(asyncio.create_task, calls))
                async with asyncio.timeout(50):
                    while len(listed := (await client.status()).calls) < 1000:
                        await asyncio.sleep(0.2)
                assert threading.active_count() <= before
                assert {call.label for call in listed} == {"many"}
                await client.cancel(listed[-1].id)
                await asyncio.sleep(0.5)
            finally:
                os.kill(worker, signal.SIGCONT)
            results = await asyncio.gather(*tasks, return_exceptions=True)
            with pytest.raises(ringfold.NotFoundError):
                await client.cancel(listed[-1].id)
            return results

    results = asyncio.run(main())
    assert [type(x) for x in results if isinstance(x, Exception)] == [ringfold.CancelledError]
    for result in results:
        if not isinstance(result, Exception):
            check(result)


def test_a_refusal_during_an_upload_keeps_its_words_under_asyncio(server):
    x = np.zeros((1, 2**15, 4, 64), np.float32)

    async def main():
        async with ringfold.AsyncClient(server.address, path="routed") as client:
            for _ in range(40):
                with pytest.raises(ringfold.InvalidArgumentError, match="softcap"):
                    await client.attention(x, x, x, softcap=-1.0)

    asyncio.run(main())


def test_each_call_of_a_kept_stream_names_the_current_span(server, relay):
    address, log = relay(server.address)
    with ringfold.Client(address) as client, client.context(**SPEC) as context:
        for number in 1, 2:
            parent = trace.SpanContext(7, number, False, trace.TraceFlags(1))
            with trace.use_span(trace.NonRecordingSpan(parent)):
                context.append(K, V, label=f"step {number}")
        context.append(K, V)
    (sent,) = (requests for name, requests, _ in log if name == "Step")
    parse = _schema.Method("Step", "ContextService").request.FromString
    named = [parse(wire).header.options.reporting for wire in sent]
    assert [(x.label, x.traceparent) for x in named] == [
        *((f"step {n}", f"00-{7:032x}-{n:016x}-01") for n in (1, 2)),
        ("", ""),
    ]
