"""What an engine holds in one process: its compiled half, its devices and its plans."""

import contextlib
import ctypes
import functools
import math
import os
import time
from typing import TYPE_CHECKING, Any

import ringfold
from ringfold import _gpu_tensors, _options, _places, _ranks
from ringfold._bootstrap import Links
from ringfold._errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    RingfoldError,
    UnavailableError,
)
from ringfold._plans import Kept, Plans
from ringfold._repeats import Repeats
from ringfold._replies import Span

if TYPE_CHECKING:
    from ringfold._engine_steps import RepeatedCall

# For ranks that are alive, but do not make the call. A dead one is noticed within seconds.
_MOST_SECONDS_FOR_PEERS = 1800
_SECONDS_TO_CLOSE = 10


@functools.cache
def bindings() -> Any:
    try:
        from ringfold_runtime import _engine
    except ModuleNotFoundError as error:
        error.add_note("ringfold.Engine needs the package's [runtime] extra.")
        raise
    if ringfold.__version__ != _engine.VERSION:
        raise FailedPreconditionError(
            f"ringfold-runtime is of version {_engine.VERSION}; expected {ringfold.__version__}"
        )
    return _engine


class Watch:
    """A call's timeout and progress. The bindings call `wait` and `compute` every so often."""

    def __init__(self, timeout: float, progress: Any = None) -> None:
        self._start, self._timeout = time.monotonic(), timeout
        self._progress = _options.progress(progress)

    def seconds(self) -> float:
        return time.monotonic() - self._start

    def wait(self, _: float) -> None:
        limit = _MOST_SECONDS_FOR_PEERS if self._timeout == math.inf else self._timeout
        if self.seconds() > limit:
            raise DeadlineExceededError(f"the other ranks did not make the call in {limit:g} s")

    def compute(self, fraction: float) -> None:
        if self.seconds() > self._timeout:
            raise DeadlineExceededError(f"the call did not end in {self._timeout:g} s")
        if fraction > 0:
            self.report(fraction)

    def report(self, fraction: float) -> None:
        if self._progress is not None:
            self._progress("compute", fraction)


class Session:
    """One thread at a time may use it."""

    def __init__(self, threads: int, rank: int, world: int, links: Links, uses_cudnn: bool) -> None:
        self.native = bindings().Rank(threads, rank, world, links.on_one_host, links.sockets)
        self.plans, self.pid = Plans(self.native.finish), os.getpid()
        self.repeats: Repeats[RepeatedCall] = Repeats()
        self.rank, self.world, self._uses_cudnn = rank, world, uses_cudnn
        self._latest: dict[int, _places.Place] = {}  # By device, once it is open.
        self._is_captured = False

    def open(self, place: _places.Place, watch: Watch) -> None:
        """The first time, all the ranks must call it."""
        if place.device not in self._latest:
            self.native.open(place.device, self._uses_cudnn, watch.wait)
            self._latest[place.device] = place

    def run(
        self,
        kept: Kept,
        tensors: object,
        workspace: Any,
        place: _places.Place,
        watch: Watch,
        has_timeline: bool,
    ) -> tuple[Span, ...]:
        if isinstance(place, _places.Gpu):
            kept.is_captured |= self.follow(place)
        memory = place.export(workspace)
        spans = self.native.run(
            kept.plan, tensors, memory, place.stream, watch.compute, has_timeline
        )
        watch.report(1.0)
        fields = "communication", "name", "round", "begin", "end"
        return tuple(Span(rank=self.rank, **dict(zip(fields, x, strict=True))) for x in spans)

    def follow(self, place: _places.Gpu) -> bool:
        """Orders the place's stream after the engine's earlier work. True if it is capturing."""
        latest, self._latest[place.device] = self._latest[place.device], place
        is_captured = place.current.is_capturing()
        self._is_captured |= is_captured
        assert isinstance(latest, _places.Gpu)
        # All plans share one scratch memory. A capture cannot wait for work outside it.
        if latest.stream != place.stream and latest.current.is_capturing() == is_captured:
            place.current.wait_for(latest.current)
        return is_captured

    def close(self) -> None:
        """Raises if work that was queued on a GPU has failed, since no later call can."""
        if self.pid != os.getpid():
            _leak(self)  # A forked child has none of the threads that destructors would wait for.
            return
        with _gpu_tensors.keeping_device():
            try:
                self.native.finish()
            finally:
                self._leave()

    def _leave(self) -> None:
        if self._latest.keys() - {_places.HOST.device}:
            with contextlib.suppress(RingfoldError):  # Others' runs may still need the transport.
                farewell = _ranks.failure(UnavailableError("it has closed its engine"))
                self.native.all_gather(farewell, Watch(_SECONDS_TO_CLOSE).wait)
        if self._is_captured and self.world > 1:
            # NCCL's abort waits for every graph that holds an exchange, and one may still live.
            self.native.fail("it has closed its engine")
            _leak(self)
        else:
            del self.plans, self.repeats, self.native


def _leak(value: object) -> None:
    """Not even the interpreter's exit destroys it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
