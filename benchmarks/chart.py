"""The README's chart, drawn from the benchmark's own table."""

from __future__ import annotations

from pathlib import Path

from benchmarks.harness import US


def draw(standings: str, path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tensorpost"}
    from matplotlib import pyplot

    rows = [line.strip("| ").split(" | ") for line in standings.splitlines()[2:]]
    names, labels = [row[0] for row in rows], [row[1] for row in rows]
    times = [float(label.split()[0].replace(",", "")) for label in labels]
    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    colors = ["#d9480f" if name == US else "#adb5bd" for name in names]
    axes.bar_label(axes.barh(names, times, color=colors), labels, padding=3)
    axes.set_title("GPT-2 (548 MB) to bytes and back", loc="left")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.get_xaxis().set_visible(False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
