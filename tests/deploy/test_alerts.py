"""The alerts, on made-up series, under `promtool test rules`."""

import re

import pytest
import yaml

from deploy.dashboards import FAULTS
from tests.deploy.chart import write_rules
from tests.deploy.shell import output
from tests.support.service import ROOT

RELEASE = {"namespace": "lab", "job": "ringfold"}
GROUP = {"instance": "a"}
RUNBOOK = "https://docs.example/runbook"
PLANS = 'phase_duration_seconds_count{phase="plan"}'


def calls(code: str) -> str:
    return f'requests_total{{code="{code}"}}'


def compute(*seconds_a_minute: int, group: str = "a") -> dict[str, str]:
    return {
        f'rank_compute_seconds_total{{instance="{group}",rank="{rank}"}}': f"0+{step}x60"
        for rank, step in enumerate(seconds_a_minute)
    }


# By alert and situation: an hour of series, a minute apart, and then the labels and description of
# the alert in its 40th minute, or None for silence. Series are group a's unless they say otherwise.
CASES = {
    "RingfoldUnavailable": {
        "no group is ready": (
            {"group_ready": "0x60"},
            ({}, "No group is both ready and scraped, so calls are likely to fail.")),
        "every target has gone": (
            {"group_ready": "1x20 stale"},
            ({}, "No group is both ready and scraped, so calls are likely to fail.")),
        "one group of two is ready": (
            {"group_ready": "0x60", 'group_ready{instance="b"}': "1x60"}, None),
    },
    "RingfoldGroupNotReady": {
        "it does not form": (
            {"group_ready": "0x60", "up": "1x60"},
            (GROUP, "a takes no calls, or cannot be scraped.")),
        "it crashes now and then while forming": (
            {"group_ready": "0x34 stale _ 0x23", "up": "1x34 0 0 1x23"},
            (GROUP, "a takes no calls, or cannot be scraped.")),
        "it is forming again": ({"group_ready": "1x36 0x23", "up": "1x60"}, None),
        "it belongs to another release": ({'group_ready{job="other"}': "0x60"}, None),
    },
    "RingfoldRestartLoop": {
        "workers keep dying": (
            {"group_restarts_total": "0+1x60", PLANS: "0+9x60"},
            (GROUP, "a restarted 15 times in 15 minutes.")),
        "the coordinator keeps dying": (
            {"group_restarts_total": "0x60", PLANS: "9x30 0 5 0 5 0 5x24"},
            (GROUP, "a restarted 3 times in 15 minutes.")),
        "one fault": ({"group_restarts_total": "7x30 8x29", PLANS: "0+9x60"}, None),
    },
    "RingfoldErrors": {
        "a tenth fail": (
            {calls("OK"): "0+90x60", calls("UNAVAILABLE"): "0+10x60"},
            ({}, "10% of calls fail on the server's side.")),
        "a hundredth fail": ({calls("OK"): "0+99x60", calls("INTERNAL"): "0+1x60"}, None),
        "the client is at fault": (
            {calls("INVALID_ARGUMENT"): "0+50x60", calls("INTERNAL"): "0x60"}, None),
        "there are no calls": ({calls("OK"): "0x60", calls("INTERNAL"): "0x60"}, None),
    },
    "RingfoldQueueGrowing": {
        "it grows": (
            {"requests_waiting": "0+0.5x30 15+0.1x29"},
            (GROUP, "16 calls wait on a, and the queue is not shrinking.")),
        "it is full": (
            {"requests_waiting": "1024x60"},
            (GROUP, "1024 calls wait on a, and the queue is not shrinking.")),
        "it shrinks": ({"requests_waiting": "500-10x49"}, None),
        "it is short": ({"requests_waiting": "3x60"}, None),
    },
    "RingfoldStraggler": {
        "one of four is slow": (
            compute(30, 30, 54, 30),
            (GROUP | {"rank": "2"}, "Rank 2 of a computes 1.8 times as long as the median.")),
        "one of two is slow": (
            compute(54, 18),
            (GROUP | {"rank": "0"}, "Rank 0 of a computes 1.5 times as long as the median.")),
        "they are nearly even": (compute(50, 52, 55, 49), None),
        "they are nearly idle": (compute(1, 1, 6, 1), None),
        "another group is idle": (
            compute(50) | compute(1, 1, 1, group="b"), None),
    },
    "RingfoldContextsLost": {
        "one every minute": (
            {'contexts_ended_total{reason="lost"}': "0+1x60"},
            (GROUP | {"reason": "lost"}, "a lost 15 contexts in 15 minutes.")),
        "none lately": ({'contexts_ended_total{reason="lost"}': "7x60"}, None),
        "they moved": ({'contexts_ended_total{reason="moved"}': "0+1x60"}, None),
    },
    "RingfoldVendorKernelDisabled": {
        "cuDNN is off": (
            {'rank_vendor_kernel_disabled{rank="3"}': "1x60"},
            (GROUP | {"rank": "3"}, "Rank 3 of a runs without some or all of cuDNN.")),
        "cuDNN is on": ({'rank_vendor_kernel_disabled{rank="3"}': "0x60"}, None),
    },
}  # fmt: skip


