"""`torch.compile` of a model that attends through Ringfold."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from tiny_models import IDS, assert_same, build, outcomes, padded, sharded_step, step
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForMaskedLM, masking_utils

import ringfold

PLAIN = {"input_ids": IDS, "labels": IDS}
PACKED = PLAIN | {"position_ids": torch.arange(19)[None] % 7, "use_cache": False}
BATCHES = {"plain": PLAIN, "padded": padded("left"), "packed": PACKED}


def compiled(model, backend="aot_eager", **options):
    """Also returns what counts the graphs."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    model.compile(backend=counter, **{"fullgraph": True} | options)
    return model, counter


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", ["engine", "client"])
def test_one_graph(request, kind, batch):
    ringfold.transformers.register(request.getfixturevalue(kind))
    torch.compiler.reset()
    counter, model = CompileCounterWithBackend("aot_eager"), build("llama")
    whole = torch.compile(model, backend=counter, fullgraph=True)
    got = {name.removeprefix("_orig_mod."): x for name, x in step(whole, BATCHES[batch]).items()}
    assert_same(got, step(build("llama", "eager"), BATCHES[batch]))
    assert counter.frame_count == 1
    values = [node.meta.get("example_value") for node in counter.graphs[0].graph.nodes]
    assert not any(x.shape[-2:] == (19, 19) for x in values if isinstance(x, torch.Tensor))


def test_a_graph_serves_other_masks_and_lengths(engine, monkeypatch):
    ringfold.transformers.register(engine)
    monkeypatch.setattr(torch._dynamo.config, "error_on_recompile", True)
    model, _ = compiled(build("gemma2"), "eager", dynamic=True)
    for side, length in ("none", 19), ("left", 19), ("right", 14), ("right", 11):
        batch = {name: x[:, :length].clone() for name, x in padded(side).items()}
        batch["use_cache"] = False  # A sliding window's cache is specific to a length.
        assert_same(step(model, batch), step(build("gemma2", "eager"), batch))


def test_checkpointed_layers(engine):
    ringfold.transformers.register(engine)
    # Llama's layers set a variable of the package `kernels`, which a checkpoint cannot trace.
    model = build("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).train()
    model.activation_checkpointing_enable()
    model.disable_input_require_grads()  # Its hook cannot be traced.
    model.loss_type = "ForCausalLM"  # Nor can the warning that this is the default.
    batch = padded("left") | {"use_cache": False}
    assert_same(step(compiled(model)[0], batch), step(build("gpt2", "eager"), batch))


def test_layers_compiled_one_by_one(engine):
    ringfold.transformers.register(engine)
    model = build("mistral")
    for layer in model.model.layers:
        compiled(layer)
    for batch in padded("left") | {"use_cache": False}, PACKED:
        assert_same(step(model, batch), step(build("mistral", "eager"), batch))


def test_a_model_that_computes_with_its_mask(engine):
    ringfold.transformers.register(engine)
    config = build("llama").config

    def change(embeds):
        mask = masking_utils.create_causal_mask(config, embeds, None, None)
        mask[..., 3, 1] = -1
        return 2 * mask[..., :3], embeds[0, 0, 0] + mask, torch.cat([mask, mask.to(embeds)]), -mask

    embeds = torch.ones(1, 4, 8)
    got = torch.compile(change, backend="aot_eager", fullgraph=True)(embeds)
    torch.testing.assert_close(got, change(embeds), atol=0, rtol=0)


def test_generate_with_a_compiled_forward(engine):
    ringfold.transformers.register(engine)
    model, how = build("llama"), {"max_new_tokens": 4, "cache_implementation": "static"}
    want = model.generate(IDS, **how)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="eager")
    assert torch.equal(model.generate(IDS, **how), want)


@pytest.mark.full
def test_inductor(engine):
    ringfold.transformers.register(engine)
    model, counter = compiled(build("llama"), "inductor")
    assert_same(step(model, padded("left")), step(build("llama", "eager"), padded("left")))
    assert counter.frame_count == 1


def one_graph(name, batches, attender, **settings):
    model, counter = compiled(build(name, **settings))
    for batch in batches:
        want = step(build(name, "eager", **settings), batch)
        assert_same(sharded_step(attender, model, batch), want)
    assert counter.frame_count == 1


def layers_one_by_one(attender):
    model = build("mistral")
    for layer in model.model.layers:
        compiled(layer)
    assert_same(sharded_step(attender, model, PACKED), step(build("mistral", "eager"), PACKED))


def a_refusal(attender):
    model, _ = compiled(build("roberta", auto=AutoModelForMaskedLM), fullgraph=False)
    with pytest.raises(ringfold.UnsupportedError, match="give shard_batch position_ids"):
        model(**ringfold.transformers.shard_batch(attender, **PLAIN))


SHARDED = {
    "padded": functools.partial(one_graph, "llama", [padded("left"), padded("right")]),
    "packed": functools.partial(one_graph, "llama", [PACKED]),
    "masked_lm": functools.partial(one_graph, "bert", [PLAIN], auto=AutoModelForMaskedLM),
    "layers_one_by_one": layers_one_by_one,
    "a_refusal": a_refusal,
}


def run_cases(address):
    engine = ringfold.Engine(threads=1, group=dist.group.WORLD, order="zigzag")
    ringfold.transformers.register(engine)
    results = outcomes(SHARDED, engine)
    client = ringfold.Client(address, timeout=120)
    ringfold.transformers.register(client, group=dist.group.WORLD)
    return results | outcomes({"client": functools.partial(one_graph, "llama", [PLAIN])}, client)


@pytest.fixture(scope="module")
def results(server):
    return run_ranks(2, run_cases, server.address)


@pytest.mark.parametrize("name", [*SHARDED, "client"])
def test_sharded(results, name):
    for rank, outcome in enumerate(results):
        assert outcome[name] is None, f"on rank {rank}:\n{outcome[name]}"
