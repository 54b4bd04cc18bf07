"""The example that runs a real model."""

import runpy

import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

import ringfold
from tests.support.service import ROOT

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_same_logits_and_text_as_sdpa(monkeypatch):
    try:
        for file in "config.json", "tokenizer.json", "model.safetensors":
            huggingface_hub.hf_hub_download(NAME, file)
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"{NAME} is not cached, and cannot be downloaded: {error}")

    summaries, attention = [], ringfold.Client.attention

    def recorded(*arguments, **keywords):
        # auto would give such short prompts to one worker.
        result = attention(*arguments, **keywords | {"strategy": "zigzag"})
        summaries.append(result.summary)
        return result

    monkeypatch.setattr(ringfold.Client, "attention", recorded)
    example = runpy.run_path(ROOT / "examples/python/generate.py")
    logits, answers = example["logits"], example["answers"]

    assert example["NAME"] == NAME
    assert not example["batch"].attention_mask.all()
    assert (logits["ringfold"] - logits["sdpa"]).abs().max() < 1e-3
    assert answers["ringfold"] == answers["sdpa"]
    assert answers["ringfold, with its cache"] == answers["sdpa"]
    assert (
        example["resident"] == len(example["QUESTIONS"]) * example["model"].config.num_hidden_layers
    )
    assert "Paris" in answers["ringfold"][0]
    assert len(summaries) > 10 * example["model"].config.num_hidden_layers
    assert {summary.workers for summary in summaries} == {3}
