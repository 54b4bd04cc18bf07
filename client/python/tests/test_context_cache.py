"""ContextCache under tiny random models, against `eager`."""

import copy
import gc
import random
import threading

import pytest
import torch
import transformers
from test_transformers import assert_close, attend, make_mask, twins
from tiny_models import IDS, MODELS, PADDING, RIGHT, small_twins
from transformers import AutoModelForSeq2SeqLM, masking_utils

import ringfold
from ringfold.transformers import ContextCache
from tests.support.service import wait_for

# Keys that stay in the process would pass for right.
pytestmark = pytest.mark.filterwarnings("error:.*ContextCache keeps")
HOW = {
    "max_new_tokens": 8,
    "min_new_tokens": 8,
    "return_dict_in_generate": True,
    "output_logits": True,
}


@pytest.fixture(autouse=True)
def registered(client):
    ringfold.transformers.register(client)
    with torch.no_grad():
        yield


def assert_generates_the_same(models, cache, ids=IDS, **how):
    want = models[0].generate(ids, **HOW | how)
    got = models[1].generate(ids, **HOW | how, cache=cache)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(got.logits, want.logits)


def in_turns(model, ids, mask, lengths, cache):
    """The logits, from a forward pass for each of the lengths."""
    positions, parts, end = (mask.cumsum(1) - 1).clamp(min=0), [], 0
    for length in lengths:
        new, end = slice(end, end + length), end + length
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, new]}
        parts.append(model(ids[:, new], **inputs, cache=cache, use_cache=True).logits)
    return torch.cat(parts, 1)[mask.bool()]


@pytest.fixture
def cache(client):
    with ringfold.transformers.ContextCache(client, page_tokens=4) as cache:
        yield cache
    assert client.contexts() == []


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("how", [{}, {"num_beams": 3}, {"prefill_chunk_size": 7}], ids=str)
def test_generate(client, cache, name, how):
    eager, ours = twins(name)
    how = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, **how}
    want = eager.generate(IDS, attention_mask=PADDING["left"], **how)
    got = ours.generate(IDS, attention_mask=PADDING["left"], **how, cache=cache)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(got.logits, want.logits)
    assert not client.calls
    lengths = sorted(info.length for info in client.contexts())
    assert lengths == sorted([3 + 7, 12 + 7, 19 + 7] * 2 * how.get("num_beams", 1))


def test_tokens_that_are_predicted_from_right_padding(cache):
    assert_generates_the_same(list(twins("llama")), cache, attention_mask=RIGHT)


def test_it_takes_back_wrong_guesses(cache):
    eager, ours = twins("mistral")
    ids, how = IDS[:1].repeat(1, 3) % 5 + 1, {"max_new_tokens": 30, "prompt_lookup_num_tokens": 4}
    assert torch.equal(ours.generate(ids, **how, cache=cache), eager.generate(ids, **how))


def test_it_is_copied_cropped_and_selected(cache):
    eager, ours = twins("llama")
    mask = torch.cat([RIGHT, torch.ones_like(RIGHT)], 1)  # With padding between tokens.
    ids = torch.cat([IDS, IDS.flip(1)], 1)
    want = eager(ids, attention_mask=mask).logits
    ours(ids[:, :25], attention_mask=mask[:, :25], cache=cache)
    with copy.deepcopy(cache) as twin:
        twin.crop(-6)
        twin.batch_repeat_interleave(2)
        twin.batch_select_indices(torch.tensor([5, 2, 3]))
        rows = [2, 1, 1]
        got = ours(ids[rows, 19:], attention_mask=mask[rows], cache=twin).logits
        assert_close(got, want[rows, 19:])
    assert_close(ours(ids[:, 25:], attention_mask=mask, cache=cache).logits, want[:, 25:])
    cache.reset()
    assert_close(ours(IDS[:1], cache=cache).logits, want[:1, :19])


def test_under_another_default_device(cache):
    x = torch.ones(1, 1, 1, 8)
    with torch.device("meta"):
        for _ in range(2):
            out = attend(None, x, *cache.update(x, x, 0))
    assert torch.equal(out, x)


