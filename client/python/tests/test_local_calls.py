"""Calls on the server's Unix socket."""

import contextlib
import os
import signal
import socket
import struct
import threading

import numpy as np
import pytest

import ringfold
from ringfold import _links, _schema, _socket_stream
from tests.support import reference
from tests.support.service import PROGRAM, free_ports, serve, start, wait_for

MAY_BE_LOCAL = _links.Links.may_be_local
SMALL = "--backend=cpu", "--hardware=cpu", "--threads=1"
STEP = _schema.Method("Step", "ContextService")


@pytest.fixture
def sockets(monkeypatch):
    """The names of those that clients connect to."""
    names, connect = [], _socket_stream._connect
    monkeypatch.setattr(_socket_stream, "_connect", lambda x: names.append(x) or connect(x))
    return names


def check(result, q, k, v):
    want = reference.attend({"q": q, "k": k, "v": v}, reference.Options())
    want.check(
        result.out.reshape(want.out.shape), result.lse.swapaxes(1, 2).reshape(want.lse.shape)
    )


def frame(body, code=-1):
    return struct.pack("<Ii", len(body), code) + body


def exchange(name, wire):
    """The codes and bodies of the frames with which the server answers some bytes."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.settimeout(60)
        connection.connect(f"\0{name}")
        with contextlib.suppress(BrokenPipeError):
            connection.sendall(wire)
        connection.shutdown(socket.SHUT_WR)
        frames = []
        while not frames or frames[-1][0] == -1:
            size, code = struct.unpack("<Ii", replies.read(8))
            frames.append((code, replies.read(size)))
        return frames


@pytest.mark.parametrize("path", ["routed", "shared"])
@pytest.mark.parametrize("keys", [5, 40_000])
def test_the_socket_is_kept_and_gives_the_bits_of_grpc(server, sockets, monkeypatch, path, keys):
    rng = np.random.default_rng(keys)
    q, k, v = (reference.normal(rng, (n, 2, 64), "float32") for n in (keys // 5, keys, keys))

    def calls():
        with (
            ringfold.Client(server.address, path=path) as client,
            client.context(kv_heads=2, head_dim=64, dtype="float32") as context,
        ):
            options = {"window": (9, 0), "strategy": "ring"}
            first, again = (client.attention(q, k, v, **options) for _ in range(2))
            context.append(k, v)
            return [*first, *again, *context.attend(q[:3])]

    local = calls()
    assert len(sockets) == 2  # One for each method.
    monkeypatch.setattr(_links.Links, "may_be_local", lambda *_: False)
    for got, want in zip(local, calls(), strict=True):
        np.testing.assert_array_equal(got, want)
    assert len(sockets) == 2


def test_a_client_of_a_proxy_keeps_to_the_proxy(server, relay, sockets, monkeypatch, qkv):
    monkeypatch.setattr(_links.Links, "may_be_local", MAY_BE_LOCAL)
    address, log = relay(server.address)
    with ringfold.Client(address) as client:
        for _ in range(2):
            check(client.attention(*qkv), *qkv)
    assert ([name for name, *_ in log], sockets) == (["GetStatus", "Attend", "Attend"], [])


def test_the_socket_needs_the_token_for_every_call(tmp_path, sockets, qkv):
    (tokens := tmp_path / "tokens").write_text("first-secret-token\n")
    with (
        serve(1, *SMALL, f"--token-file={tokens}") as server,
        ringfold.Client(server.address, token="first-secret-token") as client,
    ):
        check(client.attention(*qkv), *qkv)
        for authorization in "", "Bearer wrong":
            ((code, text),) = exchange(sockets[0], frame(f"{STEP.path}\n{authorization}".encode()))
            assert (code, b"token" in text) == (16, True)
        tokens.write_text("second-secret-token\n")
        with pytest.raises(ringfold.UnauthenticatedError, match="wrong"):
            wait_for(lambda: not client.attention(*qkv))


def test_the_workers_socket_needs_their_secret(server):
    with open(f"/proc/{server.worker_pids()[0]}/cmdline") as file:
        (name,) = (x[7:] for x in file.read().split("\0") if x.startswith("--join="))
    opening = frame(b"/ringfold.internal.v1.GroupService/Join\nguess")
    assert exchange(name, opening) == [(16, b"the join secret is missing or wrong")]


def test_wrong_frames_are_refused_with_the_cause(client, qkv):
    name, opening = client.status().local_calls.socket, frame(STEP.path.encode())
    cases = [
        (frame(b"/other"), 12, b"'/other'"),
        (struct.pack("<Ii", 2**20, -1), 8, b"expected up to 8192"),
        (opening + struct.pack("<Ii", 2**32 - 1, -1), 8, b"4294967295 bytes"),
        (opening + frame(b"\xff\xff"), 3, b"cannot be parsed"),
        (opening + frame(b""), 3, b"must begin with a header"),
        (opening + frame(b"cut short")[:-1], 0, b""),
    ]
    for wire, want, words in cases:
        code, text = exchange(name, wire)[-1]
        assert (code, words in text) == (want, True), text
    rng = np.random.default_rng(0)
    for _ in range(200):
        noise = rng.bytes(rng.integers(40))
        assert exchange(name, opening + (frame(noise) if rng.random() < 0.7 else noise))[0][0] == -1
    check(client.attention(*qkv), *qkv)


def test_a_client_finds_the_socket_of_a_restarted_server(sockets, qkv):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = "--workers=1", *SMALL, f"--listen={address}", "--metrics-listen=127.0.0.1:0"
    with ringfold.Client(address) as client:
        for _ in range(2):
            with start(PROGRAM, "serve", *flags) as started:
                started.await_ready()
                for _ in range(3):
                    check(client.attention(*qkv), *qkv)
                assert sockets[-1] == client.status().local_calls.socket


def test_whoever_takes_the_name_of_a_past_server_hears_nothing(qkv):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = "--workers=1", *SMALL, f"--listen={address}", "--metrics-listen=127.0.0.1:0"
    with ringfold.Client(address) as client, socket.socket(socket.AF_UNIX) as other:
        with start(PROGRAM, "serve", *flags) as started:
            started.await_ready()
            client.attention(*qkv)
            name = client.status().local_calls.socket
        other.bind(f"\0{name}")
        other.listen()
        other.settimeout(60)
        with start(PROGRAM, "serve", *flags) as started:
            started.await_ready()
            check(client.attention(*qkv, timeout=30), *qkv)
        with other.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_a_closed_client_opens_no_socket(client, qkv):
    client.attention(*qkv)
    client.close()
    with pytest.raises(ringfold.CancelledError, match="closed"):
        client.attention(*qkv)


def test_a_reader_that_stalls_is_cancelled_and_not_retried():
    q, k = np.zeros((60_000, 1, 128), np.float32), np.zeros((1, 1, 128), np.float32)
    stalled = 'ringfold_requests_total{code="DEADLINE_EXCEEDED",method="attend"}'

    def stall(phase, _):
        if phase == "download":
            wait_for(lambda: server.metrics()[stalled])

    with serve(1, *SMALL, "--stall-timeout=1") as server, ringfold.Client(server.address) as client:
        with pytest.raises(ringfold.CancelledError, match="not read"):
            client.attention(q, k, k, path="routed", progress=stall)
        assert server.metrics()[stalled] == 1


def test_beyond_the_limit_of_connections_calls_go_by_grpc(qkv):
    flags = "--workers=1", *SMALL, "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"
    with (
        start("prlimit", "--nofile=256", PROGRAM, "serve", *flags) as started,
        ringfold.Client(started.await_ready().address, retries=0) as client,
        contextlib.ExitStack() as stack,
    ):
        name = client.status().local_calls.socket
        for _ in range(64):
            idle = stack.enter_context(socket.socket(socket.AF_UNIX))
            idle.connect(f"\0{name}")
            idle.sendall(frame(STEP.path.encode()))
        assert exchange(name, b"") == [(8, b"the server has its limit of 64 local connections")]
        check(client.attention(*qkv), *qkv)


def test_a_slow_server_is_awaited_and_a_frozen_one_is_not(monkeypatch, sockets, qkv):
    with serve(1, *SMALL) as server, ringfold.Client(server.address, retries=0) as client:
        client.attention(*qkv)
        monkeypatch.setattr(_socket_stream, "_SILENT_MILLISECONDS", 1000)
        worker = server.worker_pids()[0]

        def thaw():
            try:
                wait_for(lambda: len(sockets) >= 3)  # It has asked twice whether the server runs.
            finally:
                os.kill(worker, signal.SIGCONT)

        os.kill(worker, signal.SIGSTOP)
        (thread := threading.Thread(target=thaw)).start()
        check(client.attention(*qkv), *qkv)
        thread.join()

        server.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ringfold.UnavailableError, match="stopped answering"):
                client.attention(*qkv)
        finally:
            server.process.send_signal(signal.SIGCONT)
