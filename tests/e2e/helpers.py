"""Inputs, and calls that tests share."""

import contextlib
import json
import subprocess

import numpy as np

from tests.support import reference
from tests.support.service import PROGRAM, wait_for

# For a server that starts without measuring this host, and plans the same on every host.
FIXED = ["--hardware=cpu", "--backend=cpu"]


def qkv(
    queries=16,
    keys=None,
    *,
    batch=1,
    heads=4,
    kv_heads=None,
    dim=8,
    v_dim=None,
    dtype="float32",
    seed=0,
):
    """With batch=None, packed."""
    rng = np.random.default_rng(seed)
    lead, keys, kv_heads = (
        () if batch is None else (batch,),
        queries if keys is None else keys,
        kv_heads or heads,
    )
    shapes = {
        "q": (queries, heads, dim),
        "k": (keys, kv_heads, dim),
        "v": (keys, kv_heads, v_dim or dim),
    }
    return {name: reference.normal(rng, (*lead, *shape), dtype) for name, shape in shapes.items()}


def check(tensors, options, result):
    reference.attend(tensors, options).check(*reference.by_row(result))


def grpcurl(server, method, request=None, flags=("-plaintext",)):
    command = ["grpcurl", *flags, "-d", json.dumps(request or {}), server.address, method]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def compute_seconds(server):
    return server.metrics()['ringfold_rank_compute_seconds_total{rank="0"}']


@contextlib.contextmanager
def long_call(server):
    """A request of many minutes, which is computing by the time this yields its process."""
    before = compute_seconds(server)
    command = [PROGRAM, "bench", "--tokens=1M", "--heads=1", "--head-dim=16"]
    command += ["--strategies=zigzag", "--retries=0", "--server", server.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: compute_seconds(server) > before)
            yield process
        finally:
            process.kill()
