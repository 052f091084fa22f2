"""vLLM's switches, translated into Turnout's settings. A VLLM_ variable that is not named here has no effect."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

LONG_CONTEXT = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
# What each variable means when it is off, and when it is on. AITER needs no switch, so "on" only leaves it allowed.
_KERNEL_VARIABLES = {
    "VLLM_ROCM_USE_AITER": ("-aiter", ""),
    "VLLM_ROCM_USE_AITER_TRITON_GEMM": ("-linear.aiter", ""),
    "VLLM_USE_FLASHINFER_MOE_MXFP4_BF16": ("-mxfp4_moe.flashinfer", "+mxfp4_moe.flashinfer"),
    "VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8": (
        "-mxfp4_moe.flashinfer_mxfp8",
        "+mxfp4_moe.flashinfer_mxfp8",
    ),
}
_CUSTOM_OPS = {"rotary_embedding": "rope", "rms_norm": "norm"}
_TRUTH = {"1": True, "true": True, "0": False, "false": False}
logger = logging.getLogger(__name__)


class Switch(NamedTuple):
    name: str
    value: str
    kernels: str = ""  # as the kernels setting would say it
    long_context: bool = False  # max_model_len may exceed what the model was made for

    @property
    def effect(self) -> str:
        if self.long_context:
            return "max_model_len may exceed the model's"
        return f"--kernels {self.kernels}" if self.kernels else "as by default"


def read_switches(compilation_config: object = None) -> list[Switch]:
    """Those that are set, in the environment or in vLLM's compilation config."""
    switches = []
    for name in (*_KERNEL_VARIABLES, LONG_CONTEXT):
        if not (value := os.environ.get(name, "").strip()):
            continue
        if (on := _TRUTH.get(value.lower())) is None:
            raise ValueError(f"{name} must be 1, 0, true or false, not {value!r}")
        kernels = _KERNEL_VARIABLES.get(name, ("", ""))[on]
        switches.append(Switch(name, value, kernels, long_context=on and name == LONG_CONTEXT))
    if items := _custom_ops(compilation_config):
        switches.append(
            Switch(
                "custom_ops",
                ",".join(items),
                ",".join(f"{op}=reference" for op in _disabled(items)),
            )
        )
    return switches


def _custom_ops(config: object) -> list[str]:
    if isinstance(config, str):
        try:
            config = json.loads(config)
        except ValueError as error:
            raise ValueError(f"compilation_config is not JSON: {error}") from error
    if config is None or (
        isinstance(config, int) and not isinstance(config, bool)
    ):  # a level of optimisation
        return []
    if not isinstance(config, Mapping):
        raise ValueError(
            f'compilation_config must be a dict such as {{"custom_ops": ["none"]}}, not {config!r}'
        )
    if others := [str(key) for key in config if key != "custom_ops"]:
        logger.warning(
            "compilation_config: only custom_ops has an effect here, and not %s", ", ".join(others)
        )
    items = config.get("custom_ops") or []
    items = [items] if isinstance(items, str) else items
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"custom_ops must be a list of strings, not {items!r}")
    return [part.strip() for item in items for part in item.split(",") if part.strip()]


def _disabled(items: list[str]) -> Iterator[str]:
    """The ops that vLLM would run in plain PyTorch."""
    if "all" in items and "none" in items:
        raise ValueError("custom_ops: give all or none, not both")
    enabled: dict[str, bool] = {}
    for item in (each for each in items if each not in ("all", "none")):
        if item[0] not in "+-" or not item[1:]:
            raise ValueError(f"custom_ops: {item!r} must be all, none, +name or -name")
        op = _CUSTOM_OPS.get(item[1:], item[1:])
        if enabled.setdefault(op, item[0] == "+") != (item[0] == "+"):
            raise ValueError(f"custom_ops: {item[1:]} is both enabled and disabled")
        if op == "silu_and_mul":
            logger.warning(
                "custom_ops: %s has no effect; it is part of linear, which --kernels reaches", item
            )
        elif op not in _CUSTOM_OPS.values():
            logger.warning(
                "custom_ops: %s has no effect; the names that do are %s",
                item,
                ", ".join(_CUSTOM_OPS),
            )
    return (op for op in _CUSTOM_OPS.values() if not enabled.get(op, "none" not in items))
