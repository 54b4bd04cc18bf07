"""Tiny random models against `eager`, and masks against Transformers' own."""

import copy
import random

import pytest
import torch
import transformers
from tiny_models import IDS, MODELS, PADDING, RIGHT, SIZES, assert_same, padded, small_twins, step
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    masking_utils,
)

import ringfold


@pytest.fixture(autouse=True)
def registered(client):
    ringfold.transformers.register(client)
    with torch.no_grad():
        yield


@pytest.fixture
def compact(client, monkeypatch):
    """Fails the test if a dense mask is built for Ringfold, or sent to it."""

    def refuse(*arguments, **keywords):
        raise AssertionError("a dense mask was built")

    real = masking_utils.sdpa_mask

    def guarded(*arguments, config=None, **keywords):
        build = refuse if config._attn_implementation == "ringfold" else real
        return build(*arguments, **keywords)

    monkeypatch.setattr(masking_utils, "sdpa_mask", guarded)
    yield
    assert client.calls
    assert not any("attn_mask" in call for call in client.calls)


def twins(name, settings=None, auto=AutoModelForCausalLM):
    """One model with `eager` and one with Ringfold, with the same weights."""
    for implementation in "eager", "ringfold":
        torch.manual_seed(0)
        config = AutoConfig.for_model(name, **settings or MODELS[name])
        yield auto.from_config(config, attn_implementation=implementation).eval()


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("side", PADDING)
def test_padded_batch(compact, client, name, side):
    want, got = (model(IDS, attention_mask=PADDING[side]).logits for model in twins(name))
    real = PADDING[side].bool()
    assert_close(got[real], want[real])
    assert got.isfinite().all()
    assert [call["k"].shape[2] for call in client.calls] == [4 if name == "gpt2" else 2] * 2


@pytest.mark.parametrize(
    ("name", "option"), [("mistral", "window"), ("gemma2", "softcap"), ("gpt_oss", "sinks")]
)
def test_the_models_would_notice_a_lost_option(client, monkeypatch, name, option):
    attention = client.attention
    monkeypatch.setattr(client, "attention", lambda **given: attention(**given | {option: None}))
    want, got = (model(IDS).logits for model in twins(name))
    assert (got - want).abs().max() > 0.01


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_are_as_if_alone(compact, name, use_cache):
    eager, ours = twins(name)
    lengths = [[9, 1, 9], [19], [2, 17]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    alone = [
        torch.cat([eager(part[None]).logits[0] for part in ids.split(row)])
        for ids, row in zip(IDS, lengths, strict=True)
    ]
    assert_close(ours(IDS, position_ids=positions, use_cache=use_cache).logits, torch.stack(alone))


UNEVEN = [[0, 1, 2, 3, 4, 20, 21, 22], [0, 1, 2, 3, 3, 3, 4], [-2, -1, 0, 1, 5]]


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("positions", UNEVEN, ids=str)
@pytest.mark.parametrize("use_cache", [False, True])
def test_ids_that_skip_or_repeat_are_as_for_eager(compact, name, positions, use_cache):
    inputs = {"position_ids": torch.tensor([positions]), "use_cache": use_cache}
    want, got = (model(IDS[:, : len(positions)], **inputs).logits for model in twins(name))
    assert_close(got, want)


def test_only_ids_that_go_back_or_return_to_zero_start_a_sequence(compact):
    eager, ours = twins("llama")
    parts = [torch.tensor([x]) for x in ([0], [0, 1, 7, 7], [2, 3, 9], [0], [0, 4])]
    tokens = IDS[:, :11].split([part.shape[1] for part in parts], dim=1)
    alone = [eager(ids, position_ids=part).logits for ids, part in zip(tokens, parts, strict=True)]
    assert_close(ours(IDS[:, :11], position_ids=torch.cat(parts, 1)).logits, torch.cat(alone, 1))


def test_boundaries_from_a_collator(compact):
    eager, ours = twins("llama")
    cuts = torch.tensor([0, 6, 19], dtype=torch.int32)
    got = ours(IDS[:1], cu_seq_lens_q=cuts, cu_seq_lens_k=cuts).logits
    assert_close(got[:, 6:], eager(IDS[:1, 6:]).logits)
    with pytest.raises(ringfold.UnsupportedError, match="cu_seq_lens_q"):
        ours(IDS[:1], cu_seq_lens_q=cuts, cu_seq_lens_k=cuts - 1)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "how", [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"use_cache": False}], ids=str
)
def test_generate(compact, name, how):
    how = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, **how}
    want, got = (m.generate(IDS, attention_mask=PADDING["left"], **how) for m in twins(name))
    assert torch.equal(got.sequences, want.sequences)
    assert_close(got.logits, want.logits)


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_in_parts(compact, name):
    eager, ours = twins(name)
    cache = transformers.DynamicCache(config=ours.config)
    parts = [ours(part, cache=cache).logits for part in IDS.split([3, 8, 1, 7], dim=1)]
    assert_close(torch.cat(parts, dim=1), eager(IDS).logits)


