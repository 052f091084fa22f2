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
    harness, argv = HarnessCLI(), sys.argv
    sys.argv = ["lm_eval", *arguments.rest]  # its parser reads nothing else
    try:
        parsed = harness.parse_args()
        if parsed.command == "run":
            in_file = _read_config(parsed.config)
            _choose_backend(parsed, in_file)
            _check_output(parsed.output_path or in_file.get("output_path"))
        harness.execute(parsed)
    finally:
        sys.argv = argv


def _read_config(path: str | None) -> dict[str, Any]:
    from lm_eval.config.evaluate_config import EvaluatorConfig

    try:
        return dict(EvaluatorConfig.load_yaml_config(path)) if path else {}
    except TypeError as error:  # the file holds no mapping
        raise ValueError(str(error)) from error


def _choose_backend(parsed: argparse.Namespace, in_file: dict[str, Any]) -> None:
    """Fill in what neither a flag nor the --config file has set."""
    parsed.model = parsed.model or in_file.get("model") or _BACKEND
    if parsed.model in ("vllm", "vllm-vlm") and importlib.util.find_spec("vllm") is None:
        raise ValueError(
            f"--model {parsed.model} needs vllm, which is not installed; --model turnout runs Turnout"
        )
    if parsed.model == _BACKEND:
        importlib.import_module("turnout.integrations.lm_eval")
        for name, default in _DEFAULTS.items():
            if getattr(parsed, name, None) is None and name not in in_file:
                setattr(parsed, name, default)


def _check_output(given: object) -> None:
    """lm_eval would try it after the run, and only log that it failed. Unless it ends in .json, it is a folder."""
    if given:
        path = Path(str(given))
        check_writable(path if path.suffix == ".json" else path / "results.json", make_folder=True)
