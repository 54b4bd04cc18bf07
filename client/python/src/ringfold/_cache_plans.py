"""Turns a mask over a padded batch into steps on contexts that hold no padding.

Transformers counts windows and chunks by index, padding included, and a step has one window for
all its queries. A plan says how to get the first from the second. The layers that share a mask
share its plan, so it is made once in a forward pass.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ringfold import _masks
from ringfold._errors import UnsupportedError
from ringfold._options import AttentionOptions, StepOptions


class NotServedError(Exception):
    """A layer needs what contexts cannot do. The message completes "LlamaAttention ..."."""


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"a ContextCache cannot take {what}: use Transformers' own cache")


@dataclass(frozen=True, eq=False)
class Tokens:
    """The tokens that a layer has been given."""

    batch: int = 0
    length: int = 0
    real: Tensor | None = None
    """[B,length], on the CPU: which are not padding. None if all."""

    @classmethod
    def of(cls, real: Tensor) -> Self:
        return cls(len(real), real.shape[1], None if real.all() else real)

    def equals(self, other: "Tokens") -> bool:
        if (self.batch, self.length) != (other.batch, other.length):
            return False
        if self.real is None or other.real is None:
            return self.real is other.real
        return torch.equal(self.real, other.real)

    def first(self, length: int) -> "Tokens":
        if not length:
            return NO_TOKENS
        return Tokens(self.batch, length) if self.real is None else self.of(self.real[:, :length])

    def rows(self, rows: list[int]) -> "Tokens":
        return Tokens(len(rows), self.length) if self.real is None else self.of(self.real[rows])

    def counts(self, start: int = 0, end: int | None = None) -> list[int]:
        """For each row, how many of these tokens are not padding."""
        if self.real is None:
            return [(self.length if end is None else end) - start] * self.batch
        return self.real[:, start:end].sum(1).tolist()


NO_TOKENS = Tokens()


class Visibility(NamedTuple):
    """Which keys a query sees. Without `causal`, it is all that are not padding."""

    causal: bool
    padding: Tensor | None = None
    """[B,tokens]: zero marks padding."""
    first_key: int = 0
    """The layer of a sliding window shows no key before this."""
    left: int = -1
    """How many keys before its own a query sees. -1 is unbounded."""
    chunks: tuple[tuple[int, Tensor], ...] = ()
    """A size, and [B]: where each row's first chunk starts."""
    dense: Tensor | None = None
    """[B,queries,keys from `first_key` on]: true is visible. It stands in for the last two."""


class Step(NamedTuple):
    """One call that extends the contexts of some rows."""

    rows: list[int] | None
    """None for all."""
    options: StepOptions


class Lookback(NamedTuple):
    """Some queries of a row, which see its context from `first_key` to the end."""

    row: int
    queries: list[int]
    first_key: int
    slides: bool
    """Each query's first key is one after that of the query before."""


@dataclass(eq=False)
class Plan:
    before: Tokens
    after: Tokens
    causal: bool
    held: list[int]
    """The contexts' lengths before it."""
    counts: list[int] | None = None
    """Each row's new tokens that are not padding. None if none is padding."""
    places: tuple[Tensor, Tensor] | None = None
    """The rows of those tokens, and their indices among the new ones."""
    steps: list[Step] = field(default_factory=list)
    """If there are none, the result is attention among the new tokens, merged with lookbacks."""
    among_new: AttentionOptions = field(default_factory=AttentionOptions)
    lookbacks: list[Lookback] = field(default_factory=list)
    is_decoding: bool = False
    """It is one step, in which each row has earlier tokens and gets one more."""


def _with_new(before: Tokens, batch: int, added: int, padding: Tensor | None) -> Tokens:
    total = before.length + added
    after = Tokens(batch, total)
    if padding is not None:
        real = padding.to("cpu", torch.bool, copy=True).expand(batch, -1)
        after = Tokens.of(torch.nn.functional.pad(real, (0, total - real.shape[1])))
    if not after.first(before.length).equals(before):
        raise refusal("an attention_mask that has changed for the tokens in the cache")
    return after


def _step(rows: list[int] | None, queries: int, left: int | None) -> Step:
    options: StepOptions = {"causal": True} if queries > 1 else {}
    if left is not None:
        options["window"] = (left, 0)
    return Step(rows, options)


def _lookbacks(row: int, first_keys: list[tuple[int, int]]) -> list[Lookback]:
    """Cuts pairs (query, its first key) into runs in which that key stays or slides."""
    runs: list[Lookback] = []
    for query, key in first_keys:
        last = runs[-1] if runs else None
        if last is not None and len(last.queries) == 1 and key == last.first_key + 1:
            last = runs[-1] = last._replace(slides=True)
        if last is not None and key == last.first_key + last.slides * len(last.queries):
            last.queries.append(query)
        else:
            runs.append(Lookback(row, [query], key, slides=False))
    return runs


