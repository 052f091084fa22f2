"""The spec of a layer of experts, and the tensors that follow from it."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.ops.launch import FLOATS, ceil_div, check_optional, check_tensor
from turnout.ops.moe.format import EXPERT_WEIGHT_TYPES, ExpertWeights, ExpertWeightType
from turnout.ops.mxfp4_moe import format as mxfp4
from turnout.ops.quantized_linear.format import CODE_DTYPES, CODES_PER_BYTE
from turnout.ops.quantized_linear.op import SCALE_DTYPES, QuantizedLinearSpec

MAX_EXPERTS = 8192  # that the GPU kernels take
_LOGITS_ALIGNMENT = 16
ProjectionName = Literal["gate_up", "down"]
PROJECTIONS: tuple[ProjectionName, ...] = ("gate_up", "down")


class TensorForm(NamedTuple):
    """The dtype and shape of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """The sizes, weight format, activation and routing of one layer of experts."""

    dtype: torch.dtype
    experts: int
    top_k: int
    hidden: int
    inner: int

    # The weights of both projections. The quantized types' fields are `QuantizedLinearSpec`'s.
    weight_type: ExpertWeightType = None
    weight_dtype: torch.dtype | None = None  # of weights that are not quantized, if not `dtype`
    group_size: int | None = None  # the inputs that share a scale; None for all, and for MXFP4
    scale_dtype: torch.dtype = torch.float32
    zero_points: bool = False
    block_scales: bool = False  # Each run of 128 outputs, from the first, has the same scales.
    # `w8a8_moe` reads the same weights for larger batches, so they cannot be repacked.
    shared_weight: bool = False
    bias: bool = False
    # The gate and up rows alternate. Otherwise the gates are the first half.
    interleaved: bool = False

    # "swiglu" is silu(gate) * up. gpt-oss's "swiglu_oai" caps the gate at `limit`, clamps the up
    # projection to it on both sides, and is then gate * sigmoid(alpha * gate) * (up + 1).
    activation: Literal["swiglu", "swiglu_oai"] = "swiglu"
    limit: float | None = None
    alpha: float | None = None

    # The chosen experts' weights sum to one. Otherwise they are a softmax over all experts.
    renormalize: bool = True
    shared_expert: bool = False  # Calls pass its output, and one more logit gates it.

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= self.experts:
            raise ValueError(f"top_k must be from 1 to the number of experts, unlike {self}")
        if self.weight_type == "mxfp4" and (self.hidden % mxfp4.GROUP or self.inner % mxfp4.GROUP):
            raise ValueError(f"MXFP4 needs sizes in multiples of {mxfp4.GROUP}, unlike {self}")
        is_clamped = self.activation == "swiglu_oai"
        if (self.limit is not None) != is_clamped or (self.alpha is not None) != is_clamped:
            raise ValueError(f"limit and alpha belong to swiglu_oai, and it needs both: {self}")

    @property
    def num_logits(self) -> int:
        """The number of values that the router gives for each token.

        The shared expert's gate is followed by padding, which keeps the router's rows aligned.
        """
        if not self.shared_expert:
            return self.experts
        return ceil_div(self.experts + 1, _LOGITS_ALIGNMENT) * _LOGITS_ALIGNMENT

    @functools.cached_property
    def shapes(self) -> dict[ProjectionName, tuple[int, int]]:
        """Each projection's outputs and inputs."""
        return {"gate_up": (2 * self.inner, self.hidden), "down": (self.hidden, self.inner)}

    @functools.cached_property
    def tensors(self) -> dict[ProjectionName, dict[str, TensorForm]]:
        """The tensors that each projection has, by their fields in `ExpertWeights`."""
        return {name: self._tensors(*shape) for name, shape in self.shapes.items()}

    def linear_spec(self, name: ProjectionName) -> QuantizedLinearSpec:
        """Returns the spec that one expert's quantized projection would have as a linear layer."""
        assert self.weight_type is not None and self.weight_type != "mxfp4"
        outputs, inputs = self.shapes[name]
        return QuantizedLinearSpec(
            dtype=self.dtype,
            outputs=outputs,
            inputs=inputs,
            weight_type=self.weight_type,
            group_size=self.group_size,
            scale_dtype=self.scale_dtype,
            zero_points=self.zero_points,
        )

    def _tensors(self, outputs: int, inputs: int) -> dict[str, TensorForm]:
        by_row = (self.experts, outputs)
        tensors = {}
        if self.weight_type is None:
            tensors["weight"] = TensorForm(self.weight_dtype or self.dtype, (*by_row, inputs))
        elif self.weight_type == "mxfp4":
            tensors["weight"] = TensorForm(torch.uint8, (*by_row, inputs // 2))
            tensors["scales"] = TensorForm(torch.uint8, (*by_row, inputs // mxfp4.GROUP))
        else:
            row_bytes = inputs // CODES_PER_BYTE[self.weight_type]
            by_group = (self.experts, ceil_div(inputs, self.group_size or inputs), outputs)
            tensors["weight"] = TensorForm(CODE_DTYPES[self.weight_type], (*by_row, row_bytes))
            tensors["scales"] = TensorForm(self.scale_dtype, by_group)
            if self.zero_points:
                tensors["zero_points"] = TensorForm(torch.uint8, by_group)
            if self.weight_type == "fp4":
                tensors["global_scales"] = TensorForm(torch.float32, by_row)
        if self.bias:
            tensors["bias"] = TensorForm(self.dtype, by_row)
        return tensors


# The `handles` of a kernel that takes any sizes, format, activation and routing.
EVERY_LAYER: dict[str, Any] = dict(
    dtype=FLOATS,
    experts=ANY,
    top_k=ANY,
    hidden=ANY,
    inner=ANY,
    weight_type=EXPERT_WEIGHT_TYPES,
    weight_dtype=(None, torch.bfloat16, torch.float16),
    group_size=ANY,
    scale_dtype=SCALE_DTYPES,
    zero_points=ANY,
    block_scales=ANY,
    shared_weight=ANY,
    bias=ANY,
    interleaved=ANY,
    activation=("swiglu", "swiglu_oai"),
    limit=ANY,
    alpha=ANY,
    renormalize=ANY,
    shared_expert=ANY,
)


def empty_weights(spec: ExpertsSpec, name: ProjectionName, device: torch.device) -> ExpertWeights:
    """Allocates the tensors of one projection."""
    tensors = {
        field: torch.empty(form.shape, dtype=form.dtype, device=device)
        for field, form in spec.tensors[name].items()
    }
    return ExpertWeights(**tensors)


def check_arguments(
    spec: ExpertsSpec,
    x: torch.Tensor,
    logits: torch.Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    shared: torch.Tensor | None,
) -> None:
    """Checks the arguments for a kernel that takes every tensor as contiguous."""
    check_tensor("x", x, spec.dtype, x.shape[0], spec.hidden, contiguous_dims=2)
    check_operands(spec, x.shape[0], logits, gate_up, down, shared)


def check_operands(
    spec: ExpertsSpec,
    tokens: int,
    logits: torch.Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    shared: torch.Tensor | None,
) -> None:
    """Checks all the arguments but the activations."""
    check_tensor("logits", logits, spec.dtype, tokens, spec.num_logits, contiguous_dims=2)
    check_optional(spec.shared_expert, "shared", shared, spec.dtype, tokens, spec.hidden)
    for name, weights in zip(PROJECTIONS, (gate_up, down), strict=True):
        forms = spec.tensors[name]
        for field, tensor in zip(ExpertWeights._fields, weights, strict=True):
            dtype, shape = forms.get(field, (spec.dtype, ()))
            check_optional(field in forms, f"{name}.{field}", tensor, dtype, *shape)
