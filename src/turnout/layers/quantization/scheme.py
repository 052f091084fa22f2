"""A `Scheme` says how one linear layer is stored, and a `CheckpointFormat` declares schemes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from turnout.layers.stored import Expected, StoredModule
from turnout.ops.launch import ceil_div
from turnout.ops.quantize.format import ActivationType
from turnout.ops.quantized_linear.format import QuantizedWeight, WeightType

ROW_ALIGNMENT = 128  # `Scheme.read` is asked for whole runs of this many rows, but for the last.


@dataclass(frozen=True, kw_only=True)
class Scheme(ABC):
    """One way to store a linear layer's weight, and its conversion to the canonical form."""

    weight_type: WeightType
    group_size: int | None = None  # the inputs that share a scale; None for all of them
    block_rows: int | None = 1  # the outputs that share a scale; None for all of them
    zero_points: bool = False
    activation_type: ActivationType | None = None  # None if activations stay in 16 bits
    scale_name: str = "weight_scale"
    scale_dtype: torch.dtype = torch.bfloat16  # `ModelQuantization` sets it to the stored one.

    def groups(self, inputs: int) -> int:
        """Returns the number of scales that each output has."""
        return ceil_div(inputs, self.group_size) if self.group_size else 1

    @abstractmethod
    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        """Returns the layer's tensors, by their names after the layer's. The codes come first."""

    def check(self, stored: StoredModule, outputs: int, inputs: int) -> None:
        """Raises ValueError if a tensor that `read` does not use is damaged or disagrees."""
        return

    @abstractmethod
    def read(self, stored: StoredModule, rows: slice) -> QuantizedWeight:
        """Returns some outputs' part of the weight, with all of its inputs.

        The tensors need not be contiguous, and the codes may go on past the last input. For a stack
        of experts, what is read and what is returned both have one more dimension in front.
        """


class LayerName(NamedTuple):
    """A linear layer, as a config's lists may name it."""

    spellings: tuple[str, ...]  # with the prefixes of each version of transformers
    part: Literal["decoder", "head", "tower"]


class Declaration(NamedTuple):
    """What a checkpoint's config says of its linear layers."""

    schemes: Sequence[Scheme] = ()  # all that a layer may have
    # Returns the scheme that the config gives a layer, or None if it leaves the layer in 16 bits.
    predict: Callable[[LayerName], Scheme | None] = lambda layer: None


class CheckpointFormat(NamedTuple):
    """A value of `quant_method`. Each file in `formats/` defines one."""

    # The first is `quant_method`. The `quantization` setting may have any of them.
    names: tuple[str, ...]
    # Reads a `quantization_config`. Raises ValueError for a variant that is not supported.
    read_config: Callable[[Mapping[str, Any]], Declaration]
