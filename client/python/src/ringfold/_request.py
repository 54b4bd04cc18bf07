"""A call's tensors and options, and its reply, whichever path they take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ringfold import _arrays, _chunks, _gpu_tensors, _options, _schema, _tracing
from ringfold._errors import bad_reply
from ringfold._replies import Result
from ringfold._shares import Share, next_call
from ringfold._tokens import Holding

A = TypeVar("A")

# The other tensors decide where these go, so they are sent first.
LARGE = ("q", "k", "v", "attn_mask", "out", "lse", "dout")


class Protocol:
    """A method with the protocol of AttendStream, or with that of AttendMany and Step."""

    def __init__(
        self, name: str, service: str = "AttentionService", *, unary: str = "", kept: str = ""
    ) -> None:
        """`unary` does the same in one message each way, and `kept` on a stream of many calls."""
        self.method = method = _schema.Method(name, service)
        self.unary = _schema.Method(unary, service) if unary else None
        self.kept = Protocol(kept, service) if kept else self
        self.header = type(method.request().header)
        # Whether a request of some of its heads is a request too.
        self.has_all_heads = name in ("AttendStream", "BackwardStream")
        fields = method.request.DESCRIPTOR.fields_by_name
        # Its stream takes many calls, and a message may hold several of their parts.
        self.is_kept = "chunks" in fields
        field = "chunks" if self.is_kept else "chunk"
        self.sent = _chunks.Framing(method.request, field)
        self.received = _chunks.Framing(method.response, field)
        self.done = b""  # A merge has no such message.
        if "done" in fields:
            self.done = method.request(done=True if self.is_kept else {}).SerializeToString()


@dataclass
class Reply:
    arrays: dict[str, NDArray[Any]]
    summary: bytes
    """Serialized, since most callers never read it."""
    path: str
    travel: str | None = None
    successor: str = ""

    def take(self, model: A, *names: str) -> list[A]:
        """Some of the results, as the kind of array that `model` is."""
        try:
            return [_arrays.like(model, self.arrays[name]) for name in names]
        except KeyError:
            raise bad_reply(f"its header does not announce {' and '.join(names)}") from None

    def result(self, model: A) -> Result[A]:
        out, lse = self.take(model, "out", "lse")
        result = Result(out, lse, self.summary)
        result.path, result.travel = self.path, self.travel
        return result


@dataclass(frozen=True)
class OnGpu:
    """A request's large tensors, while they are all on one GPU."""

    tensors: dict[str, Any]
    index: int
    stream: _gpu_tensors.Stream

    @classmethod
    def of(cls, tensors: Mapping[str, Any], options: Mapping[str, Any]) -> "OnGpu | None":
        """None also for what the server will refuse, which it then does in the usual words."""
        first = tensors.get("q", tensors.get("k"))
        if (index := _gpu_tensors.index_of(first)) is None or options.get("share") is not None:
            return None
        if "dout" in tensors and options.get("lse_layout") == "padded":
            return None
        large = {}
        for name in filter(tensors.__contains__, LARGE):
            ranks = range(1, 5) if name in ("attn_mask", "lse") else (3, 4)
            if _gpu_tensors.index_of(x := tensors[name]) == index and x.ndim in ranks:
                _arrays.check_tensor(name, x)
                large[name] = x.detach()
            elif name != "attn_mask":
                return None
        return cls(large, index, _gpu_tensors.Stream(first))


class Request:
    """What each attempt sends afresh."""

    def __init__(
        self, protocol: Protocol, tensors: Mapping[str, object], options: Mapping[str, Any]
    ) -> None:
        self.protocol, self.progress = protocol, _options.progress(options.get("progress"))
        self.path = None if options.get("path") is None else _options.path(options["path"])
        self.share = options.get("share")
        if self.share is not None and not isinstance(self.share, Share):
            raise _options.invalid("share", self.share, "a ringfold.Share")
        if self.share is not None and self.path not in (None, "auto", "direct"):
            raise _options.invalid("path", self.path, "direct, since there is a share")
        self.direct = {} if self.share is None else next_call(self.share)
        self.share_name = str(self.direct.get("share", ""))
        self.leads = not self.direct.get("producer")  # Whether it sends and receives chunks.

        self.header = protocol.header()  # Without the tensors, which each path announces its way.
        _options.fill(self.header.options, options)
        _tracing.add_current_span(self.header)
        if self.share is not None:  # The headers must agree, though only one may want progress.
            self.header.options.reporting.progress = True
        self.holding = Holding(options, self.share)
        self.on_gpu = OnGpu.of(tensors, options)
        self.value_dim = 0  # Of a step's contexts.
        on_gpu = self.on_gpu.tensors if self.on_gpu else {}
        self.arrays = {x: _arrays.to_numpy(x, tensors[x]) for x in tensors if x not in on_gpu}
        self.shapes = {x: self.holding.whole_shape(x, self.arrays[x].shape) for x in self.arrays}
        for name, tensor in on_gpu.items():
            self.shapes[name] = tuple(tensor.shape)

    def move_to_host(self) -> None:
        if self.on_gpu:
            with self.on_gpu.stream.current():
                self.arrays |= {x: _arrays.to_numpy(x, t) for x, t in self.on_gpu.tensors.items()}
            self.on_gpu = None

    def first_message(self, protocol: Protocol) -> Any:
        """A new message with the header, in which every tensor is announced."""
        message = protocol.method.request(header=self.header)
        add = message.header.tensors.add
        for name, array in (self.arrays | (self.on_gpu.tensors if self.on_gpu else {})).items():
            add(name=name, dtype=_arrays.data_type(array.dtype), shape=self.shapes[name])
        return message

    def total_bytes(self) -> int:
        """Of the inputs and the results. It counts `out` as float32."""
        arrays = self.arrays
        inputs = sum([array.nbytes for array in arrays.values()])
        if "dout" in arrays:
            return inputs + sum(arrays[name].nbytes for name in "qkv")
        rows = lse = math.prod(self.shapes.get("q", (0, 0))[:-1])
        cuts = None if self.holding.has_tokens("lse") else arrays.get("cu_seqlens_q")
        if cuts is not None and cuts.ndim == 1 and cuts.dtype.kind in "iu":  # lse is padded.
            lengths = np.diff(cuts.astype(np.int64))
            if lengths.sum() > 0 and lengths.min() >= 0:
                lse = rows // int(lengths.sum()) * len(lengths) * int(lengths.max())
        # A step that appends nothing has no v. Its values are seldom longer than its queries.
        dims = self.shapes.get("v") or self.shapes.get("q") or (0,)
        return inputs + 4 * (rows * dims[-1] + lse)
