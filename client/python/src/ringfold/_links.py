"""A client's channels, to its servers and to the addresses that those give, and their calls."""

import threading
import time
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from ringfold import _channel, _errors
from ringfold._driver import Driver, Stream
from ringfold._replicas import Replicas
from ringfold._schema import Method
from ringfold._tls import Tls

_MOST_IDLE_STREAMS = 8  # For each address and method. Each holds a thread of the server's.
_STALE_SECONDS = 60


@dataclass
class _Worker:
    """What says whether its channel is still wanted."""

    last_call: float = 0
    streams: weakref.WeakSet[Stream] = field(default_factory=weakref.WeakSet)


class Links:
    """Thread-safe."""

    def __init__(self, driver: Driver, replicas: Replicas, tls: Tls | None) -> None:
        self.driver, self._replicas, self._tls, self._is_closed = driver, replicas, tls, False
        self._channels: dict[str, Any] = {}
        self._unary: dict[tuple[str, Method], Any] = {}
        self._idle: dict[tuple[str, Method, bool], list[Stream]] = {}
        self._workers: dict[str, _Worker] = {}
        self._lock = threading.RLock()

    def tls_of(self, address: str) -> Tls | None:
        if self._tls is None or self._tls.server_name or address == self._replicas.only:
            return self._tls
        return replace(self._tls, server_name=self._replicas.name_of(address))

    def may_be_local(self, address: str) -> bool:
        """Whether to look for the server's Unix socket."""
        is_plain = self._tls is None and _channel.is_loopback(address)
        return is_plain and self.driver.may_block and not self._is_closed

    def _open(self, address: str, server: str = "") -> Any:
        """Hold the lock. A worker has the certificate of its `server`."""
        if self._is_closed:
            raise _errors.CancelledError("the client is closed")
        if address not in self._channels:
            is_hasty = address != self._replicas.only
            tls = self.tls_of(address if server in ("", self._replicas.only) else server)
            arguments = _channel.arguments(address, tls, is_hasty)
            self._channels[address] = self.driver.open(*arguments)
        return self._channels[address]

    def start(self, address: str, method: Method, timeout: float | None, metadata: Any) -> Stream:
        with self._lock:
            call = self._open(address).stream_stream(method.path)
            stream = self.driver.start(call, timeout, metadata)
        stream.address, stream.method = address, method
        return stream

    def start_at_worker(self, address: str, server: str, method: Method) -> Stream:
        """Workers take tickets, so they are not shown the token."""
        with self._lock:
            if address not in self._channels:  # Each epoch brings new ports.
                self._close_stale_workers()
                self._open(address, server)
                self._workers[address] = _Worker()
            stream = self.start(address, method, None, ())
            if worker := self._workers.get(address):
                worker.last_call = time.monotonic()
                worker.streams.add(stream)
            return stream

    def _close_stale_workers(self) -> None:
        """Hold the lock."""
        for address, worker in list(self._workers.items()):
            is_used = any(stream.is_active() for stream in worker.streams)
            if not is_used and time.monotonic() >= worker.last_call + _STALE_SECONDS:
                del self._workers[address]
                self._idle = {key: x for key, x in self._idle.items() if key[0] != address}
                self.driver.close(self._channels.pop(address))

    def unary(self, address: str, method: Method) -> Any:
        """gRPC's callable, on serialized messages. Closing the channel ends its calls."""
        with self._lock:
            if (call := self._unary.get((address, method))) is None:
                call = self._unary[address, method] = self._open(address).unary_unary(method.path)
            return call

    def take_idle(self, address: str, method: Method, is_local: bool = False) -> Stream | None:
        with self._lock:
            streams = self._idle.get((address, method, is_local), [])
            while streams:
                if (stream := streams.pop()).is_active():
                    return stream
        return None

    def keep_idle(self, stream: Stream) -> None:
        with self._lock:
            streams = self._idle.setdefault((stream.address, stream.method, stream.is_local), [])
            if len(streams) < _MOST_IDLE_STREAMS and not self._is_closed:
                streams.append(stream)
                return
        stream.cancel()

    def close(self) -> None:
        with self._lock:
            channels, self._channels, self._is_closed = self._channels, {}, True
            idle = [stream for streams in self._idle.values() for stream in streams]
            self._unary, self._idle, self._workers = {}, {}, {}
        for stream in idle:
            stream.cancel()
        for channel in channels.values():
            self.driver.close(channel)
