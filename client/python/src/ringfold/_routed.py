"""The path through the coordinator."""

from typing import Any

from ringfold import _arrays, _chunks, _schema
from ringfold._attempt import Attempt
from ringfold._exchange import Exchange
from ringfold._request import LARGE, Reply, Request


async def run_unary(request: Request, attempt: Attempt, method: _schema.Method) -> Reply:
    message = method.request(options=request.header.options)
    add = message.tensors.add
    for name, array in request.arrays.items():
        dtype, data = _arrays.data_type(array.dtype), _arrays.to_bytes(array)
        add(name=name, dtype=dtype, shape=array.shape, data=data)
    response = await attempt.unary(method, message)
    arrays = {"out": _chunks.whole(response.out), "lse": _chunks.whole(response.lse)}
    return Reply(arrays, response.summary.SerializeToString(), "routed")


class Routed(Exchange):
    path = "routed"

    async def _begin(self, first: Any) -> None:
        protocol, arrays = self._protocol, self._request.arrays
        size = self._bytes(arrays)
        if protocol.is_kept and self._request.progress is None and size < _chunks.WORTH_FRAMING:
            first.done = True  # A step of decoding: the quickest way.
            for name in sorted(arrays, key=LARGE.__contains__):
                if arrays[name].size:
                    first.chunks.add(tensor=name, data=_arrays.to_bytes(arrays[name]))
            self._stream.send([first.SerializeToString()])
            return
        self._upload.expect(size)
        chunks = self._chunks_of(arrays, self._upload.count)
        self._send([first.SerializeToString()], chunks, [protocol.done] if protocol.is_kept else [])
        if not protocol.is_kept:
            self._stream.finish()
