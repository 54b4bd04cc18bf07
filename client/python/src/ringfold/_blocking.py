"""The driver of `Client`, on gRPC's blocking API."""

import concurrent.futures
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import grpc

from ringfold import _driver, _errors
from ringfold._driver import Driver, Settings, Stream, Work
from ringfold._interrupt import Interrupt

R = TypeVar("R")


def _drain(outbox: queue.SimpleQueue[Iterable[bytes] | None]) -> Iterator[bytes]:
    while (messages := outbox.get()) is not None:
        yield from messages


class _Stream(Stream):
    """A thread of gRPC's takes its messages."""

    def __init__(self, call: Any, timeout: float | None, metadata: Any) -> None:
        outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._call = call(_drain(outbox), timeout, metadata)
        super().__init__(outbox.put)
        if not self._call.add_callback(self._ending):
            self._ending()

    async def receive(self) -> bytes | None:
        try:
            reply: bytes | None = next(self._call, None)
        except grpc.RpcError as error:
            raise _driver.failure(error) from None
        return reply

    def cancel(self) -> None:
        self._call.cancel()

    def is_active(self) -> bool:
        return bool(self._call.is_active())


class Blocking(Driver):
    may_block = True

    def open(self, target: str, credentials: Any, settings: Settings) -> grpc.Channel:
        if credentials is None:
            return grpc.insecure_channel(target, settings)
        return grpc.secure_channel(target, credentials, settings)

    def close(self, channel: Any) -> None:
        channel.close()

    def start(self, call: Any, timeout: float | None, metadata: Any) -> Stream:
        return _Stream(call, timeout, metadata)

    async def ask(
        self, call: Any, wire: bytes, timeout: float | None, metadata: Any
    ) -> bytes | None:
        try:
            reply: bytes | None = call(wire, timeout, metadata)
        except grpc.RpcError as error:
            raise _driver.failure(error) from None
        except ValueError as error:  # The channel is closed.
            raise _errors.CancelledError(str(error)) from None
        return reply

    async def wait(self, interrupt: Interrupt, seconds: float) -> bool:
        return interrupt.wait(seconds)

    async def block(self, work: Callable[[], R]) -> R:
        return work()

    async def gather(self, works: Sequence[Work[R]], stop: Callable[[], object]) -> list[R]:
        with concurrent.futures.ThreadPoolExecutor(len(works), "ringfold") as threads:
            try:
                futures = [threads.submit(_driver.finish, work) for work in works]
                for future in concurrent.futures.as_completed(futures):
                    future.result()
            except BaseException:
                stop()
                raise
        return [future.result() for future in futures]
