"""Rewrites a conversation on which a chat template fails, or of which it drops an item.

Each rewrite says the same thing in another way. Most take the indices of the affected messages (or
tools), and change only those.

All texts are already escaped, so the tags that a rewrite adds become tokens where the tokenizer
has them. No rewrite changes the order of media.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby

from turnout.prompts.conversation import (
    INSTRUCTION_ROLES,
    ChatMessage,
    ChatToolCall,
    Content,
    Conversation,
    Json,
    concatenate,
    function_of,
    join_text_runs,
    with_function,
)
from turnout.prompts.instructions import leading_instructions, merge_all_instructions
from turnout.prompts.special_tokens import CALL_TAGS

_NOT_IN_REQUEST = -1  # the index of a message that a rewrite adds
_TOOLS_HEADING = "You can call these functions, which are given as JSON schemas:"


def open_with_user(conversation: Conversation) -> Conversation:
    """Puts an empty message of the user's after the leading instructions.

    An agent may have its task in those, or have cut the user's message from a long history.
    """
    leading = leading_instructions(conversation.messages)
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
    return replace(conversation, messages=merge_all_instructions(messages))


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
            content = concatenate([message.content, *calls], "\n")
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
            run = [ChatMessage(run[0].index, "user", concatenate(contents, "\n"))]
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
            content = concatenate([f"{reasoning}{message.name}:", content], " ")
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
            content = concatenate([listing, message.content], "\n\n")
            messages[position] = replace(message, content=content)
            break
    return replace(conversation, messages=messages)


def _media_order(messages: Sequence[ChatMessage]) -> list[int]:
    return [message.index for message in messages if message.has_media]


def _call_text(call: ChatToolCall, tagged: bool) -> str:
    text = _to_json({"name": call.name, "arguments": call.arguments})
    opening, closing = CALL_TAGS
    return f"{opening}\n{text}\n{closing}" if tagged else text


def _to_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
