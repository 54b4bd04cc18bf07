"""What each call of the ContextService sends, and what it makes of the replies."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ringfold import _chunks, _errors, _files, _options, _repeats, _replies, _steps
from ringfold._attempt import Attempt
from ringfold._connection import Call, Connection
from ringfold._homes import Home
from ringfold._remote_steps import FirstStep
from ringfold._replies import ContextInfo, Result
from ringfold._schema import Method

A = TypeVar("A")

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
    connection: Connection,
    given: Sequence[object],
    qkv: tuple[A | None, A | None, A | None],
    counts: tuple[Sequence[int] | None, Sequence[int] | None],
    options: _options.StepOptions,
) -> Call[Result[A]]:
    """`counts` are the keywords `appended` and `queries`."""
    contexts = _handles(given)
    value_dim = contexts[0]._info.spec.value_dim
    form = _repeats.form(qkv, options) if counts[0] is None and counts[1] is None else None
    key = form, len(contexts), value_dim
    sender = connection.repeats.get(key) or FirstStep(
        len(contexts), value_dim, qkv, counts, options
    )
    starts, retry_key = [context._length for context in contexts], os.urandom(16)
    parts = list(zip(contexts, starts, sender.appended, sender.queries, strict=True))

    def name(header: Any) -> None:
        header.retry_key, add = retry_key, header.contexts.add
        for context, start, keys, rows in parts:
            add(
                id=context._info.id,
                expected_length=start,
                expected_version=context._info.version,
                appended=keys,
                queries=rows,
            )

    async def run(attempt: Attempt) -> Result[A]:
        for context in contexts:
            if context._unsettled not in (b"", retry_key):
                await _truncate(context, context.length, attempt, context._unsettled)
        for context, _, keys, _ in parts:
            if keys:
                context._unsettled = retry_key
        result, contexts[0]._home.successor = await sender.send(attempt, qkv, name)
        drafts: Sequence[_steps.Draft | None] = [None] * len(parts)
        if isinstance(sender, FirstStep):
            drafts = _steps.drafts(sender.tensors, starts, sender.appended, options)
        for (context, start, keys, _), draft in zip(parts, drafts, strict=True):
            if keys:
                context._length, context._unsettled, context._draft = start + keys, b"", draft
        if form and isinstance(sender, FirstStep) and (repeat := sender.repeat(connection.path)):
            connection.repeats.keep(key, repeat)
        return result

    async def run_together(attempt: Attempt) -> Result[A]:
        try:
            return await run(attempt)
        except _errors.FailedPreconditionError as error:
            if len({context._home for context in contexts}) == 1:
                raise
            hint = "the contexts of one step must be on one replica: create them with beside="
            raise _errors.FailedPreconditionError(f"{error}; {hint}") from None

    return Call(run if len(contexts) == 1 else run_together, options, contexts[0]._home)
