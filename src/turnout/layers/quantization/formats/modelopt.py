"""NVIDIA's ModelOpt: FP8 and NVFP4."""

from collections.abc import Mapping
from typing import Any

from turnout.layers.quantization.common_schemes import NVFP4_GROUP_SIZE, ByteScheme, Nvfp4Scheme
from turnout.layers.quantization.options import is_listed, read_names, supported
from turnout.layers.quantization.scheme import CheckpointFormat, Declaration, Scheme

_SCHEMES: dict[str, Scheme] = {
    "fp8": ByteScheme(weight_type="fp8", activation_type="fp8", block_rows=None, static_input=True),
    "nvfp4": Nvfp4Scheme(
        codes_name="weight",
        global_scale_name="weight_scale_2",
        divides=False,
        static_input=True,
        input_scale_name="input_scale",
    ),
}


def _read_config(config: Mapping[str, Any]) -> Declaration:
    quantizes_cache = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    if quantizes_cache and config.get("quant_algo") is None:
        return Declaration()
    algorithm = supported(config, "quant_algo", *_SCHEMES)
    if algorithm == "nvfp4":
        supported(config, "group_size", NVFP4_GROUP_SIZE, None)
    scheme = _SCHEMES[algorithm]
    ignored = read_names(config, "exclude_modules", "ignore")
    return Declaration([scheme], lambda layer: None if is_listed(layer, ignored) else scheme)


FORMAT = CheckpointFormat(("modelopt", "modelopt_fp4"), _read_config)
