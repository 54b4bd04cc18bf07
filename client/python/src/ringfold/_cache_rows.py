"""One layer's contexts, one for each row of the batch, and the calls that carry out a plan.

Queries, keys and values come as [B,H,S,D], and results go as [B,S,H,D]. Values are None where they
are latent.
"""

import atexit
import contextlib
import dataclasses
import functools
import queue
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from ringfold._cache_plans import Lookback, Plan, refusal
from ringfold._context import Context
from ringfold._errors import RingfoldError
from ringfold._options import CallOptions, ContextOptions, StepOptions

_MOST_HEADS = 4096  # In one call.
_DROP_SECONDS = 5


class _Dropper:
    """Drops the contexts of collected caches, on a thread of its own.

    The collector may run on any thread, in the middle of a call and under its locks. So a finalizer
    only puts the contexts in a `SimpleQueue`, which is reentrant and never blocks.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[list[Context] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def watch(self, owner: object, contexts: list[Context]) -> None:
        """Drops what the list holds when `owner` is collected."""
        weakref.finalize(owner, self._queue.put, contexts).atexit = False  # type: ignore[misc]
        with self._starting:
            if self._thread is None or not self._thread.is_alive():  # A fork has no threads.
                self._thread = threading.Thread(target=self._run, name="ringfold-drop", daemon=True)
                self._thread.start()
                atexit.register(self._finish, self._thread)

    def _run(self) -> None:
        while (contexts := self._queue.get()) is not None:
            while contexts:
                with contextlib.suppress(RingfoldError):  # Then it is left to expire.
                    contexts.pop().drop(retries=0, timeout=_DROP_SECONDS)

    def _finish(self, thread: threading.Thread) -> None:
        self._queue.put(None)
        thread.join(_DROP_SECONDS)


_dropper = _Dropper()


@dataclasses.dataclass(frozen=True)
class Store:
    """Where contexts are made. Copies of a cache share it."""

    client: Any
    """A `Client` or an `Engine`."""
    options: ContextOptions

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _packed(x: Tensor, places: tuple[Tensor, Tensor] | None) -> Tensor:
    """[T,H,D], without the padding."""
    if places is not None:
        return x[places[0], :, places[1]]
    return x.transpose(1, 2).flatten(0, 1)


class Rows:
    """A deep copy forks the contexts. They are dropped once this is collected."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.contexts: list[Context] = []  # Changed only in place, since the dropper has it too.
        _dropper.watch(self, self.contexts)

    def __deepcopy__(self, memo: object) -> "Rows":
        twin = Rows(self.store)
        twin.contexts.extend(context.fork() for context in self.contexts)
        return twin

    def create(self, k: Tensor, options: ContextOptions) -> None:
        """Replaces the contexts by empty ones, for keys like `k`."""
        self.drop()
        batch, heads, _, dim = k.shape
        spec: dict[str, Any] = {"kv_heads": heads, "head_dim": dim, "dtype": k.dtype}
        for _ in range(batch):
            spec["beside"] = self.contexts[0] if self.contexts else None  # They share their steps.
            self.contexts.append(self.store.client.context(**spec, **self.store.options, **options))

    def drop(self, **options: Unpack[CallOptions]) -> None:
        while self.contexts:
            self.contexts.pop().drop(**options)

    def truncate(self, lengths: Sequence[int]) -> None:
        for context, length in zip(self.contexts, lengths, strict=True):
            if length != context.length:
                context.truncate(length)

    def select(self, rows: Sequence[int]) -> None:
        """A row that is chosen again is forked, and one that is not chosen is dropped."""
        unused = dict(enumerate(self.contexts))
        self.contexts[:] = [
            unused.pop(row) if row in unused else self.contexts[row].fork() for row in rows
        ]
        for context in unused.values():
            context.drop()

    def evict(self, like: Tensor) -> None:
        """Only a step frees pages, so this makes the smallest one, with keys like `like`."""
        if contexts := [context for context in self.contexts if context.length]:
            q = like.new_zeros(len(contexts), like.shape[1], like.shape[3])
            self.store.client.step(contexts, q, window=(0, 0))

    def append(self, plan: Plan, k: Tensor, v: Tensor | None) -> None:
        if plan.counts is None or any(plan.counts):
            k, v = _packed(k, plan.places), None if v is None else _packed(v, plan.places)
            self.store.client.step(self.contexts, None, k, v, appended=plan.counts)

    def check(self, plan: Plan) -> None:
        if [context.length for context in self.contexts] != plan.held:
            raise refusal("a step after one that failed for some of the rows")

    def decode(self, plan: Plan, q: Tensor, k: Tensor, v: Tensor, scores: StepOptions) -> Tensor:
        """`attend` for the common case, in which each microsecond counts once for every layer."""
        self.check(plan)
        qkv = q.squeeze(2), k.squeeze(2), v.squeeze(2)
        out: Tensor = self.store.client.step(
            self.contexts, *qkv, **plan.steps[0].options, **scores
        )[0]
        return out.unsqueeze(1)

    def attend(
        self, plan: Plan, q: Tensor, k: Tensor | None, v: Tensor | None, scores: StepOptions
    ) -> Tensor:
        """Makes the plan's steps. Without `k` the contexts have the new tokens already."""
        batch, heads, queries, _ = q.shape
        step, (rows, options) = self.store.client.step, plan.steps[0]
        if rows is None and (plan.places is None or not plan.causal):
            q = _packed(q, None)
            if k is not None:
                k, v = _packed(k, plan.places), None if v is None else _packed(v, plan.places)
            if k is not None and plan.counts is not None:
                step = functools.partial(step, appended=plan.counts, queries=[queries] * batch)
            out: Tensor = step(self.contexts, q, k, v, **options, **scores)[0]
            return out.view(batch, queries, heads, -1)

        out = q.new_zeros(batch, queries, heads, self.contexts[0].info.spec.value_dim)
        for rows, options in plan.steps:
            contexts, counts, places = self.contexts, plan.counts, plan.places
            if rows is not None:
                contexts, counts = [contexts[row] for row in rows], [1] * len(rows)
                places = (index := torch.tensor(rows, device="cpu"), torch.zeros_like(index))
            assert places is not None
            if len(places[0]):
                qkv = (None if x is None else _packed(x, places) for x in (q, k, v))
                appended = None if k is None else counts
                out[places] = step(
                    contexts, *qkv, appended=appended, queries=counts, **options, **scores
                )[0]
        return out

    def attend_in_parts(
        self, plan: Plan, q: Tensor, k: Tensor, v: Tensor, scores: StepOptions
    ) -> Tensor:
        """Attends to the new tokens and to the earlier ones apart, and appends nothing."""
        out, lse = self.store.client.attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            out_dtype=torch.float32 if plan.lookbacks else None,
            **plan.among_new,
            **scores,
        )
        for lookback in plan.lookbacks:
            row, queries = lookback.row, lookback.queries
            past, past_lse = self._look_back(lookback, q[row, :, queries].transpose(0, 1), scores)
            weight = (past_lse - lse[row, :, queries].T).sigmoid()
            out[row, queries] = out[row, queries].lerp(past, weight[..., None])
        return out.to(q.dtype)  # type: ignore[no-any-return]

    def _look_back(
        self, lookback: Lookback, q: Tensor, scores: StepOptions
    ) -> tuple[Tensor, Tensor]:
        """Takes q [T,H,D], and gives out [T,H,Dv] and lse [T,H], in float32 and without sinks."""
        context, heads = self.contexts[lookback.row], q.shape[1]
        options: StepOptions = {**scores, "sinks": None, "out_dtype": torch.float32}
        if lookback.slides or lookback.first_key:
            options |= {"window": (0, -1), "diagonal": lookback.first_key}
        if lookback.slides or not lookback.first_key:
            out, lse = context.attend(q, **options)
            return out, lse.T
        # A window slides from one query to the next. So these queries go as the heads of one.
        outs, lses = [], []
        for part in q.split(_MOST_HEADS // heads):
            out, lse = context.attend(part.transpose(0, 1).flatten(0, 1)[None], **options)
            outs.append(out.view(heads, len(part), -1))
            lses.append(lse.view(heads, len(part)))
        return torch.cat(outs, 1).transpose(0, 1), torch.cat(lses, 1).T
