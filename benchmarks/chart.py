"""The README's chart, drawn from the benchmark's own tables."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.harness import US

OURS, OTHERS = "#d9480f", "#adb5bd"
Rows = list[list[str]]


def _bars(axes: Any, title: str, names: list[str], labels: list[str], colors: list[str]) -> None:
    lengths = [float(label.split()[0].replace(",", "")) for label in labels]
    axes.bar_label(axes.barh(names, lengths, color=colors), labels, padding=3)
    axes.set_title(title, loc="left")
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.get_xaxis().set_visible(False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(large: Rows, small: Rows, path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tensorpost", "font.size": 9}
    from matplotlib import pyplot

    heights = [len(large), len(small)]
    figure, (top, bottom) = pyplot.subplots(
        2, figsize=(7, 9), height_ratios=heights, layout="constrained"
    )
    names = [row[0] for row in large]
    colors = [OURS if name == US else OTHERS for name in names]
    _bars(top, "GPT-2 (548 MB) to bytes and back", names, [row[1] for row in large], colors)
    names, ratios = [row[0].replace("`", "") for row in small], [row[2] for row in small]
    _bars(bottom, "Ordinary values: our time ÷ pickle's", names, ratios, [OURS] * len(small))
    bottom.axvline(1, color=OTHERS, linestyle="--", zorder=0)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
