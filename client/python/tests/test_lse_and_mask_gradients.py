"""The gradients through lse and of a mask, against PyTorch's autograd in float64."""

import itertools
import math
import random
from functools import partial

import exact
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import ringfold
import ringfold.torch as rt
from ringfold import _mask_gradient


@pytest.fixture(params=["client", "engine"])
def attender(request):
    torch.manual_seed(0)
    return request.getfixturevalue(request.param)


def random_rules(rng, batch, heads, queries, keys):
    rules = {
        "causal": True,
        "window": rng.choice([(6, -1), (2, 3)]),
        "softcap": 1.5,
        "scale": rng.choice([0.0, -0.4, 0.3]),
        "alibi_slopes": torch.rand(rng.choice([(heads,), (batch, heads)])) / 4,
        "kv_valid_length": torch.randint(keys + 1, (batch,)),
        "key_mask": torch.rand(batch, keys) < 0.8,
        "dropout": 0.3,
    }
    if queries == keys:
        rules["position_ids"] = torch.arange(keys) % torch.randint(
            3, 9, (rng.choice([1, batch]), 1)
        )
    rules = {name: x for name, x in rules.items() if rng.random() < 0.4}
    if rng.random() < 0.3:
        rules["key_indices"] = torch.rand(batch, queries, keys + 1).argsort()[..., :5] - 1
    if rng.random() < 0.3:
        shape = rng.choice([1, batch]), rng.choice([1, heads]), -(-queries // 2), -(-keys // 4)
        rules |= {"block_size": (2, 4), "block_mask": torch.rand(shape) < 0.8}
        if rng.random() < 0.5:
            rules["block_mask"] = torch.randint(5, shape)
            rules["block_patterns"] = torch.rand(3, 2, 4) < 0.7
    diagonals = ["bottom-right", "top-left", -2, *["valid-end"] * 2 * ("kv_valid_length" in rules)]
    return rules | {"diagonal": rng.choice(diagonals), "seed": rng.getrandbits(64)}


@pytest.mark.parametrize("seed", range(48))
def test_every_rule_and_shape_of_mask(attender, monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(_mask_gradient, "BLOCK", rng.choice([1, 300, 2**20]))
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    queries, keys = rng.choice([(13, 13), (13, 13), (5, 21), (17, 6)])
    rules = random_rules(rng, 2, 6, queries, keys)
    shape = [n if seed >> i & 1 else 1 for i, n in enumerate((2, 6, queries, keys))]
    shape = list(itertools.dropwhile(lambda n: n == 1, shape[:3])) + shape[3:]
    mask = torch.randn(shape).where(torch.rand(shape) < 0.9, -math.inf)
    inputs = [torch.randn(2, *x).to(dtype) for x in [(queries, 6, 8), (keys, 3, 8), (keys, 3, 5)]]
    inputs += [mask.to(rng.choice([dtype, torch.float32])), *[torch.randn(6)] * rng.randrange(2)]
    wanted = [slice(0, 1), slice(1, 2), slice(0, 2)][seed // 16]  # Of (out, lse).
    is_packed, is_swapped = rng.random() < 0.4, rng.random() < 0.4

    def ours(q, k, v, attn_mask, sinks=None):
        options = rules | {"attn_mask": attn_mask, "sinks": sinks, "client": attender}
        if is_packed:
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            options["cu_seqlens_q"], options["cu_seqlens_k"] = (
                [0, n, 2 * n] for n in (queries, keys)
            )
            for name in options.keys() & {"key_mask", "position_ids"}:
                options[name] = options[name].expand(2, -1).flatten()
            if "key_indices" in options:
                options["key_indices"] = options["key_indices"].flatten(0, 1)
        if is_swapped:
            qkv = (x.transpose(-2, -3) for x in (q, k, v))
            out, lse = rt.attention(*qkv, **options, layout="bhsd", lse_layout="bsh")
            out, lse = out.transpose(-2, -3), lse.mT
        else:
            out, lse = rt.attention(q, k, v, **options)
        if is_packed:
            out, lse = out.unflatten(0, (2, -1)), lse.unflatten(1, (2, -1)).transpose(0, 1)
        return (out, lse)[wanted]

    exact.assert_same_gradients(ours, lambda *x: exact.attention(*x, **rules)[wanted], *inputs)


@pytest.mark.parametrize("lse_layout", ["bhs", "bsh", "padded"])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("base", ["e", 2])
def test_every_form_of_lse(attender, lse_layout, layout, base):
    cuts_q, cuts_k = torch.tensor([0, 5, 5, 7, 11]), torch.tensor([0, 3, 4, 4, 12])
    options = {"cu_seqlens_q": cuts_q, "cu_seqlens_k": cuts_k, "causal": True, "layout": layout}
    options |= {"lse_layout": lse_layout, "lse_base": base, "client": attender}

    def swap(x):
        return x.transpose(0, 1) if layout == "bhsd" else x

    def theirs(*qkv):
        out, lse = exact.packed(*qkv, cuts_q, cuts_k, causal=True)
        rows = lse.T / math.log(2 if base == 2 else math.e)
        padded = torch.nn.utils.rnn.pad_sequence(rows.split([5, 0, 2, 4]), True, -math.inf).mT
        return swap(out), {"bhs": rows.T, "bsh": rows, "padded": padded}[lse_layout]

    inputs = torch.randn(11, 4, 8), *torch.randn(2, 12, 2, 8)
    exact.assert_same_gradients(lambda *x: rt.attention(*map(swap, x), **options), theirs, *inputs)


@pytest.mark.parametrize("value_dim", [575, 576])
def test_lse_with_the_widest_values(attender, value_dim):
    inputs = *torch.randn(2, 1, 5, 2, 8), torch.randn(1, 5, 2, value_dim), torch.randn(2)
    exact.assert_same_gradients(
        lambda *x: rt.attention(*x[:3], sinks=x[3], client=attender),
        lambda *x: exact.attention(*x[:3], sinks=x[3]),
        *inputs,
    )


def test_a_merge_in_pytorch_has_the_gradients_of_the_whole(attender):
    """The second part has rows that see no key."""

    def merged(q, k, v):
        options = {"causal": True, "out_dtype": "float32", "lse_layout": "bsh", "client": attender}
        (first, a), (second, b) = (
            rt.attention(q, k[:, part], v[:, part], diagonal=-part.start, **options)
            for part in (slice(0, 6), slice(6, 15))
        )
        return torch.lerp(first, second, torch.sigmoid(b - a)[..., None])

    inputs = torch.randn(3, 2, 15, 2, 8).bfloat16()
    exact.assert_same_gradients(merged, lambda *x: exact.attention(*x, causal=True)[0], *inputs)


def test_nan_stays_out_of_the_gradients(attender):
    """It is in hidden keys, and in the gradient of the lse of a row that sees none."""
    q, k, v = torch.randn(3, 1, 6, 2, 8)
    mask, dout, dlse = torch.randn(6, 6), torch.randn(1, 6, 2, 8), torch.randn(1, 2, 6)
    mask[:, 2], mask[:, 3] = -math.inf, torch.finfo().min
    options = {"causal": True, "key_mask": torch.arange(6)[None] > 0, "client": attender}

    def gradients():
        inputs = [x.clone().requires_grad_() for x in (q, k, v, mask)]
        results = rt.attention(*inputs[:3], attn_mask=inputs[3], **options)
        return torch.autograd.grad(results, inputs, [dout, dlse])

    want = gradients()
    k[:, [0, 2, 3]] = v[:, [0, 2, 3]] = dlse[..., 0] = math.nan
    torch.testing.assert_close(gradients(), want)


@pytest.mark.parametrize("low", [torch.finfo().min, -1e9])
def test_rows_that_a_finite_mask_covers_are_as_in_pytorch(attender, low):
    inputs = [*torch.randn(3, 1, 2, 20, 8), torch.randn(20, 20) + low * torch.ones(20, 20).triu(-1)]
    inputs, dout = [x.requires_grad_() for x in inputs], torch.randn(1, 2, 20, 8)
    with sdpa_kernel(SDPBackend.MATH):
        want = torch.nn.functional.scaled_dot_product_attention(*inputs)
    got = rt.scaled_dot_product_attention(*inputs, client=attender)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, dout) for x in (got, want)))


