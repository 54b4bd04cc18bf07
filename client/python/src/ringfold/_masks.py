"""Transformers' masks, as Ringfold's compact rules.

Transformers describes a mask by a function of (batch, head, query, key), which it composes from a
few closures of its own. Those are recognised by their code. Any other function, from a model or a
newer Transformers, is evaluated into a dense mask, so an unknown rule costs time but is kept.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import masking_utils

from ringfold._options import AttentionOptions

Function = Callable[..., Any]


def _on_dense(name: str) -> Function:
    def method(mask: "LazyMask", *arguments: Any) -> Any:
        return getattr(mask.dense(), name)(*_densify(arguments))

    return method


class LazyMask:
    """Stands for the [B,1,queries,keys] mask that the `eager` implementation would get.

    Most models only pass it on, and then just its `rules` are used. If a model computes with it,
    the dense mask is built, and from then on stands in for the rules, since it may have changed.
    """

    compact: AttentionOptions | None  # The rules, unless they are a dense mask not yet built.
    keys: int  # No query sees a key from this index on, and the rules are for those before it.
    terms: "Terms | None"  # What the rules were made from, unless they are a dense mask.
    conditions: "Terms | None"  # The same, even if they are. None if a part is unknown.
    maybe_packed: bool  # Only a cache kept Transformers from looking at position_ids.
    ndim = 4

    def __init__(self, arguments: dict[str, Any]) -> None:
        """The arguments are those of Transformers' `eager_mask`."""
        self.shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        self.dtype, self.device = arguments["dtype"], arguments["device"]
        self.built: Tensor | None = None
        self.q_offset, self.kv_offset = arguments["q_offset"], arguments["kv_offset"]
        self.padding: Tensor | None = arguments["attention_mask"]
        self.plans: dict[object, Any] = {}  # A ContextCache's, for its layers to share.
        self._arguments = arguments

    @property
    def rules(self) -> AttentionOptions:
        if self.compact is None:
            self.compact = {"attn_mask": masking_utils.sdpa_mask(**self._arguments)}
        return self.compact

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = masking_utils.eager_mask(**self._arguments)
        return self.built

    def cast(self, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Self | None:
        """The same in another floating type, as FSDP makes of a layer's arguments. Or None."""
        stays = device is None or device == torch.device(self.device)
        if self.built is not None or dtype is None or not dtype.is_floating_point or not stays:
            return None
        twin = copy.copy(self)
        twin.dtype, twin._arguments = dtype, self._arguments | {"dtype": dtype}
        return twin

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*_densify(args), **_densify(kwargs or {}))


