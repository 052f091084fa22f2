"""Draw docs/engine.png from the first table in the "Engine" section of docs/performance.md.

    python benchmarks/chart.py [PAGE [PICTURE]]

It reads the columns Model and Workload, and those that COLORS names. A workload's name ends in a comma and its unit.
Where that is so many a second, more is faster.
"""

import argparse
import itertools
import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
COLORS = {"Turnout": "#0072b2", "vLLM": "#999999", "vLLM in FP8": "#e69f00", "Floor": "#222222"}
SLOWER = "#d55e00"  # distinct from Turnout's blue to colour-blind readers too
BAR_PITCH = 0.22  # of a row's height
TIE = 1.05  # cards of one kind differ by this much


def read_rows(page):
    section = re.split(r"^## Engine\n", page, flags=re.MULTILINE)[1].splitlines()
    lines = itertools.takewhile(
        str.strip, itertools.dropwhile(lambda line: not line.startswith("|"), section)
    )
    header, _, *cells = (
        [cell.strip(" *`") for cell in line.strip()[1:-1].split("|")] for line in lines
    )
    rows, model = [dict(zip(header, each, strict=True)) for each in cells], None
    for row in rows:
        row["Model"] = model = row["Model"] or model
    return rows


def relative_times(row):
    """Each contender's time for the work, as a share of vLLM's, or of Turnout's if vLLM has no figure."""
    found = {name: re.match(r"\d[\d,]*\.?\d*", row[name]) for name in COLORS}
    power = -1 if row["Workload"].endswith("/s") else 1
    times = {
        name: float(match[0].replace(",", "")) ** power for name, match in found.items() if match
    }
    return {name: time / times.get("vLLM", times["Turnout"]) for name, time in times.items()}


def verdict(ratio):
    """Its words and its colour."""
    factor, word, color = (
        (ratio, "slower", SLOWER) if ratio > 1 else (1 / ratio, "faster", COLORS["Turnout"])
    )
    return (
        (f"{factor:.2f}× {word}", color)
        if factor >= TIE
        else (f"a tie: {factor - 1:.0%} {word}", "#555555")
    )


def label_speedup(axes, y, ratio, suffix=""):
    """Writes in the right margin how much faster or slower Turnout is, given its time over the peer's."""
    text, color = verdict(ratio)
    margin = axes.get_yaxis_transform()
    axes.text(1.01, y, text + suffix, color=color, weight="bold", va="center", transform=margin)


def draw_model(axes, model, rows):
    for place, row in enumerate(rows):
        times = relative_times(row)
        for index, (name, time) in enumerate(times.items()):
            offset = (index - (len(times) - 1) / 2) * BAR_PITCH
            bar = axes.barh(place + offset, time, height=0.9 * BAR_PITCH, color=COLORS[name])
            axes.bar_label(bar, [row[name]], padding=3, fontsize=8.5)
        if "vLLM" in times:
            label_speedup(axes, place - BAR_PITCH / 2, times["Turnout"])
        if "vLLM in FP8" in times:
            label_speedup(
                axes, place + BAR_PITCH / 2, times["Turnout"] / times["vLLM in FP8"], " than FP8"
            )
    axes.set_yticks(range(len(rows)), [row["Workload"] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_title(model, loc="left", fontweight="bold")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows):
    models = {
        model: list(own) for model, own in itertools.groupby(rows, key=lambda row: row["Model"])
    }
    figure = Figure(figsize=(10.5, 1.6 + 0.8 * len(rows)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    panels = figure.subplots(
        len(models), sharex=True, squeeze=False, height_ratios=list(map(len, models.values()))
    )
    for [axes], (model, own) in zip(panels, models.items(), strict=True):
        draw_model(axes, model, own)
    axes.set_xlim(0, 1.12 * max(max(relative_times(row).values()) for row in rows))
    axes.set_xlabel(
        "Time for the same work, as a share of vLLM's: shorter is faster.\nLabels are in each row's unit."
    )
    figure.suptitle(
        "Turnout beside vLLM and the floor: H100, bfloat16, random weights", fontweight="bold"
    )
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
