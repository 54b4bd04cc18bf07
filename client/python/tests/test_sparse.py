"""Block masks and key indices, in calls and on contexts, and the drop-in for FlexAttention."""

import random
from functools import partial

import exact
import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch.nn.attention import flex_attention as flex

import ringfold
import ringfold.torch as rt
from ringfold import _flex
from tests.support import reference
from tests.support.service import STRATEGIES


@pytest.fixture(params=["client", "engine"])
def attender(request):
    torch.manual_seed(0)
    return request.getfixturevalue(request.param)


def inputs(queries, keys, heads=(4, 2), batch=2):
    return [torch.randn(batch, n, h, 8) for n, h in [(queries, heads[0]), *[(keys, heads[1])] * 2]]


def picks(queries, keys, count, batch=2):
    return torch.rand(batch, queries, keys + 1).argsort()[..., :count] - 1


@pytest.mark.parametrize("path", ["routed", "direct", "shared"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_both_forms_both_ways_on_every_strategy_and_path(client, strategy, path):
    torch.manual_seed(0)
    for rules in [
        {"block_mask": torch.rand(2, 4, 5, 13) < 0.4, "block_size": (17, 7)},
        {"key_indices": picks(70, 90, 11), "causal": True},
    ]:
        ours = partial(rt.attention, client=client, strategy=strategy, path=path, **rules)
        exact.assert_same_gradients(ours, partial(exact.attention, **rules), *inputs(70, 90))


def test_a_new_mask_of_the_same_shape_is_not_served_by_an_old_plan(attender):
    q, k, v = inputs(40, 40)
    for _ in range(3):
        for rules in [
            {"block_mask": torch.rand(5, 5) < 0.5, "block_size": (8, 8)},
            {"key_indices": picks(40, 40, 5)},
        ]:
            want = exact.attention(q.double(), k.double(), v.double(), **rules)
            exact.assert_close(attender.attention(q, k, v, **rules), want)


def test_flops_count_only_what_is_visible(attender):
    q, k, v = inputs(64, 64)
    result = attender.attention(q, k, v, block_mask=torch.eye(4).bool(), block_size=(16, 16))
    assert result.summary.flops == attender.attention(q, k, v).summary.flops / 4
    result = attender.attention(q, k, v, key_indices=torch.tensor([3, -1, 9]).expand(2, 64, 3))
    assert result.summary.flops == attender.attention(q, k, v).summary.flops / 32


MASK, SIZE = torch.ones(2, 2, dtype=torch.bool), (4, 4)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"block_mask": MASK}, "without block_size"),
        ({"block_size": SIZE}, "without block_mask"),
        ({"block_mask": MASK, "block_size": (4, 0)}, "block_size is 4,0"),
        ({"block_mask": MASK, "block_size": 4}, "block_size is 4"),
        ({"block_mask": MASK, "block_size": (3, 4)}, r"broadcasts to \[2,4,3,2\]"),
        ({"block_mask": MASK.float(), "block_size": SIZE}, "the type bool"),
        (
            {"block_mask": 3 * MASK, "block_size": SIZE, "block_patterns": torch.ones(1, 4, 4) > 0},
            "holds 3",
        ),
        ({"key_indices": torch.full((2, 8, 1), 8)}, "holds 8 for query 0 of sequence 0"),
        ({"key_indices": torch.full((2, 8, 1), -2)}, "holds -2"),
        ({"key_indices": torch.full((2, 8, 1), 2**32 + 1)}, "holds 4294967297"),
        ({"key_indices": torch.full((2, 8, 2), 5)}, "holds 5 .* twice"),
        ({"key_indices": torch.zeros(2, 7, 1).long()}, r"shape \[2,8,K\]"),
        ({"key_indices": torch.zeros(2, 8, 1)}, "an integer type"),
    ],
)
def test_mistakes_in_a_call(attender, rules, words):
    with pytest.raises(ringfold.InvalidArgumentError, match=words):
        attender.attention(*inputs(8, 8), **rules)


FORMATS = [{}, {"latent": True, "value_dim": 8}, {"storage": "float8_e4m3"}]


