import concurrent.futures
import contextlib
import functools
import os
import signal
import socket

import grpc
import numpy as np
import pytest
import torch

import ringfold
from ringfold import _aio, _blocking, _links, _offers, _paths, _rings, _schema
from tests.support import reference
from tests.support.service import PROGRAM, serve

torch.set_num_threads(1)  # Its idle threads spin, on the cores that the workers need.


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("PATH", f"{PROGRAM.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("RINGFOLD_TOKEN", raising=False)


@pytest.fixture
def ctrl_c():
    """Sends SIGINT to this process, which a shell may have started with that signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """A server for each number of workers, started on first use. Tests must leave them healthy."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(workers):
            folder = tmp_path_factory.mktemp("regions")
            return stack.enter_context(serve(workers, "--backend=cpu", f"--shared-memory={folder}"))

        yield server


@pytest.fixture(scope="session")
def server(servers):
    return servers(3)


class Recorder(ringfold.Client):
    """A real client that also keeps the keywords of its calls."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.calls = []

    def attention(self, *arguments, **keywords):
        self.calls.append({name: x for name, x in keywords.items() if x is not None})
        return super().attention(*arguments, **keywords)


@pytest.fixture
def client(server):
    with Recorder(server.address, timeout=120) as client:
        yield client


@pytest.fixture
def engine():
    with ringfold.Engine(threads=1) as engine:
        yield engine


@pytest.fixture
def by_grpc(monkeypatch):
    """Makes a client call as if from another host, and not look for the server's socket."""
    monkeypatch.setattr(_links.Links, "may_be_local", lambda *_: False)


@pytest.fixture
def streamed(monkeypatch, by_grpc):
    """Makes even a small call a gRPC stream."""
    monkeypatch.setattr(_paths, "_MOST_UNARY_BYTES", -1)


@pytest.fixture
def small_slots(monkeypatch):
    """Makes a ring 24 KiB each way."""
    monkeypatch.setattr(_rings, "SLOT_BYTES", 2**13)
    monkeypatch.setattr(_rings, "SLOTS", 3)


@pytest.fixture
def without_lending(monkeypatch):
    """Makes rings and regions files in the server's folder."""
    monkeypatch.setattr(_offers.Offer, "socket", "")


@pytest.fixture
def qkv():
    rng = np.random.default_rng(0)
    return [reference.normal(rng, (2, 37, heads, 16), "float32") for heads in (4, 2, 2)]


@pytest.fixture
def fake(by_grpc):
    """Starts a server whose every method is `behave(requests, context)`, on serialized messages.

    With `named`, it is `behave(path, requests, context)`.
    """

    class Handler(grpc.GenericRpcHandler):
        def __init__(self, behave):
            self.behave = behave

        def service(self, handler_call_details):
            behave = functools.partial(self.behave, handler_call_details.method)
            return grpc.stream_stream_rpc_method_handler(behave)

    with contextlib.ExitStack() as stack:

        def fake(behave, named=False):
            threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(8))
            server = grpc.server(threads, [Handler(behave if named else lambda _, *x: behave(*x))])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            stack.callback(lambda: server.stop(0).wait())
            return f"127.0.0.1:{port}"

        yield fake


@pytest.fixture
def relay(fake):
    """Starts a server that passes calls on to another, and lets `edit` see each parsed reply.

    `edit(method, reply, context)` may change the reply or abort the call. True ends the call with
    OK instead of the reply. The log has each call's method, requests and replies.
    """
    with contextlib.ExitStack() as stack:

        def relay(address, edit=lambda *_: None):
            channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
            stack.enter_context(channel)
            log = []

            def behave(path, requests, context):
                service, name = path.split(".")[-1].split("/")
                log.append((name, sent := [], received := []))
                call = channel.stream_stream(path)(sent.append(x) or x for x in requests)
                context.add_callback(call.cancel)
                try:
                    for reply in map(_schema.Method(name, service).response.FromString, call):
                        if edit(name, reply, context):
                            return
                        received.append(reply)
                        yield reply.SerializeToString()
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return fake(behave, named=True), log

        yield relay


@pytest.fixture
def closed_port():
    """An address of this test's at which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def pauses(monkeypatch):
    """Notes the pauses between attempts, and skips them."""
    pauses = []

    async def wait(driver, interrupt, seconds):
        pauses.append(seconds)

    for driver in _aio.Aio, _blocking.Blocking:
        monkeypatch.setattr(driver, "wait", wait)
    return pauses
