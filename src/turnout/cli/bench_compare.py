"""`turnout bench compare`: two settings of the engine, side by side in speed and in quality."""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.cli.engine_flags import add_engine_flags, engine_config, given_settings
from turnout.cli.model_text import describe_model, describe_quantization
from turnout.cli.plan_text import token_range
from turnout.cli.tables import print_labelled, print_table
from turnout.config.flags import whole_number
from turnout.output_files import OutputFile, model_files

if TYPE_CHECKING:
    from turnout.bench.compare.sides import Side
    from turnout.bench.compare.text import QualityText

_WORKLOAD_FLAGS = ("num_prompts", "input_len", "output_len", "image_size")
_MAX_IMAGE_SIDE = 8192  # pixels


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "--a",
        default="default",
        metavar="SETTINGS",
        help="the baseline, written as for --b (default: default, which changes nothing)",
    )
    add(
        "--b",
        required=True,
        metavar="SETTINGS",
        help="engine settings and kernels to judge against A, such as "
        "quantization=fp8,kv_cache_dtype=fp8 or model=NAME or rope=triton",
    )
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the result as .png, .svg or .pdf; needs matplotlib",
    )
    add("--json", action="store_true", help="print the report as one object")
    add = parser.add_argument_group("quality: KL divergence and top-1 agreement").add_argument
    add("--text", type=Path, metavar="FILE", help="the text to predict (default: a built-in one)")
    add(
        "--text-window",
        type=whole_number,
        metavar="N",
        help="tokens that the model sees at once (default 512)",
    )
    add("--no-quality", action="store_true", help="measure only the speed")
    add_comparison_flags(parser)


def add_comparison_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of the workload, the method and the engine."""
    add = parser.add_argument_group("workload of one round").add_argument
    add(
        "--num-prompts",
        type=int,
        metavar="N",
        help="requests, all sent at once (default 16; on a CPU, 4)",
    )
    add(
        "--input-len",
        type=int,
        metavar="N",
        help="random tokens in each prompt (default 256; on a CPU, 64)",
    )
    add(
        "--output-len",
        type=int,
        metavar="N",
        help="tokens in each reply (default 64; on a CPU, 16)",
    )
    add(
        "--image-size",
        type=_image_size,
        metavar="WxH",
        help="add an image to each prompt, such as 1024x768",
    )
    add("--seed", type=int, metavar="N", help="for the prompts and their images (default 0)")
    add = parser.add_argument_group("method").add_argument
    add(
        "--starts",
        type=int,
        default=6,
        metavar="N",
        help="fresh engines of each setting (default 6)",
    )
    add("--rounds", type=int, default=4, metavar="N", help="timed rounds in each start (default 4)")
    add(
        "--threshold",
        type=float,
        default=0.01,
        metavar="SHARE",
        help="the least difference to count (default 0.01)",
    )
    add_engine_flags(parser)
    # These are hidden from the help, and taken only to be refused with a reason.
    unlisted = parser.add_argument_group(conflict_handler="resolve")
    for flag in ("--kernels", "--plan"):
        unlisted.add_argument(flag, help=argparse.SUPPRESS)


def comparison_arguments(arguments: argparse.Namespace, a: str, b: str) -> dict[str, Any]:
    """Returns the arguments of a `Comparison` of the settings `a` and `b`, apart from its text."""
    for name in ("kernels", "plan"):
        if getattr(arguments, name) is not None:
            raise ValueError(
                f"--{name} cannot go with bench compare, where --a and --b choose the kernels"
            )

    engine_config(arguments)  # so that a bad flag for both sides is not blamed on one

    from turnout.bench.compare.comparison import ComparisonMethod
    from turnout.cli.compare_sides import read_side

    shared_settings = given_settings(arguments)
    sides = {"a": read_side("--a", a, shared_settings), "b": read_side("--b", b, shared_settings)}
    method = ComparisonMethod(arguments.starts, arguments.rounds, arguments.threshold)
    sizes = {
        name: getattr(arguments, name)
        for name in _WORKLOAD_FLAGS
        if getattr(arguments, name) is not None
    }
    return dict(sides=sides, method=method, sizes=sizes)


def run(arguments: argparse.Namespace) -> None:
    from turnout.bench.compare.report import check_plot, save_plot

    options = comparison_arguments(arguments, arguments.a, arguments.b)
    sides = options["sides"]
    text = _quality_text(arguments, sides)
    inputs = model_files(*(side.config.model for side in sides.values()))
    inputs += arguments.parser.config_files
    if arguments.text:
        inputs.append(arguments.text.expanduser())
    plot = OutputFile(arguments.plot, inputs) if arguments.plot else None
    if plot:
        check_plot(plot)

    from turnout.bench.compare.comparison import Comparison
    from turnout.progress import progress_bar

    comparison = Comparison(text=text, **options)
    with progress_bar(plain=not arguments.json) as progress:
        report = comparison.run(progress)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    if plot:  # last, so that a full disk loses no result
        save_plot(report, plot)


def _quality_text(
    arguments: argparse.Namespace, sides: Mapping[str, "Side"]
) -> "QualityText | None":
    """Returns the text on which to measure quality, or None if that is not to be measured."""
    from turnout.bench.compare.text import QualityText

    if arguments.no_quality:
        obstacle = "--no-quality"
    elif any(side.config.load_format == "dummy" for side in sides.values()):
        obstacle = "random weights, whose quality means nothing"
    else:
        return QualityText(arguments.text, arguments.text_window)
    if arguments.text is not None or arguments.text_window is not None:
        raise ValueError(f"--text and --text-window cannot go with {obstacle}")
    return None


def _print_report(report: Mapping[str, Any]) -> None:
    from turnout.bench.compare.report import describe_outputs, describe_verdict, describe_workload

    method = report["method"]
    turns = "interleaved" if method["interleaved"] else "one engine at a time"
    print(f"Model     {report['model']['name']} on {report['platform']['name']}")
    _print_sides(report)
    print(f"Requests  {describe_workload(report)}")
    print(f"Rounds    {method['rounds']} in each of {method['starts']} starts, {turns}\n")
    _print_kernels(report)
    print()
    _print_metrics(report)
    print()
    _print_quality(report)
    print(f"Outputs   {describe_outputs(report)}")
    threshold = f"{method['threshold'] * 100:g}%"
    print(f"Verdict   {describe_verdict(report)}. Differences under {threshold} do not count.")


def _print_sides(report: Mapping[str, Any]) -> None:
    """Prints each side's settings, what it quantizes, and its model and device if those differ."""
    descriptions = {
        side: f"{describe_model(report[side]['model'])} on {report[side]['platform']['name']}"
        for side in ("a", "b")
    }
    for side, description in descriptions.items():
        print(f"{side.upper():<9} {report[side]['label']}")
        details = list(describe_quantization(report[side]["model"]))
        if descriptions["a"] != descriptions["b"]:
            details.insert(0, ("Model", description))
        print_labelled(details, indent=10)


