"""Tiny random models, and the comparison of a sharded step with the whole one."""

import traceback

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import ringfold

# Large weights spread the scores, so that a wrong mask, cap or sink moves the logits.
SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 5},
    "gemma2": {
        **GROUPED,
        "sliding_window": 5,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 3,
    },
    "gpt_oss": {**GROUPED, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt2": {**SIZES, "scale_attn_by_inverse_layer_idx": True},
}
IDS = torch.randint(1, 97, (3, 19), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(19) < torch.tensor([[19], [12], [3]])).long()
PADDING = {"none": torch.ones_like(RIGHT), "right": RIGHT, "left": RIGHT.flip(1)}


def build(name, implementation="ringfold", auto=AutoModelForCausalLM, **settings):
    """The same weights for any implementation."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **MODELS.get(name, SIZES) | settings)
    return auto.from_config(config, attn_implementation=implementation).eval()


def padded(side, ids=IDS):
    """No label is predicted from padding, where `eager` gives an average and Ringfold zeros."""
    mask = PADDING[side]
    labels = ids.where((mask * mask.roll(1, 1)).bool(), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def step(model, *batches):
    """The loss and the gradients, with all the forward passes before the backward one."""
    model.zero_grad()
    loss = sum(model(**batch).loss for batch in batches)
    loss.backward()
    gradients = {
        name: torch.zeros_like(x) if x.grad is None else x.grad.clone()
        for name, x in model.named_parameters()
    }
    return {"loss": loss.detach(), **gradients}


def summed(results, group=None):
    flat = torch.cat([x.flatten() for x in results.values()])
    dist.all_reduce(flat, group=group)
    parts = flat.split([x.numel() for x in results.values()])
    return {name: y.view_as(x) for (name, x), y in zip(results.items(), parts, strict=True)}


def sharded_step(attender, model, *batches):
    shards = [ringfold.transformers.shard_batch(attender, **batch) for batch in batches]
    return summed(step(model, *shards))


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


def outcomes(cases, *arguments):
    """For each case its traceback, or None. Starting ranks is slow, so they run many cases."""
    results = {}
    for name, case in cases.items():
        try:
            results[name] = case(*arguments)
        except BaseException:  # That of pytest.raises is no Exception.
            results[name] = traceback.format_exc()
    return results
