"""What a client has lately learnt of its servers, so that not every call asks or waits again."""

import time

from ringfold._offers import Offer

_SECONDS = 60


class Hints:
    """Each lasts a minute. Thread-safe."""

    def __init__(self) -> None:
        self._avoided: dict[tuple[str, str], float] = {}
        self._offers: dict[str, tuple[float, Offer]] = {}

    def avoid(self, address: str, what: str) -> None:
        """Notes that one of an address's paths cannot be used."""
        if not self.avoids(address, what):
            self._avoided[address, what] = time.monotonic() + _SECONDS

    def avoids(self, address: str, what: str) -> bool:
        return time.monotonic() < self._avoided.get((address, what), 0)

    def note(self, offer: Offer) -> None:
        if offer.status.state == "ready":  # Or workers are missing from it.
            self._offers[offer.address] = time.monotonic() + _SECONDS, offer

    def offer(self, address: str) -> Offer | None:
        end, offer = self._offers.get(address, (0, None))
        return offer if time.monotonic() < end else None

    def forget(self, address: str) -> None:
        """For when the server at an address may be a new one."""
        self._offers.pop(address, None)
        for path in "device", "shared", "direct", "socket":
            self._avoided.pop((address, path), None)
