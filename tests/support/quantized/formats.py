"""The checkpoint formats that the tests cover, each with a tiny model to show it on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.support.quantized.layers import QuantizedLayers, linear_weights
from tests.support.quantized.recorded import read_record
from tests.support.tiny import FAMILIES
from tests.support.tiny_towers import Json

# No size is a multiple of 128, and k and v begin inside a block. Two ranks cannot halve the MLP
# at a group's edge.
RAGGED = dict(
    num_hidden_layers=1,
    hidden_size=160,
    intermediate_size=224,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=32,
)
# Every size is a multiple of 128, as in published models. Some kernels take no others.
# o_proj and down_proj have one shape, so they are compiled once.
ALIGNED = dict(
    num_hidden_layers=2,
    hidden_size=256,
    intermediate_size=256,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
)
# The records' sizes are multiples of 128 too, but as small as they can be.
RECORDED = dict(
    num_hidden_layers=1,
    hidden_size=128,
    intermediate_size=128,
    num_attention_heads=2,
    num_key_value_heads=1,
)
UNQUANTIZED = (
    "re:.*lm_head",
    "re:.*router",
    r"re:.*\.(shared_expert_)?gate$",
    "re:talker",
    "re:token2wav",
)


class ActivationQuant(NamedTuple):
    """The 8-bit activations that a checkpoint declares."""

    dtype: torch.dtype
    group_size: int | None = None  # None for one scale a token


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to make one quantized checkpoint."""

    family: str
    sizes: Json  # changes to the family's tiny config
    quantize: Callable[[Path], QuantizedLayers]  # given the tiny checkpoint
    activation_quant: ActivationQuant | None = None


FP8_BY_TOKEN = ActivationQuant(torch.float8_e4m3fn)
FP8_BY_GROUP = ActivationQuant(torch.float8_e4m3fn, 128)
INT8_BY_TOKEN = ActivationQuant(torch.int8)


def compressed_tensors(
    source: Path,
    presets: Mapping[str, str],
    ignore: Sequence[str] = UNQUANTIZED,
    group_size: int = 32,
) -> QuantizedLayers:
    """Quantizes a checkpoint's layers with one of the library's presets for each target."""
    library = pytest.importorskip("tests.support.quantized.compressed")  # a slow import
    return library.compress_weights(linear_weights(source), presets, ignore, group_size)


def preset(name: str, **options: object) -> Callable[[Path], QuantizedLayers]:
    """Returns a function that quantizes the linear layers with a preset of compressed-tensors."""
    return partial(compressed_tensors, presets={"Linear": name}, **options)


def fp8_block(source: Path) -> QuantizedLayers:
    """Returns Qwen's format, which transformers writes only on a GPU.

    It is the block format of compressed-tensors under other names.
    """
    layers = preset("FP8_BLOCK")(source)
    tensors = {
        name.replace("weight_scale", "weight_scale_inv"): tensor
        for name, tensor in layers.tensors.items()
    }
    config = dict(
        quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]
    )
    return replace(layers, tensors=tensors, config=dict(quantization_config=config))


def fp8_tensor(source: Path) -> QuantizedLayers:
    """Returns AutoFP8's format: the static one of compressed-tensors, with scalars in float32."""
    layers = preset("FP8")(source)
    tensors = {
        name: tensor.float().squeeze() if name.endswith("_scale") else tensor
        for name, tensor in layers.tensors.items()
    }
    config = dict(quant_method="fp8", activation_scheme="static", ignored_layers=["lm_head"])
    return replace(layers, tensors=tensors, config=dict(quantization_config=config))


def recorded(
    name: str, family: str, activation_quant: ActivationQuant | None = None, **sizes: int
) -> Recipe:
    """Returns the recipe of a record. Its layers fit any family that has the same sizes."""
    return Recipe(family, RECORDED | sizes, lambda source: read_record(name), activation_quant)


def _written_formats(sizes: Json, group_size: int) -> dict[str, Recipe]:
    recipe = partial(Recipe, "qwen3", sizes)
    return dict(
        fp8_block=recipe(fp8_block, FP8_BY_GROUP),
        fp8_tensor=recipe(fp8_tensor, FP8_BY_TOKEN),
        ct_fp8_dynamic=recipe(preset("FP8_DYNAMIC"), FP8_BY_TOKEN),
        ct_fp8_static=recipe(preset("FP8"), FP8_BY_TOKEN),
        ct_fp8_block=recipe(preset("FP8_BLOCK"), FP8_BY_GROUP),
        ct_w8a8=recipe(preset("W8A8"), INT8_BY_TOKEN),
        ct_w4a16=recipe(preset("W4A16", group_size=group_size)),
        ct_w4a16_asymmetric=recipe(preset("W4A16_ASYM", group_size=group_size)),
        ct_nvfp4=recipe(preset("NVFP4")),
    )


