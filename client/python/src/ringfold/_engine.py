"""The engine, in the caller's process."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, Unpack

from ringfold import (
    _bootstrap,
    _calls,
    _engine_contexts,
    _engine_steps,
    _files,
    _gpu_tensors,
    _options,
    _places,
    _ranks,
    _repeats,
    _session,
    _settings,
    _steps,
)
from ringfold._connection import Patience
from ringfold._context import Context
from ringfold._engine_calls import AttendCall, MergeCall
from ringfold._engine_steps import ContextCall, RepeatedCall
from ringfold._errors import CancelledError, FailedPreconditionError
from ringfold._options import (
    CallOptions,
    ContextOptions,
    MergeOptions,
    Order,
    RankOptions,
    StepOptions,
)
from ringfold._paged_calls import CallersCall, PagedCall
from ringfold._replies import ContextInfo, Gradients, Result
from ringfold._session import Session, Watch

A = TypeVar("A")
C = TypeVar("C", bound=PagedCall)

_ALONE = _bootstrap.Links([], on_one_host=True, neighbours=1)
_HOLDING = "order", "ranges", "kv_ranges", "share"


def _default_threads(neighbours: int) -> int:
    share = max(len(os.sched_getaffinity(0)) // neighbours, 1)
    torch = sys.modules.get("torch")
    return share if torch is None else min(share, int(torch.get_num_threads()))


class Engine(_ranks.Rank):
    """Computes attention in this process, on the tensors where they lie. Threads may share it.

    On CUDA tensors a call only queues work, on the current stream.
    """

    def __init__(
        self,
        threads: int | None = None,
        *,
        group: Any = None,
        order: Order = "contiguous",
        timeout: float | None = None,
        kernel: Literal["auto", "ringfold"] = "auto",
    ) -> None:
        """With a group, every process of it must make one.

        Args:
            threads: for tensors on the CPU. By default its share of the host's cores, and no more
                than PyTorch uses.
            group: a process group, or one axis of a device mesh. It is used only here.
            order: which tokens each rank holds, as in `shard`. "contiguous" takes any lengths.
            timeout: seconds for each call. By default a call waits half an hour for a rank that
                is alive, and computes without limit.
            kernel: "ringfold" does without cuDNN.
        """
        most = _session.bindings().MOST_THREADS
        super().__init__(group, order)
        if threads is not None and not 1 <= _options.integer("threads", threads) <= most:
            raise _options.invalid("threads", threads, f"1 to {most}")
        if kernel not in ("auto", "ringfold"):
            raise _options.invalid("kernel", kernel, "auto or ringfold")
        self._patience, self._kernel = Patience().override({"timeout": timeout}), kernel
        links = _bootstrap.connect(self.group, self.rank, self.world) if self.world > 1 else _ALONE
        self.threads = int(threads or min(_default_threads(links.neighbours), most))
        self._merger = Engine(self.threads, kernel="ringfold") if self.world > 1 else None
        self._contexts = _engine_contexts.Contexts()
        self._start(links)

    def _start(self, links: _bootstrap.Links) -> None:
        self._session = Session(self.threads, self.rank, self.world, links, self._kernel == "auto")
        self._close = weakref.finalize(self, self._session.close)
        self._lock = threading.RLock()
        self._watch: Watch | None = None  # Of the call under way.

    @_calls.takes_other_names
    def attention(self, q: A, k: A, v: A, **options: Unpack[RankOptions]) -> Result[A]:
        return self._attend({"q": q, "k": k, "v": v}, options).result(q)

    @_calls.takes_other_names
    def backward(
        self, q: A, k: A, v: A, out: A, lse: A, dout: A, **options: Unpack[RankOptions]
    ) -> Gradients[A]:
        tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
        return self._attend(tensors, options).gradients(q)

    def merge(self, parts: Iterable[tuple[A, A]], **options: Unpack[MergeOptions]) -> Result[A]:
        with self._turn():
            if self._merger is not None:
                return self._merger.merge(parts, **options)
            tensors = _calls.name_parts(parts, options)
            call = MergeCall(self._session, self._watch_for(options), tensors, options)
            call.run()
        return call.result(tensors["out.0"])

    def context(
        self, *, kv_heads: int, head_dim: int, dtype: Any, **options: Unpack[ContextOptions]
    ) -> Context:
        """As `Client.context`. Its pages are on the device of the first tensors that it is given.

        In a group they are dealt to the ranks in turn. Every rank makes the same calls on it, with
        the same whole tensors, and gets the same results.
        """
        with self._turn():
            return _engine_contexts.create(self, kv_heads, head_dim, dtype, options)

    def contexts(self, **options: Unpack[CallOptions]) -> list[ContextInfo]:
        """Those that have not been dropped or collected."""
        _options.check_names(options, CallOptions)
        with self._turn():
            return [context.info for context in self._contexts.alive()]

    def open_context(self, info: ContextInfo) -> Context:
        return self._contexts.find(info)

    def load_context(self, path: _files.Name, **options: Unpack[CallOptions]) -> Context:
        """As `Client.load_context`. Its pages move to the device of its first step."""
        _options.check_names(options, CallOptions)
        with self._turn():
            self._watch_for(options)
            return _engine_contexts.load(self, path)

    def step(
        self,
        contexts: Sequence[Context],
        q: A | None = None,
        k: A | None = None,
        v: A | None = None,
        *,
        appended: Sequence[int] | None = None,
        queries: Sequence[int] | None = None,
        **options: Unpack[StepOptions],
    ) -> Result[A]:
        """As `Client.step`."""

        def make() -> ContextCall:
            watch, given = self._watch_for(options), _steps.tensors(qkv)
            return ContextCall(
                self, self._session, watch, contexts, given, (appended, queries), options
            )

        qkv, key = (q, k, v), None
        may_repeat = self.world == 1 and q is not None and appended is None and queries is None
        with self._turn():
            session = self._session
            if may_repeat and (form := _repeats.form(qkv, options)) is not None:
                own, place = _engine_steps.check_contexts(self, contexts), _engine_steps.place_of(q)
                key = form, len(own), own[0]._format, place.device
                if repeat := session.repeats.get(key):
                    return repeat.run(session, self._watch_for(options), own, place, qkv)
            result = (call := self._run_paged(make)).keep()
            if key is not None and (repeat := RepeatedCall.of(call, result)):
                session.repeats.keep(key, repeat)
            return result

    def all_gather(self, value: Any) -> list[Any]:
        with self._turn():
            return super().all_gather(value)

    def refuse(self, error: Exception) -> None:
        with self._turn():
            super().refuse(error)

    def close(self) -> None:
        """Waits for its work, and frees its threads and memory. Other ranks' calls then fail."""
        with self._lock:
            if self._merger is not None:
                self._merger.close()
            try:
                self._close()
            finally:
                for context in self._contexts.alive():
                    context.drop()

    def __repr__(self) -> str:
        return f"<ringfold.Engine, rank {self.rank} of {self.world}>"

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self._session.pid != os.getpid() and self._close.alive:
            if self.world > 1:
                raise FailedPreconditionError("an engine with a group does not survive a fork")
            self._close()
            self._start(_ALONE)
        with self._lock:
            if not self._close.alive:
                raise CancelledError("the engine is closed")
            if self._watch is not None:
                raise FailedPreconditionError("the engine was called from within one of its calls")
            self._watch = Watch(self._patience.timeout)
            try:
                with _gpu_tensors.keeping_device():
                    yield
            finally:
                self._watch = None

    def _watch_for(self, options: Any) -> Watch:
        self._watch = Watch(self._patience.override(options).timeout, options.get("progress"))
        return self._watch

    def _exchange(self, own: bytes) -> Sequence[bytes]:
        assert self._watch is not None
        return list(self._session.native.all_gather(own, self._watch.wait))

    def _attend(self, tensors: Mapping[str, object], options: RankOptions) -> AttendCall:
        with self._turn():
            if self.world > 1 or not options.keys().isdisjoint(_HOLDING):
                return self._attend_together(tensors, options)
            call = AttendCall(self._session, self._watch_for(options), tensors, options)
            call.prepare(_ranks.Sharding(), call.drawn_seed)
            call.run()
            return call

    def _attend_together(self, tensors: Mapping[str, object], options: RankOptions) -> AttendCall:
        """What goes wrong on one rank before the run is an error on all, and ends only the call."""
        call: AttendCall
        said: list[Any] = []
        sharding = _ranks.Sharding()

        def describe() -> _ranks.Statement:
            nonlocal call
            call = AttendCall(self._session, self._watch_for(options), tensors, options)
            terms, held = self._describe(call.settings, call.arrays | call.small, options)
            terms["the device"] = "the CPU" if call.place.device < 0 else "a GPU"
            return terms, [*held, call.drawn_seed]

        def prepare() -> _ranks.Statement:
            call.prepare(sharding, drawn_seed=said[0][2])
            return {"the call": "a run", "the strategy": call.strategy()}, None

        def agree() -> None:
            nonlocal said, sharding
            terms, said = self._agree(describe)
            sharding = _ranks.sharding(terms, said)
            self._agree(prepare)

        self._run_together(agree, lambda: call.run())
        return call

    def _step_on_cache(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], most: tuple[int, int]
    ) -> tuple[Any, Any]:
        """For the drop-ins. `most` is the queries and the appended tokens of one sequence."""

        def make() -> CallersCall:
            place, settings = _places.of(tensors["q"]), _settings.read(options)
            call = CallersCall(self._session, self._watch_for(options), place, settings)
            call.take(tensors)
            call.most_queries, call.most_appended = most
            return call

        with self._turn():
            call = self._run_paged(make)
        return call.out, call.lse

    def _run_paged(self, make: Callable[[], C]) -> C:
        if self.world == 1:
            call = make()
            call.prepare()
            call.run()
            return call

        def describe() -> _ranks.Statement:
            nonlocal call
            call = make()
            return call.terms(), None

        def prepare() -> _ranks.Statement:
            call.prepare()
            return {"the call": "a run"}, None

        self._run_together(
            lambda: (self._agree(describe), self._agree(prepare)), lambda: call.run()
        )
        return call

    def _run_together(self, agree: Callable[[], object], run: Callable[[], None]) -> None:
        has_agreed = False
        try:
            agree()
            has_agreed = True
            run()
        except BaseException as error:
            if has_agreed or not isinstance(error, Exception):  # The others would wait in vain.
                self._session.native.fail(repr(error))
            raise
