"""The sampling flags of `turnout generate` and `turnout chat`."""

import argparse
from dataclasses import fields
from typing import Any, NamedTuple

from turnout.config.sampling import SamplingParams


class _NumberFlag(NamedTuple):
    name: str
    type: type
    metavar: str
    help: str


_SAMPLING_FLAGS = (
    _NumberFlag("--min-tokens", int, "N", "do not stop before this many tokens"),
    _NumberFlag("--temperature", float, "T", "0 always takes the likeliest token"),
    _NumberFlag("--top-k", int, "K", "draw from the K likeliest tokens"),
    _NumberFlag("--top-p", float, "P", "draw from the likeliest tokens that add up to P"),
    _NumberFlag(
        "--min-p", float, "P", "draw from tokens at least P times as likely as the likeliest"
    ),
    _NumberFlag(
        "--repetition-penalty", float, "X", "above 1 discourages tokens of the prompt and the reply"
    ),
    _NumberFlag(
        "--presence-penalty", float, "X", "taken from the logit of each token already in the reply"
    ),
    _NumberFlag("--frequency-penalty", float, "X", "the same, for each time that it is there"),
    _NumberFlag("--seed", int, "N", "makes the reply repeatable"),
)


def add_sampling_flags(parser: argparse.ArgumentParser, default_max_tokens: str) -> None:
    """Adds the flags. `default_max_tokens` describes the command's default, for the help."""
    group = parser.add_argument_group("sampling (defaults come from the model's generation config)")
    about = f"the longest reply (default: {default_max_tokens})"
    group.add_argument("--max-tokens", type=int, metavar="N", help=about)
    for flag in _SAMPLING_FLAGS:
        group.add_argument(flag.name, type=flag.type, metavar=flag.metavar, help=flag.help)
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end the reply before this text; repeatable"
    )
    group.add_argument(
        "--ignore-eos", action="store_true", help="go on past the model's end-of-sequence token"
    )


def read_sampling_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the sampling settings that flags set. It refuses bad ones before the model loads."""
    settings: dict[str, Any] = {}
    for field in fields(SamplingParams):
        value = getattr(arguments, field.name, None)
        if value is not None:
            settings[field.name] = value
    unlimited: dict[str, Any] = {"max_tokens": None}
    SamplingParams(**(unlimited | settings))
    return settings
