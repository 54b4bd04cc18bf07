"""Groups whose workers join from other hosts."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.error
from pathlib import Path

import pytest
from helpers import FIXED, check, grpcurl, long_call, qkv
from safetensors.numpy import load_file

from tests.support.hosts import NoPrivilegeError, make_hosts
from tests.support.reference import Options
from tests.support.service import (
    ANY_PORTS,
    PROGRAM,
    Server,
    free_ports,
    is_gone,
    run,
    start,
    wait_for,
)

SECRET = "shared-0123456789abcdef"


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("RINGFOLD_JOIN_SECRET", SECRET)


@pytest.fixture
def join():
    return f"127.0.0.1:{free_ports(1)[0]}"


@contextlib.contextmanager
def coordinator(join, local, world, *flags, backend="cpu"):
    """Yields as soon as it listens."""
    group = [
        f"--workers={local}",
        f"--world-size={world}",
        f"--backend={backend}",
        "--hardware=cpu",
    ]
    with start(PROGRAM, "serve", *group, f"--join-listen={join}", *ANY_PORTS, *flags) as started:
        wait_for(lambda: "waiting for workers" in started.log.read_text())
        found = re.search(r'grpc="(\S+)" metrics="(\S+)"', started.log.read_text())
        yield Server(started.process, *found.groups(), started.log)


def workers(join, *flags):
    return start(PROGRAM, "worker", "--join", join, "--backend=cpu", "--threads=1", *flags)


@pytest.fixture
def assert_serves(save, call):
    def assert_serves(server):
        for strategy in "zigzag", "ulysses":
            got = call("attend", save(qkv(99)), "--causal", "--strategy", strategy, on=server)
            check(qkv(99), Options(causal=True), got)

    return assert_serves


def test_status_says_what_is_missing_and_only_readiness_waits(join, assert_serves):
    with coordinator(join, 1, 4) as server, workers(join, "--workers=2", "--memory-limit=5MiB"):
        wait_for(lambda: len(server.status()["workers"]) == 3)
        status = server.status()
        assert status["state"] == "forming"
        assert re.search("3 of 4 .* 0 local and 1 remote are missing", status["reason"])
        assert "NOT_SERVING" in grpcurl(server, "grpc.health.v1.Health/Check").stdout
        with pytest.raises(urllib.error.HTTPError, match="503"):
            server.get("/readyz")
        assert server.get("/healthz") == "alive\n"
        with workers(join):
            server.await_epoch_after(0)
            assert server.get("/readyz") == "ready\n"
            assert {w["memory_limit_bytes"] for w in server.status()["workers"]} == {5 << 20}
            assert_serves(server)
        with pytest.raises(urllib.error.HTTPError, match="503"):
            server.get("/readyz")
        assert server.get("/healthz") == "alive\n"


def test_workers_may_start_first_and_rejoin_a_restarted_coordinator(join, assert_serves):
    with workers(join, "--workers=2", "--log-level=debug") as remote:
        wait_for(lambda: "waiting to join" in remote.log.read_text())
        pids = []
        for _ in range(2):
            with coordinator(join, 0, 2, "--log-level=debug") as server:
                server.await_epoch_after(0)
                assert_serves(server)
                pids.append(server.worker_pids())
                server.process.kill()
                assert SECRET not in server.log.read_text() + remote.log.read_text()
        assert pids[0] == pids[1]
        remote.process.kill()
        wait_for(lambda: all(map(is_gone, pids[0])))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_remote_worker_is_replaced_too(fault, join, assert_serves):
    with (
        coordinator(join, 0, 2, "--heartbeat-timeout=3") as server,
        workers(join, "--workers=2"),
    ):
        server.await_epoch_after(0)
        with long_call(server) as process:
            os.kill(server.worker_pids()[1], fault)
            assert process.wait(60) == 1
            assert "rank 1" in process.stderr.read()
        server.await_epoch_after(1)
        assert_serves(server)


def test_a_leaving_host_lets_calls_finish_and_a_spare_takes_its_place(join, assert_serves):
    with coordinator(join, 1, 2) as server, workers(join, "--drain-timeout=600") as leaver:
        server.await_epoch_after(0)
        with workers(join) as spare:
            wait_for(lambda: "the group is full" in spare.log.read_text())
            with long_call(server) as process:
                leaver.process.terminate()
                wait_for(lambda: "is leaving" in server.status()["reason"])
                assert (process.poll(), leaver.process.poll()) == (None, None)
            assert leaver.process.wait(60) == 0
            server.await_epoch_after(1)
            assert_serves(server)
            assert server.metrics()["ringfold_group_restarts_total"] == 0


def test_other_secrets_backends_and_versions_are_refused(join, tmp_path):
    version = run("--version").stdout.split()[1]
    other = shutil.copy(PROGRAM, tmp_path / "other")
    other.write_bytes(
        PROGRAM.read_bytes().replace(f"{version}\0".encode(), b"9" * len(version) + b"\0")
    )
    (tmp_path / "secret").write_text(SECRET + "!")
    with coordinator(join, 0, 1, backend="cuda") as server:
        for program, flags, reason in [
            (PROGRAM, ["--join-secret-file", tmp_path / "secret"], "its join secret is another"),
            (PROGRAM, [], "with the backend 'cpu'; expected cuda"),
            (other, [], f"; expected {version}"),
        ]:
            with start(program, "worker", "--join", join, "--backend=cpu", *flags) as refused:
                assert refused.process.wait(60) == 1
                assert reason in refused.log.read_text()
        assert "it refused a worker" in server.status()["reason"]
        assert server.status()["workers"] == []


@pytest.mark.parametrize(
    ("secret", "command", "message"),
    [
        ("", "serve --workers=1 --world-size=2", "RINGFOLD_JOIN_SECRET"),
        ("short", "worker --join=127.0.0.1:1", "at least 16 characters"),
        (SECRET, "worker --join=nowhere", "--join: 'nowhere' is not an address"),
        (SECRET, "serve --workers=3 --world-size=2", "--world-size is 2"),
        (SECRET, "serve --workers=0", "needs --world-size"),
        (SECRET, "serve --join-listen=127.0.0.1:0", "go with --world-size"),
    ],
)
def test_flags_that_cannot_work(secret, command, message, monkeypatch):
    monkeypatch.setenv("RINGFOLD_JOIN_SECRET", secret)
    done = run(*command.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.fixture
def hosts():
    try:
        with make_hosts(2) as both:
            yield both
    except NoPrivilegeError as error:
        pytest.skip(str(error))


def test_two_hosts_and_a_partition_that_heals(hosts, save, tmp_path):
    a, b = hosts
    (tmp_path / "token").write_text("0123456789")
    token = f"--token-file={tmp_path / 'token'}"
    target = [f"--server={a.address}:7465", token]
    serve = ["serve", "--workers=1", "--world-size=3", "--heartbeat-timeout=4", token]
    serve += [f"--listen={a.address}:7465", "--join-listen=0.0.0.0:7466", "--backend=cpu"]
    worker = ["worker", f"--join={a.address}:7466", "--workers=2", "--backend=cpu"]

    def on(host, *arguments):
        command = [*host.prefix, PROGRAM, *arguments, *target]
        return subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)

    def status():
        return json.loads(on(a, "status", "--json").stdout)

    def assert_serves():
        t = qkv(300, heads=6)
        for strategy in "zigzag", "ulysses":
            on(b, "attend", save(t), "-o", tmp_path / "out", "--causal", "--strategy", strategy)
            check(t, Options(causal=True), load_file(tmp_path / "out"))

    with start(*b.prefix, PROGRAM, *worker), start(*a.prefix, PROGRAM, *serve) as started:
        started.await_ready()
        assert_serves()
        long = ["bench", "--tokens=1M", "--heads=1", "--head-dim=4", "--strategies=ring"]
        with start(*a.prefix, PROGRAM, *long, "--retries=0", *target) as call:
            wait_for(lambda: status()["running_requests"])
            b.plug(False)
            assert call.process.wait(60) == 1
            assert re.search(r"is unavailable: rank \d", call.log.read_text())
        wait_for(lambda: "2 remote are missing" in status()["reason"])
        b.plug(True)
        wait_for(lambda: status()["state"] == "ready")
        assert_serves()


def test_calibration_tells_the_network_from_a_hosts_own_links(hosts, tmp_path):
    a, b = hosts
    cable_rate = 50e6
    for host in hosts:
        limit = ["root", "tbf", "rate", f"{cable_rate:.0f}bps", "burst", "256k", "latency", "1s"]
        subprocess.run([*host.prefix, "tc", "qdisc", "add", "dev", "cable", *limit], check=True)

    def named(host, *arguments):
        rename = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host.name]
        return start(*host.prefix, *rename, PROGRAM, *arguments, "--workers=2", "--backend=cpu")

    serve = ["serve", "--world-size=4", "--join-listen=0.0.0.0:7466"]
    with named(b, "worker", f"--join={a.address}:7466"), named(a, *serve) as started:
        started.await_ready()
        status = subprocess.check_output([*a.prefix, PROGRAM, "status", "--json"], timeout=60)
    rates = json.loads(status)["hardware"]
    assert rates["node_size"] == 2
    # The cable bounds these, however quick or busy the machine is. Latency may be taken off.
    assert 0 < rates["network_hop_bytes_per_second"] <= rates["network_bytes_per_second"]
    assert rates["network_bytes_per_second"] < 5 * cable_rate
    assert rates["link_hop_bytes_per_second"] > 0


KNOCK = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], int(sys.argv[2])), 30)
except ConnectionRefusedError:
    sys.exit(3)
"""


