"""Fine-tunes a model on a text file, with each process holding only its part of every sequence.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 finetune.py book.txt

Run by `python` with `--attention sdpa`, it is the usual program, and prints the same losses.
"""

import argparse
from pathlib import Path

import ringfold
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--attention", default="ringfold")
parser.add_argument("--tokens", type=int, default=2048, help="in a sequence")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="finetuned")
options = parser.parse_args()

arguments = TrainingArguments(  # Under torchrun, this also starts the process group.
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=1,  # For the whole group.
    gradient_checkpointing=True,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
ids = AutoTokenizer.from_pretrained(options.model)(options.text.read_text()).input_ids
sequences = torch.tensor(ids).unfold(0, options.tokens, options.tokens)

with ringfold.Engine(group=dist.group.WORLD, order="zigzag") as engine:
    ringfold.transformers.register(engine)
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation=options.attention
    )
    dataset = [{"input_ids": x, "labels": x} for x in sequences]
    ringfold.transformers.Trainer(model, arguments, train_dataset=dataset).train()

if dist.is_initialized():
    dist.destroy_process_group()
