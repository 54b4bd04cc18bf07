"""Where an engine's call has its tensors: in NumPy's arrays, or in PyTorch's on one GPU."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ringfold import _arrays, _gpu_tensors
from ringfold._errors import InvalidArgumentError

_LINE = 64


def _without_repeats(x: Any, strides: Sequence[int]) -> Any:
    """So that a copy of a broadcast view is no larger than what it views."""
    return x[tuple(slice(1 if stride == 0 else None) for stride in strides[:-1])]


def _has_dense_rows(name: str, shape: Sequence[int], strides: Sequence[int], unit: int) -> bool:
    return name.startswith("lse") or shape[-1] < 2 or strides[-1] == unit


def _with_axes(name: str, x: Any) -> Any:
    if x.ndim == 0 and name != "attn_mask":
        raise InvalidArgumentError(f"{name} is a scalar; expected a tensor with axes")
    return x if x.ndim else x[None]


class Host:
    """Tensors on a device that has no engine are copied here."""

    device, stream = -1, 0

    def take(self, name: str, value: object) -> Any:
        """An array that the engine can read. It is a view, if the vectors are dense."""
        x = _with_axes(name, _arrays.to_numpy(name, value))
        is_plain = x.flags.aligned and x.dtype.isnative and min(x.strides) >= 0
        if is_plain and _has_dense_rows(name, x.shape, x.strides, x.itemsize):
            return x
        dense = _without_repeats(_arrays.bits(x), x.strides).astype(f"u{x.itemsize}", order="C")
        return np.broadcast_to(dense.view(x.dtype.newbyteorder("=")), x.shape)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return np.empty(shape, _arrays.numpy_dtype(dtype))

    def tensor(self, model: Any, shape: Sequence[int], dtype: Any) -> Any:
        """As `empty`, but PyTorch's, like `model`."""
        return model.new_empty(shape, dtype=dtype)

    def export(self, x: Any) -> object:
        return _arrays.bits(x)

    def send(self, x: Any) -> Any:
        """A small, dense NumPy array, on the device. It does not wait."""
        return x

    def page(self, size: int) -> tuple[Any, int]:
        """Bytes that begin a cache line, and their address."""
        memory = np.empty(size + _LINE, np.uint8)
        skipped = -(address := memory.ctypes.data) % _LINE
        return memory[skipped : skipped + size], address + skipped


class Gpu:
    """Memory comes from PyTorch's allocator, and work goes on its current stream."""

    def __init__(self, index: int, model: Any) -> None:
        import torch

        self.device, self.current = index, _gpu_tensors.Stream(model)
        self.stream = self.current.handle
        self.export = torch._C._to_dlpack  # `__dlpack__` is slower, and may synchronise.

    def take(self, name: str, value: Any) -> Any:
        if _gpu_tensors.index_of(value) == self.device:
            _arrays.check_tensor(name, value)
            x = _with_axes(name, value.detach().resolve_neg())
            if _has_dense_rows(name, x.shape, x.stride(), 1):
                return x
        elif _gpu_tensors.index_of(value) is not None:
            _arrays.check_tensor(name, value)
            x = _with_axes(name, value.detach())
        else:
            x = _arrays.to_torch(np.require(HOST.take(name, value), requirements="W"))
        few = _without_repeats(x, x.stride())
        return self.empty(few.shape, _arrays.dtype_name(x.dtype)).copy_(few).expand(x.shape)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return self.current.empty(tuple(shape), dtype)

    def tensor(self, model: Any, shape: Sequence[int], dtype: Any) -> Any:
        return self.empty(shape, _arrays.dtype_name(dtype))

    def send(self, x: Any) -> Any:
        return self.empty(x.shape, x.dtype.name).copy_(_arrays.to_torch(x), non_blocking=True)

    def page(self, size: int) -> tuple[Any, int]:
        memory = self.empty((size,), "uint8")
        return memory, memory.data_ptr()


HOST = Host()
Place: TypeAlias = Host | Gpu


def of(model: object) -> Place:
    index = _gpu_tensors.index_of(model)
    return HOST if index is None else Gpu(index, model)


def address(x: Any) -> int:
    return int(x.data_ptr() if _arrays.is_tensor(x) else x.ctypes.data)


def exported(place: Place, arrays: Mapping[str, Any]) -> dict[str, tuple[object, int | None]]:
    """As the bindings take them."""
    return {name: (place.export(x), _arrays.data_type(x.dtype)) for name, x in arrays.items()}
