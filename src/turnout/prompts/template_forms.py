"""Puts messages and tools in the forms that one chat template is known to take."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from turnout.prompts.conversation import (
    INSTRUCTION_ROLES,
    Conversation,
    Json,
    Message,
    function_of,
    with_function,
)
from turnout.prompts.rewrites import concatenate, split_calls
from turnout.prompts.template import ChatTemplate


def fit_to_template(
    conversation: Conversation, template: ChatTemplate
) -> tuple[list[Json], list[Json]]:
    """Returns the template's `messages` and `tools`."""
    if template.writes_harmony:
        conversation = _fit_to_harmony_template(conversation, template)
        messages = conversation.messages
    else:
        messages = _fit_instructions(conversation.messages, template)
    fitted = [_fit_content(message, template).as_json() for message in messages]
    return fitted, list(conversation.tools)


def _fit_instructions(messages: Sequence[Message], template: ChatTemplate) -> Sequence[Message]:
    """Makes `developer` a system message, and merges the leading ones if the template takes only one."""
    leading = list(takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))
    if len(leading) > 1 and not template.mentions("system", first=False):
        messages = [_merge(leading), *messages[len(leading) :]]
    fitted = []
    for place, message in enumerate(messages):
        if message.role in INSTRUCTION_ROLES:
            # A template that prints any role was trained on `system`.
            shown = (
                role
                for role in ("system", message.role)
                if template.mentions(role, first=place == 0)
            )
            message = replace(message, role=next(shown, "system"))
        fitted.append(message)
    return fitted


def _merge(instructions: Sequence[Message]) -> Message:
    content = concatenate([message.content for message in instructions], "\n\n")
    return replace(instructions[0], content=content)


def _fit_content(message: Message, template: ChatTemplate) -> Message:
    """Some templates take only strings, and some only lists of parts."""
    takes_parts = template.shows(message.role, as_parts=True)
    if isinstance(message.content, str):
        needs_parts = takes_parts and not template.shows(message.role, as_parts=False)
        return replace(message, content=message.parts) if needs_parts else message
    if takes_parts or message.has_media:
        return message
    return replace(message, content="\n".join(message.texts))


def _fit_to_harmony_template(conversation: Conversation, template: ChatTemplate) -> Conversation:
    """Works around the limits that templates inherit from gpt-oss's published one.

    That one reads instructions from the first message alone, shows only a message's first call,
    and credits each result to the call before it.
    """
    messages = [_merge_preamble(message) for message in conversation.messages]
    instructions = [message for message in messages if message.role in INSTRUCTION_ROLES]
    if instructions and not template.mentions("developer", first=False):
        others = [message for message in messages if message.role not in INSTRUCTION_ROLES]
        messages = [_merge(instructions), *others]
    tools = [_fit_harmony_tool(tool) for tool in conversation.tools]
    return split_calls(
        replace(conversation, messages=messages, tools=tools),
        {message.index for message in messages},
    )


def _merge_preamble(message: Message) -> Message:
    """Before a call the template takes reasoning or content, and shows either as reasoning."""
    if message.calls and message.reasoning and message.content and not message.has_media:
        return replace(
            message, reasoning="\n".join([message.reasoning, *message.texts]), content=""
        )
    return message


def _fit_harmony_tool(tool: Json) -> Json:
    """The template needs a description, and takes only a string as the default of a choice."""
    function = dict(function_of(tool))
    function["description"] = function.get("description") or ""
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
        properties = {
            name: _spell_default(schema) for name, schema in parameters["properties"].items()
        }
        function["parameters"] = parameters | {"properties": properties}
    return with_function(tool, function)


def _spell_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
