"""Keeping what users write apart from what a chat template writes.

Only the template may write markers: the tokens that open and close turns, media and tool calls.
Yet it returns one string, and cutting that at the edges of messages would change how ordinary text
is tokenized. So where a user's text spells a marker, a mark goes in after its first character. The
marks pass through the template, and say which markers in the result are just text.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import tokenizers

_MARK = str(10**31 + secrets.randbelow(10**31))  # digits survive JSON, repr and changes of case
_SHIELD = str(2 * 10**31 + secrets.randbelow(10**31))
_GAP = secrets.token_hex(16)

# Tokens that point at things in an image, such as <|box_start|>, </ref> or <loc0123>. Models are
# trained with them inside messages.
_GROUNDING = re.compile(
    r"<[|/]*(object_ref|ref|b?box|quad|points?|polygon|det|grounding|loc)"
    r"(_start|_begin|_end|_?\d+)?\|?>"
)
_TAG = re.compile(r"<.+>|\[.+\]")
THINK_TAGS = ("<think>", "</think>")
CALL_TAGS = ("<tool_call>", "</tool_call>")


@dataclass(frozen=True)
class ChatText:
    text: str
    literal: list[int]  # ascending offsets of characters that cannot be part of a marker

    @classmethod
    def from_marked(cls, marked: str) -> "ChatText":
        pieces = marked.replace(_SHIELD, "").split(_MARK)
        return cls("".join(pieces), [end - 1 for end in accumulate(map(len, pieces[:-1]))])

    def is_literal(self, start: int, end: int) -> bool:
        return bisect_left(self.literal, start) < bisect_left(self.literal, end)


def shield(text: str, tag: str) -> str:
    """Hides each `tag` in `text` from the template's searches, but leaves it a token."""
    return text.replace(tag, tag[0] + _SHIELD + tag[1:])


class Escaper:
    """Marks the places where text spells one of some markers."""

    def __init__(self, markers: Collection[str]) -> None:
        spellings = sorted(markers, key=len, reverse=True)
        initials = {spelling[0] for spelling in spellings}
        self._pattern = _any_of(spellings)
        self._initials = _any_of(initials)
        self._beginnings = {marker[:end] for marker in spellings for end in range(1, len(marker))}
        self._longest = max(map(len, spellings), default=0)

    def __call__(self, value: object) -> Any:
        """Returns a copy in JSON's types, with every string marked.

        Other objects, whose methods a template could call, are replaced by their type's name.
        """
        if isinstance(value, str):
            return self._mark(value)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        dump = getattr(value, "model_dump", None)  # the OpenAI client's objects
        return self(dump(exclude_none=True)) if callable(dump) else f"<{type(value).__name__}>"

    def _mark(self, text: str) -> str:
        if not self._initials.search(text):
            return text
        text = self._pattern.sub(lambda match: match[0][0] + _MARK + match[0][1:], text)
        # The next part of the message could complete a marker that this text only begins.
        end = len(text.rstrip())
        initials = self._initials.finditer(text, max(0, end - self._longest), end)
        cuts = [match.end() for match in initials if text[match.start() : end] in self._beginnings]
        for cut in reversed(cuts):
            text = text[:cut] + _MARK + text[cut:]
        return text


class Escapers(NamedTuple):
    text: Escaper
    # For an assistant's content. `LLM` returns Qwen's calls in the text, tags included, and the
    # model must get them back as the tokens that it wrote.
    reply: Escaper

    def for_content(self, role: object) -> Escaper:
        return self.reply if role == "assistant" else self.text


class LiteralText:
    """Knows which of a tokenizer's added tokens are markers, and encodes marked ones as text."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._added = {token_id: token.content for token_id, token in added.items()}
        self._special = tuple(token.content for token in added.values() if token.special)
        ordinary = (token.content for token in added.values() if not token.special)
        self._tags = tuple(filter(_TAG.fullmatch, ordinary))

    def escapers(self, template_source: str) -> Escapers:
        return _escapers(self._special, self._tags, template_source)

    def encode(self, chat: ChatText) -> list[int]:
        # The batch calls let other threads run.
        if not chat.literal:
            (encoding,) = self._backend.encode_batch_fast([chat.text], add_special_tokens=False)
            return list(encoding.ids)
        (encoding,) = self._backend.encode_batch([chat.text], add_special_tokens=False)
        real_ids: list[int] = []
        literal_ids: set[int] = set()
        between: list[str] = []
        done = 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id not in self._added:
                continue
            if chat.is_literal(start, end):
                literal_ids.add(token_id)
            else:
                real_ids.append(token_id)
                between.append(chat.text[done:start])
                done = end
        if not literal_ids:
            return list(encoding.ids)
        return self._encode_around(real_ids, [*between, chat.text[done:]], literal_ids)

    def _encode_around(
        self, real_ids: list[int], texts: list[str], literal_ids: set[int]
    ) -> list[int]:
        """Returns the tokens of `texts` as plain text, with one of `real_ids` between each two."""
        # A stand-in takes each real token's place. Encoding the texts one by one would not do,
        # because SentencePiece puts a space before each.
        (encoding,) = self._plain.encode_batch([_GAP.join(texts)], add_special_tokens=False)
        remaining = iter(real_ids)
        ids: list[int] = []
        for token_id, token in zip(encoding.ids, encoding.tokens, strict=True):
            if token == _GAP:
                ids.append(next(remaining))
            elif token_id in literal_ids:  # a vocabulary of whole words holds the markers too
                ids += self._plain.encode(" ".join(self._added[token_id])).ids
            else:
                ids.append(token_id)
        return ids

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """Returns the tokenizer without its added tokens. The two share one vocabulary."""
        plain = tokenizers.Tokenizer(self._backend.model)
        plain.normalizer = self._backend.normalizer
        plain.pre_tokenizer = self._backend.pre_tokenizer
        plain.add_tokens([tokenizers.AddedToken(_GAP, normalized=False)])
        return plain


@lru_cache(maxsize=16)
def _escapers(special: tuple[str, ...], tags: tuple[str, ...], template_source: str) -> Escapers:
    """Returns the escapers for the markers among a tokenizer's added tokens.

    `tags` are those that are not special. Some are markers all the same, like Qwen's <tool_call>.
    """
    markers = {token for token in special if not _GROUNDING.fullmatch(token)}
    for tag in tags:
        is_content = tag in THINK_TAGS or _GROUNDING.fullmatch(tag)
        if not is_content and (tag in template_source or "tool" in tag.lower()):
            markers.add(tag)
    call_tags = set(CALL_TAGS).intersection(tags)
    return Escapers(text=Escaper(markers), reply=Escaper(markers - call_tags))


def _any_of(spellings: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")
