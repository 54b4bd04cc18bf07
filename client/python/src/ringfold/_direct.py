"""The path straight to and from the workers: its dialogue with the coordinator."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from ringfold import _arrays, _channel, _chunks
from ringfold._attempt import Attempt
from ringfold._errors import FailedPreconditionError, bad_reply
from ringfold._exchange import Exchange
from ringfold._request import LARGE, Request
from ringfold._shards import Shards


class Direct(Exchange):
    path = "direct"

    def __init__(
        self, request: Request, attempt: Attempt, may_dial: Callable[[set[str]], bool] | None = None
    ) -> None:
        """`may_dial` judges the hosts of the placement, before any is connected to."""
        super().__init__(request, attempt, request.protocol.kept)
        self._may_dial = may_dial
        self._shards: Shards | None = None
        names = list(request.arrays) if request.leads else []
        self._unsent = [name for name in names if not request.holding.has_tokens(name)]
        self._is_enclosed = False

    @property
    def failed_at_a_worker(self) -> bool:
        """Whether the error came from a worker's address, and the coordinator had none."""
        return self._shards is not None and self._shards.failed_alone

    async def _begin(self, first: Any) -> None:
        header = first.header
        header.transfer.MergeFrom(type(header.transfer)(direct=self._request.direct))
        for info in header.tensors:
            info.direct = self._request.holding.has_tokens(info.name)
        if await self._may_enclose():
            self._enclose(header)
        early = [name for name in self._unsent if self._is_enclosed or name not in LARGE]
        self._unsent = [name for name in self._unsent if name not in early]
        # They go uncounted, since the total is not known yet.
        self._send([first.SerializeToString()], self._chunks_of(early, lambda size: None))

    async def _may_enclose(self) -> bool:
        """Whether to offer the coordinator this producer's tokens. See Enclosure, in the API."""
        request, attempt = self._request, self._attempt
        if request.share is None or request.share.producers == 1 or request.progress is not None:
            return False
        if (request.path or attempt.connection.path) == "direct":
            return False
        size = sum(x.itemsize * math.prod(request.shapes[n]) for n, x in request.arrays.items())
        return size <= (await attempt.recent_offer()).status.most_enclosed_bytes

    def _enclose(self, header: Any) -> None:
        enclosure, holding = header.transfer.direct.enclosure, self._request.holding
        enclosure.tokens.extend(itertools.chain(*holding.ranges("q")))
        enclosure.kv_tokens.extend(itertools.chain(*holding.ranges("k")))
        for name, array in self._request.arrays.items():
            if holding.has_tokens(name):
                enclosure.tensors.add(tensor=name, data=_arrays.to_bytes(array))
        self._is_enclosed = True

    async def _notice(self, response: Any) -> None:
        if not response.HasField("placement"):
            return
        placement, holding, arrays = response.placement, self._request.holding, self._request.arrays
        addresses = [_channel.beside(self._attempt.address, x.address) for x in placement.workers]
        if self._may_dial is not None and not self._may_dial(set(map(_channel.host, addresses))):
            raise FailedPreconditionError("the workers' addresses are of the server's host only")
        inputs = {x: holding.tokens(x, arrays[x]) for x in arrays if holding.has_tokens(x)}
        self._upload.expect(self._bytes(self._unsent))
        self._shards = Shards(self._attempt, self._stream, placement, addresses, inputs)
        await self._shards.put(self._upload)
        self._send(self._chunks_of(self._unsent, self._upload.count), [self._protocol.done])

    async def _expect(self, infos: Iterable[Any]) -> None:
        if self._shards is None and self._is_enclosed:
            self.path = "routed"
            return await super()._expect(infos)
        if self._shards is None:
            raise bad_reply("its header came before a placement")
        holding, tokens = self._request.holding, {}
        await super()._expect(info for info in infos if not info.direct and self._request.leads)
        for info in infos:
            if info.direct:
                array = holding.result(info.name, *_chunks.announced(info))
                self._results[info.name] = array
                tokens[info.name] = holding.tokens(info.name, array)
        await self._shards.get(tokens, self._download)
        self._stream.send([self._protocol.done])
        if not self._protocol.is_kept:
            self._stream.finish()
