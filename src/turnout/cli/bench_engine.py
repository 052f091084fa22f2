"""`turnout bench engine`: the standard workloads, each beside its floor."""

import argparse
import json
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from turnout.bench.engine.workloads import NAMES, SIZES
from turnout.cli.engine_flags import add_engine_flags, given_settings
from turnout.cli.tables import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.description = (
        "Time the standard workloads. Weights are random, unless --load-format is auto."
    )
    add = parser.add_argument
    add(
        "--workload",
        action="append",
        default=[],
        choices=NAMES,
        metavar="NAME",
        help=f"{', '.join(NAMES)}; repeatable (default: those that suit the model)",
    )
    add(
        "--size",
        choices=SIZES,
        help="small is about a hundredth of the work (default: standard; on a CPU, small)",
    )
    add("--json", action="store_true", help="print the report as one object")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    launch_time = perf_counter()  # a start includes importing PyTorch

    from turnout.bench.engine.bench import EngineBench
    from turnout.progress import progress_bar

    bench = EngineBench(given_settings(arguments), arguments.workload, arguments.size)
    ceilings_start = perf_counter()
    with progress_bar(plain=not arguments.json) as progress:
        progress("Measuring the device's limits", 0)
        bench.measure_ceilings()
        progress("Starting the engine", 0)  # which draws its own bar
    ceilings_seconds = perf_counter() - ceilings_start
    bench.start_engine()
    start_seconds = perf_counter() - launch_time - ceilings_seconds

    results = []
    try:
        # The bar is redrawn seldom, since drawing takes the GIL from the engine.
        with progress_bar(plain=not arguments.json, redraws=1) as progress:
            for result in bench.run(progress):
                results.append(result)
    finally:  # after Ctrl-C or a failure, what was measured is still worth having
        if results:
            report = bench.report(start_seconds, results)
            if arguments.json:
                print(json.dumps(report, indent=2))
            else:
                _print_report(report)


def _print_report(report: Mapping[str, Any]) -> None:
    platform = report["platform"]
    weights = "random" if report["model"]["random_weights"] else "its own"
    versions = ", ".join(f"{name} {version}" for name, version in platform["libraries"].items())
    gigabytes = report["ceilings"]["bytes_per_second"] / 1e9
    teraflops = report["ceilings"]["flops_per_second"] / 1e12
    print(f"Model   {report['model']['name']}, with {weights} weights")
    print(f"Device  {platform['name']}; {versions}")
    print(f"Floor   at {gigabytes:,.0f} GB/s and {teraflops:,.2f} TFLOP/s, as measured here")
    print(f"Plan    {report['plan_key']}")
    print(f"Start   {report['start_s']:.1f} s\n")
    numeric = ["Median", "Runs", "Spread", "Floor", "Over floor"]
    print_table(["Workload", *numeric], map(_result_row, report["results"]), numeric)
    for result in report["results"]:
        if result["note"]:
            print(f"\n{result['title']} did not run: {result['note']}.")
    if report["departures"]:
        print("\nThis is not a standard run:", *report["departures"], sep="\n  ")


def _result_row(result: Mapping[str, Any]) -> list[str]:
    median = result["median"]
    floor = result["floor"]
    return [
        f"{result['title']}, {result['unit']}",
        _format_figure(median),
        str(len(result["samples"])),
        "-" if result["spread"] is None else f"{result['spread']:.1%}",
        _format_figure(floor),
        f"{median / floor:.2f}×" if median and floor else "-",
    ]


def _format_figure(value: float | None) -> str:
    """Formats a figure with fewer decimals the larger it is."""
    if value is None:
        return "-"
    if value < 100:
        return f"{value:,.2f}"
    if value < 1000:
        return f"{value:,.1f}"
    return f"{value:,.0f}"
