"""The backward pass and dropout, against PyTorch's autograd in float64."""

import asyncio
import math
import random
from functools import partial

import exact
import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

import ringfold
from ringfold.torch import flash_attn_func, flash_attn_varlen_func, scaled_dot_product_attention
from tests.support import reference
from tests.support.service import STRATEGIES

DTYPES = torch.float32, torch.bfloat16, torch.float16
X = torch.ones(2, 4, 6, 8)


@pytest.fixture(autouse=True)
def registered(client):
    torch.manual_seed(0)
    ringfold.torch.register(client)
    ringfold.transformers.register(client)
    yield
    ringfold.torch.register(None)


def plain(q, k, v, sinks=None, **options):
    return exact.attention(q, k, v, sinks=sinks, **options)[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", ["none", "causal", "bool", "bias"])
@pytest.mark.parametrize(
    ("leading", "enable_gqa"),
    [([(2, 4)] * 3, False), ([(2, 3), (1, 3), (3,)], False), ([(2, 6), (2, 2), (2, 3)], True)],
)
def test_sdpa_grid(dtype, mask, leading, enable_gqa):
    for queries, keys in (1, 9), (40, 40), (7, 23), (23, 7):
        tails = (queries, 16), (keys, 16), (keys, 19)
        inputs = [torch.randn(*a, *b).to(dtype) for a, b in zip(leading, tails, strict=True)]
        visible, bias = torch.rand(queries, keys) < 0.7, torch.randn(queries, keys).double()
        given = {"bool": visible, "bias": bias.float()}.get(mask)
        double = given.double() if mask == "bias" else given
        keywords = {"is_causal": mask == "causal", "enable_gqa": enable_gqa}
        with sdpa_kernel(SDPBackend.MATH):
            exact.assert_same_gradients(
                partial(scaled_dot_product_attention, attn_mask=given, **keywords),
                partial(
                    torch.nn.functional.scaled_dot_product_attention, attn_mask=double, **keywords
                ),
                *inputs,
            )


@pytest.mark.parametrize("seed", range(56))
def test_every_option_and_strategy(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, (queries, keys) = rng.choice(DTYPES), rng.choice([(33, 33), (5, 70), (50, 11)])
    shapes = (2, queries, 6, 24), (2, keys, 2, 24), (2, keys, 2, 7)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes] + [torch.randn(6)] * (seed % 2)
    options = {
        "causal": rng.random() < 0.5,
        "window": rng.choice([(-1, -1), (6, 0), (2, 9)]),
        "softcap": rng.choice([0, 1.5]),
    }
    slopes, dropout = rng.choice([None, torch.rand(6) / 4]), rng.choice([0, 0.3])
    options |= {"alibi_slopes": slopes, "dropout": dropout, "seed": seed}
    others = {"strategy": STRATEGIES[seed % 7], "path": rng.choice(["routed", "direct", "shared"])}

    def ours(q, k, v, sinks=None):
        return ringfold.torch.attention(q, k, v, sinks=sinks, **options, **others)[0]

    exact.assert_same_gradients(ours, partial(plain, **options), *inputs)


def test_flash_functions():
    inputs = torch.randn(1, 30, 4, 16), *torch.randn(2, 1, 30, 2, 16)
    theirs = partial(plain, causal=True, window=(7, 0), softcap=2)
    keywords = {"causal": True, "window_size": (7, 0), "softcap": 2}
    exact.assert_same_gradients(partial(flash_attn_func, **keywords), theirs, *inputs)

    def packed(*qkv):
        cuts = torch.tensor([0, 11, 11, 30])
        return flash_attn_varlen_func(*(x[0] for x in qkv), cuts, cuts, 19, 19, **keywords)[None]

    def apart(*qkv):
        return torch.cat(list(map(theirs, *(x.split([11, 19], 1) for x in qkv))), 1)

    exact.assert_same_gradients(packed, apart, *inputs)


def test_without_a_seed_each_call_draws_and_reports_its_own(server):
    q, eye = np.zeros((1, 40, 1, 40), np.float32), np.eye(40, dtype=np.float32)[None, :, None]
    with ringfold.Client(server.address) as client:
        results = [client.attention(q, q, eye, dropout=0.5, seed=x) for x in (None, None, 0)]
        seeds = [result.summary.seed for result in results]
        assert len(set(seeds)) == 3
        assert seeds[2] == 0
        for result, seed in zip(results, seeds, strict=True):
            kept = reference.kept_by_dropout((1, 1, 40, 40), 0.5, seed)
            np.testing.assert_array_equal(result.out[0, :, 0] > 0, kept[0, 0])
        with pytest.raises(ringfold.InvalidArgumentError, match="dropout and no seed"):
            client.backward(q, q, eye, *results[0], eye, dropout=0.5)


@pytest.mark.parametrize("workers", range(1, 6))
def test_a_seed_drops_the_same_weights_everywhere(servers, workers):
    """With a column of v for each key, out shows the weights, and dv does with such a dout."""
    q, eye = np.zeros((2, 70, 3, 70), np.float32), np.eye(70, dtype=np.float32)
    eye = np.broadcast_to(eye[:, None], q.shape)
    options = {"dropout": 0.25, "seed": 2**64 - 5}
    kept = reference.kept_by_dropout((2, 3, 70, 70), *options.values())
    assert abs(kept.mean() - 0.75) < 0.01
    weights = kept / (70 * 0.75)
    with ringfold.Client(servers(workers).address, timeout=120) as client:
        for strategy in STRATEGIES:
            out, lse = client.attention(q, q, eye, **options, strategy=strategy)
            np.testing.assert_allclose(out.transpose(0, 2, 1, 3), weights, rtol=1e-5)
            np.testing.assert_allclose(lse, math.log(70), rtol=1e-6)
            dv = client.backward(q, q, eye, out, lse, eye, **options, strategy=strategy).dv
            np.testing.assert_allclose(dv.transpose(0, 2, 3, 1), weights, rtol=1e-5)


CUTS = torch.tensor([0, 20])


@pytest.mark.parametrize(
    "function",
    [
        lambda *qkv: scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in qkv), dropout_p=0.4
        ).transpose(1, 2),
        lambda *qkv: flash_attn_func(*qkv, 0.4),
        lambda *qkv: flash_attn_varlen_func(*(x[0] for x in qkv), CUTS, CUTS, 20, 20, 0.4)[None],
    ],
)
def test_the_drop_ins_dropout_follows_pytorchs_generator(client, function):
    inputs = torch.randn(3, 1, 20, 2, 8)
    torch.manual_seed(1)
    assert not torch.equal(function(*inputs), function(*inputs))
    theirs = partial(plain, dropout=0.4, seed=client.calls[0]["seed"])
    torch.manual_seed(1)
    exact.assert_same_gradients(function, theirs, *inputs)


