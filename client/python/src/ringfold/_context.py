"""The two kinds of handle of a context. They differ only in how they wait."""

import contextlib
from collections.abc import Iterator
from typing import Self, TypeVar, Unpack

from ringfold import _context_calls
from ringfold._errors import RingfoldError
from ringfold._options import CallOptions, PathOptions, StepOptions
from ringfold._replies import Result

A = TypeVar("A")


@contextlib.contextmanager
def leaving(error: object) -> Iterator[CallOptions]:
    """The options for a drop at the end of a block, which must not hide or delay its error."""
    with contextlib.suppress(*[] if error is None else [RingfoldError]):
        yield {} if error is None else {"retries": 0, "timeout": 5}


class Context(_context_calls.Handle):
    """One layer's keys and values for one sequence, kept on the workers. See `Client.context`.

    The end of a `with` block drops it. Otherwise it stays until it is dropped or expires.
    """

    def append(self, k: A, v: A | None = None, **options: Unpack[PathOptions]) -> None:
        """Adds k [T,Hkv,D] and v [T,Hkv,Dv] or, if it is latent, k alone: wholly or not at all."""
        self._connection.run(_context_calls.append(self, k, v, options))

    def attend(self, q: A, **options: Unpack[StepOptions]) -> Result[A]:
        """Attends q [T,Hq,D] to the context. Returns out [T,Hq,Dv] and lse [Hq,T]."""
        return self._connection.run(_context_calls.attend(self, q, options))

    def extend(self, q: A, k: A, v: A | None = None, **options: Unpack[StepOptions]) -> Result[A]:
        """Appends k and v, and then attends causally, with the last query at the last key."""
        return self._connection.run(_context_calls.extend(self, (q, k, v), options))

    def truncate(self, length: int, **options: Unpack[CallOptions]) -> None:
        """Forgets the tokens from `length` on."""
        self._connection.run(_context_calls.truncate(self, length, options))

    def fork(self, length: int | None = None, **options: Unpack[CallOptions]) -> Self:
        """A new context that shares the memory of the first `length` tokens, by default all."""
        info = self._connection.run(_context_calls.fork(self, length, options))
        return type(self)(self._connection, info)

    def drop(self, **options: Unpack[CallOptions]) -> None:
        """Frees it. It may be gone already."""
        self._connection.run(_context_calls.drop(self, options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        with leaving(error) as options:
            self.drop(**options)


class AsyncContext(_context_calls.Handle):
    """`Context` for asyncio. See `AsyncClient.context`."""

    async def append(self, k: A, v: A | None = None, **options: Unpack[PathOptions]) -> None:
        """As `Context.append`."""
        await self._connection.run_async(_context_calls.append(self, k, v, options))

    async def attend(self, q: A, **options: Unpack[StepOptions]) -> Result[A]:
        """As `Context.attend`."""
        return await self._connection.run_async(_context_calls.attend(self, q, options))

    async def extend(self, q: A, k: A, v: A | None = None, **options: Unpack[StepOptions]) -> Result[A]:
        """As `Context.extend`."""
        return await self._connection.run_async(_context_calls.extend(self, (q, k, v), options))

    async def truncate(self, length: int, **options: Unpack[CallOptions]) -> None:
        """As `Context.truncate`."""
        await self._connection.run_async(_context_calls.truncate(self, length, options))

    async def fork(self, length: int | None = None, **options: Unpack[CallOptions]) -> Self:
        """As `Context.fork`."""
        info = await self._connection.run_async(_context_calls.fork(self, length, options))
        return type(self)(self._connection, info)

    async def drop(self, **options: Unpack[CallOptions]) -> None:
        """As `Context.drop`."""
        await self._connection.run_async(_context_calls.drop(self, options))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: object, *details: object) -> None:
        with leaving(error) as options:
            await self.drop(**options)
