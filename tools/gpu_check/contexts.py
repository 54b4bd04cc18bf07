"""Decoding in each format of context, and on the caller's own pages, through `ringfold.Engine`."""

import statistics
from typing import Any

import torch

from .speed import milliseconds, timed

TARGET, TURNS = 0.85, 9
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


def _check(out: Any, q: Any, k: Any, v: Any) -> None:
    """For one query. The weights and the result are each rounded to bfloat16."""
    scores = torch.einsum("hgd,thd->hgt", q.float().view(k.shape[1], -1, q.shape[-1]), k.float())
    weights = (scores * q.shape[-1] ** -0.5).softmax(-1)
    want = torch.einsum("hgt,thd->hgd", weights, v.float()).view(out.shape)
    if not (error := (out - want).norm() / want.norm()) <= 2 * 2**-8:
        raise AssertionError(f"out is off by {error:.2g} of its norm")


def _beside_a_copy(step: Any, size: int) -> str:
    source = torch.zeros(size, dtype=torch.uint8)
    target = source.clone()
    turns = [(timed(step), timed(lambda: target.copy_(source))) for _ in range(TURNS)]
    seconds = statistics.median(ours for ours, _ in turns)
    share = statistics.median(copy / 2 / ours for ours, copy in turns)  # A copy also writes.
    text = f"right; {milliseconds(seconds)}, {size / seconds / 1e9:.0f} GB/s"
    return f"{text}: {share:.0%} of a copy's bandwidth (target on a GPU: {TARGET:.0%})"


def measure_format(name: str, tokens: int) -> str:
    import ringfold

    spec = FORMATS[name]
    is_latent, dim = "latent" in spec, spec["head_dim"]
    q = torch.randn(1, 16 if is_latent else 32, dim, dtype=torch.bfloat16)
    k, v = torch.randn(2, tokens, spec["kv_heads"], dim, dtype=torch.bfloat16)
    with ringfold.Engine() as engine, engine.context(**spec, dtype=q.dtype) as context:
        context.append(k, None if is_latent else v)
        k, v = map(_stored, (k, v)) if "storage" in spec else (k, v)
        _check(context.attend(q).out, q, k, k[..., :512] if is_latent else v)
        return _beside_a_copy(lambda: context.attend(q), context.info.bytes)


def measure_callers_pages(tokens: int) -> str:
    """Shuffled pages of 16 tokens. On a GPU, one graph is replayed as the length grows."""
    import ringfold

    q = torch.randn(1, 1, 32, 128, dtype=torch.bfloat16)
    k, v = torch.randn(2, tokens // 16, 16, 8, 128, dtype=torch.bfloat16)
    table, lengths = torch.randperm(len(k)).int()[None], torch.ones(1, dtype=torch.int32)
    outs: list[Any] = []
    with ringfold.Engine() as engine:

        def call() -> None:
            attend = ringfold.torch.flash_attn_with_kvcache
            outs[:] = [attend(q, k, v, cache_seqlens=lengths, block_table=table, client=engine)]

        step = call
        call()
        if q.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                call()
            step = graph.replay
        for length in 17, tokens // 3, tokens:
            lengths.fill_(length)
            step()
            _check(outs[0], q, *(x[table[0]].flatten(0, 1)[:length] for x in (k, v)))
        return _beside_a_copy(step, k.nbytes + v.nbytes)
