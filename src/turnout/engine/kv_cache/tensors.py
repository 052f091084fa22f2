"""Allocates the KV cache's memory on the device."""

import torch

from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.layers.batch import KVCache
from turnout.platforms.device import Device


def allocate_kv_caches(
    spec: KVCacheSpec,
    num_blocks: int,
    block_shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: Device,
) -> list[KVCache]:
    """Returns each layer's keys and values.

    Layers with the same index in different groups share their tensors, and use different blocks of
    them. The memory is left uninitialized: attention reads only what was written, and a CPU then
    commits only the pages in use.
    """
    shape = (2, num_blocks, *block_shape)  # keys, then values
    if device.platform.kind == "xpu":  # Arc A-series cards refuse an allocation of over 4 GiB
        tensors = [
            torch.empty(shape, dtype=dtype, device=device.torch)
            for _ in range(spec.layers_per_group)
        ]
    else:
        whole = torch.empty(spec.layers_per_group, *shape, dtype=dtype, device=device.torch)
        tensors = list(whole)
    return [KVCache(layer.group, *tensors[layer.tensor_index]) for layer in spec.layers]
