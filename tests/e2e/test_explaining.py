"""Why a call is slow: its phases, the live list, and its trace."""

import concurrent.futures
import contextlib
import json
import queue
import subprocess

import grpc
import pytest
from helpers import FIXED, compute_seconds, long_call, qkv
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_service

from tests.support.service import (
    ANY_PORTS,
    PROGRAM,
    free_ports,
    run,
    run_json,
    serve,
    start,
    wait_for,
)
from tests.support.wire import SERVICE, open_channel, pb, request, result_of, start_stream

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PHASES = {"plan", "queue", "upload", "turn", "compute", "download"}


def test_waiting_behind_a_long_call_is_not_compute(save, tmp_path):
    with serve(2, *FIXED, "--log-format=json", "--slow-step=0.001") as server, long_call(server):
        target = [f"--server={server.address}"]
        summary = run_json("attend", save(qkv()), "-o", tmp_path / "out", *target)
        phases = summary["phases"]
        assert set(phases) == PHASES
        assert phases["turn"] + phases["upload"] > phases["compute"] > 0
        assert phases["turn"] > 0
        total = server.metrics()['ringfold_phase_duration_seconds_sum{phase="turn"}']
        assert total == pytest.approx(phases["turn"])

        step = ["--context", "--tokens=1", "--kv-tokens=64", "--repeats=1", "--label=decoder"]
        run_json("bench", *step, *target)
        lines = map(json.loads, server.log.read_text().splitlines())
        slow = [line for line in lines if "slow step" in line.values()]
        assert {line["label"] for line in slow} == {"decoder"}
        assert max(line["turn_seconds"] for line in slow) > 0


def test_a_caller_sees_and_ends_its_own_calls_and_an_operator_all(tmp_path):
    for name in "ada", "bob", "operator":
        (tmp_path / name).write_text(name * 8)
    (tmp_path / "callers").write_text(f"{'ada' * 8}\n{'bob' * 8}\n")
    files = [f"--token-file={tmp_path}/callers", f"--operator-token-file={tmp_path}/operator"]
    label = 'x\x1b[2J\n"é'
    with serve(2, *FIXED, *files) as server, contextlib.ExitStack() as stack:

        def by(name):
            return [f"--server={server.address}", f"--token-file={tmp_path / name}"]

        def seen_by(name):
            return {call["label"]: call for call in run_json("status", *by(name))["calls"]}

        job = [PROGRAM, "bench", "--tokens=1M", "--heads=1", "--head-dim=16", "--strategies=zigzag"]
        ada = stack.enter_context(start(*job, f"--label={label}", *by("ada")))
        wait_for(lambda: compute_seconds(server) > 0)
        bob = stack.enter_context(start(*job, "--label=b", *by("bob")))
        wait_for(lambda: seen_by("bob").get("b", {}).get("phase") in ("turn", "compute"))
        calls = seen_by("operator")
        assert (list(calls), list(seen_by("ada"))) == ([label, "b"], [label])
        assert (calls["b"]["method"], calls["b"]["bytes"]) == ("attend", 3 * 2**20 * 16 * 2)
        assert calls[label]["age_seconds"] > calls["b"]["age_seconds"] > 0
        table = run("status", *by("operator")).stdout
        assert all(word in table for word in (calls["b"]["id"], "contexts", r"x\x1b[2J\n"))

        refused = run("cancel", calls[label]["id"], *by("bob"))
        assert (refused.returncode, len(seen_by("operator"))) == (1, 2)
        assert "has no call" in refused.stderr
        for name, caller, call in ("ada", ada, calls[label]), ("operator", bob, calls["b"]):
            assert run("cancel", call["id"], *by(name)).returncode == 0
            assert caller.process.wait(60) == 1
            assert "cancelled by its id" in caller.log.read_text()
        assert not seen_by("operator")


def test_a_call_that_waits_for_its_tensors_can_be_followed_and_ended(server):
    outbox = queue.SimpleQueue()
    follow = [PROGRAM, "status", "-f", "--interval=0.05", "--json", f"--server={server.address}"]
    with start(*follow) as follower, open_channel(server.address) as channel:
        statuses = map(json.loads, follower.process.stdout)
        assert next(statuses)["calls"] == []
        outbox.put(next(request(qkv(3000, dim=64))))
        call = start_stream(channel, iter(outbox.get, None))
        listed = next(x for s in statuses for x in s["calls"] if x["phase"] == "upload")
        assert run("cancel", listed["id"], f"--server={server.address}").returncode == 0
        with pytest.raises(grpc.RpcError, match="cancelled by its id"):
            result_of(call)
        outbox.put(None)


