"""What calls return. The fields are those of the files in proto/, which describe each."""

import dataclasses
import functools
import operator
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from ringfold import _schema

A = TypeVar("A")
T = TypeVar("T")

_SUMMARY = type(_schema.Method("Attend").response().summary)


@dataclass(frozen=True, kw_only=True)
class Phases:
    """The coordinator's time for each phase of a call, in seconds."""

    plan: float
    queue: float
    upload: float
    compute: float
    download: float
    turn: float = 0.0
    """Waiting while the workers were on other calls."""


@dataclass(frozen=True, kw_only=True)
class RankUsage:
    """What one worker spent on a call."""

    compute_seconds: float
    exposed_communication_seconds: float
    sent_bytes: int
    workspace_bytes: int


@dataclass(frozen=True, kw_only=True)
class Span:
    """One step of one worker, in seconds from that worker's first step."""

    rank: int
    communication: bool
    name: str
    round: int
    begin: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    """How a call ran. Merges and steps have no `strategy`. `timeline` is empty unless asked for."""

    request_id: str
    strategy: str | None
    ulysses_degree: int
    phases: Phases
    flops: float
    predicted_compute_seconds: float
    predicted_transfer_seconds: float
    ranks: tuple[RankUsage, ...]
    timeline: tuple[Span, ...]
    workers: int
    """How many of the ranks were given the request."""
    kernel_shares: dict[str, float] = dataclasses.field(hash=False)
    """The share of `flops` that each kernel was given, such as `{"cudnn": 1.0}`."""
    seed: int
    """With dropout: the seed that was given or drawn, which `backward` needs."""
    path: str | None
    """The way that the large tensors took, as in `Result.path`."""


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """A worker that has joined the group."""

    rank: int
    host: str
    pid: int
    device: str
    reserved_bytes: int
    memory_limit_bytes: int
    resident_bytes: int
    context_bytes: int
    shard_address: str


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A family of one kernel's work: what it takes, and how fast it is."""

    kernel: str
    family: str
    needs: tuple[str, ...]
    refuses: tuple[str, ...]
    least_flops: float
    least_queries: int
    least_keys: int
    speed: float
    in_float32: bool
    tile: int
    busy_rows: int
    plans_slowly: bool


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The rates, for one worker, by which the strategy "auto" chooses."""

    name: str
    flops: float
    float32_flops: float
    tile: int
    copy_bytes_per_second: float
    link_bytes_per_second: float
    link_latency_seconds: float
    node_size: int
    network_bytes_per_second: float
    network_latency_seconds: float
    overlaps: bool
    client_bytes_per_second: float
    memory_bytes: int
    link_hop_bytes_per_second: float
    network_hop_bytes_per_second: float
    kernels: tuple[Kernel, ...]


@dataclass(frozen=True, kw_only=True)
class Lending:
    """Where a client on the server's host can lend it memory."""

    socket: str


@dataclass(frozen=True, kw_only=True)
class LocalCalls:
    """Where a client on the server's host can call it without gRPC."""

    socket: str
    port: int


@dataclass(frozen=True, kw_only=True)
class CallStatus:
    """A call that runs or waits. `phase` is a field of `Phases`, and `bytes` counts its inputs."""

    id: str
    method: str
    label: str
    bytes: int
    age_seconds: float
    phase: str | None


@dataclass(frozen=True, kw_only=True)
class Status:
    """The group. `state` is "forming", "ready" or "draining"."""

    state: str | None
    reason: str
    version: str
    backend: str
    world_size: int
    epoch: int
    workers: tuple[WorkerStatus, ...]
    running_requests: int
    waiting_requests: int
    hardware: Hardware | None
    direct: bool
    shared_memory: str
    lending: Lending | None
    host_id: str
    device_memory: bool
    calls: tuple[CallStatus, ...] = ()
    local_calls: LocalCalls | None = None
    most_enclosed_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class ContextSpec:
    """What a context holds, with the defaults filled in."""

    dtype: str
    kv_heads: int
    head_dim: int
    value_dim: int
    page_tokens: int
    ttl_seconds: float
    latent: bool = False
    keep_tokens: int | None = None
    storage: str | None = None

    def __post_init__(self) -> None:
        if self.storage is not None:  # It is spelt as types are.
            object.__setattr__(self, "storage", self.storage.replace("-", "_"))


@dataclass(frozen=True, kw_only=True)
class ContextInfo:
    """A context at one moment. It can be pickled, and `open_context` makes a handle of it."""

    id: str
    spec: ContextSpec
    length: int
    bytes: int
    idle_seconds: float
    replica_address: str
    version: int
    evicted: int = 0
    successor_address: str = ""
    survives_restart: bool = False


class _Report:
    """What the results of every call tell."""

    _summary: Summary | bytes | Callable[[], Summary]  # Made when it is first read.
    path: str = "routed"
    """The way that the tensors took: "routed", "direct", "shared" or "device"; or "engine"."""

    @property
    def summary(self) -> Summary:
        if isinstance(summary := self._summary, bytes):
            self._summary = summary = read(Summary, _SUMMARY.FromString(summary))
        elif callable(summary):
            self._summary = summary = summary()
        return summary


class Result(_Report, tuple[A, A]):
    """The pair `(out, lse)`, which also tells how the call ran."""

    travel: str | None = None
    """For a step of contexts: "queries" or "keys", whichever crossed between the workers."""

    def __new__(cls, out: A, lse: A, summary: Summary | bytes | Callable[[], Summary]) -> Self:
        result = super().__new__(cls, (out, lse))
        result._summary = summary
        return result

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (*self, self._summary)

    @property
    def out(self) -> A:
        return self[0]

    @property
    def lse(self) -> A:
        return self[1]


class Gradients(_Report, tuple[A, A, A]):
    """The triple `(dq, dk, dv)`, which also has `dsinks`, and tells how the call ran."""

    dsinks: A | None = None
    """In float32, if the call had sinks."""

    @property
    def dq(self) -> A:
        return self[0]

    @property
    def dk(self) -> A:
        return self[1]

    @property
    def dv(self) -> A:
        return self[2]


def read(kind: type[T], message: Any) -> T:
    """One of the dataclasses above, from the message with the same fields."""
    getters = _getters(typing.cast(Any, kind), message.DESCRIPTOR)
    return kind(**{name: get(message) for name, get in getters})


@functools.cache
def _getters(kind: Any, descriptor: Any) -> list[tuple[str, Callable[[Any], object]]]:
    hints = typing.get_type_hints(kind).items()
    return [(name, _getter(hint, descriptor.fields_by_name[name])) for name, hint in hints]


def _getter(hint: Any, field: Any) -> Callable[[Any], object]:
    get, inner = operator.attrgetter(field.name), (*typing.get_args(hint), hint)[0]
    convert: Callable[[Any], object]
    if typing.get_origin(hint) is dict:
        return lambda message: dict(get(message))
    if field.enum_type:
        convert = functools.partial(_schema.enum_name, field.enum_type.name)
    elif field.message_type:
        convert = functools.partial(read, inner)
    elif hint is not inner:
        convert = inner
    else:
        return get
    if typing.get_origin(hint) is tuple:
        return lambda message: tuple(map(convert, get(message)))
    if hint is not inner and field.has_presence:
        return lambda message: convert(get(message)) if message.HasField(field.name) else None
    return lambda message: convert(get(message))
