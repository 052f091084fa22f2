"""Keeps what users write apart from what a chat template writes.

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

# These go into a text and come out of the template. Digits survive JSON, repr and changes of case.
_MARK = str(10**31 + secrets.randbelow(10**31))  # says that a marker is only text
_SHIELD = str(2 * 10**31 + secrets.randbelow(10**31))  # hides a tag from the template
# This stands in for a real marker while the text around it is tokenized.
_STAND_IN = secrets.token_hex(16)

# Tokens that point at things in an image, such as <|box_start|>, </ref> or <loc0123>. Models are
# trained with them inside messages.
_GROUNDING = re.compile(
    r"<[|/]*(object_ref|ref|b?box|quad|points?|polygon|det|grounding|loc)"
    r"(_start|_begin|_end|_?\d+)?\|?>"
)
_TAG = re.compile(r"<.+>|\[.+\]")
# Qwen3-Coder's template makes a tag of any key in a tool's schema, with `'<' ~ key ~ '>'`.
_BUILDS_TAGS = re.compile(r"""</?(['"]\s*[~+]|\{\{)""")
THINK_TAGS = ("<think>", "</think>")
CALL_TAGS = ("<tool_call>", "</tool_call>")


@dataclass(frozen=True)
class ChatText:
    """The text of a chat prompt, and which of the markers in it are only text."""

    text: str
    literal_offsets: list[int]  # ascending, of characters that cannot be a part of a marker

    @classmethod
    def from_marked(cls, marked: str) -> "ChatText":
        """Returns a template's output, with the marks taken out and their offsets noted."""
        chunks = marked.replace(_SHIELD, "").split(_MARK)
        mark_offsets = accumulate(map(len, chunks[:-1]))
        return cls("".join(chunks), [offset - 1 for offset in mark_offsets])

    def is_literal(self, start: int, end: int) -> bool:
        """Returns whether this range of the text holds a character that was marked."""
        return bisect_left(self.literal_offsets, start) < bisect_left(self.literal_offsets, end)


def shield(text: str, tag: str) -> str:
    """Hides each `tag` in `text` from the template's searches, but leaves it a token."""
    return text.replace(tag, tag[0] + _SHIELD + tag[1:])


class Escaper:
    """Marks the places where text spells one of some markers."""

    def __init__(self, markers: Collection[str]) -> None:
        spellings = sorted(markers, key=len, reverse=True)
        initials = {spelling[0] for spelling in spellings}
        self._any_marker = _any_of(spellings)
        self._any_initial = _any_of(initials)
        self._prefixes = {marker[:end] for marker in spellings for end in range(1, len(marker))}
        self._max_length = max(map(len, spellings), default=0)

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
            return {self._mark_key(key): self(item) for key, item in value.items()}
        model_dump = getattr(value, "model_dump", None)  # the OpenAI client's objects
        if callable(model_dump):
            return self(model_dump(exclude_none=True))
        return f"<{type(value).__name__}>"

    def _mark_key(self, key: object) -> Any:
        """Returns a mapping's key, marked as any other text is."""
        return self(key)

    def _mark(self, text: str) -> str:
        if not self._any_initial.search(text):
            return text
        text = self._any_marker.sub(lambda match: _insert_mark(match[0], 1), text)
        # The next part of the message could complete a marker that this text only begins.
        end = len(text.rstrip())
        initials = self._any_initial.finditer(text, max(0, end - self._max_length), end)
        offsets = [match.end() for match in initials if text[match.start() : end] in self._prefixes]
        for offset in reversed(offsets):
            text = _insert_mark(text, offset)
        return text


class _KeysAsTagsEscaper(Escaper):
    """Also marks each key that would spell a marker as <KEY> or </KEY>."""

    def _mark_key(self, key: object) -> Any:
        marked = self(key)
        tags = (f"<{marked}>", f"</{marked}>")
        if isinstance(marked, str) and any(map(self._any_marker.match, tags)):
            return _insert_mark(marked, 1)
        return marked


def _insert_mark(text: str, offset: int) -> str:
    return text[:offset] + _MARK + text[offset:]


class Escapers(NamedTuple):
    """The escapers for one tokenizer and chat template."""

    text: Escaper
    # For an assistant's content. `LLM` returns Qwen's calls in the text, tags included, and the
    # model must get them back as the tokens that it wrote.
    reply: Escaper
    tools: Escaper  # for the tools' definitions

    def for_content(self, role: object) -> Escaper:
        """Returns the escaper for the content of a message with this role."""
        return self.reply if role == "assistant" else self.text


class ChatEncoder:
    """Knows which of a tokenizer's added tokens are markers, and encodes marked ones as text."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._added_tokens = {token_id: token.content for token_id, token in added.items()}
        self._special_tokens = tuple(token.content for token in added.values() if token.special)
        ordinary = (token.content for token in added.values() if not token.special)
        self._tags = tuple(filter(_TAG.fullmatch, ordinary))

    def escapers(self, template_source: str) -> Escapers:
        """Returns the escapers for the text that goes into this template."""
        return _escapers(self._special_tokens, self._tags, template_source)

    def encode(self, chat: ChatText) -> list[int]:
        """Returns a prompt's tokens, in which a marked marker is spelled as text."""
        # The batch calls let other threads run.
        if not chat.literal_offsets:
            (encoding,) = self._backend.encode_batch_fast([chat.text], add_special_tokens=False)
            return list(encoding.ids)
        (encoding,) = self._backend.encode_batch([chat.text], add_special_tokens=False)
        real_ids: list[int] = []  # the added tokens that the template wrote, in order
        literal_ids: set[int] = set()
        texts_between: list[str] = []
        text_start = 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id not in self._added_tokens:
                continue
            if chat.is_literal(start, end):
                literal_ids.add(token_id)
            else:
                real_ids.append(token_id)
                texts_between.append(chat.text[text_start:start])
                text_start = end
        if not literal_ids:
            return list(encoding.ids)
        texts_between.append(chat.text[text_start:])
        return self._encode_around(real_ids, texts_between, literal_ids)

    def _encode_around(
        self, real_ids: list[int], texts: list[str], literal_ids: set[int]
    ) -> list[int]:
        """Returns the tokens of `texts` as plain text, with one of `real_ids` between each two."""
        # A stand-in takes each real token's place. Encoding the texts one by one would not do,
        # because SentencePiece puts a space before each.
        (encoding,) = self._plain.encode_batch([_STAND_IN.join(texts)], add_special_tokens=False)
        remaining = iter(real_ids)
        ids: list[int] = []
        for token_id, token in zip(encoding.ids, encoding.tokens, strict=True):
            if token == _STAND_IN:
                ids.append(next(remaining))
            elif token_id in literal_ids:  # a vocabulary of whole words holds the markers too
                ids += self._plain.encode(" ".join(self._added_tokens[token_id])).ids
            else:
                ids.append(token_id)
        return ids

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """The tokenizer without its added tokens. The two share one vocabulary."""
        plain = tokenizers.Tokenizer(self._backend.model)
        plain.normalizer = self._backend.normalizer
        plain.pre_tokenizer = self._backend.pre_tokenizer
        plain.add_tokens([tokenizers.AddedToken(_STAND_IN, normalized=False)])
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
    text = Escaper(markers)
    tools = _KeysAsTagsEscaper(markers) if _BUILDS_TAGS.search(template_source) else text
    return Escapers(text, reply=Escaper(markers - call_tags), tools=tools)


def _any_of(spellings: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")