def test_the_empty_end_of_a_static_cache_is_not_sent(compact, client):
    eager, ours = twins("llama")
    cache = transformers.StaticCache(config=ours.config, max_cache_len=500)
    assert_close(ours(IDS, cache=cache).logits, eager(IDS).logits)
    assert client.calls[0]["k"].shape[1] == 19


@pytest.mark.parametrize(
    ("name", "settings"), [("bert", SIZES), ("modernbert", {**SIZES, "local_attention": 6})]
)
@pytest.mark.parametrize("side", ["none", "right"])
def test_encoders(compact, name, settings, side):
    mask = PADDING[side]
    want, got = (m(IDS, attention_mask=mask)[0] for m in twins(name, settings, AutoModel))
    assert_close(got[mask.bool()], want[mask.bool()])


def test_cross_attention_and_position_bias():
    settings = {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2}
    inputs = {"attention_mask": RIGHT, "decoder_input_ids": IDS[:, :7]}
    want, got = (model(IDS, **inputs)[0] for model in twins("t5", settings, AutoModel))
    assert_close(got, want)


def test_a_callers_own_dense_mask():
    mask = torch.randn(3, 1, 19, 19)
    want, got = (model(IDS, attention_mask=mask).logits for model in twins("mistral"))
    assert_close(got, want)


def test_autocast():
    eager, ours = twins("llama")
    exact = eager(IDS).logits
    with torch.autocast("cpu", torch.bfloat16):
        theirs, got = ((model(IDS).logits - exact).square().mean() for model in (eager, ours))
    assert 0 < got < 2 * theirs


def test_strategy(client):
    ringfold.transformers.register(client, strategy="ulysses")
    assert_close(*(model(IDS).logits for model in twins("gpt_oss")))
    assert client.calls[0]["strategy"] == "ulysses"


def test_what_cannot_be_done_raises():
    _, ours = twins("llama")
    with pytest.raises(ringfold.UnsupportedError, match="output_attentions"):
        ours(IDS, output_attentions=True)


IGNORED = {
    "share": ringfold.Share("name", 0, 2),
    "causal": False,
    "window": (2, 0),
    "scale": 0.0,
    "seed": 0,
    "strategy": "ring",
    "timeout": 5,
    "key_mask": RIGHT,
    "Attn_Mask": RIGHT,
    "alibi_slopes": torch.ones(4),
    "cu_seqlens_q": torch.tensor([0, 6, 19]),
    "cu_seq_lens_k": torch.tensor([0, 6, 19]),
    "softmax_scale": 1.0,
    "window_size": (2, 0),
    "sliding_window": 2,
    "score_mod": max,
}


@pytest.mark.parametrize("name", IGNORED)
def test_a_keyword_that_would_be_ignored_raises(name):
    eager, ours = twins("llama")
    with pytest.raises(ringfold.UnsupportedError, match=name):
        ours(IDS, **{name: IGNORED[name]})
    harmless = {name: None, "output_attentions": False, "num_items_in_batch": 3}
    assert_close(ours(IDS, **harmless).logits, eager(IDS).logits)


