"""Retries, deadlines, cancellation and broken replies."""

import asyncio
import concurrent.futures
import math
import os
import pickle
import random
import signal
import threading

import grpc
import numpy as np
import pytest

import ringfold
from ringfold import _schema
from tests.support.service import serve

Response = _schema.Method("AttendStream").response
Whole = _schema.Method("Attend").response
ONE = np.ones((1, 1, 1), np.float32)
LARGE = np.broadcast_to(ONE, (2**16, 2, 128))  # More than a stream buffers.
unary_and_stream = pytest.mark.parametrize("x", [ONE, LARGE], ids=["unary", "stream"])
each_first_call = pytest.mark.parametrize(
    ("x", "path"),
    [(ONE, "auto"), (LARGE, "routed"), (LARGE, "auto"), (ONE, "direct")],
    ids=["unary", "stream", "status", "kept stream"],
)


def header(*names, dtype=1):
    return Response(header={"tensors": [{"name": x, "dtype": dtype, "shape": [1]} for x in names]})


def chunk(name, offset=0, data=b"\0\0\x80\x3f"):
    return Response(chunk={"tensor": name, "offset": offset, "data": data})


SUMMARY = Response(summary={"request_id": "7"})
GOOD = [header("out", "lse"), chunk("out"), chunk("lse"), SUMMARY]


def serialized(messages):
    return (x if isinstance(x, bytes) else x.SerializeToString() for x in messages)


@pytest.fixture(params=["blocking", "asyncio"])
def attend(request):
    """One call on a new client of each kind."""

    def attend(address, *arguments, settings=None, **keywords):
        async def awaited():
            async with ringfold.AsyncClient(address, **settings or {}) as client:
                return await client.attention(*arguments, **keywords)

        if request.param == "asyncio":
            return asyncio.run(awaited())
        with ringfold.Client(address, **settings or {}) as client:
            return client.attention(*arguments, **keywords)

    return attend


@pytest.fixture
def silent(fake):
    """A server that never answers, and events for a call's start and end there."""
    started, ended = threading.Event(), threading.Event()

    def behave(requests, context):
        if not context.add_callback(ended.set):
            ended.set()
        next(requests, None)
        started.set()
        ended.wait(120)
        yield from ()

    return fake(behave), started, ended


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("INVALID_ARGUMENT", ringfold.InvalidArgumentError),
        ("RESOURCE_EXHAUSTED", ringfold.ResourceExhaustedError),
        ("DEADLINE_EXCEEDED", ringfold.DeadlineExceededError),
        ("UNAUTHENTICATED", ringfold.UnauthenticatedError),
        ("UNIMPLEMENTED", ringfold.UnsupportedError),
        ("CANCELLED", ringfold.CancelledError),
        ("INTERNAL", ringfold.InternalError),
        ("DATA_LOSS", ringfold.DataLossError),
        ("NOT_FOUND", ringfold.NotFoundError),
        ("ABORTED", ringfold.AbortedError),
        ("FAILED_PRECONDITION", ringfold.FailedPreconditionError),
        ("PERMISSION_DENIED", ringfold.PermissionDeniedError),
        ("OUT_OF_RANGE", ringfold.RingfoldError),
    ],
)
@unary_and_stream
def test_other_statuses_are_not_retried(fake, attend, code, kind, x):
    calls = []

    def behave(requests, context):
        calls.append(next(requests))
        context.abort(grpc.StatusCode[code], "because é")

    with pytest.raises(kind) as caught:
        attend(fake(behave), x, x, x, path="routed")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.code, str(error), len(calls)) == (kind, code, "because é", 1)


@pytest.mark.parametrize("path", ["routed", "shared"])
def test_a_refusal_during_the_upload_keeps_its_message(server, attend, path):
    for _ in range(30):
        with pytest.raises(ringfold.InvalidArgumentError, match="the same head size"):
            attend(server.address, ONE, LARGE, LARGE, path=path)


