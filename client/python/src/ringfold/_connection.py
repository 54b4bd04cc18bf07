"""Runs calls on the replicas: deadlines, retries and cancellation, for both clients."""

import asyncio
import functools
import math
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from ringfold import _channel, _driver, _errors, _options, _tls
from ringfold._aio import Aio
from ringfold._attempt import Attempt
from ringfold._blocking import Blocking
from ringfold._driver import Work
from ringfold._exports import Exports
from ringfold._hints import Hints
from ringfold._homes import Home, Homes
from ringfold._interrupt import Interrupt, Watchdog
from ringfold._links import Links
from ringfold._repeats import Repeats
from ringfold._replicas import Replicas
from ringfold._rings import Rings

if TYPE_CHECKING:
    from ringfold._remote_steps import RepeatedStep

R = TypeVar("R")

_DEFAULT_RETRIES = 6  # Their pauses add up to about 12 s.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0
_LONGEST_FORMING = 300.0  # Twice what a group of GPUs is given to connect.

# The API fixes these words.
_FAILED_ON_REQUEST = "while the workers were on this request"
_FORMING = "the group is forming", "the group will form anew"

_jitter = random.Random()  # Not the global one, whose sequence the application may have seeded.


def _is_forming(error: object) -> bool:
    return any(words in str(error) for words in _FORMING)


@dataclass(frozen=True)
class Patience:
    timeout: float = math.inf
    retries: int | None = None

    def override(self, options: _options.CallOptions) -> Self:
        timeout, retries = options.get("timeout"), options.get("retries")
        if timeout is None and retries is None:
            return self
        timeout = self.timeout if timeout is None else _options.number("timeout", timeout)
        retries = self.retries if retries is None else _options.integer("retries", retries)
        if not timeout > 0:
            raise _options.invalid("timeout", timeout, "more than 0 seconds")
        if retries is not None and retries < 0:
            raise _options.invalid("retries", retries, "0 or more")
        return type(self)(timeout, retries)


@dataclass
class Call(Generic[R]):
    attempt: Callable[[Attempt], Work[R]]
    """Sends everything afresh, and reads the replies."""
    options: _options.CallOptions
    home: Home | None = None
    """For a call that must reach some contexts."""
    share: str = ""
    """For one of several producers."""
    combine: Callable[[list[R]], R] | None = None
    """For a call of every replica that answers."""


class Connection:
    """Thread-safe."""

    def __init__(
        self,
        address: str | Sequence[str],
        tls: _tls.Tls | bool,
        token: str | None,
        patience: Patience,
        path: _options.Path,
        label: str,
    ) -> None:
        self._replicas = Replicas(address)
        self.address, self.path, self.label = self._replicas.address, path, label
        self.metadata = _channel.metadata(token)
        self._patience = patience
        self._tls = _tls.settings(tls)
        if self._tls is not None:
            _tls.credentials(self._tls)  # A wrong file is refused now, and not by the first call.
        self.links = Links(Blocking(), self._replicas, self._tls)
        self._links_of_loops: dict[asyncio.AbstractEventLoop, Links] = {}
        self._lock, self._is_closed = threading.Lock(), False
        self.watchdog = Watchdog()
        self.hints, self.rings, self.exports = Hints(), Rings(), Exports()
        self.homes = Homes(self._replicas)
        self.repeats: Repeats[RepeatedStep] = Repeats()
        self._pid = os.getpid()
        self._running: set[Interrupt] = set()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        for interrupt in list(self._running):
            interrupt.raise_(_errors.CancelledError("the client was closed during the call"))
        with self._lock:
            self._is_closed = True
        for links in self.links, *self._links_of_loops.values():
            links.close()
        self.rings.close()
        self.exports.close()
        self.watchdog.stop()

    async def close_async(self) -> None:
        self.close()
        links = self._links_of_loops.get(asyncio.get_running_loop())
        if links is not None and isinstance(links.driver, Aio):
            await links.driver.closed()

    def run(self, call: Call[R]) -> R:
        return _driver.finish(self._run(call, self.links))

    async def run_async(self, call: Call[R]) -> R:
        loop = asyncio.get_running_loop()
        if (links := self._links_of_loops.get(loop)) is None:
            with self._lock:
                if self._is_closed:
                    raise _errors.CancelledError("the client is closed")
                links = Links(Aio(loop), self._replicas, self._tls)
                others = {x: y for x, y in self._links_of_loops.items() if not x.is_closed()}
                self._links_of_loops = others | {loop: links}
        return await self._run(call, links)

    async def _run(self, call: Call[R], links: Links) -> R:
        if os.getpid() != self._pid:
            raise _errors.UnsupportedError(
                "a client cannot be used after a fork: start the process by 'spawn', "
                "and make a client there"
            )
        self._running.add(interrupt := Interrupt())
        try:
            return await self._retry(call, links, interrupt)
        finally:
            self._running.discard(interrupt)

    async def _retry(self, call: Call[R], links: Links, interrupt: Interrupt) -> R:
        patience = self._patience.override(call.options)
        deadline, address = time.monotonic() + patience.timeout, ""

        def at(next_address: str) -> Work[R]:
            nonlocal address
            address = next_address
            return Attempt(self, links, address, interrupt, deadline).run(call.attempt)

        left = _DEFAULT_RETRIES if patience.retries is None else patience.retries
        pause, suspicions, forming_left = _FIRST_PAUSE, 0, _LONGEST_FORMING
        while True:
            try:
                if self._replicas.only and call.home is None and call.combine is None:
                    return await at(self._replicas.only)
                return await self._go_round(call, links, at)
            except _errors.UnavailableError as error:
                details = str(error)
            if address:
                await self._check_tls(links, self._replicas.only or address, details, deadline)
            wait = pause * _jitter.uniform(0.8, 1.2)
            if patience.retries is None and _is_forming(details):
                forming_left -= wait
            else:
                left -= 1
            if (suspicions := suspicions + (_FAILED_ON_REQUEST in details)) == 2:
                details += "; that is the second time, so it may be the cause and is not retried"
            if (
                min(left, forming_left) < 0
                or suspicions == 2
                or time.monotonic() + wait >= deadline
            ):
                raise _errors.UnavailableError(
                    f"the server at {self.address} is unavailable: {details}"
                )
            if await links.driver.wait(interrupt, wait) and interrupt.cause:
                raise interrupt.cause
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _check_tls(self, links: Links, address: str, details: str, deadline: float) -> None:
        if "failed to connect" not in details:
            return
        tls, seconds = links.tls_of(address), deadline - time.monotonic()
        probe = functools.partial(_tls.diagnose, address, tls, details, seconds)
        if fault := await links.driver.block(probe):
            raise _errors.TlsError(f"the TLS handshake with {address} failed: {fault}")

    async def _go_round(self, call: Call[R], links: Links, at: Callable[[str], Work[R]]) -> R:
        """Tries each place once, with no pause."""
        if not self._replicas.only and self._replicas.take_lookup():
            await links.driver.block(self._replicas.look_up)
        if call.home is not None:
            return await call.home.visit(at)
        results: list[R] = []
        failures: list[_errors.UnavailableError] = []
        for address in self._replicas.in_turn(call.share):
            is_available = True
            try:
                results.append(await at(address))
            except _errors.UnavailableError as error:
                is_available = False
                # It must not bring down one group after another.
                if _FAILED_ON_REQUEST in str(error):
                    raise
                failures.append(error)
            finally:
                self._replicas.leave(address, is_available)
            if results and call.combine is None:
                return results[0]
        if results and call.combine is not None:
            return call.combine(results)
        raise next(filter(_is_forming, failures), failures[-1])
