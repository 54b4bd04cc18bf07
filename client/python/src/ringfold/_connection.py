"""Runs calls on the channels: deadlines, retries and cancellation, for both clients."""

import asyncio
import concurrent.futures
import math
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import grpc

from ringfold import _channel, _chunks, _errors, _links, _options, _replies, _tls
from ringfold._exports import Exports
from ringfold._hints import Hints
from ringfold._homes import Home, Homes
from ringfold._interrupt import Interrupt, Watchdog
from ringfold._links import Links, Stream
from ringfold._offers import Offer
from ringfold._replies import Status
from ringfold._rings import Rings
from ringfold._schema import Method

R = TypeVar("R")

# The pauses add up to about 12 s, which is long enough for a group to form again.
DEFAULT_RETRIES = 6
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0
_LONGEST_TIMEOUT = 1e8  # gRPC's clock overflows not far beyond, and the call then fails at once.

_FAILED_ON_REQUEST = "while the workers were on this request"  # The API fixes these words.

_STATUS = Method("GetStatus")
_jitter = random.Random()  # Not the global one, whose sequence the application may have seeded.


def _limit(seconds: float) -> float | None:
    return seconds if seconds < _LONGEST_TIMEOUT else None


@dataclass(frozen=True)
class Patience:
    timeout: float = math.inf
    retries: int = DEFAULT_RETRIES

    def override(self, options: _options.CallOptions) -> Self:
        timeout, retries = options.get("timeout"), options.get("retries")
        if timeout is None and retries is None:
            return self
        timeout = self.timeout if timeout is None else _options.number("timeout", timeout)
        retries = self.retries if retries is None else _options.integer("retries", retries)
        if not timeout > 0:
            raise _options.invalid("timeout", timeout, "more than 0 seconds")
        if retries < 0:
            raise _options.invalid("retries", retries, "0 or more")
        return type(self)(timeout, retries)


@dataclass
class Call(Generic[R]):
    attempt: Callable[["Attempt"], R]
    """Sends everything afresh, and reads the replies."""
    options: _options.CallOptions
    home: Home | None = None
    """For a call that must reach some contexts."""


class Connection:
    """Thread-safe."""

    def __init__(
        self,
        address: str,
        tls: _tls.Tls | bool,
        token: str | None,
        patience: Patience,
        path: _options.Path,
    ) -> None:
        self.address, self.path = address, path
        self.metadata = _channel.metadata(token)
        self._patience = patience
        self._tls = _tls.settings(tls)
        self.links = Links(address, self._tls)
        self.watchdog = Watchdog()
        self.hints, self.rings, self.exports = Hints(), Rings(), Exports()
        self.homes = Homes(address)
        self._pid = os.getpid()
        self._running: set[Interrupt] = set()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        for interrupt in list(self._running):
            interrupt.raise_(_errors.CancelledError("the client was closed during the call"))
        self.links.close()
        self.rings.close()
        self.exports.close()
        self.watchdog.stop()

    def run(self, call: Call[R]) -> R:
        return self._run(call, Interrupt())

    async def run_async(self, call: Call[R]) -> R:
        """Runs the call on a thread of its own, which keeps its copying off the event loop.

        grpc.aio would not do: when a server refuses a call during the upload, a failed write can
        replace the server's status with INTERNAL.
        """
        interrupt = Interrupt(of_task=True)
        thread = concurrent.futures.ThreadPoolExecutor(1, "ringfold")
        try:
            return await asyncio.wrap_future(thread.submit(self._run, call, interrupt))
        except asyncio.CancelledError:
            interrupt.raise_(_errors.CancelledError("the task was cancelled"))
            raise
        finally:
            thread.shutdown(wait=False)

    def _run(self, call: Call[R], interrupt: Interrupt) -> R:
        if os.getpid() != self._pid:
            raise _errors.UnsupportedError(
                "a client cannot be used after a fork: start the process by 'spawn', "
                "and make a client there"
            )
        self._running.add(interrupt)
        try:
            return self._retry(call, interrupt)
        finally:
            self._running.discard(interrupt)

    def _retry(self, call: Call[R], interrupt: Interrupt) -> R:
        patience = self._patience.override(call.options)
        deadline = time.monotonic() + patience.timeout
        retries, pause, suspicions = patience.retries, _FIRST_PAUSE, 0
        while True:
            try:
                return self._attempt(call, interrupt, deadline)
            except _errors.UnavailableError as error:
                details = str(error)
            if fault := _tls.diagnose(
                self.address, self._tls, details, deadline - time.monotonic()
            ):
                raise _errors.TlsError(f"the TLS handshake with {self.address} failed: {fault}")
            if (suspicions := suspicions + (_FAILED_ON_REQUEST in details)) == 2:
                details += "; that is the second time, so it may be the cause and is not retried"
                retries = 0
            wait = pause * _jitter.uniform(0.8, 1.2)
            if retries == 0 or time.monotonic() + wait >= deadline:
                raise _errors.UnavailableError(
                    f"the server at {self.address} is unavailable: {details}"
                )
            interrupt.sleep(wait)
            retries, pause = retries - 1, min(2 * pause, _LONGEST_PAUSE)

    def _attempt(self, call: Call[R], interrupt: Interrupt, deadline: float) -> R:
        def at(address: str) -> R:
            try:
                return call.attempt(Attempt(self, address, interrupt, deadline))
            except _errors.RingfoldError as error:
                if isinstance(error, _errors.UnavailableError):
                    self.hints.forget(address)
                raise interrupt.cause or error from None
            finally:
                self.watchdog.forget(interrupt)
                interrupt.cancel_streams()  # If a call has not ended, the server should stop too.

        return at(self.address) if call.home is None else call.home.visit(at)


