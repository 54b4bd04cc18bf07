"""The handles of contexts: what they all do, and the two kinds that a server's have."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar, Unpack, cast

from ringfold import _context_calls, _files, _options, _steps
from ringfold._errors import DataLossError, RingfoldError
from ringfold._options import CallOptions, PathOptions, StepOptions
from ringfold._replies import ContextInfo, Result

A = TypeVar("A")


@contextlib.contextmanager
def leaving(error: object) -> Iterator[CallOptions]:
    """The options for a drop at the end of a block, which must not hide or delay its error."""
    with contextlib.suppress(*[] if error is None else [RingfoldError]):
        yield {} if error is None else {"retries": 0, "timeout": 5}


def _of_append(options: PathOptions) -> StepOptions:
    _options.check_names(options, PathOptions)
    return cast(StepOptions, options)


def _without_path(options: PathOptions) -> CallOptions:
    _options.check_names(options, PathOptions)
    return {"timeout": options.get("timeout"), "retries": options.get("retries")}


class Context(abc.ABC):
    """One layer's keys and values for one sequence. See `Client.context` and `Engine.context`.

    The end of a `with` block drops it. Otherwise it stays until it is dropped or expires or, if it
    is an engine's, is collected.
    """

    _draft: _steps.Draft | None

    @property
    @abc.abstractmethod
    def id(self) -> str: ...

    @property
    @abc.abstractmethod
    def length(self) -> int: ...

    @property
    @abc.abstractmethod
    def info(self) -> ContextInfo: ...

    def append(self, k: A, v: A | None = None, **options: Unpack[PathOptions]) -> None:
        """Adds k [T,Hkv,D] and v [T,Hkv,Dv] or, if it is latent, k alone: wholly or not at all."""
        self._step((None, k, v), _of_append(options))

    def attend(self, q: A, **options: Unpack[StepOptions]) -> Result[A]:
        """Attends q [T,Hq,D] to the context. Returns out [T,Hq,Dv] and lse [Hq,T]."""
        return self._step((q, None, None), options)

    def extend(self, q: A, k: A, v: A | None = None, **options: Unpack[StepOptions]) -> Result[A]:
        """Appends k and v, and then attends causally, with the last query at the last key."""
        return self._step((q, k, v), _steps.causal_by_default(options))

    def accept(self, indices: Sequence[int], **options: Unpack[PathOptions]) -> None:
        """Of the tokens that a step with a `tree_mask` has just appended, keeps these, in order.

        It truncates, and appends again those that must move. After an error, `length` says how many
        are in.
        """
        length, k, v = _steps.accepted(self._draft, indices)
        self.truncate(length, **_without_path(options))
        if k is not None:
            self.append(k, v, **options)

    @abc.abstractmethod
    def truncate(self, length: int, **options: Unpack[CallOptions]) -> None:
        """Forgets the tokens from `length` on."""

    @abc.abstractmethod
    def fork(self, length: int | None = None, **options: Unpack[CallOptions]) -> Self:
        """A new context that shares the memory of the first `length` tokens, by default all."""

    @abc.abstractmethod
    def save(self, path: _files.Name, **options: Unpack[CallOptions]) -> None:
        """Writes a safetensors file for `load_context`. It appears whole, or not at all."""

    @abc.abstractmethod
    def drop(self, **options: Unpack[CallOptions]) -> None:
        """Frees it. It may be gone already."""

    @abc.abstractmethod
    def _step(
        self, qkv: tuple[A | None, A | None, A | None], options: StepOptions
    ) -> Result[A]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        with leaving(error) as options:
            self.drop(**options)

    def __repr__(self) -> str:
        return f"<ringfold.Context of {self.length} tokens>"


class RemoteContext(_context_calls.Handle, Context):
    """Its tokens are on a server's workers."""

    def truncate(self, length: int, **options: Unpack[CallOptions]) -> None:
        self._connection.run(_context_calls.truncate(self, length, options))

    def fork(self, length: int | None = None, **options: Unpack[CallOptions]) -> Self:
        info = self._connection.run(_context_calls.fork(self, length, options))
        return type(self)(self._connection, info)

    def save(self, path: _files.Name, **options: Unpack[CallOptions]) -> None:
        self._connection.run(_context_calls.save(self, path, options))

    def drop(self, **options: Unpack[CallOptions]) -> None:
        with contextlib.suppress(DataLossError):
            self._connection.run(_context_calls.drop(self, options))

    def _step(self, qkv: tuple[A | None, A | None, A | None], options: StepOptions) -> Result[A]:
        call = _context_calls.step(self._connection, [self], qkv, (None, None), options)
        return self._connection.run(call)


class AsyncContext(_context_calls.Handle):
    """`Context` for asyncio. See `AsyncClient.context`."""

    async def append(self, k: A, v: A | None = None, **options: Unpack[PathOptions]) -> None:
        """As `Context.append`."""
        await self._step((None, k, v), _of_append(options))

    async def attend(self, q: A, **options: Unpack[StepOptions]) -> Result[A]:
        """As `Context.attend`."""
        return await self._step((q, None, None), options)

    async def extend(
        self, q: A, k: A, v: A | None = None, **options: Unpack[StepOptions]
    ) -> Result[A]:
        """As `Context.extend`."""
        return await self._step((q, k, v), _steps.causal_by_default(options))

    async def accept(self, indices: Sequence[int], **options: Unpack[PathOptions]) -> None:
        """As `Context.accept`."""
        length, k, v = _steps.accepted(self._draft, indices)
        await self.truncate(length, **_without_path(options))
        if k is not None:
            await self.append(k, v, **options)

    async def truncate(self, length: int, **options: Unpack[CallOptions]) -> None:
        """As `Context.truncate`."""
        await self._connection.run_async(_context_calls.truncate(self, length, options))

    async def fork(self, length: int | None = None, **options: Unpack[CallOptions]) -> Self:
        """As `Context.fork`."""
        info = await self._connection.run_async(_context_calls.fork(self, length, options))
        return type(self)(self._connection, info)

    async def save(self, path: _files.Name, **options: Unpack[CallOptions]) -> None:
        """As `Context.save`."""
        await self._connection.run_async(_context_calls.save(self, path, options))

    async def drop(self, **options: Unpack[CallOptions]) -> None:
        """As `Context.drop`."""
        with contextlib.suppress(DataLossError):
            await self._connection.run_async(_context_calls.drop(self, options))

    async def _step(
        self, qkv: tuple[A | None, A | None, A | None], options: StepOptions
    ) -> Result[A]:
        call = _context_calls.step(self._connection, [self], qkv, (None, None), options)
        return await self._connection.run_async(call)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: object, *details: object) -> None:
        with leaving(error) as options:
            await self.drop(**options)

    def __repr__(self) -> str:
        return f"<ringfold.AsyncContext of {self.length} tokens>"
