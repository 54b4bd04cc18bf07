"""Tiny random Diffusers models, against their own attention."""

import concurrent.futures
import copy
import pickle

import diffusers
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.attention_processor import Attention, AttnProcessor
from diffusers.models.transformers.consisid_transformer_3d import PerceiverCrossAttention
from ranks import run_ranks

import ringfold
from ringfold.diffusers import register

SDPA = "aten::scaled_dot_product_attention"


def flux():
    """Returns a model, its inputs, and the lengths of q and k in each call of its attention."""
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": torch.randn(2, 30, 4),
        "encoder_hidden_states": torch.randn(2, 7, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(9, (30, 3)),
        "txt_ids": torch.zeros(7, 3),
    }
    return model, inputs, [(37, 37)] * 2


def padded_flux():
    model, inputs, calls = flux()
    mask = torch.ones(2, 37, dtype=torch.bool)
    mask[1, 3:7] = False
    return model, inputs | {"joint_attention_kwargs": {"attention_mask": mask}}, calls


def wan():
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=32,
        ffn_dim=32,
        num_layers=2,
        rope_max_seq_len=32,
    )
    inputs = {
        "hidden_states": torch.randn(2, 4, 3, 6, 10),
        "encoder_hidden_states": torch.randn(2, 7, 16),
        "timestep": torch.tensor([3, 700]),
    }
    return model, inputs, [(45, 45), (45, 7)] * 2


def unet():
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16,),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    inputs = {
        "sample": torch.randn(2, 4, 5, 5),
        "timestep": torch.tensor([3, 700]),
        "encoder_hidden_states": torch.randn(2, 7, 8),
        "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [4]]),
    }
    return model, inputs, [(25, 25), (25, 7)]


def flux_pipeline():
    """Returns a pipeline, and a function that makes an image with it in three steps."""
    model, inputs, _ = flux()
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), norm_num_groups=2, latent_channels=1, shift_factor=0.1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, model)
    pipeline.set_progress_bar_config(disable=True)

    def generate():
        return pipeline(
            prompt_embeds=inputs["encoder_hidden_states"],
            pooled_prompt_embeds=inputs["pooled_projections"],
            height=8,
            width=12,
            num_inference_steps=3,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images

    return pipeline, generate


def lengths(client):
    return [(call["q"].shape[-2], call["k"].shape[-2]) for call in client.calls]


def step(model, inputs):
    model.zero_grad()
    out = model(**inputs).sample
    out.square().mean().backward()
    return out, {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("make", [flux, padded_flux, wan, unet])
def test_results_and_gradients_are_the_models_own(client, make, checkpointing):
    model, inputs, calls = make()
    expected = step(model, inputs)
    if checkpointing:
        model.enable_gradient_checkpointing()
    with register(model, client), torch.autograd.profiler.profile() as profile:
        torch.testing.assert_close(step(model, inputs), expected)
    assert sorted(lengths(client)) == sorted(calls * (1 + checkpointing))
    assert SDPA not in {event.name for event in profile.function_events}


def test_training_through_an_engine(engine):
    model, inputs, _ = wan()
    expected = step(model, inputs)
    model.enable_gradient_checkpointing()
    with register(model, engine), torch.autograd.profiler.profile() as profile:
        torch.testing.assert_close(step(model, inputs), expected)
    assert SDPA not in {event.name for event in profile.function_events}


def test_a_pipeline_until_it_is_undone(client):
    pipeline, generate = flux_pipeline()
    expected, classes = generate(), [type(x) for x in pipeline.transformer.modules()]
    with register(pipeline, client) as registration:
        torch.testing.assert_close(generate(), expected)
        with pytest.raises(ringfold.InvalidArgumentError, match="transformer is already"):
            register(pipeline, client)
    assert lengths(client) == [(31, 31)] * 6  # None is the VAE's.
    assert torch.equal(generate(), expected)
    assert len(client.calls) == 6
    assert [type(x) for x in pipeline.transformer.modules()] == classes

    with register(pipeline.vae, client), register(pipeline, client):
        registration.remove()  # Which leaves the later registration alone.
        torch.testing.assert_close(generate(), expected)
    assert lengths(client)[6:] == [(31, 31)] * 6 + [(96, 96)]


def test_other_models_and_copies_are_untouched(client):
    (model, inputs, calls), (other, _, _) = flux(), flux()
    expected = other(**inputs).sample
    with register(model, client), concurrent.futures.ThreadPoolExecutor(1) as thread:
        for untouched in other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert torch.equal(untouched(**inputs).sample, expected)
        assert not client.calls

        def run_the_other(*_):
            assert torch.equal(thread.submit(other, **inputs).result().sample, expected)

        with model.transformer_blocks[0].attn.to_q.register_forward_hook(run_the_other):
            model(**inputs)
        assert lengths(client) == calls
        thread.submit(model, **inputs).result()
        assert lengths(client) == calls * 2


def test_an_interrupt_leaves_nothing_redirected(client):
    (model, inputs, _), (other, _, _) = flux(), flux()

    def interrupt(*_):
        raise KeyboardInterrupt

    model.transformer_blocks[0].attn.to_q.register_forward_hook(interrupt)
    register(model, client)
    with pytest.raises(KeyboardInterrupt):
        model(**inputs)
    other(**inputs)
    assert not client.calls


def test_diffusers_cache_comes_and_goes(client):
    pipeline, generate = flux_pipeline()
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(0, 1001),
    )
    pipeline.transformer.enable_cache(config)
    expected = generate()
    with register(pipeline, client):
        torch.testing.assert_close(generate(), expected)
        assert len(client.calls) == 4
        pipeline.transformer.disable_cache()
        generate()
        assert len(client.calls) == 4 + 6


def test_guidance_may_skip_a_layers_scores(client):
    layer, x = Attention(8, heads=2, dim_head=4), torch.randn(1, 5, 8)
    model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([layer])})
    skip = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
    apply_layer_skip(model, LayerSkipConfig([0], "blocks", **skip))
    expected = layer(x)
    with register(model, client):
        assert torch.equal(layer(x), expected)
    assert not client.calls


