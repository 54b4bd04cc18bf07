"""The plans that an engine keeps, so that a call that repeats is only run."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ringfold._replies import Phases, Span, Summary

if TYPE_CHECKING:
    from ringfold_runtime._engine import Plan

_MOST_PLANS, _MOST_BYTES = 256, 256 << 20


@dataclass
class Kept:
    """A plan, with what every call would otherwise ask it again."""

    plan: "Plan"
    key_bytes: int = 0
    is_captured: bool = False
    """A CUDA graph may replay it at any time, so it stays."""

    def __post_init__(self) -> None:
        plan = self.plan
        self.results, self.workspace_bytes = plan.results, plan.workspace_bytes
        self.bytes = plan.bytes + self.key_bytes
        self._facts: dict[str, Any] = {
            "strategy": None if plan.strategy == "auto" else plan.strategy,
            "ulysses_degree": plan.ulysses_degree,
            "flops": plan.flops,
            "predicted_compute_seconds": plan.seconds,
            "kernel_shares": plan.kernel_shares,
        }

    def summary(
        self, phases: Phases, timeline: tuple[Span, ...], workers: int, seed: int | None
    ) -> Summary:
        return Summary(
            **self._facts,
            request_id="",
            phases=phases,
            predicted_transfer_seconds=0.0,
            ranks=(),
            timeline=timeline,
            workers=workers,
            seed=seed or 0,
            path="engine",
        )


class Plans:
    def __init__(self, finish: Callable[[], None]) -> None:
        """`finish` waits for the runs that are queued, which their plans must outlive."""
        self._finish = finish
        self._kept: OrderedDict[Hashable, Kept] = OrderedDict()

    def find(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        if (kept := self._kept.get(key)) is not None:
            self._kept.move_to_end(key)
            return kept
        if self._fullness() >= 1:  # Half of them go, so that calls seldom wait for a GPU.
            self._finish()
            for old in [old for old, x in self._kept.items() if not x.is_captured]:
                if self._fullness() > 0.5:
                    del self._kept[old]
        kept = self._kept[key] = make()
        return kept

    def _fullness(self) -> float:
        sizes = [x.bytes for x in self._kept.values() if not x.is_captured]
        return max(len(sizes) / _MOST_PLANS, sum(sizes) / _MOST_BYTES)
