"""Gives instructions, which are system and developer messages, a place in a chat template."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from turnout.prompts.conversation import INSTRUCTION_ROLES, ChatMessage, Conversation, concatenate
from turnout.prompts.template import ChatTemplate


def fit_instructions(
    messages: Sequence[ChatMessage], template: ChatTemplate
) -> Sequence[ChatMessage]:
    """Makes `developer` a system message, and merges instructions if only the first is shown."""
    if len(leading_instructions(messages)) > 1 and not template.shows_role("system", first=False):
        messages = merge_leading_instructions(messages)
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
