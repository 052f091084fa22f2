"""Gives instructions, which are system and developer messages, a place in a chat template.

Some templates show a system message only at the start. Moving a later one there changes the start
of the prompt, so that the prefix cache misses. A ChatML template, such as Qwen3.5's, is therefore
given it as an assistant's message, and that turn's header is then replaced with the system's. A
user's message would not do, because the template drops the reasoning that precedes one.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from turnout.errors import InputError
from turnout.prompts.conversation import INSTRUCTION_ROLES, ChatMessage, Conversation, concatenate
from turnout.prompts.template import ChatTemplate

_TURN_START = "<|im_start|>"
_SYSTEM_HEADER = f"{_TURN_START}system\n"
# This begins the text of an assistant's message that stands in for a system message.
_STAND_IN_MARK = secrets.token_hex(16)


def fit_instructions(
    messages: Sequence[ChatMessage], template: ChatTemplate
) -> Sequence[ChatMessage]:
    """Gives each instruction a role that the template shows in its place.

    The template's output must then go through `restore_system_headers`.
    """
    if len(leading_instructions(messages)) > 1 and not template.shows_role("system", first=False):
        messages = merge_leading_instructions(messages)
    fitted = []
    for position, message in enumerate(messages):
        first = position == 0
        if not first and needs_stand_in(message, template):
            content = concatenate([_STAND_IN_MARK, message.content], "")
            message = replace(message, role="assistant", content=content)
        elif message.role == "developer":
            # A template that prints any role was trained on `system`.
            shows_system = template.shows_role("system", first)
            if shows_system or not template.shows_role("developer", first):
                message = replace(message, role="system")
        fitted.append(message)
    return fitted


def needs_stand_in(message: ChatMessage, template: ChatTemplate) -> bool:
    """Returns whether a message after the first is an instruction to pass as the assistant's."""
    is_hidden = _is_shown_only_first(message, template)
    return is_hidden and not message.has_media and _takes_stand_ins(template.source)


def restore_system_headers(output: str) -> str:
    """Returns a template's output with the turn of each stand-in made a system turn."""
    *before_marks, rest = output.split(_STAND_IN_MARK)
    before_headers = [text.rpartition(_TURN_START)[0] for text in before_marks]
    return _SYSTEM_HEADER.join([*before_headers, rest])


@lru_cache(maxsize=16)
def _takes_stand_ins(source: str) -> bool:
    """Returns whether a template writes ChatML, with a turn for each message of the assistant's."""
    turns = [
        ("system", "1"),
        ("user", "2"),
        ("assistant", "3"),
        ("assistant", f"{_STAND_IN_MARK}4"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        output = restore_system_headers(ChatTemplate(source, {}).render(messages, {}))
    except InputError:
        return False
    return output.endswith(f"3<|im_end|>\n{_SYSTEM_HEADER}4<|im_end|>\n")


def move_instructions_first(conversation: Conversation, template: ChatTemplate) -> Conversation:
    """Moves the later instructions that the template has no place for up to the leading ones.

    A message with media, or one that the model is to continue, has to stay where it is.
    """
    messages = conversation.messages
    continued = messages[-1] if conversation.ending == "continued" else None
    leading = leading_instructions(messages)
    moved = []
    others = []
    for message in messages[len(leading) :]:
        is_movable = not message.has_media and message is not continued
        has_no_place = _is_shown_only_first(message, template) and not _takes_stand_ins(
            template.source
        )
        if is_movable and has_no_place:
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


def leading_instructions(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    return list(takewhile(lambda message: message.role in INSTRUCTION_ROLES, messages))


def merge_leading_instructions(messages: Sequence[ChatMessage]) -> Sequence[ChatMessage]:
    leading = leading_instructions(messages)
    if len(leading) < 2:
        return messages
    return [_merge_instructions(leading), *messages[len(leading) :]]


def _merge_instructions(instructions: Sequence[ChatMessage]) -> ChatMessage:
    content = concatenate([message.content for message in instructions], "\n\n")
    return replace(instructions[0], content=content)


def merge_all_instructions(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    instructions = [message for message in messages if message.role in INSTRUCTION_ROLES]
    others = [message for message in messages if message.role not in INSTRUCTION_ROLES]
    return [_merge_instructions(instructions), *others] if instructions else others
