"""Decoding in each format of context, on the caller's own pages, and through killed ranks."""

import itertools
import os
import signal
import statistics
import time
from typing import Any

import torch

from .service import seconds_left
from .speed import milliseconds, timed

TARGET, TURNS = 0.85, 9
LAYERS = 8  # They are stepped in turn, as a model's are, so none is in the GPU's cache.
_PLAIN = {"kv_heads": 8, "head_dim": 128}
_LATENT = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": True}
FORMATS: dict[str, dict[str, Any]] = {
    "16 bits": _PLAIN,
    "8 bits": _PLAIN | {"storage": "float8_e4m3"},
    "latent": _LATENT,
    "latent, 8 bits": _LATENT | {"storage": "float8_e4m3"},
}


def _stored(x: Any) -> Any:
    scale = 2.0 ** (torch.frexp(x.float().abs().amax(-1, keepdim=True)).exponent - 8)
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def check_step(out: Any, q: Any, k: Any, v: Any) -> None:
    """For one query. The weights and the result are each rounded to bfloat16."""
    scores = torch.einsum("hgd,thd->hgt", q.float().view(k.shape[1], -1, q.shape[-1]), k.float())
    weights = (scores * q.shape[-1] ** -0.5).softmax(-1)
    want = torch.einsum("hgt,thd->hgd", weights, v.float()).view(out.shape)
    if not (error := (out - want).norm() / want.norm()) <= 2 * 2**-8:
        raise AssertionError(f"out is off by {error:.2g} of its norm")


def _beside_a_copy(steps: Any, size: int) -> str:
    source = torch.zeros(LAYERS * size, dtype=torch.uint8)
    target = source.clone()
    turns = [(timed(steps), timed(lambda: target.copy_(source))) for _ in range(TURNS)]
    seconds = statistics.median(ours for ours, _ in turns) / LAYERS
    share = statistics.median(copy / 2 / ours for ours, copy in turns)  # A copy also writes.
    text = f"right; {milliseconds(seconds)}, {size / seconds / 1e9:.0f} GB/s"
    return f"{text}: {share:.0%} of a copy's bandwidth (target on a GPU: {TARGET:.0%})"


def measure_format(name: str, tokens: int) -> str:
    import ringfold

    spec = FORMATS[name]
    is_latent, dim = "latent" in spec, spec["head_dim"]
    q = torch.randn(1, 16 if is_latent else 32, dim, dtype=torch.bfloat16)
    k, v = torch.randn(2, tokens, spec["kv_heads"], dim, dtype=torch.bfloat16)
    with ringfold.Engine() as engine:
        layers = [engine.context(**spec, dtype=q.dtype) for _ in range(LAYERS)]
        for context in layers:
            context.append(k, None if is_latent else v)
        k, v = map(_stored, (k, v)) if "storage" in spec else (k, v)
        check_step(context.attend(q).out, q, k, k[..., :512] if is_latent else v)
        return _beside_a_copy(lambda: [x.attend(q) for x in layers], context.info.bytes)


def measure_callers_pages(tokens: int) -> str:
    """Shuffled pages of 16 tokens. On a GPU, one graph is replayed as the length grows."""
    import ringfold

    q = torch.randn(1, 1, 32, 128, dtype=torch.bfloat16)
    k, v = torch.randn(2, LAYERS * tokens // 16, 16, 8, 128, dtype=torch.bfloat16)
    tables = torch.randperm(len(k)).int().view(LAYERS, 1, -1)
    lengths = torch.ones(1, dtype=torch.int32)
    outs: list[Any] = []
    with ringfold.Engine() as engine:

        def call() -> None:
            attend = ringfold.torch.flash_attn_with_kvcache
            outs[:] = [
                attend(q, k, v, cache_seqlens=lengths, block_table=table, client=engine)
                for table in tables
            ]

        step = call
        call()
        if q.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                call()
            step = graph.replay
        for length in 17, tokens // 3, tokens:
            lengths.fill_(length)
            step()
            check_step(outs[0], q, *(x[tables[0, 0]].flatten(0, 1)[:length] for x in (k, v)))
        return _beside_a_copy(step, (k.nbytes + v.nbytes) // LAYERS)


def check_kills(server: str, tokens: int) -> str:
    """Kills each rank in turn, between the steps of a context in each format."""
    import ringfold

    with ringfold.Client(server.removeprefix("--server="), timeout=seconds_left()) as client:
        kept = []
        for spec in FORMATS.values():
            dim, is_latent = spec["head_dim"], "latent" in spec
            k, v = torch.randn(2, tokens, spec["kv_heads"], dim, dtype=torch.bfloat16)
            kept.append((client.context(**spec, dtype=k.dtype), spec, k, None if is_latent else v))
        ranks, pauses = len(client.status().workers), []
        ends = [0, *range(tokens - ranks, tokens + 1)]
        for turn, (begin, end) in enumerate(itertools.pairwise(ends)):
            if turn > 0:
                pid = sorted(worker.pid for worker in client.status().workers)[0]  # The oldest.
                os.kill(pid, signal.SIGKILL)
            start = time.monotonic()
            for context, spec, k, v in kept:
                context.append(k[begin:end], None if v is None else v[begin:end])
                if turn > 0 and context is kept[0][0]:
                    pauses.append(time.monotonic() - start)
                q = torch.randn(1, 16, k.shape[-1], dtype=k.dtype)
                stored = _stored if "storage" in spec else torch.clone
                values = stored(k[:end])[..., :512] if v is None else stored(v[:end])
                check_step(context.attend(q).out, q, stored(k[:end]), values)
        for context, *_ in kept:
            context.drop()
    return f"{len(kept)} formats right after each of {ranks} kills; pause {max(pauses):.1f} s"
