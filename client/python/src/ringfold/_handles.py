"""Names for the objects that an operator needs, since a graph holds only tensors and constants.

A handle is a serial number, which is never reused, and a mark of the process. `torch.compile`
leaves the mark out, so that the next process finds the graph in Inductor's cache: it has then
traced the same number for an object of its own. Any other graph may be saved, and keeps the mark.
"""

import ctypes
import itertools
import uuid
import weakref
from typing import Any

import torch

from ringfold._errors import FailedPreconditionError
from ringfold._ranks import Attender, Rank

_PROCESS = uuid.uuid4().hex[:12]
_serials = itertools.count()
_numbers: dict[int, str] = {}  # By the id of a live object.
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

registered: Attender | None = None
"""What `ringfold.torch.register` was last given."""


def _number(identity: int) -> str:
    """For the id of an object that the caller holds. PyTorch 2.8 would not pass the object."""
    if (number := _numbers.get(identity)) is None:
        value = ctypes.cast(identity, ctypes.py_object).value
        _objects[number := str(next(_serials))] = value
        weakref.finalize(value, _numbers.pop, identity, None)
        _numbers[identity] = number
    return number


torch.compiler.assume_constant_result(_number)  # Dynamo calls it while tracing.


def of(value: object) -> str:
    """The handle of an object, which does not keep it alive."""
    number = _number(id(value))  # Dynamo guards on an id that it has seen taken.
    if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
        return number
    return f"{number}@{_PROCESS}"


def find(name: str, handle: str) -> Any:
    """The object for an argument of an operator. Another process's client is the registered one."""
    number, _, process = handle.partition("@")
    if process not in ("", _PROCESS):
        if name == "client" and registered is not None:
            return registered
        advice = "call ringfold.torch.register(client)" if name == "client" else "trace it again"
        raise FailedPreconditionError(
            f"the program was traced with a {name} of another process: {advice}"
        )
    if (value := _objects.get(number)) is None:
        raise FailedPreconditionError(
            f"the {name} that the program was traced with no longer exists: keep a reference to it"
        )
    return value


def objects(arguments: dict[str, Any]) -> list[object]:
    """The live objects among an operator's arguments, which its backward pass will need."""
    handles = (arguments.get(name) for name in ("client", "share", "progress"))
    return [_objects.get(handle.partition("@")[0]) for handle in handles if handle]


def has_peers(client: object) -> bool:
    """Whether it is one of several ranks."""
    return isinstance(client, Rank) and client.world > 1
