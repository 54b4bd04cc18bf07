"""The chart's Grafana dashboards. After a change, run `./dev python deploy/dashboards.py`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "helm/ringfold/dashboards"
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
SCOPE = 'namespace=~"$namespace", job=~"$job", instance=~"$instance"'
# The codes that RingfoldErrors counts.
FAULTS = 'code=~"DATA_LOSS|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED|UNAVAILABLE|UNKNOWN"'


@dataclass
class Panel:
    title: str
    description: str
    unit: str
    queries: dict[str, str]  # By legend.
    kind: str = "timeseries"  # Or "stat" or "heatmap".
    stacked: bool = False
    colors: tuple[str, float, str] | None = None  # Of a stat: below a value, and from it on.


def series(name: str, *matchers: str) -> str:
    return f"ringfold_{name}{{{', '.join([SCOPE, *matchers])}}}"


def rate(name: str, *matchers: str) -> str:
    return f"rate({series(name, *matchers)}[$__rate_interval])"


def total(values: str, by: str = "") -> str:
    return f"sum by ({by}) ({values})" if by else f"sum({values})"


def quantile(share: float, histogram: str, by: str = "") -> str:
    buckets = total(rate(f"{histogram}_bucket"), f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {buckets})"


def percentiles(histogram: str, by: str = "") -> dict[str, str]:
    label = f" {{{{{by}}}}}" if by else ""
    return {f"p{p}{label}": f"{quantile(p / 100, histogram, by)} >= 0" for p in (50, 95, 99)}


def per_rank(values: str) -> dict[str, str]:
    return {"rank {{rank}}": total(values, "rank")}


def restarts(window: str) -> str:
    return f"round(sum(increase({series('group_restarts_total')}[{window}])))"


def stat(
    title: str, about: str, unit: str, query: str, colors: tuple[str, float, str] | None = None
) -> Panel:
    return Panel(title, about, unit, {title: query}, "stat", colors=colors)


CALLS = rate("requests_total")
COMPUTE = total(rate("rank_compute_seconds_total"), "rank")

SERVICE = {
    "Overview": [
        stat(
            "Ready groups",
            "Groups that take calls.",
            "none",
            total(series("group_ready")),
            ("red", 1, "green"),
        ),
        stat("Calls", "Finished calls, of any outcome.", "reqps", total(CALLS)),
        stat(
            "Server errors",
            "The share of calls that failed on the server's side.",
            "percentunit",
            f"{total(rate('requests_total', FAULTS))} / clamp_min({total(CALLS)}, 1e-9)",
            ("green", 0.05, "red"),
        ),
        stat(
            "Latency, p95",
            "Of whole calls, from the first byte in to the last byte out.",
            "s",
            f"{quantile(0.95, 'request_duration_seconds')} >= 0",
        ),
        stat(
            "Waiting",
            "Calls that wait for memory on the workers.",
            "none",
            total(series("requests_waiting")),
            ("green", 8, "orange"),
        ),
        stat(
            "Compute",
            "Useful arithmetic: masked pairs do not count.",
            "flops",
            total(rate("flops_total")),
        ),
    ],
    "Traffic": [
        Panel(
            "Calls by method",
            "Finished calls, of any outcome.",
            "reqps",
            {"{{method}}": total(CALLS, "method")},
            stacked=True,
        ),
        Panel(
            "Errors by code",
            "Failed calls. INVALID_ARGUMENT, CANCELLED and UNAUTHENTICATED are the client's doing.",
            "reqps",
            {"{{code}}": total(rate("requests_total", 'code!="OK"'), "code") + " > 0"},
            stacked=True,
        ),
        Panel(
            "Calls by group",
            "If one group takes most calls, the clients are not balancing over the headless"
            " Service.",
            "reqps",
            {"{{instance}}": total(CALLS, "instance")},
        ),
    ],
    "Latency": [
        Panel(
            "Latency",
            "Percentiles of whole calls, failed ones included.",
            "s",
            percentiles("request_duration_seconds", "method"),
        ),
        Panel(
            "Time by phase",
            "Where the average call's time goes. Queue is the wait for memory, and turn the wait"
            " behind other calls' kernels. Upload and download depend on the client and the"
            " network.",
            "s",
            {
                "{{phase}}": f"{total(rate('phase_duration_seconds_sum'), 'phase')}"
                f" / scalar({total(CALLS)} > 0)"
            },
            stacked=True,
        ),
        Panel(
            "Phases, p95",
            "The slow end of each phase, among the calls that entered it.",
            "s",
            {"{{phase}}": quantile(0.95, "phase_duration_seconds", "phase")},
        ),
    ],
    "Load": [
        Panel(
            "Queue",
            "Running calls hold memory and share the workers. The others wait for memory.",
            "none",
            {state: total(series(f"requests_{state}")) for state in ("running", "waiting")},
        ),
        Panel(
            "Tokens",
            "Query and key tokens of successful calls.",
            "suffix: tokens/s",
            {"{{kind}}": total(rate("tokens_total"), "kind")},
        ),
        Panel(
            "FLOP/s",
            "Of the products, for visible pairs, counted when a call succeeds.",
            "flops",
            {"{{instance}}": total(rate("flops_total"), "instance")},
            stacked=True,
        ),
        Panel(
            "FLOP/s by kernel",
            "On GPUs, cuDNN should have nearly all of long requests.",
            "flops",
            {"{{kernel}}": total(rate("kernel_flops_total"), "kernel")},
            stacked=True,
        ),
    ],
    "Requests": [
        Panel(
            "Sequence lengths",
            "Successful calls by their key tokens, over all sequences of a call.",
            "short",
            {"{{le}}": total(rate("request_key_tokens_bucket"), "le")},
            "heatmap",
        ),
        Panel(
            "Sequence length percentiles",
            "Key tokens in a call. They are rough: each bucket is four times the last.",
            "short",
            percentiles("request_key_tokens"),
        ),
        Panel(
            "Strategies",
            "Successful calls, by the strategy that ran.",
            "reqps",
            {"{{strategy}}": total(rate("strategy_requests_total"), "strategy")},
            stacked=True,
        ),
    ],
    "Contexts": [
        Panel(
            "Contexts",
            "Contexts that exist, by group.",
            "none",
            {"{{instance}}": total(series("contexts"), "instance")},
            stacked=True,
        ),
        Panel(
            "Resident tokens",
            "The sum of the contexts' lengths. Forks count what they share again.",
            "short",
            {"{{instance}}": total(series("context_tokens"), "instance")},
            stacked=True,
        ),
        Panel(
            "Contexts ended",
            "Lost ones went with a host or a GPU. Moved ones went to another group, or to disk.",
            "ops",
            {"{{reason}}": total(rate("contexts_ended_total"), "reason")},
            stacked=True,
        ),
        Panel(
            "Contexts saved",
            "Recovered ones outlived a fault. Received ones came from a group that stopped.",
            "ops",
            {name: total(rate(f"contexts_{name}_total")) for name in ("recovered", "received")},
        ),
    ],
}

GROUP = {
    "Overview": [
        stat(
            "Ready",
            "Whether the group takes calls.",
            "bool_yes_no",
            f"min({series('group_ready')})",
            ("red", 1, "green"),
        ),
        stat("Ranks", "The group's size.", "none", total(series("group_world_size"))),
        stat(
            "Missing workers",
            "Workers that have not joined. The group serves only with none missing.",
            "none",
            total(f"{series('group_world_size')} - {series('group_workers')}"),
            ("green", 1, "red"),
        ),
        stat(
            "Restarts",
            "Times that a fault made the group form again, in the range shown.",
            "none",
            restarts("$__range"),
            ("green", 1, "orange"),
        ),
        stat(
            "Ranks without cuDNN",
            "Ranks on which some of cuDNN failed the self-test and is switched off.",
            "none",
            total(series("rank_vendor_kernel_disabled")),
            ("green", 1, "orange"),
        ),
    ],
    "Time": [
        Panel(
            "Compute",
            "The share of time that each rank spends in kernels.",
            "percentunit",
            {"rank {{rank}}": COMPUTE},
        ),
        Panel(
            "Exposed communication",
            "The share of time that each rank waits for others, beyond what its compute hides. If"
            " it is high on all ranks, the links are slow. If on all but one, that one is.",
            "percentunit",
            per_rank(rate("rank_exposed_communication_seconds_total")),
        ),
        Panel(
            "Stragglers",
            "Each rank's compute time over the median; 1 is even. A rank that stays high is slow,"
            " or its strategy gives it more work, as ring does under a causal mask.",
            "suffix:x",
            {"rank {{rank}}": f"{COMPUTE} / scalar(quantile(0.5, {COMPUTE}) > 0)"},
        ),
    ],
    "Memory": [
        Panel(
            "Workspace in use",
            "What admitted calls have reserved, as a share of each rank's limit. A call waits until"
            " it fits on every rank.",
            "percentunit",
            per_rank(
                f"{series('rank_reserved_bytes')} / ({series('rank_memory_limit_bytes')} > 0)"
            ),
        ),
        Panel(
            "Workspace",
            "What admitted calls have reserved. With CUDA it is on the GPU.",
            "bytes",
            per_rank(series("rank_reserved_bytes"))
            | {"least limit": f"min({series('rank_memory_limit_bytes')})"},
        ),
        Panel(
            "Contexts' pages",
            "As a share of each rank's limit. Appends are refused at 90%.",
            "percentunit",
            per_rank(f"{series('rank_context_bytes')} / ({series('rank_memory_limit_bytes')} > 0)"),
        ),
        Panel(
            "Resident memory",
            "Each worker process's host memory. It counts against its pod's limit.",
            "bytes",
            per_rank(series("rank_resident_bytes")),
        ),
    ],
    "Links and faults": [
        Panel(
            "Bytes sent",
            "From each rank to the others. The stack is the group's whole traffic.",
            "Bps",
            per_rank(rate("rank_sent_bytes_total")),
            stacked=True,
        ),
        Panel(
            "Bytes through the coordinator",
            "Tensors that were not sent directly or through shared memory.",
            "Bps",
            {"routed": total(rate("routed_bytes_total"))},
        ),
        Panel(
            "Workers",
            "Workers that have joined, and how many the group needs.",
            "none",
            {"joined": total(series("group_workers")), "needed": total(series("group_world_size"))},
        ),
        Panel(
            "Restarts over time",
            "Faults that made the group form again. Its log names the rank.",
            "none",
            {"restarts": restarts("$__rate_interval")},
        ),
    ],
}


def style(panel: Panel) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options and the field settings of the panel's kind."""
    if panel.kind == "heatmap":
        colors = {"mode": "scheme", "scheme": "Blues", "steps": 64}
        return {"calculate": False, "color": colors, "yAxis": {"unit": panel.unit}}, {}
    if panel.kind == "stat":
        below, bound, above = panel.colors or ("text", 0, "text")
        steps = [{"color": below, "value": None}, {"color": above, "value": bound}]
        options = {"colorMode": "value", "graphMode": "none", "reduceOptions": {"calcs": ["last"]}}
        return options, {"thresholds": {"mode": "absolute", "steps": steps}}
    legend = {"displayMode": "list", "placement": "bottom", "showLegend": True}
    custom = {
        "fillOpacity": 40 if panel.stacked else 0,
        "showPoints": "never",
        "stacking": {"mode": "normal" if panel.stacked else "none"},
    }
    options = {"legend": legend, "tooltip": {"mode": "multi", "sort": "desc"}}
    return options, {"min": 0, "color": {"mode": "palette-classic"}, "custom": custom}


