"""Ringfold: exact attention over long sequences, in your own processes or from a service.

    engine = ringfold.Engine()  # or ringfold.Client("host:7465")
    out, lse = engine.attention(q, k, v, causal=True)

`ringfold.torch`, `ringfold.transformers` and `ringfold.diffusers` import those libraries, on first
use.
"""

import importlib
from typing import TYPE_CHECKING

from ringfold._client import AsyncClient, Client
from ringfold._context import AsyncContext, Context
from ringfold._engine import Engine
from ringfold._errors import (
    AbortedError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    RingfoldError,
    TlsError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from ringfold._local import LocalClient, local
from ringfold._options import (
    AttentionOptions,
    CallOptions,
    ContextOptions,
    MergeOptions,
    PathOptions,
    RankOptions,
    StepOptions,
)
from ringfold._producer import Producer
from ringfold._regions import Region
from ringfold._replies import (
    CallStatus,
    ContextInfo,
    ContextSpec,
    Gradients,
    Hardware,
    Kernel,
    Lending,
    LocalCalls,
    Phases,
    RankUsage,
    Result,
    Span,
    Status,
    Summary,
    WorkerStatus,
)
from ringfold._shares import Share, shard, unshard
from ringfold._tls import Tls

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
    "AsyncClient",
    "AsyncContext",
    "AttentionOptions",
    "CallOptions",
    "CallStatus",
    "CancelledError",
    "Client",
    "Context",
    "ContextInfo",
    "ContextOptions",
    "ContextSpec",
    "DataLossError",
    "DeadlineExceededError",
    "Engine",
    "FailedPreconditionError",
    "Gradients",
    "Hardware",
    "InternalError",
    "InvalidArgumentError",
    "Kernel",
    "Lending",
    "LocalCalls",
    "LocalClient",
    "MergeOptions",
    "NotFoundError",
    "PathOptions",
    "PermissionDeniedError",
    "Phases",
    "Producer",
    "RankOptions",
    "RankUsage",
    "Region",
    "ResourceExhaustedError",
    "Result",
    "RingfoldError",
    "Share",
    "Span",
    "Status",
    "StepOptions",
    "Summary",
    "Tls",
    "TlsError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "WorkerStatus",
    "local",
    "shard",
    "unshard",
]

if TYPE_CHECKING:
    from ringfold import diffusers as diffusers
    from ringfold import torch as torch
    from ringfold import transformers as transformers
else:

    def __getattr__(name):
        if name not in ("diffusers", "torch", "transformers"):
            raise AttributeError(f"module 'ringfold' has no attribute {name!r}")
        try:
            return importlib.import_module(f"ringfold.{name}")
        except ModuleNotFoundError as error:
            error.add_note(f"ringfold.{name} needs the package's [{name}] extra.")
            raise
