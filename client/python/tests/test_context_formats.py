"""Latent contexts, eviction, and steps that cost only what they read."""

import numpy as np
import pytest
from test_contexts import SPEC, check, context_bytes, tokens

import ringfold
from tests.support import reference
from tests.support.service import peak_resident_bytes, serve, wait_for


@pytest.mark.parametrize("path", ["routed", "direct", "shared"])
@pytest.mark.parametrize("travel", ["queries", "keys"])
@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(576, 512, "bfloat16"), (9, 9, "float32")])
def test_a_latent_context_stores_each_token_once(client, dim, value_dim, dtype, travel, path):
    rng = np.random.default_rng(0)
    q, k = (reference.normal(rng, (150, heads, dim), dtype) for heads in (6, 1))
    spec = {"kv_heads": 1, "head_dim": dim, "value_dim": value_dim, "dtype": dtype}
    with client.context(**spec, latent=True, page_tokens=10) as context:
        context.append(k[:20], path=path)
        for first, end in (20, 148), (148, 149), (149, 150):
            result = context.extend(q[first:end], k[first:end], path=path, travel=travel)
            check(result, q[first:end], k[:end], k[:end, :, :value_dim], causal=True)
        (info,) = (x for x in client.contexts() if x.id == context.id)
        assert (info.bytes, info.spec.latent) == (k.nbytes, True)
        with pytest.raises(ringfold.InvalidArgumentError, match="values are in its keys"):
            context.append(k, k[..., :value_dim])


def test_mistakes_in_a_format(client):
    for options, words in [
        ({"latent": True, "value_dim": 17}, "value_dim is 17; expected 1 to 16"),
        ({"latent": "yes"}, "latent is 'yes'"),
        ({"keep_tokens": -1}, "keep_tokens is -1"),
    ]:
        with pytest.raises(ringfold.InvalidArgumentError, match=words):
            client.context(**SPEC, **options)
    with client.context(**SPEC) as context:
        assert context.info.spec.keep_tokens is None
        with pytest.raises(ringfold.InvalidArgumentError, match="'v' is missing"):
            context.append(tokens(3)[1])


def described(client, context):
    return next(info for info in client.contexts() if info.id == context.id)


def test_eviction_bounds_memory_and_refuses_what_it_has_lost(client):
    q, k, v = tokens(8200)
    with client.context(**SPEC, keep_tokens=64) as context:
        context.append(k[:8192], v[:8192])
        for i in range(8192, 8200):
            result = context.extend(q[i : i + 1], k[i : i + 1], v[i : i + 1], window=(64, 0))
            check(result, q[i : i + 1], k[: i + 1], v[: i + 1], window=(64, 0))
        info = described(client, context)
        assert (info.length, info.evicted, info.spec.page_tokens) == (8200, 8128, 32)
        assert info.bytes == 96 * 2 * k[0].nbytes
        for call in [
            lambda: context.attend(q[:1]),
            lambda: context.attend(q[:1], window=(72, 0)),
            lambda: context.attend(q[:1], window=(0, 0), diagonal="top-left"),
            lambda: context.extend(q[:90], k[:1], v[:1], window=(0, 0)),
            lambda: context.truncate(8127),
            lambda: context.fork(1),
        ]:
            with pytest.raises(ringfold.InvalidArgumentError, match=r"evicted .* 8128"):
                call()
        check(context.attend(q[:1], window=(71, 0)), q[:1], k, v, window=(71, 0))
        context.truncate(0)
        check(context.extend(q[:3], k[:3], v[:3]), q[:3], k[:3], v[:3], causal=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_operations_on_tables_of_many_leaves(client, seed):
    rng, before = np.random.default_rng(seed), context_bytes(client)
    keep, page_tokens = [None, 0, 40, 700][seed % 4], [1, 2, 3][seed % 3]
    first = client.context(**SPEC, keep_tokens=keep, page_tokens=page_tokens)
    held = {first: tokens(0)[1:]}
    for turn in range(70):
        context = list(held)[rng.integers(len(held))]
        evicted, action = described(client, context).evicted, rng.integers(8)
        length = int(
            rng.choice([context.length, evicted, rng.integers(evicted, context.length + 1)])
        )
        if action == 0:
            held[context.fork(length)] = [x[:length] for x in held[context]]
        elif action == 1:
            context.truncate(length)
            held[context] = [x[:length] for x in held[context]]
        elif action == 2 and len(held) > 1:
            del held[context]
            context.drop()
        else:
            count = int(rng.choice([0, 1, 2, 256 * page_tokens, rng.integers(600)]))
            q, *new = tokens(max(count, 1), seed=100 * seed + turn)
            q, new, start = q[-1:], [x[:count] for x in new], context.length
            both = [np.concatenate(pair) for pair in zip(held[context], new, strict=True)]
            if (most := start + count - 1 - evicted) < 0:
                continue
            window = (int(rng.choice([most, rng.integers(most + 1)])), 0)
            travel = str(rng.choice(["queries", "keys"]))
            check(context.extend(q, *new, window=window, travel=travel), q, *both, window=window)
            held[context] = both
            if keep is not None:
                evicted = max(evicted, (start - keep) // page_tokens * page_tokens)
            assert described(client, context).evicted == evicted
    for context in held:
        context.drop()
    wait_for(lambda: (context_bytes(client) <= before).all())


def test_a_step_on_many_forks_takes_only_the_pages_that_it_sees():
    shape = {"kv_heads": 1, "head_dim": 4, "dtype": "float32", "page_tokens": 1}
    k = reference.normal(np.random.default_rng(0), (32768, 1, 4), "float32")
    with serve(1, "--memory-limit=256M") as server, ringfold.Client(server.address) as client:
        parent = client.context(**shape)
        parent.append(k, k)
        forks = [parent.fork() for _ in range(400)]
        out, lse = client.step(forks, k[:400], k[:400], k[:400], causal=True, window=(64, 0))
        for i in 0, 399:
            keys = np.concatenate([k[-64:], k[i : i + 1]])
            want = reference.attend({"q": k[i : i + 1], "k": keys, "v": keys}, reference.Options())
            want.check(out[i : i + 1], lse.T[i : i + 1])
        with pytest.raises(ringfold.ResourceExhaustedError, match="would read over 1048576 pages"):
            client.step(forks, k[:400])
        assert max(map(peak_resident_bytes, [server.process.pid, *server.worker_pids()])) < 2**27


@pytest.mark.full
def test_dropped_pages_make_room_for_other_work():
    limit = 2**30
    block = np.ones((1024, 3, 64), np.float32)
    with serve(1, "--memory-limit=1G") as server, ringfold.Client(server.address) as client:
        (worker,) = server.worker_pids()
        at_start = peak_resident_bytes(worker)
        spec = {"kv_heads": 3, "head_dim": 64, "dtype": "float32"}
        large, lasting = client.context(**spec), client.context(**spec, page_tokens=16)
        for _ in range(560):  # What lasts lies between the others, so the heap cannot just shrink.
            large.append(block, block)
            lasting.append(block[:16], block[:16])
        large.drop()
        x = np.broadcast_to(np.float32(1), (1, 200_000, 4, 64))
        assert (client.attention(x, x, x, window=(3, 0)).out == 1).all()
        assert peak_resident_bytes(worker) <= 1.1 * limit + at_start