def _print_kernels(report: Mapping[str, Any]) -> None:
    differences = list(report["kernels"])
    for side in ("a", "b"):
        for kernel in report[side]["own_kernels"]:
            differences.append({**kernel, "a": "-", "b": "-", side: kernel["provider"]})
    if differences:
        print_table(["Op", "For", "Tokens", "A", "B"], map(_kernel_row, differences))
    elif report["a"]["plan_key"] == report["b"]["plan_key"]:
        print("No kernel differs: both settings give the same plan.")
    else:
        print("Both settings choose the same provider for every op.")


def _print_quality(report: Mapping[str, Any]) -> None:
    from turnout.bench.compare.quality import PHASES
    from turnout.bench.compare.report import describe_step_sizes, describe_text, has_random_weights

    quality = report["quality"]
    if quality is None:
        if has_random_weights(report):
            print("Quality   not measured: with random weights it would mean nothing")
        return
    rows = []
    for phase in PHASES:
        entry = quality[phase]
        row = [
            f"By {phase}",
            describe_step_sizes(entry),
            f"{entry['kl_divergence']:.3g}",
            f"{entry['kl_divergence_p99']:.3g}",
            f"{entry['top1_agreement']:.1%}",
            f"{entry['perplexity']['a']:,.2f}",
            f"{entry['perplexity']['b']:,.2f}",
        ]
        rows.append(row)
    numeric = [
        "Tokens a step",
        "KL divergence",
        "99th percentile",
        "Top-1 agreement",
        "Perplexity of A",
        "Of B",
    ]
    print_table(["Quality", *numeric], rows, numeric)
    print(f"\nText      {describe_text(quality)}")


def _print_metrics(report: Mapping[str, Any]) -> None:
    from turnout.bench.compare.intervals import METRICS
    from turnout.bench.compare.report import describe_interval

    rows = []
    for metric in METRICS:
        entry = report["metrics"][metric.name]
        row = [
            f"{metric.title}, {metric.unit}",
            f"{entry['a']:,.2f}",
            f"{entry['b']:,.2f}",
            f"{entry['ratio']:#.4g}",
            describe_interval(entry),
            entry["verdict"],
        ]
        rows.append(row)
    numeric = ["A", "B", "B / A", f"{report['method']['confidence']:.0%} interval"]
    print_table(["Metric", *numeric, "Verdict"], rows, numeric)


def _kernel_row(difference: dict[str, Any]) -> list[str]:
    return [
        difference["op"],
        ", ".join(difference["roles"]),
        token_range(difference),
        difference["a"],
        difference["b"],
    ]


def _image_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[x×](\d+)", text)
    if not match or not all(1 <= int(side) <= _MAX_IMAGE_SIDE for side in match.groups()):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be WIDTHxHEIGHT, each from 1 to {_MAX_IMAGE_SIDE} pixels"
        )
    return int(match[1]), int(match[2])
