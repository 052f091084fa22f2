"""Reads a request's `chat_template_kwargs` and `reasoning_effort` as template variables."""

from collections.abc import Mapping, Sequence
from typing import Any

from turnout import validation
from turnout.config.reasoning import REASONING_EFFORTS, nearest_effort
from turnout.outputs.parsers.harmony import REASONING_EFFORTS as HARMONY_EFFORTS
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
    """Returns the variables: `chat_template_kwargs`, over `reasoning_effort`, over `defaults`."""
    variables = validation.mapping("chat_template_kwargs", chat_template_kwargs)
    implied = _effort_variables(template, reasoning_effort)
    merged = {**(defaults or {}), **variables}
    merged |= {name: value for name, value in implied.items() if variables.get(name) is None}
    if template.writes_harmony:  # it would pass any word to the model as its effort
        effort = merged.pop("reasoning_effort", None)
        if effort is not None:
            merged["reasoning_effort"] = validation.one_of(
                "reasoning_effort", effort, HARMONY_EFFORTS
            )
    for name, value in variables.items():
        _check_variable(str(name), value)
    return merged


def _check_variable(name: str, value: object) -> None:
    """Refuses a variable that is invalid for every template."""
    if name in _REQUEST_FIELDS:
        raise FieldError.at(_param(name), "this is a field of the request itself")
    if name in _SWITCHES and not isinstance(value, bool | None):
        raise FieldError.at(_param(name), "it must be true or false")


def _param(name: str) -> str:
    return f"chat_template_kwargs.{name[:100]}"


def _effort_variables(template: ChatTemplate | HarmonyRenderer, effort: str | None) -> Json:
    """Returns the variables that bring a model nearest to a request's `reasoning_effort`.

    Agents send an effort whatever the model is, so it is never refused for want of a control.
    """
    if effort is None:
        return {}
    validation.one_of("reasoning_effort", effort, REASONING_EFFORTS)
    variables: Json = {}
    if template.reads("enable_thinking"):
        variables["enable_thinking"] = effort != "none"
    if template.reads("reasoning_effort"):
        variables["reasoning_effort"] = nearest_effort(effort, _effort_levels(template))
    return variables


def _effort_levels(template: ChatTemplate | HarmonyRenderer) -> Sequence[str]:
    """Returns the efforts that a template takes. It raises an error for the others."""
    if isinstance(template, HarmonyRenderer) or template.writes_harmony:
        return HARMONY_EFFORTS
    levels = [
        level
        for level in REASONING_EFFORTS
        if template.accepts(enable_thinking=True, reasoning_effort=level)
    ]
    return levels or REASONING_EFFORTS  # it fails on the probe for some other reason
