"""Two groups of two ranks: each shards its own batches, beside DDP, FSDP2 and Trainer."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from tiny_models import IDS, PADDING, assert_same, build, outcomes, padded, step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ringfold
from ringfold.transformers import register, shard_batch

# Only one has padding, so the groups take different branches.
BATCHES = [{"input_ids": IDS.flip(1), "labels": IDS.flip(1)}, padded("left")]


def with_ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def with_fsdp(model):
    everyone = init_device_mesh("cpu", (4,))
    for part in *model.model.layers, model:
        fully_shard(part, mesh=everyone)
    return model


def two_steps(wrap, mesh, attender, _):
    """Both average over all four ranks, and a group's loss is the sum of its two ranks'."""
    eager, model = build("gpt_oss", "eager"), build("gpt_oss").train()
    model.activation_checkpointing_enable()
    wrapped = wrap(model)
    optimizers = (
        torch.optim.SGD(eager.parameters(), 0.01),
        torch.optim.SGD(model.parameters(), 0.02),
    )
    for _ in range(2):
        want = {name: x / 2 for name, x in step(eager, *BATCHES).items() if name != "loss"}
        batch = shard_batch(attender, **BATCHES[mesh["data"].get_local_rank()])
        model.zero_grad()
        (wrapped(**batch).loss * mesh["tokens"].size()).backward()
        got = {name: x.grad for name, x in model.named_parameters()}
        if wrap is with_fsdp:
            got = {name: x.full_tensor() for name, x in got.items()}
        assert_same(got, want)
        for optimizer in optimizers:
            optimizer.step()


EXAMPLES = [
    {name: x[row] for name, x in padded(side, IDS.roll(shift)).items()}
    for shift, side in enumerate(PADDING)
    for row in range(3)
]


def history(trainer_class, implementation, folder, rows, **keywords):
    """Trains on 8 examples and evaluates on 7, in batches of 4 over all the groups."""
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=3,
        per_device_train_batch_size=rows // 2,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        include_num_input_tokens_seen="all",
        disable_tqdm=True,
    )
    model = build("llama", implementation)
    trainer = trainer_class(model, arguments, train_dataset=EXAMPLES[:8], **keywords)
    trainer.train()
    names = "loss", "grad_norm", "num_input_tokens_seen", "epoch"
    steps = [[x[name] for name in names] for x in trainer.state.log_history if "loss" in x]
    return trainer, torch.tensor(steps), trainer.state.total_flos


def a_trainer(mesh, attender, given):
    folder, want, flos = given
    trainer, got, our_flos = history(ringfold.transformers.Trainer, "ringfold", folder, 2)
    assert_same(got, want)
    assert our_flos == flos

    eager = build("llama", "eager")
    eager.load_state_dict(trainer.model.state_dict())
    collate = transformers.default_data_collator
    halves = [EXAMPLES[:4], [*EXAMPLES[4:7], EXAMPLES[0]]]  # The last batch is filled up.
    losses = []
    for examples in halves:  # Each group's share of the batch's loss, once for each example.
        items = (collate(examples)["labels"][:, 1:] != -100).sum() / 2
        for part in examples[:2], examples[2:]:
            losses += [eager(**collate(part), num_items_in_batch=items).loss.item()] * 2
    assert trainer.evaluate(EXAMPLES[:7])["eval_loss"] == pytest.approx(sum(losses[:7]) / 7, 1e-5)

    with pytest.raises(ringfold.UnsupportedError, match="gives no predictions"):
        trainer.predict(EXAMPLES)
    with pytest.raises(ringfold.UnsupportedError, match="cannot take compute_loss_func"):
        history(ringfold.transformers.Trainer, "ringfold", folder, 2, compute_loss_func=max)


CASES = {
    "ddp": functools.partial(two_steps, with_ddp),
    "fsdp": functools.partial(two_steps, with_fsdp),
    "trainer": a_trainer,
}


def run_cases(address, given):
    rank = str(dist.get_rank())  # As torchrun would set them.
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tokens", "data"))
    engine = ringfold.Engine(threads=1, group=mesh["tokens"], order="zigzag")
    register(engine)
    results = {"engine": outcomes(CASES, mesh, engine, given)}
    client = ringfold.Client(address, timeout=120)
    register(client, group=mesh["tokens"])
    return results | {"client": outcomes(CASES, mesh, client, given)}


@pytest.fixture(scope="module")
def results(server, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("trainer"))
    _, *whole = history(transformers.Trainer, "eager", folder, 4)
    return run_ranks(4, run_cases, server.address, (folder, *whole))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", ["engine", "client"])
def test_beside(results, kind, name):
    for rank, outcome in enumerate(results):
        assert outcome[kind][name] is None, f"on rank {rank}:\n{outcome[kind][name]}"
