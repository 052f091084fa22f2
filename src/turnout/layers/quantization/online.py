"""The schemes of the `quantization` setting, which quantize a 16-bit weight as it is loaded.

Scales are found over the checkpoint's own tensor, before it is sharded, so the result is the same
for any number of ranks.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from turnout.layers.quantization.scheme import Scheme
from turnout.layers.stored import Expected, StoredModule, expect_floats
from turnout.ops.quantize.format import MAX_CODES, MIN_MAGNITUDE
from turnout.ops.quantized_linear.format import CODE_DTYPES, QuantizedWeight


@dataclass(frozen=True, kw_only=True)
class OnlineScheme(Scheme):
    """Rounds to the nearest code, with each scale fitted to the largest magnitude under it."""

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return {"weight": expect_floats((outputs, inputs))}

    def read(self, stored: StoredModule, rows: slice) -> QuantizedWeight:
        weight = stored.read("weight", rows)
        *stack, num_rows, inputs = weight.shape
        block_rows = self.block_rows or num_rows
        group_size = self.group_size or inputs
        padded = pad(weight, (0, -inputs % group_size, 0, -num_rows % block_rows))
        # [..., block, row in the block, group, input in the group]
        tiles = padded.view(*stack, -1, block_rows, self.groups(inputs), group_size)

        if self.block_rows is None:
            magnitudes = stored.largest_weight.view(*stack, 1, 1, 1, 1)
        else:
            magnitudes = tiles.abs().amax((-3, -1), keepdim=True).float()
        scales = self._scales(magnitudes)

        max_code = MAX_CODES[self.weight_type]
        values = tiles.to(torch.float32, copy=True).div_(scales).clamp_(-max_code, max_code)
        if self.weight_type == "int8":
            values.round_()
        values = values.view(padded.shape)[..., :num_rows, :inputs]
        codes = values.to(CODE_DTYPES[self.weight_type])
        by_row = scales.expand(*stack, -1, block_rows, -1, 1).reshape(*padded.shape[:-1], -1)
        return QuantizedWeight(codes, by_row[..., :num_rows, :].mT)

    def _scales(self, magnitudes: torch.Tensor) -> torch.Tensor:
        """Returns float32 scales that `scale_dtype` holds exactly, and that clip no weight."""
        scales = magnitudes.clamp(min=MIN_MAGNITUDE) / MAX_CODES[self.weight_type]
        if self.scale_dtype == torch.float32:
            return scales
        # Half a unit more makes the rounding go upwards.
        raised = scales * (1 + torch.finfo(self.scale_dtype).eps / 2)
        return raised.to(self.scale_dtype).float()


_PER_TENSOR = OnlineScheme(
    weight_type="fp8", activation_type="fp8", block_rows=None, scale_dtype=torch.float32
)
ONLINE_SCHEMES = {
    "fp8": _PER_TENSOR,
    "fp8_per_tensor": _PER_TENSOR,
    "fp8_per_channel": OnlineScheme(
        weight_type="fp8", activation_type="fp8", scale_dtype=torch.float32
    ),
    "fp8_per_block": OnlineScheme(
        weight_type="fp8", activation_type="fp8", block_rows=128, group_size=128
    ),
    "int8": OnlineScheme(weight_type="int8", group_size=64),
}
