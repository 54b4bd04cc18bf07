"""What each call of the ContextService sends, and what it makes of the replies."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ringfold import _chunks, _errors, _files, _options, _paths, _replies, _steps
from ringfold._attempt import Attempt
from ringfold._connection import Call, Connection
from ringfold._homes import Home
from ringfold._replies import ContextInfo, Result
from ringfold._request import Protocol, Request
from ringfold._schema import Method

A = TypeVar("A")

_STEP = Protocol("Step", "ContextService")
_CREATE, _TRUNCATE, _FORK, _LIST, _DROP = (
    Method(name, "ContextService")
    for name in ("CreateContext", "TruncateContext", "ForkContext", "ListContexts", "DropContext")
)
_SAVE, _LOAD = Method("SaveContext", "ContextService"), Method("LoadContext", "ContextService")


class Handle:
    """What a client knows of a context. Every step states the length and version it expects."""

    def __init__(self, connection: Connection, info: ContextInfo) -> None:
        if not isinstance(info, ContextInfo):
            raise _options.invalid("info", info, "a ringfold.ContextInfo")
        self._connection, self._info, self._length = connection, info, info.length
        self._home = connection.homes.of(info)
        self._unsettled = b""  # The retry key of a step that may or may not have been applied.
        self._draft: _steps.Draft | None = None

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def length(self) -> int:
        """In tokens, after the last of this handle's calls that succeeded."""
        return self._length

    @property
    def info(self) -> ContextInfo:
        """With the present `length`. `bytes`, `evicted` and `idle_seconds` are as last heard."""
        home = self._home
        return dataclasses.replace(
            self._info,
            length=self._length,
            replica_address=home.replica,
            successor_address=home.successor,
        )


def _read_info(info: Any, attempt: Attempt) -> ContextInfo:
    if not info.replica_address and attempt.address != attempt.connection.address:
        info.replica_address = attempt.address
    return _replies.read(ContextInfo, info)


def _describing(
    method: Method, request: Any, options: _options.CallOptions, home: Home | None = None
) -> Call[ContextInfo]:
    async def run(attempt: Attempt) -> ContextInfo:
        return _read_info((await attempt.unary(method, request)).context, attempt)

    return Call(run, options, home)


def creation(kv_heads: int, head_dim: int, dtype: Any, options: _options.ContextOptions) -> Any:
    _options.check_names(options, _options.ContextOptions)
    request = _CREATE.request()
    request.spec.dtype = _options.dtype("dtype", dtype)
    request.spec.kv_heads = _options.integer("kv_heads", kv_heads)
    request.spec.head_dim = _options.integer("head_dim", head_dim)
    _options.fill(request.spec, options)
    return request


def create(
    kv_heads: int, head_dim: int, dtype: Any, options: _options.ContextOptions
) -> Call[ContextInfo]:
    request, beside = creation(kv_heads, head_dim, dtype, options), options.get("beside")
    call = _describing(_CREATE, request, options)
    if beside is None:
        return call
    if not isinstance(beside, Handle):
        raise _options.invalid("beside", beside, "a context of a client")

    async def run(attempt: Attempt) -> ContextInfo:
        if beside._home.replica not in ("", attempt.address):
            await _look_for(beside, attempt)
        return await call.attempt(attempt)

    return Call(run, options, beside._home)


async def _look_for(context: Handle, attempt: Attempt) -> None:
    """Fails at a replica that is not its own. No step has this key, so nothing is removed."""
    request = _TRUNCATE.request(id=context.id, length=context.length, only_retry_key=os.urandom(16))
    with contextlib.suppress(_errors.AbortedError, _errors.InvalidArgumentError):
        await attempt.unary(_TRUNCATE, request)


def list_all(options: _options.CallOptions) -> Call[list[ContextInfo]]:
    _options.check_names(options, _options.CallOptions)

    async def run(attempt: Attempt) -> list[ContextInfo]:
        reply = await attempt.unary(_LIST, _LIST.request())
        return [_read_info(info, attempt) for info in reply.contexts]

    def combine(lists: list[list[ContextInfo]]) -> list[ContextInfo]:
        """Two addresses may lead to one replica."""
        return list({info.id: info for info in itertools.chain(*lists)}.values())

    return Call(run, options, combine=combine)


async def _truncate(
    context: Handle, length: int, attempt: Attempt, only_retry_key: bytes = b""
) -> None:
    request = _TRUNCATE.request(
        id=context.id,
        length=length,
        expected_version=context._info.version,
        only_retry_key=only_retry_key,
    )
    context._info = _replies.read(ContextInfo, (await attempt.unary(_TRUNCATE, request)).context)
    context._length, context._unsettled = context._info.length, b""
    if not only_retry_key:
        context._draft = None


