"""Wrong slots and loans, as a client in another language might send, get clear errors."""

import contextlib
import fcntl
import os
import queue
import socket

import grpc
import numpy as np
import pytest
from test_path_faults import await_idle

import ringfold
from ringfold import _channel, _schema
from ringfold._blocking import Blocking
from ringfold._memory import F_ADD_SEALS, F_SEAL_SHRINK, memfd_create
from tests.support.service import serve

F_SEAL_WRITE = 8
ATTEND = _schema.Method("AttendStream")
SLOT, COUNT, KEY = 4096, 2, bytes(range(32))
SHAPES = {"q": [64, 1, 64], "k": [16, 1, 64], "v": [16, 1, 64]}  # 4 slots, 1 and 1 of float32.


@pytest.fixture(scope="module")
def private():
    with serve(2, "--backend=cpu", "--stall-timeout=2") as server:
        yield server


@pytest.fixture
def client(private):
    """Afterwards, the group must be the same one, idle and working."""
    with ringfold.Client(private.address, path="shared", retries=0, timeout=60) as client:
        epoch = client.status().epoch
        yield client
        await_idle(client)
        x = np.ones((512, 1, 64), np.float32)
        np.testing.assert_allclose(client.attention(x, x, x).out, 1, rtol=1e-5)
        assert client.status().epoch == epoch


