"""`turnout bench compare`: whether one setting of the kernels is faster than another."""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from turnout.cli.engine_flags import add_engine_flags, engine_config
from turnout.cli.plan_text import token_range
from turnout.cli.tables import print_table
from turnout.output_files import OutputFile, model_files

_WORKLOAD_FLAGS = ("num_prompts", "input_len", "output_len", "image_size")
_MAX_IMAGE_SIDE = 8192  # pixels


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "--a",
        default="default",
        metavar="KERNELS",
        help="such as rope=reference or -triton (default: default)",
    )
    add(
        "--b",
        required=True,
        metavar="KERNELS",
        help="the setting to judge against A; default is the usual plan",
    )
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the result as .png, .svg or .pdf; needs matplotlib",
    )
    add("--json", action="store_true", help="print the report as one object")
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


def comparison_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of a `Comparison`, apart from its two settings."""
    for name in ("kernels", "plan"):
        if getattr(arguments, name) is not None:
            raise ValueError(
                f"--{name} cannot go with bench compare, where --a and --b choose the kernels"
            )

    from turnout.bench.compare.comparison import ComparisonMethod

    method = ComparisonMethod(arguments.starts, arguments.rounds, arguments.threshold)
    sizes = {
        name: getattr(arguments, name)
        for name in _WORKLOAD_FLAGS
        if getattr(arguments, name) is not None
    }
    return dict(config=engine_config(arguments), method=method, sizes=sizes)


def run(arguments: argparse.Namespace) -> None:
    from turnout.bench.compare.report import check_plot, save_plot

    inputs = model_files(arguments.model) + arguments.parser.config_files
    plot = OutputFile(arguments.plot, inputs) if arguments.plot else None
    if plot:
        check_plot(plot)

    from turnout.bench.compare.comparison import Comparison
    from turnout.progress import progress_bar

    comparison = Comparison(a=arguments.a, b=arguments.b, **comparison_arguments(arguments))
    with progress_bar(plain=not arguments.json) as progress:
        report = comparison.run(progress)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    if plot:  # last, so that a full disk loses no result
        save_plot(report, plot)


def _print_report(report: Mapping[str, Any]) -> None:
    from turnout.bench.compare.report import describe_outputs, describe_verdict, describe_workload

    method = report["method"]
    turns = "interleaved" if method["interleaved"] else "one engine at a time"
    print(f"Model     {report['model']['name']} on {report['platform']['name']}")
    print(f"A         {report['a']['kernels']}")
    print(f"B         {report['b']['kernels']}")
    print(f"Requests  {describe_workload(report)}")
    print(f"Rounds    {method['rounds']} in each of {method['starts']} starts, {turns}\n")
    if report["kernels"]:
        print_table(["Op", "For", "Tokens", "A", "B"], map(_kernel_row, report["kernels"]))
    else:
        print("No kernel differs: both settings give the same plan.")
    print()
    _print_metrics(report)
    print(f"\nOutputs   {describe_outputs(report)}")
    threshold = f"{method['threshold'] * 100:g}%"
    print(f"Verdict   {describe_verdict(report)}. Differences under {threshold} do not count.")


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
