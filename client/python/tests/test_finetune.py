"""The example that fine-tunes under torchrun, against one process with `sdpa`."""

import json
import os
import socket
import subprocess
import sys

import huggingface_hub
import pytest
import tokenizers
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tiny_models import build
from transformers import PreTrainedTokenizerFast

from tests.support.service import ROOT

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = ROOT / "docs/requests.md"
STEPS = 4


def finetune(launcher, output, *flags):
    """Each step's loss and norm of the gradient."""
    command = [sys.executable, *launcher, ROOT / "examples/python/finetune.py", TEXT, *flags]
    command += [f"--steps={STEPS}", f"--output={output}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=environment, check=True, timeout=500)
    state = json.loads((output / f"checkpoint-{STEPS}/trainer_state.json").read_text())
    return torch.tensor([[x["loss"], x["grad_norm"]] for x in state["log_history"]])


def assert_the_same_losses(folder, *flags):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    got = finetune(torchrun, folder / "sharded", *flags)
    want = finetune([], folder / "whole", *flags, "--attention=sdpa")
    assert len(want) == STEPS
    torch.testing.assert_close(got, want, atol=0, rtol=1e-4)


def test_a_tiny_model(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.train([str(TEXT)], tokenizers.trainers.BpeTrainer(vocab_size=97, limit_alphabet=97))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    build("llama", "eager").save_pretrained(tmp_path)
    assert_the_same_losses(tmp_path, f"--model={tmp_path}", "--tokens=75")


@pytest.mark.full
def test_the_pretrained_model(tmp_path):
    try:
        for file in "config.json", "tokenizer.json", "model.safetensors":
            huggingface_hub.hf_hub_download(NAME, file)
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"{NAME} is not cached, and cannot be downloaded: {error}")
    assert_the_same_losses(tmp_path, "--tokens=255")