def test_a_keyword_raises_wherever_it_enters():
    _, ours = twins("llama")
    x = torch.ones(1, 1, 1, 8)
    with pytest.raises(ringfold.UnsupportedError, match="LlamaAttention passes share"):
        attend(None, x, x, x, ours.model.layers[0].self_attn, share=IGNORED["share"])
    switched, _ = twins("llama")
    switched.set_attn_implementation("ringfold")
    with pytest.raises(ringfold.UnsupportedError, match="LlamaForCausalLM is given share"):
        copy.deepcopy(switched)(IDS, share=IGNORED["share"])
    switched.set_attn_implementation("eager")
    switched(IDS, share=IGNORED["share"])


def test_is_causal_is_honoured_or_raises():
    eager, ours = twins("llama")
    assert_close(*(model(IDS, is_causal=False).logits for model in (ours, eager)))
    _, encoder = twins("bert", SIZES, AutoModel)
    with pytest.raises(ringfold.UnsupportedError, match="is_causal"):
        encoder(IDS, attention_mask=RIGHT, is_causal=True)


@pytest.mark.parametrize("name", ["bloom", "mpt", "roformer", "mamba"])
def test_a_model_that_would_never_call_ringfold_raises(name):
    eager, ours = twins(name, SIZES, AutoModel)
    eager(IDS)
    with pytest.raises(ringfold.UnsupportedError, match=f"{type(ours).__name__} does not use"):
        ours(IDS)


def test_a_part_that_would_never_call_ringfold_warns(client):
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        AutoConfig.for_model("roformer", **SIZES), AutoConfig.for_model("bert", **SIZES)
    )
    with pytest.warns(UserWarning, match="RoFormerModel, a part of EncoderDecoderModel"):
        model = AutoModelForSeq2SeqLM.from_config(config, attn_implementation="ringfold")
    model(IDS, decoder_input_ids=IDS)
    assert client.calls


def test_attention_from_a_table_of_classes_warns_and_is_refused_without_a_cache():
    with pytest.warns(UserWarning, match="GPTNeoSelfAttention does not use"):
        _, ours = small_twins("gpt_neo")
    with pytest.raises(ringfold.UnsupportedError, match="is given no ContextCache"):
        ours(IDS)


def test_t5_trains_its_position_bias():
    settings = {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2}
    batch = {"input_ids": IDS, "attention_mask": RIGHT, "labels": IDS[:, :7].contiguous()}
    models = twins("t5", settings | {"decoder_start_token_id": 0}, AutoModelForSeq2SeqLM)
    with torch.enable_grad():
        want, got = (step(model, batch) for model in models)
    biases = [x for name, x in want.items() if "relative_attention_bias" in name]
    assert [x.abs().max() > 1e-3 for x in biases] == [True, True]
    assert_same(got, want)


def test_checkpointing_keeps_a_mask_compact(compact):
    eager, ours = twins("gpt2")  # Its layers take the mask as an argument, which is detached.
    ours.activation_checkpointing_enable({"use_reentrant": True})
    for layer in ours.transformer.h:
        layer.training = True  # Without the dropout inside it.
    with torch.enable_grad():
        batch = padded("right") | {"use_cache": False}
        assert_same(step(ours, batch), step(eager, batch))


