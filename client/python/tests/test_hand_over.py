"""Contexts outlive a server that is told to stop."""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import struct
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
from test_context_faults import SPEC, Q, assert_holds, filled

import ringfold
from bench.soak_contexts import soak
from tests.support.service import ANY_PORTS, PROGRAM, ROOT, free_ports, run, serve, start, wait_for


@contextlib.contextmanager
def serve_at(port, workers, *flags):
    places = f"--listen=127.0.0.1:{port}", "--metrics-listen=127.0.0.1:0"
    with start(
        PROGRAM, "serve", f"--workers={workers}", "--backend=cpu", *places, *flags
    ) as started:
        yield started.await_ready()


def stop(server):
    server.process.terminate()
    assert server.process.wait(60) == 0
    return server.log.read_text()


def test_decoders_go_on_through_kills_and_hand_overs():
    assert soak(decoders=4, faults=3, hand_overs=2) > 4 * 6


def test_an_idle_client_follows_and_forks_still_share():
    with (
        serve(1, "--backend=cpu") as second,
        serve(2, "--backend=cpu", f"--hand-over-to={second.address}") as first,
        ringfold.Client(first.address, retries=0) as client,
    ):
        context = client.context(**SPEC, page_tokens=1024)
        context.append(*filled(1, 4096))
        fork = context.fork()
        stop(first)
        assert second.status()["workers"][0]["context_bytes"] == 4096 * 1024
        fork.append(*filled(3, 4096))
        assert_holds(fork, 8192, 2)
        assert_holds(context, 4096, 1)
        assert context.info.replica_address == second.address


@pytest.mark.parametrize(
    "secret", ["the same secret of the test's", "another secret of the test's"]
)
def test_replicas_know_each_other_and_owners_stay(secret, tmp_path):
    for name, text in ("a", "the same secret of the test's"), ("b", secret), ("tokens", "one\ntwo"):
        (tmp_path / name).write_text(text)
    door, both = (
        f"127.0.0.1:{free_ports(1)[0]}",
        ["--backend=cpu", f"--token-file={tmp_path}/tokens"],
    )
    with (
        serve(1, *both, f"--hand-over-listen={door}", f"--join-secret-file={tmp_path}/b") as second,
        serve(1, *both, f"--hand-over-to={door}", f"--join-secret-file={tmp_path}/a") as first,
        ringfold.Client(first.address, token="one") as client,
        ringfold.Client(second.address, token="one") as owner,
        ringfold.Client(second.address, token="two") as stranger,
    ):
        context = client.context(**SPEC)
        context.append(*filled(1, 5))
        first.process.terminate()
        if "another" in secret:
            wait_for(lambda: "cannot hand over" in first.log.read_text())
            assert owner.contexts() == []
            assert_holds(context, 5, 1)
        else:
            wait_for(lambda: "contexts handed over" in first.log.read_text())
            assert_holds(owner.open_context(context.info), 5, 1)
            with pytest.raises(ringfold.NotFoundError):
                stranger.open_context(context.info).attend(Q)


def test_a_hand_over_beyond_loopback_needs_a_secret():
    for flag in "--hand-over-to=192.0.2.1:7467", "--hand-over-listen=127.0.0.1:0":
        done = run("serve", "--backend=cpu", "--workers=1", *ANY_PORTS, flag)
        assert (done.returncode, "needs --join-secret-file" in done.stderr) == (2, True)


def test_a_replica_without_room_takes_nothing(tmp_path):
    flags = "--backend=cpu", "--drain-timeout=4", f"--state-dir={tmp_path}"
    with (
        serve(1, "--backend=cpu", "--memory-limit=16M") as small,
        serve(1, *flags, f"--hand-over-to={small.address}") as first,
        ringfold.Client(first.address) as client,
    ):
        client.context(**SPEC).append(*filled(1, 20_000))
        assert "cannot hand over" in stop(first)
        wait_for(lambda: not small.status()["workers"][0]["context_bytes"])
    assert (tmp_path / "contexts").stat().st_size > 20_000 * 1024


