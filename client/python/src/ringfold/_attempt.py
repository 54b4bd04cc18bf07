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

if TYPE_CHECKING:
    from ringfold._connection import Connection

R = TypeVar("R")

_LONGEST_TIMEOUT = 1e8  # gRPC's clock overflows not far beyond, and the call then fails at once.
_STATUS = Method("GetStatus")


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
        if self.seconds_left() < _LONGEST_TIMEOUT:
            self.connection.watchdog.watch(self.interrupt, self.deadline)
        if not fresh and (stream := self.links.take_idle(worker or self.address, method)):
            return self.interrupt.watch(stream), True
        if worker:
            stream = self.links.start_at_worker(worker, self.address, method)
            return self.interrupt.watch(stream), False
        return self._start(method, math.inf), False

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