def _bound_by_rules(plan: Plan, visibility: Visibility) -> Tensor:
    """[B,queries]: the first key that each sees. Adds the chunks to `among_new`."""
    indices = torch.arange(plan.before.length, plan.after.length, device="cpu")
    indices = indices.expand(plan.after.batch, -1)
    lowest = torch.full_like(indices, visibility.first_key)
    if visibility.left >= 0:
        lowest = lowest.maximum(indices - visibility.left)
    starts = torch.zeros_like(indices[:, 1:], dtype=torch.bool)
    for size, first in visibility.chunks:
        within = (indices - first.cpu()[:, None]) % size
        lowest, starts = lowest.maximum(indices - within), starts | (within[:, 1:] == 0)
        plan.among_new["position_ids"] = _masks.documents(starts)
    return lowest


def _bound_by_mask(plan: Plan, dense: Tensor, first_key: int, real: Tensor) -> Tensor:
    """The same for the earlier keys, of which a query must see all from some key on."""
    past = plan.before.length
    earlier, new = dense.tensor_split([past - first_key], dim=2)
    plan.among_new = {"attn_mask": new[:, None]}
    earlier = earlier.cpu()
    is_reached = earlier.cumsum(2) > 0
    if not torch.equal(earlier, is_reached & real[:, None, first_key:past]):
        raise NotServedError("has a mask that skips some of the earlier tokens")
    return past - is_reached.sum(2)


def _pads_after_a_token(plan: Plan) -> bool:
    """Such padding has a result too, which a convolution or a label may read."""
    if plan.places is None or (real := plan.after.real) is None:
        return False
    return bool((~real & (real.cumsum(1) > 0))[:, plan.before.length :].any())


def _add_bounded_steps(plan: Plan, visibility: Visibility) -> None:
    """For queries that may each have their own window, once the padding is gone."""
    past, total, real = plan.before.length, plan.after.length, plan.after.real
    if real is None:
        real = torch.ones(plan.after.batch, total, dtype=torch.bool, device="cpu")
    is_real, fits_steps = real[:, past:], not _pads_after_a_token(plan)
    if (dense := visibility.dense) is None:
        lowest = _bound_by_rules(plan, visibility)
    else:
        lowest = _bound_by_mask(plan, dense, visibility.first_key, real)
        fits_steps &= total - past == 1 and torch.equal(dense[:, :, -1].cpu(), is_real)

    in_context = torch.nn.functional.pad(real.cumsum(1), (1, 0))  # Each token's index there.
    own_keys, first_keys = in_context[:, past:total], in_context.gather(1, lowest)
    windows = own_keys - first_keys
    widest = int((windows * is_real).max())
    if fits_steps and ((windows == own_keys.clamp(max=widest)) | ~is_real).all():
        is_needed = bool((first_keys * is_real).any())
        plan.steps.append(_step(None, total - past, widest if is_needed else None))
    elif fits_steps and total - past == 1:
        for left in windows[is_real].unique().tolist():
            rows = ((windows == left) & is_real).nonzero()[:, 0].tolist()
            plan.steps.append(_step(rows, 1, left))
    else:
        for row, looks_back in enumerate(first_keys < own_keys[:, :1]):
            pairs = looks_back.nonzero()[:, 0].tolist(), first_keys[row, looks_back].tolist()
            plan.lookbacks += _lookbacks(row, list(zip(*pairs, strict=True)))


def make(before: Tokens, batch: int, added: int, visibility: Visibility) -> Plan:
    """For `added` new tokens in each row. If attention is causal, they are the queries too."""
    after, past = _with_new(before, batch, added, visibility.padding), before.length
    plan = Plan(before, after, visibility.causal, after.counts(0, past))
    if after.real is not None and not (new := after.real[:, past:]).all():
        rows, indices = new.nonzero().unbind(1)
        plan.counts, plan.places = after.counts(past), (rows, indices)
        plan.among_new["key_mask"] = new
    if not visibility.causal:
        plan.steps.append(Step(None, {}))
        return plan

    plan.among_new["causal"] = True
    left = visibility.left if 0 <= visibility.left < after.length - 1 else None
    if left is not None:
        plan.among_new["window"] = (left, 0)
    hides_more = visibility.first_key > (0 if left is None else max(past - left, 0))
    is_uneven = visibility.chunks or visibility.dense is not None or _pads_after_a_token(plan)
    if is_uneven or hides_more or (left is not None and after.real is not None):
        _add_bounded_steps(plan, visibility)
    else:
        plan.steps.append(_step(None, added, left))
    is_one_step = len(plan.steps) == 1 and plan.steps[0].rows is None
    plan.is_decoding = is_one_step and added == 1 and past > 0 and plan.places is None
    return plan