def test_a_large_offset_costs_the_gradient_of_the_mask_no_precision(attender):
    qkv, dout = torch.randn(3, 1, 9, 2, 8), torch.randn(1, 9, 2, 8)
    masks = [(torch.eye(9) + offset).requires_grad_() for offset in (0, -(2.0**20))]
    outs = [rt.attention(*qkv, attn_mask=x, client=attender)[0] for x in masks]
    torch.testing.assert_close(*torch.autograd.grad(outs, masks, [dout, dout]))


@pytest.mark.parametrize("shape", [(7,), (3, 1, 5, 7), (2, 1, 4, 1, 7)])
def test_sdpa_with_a_learned_mask(attender, shape):
    inputs = torch.randn(2, 3, 4, 5, 8), *torch.randn(2, 2, 3, 2, 7, 8), torch.randn(shape)
    with sdpa_kernel(SDPBackend.MATH):
        exact.assert_same_gradients(
            partial(rt.scaled_dot_product_attention, enable_gqa=True, client=attender),
            partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True),
            *inputs,
        )


def test_each_repeat_of_an_expanded_mask_has_its_own_gradient(attender):
    q, view = torch.randn(2, 3, 5, 8), torch.randn(5, 5).expand(2, 3, 5, 5)
    masks = [x.requires_grad_() for x in (view, view.contiguous())]
    loss = sum(rt.scaled_dot_product_attention(q, q, q, x, client=attender).sum() for x in masks)
    assert torch.equal(*torch.autograd.grad(loss, masks))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_inputs(attender, batch, queries, keys):
    exact.assert_same_gradients(
        lambda *x: rt.attention(*x[:3], attn_mask=x[3], client=attender),
        exact.attention,
        torch.randn(batch, queries, 2, 8),
        *torch.randn(2, batch, keys, 2, 8),
        torch.randn(queries, keys),
    )


