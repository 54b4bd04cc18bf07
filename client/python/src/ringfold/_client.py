"""The two clients. They differ only in how they wait."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar, Unpack

from ringfold import _calls, _context_calls, _files, _options
from ringfold._connection import Connection, Patience
from ringfold._context import AsyncContext, Context, RemoteContext
from ringfold._options import (
    AttentionOptions,
    CallOptions,
    ContextOptions,
    MergeOptions,
    StepOptions,
)
from ringfold._regions import Region
from ringfold._replies import ContextInfo, Gradients, Result, Status
from ringfold._tls import Tls

A = TypeVar("A")


class _Base:
    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:7465",
        *,
        tls: Tls | bool = False,
        token: str | None = None,
        timeout: float | None = None,
        retries: int | None = None,
        path: _options.Path = "auto",
        label: str = "",
    ) -> None:
        """Prepares to call the server at HOST:PORT. The first call connects.

        Args:
            address: also dns:///HOST:PORT, for every address that the name has from time to time,
                or several of either kind. Calls go to the available replica that has the fewest.
            tls: True to check the server against the public authorities, or a `Tls`.
            token: the bearer token. By default RINGFOLD_TOKEN's, and "" sends none.
            timeout: seconds for each call, over all its attempts. By default there is no limit.
            retries: further attempts while the server is unavailable, after growing pauses.
                By default six, and for up to five minutes while it says that its group is forming.
            path: how large tensors travel by default: "routed" through the coordinator, "direct"
                to and from the workers, through "shared" memory, or by "auto" the quickest of
                those that works.
            label: what the server's status, log and traces know its calls by.
        """
        patience = Patience().override({"timeout": timeout, "retries": retries})
        path, label = _options.path(path), _options.text("label", label)
        self._connection = Connection(address, tls, token, patience, path, label)

    @property
    def address(self) -> str:
        return self._connection.address

    def __repr__(self) -> str:
        return f"<ringfold.{type(self).__name__} of {self.address}>"


class Client(_Base):
    """A blocking client, which any number of threads may share."""

    @_calls.takes_other_names
    def attention(self, q: A, k: A, v: A, **options: Unpack[AttentionOptions]) -> Result[A]:
        """Computes attention, and returns `(out, lse)` as arrays of q's kind, on its device.

        The inputs are read as they are sent, so leave them unchanged until the call returns.

        Args:
            q: [B,Sq,Hq,D], or packed [Tq,Hq,D], in float32, float16 or bfloat16.
            k: [B,Sk,Hkv,D] or [Tk,Hkv,D], where Hkv divides Hq.
            v: [B,Sk,Hkv,Dv] or [Tk,Hkv,Dv].
            options: masks and the like; see `AttentionOptions`.

        Returns:
            out, as q with Dv, and lse, in float32, by default [B,Hq,Sq] or [Hq,Tq].
        """
        return self._connection.run(_calls.attention(q, k, v, options))

    @_calls.takes_other_names
    def backward(
        self, q: A, k: A, v: A, out: A, lse: A, dout: A, **options: Unpack[AttentionOptions]
    ) -> Gradients[A]:
        """The gradients `(dq, dk, dv)` of `attention`, and with sinks also `.dsinks`.

        Give the tensors and keywords of that call, its results, and the gradient of its `out`.
        """
        tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
        return self._connection.run(_calls.backward(tensors, options))

    def context(
        self, *, kv_heads: int, head_dim: int, dtype: Any, **options: Unpack[ContextOptions]
    ) -> Context:
        """Creates an empty context: one layer's keys and values for one sequence."""
        call = _context_calls.create(kv_heads, head_dim, dtype, options)
        return self.open_context(self._connection.run(call))

    def contexts(self, **options: Unpack[CallOptions]) -> list[ContextInfo]:
        """The contexts of this client's token, on every replica that answers."""
        return self._connection.run(_context_calls.list_all(options))

    def open_context(self, info: ContextInfo) -> Context:
        """A handle of a context that exists, from `contexts` or another handle's `info`."""
        return RemoteContext(self._connection, info)

    def load_context(self, path: _files.Name, **options: Unpack[CallOptions]) -> Context:
        """A new context from a file that `Context.save` wrote, on any server or engine."""
        return self.open_context(self._connection.run(_context_calls.load(path, options)))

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
        """Appends k and v to several contexts, and then attends q to them, wholly or not at all.

        The tensors and results are packed, with the contexts' tokens in turn. With `causal=True`
        this extends each context.

        Args:
            appended: how many tokens of k and v each context has. By default, equally many.
            queries: the same for q. By default `appended`, if q has as many tokens as k.
        """
        call = _context_calls.step(
            self._connection, contexts, (q, k, v), (appended, queries), options
        )
        return self._connection.run(call)

    def region(self, size: int, **options: Unpack[CallOptions]) -> Region:
        """Makes a region of shared memory, with room for `size` bytes of tensors."""
        return self._connection.run(_calls.region(size, options))

    def merge(self, parts: Iterable[tuple[A, A]], **options: Unpack[MergeOptions]) -> Result[A]:
        """Combines pairs `(out, lse)` for the same queries over disjoint keys."""
        return self._connection.run(_calls.merge(parts, options))

    def status(self, **options: Unpack[CallOptions]) -> Status:
        """Describes one replica's group, in whatever state it is, and this token's calls there."""
        return self._connection.run(_calls.status(options))

    def cancel(self, id: str, **options: Unpack[CallOptions]) -> None:
        """Ends a call that a status lists, which then raises `CancelledError`."""
        self._connection.run(_calls.cancel(id, options))

    def close(self) -> None:
        """Disconnects. Calls that are running raise `CancelledError`."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Base):
    """`Client` for asyncio, on any event loop. Cancelling a task cancels its call on the server."""

    @_calls.takes_other_names
    async def attention(self, q: A, k: A, v: A, **options: Unpack[AttentionOptions]) -> Result[A]:
        """As `Client.attention`."""
        return await self._connection.run_async(_calls.attention(q, k, v, options))

    @_calls.takes_other_names
    async def backward(
        self, q: A, k: A, v: A, out: A, lse: A, dout: A, **options: Unpack[AttentionOptions]
    ) -> Gradients[A]:
        """As `Client.backward`."""
        tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
        return await self._connection.run_async(_calls.backward(tensors, options))

    async def context(
        self, *, kv_heads: int, head_dim: int, dtype: Any, **options: Unpack[ContextOptions]
    ) -> AsyncContext:
        """As `Client.context`."""
        call = _context_calls.create(kv_heads, head_dim, dtype, options)
        return self.open_context(await self._connection.run_async(call))

    async def contexts(self, **options: Unpack[CallOptions]) -> list[ContextInfo]:
        """As `Client.contexts`."""
        return await self._connection.run_async(_context_calls.list_all(options))

    def open_context(self, info: ContextInfo) -> AsyncContext:
        """As `Client.open_context`. It makes no call."""
        return AsyncContext(self._connection, info)

    async def load_context(self, path: _files.Name, **options: Unpack[CallOptions]) -> AsyncContext:
        """As `Client.load_context`."""
        call = _context_calls.load(path, options)
        return self.open_context(await self._connection.run_async(call))

    async def step(
        self,
        contexts: Sequence[AsyncContext],
        q: A | None = None,
        k: A | None = None,
        v: A | None = None,
        *,
        appended: Sequence[int] | None = None,
        queries: Sequence[int] | None = None,
        **options: Unpack[StepOptions],
    ) -> Result[A]:
        """As `Client.step`."""
        call = _context_calls.step(
            self._connection, contexts, (q, k, v), (appended, queries), options
        )
        return await self._connection.run_async(call)

    async def region(self, size: int, **options: Unpack[CallOptions]) -> Region:
        """As `Client.region`."""
        return await self._connection.run_async(_calls.region(size, options))

    async def merge(
        self, parts: Iterable[tuple[A, A]], **options: Unpack[MergeOptions]
    ) -> Result[A]:
        """As `Client.merge`."""
        return await self._connection.run_async(_calls.merge(parts, options))

    async def status(self, **options: Unpack[CallOptions]) -> Status:
        """As `Client.status`."""
        return await self._connection.run_async(_calls.status(options))

    async def cancel(self, id: str, **options: Unpack[CallOptions]) -> None:
        """As `Client.cancel`."""
        await self._connection.run_async(_calls.cancel(id, options))

    async def close(self) -> None:
        """As `Client.close`."""
        await self._connection.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
