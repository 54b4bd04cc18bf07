"""Chooses a request's path, and another if that one cannot be used."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

from ringfold import _errors, _head_groups, _memory, _rings, _routed
from ringfold._attempt import Attempt
from ringfold._device import Device
from ringfold._direct import Direct
from ringfold._driver import Work
from ringfold._exchange import EndedIdle
from ringfold._request import Reply, Request
from ringfold._rings import Ring
from ringfold._shared import Shared

R = TypeVar("R")

# These count the inputs and the results together.
_MOST_UNARY_BYTES = 2**20  # A stream costs threads at both ends, and a unary call copies.
_MOST_SMALL_BYTES = 2**21  # Up to here, "auto" routes a call without asking the server.
_LEAST_DIRECT_BYTES = 2**25


class _Unusable(Exception):
    """A path failed for a reason that may not hold for the others."""


async def run(request: Request, attempt: Attempt) -> Reply:
    if (label := attempt.connection.label) and not request.header.options.reporting.label:
        request.header.options.reporting.label = label
    if request.share is not None:
        return await on_a_live_stream(lambda fresh: Direct(request, attempt).run(fresh))
    path, has_failed = request.path or attempt.connection.path, False
    if path == "device":
        return await _run_device(request, attempt)
    if (
        path == "auto"
        and request.on_gpu
        and not attempt.connection.hints.avoids(attempt.address, "device")
    ):
        try:
            return await _run_device(request, attempt)
        except (_errors.FailedPreconditionError, _errors.ResourceExhaustedError):
            attempt.check()
            attempt.interrupt.cancel_streams()
            has_failed = True
    if request.on_gpu:
        await attempt.driver.block(request.move_to_host)
    size = request.total_bytes()
    groups = await _head_groups.count(request, attempt) if size >= _head_groups.LEAST_BYTES else 1
    if groups > 1:
        send = functools.partial(_run_on_host, path=path, size=size // groups)
        reply = await _head_groups.run(request, attempt, groups, send)
    else:
        reply = await _run_on_host(request, attempt, path, size)
    if has_failed:  # Only now is it known that the fault was the path's.
        attempt.connection.hints.avoid(attempt.address, "device")
    return reply


async def _run_device(request: Request, attempt: Attempt) -> Reply:
    if (on_gpu := request.on_gpu) is None:
        raise _errors.InvalidArgumentError(
            'path is "device"; expected PyTorch tensors of 3 or 4 axes on one NVIDIA GPU, and no '
            "padded lse among them"
        )
    offer = await attempt.recent_offer()
    if not offer.shares_kernel or not offer.status.device_memory:
        raise _errors.FailedPreconditionError(
            f"the server at {attempt.address} takes no tensors on a GPU: it must be on this host, "
            "with the backend cuda, only workers of its own, and shared memory"
        )
    return await on_a_live_stream(lambda fresh: Device(request, attempt, on_gpu).run(fresh))


async def _run_on_host(request: Request, attempt: Attempt, path: str, size: int) -> Reply:
    if path == "routed" or (path == "auto" and size <= _MOST_SMALL_BYTES):
        return await _run_routed(request, attempt, size)
    if path == "shared":
        return await _run_shared(request, attempt, _new_ring)

    ways: dict[str, Callable[[Request, Attempt], Work[Reply | None]]]
    ways = {"direct": _try_direct} if path == "direct" else {"shared": _try_shared}
    if path == "auto" and size >= _LEAST_DIRECT_BYTES:
        ways["direct"] = _try_offered_direct
    hints, failed, reply = attempt.connection.hints, [], None
    for name, way in ways.items():
        if reply is None and not hints.avoids(attempt.address, name):
            try:
                reply = await way(request, attempt)
            except _Unusable:
                attempt.check()
                attempt.interrupt.cancel_streams()
                failed.append(name)
    reply = reply or await _run_routed(request, attempt, size)
    for name in failed:  # Only now is it known that the fault was the path's.
        hints.avoid(attempt.address, name)
    return reply


async def on_a_live_stream(exchange: Callable[[bool], Work[R]]) -> R:
    with contextlib.suppress(EndedIdle):
        return await exchange(False)
    return await exchange(True)


async def _run_routed(request: Request, attempt: Attempt, size: int) -> Reply:
    protocol = request.protocol
    if (unary := protocol.unary) is not None:
        if await attempt.local_socket():
            protocol = protocol.kept
        elif size <= _MOST_UNARY_BYTES and request.progress is None:
            return await _routed.run_unary(request, attempt, unary)
    return await on_a_live_stream(lambda x: _routed.Routed(request, attempt, protocol).run(x))


async def _new_ring(attempt: Attempt) -> Ring:
    offer = await attempt.offer_of_shared_memory()
    make = functools.partial(_memory.make, offer, _rings.ring_bytes(), attempt.seconds_left())
    return Ring(await attempt.driver.block(make), offer)


async def _run_shared(
    request: Request, attempt: Attempt, new_ring: Callable[[Attempt], Work[Ring]]
) -> Reply:
    rings = attempt.connection.rings

    async def through(ring: Ring, fresh: bool) -> Reply:
        try:
            reply = await Shared(request, attempt, ring).run(fresh)
        except BaseException:
            ring.memory.close()
            raise
        rings.keep(ring)
        return reply

    async def through_a_new_one(fresh: bool) -> Reply:
        return await through(await new_ring(attempt), fresh)

    if ring := rings.take(attempt.address):
        try:
            return await through(ring, fresh=False)
        except EndedIdle:
            pass
        except _errors.FailedPreconditionError:  # The address may lead to another server by now.
            attempt.interrupt.cancel_streams()
            rings.discard(attempt.address)
        return await through_a_new_one(fresh=True)
    return await on_a_live_stream(through_a_new_one)


async def _try_shared(request: Request, attempt: Attempt) -> Reply | None:
    async def new_ring(attempt: Attempt) -> Ring:
        try:
            return await _new_ring(attempt)
        except _errors.ResourceExhaustedError:
            raise _Unusable from None

    if not attempt.connection.rings.quota.acquire(blocking=False):
        return None
    try:
        return await _run_shared(request, attempt, new_ring)
    except _errors.FailedPreconditionError:
        raise _Unusable from None
    finally:
        attempt.connection.rings.quota.release()


async def _try_direct(
    request: Request, attempt: Attempt, may_dial: Callable[[set[str]], bool] | None = None
) -> Reply | None:
    """`may_dial` is given by "auto", which also gives up on workers that fail in any way."""

    async def exchange(fresh: bool) -> Reply:
        direct = Direct(request, attempt, may_dial)
        try:
            return await direct.run(fresh)
        except _errors.FailedPreconditionError:
            raise _Unusable from None
        except _errors.RingfoldError as error:
            if direct.failed_at_a_worker and (may_dial or _errors.never_connected(error)):
                raise _Unusable from None
            raise

    return await on_a_live_stream(exchange)


async def _try_offered_direct(request: Request, attempt: Attempt) -> Reply | None:
    offer = await attempt.recent_offer()
    if offer.has_shards():
        return await _try_direct(request, attempt, offer.may_dial)
    if offer.status.state == "ready":
        raise _Unusable
    return None
