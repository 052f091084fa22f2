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
    launched = perf_counter()  # a start includes importing PyTorch

    from turnout.bench.engine.bench import EngineBench
    from turnout.progress import progress_bar

    bench, plain = (
        EngineBench(given_settings(arguments), arguments.workload, arguments.size),
        not arguments.json,
    )
    paused = perf_counter()
    with progress_bar(plain=plain) as progress:
        progress("Measuring the device's limits", 0)
        bench.measure_ceilings()
        progress("Starting the engine", 0)  # which draws its own bar
    launched += perf_counter() - paused
    bench.start()
    start_seconds, results = perf_counter() - launched, []
    try:
        with progress_bar(
            plain=plain, redraws=1
        ) as progress:  # drawing takes the interpreter from the engine
            for result in bench.results(progress):
                results.append(result)
    finally:  # after Ctrl-C or a failure, what was measured is still worth having
        if results:
            report = bench.report(start_seconds, results)
            if arguments.json:
                print(json.dumps(report, indent=2))
            else:
                _print_report(report)


def _print_report(report: Mapping[str, Any]) -> None:
    model, platform = report["model"], report["platform"]
    bandwidth, flops = (
        report["ceilings"]["bytes_per_second"],
        report["ceilings"]["flops_per_second"],
    )
    versions = ", ".join(f"{name} {version}" for name, version in platform["libraries"].items())
    print(
        f"Model   {model['name']}, with {'random' if model['random_weights'] else 'its own'} weights"
    )
    print(f"Device  {platform['name']}; {versions}")
    print(
        f"Floor   at {bandwidth / 1e9:,.0f} GB/s and {flops / 1e12:,.2f} TFLOP/s, as measured here"
    )
    print(f"Plan    {report['plan_key']}")
    print(f"Start   {report['start_s']:.1f} s\n")
    numeric = ["Median", "Runs", "Spread", "Floor", "Over floor"]
    print_table(["Workload", *numeric], map(_row, report["results"]), numeric)
    for result in report["results"]:
        if result["note"]:
            print(f"\n{result['title']} did not run: {result['note']}.")
    if report["departures"]:
        print("\nThis is not a standard run:", *report["departures"], sep="\n  ")


def _row(result: Mapping[str, Any]) -> list[str]:
    median, spread, floor = result["median"], result["spread"], result["floor"]
    return [
        f"{result['title']}, {result['unit']}",
        _figure(median),
        str(len(result["samples"])),
        "-" if spread is None else f"{spread:.1%}",
        _figure(floor),
        f"{median / floor:.2f}×" if median and floor else "-",
    ]


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{2 if value < 100 else 1 if value < 1000 else 0}f}"
