"""What each call sends, and what it makes of the replies."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ringfold import _arrays, _memory, _options, _paths, _regions
from ringfold._attempt import Attempt
from ringfold._connection import Call
from ringfold._errors import InvalidArgumentError, NotFoundError
from ringfold._regions import Region
from ringfold._replies import Gradients, Result, Status
from ringfold._request import LARGE, Protocol, Request
from ringfold._schema import Method

A = TypeVar("A")
F = TypeVar("F", bound=Callable[..., Any])

_ATTEND = Protocol("AttendStream", unary="Attend", kept="AttendMany")
_BACKWARD = Protocol("BackwardStream")
_MERGE = Protocol("MergeStream")
_CANCEL = Method("CancelCall")
_OTHER_NAMES = {"query": "q", "key": "k", "value": "v", "attention_mask": "key_mask"}


def _for_result(request: Request, model: A, options: _options.CallOptions) -> Call[Result[A]]:
    async def run(attempt: Attempt) -> Result[A]:
        return (await _paths.run(request, attempt)).result(model)

    return Call(run, options, share=request.share_name)


def attention(q: A, k: A, v: A, options: _options.AttentionOptions) -> Call[Result[A]]:
    _options.check_names(options, _options.AttentionOptions)
    request = Request(_ATTEND, {"q": q, "k": k, "v": v, **_options.tensors(options)}, options)
    return _for_result(request, q, options)


def backward(tensors: Mapping[str, A], options: _options.AttentionOptions) -> Call[Gradients[A]]:
    _options.check_names(options, _options.AttentionOptions)
    request = Request(_BACKWARD, {**tensors, **_options.tensors(options)}, options)

    async def run(attempt: Attempt) -> Gradients[A]:
        reply, model = await _paths.run(request, attempt), tensors["q"]
        gradients: Gradients[A] = Gradients(reply.take(model, "dq", "dk", "dv"))
        gradients._summary, gradients.path = reply.summary, reply.path
        if "sinks" in request.shapes and request.leads:
            (gradients.dsinks,) = reply.take(model, "dsinks")
        elif "sinks" in request.shapes:  # So that the producers' sum is the gradient.
            gradients.dsinks = _arrays.like(model, np.zeros(request.shapes["sinks"], np.float32))
        return gradients

    return Call(run, options, share=request.share_name)


def name_parts(parts: Iterable[tuple[A, A]], options: _options.MergeOptions) -> dict[str, Any]:
    """A merge's tensors, by the API's names."""
    _options.check_names(options, _options.MergeOptions)
    tensors, parts = _options.tensors(options), list(parts)
    if not parts:
        raise InvalidArgumentError("parts is empty; expected at least one pair (out, lse)")
    for i, part in enumerate(parts):
        if not isinstance(part, Sequence) or len(part) != 2:
            raise _options.invalid(f"parts[{i}]", type(part), "a pair (out, lse)")
        tensors[f"out.{i}"], tensors[f"lse.{i}"] = part
    return tensors


def merge(parts: Iterable[tuple[A, A]], options: _options.MergeOptions) -> Call[Result[A]]:
    tensors = name_parts(parts, options)
    request, model = Request(_MERGE, tensors, {**options, "path": "routed"}), tensors["out.0"]
    return _for_result(request, model, options)


def status(options: _options.CallOptions) -> Call[Status]:
    _options.check_names(options, _options.CallOptions)
    return Call(Attempt.status, options)


def cancel(id: str, options: _options.CallOptions) -> Call[NotFoundError | None]:
    _options.check_names(options, _options.CallOptions)
    request = _CANCEL.request(id=_options.text("id", id))

    async def run(attempt: Attempt) -> NotFoundError | None:
        try:
            await attempt.unary(_CANCEL, request)
        except NotFoundError as error:
            return error
        return None

    def combine(errors: list[NotFoundError | None]) -> None:
        if all(errors) and errors[0] is not None:
            raise errors[0]

    return Call(run, options, combine=combine)


def region(size: int, options: _options.CallOptions) -> Call[Region]:
    _options.check_names(options, _options.CallOptions)
    if (size := _options.integer("size", size)) < 0:
        raise _options.invalid("size", size, "0 or more bytes")

    async def run(attempt: Attempt) -> Region:
        offer = await attempt.offer_of_shared_memory()
        make = functools.partial(
            _memory.make, offer, _regions.aligned(size), attempt.seconds_left()
        )
        return Region(await attempt.driver.block(make), attempt.address)

    return Call(run, options)


def takes_other_names(function: F) -> F:
    """Lets a method take tensors by every name that a file may use, in any letter case."""
    names = {name: name for name in (*LARGE, *_options.AttentionTensors.__annotations__)}
    names |= _OTHER_NAMES

    def rename(keywords: dict[str, object]) -> dict[str, object]:
        renamed: dict[str, object] = {}
        for given, value in keywords.items():
            name = names.get(given.lower(), given)
            if renamed.get(name) is None:
                renamed[name] = value
            elif value is not None:
                raise InvalidArgumentError(f"{name} is given twice, once as {given!r}")
        return renamed

    def blocking(*arguments: object, **keywords: object) -> object:
        return function(*arguments, **rename(keywords))

    async def awaitable(*arguments: object, **keywords: object) -> object:
        return await function(*arguments, **rename(keywords))

    wrapper = awaitable if inspect.iscoroutinefunction(function) else blocking
    return cast(F, functools.wraps(function)(wrapper))
