"""Other ways to say the same thing, for a chat template that would leave something out.

Each rewrite takes the indices of the messages (or tools) that lost an item, and changes only those.
All texts are already escaped, so the tags that a rewrite adds become tokens where the tokenizer
has them. No rewrite changes the order of media.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby

from turnout.prompts.conversation import (
    INSTRUCTION_ROLES,
    Call,
    Content,
    Conversation,
    Json,
    Message,
    function_of,
    text_part,
)
from turnout.prompts.special_tokens import CALL_TAGS

_TOOLS_HEADING = "You can call these functions, which are given as JSON schemas:"


def join_text_parts(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Makes one part of each run of text parts."""
    messages = []
    for message in conversation.messages:
        if message.index in affected and isinstance(message.content, list):
            message = replace(message, content=_joined(message.content, "\n"))
        messages.append(message)
    return replace(conversation, messages=messages)


def split_calls(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Gives each call a message of its own, which its results follow."""
    callers = [message for message in conversation.messages if message.index in affected]
    moved = {call.number for message in callers for call in message.calls}
    results: dict[int, list[Message]] = defaultdict(list)
    others = []
    for message in conversation.messages:
        if message.answers and message.answers.number in moved:
            results[message.answers.number].append(message)
        else:
            others.append(message)
    messages = []
    for message in others:
        if message.index not in affected or not message.calls:
            messages.append(message)
            continue
        for call in message.calls:
            messages += [replace(message, calls=[call]), *results[call.number]]
            message = Message(message.index, message.role, "")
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
    """Writes calls into the content as the model writes a forced one: JSON, in tags if it has them."""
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

    def is_result(message: Message) -> bool:
        return message.role == "tool" and message.index in affected

    messages = []
    for are_results, group in groupby(conversation.messages, is_result):
        run = list(group)
        if are_results:
            contents: list[Content] = []
            for result in run:
                contents += ["<tool_response>", result.content, "</tool_response>"]
            run = [Message(run[0].index, "user", concatenate(contents, "\n"))]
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
            message = replace(
                message,
                content=concatenate([f"{reasoning}{message.name}:", content], " "),
                name=None,
            )
        messages.append(message)
    return replace(conversation, messages=messages)


def write_tools_as_text(conversation: Conversation, affected: Collection[int]) -> Conversation:
    """Lists the tools at the start of the first system or user message."""
    functions = [function_of(conversation.tools[index]) for index in sorted(affected)]
    listing = "\n".join([_TOOLS_HEADING, *map(_json, functions)])
    messages = list(conversation.messages)
    for place, message in enumerate(messages):
        if message.role in (*INSTRUCTION_ROLES, "user"):
            content = concatenate([listing, message.content], "\n\n")
            messages[place] = replace(message, content=content)
            break
    return replace(conversation, messages=messages)


def concatenate(contents: Sequence[Content], separator: str) -> Content:
    """Joins the contents that are not empty. The result is a string if they all are."""
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return separator.join(map(str, contents))
    parts: list[Json] = []
    for content in contents:
        parts += [text_part(content)] if isinstance(content, str) else content
    return _joined(parts, separator)


def _joined(parts: Sequence[Json], separator: str) -> list[Json]:
    joined: list[Json] = []
    for is_text, group in groupby(parts, lambda part: part["type"] == "text"):
        run = list(group)
        joined += [text_part(separator.join(part["text"] for part in run))] if is_text else run
    return joined


def _media_order(messages: Sequence[Message]) -> list[int]:
    return [message.index for message in messages if message.has_media]


def _call_text(call: Call, tagged: bool) -> str:
    text = _json({"name": call.name, "arguments": call.arguments})
    return f"{CALL_TAGS[0]}\n{text}\n{CALL_TAGS[1]}" if tagged else text


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
