"""Sizes and allocates the KV cache's memory, from what the layers declare.

Layers with the same index in different groups share their tensors if those have one shape and
dtype, and use different blocks of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.layers.batch import KVCache, PagedKV
from turnout.ops.attention.cache import FP8, Cache, QuantizedCache, head_bytes
from turnout.platforms.device import Device


class _Storage(NamedTuple):
    """Identifies the tensors of keys and values that some layers share."""

    tensor_index: int
    form: PagedKV  # without its window


def block_bytes(spec: KVCacheSpec, declared: Sequence[PagedKV]) -> int:
    """Returns the memory that one more block takes."""
    token_bytes = 0
    for _, form in set(_storage_of_layers(spec, declared)):
        token_bytes += 2 * form.kv_heads * head_bytes(form.head_dim, form.dtype)
    return spec.block_size * token_bytes


def allocate_kv_caches(
    spec: KVCacheSpec, declared: Sequence[PagedKV], num_blocks: int, device: Device
) -> list[KVCache]:
    """Returns each layer's keys and values.

    The memory is left uninitialized: attention reads only what was written, and a CPU then commits
    only the pages in use.
    """
    storage_of_layers = _storage_of_layers(spec, declared)
    distinct = list(dict.fromkeys(storage_of_layers))
    tensors: dict[_Storage, list[Cache]] = {}
    for form in dict.fromkeys(storage.form for storage in distinct):
        alike = [storage for storage in distinct if storage.form == form]
        shape = (2, num_blocks, form.kv_heads, spec.block_size, form.head_dim)  # keys, then values
        data = _allocate(len(alike), shape, form.dtype, device)
        if form.dtype == FP8:
            scales = _allocate(len(alike), shape[:-1], torch.float32, device)
            for storage, layer_codes, layer_scales in zip(alike, data, scales, strict=True):
                tensors[storage] = list(map(QuantizedCache, layer_codes, layer_scales))
        else:
            tensors.update(zip(alike, map(list, data), strict=True))
    pairs = zip(spec.layers, storage_of_layers, strict=True)
    return [KVCache(layer.group, *tensors[storage]) for layer, storage in pairs]


def allocate_stacks(
    count: int, shape: tuple[int, ...], dtype: torch.dtype, device: Device
) -> list[torch.Tensor]:
    """Returns `count` uninitialized tensors in stacks, and in one if the device allows."""
    # Arc A-series cards refuse an allocation of over 4 GiB.
    heights = [1] * count if device.platform.kind == "xpu" else [count]
    return [torch.empty(height, *shape, dtype=dtype, device=device.torch) for height in heights]


def _storage_of_layers(spec: KVCacheSpec, declared: Sequence[PagedKV]) -> list[_Storage]:
    pairs = zip(spec.layers, declared, strict=True)
    return [_Storage(layer.tensor_index, cache._replace(window=None)) for layer, cache in pairs]


def _allocate(
    count: int, shape: tuple[int, ...], dtype: torch.dtype, device: Device
) -> list[torch.Tensor]:
    return [tensor for stack in allocate_stacks(count, shape, dtype, device) for tensor in stack]
