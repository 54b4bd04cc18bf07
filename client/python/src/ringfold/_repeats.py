"""Knowing a step that differs from an earlier one only in its contexts and its tensors' contents.

A model makes such a step for each token and layer, with the processor's caches cold. To check and
describe each anew would take longer than the kernel does. So clients and engines keep what they
made of a step that succeeded, under its *form*.
"""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ringfold import _options

T = TypeVar("T")

_MOST_KEPT = 64
_PLAIN = {bool, int, float, str, type(None)}


def _form_of_tensor(x: Any) -> Hashable:
    """Raises TypeError for any that is not an ordinary array."""
    if x is None:
        return None
    if type(x) is np.ndarray:
        return x.dtype, x.shape, x.strides
    if type(x) is not getattr(sys.modules.get("torch"), "Tensor", None):
        raise TypeError
    if x.requires_grad or x.is_neg() or not (address := x.data_ptr()):
        raise TypeError
    return x.dtype, x.shape, x.stride(), x.device, address % 4


def _form_of_option(value: object) -> Hashable:
    """With its type, since Python takes 1, 1.0 and True for equal, and the checks do not."""
    if type(value) is tuple:
        return tuple(map(_form_of_option, value))
    if type(value) not in _PLAIN:
        raise TypeError
    return type(value), value


def form(qkv: Sequence[object], options: Mapping[str, object]) -> Hashable:
    """None for a step that is not to be kept, such as one with tensors among its options."""
    if options and _options.tensors(options):  # Even a number or a tuple may be one.
        return None
    try:
        tensors = tuple(map(_form_of_tensor, qkv))
        return (tensors, *options, *map(_form_of_option, options.values()))
    except (TypeError, RuntimeError):  # PyTorch raises the second for a tensor without storage.
        return None


class Repeats(dict[Hashable, T]):
    """Threads may share it."""

    def keep(self, key: Hashable, repeat: T) -> None:
        if len(self) >= _MOST_KEPT:
            self.clear()
        self[key] = repeat
