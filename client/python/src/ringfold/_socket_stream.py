"""A stream on the server's Unix socket: see LocalCalls, in attention.proto.

The calling thread writes and reads it, where gRPC passes each message through several others.
"""

import collections
import contextlib
import os
import select
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import grpc

from ringfold import _errors
from ringfold._driver import Stream

_HEADER, _MESSAGE = struct.Struct("<Ii"), -1
_CODES = {code.value[0]: code.name for code in grpc.StatusCode}
_SILENT_MILLISECONDS = 20_000  # As for gRPC's keepalive.
_SEND_BUFFER_BYTES = 2**21  # The kernel gives what its limit allows.


_all: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_all() -> None:
    """A forked child's copies would keep the server from seeing that the parent has died."""
    for made in list(_all):
        made.close()


os.register_at_fork(after_in_child=_close_all)


def _connect(name: str) -> socket.socket:
    _all.add(made := socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    try:
        made.setblocking(False)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        made.connect(f"\0{name}")
    except OSError:
        made.close()
        raise
    return made


def _close(made: socket.socket) -> None:
    """Closing alone would not end the connection while a thread waits on it."""
    with made, contextlib.suppress(OSError):
        made.shutdown(socket.SHUT_RDWR)


def _await_hang_up(made: socket.socket, ending: Callable[[], object]) -> None:
    poll = select.poll()
    with contextlib.suppress(ValueError):  # It is closed already.
        poll.register(made, 0)
        poll.poll()
    ending()


class SocketStream(Stream):
    """It moves only within `send` and `receive`. It has a thread only once `on_end` needs one."""

    is_local = True

    def __init__(self, name: str) -> None:
        """Raises OSError if nothing listens."""
        self._name, self._socket = name, _connect(name)
        # Only shutting it down is safe while another thread waits on it.
        weakref.finalize(self, _close, self._socket)
        self._outbox = collections.deque[Iterable[bytes] | None]()
        super().__init__(self._outbox.append)
        self._messages: Iterator[bytes] = iter(())  # Those of the outbox's last entry.
        self._unsent: list[bytes | memoryview] = []  # Of one frame.
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._is_cancelled = self._is_watched = False

    def on_end(self, callback: Callable[[], object]) -> None:
        super().on_end(callback)
        if not self._is_watched:
            arguments = self._socket, self._ending
            threading.Thread(None, _await_hang_up, "ringfold", arguments, daemon=True).start()
            self._is_watched = True

    def send(self, messages: Iterable[bytes]) -> None:
        super().send(messages)
        self._write()

    def _write(self) -> None:
        """As much as there is room for."""
        while self._unsent or self._take_message():
            try:
                size = self._socket.sendmsg(self._unsent, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except OSError:  # The next read tells why.
                self._outbox.clear()
                self._messages, self._unsent = iter(()), []
                return
            while self._unsent and size >= len(self._unsent[0]):
                size -= len(self._unsent.pop(0))
            if size:
                self._unsent[0] = memoryview(self._unsent[0])[size:]

    def _take_message(self) -> bool:
        while (message := next(self._messages, None)) is None:
            if not self._outbox:
                return False
            if (messages := self._outbox.popleft()) is None:
                self._shut(socket.SHUT_WR)
            else:
                self._messages = iter(messages)
        self._unsent = [_HEADER.pack(len(message), _MESSAGE), message]
        return True

    async def receive(self) -> bytes | None:
        self._wait()
        size, code = _HEADER.unpack(self._read(_HEADER.size))
        body = self._read(size)
        if code == _MESSAGE:
            return body
        self._ending()
        if code != 0:
            raise _errors.from_status(_CODES.get(code, "UNKNOWN"), body.decode(errors="replace"))
        return None

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                part = self._socket.recv(size)
            except BlockingIOError:
                self._wait()
                continue
            except ConnectionError:
                part = b""
            if self._is_cancelled:
                raise _errors.CancelledError("the call was cancelled")
            if not part:
                raise self._hang_up()
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _wait(self) -> None:
        """Goes on writing until there is something to read."""
        while True:
            self._write()
            self._poll.modify(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            if not (events := self._poll.poll(_SILENT_MILLISECONDS)):
                if self._probe(self._poll) is None:
                    raise _errors.UnavailableError("the server has stopped answering")
            elif events[0][1] != select.POLLOUT:
                return

    def _hang_up(self) -> _errors.RingfoldError:
        if self._probe(select.poll()):
            return _errors.CancelledError(
                "the server cancelled the call: its replies were not read"
            )
        return _errors.UnavailableError("the server closed the connection")

    def _probe(self, poll: "select.poll") -> bool | None:
        """Whether the server answers a new connection. None if `poll` has no event for long."""
        try:
            with _connect(self._name) as probe:
                probe.shutdown(socket.SHUT_WR)
                poll.register(probe, select.POLLIN)
                events = poll.poll(_SILENT_MILLISECONDS)
                poll.unregister(probe)
                return bool(probe.recv(1)) if events else None
        except OSError:
            return False

    def cancel(self) -> None:
        self._is_cancelled = True
        self._shut(socket.SHUT_RDWR)

    def _shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def is_active(self) -> bool:
        """For a stream that is idle."""
        return not self._unsent and not self._poll.poll(0)
