"""How a call waits. The protocol is written once, as coroutines, and a driver does its waiting.

That of asyncio suspends them. The blocking one never does, so `finish` runs them without a loop.
"""

import abc
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import grpc

from ringfold import _errors
from ringfold._interrupt import Interrupt
from ringfold._schema import Method

R = TypeVar("R")
Work: TypeAlias = Coroutine[Any, Any, R]
Settings: TypeAlias = Sequence[tuple[str, int | str]]


def finish(work: Work[R]) -> R:
    """Runs a coroutine that waits only through the blocking driver."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: R = stop.value
        return result
    work.close()
    raise AssertionError("a blocking call was suspended")


def failure(error: grpc.RpcError) -> _errors.RingfoldError:
    return _errors.from_status(error.code().name, error.details() or "")


class Stream(abc.ABC):
    """A streaming call, on serialized messages."""

    address: str
    method: Method
    is_local = False

    def __init__(self, post: Callable[[Iterable[bytes] | None], object]) -> None:
        """`post` adds to the queue from which the call takes its messages. None ends that."""
        self._post, self._ending = post, Ending(post)

    def send(self, messages: Iterable[bytes]) -> None:
        """Returns at once. The messages are taken as the server has room."""
        self._post(messages)

    def finish(self) -> None:
        """Closes the sending side, after what was sent."""
        self._post(None)

    @abc.abstractmethod
    async def receive(self) -> bytes | None:
        """None once it has ended with OK. Any other status is raised."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """From any thread."""

    def on_end(self, callback: Callable[[], object]) -> None:
        """Replaces any earlier callback. It may be called twice."""
        self._ending.tell(callback)

    @abc.abstractmethod
    def is_active(self) -> bool: ...

    async def rest(self) -> list[bytes]:
        replies = []
        while (reply := await self.receive()) is not None:
            replies.append(reply)
        return replies


class Ending:
    """What is done when a call ends. It does not refer to the call, so collecting that ends it."""

    def __init__(self, close_outbox: Callable[[None], object]) -> None:
        self._close_outbox, self._has_come = close_outbox, False
        self._callback: Callable[[], object] | None = None

    def __call__(self, *_: object) -> None:
        self._has_come = True
        self._close_outbox(None)
        if (callback := self._callback) is not None:
            callback()

    def tell(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        if self._has_come:
            callback()


class Driver(abc.ABC):
    may_block = False
    """Whether a call may wait on its own thread."""

    @abc.abstractmethod
    def open(self, target: str, credentials: Any, settings: Settings) -> Any:
        """A channel. Without credentials, it is not encrypted."""

    @abc.abstractmethod
    def close(self, channel: Any) -> None:
        """From any thread."""

    @abc.abstractmethod
    def start(self, call: Any, timeout: float | None, metadata: Any) -> Stream:
        """Begins one of a channel's streaming calls."""

    @abc.abstractmethod
    async def ask(
        self, call: Any, wire: bytes, timeout: float | None, metadata: Any
    ) -> bytes | None:
        """Makes one of a channel's unary calls. Closing the channel ends it."""

    @abc.abstractmethod
    async def wait(self, interrupt: Interrupt, seconds: float) -> bool:
        """Whether it is raised by then. Only one may wait for it."""

    @abc.abstractmethod
    async def block(self, work: Callable[[], R]) -> R:
        """Does something that may take long, and is no call."""

    @abc.abstractmethod
    async def gather(self, works: Sequence[Work[R]], stop: Callable[[], object]) -> list[R]:
        """Runs them side by side. At the first failure it calls `stop`, and waits for the rest."""
