"""What the chart renders, and what it refuses."""

import json

import pytest
import yaml
from cloudcoil.models.prometheus_operator import v1 as operator

from tests.deploy import chart
from tests.deploy.chart import CHART, EXAMPLES, EXTRAS, one, pod_templates, render, selects
from tests.deploy.shell import attempt, output
from tests.support import service


def refusal(values: dict) -> str:
    done = attempt(*chart.template_command(), input=json.dumps(values))
    assert done.returncode != 0
    return done.stderr


@pytest.mark.parametrize("name", [None, *EXAMPLES])
def test_lint(name):
    command = ["helm", "lint", "--strict", CHART, *chart.example(name), "--values", "-"]
    for values in [{}, EXTRAS]:
        assert "0 chart(s) failed" in output(*command, input=json.dumps(values))


def test_the_versions_are_the_programs():
    about = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert service.run("--version").stdout.split()[-1] == about["appVersion"]


def test_an_unknown_key_is_refused_at_every_level():
    passed_on = {"labels", "podSecurityContext", "securityContext", "requests", "limits"}
    planted = []

    def plant(values: dict) -> dict:
        planted.append(key := f"typo{len(planted)}x")
        inner = {
            k: v for k, v in values.items() if v and isinstance(v, dict) and k not in passed_on
        }
        return {key: 1} | {k: plant(v) for k, v in inner.items()}

    message = refusal(plant(yaml.safe_load((CHART / "values.yaml").read_text())))
    assert len(planted) > 25
    assert [key for key in planted if key not in message] == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"workers": 0}, "/workers"),
        ({"backend": "gpu"}, "/backend"),
        ({"server": {"memoryLimit": "8Gi"}}, "/server/memoryLimit"),
        ({"server": {"memoryLimit": "0G"}}, "/server/memoryLimit"),
        ({"server": {"threads": 129}}, "/server/threads"),
        ({"server": {"maxWaiting": 100_000}}, "/server/maxWaiting"),
        ({"server": {"heartbeatTimeout": 1}}, "/server/heartbeatTimeout"),
        ({"server": {"progressTimeout": 0.5}}, "/server/progressTimeout"),
        ({"server": {"threads": 4}, "backend": "cuda"}, "server.threads needs backend: cpu"),
        ({"server": {"kernel": "cudnn"}}, "server.kernel needs backend: cuda"),
        ({"workers": 8, "multiNode": {"pods": 513}}, "above 4096"),
        ({"image": {"tag": 1.1}}, "/image/tag"),
        ({"networkPolicy": {"clients": [{}]}}, "/networkPolicy/clients"),
        ({"tls": {"enabled": False, "mutual": True}}, "tls.mutual needs tls.enabled"),
        ({"tls": {"mutual": True, "existingSecret": "a"}}, "needs tls.existingClientSecret"),
        ({"tls": {"serverName": "a"}}, "need tls.existingSecret"),
        ({"tls": {"existingSecret": "a", "extraNames": ["b"]}}, "cannot be added"),
        ({"rdma": {"enabled": True}}, "needs rdma.resources"),
        ({"rdma": {"enabled": True, "resources": {"rdma/a": 1}}}, "needs backend: cuda"),
        ({"rdma": {"runAsRoot": True}}, "needs rdma.enabled"),
        ({"resources": {"limits": {"nvidia.com/gpu": 8}}}, "leave nvidia.com/gpu out"),
        ({"autoscaling": {"minReplicas": 5}}, "above autoscaling.maxReplicas"),
        ({"rollout": {"maxSurge": "0%"}}, "both 0"),
        ({"backend": "cuda", "workers": 1, "multiNode": {"pods": 8}}, "allowOneGpuPods"),
        ({"auth": {"enabled": False, "operatorSecret": "a"}}, "auth.operatorSecret needs"),
    ],
)
def test_a_bad_value_is_named(values, message):
    assert message in refusal(values)


