"""An engine's contexts, whose pages are in the process."""

import dataclasses
import functools
import itertools
import math
import secrets
import time
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import numpy as np

from ringfold import (
    _arrays,
    _context_calls,
    _engine_files,
    _files,
    _options,
    _places,
    _replies,
    _session,
    _settings,
    _step_keys,
    _steps,
)
from ringfold._context import Context
from ringfold._errors import InvalidArgumentError, NotFoundError, UnsupportedError
from ringfold._lse import Padding
from ringfold._options import CallOptions, ContextOptions, StepOptions
from ringfold._paged_calls import Format, PagedCall
from ringfold._pages import Table
from ringfold._replies import ContextInfo, ContextSpec, Phases, Result, Summary
from ringfold._session import Session, Watch

if TYPE_CHECKING:
    from ringfold._engine import Engine

A = TypeVar("A")


class EngineContext(Context):
    def __init__(self, engine: "Engine", spec: ContextSpec, format: Format, table: Table) -> None:
        self._engine, self._spec, self._format, self._table = engine, spec, format, table
        self._id, self._version, self._draft = secrets.token_hex(16), 0, None
        self._last_used, self._end = time.monotonic(), ""
        engine._contexts.add(self)

    @property
    def id(self) -> str:
        return self._id

    @property
    def length(self) -> int:
        return self._table.length

    @property
    def info(self) -> ContextInfo:
        return ContextInfo(
            id=self._id,
            spec=self._spec,
            length=self.length,
            bytes=self._table.bytes,
            idle_seconds=time.monotonic() - self._last_used,
            replica_address="",
            version=self._version,
            evicted=self._table.evicted,
        )

    def truncate(self, length: int, **options: Unpack[CallOptions]) -> None:
        with self._engine._turn():
            length = self._check_prefix(length, options)
            self._version += length < self.length
            self._table.truncate(length)
            self._draft = None

    def fork(self, length: int | None = None, **options: Unpack[CallOptions]) -> Self:
        with self._engine._turn():
            length = self._check_prefix(self.length if length is None else length, options)
            return type(self)(self._engine, self._spec, self._format, self._table.prefix(length))

    def save(self, path: _files.Name, **options: Unpack[CallOptions]) -> None:
        with self._engine._turn():
            self._check_prefix(self.length, options)
            self._engine._watch_for(options)
            keep = self._spec.keep_tokens
            _engine_files.save(self._engine, self._format, keep, self._table, _files.path(path))

    def drop(self, **options: Unpack[CallOptions]) -> None:
        _options.check_names(options, CallOptions)
        with self._engine._lock:
            self._free("it was dropped")

    def _step(self, qkv: tuple[A | None, A | None, A | None], options: StepOptions) -> Result[A]:
        return self._engine.step([self], *qkv, **options)

    def _free(self, reason: str) -> None:
        self._end, self._draft = self._end or reason, None
        self._table.truncate(0)

    def _is_alive(self, now: float) -> bool:
        if now - self._last_used > self._spec.ttl_seconds:
            self._free("it has expired, since no call used it for its ttl")
        return not self._end

    def _use(self) -> None:
        if not self._is_alive(now := time.monotonic()):
            raise NotFoundError(f"there is no such context: {self._end}")
        self._last_used = now

    def _check_prefix(self, length: int, options: CallOptions) -> int:
        _options.check_names(options, CallOptions)
        self._use()
        if not 0 <= (length := _options.integer("length", length)) <= self.length:
            raise _options.invalid("length", length, f"0 to the context's {self.length}")
        if 0 < length < self._table.evicted:
            raise InvalidArgumentError(
                f"length is {length}, but by keep_tokens the context has evicted its first "
                f"{self._table.evicted} tokens; expected 0, or at least that many"
            )
        return length


class Contexts:
    """Those of one engine that somebody still refers to."""

    def __init__(self) -> None:
        self._all = weakref.WeakValueDictionary[str, EngineContext]()
        self._swept = time.monotonic()

    def add(self, context: EngineContext) -> None:
        if time.monotonic() - self._swept > 1:
            self.alive()
        self._all[context.id] = context

    def alive(self) -> list[EngineContext]:
        """It frees those that have expired."""
        now = self._swept = time.monotonic()
        return [context for context in list(self._all.values()) if context._is_alive(now)]

    def find(self, info: ContextInfo) -> EngineContext:
        if not isinstance(info, ContextInfo):
            raise _options.invalid("info", info, "a ringfold.ContextInfo")
        if (context := self._all.get(info.id)) is None:
            raise NotFoundError("this engine has no such context; it may have been collected")
        return context