def test_a_restart_serves_the_state_folder(tmp_path):
    (port,), folder = free_ports(1), tmp_path / "state"
    with (
        ringfold.Client(f"127.0.0.1:{port}") as client,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        with serve_at(port, 2, f"--state-dir={folder}") as server:
            context = client.context(**SPEC)
            context.append(*filled(1, 5000))
            fork = context.fork(3000)
            assert "lost" not in stop(server)
        assert [x.stat().st_mode & 0o777 for x in (folder, *folder.iterdir())] == [0o700, 0o600]
        waiting = pool.submit(fork.append, *filled(3, 3000))
        with serve_at(port, 3, f"--state-dir={folder}"):
            waiting.result()
            assert not (folder / "contexts").exists()
            assert_holds(context, 5000, 1)
            assert_holds(fork, 6000, 2)


def assert_serves_the_samples(server):
    """Each has 5 tokens of 1, and a fork of the first 3 with 3 more tokens of 3."""
    with ringfold.Client(server.address) as client:
        first, fork = sorted(map(client.open_context, client.contexts()), key=lambda x: x.length)
        for context, mean in (first, 1), (fork, 2):
            out, _ = context.attend(Q[..., :4])
            np.testing.assert_allclose(out, mean, rtol=1e-6)
        assert (first.length, fork.length) == (5, 6)


def test_a_state_file_of_version_1(tmp_path):
    shutil.copy(ROOT / "tests/formats/state-1", tmp_path / "contexts")
    with serve(2, "--backend=cpu", f"--state-dir={tmp_path}") as server:
        assert_serves_the_samples(server)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


@pytest.mark.parametrize("has_rebooted", [False, True])
def test_a_journal_of_version_1(has_rebooted, tmp_path):
    """A crash left it. Its first entry names the host's boot, here as zeros."""
    shutil.copytree(ROOT / "tests/formats/journal-1", tmp_path, dirs_exist_ok=True)
    if not has_rebooted:
        (journal,) = (x for x in tmp_path.glob("journal-*") if x.stat().st_size)
        whole, boot = journal.read_bytes(), Path("/proc/sys/kernel/random/boot_id").read_bytes()
        (size,) = struct.unpack_from("<I", whole)
        first = whole[8 : 8 + size].replace(str(uuid.UUID(int=0)).encode(), boot.strip())
        journal.write_bytes(struct.pack("<II", size, crc32c(first)) + first + whole[8 + size :])
    with serve(3, "--backend=cpu", f"--state-dir={tmp_path}") as server:
        assert ("its host has restarted" in server.log.read_text()) == has_rebooted
        if not has_rebooted:
            assert_serves_the_samples(server)


def test_a_restore_begins_again_after_a_worker_dies(tmp_path):
    """The first attempt reads a pipe, and so waits halfway."""
    sample, file = (ROOT / "tests/formats/state-1").read_bytes(), tmp_path / "contexts"
    os.mkfifo(file)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = f"--listen={address}", "--metrics-listen=127.0.0.1:0", f"--state-dir={tmp_path}"
    with (
        start(PROGRAM, "serve", "--workers=2", "--backend=cpu", *flags) as started,
        ringfold.Client(address) as client,
    ):
        with file.open("wb", buffering=0) as pipe:
            file.unlink()
            file.write_bytes(sample)
            pipe.write(sample[: len(sample) // 2])
            os.kill(client.status().workers[1].pid, signal.SIGKILL)
            wait_for(lambda: "group lost" in started.log.read_text())
            with contextlib.suppress(BrokenPipeError):
                pipe.write(sample[len(sample) // 2 :])
        assert_serves_the_samples(started.await_ready())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x[:-3], "truncated"),
        (lambda x: x[:60] + bytes([x[60] ^ 1]) + x[61:], "damaged"),
        (lambda x: x.replace(b"state 1", b"state 2"), "later version"),
    ],
)
def test_a_spoilt_state_file_stops_the_start_and_stays(spoil, words, tmp_path):
    (tmp_path / "contexts").write_bytes(
        spoilt := spoil((ROOT / "tests/formats/state-1").read_bytes())
    )
    done = run("serve", "--backend=cpu", "--workers=1", *ANY_PORTS, f"--state-dir={tmp_path}")
    assert (done.returncode > 0, words in done.stderr) == (True, True)
    assert (tmp_path / "contexts").read_bytes() == spoilt


def test_a_crash_is_told_at_once():
    with (
        serve(1, "--backend=cpu") as server,
        ringfold.Client(server.address, retries=10**6) as client,
    ):
        context = client.context(**SPEC)
        context.append(*filled(1, 5))
        os.kill(server.process.pid, signal.SIGKILL)
        with pytest.raises(ringfold.DataLossError, match="gone with its server"):
            context.attend(Q, timeout=60)
        context.drop()


def test_a_stopping_host_waits_for_the_hand_over(monkeypatch):
    monkeypatch.setenv("RINGFOLD_JOIN_SECRET", "a secret of the test's")
    join, door = (f"127.0.0.1:{port}" for port in free_ports(2))
    group = "--workers=1", "--world-size=2", f"--join-listen={join}", f"--hand-over-to={door}"
    with (
        serve(1, "--backend=cpu", f"--hand-over-listen={door}") as second,
        start(PROGRAM, "serve", "--backend=cpu", *group, *ANY_PORTS) as started,
        start(PROGRAM, "worker", f"--join={join}", "--backend=cpu") as host,
        ringfold.Client((first := started.await_ready()).address) as client,
        ringfold.Client(second.address) as other,
    ):
        context = client.context(**SPEC, page_tokens=8)
        context.append(*filled(1, 30))
        host.process.terminate()
        wait_for(lambda: "is leaving" in client.status().reason)
        context.append(*filled(1, 10))
        assert "contexts handed over" in stop(first)
        assert_holds(other.open_context(context.info), 40, 1)


@pytest.mark.parametrize("way", ["--hand-over-to", "--state-dir"])
def test_pages_that_are_freed_meanwhile_need_no_room(way, tmp_path):
    """The window holds a third of the memory, and turns over in a few steps."""
    flags, (port,), is_done = ["--memory-limit=96M"], free_ports(1), threading.Event()
    target = f"127.0.0.1:{port}" if way == "--hand-over-to" else tmp_path
    with contextlib.ExitStack() as stack:
        if way == "--hand-over-to":
            stack.enter_context(serve_at(port, 1, *flags))
        first = stack.enter_context(serve(1, "--backend=cpu", *flags, f"{way}={target}"))
        client = stack.enter_context(ringfold.Client(first.address, retries=0))
        context = client.context(**SPEC, keep_tokens=24_000)

        def churn():
            with contextlib.suppress(ringfold.UnavailableError):
                while not is_done.is_set():
                    context.append(*filled(1, 8000))

        (thread := threading.Thread(target=churn)).start()
        stack.callback(thread.join)
        stack.callback(is_done.set)
        wait_for(lambda: context.length > 50_000)
        assert "contexts lost" not in stop(first)
        if way == "--state-dir":
            stack.enter_context(serve_at(port, 1, *flags, f"{way}={target}"))
        with ringfold.Client(f"127.0.0.1:{port}") as second:
            assert second.contexts()[0].length > 50_000


def test_a_load_that_ends_in_a_drain_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    whole = (ROOT / "tests/formats/context-1.safetensors").read_bytes()
    with (
        serve(1, "--backend=cpu") as server,
        ringfold.Client(server.address, retries=0) as client,
        client.context(**SPEC),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        loading = pool.submit(client.load_context, tmp_path / "pipe")
        with (tmp_path / "pipe").open("wb") as pipe:
            client.status()  # By then the server has the call.
            server.process.terminate()
            wait_for(lambda: client.status().state == "draining")
            pipe.write(whole)
        with pytest.raises(ringfold.UnavailableError, match="draining"):
            loading.result()
