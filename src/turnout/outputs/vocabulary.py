"""What decoding needs to know about a tokenizer's tokens, worked out once for all replies."""

import builtins
from functools import lru_cache
from typing import Literal

import tokenizers


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character of a byte-level vocabulary stands for.

    A printable byte is spelled as its Latin-1 character, and the others from U+0100 on, in order.
    """
    alphabet = {}
    next_stand_in = 0x100
    for byte in range(256):
        if chr(byte).isprintable() and chr(byte) != " ":
            alphabet[chr(byte)] = byte
        else:
            alphabet[chr(next_stand_in)] = byte
            next_stand_in += 1
    return alphabet


_BYTE_OF_CHARACTER = _byte_level_alphabet()
_TO_LATIN_1 = str.maketrans(_BYTE_OF_CHARACTER)


class Vocabulary:
    """The texts, the bytes and the kinds of one tokenizer's tokens."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.encoding = _find_encoding(tokenizer)
        added = tokenizer.get_added_tokens_decoder()
        self._added_ids = list(added)
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        # The special tokens, and tags such as <think>, which are added tokens in angle brackets.
        self.markers = {
            token_id: token.content
            for token_id, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        # SentencePiece spells a character that it lacks with one such token for each byte.
        byte_ids = [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        self.byte_ids = frozenset(byte_ids) - {None}
        # Decoders treat the first token differently, for example by dropping its leading space.
        # Tokens that continue a text are therefore decoded after a plain one.
        self.lead_in = self._find_lead_in()
        self.lead_in_length = len(tokenizer.decode(self.lead_in))
        self._texts: dict[int, str] = {}

    def text(self, token_id: int) -> str:
        """Returns one token as it reads in the middle of a text."""
        if token_id not in self._texts:
            text = self.tokenizer.decode([*self.lead_in, token_id], skip_special_tokens=False)
            self._texts[token_id] = text[self.lead_in_length :]
        return self._texts[token_id]

    def bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes, which may be only a part of a character."""
        spelling = self.tokenizer.id_to_token(token_id) or ""
        if token_id in self.byte_ids:
            return bytes.fromhex(spelling[3:5])  # of <0xNN>
        text = self.text(token_id)
        if "\ufffd" in text and all(character in _BYTE_OF_CHARACTER for character in spelling):
            return bytes(_BYTE_OF_CHARACTER[character] for character in spelling)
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

    def _find_lead_in(self) -> list[int]:
        """Returns a list of the first token that is only letters or digits, if there is one."""
        for token_id in range(self.tokenizer.get_vocab_size(with_added_tokens=False)):
            if token_id not in self.byte_ids and self.tokenizer.decode([token_id]).isalnum():
                return [token_id]
        return []


def _find_encoding(
    tokenizer: tokenizers.Tokenizer,
) -> Literal["byte level", "byte fallback"] | None:
    """Returns how the vocabulary spells arbitrary bytes, if it can."""
    decoder = repr(tokenizer.decoder)  # the steps of a Sequence have no accessor
    if "ByteFallback" in decoder:
        return "byte fallback"
    return "byte level" if "ByteLevel" in decoder else None


@lru_cache(maxsize=4)
def vocabulary_of(tokenizer: tokenizers.Tokenizer) -> Vocabulary:
    """Returns a tokenizer's vocabulary, which is built only once."""
    return Vocabulary(tokenizer)