for _name in (
    *("getitem", "setitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + name for side in ("", "r", "i") for name in ("add", "sub", "mul", "truediv")),
):
    setattr(LazyMask, f"__{_name}__", _on_dense(f"__{_name}__"))


class Mask(Tensor):
    """A `LazyMask` that is a tensor, as some models check. `torch.compile` cannot make one."""

    lazy: LazyMask

    def __new__(cls, lazy: LazyMask) -> Self:
        mask = Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=lazy.dtype, device=lazy.device)
        mask.lazy = lazy
        return mask

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:  # Checkpointing detaches a layer's arguments.
            return Mask(args[0].lazy)
        if func is torch.ops.aten._to_copy.default and (cast := args[0].lazy.cast(**kwargs)):
            return Mask(cast)
        return func(*_densify(args), **_densify(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Mask(shape={list(self.shape)}, rules={list(self.lazy.rules)})"


def unwrap(mask: Tensor | LazyMask | None) -> Tensor | LazyMask | None:
    return mask.lazy if isinstance(mask, Mask) else mask


def _densify(tree: Any) -> Any:
    return tree_map(lambda x: y.dense() if isinstance(y := unwrap(x), LazyMask) else x, tree)


def expect(condition: Tensor, message: str) -> bool:
    """Whether it holds everywhere. A compiled graph cannot branch, so there it is asserted."""
    if torch.compiler.is_compiling():
        torch._assert_async(condition.all(), message)
        return True
    return bool(condition.all())


def _captured(function: Function, factory: str) -> dict[str, Any] | None:
    """The variables of `function`, if Transformers' function named `factory` made it."""
    maker, code = getattr(masking_utils, factory, None), getattr(function, "__code__", None)
    if maker is None or code is None or not any(code is x for x in maker.__code__.co_consts):
        return None
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(code.co_freevars, cells, strict=True))


def restarts(ids: Tensor) -> Tensor:
    """[B,S-1]: whether the next id goes back or is 0 again. One that skips or repeats does not."""
    last, following = ids[:, :-1], ids[:, 1:]
    return (following < last) | ((following == 0) & (last == 0))


def cut_at(boundaries: Tensor, batch: int, length: int) -> Tensor:
    """[B,S-1]: whether the next token is at one of the boundaries, which count through the rows."""
    tokens = torch.arange(batch * length, device=boundaries.device).view(batch, length)
    return torch.isin(tokens[:, 1:], boundaries)


def documents(starts: Tensor) -> Tensor:
    """Position ids under which token i + 1 starts a document where starts[:, i] is true."""
    return torch.nn.functional.pad(starts.long() + 1, (1, 0)).cumsum(-1)


@dataclass
class Terms:
    """The conditions of a mask function, all of which must hold."""

    left: list[int] = field(default_factory=list)  # Bounds on query - key.
    right: list[int] = field(default_factory=list)  # Bounds on key - query.
    packed: list[Tensor] = field(default_factory=list)  # [B,S]: each token's sequence.
    # The size, [B] first tokens, and the position ids if those are counted instead of indices.
    chunked: list[tuple[int, Tensor, Tensor | None]] = field(default_factory=list)
    positions: list[Tensor] = field(default_factory=list)  # [B,S]: position ids.

    def add(self, function: Function, remapped: Tensor | None = None) -> bool:
        """False if a part of `function` is unknown. It may be given `remapped` position ids."""
        made_by = functools.partial(_captured, function)
        if function is masking_utils.causal_mask_function:
            self.right.append(0)
        elif x := made_by("and_masks"):
            return all(self.add(term, remapped) for term in x["mask_functions"])
        elif x := made_by("sliding_window_overlay"):
            self.left.append(x["sliding_window"] - 1)
        elif x := made_by("sliding_window_bidirectional_overlay"):
            self.left.append(x["sliding_window"])
            self.right.append(x["sliding_window"])
        elif function is masking_utils.bidirectional_mask_function:
            pass
        elif x := made_by("chunked_overlay"):
            self.chunked.append((x["chunk_size"], x["left_padding"], remapped))
        elif remapped is not None:
            return False
        elif x := made_by("packed_sequence_mask_function"):
            self.packed.append(x["packed_sequence_mask"])
        elif x := made_by("remap_positions_for_packed_sequence"):
            self.positions.append(x["position_ids"])
            return self.add(x["mask_function"], x["position_ids"])
        else:
            return False
        return True

    def are_compact(self, self_attention: bool) -> bool:
        """Whether one window and one set of documents say the same."""
        if min(self.left + self.right, default=0) < 0:
            return False
        if not (self.packed or self.chunked or self.positions):
            return True
        if not self_attention:
            return False
        if self.packed and not self.positions and torch.compiler.is_compiling():
            return False  # A model's own sequence ids may come in any order.
        message = "the mask's sequences are not runs of tokens whose positions count up"
        if not all(expect(ids.diff() >= 0, message) for ids in self.packed):
            return False
        # Positions are as good as indices for a window, if they count up within each sequence.
        return all(
            any(
                expect((positions.diff() != 1) == (ids.diff() != 0), message) for ids in self.packed
            )
            for positions in self.positions
        )

    def window(self) -> AttentionOptions:
        """The rules for the bounds."""
        left, right = min(self.left, default=-1), min(self.right, default=-1)
        rules: AttentionOptions = {"causal": True} if right == 0 else {}
        if left >= 0 or right > 0:
            rules["window"] = (left, right)
        return rules

    def starts(self, length: int) -> Iterator[Tensor]:
        """For each term that has documents, [B,length-1]: whether the next token starts one."""
        for ids in self.packed:
            yield ids[:, :length].diff() != 0
        for size, first, positions in self.chunked:
            counts = torch.arange(length, device=first.device) if positions is None else positions
            yield (counts[..., 1:length] - first[:, None]) % size == 0


def _terms(function: Function) -> Terms | None:
    terms = Terms()
    try:
        return terms if terms.add(function) else None
    except KeyError:  # Transformers has renamed a variable.
        return None


def _compact(
    terms: Terms, padding: Tensor | None, queries: int, keys: int, q_offset: int, kv_offset: int
) -> tuple[AttentionOptions, int] | None:
    """The rules and the number of keys that they are for, if there are any that say the same."""
    if terms.right:  # A static cache ends in slots that are still empty.
        keys = min(keys, max(q_offset + queries + min(terms.right) - kv_offset, 1))
    if not terms.are_compact(queries == keys and q_offset == kv_offset == 0):
        return None

    rules = terms.window()
    if rules and q_offset - kv_offset != keys - queries:
        rules["diagonal"] = q_offset - kv_offset
    if starts := list(terms.starts(keys)):
        rules["position_ids"] = documents(functools.reduce(torch.logical_or, starts))
    if padding is not None:
        padding = torch.nn.functional.pad(padding, (0, kv_offset + keys - padding.shape[-1]))
        padding = padding[:, kv_offset:]
        if torch.compiler.is_compiling() or not padding.all():
            rules["key_mask"] = padding
    return rules, keys


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Function = masking_utils.causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Mask | LazyMask | None:
    """The function for Transformers' AttentionMaskInterface."""
    if isinstance(attention_mask, LazyMask):  # An outer model made it, as it would a 4-D tensor.
        return attention_mask
    # A static cache's offset is a tensor that it goes on to change.
    q_offset, kv_offset = (int(x) if isinstance(x, Tensor) else x for x in (q_offset, kv_offset))
    arguments = others | {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "allow_is_causal_skip": False,
        "dtype": dtype,
        "device": device,
    }
    terms, compact = _terms(mask_function), None
    if terms is not None:
        compact = _compact(terms, attention_mask, q_length, kv_length, q_offset, kv_offset)
    rules, keys = compact or (None, kv_length)
    if rules is not None and not rules and allow_is_bidirectional_skip:
        return None  # As for `eager`: some models count on it.
    # A ContextCache takes chunks as they are, so their dense mask waits until it is asked for.
    if rules is None and (terms is None or not terms.chunked or torch.compiler.is_compiling()):
        rules = {"attn_mask": masking_utils.sdpa_mask(**arguments)}
    mask = LazyMask(arguments)
    mask.compact, mask.keys, mask.conditions = rules, keys, terms
    mask.terms = None if compact is None else terms
    is_prompt = q_offset == 0 and q_length == keys
    mask.maybe_packed = attention_mask is None and "causal" in (rules or ()) and is_prompt
    return mask if torch.compiler.is_compiling() else Mask(mask)