def test_a_retry_starts_afresh(fake, attend, pauses, streamed):
    attempts = []

    def behave(requests, context):
        attempts.append(list(requests))
        if len(attempts) < 3:
            yield from serialized([GOOD[0], chunk("out", data=b"no")])
            context.abort(grpc.StatusCode.UNAVAILABLE, "lost a worker")
        yield from serialized(GOOD)

    assert attend(fake(behave), ONE, ONE, ONE).out == 1
    assert len(attempts[0]) == 4
    assert attempts == [attempts[0]] * 3


@pytest.mark.parametrize(
    ("settings", "keywords", "attempts"),
    [({}, {}, 7), ({"retries": 2}, {}, 3), ({"retries": 2}, {"retries": 0}, 1)],
)
def test_retries_run_out(fake, attend, pauses, settings, keywords, attempts):
    calls, state = [], random.getstate()

    def behave(requests, context):
        calls.append(context)
        context.abort(grpc.StatusCode.UNAVAILABLE, "forming")

    address = fake(behave)
    with pytest.raises(ringfold.UnavailableError, match=f"{address} is unavailable: forming"):
        attend(address, ONE, ONE, ONE, settings=settings, **keywords)
    assert len(calls) == attempts
    assert pauses == pytest.approx([0.25, 0.5, 1, 2, 4, 4][: attempts - 1], rel=0.2)
    assert random.getstate() == state


@unary_and_stream
def test_nobody_listens(attend, closed_port, x):
    with pytest.raises(ringfold.UnavailableError, match="refused"):
        attend(closed_port, x, x, x, timeout=1, retries=10**6)


def test_a_call_rides_out_a_dead_worker():
    x = np.ones((2**14, 1, 128), np.float32)
    with serve(2, "--backend=cpu") as server, ringfold.Client(server.address) as client:
        before = client.status()
        victims = [before.workers[1].pid]

        def kill(phase, fraction):
            if fraction > 0.5 and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        out, _ = client.attention(x, x, x, window=(3, 0), progress=kill)
        assert client.status().epoch > before.epoch
    np.testing.assert_allclose(out, 1, rtol=1e-6)


def test_a_request_that_can_never_fit(client):
    huge = np.broadcast_to(ONE, (2**29, 64, 128))
    with pytest.raises(ringfold.ResourceExhaustedError, match="iB"):
        client.attention(huge[:1], huge, huge)


@pytest.mark.parametrize("limit", [{"timeout": 0.3}, {"settings": {"timeout": 0.3}}])
@each_first_call
def test_deadline(silent, attend, limit, x, path):
    with pytest.raises(ringfold.DeadlineExceededError):
        attend(silent[0], x, x, x, path=path, **limit)


@pytest.mark.parametrize("timeout", [60, 1e12, math.inf])
def test_a_call_can_lift_the_clients_timeout(server, attend, timeout):
    assert attend(server.address, ONE, ONE, ONE, settings={"timeout": 1e-9}, timeout=timeout).out


@each_first_call
def test_closing_cancels_calls(silent, x, path):
    address, started, ended = silent
    with concurrent.futures.ThreadPoolExecutor() as threads:
        with ringfold.Client(address) as client:
            call = threads.submit(client.attention, x, x, x, path=path)
            assert started.wait(60)
        with pytest.raises(ringfold.CancelledError, match="closed during the call"):
            call.result(60)
    assert ended.wait(60)
    client.close()
    with pytest.raises(ringfold.CancelledError, match="is closed"):
        client.status()


def test_closing_just_before_a_call_starts(server, monkeypatch):
    client = ringfold.Client(server.address)
    unary = client._connection.links.unary
    monkeypatch.setattr(
        client._connection.links, "unary", lambda *x: (unary(*x), client.close())[0]
    )
    with pytest.raises(ringfold.CancelledError, match="closed during the call"):
        client.status()


