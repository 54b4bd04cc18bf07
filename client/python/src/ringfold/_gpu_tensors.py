"""What the device path and the engine ask of PyTorch."""

import contextlib
import sys
from typing import Any

from ringfold import _arrays


def index_of(value: Any) -> int | None:
    """The NVIDIA GPU that a dense tensor is on, or None."""
    if not _arrays.is_tensor(value) or not value.is_cuda or value.is_sparse or value.is_nested:
        return None
    import torch

    return None if torch.version.hip else int(value.device.index)


def keeping_device() -> contextlib.AbstractContextManager[Any]:
    """Restores PyTorch's current GPU, which is whichever the driver's calls have made current."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return contextlib.nullcontext()
    return torch.cuda.device(torch.cuda.current_device())  # type: ignore[no-any-return]


class Stream:
    """The calling thread's present stream for a tensor's GPU. Other threads may then use it."""

    def __init__(self, tensor: Any) -> None:
        import torch

        self._device, self._stream = tensor.device, torch.cuda.current_stream(tensor.device)
        self.handle = int(self._stream.cuda_stream)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        import torch

        return torch.cuda.stream(self._stream)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Call it within `current`."""
        import torch

        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def is_capturing(self) -> bool:
        import torch

        is_current = torch.cuda.current_stream() == self._stream
        with contextlib.nullcontext() if is_current else self.current():
            return bool(torch.cuda.is_current_stream_capturing())

    def claim(self, tensor: Any) -> None:
        """Keeps the allocator from using a tensor's memory again before this stream is past it."""
        tensor.record_stream(self._stream)

    def wait_for(self, other: "Stream") -> None:
        self._stream.wait_stream(other._stream)
