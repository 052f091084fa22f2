"""A vocabulary as llguidance needs it, and the way from llguidance's masks to the engine's."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from turnout.structured_output import bitmask
from turnout.structured_output.bitmask import Bitmask
from turnout.structured_output.json_escapes import EscapeTokens

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_MAX_CACHED_MASKS = 128  # each takes two bits for each token


class SpecialTokens(NamedTuple):
    """All that a grammar can say about a vocabulary, which is little enough to send at any time."""

    vocab_size: int
    # The tokens that a grammar must name, since no pattern matches them.
    names: Mapping[int, str]
    # Those of them that users read as text, such as <think>.
    tags: frozenset[int]
    eos_token_ids: frozenset[int]


class ExpandedMask(NamedTuple):
    """A mask over the model's tokens, with the other spellings of what it allows."""

    mask: Bitmask  # read-only, as completions share it
    undecided_ids: set[int]  # tokens that end in an escape, about which the matcher must be asked


class TokenIndex:
    """Holds llguidance's tokenizer, which takes about a second to build, holding the GIL.

    The model's tokens are followed by auxiliary ones, which only llguidance sees. Their bits in a
    mask say whether a tag's text could come next, or another spelling of a JSON escape.
    """

    def __init__(self, special: SpecialTokens, token_bytes: list[bytes]) -> None:
        """Indexes a vocabulary. `token_bytes` may be empty if grammars are only to be checked."""
        self.special = special
        self.vocab_size = special.vocab_size
        size = max(special.vocab_size, len(token_bytes), max(special.names) + 1)
        self.token_bytes = token_bytes + [b""] * (size - len(token_bytes))
        for token_id in special.names:
            self.token_bytes[token_id] = b""
        ids_by_text = {text: token_id for token_id, text in enumerate(self.token_bytes)}

        def id_of(text: bytes) -> int:
            """Returns the token for a text, and adds an auxiliary one if there is none."""
            if text not in ids_by_text:
                ids_by_text[text] = len(self.token_bytes)
                self.token_bytes.append(text)
            return ids_by_text[text]

        self._byte_ids = [id_of(bytes([byte])) for byte in range(256)]
        self.tag_text_ids = {tag: id_of(special.names[tag].encode()) for tag in special.tags}
        self.escapes = EscapeTokens(self.token_bytes[: self.vocab_size], id_of)
        self.tokenizer = self._build_tokenizer()
        # A reply goes through the same few masks again and again, such as the one inside a string.
        self.expand = lru_cache(_MAX_CACHED_MASKS)(self._expand)

    def spell(self, text: bytes) -> list[int]:
        """Returns a token for each byte."""
        return [self._byte_ids[byte] for byte in text]

    def allow_tags_as_text(self, mask: Bitmask, structural_tags: tuple[int, ...]) -> None:
        """Allows each tag whose letters are allowed, unless the parser would read it as a tag."""
        for tag, text_id in self.tag_text_ids.items():
            if bitmask.is_allowed(mask, text_id) and tag not in structural_tags:
                bitmask.allow(mask, [tag])

    def _expand(
        self, matcher_mask: bytes, in_string: bool | None, structural_tags: tuple[int, ...]
    ) -> ExpandedMask:
        """Returns a matcher's mask with the tags and the JSON escapes that spell allowed text.

        `in_string` is None where the text is not JSON.
        """
        mask = np.frombuffer(matcher_mask, np.int32).copy()
        undecided_ids: set[int] = set()
        if in_string is not None:
            undecided_ids = self.escapes.allow_between_characters(mask, in_string)
        self.allow_tags_as_text(mask, structural_tags)
        mask = bitmask.truncate(mask, self.vocab_size)
        mask.flags.writeable = False
        return ExpandedMask(mask, undecided_ids)

    def _build_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        tokens = list(self.token_bytes)
        for token_id, name in self.special.names.items():
            tokens[token_id] = name.encode()
        eos_token_ids = sorted(self.special.eos_token_ids)
        token_list = _TokenList(
            tokens=tokens,
            special_token_ids=list(self.special.names),
            eos_token_id=eos_token_ids[0],
            id_of_byte=self._byte_ids.__getitem__,
        )
        return LLTokenizer(TokenizerWrapper(token_list), eos_token=eos_token_ids)


class _TokenList(NamedTuple):
    """The interface of a tokenizer that llguidance's TokenizerWrapper reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    id_of_byte: Callable[[int], int]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """Encodes text. llguidance does so only to force tokens, which every grammar turns off."""
        return list(map(self.id_of_byte, text))
