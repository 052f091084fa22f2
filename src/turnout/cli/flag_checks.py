"""Checks all of a command's flags before it runs, so that it reports every bad one at once."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence

from turnout.config.flags import flag_of
from turnout.config.vllm_compat import alternative_to, did_you_mean
from turnout.config.vllm_tuning import ENGINE_TUNING, find_tuning, log_tuning
from turnout.errors import Problems

# Records what is wrong with some of the flags. The checks run in the order they were added.
Check = Callable[[argparse.Namespace, Problems], object]
_FLAG_NAME = re.compile(r"--?[A-Za-z][\w.+-]*")
_TYPO_CUTOFF = 0.85  # Many of vLLM's flags are half like one of Turnout's.


def add_check(parser: argparse.ArgumentParser, check: Check) -> None:
    """Has `check` look at the parsed flags before the command runs."""
    parser.set_defaults(checks=[*(parser.get_default("checks") or []), check])


def check_flags(arguments: argparse.Namespace) -> None:
    """Raises InputErrors with every bad value, or else logs the flags that only tune vLLM."""
    find_problems(arguments).raise_if_any()
    log_tuning(map(flag_of, find_tuning(vars(arguments))))
    for field in ENGINE_TUNING:  # so that an `LLM` that the command makes does not log them again
        vars(arguments).pop(field.name, None)


def find_problems(arguments: argparse.Namespace, earlier: Sequence[str] = ()) -> Problems:
    """Returns the `earlier` messages, and those of the command's checks."""
    problems = Problems()
    problems.messages += earlier
    for check in getattr(arguments, "checks", []):
        with problems.collecting():
            check(arguments, problems)
    if problems.messages and hasattr(arguments, "kernels"):
        _check_names_that_need_torch(arguments, problems)
    return problems


def describe_unknown(
    words: Sequence[str], parser: argparse.ArgumentParser, *, has_key: bool
) -> Iterator[str]:
    """Yields a message for each unknown flag. Its values are left out, since one may be a key.

    If the command line `has_key`, so is any word that belongs to no flag.
    """
    known_flags = list(parser._option_string_actions)
    is_after_flag = False
    for word in dict.fromkeys(words):
        match = _FLAG_NAME.match(word)
        if match:
            is_after_flag = True
            flag = match[0]
            if word.startswith(f"{flag} "):
                yield f"{flag} and what follows it must be separate arguments"
                continue
            name = flag.lstrip("-").partition(".")[0].replace("-", "_")
            hint = alternative_to(name) or did_you_mean(flag, known_flags, _TYPO_CUTOFF)
            yield f"unrecognized or unsupported flag {flag}{hint}"
        elif not is_after_flag:
            yield f"unrecognized arguments: {'one that may be a key' if has_key else word}"


def _check_names_that_need_torch(arguments: argparse.Namespace, problems: Problems) -> None:
    """Checks the names of a device, of kernels and of a quantization method.

    Only a start that fails anyway does this. Any other leaves it to the engine, because importing
    PyTorch costs a server's HTTP process seconds and memory.
    """
    if getattr(arguments, "device", None):
        from turnout.platforms.backends import detect

        with problems.collecting():
            detect(arguments.device)
    if arguments.kernels:
        from turnout.dispatch.overrides import read_overrides
        from turnout.ops.catalog import installed_catalog

        with problems.collecting():
            read_overrides(arguments.kernels, installed_catalog())
    if getattr(arguments, "quantization", None):
        from turnout.layers.quantization.model import check_quantization_name

        with problems.collecting():
            check_quantization_name(arguments.quantization)
