"""Draws docs/engine.png from the first table in the "Engine" section of docs/performance.md.

    python benchmarks/chart.py [PAGE [PICTURE]]

It reads the columns Model and Workload, and those that COLORS names. A workload's name ends in a
comma and its unit. Where that is so many a second, more is faster.
"""

import argparse
import itertools
import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
COLORS = {"Turnout": "#0072b2", "vLLM": "#999999", "Floor": "#222222"}
SLOWER = "#d55e00"  # distinct from Turnout's blue to colour-blind readers too
BAR_PITCH = 0.28  # of a row's height
TIE = 1.05  # cards of one kind differ by this much


def read_rows(page):
    """Returns the table's rows by column name. An empty Model cell repeats the one above."""
    section = re.split(r"^## Engine\n", page, flags=re.MULTILINE)[1].splitlines()
    from_table_on = itertools.dropwhile(lambda line: not line.startswith("|"), section)
    lines = itertools.takewhile(str.strip, from_table_on)
    header, _rule, *body = [split_cells(line) for line in lines]
    rows = [dict(zip(header, cells, strict=True)) for cells in body]
    for previous, row in itertools.pairwise(rows):
        row["Model"] = row["Model"] or previous["Model"]
    return rows


def split_cells(line):
    return [cell.strip(" *`") for cell in line.strip()[1:-1].split("|")]


def relative_times(row):
    """Returns each column's time as a fraction of vLLM's, or of Turnout's if vLLM has no figure."""
    is_rate = row["Workload"].endswith("/s")
    times = {}
    for name in COLORS:
        match = re.match(r"\d[\d,]*\.?\d*", row[name])
        if match:
            figure = float(match[0].replace(",", ""))
            times[name] = 1 / figure if is_rate else figure
    baseline = times.get("vLLM", times["Turnout"])
    return {name: time / baseline for name, time in times.items()}


def describe_ratio(ratio):
    """Returns the words and the colour for Turnout's time over a peer's."""
    factor = max(ratio, 1 / ratio)
    word = "slower" if ratio > 1 else "faster"
    if factor < TIE:
        return f"a tie: {factor - 1:.0%} {word}", "#555555"
    return f"{factor:.2f}× {word}", SLOWER if ratio > 1 else COLORS["Turnout"]


def label_speedup(axes, y, ratio):
    """Writes in the right margin how much faster or slower than a peer Turnout is."""
    text, color = describe_ratio(ratio)
    margin = axes.get_yaxis_transform()
    axes.text(1.01, y, text, color=color, weight="bold", va="center", transform=margin)


def draw_model(axes, model, rows):
    for y, row in enumerate(rows):
        times = relative_times(row)
        for index, (name, time) in enumerate(times.items()):
            offset = (index - (len(times) - 1) / 2) * BAR_PITCH
            bar = axes.barh(y + offset, time, height=0.9 * BAR_PITCH, color=COLORS[name])
            axes.bar_label(bar, [row[name]], padding=3, fontsize=8.5)
        if "vLLM" in times:
            label_speedup(axes, y, times["Turnout"])
    axes.set_yticks(range(len(rows)), [row["Workload"] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_title(model, loc="left", fontweight="bold")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows):
    models = {
        model: list(model_rows)
        for model, model_rows in itertools.groupby(rows, key=lambda row: row["Model"])
    }
    figure = Figure(figsize=(10.5, 1.6 + 0.62 * len(rows)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    panels = figure.subplots(
        len(models), sharex=True, squeeze=False, height_ratios=list(map(len, models.values()))
    )
    for [axes], (model, model_rows) in zip(panels, models.items(), strict=True):
        draw_model(axes, model, model_rows)
    axes.set_xlim(0, 1.12 * max(max(relative_times(row).values()) for row in rows))
    axes.set_xlabel(
        "Time for the same work, as a share of vLLM's: shorter is faster.\n"
        "Labels are in each row's unit."
    )
    figure.suptitle("Turnout beside vLLM and the floor: H100, random weights", fontweight="bold")
    handles = [Patch(color=color, label=name) for name, color in COLORS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(COLORS), frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("page", nargs="?", type=Path, default=DOCS / "performance.md")
    parser.add_argument("picture", nargs="?", type=Path, default=DOCS / "engine.png")
    arguments = parser.parse_args()
    draw(read_rows(arguments.page.read_text())).savefig(arguments.picture, dpi=110)