@each_first_call
def test_cancelling_a_task_cancels_its_call(silent, x, path):
    address, started, ended = silent

    async def main():
        async with ringfold.AsyncClient(address) as client:
            task = asyncio.create_task(client.attention(x, x, x, path=path))
            assert await asyncio.to_thread(started.wait, 60)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert ended.wait(60)

    asyncio.run(main())


@each_first_call
def test_ctrl_c_cancels_the_call(silent, ctrl_c, x, path):
    address, started, ended = silent

    def interrupt():
        if started.wait(60):
            ctrl_c()

    threading.Thread(target=interrupt).start()
    with ringfold.Client(address) as client:
        with pytest.raises(KeyboardInterrupt):
            client.attention(x, x, x, path=path)
        assert ended.wait(60)


@pytest.mark.parametrize("phase", ["upload", "download"])
def test_a_callbacks_exception_reaches_the_caller(server, attend, phase):
    def progress(now, fraction):
        if now == phase:
            raise KeyError(now)

    with pytest.raises(KeyError, match=phase):
        attend(server.address, ONE, ONE, ONE, progress=progress)


def test_use_after_a_fork_is_refused(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", os.getppid)
        with pytest.raises(ringfold.UnsupportedError, match="after a fork"):
            client.status()


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([], "incomplete"),
        (GOOD[:3], "incomplete"),
        ([*GOOD[:2], SUMMARY], "incomplete"),
        ([SUMMARY], "does not announce"),
        (GOOD[1:], "not expected"),
        ([*GOOD[:2], *GOOD[1:]], "not expected"),
        ([GOOD[0], chunk("out", offset=2, data=b"ab")], "not expected"),
        ([GOOD[0], chunk("out", data=b"12345")], "not expected"),
        ([header("out", "lse", dtype=99)], "unknown type"),
        ([b"\x12\xff"], "cannot be parsed"),
        ([b"\x12\x05a"], "cannot be parsed"),
    ],
)
def test_wrong_replies(fake, streamed, replies, message):
    with (
        ringfold.Client(fake(lambda *_: serialized(replies))) as client,
        pytest.raises(ringfold.InternalError, match=message),
    ):
        client.attention(ONE, ONE, ONE)


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([], "missing"),
        ([Whole()], "unknown type"),
        ([Whole(out={"name": "out", "dtype": 1, "shape": [2], "data": bytes(4)})], "out has 4"),
        ([b"\x12\xff"], "cannot be parsed"),
    ],
)
def test_wrong_unary_replies(fake, attend, replies, message):
    with pytest.raises(ringfold.InternalError, match=message):
        attend(fake(lambda *_: serialized(replies)), ONE, ONE, ONE)


def test_unknown_messages_and_split_elements(fake, attend, streamed):
    halves = chunk("out", 0, b"\0\0\x80"), chunk("out", 3, b"\x3f")
    replies = [b"\x7a\x02hi", GOOD[0], *halves, *GOOD[2:]]
    result = attend(fake(lambda *_: serialized(replies)), ONE, ONE, ONE)
    assert (*result, result.summary.request_id) == (1, 1, "7")


def test_the_servers_progress_is_asked_for_and_passed_on(fake, attend):
    def behave(requests, context):
        first = _schema.Method("AttendStream").request.FromString(next(requests))
        if first.header.options.reporting.progress:
            yield Response(progress={"fraction": 0.25}).SerializeToString()
        yield from serialized(GOOD)

    reports = []
    attend(fake(behave), ONE, ONE, ONE, progress=lambda *report: reports.append(report))
    assert ("compute", 0.25) in reports


@pytest.mark.parametrize("address", ["host", "http://host:1", "host:0", "host:65536", "::1:2", 5])
def test_bad_addresses(address):
    with pytest.raises(ringfold.InvalidArgumentError, match="expected HOST:PORT"):
        ringfold.Client(address)
