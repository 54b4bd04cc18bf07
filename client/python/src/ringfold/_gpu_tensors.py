"""What the device path asks of PyTorch."""

import contextlib
from typing import Any

from ringfold import _arrays


def index_of(value: Any) -> int | None:
    """The NVIDIA GPU that a dense tensor is on, or None."""
    if not _arrays.is_tensor(value) or not value.is_cuda or value.is_sparse or value.is_nested:
        return None
    import torch

    return None if torch.version.hip else int(value.device.index)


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

        with torch.cuda.device(self._device):
            return bool(torch.cuda.is_current_stream_capturing())

    def wait_for(self, other: "Stream") -> None:
        self._stream.wait_stream(other._stream)
