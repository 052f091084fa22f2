"""Cuts a prompt's tokens to a length, and keeps those that the tokenizer adds around a text."""

from dataclasses import dataclass, field, replace
from typing import Literal

import tokenizers

from turnout.errors import InputError
from turnout.prompts.errors import FieldError
from turnout.prompts.prompt import Prompt

TruncationSide = Literal["left", "right"]  # where tokens are dropped


@dataclass(frozen=True)
class AddedTokens:
    """The tokens around a text, such as a start token. A model answers worse without them."""

    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer) -> "AddedTokens":
        """Returns what this tokenizer adds to every text."""
        encoding = backend.encode("a")
        # The tokens that were added belong to no input sequence.
        text_indices = [
            index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None
        ]
        if not text_indices:
            return cls(before=encoding.ids)
        start = text_indices[0]
        stop = text_indices[-1] + 1
        return cls(before=encoding.ids[:start], after=encoding.ids[stop:])

    def __len__(self) -> int:
        return len(self.before) + len(self.after)

    def split(self, token_ids: list[int]) -> tuple["AddedTokens", list[int]]:
        """Returns the added tokens that `token_ids` has at its ends, and the tokens between."""
        before = self.before if token_ids[: len(self.before)] == self.before else []
        text = token_ids[len(before) :]
        end = len(text) - len(self.after)
        if end >= 0 and text[end:] == self.after:
            return AddedTokens(before, self.after), text[:end]
        return AddedTokens(before), text

    def around(self, text: list[int]) -> list[int]:
        """Returns a text's token ids with the added tokens around them."""
        return self.before + text + self.after

    @property
    def in_chat(self) -> "AddedTokens":
        """What a chat keeps. Its template writes the start token that is added to a text."""
        return replace(self, after=[])

    def truncate(
        self, token_ids: list[int], count: int, side: TruncationSide = "left"
    ) -> list[int]:
        """Returns at most `count` tokens: the added ones, and as much of the text as fits."""
        added, text = self.split(token_ids)
        room = count - len(added)
        if room < 0:
            raise InputError(
                f"the prompt cannot be cut to {count} token(s), "
                f"as the tokenizer adds {len(added)} to it"
            )
        kept = text[max(0, len(text) - room) :] if side == "left" else text[:room]
        return added.around(kept)


@dataclass(frozen=True)
class Truncation:
    """A request's `truncate_prompt_tokens` and `truncation_side`."""

    num_tokens: int  # -1 keeps as many as fit
    side: TruncationSide = "left"

    def __post_init__(self) -> None:
        if self.num_tokens == 0:
            raise FieldError.at("truncate_prompt_tokens", "it must be at least 1, or -1")

    def apply(self, prompt: Prompt, added_tokens: AddedTokens, num_fitting: int) -> Prompt:
        """Returns the prompt, which has no text if it had to be cut.

        The `added_tokens` are kept, and count among its tokens. `num_fitting` is the length for -1.
        """
        num_tokens = self.num_tokens
        if num_tokens == -1:
            num_tokens = max(num_fitting, len(added_tokens) + 1)
        if len(prompt.token_ids) <= num_tokens:
            return prompt
        if prompt.placeholders:
            message = "truncate_prompt_tokens cannot cut a prompt that has images, video or audio"
            raise FieldError(message, "truncate_prompt_tokens")
        try:
            token_ids = added_tokens.truncate(prompt.token_ids, num_tokens, self.side)
        except InputError as error:
            raise FieldError.at("truncate_prompt_tokens", str(error)) from error
        return Prompt(token_ids, cache_scope=prompt.cache_scope)