@pytest.mark.parametrize("seed", range(12))
def test_steps_read_the_keys_that_they_pick(attender, seed):
    rng, pick, format = np.random.default_rng(seed), random.Random(seed), FORMATS[seed % 3]
    spec = {"kv_heads": 2, "head_dim": 16, "dtype": "float32", **format}
    contexts = [attender.context(**spec, page_tokens=1 + 3 * seed) for _ in range(2)]
    # Small integers, which 8 bits hold exactly.
    held = [rng.integers(-4, 5, (2, n, 2, 16)).astype(np.float32) / 4 for n in (300, 41)]
    values = [k[..., :8] if "latent" in format else v for k, v in held]
    new = pick.choice([1, 3, 30])
    for context, (k, v) in zip(contexts, held, strict=True):
        context.append(k[:-new], None if "latent" in format else v[:-new])
    k, v = np.concatenate([x[:, -new:] for x in held], 1)
    q = reference.normal(rng, (2 * new, 4, 16), "float32")
    indices = np.stack([rng.permutation(n + 1)[:20] - 1 for n in [300] * new + [41] * new])
    rules = {"causal": True, "window": (pick.choice([-1, 100]), -1)}
    result = attender.step(
        contexts, q, k, None if "latent" in format else v, key_indices=indices, **rules
    )
    tensors = {"q": q, "k": np.concatenate([k for k, _ in held]), "v": np.concatenate(values)}
    tensors |= {"cu_seqlens_q": np.array([0, new, 2 * new]), "key_indices": indices}
    tensors["cu_seqlens_k"] = np.array([0, 300, 341])
    reference.attend(tensors, reference.Options(**rules)).check(result.out, result.lse.T)
    assert result.summary.flops == attender.attention(**tensors, **rules).summary.flops
    for context in contexts:
        context.drop()


def test_a_step_with_wrong_indices_changes_nothing(attender):
    x = np.ones((5, 1, 4), np.float32)
    with attender.context(kv_heads=1, head_dim=4, dtype="float32") as context:
        context.append(x, x)
        for indices, words in [
            ([[6]], "holds 6 for query 0 of sequence 0; expected one of its 6 keys"),
            ([[-2]], "holds -2"),
            ([[2**32]], "holds 4294967296"),
            ([[2, -1, 2]], "holds 2 for query 0 of sequence 0 twice"),
            ([[0], [1]], r"shape \[1,K\]"),
            ([[0.5]], "an integer type"),
        ]:
            with pytest.raises(ringfold.InvalidArgumentError, match=words):
                context.extend(x[:1], x[:1], x[:1], key_indices=indices)
        assert context.length == 5
        assert context.extend(x[:1], x[:1], x[:1], key_indices=[[-1, -1]]).lse.item() == -np.inf


DOCUMENTS = torch.tensor([[0] * 30 + [1] * 9 + [2] * 61, [0] * 77 + [1] * 23])
MASK_MODS = {
    "causal": lambda b, h, i, j: i >= j,
    "documents": lambda b, h, i, j: DOCUMENTS[b][i] == DOCUMENTS[b][j],
    "a window for each head": lambda b, h, i, j: (i - j).abs() <= 5 + 9 * h,
    "rows that see nothing": lambda b, h, i, j: (i % 7 > 0) & (j < 50 + b),
    "whole blocks": lambda b, h, i, j: i // 32 == j // 32,
}


def flex_by_hand(seen, q, k, v):
    qkv = (x.transpose(1, 2).expand(len(q), -1, -1, -1) for x in (q, k, v))
    out, lse = exact.attention(*qkv, torch.where(seen, 0, -torch.inf))
    return out.transpose(1, 2), lse


def by_head(*arguments, **keywords):
    return [x.transpose(1, 2) for x in inputs(*arguments, **keywords)]


@pytest.mark.parametrize("size", [16, (32, 8), 128])
@pytest.mark.parametrize("name", MASK_MODS)
def test_flex_attention_follows_its_mask_into_partial_blocks(attender, name, size):
    shape = 2, 4, 100, 90
    mask = flex.create_block_mask(MASK_MODS[name], *shape, device="cpu", BLOCK_SIZE=size)
    seen = flex.create_mask(MASK_MODS[name], *shape, device="cpu")
    options = {"block_mask": mask, "enable_gqa": True, "return_lse": True, "client": attender}
    ours = partial(rt.flex_attention, **options)
    exact.assert_same_gradients(ours, partial(flex_by_hand, seen), *by_head(100, 90))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gives_what_pytorch_gives(engine):
    q, k, v = by_head(100, 100, heads=(4, 4))
    mask = flex.create_block_mask(MASK_MODS["causal"], 2, None, 100, 100, device="cpu")
    for rows, given in (2, {}), (1, {"block_mask": mask, "scale": 0.2}):
        want = flex.flex_attention(q, k[:rows], v[:rows], **given)
        out, aux = rt.flex_attention(
            q, k[:rows], v[:rows], **given, return_aux=flex.AuxRequest(lse=True), client=engine
        )
        exact.assert_close([out], [want.double()])
        assert (aux.lse.shape, aux.max_scores) == ((2, 4, 100), None)
    compiled = torch.compile(partial(rt.flex_attention, client=engine), backend="aot_eager")
    assert torch.equal(compiled(q, k[:1], v[:1], **given), out)


