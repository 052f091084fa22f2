"""Lists the formats of a model's linear layers, as `turnout explain --json` gives them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from turnout.dispatch.candidates import OpUse
from turnout.dispatch.plan_file import value_as_json
from turnout.layers.builder import Builder
from turnout.layers.moe.param import ExpertsParam
from turnout.layers.quantization.param import QuantizedParam
from turnout.layers.quantization.scheme import Scheme
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec
from turnout.ops.mxfp4_moe.format import GROUP
from turnout.ops.mxfp4_moe.op import MXFP4_MOE
from turnout.ops.quantize.format import FP8_GROUPS, ActivationFormat
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR
from turnout.ops.w8a8_linear.op import W8A8_LINEAR


class _Format(NamedTuple):
    """How a layer holds its weight, and what it does to its activations."""

    weight_type: str
    quantized: bool = True
    # The outputs and the inputs that share a scale. None stands for all of them.
    block_rows: int | None = None
    group_size: int | None = None
    zero_points: bool = False
    activation_type: str | None = None  # that the checkpoint or the setting asks for
    # Steps of this many tokens or more quantize to that type. None if no step does.
    activation_min_tokens: int | None = None
    activation_group_size: int | None = None  # None for a scale for each token


def formats_as_json(requirements: Builder) -> list[dict[str, Any]]:
    """Returns each format that the model has, with the roles of the layers that have it."""
    roles_by_format: dict[_Format, list[str]] = {}
    for role, layer_format in _layer_formats(requirements):
        roles = roles_by_format.setdefault(layer_format, [])
        if role not in roles:
            roles.append(role)
    return [
        {"roles": roles, **layer_format._asdict()}
        for layer_format, roles in roles_by_format.items()
    ]


def _layer_formats(requirements: Builder) -> Iterator[tuple[str, _Format]]:
    """Yields each layer's role and format. A merged layer has a format for each of its parts."""
    # A quantized layer lists its ops and its weight together, so these lists are in one order.
    weights = (layer for layer in requirements.repackable if layer.op is QUANTIZED_LINEAR)
    experts = (layer for layer in requirements.repackable if layer.op is MOE)
    w8a8_specs = (use.spec for use in requirements.op_uses if use.op is W8A8_LINEAR)
    for use in requirements.op_uses:
        if use.op is LINEAR:
            yield use.role, _dense_format(use.spec)
        elif use.op is MOE:
            for name in next(experts).param_names:
                param = requirements.params[name]
                if isinstance(param, ExpertsParam):  # and not a bias
                    yield use.role, _experts_format(use, param.scheme)
        elif use.op is MXFP4_MOE:
            yield use.role, _Format("mxfp4", block_rows=1, group_size=GROUP)
        elif use.op is QUANTIZED_LINEAR:
            input_format = None
            if use.spec.shared_weight:  # with `w8a8_linear`
                input_format = next(w8a8_specs).input_format
            for name in next(weights).param_names:
                param = requirements.params[name]
                assert isinstance(param, QuantizedParam)
                yield use.role, _quantized_format(param.scheme, input_format, use.tokens)


def _dense_format(spec: LinearSpec | ExpertsSpec) -> _Format:
    return _Format(value_as_json(spec.weight_dtype or spec.dtype), quantized=False)


def _experts_format(use: OpUse, scheme: Scheme | None) -> _Format:
    if scheme is None:
        return _dense_format(use.spec)
    input_format = FP8_GROUPS if use.spec.shared_weight else None  # with `w8a8_moe`
    return _quantized_format(scheme, input_format, use.tokens)


def _quantized_format(
    scheme: Scheme, input_format: ActivationFormat | None, weight_only_tokens: range
) -> _Format:
    return _Format(
        weight_type="nvfp4" if scheme.weight_type == "fp4" else scheme.weight_type,
        block_rows=scheme.block_rows,
        group_size=scheme.group_size,
        zero_points=scheme.zero_points,
        activation_type=scheme.activation_type,
        activation_min_tokens=weight_only_tokens.stop if input_format else None,
        activation_group_size=input_format.group_size if input_format else None,
    )
