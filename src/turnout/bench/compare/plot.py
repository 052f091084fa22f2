"""Draws a report: each metric's ratio and interval, over the ratios of the single starts."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from turnout.bench.compare import summary
from turnout.bench.compare.intervals import FASTER, METRICS, NO_DIFFERENCE, SLOWER
from turnout.output_files import OutputFile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_COLORS = {
    FASTER: "#0072b2",
    SLOWER: "#d55e00",
    NO_DIFFERENCE: "#444444",
}  # distinct to colour-blind readers too


def check_plot(output: OutputFile) -> None:
    """Refuse now what would fail after minutes of measuring. A file that exists is left as it is."""
    path = output.path
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot draw {path}: its name must end in one of {', '.join(_SUFFIXES)}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise ValueError(f"--plot needs matplotlib: pip install matplotlib ({error})") from error
    output.check()


def save_plot(report: summary.Json, output: OutputFile) -> None:
    picture = io.BytesIO()
    draw(report).savefig(
        picture, format=output.path.suffix[1:].lower(), dpi=150, bbox_inches="tight"
    )
    output.write(picture.getvalue())


def draw(report: summary.Json) -> "Figure":
    from matplotlib.figure import Figure

    figure, method = Figure(figsize=(7, 2.8)), report["method"]
    axes, least = figure.subplots(), 1 + method["threshold"]
    axes.axvspan(1 / least, least, color="#e6e6e6", label=f"within {method['threshold'] * 100:g}%")
    axes.axvline(1, color="#888888", linewidth=0.8)
    for row, metric in enumerate(METRICS):
        found = report["metrics"][metric.name]
        color, ratio, starts = _COLORS[found["verdict"]], found["ratio"], found["start_ratios"]
        reach = [[ratio - found["low"]], [found["high"] - ratio]]
        axes.errorbar([ratio], [row], xerr=reach, fmt="o", color=color, capsize=5, markersize=5)
        axes.plot(
            starts,
            [row + 0.24] * len(starts),
            "|",
            color="#777777",
            label="_" if row else "single starts",
        )
        text = f"{ratio:#.4g} ({summary.interval(found)})\n{found['verdict']}"
        axes.text(1.02, row, text, color=color, va="center", transform=axes.get_yaxis_transform())
    labels = (
        f"{each.title}\n{'higher' if each.higher_is_faster else 'lower'} is faster"
        for each in METRICS
    )
    axes.set_yticks(range(len(METRICS)), list(labels))
    axes.set_ylim(len(METRICS) - 0.5, -0.5)
    axes.set_xlabel(f"B / A, with simultaneous {method['confidence']:.0%} intervals")
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 0), frameon=False, fontsize="small")
    weights = ", random weights" if report["model"]["random_weights"] else ""
    lines = (
        f"A: {report['a']['kernels']}    B: {report['b']['kernels']}",
        f"{Path(report['model']['name']).name}{weights}, on {report['platform']['name']}",
        f"Requests: {summary.workload(report)}",
    )
    axes.text(
        0,
        1.04,
        "\n".join(lines),
        va="bottom",
        transform=axes.transAxes,
        parse_math=False,
        linespacing=1.4,
    )
    axes.set_title(summary.conclusion(report), loc="left", fontweight="bold", pad=58)
    return figure
