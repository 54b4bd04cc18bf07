"""The exchange of tensors that all the calls share, by each of the three paths."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ringfold import _arrays, _chunks, _direct, _errors, _options, _regions, _replies, _schema
from ringfold._connection import Attempt
from ringfold._errors import bad_reply
from ringfold._links import Stream
from ringfold._replies import Result, Summary
from ringfold._shares import Share, next_call
from ringfold._tokens import Holding

A = TypeVar("A")

# The other tensors decide where these go, so they are sent first.
LARGE = ("q", "k", "v", "attn_mask", "out", "lse", "dout")
_LARGEST_DIM = 576
# Of inputs and results together. A stream costs threads at both ends, and a unary call copies.
_MOST_UNARY_BYTES = 2**20


class Protocol:
    """A method with the protocol of AttendStream, or with that of Step."""

    def __init__(self, name: str, service: str = "AttentionService", unary: str = "") -> None:
        """`unary` names a method that does the same in one message each way."""
        self.method = method = _schema.Method(name, service)
        self.unary = _schema.Method(unary, service) if unary else None
        # Its stream takes many calls, and a message may hold several of their parts.
        self.is_step = name == "Step"
        field = "chunks" if self.is_step else "chunk"
        self.sent = _chunks.Framing(method.request, field)
        self.received = _chunks.Framing(method.response, field)

    @functools.cached_property
    def done(self) -> bytes:
        """A merge has no such message."""
        return bytes(self.method.request(done=True if self.is_step else {}).SerializeToString())


@dataclass
class Reply:
    arrays: dict[str, NDArray[Any]]
    summary: Summary
    path: str
    travel: str | None

    def take(self, model: A, *names: str) -> list[A]:
        """Some of the results, as the kind of array that `model` is."""
        if not self.arrays.keys() >= set(names):
            raise bad_reply(f"its header does not announce {' and '.join(names)}")
        return [_arrays.like(model, self.arrays[name]) for name in names]

    def result(self, model: A) -> Result[A]:
        out, lse = self.take(model, "out", "lse")
        result = Result(out, lse, self.summary)
        result.path, result.travel = self.path, self.travel
        return result


class _Meter:
    """Reports the progress of a phase, in bytes that any thread counts."""

    def __init__(self, report: Callable[..., object] | None, phase: _options.Phase) -> None:
        self._report, self._phase = report, phase
        self._total = self._counted = 0
        self._lock = threading.Lock()

    def expect(self, size: int) -> Callable[[int], None]:
        self._total += size
        return self.count

    def count(self, size: int) -> None:
        if self._report is not None and size:
            with self._lock:
                self._counted += size
                self._report(self._phase, self._counted / self._total)


_NOTHING = _chunks.Assembly({})  # It refuses every chunk, so it never changes.


class _EndedIdle(Exception):
    """The server had ended a stream that was kept from an earlier step."""


class Transfer:
    """A call's tensors and options, which each attempt sends afresh."""

    def __init__(
        self, protocol: Protocol, tensors: Mapping[str, object], options: Mapping[str, Any]
    ) -> None:
        self.protocol, self.progress = protocol, options.get("progress")
        if self.progress is not None and not callable(self.progress):
            raise _options.invalid("progress", self.progress, "a function")
        self._path = None if options.get("path") is None else _options.path(options["path"])
        self.share = options.get("share")
        if self.share is not None and not isinstance(self.share, Share):
            raise _options.invalid("share", self.share, "a ringfold.Share")
        if self.share is not None and self._path not in (None, "direct"):
            raise _options.invalid("path", self._path, "direct, since there is a share")
        self.direct = {} if self.share is None else next_call(self.share)
        self.leads = not self.direct.get("producer")  # Whether it sends and receives chunks.

        self.first = protocol.method.request()
        _options.fill(self.first.header.options, options)
        if self.share is not None:  # The headers must agree, though only one may want progress.
            self.first.header.options.reporting.progress = True
        self.holding = Holding(options, self.share)
        self.arrays = {name: _arrays.to_numpy(name, value) for name, value in tensors.items()}
        self.shapes = {x: self.holding.whole_shape(x, self.arrays[x].shape) for x in self.arrays}
        add = self.first.header.tensors.add
        for name, array in self.arrays.items():
            add(name=name, dtype=_arrays.data_type(array.dtype), shape=self.shapes[name])

    def run(self, attempt: Attempt) -> Reply:
        if self.share is not None:
            return _Exchange(self, attempt, "direct").run()
        path = self._path or attempt.connection.path
        if path == "routed" and self.protocol.unary is not None and self._suits_unary():
            return self._run_unary(attempt, self.protocol.unary)
        if path != "direct":
            return _Exchange(self, attempt, path).run()
        links, workers = attempt.connection.links, f"the workers of {attempt.address}"
        if not links.avoids(workers):
            exchange = _Exchange(self, attempt, "direct")
            try:
                return exchange.run()
            except _errors.FailedPreconditionError:
                pass  # Any other cause than a server without shards holds for the routed call too.
            except _errors.UnavailableError as error:
                if exchange.shards is None or not _errors.never_connected(error):
                    raise
                links.avoid(workers)
            attempt.interrupt.cancel_streams()
        return _Exchange(self, attempt, "routed").run()

    def _suits_unary(self) -> bool:
        room = _MOST_UNARY_BYTES - sum(array.nbytes for array in self.arrays.values())
        return self.progress is None and room >= 0 and self.result_bytes() <= room

    def _run_unary(self, attempt: Attempt, method: _schema.Method) -> Reply:
        request = method.request(options=self.first.header.options)
        for name, array in self.arrays.items():
            dtype, data = _arrays.data_type(array.dtype), _arrays.to_bytes(array)
            request.tensors.add(name=name, dtype=dtype, shape=array.shape, data=data)
        response = attempt.unary(method, request)
        arrays = {"out": _chunks.whole(response.out), "lse": _chunks.whole(response.lse)}
        return Reply(arrays, _replies.read(Summary, response.summary), "routed", None)

    def result_bytes(self) -> int:
        """At least as many as the results take, even in a region, if the request is valid."""
        if "dout" in self.arrays:
            return sum(_regions.aligned(self.arrays[name].nbytes) for name in "qkv")
        q, cuts = self.shapes.get("q", ()), self.arrays.get("cu_seqlens_q")
        rows = lse = math.prod(q[:-1])
        is_padded = not self.holding.has_tokens("lse")
        if is_padded and cuts is not None and cuts.ndim == 1 and cuts.dtype.kind in "iu":
            lengths = np.diff(cuts.astype(np.int64))
            if lengths.sum() > 0 and lengths.min() >= 0:
                lse = rows // int(lengths.sum()) * len(lengths) * int(lengths.max())
        value_dim = max(self.shapes.get("v", ())[-1:], default=_LARGEST_DIM)
        return _regions.aligned(4 * rows * value_dim) + _regions.aligned(4 * lse)


