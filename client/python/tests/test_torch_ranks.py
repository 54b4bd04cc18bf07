"""The operators and the drop-ins on several ranks, against the whole in float64."""

import itertools

import exact
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch.utils.checkpoint import checkpoint

import ringfold
import ringfold.torch as rt
from ringfold import _groups, _handles, _mask_gradient
from tests.support import reference


def ring_tokens(cuts, order, group=None):
    """The tokens of this rank, as ring-flash-attn's own tests cut them."""
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    count, own = (2 * world, [rank, -1 - rank]) if order == "zigzag" else (world, [rank])
    sequences = [torch.arange(*x).view(count, -1) for x in itertools.pairwise(cuts) if x[0] < x[1]]
    return torch.cat([x[own].flatten() for x in sequences])


def check_ring(function, order, form, cuts, group=None, **keywords):
    """Packed input with `cuts`, and otherwise a batch."""
    torch.manual_seed(0)
    whole = torch.randn(*[2] * (cuts is None), 24, 3, 2, 8).double().requires_grad_()
    rules = {"scale": 0.2, "causal": True, "window": (9, 0), "alibi_slopes": torch.rand(2)}
    qkv, rest = whole.unbind(-3), [0.0, 0.2, True, (9, 0), rules["alibi_slopes"], False, True]
    if cuts is None:
        want = exact.attention(*qkv, **rules)
    else:
        want = exact.packed(*qkv, torch.tensor(cuts), torch.tensor(cuts), **rules)
        local = torch.tensor(cuts, dtype=torch.int32) // dist.get_world_size(group)
        rest = [local, int(local.diff().max()), *rest]
    weights = [torch.randn_like(x) for x in want]
    (gradient,) = torch.autograd.grad(want, whole, weights)

    tokens = ring_tokens(cuts or [0, 24], order, group)
    own = whole.detach().float()[..., tokens, :, :, :].requires_grad_()
    forms = {"": own.unbind(-3), "kvpacked_": (own.select(-3, 0), own[..., 1:, :, :])}
    *got, nothing = function(*forms.get(form, [own]), *rest, group, **keywords)
    got += torch.autograd.grad(got, own, [weights[0][..., tokens, :, :], weights[1][..., tokens]])
    assert nothing is None
    exact.assert_close(
        got, [want[0][..., tokens, :, :], want[1][..., tokens], gradient[..., tokens, :, :, :]]
    )


def rings(address):
    for order, cuts, form in itertools.product(
        ["contiguous", "zigzag"], [None, [0, 6, 6, 24]], ["", "kvpacked_", "qkvpacked_"]
    ):
        name = (
            f"{'zigzag_' * (order == 'zigzag')}ring_flash_attn_{'varlen_' * bool(cuts)}{form}func"
        )
        check_ring(getattr(rt, name), order, form, cuts)
    (made,) = _groups._engines.values()

    zigzag = rt.zigzag_ring_flash_attn_varlen_func
    with ringfold.Client(address, timeout=120) as client:
        check_ring(zigzag, "zigzag", "", [0, 6, 24], client=client)
    with pytest.raises(ringfold.CancelledError):  # It is the client that computed.
        check_ring(zigzag, "zigzag", "", [0, 6, 24], client=client)
    with pytest.raises(ringfold.InvalidArgumentError, match=r"sequence 0 1 tokens.*two equal"):
        zigzag(*torch.ones(3, 4, 1, 8), torch.tensor([0, 1, 4]), 3)

    pair = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        with pytest.raises(ringfold.InvalidArgumentError, match="a rank of the given group"):
            check_ring(zigzag, "zigzag", "", [0, 8, 24], pair, client=made)
        rt.register(ringfold.Engine(1, group=pair))
        check_ring(zigzag, "zigzag", "", [0, 8, 24], pair)
        assert list(_groups._engines.values()) == [made]
        rt.register(None)
        compiled = torch.compile(zigzag, backend="aot_eager", fullgraph=True, dynamic=True)
        check_ring(compiled, "zigzag", "", [0, 8, 24], pair)
        assert len(_groups._engines) == 2


def test_the_ring_functions(server):
    run_ranks(3, rings, server.address)


def learned_masks(address):
    _mask_gradient.BLOCK = 200
    rank, world = dist.get_rank(), dist.group.WORLD
    ranks = ringfold.Engine(1, group=world), ringfold.Producer(ringfold.Client(address), world)
    holdings = [
        ({}, [[(0, 9)], [], [(9, 14)]][rank]),
        ({"order": "zigzag"}, [[(0, 2), (11, 14)], [(2, 4), (9, 11)], [(4, 9)]][rank]),
        ({"ranges": (ranges := [[(3, 4), (8, 14)], [(0, 3)], [(4, 8)]][rank])}, ranges),
    ]
    for client, (holding, ranges), is_packed in itertools.product(ranks, holdings, [False, True]):
        torch.manual_seed(0)
        batch, length = 2, 7 if is_packed else 14
        shapes = [(batch, length, heads, 8) for heads in (4, 2, 2)] + [(4, length, length), (4,)]
        whole = [torch.randn(x).double().requires_grad_() for x in shapes]
        rules = {"window": (5, 2), "softcap": 2, "dropout": 0.2, "seed": 5}
        want = exact.attention(*whole, **rules)
        want = want[0], want[1].mT
        weights = [torch.randn_like(x) for x in want]
        want += torch.autograd.grad(want, whole, weights)

        tokens = [i for x in ranges for i in range(*x)]

        def own(x, tokens=tokens, is_packed=is_packed):
            return x.flatten(0, 1)[tokens] if is_packed else x[:, tokens]

        inputs = [x.detach().float().requires_grad_() for x in (*map(own, whole[:3]), *whole[3:])]
        rules |= {"attn_mask": inputs[3], "sinks": inputs[4], "lse_layout": "bsh", **holding}
        rules["cu_seqlens_q"] = [0, 7, 14] if is_packed else None
        got = rt.attention(*inputs[:3], **rules, client=client)
        got += torch.autograd.grad(got, inputs, list(map(own, weights)))
        for part in got[5:]:
            dist.all_reduce(part)
        exact.assert_close(got, [*map(own, want[:5]), *want[5:]])

    # PyTorch's function takes the whole mask too.
    qkv, mask = torch.randn(3, 1, 2, 14, 8), torch.randn(14, 14)
    own = ringfold.shard(qkv, rank, 3, axis=3)
    got = rt.scaled_dot_product_attention(*own, mask, client=ranks[0])
    want = torch.nn.functional.scaled_dot_product_attention(*qkv, mask)
    torch.testing.assert_close(got, ringfold.shard(want, rank, 3, axis=2))


def test_the_gradients_through_lse_and_of_a_mask_sum_over_ranks(server):
    run_ranks(3, learned_masks, server.address)


class Recording(ringfold.Engine):
    def attention(self, q, k, v, **options):
        self.calls.append(options)
        return super().attention(q, k, v, **options)


def compiled_collectives(backend):
    rank, engine = dist.get_rank(), Recording(1, group=dist.group.WORLD)
    engine.calls = []

    def function(q):
        """The ranks use the results in opposite orders, and only one uses the third."""
        outs = [rt.flash_attn_func(q, q, q, softmax_scale=x, client=engine) for x in (1, 2, 3)]
        return (outs[1], outs[0]) if rank else (outs[0], outs[1], outs[2].detach())

    torch.manual_seed(rank)
    q = torch.randn(1, 5 + rank, 2, 8, requires_grad=True)
    results = []
    for run in function, torch.compile(function, backend=backend, fullgraph=True):
        outs = run(q)
        results.append((outs, torch.autograd.grad(outs[:2], q, [q.detach()] * 2)))
    torch.testing.assert_close(*results)
    assert [x["scale"] for x in engine.calls] == [1, 2, 3] * 2

    # This is how a program that was exported for one rank would call it.
    with pytest.raises(ringfold.FailedPreconditionError, match="traced for one rank"):
        torch.ops.ringfold.attention(q, q, q, client=_handles.of(engine))

    def dropped(v):
        """With v the identity, out holds the weights."""
        q = torch.zeros_like(v)
        return rt.flash_attn_func(q, q, v, 0.5, client=engine) * 8

    def layer(v):
        return checkpoint(dropped, v, use_reentrant=False)

    own = slice(8 * rank, 8 * rank + 8)
    for run in layer, torch.compile(layer, backend=backend, fullgraph=True):
        out = run(v := torch.eye(16)[None, own, None].requires_grad_())
        kept = reference.kept_by_dropout((1, 1, 16, 16), 0.5, engine.calls[-1]["seed"])
        kept = torch.tensor(kept[0, 0]).float()
        torch.testing.assert_close(out[0, :, 0], kept[own])
        (dv,) = torch.autograd.grad(out, v, v.detach())
        torch.testing.assert_close(dv[0, :, 0], kept.T[own])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_ranks_make_every_call_in_order_with_one_seed(backend):
    run_ranks(2, compiled_collectives, backend)
