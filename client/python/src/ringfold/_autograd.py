"""Attention as a PyTorch operation, under the drop-ins and the Transformers backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack, cast

import torch
from torch import Tensor

from ringfold import _arguments, _handles, _operators
from ringfold._client import Client
from ringfold._errors import InvalidArgumentError
from ringfold._handles import has_peers
from ringfold._options import RankOptions
from ringfold._ranks import Attender, Rank

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """Keeps `torch.compile` from tracing into a function."""
    return cast(F, torch.compiler.disable(function))


def attend(
    client: Attender, q: Tensor, k: Tensor, v: Tensor, **options: Unpack[RankOptions]
) -> tuple[Tensor, Tensor]:
    """`client.attention` as an operator. Dropout's seed is by default drawn from PyTorch."""
    return call(client, (q, k, v), options)


def call(
    client: Attender | None, qkv: Sequence[Tensor], options: Mapping[str, Any], **further: Any
) -> tuple[Tensor, Tensor]:
    """`attend`, with arguments that only the operators have. With a `group`, it needs no client."""
    q, k, v = qkv
    _arguments.check_tensor("q", q)
    _arguments.check_tensor("k", k)
    _arguments.check_tensor("v", v)
    progress = options.get("progress")
    if callable(progress) and not torch.compiler.is_compiling():
        # A handle needs a weak reference, which not every function allows.
        options = {**options, "progress": functools.partial(progress)}
    tensors, keywords = _arguments.encode(options)
    if client is not None:
        keywords["client"] = _handles.of(client)
    is_collective = "group" in further or "share" in keywords or has_peers(client)
    operator = _operators.collective_attention if is_collective else _operators.attention
    out, lse = operator(q, k, v, *tensors, **keywords, **further)
    return out, lse


def autocast(tensor: Tensor) -> Tensor:
    """What autocast would make of an input of PyTorch's own attention."""
    device = tensor.device.type
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    if enabled and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _fits(size: int, wanted: int) -> bool:
    return size == 1 or size == wanted


def unexpand(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A mask that broadcasts to `shape`, with as many axes and without the repeats of a view.

    One that requires grad keeps its repeats, since each has a gradient of its own.
    """
    misfits = [
        i for i in range(-min(mask.ndim, len(shape)), 0) if not _fits(mask.shape[i], shape[i])
    ]
    if misfits or mask.ndim > len(shape):
        raise InvalidArgumentError(
            f"attn_mask has shape {list(mask.shape)}; expected it to broadcast to {list(shape)}"
        )
    mask = mask[(None,) * (len(shape) - mask.ndim)]
    if mask.requires_grad and torch.is_grad_enabled():
        return mask
    return mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]


def blocking(client: object) -> Attender:
    if not isinstance(client, (Client, Rank)):
        raise InvalidArgumentError(
            f"client is {client!r:.100}; expected a ringfold.Client, Engine or Producer"
        )
    return client


def choose(client: Attender | None) -> Attender:
    """The client that a drop-in was given, or else the registered one."""
    if client is not None:
        return blocking(client)
    if _handles.registered is None:
        raise InvalidArgumentError(
            "there is no client: call ringfold.torch.register(client), or pass client="
        )
    return _handles.registered