def create(
    engine: "Engine", kv_heads: int, head_dim: int, dtype: Any, options: ContextOptions
) -> EngineContext:
    message = _context_calls.creation(kv_heads, head_dim, dtype, options).spec
    spec = _replies.read(ContextSpec, message)
    if not spec.ttl_seconds >= 0:
        raise _options.invalid("ttl_seconds", spec.ttl_seconds, "more than 0")
    value_dim = spec.value_dim or spec.head_dim
    shape = message.dtype, spec.kv_heads, spec.head_dim, value_dim, spec.latent, bool(spec.storage)
    page_tokens, token_bytes = _session.bindings().complete(
        (*shape, spec.page_tokens), spec.keep_tokens
    )
    spec = dataclasses.replace(
        spec, value_dim=value_dim, page_tokens=page_tokens, ttl_seconds=spec.ttl_seconds or math.inf
    )
    table = Table(page_tokens, token_bytes, engine.rank, engine.world)
    return EngineContext(engine, spec, (*shape, page_tokens), table)


def load(engine: "Engine", path: _files.Name) -> EngineContext:
    made: list[EngineContext] = []

    def make(*arguments: Any) -> Table:
        made.append(create(engine, *arguments))
        return made[0]._table

    try:
        _engine_files.load(engine, _files.path(path), make)
    except BaseException:
        for context in made:
            context._free("its file could not be read")
        raise
    return made[0]


def _check_options(options: StepOptions, world: int) -> None:
    _options.check_names(options, StepOptions)
    if options.get("path") not in (None, "auto"):
        raise _options.invalid("path", options["path"], "auto, since an engine moves nothing")
    if options.get("travel") is not None and _options.travel(options["travel"]) > 1 and world > 1:
        raise UnsupportedError("an engine's keys do not travel: every rank has the queries")
    for name in "share", "timeline":
        if options.get(name):
            raise UnsupportedError(f"an engine's step takes no {name}")


def _check_contexts(engine: "Engine", contexts: Any) -> Sequence[EngineContext]:
    if not isinstance(contexts, Sequence) or not contexts:
        raise _options.invalid("contexts", contexts, "a list of contexts, with at least one")
    for i, context in enumerate(contexts):
        if not isinstance(context, EngineContext) or context._engine is not engine:
            raise _options.invalid("contexts", contexts, "a list of this engine's contexts")
        context._use()
        if context._format != contexts[0]._format:
            raise InvalidArgumentError(
                f"contexts 0 and {i} of the step differ in type or shape, or in page_tokens"
            )
    if len(set(contexts)) < len(contexts):
        raise InvalidArgumentError("a context of the step is in it twice")
    return contexts


