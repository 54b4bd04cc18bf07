"""Direct shards, several producers and shared memory, against the routed call."""

import concurrent.futures
import os
import pickle
import re
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from test_client import random_request

import ringfold
from ringfold import Share, _arrays, _links, shard, unshard
from tests.support import reference
from tests.support.service import ROOT, STRATEGIES


def assert_identical(got, want):
    for x, y in zip(got, want, strict=True):
        assert (x.shape, x.dtype, x.tobytes()) == (y.shape, y.dtype, y.tobytes())


def routed_bytes(server):
    metrics = server.metrics()
    return sum(x for name, x in metrics.items() if name.startswith("ringfold_routed_bytes_total"))


def together(count, produce):
    """What `produce(producer)` returns for each, on threads."""
    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        return list(threads.map(produce, range(count)))


@pytest.mark.parametrize("seed", range(60))
def test_the_three_paths_are_bit_identical(servers, seed, request):
    rng = np.random.default_rng(seed)
    tensors, options = random_request(rng)
    options["strategy"] = STRATEGIES[seed % 6]
    options["lse_layout"] = rng.choice(["bhs", "bsh", *["padded"] * ("cu_seqlens_q" in tensors)])
    if rng.random() < 0.4:
        tensors |= {name: tensors[name].swapaxes(-2, -3) for name in "qkv"}
        options["layout"] = "bhsd"
    with ringfold.Client(servers(seed % 5 + 1).address, timeout=120) as client:
        out, lse = result = client.attention(**tensors, **options)
        given = {"out": out, "lse": lse, "dout": reference.normal(rng, out.shape, out.dtype.name)}
        gradients = client.backward(**tensors, **given, **options)
        request.getfixturevalue("streamed")  # The first call was unary.
        for path in "routed", "direct", "shared":
            forward = client.attention(**tensors, **options, path=path)
            backward = client.backward(**tensors, **given, **options, path=path)
            assert (result.path, forward.path, backward.path) == ("routed", path, path)
            assert_identical((*forward, *backward), (*result, *gradients))
            np.testing.assert_array_equal(backward.dsinks, gradients.dsinks)
            assert (forward.summary.path, backward.summary.path) == (path, path)


@pytest.mark.parametrize("path", ["direct", "shared"])
@pytest.mark.parametrize("shape", [(2, 3001, 3, 130), (701, 5, 3, 130)])
@pytest.mark.parametrize("strategy", ["zigzag", "heads"])
def test_views_of_many_blocks_pass_the_coordinator_by(server, path, shape, strategy):
    v = reference.normal(np.random.default_rng(0), shape, "float32")[..., 1:]
    q, reports = np.broadcast_to(np.float32(1), v.shape), []
    before = routed_bytes(server)
    with ringfold.Client(server.address, path=path) as client:
        options = {"window": (0, 0), "strategy": strategy}
        out, _ = client.attention(q, q, v, **options, progress=lambda *x: reports.append(x))
        assert_identical([out], [v])
        assert routed_bytes(server) == before
        assert {("upload", 1), ("download", 1)} <= set(reports)
        client.attention(q, q, v, **options, path="routed")
        assert routed_bytes(server) >= before + 3 * v.nbytes


@pytest.mark.parametrize("travel", ["queries", "keys"])
def test_contexts_are_bit_identical_on_the_three_paths(client, qkv, travel):
    results = []
    for path in "routed", "direct", "shared":
        with client.context(kv_heads=2, head_dim=16, dtype="float32", page_tokens=4) as context:
            context.append(qkv[1][0], qkv[2][0], path=path)
            results.append(context.extend(*(x[1] for x in qkv), path=path, travel=travel))
        assert results[-1].path == path
        assert_identical(results[-1], results[0])


