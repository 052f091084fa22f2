"""Device code that multiplies by weights in the layout of `hopper_layout.py`."""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.dot_code import INTERPRETED, dot, wait_for_last_dot
from turnout.ops.moe.grouped_code import Weights
from turnout.ops.moe.mxfp4_code import first_group, has_group
from turnout.ops.mxfp4_moe.hopper_layout import HEADROOM, panel_slabs

_REBIAS = tl.constexpr(126 - HEADROOM)  # added to a scale's exponent
_RESTORE = tl.constexpr(2.0**HEADROOM)
_panel_slabs = triton.constexpr_function(panel_slabs)

# `_unpack` for two words at once: 13 instructions for 8 weights. Neighbouring words share their
# scales, and ptxas then merges the two halves of the first part.
_UNPACK = tl.constexpr(f"""{{
.reg .b32 a, b, c, d, first, second, even, odd;
.reg .b16 even0, odd0, even1, odd1;
prmt.b32 first, $5, 0, 0x4140;
prmt.b32 second, $6, 0, 0x4140;
mad.lo.u32 first, first, 128, {_REBIAS.value * 0x00800080};
mad.lo.u32 second, second, 128, {_REBIAS.value * 0x00800080};
mov.b32 {{even0, odd0}}, first;
mov.b32 {{even1, odd1}}, second;
mov.b32 even, {{even0, even1}};
mov.b32 odd, {{odd0, odd1}};

shl.b32 b, $4, 3;
shl.b32 c, $4, 6;
shr.u32 d, $4, 8;
and.b32 d, d, 0x006C006C;
mul.lo.u32 d, d, 1057;
and.b32 a, $4, 0x81C081C0;
and.b32 b, b, 0x81C081C0;
and.b32 c, c, 0x81C081C0;
and.b32 d, d, 0x81C081C0;
mul.rn.bf16x2 $0, a, even;
mul.rn.bf16x2 $1, b, even;
mul.rn.bf16x2 $2, c, odd;
mul.rn.bf16x2 $3, d, odd;
}}""")


@triton.jit
def _scaled(bits: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns the weight whose bits are in bfloat16's positions, times its scale."""
    value = (bits & 0x81C0) << 16
    factor = ((scale & 255) + _REBIAS) << 23
    return value.to(tl.float32, bitcast=True) * factor.to(tl.float32, bitcast=True)


@triton.jit
def _unpack(words: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """Returns each word's four weights, scaled and divided by 2 ** HEADROOM.

    `scales` holds a byte for each of the word's two rows.
    """
    if INTERPRETED:  # the interpreter cannot run PTX
        bits = words.to(tl.int32)
        even = scales
        odd = scales >> 8
        # The fourth weight's bits are scattered, and one product moves them all.
        gathered = (bits >> 8 & 0x6C) * 1057
        return (
            _scaled(bits, even),
            _scaled(bits << 3, even),
            _scaled(bits << 6, odd),
            _scaled(gathered, odd),
        )
    return tl.inline_asm_elementwise(
        _UNPACK, "=r,=r,=r,=r,r,r,r", [words, scales], (tl.bfloat16,) * 4, True, 2
    )


@triton.jit
def product(
    weights: Weights,
    first_row: tl.tensor,
    x: tl.tensor,
    is_pair: tl.tensor,
    S: tl.constexpr,
    P: tl.constexpr,
    NEXT: tl.constexpr,
) -> tl.tensor:
    """Multiplies the weights by a tile of pairs, as a `product` of `moe/grouped_code.py`.

    The reshapes in the loop only rename what a thread already holds. Scales are fetched ahead only
    if each thread has four bytes of them: rows * step must be at least 4,096 * warps.
    """
    GROUPS: tl.constexpr = S.step // 32  # in a step
    SLABS: tl.constexpr = S.rows // 16
    PANEL: tl.constexpr = _panel_slabs(S.outputs)
    # Spare rows wrap round.
    slab = ((first_row // 16 + tl.arange(0, SLABS)) % (S.outputs // 16))[:, None]
    word = tl.arange(0, GROUPS * 128)[None, :]
    pair = tl.arange(0, GROUPS * 8)[None, :]
    # A slab's group has 128 words, and 8 pairs of scales.
    start = slab // PANEL * (S.groups * PANEL) + slab % PANEL
    words = weights.weight.to(tl.pointer_type(tl.int16))
    words += (start + word // 128 * PANEL) * 128 + word % 128
    pairs = weights.scales.to(tl.pointer_type(tl.uint16))
    pairs += (start + pair // 8 * PANEL) * 8 + pair % 8
    k = tl.arange(0, S.step)[:, None]

    acc = tl.full([S.rows, x.shape[1]], 0, tl.float32)
    wait(NEXT)
    for step in range(S.steps):
        first = first_group(S) + step * GROUPS
        inputs = tl.load(x + k + first * 32, is_pair & has_group(first, k // 32, S), 0.0)
        wait_for_last_dot(inputs)
        packed = tl.load(words + first * (PANEL * 128), has_group(first, word // 128, S), 0)
        scale = tl.load(pairs + first * (PANEL * 8), has_group(first, pair // 8, S), 0).to(tl.int32)
        a, b, c, d = _unpack(tl.reshape(packed, [SLABS, GROUPS * 8, 16]), scale[:, :, None])
        # From [slab, group, pair of rows, word, which row, half of the block] to [rows, inputs].
        values = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), [SLABS, GROUPS, 8, 16, 2, 2])
        values = tl.reshape(tl.permute(values, [0, 4, 2, 1, 5, 3]), [S.rows, S.step])
        acc = dot(values.to(inputs.dtype), inputs, acc)
    in_order = tl.permute(tl.reshape(acc, [SLABS, 2, 8, acc.shape[1]]), [0, 2, 1, 3])
    return tl.reshape(in_order, acc.shape) * _RESTORE
