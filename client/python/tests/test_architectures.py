"""Every causal architecture of Transformers, sharded: it is either right or refused."""

import contextlib
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from tiny_models import IDS, padded, sharded_step, small_settings, step, twins_of
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ringfold

POSITIONS = torch.arange(19)[None]
BATCHES = [
    {"input_ids": IDS, "labels": IDS},
    padded("left") | {"position_ids": POSITIONS + 2},
    {"input_ids": IDS, "labels": IDS, "position_ids": POSITIONS % 7},
]


def tiny(name):
    """The model with `eager` and with Ringfold. None if these settings give none that runs."""
    with contextlib.suppress(Exception):
        config = AutoConfig.for_model(name, **small_settings(AutoConfig.for_model(name)))
        eager = next(models := twins_of(config))
        if step(eager, BATCHES[0] | {"use_cache": False})["loss"].isfinite():
            return eager, next(models)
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
    print(f"Of {len(verdicts)} built, {len(equal)} are equal and {len(refused)} refused")
    assert refused >= {"mamba", "jamba", "qwen3_next", "bloom"}