def test_what_it_cannot_do_raises(cache):
    eager, ours = twins("mistral")
    for model in eager, next(small_twins("qwen3_next")):
        with pytest.raises(ringfold.UnsupportedError, match='attn_implementation="ringfold"'):
            model(IDS, cache=cache)
        cache.reset()
    with pytest.raises(ringfold.UnsupportedError, match="4-D attention_mask"):
        ours(IDS, attention_mask=torch.randn(3, 1, 19, 19), cache=cache)
    with pytest.raises(ringfold.UnsupportedError, match="packed sequences"):
        ours(IDS, position_ids=torch.arange(19)[None] % 7, cache=cache)
    with torch.enable_grad(), pytest.raises(ringfold.UnsupportedError, match="requires grad"):
        ours(IDS, cache=cache)
    ours(IDS, attention_mask=RIGHT, cache=cache)
    with pytest.raises(ringfold.UnsupportedError, match="attention_mask that has changed"):
        ours(IDS, cache=cache)
    with pytest.raises(ringfold.InvalidArgumentError, match="1 rows; expected the cache's 3"):
        ours(IDS[:1], cache=cache)
    with pytest.raises(ringfold.UnsupportedError, match="earlier tokens are in contexts"):
        eager(IDS, attention_mask=torch.cat([RIGHT, RIGHT], 1), cache=cache)


@pytest.mark.parametrize(
    ("name", "words"),
    [("llama", "failed in one of the layers"), ("llama4_text", "some of the rows")],
)
def test_it_is_refused_after_a_step_that_failed_halfway(client, cache, monkeypatch, name, words):
    _, ours = small_twins(name)
    mask = torch.cat([PADDING["left"], torch.ones_like(RIGHT)], 1)
    ours(IDS, attention_mask=mask[:, :19], cache=cache)
    steps = [step := client.step]

    def fails_the_second_time(*arguments, **keywords):
        if not steps:
            raise ringfold.ResourceExhaustedError("full")
        return steps.pop()(*arguments, **keywords)

    monkeypatch.setattr(client, "step", fails_the_second_time)
    with pytest.raises(ringfold.ResourceExhaustedError):
        ours(IDS[:, :1], attention_mask=mask[:, :20], cache=cache)
    monkeypatch.setattr(client, "step", step)
    with pytest.raises(ringfold.UnsupportedError, match=words):
        ours(IDS[:, :1], attention_mask=mask[:, :20], cache=cache)


def test_a_step_of_decoding_is_one_call_for_each_layer(client, cache, monkeypatch):
    _, ours = twins("llama")
    ours(IDS, cache=cache)
    step, calls = client.step, []
    monkeypatch.setattr(client, "step", lambda *x, **y: calls.append(y) or step(*x, **y))
    ours(IDS[:, :1], cache=cache)
    assert calls == [{}, {}]


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
@pytest.mark.parametrize("how", [{}, {"num_beams": 2, "prefill_chunk_size": 7}], ids=str)
def test_latent_attention_stores_the_latents(client, cache, name, how):
    models = list(small_twins(name, kv_lora_rank=24, v_head_dim=12, num_hidden_layers=2))
    assert_generates_the_same(models, cache, attention_mask=PADDING["left"], **how)
    specs = {info.spec for info in client.contexts()}
    assert [(x.kv_heads, x.head_dim, x.value_dim, x.latent) for x in specs] == [(1, 32, 24, True)]


def test_latent_attention_heeds_an_adapter(cache):
    models = list(small_twins("deepseek_v3", num_hidden_layers=1))
    for model in models:
        linear = model.model.layers[0].self_attn.kv_b_proj
        linear.register_forward_hook(lambda _, inputs, out: out + inputs[0][..., 3:4])
    assert_generates_the_same(models, cache)


