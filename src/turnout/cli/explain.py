"""`turnout explain`: shows a model's plan, from its config alone."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout.cli.engine_flags import add_engine_flags, engine_config
from turnout.cli.plan_text import print_plan
from turnout.config.engine import EngineConfig
from turnout.output_files import OutputFile, model_files

if TYPE_CHECKING:
    from turnout.platforms.platform import Platform

# The names of the presets, repeated here so that --help loads no PyTorch.
PLATFORMS = "t4 a100 rtx-3090 h100 b200 rtx-pro-6000 mi300x mi355x xpu ascend-910b cpu"

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--json", action="store_true", help="print the plan as one object")
    add("--save", type=Path, metavar="FILE", help="write the tried plan, for --plan")
    add("--retry", action="store_true", help="try every kernel again, whatever verdicts are stored")
    add = parser.add_argument_group("hardware that is not here (nothing is tried)").add_argument
    add("--platform", metavar="NAME", help=PLATFORMS)
    add(
        "--with",
        dest="added",
        action="append",
        default=[],
        metavar="LIB[==VERSION]",
        help="as if it were installed",
    )
    add(
        "--without",
        dest="removed",
        action="append",
        default=[],
        metavar="LIB",
        help="as if it were not",
    )
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    config = engine_config(arguments)
    is_hypothetical = arguments.platform is not None or bool(arguments.added or arguments.removed)
    _check_flags(arguments, config, is_hypothetical)

    from turnout.engine.startup.model_setup import make_setup, setup_as_json
    from turnout.engine.startup.trial import run_trial
    from turnout.progress import progress_bar

    platform = _hypothetical_platform(arguments, config) if is_hypothetical else None
    setup = make_setup(config, platform)
    output = None
    if arguments.save:
        inputs = model_files(setup.files.folder) + arguments.parser.config_files
        if config.plan is not None:
            inputs.append(Path(config.plan).expanduser())
        output = OutputFile(arguments.save, inputs)
        output.check()
    if not is_hypothetical:
        with progress_bar(plain=not arguments.json) as progress:
            setup = run_trial(setup, progress, retry=arguments.retry)
    report = setup_as_json(setup)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print_plan(report)
    if output:
        _save(output, report)


def _check_flags(
    arguments: argparse.Namespace, config: EngineConfig, is_hypothetical: bool
) -> None:
    """Refuses flags that contradict one another, before PyTorch is imported."""
    if (arguments.save or arguments.retry) and (is_hypothetical or not config.trial):
        flag = "--save" if arguments.save else "--retry"
        raise ValueError(
            f"{flag} needs a trial, "
            "so it cannot go with --no-trial, --platform, --with or --without"
        )
    if arguments.platform is not None and config.device != "auto":
        raise ValueError("give --platform or --device, not both")
    if arguments.save and (arguments.save.is_dir() or not arguments.save.parent.is_dir()):
        raise ValueError(
            f"cannot write {arguments.save}: it must be a file in a folder that exists"
        )


def _hypothetical_platform(arguments: argparse.Namespace, config: EngineConfig) -> "Platform":
    """Returns the first rank's platform as `--platform`, `--with` and `--without` describe it."""
    from turnout.distributed.devices import divide_cpu
    from turnout.distributed.rank_info import RankInfo
    from turnout.ops.catalog import installed_catalog
    from turnout.platforms.backends import detect
    from turnout.platforms.presets import preset_platform

    libraries = installed_catalog().libraries
    base = detect(config.device, libraries) if arguments.platform is None else arguments.platform
    platform = preset_platform(base, arguments.added, arguments.removed, known=libraries)
    return divide_cpu(platform, RankInfo.driver(config.tensor_parallel_size))


def _save(output: OutputFile, report: dict[str, Any]) -> None:
    if not report["tried"]:
        raise ValueError(
            f"{output.path} was not written, because the plan's kernels were not all tried"
        )
    output.write(json.dumps(report, indent=2).encode() + b"\n")
    if report["disturbed"]:
        logger.warning(
            "%s pins some kernels by priority; save it again once the machine is idle", output.path
        )
