"""The driver of `AsyncClient`, on grpc.aio. It serves one event loop, and a call has no thread."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import grpc

from ringfold import _driver, _errors
from ringfold._driver import Driver, Settings, Stream, Work
from ringfold._interrupt import Interrupt

R = TypeVar("R")


class _KeepsTheStatus:
    """Stands for the core of a call of grpc.aio, which has no public way to do this.

    A write fails if the server has refused the call. grpc.aio then makes up a status of INTERNAL,
    unless the server's is there already. With this it waits for the server's.
    """

    def __init__(self, core: Any) -> None:
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def set_internal_error(self, _: str) -> None:
        pass


def _on(loop: asyncio.AbstractEventLoop, act: Callable[[], object]) -> None:
    """From any thread: at once if that is the loop's, and never if the loop is closed."""
    if asyncio._get_running_loop() is loop:
        act()
        return
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(act)


@contextlib.contextmanager
def _cancelled_calls_fail() -> Iterator[None]:
    """grpc.aio reports a cancelled call as if the task that awaits it had been cancelled."""
    task = asyncio.current_task()
    try:
        yield
    except asyncio.CancelledError:
        if task is None or task.cancelling() > 0:
            raise
        raise _errors.CancelledError("the call was cancelled") from None
    except grpc.aio.UsageError as error:  # The channel is closed.
        raise _errors.CancelledError(str(error)) from None


async def _drain(outbox: asyncio.Queue[Iterable[bytes] | None]) -> AsyncIterator[bytes]:
    while (messages := await outbox.get()) is not None:
        for message in messages:
            yield message


class _Stream(Stream):
    def __init__(self, call: Any, timeout: float | None, metadata: Any) -> None:
        self._loop = asyncio.get_running_loop()
        outbox: asyncio.Queue[Iterable[bytes] | None] = asyncio.Queue()
        self._call = call(_drain(outbox), timeout=timeout, metadata=metadata)
        self._call._cython_call = _KeepsTheStatus(self._call._cython_call)
        self._replies: AsyncIterator[bytes] = aiter(self._call)
        super().__init__(outbox.put_nowait)
        self._call.add_done_callback(self._ending)

    async def receive(self) -> bytes | None:
        try:
            with _cancelled_calls_fail():
                return await anext(self._replies, None)
        except grpc.RpcError as error:
            raise _driver.failure(error) from None

    def cancel(self) -> None:
        _on(self._loop, self._call.cancel)

    def is_active(self) -> bool:
        return not self._call.done()


class Aio(Driver):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._closing: set[asyncio.Task[None]] = set()

    def open(self, target: str, credentials: Any, settings: Settings) -> grpc.aio.Channel:
        if credentials is None:
            return grpc.aio.insecure_channel(target, settings)
        return grpc.aio.secure_channel(target, credentials, settings)

    def close(self, channel: Any) -> None:
        def begin() -> None:
            self._closing.add(task := self._loop.create_task(channel.close()))
            task.add_done_callback(self._closing.discard)

        _on(self._loop, begin)

    async def closed(self) -> None:
        await asyncio.gather(*self._closing)

    def start(self, call: Any, timeout: float | None, metadata: Any) -> Stream:
        return _Stream(call, timeout, metadata)

    async def ask(
        self, call: Any, wire: bytes, timeout: float | None, metadata: Any
    ) -> bytes | None:
        try:
            with _cancelled_calls_fail():
                reply: bytes | None = await call(wire, timeout=timeout, metadata=metadata)
        except grpc.RpcError as error:
            raise _driver.failure(error) from None
        return reply

    async def wait(self, interrupt: Interrupt, seconds: float) -> bool:
        raised = asyncio.Event()
        interrupt.on_raise = functools.partial(_on, self._loop, raised.set)
        if interrupt.cause is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if seconds == math.inf else seconds):
                    await raised.wait()
        return interrupt.cause is not None

    async def block(self, work: Callable[[], R]) -> R:
        return await asyncio.to_thread(work)

    async def gather(self, works: Sequence[Work[R]], stop: Callable[[], object]) -> list[R]:
        tasks = [asyncio.create_task(work) for work in works]
        try:
            return await asyncio.gather(*tasks)
        except BaseException:
            stop()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise
