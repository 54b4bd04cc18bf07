"""The drop-ins on the caller's own cache."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

import ringfold
import ringfold.flash_attn_interface as fa3
import ringfold.torch as rt
from tests.support import reference


def check(out, lse, q, k, v, slopes=None, **options):
    """For one sequence, with lse as [heads, tokens]."""
    tensors = {"q": q, "k": k, "v": v} | ({} if slopes is None else {"alibi_slopes": slopes})
    want = reference.attend(
        {n: x.numpy() for n, x in tensors.items()}, reference.Options(**options)
    )
    want.check(out.numpy(), lse.where(lse != math.inf, -math.inf).T.numpy())


class Paged:
    """One rank's pages of some sequences, shuffled, and NaN wherever they hold no token."""

    def __init__(self, keys, values, page_tokens, room, rank=0, world=1):
        self.page_tokens, self.rank, self.world = page_tokens, rank, world
        columns = math.ceil(room / page_tokens / world)
        pages = len(keys) * columns + rank
        self.table = (
            torch.randperm(pages, generator=torch.Generator())[rank:].view(len(keys), columns).int()
        )
        self.k, self.v = (
            torch.full((pages, page_tokens, *x[0].shape[1:]), math.nan) for x in (keys, values)
        )
        for row, (k, v) in enumerate(zip(keys, values, strict=True)):
            for position, place in self.places(row, len(k)):
                self.k[place], self.v[place] = k[position], v[position]

    def places(self, row, length):
        for position in range(length):
            page, offset = divmod(position, self.page_tokens)
            if page % self.world == self.rank:
                yield position, (self.table[row, page // self.world], offset)


def decode_on_pages(engine, seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    batch, new, group, page_tokens = (int(rng.integers(1, most)) for most in (4, 7, 5, 20))
    lengths, steps = rng.integers(0, 60, batch), 3
    keys, values = ([torch.randn(n + steps * new, 2, dim) for n in lengths] for dim in (8, 5))
    old = ([x[:n] for x, n in zip(side, lengths, strict=True)] for side in (keys, values))
    cache = Paged(*old, page_tokens, 60 + steps * new, engine.rank, engine.world)
    rules = {"causal": seed % 3 > 0, "softcap": 2.0 * (seed % 2)}
    window, slopes = (
        (-1, -1) if seed % 4 else (9, 1),
        None if seed % 5 > 1 else torch.rand(batch, 2 * group) / 9,
    )
    seqlens = torch.tensor(lengths, dtype=torch.int32)
    for _ in range(steps):
        q = torch.randn(batch, new, 2 * group, 8)
        k, v = (
            torch.stack([x[n : n + new] for x, n in zip(side, seqlens, strict=True)])
            for side in (keys, values)
        )
        out, lse = rt.flash_attn_with_kvcache(
            q, cache.k, cache.v, k, v, cache_seqlens=seqlens, block_table=cache.table,
            window_size=window,
            alibi_slopes=slopes, return_softmax_lse=True, client=engine, **rules,
        )  # fmt: skip
        seqlens += new
        for i, n in enumerate(seqlens):
            own = None if slopes is None else slopes[i]
            check(out[i], lse[i], q[i], keys[i][:n], values[i][:n], own, window=window, **rules)
    held = [(i, *x) for i in range(batch) for x in cache.places(i, len(keys[i]))]
    assert all(torch.equal(cache.v[place], values[i][position]) for i, position, place in held)
    assert cache.k.isfinite().sum() == 16 * len(held)

    counts = rng.integers(0, 9, batch)
    cuts_q, cuts_k = (torch.tensor([0, *np.cumsum(x)]) for x in (counts, seqlens.numpy()))
    q = torch.randn(sum(counts) + 2, 2 * group, 8)
    out, lse, _ = rt.flash_attn_varlen_func(
        q, cache.k, cache.v, cuts_q, cuts_k, 9, 99, window_size=window, block_table=cache.table,
        return_attn_probs=True, client=engine, **rules,
    )  # fmt: skip
    for i in range(batch):
        own = slice(cuts_q[i], cuts_q[i + 1])
        check(out[own], lse[:, own], q[own], keys[i], values[i], window=window, **rules)
    assert (out[-2:] == 0).all()
    assert (lse[:, -2:] == math.inf).all()


@pytest.mark.parametrize("seed", range(20))
def test_decoding_on_pages(engine, seed):
    decode_on_pages(engine, seed)


def decode_in_a_group():
    with ringfold.Engine(1, group=dist.group.WORLD) as engine:
        q, cache = torch.ones(1, 1, 1, 8), torch.ones(2, 4, 1, 8)
        table = torch.tensor([[2 if engine.rank == 1 else 0]])
        with pytest.raises(ringfold.InvalidArgumentError, match="block_table holds 2"):
            rt.flash_attn_with_kvcache(q, cache, cache, block_table=table, client=engine)
        with pytest.raises(ringfold.InvalidArgumentError, match="disagree about causal"):
            rt.flash_attn_with_kvcache(
                q, cache, cache, block_table=table, causal=engine.rank == 1, client=engine
            )
        for seed in range(12):
            decode_on_pages(engine, seed)


def test_pages_dealt_to_three_ranks():
    run_ranks(3, decode_in_a_group)


def rotated(x, positions, angles, interleaved):
    half = angles.shape[1]
    pairs = x[..., : 2 * half].double().unflatten(-1, (half, 2) if interleaved else (2, half))
    numbers = (
        torch.complex(*pairs.unbind(-1 if interleaved else -2))
        * (1j * angles[positions, None]).exp()
    )
    turned = torch.stack([numbers.real, numbers.imag], -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned.float(), x[..., 2 * half :]], -1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_cache_without_pages_and_rotary_embeddings(engine, causal, interleaved):
    torch.manual_seed(0)
    q, k, v, *caches = (torch.randn(n, t, 2, 8) for n, t in [(2, 3)] * 3 + [(4, 20)] * 2)
    before, angles = [x.clone() for x in caches], torch.rand(20, 3).double() * 6
    rows, lengths, pads = torch.tensor([[3, 1], [9, 17], [0, 5]], dtype=torch.int32)
    out, lse = rt.flash_attn_with_kvcache(
        q, *caches, k, v, angles.cos().float(), angles.sin().float(), lengths, rows, pads,
        causal=causal,
        rotary_interleaved=interleaved, return_softmax_lse=True, client=engine,
    )  # fmt: skip
    for i, (row, length, pad) in enumerate(zip(rows, lengths, pads, strict=True)):
        places = length + torch.arange(3)
        before[0][row, places], before[1][row, places] = (
            rotated(k[i], places, angles, interleaved),
            v[i],
        )
        query = rotated(q[i], places if causal else length.expand(3), angles, interleaved)
        check(out[i], lse[i], query, *(x[row, pad : length + 3] for x in before), causal=causal)
    torch.testing.assert_close(caches, before)


def test_packed_latent_decoding_as_flash_attention_3(engine):
    torch.manual_seed(0)
    whole, lengths, cuts = (
        [torch.randn(n, 1, 12) for n in (30, 7)],
        [28, 6],
        torch.tensor([0, 2, 3]),
    )
    old = [x[:n] for x, n in zip(whole, lengths, strict=True)]
    cache, q, new = (
        Paged(old, old, 4, 30),
        torch.randn(3, 16, 12),
        torch.cat([whole[0][28:], whole[1][6:]]),
    )
    where = {"cache_seqlens": torch.tensor(lengths), "page_table": cache.table, "client": engine}
    where |= {"cu_seqlens_q": cuts, "cu_seqlens_k_new": cuts, "max_seqlen_q": 2, "qv": q[..., :8]}
    tensors = q[..., 8:], cache.k[..., 8:], cache.k[..., :8], new[..., 8:], new[..., :8]
    out, lse = fa3.flash_attn_with_kvcache(*tensors, causal=True, return_softmax_lse=True, **where)
    for own, k in zip([slice(2), slice(2, 3)], whole, strict=True):
        check(out[own], lse[:, own], q[own], k, k[..., :8], causal=True)
    with pytest.raises(ringfold.UnsupportedError, match="of one tensor"):
        fa3.flash_attn_with_kvcache(tensors[0], tensors[1].clone(), *tensors[2:], **where)


def test_mistakes_write_nothing(engine, client):
    q, k, cache = torch.ones(2, 1, 2, 8), torch.ones(2, 1, 1, 8), torch.zeros(4, 4, 1, 8)
    right = {"q": q, "k_cache": cache, "v_cache": cache, "k": k, "v": k, "client": engine}
    right |= {"cache_seqlens": torch.tensor([1, 5]), "block_table": torch.tensor([[0, 1], [2, 3]])}
    for change, words in [
        ({"cache_seqlens": torch.tensor([1, 8])}, "sequence 1 has the length 8 and 1 tokens"),
        ({"cache_seqlens": torch.tensor([1])}, r"cache_seqlens has shape \[1\]"),
        ({"cache_seqlens": torch.tensor([1.0, 5.0])}, "is float32.2.; expected int32"),
        ({"cache_seqlens": None}, "without cache_seqlens"),
        ({"block_table": torch.tensor([[0, 1], [2, 4]])}, r"holds 4 at \[1,1\]"),
        ({"block_table": torch.tensor([[0, 1]])}, r"'block_table' is int64\[1,2\]"),
        ({"cache_batch_idx": torch.tensor([0, 1])}, "both given"),
        ({"k_cache": cache[..., ::2]}, "a stride of 1 on the last axis"),
        ({"v_cache": cache.half()}, "'v_cache' is float16"),
        ({"k": None}, "'k' is missing"),
        ({"q": q.double()}, "'q' is float64|out_dtype"),
        ({"rotary_cos": torch.ones(3, 2), "rotary_sin": torch.ones(3, 2)}, "position 5"),
        ({"rotary_cos": torch.ones(9, 2)}, "rotary_sin"),
        ({"softcap": -1}, "softcap is -1"),
    ]:
        with pytest.raises(ringfold.InvalidArgumentError, match=words):
            rt.flash_attn_with_kvcache(**right | change)
    for change, words in [
        ({"client": client}, "needs an Engine"),
        ({"q": q.requires_grad_()}, "grad"),
    ]:
        with pytest.raises(ringfold.UnsupportedError, match=words):
            rt.flash_attn_with_kvcache(**right | change)
    assert (cache == 0).all()
