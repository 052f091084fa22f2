"""Rewrites a conversation so that a chat template shows all of it.

`place_messages` and `fit_to_template` are always applied, and give messages the places and forms
that the template is known to take.

The other rewrites say the same thing in another way, and are tried when the template fails or drops
an item. Most take the indices of the affected messages (or tools), and change only those.

All texts are already escaped, so the tags that a rewrite adds become tokens where the tokenizer
has them. No rewrite changes the order of media.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from turnout.prompts.conversation import (
    INSTRUCTION_ROLES,
    ChatMessage,
    ChatToolCall,
    Content,
    Conversation,
    Json,
    function_of,
    text_part,
    with_function,
)
from turnout.prompts.special_tokens import CALL_TAGS
from turnout.prompts.template import ChatTemplate

_NOT_IN_REQUEST = -1  # the index of a message that a rewrite adds
_TOOLS_HEADING = "You can call these functions, which are given as JSON schemas:"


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


def _fit_instructions(
    messages: Sequence[ChatMessage], template: ChatTemplate
) -> Sequence[ChatMessage]:
    """Makes `developer` a system message, and merges instructions if only the first is shown."""
    if len(_leading_instructions(messages)) > 1 and not template.shows_role("system", first=False):
        messages = _merge_leading_instructions(messages)
    fitted = []
    for position, message in enumerate(messages):
        if message.role == "developer":
            # A template that prints any role was trained on `system`.
            first = position == 0
            shows_system = template.shows_role("system", first)
            if shows_system or not template.shows_role("developer", first):
                message = replace(message, role="system")
        fitted.append(message)
    return fitted


def place_messages(conversation: Conversation, template: ChatTemplate) -> Conversation:
    """Puts the instructions, and the user's first message, where the template expects them."""
    conversation = _move_instructions_first(conversation, template)
    if not conversation.tools or not template.puts_tools_in_first_message():
        return conversation
    messages = _merge_leading_instructions(conversation.messages)
    conversation = replace(conversation, messages=messages)
    others = messages[len(_leading_instructions(messages)) :]
    return conversation if others and others[0].role == "user" else open_with_user(conversation)


def _move_instructions_first(conversation: Conversation, template: ChatTemplate) -> Conversation:
    """Moves the later instructions that the template has no place for up to the leading ones.

    A message with media, or one that the model is to continue, has to stay where it is.
    """
    messages = conversation.messages
    continued = messages[-1] if conversation.ending == "continued" else None
    leading = _leading_instructions(messages)
    moved = []
    others = []
    for message in messages[len(leading) :]:
        is_movable = not message.has_media and message is not continued
        if is_movable and _is_shown_only_first(message, template):
            moved.append(message)
        else:
            others.append(message)
    return replace(conversation, messages=[*leading, *moved, *others])


def _is_shown_only_first(message: ChatMessage, template: ChatTemplate) -> bool:
    """Returns whether a message is an instruction that the template shows only at the start."""
    if message.role not in INSTRUCTION_ROLES:
        return False
    is_shown_later = any(
        template.shows_role(role, first=False) for role in ("system", message.role)
    )
    return not is_shown_later and template.shows_role("system", first=True)


def _leading_instructions(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    return list(takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))


def _merge_leading_instructions(messages: Sequence[ChatMessage]) -> Sequence[ChatMessage]:
    leading = _leading_instructions(messages)
    if len(leading) < 2:
        return messages
    return [_merge_instructions(leading), *messages[len(leading) :]]


def _merge_instructions(instructions: Sequence[ChatMessage]) -> ChatMessage:
    content = _concatenate([message.content for message in instructions], "\n\n")
    return replace(instructions[0], content=content)


