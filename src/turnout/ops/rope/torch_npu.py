"""Huawei's `npu_mrope`, on Ascend NPUs.

It reads cosines and sines from a table, and a position beyond the table is an error. So each call
makes a table with a row for each of its own positions, and passes row numbers in their place.
"""

import torch

from turnout.dispatch.kernel import ANY, ANY_COUNT, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS
from turnout.ops.rope.frequencies import frequency_axes, inverse_frequencies
from turnout.ops.rope.op import ROPE, RopeSpec, check_positions
from turnout.platforms.device import Device

_ATLAS_A2 = tuple(f"ascend910b{model}" for model in ("1", "2", "2c", "3", "4", "4-1"))
_ATLAS_A3 = tuple(f"ascend910_93{model}" for model in (62, 63, 72, 81, 82, 91, 92))
# CANN refuses other sections, even if they add up.
_SECTIONS = ((), (16, 24, 24), (24, 20, 20), (8, 12, 12))
_SIZES = range(32, ANY_COUNT.stop, 32)


def build(spec: RopeSpec, device: Device) -> Function:
    import torch_npu

    mrope = torch_npu.npu_mrope
    # A registered operator has a schema, and no Python signature.
    can_interleave = any(
        argument.name == "cache_mode" for argument in mrope.default._schema.arguments
    )
    settings = dict(head_size=spec.head_dim, rotary_mode="interleave" if spec.adjacent else "half")
    settings_by_ndim = {
        1: dict(settings, mrope_section=[0, 0, 0]),
        2: dict(settings, mrope_section=list(spec.sections)),
    }
    if spec.interleaved and can_interleave:
        settings_by_ndim[2]["cache_mode"] = "interleave"
    frequencies = inverse_frequencies(spec.frequencies, spec.rotary_dim).to(device.torch)
    axes = torch.tensor(
        frequency_axes(spec.sections, spec.interleaved), dtype=torch.int64, device=device.torch
    )

    def rope(
        q: torch.Tensor,
        k: torch.Tensor,
        positions: torch.Tensor,
        norm: None = None,
        write: None = None,
    ) -> None:
        check_positions(spec, positions, len(q))
        # Where the library cannot interleave, the axes are mixed here, which leaves it plain RoPE.
        if positions.ndim == 2 and spec.interleaved and not can_interleave:
            pair_positions = positions[axes].T
        else:
            pair_positions = positions[..., None]
        angles = pair_positions.float() * frequencies
        table = torch.cat([angles.cos(), angles.sin()], dim=-1)
        table = table.mul_(spec.frequencies.amplitude).to(spec.dtype)
        rows = torch.arange(angles.shape[:-1].numel(), device=q.device).view(angles.shape[:-1])
        query, key = mrope(
            positions=rows,
            query=q.flatten(1),
            key=k.flatten(1),
            cos_sin_cache=table.flatten(0, -2),
            **settings_by_ndim[rows.ndim],
        )
        q.copy_(query.view(q.shape))
        k.copy_(key.view(k.shape))

    return rope


KERNEL = Kernel(
    op=ROPE,
    provider="torch_npu",
    build=build,
    platforms=("npu",),
    archs=_ATLAS_A2 + _ATLAS_A3,
    requires=("torch_npu",),
    priority=15,
    handles=dict(
        dtype=FLOATS,
        heads=ANY,
        kv_heads=ANY,
        head_dim=_SIZES,
        rotary_dim=_SIZES,
        frequencies=ANY,
        sections=_SECTIONS,
        interleaved=ANY,
        adjacent=ANY,
    ),
)
