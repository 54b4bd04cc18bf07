"""Contexts outlive a host, and their coordinator. Each supervisor here stands for a host."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_context_faults import SPEC, Q, assert_holds, filled

import ringfold
from bench.soak_contexts import Decoders
from tests.support.hosts import NoPrivilegeError, make_hosts
from tests.support.service import ANY_PORTS, PROGRAM, free_ports, run, start, wait_for

MIB = 1 << 20  # It holds 1024 tokens.


class Fleet(contextlib.ExitStack):
    """Coordinators that follow one another at one address, and the hosts that join them."""

    def __init__(self):
        super().__init__()
        self.address, self.join = (f"127.0.0.1:{port}" for port in free_ports(2))
        self.client = self.enter_context(ringfold.Client(self.address))

    def serve(self, workers, world, *flags):
        flags += f"--listen={self.address}", "--metrics-listen=127.0.0.1:0", "--backend=cpu"
        flags += f"--workers={workers}", "--heartbeat-timeout=4", "--drain-timeout=1"
        if world > workers:
            flags += f"--world-size={world}", f"--join-listen={self.join}"
        return self.enter_context(start(PROGRAM, "serve", *flags)).await_ready()

    def host(self, *flags):
        flags += f"--join={self.join}", "--backend=cpu", "--drain-timeout=0.1"
        return self.enter_context(start(PROGRAM, "worker", *flags))

    def spare(self):
        host = self.host()
        wait_for(lambda: "the group is full" in host.log.read_text())
        return host

    def context(self, value, count, **options):
        context = self.client.context(**SPEC, **options)
        context.append(*filled(value, count))
        return context

    def held(self):
        return sum(worker.context_bytes for worker in self.client.status().workers)


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.setenv("RINGFOLD_JOIN_SECRET", "a secret of the test's")
    with Fleet() as made:
        yield made


def crash(started):
    started.process.kill()
    started.process.wait()


def children(started):
    lists = Path(f"/proc/{started.process.pid}/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


def bytes_in(host, name):
    """Of those files in its supervisor's RAM."""
    files = Path(f"/proc/{host.process.pid}/fd").iterdir()
    return sum(512 * x.stat().st_blocks for x in files if f"memfd:{name}" in str(x.readlink()))


def test_decoders_go_on_while_each_host_is_lost_in_turn(fleet):
    pick, hosts = random.Random(0), [fleet.host(), fleet.host()]
    server = fleet.serve(1, 3)
    with Decoders(server.address, 4) as load:
        for _ in range(2):
            for index, host in enumerate(hosts):
                load.await_steps(pick)
                crash(host)
                hosts[index] = fleet.host()
            load.await_steps(pick)
            crash(server)
            server = fleet.serve(1, 3)
        load.await_steps(pick)
    wait_for(lambda: fleet.held() == 0)


