"""Transformers' architectures in which each query picks its keys."""

import copy

import pytest
import torch
from test_cache_architectures import BATCHES, HOW, compare
from tiny_models import IDS, small_twins, step

import ringfold

FEW = {"index_topk": 5, "index_n_heads": 8, "index_head_dim": 16}


@pytest.fixture(params=["deepseek_v32", "glm_moe_dsa"])
def twins(request, client):
    ringfold.transformers.register(client)
    return list(small_twins(request.param, **FEW))


def test_a_layer_sends_its_indices_and_no_dense_mask(client, twins):
    want, got = (step(model, {"input_ids": IDS, "labels": IDS}) for model in twins)
    largest = max(x.abs().max() for name, x in want.items() if name != "loss")
    torch.testing.assert_close(got, want, atol=1e-4 * largest.item(), rtol=1e-5)
    sent = [(x["key_indices"].shape, "attn_mask" in x) for x in client.calls]
    assert sent == [((*IDS.shape, 5), False)] * 4


@pytest.mark.parametrize("batch", BATCHES)
def test_generation_picks_keys_from_contexts(client, twins, batch):
    eager, ours = twins
    assert compare(client, ours, batch, eager.generate(**batch, **HOW)) == ("in contexts", "")


def test_the_indexer_follows_beams_crops_and_copies(client, twins):
    eager, ours = twins
    beams = {"input_ids": IDS[:2], "num_beams": 3, "max_new_tokens": 5, "do_sample": False}
    with ringfold.transformers.ContextCache(client) as cache:
        assert torch.equal(ours.generate(**beams, cache=cache), eager.generate(**beams))
    with ringfold.transformers.ContextCache(client) as cache, torch.no_grad():
        ours(IDS, cache=cache)
        cache.crop(-6)
        with copy.deepcopy(cache) as twin:
            got = ours(IDS[:, -6:], cache=twin).logits
        torch.testing.assert_close(got, eager(IDS).logits[:, -6:], atol=1e-4, rtol=0)
