"""Where a client's contexts are. They can move from one replica to another."""

import re
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from ringfold import _channel, _errors
from ringfold._driver import Work
from ringfold._replicas import Replicas
from ringfold._replies import ContextInfo

R = TypeVar("R")

_MOST_PLACES = 8
# The API fixes these words.
_MOVED, _DISOWNED = re.compile(r"the contexts have moved to (\S+)"), "is of another replica"


class Home:
    """That of all the contexts that one replica made, since they move together. Thread-safe."""

    def __init__(self, replicas: Replicas, info: ContextInfo) -> None:
        self._replicas = replicas
        self._entrance = entrance = replicas.only  # A tunnel may lead to any replica.
        self._places: tuple[str, ...] = (info.replica_address or entrance,)  # The likeliest first.
        self.replica, self.successor = info.replica_address, info.successor_address
        self._survives_restart = info.survives_restart

    async def visit(self, call: Callable[[str], Work[R]]) -> R:
        """Makes a call wherever the contexts are."""
        failures: dict[str, _errors.RingfoldError] = {}
        guesses = self._replicas.addresses()
        most = _MOST_PLACES + len(guesses)
        while len(failures) < most:
            known = *self._places, self.successor, self._entrance
            if not (
                address := next((x for x in (*known, *guesses) if x and x not in failures), "")
            ):
                break
            try:
                result = await call(address)
            except (_errors.UnavailableError, _errors.FailedPreconditionError) as error:
                # A replica that never had them may be forming, or have moved its own.
                is_guess = address not in known
                if moved := _MOVED.search(str(error)):
                    (guesses.append if is_guess else self._settle)(moved[1])
                elif not (
                    _errors.never_connected(error)
                    or _DISOWNED in str(error)
                    or (is_guess and isinstance(error, _errors.UnavailableError))
                ):
                    raise
                failures[address] = error
            else:
                if address != self._places[0]:
                    self._settle(address)
                return result
        raise self._verdict(failures)

    def _settle(self, address: str) -> None:
        if address != self._entrance:
            self.replica = address
        self._places = tuple(dict.fromkeys([address, self.replica]))

    def _verdict(self, failures: dict[str, _errors.RingfoldError]) -> _errors.RingfoldError:
        own = self.replica or self._entrance
        at_own = failures.get(own)
        at_entrance = failures.get(self._entrance or own) or [*failures.values()][-1]
        if isinstance(at_own, _errors.UnavailableError):
            if self._survives_restart or not _errors.never_connected(at_own):
                return at_own
            # Any other address may be a balancer's, which refuses while no replica is ready.
            if "Connection refused" in str(at_own) and (self.replica or _channel.is_loopback(own)):
                return _errors.DataLossError(
                    f"the context is gone with its server: nothing listens at {own} any more"
                )
        return at_entrance


class Homes:
    """Thread-safe."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas, self._lock = replicas, threading.Lock()
        self._all = weakref.WeakValueDictionary[tuple[str, str], Home]()

    def of(self, info: ContextInfo) -> Home:
        with self._lock:
            key = info.id.partition("-")[0], info.replica_address
            return self._all.setdefault(key, Home(self._replicas, info))
