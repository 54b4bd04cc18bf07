"""Engines and producers in several processes."""

import gc
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from test_client import named, random_request
from torch.distributed.device_mesh import init_device_mesh

import ringfold
from tests.support import hosts, reference
from tests.support.service import STRATEGIES


def open_rank(address=None, **keywords):
    if address is None:
        return ringfold.Engine(1, group=dist.group.WORLD, **keywords)
    return ringfold.Producer(ringfold.Client(address, timeout=120), dist.group.WORLD, **keywords)


def random_holding(rng, kind, length, world):
    """Each rank's tokens."""
    tokens = np.arange(length)
    if kind == "zigzag":
        return [ringfold.shard(tokens, r, world, axis=0, order=kind) for r in range(world)]
    owners = rng.integers(0, world, length)
    owners = np.sort(owners) if kind == "contiguous" else owners
    return [tokens[owners == rank] for rank in range(world)]


def check_random_requests(address, seeds):
    alone = ringfold.Engine(1)
    with open_rank(address) as rank:
        for seed in seeds:
            rng, kind = np.random.default_rng(seed), ("contiguous", "zigzag", "ranges")[seed % 3]
            whole, options = random_request(rng)
            whole |= {name: whole[name].astype(np.float32) for name in "qkv"}
            if "attn_mask" in whole and whole["attn_mask"].dtype != bool:
                whole["attn_mask"] = whole["attn_mask"].astype(np.float32)
            options |= {"lse_layout": "bsh", "dropout": 0.3 * (seed % 2), "seed": seed}
            want = alone.attention(**whole, **options)
            dout = reference.normal(rng, want.out.shape, "float32")
            wanted = alone.backward(**whole, out=want.out, lse=want.lse, dout=dout, **options)

            queries, keys = (
                random_holding(rng, kind, whole[x].shape[-3], rank.world)[rank.rank] for x in "qk"
            )
            own = whole | {x: whole[x].take(queries if x == "q" else keys, -3) for x in "qkv"}
            options["strategy"] = STRATEGIES[seed % len(STRATEGIES)]
            if kind == "ranges":
                options["ranges"], options["kv_ranges"] = (
                    [(i, i + 1) for i in x] for x in (queries, keys)
                )
            else:
                options["order"] = kind
            out, lse = rank.attention(**own, **options)
            got = rank.backward(**own, out=out, lse=lse, dout=dout.take(queries, -3), **options)
            pairs = [(out, want.out.take(queries, -3)), (lse, want.lse.take(queries, -2))]
            for a, b, tokens in zip(got, wanted, (queries, keys, keys), strict=True):
                pairs.append((a, b.take(tokens, -3)))
            if "sinks" in whole:
                pairs.append((np.sum(rank.all_gather(got.dsinks.tolist()), 0), wanted.dsinks))
            for a, b in pairs:
                error = reference.FLOAT32_ERROR
                np.testing.assert_allclose(a, b, rtol=error, atol=error, err_msg=f"seed {seed}")


@pytest.mark.parametrize("world", [2, 3, 4])
def test_engines_give_what_one_does(world):
    run_ranks(world, check_random_requests, None, range(100 * world, 100 * world + 84))


def test_producers_give_what_an_engine_does(server):
    run_ranks(3, check_random_requests, server.address, range(42))


def own_tokens(rank, seed=0, tokens=12):
    rng = np.random.default_rng(seed)
    qkv = [reference.normal(rng, (1, tokens, 2, 8), "float32") for _ in "qkv"]
    return named(qkv), [ringfold.shard(x, rank.rank, rank.world, axis=1) for x in qkv]


def check_a_call(rank, seed=0, **options):
    whole, own = own_tokens(rank, seed)
    out, lse = rank.attention(*own, causal=True, **options)
    rows = ringfold.shard(np.arange(12), rank.rank, rank.world, axis=0)
    want = reference.attend(whole, reference.Options(causal=True), rows)
    want.check(*reference.by_row({"out": out, "lse": lse}))


