"""What a client's contexts and an engine's both do: 8 bits, trees, and all the rest."""

import asyncio
import gc
import itertools
import time
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from test_contexts import SPEC, check, tokens

import ringfold
from tests.support import reference


@pytest.fixture(params=["client", "engine"])
def keeper(request):
    return request.getfixturevalue(request.param)


def stored(x):
    """What 8 bits keep of each vector, by the format's definition and ml_dtypes' rounding."""
    _, exponent = np.frexp(np.abs(x.astype(np.float64)).max(-1, keepdims=True, initial=0))
    scale = 2.0 ** (exponent - 8)
    return ((x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale).astype(x.dtype)


def random_operations(keeper, seed):
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    dtype, dim, latent = pick(*reference.DTYPES), pick(3, 16, 40), seed % 3 == 0
    value_dim, kv_heads, group = pick(2, dim), pick(1, 2), pick(1, 3, 9)
    storage, keep, page_tokens = pick(None, "float8_e4m3"), pick(None, None, 0, 30), pick(1, 5, 16)
    spec = {"kv_heads": kv_heads, "head_dim": dim, "value_dim": value_dim, "dtype": dtype}
    first = keeper.context(
        **spec, latent=latent, storage=storage, keep_tokens=keep, page_tokens=page_tokens
    )
    held = {
        first: [np.zeros((0, kv_heads, size), reference.DTYPES[dtype]) for size in (dim, value_dim)]
    }
    evicted = {first: 0}
    for _ in range(30):
        context, action = pick(*held), rng.integers(7)
        least = evicted[context] and evicted[context] + keep  # So that a window still fits.
        length = pick(0, context.length, int(rng.integers(least, context.length + 1)))
        if action < 2:
            target = context.fork(length) if action else context
            target.truncate(length)
            held[target], evicted[target] = (
                [x[:length] for x in held[context]],
                length and evicted[context],
            )
            continue
        some = [x for x in held if x is context or rng.random() < 0.3]
        appended, queries = ([pick(0, 1, 3, 25) for _ in some] for _ in range(2))
        queries = (
            [min(pair) for pair in zip(appended, queries, strict=True)]
            if keep is not None
            else queries
        )
        q, k, v = (
            reference.normal(rng, (sum(counts), kv_heads * times, size), dtype)
            for counts, times, size in [
                (queries, group, dim),
                (appended, 1, dim),
                (appended, 1, value_dim),
            ]
        )
        rules = {"causal": pick(True, False), "softcap": pick(0, 3)}
        rules["window"] = pick((-1, -1), (7, 2)) if keep is None else (keep, 0)
        rules["diagonal"] = pick("bottom-right", "top-left", 5) if keep is None else "bottom-right"
        extras = pick(
            {}, {"sinks": rng.normal(size=q.shape[1])}, {"alibi_slopes": rng.random(q.shape[1]) / 9}
        )
        tree = pick(None, rng.random((len(q), max(appended))) < 0.6)
        out, lse = keeper.step(
            some,
            q,
            k,
            None if latent else v,
            appended=appended,
            queries=queries,
            tree_mask=tree,
            **rules,
            **extras,
        )
        k, v = map(stored, (k, v)) if storage else (k, v)
        cuts = (itertools.pairwise(np.cumsum([0, *x])) for x in (appended, queries))
        for each, new, own in zip(some, *([slice(*x) for x in side] for side in cuts), strict=True):
            start = len(held[each][0])
            added = k[new], k[new, :, :value_dim] if latent else v[new]
            keys, values = held[each] = [
                np.concatenate(x) for x in zip(held[each], added, strict=True)
            ]
            if keep is not None:
                evicted[each] = max(evicted[each], (start - keep) // page_tokens * page_tokens)
            mask = np.ones((len(q[own]), len(keys)), bool)
            mask[:, start:] = True if tree is None else tree[own, : len(keys) - start]
            tensors = {"q": q[own], "k": keys, "v": values, "attn_mask": mask, **extras}
            reference.attend(tensors, reference.Options(**rules)).check(out[own], lse.T[own])
    described = {info.id: (info.length, info.evicted) for info in keeper.contexts()}
    for context, (keys, _) in held.items():
        assert described[context.id] == (len(keys), evicted[context])
        context.drop()


@pytest.mark.parametrize("seed", range(24))
def test_random_operations_in_every_format(keeper, seed):
    random_operations(keeper, seed)


def operations_in_a_group():
    with ringfold.Engine(1, group=dist.group.WORLD) as engine:
        context, (q, k, v) = engine.context(**SPEC, page_tokens=2), tokens(12)
        context.append(k, v)
        assert sum(page is not None for page in context._table._pages) == 2
        context.truncate(10 if engine.rank == 2 else 11)
        with pytest.raises(ringfold.InvalidArgumentError, match="disagree about the lengths"):
            context.attend(q)
        for seed in range(10):
            random_operations(engine, seed)


def test_contexts_dealt_to_three_ranks():
    run_ranks(3, operations_in_a_group)


@pytest.mark.parametrize(
    ("heads", "dim", "latent"), [(8, 128, False), (3, 64, False), (1, 576, True)]
)
def test_8_bits_hold_little_more_than_half(keeper, heads, dim, latent):
    k, held = np.ones((1024, heads, dim), ml_dtypes.bfloat16), []
    for storage in "float8_e4m3", None:
        spec = {"kv_heads": heads, "head_dim": dim, "dtype": "bfloat16", "latent": latent}
        with keeper.context(**spec, storage=storage) as context:
            context.append(k, None if latent else k)
            (info,) = (x for x in keeper.contexts() if x.id == context.id)
            assert info.spec.storage == storage
            held.append(info.bytes)
    assert held[0] / held[1] <= 0.53
    with pytest.raises(ringfold.InvalidArgumentError, match="expected one of float8_e4m3"):
        keeper.context(**spec, storage="int8")


def test_8_bits_follow_each_vectors_size_and_keep_a_nan_to_itself(keeper):
    q, k, v = tokens(40)
    v *= np.float32(10) ** np.arange(-20, 20, dtype=np.float32)[:, None, None]
    k[0, 0, 0], v[1, 1, 3] = np.nan, np.inf
    with keeper.context(**SPEC, storage="float8_e4m3") as context:
        out = context.extend(q, k, v, window=(0, 0)).out
    assert np.isnan(out[0, :2]).all()
    assert np.isnan(out[1, 2:]).all()
    np.testing.assert_array_equal(out[2:, ::2], stored(v[2:]))


# The root, its children 1 and 2, and 2's children 3 and 4.
TREE = np.array(
    [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 0, 1, 1, 0], [1, 0, 1, 0, 1]], bool
)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("path", [[], [0, 1], [0, 2, 4]])
def test_a_context_keeps_the_accepted_branch(keeper, path, kind):
    q, k, v = tokens(16)
    with keeper.context(**SPEC, page_tokens=4) as context:
        context.append(k[:10], v[:10])
        draft = [kind(x[10:15]) for x in (q, k, v)]
        out, lse = map(np.asarray, context.extend(*draft, tree_mask=kind(TREE)))
        seen = [*range(10), 10, 12, 14]
        want = reference.attend({"q": q[14:15], "k": k[seen], "v": v[seen]}, reference.Options())
        want.check(out[4:], lse.T[4:])
        draft[1][:] = 0  # The caller may use its memory again.
        for wrong in [0, 0], [5], [-1]:
            with pytest.raises(
                ringfold.InvalidArgumentError, match="different numbers from 0 to 4"
            ):
                context.accept(wrong)
        context.accept(path)
        kept = [*range(10), *(10 + i for i in path), 15]
        check(context.extend(q[15:], k[15:], v[15:]), q[15:], k[kept], v[kept])
        with pytest.raises(ringfold.InvalidArgumentError, match="nothing to accept"):
            context.accept([0])


def test_an_asynchronous_context_accepts_too(server):
    q, k, v = tokens(5)

    async def main():
        async with (
            ringfold.AsyncClient(server.address) as client,
            await client.context(**SPEC) as context,
        ):
            await context.extend(q, k, v, tree_mask=TREE)
            await context.accept([0, 2, 3])
            return await context.attend(q)

    check(asyncio.run(main()), q, k[[0, 2, 3]], v[[0, 2, 3]])


def test_mistakes_change_nothing(keeper):
    q, k, v = tokens(1025)
    with keeper.context(**SPEC) as context, keeper.context(**SPEC, value_dim=8) as other:
        context.append(k[:3], v[:3])
        new = q[:5], k[:5], v[:5]
        for call, words in [
            (lambda: context.extend(*new, tree_mask=TREE[:4]), r"expected bool\[5,5\]"),
            (lambda: context.extend(*new, tree_mask=TREE * 1), r"expected bool\[5,5\]"),
            (
                lambda: context.extend(q, k, v, tree_mask=np.ones((1025, 1025), bool)),
                "limit is 1024",
            ),
            (lambda: context.extend(q[:5], k[:5]), "'v' is missing"),
            (lambda: context.extend(q[:5, :3], k[:5], v[:5]), "multiple of the 2 KV heads"),
            (lambda: context.append(k.astype(np.float16), v), "'k' is float16"),
            (lambda: context.append(k[None], v[None]), r"expected \[tokens, heads, dim\]"),
            (lambda: context.extend(*new, window=(-2, 0)), "window is -2,0"),
            (lambda: context.extend(*new, sinks=[np.nan] * 4), "sinks"),
            (lambda: context.extend(*new, out_dtype="int8"), "out.dtype is int8"),
            (lambda: context.truncate(4), "length is 4; expected 0 to the context's 3"),
            (lambda: keeper.step([context], *new, appended=[4]), "expected"),
            (lambda: keeper.step([context, context], q[:2]), "twice"),
            (lambda: keeper.step([context, other], q[:2]), "differ in type or shape"),
            (lambda: keeper.step([], q), "at least one"),
            (lambda: keeper.context(**SPEC | {"head_dim": 577}), "head_dim is 577"),
            (lambda: keeper.context(**SPEC, ttl_seconds=-1), "ttl_seconds is -1"),
        ]:
            with pytest.raises(ringfold.InvalidArgumentError, match=words):
                call()
        check(context.attend(q[:2]), q[:2], k[:3], v[:3])
    with pytest.raises(ringfold.NotFoundError, match="dropped"):
        context.attend(q)


def test_an_engines_results_are_as_a_clients(client, engine):
    q, k, v = tokens(9)
    for options in (
        {"lse_layout": "padded", "lse_base": 2},
        {"lse_layout": "bsh", "out_dtype": "float16"},
    ):
        results = []
        for keeper in client, engine:
            with keeper.context(**SPEC) as a, keeper.context(**SPEC) as b:
                results.append(
                    keeper.step([a, b], q, k, v, appended=[2, 7], causal=True, **options)
                )
        for want, got in zip(*results, strict=True):
            torch.testing.assert_close(got, want)
        assert results[0].summary.flops == results[1].summary.flops > 0
    with (
        client.context(**SPEC) as theirs,
        pytest.raises(ringfold.InvalidArgumentError, match="this engine's"),
    ):
        engine.step([theirs], q)
    with pytest.raises(ringfold.InvalidArgumentError, match="contexts of a client"):
        client.step([engine.context(**SPEC)], q)


def test_an_engine_frees_what_is_collected_expired_or_closed():
    _, k, v = tokens(5)

    def filled(**options):
        context = engine.context(**SPEC, **options)
        context.append(k, v)
        return context, weakref.ref(context._table._pages[0].memory)

    with ringfold.Engine(1) as engine:
        (brief, briefs), (lasting, lastings) = filled(ttl_seconds=0.5), filled()
        collected = filled()[1]
        gc.collect()
        time.sleep(0.6)
        assert [engine.open_context(info) for info in engine.contexts()] == [lasting]
        assert (collected(), briefs()) == (None, None)
        with pytest.raises(ringfold.NotFoundError, match="expired"):
            brief.append(k, v)
    assert lastings() is None


def test_a_step_that_times_out_appends_nothing(engine):
    x = np.ones((40_000, 1, 64), np.float32)
    context = engine.context(kv_heads=1, head_dim=64, dtype="float32")
    with pytest.raises(ringfold.DeadlineExceededError):
        context.extend(x, x, x, timeout=1e-3)
    assert (context.length, context.info.bytes) == (0, 0)
