"""The drop-ins, against PyTorch's own function and the float64 reference."""

import inspect
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import ringfold
from ringfold.torch import flash_attn_func, flash_attn_varlen_func, scaled_dot_product_attention
from tests.support import reference

original = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def registered(client):
    torch.manual_seed(0)
    ringfold.torch.register(client)
    yield
    ringfold.torch.register(None)


def assert_agrees(q, k, v, attn_mask=None, **keywords):
    """With PyTorch in float64, to the error of float32 sums and one rounding."""
    out = scaled_dot_product_attention(q, k, v, attn_mask, **keywords)
    if type(attn_mask) is torch.Tensor and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        want, mass = (
            original(q.double(), k.double(), x.double(), attn_mask, **keywords)
            for x in (v, v.abs())
        )
    assert (out.shape, out.dtype) == (want.shape, q.dtype)
    kind = torch.finfo(q.dtype)
    allowed = reference.FLOAT32_ERROR * mass + kind.eps / 2 * (want.abs() + 2 * kind.tiny)
    assert ((out.double() - want).abs() <= allowed).all()


# The axes before tokens of query, key and value, and enable_gqa.
LEADING = [
    ((), (), (), False),
    ((3,), (3,), (3,), False),
    ((2, 4), (2, 4), (2, 4), False),
    ((2, 4), (2, 1), (2, 1), False),
    ((2, 1), (1, 3), (2, 3), False),
    ((2, 4), (4,), (), False),
    ((2, 3, 2), (2, 1, 2), (3, 2), False),
    ((2, 6), (2, 2), (2, 2), True),
    ((6,), (2,), (3,), True),
    ((2, 2, 4), (1, 2, 2), (2, 2, 1), True),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mask", ["none", "causal", "bool", "bias"])
def test_sdpa_grid(dtype, mask):
    rng = random.Random(f"{dtype} {mask}")
    lengths = [(1, 9), (17, 17), (7, 23), (23, 7)]
    for (*leading, enable_gqa), (queries, keys) in itertools.product(LEADING, lengths):
        dim, value_dim = rng.choice([(8, 8), (5, 19), (64, 64)])
        tails = (queries, dim), (keys, dim), (keys, value_dim)
        q, k, v = (torch.randn(*a, *b).to(dtype) for a, b in zip(leading, tails, strict=True))
        keywords = {"scale": rng.choice([None, 0.3, 0.0]), "enable_gqa": enable_gqa}
        if mask in ("bool", "bias"):
            scores = leading[0] if enable_gqa else torch.broadcast_shapes(*leading[:2])
            shape = [rng.choice([n, n, 1]) for n in (*scores, queries, keys)]
            visible = torch.rand(shape[rng.randint(0, len(scores)) :]) < 0.7
            bias = torch.randn(visible.shape).to(rng.choice([dtype, torch.float32]))
            keywords["attn_mask"] = visible if mask == "bool" else bias.where(visible, -math.inf)
        assert_agrees(q, k, v, is_causal=mask == "causal", **keywords)


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_sdpa_causal_bias(client, bias):
    assert_agrees(torch.randn(2, 3, 5, 8), *torch.randn(2, 2, 3, 11, 8), bias(5, 11))
    assert "attn_mask" not in client.calls[0]


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_sdpa_empty(batch, queries, keys):
    q, k = torch.randn(batch, 2, queries, 8), torch.randn(batch, 2, keys, 8)
    assert torch.equal(scaled_dot_product_attention(q, k, k), original(q, k, k))


def test_sdpa_sends_nothing_twice(client):
    mask = (torch.rand(2, 1, 1, 9) < 0.7).expand(2, 6, 5, 9)
    assert_agrees(torch.randn(2, 6, 5, 8), *torch.randn(2, 2, 2, 9, 8), mask, enable_gqa=True)
    (call,) = client.calls
    assert (call["attn_mask"].shape, call["k"].shape) == ((2, 1, 1, 9), (2, 2, 9, 8))


@pytest.mark.parametrize("low", [torch.finfo().min, -1e9])
def test_sdpa_adds_a_finite_mask_as_pytorch_does(low):
    inputs = [torch.randn(1, 2, 50, 8, requires_grad=True) for _ in "qkv"]
    mask, dout = low * torch.ones(50, 50).triu(-1), torch.randn(1, 2, 50, 8)
    out = scaled_dot_product_attention(*inputs, mask)
    with sdpa_kernel(SDPBackend.MATH):
        wanted = original(*inputs, mask)
    torch.testing.assert_close(out[:, :, 0], inputs[2].mean(2))
    torch.testing.assert_close(out, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, dout) for x in (out, wanted)))


