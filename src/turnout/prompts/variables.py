"""Checks a request's variables for the chat template."""

from collections.abc import Mapping
from typing import Any

from turnout import validation
from turnout.outputs.parsers.harmony import REASONING_EFFORTS
from turnout.prompts.conversation import Json
from turnout.prompts.errors import FieldError
from turnout.prompts.harmony import HarmonyRenderer
from turnout.prompts.template import ChatTemplate

_REQUEST_FIELDS = ("messages", "tools", "add_generation_prompt")
_SWITCHES = ("enable_thinking", "preserve_thinking")  # templates test them with `is true`


def read_variables(
    template: ChatTemplate | HarmonyRenderer,
    chat_template_kwargs: object,
    reasoning_effort: str | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Json:
    """Returns the variables from `chat_template_kwargs` and `reasoning_effort`, over `defaults`."""
    variables = validation.mapping("chat_template_kwargs", chat_template_kwargs)
    implied = _effort_variables(template, reasoning_effort)
    if any(variables.get(name) not in (None, value) for name, value in implied.items()):
        raise FieldError("reasoning_effort contradicts chat_template_kwargs", "reasoning_effort")
    merged = {**(defaults or {}), **variables, **implied}
    if template.writes_harmony:  # it would pass any word to the model as its effort
        effort = merged.pop("reasoning_effort", None)
        if effort is not None:
            merged["reasoning_effort"] = validation.one_of(
                "reasoning_effort", effort, REASONING_EFFORTS
            )
    for name, value in variables.items():
        _check_variable(str(name), value)
    return merged


def check_all_read(template: ChatTemplate | HarmonyRenderer, variables: Mapping[str, Any]) -> None:
    """Refuses a variable that would have no effect, as the server refuses any such field."""
    for name, value in variables.items():
        _check_variable(name, value)
        holds_anyway = name == "enable_thinking" and value is False and not template.thinks
        if value is not None and not holds_anyway and not template.reads(name):
            raise FieldError.at(_param(name), "the chat template does not read it")


def _check_variable(name: str, value: object) -> None:
    """Refuses a variable that is invalid for every template."""
    if name in _REQUEST_FIELDS:
        raise FieldError.at(_param(name), "this is a field of the request itself")
    if name in _SWITCHES and not isinstance(value, bool | None):
        raise FieldError.at(_param(name), "it must be true or false")


def _param(name: str) -> str:
    return f"chat_template_kwargs.{name[:100]}"


def _effort_variables(template: ChatTemplate | HarmonyRenderer, effort: str | None) -> Json:
    """Returns the variables that give a request's `reasoning_effort` its effect."""
    if effort is None:
        return {}
    can_switch_off = template.reads("enable_thinking")
    if effort == "none" and can_switch_off:
        return {"enable_thinking": False}
    if template.reads("reasoning_effort"):
        return {"reasoning_effort": effort}
    hint = "; only 'none' is, which switches reasoning off" if can_switch_off else ""
    raise FieldError(f"reasoning_effort is not supported by this model{hint}", "reasoning_effort")
