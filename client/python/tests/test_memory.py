"""A request stays within the memory limit, or fails early and alone."""

import concurrent.futures
import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ringfold
from ringfold import _arrays, _rings
from tests.support.service import peak_resident_bytes, serve, wait_for

MIB = 2**20
FIXED = ["--backend=cpu", "--hardware=cpu", "--threads=1"]


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


@contextlib.contextmanager
def growth_below(pid, limit):
    before = peak_resident_bytes(pid)
    yield
    assert peak_resident_bytes(pid) - before < limit


@contextlib.contextmanager
def capped(pid):
    """Leaves a process no address space for a mapping of 2 MiB."""
    size = 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmSize:")[1].split()[0])
    former = resource.prlimit(pid, resource.RLIMIT_AS)
    resource.prlimit(pid, resource.RLIMIT_AS, (size + MIB, former[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, former)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_small_job_that_gets_no_memory_fails_alone(workers):
    with serve(workers, *FIXED) as server, ringfold.Client(server.address, retries=0) as client:
        spec = {"kv_heads": 1, "head_dim": 128, "dtype": "float32"}
        kept, q = client.context(**spec, page_tokens=4), np.zeros((1, 1, 128), np.float32)
        kept.append(ones(4, 1, 128), ones(4, 1, 128))
        # Its inputs and results are small, but its float32 sums are not.
        wide = np.ones((220, 4, 1), np.float16), np.ones((2, 1, 1), np.float16)
        wide += (np.ones((2, 1, 576), np.float16),)
        epoch = client.status().epoch
        with capped(server.worker_pids()[-1]):
            # Of two workers, the last has yet to map its slab, while the first waits for it.
            new = q, ones(4, 1, 128), ones(4, 1, 128)
            call, tensors = (client.attention, wide) if workers == 1 else (kept.extend, new)
            with pytest.raises(ringfold.ResourceExhaustedError, match="cannot allocate"):
                call(*tensors)
            assert np.exp(kept.attend(q).lse.item()) == pytest.approx(4)
        assert np.exp(kept.extend(*new).lse.item()) == pytest.approx(8)
        np.testing.assert_allclose(client.attention(*wide).out, 1)
        assert client.status().epoch == epoch


def test_an_append_that_waits_for_memory_stalls_nobody():
    with (
        serve(1, "--memory-limit=256M", *FIXED) as server,
        concurrent.futures.ThreadPoolExecutor() as threads,
        ringfold.Client(server.address, retries=0) as client,
    ):
        context = client.context(kv_heads=1, head_dim=128, dtype="float32", page_tokens=1024)
        # It holds 147 MiB for hours, and the append needs 116 MiB for pages and as much on the way.
        threads.submit(client.attention, *[ones(147 * MIB // 20, 1, 1)] * 3)
        wait_for(lambda: client.status().running_requests)
        threads.submit(context.append, *[ones(116 * 1024, 1, 128)] * 2)
        wait_for(lambda: client.status().waiting_requests)
        np.testing.assert_allclose(client.attention(*[ones(4, 1, 8)] * 3, timeout=30).out, 1)
        assert client.status().waiting_requests == 1


def test_the_tiles_of_a_long_backward_pass_are_not_listed_first():
    x, lse = ones(2**23, 1, 1), ones(1, 2**23)

    def stop(phase, fraction):
        if phase == "compute" and fraction > 0:
            raise InterruptedError

    with (
        serve(1, "--memory-limit=1G", *FIXED) as server,
        ringfold.Client(server.address, retries=0) as client,
        growth_below(server.worker_pids()[0], 1024 * MIB),
        pytest.raises(InterruptedError),
    ):
        client.backward(x, x, x, x, lse, x, progress=stop)


def test_a_request_that_ends_two_epochs_is_not_retried():
    with serve(1, *FIXED) as server, ringfold.Client(server.address, retries=20) as client:
        killed = set()

        def strike(phase, fraction):
            if phase == "compute":
                for pid in set(server.worker_pids()) - killed:
                    killed.add(pid)
                    os.kill(pid, signal.SIGKILL)

        with pytest.raises(ringfold.UnavailableError, match="not retried"):
            client.attention(*[ones(2**20, 1, 1)] * 3, progress=strike, timeout=100)
        assert len(killed) == 2


@pytest.mark.parametrize("by", ["position_ids", "cu_seqlens_q"])
def test_documents_count_against_the_limit(by):
    def attend(count):
        ids = np.zeros(count, np.int8) if by == "position_ids" else np.arange(count + 1)
        return client.attention(*[ones(count, 1, 1)] * 3, **{by: ids})

    with (
        serve(1, "--memory-limit=256M", *FIXED) as server,
        ringfold.Client(server.address) as client,
        growth_below(server.worker_pids()[0], 256 * MIB),
    ):
        refusal = pytest.raises(ringfold.ResourceExhaustedError, match="sequences")
        with growth_below(server.process.pid, 100 * MIB), refusal:
            attend(2**22)
        assert (attend(2**20).out == 1).all()


def test_too_many_documents_are_refused_before_they_are_built():
    count = 2**25 + 1
    with (
        serve(1, *FIXED) as server,
        ringfold.Client(server.address) as client,
        growth_below(server.process.pid, 200 * MIB),
        pytest.raises(ringfold.InvalidArgumentError, match="more documents than the limit"),
    ):
        client.attention(*[ones(count, 1, 1)] * 3, position_ids=np.zeros(count, np.int8))


def test_a_refusal_stops_the_copy_into_shared_memory(monkeypatch):
    copied, copy = [], _arrays.copy
    monkeypatch.setattr(_arrays, "copy", lambda x, to: copied.append(x.nbytes) or copy(x, to))
    with (
        serve(1, "--memory-limit=256M", *FIXED) as server,
        ringfold.Client(server.address, path="shared") as client,
        pytest.raises(ringfold.ResourceExhaustedError, match="too large"),
    ):
        client.attention(*[ones(2**20, 1, 512)] * 3)
    assert sum(copied) <= 64 * MIB  # Of 6 GiB.


def test_a_slow_copy_through_shared_memory_is_no_stall(monkeypatch):
    monkeypatch.setattr(_rings, "SLOT_BYTES", 2**17)
    with (
        serve(1, "--stall-timeout=2", *FIXED) as server,
        ringfold.Client(server.address, path="shared") as client,
    ):
        x = ones(2**13, 1, 128)

        def dawdle(phase, fraction):
            time.sleep(0.08 if phase == "download" else 0.025)

        out, _ = client.attention(x, x, x, window=(0, 0), progress=dawdle)
        np.testing.assert_allclose(out, 1, rtol=1e-5)


def test_the_files_of_a_killed_client_go_with_it(tmp_path, without_lending):
    script = "import ringfold, sys; ringfold._offers.Offer.socket = ''\n"
    script += "r = ringfold.Client(sys.argv[1]).region(99); print(); input()"
    (foreign := tmp_path / f"ringfold-{'0' * 32}").write_text("of a client that takes no lock")
    with (
        serve(1, f"--shared-memory={tmp_path}", *FIXED) as server,
        ringfold.Client(server.address) as client,
        client.region(64) as living,
        subprocess.Popen(
            [sys.executable, "-uc", script, server.address],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as doomed,
    ):
        doomed.stdout.readline()
        assert len(list(tmp_path.iterdir())) == 3
        doomed.kill()
        wait_for(lambda: len(list(tmp_path.iterdir())) < 3, 10)
        assert set(tmp_path.iterdir()) == {foreign, Path(living.path)}