class ContextCall(PagedCall):
    """It writes only beyond the contexts' lengths, so they are as they were until `keep`."""

    def __init__(
        self,
        engine: "Engine",
        session: Session,
        watch: Watch,
        contexts: Sequence[Context],
        given: Mapping[str, Any],
        counts: tuple[Sequence[int] | None, Sequence[int] | None],
        options: StepOptions,
    ) -> None:
        _check_options(options, session.world)
        self._contexts, self._given, self._options = (
            _check_contexts(engine, contexts),
            given,
            options,
        )
        self._model = next(iter(given.values()))
        super().__init__(session, watch, place := _places.of(self._model), _settings.read(options))
        if isinstance(place, _places.Gpu) and place.current.is_capturing():
            raise UnsupportedError(
                "a CUDA graph cannot capture a step of contexts, whose lengths are on the host: "
                "use flash_attn_with_kvcache"
            )
        self.format, spec = self._contexts[0]._format, self._contexts[0]._spec
        arrays = self.arrays = {name: place.take(name, x) for name, x in given.items()}
        shapes = {name: x.shape for name, x in arrays.items()}
        self._appended, self._queries = _steps.counts(shapes, len(contexts), *counts)
        for name, some in ("k", self._appended), ("q", self._queries):
            if min(some) < 0 or sum(some) != shapes.get(name, (0,))[0]:
                raise InvalidArgumentError(
                    f"the contexts' steps have {list(some)!r:.100} tokens of {name}; expected 0 or "
                    f"more each, and {shapes.get(name, (0,))[0]} in all"
                )
        if "q" not in arrays:
            arrays["q"] = place.empty((0, spec.kv_heads, spec.head_dim), spec.dtype)
        self._starts = [context.length for context in self._contexts]
        self._parts = list(zip(self._starts, self._appended, self._queries, strict=True))
        self._picks = None
        for name, x in _options.tensors(options).items():
            if name == "key_indices":
                self._picks = _step_keys.sorted_indices(x, self._parts)
                arrays[name] = place.send(self._picks)
            else:
                arrays[name] = place.send(_small(name, x))
        self.most_queries, self.most_appended = max(self._queries), max(self._appended)

    def terms(self) -> dict[str, str]:
        checksum = zlib.crc32(np.array([self._starts, self._appended, self._queries]).tobytes())
        return super().terms() | {
            "the contexts' format": repr(self.format),
            "the lengths": f"{sum(self._starts)} in all, with checksum {checksum:08x}",
        }

    def _locate(self) -> None:
        place, count = self.place, len(self._contexts)
        columns = [self._first_column(i) for i in range(count)]
        self._growths, lengths, rows = [], [], []
        for context, tokens, column in zip(self._contexts, self._appended, columns, strict=True):
            table = context._table
            table.move_to(place)
            self._growths.append(growth := table.grow(tokens, place))
            lengths.append(table.length - column * table.page_tokens * self._session.world)
            rows.append(table.addresses(growth, column))
        width = max(1, *map(len, rows))
        numbers = [
            *lengths,
            0,
            *itertools.accumulate(self._queries),
            0,
            *itertools.accumulate(self._appended),
        ]
        for row in rows:
            numbers += row + [0] * (width - len(row))
        sent = place.send(np.array(numbers, np.int64))  # In one piece, for a GPU's sake.
        self.arrays["lengths"] = sent[:count]
        self.arrays["block_table"] = sent[3 * count + 2 :].reshape(count, width)
        if count > 1:
            self.arrays["cu_seqlens_q"] = sent[count : 2 * count + 1]
            self.arrays["cu_seqlens_new"] = sent[2 * count + 1 : 3 * count + 2]

    def _first_column(self, index: int) -> int:
        """Of the block table. The kernels count a context's tokens from there."""
        table, queries, left = (
            self._contexts[index]._table,
            self._queries[index],
            self.settings.window[0],
        )
        if table.place is not None and table.place.device != self.place.device:
            where = "the CPU" if table.place.device < 0 else f"GPU {table.place.device}"
            raise InvalidArgumentError(
                f"context {index} of the step is on {where}; expected its tensors there"
            )
        first = table.length
        if queries:
            diagonal = _step_keys.diagonal(
                self.settings, table.length + self._appended[index], queries
            )
            first = 0 if left < 0 else min(first, max(diagonal - left, 0))
        if first < table.evicted:
            raise InvalidArgumentError(
                f"context {index} of the step would see its token {first}, but by keep_tokens it "
                f"has evicted the first {table.evicted}; expected a window of up to "
                f"{self._contexts[index]._spec.keep_tokens} to the left"
            )
        is_from_end = self._picks is None and self.settings.diagonal in (
            "bottom-right",
            "valid-end",
        )
        return first // (table.page_tokens * self._session.world) if is_from_end else 0

    def keep(self) -> Result[Any]:
        self._watch.report(1.0)
        lse, now = self.lse, time.monotonic()
        if self.settings.lse_layout == "padded":
            padding = Padding(np.cumsum([0, *self._queries]), range(len(lse)))
            padding.write(self.lse, lse := self.place.empty(padding.shape(lse.shape[1]), "float32"))
        drafts = _steps.drafts(self._given, self._starts, self._appended, self._options)
        for context, growth, draft in zip(self._contexts, self._growths, drafts, strict=True):
            start, keep = context.length, context._spec.keep_tokens
            context._table.keep(growth, self.place, 0 if keep is None else start - keep)
            context._last_used = now
            if growth.length > start:
                context._draft = draft
        spec = self._contexts[0]._spec
        summary = functools.partial(
            _summarize,
            functools.partial(_step_keys.pairs, self.settings, self._parts, self._picks),
            2 * self.out.shape[1] * (spec.head_dim + spec.value_dim),
            self._watch.seconds(),
            self._session.world,
        )
        result = Result(
            _arrays.like(self._model, self.out), _arrays.like(self._model, lse), summary
        )
        result.path, result.travel = "engine", "queries"
        return result


def _small(name: str, value: object) -> Any:
    x = _arrays.to_numpy(name, value)
    if name == "tree_mask":
        return np.array(x, order="C", ndmin=1)
    with np.errstate(over="ignore"):
        floats = np.array(x, np.float32, order="C", ndmin=1)
    if (
        x.dtype.kind in "biu"
        or not (np.isfinite(floats) | ((name == "sinks") & (floats < 0))).all()
    ):
        raise _options.invalid(name, value, "finite numbers of a floating type")
    return floats


def _summarize(pairs: Callable[[], float], pair_flops: int, seconds: float, world: int) -> Summary:
    return Summary(
        request_id="",
        strategy=None,
        ulysses_degree=0,
        phases=Phases(plan=0.0, queue=0.0, upload=0.0, compute=seconds, download=0.0),
        flops=pairs() * pair_flops,
        predicted_compute_seconds=0.0,
        predicted_transfer_seconds=0.0,
        ranks=(),
        timeline=(),
        workers=world,
        kernel_shares={},
        seed=0,
        path="engine",
    )
