"""A whole pretrained model with a `ContextCache`: its speed, and what 8-bit storage loses."""

import copy
import math
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from bench.measure import in_turns, median_ratio, table
from tests.support.service import ROOT, serve

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS, TURNS, RUN = (512, 2048, 8192), 15, 8
TEXTS, TEXT_TOKENS, LONG_TOKENS, CHUNK = ("LICENSE", "docs/architecture.md"), 2048, 4096, 256
FACTS = {"Alice": 48213, "Bruno": 90571, "Chloe": 36904, "David": 71358, "Elena": 25867}


def _load(attention: str) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(NAME, dtype="float32", attn_implementation=attention)


def _tokenizer() -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(NAME)


def _long_text(tokenizer: Any, tokens: int) -> list[int]:
    text = "\n".join(x.read_text() for x in sorted((ROOT / "docs").glob("*.md")))
    return list(tokenizer(text, truncation=True, max_length=tokens).input_ids)


def _with_keys_of(local: Any, attender: Any) -> Any:
    """A ContextCache with the same tokens, in a fraction of the time that the prompt would take."""
    import ringfold
    import transformers

    cache = ringfold.transformers.ContextCache(attender)
    attend = transformers.AttentionInterface()["ringfold"]
    for index, layer in enumerate(local.layers):
        attend(None, layer.keys[:, :, -1:], *cache.update(layer.keys, layer.values, index), None)
    return cache


def _generation_row(
    sdpa: Any, ours: Any, attenders: list[Any], ids: Any, tokens: int
) -> list[object]:
    local = sdpa(ids[:, :tokens], logits_to_keep=1).cache
    caches = [local, *(_with_keys_of(local, attender) for attender in attenders)]
    logits: list[Any] = [None] * len(caches)

    def decode(which: int) -> None:
        cache = caches[which]
        for _ in range(RUN):
            token = ids[:, cache.get_seq_length(), None]
            logits[which] = (ours if which else sdpa)(token, cache=cache).logits

    theirs, *others = in_turns(TURNS, *(partial(decode, i) for i in range(len(caches))))
    for got, cache in zip(logits[1:], caches[1:], strict=True):
        cache.reset()
        if not (error := (got - logits[0]).abs().max()) < 1e-3:
            raise AssertionError(f"the last logits differ from sdpa's by {error}")
    cells = (f"{RUN / median(x):.1f} ({median_ratio(theirs, x):.2f})" for x in others)
    return [tokens, f"{RUN / median(theirs):.1f}", *cells]


def generation(_: Path) -> None:
    """Tokens a second of SmolLM2-135M in float32, on 2 threads, one token a step: `sdpa` with
    Transformers' own cache, against a `ContextCache` in a service with 1 worker of 2 threads, and
    in an `Engine`. They take turns of 8 tokens. Targets at 2K: 1.0 times as fast through the
    service, and 1.15 times through the engine."""
    import ringfold
    import torch

    torch.set_num_threads(2)
    ids = torch.tensor([_long_text(_tokenizer(), max(LENGTHS) + TURNS * RUN)])
    print(f"PyTorch {torch.__version__}. In brackets, how many times as fast Ringfold is.\n")
    with (
        serve(1, "--threads=2", "--backend=cpu") as server,
        ringfold.Client(server.address) as client,
        ringfold.Engine(threads=2) as engine,
        torch.no_grad(),
    ):
        ringfold.transformers.register(engine)
        models = _load("sdpa"), _load("ringfold")
        rows = (_generation_row(*models, [client, engine], ids, tokens) for tokens in LENGTHS)
        table(["cached tokens", "sdpa", "the service", "Engine"], rows)


def _attend_in_bfloat16() -> None:
    """Only attention: without the instructions for it, a whole model in bfloat16 is very slow."""
    import torch
    import transformers

    attend = transformers.AttentionInterface()["ringfold"]

    def rounded(*arguments: Any, **keywords: Any) -> tuple[Any, None]:
        with torch.autocast("cpu", torch.bfloat16):
            return attend(*arguments, **keywords)[0].float(), None

    transformers.AttentionInterface.register("ringfold", rounded)