def test_gradients_that_nobody_asks_for_cost_nothing(client, monkeypatch):
    monkeypatch.delattr(_mask_gradient, "compute")
    values, backward = [], client.backward
    monkeypatch.setattr(
        client, "backward", lambda *x, **y: values.append(x[2]) or backward(*x, **y)
    )
    q = torch.randn(1, 5, 2, 8, requires_grad=True)
    out, lse = rt.attention(q, q, q, attn_mask=torch.randn(5, 5), client=client)
    torch.autograd.grad(out.sum(), q, retain_graph=True)
    torch.autograd.grad(out.sum() + 0 * lse.sum(), q)
    assert [x.data_ptr() for x in values] == [q.data_ptr()] * 2


def test_the_gradient_of_a_mask_is_formed_in_blocks(engine, monkeypatch):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **(keywords or {}))
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(_mask_gradient, "BLOCK", 2**13)
    q, options = (
        torch.randn(1, 256, 4, 4),
        {"attn_mask": torch.randn(256), "dropout": 0.1, "seed": 1},
    )
    with Sizes() as sizes:
        _mask_gradient.compute(engine, (q, q, q), q, None, options)
    assert sizes.largest == 2**13  # Of 2**18 scores.


def test_a_share_has_no_gradient_of_the_mask(client):
    q, mask = torch.randn(1, 5, 2, 8), torch.randn(5, 5, requires_grad=True)
    share = ringfold.Share("learned", 0, 1)
    out, _ = rt.attention(q, q, q, attn_mask=mask, share=share, client=client)
    with pytest.raises(ringfold.UnsupportedError, match="Producer"):
        out.sum().backward()