def test_a_rollout_never_asks_a_leader_worker_set_for_none_unavailable_by_default():
    strategy = one(render({}), "Deployment")["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    for given, made in ({}, 1), ({"maxUnavailable": 0}, 0), ({"maxUnavailable": "50%"}, "50%"):
        group = one(render({"multiNode": {"pods": 2}, "rollout": given}), "LeaderWorkerSet")
        rollout = group["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"]
        assert rollout == {"maxSurge": 1, "maxUnavailable": made}


def test_a_group_of_several_pods_takes_a_queue_and_keeps_its_unready_leader():
    queue = {"kueue.x-k8s.io/queue-name": "gpus"}
    several = {"pods": 4, "allowOneGpuPods": True, "labels": queue, "annotations": {"a": "b"}}
    objects = render(
        {"workers": 1, "multiNode": several | {"exclusiveTopology": "rack"}}, "multi-node"
    )
    metadata = one(objects, "LeaderWorkerSet")["metadata"]
    assert queue.items() <= metadata["labels"].items()
    assert sorted(metadata["annotations"].values()) == ["b", "rack"]
    budget = one(objects, "PodDisruptionBudget")["spec"]
    assert budget["unhealthyPodEvictionPolicy"] == "IfHealthyBudget"


def test_text_stays_text():
    text = "a: \"b' #{{ fail 1 }}\n- c\\"
    values = {
        "server": {"hardware": text, "memoryLimit": 10_000_000},
        "extraArgs": [text],
        "extraEnv": [{"name": "A", "value": text}],
        "podAnnotations": {"a": text},
    }
    pod = pod_templates(render(values))["coordinator"]
    (container,) = pod["spec"]["containers"]
    assert {text, f"--hardware={text}", "--memory-limit=10000000"} <= set(container["args"])
    assert container["env"][1:] == values["extraEnv"]
    assert pod["metadata"]["annotations"] == {"a": text}


@pytest.mark.parametrize(("name", "pods"), [("gpu-node", 1), ("multi-node", 2)])
def test_a_pod_has_a_gpu_for_each_worker_and_time_to_drain(name, pods):
    templates = pod_templates(render({"drain": {"timeoutSeconds": 600}}, name))
    assert (
        "nvidia.com/gpu"
        not in templates.pop("test")["spec"]["containers"][0]["resources"]["limits"]
    )
    assert len(templates) == pods
    for spec in (template["spec"] for template in templates.values()):
        (container,) = spec["containers"]
        assert {"--backend=cuda", "--workers=8", "--drain-timeout=600"} <= set(container["args"])
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 8
        delay = container["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert spec["terminationGracePeriodSeconds"] > delay + 600
        assert container["securityContext"]["readOnlyRootFilesystem"]
        (shared,) = (m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm")
        (volume,) = (volume for volume in spec["volumes"] if volume["name"] == shared)
        assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": "8Gi"}


@pytest.mark.parametrize("name", ["cpu", "multi-node"])
def test_the_objects_point_at_each_other(name):
    objects = render(EXTRAS | {"podLabels": {"app.kubernetes.io/component": "other"}}, name)
    templates = pod_templates(objects)

    def selected(selector: dict) -> set[str]:
        return {role for role, pod in templates.items() if selects(selector, pod)}

    services = [each for each in objects if each["kind"] == "Service"]
    for each in services:
        assert selected({"matchLabels": each["spec"]["selector"]}) == {"coordinator"}
    group = set(templates) - {"test"}
    assert selected(one(objects, "PodDisruptionBudget")["spec"]["selector"]) == group
    assert selected(one(objects, "NetworkPolicy")["spec"]["podSelector"]) == group

    monitor = one(objects, "ServiceMonitor")["spec"]
    (scraped,) = (each["spec"] for each in services if selects(monitor["selector"], each))
    assert scraped["clusterIP"] == "None"
    assert monitor["endpoints"][0]["port"] in {port["name"] for port in scraped["ports"]}

    target = one(objects, "HorizontalPodAutoscaler")["spec"]["scaleTargetRef"]
    workload = one(objects, target["kind"])
    assert workload["metadata"]["name"] == target["name"]
    assert workload["apiVersion"] == target["apiVersion"]
    assert "replicas" not in workload["spec"]
    if target["kind"] == "LeaderWorkerSet":  # Its controller makes a Service of this name.
        assert target["name"] not in {each["metadata"]["name"] for each in services}


def test_a_closed_network_policy_admits_only_the_group_and_the_test():
    objects = render({"networkPolicy": {"clients": [], "scrapers": []}}, "multi-node")
    strangers = pod_templates(render({}, "multi-node", release="other"))
    pods = pod_templates(objects) | {f"other {role}": pod for role, pod in strangers.items()}
    rules = one(objects, "NetworkPolicy")["spec"]["ingress"]
    assert all(rule.get("from") for rule in rules)

    def admitted(port: int) -> set[str]:
        applying = (rule for rule in rules if {"port": port} in rule.get("ports", [{"port": port}]))
        peers = [peer["podSelector"] for rule in applying for peer in rule["from"]]
        return {name for name, pod in pods.items() if any(selects(peer, pod) for peer in peers)}

    assert admitted(7465) == {"coordinator", "worker", "test"}
    assert admitted(9465) == admitted(7466) == admitted(40000) == {"coordinator", "worker"}


def test_each_installation_gets_secrets_of_its_own():
    def secrets() -> set[str]:
        found = [each["data"] for each in render({}, "multi-node") if each["kind"] == "Secret"]
        assert len(found) == 4
        return {value for data in found for value in data.values()}

    assert not secrets() & secrets()


def test_long_release_names_stay_short_and_distinct():
    sets = [one(render({}, "multi-node", "1." + "a" * 50 + end), "LeaderWorkerSet") for end in "bc"]
    first, second = (each["metadata"]["name"] for each in sets)
    assert first != second
    assert len(f"{first}-99999") <= 52
    assert first[0].isalpha()
    assert "." not in first


@pytest.mark.parametrize("kind", ["ServiceMonitor", "PrometheusRule"])
def test_a_monitoring_object_fits_the_operators_type(kind):
    rendered = one(render(EXTRAS), kind)
    model = getattr(operator, kind).model_validate(rendered)
    # A field that the type lacks would be dropped.
    assert model.model_dump(mode="json", by_alias=True, exclude_unset=True) == rendered
