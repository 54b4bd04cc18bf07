"""Follows PyTorch's operations, to tell which tensors depend on a token's index in a tensor."""

import enum
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LOOKUPS = ("index", "_unsafe_index", "gather", "scatter", "take")  # How their names begin.


class _Origin(enum.IntEnum):
    NEITHER = 0  # Weights and constants.
    BATCH = 1
    INDEX = 2


class Origins(TorchDispatchMode):
    """An index starts as a range with one entry for each token, or as such a slice of a table."""

    def __init__(self, batch: Iterable[Tensor], tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tokens = tokens
        # By id. The tensor is kept, so that no other gets its id.
        self._origins = {id(x): (x, _Origin.BATCH) for x in batch}
        self.took_maximum = False  # Of integers from the batch.

    def is_index(self, x: object) -> bool:
        return self._origin(x) == _Origin.INDEX

    def _origin(self, x: object) -> _Origin:
        return self._origins[id(x)][1] if id(x) in self._origins else _Origin.NEITHER

    def _numbers_tokens(self, name: str, x: Tensor) -> bool:
        if name not in ("arange", "linspace", "cumsum", "slice", "narrow"):
            return False
        if self._tokens not in x.shape:
            return False
        return bool((x != x.narrow(x.shape.index(self._tokens), 0, 1)).any())

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        origin = max(map(self._origin, inputs), default=_Origin.NEITHER)
        if name.startswith(_LOOKUPS):
            # To move the batch's own values about by index, as experts do, adds nothing to them.
            values = [inputs[0], *filter(torch.is_floating_point, inputs)]
            origin = max(map(self._origin, values)) or origin
        if name in ("max", "amax") and origin and not inputs[0].is_floating_point():
            self.took_maximum = True
        for x in tree_leaves(result):
            if isinstance(x, Tensor):
                if origin:
                    self._mark(x, origin)
                elif self._numbers_tokens(name, x):
                    self._origins[id(x)] = (x, _Origin.INDEX)
        return result

    def _mark(self, x: Tensor, origin: _Origin) -> None:
        self._origins[id(x)] = (x, origin)
        if (base := x._base) is not None:  # An operation has written into a view.
            self._origins[id(base)] = (base, max(origin, self._origin(base)))
