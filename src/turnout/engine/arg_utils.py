"""`EngineArgs`, as vLLM's scripts use it: the arguments of `LLM` as a dataclass, and as flags."""

import argparse
from dataclasses import dataclass, field, make_dataclass
from typing import Any, Self, TypeVar

from turnout.config.engine import EngineConfig
from turnout.config.flags import add_flags, given_flags
from turnout.config.settings import SettingField, settings_of
from turnout.config.vllm_compat import NoEffectSettings

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)


def engine_settings() -> list[SettingField]:
    """Returns every setting that `LLM` accepts."""
    return [*settings_of(EngineConfig), *settings_of(NoEffectSettings)]


def _as_field(declared: SettingField) -> tuple[str, Any, Any]:
    keyword_only = declared.name != "model"
    if isinstance(declared.default, dict):
        return declared.name, Any, field(default_factory=dict, kw_only=keyword_only)
    return declared.name, Any, field(default=declared.default, kw_only=keyword_only)


_Fields: Any = make_dataclass("_Fields", map(_as_field, engine_settings()))


@dataclass
class EngineArgs(_Fields):  # type: ignore[misc]
    """The arguments of `LLM`, with a field for each. They may be changed, and are checked when an `LLM` takes them."""

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """Adds a flag for each field, so that `LLM(**vars(parser.parse_args()))` works."""
        settings = engine_settings()
        add_flags(parser, settings)
        for declared in settings:
            if parser.get_default(declared.name) is None:  # the script may have set its own
                parser.set_defaults(**{declared.name: declared.default})
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the engine's settings from parsed flags, and leaves the script's own."""
        return cls(**given_flags(args, engine_settings()))