def test_decoders_go_on_through_crashes_with_a_state_folder(fleet, tmp_path):
    pick, server = random.Random(0), fleet.serve(2, 2, f"--state-dir={tmp_path}")
    with Decoders(server.address, 4) as load:
        for workers in 1, 3, 2:
            load.await_steps(pick)
            crash(server)
            server = fleet.serve(workers, workers, f"--state-dir={tmp_path}")
        load.await_steps(pick)
    wait_for(lambda: fleet.held() == 0)
    assert {x.stat().st_mode & 0o777 for x in tmp_path.iterdir()} == {0o600}
    server.process.terminate()
    assert (server.process.wait(60), list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize("keeper", ["peer", "folder"])
def test_the_copies_of_small_steps_have_every_byte(fleet, tmp_path, keeper):
    """The coordinator makes those itself, from the inputs, unless they are in 8 bits."""
    rng, hosts = np.random.default_rng(0), [fleet.host(), fleet.host()] if keeper == "peer" else []
    group = (0, 2) if hosts else (2, 2, f"--state-dir={tmp_path}/state")
    server, contexts = fleet.serve(*group), []
    for form in {}, {"latent": True}, {"storage": "float8_e4m3"}, {"keep_tokens": 6}:
        spec = {"kv_heads": 3, "head_dim": 12, "value_dim": 5, "dtype": "float16", "page_tokens": 4}
        own = [fleet.client.context(**spec, **form) for _ in range(2)]
        for step in range(8):
            if step == 4:
                own.append(own[0].fork(own[0].length - 1))
                own[1].truncate(own[1].length - 1)
            counts = rng.integers(step < 4, 7, len(own)).tolist()
            k, v = (rng.normal(size=(sum(counts), 3, dim)).astype("float16") for dim in (12, 5))
            fleet.client.step(own, None, k, None if "latent" in form else v, appended=counts)
        contexts += own

    def saved():
        for context in contexts:
            context.save(tmp_path / "saved")
            yield (tmp_path / "saved").read_bytes()

    before = list(saved())
    for lost in hosts or [server]:
        crash(lost)
        fleet.host() if hosts else fleet.serve(*group)
        assert list(saved()) == before


def test_a_small_append_whose_copy_cannot_be_written_is_refused(fleet):
    host = fleet.host()
    fleet.serve(1, 2)
    context = fleet.context(1, 2, page_tokens=4)
    if not bytes_in(host, "copies"):  # The next page goes to the other worker.
        context.append(*filled(1, 3))
    length = context.length
    (worker,), epoch = children(host), fleet.client.status().epoch
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    with pytest.raises(ringfold.ResourceExhaustedError, match="the contexts' file 'copies'"):
        context.append(*filled(9, 1))
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    context.append(*filled(3, length))
    assert fleet.client.status().epoch == epoch
    assert_holds(context, 2 * length, 2)


def test_hosts_are_lost_in_network_namespaces():
    try:
        with make_hosts(1):
            pass
    except NoPrivilegeError as error:
        pytest.skip(str(error))
    flags = "--decoders=4", "--faults=0", "--hand-overs=0", "--lost-hosts=3"
    said = subprocess.check_output([sys.executable, "-m", "bench.soak_contexts", *flags], text=True)
    assert "through 3 lost hosts" in said


def test_copies_count_and_are_freed(fleet):
    host = fleet.host("--memory-limit=32M")
    fleet.serve(1, 2, "--memory-limit=32M")
    context = fleet.context(1, 12 * 1024)
    fork = context.fork()
    assert (fleet.held(), bytes_in(host, "copies")) == (24 * MIB, 6 * MIB)
    with pytest.raises(ringfold.ResourceExhaustedError, match="full"):
        context.append(*filled(1, 18 * 1024))
    context.drop()
    fork.drop()
    wait_for(lambda: (fleet.held(), bytes_in(host, "copies")) == (0, 0))


def test_copies_have_a_limit_of_their_own_where_pages_are_not_in_ram(fleet):
    """A supervisor gives its GPUs' workers that flag."""
    limits = "--memory-limit=64M", "--copy-limit=4M"
    fleet.enter_context(start(PROGRAM, "rank", f"--join={fleet.join}", "--backend=cpu", *limits))
    fleet.serve(1, 2)
    context = fleet.context(1, 8 * 1024)
    assert fleet.held() == (8 + 4) * MIB
    with pytest.raises(ringfold.ResourceExhaustedError, match="RAM for a copy"):
        context.append(*filled(1, 4 * 1024))
    assert_holds(context, 8 * 1024, 1)


def test_a_successor_has_forks_windows_loads_and_versions_as_they_were(fleet, tmp_path):
    fleet.host("--workers=2")
    server = fleet.serve(0, 2)
    context, window = fleet.context(1, 5000, page_tokens=4), fleet.context(1, 50, keep_tokens=40)
    fork = context.fork(3002)
    fork.append(*filled(3, 3002))
    context.truncate(4001)
    context.save(tmp_path / "saved")
    loaded = fleet.client.load_context(tmp_path / "saved")
    for _ in range(3):
        window.append(*filled(2, 30))
    fleet.context(1, 10).drop()

    def described():
        return [
            (x.id, x.length, x.version, x.evicted) for x in fleet.client.contexts()
        ], fleet.held()

    before = described()
    for _ in range(2):  # From the changes, and then from a snapshot.
        crash(server)
        server = fleet.serve(0, 2)
        assert described() == before
    assert server.metrics()["ringfold_contexts_recovered_total"] == 4
    assert_holds(context, 4001, 1)
    assert_holds(loaded, 4001, 1)
    assert_holds(fork, 6004, 2)
    assert window.attend(Q, window=(40, 0)).out.min() == pytest.approx(2)


def test_a_spare_waits_for_a_worker_that_restarts_and_replaces_a_host_that_does_not(fleet):
    host = fleet.host()
    server = fleet.serve(1, 2)
    context, spare = fleet.context(1, 100, page_tokens=8), fleet.spare()
    os.kill(*children(host), signal.SIGKILL)
    assert_holds(context, 100, 1)
    assert children(host)[0] in server.worker_pids()
    crash(host)
    assert_holds(context, 100, 1)
    assert children(spare)[0] in server.worker_pids()


def test_the_journal_of_a_host_that_was_replaced_is_not_believed(fleet):
    hosts = [fleet.host() for _ in range(3)]
    server = fleet.serve(0, 3)
    context = fleet.context(1, 100, page_tokens=8)
    (keeper,) = (x for x in hosts if bytes_in(x, "journal"))
    frozen = keeper.process.pid, *children(keeper)
    try:
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        hosts[hosts.index(keeper)] = fleet.host()
        context.truncate(0)
        context.append(*filled(3, 100))
        crash(server)
        crash(*(x for x in hosts if bytes_in(x, "journal")))
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    assert "have been in a later group" in fleet.serve(0, 3).log.read_text()
    assert fleet.client.contexts() == []


def test_without_copies_only_the_contexts_of_a_lost_host_are_lost(fleet):
    host = fleet.host()
    server = fleet.serve(1, 2, "--no-copies")
    # On one rank, on the other, and on both.
    contexts = [fleet.context(1, length, page_tokens=8) for length in (8, 8, 16)]
    crash(host)
    fleet.host()
    with pytest.raises(ringfold.DataLossError, match="lost with a worker's memory: rank"):
        contexts[2].attend(Q)
    (survivor,) = map(fleet.client.open_context, fleet.client.contexts())
    survivor.append(*filled(1, 9))
    assert_holds(survivor, 17, 1)
    wait_for(lambda: server.metrics()['ringfold_contexts_ended_total{reason="lost"}'] == 2)
    assert server.metrics()["ringfold_contexts_recovered_total"] == 1


def test_contexts_that_were_handed_over_do_not_come_back(fleet, tmp_path):
    door = f"127.0.0.1:{free_ports(1)[0]}"
    other = "--workers=1", "--backend=cpu", *ANY_PORTS, f"--state-dir={tmp_path}"
    second = fleet.enter_context(start(PROGRAM, "serve", *other, f"--hand-over-listen={door}"))
    fleet.host()
    first = fleet.serve(1, 2, f"--hand-over-to={door}")
    second.await_ready()
    info = fleet.context(1, 100).info
    first.process.terminate()
    first.process.wait(60)
    crash(second)
    third = fleet.serve(1, 2)
    assert fleet.client.contexts() == []
    crash(third)
    fleet.serve(1, 1, f"--state-dir={tmp_path}")
    (found,) = fleet.client.contexts()
    assert found.id == info.id
    assert_holds(fleet.client.open_context(found), 100, 1)


def test_the_journal_stays_short(fleet, tmp_path):
    server = fleet.serve(1, 1, f"--state-dir={tmp_path}")
    contexts = [fleet.client.context(**SPEC) for _ in range(200)]
    files = [tmp_path / f"journal-{x}" for x in (0, 1)]
    (later,) = (x for x in files if x.stat().st_size == 0)
    while later.stat().st_size == 0:
        fleet.client.step(contexts, None, *filled(1, 200))
    fleet.client.step(contexts, None, *filled(1, 200))
    crash(server)
    assert sum(x.stat().st_size for x in files) < MIB
    fleet.serve(1, 1, f"--state-dir={tmp_path}")
    assert_holds(contexts[-1], contexts[-1].length, 1)


def test_a_start_without_room_leaves_the_folder_as_it_is(fleet, tmp_path):
    server = fleet.serve(1, 1, f"--state-dir={tmp_path}")
    context = fleet.context(1, 20_000)
    crash(server)
    flags = "--backend=cpu", "--workers=1", "--memory-limit=16M", f"--state-dir={tmp_path}"
    done = run("serve", *flags, *ANY_PORTS)
    assert (done.returncode > 0, "do not fit" in done.stderr) == (True, True)
    fleet.serve(1, 1, f"--state-dir={tmp_path}")
    assert_holds(context, 20_000, 1)


@pytest.mark.parametrize("fault", ["torn", "damaged"])
def test_a_spoilt_journal(fault, fleet, tmp_path):
    server = fleet.serve(1, 1, f"--state-dir={tmp_path}")
    fleet.context(1, 5).append(*filled(3, 5))
    crash(server)
    (journal,) = (x for x in tmp_path.glob("journal-*") if x.stat().st_size)
    whole = journal.read_bytes()
    journal.write_bytes(whole[:-1] + (b"" if fault == "torn" else bytes([whole[-1] ^ 1])))
    server = fleet.serve(1, 1, f"--state-dir={tmp_path}")
    assert [x.length for x in fleet.client.contexts()] == ([5] if fault == "torn" else [])
    assert ("it is damaged" in server.log.read_text()) == (fault == "damaged")


def test_a_full_disk_refuses_an_append_and_leaves_no_untrue_journal(fleet, tmp_path):
    server = fleet.serve(1, 1, f"--state-dir={tmp_path}")
    context = fleet.context(1, 5)

    def limit_files(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit_files(MIB)
    with pytest.raises(ringfold.RingfoldError, match="cannot write the contexts' file 'copies'"):
        context.append(*filled(9, 2000))
    limit_files(1)
    context.truncate(4)
    assert [x.stat().st_size <= 1 for x in tmp_path.glob("journal-*")] == [True, True]
    limit_files(resource.RLIM_INFINITY)
    wait_for(lambda: any(x.stat().st_size > 1 for x in tmp_path.glob("journal-*")))
    context.append(*filled(3, 4))
    crash(server)
    fleet.serve(1, 1, f"--state-dir={tmp_path}")
    assert_holds(context, 8, 2)
