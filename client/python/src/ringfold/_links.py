"""A client's channels, to its server and to the addresses that this gives, and their calls."""

import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import grpc

from ringfold import _channel, _errors
from ringfold._schema import Method
from ringfold._tls import Tls

_MOST_IDLE_STREAMS = 8  # For each address. Each holds a thread at both ends.
_AVOID_SECONDS = 60
_STALE_SECONDS = 60


def _drain(outbox: queue.SimpleQueue[Iterable[bytes] | None]) -> Iterator[bytes]:
    while (messages := outbox.get()) is not None:
        yield from messages


def failure(error: grpc.RpcError) -> _errors.RingfoldError:
    return _errors.from_status(error.code().name, error.details() or "")


class Stream:
    """A streaming call. Iterating gives the serialized replies, and raises a status but OK."""

    def __init__(self, start: Callable[[Iterator[bytes]], Any]) -> None:
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._call = start(_drain(self._outbox))
        # Neither gRPC's thread nor this callback refers to the call, so collecting it ends both.
        self.on_end(functools.partial(self._outbox.put, None))

    def send(self, messages: Iterable[bytes]) -> None:
        """Returns at once. A thread of gRPC's takes the messages as the server has room."""
        self._outbox.put(messages)

    def finish(self) -> None:
        """Closes the sending side, after what was sent."""
        self._outbox.put(None)

    def cancel(self) -> None:
        self._call.cancel()

    def on_end(self, callback: Callable[[], object]) -> None:
        if not self._call.add_callback(callback):
            callback()

    def is_active(self) -> bool:
        return bool(self._call.is_active())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            reply: bytes = next(self._call)
        except grpc.RpcError as error:
            raise failure(error) from None
        return reply


@dataclass
class _Worker:
    """What says whether its channel is still wanted."""

    last_call: float = 0
    streams: weakref.WeakSet[Stream] = field(default_factory=weakref.WeakSet)


class Links:
    """Thread-safe."""

    def __init__(self, address: str, tls: Tls | None) -> None:
        self._channels = {address: _channel.open_channel(address, tls)}
        # Replicas and workers have the certificate of the address that the client was given.
        name = _channel.host(address).strip("[]")
        self._tls = tls and replace(tls, server_name=tls.server_name or name)
        self._idle: dict[str, list[Stream]] = {}
        self._workers: dict[str, _Worker] = {}
        self._avoided: dict[str, float] = {}
        self._lock = threading.RLock()

    def _open(self, address: str) -> grpc.Channel:
        """Hold the lock."""
        if not self._channels:
            raise _errors.CancelledError("the client is closed")
        if address not in self._channels:
            self._channels[address] = _channel.open_channel(address, self._tls, hasty=True)
        return self._channels[address]

    def start(self, address: str, method: Method, timeout: float | None, metadata: Any) -> Stream:
        with self._lock:
            start: Any = self._open(address).stream_stream(method.path)
            return Stream(lambda requests: start(requests, timeout, metadata))

    def start_at_worker(self, address: str, method: Method, timeout: float | None) -> Stream:
        """Workers take tickets, so they are not shown the token."""
        with self._lock:
            if address not in self._channels:  # Each epoch brings new ports.
                self._close_stale_workers()
                self._open(address)
                self._workers[address] = _Worker()
            stream = self.start(address, method, timeout, ())
            if worker := self._workers.get(address):
                worker.last_call = time.monotonic()
                worker.streams.add(stream)
            return stream

    def _close_stale_workers(self) -> None:
        """Hold the lock."""
        for address, worker in list(self._workers.items()):
            if not worker.streams and time.monotonic() >= worker.last_call + _STALE_SECONDS:
                del self._workers[address]
                self._channels.pop(address).close()

    def unary(self, address: str, method: Method) -> Any:
        """gRPC's callable, on serialized messages. Closing the channel ends its calls."""
        with self._lock:
            return self._open(address).unary_unary(method.path)

    def take_idle(self, address: str) -> Stream | None:
        with self._lock:
            streams = self._idle.get(address, [])
            while streams:
                if (stream := streams.pop()).is_active():
                    return stream
        return None

    def keep_idle(self, address: str, stream: Stream) -> None:
        with self._lock:
            if len(streams := self._idle.setdefault(address, [])) < _MOST_IDLE_STREAMS:
                streams.append(stream)
                return
        stream.cancel()

    def avoid(self, name: str) -> None:
        """Notes for a while that something is out of reach, so that not every call waits for it."""
        if not self.avoids(name):
            self._avoided[name] = time.monotonic() + _AVOID_SECONDS

    def avoids(self, name: str) -> bool:
        return time.monotonic() < self._avoided.get(name, 0)

    def close(self) -> None:
        with self._lock:
            channels, self._channels, self._idle, self._workers = self._channels, {}, {}, {}
        for channel in channels.values():
            channel.close()