def _merge_all_instructions(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    instructions = [message for message in messages if message.role in INSTRUCTION_ROLES]
    others = [message for message in messages if message.role not in INSTRUCTION_ROLES]
    return [_merge_instructions(instructions), *others] if instructions else others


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
        messages = _merge_all_instructions(messages)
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


def open_with_user(conversation: Conversation) -> Conversation:
    """Puts an empty message of the user's after the leading instructions.

    An agent may have its task in those, or have cut the user's message from a long history.
    """
    leading = _leading_instructions(conversation.messages)
    others = conversation.messages[len(leading) :]
    if not others and conversation.ending == "continued":
        return conversation
    empty = ChatMessage(_NOT_IN_REQUEST, "user", content="")
    return replace(conversation, messages=[*leading, empty, *others])


def complete_tools(conversation: Conversation) -> Conversation:
    """Gives each tool the description, parameters and properties that it lacks, as empty ones."""
    tools = []
    for tool in conversation.tools:
        function = dict(function_of(tool))
        function["description"] = function.get("description") or ""
        parameters = function.get("parameters") or {"type": "object"}
        if isinstance(parameters, dict):
            function["parameters"] = parameters | {"properties": parameters.get("properties", {})}
        tools.append(with_function(tool, function))
    return replace(conversation, tools=tools)


def merge_instructions(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Makes one first message of all the instructions, for a template that shows only one."""
    messages = conversation.messages
    instructions = [message for message in messages if message.role in INSTRUCTION_ROLES]
    is_affected = any(message.index in affected for message in instructions)
    is_continued = conversation.ending == "continued" and messages[-1].role in INSTRUCTION_ROLES
    if not is_affected or is_continued or any(message.has_media for message in instructions):
        return conversation
    return replace(conversation, messages=_merge_all_instructions(messages))


def join_text_parts(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Makes one part of each run of text parts."""
    messages = []
    for message in conversation.messages:
        if message.index in affected and isinstance(message.content, list):
            message = replace(message, content=join_text_runs(message.content, "\n"))
        messages.append(message)
    return replace(conversation, messages=messages)


def split_calls(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Gives each call a message of its own, which its results follow."""
    callers = [message for message in conversation.messages if message.index in affected]
    # The results of the affected calls are taken out, and put back after their own call.
    results: dict[int, list[ChatMessage]] = {
        call.number: [] for message in callers for call in message.calls
    }
    others = []
    for message in conversation.messages:
        if message.answered_call and message.answered_call.number in results:
            results[message.answered_call.number].append(message)
        else:
            others.append(message)

    messages = []
    for message in others:
        if message.index not in affected or not message.calls:
            messages.append(message)
            continue
        caller = message
        for call in message.calls:
            messages.append(replace(caller, calls=[call]))
            messages += results[call.number]
            caller = ChatMessage(message.index, message.role, content="")  # only the first has text
    if _media_order(messages) != _media_order(conversation.messages):
        return conversation
    return replace(conversation, messages=messages)


def separate_text_from_calls(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Puts the text beside a call in a message before it."""
    messages = []
    for message in conversation.messages:
        if message.index in affected and message.calls and message.content:
            messages.append(replace(message, calls=(), reasoning=None))
            message = replace(message, content="", name=None)
        messages.append(message)
    return replace(conversation, messages=messages)


def write_calls_as_text(
    conversation: Conversation, affected: Collection[int], tagged: bool
) -> Conversation:
    """Writes calls into the content as the model writes a forced one: as JSON, maybe in tags."""
    messages = []
    for message in conversation.messages:
        if message.index in affected and message.calls:
            calls = [_call_text(call, tagged) for call in message.calls]
            content = _concatenate([message.content, *calls], "\n")
            message = replace(message, content=content, calls=())
        messages.append(message)
    return replace(conversation, messages=messages)


def write_results_as_user(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Makes one user message of each run of tool results, as Qwen's templates do."""

    def is_result(message: ChatMessage) -> bool:
        return message.role == "tool" and message.index in affected

    messages = []
    for are_results, group in groupby(conversation.messages, is_result):
        run = list(group)
        if are_results:
            contents: list[Content] = []
            for result in run:
                contents += ["<tool_response>", result.content, "</tool_response>"]
            run = [ChatMessage(run[0].index, "user", _concatenate(contents, "\n"))]
        messages += run
    return replace(conversation, messages=messages)


def write_names_as_text(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Starts a message's text with "name: "."""
    messages = []
    for message in conversation.messages:
        if message.index in affected and message.name:
            reasoning = ""
            content = message.content
            if message.role == "assistant" and isinstance(content, str):
                # The name follows a think block, which the template may drop.
                before, tag, content = content.rpartition("</think>")
                reasoning = before + tag
            content = _concatenate([f"{reasoning}{message.name}:", content], " ")
            message = replace(message, content=content, name=None)
        messages.append(message)
    return replace(conversation, messages=messages)


def write_tools_as_text(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Lists the tools at the start of the first system or user message."""
    functions = [function_of(conversation.tools[index]) for index in sorted(affected)]
    listing = "\n".join([_TOOLS_HEADING, *map(_to_json, functions)])
    messages = list(conversation.messages)
    for position, message in enumerate(messages):
        if message.role in (*INSTRUCTION_ROLES, "user"):
            content = _concatenate([listing, message.content], "\n\n")
            messages[position] = replace(message, content=content)
            break
    return replace(conversation, messages=messages)


def _concatenate(contents: Sequence[Content], separator: str) -> Content:
    """Joins the contents that are not empty. The result is a string if they all are."""
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return separator.join(map(str, contents))
    parts: list[Json] = []
    for content in contents:
        parts += [text_part(content)] if isinstance(content, str) else content
    return join_text_runs(parts, separator)


def join_text_runs(parts: Sequence[Json], separator: str) -> list[Json]:
    """Returns the parts with each run of texts joined into one."""
    joined: list[Json] = []
    for is_text, group in groupby(parts, lambda part: part["type"] == "text"):
        if is_text:
            joined.append(text_part(separator.join(part["text"] for part in group)))
        else:
            joined += group
    return joined


def _media_order(messages: Sequence[ChatMessage]) -> list[int]:
    return [message.index for message in messages if message.has_media]


def _call_text(call: ChatToolCall, tagged: bool) -> str:
    text = _to_json({"name": call.name, "arguments": call.arguments})
    opening, closing = CALL_TAGS
    return f"{opening}\n{text}\n{closing}" if tagged else text


def _to_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
