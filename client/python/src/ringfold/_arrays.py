"""NumPy arrays and PyTorch tensors as row-major bytes, and back."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ringfold import _schema
from ringfold._errors import InvalidArgumentError, UnsupportedError

Bytes = NDArray[np.uint8]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@functools.lru_cache(64)
def dtype_name(dtype: Any) -> str:
    """The name of a type that is given by name, or as NumPy's or PyTorch's."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)


@functools.cache
def data_type(dtype: Any) -> int | None:
    """The API's number for NumPy's or PyTorch's type."""
    return _schema.enum("DataType").get(dtype_name(dtype))


def _check_dtype(name: str, dtype: object) -> None:
    if data_type(dtype) is None:
        raise InvalidArgumentError(
            f"{name} has type {dtype}; expected one of {', '.join(_schema.enum('DataType'))}"
        )


def _not_dense(name: str, error: Exception) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is not a dense array: {error}")


def check_tensor(name: str, tensor: Any) -> None:
    import torch

    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"{name} requires grad, but this call computes no gradients: "
            "make it under torch.no_grad(), detach the tensor, or use ringfold.torch"
        )
    _check_dtype(name, tensor.dtype)


def _from_tensor(name: str, tensor: Any) -> NDArray[Any]:
    import torch

    check_tensor(name, tensor)
    try:
        if tensor.dtype == torch.bfloat16:
            bits = tensor.resolve_neg().view(torch.int16).numpy(force=True)
            return np.asarray(bits.view(ml_dtypes.bfloat16))
        return np.asarray(tensor.numpy(force=True))
    except (TypeError, RuntimeError) as error:  # Sparse, nested or meta.
        raise _not_dense(name, error) from error


def to_numpy(name: str, value: object) -> NDArray[Any]:
    """A view of `value`. It is a copy only if that is on another device, or is not an array."""
    if is_tensor(value):
        return _from_tensor(name, value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _not_dense(name, error) from error
    _check_dtype(name, array.dtype)
    return array


@functools.cache
def _unsigned(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}").newbyteorder(dtype.byteorder)


def bits(array: NDArray[Any]) -> NDArray[Any]:
    """A view as unsigned integers. NumPy copies strided bfloat16 an element at a time."""
    return array.view(_unsigned(array.dtype))


def is_as_sent(array: NDArray[Any]) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative and sys.byteorder == "little"


def copy(array: NDArray[Any], target: Bytes) -> None:
    """Writes the little-endian, row-major bytes to the start of `target`."""
    np.ndarray(array.shape, f"<u{array.itemsize}", target.data)[...] = bits(array)


def _gathered(array: NDArray[Any]) -> NDArray[Any]:
    return array if is_as_sent(array) else bits(array).astype(f"<u{array.itemsize}", order="C")


def to_bytes(array: NDArray[Any]) -> bytes:
    """A copy of the little-endian, row-major bytes."""
    return _gathered(array).tobytes()


def parts(array: NDArray[Any], limit: int) -> Iterator[NDArray[Any]]:
    """Views of at most `limit` bytes each, which hold the elements in row-major order."""
    if array.size == 0:
        return
    if array.nbytes <= limit:
        yield array
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = limit // (array.nbytes // len(array))
    for i in range(0, len(array), max(rows, 1)):
        yield from parts(array[i : i + rows] if rows else array[i], limit)


def pieces(array: NDArray[Any], limit: int) -> Iterator[Bytes]:
    """The little-endian, row-major bytes, at most `limit` at a time.

    The pieces of a contiguous array are views. Any other is gathered a piece at a time.
    """
    return (bytes_of(_gathered(part)) for part in parts(array, limit))


def bytes_of(array: NDArray[Any]) -> Bytes:
    """A view of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


def to_torch(array: NDArray[Any]) -> Any:
    """A tensor with the same memory."""
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def like(model: Any, array: NDArray[Any]) -> Any:
    """`array` as the kind of array that `model` is, on its device."""
    if not is_tensor(model) or is_tensor(array):
        return array
    return to_torch(array) if model.is_cpu else to_torch(array).to(model.device)