def test_latents_whose_expansion_is_not_linear_stay_in_the_process(client, cache):
    models = list(small_twins("deepseek_v3", num_hidden_layers=1))
    for model in models:
        model.model.layers[0].self_attn.kv_b_proj.bias = torch.nn.Parameter(
            torch.linspace(0, 1, 96)
        )
    with pytest.warns(UserWarning, match="expands its latents in a way of its own"):
        assert_generates_the_same(models, cache)
    assert not client.contexts()


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma2"])
def test_autocast(cache, name):
    eager, ours = small_twins(name, first_k_dense_replace=4)
    mask, lengths = torch.ones_like(IDS), [9, 8, 1, 1]
    exact = in_turns(eager, IDS, mask, [19], None)
    with torch.autocast("cpu", torch.bfloat16):
        theirs, got = (
            in_turns(eager, IDS, mask, [19], None),
            in_turns(ours, IDS, mask, lengths, cache),
        )
    assert 0 < (got - exact).square().mean() < 2 * (theirs - exact).square().mean()


@pytest.mark.parametrize("name", ["qwen3_next", "falcon_h1"])
def test_a_hybrid_searches_guesses_and_is_copied(client, cache, name):
    eager, ours = models = list(small_twins(name))
    assert_generates_the_same(models, cache, attention_mask=PADDING["left"], num_beams=2)
    assert len(client.contexts()) == 6 * (1 if name == "qwen3_next" else 4)
    cache.reset()
    ids, how = IDS[:1].repeat(1, 2) % 5 + 1, {"max_new_tokens": 12, "prompt_lookup_num_tokens": 3}
    assert torch.equal(ours.generate(ids, **how, cache=cache), eager.generate(ids, **how))
    cache.reset()
    want = eager(IDS).logits[:, 12:]
    ours(IDS[:, :12], cache=cache)
    with copy.deepcopy(cache) as twin:
        twin.batch_repeat_interleave(2)
        twin.batch_select_indices(torch.tensor([5, 0]))
        assert_close(ours(IDS[[2, 0], 12:], cache=twin).logits, want[[2, 0]])
    assert_close(ours(IDS[:, 12:], cache=cache).logits, want)


def test_a_window_holds_little_straight_after_a_long_prompt(client):
    eager, ours = twins("mistral", MODELS["mistral"] | {"sliding_window": 64})
    ids = torch.randint(1, 97, (1, 8193), generator=torch.Generator().manual_seed(0))
    held = []
    ours.model.layers[1].register_forward_hook(lambda *_: held.append(client.contexts()))
    with ContextCache(client) as cache:
        ours(ids[:, :-1], cache=cache, logits_to_keep=1)
        assert sorted(info.evicted for info in held[0]) == [0, 8128]  # Not only at the end.
        assert [info.bytes for info in client.contexts()] == [64 * 2 * 2 * 8 * 4] * 2
        want = eager(ids[:, -130:], position_ids=torch.arange(8063, 8193)[None]).logits
        assert_close(ours(ids[:, -1:], cache=cache).logits, want[:, -1:])


def test_a_crop_cannot_bring_back_what_a_window_has_evicted(cache):
    eager, ours = twins("gemma2")
    want = eager(IDS).logits
    in_turns(ours, IDS, torch.ones_like(IDS), [16, 3], cache)
    with pytest.raises(ringfold.InvalidArgumentError, match="activate_past_recording"):
        cache.crop(-9)
    cache.crop(-3)
    assert_close(ours(IDS[:, 16:], cache=cache).logits, want[:, 16:])
    cache.reset()
    cache.activate_past_recording()
    in_turns(ours, IDS, torch.ones_like(IDS), [16, 1, 1, 1], cache)
    cache.crop(-12)
    assert_close(ours(IDS[:, 7:], cache=cache).logits, want[:, 7:])


@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "llama4_text", "gemma3n_text"])
def test_padding_between_turns(client, cache, name):
    """With sinks, softcap, chunks, and layers that attend to the keys of earlier ones."""
    eager, ours = small_twins(name, sliding_window=7, attention_chunk_size=7)
    ids = torch.cat([IDS, IDS.flip(1)], 1)
    mask = torch.ones_like(ids)
    mask[1, :3] = mask[1, 13:16] = mask[2, 14:19] = mask[2, 28:30] = 0
    want = in_turns(eager, ids, mask, [38], None)
    assert_close(in_turns(ours, ids, mask, [17, 1, 1, 1, 10, 1, 1, 6], cache), want)
    assert any(info.evicted for info in client.contexts())
    assert not any("attn_mask" in call for call in client.calls)


