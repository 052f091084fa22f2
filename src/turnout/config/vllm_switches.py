"""Translates vLLM's environment variables and kernel switches into Turnout's settings.

`vllm_variables.py` has the variables that are refused.
"""

import json
import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

LONG_CONTEXT = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
_PREFER_MXFP8 = "+mxfp4_moe.flashinfer_mxfp8"
_MXFP8_EXPERTS = {"moe": {"activation": "mxfp8"}}  # a quantization_config for gpt-oss


class _KernelOverrides(NamedTuple):
    """What a variable means when it is off and when it is on, in the syntax of --kernels."""

    off: str
    on: str


_KERNEL_VARIABLES = {
    # AITER needs no switch, so "on" only leaves it allowed.
    "VLLM_ROCM_USE_AITER": _KernelOverrides(off="-aiter", on=""),
    "VLLM_ROCM_USE_AITER_TRITON_GEMM": _KernelOverrides(off="-linear.aiter", on=""),
    "VLLM_USE_FLASHINFER_MOE_MXFP4_BF16": _KernelOverrides(
        off="-mxfp4_moe.flashinfer", on="+mxfp4_moe.flashinfer"
    ),
    "VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8": _KernelOverrides(
        off="-mxfp4_moe.flashinfer_mxfp8", on=_PREFER_MXFP8
    ),
}
_CUSTOM_OPS = {"rotary_embedding": "rope", "rms_norm": "norm"}  # vLLM's names, with Turnout's
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}

logger = logging.getLogger(__name__)


class Switch(NamedTuple):
    """One of vLLM's switches that the user has set, and what it means here."""

    name: str
    value: str
    kernels: str = ""  # in the syntax of --kernels
    long_context: bool = False  # max_model_len may exceed what the model was made for.

    @property
    def effect(self) -> str:
        """What the switch does, as `explain` words it."""
        if self.long_context:
            return "max_model_len may exceed the model's"
        return f"--kernels {self.kernels}" if self.kernels else "as by default"


def read_switches(
    compilation_config: object = None, quantization_config: Mapping[str, object] | None = None
) -> list[Switch]:
    """Returns the switches that are set, in the environment or in vLLM's configs."""
    switches = []
    for name in (*_KERNEL_VARIABLES, LONG_CONTEXT):
        value = os.environ.get(name, "").strip()
        if value:
            switches.append(_read_variable(name, value))
    switches += read_config_switches(compilation_config, quantization_config)
    for entry in _read_custom_ops(compilation_config):
        _warn_if_no_effect(entry)
    return switches


def read_config_switches(
    compilation_config: object, quantization_config: Mapping[str, object] | None
) -> list[Switch]:
    """Returns the switches in vLLM's configs. Raises ValueError for a config that is refused."""
    switches = []
    custom_ops = _read_custom_ops(compilation_config)
    if custom_ops:
        kernels = ",".join(f"{op}=reference" for op in _disabled_ops(custom_ops))
        switches.append(Switch("custom_ops", value=",".join(custom_ops), kernels=kernels))

    if quantization_config == _MXFP8_EXPERTS:
        name = "quantization_config.moe.activation"
        switches.append(Switch(name, value="mxfp8", kernels=_PREFER_MXFP8))
    elif quantization_config:
        raise ValueError(
            f"quantization_config is not supported, except {json.dumps(_MXFP8_EXPERTS)}"
        )
    return switches


def parse_boolean(name: str, value: str) -> bool:
    """Returns whether a variable with this value is on."""
    is_on = _BOOLEANS.get(value.lower())
    if is_on is None:
        raise ValueError(f"{name} must be 1, 0, true or false, not {value!r}")
    return is_on


def _read_variable(name: str, value: str) -> Switch:
    is_on = parse_boolean(name, value)
    if name == LONG_CONTEXT:
        return Switch(name, value, long_context=is_on)
    overrides = _KERNEL_VARIABLES[name]
    return Switch(name, value, kernels=overrides.on if is_on else overrides.off)


def _read_custom_ops(config: object) -> list[str]:
    """Returns the entries of a compilation config's `custom_ops`, such as "none" or "+rms_norm"."""
    if isinstance(config, str):
        try:
            config = json.loads(config)
        except ValueError as error:
            raise ValueError(f"compilation_config is not JSON: {error}") from error
    is_optimization_level = isinstance(config, int) and not isinstance(config, bool)
    if config is None or is_optimization_level:
        return []
    if not isinstance(config, Mapping):
        raise ValueError(
            f'compilation_config must be a dict such as {{"custom_ops": ["none"]}}, not {config!r}'
        )

    items = config.get("custom_ops") or []
    if isinstance(items, str):
        items = [items]
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"custom_ops must be a list of strings, not {items!r}")
    entries = ",".join(items).split(",")  # An item may hold several entries.
    return [entry.strip() for entry in entries if entry.strip()]


def _disabled_ops(custom_ops: list[str]) -> list[str]:
    """Returns the ops that vLLM would run in plain PyTorch with these `custom_ops`."""
    if "all" in custom_ops and "none" in custom_ops:
        raise ValueError("custom_ops: give all or none, not both")

    is_enabled: dict[str, bool] = {}
    for entry in custom_ops:
        if entry in ("all", "none"):
            continue
        sign = entry[0]
        name = entry[1:]
        if sign not in "+-" or not name:
            raise ValueError(f"custom_ops: {entry!r} must be all, none, +name or -name")
        op = _CUSTOM_OPS.get(name, name)
        enable = sign == "+"
        if op in is_enabled and is_enabled[op] != enable:
            raise ValueError(f"custom_ops: {name} is both enabled and disabled")
        is_enabled[op] = enable

    enabled_by_default = "none" not in custom_ops
    return [op for op in _CUSTOM_OPS.values() if not is_enabled.get(op, enabled_by_default)]


def _warn_if_no_effect(entry: str) -> None:
    if entry in ("all", "none"):
        return
    op = _CUSTOM_OPS.get(entry[1:], entry[1:])
    if op == "silu_and_mul":
        logger.warning(
            "custom_ops: %s has no effect; it is part of linear, which --kernels reaches", entry
        )
    elif op not in _CUSTOM_OPS.values():
        logger.warning(
            "custom_ops: %s has no effect; the names that do are %s", entry, ", ".join(_CUSTOM_OPS)
        )


def pinned_date() -> str | None:
    """Returns what replaces today's date in gpt-oss's system message, if anything does."""
    return os.environ.get("VLLM_SYSTEM_START_DATE")
