"""The chart against a real API server."""

import pytest

from tests.deploy.chart import EXAMPLES, EXTRAS, pod_templates, render
from tests.deploy.shell import output


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_installs_and_upgrades_as_restricted_and_keeps_its_secrets(cluster, name):
    namespace = cluster.namespace("restricted")
    namespace.deploy("install", {}, name)
    before = namespace.secrets()
    assert set(before) == {"ringfold-ca", "ringfold-tls", "ringfold-tokens", "ringfold-join"}
    templates = list(pod_templates(namespace.objects()).values())

    namespace.deploy("upgrade", EXTRAS | {"image": {"tag": "next"}}, name)
    objects = namespace.objects()
    optional = {"HorizontalPodAutoscaler", "PrometheusRule", "ServiceMonitor"}
    assert {each["kind"] for each in objects} > optional
    assert namespace.secrets().items() > before.items()
    upgraded = list(pod_templates(objects).values())
    assert {pod["spec"]["containers"][0]["image"] for pod in upgraded} == {"ringfold:next"}

    for template in templates + upgraded:
        verdict = namespace.admit(template)
        assert verdict.returncode == 0, verdict.stderr


def test_an_upgrade_keeps_edited_tokens_and_signs_new_names_with_the_same_authority(
    cluster, tmp_path
):
    namespace = cluster.namespace()
    namespace.deploy("install", {})
    namespace.put_secret("ringfold-tokens", {"tokens": b"first\nsecond\n"})
    before = namespace.secrets()
    namespace.deploy("upgrade", {"tls": {"extraNames": ["attention.example"]}})
    after = namespace.secrets()
    assert after["ringfold-tokens"] == {"tokens": b"first\nsecond\n"}
    (tmp_path / "ca").write_bytes(before["ringfold-tls"]["ca.crt"])
    verify = ["openssl", "verify", "-CAfile", tmp_path / "ca", "-verify_hostname"]
    for host in ["attention.example", f"ringfold-headless.{namespace.name}.svc.cluster.local"]:
        assert "OK" in output(*verify, host, input=after["ringfold-tls"]["tls.crt"].decode())


@pytest.mark.parametrize(
    ("as_root", "level", "admitted"),
    [(False, "restricted", True), (True, "baseline", False), (True, "privileged", True)],
)
def test_rdma_needs_more_only_as_root(cluster, as_root, level, admitted):
    rdma = {"enabled": True, "resources": {"rdma/ib": 1}, "runAsRoot": as_root}
    worker = pod_templates(render({"rdma": rdma}, "multi-node"))["worker"]
    assert worker["spec"]["containers"][0]["resources"]["limits"]["rdma/ib"] == 1
    verdict = cluster.namespace(level).admit(worker)
    assert (verdict.returncode == 0) == admitted, verdict.stderr
    assert ("IPC_LOCK" in verdict.stderr) != admitted


def test_the_server_refuses_a_pod_that_breaks_the_level_or_has_a_misspelt_field(cluster):
    namespace = cluster.namespace("restricted")
    for security, message in [
        ({"allowPrivilegeEscalation": True}, "violates PodSecurity"),
        ({"runAsNonroot": True}, "unknown field"),
    ]:
        pod = pod_templates(render({"securityContext": security}))["coordinator"]
        assert message in namespace.admit(pod).stderr
