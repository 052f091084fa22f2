"""Finds a checkpoint's quantization config, in config.json or in a file of the quantizer's own."""

from collections.abc import Mapping
from typing import Any, Literal

from turnout import validation
from turnout.checkpoint.files import QUANTIZATION_FILES, ModelFiles
from turnout.config.family import Family
from turnout.config.quantization import QuantizationConfig
from turnout.models.hf_config.sections import Sections

_UNNAMED = "of an unnamed kind"


def read_quantization_config(
    sections: Sections, files: ModelFiles, family: Family
) -> QuantizationConfig | None:
    """Returns the checkpoint's quantization config, or None if it has none."""
    values, source = _read_values(sections, files)
    method = str(values.get("quant_method") or _UNNAMED).lower() if values else None
    _check_mxfp4(method, family)
    if method is None:
        return None
    return QuantizationConfig(method, source, values, _read_kv_cache(values))


def _read_values(sections: Sections, files: ModelFiles) -> tuple[dict[str, Any], str]:
    """Returns the outermost quantization_config over the quantizer's file, and their source."""
    stated = next(filter(None, map(_stated_config, sections)), None)
    values = validation.mapping("quantization_config", stated)
    for name, method in QUANTIZATION_FILES.items():
        if str(values.get("quant_method") or method).lower() != method:
            continue
        content = files.json(name)
        if content:
            own_values = validation.mapping(name, content.get("quantization", content))
            source = f"config.json and {name}" if values else name
            return {"quant_method": method, **own_values, **values}, source
    return values, "config.json"


def _stated_config(level: Mapping[str, Any]) -> object:
    """Returns one level's quantization_config, which LLM Compressor used to give another name."""
    older = level["compression_config"]
    describes_layers = isinstance(older, Mapping) and older.get("config_groups")
    return level["quantization_config"] or (older if describes_layers else None)


def _check_mxfp4(method: str | None, family: Family) -> None:
    """Refuses MXFP4 for any other model than gpt-oss."""
    if method == "mxfp4" and "gpt_oss" not in family.model_types:
        raise ValueError(
            "quantization_config: quantization mxfp4 is not supported, "
            "except for the experts of gpt-oss"
        )


def _read_kv_cache(values: Mapping[str, Any]) -> Literal["fp8", "other"] | None:
    """Returns the kind of KV cache that the config names."""
    scheme = values.get("kv_cache_quant_algo") or values.get("kv_cache_scheme")
    if not scheme:
        return None
    if isinstance(scheme, Mapping):
        is_fp8 = scheme.get("type") == "float" and scheme.get("num_bits") == 8
    else:  # ModelOpt names the type, and AutoFP8 says only that the scales are static.
        is_fp8 = str(scheme).lower() in ("fp8", "static")
    return "fp8" if is_fp8 else "other"