@pytest.mark.full
def test_a_direct_gibibyte_leaves_the_coordinator_idle(server, relay):
    """All that the client exchanges with the coordinator passes the relay."""
    k = np.broadcast_to(np.float32(1), (2**17, 8, 128))
    address, log = relay(server.address)
    before = routed_bytes(server)
    with ringfold.Client(address) as client:
        result = client.attention(k[:1], k, k, path="direct")
    np.testing.assert_allclose(result.out, 1, rtol=1e-5)
    assert (result.path, 2 * k.nbytes) == ("direct", 2**30)
    assert routed_bytes(server) - before < 2**20
    assert (
        0 < sum(sum(map(len, up)) + sum(x.ByteSize() for x in down) for _, up, down in log) < 2**20
    )


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_shard_and_unshard(order, kind):
    second = {"contiguous": [3, 4, 5], "zigzag": [1, 2, 9]}[order]
    assert shard(kind(np.arange(12)), 1, 4, axis=0, order=order).tolist() == second
    for tokens, producers in (0, 2), (1, 3), (17, 1), (17, 4):
        x = kind(np.arange(6 * tokens).reshape(2, tokens, 3))
        parts = [shard(x, i, producers, axis=-2, order=order) for i in range(producers)]
        assert np.ptp([part.shape[1] for part in parts]) <= 2
        whole = unshard(parts, axis=1, order=order)
        assert (type(whole), whole.tolist()) == (type(x), x.tolist())


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize(("producers", "strategy"), [(1, "ring"), (2, "heads"), (4, "zigzag")])
@pytest.mark.parametrize("path", ["auto", "direct"])
def test_producers_get_their_part_of_one_whole_call(client, qkv, order, producers, strategy, path):
    q, k, v = qkv[0][:, :21], *qkv[1:]
    rng = np.random.default_rng(0)
    options = {"causal": True, "strategy": strategy, "sinks": np.ones(4), "dropout": 0.2}
    options |= {"key_mask": rng.random((2, 37)) < 0.9, "attn_mask": rng.random((21, 37)) < 0.9}
    result = client.attention(q, k, v, **options)
    options["seed"] = result.summary.seed
    gradients = client.backward(q, k, v, *result, q, **options)

    def produce(i):
        share = Share("test", i, producers, order=order, tokens=21, kv_tokens=37)
        own = [shard(x, i, producers, axis=1, order=order) for x in (q, k, v)]
        out, lse = forward = client.attention(*own, **options, share=share, path=path)
        backward = client.backward(*own, out, lse, own[0], **options, share=share, path=path)
        is_enclosed = path == "auto" and producers > 1
        assert {forward.path, backward.path} == {"routed" if is_enclosed else "direct"}
        return out, lse, *backward, backward.dsinks

    *parts, dsinks = zip(*together(producers, produce), strict=True)
    wholes = [unshard(x, axis=2 if x[0].ndim == 3 else 1, order=order) for x in parts]
    assert_identical([*wholes, sum(dsinks)], [*result, *gradients, gradients.dsinks])