@pytest.fixture(scope="module")
def rule_file(tmp_path_factory):
    return write_rules(tmp_path_factory.mktemp("rules") / "rules.yaml", runbookUrl=RUNBOOK)


@pytest.fixture(scope="module")
def rules(rule_file) -> dict[str, dict]:
    return {
        rule["alert"]: rule for rule in yaml.safe_load(rule_file.read_text())["groups"][0]["rules"]
    }


def full_name(series: str) -> str:
    name = series.partition("{")[0]
    labels = RELEASE | GROUP | dict(re.findall(r'(\w+)="(\w+)"', series))
    pairs = ",".join(f'{label}="{value}"' for label, value in labels.items())
    return f"{name if name == 'up' else f'ringfold_{name}'}{{{pairs}}}"


@pytest.mark.parametrize(("alert", "case"), [(a, case) for a in CASES for case in CASES[a]])
def test_alert(prometheus_bin, rule_file, rules, tmp_path, alert, case):
    series, firing = CASES[alert][case]
    expected = []
    if firing:
        labels, description = firing
        labels = RELEASE | labels | {"severity": rules[alert]["labels"]["severity"]}
        annotations = rules[alert]["annotations"] | {"description": description}
        expected = [{"exp_labels": labels, "exp_annotations": annotations}]
    test = {
        "interval": "1m",
        "input_series": [{"series": full_name(s), "values": v} for s, v in series.items()],
        "alert_rule_test": [{"eval_time": "40m", "alertname": alert, "exp_alerts": expected}],
    }
    file = tmp_path / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(rule_file)], "tests": [test]}))
    assert "SUCCESS" in output(prometheus_bin / "promtool", "test", "rules", file)


def test_every_alert_is_tested_and_links_to_its_entry_in_the_runbook(rules):
    entries = re.findall(
        r"^## (Ringfold\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE
    )
    assert set(rules) == set(CASES) == set(entries)
    for name, rule in rules.items():
        assert rule["annotations"]["runbook_url"] == f"{RUNBOOK}#{name.lower()}"


def test_the_dashboard_and_the_alert_count_the_same_errors(rules):
    assert FAULTS in rules["RingfoldErrors"]["expr"]


def test_an_alert_can_be_changed_or_left_out(tmp_path):
    alerts = {"RingfoldErrors": {"threshold": 0.25}, "RingfoldStraggler": {"enabled": False}}
    text = write_rules(tmp_path / "rules.yaml", alerts=alerts).read_text()
    rules = {rule["alert"]: rule for rule in yaml.safe_load(text)["groups"][0]["rules"]}
    assert set(rules) == set(CASES) - {"RingfoldStraggler"}
    assert rules["RingfoldErrors"]["expr"].endswith("> 0.25")
