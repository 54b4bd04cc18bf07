"""Draws the benchmarks' charts in out/charts."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from tests.support.service import ROOT

COLORS = ["#1f6feb", "#8b949e", "#c9d1d9"]


def _save(figure: Any, name: str) -> None:
    path = ROOT / "out/charts" / f"{name}.svg"
    path.parent.mkdir(parents=True, exist_ok=True)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    # The viewer's font may be larger than the one that the text was measured in.
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.1)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"\nChart: {path.relative_to(ROOT)}")


def bars(
    name: str, title: str, groups: Sequence[str], series: Mapping[str, Sequence[float]]
) -> None:
    figure = Figure((7.5, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for index, (label, seconds) in enumerate(series.items()):
        places = [group + (index - (len(series) - 1) / 2) * width for group in range(len(groups))]
        axes.bar_label(
            axes.bar(places, seconds, width, label=label, color=COLORS[index]), fmt="%.2f"
        )
    axes.margins(y=0.15)  # Room for the tallest bar's label.
    axes.set(
        title=title,
        ylabel="seconds (less is better)",
        xticks=range(len(groups)),
        xticklabels=groups,
    )
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    _save(figure, name)


def lines(
    name: str, plots: Mapping[tuple[str, str], tuple[Sequence[float], Sequence[float]]]
) -> None:
    """One plot for each pair of axis labels."""
    figure = Figure((7.5, 3), layout="constrained")
    for axes, ((across, up), points) in zip(
        figure.subplots(1, len(plots)), plots.items(), strict=True
    ):
        axes.plot(*points, "o-", color=COLORS[0])
        axes.set(xlabel=across, ylabel=up, xlim=(0, None), ylim=(0, None))
    _save(figure, name)
