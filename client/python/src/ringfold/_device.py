"""The path on which workers use the caller's own GPU memory, by CUDA IPC."""

from collections.abc import Iterable
from typing import Any

from ringfold import _arrays, _errors, _schema
from ringfold._attempt import Attempt
from ringfold._exchange import Exchange
from ringfold._exports import Export
from ringfold._request import OnGpu, Reply, Request

_ALIGNMENT = 256
# After these, no worker has begun the call.
_REFUSALS = (_errors.InvalidArgumentError, _errors.FailedPreconditionError)


def _results_of(request: Request, on_gpu: OnGpu) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shapes and types of the results that the workers can write."""
    tensors, form = on_gpu.tensors, request.header.options.format
    if "q" not in tensors:
        return {}
    dtype = _arrays.dtype_name(tensors["q"].dtype)
    if "dout" in tensors:
        return {f"d{name}": (request.shapes[name], dtype) for name in "qkv"}
    *batch, tokens, heads, _ = q = request.shapes["q"]
    value_dim = request.shapes["v"][-1] if "v" in tensors else request.value_dim
    results = {
        "out": ((*q[:-1], value_dim), _schema.enum_name("DataType", form.out_dtype) or dtype)
    }
    if _schema.enum_name("Layout", form.layout) == "bhsd":
        tokens, heads = heads, tokens
    if (layout := _schema.enum_name("LseLayout", form.lse_layout)) != "padded":
        axes = (tokens, heads) if layout == "bsh" else (heads, tokens)
        results["lse"] = ((*batch, *axes), "float32")
    return results


class Device(Exchange):
    path = "device"

    def __init__(self, request: Request, attempt: Attempt, on_gpu: OnGpu) -> None:
        super().__init__(request, attempt, request.protocol.kept)
        self._on_gpu, self._stream_handle = on_gpu, on_gpu.stream.handle
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self._staged: dict[str, int] = {}  # The addresses of the results that have no handle.

    async def run(self, fresh: bool) -> Reply:
        exports = self._attempt.connection.exports
        self._export: Export = exports.take(self._on_gpu.index, self._stream_handle)
        self._is_sent = False
        try:
            reply = await super().run(fresh)
        except BaseException as error:
            if self._is_sent and not isinstance(error, _REFUSALS):
                self._export.close_later(self._outputs)
            else:
                exports.keep(self._export)
            raise
        if self._staged:
            with (gpu := self._export.gpu).current():
                for name, address in self._staged.items():
                    result = self._outputs[name]
                    gpu.copy(result.data_ptr(), address, result.nbytes, self._stream_handle)
                gpu.record(self._export.event, self._stream_handle)
        exports.keep(self._export)
        reply.arrays |= self._outputs
        return reply

    async def _begin(self, first: Any) -> None:
        header, stream, gpu = first.header, self._on_gpu.stream, self._export.gpu
        transfer = header.transfer.device
        transfer.MergeFrom(type(transfer)(**self._export.fields))
        infos = {info.name: info for info in header.tensors if info.name in self._on_gpu.tensors}
        with stream.current(), gpu.current():
            for name, x in self._on_gpu.tensors.items():
                has_dense_rows = name == "lse" or x.stride(-1) == 1 or x.shape[-1] < 2
                self._inputs[name] = x.resolve_neg() if has_dense_rows else x.contiguous()
            for name, (shape, dtype) in _results_of(self._request, self._on_gpu).items():
                self._outputs[name] = result = stream.empty(shape, dtype)
                if name in ("dk", "dv"):  # No worker has the keys that no query sees.
                    result.zero_()
                infos[name] = transfer.results.add(
                    name=name, dtype=_arrays.data_type(result.dtype), shape=shape
                )
            self._place(infos)
            gpu.record(self._export.event, self._stream_handle)
        self._is_sent = True
        chunks = self._chunks_of(self._request.arrays, lambda _: None)
        self._send([first.SerializeToString()], chunks, [self._protocol.done])

    def _place(self, infos: dict[str, Any]) -> None:
        """Says where each tensor is. One without a handle is copied to memory that has one."""
        gpu, offsets, size = self._export.gpu, {}, 0
        tensors = self._inputs | self._outputs
        for name, x in tensors.items():
            info = infos[name]
            if (place := gpu.place_of(x.data_ptr()) if x.numel() else {}) is None:
                offsets[name], size = size, size + x.nbytes + -x.nbytes % _ALIGNMENT
            else:
                info.MergeFrom(type(info)(device=place, strides=x.stride()))
        start = self._export.staging(size, self._stream_handle) if size else 0
        for name, offset in offsets.items():
            infos[name].MergeFrom(type(infos[name])(device=gpu.place_of(start + offset)))
            if name in self._outputs:
                self._staged[name] = start + offset
            if name in self._inputs or name in ("dk", "dv"):
                dense = tensors[name].contiguous()
                gpu.copy(start + offset, dense.data_ptr(), dense.nbytes, self._stream_handle)

    async def _expect(self, infos: Iterable[Any]) -> None:
        await super()._expect([info for info in infos if info.name not in self._outputs])
