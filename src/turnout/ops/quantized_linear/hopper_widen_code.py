"""Device code that dequantizes a stage of codes into the registers that Hopper's product reads.

Every instruction works on a pair of neighbouring weights, held as two 16-bit floats in one int32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from turnout.ops.quantized_linear.format import INT4_ZERO

_INT4_ZERO = gl.constexpr(INT4_ZERO)
_BOTH = gl.constexpr(0x10001)  # a product with this puts 16 bits in both halves
# FP8 and FP4 weights are left too small by this factor, so that large scales cannot overflow.
_HEADROOM = gl.constexpr(2.0**16)


@gluon.constexpr_function
def missing_factor(weight_type: str) -> float:
    """Returns what the sums of products with dequantized weights must be multiplied by."""
    return _HEADROOM.value if weight_type in ("fp8", "fp4") else 1.0


@gluon.constexpr_function
def _pair_layout(rows: int, columns: int, warps: int) -> gl.DistributedLinearLayout:
    """Returns the layout of the product's left operand, for elements that are pairs.

    The two rows that a thread holds come from the two halves of the weight.
    """

    def powers_of_two(start: int, stop: int) -> list[int]:
        return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]

    later_columns = [[0, column] for column in powers_of_two(4, columns)]
    later_rows = [[row, 0] for row in powers_of_two(8 * warps, rows // 2)]
    return gl.DistributedLinearLayout(
        reg_bases=[[rows // 2, 0], *later_columns, *later_rows],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[row, 0] for row in powers_of_two(8, 8 * warps)],
        block_bases=[],
        shape=[rows, columns],
    )


@gluon.constexpr_function
def _pair_instruction(name: str, dtype: gl.dtype) -> str:
    return f"{name}.rn.{'bf16x2' if dtype == gl.bfloat16 else 'f16x2'} $0, $1, $2;"


@gluon.jit
def _on_pairs(NAME: gl.constexpr, a: gl.tensor, b: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Applies the PTX instruction NAME to pairs of floats."""
    ASSEMBLY: gl.constexpr = _pair_instruction(NAME, DTYPE)
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def _as_pairs(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Returns a pair of copies of each value."""
    ASSEMBLY: gl.constexpr = "mov.b32 $0, {$1, $1};"
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,h", [values.to(DTYPE)], gl.int32, True, 1)


@gluon.jit
def _and_or(bits: gl.tensor, mask: gl.tensor, others: gl.tensor) -> gl.tensor:
    """Returns `bits & mask | others`, in one instruction."""
    ASSEMBLY: gl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", [bits, mask, others], gl.int32, True, 1)


@gluon.jit
def _load_pairs(codes: gl.shared_memory_descriptor, S: gl.constexpr) -> gl.tensor:
    """Returns int32 [rows, step / 2], with a code in the lowest bits of each half."""
    PAIRS: gl.constexpr = S.step // 2
    LAYOUT: gl.constexpr = _pair_layout(S.rows, PAIRS, gl.num_warps())
    if S.weight_type == "fp8" or S.weight_type == "int8":
        both = codes.reshape([S.rows, PAIRS]).load(LAYOUT).to(gl.int32)
        # Each byte goes to one half, with its sign extended.
        ASSEMBLY: gl.constexpr = "prmt.b32 $0, $1, 0, 0x9180;"
        pairs = gl.inline_asm_elementwise(ASSEMBLY, "=r,r", [both], gl.int32, True, 1)
    else:  # `hopper_layout` has put four of a thread's pairs in each word.
        WORD_LAYOUT: gl.constexpr = _pair_layout(S.rows, PAIRS // 4, gl.num_warps())
        words = codes.reshape([S.rows, PAIRS // 4]).load(WORD_LAYOUT)
        pairs = gl.join(gl.join(words, words >> 8), gl.join(words >> 4, words >> 12))
        pairs = gl.permute(gl.reshape(pairs, [S.rows, PAIRS // 16, 4, 4]), [0, 1, 3, 2])
        pairs = gl.convert_layout(gl.reshape(pairs, [S.rows, PAIRS]), LAYOUT, assert_trivial=True)
    return pairs


@gluon.jit
def _load_by_group(stage: gl.shared_memory_descriptor, pairs: gl.tensor) -> gl.tensor:
    """Returns a stage's scales or zero points, to go with `pairs` of [rows, groups, pairs]."""
    by_row = stage.reshape([pairs.shape[1], pairs.shape[0]]).permute([1, 0])
    return by_row.load(gl.SliceLayout(2, pairs.type.layout))[:, :, None]


@gluon.jit
def _as_operand(pairs: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Returns the pairs as [rows, step], with eight rows from each half of the weight in turn."""
    ROWS: gl.constexpr = pairs.shape[0]
    STEP: gl.constexpr = 2 * pairs.shape[1] * pairs.shape[2]
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1
    )
    weights = gl.join(even, odd).to(DTYPE, bitcast=True)
    weights = gl.permute(gl.reshape(weights, [2, ROWS // 16, 8, STEP]), [1, 0, 2, 3])
    return gl.convert_layout(gl.reshape(weights, [ROWS, STEP]), LAYOUT, assert_trivial=True)


@gluon.jit
def dequantize(ring: gl.tuple, slot: gl.tensor, LAYOUT: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Returns a stage's weights times their groups' scales, divided by `missing_factor`."""
    DTYPE: gl.constexpr = ring.inputs.dtype
    GROUPS: gl.constexpr = 1 if ring.scales is None else ring.scales.shape[1]
    pairs = _load_pairs(ring.codes.index(slot), S)
    pairs = gl.reshape(pairs, [S.rows, GROUPS, S.step // 2 // GROUPS])

    # An integer in the mantissa of this float, 128 or 1,024, is added to it exactly.
    OFFSET: gl.constexpr = (0x4300 if DTYPE.is_bf16() else 0x6400) * _BOTH
    if S.weight_type == "int4":
        zero = _INT4_ZERO
        if ring.zero_points is not None:
            zero = _load_by_group(ring.zero_points.index(2 * slot), pairs).to(gl.int32)
        shifted = _and_or(pairs, 0xF * _BOTH, OFFSET)
        pairs = _on_pairs("sub", shifted, zero * _BOTH + OFFSET, DTYPE)
        FACTOR: gl.constexpr = 1.0
    elif S.weight_type == "int8":  # The sign bit counts for -128.
        shifted = _and_or(pairs, 0x7F * _BOTH, OFFSET)
        pairs = _on_pairs("sub", shifted, _and_or(pairs, 0x80 * _BOTH, OFFSET), DTYPE)
        FACTOR: gl.constexpr = 1.0  # type: ignore[no-redef]
    # A float's bits move to their places in a bfloat16, whose exponent has a larger bias.
    elif S.weight_type == "fp8":
        pairs = (pairs << 4) & (0x87F0 * _BOTH - (1 << 32))
        FACTOR: gl.constexpr = 2.0 ** (127 - 7) / _HEADROOM  # type: ignore[no-redef]
    else:
        pairs = ((pairs & 0xF * _BOTH) * 0x1040) & (0x81C0 * _BOTH - (1 << 32))
        FACTOR: gl.constexpr = 2.0 ** (127 - 1) / _HEADROOM  # type: ignore[no-redef]

    if ring.scales is not None:
        scale = _load_by_group(ring.scales.index(slot), pairs)
        if FACTOR != 1.0:
            scale = scale.to(gl.float32) * FACTOR
        pairs = _on_pairs("mul", pairs, _as_pairs(scale, DTYPE), DTYPE)
    elif FACTOR != 1.0:
        factor = gl.full(pairs.shape, FACTOR, gl.float32, pairs.type.layout)
        pairs = _on_pairs("mul", pairs, _as_pairs(factor, DTYPE), DTYPE)
    return _as_operand(pairs, DTYPE, LAYOUT)