def test_a_cast_keeps_a_mask_compact():
    arguments = {"batch_size": 1, "q_length": 4, "kv_length": 4}
    mask = make_mask(**arguments).to(torch.bfloat16)
    assert mask.lazy.built is None
    assert torch.equal(mask + 0, masking_utils.eager_mask(**arguments, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", MODELS)
def test_an_engine(engine, name):
    ringfold.transformers.register(engine)
    batch = ringfold.transformers.shard_batch(engine, **padded("left"))
    with torch.enable_grad():
        want, got = (step(model, batch) for model in twins(name))
    assert_same(got, want)
    how = {"attention_mask": PADDING["left"], "max_new_tokens": 4}
    assert torch.equal(*(model.generate(IDS, **how) for model in twins(name)))


def attend(mask, q, k, v, module=None, **keywords):
    forward = transformers.AttentionInterface()["ringfold"]
    return forward(module, q, k, v, mask, **keywords)[0].transpose(1, 2)


def make_mask(**arguments):
    return transformers.AttentionMaskInterface()["ringfold"](**arguments)


def random_mask(rng):
    """Arguments for a mask function, composed as a model might."""
    m = masking_utils
    q_length = rng.randint(1, 12)
    alone = rng.random() < 0.6
    q_offset = 0 if alone else rng.randint(0, 9)
    kv_offset = rng.randint(0, q_offset)
    kv_length = q_offset + q_length - kv_offset + rng.choice([0, 0, 3])
    total = kv_offset + kv_length
    groups = (torch.rand(2, total) < 0.3).cumsum(1)
    positions = torch.arange(total) - torch.searchsorted(groups, groups)
    terms = [
        m.causal_mask_function,
        m.bidirectional_mask_function,
        m.sliding_window_causal_mask_function(rng.randint(0, 5)),
        m.sliding_window_overlay(rng.randint(1, 5)),
        m.sliding_window_bidirectional_mask_function(rng.randint(0, 5)),
        m.chunked_causal_mask_function(rng.randint(1, 5), torch.tensor([0, 2])),
        m.packed_sequence_mask_function(groups),
        m.packed_sequence_mask_function(groups % 2),
        m.or_masks(m.causal_mask_function, m.blockwise_overlay(groups - 1)),
        lambda batch, head, q, k: (q + k) % 3 != 0,
    ]
    function = m.and_masks(*rng.sample(terms, rng.randint(1, 2)))
    if rng.random() < 0.3:
        function = m.remap_positions_for_packed_sequence(function, positions)
        function = m.and_masks(function, rng.choice([terms[6], terms[6], terms[1]]))
    return {
        "batch_size": 2,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": function,
        "attention_mask": rng.choice([None, torch.rand(2, q_offset + q_length) < 0.8]),
    }


def test_random_masks_show_the_keys_that_transformers_shows(client):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(500):
        arguments = random_mask(rng)
        want = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)
        # With equal scores, and a column of v for each key, out tells which keys a query saw.
        q = torch.zeros(2, 1, arguments["q_length"], arguments["kv_length"])
        v = torch.eye(arguments["kv_length"]).expand(2, 1, -1, -1)
        assert torch.equal(attend(make_mask(**arguments), q, v, v) > 0, want), arguments
    for rule in "attn_mask", "window", "position_ids", "key_mask":
        assert sum(rule in call for call in client.calls) > 40


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_that_computes_with_its_mask_sees_the_dense_one(mode):
    arguments = {"batch_size": 1, "q_length": 4, "kv_length": 4}
    with mode():
        mask, want = make_mask(**arguments), masking_utils.eager_mask(**arguments)
        assert torch.equal(mask[..., :3] + 1, want[..., :3] + 1)
        mask[..., 3, 1] = want[..., 3, 1] = -torch.inf
        q, v = torch.zeros(1, 1, 4, 4), torch.eye(4)[None, None]
        assert torch.equal(attend(mask, q, v, v) > 0, want == 0)


def test_without_a_mask_the_module_decides():
    module = torch.nn.Identity()
    module.is_causal = True
    q, v = torch.zeros(1, 1, 4, 4), torch.eye(4)[None, None]
    everything = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    assert torch.equal(attend(None, q, v, v, module) > 0, everything.tril())
    assert torch.equal(attend(None, q, v, v, module, is_causal=False) > 0, everything)
    last = attend(torch.tensor([[1, 1, 0, 1]]), q[:, :, :1], v, v, module, sliding_window=3)
    assert last.flatten().tolist() == [0, 0.5, 0, 0.5]
