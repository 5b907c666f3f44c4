"""The benchmark's ratios as a picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

AHEAD = "#2a7ab0"
BEHIND = "#d1772b"
PEERS = ("Dynamo", "llama-server")


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    """Draws the rows that compare this server with another."""
    rows = [row for row in rows if row["against"].startswith(PEERS)]
    groups = {
        "Our cost over the peer's: shorter is better": [row for row in rows if not _is_speed(row)],
        "Our speed over the peer's: longer is better": [row for row in rows if _is_speed(row)],
    }
    groups = {title: group for title, group in groups.items() if group}
    figure = Figure(figsize=(9.5, 1.2 + 0.34 * len(rows)), layout="constrained")
    heights = [len(group) for group in groups.values()]
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)
    for [axes], (title, group) in zip(panels, groups.items(), strict=True):
        labels = [f"{row['work']}, against {row['against']}" for row in group]
        bars = axes.barh(labels, [row["ratio"] for row in group], 0.62, color=[_color(row) for row in group])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.invert_yaxis()
        axes.set_title(title, loc="left", fontsize=11)
        axes.tick_params(labelsize=9, left=False)
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _is_speed(row: dict[str, Any]) -> bool:
    return bool(row["unit"] == "tokens/s")


def _color(row: dict[str, Any]) -> str:
    if _is_speed(row) == (row["ratio"] >= 1):
        return AHEAD
    return BEHIND