_RECORDED_FORMATS = dict(
    modelopt_fp8=recorded("modelopt_fp8", "llama", FP8_BY_TOKEN, intermediate_size=100),
    modelopt_nvfp4=recorded("modelopt_nvfp4", "qwen3", intermediate_size=144),
    awq=recorded("awq", "qwen2"),
    gptq=recorded("gptq", "qwen2", intermediate_size=160),  # the last group is short
    gptq_asymmetric=recorded("gptq_asymmetric", "llama", hidden_size=64, intermediate_size=96),
)
FORMATS = _written_formats(RAGGED, group_size=32) | _RECORDED_FORMATS
ALIGNED_FORMATS = _written_formats(ALIGNED, group_size=128) | _RECORDED_FORMATS
# Its config asks for an FP8 KV cache, and it has the scales.
MODELOPT_KV_CACHE = recorded("modelopt_kv_cache", "llama", hidden_size=64, intermediate_size=32)

# Between them, the layers have every preset. The second layer's merged parts differ in their
# scales' shapes, and the third's in their codes. Its k_proj and up_proj are not quantized.
_MIXED_PRESETS = {
    r"re:.*\.0\.self_attn\.[qkv]_proj": "W4A16_ASYM",
    r"re:.*\.0\.self_attn\.o_proj": "FP8_BLOCK",
    r"re:.*\.0\.mlp\.(gate|up)_proj": "NVFP4",
    r"re:.*\.0\.mlp\.down_proj": "W4A16_ASYM",
    r"re:.*\.1\.self_attn\.q_proj": "FP8_BLOCK",
    r"re:.*\.1\.self_attn\.k_proj": "FP8_DYNAMIC",
    r"re:.*\.1\.self_attn\.v_proj": "FP8",
    r"re:.*\.1\.self_attn\.o_proj": "NVFP4",
    r"re:.*\.1\.mlp\.gate_proj": "W4A16",
    r"re:.*\.1\.mlp\.up_proj": "W4A16_ASYM",
    r"re:.*\.1\.mlp\.down_proj": "FP8_BLOCK",
    r"re:.*\.2\.self_attn\.(q|o)_proj": "W8A8",
    r"re:.*\.2\.self_attn\.v_proj": "W4A16",
    r"re:.*\.2\.mlp\.(gate|down)_proj": "FP8",
    "lm_head": "W4A16_ASYM",
}
MIXED = Recipe(
    "qwen2",
    dict(num_hidden_layers=3, hidden_size=192, num_attention_heads=6, intermediate_size=224),
    partial(compressed_tensors, presets=_MIXED_PRESETS, ignore=()),
)

# Qwen2.5's tiny vision MLP is 84 wide. As with the published 3420, no group divides that.
_WITHOUT_GROUPS = (*UNQUANTIZED, "re:.*visual.*down_proj")
_FAMILY_QUANTIZERS = dict(
    fp8_block=fp8_block,
    ct_fp8_dynamic=preset("FP8_DYNAMIC"),
    ct_w8a8=preset("W8A8"),
    ct_w4a16_asymmetric=preset("W4A16_ASYM", ignore=_WITHOUT_GROUPS),
    ct_nvfp4=preset("NVFP4", ignore=_WITHOUT_GROUPS),
)


def _family_recipe(family: str, quantize: Callable[[Path], QuantizedLayers]) -> Recipe:
    def leaving_the_experts(source: Path) -> QuantizedLayers:
        layers = quantize(source)
        config = layers.config["quantization_config"]
        if config["quant_method"] == "fp8":
            config["modules_to_not_convert"] = ["mlp.experts"]
        else:
            config["ignore"].append("re:.*experts")
        return layers

    return Recipe(family, {}, leaving_the_experts if family == "gpt_oss" else quantize)


# Each family at its usual sizes, with its towers quantized too. gpt-oss keeps its MXFP4 experts.
FAMILY_FORMATS = {
    f"{family}-{name}": _family_recipe(family, quantize)
    for family in FAMILIES
    for name, quantize in _FAMILY_QUANTIZERS.items()
}