class _Exchange:
    """One attempt, on one path."""

    def __init__(self, transfer: Transfer, attempt: Attempt, path: _options.Path) -> None:
        self._transfer, self._protocol = transfer, transfer.protocol
        self._attempt, self._path = attempt, path
        self._download = _Meter(transfer.progress, "download")
        self._arrays: dict[str, NDArray[Any]] = {}
        self._assembly = _NOTHING
        self._shared_offsets: dict[str, int] = {}
        self._scratch: _regions.File | None = None
        self._to_copy: list[tuple[int, NDArray[Any]]] = []  # Into the scratch, at these offsets.
        self.shards: _direct.Shards | None = None

    def run(self) -> Reply:
        try:
            first, chunked = self._prepare()
            with contextlib.suppress(_EndedIdle):
                return self._converse(first, chunked, fresh=False)
            return self._converse(first, chunked, fresh=True)
        finally:
            if self._scratch is not None:
                self._scratch.close()

    def _prepare(self) -> tuple[bytes, list[str]]:
        """The first message, and the tensors that follow it as chunks."""
        transfer, first, chunked = self._transfer, self._transfer.first, list(self._transfer.arrays)
        if self._path != "routed":
            first = type(first)()
            first.CopyFrom(transfer.first)
            (self._mark_direct if self._path == "direct" else self._mark_shared)(first.header)
            chunked = [x.name for x in first.header.tensors if not x.direct and not x.shared.region]
        chunked = sorted(chunked, key=LARGE.__contains__) if transfer.leads else []
        return first.SerializeToString(), chunked

    def _mark_direct(self, header: Any) -> None:
        header.transfer.MergeFrom(type(header.transfer)(direct=self._transfer.direct))
        for info in header.tensors:
            info.direct = self._transfer.holding.has_tokens(info.name)

    def _mark_shared(self, header: Any) -> None:
        self._scratch = scratch = _regions.File(self._attempt.shared_folder())
        for info in header.tensors:
            if info.name in LARGE and (array := self._transfer.arrays[info.name]).size:
                if not (place := _regions.find(array, scratch.folder)):
                    self._to_copy.append((offset := scratch.extend(array.nbytes), array))
                    place = scratch.place(offset)
                info.MergeFrom(type(info)(shared=place))
        capacity = self._transfer.result_bytes() + _regions.ALIGNMENT
        place = scratch.place(scratch.extend(capacity))
        header.transfer.MergeFrom(
            type(header.transfer)(shared_results=place, shared_capacity=capacity)
        )

    def _chunks_of(self, names: list[str], count: Callable[[int], None]) -> Iterator[bytes]:
        for name in names:
            offset = 0
            for piece in _arrays.pieces(self._transfer.arrays[name], _chunks.CHUNK_BYTES):
                yield self._protocol.sent.encode(piece, tensor=name, offset=offset)
                offset += len(piece)
                count(len(piece))

    def _send(self, stream: Stream, *runs: Iterable[bytes]) -> None:
        messages = itertools.chain(*runs)
        self._attempt.send(stream, _chunks.packed(messages) if self._protocol.is_step else messages)

    def _bytes(self, names: list[str]) -> int:
        return sum(self._transfer.arrays[name].nbytes for name in names)

    def _send_all(self, stream: Stream, first: bytes, names: list[str]) -> None:
        protocol, progress, size = self._protocol, self._transfer.progress, self._bytes(names)
        is_brief = progress is None and size < _chunks.WORTH_FRAMING and not self._to_copy
        if protocol.is_step and is_brief:
            rest = protocol.method.request(done=True)  # A step of decoding: the quickest way.
            for name in names:
                if (array := self._transfer.arrays[name]).size:
                    rest.chunks.add(tensor=name, data=_arrays.to_bytes(array))
            stream.send([first + rest.SerializeToString()])
            return
        chunks = self._chunks_of(names, _Meter(progress, "upload").expect(size))
        end = [protocol.done] if protocol.is_step else []
        self._send(stream, [first], chunks, [] if self._to_copy else end)
        if self._scratch is not None and self._to_copy:
            # The workers read only after the end. Copying after the header lets a refusal stop it.
            for offset, array in self._to_copy:
                self._scratch.write(offset, array, stream.is_active)
            self._send(stream, end)
        if not protocol.is_step:
            stream.finish()

    def _converse(self, first: bytes, chunked: list[str], fresh: bool) -> Reply:
        protocol, attempt, is_direct = self._protocol, self._attempt, self._path == "direct"
        # A direct step makes calls to the workers anyway, so one more matters little.
        if is_lasting := protocol.is_step and not is_direct:
            stream, was_idle = attempt.borrow(protocol.method, fresh)
        else:
            stream, was_idle = attempt.open(protocol.method), False

        later = [name for name in chunked if name in LARGE] if is_direct else []
        if is_direct:  # The small tensors go uncounted, since the total is not known yet.
            small = [name for name in chunked if name not in later]
            self._send(stream, [first], self._chunks_of(small, lambda size: None))
        else:
            self._send_all(stream, first, chunked)

        last = None
        for wire in stream:  # Kinds of message that are newer than this package pass.
            was_idle = False
            response, pieces = protocol.received.decode(wire)
            if is_direct and response.HasField("placement"):
                self._put(stream, response.placement, later)
            if self._transfer.progress is not None and response.HasField("progress"):
                self._transfer.progress("compute", response.progress.fraction)
            if response.HasField("header"):
                self._expect(stream, response.header.tensors)
            for chunk, data in pieces:
                self._assembly.write(chunk.tensor, chunk.offset, data)
                self._download.count(len(data))
            if response.HasField("summary"):
                last = response
                if is_lasting:
                    attempt.give_back(stream)
                    break
        if was_idle:
            raise _EndedIdle
        return self._reply(last)

    def _put(self, stream: Stream, placement: Any, chunked: list[str]) -> None:
        holding, arrays = self._transfer.holding, self._transfer.arrays
        self.shards = _direct.Shards(self._attempt, stream, placement)
        upload = _Meter(self._transfer.progress, "upload")
        count = upload.expect(self._bytes(chunked))
        tokens = {x: holding.tokens(x, arrays[x]) for x in arrays if holding.has_tokens(x)}
        self.shards.put(tokens, upload.expect)
        self._send(stream, self._chunks_of(chunked, count), [self._protocol.done])

    def _expect(self, stream: Stream, infos: Iterable[Any]) -> None:
        holding, chunked, tokens = self._transfer.holding, {}, {}
        for info in infos:
            name, (shape, dtype) = info.name, _chunks.announced(info)
            if self.shards is not None and info.direct:
                self._arrays[name] = array = holding.result(name, shape, dtype)
                tokens[name] = holding.tokens(name, array)
                continue
            self._arrays[name] = np.empty(shape, dtype)
            if self._scratch is not None and info.HasField("shared"):
                self._shared_offsets[name] = info.shared.offset
            elif self._transfer.leads:
                chunked[name] = self._arrays[name]
        self._assembly = _chunks.Assembly(chunked)
        self._download.expect(self._assembly.total)
        if self.shards is not None:
            self.shards.get(tokens, self._download.expect)
            stream.send([self._protocol.done])
            stream.finish()

    def _reply(self, last: Any) -> Reply:
        if last is None or not self._assembly.is_complete:
            raise bad_reply("it is incomplete")
        if self._scratch is not None:
            for name, offset in self._shared_offsets.items():
                self._scratch.read(offset, self._arrays[name])
        travel = _schema.enum_name("Travel", last.travel) if self._protocol.is_step else None
        return Reply(self._arrays, _replies.read(Summary, last.summary), self._path, travel)
