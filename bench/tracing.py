"""What traces cost a call."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from bench.measure import in_turns, median_ratio, table
from tests.support.service import ANY_PORTS, PROGRAM, start

SERVE = PROGRAM, "serve", "--workers=2", "--threads=1", "--backend=cpu", *ANY_PORTS
EXPORT = "opentelemetry.proto.collector.trace.v1.TraceService"


def tracing(_: Path) -> None:
    """A call of 16 tokens on three servers in turns. Two send no traces, and differ only by noise.
    The third sends every call's to a collector in this process, which discards them."""
    import grpc
    import ringfold

    x = np.ones((1, 16, 4, 64), np.float32)
    discard = {"Export": grpc.unary_unary_rpc_method_handler(lambda *_: b"")}
    collector = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(EXPORT, discard)]
    )
    on = (
        f"OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    )
    settings = {"off": "OTEL_SDK_DISABLED=true", "off again": "OTEL_SDK_DISABLED=true", "on": on}
    with ExitStack() as stack:
        collector.start()
        stack.callback(collector.stop, None)
        servers = [stack.enter_context(start("env", each, *SERVE)) for each in settings.values()]
        clients = [stack.enter_context(ringfold.Client(s.await_ready().address)) for s in servers]
        times = in_turns(2001, *(partial(client.attention, x, x, x) for client in clients))
    rows = (
        [name, f"{1e3 * median(own):.3f} ms", f"{median_ratio(own, times[0]):.3f}"]
        for name, own in zip(settings, times, strict=True)
    )
    table(["traces", "call", "against the first"], rows)
