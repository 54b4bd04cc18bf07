"""A real Prometheus, scraping a real group under traffic."""

import contextlib
import json
import math
import os
import re
import signal
import urllib.parse
from dataclasses import dataclass

import pytest

from deploy.dashboards import FOLDER
from tests.deploy.chart import EXTRAS, one, render, write_rules
from tests.deploy.shell import background, output
from tests.support import service
from tests.support.service import free_ports, http_get, wait_for

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
QUERIES = {
    f"{name}/{panel['title']}/{target['refId']}": target
    for name, dashboard in DASHBOARDS.items()
    for panel in dashboard["panels"]
    for target in panel.get("targets", [])
}
# What Grafana would fill in, with one group chosen. The windows cover the whole test.
CHOICES = {"namespace": "lab", "job": "ringfold", "instance": "ringfold-0"}
VARIABLES = CHOICES | {"__rate_interval": "30m", "__range": "30m"}


@dataclass
class Prometheus:
    address: str
    exposition: str = ""

    def api(self, path: str, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(http_get(url))["data"]

    def query(self, text: str) -> list[tuple[dict, float]]:
        found = self.api("query", query=fill(text))["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def shows(self, text: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.query(text))
        return False

    def panel(self, name: str, query: str = "A") -> list[float]:
        return [value for _, value in self.query(QUERIES[f"{name}/{query}"]["expr"])]


def fill(text: str) -> str:
    return re.sub(r"\$(\w+)", lambda name: VARIABLES[name[1]], text)


def scrape_job(address: str) -> dict:
    """The ServiceMonitor's endpoint, with the labels that discovery and the operator would give."""
    (endpoint,) = one(render(EXTRAS), "ServiceMonitor")["spec"]["endpoints"]
    labels = {"namespace": "lab", "__meta_kubernetes_pod_name": "ringfold-0"}
    return {
        "job_name": "discovered",
        "static_configs": [{"targets": [address], "labels": labels}],
        "relabel_configs": [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()}
            for rule in endpoint["relabelings"]
        ],
    }


def make_traffic(server: service.Server) -> None:
    """Calls of two lengths, one that can never fit, and the death of a worker."""
    bench = ["bench", "--server", server.address, "--repeats", "2", "--heads", "2"]
    for tokens in ["128", "2K"]:
        service.run_json(*bench, "--tokens", tokens, "--causal", "--strategies", "zigzag,ulysses")
    assert service.run(*bench, "--tokens", "64K", "--strategies", "ring").returncode == 1
    os.kill(server.worker_pids()[0], signal.SIGKILL)
    server.await_epoch_after(1)


@pytest.fixture(scope="module")
def prometheus(prometheus_bin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    running = Prometheus(f"127.0.0.1:{free_ports(1)[0]}")
    with service.serve(2, "--backend=cpu", "--threads=1", "--memory-limit=64M") as server:
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(write_rules(folder / "rules.yaml"))],
            "scrape_configs": [scrape_job(server.metrics_address)],
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        with background(
            folder / "log",
            prometheus_bin / "prometheus",
            f"--config.file={folder}/config.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={running.address}",
        ):
            wait_for(lambda: running.shows("up == 1"))
            make_traffic(server)
            wait_for(
                lambda: running.shows("ringfold_group_restarts_total * ringfold_group_ready > 0")
            )
            # A new worker's memory comes with its first heartbeat.
            wait_for(lambda: running.shows("min(ringfold_rank_resident_bytes) > 0"))
            running.exposition = server.get("/metrics")
            yield running


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_returns_data_with_the_labels_of_its_legend(prometheus, name):
    target = QUERIES[name]
    found = prometheus.query(target["expr"])
    assert found
    for labels, value in found:
        assert math.isfinite(value), labels
        assert set(labels) == set(re.findall(r"{{(\w+)}}", target["legendFormat"]))


def test_the_panels_show_what_happened(prometheus):
    assert prometheus.panel("service/Ready groups") == [1]
    assert 0 < prometheus.panel("service/Server errors")[0] < 0.5
    assert 64 < prometheus.panel("service/Sequence length percentiles", "C")[0] <= 4096
    assert prometheus.panel("group/Ranks") == [2]
    assert prometheus.panel("group/Missing workers") == [0]
    assert prometheus.panel("group/Restarts")[0] >= 1
    assert prometheus.panel("group/Workspace", "B") == [64 << 20]
    assert sum(prometheus.panel("group/Stragglers")) == pytest.approx(2)
    for name in ["Compute", "Bytes sent", "Resident memory"]:
        assert min(prometheus.panel(f"group/{name}")) > 0, name


@pytest.mark.parametrize("name", DASHBOARDS)
def test_the_variables_offer_the_group(prometheus, name):
    offered = {}
    for variable in DASHBOARDS[name]["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        (offered[variable["name"]],) = prometheus.api(
            f"label/{label}/values", **{"match[]": fill(series)}
        )
    assert offered == CHOICES


def test_the_alerts_run_on_series_that_exist(prometheus):
    def rules() -> list[dict]:
        return prometheus.api("rules")["groups"][0]["rules"]

    wait_for(lambda: all(rule["health"] == "ok" for rule in rules()))
    for rule in rules():
        selectors = re.findall(r"\w+{.*?}", rule["query"])
        assert selectors
        for selector in selectors:
            assert prometheus.query(selector), selector


def test_promtool_accepts_the_metrics(prometheus, prometheus_bin):
    assert "ringfold_requests_total" in prometheus.exposition
    output(prometheus_bin / "promtool", "check", "metrics", input=prometheus.exposition)
