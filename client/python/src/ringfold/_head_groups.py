"""Runs a large request on host tensors as several, by group of heads.

Heads are independent. So while the GPUs compute one group, the next is on its way to them, and the
one before on its way back.
"""

import copy
import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringfold import _errors, _options, _schema
from ringfold._attempt import Attempt
from ringfold._driver import Work
from ringfold._interrupt import Interrupt
from ringfold._request import Reply, Request

LEAST_BYTES = 2**28  # For less, the kernels lose more from fewer heads than the overlap gains.
MOST_GROUPS = 4

_VECTORS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
_BY_HEAD = ("sinks", "alibi_slopes", "dsinks")
# The others divide the heads among the workers, and so need all of them.
_STRATEGIES = (None, "ring", "zigzag", "allgather")


def _head_axis(request: Request, name: str, array: NDArray[Any]) -> int | None:
    """Counted from the last. None for a tensor that all the heads share."""
    form = request.header.options.format
    if name in _VECTORS:
        return -3 if _schema.enum_name("Layout", form.layout) == "bhsd" else -2
    if name == "lse":
        return -1 if _schema.enum_name("LseLayout", form.lse_layout) == "bsh" else -2
    if name in ("attn_mask", "block_mask"):
        return -3 if array.ndim >= 3 and array.shape[-3] > 1 else None
    return -1 if name in _BY_HEAD else None


async def count(request: Request, attempt: Attempt) -> int:
    """How many groups to make. It does not depend on the path, so that all give the same bits."""
    options, arrays = request.header.options, request.arrays
    if not request.protocol.has_all_heads or options.dropout or options.reporting.timeline:
        return 1  # Dropout depends on a head's number.
    if _schema.enum_name("Strategy", options.strategy) not in _STRATEGIES:
        return 1
    heads = {}
    for name, array in arrays.items():
        if (axis := _head_axis(request, name, array)) is not None:
            heads[name] = array.shape[axis] if array.ndim >= -axis else 1
    groups = math.gcd(MOST_GROUPS, *heads.values())
    # A mask with too few heads must be refused, and a group's part of it might broadcast.
    if groups == 1 or len({heads[name] for name in heads.keys() - {"k", "v"}}) > 1:
        return 1
    hardware = (await attempt.recent_offer()).status.hardware
    return groups if hardware is not None and hardware.overlaps else 1


def _part(array: NDArray[Any], axis: int | None, group: int, groups: int) -> NDArray[Any]:
    return array if axis is None else np.split(array, groups, axis)[group]


class _Group:
    """One group's request, with an interrupt of its own, so that it can change its path alone."""

    def __init__(self, whole: Request, index: int, groups: int, report: Callable[[], None]) -> None:
        self.request = request = copy.copy(whole)
        request.arrays = {
            name: _part(array, _head_axis(whole, name, array), index, groups)
            for name, array in whole.arrays.items()
        }
        request.shapes = {name: array.shape for name, array in request.arrays.items()}
        request.progress = self._note
        self.interrupt, self.is_uploaded, self._report = Interrupt(), Interrupt(), report
        self.progress: dict[_options.Phase, float] = {}

    def _note(self, phase: _options.Phase, fraction: float) -> None:
        self.progress[phase] = fraction
        if phase != "upload" or fraction == 1:
            self.is_uploaded.raise_(_errors.CancelledError())
        self._report()

    def cancel(self) -> None:
        self.interrupt.raise_(_errors.CancelledError("another group of heads has failed"))


def _merged(summaries: list[bytes]) -> bytes:
    """The first group's, with the work and the times of all."""
    kind = type(_schema.Method("Attend").response().summary)
    whole, *others = map(kind.FromString, summaries)
    for other in others:
        pairs = (
            (whole, other),
            (whole.phases, other.phases),
            *zip(whole.ranks, other.ranks, strict=False),
        )
        for to, part in pairs:
            for field, value in part.ListFields():
                if field.type == field.TYPE_DOUBLE or field.name == "sent_bytes":
                    setattr(to, field.name, getattr(to, field.name) + value)
    return bytes(whole.SerializeToString())


async def run(
    request: Request, attempt: Attempt, count: int, send: Callable[[Request, Attempt], Work[Reply]]
) -> Reply:
    results: dict[str, NDArray[Any]] = {}
    reported: dict[_options.Phase, float] = {}
    lock = threading.Lock()

    def report() -> None:
        with lock:
            for phase in "upload", "compute", "download":
                fraction = sum(group.progress.get(phase, 0) for group in groups) / count
                if request.progress is not None and fraction > reported.get(phase, 0):
                    reported[phase] = fraction
                    request.progress(phase, fraction)

    async def run_group(index: int) -> Reply:
        group = groups[index]
        try:
            if index > 0:  # Side by side, all the uploads would end late.
                await attempt.driver.wait(groups[index - 1].is_uploaded, math.inf)
            apart = dataclasses.replace(attempt, interrupt=group.interrupt)
            reply = await apart.run(lambda own: send(group.request, own))
        finally:
            group.is_uploaded.raise_(_errors.CancelledError())
        for name, part in reply.arrays.items():
            axis = _head_axis(request, name, part) or -1
            shape = list(part.shape)
            shape[axis] *= count
            with lock:
                if name not in results:
                    results[name] = np.empty(shape, part.dtype)
            _part(results[name], axis, index, count)[...] = part
        return Reply({}, reply.summary, reply.path)

    groups = [attempt.interrupt.watch(_Group(request, i, count, report)) for i in range(count)]
    works = [run_group(index) for index in range(count)]
    replies = await attempt.driver.gather(works, attempt.interrupt.cancel_streams)
    return Reply(results, _merged([reply.summary for reply in replies]), replies[0].path)