def test_random_turns_show_the_keys_that_transformers_shows(client, cache):
    rng, m = random.Random(0), masking_utils
    torch.manual_seed(0)
    for _ in range(80):
        size, lengths = rng.randint(1, 9), rng.choices([1, 1, 2, 5, 13], k=5)
        total = sum(lengths)
        real = torch.rand(2, total) < rng.choice([0.4, 0.8, 2])
        function = rng.choice(
            [
                m.causal_mask_function,
                m.sliding_window_causal_mask_function(size),
                m.chunked_causal_mask_function(size, (real.cumsum(1) == 0).sum(1)),
            ]
        )
        if rng.random() < 0.3:  # Tokens of one block see each other, as those of an image do.
            function = m.or_masks(
                function, m.blockwise_overlay(torch.arange(total).expand(2, -1) // 4)
            )
        kind = rng.choice(["sliding_attention", "full_attention"])
        model = torch.nn.Module()
        model._bypasses_ringfold = False
        model.config = transformers.Gemma2Config(
            num_hidden_layers=1, layer_types=[kind], sliding_window=size
        )
        cache.reset()
        cache._bind(model)
        # With equal scores, and a column of v for each key, out tells which keys a query saw.
        for v in torch.eye(total).expand(2, 1, -1, -1).split(lengths, dim=2):
            past, queries = cache.get_seq_length(), v.shape[2]
            keys, first = cache.get_mask_sizes(queries, 0)
            arguments = {"batch_size": 2, "q_length": queries, "kv_length": keys}
            arguments |= {"q_offset": past, "kv_offset": first, "mask_function": function}
            arguments["attention_mask"] = real[:, : past + queries]
            want = m.sdpa_mask(**arguments, allow_is_causal_skip=False)
            want = torch.nn.functional.pad(want, (first, total - first - keys))
            got = attend(make_mask(**arguments), v * 0, *cache.update(v, v, 0))
            assert_close(got, want / want.sum(3, keepdim=True).clamp(min=1))


def test_a_mask_that_skips_earlier_tokens_is_refused(cache):
    x, sizes = torch.ones(1, 1, 4, 8), {"batch_size": 1, "q_length": 4}
    attend(make_mask(**sizes, kv_length=4), x, *cache.update(x, x, 0))
    mask = make_mask(**sizes, kv_length=8, q_offset=4, mask_function=lambda b, h, q, k: k != 2)
    with pytest.raises(ringfold.UnsupportedError, match="skips some of the earlier tokens"):
        attend(mask, x, *cache.update(x, x, 0))


def test_more_queries_in_a_chunk_than_a_call_has_heads(cache):
    settings = {"attention_chunk_size": 300, "num_attention_heads": 32, "num_hidden_layers": 1}
    eager, ours = small_twins("llama4_text", **settings)
    ids = torch.randint(1, 97, (1, 620), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    assert_close(
        in_turns(ours, ids, mask, [320, 300], cache), in_turns(eager, ids, mask, [620], None)
    )


@pytest.mark.parametrize("side", ["none", "right"])
@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_decoder(client, cache, side, beams):
    models = list(
        small_twins(
            "bart", AutoModelForSeq2SeqLM, init_std=0.2, is_decoder=False, num_hidden_layers=4
        )
    )
    assert_generates_the_same(models, cache, attention_mask=PADDING[side], num_beams=beams)
    lengths = sorted(info.length for info in client.contexts())
    assert lengths == sorted([8, 8, 8, *PADDING[side].sum(1).tolist()] * 4 * beams)
    assert len(client.calls) == 4  # The encoder's.


def test_an_encoder_decoder_takes_a_pair_of_caches(client, cache):
    models = list(small_twins("bart", AutoModelForSeq2SeqLM, init_std=0.2, is_decoder=False))
    pair = transformers.EncoderDecoderCache(transformers.DynamicCache(), cache)
    assert_generates_the_same(models, pair, attention_mask=RIGHT, num_beams=2)
    assert {info.length for info in client.contexts()} == {19, 12, 3}


def test_the_position_bias_of_t5_keeps_only_self_attention_in_the_process(client, cache):
    settings = {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2}
    models = list(twins("t5", settings | {"decoder_start_token_id": 0}, AutoModelForSeq2SeqLM))
    with pytest.warns(UserWarning, match="T5Attention adds a position bias"):
        assert_generates_the_same(models, cache, attention_mask=RIGHT, num_beams=2)
    assert sorted(info.length for info in client.contexts()) == sorted([19, 12, 3] * 4)


def test_a_copy_that_is_collected_drops_its_contexts(client, cache):
    eager, ours = twins("llama")
    ours(IDS[:, :9], cache=cache)
    own = {info.id for info in client.contexts()}
    twin = copy.deepcopy(cache)
    ours.generate(IDS, max_new_tokens=2, cache=twin)
    twin.reorder_cache(torch.tensor([0, 0, 1]))
    assert len(client.contexts()) == 2 * len(own)
    del twin
    wait_for(lambda: {info.id for info in client.contexts()} == own)
    assert_close(ours(IDS[:, 9:], cache=cache).logits, eager(IDS).logits[:, 9:])


def test_collection_does_not_wait_for_the_drop(client, cache, monkeypatch):
    _, ours = twins("llama")
    ours(IDS, cache=cache)
    handle = type(client.open_context(client.contexts()[0]))
    collected, waits, drop = threading.Event(), [], handle.drop

    def slow(context, **options):
        waits.append(collected.wait(2))
        drop(context, **options)

    twin = copy.deepcopy(cache)
    twin.cycle = twin
    monkeypatch.setattr(handle, "drop", slow)
    del twin
    gc.collect()
    collected.set()
    wait_for(lambda: len(client.contexts()) == 6)
    assert waits == [True] * 6


def test_a_compiled_model(cache):
    eager, ours = twins("mistral")
    mask, compiled = PADDING["left"], torch.compile(ours, backend="eager")
    want = in_turns(eager, IDS, mask, [19], None)
    assert_close(in_turns(compiled, IDS, mask, [17, 1, 1], cache), want)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "llama4_text", "deepseek_v3", "gemma3n_text"])
