"""The kernels of attention or Gated DeltaNet: one for each phase and each form of the output."""

from dataclasses import replace
from typing import Any, NamedTuple

from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.op import Function, Op
from turnout.layers.builder import Builder
from turnout.ops.quantize.format import ActivationFormat
from turnout.ops.w8a8_linear.op import W8A8_TOKENS


class PhaseKernels(NamedTuple):
    """The kernels of both phases, for one form of the output."""

    spec: Any  # of the prefill
    prefill: Function
    decode: Function


class MixerKernels:
    """Binds a mixer's op, given its spec for a prefill whose output is not quantized.

    `wanted_format` is the output projection's 8-bit format, if it has one. The op quantizes to it
    in steps of W8A8_TOKENS if its heads allow, and that format is then `output_format`.
    """

    def __init__(
        self,
        builder: Builder,
        op: Op[Any],
        spec: Any,
        wanted_format: ActivationFormat | None,
        role_prefix: str = "",
    ) -> None:
        self.output_format = wanted_format if spec.can_quantize_to(wanted_format) else None
        self.plain = _bind_phases(builder, op, spec, role_prefix)
        self.quantizing: PhaseKernels | None = None
        if self.output_format:
            quant_spec = replace(spec, output_format=self.output_format)
            self.quantizing = _bind_phases(builder, op, quant_spec, role_prefix)

    def for_step(self, num_tokens: int) -> PhaseKernels:
        """Returns the kernels for a step of this many tokens."""
        if self.quantizing is not None and num_tokens in W8A8_TOKENS:
            return self.quantizing
        return self.plain


def _bind_phases(builder: Builder, op: Op[Any], spec: Any, role_prefix: str) -> PhaseKernels:
    """Records the use of an op in both phases, given the spec for prefill."""
    suffix = f" to {spec.output_format.code_type}" if spec.output_format else ""
    # A large step may have few decodes, so only the prefill's row count is known.
    tokens = W8A8_TOKENS if spec.output_format else ANY_COUNT
    prefill = builder.op(op, spec, f"{role_prefix}prefill{suffix}", tokens=tokens)
    decode = builder.op(
        op,
        replace(spec, decode=True),
        f"{role_prefix}decode{suffix}",
        in_decode_graph=True,
        per_sequence=True,
    )
    return PhaseKernels(spec, prefill, decode)
