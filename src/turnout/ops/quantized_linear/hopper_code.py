"""Device code for `quantized_linear` on Hopper."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from turnout.ops.chain_code import nearly_done, wait
from turnout.ops.linear.triton_code import activate, swiglu

_fetch = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_BAND = gl.constexpr(2048)
_HEADROOM = 16


class Shape(NamedTuple):
    weight_type: str
    group_size: int
    activation: str
    rows: int
    width: int
    step: int
    stages: int
    splits: int
    permuted: bool
    specialized: bool
    fold: int


@gluon.constexpr_function
def _pair_layout(rows, columns, warps):
    half = rows // 2
    doublings = lambda start, stop: [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[[half, 0]] + [[0, c] for c in doublings(4, columns)] + [[r, 0] for r in doublings(8 * warps, half)],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[r, 0] for r in doublings(8, 8 * warps)],
        block_bases=[],
        shape=[rows, columns],
    )


@gluon.constexpr_function
def _instruction(name, dtype):
    return f"{name}.rn.{'bf16x2' if dtype == gl.bfloat16 else 'f16x2'} $0, $1, $2;"


@gluon.jit
def _packed(NAME: gl.constexpr, a, b, DTYPE: gl.constexpr):
    return gl.inline_asm_elementwise(_instruction(NAME, DTYPE), "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def _twice(values, DTYPE: gl.constexpr):
    return gl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [values.to(DTYPE)], gl.int32, True, 1)


@gluon.jit
def _and_or(bits, mask, offset):
    return gl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [bits, mask, offset], gl.int32, True, 1)


@gluon.jit
def _by_group(buffer, like, S: gl.constexpr):
    GROUPS: gl.constexpr = like.shape[1]
    values = buffer.reshape([GROUPS, S.rows]).permute([1, 0]).load(gl.SliceLayout(2, like.type.layout))
    return values


@gluon.jit
def _dequantize(ring, slot, DTYPE: gl.constexpr, OPERAND: gl.constexpr, S: gl.constexpr):
    _, codes, scales, zero_points = ring
    PAIRS: gl.constexpr = S.step // 2
    if S.permuted:
        words = codes.index(slot).reshape([S.rows, PAIRS // 4]).load(_pair_layout(S.rows, PAIRS // 4, gl.num_warps()))
        pairs = gl.join(gl.join(words, words >> 8), gl.join(words >> 4, words >> 12))
        pairs = gl.reshape(pairs, [S.rows, PAIRS // 16, 4, 4])
        pairs = gl.reshape(gl.permute(pairs, [0, 1, 3, 2]), [S.rows, PAIRS])
        pairs = gl.convert_layout(pairs, _pair_layout(S.rows, PAIRS, gl.num_warps()), assert_trivial=True)
    else:
        pairs = codes.index(slot).reshape([S.rows, PAIRS]).load(_pair_layout(S.rows, PAIRS, gl.num_warps())).to(gl.int32)
        if S.weight_type == "int4" or S.weight_type == "fp4":
            pairs *= 0x1001
        else:
            pairs = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x9180;", "=r,r", [pairs], gl.int32, True, 1)
    GROUPS: gl.constexpr = max(S.step // S.group_size, 1) if S.group_size else 1
    pairs = gl.reshape(pairs, [S.rows, GROUPS, PAIRS // GROUPS])
    OFFSET: gl.constexpr = 0x43004300 if DTYPE == gl.bfloat16 else 0x64006400
    if S.weight_type == "int4":
        if S.weight_type == "int4" and len(zero_points) > 0:
            zero = _by_group(zero_points[0].index(slot), pairs, S).to(gl.int32)[:, :, None]
        else:
            zero = gl.full(pairs.shape, 8, gl.int32, pairs.type.layout)
        pairs = _packed("sub", _and_or(pairs, 0x000F000F, OFFSET), zero * 0x10001 + OFFSET, DTYPE)
        FACTOR: gl.constexpr = 1.0
    elif S.weight_type == "int8":
        pairs = _packed("sub", _and_or(pairs, 0x007F007F, OFFSET), _and_or(pairs, 0x00800080, OFFSET), DTYPE)
        FACTOR: gl.constexpr = 1.0
    elif S.weight_type == "fp8":
        pairs = (pairs << 4) & (0x87F087F0 - (1 << 32))
        FACTOR: gl.constexpr = 2.0 ** (120 - 16)
    else:
        pairs = ((pairs & 0x000F000F) * 0x1040) & (0x81C081C0 - (1 << 32))
        FACTOR: gl.constexpr = 2.0 ** (126 - 16)
    if S.group_size:
        scale = _by_group(scales[0].index(slot), pairs, S)
        if FACTOR != 1.0:
            scale = scale.to(gl.float32) * FACTOR
        pairs = _packed("mul", pairs, _twice(scale, DTYPE)[:, :, None], DTYPE)
    elif FACTOR != 1.0:
        pairs = _packed("mul", pairs, _twice(gl.full(pairs.shape, FACTOR, gl.float32, pairs.type.layout), DTYPE), DTYPE)
    even, odd = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1)
    weights = gl.reshape(gl.join(even, odd).to(DTYPE, bitcast=True), [2, S.rows // 16, 8, S.step])
    weights = gl.reshape(gl.permute(weights, [1, 0, 2, 3]), [S.rows, S.step])
    return gl.convert_layout(weights, OPERAND, assert_trivial=True)


@gluon.jit
def _locate(item, sizes, S: gl.constexpr):
    tokens, half, steps, _ = sizes
    tile = item // S.splits
    in_band = gl.cdiv(half, S.rows // 2 // S.fold) * (_BAND // S.width)
    first = tile // in_band * _BAND
    offset = tile % in_band
    across = gl.cdiv(gl.maximum(gl.minimum(tokens * S.fold - first, _BAND), 1), S.width)
    return first + offset % across * S.width, offset // across * (S.rows // 2 // S.fold), item % S.splits * steps * S.step


@gluon.jit
def _fetch_weights(sources, ring, filled, slot, row, k, needed, S: gl.constexpr):
    x, codes, scales, zero_points = sources
    BYTES: gl.constexpr = x.block_type.nbytes + codes.block_type.nbytes + (scales[0].block_type.nbytes if len(scales) > 0 else 0) + (zero_points[0].block_type.nbytes if len(zero_points) > 0 else 0)
    barrier = filled.index(slot)
    mbarrier.expect(barrier, BYTES, needed)
    _fetch(codes, [0, 0, row, k // (8 if S.permuted else 2)], barrier, ring[1].index(slot), needed)
    if len(scales) > 0:
        _fetch(scales[0], [k // S.group_size, 0, 0, row], barrier, ring[2][0].index(slot), needed)
    if len(zero_points) > 0:
        _fetch(zero_points[0], [k // S.group_size, 0, 0, row], barrier, ring[3][0].index(slot), needed)


@gluon.jit
def _prologue(sources, ring, filled, sizes, S: gl.constexpr, NEXT: gl.constexpr):
    token, row, k = _locate(gl.program_id(0), sizes, S)
    for stage in range(S.stages):
        _fetch_weights(sources, ring, filled, stage, row, k + stage * S.step, True, S)
    wait(NEXT)
    for stage in range(S.stages):
        _fetch(sources[0], [token, k + stage * S.step], filled.index(stage), ring[0].index(stage))


@gluon.jit
def _producer(sources, ring, filled, emptied, sizes, S: gl.constexpr, NEXT: gl.constexpr):
    _, _, steps, items = sizes
    _prologue(sources, ring, filled, sizes, S, NEXT)
    slot = gl.to_tensor(0)
    phase = gl.to_tensor(0)
    start = gl.to_tensor(S.stages)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        token, row, k = _locate(item, sizes, S)
        for step in range(start, steps):
            mbarrier.wait(emptied.index(slot), phase)
            _fetch_weights(sources, ring, filled, slot, row, k + step * S.step, True, S)
            _fetch(sources[0], [token, k + step * S.step], filled.index(slot), ring[0].index(slot))
            slot, phase = _advance(slot, phase, S)
        start = gl.to_tensor(0)


@gluon.jit
def _advance(slot, phase, S: gl.constexpr):
    wraps = slot == S.stages - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _store(values, targets, token, column, stop, size, tokens):
    residual, out = targets
    ACROSS: gl.constexpr = min(values.shape[1] // 8, 8)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0])
    result = gl.convert_layout(values.to(out.dtype.element_ty), STORED)
    token += gl.arange(0, values.shape[0], gl.SliceLayout(1, STORED))[:, None]
    column += gl.arange(0, values.shape[1], gl.SliceLayout(0, STORED))[None, :]
    offset = token.to(gl.int64) * size + column
    mask = (token < tokens) & (column < stop)
    if len(residual) > 0:
        result += gl.load(residual[0] + offset, mask)
    gl.store(out + offset, result, mask)


@gluon.jit
def _finish(acc, row_scale, bias, targets, token, row, sizes, S: gl.constexpr):
    tokens, half, _, _ = sizes
    acc = acc * row_scale[:, None] + bias[:, None]
    if S.fold > 1:
        index = gl.arange(0, S.rows, gl.SliceLayout(1, acc.type.layout))
        part = (index // 16 * 8 + index % 8) // (S.rows // 2 // S.fold)
        column = gl.arange(0, S.width, gl.SliceLayout(0, acc.type.layout))
        acc = gl.where(part[:, None] == column[None, :] % S.fold, acc, 0.0)
        token = token // S.fold
    acc = gl.permute(gl.reshape(acc, [S.rows // 16, 2, 8, S.width]), [3, 0, 2, 1])
    if S.fold > 1:
        acc = gl.sum(gl.reshape(acc, [S.width // S.fold, S.fold * S.fold, S.rows // 2 // S.fold, 2]), 1)
    else:
        acc = gl.reshape(acc, [S.width, S.rows // 2, 2])
    low, high = gl.split(acc)
    if S.activation == "swiglu":
        _store(swiglu(low, high), targets, token, row, half, half, tokens)
    else:
        _store(activate(low, S), targets, token, row, half, 2 * half, tokens)
        _store(activate(high, S), targets, token, half + row, 2 * half, 2 * half, tokens)


@gluon.jit
def _consumer(sources, ring, filled, emptied, sizes, vectors, targets, workspace, S: gl.constexpr, NEXT: gl.constexpr):
    tokens, half, steps, items = sizes
    row_scales, biases = vectors
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, S.width, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    DTYPE: gl.constexpr = ring[0].dtype
    if S.specialized:
        wait(NEXT)
    slot = gl.to_tensor(0)
    phase = gl.to_tensor(0)
    previous = gl.to_tensor(-1)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        token, row, k = _locate(item, sizes, S)
        index = gl.arange(0, S.rows, gl.SliceLayout(1, SUMS))
        in_half = row + (index // 16 * 8 + index % 8) % (S.rows // 2 // S.fold)
        output = index // 8 % 2 * half + in_half
        row_scale = gl.full([S.rows], 65536.0 if S.weight_type == "fp8" or S.weight_type == "fp4" else 1.0, gl.float32, gl.SliceLayout(1, SUMS))
        if len(row_scales) > 0:
            row_scale *= gl.load(row_scales[0] + output, in_half < half, 0.0).to(gl.float32)
        bias = gl.full([S.rows], 0, gl.float32, gl.SliceLayout(1, SUMS))
        if len(biases) > 0:
            bias = gl.load(biases[0] + output, in_half < half, 0.0).to(gl.float32) / S.fold
        if not S.specialized:
            next_token, next_row, next_k = _locate(item + gl.num_programs(0), sizes, S)
        pending = warpgroup_mma_init(gl.full([S.rows, S.width], 0, gl.float32, SUMS))
        for even_step in range(0, steps, 2):
            for odd in gl.static_range(2):
                mbarrier.wait(filled.index(slot), phase)
                weights = _dequantize(ring, slot, DTYPE, OPERAND, S)
                pending = warpgroup_mma(weights, ring[0].index(slot).permute([1, 0]), pending, is_async=True)
                pending = warpgroup_mma_init(warpgroup_mma_wait(1, [pending]))
                if S.specialized:
                    mbarrier.arrive(emptied.index(previous), pred=previous >= 0)
                else:
                    ahead = even_step + odd + S.stages - 1
                    same = ahead < steps
                    needed = (previous >= 0) & (same | (item + gl.num_programs(0) < items))
                    ahead_k = k + ahead * S.step if same else next_k + (ahead - steps) * S.step
                    _fetch_weights(sources, ring, filled, previous, row if same else next_row, ahead_k, needed, S)
                    _fetch(sources[0], [token if same else next_token, ahead_k], filled.index(previous), ring[0].index(previous), needed)
                previous = slot
                slot, phase = _advance(slot, phase, S)
        acc = warpgroup_mma_wait(0, [pending])
        if S.splits == 1:
            _finish(acc, row_scale, bias, targets, token, row, sizes, S)
        else:
            partials, counters = workspace
            SIZE: gl.constexpr = S.rows * S.width
            SPLITS: gl.constexpr = S.splits
            column = gl.arange(0, S.width, gl.SliceLayout(0, SUMS))[None, :]
            offset = column // 8 * (S.rows * 8) + index[:, None] * 8 + column % 8
            mask = token + column // 2 * 2 < tokens * S.fold
            offset = gl.max_contiguous(gl.multiple_of(offset, [1, 2]), [1, 2])
            gl.store(partials + item * SIZE + offset, acc, mask)
            _barrier()
            tile = item // S.splits
            if gl.atomic_add(counters + tile, 1, sem="acq_rel") == S.splits - 1:
                gl.store(counters + tile, 0)
                total = gl.full([S.rows, S.width], 0, gl.float32, SUMS)
                for split in gl.static_range(SPLITS):
                    total += gl.load(partials + (tile * S.splits + split) * SIZE + offset, mask, 0.0, cache_modifier=".cg")
                _finish(total, row_scale, bias, targets, token, row, sizes, S)


@gluon.jit
def _stages(source, S: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, [S.stages] + source.block_shape, source.layout)


@gluon.jit(do_not_specialize=["tokens", "steps", "items"])
def kernel(x, codes, scales, zero_points, row_scales, bias, residual, out, partials, counters, tokens, half, steps, items, S: gl.constexpr, NEXT: gl.constexpr):
    sources = (x, codes, () if scales is None else (scales,), () if zero_points is None else (zero_points,))
    ring = (_stages(x, S), _stages(codes, S), () if scales is None else (_stages(scales, S),), () if zero_points is None else (_stages(zero_points, S),))
    filled = gl.allocate_shared_memory(gl.int64, [S.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [S.stages, 1], mbarrier.MBarrierLayout())
    for stage in range(S.stages):
        mbarrier.init(filled.index(stage), 1)
        if S.specialized:
            mbarrier.init(emptied.index(stage), 1)
    sizes = (tokens, half, steps, items)
    vectors = (() if row_scales is None else (row_scales,), () if bias is None else (bias,))
    targets = (() if residual is None else (residual,), out)
    workspace = () if partials is None else (partials, counters)
    if S.specialized:
        gl.warp_specialize(
            [(_consumer, (sources, ring, filled, emptied, sizes, vectors, targets, workspace, S, NEXT)),
             (_producer, (sources, ring, filled, emptied, sizes, S, NEXT))], [1], [24])
    else:
        _prologue(sources, ring, filled, sizes, S, NEXT)
        _consumer(sources, ring, filled, emptied, sizes, vectors, targets, workspace, S, NEXT)