@dataclass
class Attempt:
    """One try at a call. Its streams end when it does, and when the call is interrupted."""

    connection: Connection
    address: str
    interrupt: Interrupt
    deadline: float

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check(self) -> None:
        """Raises what has interrupted the call, if anything has."""
        if self.interrupt.cause is not None:
            raise self.interrupt.cause

    def apart(self, interrupt: Interrupt, work: Callable[["Attempt"], R]) -> R:
        """Does a part of the attempt, whose streams `interrupt` ends."""
        try:
            return work(Attempt(self.connection, self.address, interrupt, self.deadline))
        except _errors.RingfoldError as error:
            raise interrupt.cause or error from None
        finally:
            self.connection.watchdog.forget(interrupt)
            interrupt.cancel_streams()

    def _start(self, method: Method, timeout: float) -> Stream:
        links, metadata = self.connection.links, self.connection.metadata
        return self.interrupt.watch(links.start(self.address, method, _limit(timeout), metadata))

    def open(self, method: Method) -> Stream:
        return self._start(method, self.seconds_left())

    def borrow(self, method: Method, fresh: bool, worker: str = "") -> tuple[Stream, bool]:
        """A stream that may outlive the attempt, and whether an earlier one has used it.

        It leads to the server, or to the address `worker`.
        """
        links = self.connection.links
        if self.seconds_left() < _LONGEST_TIMEOUT:
            self.connection.watchdog.watch(self.interrupt, self.deadline)
        if not fresh and (stream := links.take_idle(worker or self.address, method)):
            return self.interrupt.watch(stream), True
        if worker:
            return self.interrupt.watch(links.start_at_worker(worker, method)), False
        return self._start(method, math.inf), False

    def give_back(self, stream: Stream) -> None:
        if self.interrupt.release(stream):
            self.connection.links.keep_idle(stream)

    def send(self, stream: Stream, messages: Iterable[bytes]) -> None:
        def guarded() -> Iterator[bytes]:
            # This runs on a thread of gRPC's, which would log an exception and report UNKNOWN.
            try:
                yield from messages
            except Exception as error:
                self.interrupt.raise_(error)

        stream.send(guarded())

    def unary(self, method: Method, request: Any) -> Any:
        """A future costs gRPC a thread, so only a task's call has one, to be cancelled by.

        Any other ends by its deadline, Ctrl-C or the closing of its channel.
        """
        call, wire = self.connection.links.unary(self.address, method), request.SerializeToString()
        arguments = wire, _limit(self.seconds_left()), self.connection.metadata
        try:
            if self.interrupt.of_task:
                reply = self.interrupt.watch(call.future(*arguments)).result()
            else:
                reply = call(*arguments)
        except grpc.RpcError as error:
            raise _links.failure(error) from None
        except (grpc.FutureCancelledError, ValueError) as error:  # The second: a closed channel.
            raise _errors.CancelledError(str(error)) from None
        if reply is None:
            raise _errors.bad_reply("it is missing")
        return _chunks.parse(method.response, reply)

    def status(self) -> Status:
        return _replies.read(Status, self.unary(_STATUS, _STATUS.request()))

    def offer(self) -> Offer:
        """From a new status."""
        offer = Offer.of(self.address, self.status())
        self.connection.hints.note(offer)
        return offer

    def offer_of_shared_memory(self) -> Offer:
        """The same, but a group that is not ready is retried if it offers none."""
        offer = self.offer()
        if not offer.socket and not offer.folder and offer.status.state in ("forming", "draining"):
            raise _errors.UnavailableError(f"it is {offer.status.state}: {offer.status.reason}")
        return offer
