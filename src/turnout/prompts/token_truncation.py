"""Cuts a prompt's tokens to a length, and keeps those that the tokenizer adds around a text."""

from dataclasses import dataclass, field

import tokenizers

from turnout.errors import InputError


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

    def keep_last(self, token_ids: list[int], count: int) -> list[int]:
        """Returns at most `count` tokens: the added ones, and the last of the text between them."""
        added, text = self.split(token_ids)
        room = count - len(added)
        if room < 0:
            raise InputError(
                f"the prompt cannot be cut to {count} token(s), "
                f"as the tokenizer adds {len(added)} to it"
            )
        return added.around(text[max(0, len(text) - room) :])
