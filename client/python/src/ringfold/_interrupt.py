"""Ending a call from another thread."""

import math
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from ringfold._errors import DeadlineExceededError


class _Cancellable(Protocol):
    def cancel(self) -> object: ...


C = TypeVar("C", bound=_Cancellable)


class Interrupt:
    """Ends one call, in an attempt or between two."""

    def __init__(self) -> None:
        self.on_raise: Callable[[], object] | None = None  # For a waiter that is no thread.
        self.cause: BaseException | None = None
        self._streams: set[_Cancellable] = set()
        self._lock = threading.Lock()
        self._awake = threading.Lock()  # Held until it is raised. An Event takes longer to make.
        self._awake.acquire()

    def raise_(self, cause: BaseException) -> None:
        with self._lock:
            if self.cause is None:
                self.cause = cause
                self._awake.release()
        if self.on_raise is not None:
            self.on_raise()
        self.cancel_streams()

    def watch(self, stream: C) -> C:
        with self._lock:
            self._streams.add(stream)
        if self.cause is not None:
            self.cancel_streams()
        return stream

    def release(self, stream: _Cancellable) -> bool:
        """Stops watching a stream. False if it is too late."""
        with self._lock:
            is_watched = stream in self._streams
            self._streams.discard(stream)
        return is_watched

    def cancel_streams(self) -> None:
        with self._lock:
            streams, self._streams = self._streams, set()
        for stream in streams:
            stream.cancel()

    def wait(self, seconds: float) -> bool:
        """Whether it is raised by then. Only one thread may wait."""
        timeout = min(seconds, threading.TIMEOUT_MAX)
        return self.cause is not None or self._awake.acquire(timeout=timeout)


class Watchdog:
    """Keeps the deadlines of calls on long-lived streams, to which gRPC's own do not apply.

    Its thread is woken only for a deadline before the one that it waits for, which is rare, and
    ends when none is left.
    """

    def __init__(self) -> None:
        self._deadlines: dict[Interrupt, float] = {}
        self._changed = threading.Condition()
        self._wakes_at = math.inf  # Unless there is a thread.

    def watch(self, interrupt: Interrupt, deadline: float) -> None:
        with self._changed:
            self._deadlines[interrupt] = deadline
            if self._wakes_at == math.inf:
                threading.Thread(target=self._run, name="ringfold", daemon=True).start()
            if deadline < self._wakes_at:
                self._wakes_at = deadline
                self._changed.notify()

    def forget(self, interrupt: Interrupt) -> None:
        if interrupt in self._deadlines:  # Most calls have none, and need not take the lock.
            with self._changed:
                self._deadlines.pop(interrupt, None)

    def stop(self) -> None:
        with self._changed:
            self._deadlines.clear()
            self._changed.notify()

    def _run(self) -> None:
        with self._changed:
            while self._deadlines:
                interrupt, self._wakes_at = min(self._deadlines.items(), key=lambda item: item[1])
                if (seconds := self._wakes_at - time.monotonic()) > 0:
                    self._changed.wait(seconds)
                else:
                    del self._deadlines[interrupt]
                    interrupt.raise_(DeadlineExceededError("the call's timeout passed"))
            self._wakes_at = math.inf