def test_nan_in_a_mask_makes_its_row_nan():
    q, keep = torch.randn(1, 1, 4, 8), torch.ones(4, 4).tril()
    assert scaled_dot_product_attention(q, q, q, (1 - keep) * -math.inf).isnan().all()


def test_sdpa_under_autocast():
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = scaled_dot_product_attention(q, k, v.bfloat16())
        assert out.dtype == original(q, k, v.bfloat16()).dtype
    assert torch.equal(out, scaled_dot_product_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_sdpa_under_compile():
    def block(q):
        return scaled_dot_product_attention(q + 1, q, q, is_causal=True) * 2

    q = torch.randn(1, 2, 9, 8)
    assert torch.equal(torch.compile(block, backend="eager")(q), block(q))


def test_sdpa_has_pytorchs_signature():
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    *ours, _ = inspect.signature(scaled_dot_product_attention).parameters.values()
    assert [(x.name, x.default, x.kind == x.KEYWORD_ONLY) for x in ours] == [
        (
            x.name,
            x.default_value if x.has_default_value() else inspect.Parameter.empty,
            x.kwarg_only,
        )
        for x in theirs
    ]


def check_flash(result, tensors, options):
    out, lse, probabilities = result
    assert probabilities.numel() == 0
    assert not lse.isneginf().any()
    arrays = {name: x.numpy() for name, x in tensors.items() if x is not None}
    got = {"out": out.numpy(), "lse": np.where(lse.isposinf(), -np.inf, lse.numpy())}
    reference.attend(arrays, options).check(*reference.by_row(got))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [(-1, -1), (4, 0), (2, 3), (-7, 1)])
@pytest.mark.parametrize(("scale", "softcap", "slopes"), [(None, 0.0, None), (0.4, 2.0, (2, 4))])
def test_flash_grid(causal, window, scale, softcap, slopes):
    options = reference.Options(causal, window, "bottom-right", scale, softcap)
    slopes = slopes and torch.rand(slopes)
    # By position, in FlashAttention's order.
    rest = 0.0, scale, causal, window, softcap, slopes, True, True
    for queries, keys in (13, 13), (5, 19), (19, 5):
        q, (k, v) = torch.randn(2, queries, 4, 16).half(), torch.randn(2, 2, keys, 2, 16).half()
        result = flash_attn_func(q, k, v, *rest)
        check_flash(result, {"q": q, "k": k, "v": v, "alibi_slopes": slopes}, options)

        packed = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1)}
        packed["cu_seqlens_q"] = torch.tensor([0, 3, 2 * queries], dtype=torch.int32)
        packed["cu_seqlens_k"] = torch.tensor([0, 7, 2 * keys], dtype=torch.int32)
        result = flash_attn_varlen_func(*packed.values(), 2 * queries - 3, 64, *rest, None)
        check_flash(result, {**packed, "alibi_slopes": slopes}, options)


