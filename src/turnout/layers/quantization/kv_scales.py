"""Loads the scales that a checkpoint has for an FP8 KV cache."""

from collections.abc import Callable, Collection, Mapping

import torch

from turnout.layers.sharding import Shard
from turnout.layers.stored import Expected, StoredModule, expect_floats

# The keys' scale and the values', after the name of the attention module.
_NAMES = (
    ("k_scale", "v_scale"),  # compressed-tensors
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt
    ("k_proj.output_scale", "v_proj.output_scale"),  # AutoFP8
    ("kv_scale", "kv_scale"),
)


def find_kv_scales(module: str, stored_names: Collection[str]) -> tuple[str, str] | None:
    """Returns the names of an attention module's scales, or None if it has neither."""
    for names in _NAMES:
        if any(f"{module}.{name}" in stored_names for name in names):
            return names
    return None


class KVScalesParam:
    """Fills float32 [2, kv_heads] with the scales of a rank's keys, and of its values."""

    def __init__(
        self, module: str, names: tuple[str, str], kv_heads: Shard, device: torch.device
    ) -> None:
        self.module = module
        self.names = names
        self.kv_heads = kv_heads
        self.device = device
        self.destination = torch.ones(2, kv_heads.padded_size, dtype=torch.float32, device=device)
        self.nbytes = self.destination.nbytes
        heads = kv_heads.full_size
        expected = expect_floats((1,), (), (heads,), (heads, 1), (heads, 1, 1))
        self.tensors: Mapping[str, Expected] = dict.fromkeys(names, expected)

    def load(self, stored: StoredModule) -> None:
        shard = self.kv_heads
        for name, destination in zip(self.names, self.destination, strict=True):
            scales = stored.read(name).flatten().expand(shard.full_size)
            if (scales <= 0).any():
                raise stored.error(name, "is damaged: it holds a scale that is not positive")
            destination[: shard.length] = scales[shard.start : shard.stop]

    def fill_randomly(self, generator_for: Callable[[slice], torch.Generator]) -> None:
        self.destination.fill_(1)
