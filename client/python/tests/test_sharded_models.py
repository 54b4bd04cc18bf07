"""Models whose ranks each hold some of the tokens, against `eager` on the whole batch."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from tiny_models import (
    GROUPED,
    IDS,
    MODELS,
    PADDING,
    RIGHT,
    assert_same,
    build,
    outcomes,
    padded,
    sharded_step,
    step,
    summed,
)
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForTokenClassification

import ringfold
from ringfold.transformers import register, shard_batch

PLAIN = {"input_ids": IDS, "labels": IDS}
LENGTHS = [[9, 1, 9], [19], [2, 17]]
PACKED = PLAIN | {
    "position_ids": torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS])
}
# The first layer has chunks and RoPE. The second has neither, and a temperature for each index.
LLAMA4 = GROUPED | {
    "intermediate_size_mlp": 32,
    "num_local_experts": 2,
    "attention_chunk_size": 5,
    "no_rope_layers": [1, 0],
    "floor_scale": 3,
    "attn_scale": 1.0,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONG = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [5.0] * 4,
    "original_max_position_embeddings": 17,
}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def equals_eager(name, batch, attender, **settings):
    # With a cache, `eager` does not separate packed sequences.
    want = step(build(name, "eager", **settings), batch | {"use_cache": False})
    assert_same(sharded_step(attender, build(name, **settings), batch), want)


def add(title, name, batch, **settings):
    CASES[title] = functools.partial(equals_eager, name, batch, **settings)


for name in MODELS:
    add(f"{name}-packed", name, PACKED)
    for side in PADDING:
        add(f"{name}-{side}", name, padded(side))
for title, batch in {"plain": PLAIN, "left": padded("left"), "packed": PACKED}.items():
    add(f"chunks-{title}", "llama4_text", batch, **LLAMA4)
add("dynamic_rope", "llama", PLAIN, max_position_embeddings=8, rope_parameters=DYNAMIC)
add("longrope", "llama", PLAIN, max_position_embeddings=68, rope_parameters=LONG)
add("two_tokens", "gpt_oss", {"input_ids": IDS[:, :2], "labels": IDS[:, :2]})
add("one_label", "llama", PLAIN | {"labels": IDS.where(torch.arange(19) == 1, -100)})
add("shift_labels", "llama", PLAIN | {"shift_labels": IDS.flip(1)})
add("num_items_in_batch", "llama", PLAIN | {"num_items_in_batch": 100})
add("token_type_ids", "gpt2", PLAIN | {"token_type_ids": IDS.flip(1)})
add("positions_that_skip", "llama", padded("none") | {"position_ids": torch.arange(19)[None] * 3})
add("not_causal", "llama", padded("right") | {"is_causal": False})
add("masked_lm", "bert", padded("right"), auto=AutoModelForMaskedLM)
FEW = {"input_ids": IDS[:, :2], "labels": IDS[:, :2].contiguous()}
add("masked_lm_of_two_tokens", "bert", FEW, auto=AutoModelForMaskedLM)
add("masked_lm_packed", "bert", PACKED, auto=AutoModelForMaskedLM)
ONE = {name: x[:, :1].contiguous() for name, x in PLAIN.items()}
add("one_token", "bert", ONE, auto=AutoModelForMaskedLM)
add("local_encoder", "modernbert", padded("right"), auto=AutoModelForMaskedLM, local_attention=6)
add("token_labels", "llama", PLAIN | {"labels": IDS % 2}, auto=AutoModelForTokenClassification)
OFFSET = padded("right") | {"position_ids": RIGHT.cumsum(1) * RIGHT}
add("position_offset", "roberta", OFFSET, auto=AutoModelForMaskedLM)
add("positions_from_the_mask", "opt", PLAIN, ffn_dim=32, word_embed_proj_dim=32)


def unsharded(attender, function):
    """What `function` gives with Ringfold on this rank alone."""
    rank = shard_batch(attender, **PLAIN)["ringfold_shard"].rank
    with ringfold.Engine(threads=1) as alone:
        register(alone)
        result = function()
    if attender is rank:
        register(rank)
    else:
        register(attender, group=rank.group, order=rank.order)
    return result


@case
def labels_on_padding(attender):
    model, batch = build("llama"), PLAIN | {"attention_mask": PADDING["left"]}
    want = unsharded(attender, lambda: step(model, batch))
    assert_same(sharded_step(attender, model, batch), want)


@case
def attention_dropout(attender):
    model = build("llama", attention_dropout=0.5).train()
    torch.manual_seed(1)
    want = unsharded(attender, lambda: step(model, PLAIN))
    assert (want["loss"] - step(build("llama", "eager"), PLAIN)["loss"]).abs() > 1e-3
    model.activation_checkpointing_enable()
    torch.manual_seed(1 + dist.get_rank())  # The first rank's seed counts.
    assert_same(sharded_step(attender, model, PLAIN), want)


@case
def the_trial_runs_draw_no_random_numbers(attender):
    model, losses = build("gpt2").train(), []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(model(**shard_batch(attender, **PLAIN)).loss)
    assert torch.equal(*losses)


def checkpointing(name, reentrant, attender):
    settings = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if name == "gpt2" else {}
    batches = padded("left"), PACKED | {"use_cache": False}, FEW
    model = build(name, **settings).train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    want = step(build(name, "eager", **settings), *batches)
    assert_same(sharded_step(attender, model, *batches), want)


for name in "mistral", "gpt2":
    for reentrant in False, True:
        CASES[f"checkpointing-{name}-{reentrant}"] = functools.partial(
            checkpointing, name, reentrant
        )


@case
def a_flattening_collator(attender):
    examples = [{"input_ids": ids.tolist()} for ids in IDS[0].split([6, 2, 11])]
    flat = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(examples)
    whole = {name: flat[name] for name in ("input_ids", "labels", "position_ids")}
    want = step(build("llama", "eager"), whole | {"use_cache": False})
    assert_same(sharded_step(attender, build("llama"), flat), want)
    del flat["position_ids"]  # RoPE sees only differences of positions.
    assert_same(sharded_step(attender, build("llama"), flat), want)


@case
def inputs_embeds(attender):
    embeds = torch.randn(3, 2, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    batch = {"inputs_embeds": embeds, "labels": IDS[:, :2]}
    want = step(build("llama", "eager"), batch) | {"embeds": embeds.grad}
    embeds.grad = None
    got = sharded_step(attender, build("llama"), batch) | summed({"embeds": embeds.grad})
    assert_same(got, want)


@case
def outputs_are_of_the_ranks_own_tokens(attender):
    settings = {"max_position_embeddings": 8, "rope_parameters": DYNAMIC}
    batch = shard_batch(attender, **PLAIN, output_hidden_states=True)
    rank = batch["ringfold_shard"].rank
    own = functools.partial(
        ringfold.shard, producer=rank.rank, producers=rank.world, axis=1, order=rank.order
    )
    assert torch.equal(batch["input_ids"], own(IDS))
    with torch.inference_mode():
        want = build("llama", "eager", **settings)(IDS, output_hidden_states=True)
        _, logits, states = build("llama", **settings)(**batch, return_dict=False)
    assert_same([logits, *states], [own(x) for x in (want.logits, *want.hidden_states)])


@case
def a_wrapper_that_calls_forward(attender):
    """As PEFT does, which no hook of the model would see."""
    model = build("bert", auto=AutoModelForMaskedLM)
    got = summed({"loss": model.forward(**shard_batch(attender, **PLAIN)).loss.detach()})
    assert_same(got["loss"], build("bert", "eager", AutoModelForMaskedLM)(**PLAIN).loss.detach())


@case
def autocast(attender):
    exact = step(build("llama", "eager"), PLAIN)
    with torch.autocast("cpu", torch.bfloat16):
        theirs = step(build("llama", "eager"), PLAIN)
        ours = sharded_step(attender, build("llama"), PLAIN)
    errors = [sum((x[name] - exact[name]).square().sum() for name in x) for x in (ours, theirs)]
    assert 0 < errors[0] < 4 * errors[1]


def refused(match, model, attender, batch=PLAIN, **keywords):
    with pytest.raises(ringfold.UnsupportedError, match=match):
        model(**shard_batch(attender, **batch) | keywords)


class Mixer(torch.nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix

    def forward(self, x):
        return self.mix(x)


@case
def layers_that_mix_tokens_are_refused(attender):
    model, norm = build("llama").train(), torch.nn.BatchNorm1d(32)
    model(**shard_batch(attender, **PLAIN))
    mlp = model.model.layers[1].mlp
    for mix in (
        lambda x: x + 0 * x.roll(1, 1),  # As a layer whose weights are zero so far.
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    ):
        model.model.layers[1].mlp = torch.nn.Sequential(mlp, Mixer(mix))
        refused("LlamaForCausalLM cannot be sharded: Mixer mixes tokens", model, attender)
    model.model.layers[1].mlp = torch.nn.Sequential(swap := Mixer(lambda x: x.mT), norm, swap)
    refused("BatchNorm1d mixes tokens", model, attender)
    assert not norm.running_mean.any()
    hybrid = build("lfm2", **GROUPED, layer_types=["conv", "full_attention"])
    refused("Lfm2ShortConv mixes tokens outside attention", hybrid, attender)


@case
def what_depends_on_the_local_tokens_is_refused(attender):
    model = build("llama")
    # It would show only after a million tokens.
    far = Mixer(lambda x: x * (1 + torch.arange(x.shape[1]) // 10**6)[:, None])
    model.model.layers[0].input_layernorm = far
    refused("LlamaAttention depends on a token's index", model, attender)
    model = build("llama")
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: (x[0] + x[0].roll(1, 1)) % 97)
    refused("embedding of a token mixes in other tokens", model, attender)
    refused("give shard_batch position_ids", build("roberta", auto=AutoModelForMaskedLM), attender)
    opt = build("opt", ffn_dim=32, word_embed_proj_dim=32, layerdrop=0.1)
    refused("give shard_batch position_ids", opt, attender, padded("left"))
    refused("layerdrop", opt.train(), attender)
    refused("does not separate", build("llama", is_causal=False), attender, PACKED)
    refused("does not separate", build("llama"), attender, PACKED, is_causal=False)
    refused("pooler_output", build("bert", auto=AutoModel), attender, {"input_ids": IDS})
    classifier = build("llama", auto=transformers.AutoModelForSequenceClassification)
    refused("its output logits is not one value for each", classifier, attender, {"input_ids": IDS})
    refused("output_router_logits", build("gpt_oss", output_router_logits=True), attender)
    refused("output_router_logits", build("gpt_oss"), attender, output_router_logits=True)
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    refused(
        "position bias", build("t5", auto=transformers.AutoModelForTextEncoding, **t5), attender
    )
    model = build("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    refused("its loss is not the cross-entropy", model, attender)


@case
def what_a_shard_cannot_do_is_refused(attender):
    model = build("llama")
    refused('needs attn_implementation="ringfold"', build("llama", "sdpa"), attender)
    refused("use_cache", model, attender, use_cache=True)
    refused("given cache", model, attender, cache=transformers.DynamicCache())
    refused("logits_to_keep", model, attender, logits_to_keep=1)
    refused("cu_seq_lens_q, which shard_batch has not", model, attender, cu_seq_lens_q=IDS[0])
    refused("cannot cut pixel_values", model, attender, PLAIN | {"pixel_values": IDS})
    refused("skip ahead", model, attender, PLAIN | {"position_ids": torch.arange(19)[None] * 2})
    refused("must both cut all", model, attender, PLAIN | {"cu_seq_lens_q": torch.tensor([0, 9])})
    with pytest.raises(ringfold.UnsupportedError, match="is given no shard"):
        model(IDS)
    with mock.patch("torch.utils.data.get_worker_info"):  # gRPC does not survive a real one's fork.
        refused("DataLoader's worker", model, attender)
    for batch in shard_batch(attender, input_ids=IDS), {"input_ids": IDS}:
        with pytest.raises(ringfold.UnsupportedError, match="generate does not work on shards"):
            model.generate(**batch, max_new_tokens=1)


@case
def bad_input_is_named(attender):
    def invalid(match, function, *arguments, **keywords):
        with pytest.raises(ringfold.InvalidArgumentError, match=match):
            function(*arguments, **keywords)

    model, batch = build("llama"), shard_batch(attender, **PLAIN)
    invalid("the same whole batch", shard_batch, attender, input_ids=IDS + dist.get_rank())
    invalid("rising order", shard_batch, attender, **PLAIN, cu_seq_lens_q=torch.tensor([9, 0, 57]))
    invalid("exactly one of", shard_batch, attender, labels=IDS)
    invalid(r"input_ids has shape \[19\]", shard_batch, attender, input_ids=IDS[0])
    invalid("a PyTorch tensor", shard_batch, attender, input_ids=[[1]])
    invalid(r"labels has shape \[3\]", shard_batch, attender, input_ids=IDS, labels=IDS[:, 0])
    invalid("already a shard", shard_batch, attender, **batch | dict.fromkeys(list(batch)[:-1]))
    other = dist.new_group()
    invalid("does not have this group", shard_batch, attender, group=other, **PLAIN)
    invalid("input_ids has shape", model, **batch | {"input_ids": IDS})
    invalid("shift_labels is missing", model, **batch | {"shift_labels": None})
    invalid("must be keywords", model, batch["input_ids"], ringfold_shard=batch["ringfold_shard"])
    with ringfold.Engine(threads=1, group=other) as engine:
        invalid("another engine", model, **shard_batch(engine, **PLAIN))
        invalid("give them to Engine itself", register, engine, group=other)
    assert shard_batch(attender, group=dist.group.WORLD, **PLAIN).keys() == batch.keys()


def run_cases(address, order):
    if address is None:
        attender = ringfold.Engine(threads=1, group=dist.group.WORLD, order=order)
        register(attender)
    else:
        attender = ringfold.Client(address, timeout=120)
        register(attender, group=dist.group.WORLD, order=order)
    return outcomes(CASES, attender)


@pytest.fixture(
    scope="module",
    params=[
        ("engine", 3, "zigzag"),
        ("client", 3, "contiguous"),
        pytest.param(("engine", 4, "contiguous"), marks=pytest.mark.full),
        pytest.param(("client", 2, "zigzag"), marks=pytest.mark.full),
    ],
    ids=lambda x: "-".join(map(str, x)),
)
def results(request, servers):
    kind, world, order = request.param
    return run_ranks(world, run_cases, servers(2).address if kind == "client" else None, order)


@pytest.mark.parametrize("name", CASES)
def test_sharded(results, name):
    for rank, outcome in enumerate(results):
        assert outcome[name] is None, f"on rank {rank}:\n{outcome[name]}"


def test_order_needs_a_group(client):
    with pytest.raises(ringfold.InvalidArgumentError, match="order is given without a group"):
        register(client, order="zigzag")