def test_flash_returns_out_alone():
    q = torch.randn(1, 9, 2, 8)
    want = original(*[q.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(flash_attn_func(q, q, q, causal=True), want)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("cuts_q", "cuts_k"),
    [
        ([0, 5, 13], [0, 5, 13]),
        ([0, 5, 16], [0, 7, 9]),
        ([0, 2, 3], [0, 7, 16]),
        ([0, 5, 13], [0, 0, 0]),
        ([0, 0], [0, 0]),
        ([0], [0]),
    ],
    ids=str,
)
def test_flash_takes_tokens_after_the_last_boundary_as_padding(cuts_q, cuts_k, causal):
    def run(q, k, v, dout):
        inputs = [x.clone().requires_grad_() for x in (q, k, v)]
        cuts = torch.tensor(cuts_q), torch.tensor(cuts_k)
        out, lse, _ = flash_attn_varlen_func(
            *inputs, *cuts, 16, 16, causal=causal, return_attn_probs=True
        )
        return out, *torch.autograd.grad(out, inputs, dout), lse.T

    queries, keys = cuts_q[-1], cuts_k[-1]
    real = [torch.randn(tokens, 2, 8) for tokens in (queries, keys, keys, queries)]
    padded = [torch.cat([x, torch.full((16 - len(x), 2, 8), math.nan)]) for x in real]
    for got, want, tail in zip(run(*padded), run(*real), [0, 0, 0, 0, math.inf], strict=True):
        assert len(got) == 16
        assert torch.equal(got[: len(want)], want)
        assert (got[len(want) :] == tail).all()


X, CUTS = torch.ones(2, 4, 6, 8), torch.tensor([0, 1, 4])
PACKED = X[0], X[0], X[0], CUTS, CUTS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash_attn_func(X, X, X, 0.1, return_attn_probs=True), "with dropout_p"),
        (lambda: flash_attn_varlen_func(*PACKED, 3, 3, block_table=CUTS), "block_table"),
        (
            lambda: scaled_dot_product_attention(
                torch.nested.as_nested_tensor([X[0]], layout=torch.jagged), X, X
            ),
            "query is nested",
        ),
    ],
)
def test_unsupported_arguments(call, message):
    with pytest.raises(ringfold.UnsupportedError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scaled_dot_product_attention(X, X[:, :2], X[:, :2]), "unless enable_gqa"),
        (lambda: scaled_dot_product_attention(X, X[:, :3], X, enable_gqa=True), "divide the 4"),
        (lambda: scaled_dot_product_attention(X, X, X, X > 0), "broadcast to .2, 4, 6, 6"),
        (lambda: scaled_dot_product_attention(X, X, X, X[..., :6].int()), "attn_mask.*int32"),
        (lambda: scaled_dot_product_attention(X, X, X, X[..., :6], is_causal=True), "both set"),
        (lambda: scaled_dot_product_attention(X, X, X, causal_lower_right(5, 6)), "lengths other"),
        (lambda: scaled_dot_product_attention(X, X, X.half()), "the same type"),
        (lambda: scaled_dot_product_attention(*[X.double()] * 3), "float64"),
        (lambda: scaled_dot_product_attention(X.numpy(), X, X), "query.*a torch.Tensor"),
        (lambda: scaled_dot_product_attention(X, X, X, dropout_p=1.5), "dropout is 1.5"),
        (lambda: flash_attn_func(*PACKED[:3]), "expected .batch, tokens"),
        (lambda: flash_attn_func(X, X, X, window_size=3), "window_size is 3"),
        (lambda: flash_attn_varlen_func(X, X, X, CUTS, CUTS, 3, 3), "expected .tokens"),
        (lambda: flash_attn_varlen_func(*PACKED, 3, 2), "max_seqlen_k is 2.*longest, 3"),
        (lambda: flash_attn_varlen_func(*PACKED[:3], CUTS * 2, CUTS, 6, 6), "cu_seqlens_q"),
        (lambda: flash_attn_varlen_func(*PACKED[:3], -CUTS, CUTS, 6, 6), "cu_seqlens_q"),
        (lambda: flash_attn_varlen_func(X[0], X[0], X[0, :3], CUTS, CUTS // 2, 3, 3), "v has"),
        (lambda: flash_attn_func(X, X, X, client="host:1"), "expected a ringfold.Client"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises(ringfold.InvalidArgumentError, match=message):
        call()


def test_the_choice_of_client(client):
    ringfold.torch.register(None)
    with pytest.raises(ringfold.InvalidArgumentError, match="there is no client"):
        flash_attn_func(X, X, X)
    assert torch.equal(flash_attn_func(X, X, X, client=client), X)
