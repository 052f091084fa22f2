"""A stand-in for torch_npu.

As there, `npu_mrope` is a registered operator, whose schema depends on the version.

It follows the formulas and limits in the manuals of torch_npu and of CANN's RopeWithSinCosCache.
"""

import importlib.metadata
import uuid
from collections import Counter

import torch

SCHEMAS = {
    "2.9.0": (
        "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, "
        "int head_size, *, int[]? mrope_section=None, str? rotary_mode='half') -> (Tensor, Tensor)"
    ),
    "2.14.0": (
        "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, "
        "int head_size, *, int[]? mrope_section=None, str? rotary_mode='half', "
        "str? cache_mode='default') -> (Tensor, Tensor)"
    ),
}
CALLS = Counter()  # by how the axes were merged: "plain", "default" or "interleave"


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"call aclnnRopeWithSinCosCache failed: {message}")


def _merged(waves, sections, cache_mode):
    if cache_mode == "default":
        return torch.cat(
            [part[axis] for axis, part in enumerate(waves.split(sections, dim=-1))], dim=-1
        )
    merged = waves[0].clone()
    for axis in (1, 2):
        merged[:, axis : sections[1] * 3 : 3] = waves[axis, :, axis : sections[1] * 3 : 3]
    return merged


def _mrope(
    positions,
    query,
    key,
    cos_sin_cache,
    head_size,
    *,
    mrope_section=None,
    rotary_mode="half",
    cache_mode="default",
):
    _require(query.ndim == key.ndim == cos_sin_cache.ndim == 2, "query, key and cache must be 2-D")
    _require(
        query.dtype == key.dtype == cos_sin_cache.dtype, "query, key and cache must have one dtype"
    )
    _require(
        rotary_mode in ("half", "interleave") and cache_mode in ("default", "interleave"),
        "unknown mode",
    )
    length, rotary_dim = cos_sin_cache.shape
    step = 16 if query.dtype == torch.float32 else 32
    _require(
        rotary_dim <= head_size and rotary_dim % step == head_size % step == 0,
        f"multiples of {step}",
    )
    # The stricter of the two manuals.
    _require(positions.dtype == torch.int64, "positions must be int64")
    _require(((positions >= 0) & (positions < length)).all(), "a position is out of range")
    plain = mrope_section in (None, [0, 0, 0])
    _require(
        positions.shape == ((len(query),) if plain else (3, len(query))),
        "positions do not fit the mode",
    )
    waves = cos_sin_cache.float()[positions].chunk(2, dim=-1)
    if not plain:
        _require(
            mrope_section in ([16, 24, 24], [24, 20, 20], [8, 12, 12]),
            "mropeSection is not supported",
        )
        _require(
            2 * sum(mrope_section) == rotary_dim, "mropeSection must add up to half of rotaryDim"
        )
        waves = [_merged(wave, mrope_section, cache_mode) for wave in waves]
    turns = torch.complex(*waves)[:, None]

    def rotated(tensor):
        heads = tensor.float().unflatten(1, (-1, head_size))
        turning = heads[..., :rotary_dim]
        rest = heads[..., rotary_dim:]
        if rotary_mode == "half":
            turned = torch.complex(*turning.chunk(2, dim=-1)) * turns
            turning = torch.cat([turned.real, turned.imag], dim=-1)
        else:
            turning = torch.view_as_real(
                torch.complex(turning[..., 0::2], turning[..., 1::2]) * turns
            ).flatten(-2)
        return torch.cat([turning, rest], dim=-1).flatten(1).to(tensor.dtype)

    CALLS["plain" if plain else cache_mode] += 1
    return rotated(query), rotated(key)


_namespace = f"npu_{uuid.uuid4().hex}"  # a process may import it again, as another version
_library = torch.library.Library(_namespace, "DEF")
_library.define(SCHEMAS[importlib.metadata.version("torch_npu")])
_library.impl("npu_mrope", _mrope, "CPU")
npu_mrope = getattr(torch.ops, _namespace).npu_mrope
