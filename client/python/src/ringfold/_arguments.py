"""The keywords of a call as the arguments of an operator, and back.

Dynamo traces `encode`, so it reads no tensor. It checks types, and leaves values to the client.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringfold import _arrays, _handles, _options
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._shares import Share

# The optional tensors, which follow the required ones in this order.
TENSORS = (
    "attn_mask",
    "sinks",
    "alibi_slopes",
    "key_mask",
    "position_ids",
    "kv_valid_length",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "block_mask",
    "block_patterns",
    "key_indices",
    "drawn_seed",
)
_PLACES = {name: i for i, name in enumerate(TENSORS[:-1])}
_PLACES["attention_mask"] = _PLACES["key_mask"]
_OUT_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise _options.invalid(name, type(value), "a torch.Tensor")
    if value.is_nested:
        raise UnsupportedError(f"{name} is nested; flash_attn_varlen_func takes packed input")


def check_axes(expected: str, axes: range, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        if tensor.ndim not in axes:
            raise InvalidArgumentError(
                f"{name} has shape {list(tensor.shape)}; expected {expected}"
            )


def _tensor(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(value)
    array = _arrays.to_numpy(name, value)
    tensor: Tensor = _arrays.to_torch(np.array(array, array.dtype.newbyteorder("=")))
    return tensor


def flag(name: str, value: object) -> bool:
    return bool(value) if isinstance(value, (bool, torch.SymBool)) else _options.flag(name, value)


def _number(name: str, value: object) -> object:
    if isinstance(value, (float, torch.SymFloat)):
        return value
    return float(integer(name, value)) if type(value) is int else _options.number(name, value)


def integer(name: str, value: Any) -> Any:
    # To Dynamo a dynamic size is an int, and to test its range would constrain it.
    if type(value) is int and (torch.compiler.is_dynamo_compiling() or abs(value) < 2**63):
        return value
    if isinstance(value, torch.SymInt):
        return value
    return _options.integer(name, value)


def pair(name: str, value: Any) -> list[Any]:
    sides = value if isinstance(value, (tuple, list)) else _options.integers(name, value)
    if len(sides) != 2:
        raise _options.invalid(name, value, "a pair of integers")
    return [integer(name, sides[0]), integer(name, sides[1])]


def _ranges(name: str, value: object) -> list[Any]:
    if not isinstance(value, Iterable):
        raise _options.invalid(name, value, "pairs (first, past the last)")
    return [bound for item in value for bound in pair(f"one of {name}", item)]


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _options.invalid(name, value, "a string")
    return value


def _seed(name: str, value: object) -> int:
    """With the same bits, since an operator's integers are signed."""
    seed = value if type(value) is int and 0 <= value < 2**64 else _options._seed(name, value)
    return seed - 2**64 if seed >= 2**63 else seed


def _dtype(name: str, value: object) -> torch.dtype:
    if isinstance(value, torch.dtype):
        return value
    if not isinstance(value, str):
        _options.dtype(name, value)
    if (known := _OUT_DTYPES.get(_arrays.dtype_name(value))) is None:
        raise _options.invalid(name, value, f"one of {', '.join(_OUT_DTYPES)}")
    return known


def _share(name: str, value: object) -> str:
    if not isinstance(value, Share):
        raise _options.invalid(name, value, "a ringfold.Share")
    return _handles.of(value)


def _progress(name: str, value: object) -> str:
    if not callable(value):
        raise _options.invalid(name, value, "a function")
    return _handles.of(value)


# For each keyword, its type in the schema and what converts to that.
_KEYWORDS: dict[str, tuple[str, Callable[[str, Any], object]]] = {
    "causal": ("bool", flag),
    "window": ("SymInt[]", pair),
    "diagonal": ("str", _text),
    "block_size": ("SymInt[]", pair),
    "scale": ("float", _number),
    "softcap": ("float", _number),
    "dropout": ("float", _number),
    "seed": ("SymInt", _seed),
    "layout": ("str", _text),
    "lse_layout": ("str", _text),
    "lse_base": ("str", lambda _, value: "2" if value == 2 else str(value)),
    "out_dtype": ("ScalarType", _dtype),
    "strategy": ("str", _text),
    "ulysses_degree": ("SymInt", integer),
    "order": ("str", _text),
    "ranges": ("SymInt[]", _ranges),
    "kv_ranges": ("SymInt[]", _ranges),
    "share": ("str", _share),
    "path": ("str", _text),
    "timeout": ("float", _number),
    "retries": ("SymInt", integer),
    "label": ("str", _text),
    "timeline": ("bool", flag),
    "progress": ("str", _progress),
}

# The operators have these too. `offset` is a `diagonal` that is a number, `group` names a process
# group, and `_varlen` explains the lengths.
_FURTHER = "SymInt offset", "str client", "str group", "SymInt max_seqlen_q", "SymInt max_seqlen_k"

SCHEMA = ", ".join(
    [f"Tensor? {name}=None" for name in TENSORS]
    + ["*"]
    + [f"{kind}? {name}=None" for name, (kind, _) in _KEYWORDS.items()]
    + [f"{argument.replace(' ', '? ')}=None" for argument in _FURTHER]
)


def encode(options: Mapping[str, Any]) -> tuple[list[Tensor | None], dict[str, Any]]:
    """The tensors of `TENSORS` and the keywords. Dropout without a seed draws one from PyTorch."""
    tensors: list[Tensor | None] = [None] * len(TENSORS)
    keywords: dict[str, Any] = {}
    for name, value in options.items():
        if name in _KEYWORDS:
            if name == "diagonal" and value is not None and not isinstance(value, str):
                keywords["offset"] = integer(name, value)
            elif value is not None:
                keywords[name] = _KEYWORDS[name][1](name, value)
        elif (place := _PLACES.get(name.lower())) is None:
            _options.check_names([name], _options.RankOptions)
        elif value is not None:
            if tensors[place] is not None:
                raise InvalidArgumentError(f"{TENSORS[place]} is given twice, once as {name!r}")
            tensors[place] = _tensor(name, value)
    if "dropout" in keywords and keywords["dropout"] != 0 and "seed" not in keywords:
        if "share" in keywords:
            raise InvalidArgumentError(
                "dropout with a share needs seed=, the same in all producers"
            )
        tensors[-1] = torch.randint(2**63 - 1, (), device="cpu")
    return tensors, keywords


def decode(tensors: Iterable[Tensor | None], keywords: dict[str, Any]) -> dict[str, Any]:
    """Turns an operator's `keywords` into those of a call, with its optional tensors."""
    for name, tensor in zip(TENSORS, tensors, strict=False):
        if tensor is not None:
            keywords[name] = tensor
    for name in keywords.keys() & _DECODERS.keys():
        keywords[name] = _DECODERS[name](keywords[name])
    if "offset" in keywords:
        keywords["diagonal"] = keywords.pop("offset")
    return keywords


def _pairs(bounds: list[int]) -> list[tuple[int, int]]:
    return list(zip(bounds[::2], bounds[1::2], strict=True))


_DECODERS: dict[str, Callable[[Any], object]] = {
    "seed": lambda seed: seed % 2**64,
    "ranges": _pairs,
    "kv_ranges": _pairs,
    **{name: functools.partial(_handles.find, name) for name in ("client", "share", "progress")},
}