def disagree(address):
    with open_rank(address) as rank:
        q, k, v = own_tokens(rank)[1]
        out, lse = rank.attention(q, k, v)
        mask = np.ones((1, 12), bool)
        usual = {"key_mask": mask}

        def varlen(q, k, v, *others, **keywords):
            qkv = map(torch.tensor, (q, k, v))
            return ringfold.torch.ring_flash_attn_varlen_func(*qkv, *others, **keywords)

        odd_calls = [
            (lambda: rank.attention(q, k, v, **usual, causal=True), "about causal: it is False"),
            (lambda: rank.attention(q, k, v, key_mask=~mask), "about key_mask: .* checksum"),
            (lambda: rank.attention(q, k, v), "about key_mask: .* missing on rank 1"),
            (lambda: rank.attention(q[..., :4], k, v, **usual), r"about q: .*tokens,2,4\]"),
            (lambda: rank.attention(q, k, v, **usual, order="zigzag"), "about the order of q"),
            (lambda: rank.backward(q, k, v, out, lse, out, **usual), "about the call"),
            (lambda: rank.all_gather(0), "about the call"),
            (lambda: varlen(q[0], k[0], v[0], torch.tensor([0, 4]), 3, client=rank), "max_seqlen"),
            (lambda: rank.attention(q, k, v, window=3), "window is 3"),
            (lambda: rank.attention(q, k, v, casual=True), "unknown keyword"),
            (lambda: rank.attention(q, k, v[:, 1:], **usual), "v has 3 tokens"),
            (lambda: rank.attention(q, k, v, **usual, timeout=-1), "timeout is -1"),
            (lambda: rank.attention(q, k, v, **usual, path="shared"), "path is 'shared'"),
            (lambda: rank.attention(q, k[:, 1:], v[:, 1:], **usual), "key_mask"),
        ]
        for odd_call, words in odd_calls:
            call = odd_call if rank.rank == 1 else lambda: rank.attention(q, k, v, **usual)
            with pytest.raises((ringfold.InvalidArgumentError, TypeError), match=words):
                call()
            check_a_call(rank)
        with pytest.raises(ringfold.InvalidArgumentError, match=r"hold \[1, 2, 3\] tokens"):
            rank.attention(*(x[:, : rank.rank + 1] for x in (q, k, v)), order="zigzag")
        with pytest.raises(ringfold.InvalidArgumentError, match="ranges of two ranks"):
            rank.attention(q, k, v, ranges=[(0, 4)])
        check_a_call(rank, share=ringfold.Share("any", rank.rank, rank.world))
        seed = rank.attention(q, k, v, dropout=0.5).summary.seed
        assert rank.all_gather(seed) == [seed] * 3
        if rank.rank == 2:  # A merge is not collective.
            np.testing.assert_array_equal(rank.merge([(out, lse)]).out, out)
        check_a_call(rank)


@pytest.mark.parametrize("uses_server", [False, True])
def test_a_disagreement_is_an_error_on_every_rank_and_ends_only_the_call(server, uses_server):
    run_ranks(3, disagree, server.address if uses_server else None)


def meet_fault(victim, fault, is_in_run):
    engine = open_rank()
    check_a_call(engine)

    def strike(*_):
        if fault == "close":
            return engine.close()
        if fault == "raise":
            raise KeyError("from progress")
        os.kill(os.getpid(), signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)

    x = np.ones((1, 8192, 2, 128), np.float32)
    if engine.rank == victim and not is_in_run:
        return strike()
    errors = []
    for _ in range(2):
        with pytest.raises((ringfold.UnavailableError, KeyError)) as caught:
            engine.attention(
                x, x, x, strategy="ring", progress=strike if engine.rank == victim else None
            )
        errors.append(str(caught.value))
    engine.close()
    return errors


