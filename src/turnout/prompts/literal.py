"""Keeping what users write apart from what a chat template writes.

Only the template may write special tokens. Yet it returns one string, and cutting that at the edges of messages
would change how ordinary text is tokenized. So where a user's text spells a special token, a mark goes in after its
first character; the marks pass through the template, and say which special tokens in the result are just text.
"""

import copy
import re
import secrets
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers

_MARK = str(10**31 + secrets.randbelow(10**31))  # digits survive JSON, repr and changes of case
_GAP = secrets.token_hex(16)


@dataclass(frozen=True)
class ChatText:
    text: str
    literal: list[int]  # ascending offsets of characters that cannot be part of a special token

    @classmethod
    def from_marked(cls, marked: str) -> "ChatText":
        pieces = marked.split(_MARK)
        return cls("".join(pieces), [end - 1 for end in accumulate(map(len, pieces[:-1]))])

    def is_literal(self, start: int, end: int) -> bool:
        return bisect_left(self.literal, start) < bisect_left(self.literal, end)


class LiteralText:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._special = {i: token.content for i, token in backend.get_added_tokens_decoder().items() if token.special}
        spellings = sorted(self._special.values(), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._beginnings = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)

    def mark(self, value: object) -> Any:
        """A copy in JSON's types with every string marked. Other objects, whose methods a template could call, go."""
        if isinstance(value, str):
            return self._mark_text(value)
        if isinstance(value, Mapping):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(item) for item in value]
        if callable(dump := getattr(value, "model_dump", None)):  # the OpenAI client's objects
            return self.mark(dump(exclude_none=True))
        return value if value is None or isinstance(value, int | float) else f"<{type(value).__name__}>"

    def encode(self, chat: ChatText) -> list[int]:
        encoding = self._backend.encode(chat.text, add_special_tokens=False)
        ids: list[int] = encoding.ids
        if not chat.literal:
            return ids
        special = [(i, span) for i, span in zip(ids, encoding.offsets, strict=True) if i in self._special]
        real = [(i, span) for i, span in special if not chat.is_literal(*span)]
        if len(real) == len(special):
            return ids
        # A stand-in takes each real one's place. Encoding the text between them piece by piece would not do:
        # SentencePiece puts a space before each text.
        edges = [0, *(edge for _, span in real for edge in span), len(chat.text)]
        text = _GAP.join(chat.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        gap, real_ids = self._plain.token_to_id(_GAP), (i for i, _ in real)
        ids = []
        for token_id in self._encode_plain(text):
            if token_id in self._special:  # a vocabulary of whole words holds the special ones too
                ids += self._encode_plain(" ".join(self._special[token_id]))
            else:
                ids.append(next(real_ids) if token_id == gap else token_id)
        return ids

    def _mark_text(self, text: str) -> str:
        # A text that ends in the beginning of a special token could be completed by the next part of its message.
        end = len(text.rstrip())
        starts = [start for start in range(max(0, end - self._longest), end) if text[start:end] in self._beginnings]
        cuts = sorted({match.start() + 1 for match in self._pattern.finditer(text)} | {start + 1 for start in starts})
        return _MARK.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))

    def _encode_plain(self, text: str) -> list[int]:
        return list(self._plain.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """Blind to special tokens. It is a copy because the switch would affect other threads."""
        plain = copy.deepcopy(self._backend)
        plain.encode_special_tokens = True
        plain.add_tokens([tokenizers.AddedToken(_GAP, normalized=False)])
        return plain
