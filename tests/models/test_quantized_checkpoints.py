"""Quantized checkpoints of each family, and as publishers vary them, beside transformers."""

import pytest
import torch

from tests.support.cases import sampled
from tests.support.engines import small_llm
from tests.support.quantized.checkpoint import QuantizedCheckpoint, save_with_compressed_tensors
from tests.support.quantized.comparisons import assert_matches
from tests.support.quantized.formats import (
    FAMILY_FORMATS,
    FORMATS,
    MIXED,
    RAGGED,
    Recipe,
    preset,
    recorded,
)

O_PROJ = "model.layers.0.self_attn.o_proj"


@pytest.fixture
def check(tiny, tmp_path):
    """Compares a recipe's checkpoint with transformers, after `edit(layers)` has changed it."""

    def check_recipe(recipe, edit=lambda layers: None):
        source = tiny(recipe.family, **recipe.sizes)
        layers = recipe.quantize(source)
        edit(layers)
        checkpoint = QuantizedCheckpoint(source, layers, tmp_path)
        assert_matches(small_llm(checkpoint.folder), checkpoint.oracle)

    return check_recipe


@pytest.mark.parametrize(
    "name",
    sampled(
        FAMILY_FORMATS,
        "gpt_oss-ct_fp8_dynamic",
        "llama-ct_w4a16_asymmetric",
        "qwen2-fp8_block",
        "qwen2_5_omni-ct_w8a8",
        "qwen2_5_vl-fp8_block",
        "qwen3_vl-ct_nvfp4",
    ),
)
def test_each_family_with_its_towers(check, name):
    check(FAMILY_FORMATS[name])


def test_formats_that_differ_between_layers_and_within_merged_ones(check):
    check(MIXED)


@pytest.mark.parametrize("name", sampled(["FP8", "FP8_BLOCK", "W8A8", "NVFP4"], "FP8_BLOCK"))
def test_a_quantized_head(check, name):
    def edit(layers):
        assert "lm_head" in layers.dequantized

    check(Recipe("qwen3", RAGGED, preset(name, ignore=())), edit)


@pytest.mark.parametrize(
    "ignore",
    [[], ["head", "layers.0.attn.o_proj"], ["lm_head", O_PROJ, "re:.*mlp"]],
    ids=["omits", "misspells", "names quantized layers"],
)
def test_the_tensors_decide_where_the_ignore_list_is_wrong(check, ignore):
    def edit(layers):
        layers.config["quantization_config"]["ignore"] = ignore

    check(Recipe("qwen3", RAGGED, preset("W4A16", ignore=["lm_head", O_PROJ])), edit)


@pytest.mark.parametrize("unconverted", [["visual"], None], ids=["listed", "omitted"])
def test_awq_beside_a_16_bit_tower(check, unconverted):
    def edit(layers):
        layers.config["quantization_config"]["modules_to_not_convert"] = unconverted

    check(recorded("awq", "qwen2_5_vl"), edit)


def fp8_as_transformers_names_it(layers):
    names = {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}
    for layer in layers.dequantized:
        for old, new in names.items():
            layers.tensors[f"{layer}.{new}"] = layers.tensors.pop(f"{layer}.{old}")
    layers.config["quantization_config"]["weight_block_size"] = None


def scales_in_float32(layers):
    for name, tensor in layers.tensors.items():
        if "scale" in name:
            layers.tensors[name] = tensor.float()


def only_the_separate_config_file(layers):
    del layers.config["quantization_config"]
    assert layers.files


def only_config_json(layers):
    layers.files.clear()


def awq_with_its_older_keys(layers):
    older = dict(quant_method="awq", w_bit=4, q_group_size=128, zero_point=True, version="GEMM")
    layers.config["quantization_config"] = older


def gptq_with_a_zero_bias_in_every_layer(layers):
    for layer, weight in layers.dequantized.items():
        layers.tensors.setdefault(f"{layer}.bias", torch.zeros(len(weight), dtype=torch.float16))


def gptq_without_group_indices(layers):
    for layer in layers.dequantized:
        del layers.tensors[f"{layer}.g_idx"]


def gptq_that_wrongly_declares_its_head(layers):
    """auto-round can write this."""
    layers.config["quantization_config"]["lm_head"] = True


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("fp8_tensor", fp8_as_transformers_names_it),
        ("fp8_block", scales_in_float32),
        ("ct_w4a16", scales_in_float32),
        ("modelopt_fp8", only_the_separate_config_file),
        ("modelopt_nvfp4", only_the_separate_config_file),
        ("modelopt_nvfp4", only_config_json),
        ("awq", awq_with_its_older_keys),
        ("gptq", gptq_with_a_zero_bias_in_every_layer),
        ("gptq", gptq_without_group_indices),
        ("gptq", gptq_that_wrongly_declares_its_head),
    ],
)
def test_what_other_writers_do_differently(check, name, edit):
    check(FORMATS[name], edit)


@pytest.mark.parametrize("family", sampled(["qwen2_5_vl", "qwen3_vl", "llama"], "qwen2_5_vl"))
def test_a_checkpoint_saved_by_transformers(tiny, tmp_path, family):
    """Its layers and its ignore list then have the names that they do in published checkpoints."""
    ignore = ["lm_head", "re:.*visual.blocks.*mlp"]
    oracle = save_with_compressed_tensors(tiny(family), tmp_path, {"Linear": "W4A16"}, ignore)
    assert_matches(small_llm(tmp_path), oracle)