def test_a_compiled_model_follows_its_registration(client):
    model, inputs, calls = wan()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        expected = compiled(**inputs).sample
        with register(compiled, client):
            torch.testing.assert_close(compiled(**inputs).sample, expected)
        compiled(**inputs)
    assert lengths(client) == calls


def test_a_subclass_made_meanwhile_is_kept(client):
    layer, x = Attention(8, heads=2, dim_head=4), torch.randn(1, 5, 8)
    with register(layer, client):
        layer.__class__ = sharded = type("Sharded", (type(layer),), {})  # As FSDP2 does.
    layer(x)
    assert type(layer) is sharded
    assert not client.calls
    with register(layer, client):
        layer(x)
    layer(x)
    assert lengths(client) == [(5, 5)]


def test_attention_that_would_bypass_is_refused(client):
    model, inputs, _ = unet()
    with register(model, client):
        model.set_attention_slice(1)
        with pytest.raises(ringfold.UnsupportedError, match="processor is SlicedAttnProcessor"):
            model(**inputs)
        model.set_attn_processor(AttnProcessor())
        with pytest.raises(ringfold.UnsupportedError, match="processor is AttnProcessor"):
            model(**inputs)

    x = torch.randn(1, 5, 8)
    own = {PerceiverCrossAttention(8, 4, 2, 8): [x, x], torch.nn.MultiheadAttention(8, 2): [x] * 3}
    for layer, arguments in own.items():
        with register(layer, client), pytest.raises(ringfold.UnsupportedError, match="own code"):
            layer(*arguments)


def test_context_parallelism_is_refused(client):
    model, inputs, _ = flux()
    parallel = diffusers.ContextParallelConfig(ulysses_degree=2)
    for processor in model.attn_processors.values():  # As enable_parallelism does.
        processor._parallel_config = diffusers.ParallelConfig(context_parallel_config=parallel)
    with register(model, client), pytest.raises(ringfold.UnsupportedError, match="parallelism"):
        model(**inputs)


def register_a_rank():
    with (
        ringfold.Engine(1, group=torch.distributed.group.WORLD) as engine,
        pytest.raises(ringfold.UnsupportedError, match="has 2 ranks"),
    ):
        register(Attention(8), engine)


def test_an_engine_of_several_ranks_is_refused():
    run_ranks(2, register_a_rank)


def test_bad_arguments(client):
    pipeline, _ = flux_pipeline()
    with pytest.raises(ringfold.InvalidArgumentError, match="expected a Diffusers pipeline"):
        register(client, client)
    with pytest.raises(ringfold.InvalidArgumentError, match="client is 'host:7465'"):
        register(pipeline, "host:7465")
    with pytest.raises(ringfold.UnsupportedError, match="Linear has no attention layer"):
        register(torch.nn.Linear(2, 2), client)
    pipeline.transformer = None
    with pytest.raises(ringfold.UnsupportedError, match=r"no transformer.*\['vae'\]"):
        register(pipeline, client)
