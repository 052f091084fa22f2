from typing import NamedTuple

import torch

from turnout.ops.launch import Next, ceil_div, options


class Tiles(NamedTuple):
    rows: int
    width: int
    step: int
    warps: int
    ring_kib: int
    splits: int = 1
    per_sm: int = 1
    permuted: bool = False
    specialized: bool = False
    regs: int = 0
    fold: int = 1


def launcher(spec, tiles, platform, device):
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from turnout.ops.quantized_linear.hopper_code import Shape, kernel

    half = spec.outputs // 2
    steps = 2 * ceil_div(spec.inputs, 2 * tiles.step * tiles.splits * tiles.fold)
    four = spec.weight_type in ("int4", "fp4")
    row_bytes = tiles.step // 2 if four else tiles.step
    groups = max(tiles.step // spec.group_size, 1) if spec.group_size else 0
    stage_bytes = tiles.rows * (row_bytes + groups * (spec.scale_dtype.itemsize + spec.zero_points)) + tiles.width * tiles.step * 2
    stages = min((tiles.ring_kib << 10) // stage_bytes, steps)
    assert stages >= 2
    shape = Shape(spec.weight_type, spec.group_size or 0, spec.activation or "", tiles.rows, tiles.width, tiles.step, stages, tiles.splits, tiles.permuted, tiles.specialized, tiles.fold)
    F = tiles.fold
    R = tiles.rows // 2 // F
    pair_dtype = torch.int32 if tiles.permuted else torch.uint8 if four else torch.uint16
    launch_options = options(platform, Next.AT_ONCE, tiles.warps)
    if tiles.regs:
        launch_options["maxnreg"] = tiles.regs
    counters = torch.zeros(4096, dtype=torch.int32, device=device) if tiles.splits > 1 else None
    x_layout = NVMMASharedLayout(128, 16, rank=2)
    code_layout = NVMMASharedLayout(min(row_bytes, 128), 8 * pair_dtype.itemsize, rank=4)

    def by_group(tensor):
        if tensor is None or not groups:
            return None
        return TensorDescriptor.from_tensor(tensor.view(F, -1, 2, half).permute(1, 2, 0, 3), [groups, 2, F, R], NVMMASharedLayout(0, 8 * tensor.itemsize, rank=4))

    def run(x, weight, bias=None, residual=None):
        tokens = x.shape[0]
        out = x.new_empty(tokens, spec.results)
        items = ceil_div(tokens * F, tiles.width) * ceil_div(spec.outputs * F, tiles.rows) * tiles.splits
        partials = x.new_empty(items, tiles.rows, tiles.width, dtype=torch.float32) if tiles.splits > 1 else None
        kernel[(min(items, platform.processors * tiles.per_sm),)](
            TensorDescriptor.from_tensor(x.view(tokens * F, -1), [tiles.width, tiles.step], x_layout),
            TensorDescriptor.from_tensor(weight.codes.view(pair_dtype).view(2, half, F, -1).transpose(1, 2), [2, F, R, row_bytes // pair_dtype.itemsize], code_layout),
            by_group(weight.scales), by_group(weight.zero_points),
            weight.global_scales if groups else weight.scales, bias, residual, out, partials, counters, tokens, half, steps, items, shape, **launch_options)
        return out

    return run
