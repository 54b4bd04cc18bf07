"""A small Transformers model: trained, compiled, and decoded on contexts, beside `sdpa`."""

import importlib.util
from typing import Any

import torch

PROMPT, STEPS = 300, 5


def _check(what: str, got: Any, want: Any) -> None:
    """The model is float32. Only the order of its sums differs."""
    if not (error := (got - want).norm() / want.norm()) <= 1e-4:
        raise AssertionError(f"{what} are off by {error:.2g} of their norm")


def check(server: str | None) -> str:
    """With no server, on an engine."""
    if importlib.util.find_spec("transformers") is None:
        return "skipped: needs Transformers"
    import ringfold
    import ringfold.transformers
    import transformers

    sizes = {"vocab_size": 99, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(99, (2, PROMPT + STEPS))

    def train(forward: Any) -> tuple[Any, Any]:
        result = forward(input_ids=ids, labels=ids, use_cache=False)
        gradients = torch.autograd.grad(result.loss, list(model.parameters()))
        return result.logits.detach(), torch.cat([x.flatten() for x in gradients])

    logits, gradients = train(model)
    with (
        ringfold.Client(server.removeprefix("--server=")) if server else ringfold.Engine() as client
    ):
        ringfold.transformers.register(client)
        model.set_attn_implementation("ringfold")
        for forward in model, torch.compile(model, backend="aot_eager"):
            ours = train(forward)
            _check("the logits", ours[0], logits)
            _check("the gradients", ours[1], gradients)
        with torch.no_grad(), ringfold.transformers.ContextCache(client) as cache:
            parts = ids.split([PROMPT] + [1] * STEPS, 1)
            decoded = [model(input_ids=x, past_key_values=cache).logits for x in parts]
        _check("the decoded logits", torch.cat(decoded, 1), logits)
    return "logits and gradients right, eager and compiled, and decoded on contexts"
