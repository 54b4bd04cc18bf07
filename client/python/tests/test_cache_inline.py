"""ContextCache under models that write their attention out, and the reading of their masks."""

import pytest
import torch
from test_context_cache import assert_generates_the_same, in_turns
from test_transformers import assert_close
from tiny_models import IDS, PADDING, RIGHT, small_twins

import ringfold
from ringfold import _cache_dense
from ringfold._cache_inline import Traced
from ringfold._cache_plans import NotServedError

pytestmark = pytest.mark.filterwarnings("error:.*ContextCache keeps")
NAMES = ["bloom", "mpt", "xglm", "rembert"]


@pytest.fixture
def cache(client):
    ringfold.transformers.register(client)
    with torch.no_grad(), ringfold.transformers.ContextCache(client, page_tokens=4) as made:
        yield made


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("how", [{}, {"num_beams": 3}, {"prefill_chunk_size": 7}], ids=str)
def test_generate(client, cache, name, how):
    models, mask = list(small_twins(name)), PADDING["left"]
    assert_generates_the_same(models, cache, attention_mask=mask, use_cache=True, **how)
    lengths = {info.length for info in client.contexts()}
    assert lengths == {int(row.sum()) + 7 for row in mask}


@pytest.mark.parametrize("name", ["bloom", "mpt"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_slopes_are_read_from_a_long_bias_that_was_rounded(engine, name, dtype):
    ringfold.transformers.register(engine)
    (eager, ours), ids = small_twins(name), IDS[:1].repeat(1, 40)
    with ringfold.transformers.ContextCache(engine) as own:
        got = in_turns(ours.to(dtype), ids, torch.ones_like(ids), [758, 1, 1], own)
    want = eager(ids).logits[0]
    assert (got - want).norm() < 1.5 * (eager.to(dtype)(ids).logits[0] - want).norm()


def test_padding_between_turns(cache):
    (eager, ours), mask = small_twins("xglm"), torch.cat([RIGHT[:, :14], PADDING["none"][:, :5]], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    want = eager(IDS, attention_mask=mask, position_ids=positions).logits[mask.bool()]
    assert_close(in_turns(ours, IDS, mask, [14, 3, 1, 1], cache), want)


def test_alibi_with_padding_after_a_token(cache):
    models = list(small_twins("bloom"))
    with pytest.warns(UserWarning, match="has ALiBi, and padding after a token"):
        assert_generates_the_same(models, cache, attention_mask=RIGHT)
    cache.reset()
    with pytest.raises(ringfold.UnsupportedError, match=r"ALiBi.*earlier tokens are in contexts"):
        in_turns(models[1], IDS, RIGHT, [3, 16], cache)


UNKNOWN = {
    "a cap": lambda s: (s.tanh()).softmax(-1),
    "in place": lambda s: s.mul_(2).softmax(-1),
    "another axis": lambda s: s.softmax(-2),
    "a scale after a bias": lambda s: ((s + torch.arange(5.0)) * 2).softmax(-1),
    "a scale for each head": lambda s: (s * torch.arange(3.0)[:, None, None]).softmax(-1),
    "a floor": lambda s: torch.max(s, torch.tensor(0.0)).softmax(-1),
    "a finite fill": lambda s: s.masked_fill(torch.eye(5).bool(), -3.0).softmax(-1),
    "a mask with holes": lambda s: s.masked_fill(torch.eye(5).bool(), -torch.inf).softmax(-1),
    "a bias that is not ALiBi": lambda s: (s + torch.arange(5.0) ** 2).softmax(-1),
    "other rows": lambda s: s.view(3, 2, 5, 5).softmax(-1).view(2, 3, 5, 5),
    "an input changed later": lambda s: ((s + (b := torch.ones(5).cumsum(0))), b.mul_(2))[0].tanh(),
    "scores changed later": lambda s: (s.softmax(-1), s.mul_(2))[0],
    "no softmax": lambda s: s,
    "dropout": lambda s: torch.nn.functional.dropout(s.softmax(-1), 1.0),
}


@pytest.mark.parametrize("weigh", UNKNOWN.values(), ids=UNKNOWN)
def test_any_other_operation_is_done_in_the_process(cache, weigh):
    cache._bind(list(small_twins("bloom"))[1])
    q, k, v = torch.randn(3, 2, 3, 5, 8)
    keys, values = cache.update(k, v, 0)
    assert isinstance(keys, Traced)
    with pytest.warns(UserWarning, match="ContextCache keeps"):
        got = weigh(q @ keys.transpose(2, 3)) @ values
    assert torch.equal(got, weigh(q @ k.mT) @ v)
    assert torch.equal(cache.layers[0].keys, k)


def test_a_large_offset_does_not_pass_any_bias_for_a_rounded_one():
    bias = 1000 + torch.tensor([[[[0, 8, 0, 8, 0]]]], dtype=torch.bfloat16)
    with pytest.raises(NotServedError, match="position bias"):
        _cache_dense.slopes([bias], _cache_dense.visibility([], (1, 1, 1, 5)), (1, 1, 1, 5))


@pytest.mark.parametrize("seed", range(40))
def test_masks_and_slopes_are_read_or_refused(seed):
    torch.manual_seed(seed)
    queries, is_causal = [1, 2, 7][seed % 3], seed % 2 == 0
    real, shape = torch.rand(2, 12) < 0.7, (2, 3, queries, 12)
    real[:, -queries:] = real[:, 2:4] = True
    shown = real[:, None, None].repeat(1, 1, queries, 1)
    shown = shown.tril(12 - queries) if is_causal else shown
    seen = _cache_dense.visibility([~shown], shape)
    assert (seen.causal, seen.padding.tolist()) == (is_causal or queries == 1, real.tolist())
    if queries > 1:
        shown[1, 0, 0, 2] = False
        with pytest.raises(NotServedError, match="more than padding"):
            _cache_dense.visibility([~shown], shape)

    slopes, seen = torch.rand(3), seen._replace(causal=True)
    bias = (slopes[:, None] * (real.cumsum(1)[:, None] - seed)).where(real[:, None], 9)[:, :, None]
    torch.testing.assert_close(_cache_dense.slopes([bias], seen, shape), slopes.expand(2, 3))
    bias[1, 2, 0, 3] += 1e-3
    with pytest.raises(NotServedError, match="position bias"):
        _cache_dense.slopes([bias], seen, shape)