def _surprises(model: Any, cache: Any, ids: list[int]) -> list[float]:
    """The negative log probability of each token but the first."""
    import torch

    tokens, losses = torch.tensor(ids), []
    for given, wanted in zip(tokens[:-1].split(CHUNK), tokens[1:].split(CHUNK), strict=True):
        logits = model(given[None], cache=cache).logits[0].float()
        losses += torch.nn.functional.cross_entropy(logits, wanted, reduction="none").tolist()
    return losses


def _recall(model: Any, cache: Any, tokenizer: Any) -> list[object]:
    """Plants the facts at even distances in a long text, and then has the model complete each."""
    import torch

    filler, ids = _long_text(tokenizer, LONG_TOKENS), []
    size = LONG_TOKENS // len(FACTS)
    for i, (name, number) in enumerate(FACTS.items()):
        ids += tokenizer(f"\n\nThe secret number of {name} is {number}.\n\n").input_ids
        ids += filler[i * size : (i + 1) * size]
    for part in torch.tensor([ids]).split(CHUNK, dim=1):
        model(part, cache=cache, logits_to_keep=1)
    recalled, probabilities = 0, []
    for name, number in FACTS.items():
        question = tokenizer(f"\n\nAs stated above, the secret number of {name} is").input_ids
        answer = torch.tensor(tokenizer(f" {number}").input_ids)
        with copy.deepcopy(cache) as fork:
            given = torch.tensor([question + answer[:-1].tolist()])
            logits = model(given, cache=fork, logits_to_keep=len(answer)).logits[0].float()
        recalled += torch.equal(logits.argmax(1), answer)
        loss = torch.nn.functional.cross_entropy(logits, answer, reduction="sum")
        probabilities.append(math.exp(-loss))
    return [f"{recalled} of {len(FACTS)}", f"{mean(probabilities):.3f}"]


def float8(_: Path) -> None:
    """SmolLM2-135M in float32, with attention in bfloat16, and its keys and values stored in 16
    bits and in 8. Perplexity is over the first 2K tokens of a file. Then five numbers are planted
    in 4K tokens of this repository's docs, and the model is asked for each. Target: 0.53 of the
    bytes."""
    import ringfold
    import torch

    torch.set_num_threads(2)
    tokenizer, held = _tokenizer(), list[float]()

    def row(storage: str | None) -> list[object]:
        cells: list[object] = [storage or "bfloat16"]
        with ringfold.transformers.ContextCache(client, storage=storage) as cache:
            for name in TEXTS:
                ids = tokenizer((ROOT / name).read_text()).input_ids[:TEXT_TOKENS]
                cells.append(f"{math.exp(mean(_surprises(model, cache, ids))):.3f}")
                cache.reset()
            cells += _recall(model, cache, tokenizer)
            infos = client.contexts()
        # Whole pages are held, and a format may have larger ones, so this counts their room.
        room = [-(-x.length // x.spec.page_tokens) * x.spec.page_tokens for x in infos]
        held.append(sum(x.bytes / tokens for x, tokens in zip(infos, room, strict=True)))
        return [*cells, f"{held[-1]:.0f}", f"{held[-1] / held[0]:.3f}"]

    with (
        serve(1, "--threads=2", "--backend=cpu") as server,
        ringfold.Client(server.address) as client,
        torch.no_grad(),
    ):
        ringfold.transformers.register(client)
        _attend_in_bfloat16()
        model = _load("ringfold")
        header = ["storage", *(f"perplexity of {name}" for name in TEXTS), "numbers recalled"]
        header += ["their mean probability", "bytes a token", "of 16 bits"]
        table(header, map(row, [None, "float8_e4m3"]))
