"""The path through shared memory: slots for any tensor, and no copy of one in a region.

Only the call itself touches the slots, so none is written once the call has returned.
"""

from typing import Any

from numpy.typing import NDArray

from ringfold import _arrays, _regions
from ringfold._attempt import Attempt
from ringfold._errors import bad_reply
from ringfold._exchange import Exchange
from ringfold._request import LARGE, Request
from ringfold._rings import Ring

_LEAST_SLOTTED_BYTES = 2**16  # A smaller input goes as data, which needs no answer.
_BATCH_BYTES = 2**21  # Until the filled slots hold this much, a message costs more than a wait.


class Shared(Exchange):
    path = "shared"

    def __init__(self, request: Request, attempt: Attempt, ring: Ring) -> None:
        super().__init__(request, attempt, request.protocol.kept)
        self._ring = ring
        self._filled = self._freed = self._taken = 0  # Slots, since the call began.
        self._batch: list[bytes] = []
        self._batch_bytes = 0

    async def _begin(self, first: Any) -> None:
        header, arrays = first.header, self._request.arrays
        header.transfer.MergeFrom(type(header.transfer)(slots=self._ring.fields()))
        as_data: list[str] = []
        slotted: list[str] = []
        for info in header.tensors:
            array = arrays[info.name]
            if info.name not in LARGE or not array.size:
                as_data.append(info.name)
            elif place := await _regions.find(array, self._attempt, self._ring.offer):
                info.MergeFrom(type(info)(shared=place))
            else:
                (as_data if array.nbytes < _LEAST_SLOTTED_BYTES else slotted).append(info.name)
        self._upload.expect(self._bytes(as_data + slotted))
        self._batch.append(first.SerializeToString())
        chunks = self._chunks_of(as_data, self._upload.count)
        if self._bytes(as_data + slotted) < _BATCH_BYTES:
            self._batch += chunks
        else:  # The server plans and admits the request while the first slots are filled.
            self._send(self._take_batch(), chunks)
        for name in slotted:
            await self._fill_slots(name, arrays[name])
        self._send(self._take_batch(), [self._protocol.done])

    def _take_batch(self) -> list[bytes]:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        return batch

    async def _fill_slots(self, name: str, array: NDArray[Any]) -> None:
        ring, offset = self._ring, 0
        for part in _arrays.parts(array, ring.slot_bytes):
            is_full = self._filled - self._freed == ring.count
            if self._batch and (is_full or self._batch_bytes >= _BATCH_BYTES):
                self._send(self._take_batch())
            while self._filled - self._freed == ring.count:
                if not await self._receive():
                    raise bad_reply("it ended before the inputs did")
            _arrays.copy(part, ring.input_slot(self._filled))
            chunk = self._protocol.sent.encode_fields(
                tensor=name, offset=offset, slot_bytes=part.nbytes
            )
            self._batch.append(chunk)
            self._batch_bytes += part.nbytes
            self._filled, offset = self._filled + 1, offset + part.nbytes
            self._upload.count(part.nbytes)

    async def _notice(self, response: Any) -> None:
        if response.HasField("freed"):
            if self._freed == self._filled:
                raise bad_reply("it frees a slot that is not in use")
            self._freed += 1

    def _take(self, chunk: Any, data: bytes | memoryview) -> None:
        if not chunk.slot_bytes:
            super()._take(chunk, data)
            return
        if len(data) or not 0 < chunk.slot_bytes <= self._ring.slot_bytes:
            raise bad_reply(f"a chunk has {chunk.slot_bytes} bytes in a slot, and {len(data)} more")
        super()._take(chunk, self._ring.result_slot(self._taken)[: chunk.slot_bytes].data)
        self._taken += 1
        self._stream.send([self._protocol.done])