def test_a_long_label_is_refused(refuse, save):
    assert "the label has 257 bytes" in refuse("attend", save(qkv()), f"--label={'x' * 257}")


@pytest.fixture
def collector(monkeypatch):
    """An OTLP receiver, which servers that the test starts are told of. Gives its requests."""
    received = []

    class Receiver(otlp_service.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return otlp.ExportTraceServiceResponse()

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads)
        otlp_service.add_TraceServiceServicer_to_server(Receiver(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
        yield received
        server.stop(0).wait()


def spans_in(requests):
    resources = (resource for request in requests for resource in request.resource_spans)
    return [
        span for resource in resources for scope in resource.scope_spans for span in scope.spans
    ]


def attributes(owner):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in owner.attributes}


@contextlib.contextmanager
def until_it_stops(*flags):
    """A server, which has sent all its spans by the end of the block."""
    with serve(2, *FIXED, *flags) as server:
        yield server
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_the_callers_trace_goes_on_through_the_phases_and_the_ranks(
    collector, monkeypatch, save, tmp_path
):
    monkeypatch.setenv("TRACEPARENT", f"00-{TRACE}-{PARENT}-01")
    tensors = qkv(300)
    with until_it_stops() as server:
        flags = ["--strategy=ring", "--label=mine", f"--server={server.address}"]
        summary = run_json("attend", save(tensors), "-o", tmp_path / "out", *flags)
    root, *others = spans = spans_in(collector)
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert (root.name, root.parent_span_id.hex()) == ("ringfold attend", PARENT)
    assert attributes(root)["ringfold.request"] == summary["request_id"]
    assert attributes(root)["ringfold.label"] == "mine"
    assert attributes(collector[0].resource_spans[0].resource)["service.name"] == "ringfold"

    phases = {span.name: span for span in others if span.parent_span_id == root.span_id}
    seconds = {x: (y.end_time_unix_nano - y.start_time_unix_nano) / 1e9 for x, y in phases.items()}
    assert seconds == pytest.approx(summary["phases"], abs=1e-6)
    ranks = [attributes(x) for x in others if x.parent_span_id == phases["compute"].span_id]
    assert [(x["ringfold.rank"], x["ringfold.sent_bytes"]) for x in ranks] == [
        (rank, usage["sent_bytes"]) for rank, usage in enumerate(summary["ranks"])
    ]
    for span in others:
        assert root.start_time_unix_nano <= span.start_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano + 10
    wire = b"".join(request.SerializeToString() for request in collector)
    assert len(wire) < 3000
    assert not any(x.tobytes()[:8] in wire for x in tensors.values())


def test_metadata_names_the_parent_too_and_decides_the_sampling(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "attention")
    with until_it_stops() as server, open_channel(server.address) as channel:
        call = channel.unary_unary(f"/{SERVICE}/Attend", pb.AttendRequest.SerializeToString)
        for parent in f"00-{TRACE}-{PARENT}-01", f"00-{TRACE}-{PARENT}-00", "nonsense":
            with pytest.raises(grpc.RpcError):
                call(pb.AttendRequest(), metadata=[("traceparent", parent), ("tracestate", "a=b")])
    (span,) = spans_in(collector)
    assert (span.trace_id.hex(), span.trace_state) == (TRACE, "a=b")
    assert span.status.message == "INVALID_ARGUMENT"
    assert attributes(collector[0].resource_spans[0].resource)["service.name"] == "attention"


@pytest.mark.parametrize("switch", ["OTEL_SDK_DISABLED=TRUE", "OTEL_TRACES_EXPORTER=none"])
def test_traces_can_be_switched_off(collector, monkeypatch, call, save, switch):
    monkeypatch.setenv(*switch.split("="))
    with until_it_stops() as server:
        call("attend", save(qkv()), on=server)
    assert not collector


def test_a_collector_that_is_gone_harms_no_call(monkeypatch, call, save):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10ms")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1s")
    with until_it_stops() as server:
        call("attend", save(qkv()), on=server)
        wait_for(lambda: "traces are being lost" in server.log.read_text())
        call("attend", save(qkv()), on=server)


@pytest.mark.parametrize(
    "setting",
    [
        "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
        "OTEL_TRACES_EXPORTER=zipkin",
        "OTEL_TRACES_SAMPLER=xray",
        "OTEL_TRACES_SAMPLER_ARG=2",
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(collector, monkeypatch, setting):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv(*setting.split("="))
    command = [PROGRAM, "serve", *FIXED, *ANY_PORTS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert setting.split("=")[0] in done.stderr
