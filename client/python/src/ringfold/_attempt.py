"""One try at a call, on one server."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ringfold import _chunks, _errors, _replies
from ringfold._driver import Driver, Stream, Work
from ringfold._interrupt import Interrupt
from ringfold._links import Links
from ringfold._offers import Offer
from ringfold._replies import Status
from ringfold._schema import Method
from ringfold._socket_stream import SocketStream

if TYPE_CHECKING:
    from ringfold._connection import Connection

R = TypeVar("R")

_LONGEST_TIMEOUT = 1e8  # gRPC's clock overflows not far beyond, and the call then fails at once.
_STATUS = Method("GetStatus")
# After these a call goes by gRPC, which refuses it too unless the cause was the socket's.
_REFUSALS = (
    _errors.UnauthenticatedError,
    _errors.PermissionDeniedError,
    _errors.ResourceExhaustedError,
    _errors.UnsupportedError,
)


def _limit(seconds: float) -> float | None:
    return seconds if seconds < _LONGEST_TIMEOUT else None


@dataclass
class Attempt:
    """Its streams end when it does, and when the call is interrupted."""

    connection: "Connection"
    links: Links
    address: str
    interrupt: Interrupt
    deadline: float

    @property
    def driver(self) -> Driver:
        return self.links.driver

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check(self) -> None:
        """Raises what has interrupted the call, if anything has."""
        if self.interrupt.cause is not None:
            raise self.interrupt.cause

    async def run(self, work: Callable[["Attempt"], Work[R]]) -> R:
        try:
            return await work(self)
        except _errors.RingfoldError as error:
            if isinstance(error, _errors.UnavailableError):
                self.connection.hints.forget(self.address)
            raise self.interrupt.cause or error from None
        finally:
            self.connection.watchdog.forget(self.interrupt)
            self.interrupt.cancel_streams()  # If a call has not ended, the server should stop too.

    def _start(self, method: Method, timeout: float) -> Stream:
        stream = self.links.start(self.address, method, _limit(timeout), self.connection.metadata)
        return self.interrupt.watch(stream)

    def open(self, method: Method) -> Stream:
        return self._start(method, self.seconds_left())

    def borrow(self, method: Method, fresh: bool, worker: str = "") -> tuple[Stream, bool]:
        """A stream that may outlive the attempt, and whether an earlier one has used it.

        It leads to the server, or to the address `worker`.
        """
        self._keep_deadline()
        if not fresh and (stream := self.links.take_idle(worker or self.address, method)):
            return self.interrupt.watch(stream), True
        if worker:
            stream = self.links.start_at_worker(worker, self.address, method)
            return self.interrupt.watch(stream), False
        return self._start(method, math.inf), False

    async def borrow_quickest(self, method: Method, fresh: bool) -> tuple[Stream, bool]:
        """As `borrow`, but on the server's Unix socket if that can be used."""
        if not fresh and (stream := await self._borrow_local(method)):
            return stream, True
        return self.borrow(method, fresh)

    async def local_socket(self) -> str:
        """The name of the server's Unix socket for calls, or empty if it is not to be used."""
        hints = self.connection.hints
        if not self.links.may_be_local(self.address) or hints.avoids(self.address, "socket"):
            return ""
        try:
            return (await self.recent_offer()).call_socket
        except _REFUSALS:
            hints.avoid(self.address, "socket")
            return ""

    async def _borrow_local(self, method: Method) -> Stream | None:
        self._keep_deadline()
        if idle := self.links.take_idle(self.address, method, is_local=True):
            return self.interrupt.watch(idle)
        if not (name := await self.local_socket()):
            return None
        try:
            stream = self.interrupt.watch(SocketStream(name))
        except OSError:  # The address may lead to another server by now.
            self.connection.hints.forget(self.address)
            return None
        stream.address, stream.method = self.address, method
        authorization = dict(self.connection.metadata).get("authorization", "")
        try:
            # Anyone can take the name of a server that has gone, and must not be told the token.
            if (await self.offer()).call_socket != name:
                return None
            stream.send([f"{method.path}\n{authorization}".encode()])
            return None if await stream.receive() is None else stream
        except _REFUSALS:
            self.connection.hints.avoid(self.address, "socket")
            return None

    def _keep_deadline(self) -> None:
        if self.seconds_left() < _LONGEST_TIMEOUT:
            self.connection.watchdog.watch(self.interrupt, self.deadline)

    def give_back(self, stream: Stream) -> None:
        if self.interrupt.release(stream):
            self.links.keep_idle(stream)

    def send(self, stream: Stream, messages: Iterable[bytes]) -> None:
        def guarded() -> Iterator[bytes]:
            # gRPC runs this, and would hide an exception behind a status of its own.
            try:
                yield from messages
            except Exception as error:
                self.interrupt.raise_(error)

        stream.send(guarded())

    async def unary(self, method: Method, request: Any) -> Any:
        call, wire = self.links.unary(self.address, method), request.SerializeToString()
        timeout, metadata = _limit(self.seconds_left()), self.connection.metadata
        if (reply := await self.links.driver.ask(call, wire, timeout, metadata)) is None:
            raise _errors.bad_reply("it is missing")
        return _chunks.parse(method.response, reply)

    async def status(self, omit_calls: bool = False) -> Status:
        reply = await self.unary(_STATUS, _STATUS.request(omit_calls=omit_calls))
        return _replies.read(Status, reply)

    async def offer(self) -> Offer:
        """From a new status."""
        offer = Offer.of(self.address, await self.status(omit_calls=True))
        self.connection.hints.note(offer)
        return offer

    async def recent_offer(self) -> Offer:
        return self.connection.hints.offer(self.address) or await self.offer()

    async def offer_of_shared_memory(self) -> Offer:
        """A new one, but a group that is not ready is retried if it offers none."""
        offer = await self.offer()
        if not offer.socket and not offer.folder and offer.status.state in ("forming", "draining"):
            raise _errors.UnavailableError(f"it is {offer.status.state}: {offer.status.reason}")
        return offer
