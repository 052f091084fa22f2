"""The schemes that several checkpoint formats use: 8-bit codes, and NVFP4."""

from dataclasses import dataclass

import torch

from turnout.layers.quantization.scheme import Scheme
from turnout.layers.stored import Expected, StoredModule, expect, expect_floats, expect_scalar
from turnout.ops.launch import ceil_div
from turnout.ops.quantized_linear.format import QuantizedWeight, WeightType

NVFP4_GROUP_SIZE = 16
_CODE_DTYPES = {"fp8": "F8_E4M3", "int8": "I8"}


def expect_unused_zero_points(scales: Expected) -> Expected:
    """Describes the zero points that older libraries saved although they were not needed."""
    return Expected(tuple(_CODE_DTYPES.values()), scales.shapes, required=False)


def require_no_zero_points(stored: StoredModule) -> None:
    """Raises ValueError if a symmetric weight was saved with zero points that are not 0."""
    name = "weight_zero_point"
    if name in stored and stored.read(name).float().any():
        raise stored.error(name, "is not all zeros; the config implies symmetric weights")


@dataclass(frozen=True, kw_only=True)
class ByteScheme(Scheme):
    """FP8 or int8 codes in `weight`, with a scale for the tensor or each row, group or block."""

    # The checkpoint has a scale for the activations. Turnout finds one for each token instead.
    static_input: bool = False
    input_scale_name: str = "input_scale"

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        if self.block_rows is None:
            scales = expect_scalar()
        elif self.group_size is None:
            scales = expect_floats((outputs, 1), (outputs,))
        else:
            scales = expect_floats((ceil_div(outputs, self.block_rows), self.groups(inputs)))
        return {
            "weight": expect(_CODE_DTYPES[self.weight_type], outputs, inputs),
            self.scale_name: scales,
            self.input_scale_name: expect_scalar(required=self.static_input),
            "weight_zero_point": expect_unused_zero_points(scales),
            "input_zero_point": expect_unused_zero_points(expect_scalar()),
        }

    def check(self, stored: StoredModule, outputs: int, inputs: int) -> None:
        stored.check_finite(self.input_scale_name)
        require_no_zero_points(stored)

    def read(self, stored: StoredModule, rows: slice) -> QuantizedWeight:
        codes = stored.read("weight", rows)
        *stack, num_rows, _ = codes.shape
        if self.block_rows is None:
            scale = stored.read(self.scale_name).reshape(*stack, 1, 1)
            return QuantizedWeight(codes, scale.expand(*stack, 1, num_rows))

        blocks = slice(rows.start // self.block_rows, ceil_div(rows.stop, self.block_rows))
        num_blocks = blocks.stop - blocks.start
        by_block = stored.read(self.scale_name, blocks).reshape(*stack, num_blocks, -1)
        row_blocks = torch.arange(rows.start, rows.stop, device=codes.device) // self.block_rows
        return QuantizedWeight(codes, by_block[..., row_blocks - blocks.start, :].mT)


@dataclass(frozen=True, kw_only=True)
class Nvfp4Scheme(Scheme):
    """E2M1 codes, with an FP8 scale for every 16 inputs and a global scale for the tensor."""

    weight_type: WeightType = "fp4"
    group_size: int | None = NVFP4_GROUP_SIZE
    scale_dtype: torch.dtype = torch.float8_e4m3fn
    codes_name: str
    global_scale_name: str
    divides: bool  # The weight is divided by the global scale, not multiplied.
    static_input: bool  # The checkpoint has a scale for 4-bit activations, which is not used.
    input_scale_name: str

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return {
            self.codes_name: expect("U8", outputs, inputs // 2),
            self.scale_name: expect("F8_E4M3", outputs, self.groups(inputs)),
            self.global_scale_name: expect_scalar(),
            self.input_scale_name: expect_scalar(required=self.static_input),
        }

    def check(self, stored: StoredModule, outputs: int, inputs: int) -> None:
        stored.check_finite(self.input_scale_name)

    def read(self, stored: StoredModule, rows: slice) -> QuantizedWeight:
        codes = stored.read(self.codes_name, rows)
        *stack, num_rows, _ = codes.shape
        global_scale = stored.read(self.global_scale_name).float().reshape(*stack, 1)
        if self.divides:
            global_scale = 1 / global_scale
            if not global_scale.isfinite().all():
                raise stored.error(self.global_scale_name, "is damaged: its inverse is not finite")
        scales = stored.read(self.scale_name, rows).mT
        return QuantizedWeight(codes, scales, global_scales=global_scale.expand(*stack, num_rows))
