"""A vocabulary as llguidance needs it."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.structured_output.json_escapes import EscapeTokens

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CACHED_MASKS = 128  # each takes a byte for each token


class SpecialTokens(NamedTuple):
    """All that a grammar can say about a vocabulary, which is little enough to send at any time."""

    vocab_size: int
    names: Mapping[
        int, str
    ]  # of the tokens that a grammar must name, since no pattern matches them
    tags: frozenset[int]  # those of them that users read as text, such as <think>
    eos_token_ids: frozenset[int]


class Expanded(NamedTuple):
    """A mask with the other spellings of what it allows."""

    bits: NDArray[np.bool_]  # read-only, as completions share it
    undecided: set[int]  # tokens that end in an escape, about which the matcher must be asked


class TokenIndex:
    """Holds llguidance's tokenizer, which takes about a second to build and keeps the GIL meanwhile.

    The model's tokens are followed by auxiliary ones, which only llguidance sees. Their bits in a
    mask say whether a tag's text could come next, or another spelling of a JSON escape.
    """

    def __init__(self, special: SpecialTokens, token_bytes: list[bytes]) -> None:
        """`token_bytes` may be empty, for an index that is only to check grammars."""
        self.special = special
        self.vocab_size = special.vocab_size
        size = max(special.vocab_size, len(token_bytes), max(special.names) + 1)
        self.token_bytes = token_bytes + [b""] * (size - len(token_bytes))
        for token_id in special.names:
            self.token_bytes[token_id] = b""
        ids = {text: token_id for token_id, text in enumerate(self.token_bytes)}

        def id_of(text: bytes) -> int:
            if text not in ids:
                ids[text] = len(self.token_bytes)
                self.token_bytes.append(text)
            return ids[text]

        self._byte_ids = [id_of(bytes([byte])) for byte in range(256)]
        self.tag_text_ids = {tag: id_of(special.names[tag].encode()) for tag in special.tags}
        self.escapes = EscapeTokens(self.token_bytes[: self.vocab_size], id_of)
        self.tokenizer = self._build_tokenizer()
        # A reply goes through the same few masks again and again, such as the one inside a string.
        self.expand = lru_cache(_CACHED_MASKS)(self._expand)

    def spell(self, text: bytes) -> list[int]:
        """Returns a token for each byte."""
        return [self._byte_ids[byte] for byte in text]

    def unpack(self, bitmask: bytes) -> NDArray[np.bool_]:
        """Returns one of llguidance's masks as booleans, the auxiliary tokens included."""
        return np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little").view(np.bool_)

    def allow_tags_as_text(self, bits: NDArray[np.bool_], structural_tags: tuple[int, ...]) -> None:
        """Allows each tag whose letters are allowed, unless the parser would read it as a tag."""
        for tag, text_id in self.tag_text_ids.items():
            if bits[text_id] and tag not in structural_tags:
                bits[tag] = True

    def _expand(
        self, bitmask: bytes, in_string: bool | None, structural_tags: tuple[int, ...]
    ) -> Expanded:
        """`in_string` is None where the text is not JSON."""
        bits = self.unpack(bitmask)
        undecided = (
            set() if in_string is None else self.escapes.allow_between_characters(bits, in_string)
        )
        self.allow_tags_as_text(bits, structural_tags)
        bits.flags.writeable = False
        return Expanded(bits, undecided)

    def _build_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        tokens = list(self.token_bytes)
        for token_id, name in self.special.names.items():
            tokens[token_id] = name.encode()
        eos_token_ids = sorted(self.special.eos_token_ids)
        source = _TokenList(
            tokens, list(self.special.names), eos_token_ids[0], self._byte_ids.__getitem__
        )
        return LLTokenizer(TokenizerWrapper(source), eos_token=eos_token_ids)


class _TokenList(NamedTuple):
    """The interface of a tokenizer that llguidance's TokenizerWrapper reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    id_of_byte: Callable[[int], int]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """Encodes text. llguidance needs that only to force tokens, which every grammar turns off."""
        return list(map(self.id_of_byte, text))
