"""Gives every conversation the order and the forms that its chat template is known to take."""

import json
from dataclasses import replace
from typing import Any

from turnout.prompts.conversation import ChatMessage, Conversation, Json, function_of, with_function
from turnout.prompts.instructions import (
    fit_instructions,
    leading_instructions,
    merge_all_instructions,
    merge_leading_instructions,
    move_instructions_first,
)
from turnout.prompts.rewrites import open_with_user, split_calls
from turnout.prompts.template import ChatTemplate


def place_messages(conversation: Conversation, template: ChatTemplate) -> Conversation:
    """Puts the instructions, and the user's first message, where the template expects them."""
    conversation = move_instructions_first(conversation, template)
    if not conversation.tools or not template.puts_tools_in_first_message():
        return conversation
    messages = merge_leading_instructions(conversation.messages)
    conversation = replace(conversation, messages=messages)
    others = messages[len(leading_instructions(messages)) :]
    return conversation if others and others[0].role == "user" else open_with_user(conversation)


def fit_to_template(
    conversation: Conversation, template: ChatTemplate
) -> tuple[list[Json], list[Json]]:
    """Returns the template's `messages` and `tools`."""
    if template.writes_harmony:
        conversation = _fit_to_harmony_template(conversation, template)
        messages = conversation.messages
    else:
        messages = fit_instructions(conversation.messages, template)
    fitted = [_fit_content(message, template).as_json() for message in messages]
    return fitted, list(conversation.tools)


def _fit_content(message: ChatMessage, template: ChatTemplate) -> ChatMessage:
    """Returns a message with its content as a string or as parts, as the template takes it."""
    takes_parts = template.shows_content(message.role, as_parts=True)
    if not message.content:  # templates read the first part of a list without looking
        message = replace(message, content="")
    if isinstance(message.content, str):
        needs_parts = takes_parts and not template.shows_content(message.role, as_parts=False)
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
    if not template.shows_role("developer", first=False):
        messages = merge_all_instructions(messages)
    tools = [_fit_harmony_tool(tool) for tool in conversation.tools]
    conversation = replace(conversation, messages=messages, tools=tools)
    return split_calls(conversation, affected={message.index for message in messages})


def _merge_preamble(message: ChatMessage) -> ChatMessage:
    """Moves the text before a call into the reasoning.

    Before a call the template takes reasoning or content, and shows either as reasoning.
    """
    if message.calls and message.reasoning and message.content and not message.has_media:
        reasoning = "\n".join([message.reasoning, *message.texts])
        return replace(message, reasoning=reasoning, content="")
    return message


def _fit_harmony_tool(tool: Json) -> Json:
    """Returns a tool with a description, and with each choice's default as a string."""
    function = dict(function_of(tool))
    function["description"] = function.get("description") or ""
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
        properties = {
            name: _stringify_default(schema) for name, schema in parameters["properties"].items()
        }
        function["parameters"] = parameters | {"properties": properties}
    return with_function(tool, function)


def _stringify_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
