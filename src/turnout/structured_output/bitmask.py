"""Token masks as bits, in llguidance's layout: token t is bit t % 32 of word t // 32."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

BITS_PER_WORD = 32
Bitmask = NDArray[np.int32]  # a set bit allows its token. Bits beyond the vocabulary are clear.
TokenIds = NDArray[np.intp]


def num_words(vocab_size: int) -> int:
    """Returns the length of a vocabulary's masks."""
    return -(-vocab_size // BITS_PER_WORD)


def pack(allowed: NDArray[np.bool_]) -> Bitmask:
    """Returns the mask for one boolean per token."""
    mask = np.zeros(num_words(len(allowed)), np.int32)
    packed = np.packbits(allowed, bitorder="little")
    mask.view(np.uint8)[: len(packed)] = packed
    return mask


def unpack(mask: Bitmask, vocab_size: int) -> NDArray[np.bool_]:
    """Returns one boolean per token."""
    return np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def allow(mask: Bitmask, token_ids: Iterable[int]) -> None:
    """Sets these tokens' bits, in place."""
    octets = mask.view(np.uint8)
    for token_id in token_ids:
        octets[token_id // 8] |= 1 << token_id % 8


def forbid(mask: Bitmask, token_ids: Iterable[int]) -> None:
    """Clears these tokens' bits, in place."""
    octets = mask.view(np.uint8)
    for token_id in token_ids:
        octets[token_id // 8] &= 0xFF ^ (1 << token_id % 8)


def is_allowed(mask: Bitmask, token_id: int) -> bool:
    """Returns whether a token's bit is set."""
    return bool(mask.item(token_id // BITS_PER_WORD) >> token_id % BITS_PER_WORD & 1)


def are_allowed(mask: Bitmask, token_ids: TokenIds) -> NDArray[np.bool_]:
    """Returns whether each token's bit is set, in the shape of `token_ids`."""
    words = mask[token_ids >> 5]
    allowed: NDArray[np.bool_] = (words >> (token_ids & 31) & 1).astype(np.bool_)
    return allowed


def allow_array(mask: Bitmask, token_ids: TokenIds) -> None:
    """Sets these tokens' bits, in place. For more than a few tokens it is quicker than `allow`."""
    bits = (1 << (token_ids & 7)).astype(np.uint8)
    np.bitwise_or.at(mask.view(np.uint8), token_ids >> 3, bits)


def forbid_array(mask: Bitmask, token_ids: TokenIds) -> None:
    """Clears these tokens' bits, in place. For many tokens it is quicker than `forbid`."""
    bits = (1 << (token_ids & 7)).astype(np.uint8)
    np.bitwise_and.at(mask.view(np.uint8), token_ids >> 3, ~bits)


def truncate(mask: Bitmask, vocab_size: int) -> Bitmask:
    """Returns a copy of a longer mask for only its first `vocab_size` tokens."""
    truncated = mask[: num_words(vocab_size)].copy()
    num_last_bits = vocab_size % BITS_PER_WORD
    if num_last_bits:
        truncated[-1] &= (1 << num_last_bits) - 1
    return truncated