def panel_json(panel: Panel) -> dict[str, Any]:
    options, fields = style(panel)
    mode: dict[str, Any] = {"instant": panel.kind == "stat", "range": panel.kind != "stat"}
    mode["format"] = "heatmap" if panel.kind == "heatmap" else "time_series"
    return {
        "type": panel.kind,
        "title": panel.title,
        "description": panel.description,
        "datasource": SOURCE,
        "targets": [
            {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend, **mode}
            for index, (legend, query) in enumerate(panel.queries.items())
        ],
        "options": options,
        "fieldConfig": {"defaults": {"unit": panel.unit, **fields}, "overrides": []},
    }


def variables(one_group: bool) -> list[dict[str, Any]]:
    """Each narrows the next. Outside Kubernetes the namespace is empty, which matches too."""
    found: list[dict[str, Any]] = [
        {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"}
    ]
    matchers: list[str] = []
    for name, label in {"namespace": "Namespace", "job": "Release", "instance": "Group"}.items():
        query = f"label_values(ringfold_build_info{{{', '.join(matchers)}}}, {name})"
        variable = {"type": "query", "name": name, "label": label, "query": query}
        found.append({**variable, "datasource": SOURCE, "refresh": 2, "sort": 1})
        if not one_group:
            everything = {"text": "All", "value": "$__all"}
            found[-1] |= {
                "multi": True,
                "includeAll": True,
                "allValue": ".*",
                "current": everything,
            }
        matchers.append(f'{name}=~"${name}"')
    return found


def dashboard(name: str, description: str, rows: dict[str, list[Panel]]) -> str:
    panels: list[dict[str, Any]] = []
    y = 0
    for title, row in rows.items():
        place = {"x": 0, "y": y, "w": 24, "h": 1}
        panels.append({"type": "row", "title": title, "collapsed": False, "gridPos": place})
        height = 4 if row[0].kind == "stat" else 8
        for index, panel in enumerate(row):
            left, right = 24 * index // len(row), 24 * (index + 1) // len(row)
            place = {"x": left, "y": y + 1, "w": right - left, "h": height}
            panels.append({**panel_json(panel), "gridPos": place})
        y += 1 + height
    model = {
        "uid": f"ringfold-{name}",
        "title": f"Ringfold / {name.capitalize()}",
        "description": description,
        "tags": ["ringfold"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "links": [
            {"type": "dashboards", "title": "Ringfold", "tags": ["ringfold"], "keepTime": True}
        ],
        "templating": {"list": variables(one_group=name == "group")},
        "panels": [{"id": number, **panel} for number, panel in enumerate(panels, 1)],
    }
    return json.dumps(model, indent=2) + "\n"


FILES = {
    "service.json": dashboard("service", "What clients see, over all groups.", SERVICE),
    "group.json": dashboard("group", "One group, rank by rank.", GROUP),
}

if __name__ == "__main__":
    for file, text in FILES.items():
        (FOLDER / file).write_text(text)
