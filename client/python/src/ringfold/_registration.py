"""The engine or client that Transformers' models attend through."""

from typing import Any

from ringfold._errors import InvalidArgumentError
from ringfold._options import Order
from ringfold._producer import Producer
from ringfold._ranks import Attender, Rank

_attender: Attender | None = None
_given: tuple[object, object] = None, None  # The client and the group that it was made from.


def register(client: Attender, group: Any, order: Order | None) -> Attender:
    global _attender, _given
    if isinstance(client, Rank):
        if group is not None or order is not None:
            raise InvalidArgumentError(
                f"group and order are for a Client; give them to {type(client).__name__} itself"
            )
        _attender = client
    elif group is not None:
        _attender = Producer(client, group, order="contiguous" if order is None else order)
    elif order is not None:
        raise InvalidArgumentError("order is given without a group, whose tokens it would order")
    else:
        _attender = client
    _given = client, group
    return _attender


def registered_rank() -> Rank | None:
    """None if models are not sharded."""
    if _attender is None:
        raise InvalidArgumentError("nothing is registered: call ringfold.transformers.register")
    return _sharing(_attender)


def rank_of(client: Attender, group: Any) -> Rank | None:
    """The rank that an engine is, or that a client was registered as. None if it is alone."""
    if client is _given[0] and (group is None or group == _given[1]):
        return registered_rank()
    if group is not None and group is not getattr(client, "group", None):
        raise InvalidArgumentError(
            f"the {type(client).__name__} does not have this group; expected that of "
            "Engine(group=) or of ringfold.transformers.register(client, group=)"
        )
    return _sharing(client)


def _sharing(attender: Attender) -> Rank | None:
    return attender if isinstance(attender, Rank) and attender.world > 1 else None