class Peer:
    """A client that follows the protocol only as far as a test tells it to."""

    def __init__(self, client, stack):
        self.name, self.stack, self.client = f"ringfold-{os.urandom(16).hex()}", stack, client
        self.outbox = queue.SimpleQueue()
        stack.callback(self.outbox.put, None)

    def memfd(self, seals=F_SEAL_SHRINK):
        descriptor = memfd_create(self.name)
        self.stack.callback(os.close, descriptor)
        os.write(descriptor, KEY.ljust(SLOT) + np.ones(COUNT * SLOT // 2, np.float32).tobytes())
        fcntl.fcntl(descriptor, F_ADD_SEALS, seals)
        return descriptor

    def lend(self, *descriptors, name=None):
        self.loan = self.stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.loan.settimeout(60)
        self.loan.connect(f"\0{self.client.status().lending.socket}")
        socket.send_fds(self.loan, [(name or self.name).encode()], descriptors)
        return self.loan.recv(1024).decode()

    def begin(self, has_slots=True, key=KEY, offset=SLOT, direct=None, **sizes):
        channel = self.stack.enter_context(
            Blocking().open(*_channel.arguments(self.client.address, None))
        )
        self.call = channel.stream_stream(ATTEND.path)(iter(self.outbox.get, None), 60)
        start = {"region": self.name, "key": key, "offset": offset}
        slots = {"start": start, "slot_bytes": SLOT, "count": COUNT, **sizes} if has_slots else None
        tensors = [{"name": x, "dtype": 1, "shape": shape} for x, shape in SHAPES.items()]
        self.send(header={"tensors": tensors, "transfer": {"slots": slots, "direct": direct}})

    def send(self, **fields):
        self.outbox.put(ATTEND.request(**fields).SerializeToString())

    def receive(self):
        return ATTEND.response.FromString(next(self.call))

    def upload(self):
        """Each of the client's slots holds ones from the start."""
        for name, shape in SHAPES.items():
            for offset in range(0, 4 * np.prod(shape), SLOT):
                self.send(chunk={"tensor": name, "offset": offset, "slot_bytes": SLOT})
                assert self.receive().HasField("freed")
        self.send(done={})

    def download(self):
        while not (response := self.receive()).HasField("summary"):
            if response.chunk.slot_bytes:
                self.send(done={})
        return response.summary

    def failure(self):
        with pytest.raises(grpc.RpcError) as caught:
            list(self.call)
        return f"{caught.value.code().name}: {caught.value.details()}"


@pytest.fixture
def peer(client):
    with contextlib.ExitStack() as stack:
        yield Peer(client, stack)


def test_the_protocol_as_documented(peer):
    descriptor = peer.memfd()
    assert peer.lend(descriptor) == "ok"
    os.pwrite(descriptor, bytes(COUNT * SLOT), (1 + COUNT) * SLOT)
    peer.begin()
    peer.upload()
    assert _schema.enum_name("Path", peer.download().path) == "shared"
    last_of_out = np.frombuffer(os.pread(descriptor, SLOT, 2 * COUNT * SLOT), np.float32)
    np.testing.assert_allclose(last_of_out, 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("header", "chunk"),
    [
        ({}, {"slot_bytes": SLOT + 4}),
        ({}, {"slot_bytes": 2**62}),
        ({}, {"slot_bytes": -4}),
        ({}, {"slot_bytes": 4, "data": bytes(4)}),
        ({"has_slots": False}, {"slot_bytes": 4}),
        ({"slot_bytes": 100}, {}),
        ({"slot_bytes": -SLOT}, {}),
        ({"slot_bytes": 2**27}, {}),
        ({"count": 0}, {}),
        ({"count": 65}, {}),
        ({"direct": {}}, {}),
    ],
    ids=str,
)
def test_wrong_slots(peer, header, chunk):
    peer.lend(peer.memfd())
    peer.begin(**header)
    peer.send(chunk={"tensor": "q", **chunk})
    failure = peer.failure()
    assert failure.startswith("INVALID_ARGUMENT")
    assert "slot" in failure.lower()


@pytest.mark.parametrize(
    "header", [{"key": bytes(32)}, {"count": COUNT + 1}, {"offset": 2**63 - 1}], ids=str
)
def test_slots_that_are_not_the_callers(peer, header):
    peer.lend(peer.memfd())
    peer.begin(**header)
    failure = peer.failure()
    assert failure.startswith(("FAILED_PRECONDITION", "INVALID_ARGUMENT"))
    assert "region" in failure or "offset" in failure


@pytest.mark.parametrize("kind", ["unsealed", "read-only", "file", "none", "name"])
def test_loans_that_are_refused(peer, kind, tmp_path):
    descriptors = [peer.memfd(0 if kind == "unsealed" else F_SEAL_SHRINK)]
    if kind in ("read-only", "file"):
        (tmp_path / "file").write_bytes(KEY.ljust(5 * SLOT))
        how = {"read-only": (f"/proc/self/fd/{descriptors[0]}", os.O_RDONLY)}
        descriptors = [os.open(*how.get(kind, (tmp_path / "file", os.O_RDWR)))]
        peer.stack.callback(os.close, descriptors[0])
    answer = peer.lend(*descriptors * (kind != "none"), name="mine" if kind == "name" else None)
    assert len(answer) > len("ok")
    peer.begin()
    assert peer.failure().startswith("FAILED_PRECONDITION")


def test_a_memfd_that_is_sealed_against_writing(peer):
    assert "writing" in peer.lend(peer.memfd(F_SEAL_SHRINK | F_SEAL_WRITE))
    peer.begin()
    peer.send(chunk={"tensor": "q", "slot_bytes": SLOT})
    assert peer.failure().startswith("FAILED_PRECONDITION")


def test_a_name_is_lent_once(peer):
    assert peer.lend(peer.memfd()) == "ok"
    assert peer.lend(peer.memfd()) not in ("ok", "")


def test_a_loan_that_ends_during_the_call(peer):
    """The server may finish with the memory that it has mapped, or refuse."""
    peer.lend(peer.memfd())
    peer.begin()
    peer.upload()
    peer.loan.close()
    try:
        peer.download()
    except grpc.RpcError:
        assert peer.call.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_a_client_that_never_answers_for_its_results(peer):
    peer.lend(peer.memfd())
    peer.begin()
    peer.upload()
    assert peer.failure().startswith("DEADLINE_EXCEEDED: the client stalled")


def test_a_client_that_closes_its_side_before_its_results(peer):
    peer.lend(peer.memfd())
    peer.begin()
    peer.upload()
    peer.outbox.put(None)
    assert peer.failure().startswith("INVALID_ARGUMENT")
