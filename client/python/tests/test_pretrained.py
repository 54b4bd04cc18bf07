"""A real model."""

import os
import runpy
import signal

import huggingface_hub
import pytest
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

import ringfold
from tests.support.service import ROOT, serve

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def download():
    try:
        for file in "config.json", "tokenizer.json", "model.safetensors":
            huggingface_hub.hf_hub_download(NAME, file)
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"{NAME} is not cached, and cannot be downloaded: {error}")


def test_the_same_logits_and_text_as_sdpa(monkeypatch):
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


def test_the_same_text_through_a_killed_worker_and_a_hand_over():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer("The three largest cities of France are", return_tensors="pt")
    how = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    want = model.generate(**prompt, **how)
    with (
        serve(1, "--backend=cpu") as second,
        serve(2, "--backend=cpu", f"--hand-over-to={second.address}") as first,
        ringfold.Client(first.address) as client,
    ):
        ringfold.transformers.register(client)
        model.set_attn_implementation("ringfold")

        def disturb(ids, scores):
            if (made := ids.shape[1] - prompt.input_ids.shape[1]) == 2:
                os.kill(first.worker_pids()[0], signal.SIGKILL)
            if made == 5:
                assert first.metrics()["ringfold_contexts_recovered_total"] == 30
                first.process.terminate()
            if made == 9:
                first.process.wait(60)
            return scores

        with ringfold.transformers.ContextCache(client) as cache:
            got = model.generate(**prompt, **how, cache=cache, logits_processor=[disturb])
        assert second.metrics()["ringfold_contexts_received_total"] == 30
    assert tokenizer.decode(got[0]) == tokenizer.decode(want[0])
