"""A step like an earlier one takes a shorter way, which must change nothing."""

import asyncio
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import ringfold
from ringfold import _repeats

SPEC = {"kv_heads": 2, "head_dim": 16, "dtype": "float32"}


@pytest.fixture(params=["socket", "gRPC", "engine"])
def attender(request, servers):
    """With one worker, since more would place the pages differently from one run to the next."""
    if request.param == "engine":
        yield request.getfixturevalue("engine")
        return
    if request.param == "gRPC":
        request.getfixturevalue("by_grpc")
    with ringfold.Client(servers(1).address, timeout=120) as client:
        yield client


def repeats_of(attender):
    is_engine = isinstance(attender, ringfold.Engine)
    return attender._session.repeats if is_engine else attender._connection.repeats


def qkv(tokens=1):
    return [torch.randn(tokens, heads, 16) for heads in (4, 2, 2)]


VIEWS = [
    lambda x: x,
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: torch.cat([x, x], 2)[..., : x.shape[2]],
    lambda x: x.repeat_interleave(2, 2)[..., ::2],
    lambda x: x.numpy() if x.dtype != torch.bfloat16 else x,
    lambda x: x.neg()._neg_view(),
]
OPTIONS = [
    {},
    {"causal": True, "scale": 0.3},
    {"window": (3, 0), "lse_layout": "bsh", "out_dtype": "float32"},
    {"lse_layout": "padded", "lse_base": 2, "softcap": 2.0},
]


@pytest.mark.parametrize("seed", range(24))
def test_it_gives_the_bits_of_a_first_step(attender, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    dtype = [torch.float32, torch.bfloat16, torch.float16][rng.integers(3)]
    spec = SPEC | {"dtype": dtype, "value_dim": 8, "page_tokens": 4, "latent": seed % 5 == 4}
    spec["storage"] = "float8_e4m3" if seed % 7 == 3 else None
    options, view = OPTIONS[seed // 6], VIEWS[seed % 6]
    if "window" in options:
        spec["keep_tokens"] = 8
    count, tokens = rng.integers(1, 4), int(rng.integers(1, 3))
    steps = [[x.to(dtype) for x in qkv(count * tokens)] for _ in range(9)]

    def decode(**more):
        contexts, results = [attender.context(**spec) for _ in range(count)], []
        made = contexts.copy()
        for i, (q, k, v) in enumerate(steps):
            if i == 5:  # Other contexts, of other lengths, that share a page.
                contexts = [x.fork(x.length - n) for n, x in enumerate(contexts)]
                made += contexts
            given = view(q), view(k), None if spec["latent"] else view(v[..., :8].clone())
            results.append(attender.step(contexts, *given, **options, **more))
        assert [x.length for x in contexts] == [9 * tokens - n for n in range(count)]
        for context in made:
            context.drop()
        return results

    wanted = decode(appended=[tokens] * count)
    assert not repeats_of(attender)
    for got, want in zip(decode(), wanted, strict=True):
        assert list(map(type, got)) == list(map(type, want))
        torch.testing.assert_close(tuple(got), tuple(want), atol=0, rtol=0)
        assert (got.path, got.travel) == (want.path, want.travel)
        assert pickle.loads(pickle.dumps(got)).summary.flops == want.summary.flops
    if seed % 6 < 3 and seed < 18:
        assert len(repeats_of(attender)) == 1


def test_what_a_first_step_refuses_stays_refused(attender):
    (q, k, v), other = qkv(), attender.context(**SPEC | {"kv_heads": 1})
    with attender.context(**SPEC) as context, other:
        for _ in range(2):
            context.extend(q, k, v, scale=1, window=(2, 0))
        for wrong in {"scale": True}, {"window": (2.0, 0)}:
            with pytest.raises(ringfold.InvalidArgumentError, match=next(iter(wrong))):
                context.extend(q, k, v, **{"scale": 1, "window": (2, 0)} | wrong)
        with pytest.raises(ringfold.UnsupportedError, match="requires grad"):
            context.extend(q.clone().requires_grad_(), k, v, scale=1, window=(2, 0))
        with pytest.raises(ringfold.InvalidArgumentError, match="'k'"):
            other.extend(q, k, v, scale=1, window=(2, 0))
        assert context.length == 2
    with pytest.raises(ringfold.NotFoundError):
        context.extend(q, k, v, scale=1, window=(2, 0))


@pytest.mark.parametrize(
    "options",
    [{"alibi_slopes": (0.5,)}, {"sinks": 2.0}, {"tree_mask": ((True,),)}, {"key_indices": ((0,),)}],
    ids=str,
)
def test_a_step_with_a_further_tensor_is_not_kept_however_that_is_given(attender, options):
    x = torch.randn(1, 1, 16)
    if "sinks" in options and not isinstance(attender, ringfold.Engine):
        options = {"sinks": (2.0,)}
    with attender.context(**SPEC | {"kv_heads": 1}) as context:
        for _ in range(2):
            context.extend(x, x, x, **options)
        assert (context.length, repeats_of(attender)) == (2, {})


def test_results_are_the_callers_own_and_nothing_else_is_kept(attender):
    context, given = attender.context(**SPEC), qkv()
    results = [context.extend(*given) for _ in range(3)]
    for x in results[1]:
        x.zero_()
    torch.testing.assert_close(results[2].out, results[0].out)
    context.drop()
    watched = [weakref.ref(x) for x in (context, *given, *results[0])]
    del context, given, results
    gc.collect()
    assert [x() for x in watched] == [None] * 6


def test_only_so_many_are_kept(attender):
    with attender.context(**SPEC) as context:
        for left in range(2 * _repeats._MOST_KEPT):
            context.extend(*qkv(), window=(left, 0))
    assert 0 < len(repeats_of(attender)) <= _repeats._MOST_KEPT


def test_a_path_that_was_named_is_kept_to(client):
    with client.context(**SPEC) as context:
        for path in ["routed", "direct", "shared"] * 2:
            assert context.extend(*qkv(), path=path).path == path


def test_on_asyncio(server, client):
    steps = [qkv() for _ in range(3)]

    async def decode():
        async with ringfold.AsyncClient(server.address) as own, await own.context(**SPEC) as made:
            results = [await made.extend(*x) for x in steps]
            assert len(repeats_of(own)) == 1
            return results[-1].out

    q, k, v = (torch.cat(x)[None] for x in zip(*steps, strict=True))
    torch.testing.assert_close(asyncio.run(decode()), client.attention(q[:, 2:], k, v).out[0])


@pytest.mark.parametrize("fault", ["short", "misplaced", "unknown"])
def test_a_wrong_reply_to_a_repeat(server, relay, fault):
    replies = []

    def spoil(name, reply, _):
        if name == "Step" and replies.append(reply) is None and len(replies) == 2:
            chunk = reply.chunks[0]
            change = {"data": chunk.data[:-4]}, {"offset": 4}, {"tensor": "dq"}
            chunk.MergeFrom(type(chunk)(**change[["short", "misplaced", "unknown"].index(fault)]))

    with ringfold.Client(relay(server.address, spoil)[0]) as own, own.context(**SPEC) as context:
        context.extend(*qkv())
        with pytest.raises(ringfold.RingfoldError, match="reply"):
            context.extend(*qkv())
        context.extend(*qkv())
        assert (context.length, own.contexts()[0].length) == (2, 2)