def truncate(context: Handle, length: int, options: _options.CallOptions) -> Call[None]:
    _options.check_names(options, _options.CallOptions)
    length = _options.integer("length", length)
    return Call(lambda x: _truncate(context, length, x), options, context._home)


def fork(context: Handle, length: int | None, options: _options.CallOptions) -> Call[ContextInfo]:
    _options.check_names(options, _options.CallOptions)
    length = context.length if length is None else _options.integer("length", length)
    request = _FORK.request(id=context.id, length=length, expected_version=context._info.version)
    return _describing(_FORK, request, options, context._home)


def drop(context: Handle, options: _options.CallOptions) -> Call[object]:
    _options.check_names(options, _options.CallOptions)
    request = _DROP.request(id=context.id)
    return Call(lambda x: x.unary(_DROP, request), options, context._home)


def save(context: Handle, name: _files.Name, options: _options.CallOptions) -> Call[None]:
    _options.check_names(options, _options.CallOptions)
    path, version = _files.path(name), context._info.version
    request = _SAVE.request(id=context.id, length=context.length, expected_version=version)

    async def run(attempt: Attempt) -> None:
        with _files.replacing(path) as file:
            stream = attempt.open(_SAVE)
            stream.send([request.SerializeToString()])
            stream.finish()
            while (wire := await stream.receive()) is not None:
                data = _chunks.parse(_SAVE.response, wire).data
                await attempt.driver.block(functools.partial(file.write, data))
            await attempt.driver.block(functools.partial(os.fsync, file.fileno()))

    return Call(run, options, context._home)


def load(name: _files.Name, options: _options.CallOptions) -> Call[ContextInfo]:
    _options.check_names(options, _options.CallOptions)
    path = _files.path(name)

    def messages() -> Iterator[bytes]:
        with path.open("rb") as file:
            while data := file.read(_chunks.CHUNK_BYTES):
                yield _LOAD.request(data=data).SerializeToString()

    async def run(attempt: Attempt) -> ContextInfo:
        stream = attempt.open(_LOAD)
        attempt.send(stream, messages())
        stream.finish()
        if len(replies := await stream.rest()) != 1:
            raise _errors.bad_reply("it is not one context")
        return _read_info(_chunks.parse(_LOAD.response, replies[0]).context, attempt)

    return Call(run, options)


def _handles(contexts: object) -> Sequence[Handle]:
    if not isinstance(contexts, Sequence) or not all(isinstance(x, Handle) for x in contexts):
        raise _options.invalid("contexts", contexts, "a list of contexts of a client")
    if not contexts:
        raise _options.invalid("contexts", contexts, "at least one")
    return contexts


def step(
    given: Sequence[object],
    qkv: tuple[A | None, A | None, A | None],
    appended: Sequence[int] | None,
    queries: Sequence[int] | None,
    options: _options.StepOptions,
) -> Call[Result[A]]:
    _options.check_names(options, _options.StepOptions)
    contexts = _handles(given)
    tensors = _steps.tensors(qkv)
    model = next(iter(tensors.values()))
    request = Request(_STEP, {**tensors, **_options.tensors(options)}, options)
    appended, queries = _steps.counts(request.shapes, len(contexts), appended, queries)

    header, starts = request.header, [context.length for context in contexts]
    request.value_dim = contexts[0]._info.spec.value_dim
    header.travel = _options.travel(options.get("travel"))
    header.retry_key = os.urandom(16)
    for context, keys, rows in zip(contexts, appended, queries, strict=True):
        header.contexts.add(
            id=context.id, expected_length=context.length, appended=keys, queries=rows
        )

    async def run(attempt: Attempt) -> Result[A]:
        for context, part in zip(contexts, header.contexts, strict=True):
            if context._unsettled not in (b"", header.retry_key):
                await _truncate(context, context.length, attempt, context._unsettled)
            part.expected_version = context._info.version
        for context in itertools.compress(contexts, appended):
            context._unsettled = header.retry_key
        reply = await _paths.run(request, attempt)
        contexts[0]._home.successor = reply.successor
        drafts = _steps.drafts(tensors, starts, appended, options)
        for context, start, keys, draft in zip(contexts, starts, appended, drafts, strict=True):
            if keys:
                context._length, context._unsettled, context._draft = start + keys, b"", draft
        return reply.result(model)

    async def run_together(attempt: Attempt) -> Result[A]:
        try:
            return await run(attempt)
        except _errors.FailedPreconditionError as error:
            if len({context._home for context in contexts}) == 1:
                raise
            hint = "the contexts of one step must be on one replica: create them with beside="
            raise _errors.FailedPreconditionError(f"{error}; {hint}") from None

    return Call(run if len(contexts) == 1 else run_together, options, contexts[0]._home)
