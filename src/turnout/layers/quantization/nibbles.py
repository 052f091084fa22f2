"""Packs and unpacks 4-bit values, with the lowest nibble first."""

import torch

from turnout.layers.stored import StoredModule
from turnout.ops.launch import ceil_div
from turnout.ops.quantized_linear.format import INT4_ZERO

PER_WORD = 8  # in an int32


def num_words(size: int) -> int:
    """Returns the number of int32 words that hold `size` nibbles."""
    return ceil_div(size, PER_WORD)


def words_of(rows: slice) -> slice:
    """Returns the words that hold a run of nibbles, which starts at a word's first."""
    return slice(rows.start // PER_WORD, num_words(rows.stop))


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    """Returns int32 [..., n] as uint8 [..., 4 * n]."""
    return words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1)


def unpack(words: torch.Tensor) -> torch.Tensor:
    """Returns the nibbles of int32 [..., n], as uint8 [..., 8 * n]."""
    pairs = as_bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def pack(nibbles: torch.Tensor) -> torch.Tensor:
    """Returns uint8 [..., 2 * n] with two values in each byte, as [..., n]."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def require_symmetric(stored: StoredModule, name: str, zero_points: torch.Tensor) -> None:
    """Raises ValueError if a tensor's zero points are not those of a symmetric weight."""
    if (zero_points != INT4_ZERO).any():
        raise stored.error(
            name, f"has zero points other than {INT4_ZERO}; the config implies symmetric weights"
        )
