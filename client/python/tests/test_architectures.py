"""Every causal architecture of Transformers, sharded: it is either right or refused."""

import contextlib
import copy
import inspect
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from tiny_models import IDS, padded, sharded_step, step
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ringfold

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
POSITIONS = torch.arange(19)[None]
BATCHES = [
    {"input_ids": IDS, "labels": IDS},
    padded("left") | {"position_ids": POSITIONS + 2},
    {"input_ids": IDS, "labels": IDS, "position_ids": POSITIONS % 7},
]


def small_settings(config):
    accepted = {*inspect.signature(type(config)).parameters, *config.attribute_map}
    settings = {name: x for name, x in SETTINGS.items() if name in accepted}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = small_settings(part) | {"model_type": part.model_type}
    return settings


def tiny(name):
    """The model with `eager` and with Ringfold. None if these settings give none that runs."""
    with contextlib.suppress(Exception):
        config = AutoConfig.for_model(name, **small_settings(AutoConfig.for_model(name)))

        def make(implementation):
            torch.manual_seed(0)
            return AutoModelForCausalLM.from_config(
                copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
            ).eval()

        with torch.device("meta"):
            if make("eager").num_parameters() > 30e6:
                return None
        eager = make("eager")
        if step(eager, BATCHES[0] | {"use_cache": False})["loss"].isfinite():
            return eager, make("ringfold")
    return None


def verdict(engine, models, batch):
    try:
        got = sharded_step(engine, models[1], batch)
    except ringfold.UnsupportedError as error:
        return f"refused: {error}"
    want = step(models[0], batch | {"use_cache": False})
    largest = max(x.abs().max() for name, x in want.items() if name != "loss")
    torch.testing.assert_close(got, want, atol=1e-4 * largest.item(), rtol=1e-5)
    return "equal"


def sweep(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    engine = ringfold.Engine(threads=1, group=dist.group.WORLD, order="zigzag")
    ringfold.transformers.register(engine)
    verdicts = {}
    for name in names:
        if (models := tiny(name)) is not None:
            try:
                verdicts[name] = [verdict(engine, models, batch) for batch in BATCHES]
            except Exception:
                verdicts[name] = [traceback.format_exc()]
    return verdicts


@pytest.mark.full
def test_each_is_equal_to_the_whole_model_or_refused():
    verdicts, _ = run_ranks(2, sweep, list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    wrong = {name: x for name, x in verdicts.items() if x[0].startswith("Traceback")}
    assert not wrong
    equal = {name for name, x in verdicts.items() if x == ["equal"] * len(BATCHES)}
    assert equal >= {"llama", "mixtral", "qwen3", "qwen3_moe", "gemma3_text", "deepseek_v3", "phi3"}
    refused = {name for name, x in verdicts.items() if "equal" not in x}
    assert refused >= {"mamba", "jamba", "qwen3_next", "bloom"}
