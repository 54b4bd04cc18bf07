"""`ringfold.Engine` on tensors of the default device: its results, in one process and in two."""

import multiprocessing
import os
import signal
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist

from .service import seconds_left

HEADS, DIM = (8, 2, 2, 8), 128


def _tensors(tokens: int) -> list[Any]:
    """q, k, v and dout."""
    torch.manual_seed(0)
    return [torch.randn(1, tokens, n, DIM, dtype=torch.bfloat16) for n in HEADS]


def _expected(q: Any, k: Any, v: Any, dout: Any) -> list[Any]:
    """out, dq, dk and dv, in float32."""
    qkv = [x.float().requires_grad_() for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in qkv), is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    return [out.detach(), *torch.autograd.grad(out, qkv, dout.float())]


def _both_ways(engine: Any, q: Any, k: Any, v: Any, dout: Any, **options: Any) -> list[Any]:
    out, lse = engine.attention(q, k, v, causal=True, **options)
    return [out, *engine.backward(q, k, v, out, lse, dout, causal=True, **options)]


def _check(results: list[Any], expected: list[Any]) -> None:
    """Weights, their gradients and the results are each rounded to bfloat16."""
    for name, got, want in zip(("out", "dq", "dk", "dv"), results, expected, strict=False):
        if not (error := (got - want).norm() / want.norm()) <= 3 * 2**-8:
            raise AssertionError(f"{name} is off by {error:.2g} of its norm")


def check_alone(tokens: int) -> str:
    import ringfold

    tensors = q, k, v, _ = _tensors(tokens)
    expected = _expected(*tensors)
    with ringfold.Engine() as engine:
        _check(first := _both_ways(engine, *tensors), expected)
        half = tokens // 2
        parts = [
            engine.attention(q, k[:, :half], v[:, :half], causal=True, diagonal=0),
            engine.attention(q, k[:, half:], v[:, half:], causal=True),
        ]
        _check([engine.merge(parts).out], expected)
        if not q.is_cuda:
            return "right both ways, and merged"

        # The inputs are written late, so only work that follows them on the stream is right.
        late, stream = [torch.zeros_like(x) for x in tensors], torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            on_stream = _both_ways(engine, *map(torch.Tensor.copy_, late, tensors))
            if stream.query():
                raise AssertionError("a call waited for its stream")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            captured = _both_ways(engine, *late)
        graph.replay()
        if not all(map(torch.equal, on_stream + captured, first + first)):
            raise AssertionError("another stream, or a graph, gave other bits")
        del graph
    return "right both ways, merged, on another stream and in a graph"


def _rank(rank: int, gpus: int, tokens: int, store: str) -> None:
    import ringfold

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if gpus == 1:  # NCCL refuses two ranks of one host on one GPU.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    if gpus:
        torch.cuda.set_device(rank % gpus)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    engine = ringfold.Engine(group=dist.group.WORLD, order="zigzag")
    torch.set_default_device("cuda" if gpus else "cpu")
    whole = _tensors(tokens)
    own, expected = (
        [ringfold.shard(x, rank, 2, axis=1, order="zigzag") for x in xs]
        for xs in (whole, _expected(*whole))
    )
    for strategy in "auto", "ring", "ulysses", "allgather":
        _check(_both_ways(engine, *own, strategy=strategy), expected)
    engine.all_gather(None)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        _both_ways(engine, *own)
    except ringfold.UnavailableError:
        engine.close()
        return
    raise AssertionError("a call succeeded without the other rank")


def check_ranks(gpus: int, tokens: int) -> str:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds_left()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(rank, gpus, tokens, f"{folder}/store"))
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
    if codes != [0, -signal.SIGKILL]:
        raise AssertionError(f"the ranks ended with {codes}, where None is a hang")
    return "4 strategies right on 2 ranks, both ways; a killed rank is an error on the other"