def test_the_clients(client, server, qkv):
    options = {"causal": True, "sinks": np.arange(4.0), "strategy": "zigzag"}
    out, lse = client.attention(*qkv, **options)
    gradients = client.backward(*qkv, out, lse, qkv[0], **options)
    doubles = [torch.tensor(x).double().requires_grad_() for x in (*qkv, options["sinks"])]
    want = torch.autograd.grad(plain(*doubles, causal=True), doubles, doubles[0].detach())
    for got, wanted in zip((*gradients, gradients.dsinks), want, strict=True):
        np.testing.assert_allclose(got, wanted, atol=reference.FLOAT32_ERROR * wanted.abs().max())
    assert gradients.summary.strategy == "zigzag"

    async def twin():
        async with ringfold.AsyncClient(server.address) as client:
            return await client.backward(*qkv, out, lse, qkv[0], **options)

    np.testing.assert_array_equal(asyncio.run(twin()).dk, gradients.dk, strict=True)
    assert client.backward(*qkv, out, lse, out).dsinks is None
    with pytest.raises(ringfold.InvalidArgumentError, match="dout"):
        client.backward(*qkv, out, lse, out[:, 1:])
    for seed in -1, 2**64, 0.5:
        with pytest.raises(ringfold.InvalidArgumentError, match="seed is"):
            client.attention(*qkv, dropout=0.1, seed=seed)


def test_slopes_have_no_gradient():
    out, _ = ringfold.torch.attention(X, X, X, alibi_slopes=torch.zeros(6, requires_grad=True))
    with pytest.raises(ringfold.UnsupportedError, match="alibi_slopes requires grad"):
        out.sum().backward()


def test_a_second_derivative_is_not_lost_silently():
    q = X.clone().requires_grad_()
    (dq,) = torch.autograd.grad(flash_attn_func(q, X, X).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        dq.sum().backward()


def losses(name, implementation, steps, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
    config = AutoConfig.for_model(name, **sizes, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    ids, mask = (
        torch.randint(1, 64, (4, 48)),
        torch.arange(48) < torch.tensor([[48], [48], [30], [9]]),
    )
    curve = []
    for _ in range(steps):
        loss = model(ids, attention_mask=mask, labels=ids.where(mask, -100)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


@pytest.mark.parametrize(
    ("name", "other", "settings"),
    [
        ("llama", "sdpa", {}),
        (
            "gpt_oss",
            "eager",
            {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
        ),
    ],
)
def test_training_follows_pytorchs_loss_curve(client, name, other, settings):
    want, got = (losses(name, x, 20, **settings) for x in (other, "ringfold"))
    assert len(client.calls) == 2 * 20
    assert want[-1] < 0.6 * want[0]
    np.testing.assert_allclose(got, want, rtol=1e-4)


def test_a_models_attention_dropout(client):
    assert losses("llama", "ringfold", 2, attention_dropout=0.5) != losses("llama", "ringfold", 2)
    assert [call.get("dropout") for call in client.calls] == [0.5] * 4 + [None] * 4
    assert len({call["seed"] for call in client.calls[:4]}) == 4
