"""An engine's steps on its contexts."""

import functools
import itertools
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ringfold import _arrays, _options, _places, _settings, _step_keys, _steps
from ringfold._engine_contexts import EngineContext
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._lse import Padding
from ringfold._options import StepOptions
from ringfold._paged_calls import PagedCall
from ringfold._replies import Phases, Result, Summary
from ringfold._session import Session, Watch
from ringfold._settings import Settings

if TYPE_CHECKING:
    from ringfold._engine import Engine


def _check_options(options: StepOptions, world: int) -> None:
    _options.check_names(options, StepOptions)
    if options.get("path") not in (None, "auto"):
        raise _options.invalid("path", options["path"], "auto, since an engine moves nothing")
    if options.get("travel") is not None and _options.travel(options["travel"]) > 1 and world > 1:
        raise UnsupportedError("an engine's keys do not travel: every rank has the queries")
    for name in "share", "timeline":
        if options.get(name):
            raise UnsupportedError(f"an engine's step takes no {name}")


def check_contexts(engine: "Engine", contexts: Any) -> Sequence[EngineContext]:
    if not isinstance(contexts, (list, Sequence)) or not contexts:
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


def place_of(model: object) -> _places.Place:
    if isinstance(place := _places.of(model), _places.Gpu) and place.current.is_capturing():
        raise UnsupportedError(
            "a CUDA graph cannot capture a step of contexts, whose lengths are on the host: "
            "use flash_attn_with_kvcache"
        )
    return place


class _Demand(NamedTuple):
    """What a step asks of its contexts, whichever they are."""

    settings: Settings
    appended: Sequence[int]
    queries: Sequence[int]
    picks: NDArray[np.int32] | None
    pair_flops: int
    world: int

    def parts(self, starts: Sequence[int]) -> _step_keys.Parts:
        return list(zip(starts, self.appended, self.queries, strict=True))

    def first_column(self, index: int, context: EngineContext) -> int:
        """Of the block table. The kernels count a context's tokens from there."""
        table, queries, left = context._table, self.queries[index], self.settings.window[0]
        first = 0 if queries and left < 0 else table.length
        if queries and left >= 0:
            keys = table.length + self.appended[index]
            first = min(first, max(_step_keys.diagonal(self.settings, keys, queries) - left, 0))
        if first < table.evicted:
            raise InvalidArgumentError(
                f"context {index} of the step would see its token {first}, but by keep_tokens it "
                f"has evicted the first {table.evicted}; expected a window of up to "
                f"{context._spec.keep_tokens} to the left"
            )
        is_from_end = self.picks is None and self.settings.diagonal in ("bottom-right", "valid-end")
        return first // (table.page_tokens * self.world) if is_from_end else 0

    def summarize(self, starts: Sequence[int], seconds: float) -> Summary:
        return Summary(
            request_id="",
            strategy=None,
            ulysses_degree=0,
            phases=Phases(plan=0.0, queue=0.0, upload=0.0, compute=seconds, download=0.0),
            flops=_step_keys.pairs(self.settings, self.parts(starts), self.picks) * self.pair_flops,
            predicted_compute_seconds=0.0,
            predicted_transfer_seconds=0.0,
            ranks=(),
            timeline=(),
            workers=self.world,
            kernel_shares={},
            seed=0,
            path="engine",
        )


class _Extension:
    """The pages of a step. It writes only beyond the contexts' lengths, which `keep` advances."""

    def __init__(
        self, demand: _Demand, contexts: Sequence[EngineContext], place: _places.Place
    ) -> None:
        self._demand, self._contexts, self._place, self._growths = demand, contexts, place, []
        numbers, rows = [], []
        for index, context in enumerate(contexts):
            table = context._table
            if table.place is not None and table.place.device != place.device:
                where = "the CPU" if table.place.device < 0 else f"GPU {table.place.device}"
                raise InvalidArgumentError(
                    f"context {index} of the step is on {where}; expected its tensors there"
                )
            column = demand.first_column(index, context)
            table.move_to(place)
            self._growths.append(growth := table.grow(demand.appended[index], place))
            numbers.append(table.length - column * table.page_tokens * demand.world)
            rows.append(table.addresses(growth, column))
        self.columns = max(1, *map(len, rows))
        if len(contexts) > 1:
            for counts in demand.queries, demand.appended:
                numbers += itertools.accumulate(counts, initial=0)
        for row in rows:
            numbers += row + [0] * (self.columns - len(row))
        self.numbers = place.send(np.array(numbers, np.int64))
        """In one piece, for a GPU's sake: the lengths, any boundaries, and the block table."""

    def keep(
        self, out: Any, lse: Any, watch: Watch, drafts: Sequence[_steps.Draft | None]
    ) -> Result[Any]:
        now, starts = time.monotonic(), []
        for context, growth, draft in zip(self._contexts, self._growths, drafts, strict=True):
            starts.append(start := context._table.length)
            keep = context._spec.keep_tokens
            context._table.keep(growth, self._place, 0 if keep is None else start - keep)
            context._last_used = now
            if growth.length > start:
                context._draft = draft
        summary = functools.partial(self._demand.summarize, starts, watch.seconds())
        result = Result(out, lse, summary)
        result.path, result.travel = "engine", "queries"
        return result


