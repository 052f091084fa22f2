"""`turnout bench kernels`: every eligible kernel of an op, beside the reference, torch.compile and the floor."""

import argparse
import json
import os
from typing import Any

from turnout import validation
from turnout.cli.engine_flags import add_device_flags, engine_config
from turnout.cli.tables import print_table
from turnout.config.vllm_switches import read_switches
from turnout.platforms.host import usable_cores

RESULTS_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="take the sizes from this model (default: Qwen3-VL-4B's)",
    )
    add("--op", action="append", default=[], help="such as rope; repeatable (default: every op)")
    add(
        "--tokens",
        type=_counts,
        metavar="N,N",
        help="token counts (default: a few that suit the op and the device)",
    )
    add(
        "--no-compile",
        action="store_true",
        help="leave out torch.compile, which takes seconds for each row",
    )
    add("--json", action="store_true", help="print the results as one object")
    add_device_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # torch.compile starts a process for each of the host's cores, up to 32.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(usable_cores(), 32)))

    from turnout.bench.kernels import KernelBench, standard_op_uses
    from turnout.dispatch.overrides import read_overrides
    from turnout.dispatch.plan import make_plan
    from turnout.dispatch.report import platform_as_json
    from turnout.engine.precision import choose_precision
    from turnout.engine.setup import make_setup
    from turnout.ops.catalog import installed_catalog
    from turnout.platforms.backends import detect
    from turnout.progress import progress_bar

    catalog = installed_catalog()
    ops = [validation.one_of("op", name, [op.name for op in catalog.ops]) for name in arguments.op]
    platform = detect(arguments.device or "auto", catalog.libraries)
    if arguments.model is None:
        needs = standard_op_uses(*choose_precision(arguments.dtype or "auto", platform))
        overrides = read_overrides(arguments.kernels, catalog, read_switches())
    else:
        setup = make_setup(engine_config(arguments), platform)
        needs, overrides = setup.requirements.op_uses, setup.overrides
    plan = make_plan(
        [need for need in needs if not ops or need.op.name in ops], platform, catalog, overrides
    )
    if not plan.choices:
        raise ValueError(f"{arguments.model} does not use {' or '.join(ops)}")
    with progress_bar(plain=not arguments.json) as progress:
        bench = KernelBench(plan, catalog, overrides, compiled=not arguments.no_compile)
        results = bench.run(arguments.tokens, progress)
    ceilings = bench.ceilings
    if arguments.json:
        report = dict(
            platform=platform_as_json(platform), ceilings=ceilings._asdict(), results=results
        )
        print(json.dumps({"version": RESULTS_VERSION, **report}, indent=2))
        return
    print(
        f"{platform.name}: {ceilings.bytes_per_second / 1e9:,.0f} GB/s, {ceilings.flops_per_second / 1e12:,.2f} "
        f"TFLOP/s and {ceilings.launch_us:.2f} µs a launch give the floor. * marks the first choice by priority.\n"
    )
    numeric = ["Tokens", "Floor, µs", "Median, µs", "Spread", "Over floor"]
    headers = ["Op", "For", *numeric[:2], "Kernel", *numeric[2:], ""]
    print_table(headers, [row for result in results for row in _rows(result)], numeric)
    if any(result["disturbed"] for result in results):
        print(
            "\nOther work on the device disturbed the times or the floor of the rows that are marked."
        )


def _rows(result: dict[str, Any]) -> list[list[str]]:
    rows: list[list[str]] = []
    floor = result["floor_us"]
    for each in result["kernels"]:
        case = (
            [""] * 4
            if rows
            else [
                result["op"],
                ", ".join(result["roles"]),
                f"{result['tokens']:,}",
                f"{floor:,.1f}",
            ]
        )
        name = each["provider"] + (" *" if each["provider"] == result["planned"] else "")
        median = each["median_us"]
        times = (
            ["-"] * 3
            if median is None
            else [f"{median:,.2f}", f"{each['spread']:.0%}", f"{median / floor:.2f}×"]
        )
        if result["disturbed"]:
            times[-1] = "-"
        notes = filter(None, [each["note"], "disturbed" if result["disturbed"] else None])
        rows.append([*case, name, *times, "; ".join(notes)])
    return rows


def _counts(text: str) -> list[int]:
    try:
        return [
            validation.integer("a token count", int(part), 1, 1 << 20) for part in text.split(",")
        ]
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} must be a comma list of numbers from 1 to {1 << 20}"
        ) from error
