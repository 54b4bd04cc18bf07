"""Cuts a model's batch into one rank's tokens, and keeps what attention needs of the whole."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringfold import _masks, _options, _shares
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._ranks import Rank

KEYWORD = "ringfold_shard"  # The model passes it on to its attention, checkpointed or not.
IGNORED = -100  # The label of a token that has no loss.

# The inputs with an axis of tokens, and what each holds for a token that is only a filler.
PER_TOKEN = {
    "input_ids": 0,
    "inputs_embeds": 1,
    "attention_mask": 1,
    "position_ids": 0,
    "token_type_ids": 0,
    "labels": IGNORED,
    "shift_labels": IGNORED,
}
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k")
# What a flattening collator adds for other kernels. The boundaries say the same.
_REDUNDANT = ("max_length_q", "max_length_k")


class Shard:
    """What a rank knows of the whole batch, of B rows and S tokens.

    It is not a dataclass, since FSDP copies those to cast their tensors.
    """

    def __init__(self, rank: Rank, whole: Mapping[str, Any], batch: int, length: int) -> None:
        device = _main_input(whole).device
        indices = torch.arange(length, device=device)
        self.rank = rank
        self.indices = _shares.shard(indices, rank.rank, rank.world, axis=0, order=rank.order)
        self.has_positions = "position_ids" in whole  # Otherwise they count from 0.
        self.positions: Tensor = whole.get("position_ids", indices[None])  # [B or 1,S]
        mask = whole.get("attention_mask")
        self.padding: Tensor | None = None if mask is None or mask.all() else mask.bool()  # [B,S]
        self.starts: Tensor | None = None  # [B or 1,S-1]: whether the next token starts a sequence.
        if any(name in whole for name in _BOUNDARIES):
            self.starts = _masks.cut_at(_boundaries(whole, batch * length), batch, length)
            self.starts = self.starts.to(device)
        # As in Transformers, position ids separate sequences only if there is no mask.
        self.is_packed = mask is None and bool((self.positions.diff() != 1).any())
        self.needs_restarts = self.is_packed and self._add_restarts()
        # How many labels count, for a model that shifts them and for one that does not.
        self.shifted_labels = _count(whole.get("shift_labels"))
        self.labels = _count(whole.get("labels"))

    def _add_restarts(self) -> bool:
        """Whether the position ids start a sequence where the boundaries do not."""
        jumps = self.positions.diff() != 1
        new = jumps if self.starts is None else jumps & ~self.starts
        if (new & ~_masks.restarts(self.positions)).any():
            raise UnsupportedError(
                "position_ids skip ahead or repeat, where Transformers starts a sequence only "
                "without a cache: give an attention_mask to keep one sequence, or cu_seq_lens_q"
            )
        self.starts = jumps if self.starts is None else jumps | self.starts
        return bool(new.any())

    def __repr__(self) -> str:
        return f"Shard({len(self.indices)} of {self.positions.shape[1]} tokens)"


def _count(labels: Tensor | None) -> Tensor | None:
    return None if labels is None else (labels != IGNORED).sum()


def _main_input(whole: Mapping[str, Any]) -> Any:
    return whole.get("input_ids", whole.get("inputs_embeds"))


def _boundaries(whole: Mapping[str, Any], tokens: int) -> Tensor:
    if "cu_seq_lens_q" not in whole:
        raise UnsupportedError("cu_seq_lens_k is given without cu_seq_lens_q; expected both")
    cuts: Tensor = whole["cu_seq_lens_q"]
    if cuts.ndim != 1 or len(cuts) < 2 or (cuts.diff() < 0).any():
        raise _options.invalid("cu_seq_lens_q", cuts, "two or more boundaries, in rising order")
    if not torch.equal(cuts, whole.get("cu_seq_lens_k", cuts)) or cuts[-1] != tokens:
        raise UnsupportedError("cu_seq_lens_q and cu_seq_lens_k must both cut all the tokens")
    return cuts


def _fingerprint(value: object) -> str:
    """Floating values are left out, since ranks may round or drop them differently."""
    if not isinstance(value, Tensor):
        return type(value).__name__
    if value.is_floating_point():
        return f"shape {list(value.shape)}"
    checksum = zlib.crc32(value.to("cpu", torch.int64).contiguous().numpy().tobytes())
    return f"shape {list(value.shape)} and checksum {checksum:08x}"


def _check_same(rank: Rank, whole: Mapping[str, Any]) -> None:
    if torch.utils.data.get_worker_info() is not None:
        raise UnsupportedError(
            "shard_batch is collective, so it cannot run in a DataLoader's worker: call it in the "
            "training loop"
        )
    first, *others = rank.all_gather({name: _fingerprint(x) for name, x in whole.items()})
    for index, other in enumerate(others, 1):
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise InvalidArgumentError(
                    f"{name} has {first.get(name, 'no value')} on rank 0, but "
                    f"{other.get(name, 'no value')} on rank {index}; expected the same whole "
                    "batch on every rank of the group"
                )


def _check_shapes(whole: Mapping[str, Any]) -> tuple[int, int]:
    """Returns the numbers of rows and of tokens."""
    if KEYWORD in whole:
        raise InvalidArgumentError("the batch is already a shard; expected the whole one")
    if ("input_ids" in whole) == ("inputs_embeds" in whole):
        raise InvalidArgumentError("expected exactly one of input_ids and inputs_embeds")
    for name, x in whole.items():
        if name in PER_TOKEN or name in _BOUNDARIES:
            if not isinstance(x, Tensor):
                raise _options.invalid(name, type(x), "a PyTorch tensor")
        elif name != "num_items_in_batch" and not isinstance(x, bool | int | float | str):
            raise UnsupportedError(
                f"shard_batch cannot cut {name}; it takes "
                f"{', '.join([*PER_TOKEN, *_BOUNDARIES])}, and plain values"
            )
    main, axes = _main_input(whole), 2 if "input_ids" in whole else 3
    if main.ndim != axes or not main.numel():
        raise InvalidArgumentError(
            f"{'input_ids' if axes == 2 else 'inputs_embeds'} has shape {list(main.shape)}; "
            f"expected {axes} axes that are not empty, with rows and then tokens"
        )
    batch, length = main.shape[:2]
    for name in PER_TOKEN.keys() & whole.keys() - {"inputs_embeds"}:
        shape = list(whole[name].shape)
        if shape != [batch, length] and (name, shape) != ("position_ids", [1, length]):
            raise InvalidArgumentError(
                f"{name} has shape {shape}; expected {[batch, length]}, one value for each token"
            )
    return batch, length


def cut(rank: Rank, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """This rank's keywords for the model. Every rank of the group must call it."""
    whole = {name: x for name, x in inputs.items() if x is not None}
    _check_same(rank, whole)  # First, so that all ranks go on to raise the same errors.
    batch, length = _check_shapes(whole)
    if "labels" in whole and "shift_labels" not in whole:
        whole["shift_labels"] = torch.nn.functional.pad(whole["labels"], (-1, 1), value=IGNORED)
    shard = Shard(rank, whole, batch, length)
    whole["position_ids"] = shard.positions
    # Without a mask, Transformers would take a jump in this rank's positions for a new sequence.
    whole.setdefault("attention_mask", shard.indices.new_ones(batch, length))
    if shard.shifted_labels is not None:
        whole.setdefault("num_items_in_batch", shard.shifted_labels)
    own = {
        name: x.index_select(1, shard.indices.to(x.device)) if name in PER_TOKEN else x
        for name, x in whole.items()
        if name not in (*_BOUNDARIES, *_REDUNDANT)
    }
    return own | {KEYWORD: shard}
