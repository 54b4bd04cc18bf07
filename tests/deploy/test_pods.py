"""The pods that the chart makes, run from the archive."""

import json
import re
import shlex
import signal
import sys

import pytest

from tests.deploy.node import Node
from tests.deploy.shell import attempt, output
from tests.support.service import wait_for

SCRAPE = """
import http.client
connection = http.client.HTTPConnection("127.0.0.1", 9465)
connection.request("GET", "/metrics")
print(connection.getresponse().read().decode())
"""
# The examples, on what a test machine has.
SMALL = {"backend": "cpu", "workers": 2, "server": {"threads": 1, "memoryLimit": "1G"}}


@pytest.fixture
def node(cluster, image, tmp_path):
    with Node(cluster.namespace(), image, tmp_path) as started:
        yield started
        for pod in started.pods:
            if pod.process:
                print(f"{pod.name}:\n{pod.log()}")


def start_group(node: Node, values: dict, name: str | None = None):
    node.namespace.deploy("install", SMALL | values, name)
    pods = node.create_group()
    for pod in pods:
        node.start(pod)
    wait_for(lambda: node.passes(pods[0], "readiness"))
    return pods


def follow_notes(node: Node, leader, edit=lambda script: script):
    """Runs the notes' first call in the leader's network, which is where port-forward leads."""
    notes = node.namespace.helm("get", "notes", "ringfold")
    lines = re.findall(r"^ {4}(.*)", notes.split("Make the first call")[1], re.MULTILINE)
    program = [
        *leader.enter,
        f"--wd={node.folder}",
        str(node.image.unpacked / "ringfold/bin/ringfold"),
    ]
    script = "\n".join([f'ringfold() {{ {shlex.join(program)} "$@"; }}', *lines])
    return attempt("bash", "-ec", edit(script), cwd=node.folder, env=node.namespace.environment)


def status(node: Node, leader) -> dict:
    done = follow_notes(
        node, leader, lambda s: re.sub("bench .* --server", "status --json --server", s)
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_helm_test_passes(node: Node) -> None:
    passed, log = node.helm_test()
    assert passed, log


def test_one_pod_is_a_whole_group_behind_tls_and_a_token(node):
    (pod,) = start_group(node, {}, "gpu-node")
    assert node.passes(pod, "startup")
    assert node.passes(pod, "liveness")
    assert_helm_test_passes(node)
    call = follow_notes(node, pod)
    assert call.returncode == 0, call.stderr
    assert [worker["host"] for worker in status(node, pod)["workers"]] == [pod.name] * 2

    # Once the Secret has another token, the old one is refused, without a restart.
    old = node.namespace.secrets()["ringfold-tokens"]["tokens"].decode()
    node.namespace.put_secret("ringfold-tokens", {"tokens": b"a" * 32 + b"\n" + b"b" * 32 + b"\n"})
    assert not node.helm_test()[0]  # The server's volume has not been updated yet.
    node.write_secrets(pod)
    wait_for(lambda: follow_notes(node, pod).returncode == 0)
    stale = follow_notes(node, pod, lambda s: re.sub("TOKEN=.*", f"TOKEN={old}", s))
    assert "token" in stale.stderr
    assert stale.returncode == 1
    assert_helm_test_passes(node)

    pod.send(signal.SIGTERM)
    assert pod.process.wait(60) == 0


def test_several_pods_form_a_group_and_heal_it(node):
    values = {"multiNode": {"pods": 3}, "tls": {"mutual": True}}
    node.namespace.deploy("install", SMALL | values, "multi-node")
    leader, early, late = pods = node.create_group()

    node.start(early)
    node.start(leader)
    wait_for(lambda: node.passes(leader, "startup"))
    assert node.passes(leader, "liveness")
    assert not node.passes(leader, "readiness")
    node.start(late)
    wait_for(lambda: node.passes(leader, "readiness"))
    hosts = [worker["host"] for worker in status(node, leader)["workers"]]
    assert hosts == [pod.name for pod in pods for _ in range(2)]
    assert_helm_test_passes(node)

    late.send(signal.SIGTERM)
    assert late.process.wait(60) == 0
    wait_for(lambda: not node.passes(leader, "readiness"))
    assert node.passes(leader, "liveness")
    leader.send(signal.SIGKILL)
    leader.process.wait(60)
    node.start(late)
    node.start(leader)
    wait_for(lambda: node.passes(leader, "readiness"))
    # The ring crosses every link between the pods.
    call = follow_notes(node, leader, lambda s: s.replace("strategies auto", "strategies ring"))
    assert call.returncode == 0, call.stderr


def test_clients_reach_the_workers_of_every_pod_directly(node):
    values = {"multiNode": {"pods": 2}, "tls": {"mutual": True}, "direct": {"enabled": True}}
    leader, _ = start_group(node, values)
    call = follow_notes(
        node, leader, lambda s: s.replace("strategies auto", "strategies ring --direct")
    )
    assert call.returncode == 0, call.stderr
    assert "\nringfold_routed_bytes_total 0\n" in output(
        *leader.enter, sys.executable, "-c", SCRAPE
    )
    assert_helm_test_passes(node)


def test_a_group_takes_the_users_own_secrets(node):
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=own"]
    files = ["-keyout", "key", "-out", "crt", "-addext", "subjectAltName=DNS:attention.example"]
    output(*request, *files, cwd=node.folder)
    key, certificate = ((node.folder / name).read_bytes() for name in ["key", "crt"])
    data = {"tls.key": key, "tls.crt": certificate, "ca.crt": certificate}
    node.namespace.put_secret("own", data | {"tokens": b"t" * 32, "secret": b"s" * 16 + b"\n"})
    own = {"existingSecret": "own"}
    tls = own | {"mutual": True, "existingClientSecret": "own", "serverName": "attention.example"}
    values = {
        "tls": tls,
        "auth": own | {"operatorSecret": "own"},
        "multiNode": own | {"pods": 2},
        "workers": 1,
    }
    leader, _ = start_group(node, values)
    assert set(node.namespace.secrets()) == {"own"}
    assert_helm_test_passes(node)
    assert len(status(node, leader)["workers"]) == 2


def test_an_open_group_takes_every_server_option(node):
    server = SMALL["server"] | {
        "kernel": "auto",
        "hardware": "local",
        "maxWaiting": 7,
        "stallTimeout": 30.5,
        "heartbeatTimeout": 30,
        "progressTimeout": 300,
        "contextTtl": 600,
        "slowStep": 0.5,
        "logLevel": "debug",
    }
    off = {"enabled": False}
    values = {"server": server, "auth": off, "tls": off, "multiNode": {"pods": 2}, "workers": 1}
    start_group(node, values)
    assert_helm_test_passes(node)
    assert "whoever reaches the Service" in node.namespace.helm("get", "notes", "ringfold")
