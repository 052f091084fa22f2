"""`turnout bench kernels`: times every eligible kernel of an op.

Each is shown beside the reference, torch.compile and the floor.
"""

import argparse
import json
import os
from typing import TYPE_CHECKING, Any

from turnout import validation
from turnout.cli.engine_flags import add_device_flags, engine_config
from turnout.cli.tables import print_table
from turnout.config.vllm_switches import read_switches
from turnout.platforms.host import usable_cores

if TYPE_CHECKING:
    from turnout.dispatch.timing import Ceilings

RESULTS_VERSION = 1
_MAX_TOKENS = 1 << 20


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
        type=_token_counts,
        metavar="N,N",
        help="token counts (default: a few that suit the op and the device)",
    )
    add(
        "--no-compile",
        action="store_true",
        help="leave out torch.compile, which takes seconds for each row",
    )
    add("--json", action="store_true", help="print the results as one object")
    add_device_flags(parser, also=("quantization", "kv_cache_dtype"))


def run(arguments: argparse.Namespace) -> None:
    # torch.compile starts a process for each of the host's cores, up to 32.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(usable_cores(), 32)))

    from turnout.bench.kernels import KernelBench, standard_op_uses
    from turnout.dispatch.overrides import read_overrides
    from turnout.dispatch.plan import make_plan
    from turnout.dispatch.plan_file import platform_as_json
    from turnout.engine.startup.model_setup import make_setup
    from turnout.engine.startup.precision import choose_precision
    from turnout.ops.catalog import installed_catalog
    from turnout.platforms.backends import detect
    from turnout.progress import progress_bar

    catalog = installed_catalog()
    known_ops = [op.name for op in catalog.ops]
    ops = [validation.one_of("op", name, known_ops) for name in arguments.op]
    platform = detect(arguments.device or "auto", catalog.libraries)
    if arguments.model is None:
        if arguments.quantization is not None or arguments.kv_cache_dtype is not None:
            raise ValueError("--quantization and --kv-cache-dtype need a MODEL to apply to")
        op_uses = standard_op_uses(*choose_precision(arguments.dtype or "auto", platform))
        overrides = read_overrides(arguments.kernels, catalog, read_switches())
    else:
        setup = make_setup(engine_config(arguments), platform)
        op_uses = setup.requirements.op_uses
        overrides = setup.overrides
    if ops:
        op_uses = [use for use in op_uses if use.op.name in ops]
    plan = make_plan(op_uses, platform, catalog, overrides)
    if not plan.choices:
        subject = f"{arguments.model} does not use" if arguments.model else "no model uses"
        raise ValueError(f"{subject} {' or '.join(ops)} on {platform.name} with these settings")

    with progress_bar(plain=not arguments.json) as progress:
        bench = KernelBench(plan, catalog, overrides, compiled=not arguments.no_compile)
        results = bench.run(arguments.tokens, progress)
    if arguments.json:
        report = {
            "version": RESULTS_VERSION,
            "platform": platform_as_json(platform),
            "ceilings": bench.ceilings._asdict(),
            "results": results,
        }
        print(json.dumps(report, indent=2))
    else:
        _print_results(platform.name, bench.ceilings, results)


def _print_results(device_name: str, ceilings: "Ceilings", results: list[dict[str, Any]]) -> None:
    print(
        f"{device_name}: {ceilings.bytes_per_second / 1e9:,.0f} GB/s, "
        f"{ceilings.flops_per_second / 1e12:,.2f} TFLOP/s and {ceilings.launch_us:.2f} µs a launch "
        "give the floor. * marks the first choice by priority.\n"
    )
    case_numbers = ["Tokens", "Floor, µs"]
    kernel_numbers = ["Median, µs", "Spread", "Over floor"]
    headers = ["Op", "For", *case_numbers, "Kernel", *kernel_numbers, ""]
    rows = [row for result in results for row in _result_rows(result)]
    print_table(headers, rows, numeric=case_numbers + kernel_numbers)
    if any(result["disturbed"] for result in results):
        print(
            "\nOther work on the device disturbed the times or the floor "
            "of the rows that are marked."
        )


def _result_rows(result: dict[str, Any]) -> list[list[str]]:
    """Returns a row for each kernel of one case. Only the first row names the case."""
    floor = result["floor_us"]
    case = [result["op"], ", ".join(result["roles"]), f"{result['tokens']:,}", f"{floor:,.1f}"]
    rows = []
    for kernel in result["kernels"]:
        name = kernel["provider"]
        if name == result["planned"]:
            name += " *"
        median = kernel["median_us"]
        times = ["-", "-", "-"]
        if median is not None:
            over_floor = "-" if result["disturbed"] else f"{median / floor:.2f}×"
            times = [f"{median:,.2f}", f"{kernel['spread']:.0%}", over_floor]
        notes = [kernel["note"]] if kernel["note"] else []
        if result["disturbed"]:
            notes.append("disturbed")
        rows.append([*case, name, *times, "; ".join(notes)])
        case = [""] * len(case)
    return rows


def _token_counts(text: str) -> list[int]:
    try:
        counts = [int(part) for part in text.split(",")]
        return [validation.integer("a token count", count, 1, _MAX_TOKENS) for count in counts]
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} must be a comma list of numbers from 1 to {_MAX_TOKENS}"
        ) from error