def listening(pid):
    """The addresses of a process's TCP listeners."""
    own = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    for table in "tcp", "tcp6":
        for row in map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                host, port = row[1].split(":")
                yield str(ipaddress.ip_address(bytes.fromhex(host)[::-1])), int(port, 16)


def test_ranks_listen_only_where_they_joined_and_admit_no_stranger(hosts, save, tmp_path):
    a, b = hosts
    for number, host in enumerate(hosts, 1):  # A second network, which the group must leave alone.
        for change in (
            "link add other up type veth peer name end",
            "link set end up",
            f"address add 198.51.100.{number}/24 dev other",
        ):
            subprocess.run(["ip", "-n", host.name, *change.split()], check=True)
    serve = ["serve", "--workers=1", "--world-size=3", "--join-listen=0.0.0.0:7466", *FIXED]
    worker = ["worker", f"--join={a.address}:7466", "--workers=2", "--backend=cpu"]

    def on(host, *command):
        return subprocess.run([*host.prefix, *map(str, command)], capture_output=True, timeout=100)

    with (
        start(*a.prefix, PROGRAM, *serve, "--shard-listen=off") as leader,
        start(*b.prefix, PROGRAM, *worker),
    ):
        leader.await_ready()
        workers = json.loads(on(a, PROGRAM, "status", "--json").stdout)["workers"]
        ports = [port for worker in workers for port in listening(worker["pid"])]
        assert sorted(address for address, _ in ports) == [a.address, b.address, b.address]
        # Not even from a member's host. The knock itself works, as the join port shows.
        for host in hosts:
            assert on(host, sys.executable, "-c", KNOCK, a.address, 7466).returncode == 0
            for port in ports:
                assert on(host, sys.executable, "-c", KNOCK, *port).returncode == 3
        t = qkv(3000, heads=3, dim=64)
        call = ["attend", save(t), "-o", tmp_path / "out", "--server=127.0.0.1:7465"]
        assert on(a, PROGRAM, *call, "--strategy=ulysses", "--window=9,9").returncode == 0
        check(t, Options(window=(9, 9)), load_file(tmp_path / "out"))
