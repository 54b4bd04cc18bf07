"""The servers that a client's address stands for, and which of them a call should try."""

import itertools
import math
import random
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from ringfold import _channel, _options
from ringfold._errors import UnavailableError

_SCHEME = "dns:///"
_LOOKUP_SECONDS, _LONGEST_LOOKUP = 2, 60
_SHORTEST_REST, _LONGEST_REST = 0.5, 8.0
_chance = random.SystemRandom()  # Every process may have seeded the global one alike.


@dataclass
class _Replica:
    name: str
    """Which its certificate has."""
    calls: int = 0
    # At first random, so that new clients do not all begin with the same one.
    last_turn: float = field(default_factory=lambda: -_chance.random())
    rest: float = 0
    """How long it was last avoided for, if its last call failed."""
    avoided_until: float = 0


def _bare(address: str) -> str:
    return _channel.host(address).strip("[]")


class Replicas:
    """Thread-safe."""

    def __init__(self, address: str | Sequence[str]) -> None:
        given = [address] if isinstance(address, str) else address
        if not isinstance(given, Sequence) or not given or {type(x) for x in given} != {str}:
            raise _options.invalid("address", address, "HOST:PORT, or a list of those")
        entries = [entry.strip() for text in given for entry in text.split(",")]
        for entry in entries:
            _channel.check_address(entry.removeprefix(_SCHEME))
        self.address = ",".join(entries)
        self._names = [x.removeprefix(_SCHEME) for x in entries if x.startswith(_SCHEME)]
        self._fixed = [x for x in entries if not x.startswith(_SCHEME)]
        self.only = self.address if self._fixed == [self.address] else ""
        """The address, if it is of one server."""
        self._first_name = _bare(entries[0].removeprefix(_SCHEME))
        self._known = {x: _Replica(_bare(x)) for x in self._fixed}
        self._next_lookup = 0 if self._names else math.inf
        self._has_looked = not self._names
        self._turns, self._lock = itertools.count(1), threading.Lock()

    def addresses(self) -> list[str]:
        return sorted(self._known)

    def name_of(self, address: str) -> str:
        """An address that a server gave has the certificate of the client's first."""
        return known.name if (known := self._known.get(address)) else self._first_name

    def take_lookup(self) -> bool:
        """Whether this caller should call `look_up`."""
        with self._lock:
            if is_due := not self._has_looked or time.monotonic() >= self._next_lookup:
                self._next_lookup = time.monotonic() + _LONGEST_LOOKUP
        return is_due

    def look_up(self) -> None:
        began = time.monotonic()
        found, failure = {x: _bare(x) for x in self._fixed}, ""
        for name in self._names:
            try:
                hosts = socket.getaddrinfo(_bare(name), None, type=socket.SOCK_STREAM)
            except (OSError, ValueError) as error:
                hosts, failure = [], f"errors resolving {name}: {error}"
            for host in (str(entry[4][0]) for entry in hosts):
                shown = f"[{host}]" if ":" in host else host
                found[shown + name.removeprefix(_channel.host(name))] = _bare(name)
        with self._lock:
            # A Service has no name while no replica is ready, and the old ones may come back.
            kept = {x: old for x, old in self._known.items() if failure or x in found}
            self._known = {x: _Replica(name) for x, name in found.items()} | kept
            self._has_looked = bool(self._known)
            # A slow name server delays few calls.
            now = time.monotonic()
            self._next_lookup = now + max(_LOOKUP_SECONDS, 10 * (now - began))
        if not self._has_looked:
            raise UnavailableError(failure)

    def in_turn(self, share: str) -> Iterator[str]:
        """Each once, with the best of the rest next. Call `leave` for each."""
        left = dict(sorted(self._known.items()))
        # Producers must meet, even while one of them knows of a replica more than another.
        fixed = sorted(left if share else (), key=lambda x: sha256((share + x).encode()).digest())

        def order(address: str) -> tuple[bool, int, float]:
            return time.monotonic() < (x := left[address]).avoided_until, x.calls, x.last_turn

        while left:
            with self._lock:
                replica = left.pop(address := fixed.pop(0) if share else min(left, key=order))
                replica.calls, replica.last_turn = replica.calls + 1, next(self._turns)
            yield address

    def leave(self, address: str, is_available: bool) -> None:
        with self._lock:
            if (replica := self._known.get(address)) is None:
                return
            replica.calls = max(replica.calls - 1, 0)
            if is_available:
                replica.rest = replica.avoided_until = 0
            elif (now := time.monotonic()) >= replica.avoided_until:
                replica.rest = min(max(2 * replica.rest, _SHORTEST_REST), _LONGEST_REST)
                replica.avoided_until = now + replica.rest
