"""Presents a comparison's report: in words for the terminal, and as a plot."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.bench.compare.intervals import FASTER, METRICS, MIXED, NO_DIFFERENCE, SLOWER
from turnout.output_files import OutputFile

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Json = Mapping[str, Any]

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# Colour-blind readers can tell these apart too.
_VERDICT_COLORS = {FASTER: "#0072b2", SLOWER: "#d55e00", NO_DIFFERENCE: "#444444"}


def describe_verdict(report: Json) -> str:
    """Returns the overall verdict as a sentence."""
    if report["verdict"] == NO_DIFFERENCE:
        return "No detectable difference"
    if report["verdict"] == MIXED:
        return "B is faster by one metric and slower by another"
    return f"B is {report['verdict']} than A"


def describe_workload(report: Json) -> str:
    """Returns the number and the sizes of a round's requests."""
    workload = report["workload"]
    image = ""
    if workload["image_size"]:
        width, height = workload["image_size"]
        image = f"a {width}×{height} image and "
    return (
        f"{workload['num_prompts']} at once, each with {image}"
        f"{workload['input_len']} tokens in, {workload['output_len']} out"
    )


def describe_interval(metric: Json) -> str:
    """Returns the confidence interval of one metric's ratio."""
    return f"{metric['low']:#.4g} to {metric['high']:#.4g}"


def describe_outputs(report: Json) -> str:
    """Returns whether both settings generated the same tokens, and where they first differ."""
    outputs = report["outputs"]
    first = outputs["first"]
    if first:
        summary = (
            f"differ in {outputs['differing_requests']:,} of {outputs['requests']:,} requests "
            f"({outputs['differing_tokens']:,} of {outputs['tokens']:,} greedy tokens), "
            f"first at token {first['position']} of request {first['request']}, "
            f"where A has id {first['a']} and B has {first['b']}"
        )
    else:
        summary = (
            f"the same: all {outputs['tokens']:,} greedy tokens of {outputs['requests']:,} requests"
        )
    parts = [summary]
    for side, is_repeatable in outputs["repeatable"].items():
        if not is_repeatable:
            parts.append(f"{side.upper()}'s own differ between starts")
    if has_random_weights(report):
        parts.append("with random weights, that says little")
    return "; ".join(parts)


def describe_text(quality: Json) -> str:
    """Returns the text on which quality was measured, and how it was cut."""
    windows = f"{quality['windows']:,} windows of up to {quality['window_len']:,}"
    return (
        f"{quality['text'] or 'built in'}: {quality['tokens']:,} tokens predicted, "
        f"in {windows if quality['windows'] > 1 else 'one window'}"
    )


def describe_step_sizes(phase: Json) -> str:
    """Returns how many tokens the steps of prefill or of decode had."""
    texts = {}
    for side, sizes in phase["step_tokens"].items():
        is_constant = sizes["min"] == sizes["max"]
        texts[side] = f"{sizes['min']}" if is_constant else f"{sizes['min']} to {sizes['max']}"
    return texts["a"] if texts["a"] == texts["b"] else f"A: {texts['a']}; B: {texts['b']}"


def has_random_weights(report: Json) -> bool:
    """Returns whether either side's weights are random."""
    return any(report[side]["random_weights"] for side in ("a", "b"))


def check_plot(output: OutputFile) -> None:
    """Refuses now what would fail after minutes of measuring. An existing file is not changed."""
    if output.path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(
            f"cannot draw {output.path}: its name must end in one of {', '.join(_PLOT_SUFFIXES)}"
        )
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise ValueError(f"--plot needs matplotlib: pip install matplotlib ({error})") from error
    output.check()


def save_plot(report: Json, output: OutputFile) -> None:
    """Draws the report in the format that the file's name ends with."""
    content = io.BytesIO()
    file_format = output.path.suffix[1:].lower()
    draw_plot(report).savefig(content, format=file_format, dpi=150, bbox_inches="tight")
    output.write(content.getvalue())


def draw_plot(report: Json) -> "Figure":
    """Returns a figure of each metric's ratio and interval, over the ratios of single starts."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.8))
    axes = figure.subplots()
    threshold = report["method"]["threshold"]
    band_label = f"within {threshold * 100:g}%"
    axes.axvspan(1 / (1 + threshold), 1 + threshold, color="#e6e6e6", label=band_label)
    axes.axvline(1, color="#888888", linewidth=0.8)

    labels = []
    for row, metric in enumerate(METRICS):
        _draw_metric(axes, row, report["metrics"][metric.name])
        direction = "higher" if metric.higher_is_faster else "lower"
        labels.append(f"{metric.title}\n{direction} is faster")
    axes.set_yticks(range(len(METRICS)), labels)
    axes.set_ylim(len(METRICS) - 0.5, -0.5)
    axes.set_xlabel(f"B / A, with simultaneous {report['method']['confidence']:.0%} intervals")
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 0), frameon=False, fontsize="small")
    _draw_heading(axes, report)
    return figure


def _draw_metric(axes: "Axes", row: int, metric: Json) -> None:
    color = _VERDICT_COLORS[metric["verdict"]]
    ratio = metric["ratio"]
    errors = [[ratio - metric["low"]], [metric["high"] - ratio]]
    axes.errorbar([ratio], [row], xerr=errors, fmt="o", color=color, capsize=5, markersize=5)

    start_ratios = metric["start_ratios"]
    label = "single starts" if row == 0 else "_"  # the legend leaves out a label of "_"
    axes.plot(start_ratios, [row + 0.24] * len(start_ratios), "|", color="#777777", label=label)
    text = f"{ratio:#.4g} ({describe_interval(metric)})\n{metric['verdict']}"
    axes.text(1.02, row, text, color=color, va="center", transform=axes.get_yaxis_transform())


def _draw_heading(axes: "Axes", report: Json) -> None:
    weights = ", random weights" if has_random_weights(report) else ""
    text = (
        f"A: {report['a']['label']}    B: {report['b']['label']}\n"
        f"{Path(report['model']['name']).name}{weights}, on {report['platform']['name']}\n"
        f"Requests: {describe_workload(report)}"
    )
    axes.text(
        0, 1.04, text, va="bottom", transform=axes.transAxes, parse_math=False, linespacing=1.4
    )
    axes.set_title(describe_verdict(report), loc="left", fontweight="bold", pad=58)
