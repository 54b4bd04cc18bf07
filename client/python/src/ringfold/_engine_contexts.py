"""An engine's contexts, whose pages are in the process."""

import dataclasses
import math
import secrets
import time
import weakref
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from ringfold import (
    _context_calls,
    _engine_files,
    _files,
    _options,
    _replies,
    _session,
)
from ringfold._context import Context
from ringfold._errors import InvalidArgumentError, NotFoundError
from ringfold._options import CallOptions, ContextOptions, StepOptions
from ringfold._paged_calls import Format
from ringfold._pages import Table
from ringfold._replies import ContextInfo, ContextSpec, Result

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
