"""The two ways in which a client sends a step: as any request, or as a repeat of an earlier one."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ringfold import _arrays, _chunks, _options, _paths, _schema, _steps, _tracing
from ringfold._attempt import Attempt
from ringfold._errors import bad_reply
from ringfold._exchange import EndedIdle
from ringfold._replies import Result
from ringfold._request import Protocol, Reply, Request

STEP = Protocol("Step", "ContextService")

# A repeat has its bytes copied a few times more, which for so many costs less than it saves.
_MOST_REPEATED_BYTES = 2**18

# Writes a header's contexts and retry key.
Naming: TypeAlias = Callable[[Any], None]
# With the address of the server's successor.
Outcome: TypeAlias = tuple[Result[Any], str]


class FirstStep:
    def __init__(
        self,
        contexts: int,
        value_dim: int,
        qkv: Sequence[Any],
        counts: tuple[Sequence[int] | None, Sequence[int] | None],
        options: _options.StepOptions,
    ) -> None:
        _options.check_names(options, _options.StepOptions)
        self.tensors = _steps.tensors(qkv)
        request = Request(STEP, {**self.tensors, **_options.tensors(options)}, options)
        self.appended, self.queries = _steps.counts(request.shapes, contexts, *counts)
        request.value_dim = value_dim
        request.header.travel = _options.travel(options.get("travel"))
        self._request = request

    async def send(self, attempt: Attempt, qkv: Sequence[Any], name: Naming) -> Outcome:
        self._request.header.ClearField("contexts")
        name(self._request.header)
        reply = self._reply = await _paths.run(self._request, attempt)
        return reply.result(next(iter(self.tensors.values()))), reply.successor

    def repeat(self, default_path: str) -> "RepeatedStep | None":
        """Once it has succeeded. None unless it is one that is always routed."""
        request, reply = self._request, self._reply
        size = sum(x.nbytes for x in (*request.arrays.values(), *reply.arrays.values()))
        if (request.path or default_path) not in ("auto", "routed") or reply.path != "routed":
            return None
        if size > _MOST_REPEATED_BYTES or not all(map(_is_on_host, self.tensors.values())):
            return None
        return RepeatedStep(self, request, reply)


def _is_on_host(x: Any) -> bool:
    return not _arrays.is_tensor(x) or bool(x.is_cpu)


def _reader(name: str, model: Any, array: NDArray[Any]) -> Callable[[Any], bytes]:
    """Gives the bytes of tensors like `model`."""
    if _arrays.is_tensor(model) and _arrays.is_as_sent(array):
        size = array.nbytes
        return lambda x: ctypes.string_at(x.data_ptr(), size)
    return lambda x: _arrays.to_bytes(_arrays.to_numpy(name, x))


class RepeatedStep:
    """It refers to no tensor or context, and never changes. Joined messages are parsed as one."""

    def __init__(self, first: FirstStep, request: Request, reply: Reply) -> None:
        self.appended, self.queries = first.appended, first.queries
        message = request.first_message(STEP)
        for field in "contexts", "retry_key":
            message.header.ClearField(field)
        _tracing.remove_span(message.header)
        message.done = True
        self._fixed = message.SerializeToString()
        self._inputs = [
            ("qkv".index(n), STEP.sent.prefix(x.nbytes, tensor=n), _reader(n, first.tensors[n], x))
            for n, x in request.arrays.items()
            if x.size
        ]
        self._results = [
            (x, reply.arrays[x].shape, reply.arrays[x].dtype, reply.arrays[x].nbytes)
            for x in ("out", "lse")
        ]
        is_torch = _arrays.is_tensor(next(iter(first.tensors.values())))
        self._convert: Callable[[Any], Any] = _arrays.to_torch if is_torch else np.asarray

    async def send(self, attempt: Attempt, qkv: Sequence[Any], name: Naming) -> Outcome:
        message = STEP.method.request()
        name(header := message.header)
        _tracing.add_current_span(header)
        parts = [self._fixed, message.SerializeToString()]
        for index, prefix, read in self._inputs:
            parts += prefix, read(qkv[index])
        exchange = functools.partial(self._exchange, attempt, b"".join(parts))
        response = await _paths.on_a_live_stream(exchange)

        data = {"out": bytearray(), "lse": bytearray()}
        for chunk in response.chunks:
            if (own := data.get(chunk.tensor)) is None or chunk.offset != len(own):
                raise bad_reply(f"a chunk of {chunk.tensor!r} was not expected")
            own += chunk.data
        arrays = []
        for result_name, shape, dtype, size in self._results:
            if len(data[result_name]) != size:
                raise bad_reply("it is incomplete")
            arrays.append(self._convert(np.ndarray(shape, dtype, data[result_name])))
        result = Result(arrays[0], arrays[1], response.summary.SerializeToString())
        result.travel = _schema.enum_name("Travel", response.travel)
        return result, response.successor_address

    @staticmethod
    async def _exchange(attempt: Attempt, wire: bytes, fresh: bool) -> Any:
        """Gives the replies, merged."""
        stream, was_idle = await attempt.borrow_quickest(STEP.method, fresh)
        stream.send((wire,))
        replies = b""
        while (more := await stream.receive()) is not None:
            response = _chunks.parse(STEP.method.response, replies := replies + more)
            if response.HasField("summary"):
                attempt.give_back(stream)
                return response
        raise EndedIdle if was_idle and not replies else bad_reply("it is incomplete")
