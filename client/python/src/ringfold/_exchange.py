"""One attempt at a request, on a stream to the coordinator. Each path has a subclass."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringfold import _arrays, _chunks, _options, _schema
from ringfold._attempt import Attempt
from ringfold._driver import Stream
from ringfold._errors import bad_reply
from ringfold._request import LARGE, Protocol, Reply, Request

_NOTHING = _chunks.Assembly({})  # It refuses every chunk, so it never changes.


class EndedIdle(Exception):
    """The server had ended a stream that was kept from an earlier call, so nothing ran."""


class Meter:
    """Reports the progress of a phase, in bytes that any thread counts."""

    def __init__(self, report: Callable[..., object] | None, phase: _options.Phase) -> None:
        self._report, self._phase = report, phase
        self._total = self._counted = 0
        self._lock = threading.Lock()

    def expect(self, size: int) -> None:
        self._total += size

    def count(self, size: int) -> None:
        if self._report is not None and size:
            with self._lock:
                self._counted += size
                self._report(self._phase, self._counted / self._total)


class Exchange:
    """Subclasses send the inputs. This class reads the replies, and assembles the chunks."""

    path: str

    def __init__(self, request: Request, attempt: Attempt, protocol: Protocol) -> None:
        self._request, self._attempt, self._protocol = request, attempt, protocol
        self._upload = Meter(request.progress, "upload")
        self._download = Meter(request.progress, "download")
        self._results: dict[str, NDArray[Any]] = {}
        self._assembly = _NOTHING
        self._last: Any = None  # The message with the summary.

    async def _open(self, fresh: bool) -> tuple[Stream, bool]:
        """A stream, and whether the server may have ended it for being idle."""
        attempt, method = self._attempt, self._protocol.method
        if not self._protocol.is_kept:
            return attempt.open(method), False
        return await attempt.borrow_quickest(method, fresh)

    async def run(self, fresh: bool) -> Reply:
        """Call it once. Unless `fresh`, it may use an idle stream, and raise EndedIdle."""
        protocol, attempt = self._protocol, self._attempt
        self._stream, self._was_idle = await self._open(fresh)
        await self._begin(self._request.first_message(protocol))
        while not (protocol.is_kept and self._last is not None) and await self._receive():
            pass
        if (last := self._last) is None or not self._assembly.is_complete:
            raise bad_reply("it is incomplete")
        if protocol.is_kept:
            attempt.give_back(self._stream)
        reply = Reply(self._results, last.summary.SerializeToString(), self.path)
        if hasattr(last, "travel"):  # It is a step's.
            reply.travel = _schema.enum_name("Travel", last.travel)
            reply.successor = last.successor_address
        return reply

    async def _begin(self, first: Any) -> None:
        """Sends the first message, and as much of the inputs as the path sends unasked."""
        raise NotImplementedError

    async def _receive(self) -> bool:
        """Handles one message. False if the stream has ended with OK."""
        if (wire := await self._stream.receive()) is None:
            if self._was_idle:
                raise EndedIdle
            return False
        self._was_idle = False
        response, chunks = self._protocol.received.decode(wire)
        await self._notice(response)  # Kinds of message that are newer than this package pass.
        if self._request.progress is not None and response.HasField("progress"):
            self._request.progress("compute", response.progress.fraction)
        if response.HasField("header"):
            await self._expect(response.header.tensors)
        for chunk, data in chunks:
            self._take(chunk, data)
        if response.HasField("summary"):
            self._last = response
        return True

    async def _notice(self, response: Any) -> None:
        """Handles the parts of a message that only one path has."""

    async def _expect(self, infos: Iterable[Any]) -> None:
        """Makes room for results that come as chunks."""
        arrays = {info.name: np.empty(*_chunks.announced(info)) for info in infos}
        self._results |= arrays
        self._assembly = _chunks.Assembly(arrays)
        self._download.expect(self._assembly.total)

    def _take(self, chunk: Any, data: bytes | memoryview) -> None:
        self._assembly.write(chunk.tensor, chunk.offset, data)
        self._download.count(len(data))

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(self._request.arrays[name].nbytes for name in names)

    def _chunks_of(self, names: Iterable[str], count: Callable[[int], None]) -> Iterator[bytes]:
        """Serialized messages with the data of some inputs, the small ones first."""
        for name in sorted(names, key=LARGE.__contains__):
            offset = 0
            for piece in _arrays.pieces(self._request.arrays[name], _chunks.CHUNK_BYTES):
                yield self._protocol.sent.encode(piece, tensor=name, offset=offset)
                offset += len(piece)
                count(len(piece))

    def _send(self, *runs: Iterable[bytes]) -> None:
        messages: Iterable[bytes] = itertools.chain(*runs)
        if self._protocol.is_kept:
            messages = _chunks.packed(messages)
        self._attempt.send(self._stream, messages)
