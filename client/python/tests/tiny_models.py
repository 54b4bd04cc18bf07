"""Tiny random models, and the comparison of a sharded step with the whole one."""

import copy
import inspect
import traceback
import types
from unittest import mock

import torch
import torch.distributed as dist
import transformers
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

# A config takes those that it has.
SMALL = {
    value: names.split()
    for value, names in {
        1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
        2: "num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_k num_layers",
        4: "num_hidden_layers num_attention_heads num_key_value_heads num_kv_heads n_head n_layer "
        "n_heads n_layers decoder_layers encoder_layers decoder_attention_heads num_experts "
        "encoder_attention_heads num_local_experts n_routed_experts moe_num_experts",
        5: "sliding_window attention_chunk_size",
        8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_d_state state_size mamba_chunk_size "
        "chunk_size mamba_n_heads hidden_size_per_layer_input",
        16: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank qk_head_dim kv_channels "
        "mamba_d_head",
        64: "hidden_size d_model n_embd intermediate_size moe_intermediate_size ffn_dim d_ff dff "
        "decoder_ffn_dim encoder_ffn_dim shared_expert_intermediate_size ffn_hidden_size "
        "intermediate_size_mlp word_embed_proj_dim embedding_size expert_ffn_hidden_size "
        "shared_intermediate_size moe_shared_expert_intermediate_size dense_intermediate_size",
        97: "vocab_size vocab_size_per_layer_input",
    }.items()
}
SETTINGS = {name: value for value, names in SMALL.items() for name in names} | {
    "pad_token_id": 0,
    "initializer_range": 0.1,
    "is_decoder": True,
}
MIXED = ["linear_attention", "full_attention"] * 2
INKLING = {
    "unpadded_vocab_size": 97,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "sliding_window_size": 5,
}
ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# What some architectures need beside SETTINGS in order to run, and to have attention layers.
FURTHER = {
    "bailing_hybrid": {"layer_types": MIXED, "linear_head_dim": 8, "linear_num_heads": 4},
    "bamba": {"attn_layer_indices": [1, 3]},
    # Transformers cannot make a cache for BLT unless its config has a count of layers.
    "blt": {"encoder_hash_byte_group_vocab": 97, "num_hidden_layers": 4},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "shared_experts_intermediate_size": 64,
        "head_dim": 16,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "per_layer_config": {},
    },
    "dots3_note_vision_encoder": {
        "adapter_in_dim": 64,
        "adapter_out_dim": 64,
        "per_layer_config": {},
    },
    "dots3_note_audio_encoder": {
        "adapter_input_size": 64,
        "adapter_out_dim": 64,
        "downsample_hidden_size": 16,
    },
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 4,
    },
    "gpt_neo": {"num_layers": 2, "num_hidden_layers": 2, "attention_types": [[["global"], 2]]},
    "granitemoehybrid": {"layer_types": MIXED},
    "inkling2_loop_text": INKLING
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "inkling2_text": INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": MIXED, "linear_head_dim": 8, "linear_num_heads": 4},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def small_settings(config):
    accepted = {*inspect.signature(type(config)).parameters, *config.attribute_map}
    settings = {name: x for name, x in SETTINGS.items() if name in accepted}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = small_settings(part) | {"model_type": part.model_type}
            settings[name] |= FURTHER.get(part.model_type, {})
    return settings


def small_twins(name, auto=AutoModelForCausalLM, **settings):
    settings = small_settings(AutoConfig.for_model(name)) | FURTHER.get(name, {}) | settings
    return twins_of(AutoConfig.for_model(name, **settings), auto)


def generating_twins(name):
    """Also for those that AutoModelForCausalLM cannot build here. Each comes with its keywords."""
    if name.startswith("musicgen"):
        kind = getattr(transformers, name.title().replace("_", "") + "ForCausalLM")
        decoder = type(AutoConfig.for_model(name).decoder)
        config = decoder(**small_settings(decoder()), num_codebooks=1, bos_token_id=0)
        for model in twins_of(config, types.SimpleNamespace(from_config=kind._from_config)):
            model.generation_config.update(decoder_start_token_id=0, num_return_sequences=1)
            yield model, {}
    elif name.endswith("_assistant"):  # It drafts tokens for another model, from that one's keys.
        text = name.replace("assistant", "text")
        settings = small_settings(AutoConfig.for_model(text)) | {"model_type": text}
        settings |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        drafts = twins_of(AutoConfig.for_model(name, text_config=settings, backbone_hidden_size=64))
        for model, draft in zip(small_twins(text), drafts, strict=True):
            draft.generation_config.num_assistant_tokens = 3
            yield model, {"assistant_model": draft}
    elif name == "gemma3n":  # Its vision tower needs timm, and text never reaches it.
        tower = "transformers.models.timm_wrapper.modeling_timm_wrapper.TimmWrapperModel"
        with mock.patch(f"{tower}.__init__", transformers.PreTrainedModel.__init__):
            models = list(small_twins(name))
        yield from ((model, {}) for model in models)
    else:
        yield from ((model, {}) for model in small_twins(name))


def twins_of(config, auto=AutoModelForCausalLM):
    """Any architecture, with `eager` and then with Ringfold, and the same weights."""

    def make(implementation):
        torch.manual_seed(0)
        return auto.from_config(
            copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
        ).eval()

    with torch.device("meta"):
        if make("eager").num_parameters() > 30e6:
            raise ValueError(f"{config.model_type} is not small with these settings")
    yield make("eager")
    yield make("ringfold")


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
