"""Finds where in the assistant's turn a prompt ends."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import tokenizers

TURN_START = "<|im_start|>"
NEWLINES_AFTER_THINK = 2
_TURN_END = "<|im_end|>"
_MAX_EMPTY_THINK_BLOCK_TOKENS = 8


class TurnPosition(NamedTuple):
    """Where in the assistant's turn a prompt ends."""

    section: Literal["start", "reasoning", "answer"]  # a think block can open only at the start
    has_text: bool = False  # the prompt holds some of that section's text
    newlines_due: int = 0  # of those that the format puts after </think>


def find_position(
    tokenizer: tokenizers.Tokenizer, prompt: Sequence[int], has_think_tags: bool
) -> TurnPosition:
    """Returns where in the assistant's turn a prompt ends."""
    turn = _open_turn_text(tokenizer, prompt)
    if has_think_tags and turn.lstrip("\n").startswith("<think>"):
        _, _, after_tag = turn.partition("<think>")
        reasoning, closing_tag, answer = after_tag.partition("</think>")
        if not closing_tag:
            return TurnPosition("reasoning", has_text=bool(reasoning.strip("\n")))
        if not answer.strip("\n"):
            newlines_due = max(0, NEWLINES_AFTER_THINK - len(answer))
            return TurnPosition("answer", newlines_due=newlines_due)
    if turn.strip("\n"):
        return TurnPosition("answer", has_text=True)
    return TurnPosition("start")


def _open_turn_text(tokenizer: tokenizers.Tokenizer, prompt: Sequence[int]) -> str:
    """Returns what the prompt holds of the assistant's turn.

    Users can write the tags in their messages, but not <|im_start|>.
    """
    start_id = tokenizer.token_to_id(TURN_START)
    start = next((i for i in reversed(range(len(prompt))) if prompt[i] == start_id), None)
    if start is None:
        # The template marks turns in another way, so only a tag at the very end is surely its.
        ending = _decode(tokenizer, prompt[-_MAX_EMPTY_THINK_BLOCK_TOKENS:])
        _, tag, rest = ending.rpartition("<think>")
        return tag + rest if rest.strip("\n") in ("", "</think>") else ""
    role, _, turn = _decode(tokenizer, prompt[start + 1 :]).partition("\n")
    if role.strip() != "assistant" or tokenizer.token_to_id(_TURN_END) in prompt[start:]:
        return ""
    return turn


def _decode(tokenizer: tokenizers.Tokenizer, token_ids: Sequence[int]) -> str:
    text: str = tokenizer.decode(list(token_ids), skip_special_tokens=False)
    return text
