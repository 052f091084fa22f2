"""`EngineArgs`, as vLLM's scripts use it: the arguments of `LLM` as a dataclass, and as flags.

The settings themselves are declared in `config/engine.py`.
"""

import argparse
import dataclasses
from typing import Any, Self, TypeVar

from turnout.config.engine import EngineConfig
from turnout.config.flags import add_flags, given_flags
from turnout.config.settings import SettingField, settings_of
from turnout.config.vllm_compat import NoEffectSettings
from turnout.config.vllm_tuning import ENGINE_TUNING

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)


def engine_settings() -> list[SettingField]:
    """Returns every setting that `LLM` accepts."""
    return [*settings_of(EngineConfig), *settings_of(NoEffectSettings), *ENGINE_TUNING]


def _make_base_class() -> Any:
    """Returns a dataclass with an unchecked field for each setting. Only `model` is positional."""
    specs = []
    for setting in engine_settings():
        kw_only = setting.name != "model"
        field: Any
        if isinstance(setting.default, dict):
            field = dataclasses.field(default_factory=dict, kw_only=kw_only)
        else:
            field = dataclasses.field(default=setting.default, kw_only=kw_only)
        specs.append((setting.name, Any, field))
    return dataclasses.make_dataclass("_EngineArgsFields", specs)


_EngineArgsFields = _make_base_class()


@dataclasses.dataclass
class EngineArgs(_EngineArgsFields):  # type: ignore[misc, valid-type]
    """The arguments of `LLM`, with a field for each.

    The fields may be assigned to. They are checked when an `LLM` takes them.
    """

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """Adds a flag for each field, so that `LLM(**vars(parser.parse_args()))` works."""
        settings = engine_settings()
        add_flags(parser, settings)
        for setting in settings:
            if parser.get_default(setting.name) is None:  # The script may have set a default.
                parser.set_defaults(**{setting.name: setting.default})
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the engine's settings from parsed flags, and ignores the script's other flags."""
        return cls(**given_flags(args, engine_settings()))
