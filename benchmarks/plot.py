"""The benchmark's ratios as a picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

MET, MISSED = "#2a7ab0", "#d1772b"


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    groups = {
        "Cost against the peer: shorter is better": [row for row in rows if row["at_most"]],
        "Speed against the peer: longer is better": [row for row in rows if not row["at_most"]],
    }
    groups = {title: group for title, group in groups.items() if group}
    figure = Figure(figsize=(9.5, 1.2 + 0.34 * len(rows)), layout="constrained")
    panels = figure.subplots(
        len(groups), squeeze=False, height_ratios=[len(group) for group in groups.values()]
    )
    for [axes], (title, group) in zip(panels, groups.items(), strict=True):
        labels = [f"{row['work']}: {row['unit']} / {row['against'].strip('`')}" for row in group]
        axes.barh(
            labels, [row["ratio"] for row in group], 0.62, color=[MET if r["met"] else MISSED for r in group]
        )
        axes.scatter(
            [row["target"] for row in group], labels, marker="|", s=260, color="black", label="target"
        )
        for label, row in zip(labels, group, strict=True):
            axes.annotate(
                f"{row['ratio']:.2f}", (1.01, label), xycoords=("axes fraction", "data"), va="center"
            )
        axes.invert_yaxis()
        axes.set_title(title, loc="left", fontsize=11)
        axes.tick_params(labelsize=9, left=False)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0][0].legend(loc="upper right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
