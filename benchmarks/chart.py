"""The speed results as a picture: every engine's time as a multiple of the legacy engine's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_SERIES = {"stock": ("stock jax.pmap", "#c0563b"), "ours": ("pmap_compat", "#1f6fb2")}


def draw(results: list[dict[str, Any]], version: str, path: Path) -> None:
    shown = [result for result in results if "legacy" in result["engines"]]
    figure = Figure(figsize=(8, 1.4 + 0.32 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for series, (label, colour) in _SERIES.items():
        points = []
        for line, result in enumerate(shown):
            engines = result["engines"]
            if own := engines.get(result["ours"] if series == "ours" else series):
                points.append((own["ratio_to_legacy"], line))
        axes.plot(*zip(*points), "o", color=colour, label=label, alpha=0.8)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(shown)), [result["label"] for result in shown])
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.set_xlabel(f"median time on JAX {version} / the legacy engine's (lower is better)")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
