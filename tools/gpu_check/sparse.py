"""What a block mask and key indices save, on an engine."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from .contexts import check_step
from .speed import milliseconds
from .whole_call import wall_seconds

TURNS = 9


def _in_turns(*calls: Callable[[], Any]) -> tuple[float, float]:
    turns = [[wall_seconds(call) for call in calls] for _ in range(TURNS)]
    first, second = (statistics.median(times) for times in zip(*turns, strict=True))
    return first, second


def measure_blocks(tokens: int) -> str:
    """A random tenth of the blocks of 128, beside no mask."""
    import ringfold

    q, k, v = (torch.randn(1, tokens, n, 128, dtype=torch.bfloat16) for n in (32, 8, 8))
    mask = torch.rand(tokens // 128, tokens // 128, device="cpu") < 0.1
    with ringfold.Engine() as engine:
        sparse, dense = _in_turns(
            lambda: engine.attention(q, k, v, block_mask=mask, block_size=(128, 128)).out,
            lambda: engine.attention(q, k, v).out,
        )
    return (
        f"{milliseconds(sparse)}, dense {milliseconds(dense)}: {dense / sparse:.1f} times as fast"
    )


def measure_picks(few: int, many: int, count: int) -> str:
    """A step that picks `count` keys of a latent context, at two lengths."""
    import ringfold

    q, k = (torch.randn(*x, 576, dtype=torch.bfloat16) for x in [(1, 16), (many, 1)])
    spec: dict[str, Any] = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": True}

    def step(context: Any, indices: Any) -> Any:
        return context.attend(q, key_indices=indices[None]).out

    with ringfold.Engine() as engine:
        steps = []
        for length in few, many:
            context = engine.context(**spec, dtype=q.dtype)
            context.append(k[:length])
            indices = torch.randperm(length)[:count]
            check_step(step(context, indices), q, k[indices], k[indices][..., :512])
            steps.append(functools.partial(step, context, indices))
        short, long = _in_turns(*steps)
    return f"right; {milliseconds(short)} of {few} keys, {milliseconds(long)} of {many}"