def test_shared_lists_of_blocks_with_a_mask_mod_that_reads_the_head_and_changes(client):
    offset = torch.tensor(0)

    def mask_mod(b, h, i, j):
        return (i + j + h + offset) % 3 > 0

    mask = flex.create_block_mask(mask_mod, None, None, 64, 64, device="cpu", BLOCK_SIZE=16)
    q, k, v = by_head(64, 64, heads=(4, 4))
    for _ in range(2):
        offset += 1
        seen = flex.create_mask(mask_mod, 2, 4, 64, 64, device="cpu")
        want = flex_by_hand(seen, q.double(), k.double(), v.double())
        exact.assert_close([rt.flex_attention(q, k, v, block_mask=mask, client=client)], want[:1])
    sent = client.calls[-1]
    assert (sent["block_mask"].shape, len(sent["block_patterns"])) == ((1, 4, 4, 4), 3)


def test_a_mask_for_any_lengths_takes_no_memory_by_them():
    unbounded = flex._create_empty_block_mask(*by_head(8, 8)[:2])
    assert _flex._blocks(unbounded, [1, 1, 2**20, 2**20], True)["block_mask"].numel() == 1


def test_flex_attention_refuses_what_it_cannot_honour(engine):
    call = partial(rt.flex_attention, *by_head(8, 8), client=engine, enable_gqa=True)
    mask = partial(flex.create_block_mask, MASK_MODS["causal"], device="cpu")
    for given, error, words in [
        ({"score_mod": lambda s, *_: s + 1}, ringfold.UnsupportedError, "score_mod .* softcap"),
        ({"kernel_options": {"BLOCK_M": 64}}, ringfold.UnsupportedError, "kernel_options"),
        ({"return_aux": flex.AuxRequest(max_scores=True)}, ringfold.UnsupportedError, "max_scores"),
        ({"enable_gqa": False}, ringfold.InvalidArgumentError, "enable_gqa"),
        ({"block_mask": MASK}, ringfold.InvalidArgumentError, "a BlockMask"),
        ({"block_mask": mask(1, 1, 8, 9)}, ringfold.InvalidArgumentError, r"for \(8, 9\)"),
        ({"block_mask": mask(3, 1, 8, 8)}, ringfold.InvalidArgumentError, "batch and heads"),
    ]:
        with pytest.raises(error, match=words):
            call(**given)


def on_a_rank():
    torch.manual_seed(0)
    q, k, v = by_head(100, 100)
    mask = flex.create_block_mask(MASK_MODS["documents"], 2, 1, 100, 100, "cpu", BLOCK_SIZE=16)
    seen = flex.create_mask(MASK_MODS["documents"], 2, 1, 100, 100, device="cpu")
    indices, own = picks(100, 100, 7), slice(50 * dist.get_rank(), 50 * dist.get_rank() + 50)
    shards, doubles = [x[:, :, own] for x in (q, k, v)], [x.double() for x in (q, k, v)]
    with ringfold.Engine(threads=1, group=dist.group.WORLD, order="contiguous") as engine:
        out = rt.flex_attention(*shards, block_mask=mask, enable_gqa=True, client=engine)
        exact.assert_close([out], [flex_by_hand(seen, *doubles)[0][:, :, own]])
        out, _ = engine.attention(*(x.transpose(1, 2) for x in shards), key_indices=indices)
        want, _ = exact.attention(*(x.transpose(1, 2) for x in doubles), key_indices=indices)
        exact.assert_close([out], [want[:, own]])


def test_each_rank_has_its_own_tokens_and_the_whole_mask():
    run_ranks(2, on_a_rank)
