"""Every causal architecture of Transformers, generating with a ContextCache."""

import collections
import traceback
import warnings

import pytest
import torch
from tiny_models import IDS, PADDING, generating_twins
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ringfold

HOW = {
    "max_new_tokens": 6,
    "min_new_tokens": 6,
    "do_sample": False,
    "use_cache": True,
    "return_dict_in_generate": True,
    "output_logits": True,
}
BATCHES = [{"input_ids": IDS[:1]}, {"input_ids": IDS, "attention_mask": PADDING["left"]}]
# They use positions that see no key, where `eager` averages all keys and `sdpa` gives zeros.
READ_PADDING = {"blt", "musicgen", "recurrent_gemma"}


def compare(client, ours, batch, want):
    with (
        warnings.catch_warnings(record=True) as caught,
        ringfold.transformers.ContextCache(client) as cache,
    ):
        warnings.simplefilter("always")
        got = ours.generate(**batch, **HOW, cache=cache)
        has_contexts = bool(client.contexts())
    assert torch.equal(got.sequences, want.sequences)
    largest = max(x.abs().max().item() for x in want.logits)
    torch.testing.assert_close(got.logits, want.logits, atol=1e-4 * largest, rtol=0)
    causes = [str(x.message) for x in caught if "ContextCache" in str(x.message)]
    assert has_contexts or causes
    return ("in the process", causes[0]) if causes else ("in contexts", "")


def verdict(client, name):
    """Where the keys were while it gave `eager`'s tokens and logits, or why it did not."""
    try:
        models = generating_twins(name)
        eager, keywords = next(models)
        wanted = [eager.generate(**BATCHES[0], **HOW, **keywords)]
        if name in READ_PADDING:
            eager.set_attn_implementation("sdpa")
        if not keywords:  # A draft model takes no batch.
            wanted.append(eager.generate(**BATCHES[1], **HOW))
    except Exception as error:
        return "not built", repr(error)
    try:
        ours, keywords = next(models)
        return max(compare(client, ours, BATCHES[i] | keywords, x) for i, x in enumerate(wanted))
    except ringfold.UnsupportedError as error:
        return "refused", str(error)
    except Exception:
        return "wrong", traceback.format_exc()


@pytest.fixture
def own_client(servers):
    with ringfold.Client(servers(1).address, timeout=120) as client:
        ringfold.transformers.register(client)
        yield client


@pytest.mark.parametrize(
    ("name", "want", "cause"),
    [
        *((x, "in contexts", "") for x in ("qwen3_5_text", "jamba", "lfm2", "falcon_h1", "dory")),
        ("jetmoe", "in the process", "aten.repeat"),
        ("deepseek_v32", "in contexts", ""),
        ("inkling2_text", "in the process", "a sink for each query"),
        ("minimax", "refused", "a cache class of its own"),
        *((x, "in contexts", "") for x in ("bloom", "xglm", "roformer", "gpt_neox_japanese")),
        ("prophetnet", "in the process", "calls einsum() on its transposed keys"),
        ("mamba", "in the process", "has no attention"),
        ("openai-gpt", "refused", "takes no cache"),
        ("cpmant", "refused", "attention interface"),
        *((x, "in the process", "keys") for x in ("gpt_neo", "git")),
        ("gemma4_assistant", "refused", "cached keys or values"),
    ],
)
def test_one_of_each_kind(own_client, name, want, cause):
    got, details = verdict(own_client, name)
    assert got == want, details
    assert cause in details


@pytest.mark.full
def test_each_gives_the_tokens_of_eager_or_is_refused(own_client):
    verdicts = collections.defaultdict(dict)
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        kind, details = verdict(own_client, name)
        verdicts[kind][name] = details
    for kind, details in verdicts.items():
        print(f"{kind}: {len(details)}")
        print("".join(f"  {name}: {x:.200}\n" for name, x in details.items() if x), end="")
    assert not verdicts["wrong"]
    assert not verdicts["not built"]
    assert len(verdicts["in contexts"]) >= 181
    equal = len(verdicts["in contexts"]) + len(verdicts["in the process"])
    assert equal >= 0.95 * (equal + len(verdicts["refused"]))
