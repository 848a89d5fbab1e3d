"""The benchmark's chart: a bar for each allocator's geometric mean, and a dot for each trace."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure


def draw(panels: dict[str, dict[str, list[float]]], title: str, path: Path) -> None:
    """`panels` has, for each measure and allocator, the figures of the traces."""
    figure = Figure(figsize=(11, 1.9 * len(panels) / 2 + 1.6), layout="constrained")
    figure.suptitle(title)
    for place, (measure, series) in enumerate(panels.items(), 1):
        axes = figure.add_subplot((len(panels) + 1) // 2, 2, place)
        means = [geometric_mean(values) for values in series.values()]
        colours = ["tab:blue" if name.startswith("Spillway") else "silver" for name in series]
        axes.barh(
            [f"{name}  {mean:.3g}" for name, mean in zip(series, means)], means, color=colours
        )
        for row, values in enumerate(series.values()):
            axes.plot(values, [row] * len(values), "k.", markersize=3)
        if max(means) > 20 * min(means):
            axes.set_xscale("log")
        axes.set_title(measure, fontsize="medium")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