@pytest.mark.parametrize("seed", range(24))
def test_enclosed_tokens_in_any_layout_and_arrangement(client, seed):
    rng = np.random.default_rng(seed)
    producers, lengths = int(rng.integers(2, 5)), rng.integers(1, 40, 2)
    options = {"layout": ["bshd", "bhsd"][seed % 2], "lse_layout": ["bhs", "bsh"][seed // 2 % 2]}
    batch, dtype = (3,)[: seed // 4 % 2], ["float32", "bfloat16"][seed // 8 % 2]
    lengths[1] = lengths[1] if batch else lengths[0]
    # Results of several chunks, which end within tokens.
    value_dim, heads = (575, 48) if seed >= 20 else (5, 2)
    shapes = (lengths[0], heads, 8), (lengths[1], 1, 8), (lengths[1], 1, value_dim)
    axis, lse_axis = -3 + seed % 2, -1 - seed // 2 % 2
    qkv = [reference.normal(rng, (*batch, *x), dtype).swapaxes(-3, axis) for x in shapes]
    want = client.attention(*qkv, **options)
    owners = [rng.integers(producers, size=length) for length in lengths]

    def produce(i):
        rows, keys = (np.flatnonzero(x == i) for x in owners)
        ranges, kv_ranges = ([(t, t + 1) for t in x.tolist()] for x in (rows, keys))
        whole = {"tokens": lengths[0], "kv_tokens": lengths[1]}
        share = Share("test", i, producers, **whole, ranges=ranges, kv_ranges=kv_ranges)
        own = [x.take(held, axis) for x, held in zip(qkv, (rows, keys, keys), strict=True)]
        got = client.attention(*own, **options, share=share)
        assert (got.path, got.summary.path) == ("routed", "routed")
        assert_identical(got, [want.out.take(rows, axis), want.lse.take(rows, lse_axis)])

    together(producers, produce)


@pytest.mark.parametrize("cause", ["one names the path", "too large"])
def test_producers_go_direct_unless_all_enclose_their_tokens(client, cause):
    x = reference.normal(
        np.random.default_rng(0), (1, 8, 1 + 99 * (cause == "too large"), 512), "float32"
    )
    want = client.attention(x, x, x).out

    def produce(i):
        path = "direct" if i and cause != "too large" else "auto"
        own = shard(x, i, 2, axis=1)
        got = client.attention(own, own, own, share=Share("test", i, 2), path=path)
        assert got.path == "direct"
        assert_identical([got.out], [shard(want, i, 2, axis=1)])

    together(2, produce)


@pytest.mark.filterwarnings("error")  # Python 3.12 warns of what 3.14 cannot pickle.
def test_a_share_can_be_sent_to_another_process(client, qkv):
    first = Share("test", 0, 2)
    second = pickle.loads(pickle.dumps(Share("test", 1, 2)))
    own = [x[:, :4] for x in qkv]
    outs = together(2, lambda i: client.attention(*own, share=(first, second)[i]).out)
    np.testing.assert_allclose(*outs, atol=1e-5)


def test_producers_with_ranges_of_their_own(client, qkv):
    ranges = [[(30, 37), (0, 4)], [], [(4, 30)]]
    want = client.attention(*qkv, strategy="ring").out

    def produce(i):
        rows = [row for pair in ranges[i] for row in range(*pair)]
        share = Share("test", i, 3, tokens=37, ranges=ranges[i])
        out, _ = client.attention(*(x[:, rows] for x in qkv), strategy="ring", share=share)
        assert_identical([out], [want[:, rows]])

    together(3, produce)


@pytest.mark.parametrize("path", ["auto", "direct"])
def test_producers_extend_one_context(client, qkv, path):
    spec = {"kv_heads": 2, "head_dim": 16, "dtype": "float32", "page_tokens": 4}
    with client.context(**spec) as alone, client.context(**spec) as shared:

        def extend(context, take, **options):
            context.append(take(qkv[1][0]), take(qkv[2][0]), **options)
            out, _ = context.extend(*(take(x[1]) for x in qkv), travel="keys", **options)
            assert context.length == 74
            return out

        def produce(i):
            share = Share("test", i, 2, order="zigzag", tokens=37)
            take = partial(shard, producer=i, producers=2, axis=0, order="zigzag")
            return extend(client.open_context(shared.info), take, share=share, path=path)

        got = unshard(together(2, produce), axis=0, order="zigzag")
        assert_identical([got], [extend(alone, lambda x: x)])


def test_the_example_under_torchrun(server):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [ROOT / "examples/python/producers.py", server.address]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=loopback, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(\w+) is that of .*: True", done.stdout) == ["out", "dq", "dk", "dv"]


X = np.ones((1, 4, 1, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: Share("", 0, 2), "name is ''"),
        (lambda c: Share("a", 2, 2), "producer is 2; expected 0 to 1"),
        (lambda c: Share("a", 0, 0), "producers is 0"),
        (lambda c: Share("a", 0, 2, order="striped"), "order is 'striped'"),
        (lambda c: shard(X, 0, 2, axis=4), "axis is 4"),
        (lambda c: shard([1, 2], 0, 2, axis=0), "a NumPy array"),
        (lambda c: unshard([], axis=0), "parts is empty"),
        (lambda c: unshard([X, X[:, :1]], axis=1), r"parts\[0\] has 4 tokens; expected 2"),
        (lambda c: c.attention(X, X, X, share="a"), "a ringfold.Share"),
        (lambda c: c.attention(X, X, X, share=Share("a", 0, 1), path="shared"), "expected direct"),
        (lambda c: c.attention(X, X, X, share=Share("a", 0, 2, tokens=6)), "expected the 3 of 6"),
        (lambda c: c.attention(X[0, 0], X, X, share=Share("a", 0, 1)), "no axis of tokens"),
        (lambda c: c.attention(X, X, X, share=Share("a", 0, 1, ranges=[(0, 2), (1, 3)])), "apart"),
        (lambda c: c.attention(X, X, X[..., :0], path="shared"), "'v'.*head size 0"),
        (lambda c: c.attention(X[0, 0, 0], X, X, path="direct"), r"'q' is float32\[8\]"),
        (lambda c: ringfold.Client(c.address, path=None), "path is None"),
        (lambda c: c.region(-1), "size is -1"),
        (lambda c: c.region(64).empty([-1], "float32"), "shape"),
        (lambda c: c.region(64).empty([1], "complex64"), "dtype"),
    ],
)
def test_bad_input(client, call, message):
    with pytest.raises(ringfold.InvalidArgumentError, match=message):
        call(client)


@pytest.mark.parametrize("kind", ["memfd", "file"])
@pytest.mark.parametrize("dtype", ["bfloat16", torch.bfloat16])
def test_tensors_in_a_region_are_not_copied(server, relay, dtype, kind, request):
    if kind == "file":
        request.getfixturevalue("without_lending")
    address, log = relay(server.address)
    with ringfold.Client(address, path="shared") as client, client.region(3 * 2048) as region:
        qkv = [region.empty((16, 4, 16), dtype) for _ in "qkv"]
        for i, x in enumerate(qkv):
            values = np.random.default_rng(i).standard_normal(x.shape)
            x[:] = torch.tensor(values) if dtype == torch.bfloat16 else values
        with pytest.raises(ringfold.ResourceExhaustedError, match="0 bytes left"):
            region.empty([1], dtype)
        name = re.search("ringfold-[0-9a-f]{32}", os.path.realpath(region.path))[0].encode()
        for q, in_place in (qkv[0][5:], 3), (qkv[0][::2], 2):
            out, _ = client.attention(q, *qkv[1:], strategy="ring")
            headers = [
                x for call, sent, _ in log if call == "AttendMany" for x in sent if name in x
            ]
            assert headers[-1].count(name) == in_place
            assert (out == client.attention(q, *qkv[1:], strategy="ring", path="routed").out).all()

        region.close()
        assert not os.path.exists(region.path)
        assert (client.attention(q, *qkv[1:], strategy="ring").out == out).all()
        with pytest.raises(ringfold.FailedPreconditionError, match="closed"):
            region.empty([0], dtype)


def test_a_region_needs_no_flag_and_auto_reads_it_in_place(monkeypatch):
    monkeypatch.delattr(_arrays, "copy")
    with ringfold.local(1, backend="cpu") as client, client.region(2**23) as region:
        (k := region.empty((2**13, 2, 128), "float32"))[:] = 1
        result = client.attention(k[:1], k, k)
        assert (result.path, result.out.min()) == ("shared", pytest.approx(1))
        assert Path(region.path).stat().st_size >= k.nbytes


def test_a_private_service_with_a_folder(without_lending):
    with ringfold.local(1, backend="cpu", shared_memory=True) as client:
        folder, region = client.status().shared_memory, client.region(64)
        assert os.listdir(folder) == [Path(region.path).name]
        assert client.attention(X, X, X, path="shared").path == "shared"
    assert not os.path.exists(folder)


def test_direct_calls_after_the_first_start_no_call_and_no_thread(server, qkv, monkeypatch):
    with (
        ringfold.Client(server.address, path="direct") as client,
        client.context(kv_heads=2, head_dim=16, dtype="float32", page_tokens=4) as context,
    ):

        def call():
            context.append(qkv[1][0], qkv[2][0])
            return client.attention(*qkv, strategy="ring")

        first = call()
        with monkeypatch.context() as patch:
            patch.delattr(threading.Thread, "start")
            patch.delattr(_links.Links, "start")
            for _ in range(20):
                assert_identical(call(), first)
