"""`turnout eval`: lm_eval's own command line, in a process where it knows Turnout's backend."""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from turnout.output_files import check_writable

_BACKEND = "turnout"
# lm_eval's defaults, cuda:0 and 1, would fail without an NVIDIA GPU and run one request at a time.
_DEFAULTS = {"device": "auto", "batch_size": "auto"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, verbose=False)


def run(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise RuntimeError("turnout eval needs lm_eval: pip install lm_eval")
    from lm_eval._cli import HarnessCLI
    from lm_eval.utils import setup_logging

    setup_logging()
    harness = HarnessCLI()
    original_argv = sys.argv
    sys.argv = ["lm_eval", *arguments.rest]  # its parser reads nothing else
    try:
        parsed = harness.parse_args()
        if parsed.command == "run":
            file_config = _read_config(parsed.config)
            _choose_backend(parsed, file_config)
            _check_output_path(parsed.output_path or file_config.get("output_path"))
        harness.execute(parsed)
    finally:
        sys.argv = original_argv


def _read_config(path: str | None) -> dict[str, Any]:
    from lm_eval.config.evaluate_config import EvaluatorConfig

    try:
        return dict(EvaluatorConfig.load_yaml_config(path)) if path else {}
    except TypeError as error:  # the file holds no mapping
        raise ValueError(str(error)) from error


def _choose_backend(parsed: argparse.Namespace, file_config: dict[str, Any]) -> None:
    """Fills in what neither a flag nor the --config file has set."""
    parsed.model = parsed.model or file_config.get("model") or _BACKEND
    if parsed.model in ("vllm", "vllm-vlm") and importlib.util.find_spec("vllm") is None:
        raise ValueError(
            f"--model {parsed.model} needs vllm, which is not installed; "
            "--model turnout runs Turnout"
        )
    if parsed.model == _BACKEND:
        importlib.import_module("turnout.integrations.lm_eval")
        for name, default in _DEFAULTS.items():
            if getattr(parsed, name, None) is None and name not in file_config:
                setattr(parsed, name, default)


def _check_output_path(output_path: object) -> None:
    """Refuses a path that cannot be written. Unless it ends in .json, it is a folder.

    lm_eval would try it only after the run, and merely log that it failed.
    """
    if output_path:
        path = Path(str(output_path))
        check_writable(path if path.suffix == ".json" else path / "results.json", make_folder=True)
