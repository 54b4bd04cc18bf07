"""The engine's bindings. Failures are raised as the exceptions of `ringfold`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

VERSION: str
MOST_THREADS: int

# What DLPack can import, with the number of its type.
_Arrays: TypeAlias = Mapping[str, tuple[object, int | None]]
_Shards: TypeAlias = Sequence[Sequence[Sequence[int]]]
# Called during long waits and runs, with the fraction that is done. What it raises ends them.
_Poll: TypeAlias = Callable[[float], object]

class Tensors:
    def add(self, arrays: _Arrays, are_dense: bool, /) -> None: ...
    def key(self) -> bytes: ...

class Plan:
    workspace_bytes: int
    bytes: int
    flops: float
    seconds: float
    strategy: str
    ulysses_degree: int
    kernel_shares: dict[str, float]
    results: list[tuple[str, list[int], str]]
    """The name, shape and type of each."""
    inputs: dict[int, tuple[int, int]]
    """For a merge: where each tensor lies in the workspace, as [tokens, heads, row]."""
    outputs: dict[int, tuple[int, int]]

# A context's type, KV heads, head sizes, whether it is latent and in 8 bits, and page_tokens.
_Pages: TypeAlias = tuple[int, int, int, int, bool, bool, int]

def complete(pages: _Pages, keep_tokens: int | None, /) -> tuple[int, int]:
    """Checks them, and gives page_tokens and the bytes of a token."""

# With keep_tokens, the length and the evicted tokens.
_Saved: TypeAlias = tuple[_Pages, int | None, int, int]

def file_header(saved: _Saved, /) -> bytes: ...
def read_file_header(start: bytes, file_bytes: int, /) -> _Saved:
    """`start` is the file's first 64 KiB. Its tokens are its last bytes."""

class Step:
    """It holds the addresses of its arrays, which the caller must keep alive."""

    workspace_bytes: int

    def move(self, addresses: Sequence[int], numbers: object, columns: int, /) -> None:
        """Plans a step of contexts anew, for tensors like its own that lie elsewhere.

        `addresses` are those of q, k, v, out and lse. `numbers` holds the lengths, any boundaries
        of the queries and of the new tokens, and a block table of so many columns.
        """

class Rank:
    """A device is a GPU's index, or -1 for the host."""

    def __init__(
        self, threads: int, rank: int, world: int, on_one_host: bool, sockets: Sequence[int], /
    ) -> None: ...
    def open(self, device: int, uses_cudnn: bool, poll: _Poll, /) -> None: ...
    def all_gather(self, own: bytes, poll: _Poll, /) -> list[bytes]: ...
    def plan(
        self,
        device: int,
        settings: object,
        inputs: Tensors,
        small_tensors: _Arrays,
        queries: _Shards,
        keys: _Shards,
        /,
    ) -> Plan: ...
    def plan_merge(
        self,
        device: int,
        settings: object,
        tensors: Sequence[tuple[str, Sequence[int], int | None]],
        boundaries: bytes,
        /,
    ) -> Plan: ...
    def run(
        self,
        plan: Plan,
        tensors: Tensors,
        workspace: object,
        stream: int,
        poll: _Poll,
        has_timeline: bool,
        /,
    ) -> list[tuple[bool, str, int, float, float]]: ...
    def plan_step(
        self,
        device: int,
        settings: object,
        arrays: _Arrays,
        most_queries: int,
        most_appended: int,
        pages: _Pages | None,
        /,
    ) -> Step: ...
    def run_step(self, step: Step, workspace: object, stream: int, poll: _Poll, /) -> None: ...
    def finish(self) -> None: ...
    def fail(self, reason: str, /) -> None: ...
