"""What decoding needs to know about a tokenizer's tokens, worked out once for all replies."""

import builtins
from functools import lru_cache
from typing import Literal

import tokenizers

# A byte-level vocabulary spells a printable byte as its Latin-1 character, and the others from U+0100 on, in order.
_UNPRINTABLE = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
_BYTES = {
    chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte
    for byte in range(256)
}
_TO_LATIN_1 = str.maketrans(_BYTES)


class Vocabulary:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._added_ids = list(added)
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        # The special tokens, and tags such as <think>, which are added tokens in angle brackets.
        self.markers = {
            token_id: token.content
            for token_id, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self.encoding = _encoding(tokenizer)
        # SentencePiece spells a character that it lacks with one such token for each byte.
        self.byte_ids = frozenset(
            tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)
        ) - {None}
        # Decoders treat the first token differently, for example by dropping its leading space. Tokens that continue
        # a text are therefore decoded after this plain one.
        ids = range(tokenizer.get_vocab_size(with_added_tokens=False))
        self.lead_in: list[int] = next(([i] for i in ids if self._is_plain(i)), [])
        self.lead_in_length = len(tokenizer.decode(self.lead_in))
        self._texts: dict[int, str] = {}

    def text(self, token_id: int) -> str:
        """One token as it reads in the middle of a text."""
        if token_id not in self._texts:
            text = self.tokenizer.decode([*self.lead_in, token_id], skip_special_tokens=False)
            self._texts[token_id] = text[self.lead_in_length :]
        return self._texts[token_id]

    def bytes(self, token_id: int) -> bytes:
        """A token's own bytes, which may be only a part of a character."""
        text, spelling = self.text(token_id), self.tokenizer.id_to_token(token_id) or ""
        if token_id in self.byte_ids:
            return bytes([int(spelling[3:5], 16)])
        if "\ufffd" in text and all(character in _BYTES for character in spelling):
            return bytes(_BYTES[character] for character in spelling)
        return text.encode()

    def all_bytes(self) -> list[builtins.bytes]:
        """Returns every token's bytes, by id. The vocabulary must have an `encoding`."""
        size = max(self.tokenizer.get_vocab_size(), max(self._added_ids, default=0) + 1)
        if self.encoding == "byte fallback":
            return [self.bytes(token_id) for token_id in range(size)]
        # Byte-level vocabularies are the largest, and this is ten times as quick as decoding.
        spellings = (self.tokenizer.id_to_token(token_id) or "" for token_id in range(size))
        tokens = [
            spelling.translate(_TO_LATIN_1).encode("latin-1", "ignore") for spelling in spellings
        ]
        for token_id in self._added_ids:
            tokens[token_id] = self.bytes(token_id)
        return tokens

    def _is_plain(self, token_id: int) -> bool:
        return token_id not in self.byte_ids and bool(self.tokenizer.decode([token_id]).isalnum())


def _encoding(tokenizer: tokenizers.Tokenizer) -> Literal["byte level", "byte fallback"] | None:
    """Returns how the vocabulary spells arbitrary bytes, if it can."""
    decoder = repr(tokenizer.decoder)  # the steps of a Sequence have no accessor
    if "ByteFallback" in decoder:
        return "byte fallback"
    return "byte level" if "ByteLevel" in decoder else None


@lru_cache(maxsize=4)
def vocabulary_of(tokenizer: tokenizers.Tokenizer) -> Vocabulary:
    return Vocabulary(tokenizer)
