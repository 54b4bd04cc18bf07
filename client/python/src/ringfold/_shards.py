"""Streams tokens to and from the workers, to all of them at once, on streams that are kept."""

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ringfold import _arrays, _chunks, _errors
from ringfold._attempt import Attempt
from ringfold._driver import Stream
from ringfold._exchange import Meter
from ringfold._interrupt import Interrupt
from ringfold._schema import Method
from ringfold._tokens import KEYS, Tokens

_EXCHANGE = Method("Exchange", "ShardService")
_SENT = _chunks.Framing(_EXCHANGE.request, "blocks")
_RECEIVED = _chunks.Framing(_EXCHANGE.response, "blocks")
# When a worker refuses a call, the coordinator is about to tell why.
_VERDICT_SECONDS = 2
_WORTH_THREADS = 2**24  # Bytes of results.


@dataclass(frozen=True)
class _Part:
    """The tokens of one of a worker's Shards that this process holds."""

    name: str
    heads: slice
    ranges: list[tuple[int, int]]

    def token_bytes(self, tokens: Tokens) -> int:
        return tokens.token_bytes(self.heads.stop - self.heads.start)

    def bytes(self, tokens: Tokens) -> int:
        return self.token_bytes(tokens) * sum(end - first for first, end in self.ranges)


def _parts(shards: Iterable[Any], inputs: Mapping[str, Tokens]) -> Iterator[_Part]:
    """Of inputs or of results: a process gets the results for the queries or keys that it holds."""
    for shard in shards:
        name = shard.tensor
        if (tokens := inputs.get(name) or inputs.get("k" if name in KEYS else "q")) is None:
            continue
        pairs = zip(shard.tokens[::2], shard.tokens[1::2], strict=False)
        ranges = [run[:2] for first, end in pairs for run in tokens.held(first, end)]
        if ranges and shard.heads:
            yield _Part(name, slice(shard.first_head, shard.first_head + shard.heads), ranges)


@dataclass
class _Worker:
    inputs: list[_Part]
    results: list[_Part]
    stream: Stream


def _blocks(parts: Iterable[_Part], tensors: Mapping[str, Tokens], meter: Meter) -> Iterator[bytes]:
    for part in parts:
        tokens = tensors[part.name]
        step = max(_chunks.CHUNK_BYTES // part.token_bytes(tokens), 1)
        for first, end in part.ranges:
            for at in range(first, end, step):
                for token, view in tokens.views(at, min(at + step, end), part.heads):
                    (data,) = _arrays.pieces(view, view.nbytes)
                    yield _SENT.encode(data, tensor=part.name, first_token=token)
                    meter.count(len(data))


class _Blocks:
    """Those that a worker sends until it says that it is done."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._is_done = stream, False
        self._held: Iterator[tuple[Any, bytes | memoryview]] = iter(())

    async def take(self) -> tuple[Any, bytes | memoryview]:
        """After the last, the block is None."""
        while (pair := next(self._held, None)) is None and not self._is_done:
            if (wire := await self._stream.receive()) is None:
                raise _errors.UnavailableError("a worker ended its stream early")
            response, blocks = _RECEIVED.decode(wire)
            self._held, self._is_done = iter(blocks), response.done
        return pair or (None, b"")


async def _receive(worker: _Worker, tensors: Mapping[str, Tokens], meter: Meter) -> None:
    """Blocks come in the order in which they were asked for, and may be cut anywhere."""
    blocks = _Blocks(worker.stream)
    for part in worker.results:
        tokens, reached = tensors[part.name], 0
        for first, end in part.ranges:
            token = max(first, reached)
            while token < end:
                block, data = await blocks.take()
                count, rest = divmod(len(data), part.token_bytes(tokens))
                if not block or rest or (block.tensor, block.first_token) != (part.name, token):
                    raise _errors.bad_reply(f"a worker did not send token {token} of {part.name}")
                at = 0
                for _, view in tokens.views(token, token + count, part.heads):
                    view = _arrays.bits(view)
                    view[...] = np.frombuffer(data, view.dtype, view.size, at).reshape(view.shape)
                    at += view.nbytes
                token = reached = token + count
                meter.count(len(data))
    if (await blocks.take())[0]:
        raise _errors.bad_reply("a worker sent tokens that were not asked for")


class Shards:
    """The workers of one placement. They are given up on when the coordinator's stream ends."""

    def __init__(
        self,
        attempt: Attempt,
        coordinator: Stream,
        placement: Any,
        addresses: Sequence[str],
        inputs: Mapping[str, Tokens],
    ) -> None:
        self._attempt, self._coordinator, self._inputs = attempt, coordinator, inputs
        self._ticket = _EXCHANGE.request(ticket=placement.ticket).SerializeToString()
        self.failed_alone = False
        self._ended = Interrupt()
        coordinator.on_end(functools.partial(self._ended.raise_, _errors.CancelledError()))
        self._workers = []
        for address, worker in zip(addresses, placement.workers, strict=True):
            parts = list(_parts(worker.inputs, inputs)), list(_parts(worker.results, inputs))
            if any(parts):
                stream, _ = attempt.borrow(_EXCHANGE, fresh=False, worker=address)
                self._workers.append(_Worker(*parts, self._ended.watch(stream)))

    async def put(self, meter: Meter) -> None:
        """Sends the inputs, asks for the results, and returns once the workers have the inputs."""
        meter.expect(sum(x.bytes(self._inputs[x.name]) for w in self._workers for x in w.inputs))
        async with self._preferring_the_verdict():
            for worker in self._workers:
                self._send(worker, meter)
            for stream in [worker.stream for worker in self._workers if worker.inputs]:
                if (await _Blocks(stream).take())[0]:
                    raise _errors.bad_reply("a worker sent tokens before it had its inputs")

    def _send(self, worker: _Worker, meter: Meter) -> None:
        wanted = [{"tensor": x.name, "tokens": itertools.chain(*x.ranges)} for x in worker.results]
        last = _EXCHANGE.request(done=bool(worker.inputs), wanted=wanted).SerializeToString()
        blocks = _blocks(worker.inputs, self._inputs, meter)
        messages = itertools.chain([self._ticket], blocks, [last])
        self._attempt.send(worker.stream, _chunks.packed(messages))

    async def get(self, results: Mapping[str, Tokens], meter: Meter) -> None:
        """Fills in the results, and keeps the streams for later calls."""
        workers = [worker for worker in self._workers if worker.results]
        parts = [part for worker in workers for part in worker.results]
        if not all(part.name in results and part.bytes(results[part.name]) for part in parts):
            raise _errors.bad_reply("its header lacks a result that the placement has")
        meter.expect(size := sum(part.bytes(results[part.name]) for part in parts))
        async with self._preferring_the_verdict():
            if size < _WORTH_THREADS or len(workers) == 1:
                for worker in workers:
                    await _receive(worker, results, meter)
            else:
                works = [_receive(worker, results, meter) for worker in workers]
                await self._attempt.driver.gather(works, self._ended.cancel_streams)
        for worker in self._workers:
            if self._ended.release(worker.stream):
                self._attempt.give_back(worker.stream)

    @contextlib.asynccontextmanager
    async def _preferring_the_verdict(self) -> AsyncIterator[None]:
        """Raises the coordinator's error, if it has one soon, in place of a worker's."""
        try:
            yield
        except _errors.RingfoldError as error:
            self._ended.cancel_streams()
            seconds = 0 if _errors.never_connected(error) else _VERDICT_SECONDS
            if await self._attempt.driver.wait(self._ended, seconds):
                await self._coordinator.rest()
            self.failed_alone = True
            raise