class ContextCall(PagedCall):
    def __init__(
        self,
        engine: "Engine",
        session: Session,
        watch: Watch,
        contexts: object,
        given: Mapping[str, Any],
        counts: tuple[Sequence[int] | None, Sequence[int] | None],
        options: StepOptions,
    ) -> None:
        _check_options(options, session.world)
        self._contexts = check_contexts(engine, contexts)
        self._given, self._options, self._model = given, options, next(iter(given.values()))
        super().__init__(session, watch, place := place_of(self._model), _settings.read(options))
        self.format, spec = self._contexts[0]._format, self._contexts[0]._spec
        arrays = self.arrays = {name: place.take(name, x) for name, x in given.items()}
        shapes = {name: x.shape for name, x in arrays.items()}
        appended, queries = _steps.counts(shapes, len(self._contexts), *counts)
        for name, some in ("k", appended), ("q", queries):
            if min(some) < 0 or sum(some) != shapes.get(name, (0,))[0]:
                raise InvalidArgumentError(
                    f"the contexts' steps have {list(some)!r:.100} tokens of {name}; expected 0 or "
                    f"more each, and {shapes.get(name, (0,))[0]} in all"
                )
        if "q" not in arrays:
            arrays["q"] = place.empty((0, spec.kv_heads, spec.head_dim), spec.dtype)
        self._starts = [context.length for context in self._contexts]
        flops = 2 * arrays["q"].shape[1] * (spec.head_dim + spec.value_dim)
        self.demand = _Demand(self.settings, appended, queries, None, flops, session.world)
        for name, x in _options.tensors(options).items():
            if name == "key_indices":
                picks = _step_keys.sorted_indices(x, self.demand.parts(self._starts))
                self.demand, arrays[name] = self.demand._replace(picks=picks), place.send(picks)
            else:
                arrays[name] = place.send(_small(name, x))
        self.most_queries, self.most_appended = max(queries), max(appended)

    def terms(self) -> dict[str, str]:
        checksum = zlib.crc32(np.array(self.demand.parts(self._starts)).tobytes())
        return super().terms() | {
            "the contexts' format": repr(self.format),
            "the lengths": f"{sum(self._starts)} in all, with checksum {checksum:08x}",
        }

    def _locate(self) -> None:
        self._extension = _Extension(self.demand, self._contexts, self.place)
        numbers, columns = self._extension.numbers, self._extension.columns
        self.arrays["lengths"] = numbers[: (count := len(self._contexts))]
        self.arrays["block_table"] = numbers[-count * columns :].reshape(count, columns)
        if count > 1:
            self.arrays["cu_seqlens_q"] = numbers[count : 2 * count + 1]
            self.arrays["cu_seqlens_new"] = numbers[2 * count + 1 : 3 * count + 2]

    def keep(self) -> Result[Any]:
        self._watch.report(1.0)
        lse, model = self.lse, self._model
        if self.settings.lse_layout == "padded":
            padding = Padding(np.cumsum([0, *self.demand.queries]), range(len(lse)))
            padding.write(self.lse, lse := self.place.empty(padding.shape(lse.shape[1]), "float32"))
        drafts = _steps.drafts(self._given, self._starts, self.demand.appended, self._options)
        out, lse = _arrays.like(model, self.out), _arrays.like(model, lse)
        return self._extension.keep(out, lse, self._watch, drafts)

    def took_torch_in_place(self) -> bool:
        return all(
            _arrays.is_tensor(x) and x.data_ptr() == _places.address(self.arrays[name])
            for name, x in self._given.items()
        )


class RepeatedCall(NamedTuple):
    """For steps with queries, of the form of a ContextCall. It refers to no tensor or context."""

    demand: _Demand
    step: Any
    out: tuple[Any, Any]
    """Its shape and type."""
    lse: tuple[Any, Any]

    @classmethod
    def of(cls, call: ContextCall, result: Result[Any]) -> Self | None:
        if call.settings.lse_layout == "padded" or not call.took_torch_in_place():
            return None
        out, lse = ((x.shape, x.dtype) for x in result)
        return cls(call.demand, call.step, out, lse)

    def run(
        self,
        session: Session,
        watch: Watch,
        contexts: Sequence[EngineContext],
        place: _places.Place,
        qkv: Sequence[Any],
    ) -> Result[Any]:
        if isinstance(place, _places.Gpu):
            session.follow(place)
        extension = _Extension(self.demand, contexts, place)
        out, lse = place.tensor(qkv[0], *self.out), place.tensor(qkv[0], *self.lse)
        addresses = [0 if x is None else x.data_ptr() for x in (*qkv, out, lse)]
        self.step.move(addresses, place.export(extension.numbers), extension.columns)
        workspace = place.empty((self.step.workspace_bytes,), "uint8")
        session.native.run_step(self.step, place.export(workspace), place.stream, watch.compute)
        return extension.keep(out, lse, watch, [None] * len(contexts))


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