def test_an_engine(engine, name):
    ringfold.transformers.register(engine)
    eager, ours = models = list(small_twins(name))
    with ContextCache(engine, page_tokens=4) as cache:
        assert_generates_the_same(models, cache, attention_mask=PADDING["left"], num_beams=2)
        assert {info.length for info in engine.contexts()} == {3 + 7, 12 + 7, 19 + 7}
        cache.reset()
        ids, mask = torch.cat([IDS, IDS], 1), torch.cat([RIGHT, torch.ones_like(RIGHT)], 1)
        want = in_turns(eager, ids, mask, [38], None)
        assert_close(in_turns(ours, ids, mask, [17, 1, 1, 2, 10, 1, 6], cache), want)
    assert not engine.contexts()


@pytest.mark.parametrize("attender", ["client", "engine"])
def test_storage_in_8_bits(request, attender):
    attender, logits, held = request.getfixturevalue(attender), {}, {}
    _, ours = twins("llama", MODELS["llama"] | {"head_dim": 64, "initializer_range": 0.1})
    for storage in None, "float8_e4m3":
        with ContextCache(attender, storage=storage, page_tokens=32) as cache:
            logits[storage] = in_turns(ours, IDS, PADDING["left"], [17, 1, 1], cache)
            held[storage] = sum(info.bytes for info in attender.contexts())
    assert held["float8_e4m3"] < 0.27 * held[None]  # Of float32.
    # A value with 3 bits of mantissa is off by at most 2**-4 of itself.
    assert 0 < (logits["float8_e4m3"] - logits[None]).norm() < 2**-4 * logits[None].norm()


def test_an_engine_with_a_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with (
            ringfold.Engine(threads=1, group=dist.group.WORLD) as engine,
            pytest.raises(ringfold.UnsupportedError, match="an Engine without a group"),
        ):
            ContextCache(engine)
    finally:
        dist.destroy_process_group()
