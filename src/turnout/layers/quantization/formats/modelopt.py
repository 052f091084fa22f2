"""NVIDIA's ModelOpt: FP8 and NVFP4, in all of a model's layers or mixed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from turnout import validation
from turnout.layers.quantization.common_schemes import NVFP4_GROUP_SIZE, ByteScheme, Nvfp4Scheme
from turnout.layers.quantization.options import is_listed, read_names, supported
from turnout.layers.quantization.scheme import CheckpointFormat, Declaration, LayerName, Scheme

_NVFP4 = Nvfp4Scheme(
    codes_name="weight",
    global_scale_name="weight_scale_2",
    divides=False,
    static_input=True,
    input_scale_name="input_scale",
)
_SCHEMES: dict[str, Scheme] = {
    "fp8": ByteScheme(weight_type="fp8", activation_type="fp8", block_rows=None, static_input=True),
    "nvfp4": _NVFP4,
    "w4a16_nvfp4": replace(_NVFP4, static_input=False),
}
_MIXED = "mixed_precision"


def _read_config(config: Mapping[str, Any]) -> Declaration:
    quantizes_cache = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    if quantizes_cache and config.get("quant_algo") is None:
        return Declaration()
    if supported(config, "quant_algo", *_SCHEMES, _MIXED) == _MIXED:
        return _read_mixed_precision(config)
    scheme = _read_scheme(config)
    ignored = read_names(config, "exclude_modules", "ignore")
    return Declaration([scheme], lambda layer: None if is_listed(layer, ignored) else scheme)


def _read_mixed_precision(config: Mapping[str, Any]) -> Declaration:
    """Reads `quantized_layers`, whose keys name a layer or a module around it, such as experts."""
    entries = validation.mapping("quantized_layers", config.get("quantized_layers"))
    if not entries:
        raise ValueError("quantized_layers is empty")
    schemes = {
        module: _read_scheme(validation.mapping(module, entry)) for module, entry in entries.items()
    }

    def predict(layer: LayerName) -> Scheme | None:
        for spelling in layer.spellings:
            module = spelling
            while module:
                if module in schemes:
                    return schemes[module]
                module = module.rpartition(".")[0]
        return None

    return Declaration(list(dict.fromkeys(schemes.values())), predict)


def _read_scheme(settings: Mapping[str, Any]) -> Scheme:
    """Returns the scheme of a whole config, or of one entry in `quantized_layers`."""
    scheme = _SCHEMES[supported(settings, "quant_algo", *_SCHEMES)]
    if scheme.weight_type == "fp4":
        supported(settings, "group_size", NVFP4_GROUP_SIZE, None)
    return scheme


FORMAT = CheckpointFormat(("modelopt", "modelopt_fp4", "modelopt_mixed"), _read_config)
