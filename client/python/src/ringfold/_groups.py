"""A process group as an operator's argument, and the rank that computes for it."""

from typing import Any

import torch.distributed as dist

from ringfold import _handles, _options
from ringfold._client import Client
from ringfold._engine import Engine
from ringfold._errors import FailedPreconditionError, InvalidArgumentError
from ringfold._producer import Producer
from ringfold._ranks import Attender, Rank

_engines: dict[Any, Engine] = {}  # By process group.


def name_of(group: object) -> str:
    """The name is empty for None."""
    if group is None:
        return ""
    if not isinstance(group, dist.ProcessGroup):
        raise _options.invalid("group", group, "a process group that this process is in")
    return group.group_name


def rank_in(name: str, client: Attender | None) -> Rank:
    """`client` as a rank of the group. Without one: the registered rank, or else an engine."""
    if isinstance(client, Rank) and not name:
        return client
    if not dist.is_initialized():
        raise FailedPreconditionError(
            "there is no process group: call torch.distributed.init_process_group"
        )
    groups = dist.distributed_c10d._world.pg_names
    group = next((x for x in groups if groups[x] == name), None) if name else dist.group.WORLD
    if group is None:
        raise FailedPreconditionError(f"the process group {name!r} does not exist in this process")
    if isinstance(client, Client):
        return Producer(client, group)
    if client is not None and client.group is not group:
        raise InvalidArgumentError(f"client is {client!r}; expected a rank of the given group")
    for rank in client, _handles.registered, _engines.get(group):
        if isinstance(rank, Rank) and rank.group is group:
            return rank
    for destroyed in _engines.keys() - groups.keys():
        _engines.pop(destroyed).close()
    _engines[group] = Engine(group=group)
    return _engines[group]