@pytest.mark.parametrize(
    ("victim", "fault", "is_in_run", "words"),
    [
        (0, "kill", False, "rank 0"),
        (2, "kill", False, "rank 2"),
        (0, "kill", True, "rank 0"),
        (1, "kill", True, "rank 1"),
        (1, "freeze", True, "rank 1 has been silent"),
        (1, "raise", True, "rank 1"),
        (1, "close", False, "rank 1 has closed its engine"),
    ],
)
def test_a_fault_in_one_rank_is_an_error_on_the_others(victim, fault, is_in_run, words):
    results = run_ranks(3, meet_fault, victim, fault, is_in_run, absent=[victim], seconds=120)
    errors = [error for x in results if x is not None for error in x]
    assert len(errors) == 4
    assert all(words in error for error in errors), errors


def wait_in_vain():
    engine = open_rank()
    if engine.rank == 0:
        with pytest.raises(ringfold.DeadlineExceededError, match="did not make the call"):
            check_a_call(engine, timeout=0.3)
    dist.barrier()
    with pytest.raises(ringfold.UnavailableError, match="rank 0 gave up"):
        check_a_call(engine)


def test_a_rank_that_never_calls_meets_the_timeout():
    run_ranks(2, wait_in_vain)


def lose_a_producer(address):
    producer = open_rank(address)
    check_a_call(producer)
    dist.barrier()
    if producer.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ringfold.UnavailableError, match="process group has failed"):
        check_a_call(producer)


def test_a_dead_producer_is_an_error_on_the_others(server):
    run_ranks(2, lose_a_producer, server.address, absent=[1], seconds=120)


def use_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "context"))
    with pytest.raises(ringfold.InvalidArgumentError, match="a mesh of one axis"):
        ringfold.Engine(group=mesh)
    engines = [ringfold.Engine(group=mesh[name]) for name in ("data", "context")]
    seeds = mesh.get_coordinate()[::-1]
    dist.barrier()
    dist.destroy_process_group()
    for engine, seed in zip(engines, seeds, strict=True):
        check_a_call(engine, seed)
    return [(engine.rank, engine.world) for engine in engines]


def test_groups_of_a_mesh_are_needed_only_at_the_start():
    assert run_ranks(4, use_a_mesh) == [[(r // 2, 2), (r % 2, 2)] for r in range(4)]


def leave_the_process_alone():
    def state():
        signals = re.findall(r"Sig(?:Cgt|Ign|Blk).*", Path("/proc/self/status").read_text())
        return signals, subprocess.check_output("env")

    before = state()
    with open_rank() as engine:
        check_a_call(engine)
        assert "libucs" in Path("/proc/self/maps").read_text()
        assert state() == before


def test_signals_and_the_environment_are_left_alone():
    run_ranks(2, leave_the_process_alone)


def fork_and_go_on():
    engine = open_rank()
    check_a_call(engine)
    if (child := os.fork()) == 0:
        with pytest.raises(ringfold.FailedPreconditionError, match="fork"):
            check_a_call(engine)
        del engine
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    check_a_call(engine)


def test_a_forked_child_leaves_the_group_alone():
    run_ranks(2, fork_and_go_on)


def test_ranks_on_two_hosts(tmp_path):
    program = (
        "import sys, torch.distributed as dist, test_ranks\n"
        "dist.init_process_group('gloo', sys.argv[1], world_size=2, rank=int(sys.argv[2]))\n"
        "test_ranks.check_a_call(test_ranks.open_rank())\n"
    )
    try:
        with hosts.make_hosts(2) as pair:
            processes = [
                subprocess.Popen(
                    [
                        *host.prefix,
                        "GLOO_SOCKET_IFNAME=cable",
                        "timeout",
                        "200",
                        sys.executable,
                        "-c",
                        program,
                        f"file://{tmp_path}/store",
                        str(rank),
                    ],
                    cwd=Path(__file__).parent,
                )
                for rank, host in enumerate(pair)
            ]
            assert [process.wait() for process in processes] == [0, 0]
    except hosts.NoPrivilegeError as error:
        pytest.skip(str(error))
