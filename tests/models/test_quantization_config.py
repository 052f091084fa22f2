"""What a quantized model's config alone decides: its formats, its memory and its refusals."""

import json
from dataclasses import replace

import pytest
import torch

from tests.support.described import GIB, H100, card, setup_for
from tests.support.quantization_configs import (
    CONFIGS,
    FP8_TOKENS,
    FP8_WEIGHTS,
    INT4_WEIGHTS,
    INT8_TOKENS,
    INT8_WEIGHTS,
    NVFP4_WEIGHTS,
    compressed,
    products_by_role,
    w4a16,
    weightless,
)
from turnout.config.engine import EngineConfig
from turnout.distributed.rank_info import RankInfo
from turnout.engine.startup.memory import plan_memory
from turnout.engine.startup.model_setup import make_setup, setup_as_json
from turnout.layers.quantization.online import ONLINE_SCHEMES
from turnout.layers.sharding import TPInfo
from turnout.platforms.presets import PRESETS

QWEN3_8B = dict(
    hidden_size=4096,
    intermediate_size=12288,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151936,
)
DECODER_ROLES = {"qkv", "attention output", "gate and up", "down"}
AWQ = CONFIGS["awq"]
GPTQ = CONFIGS["gptq"]
FP8_BLOCK = CONFIGS["fp8_block"]
MIXED = dict(quant_method="modelopt", quant_algo="MIXED_PRECISION")
MIXED_LAYERS = {
    "model.layers.0.self_attn.o_proj": dict(quant_algo="FP8"),
    "model.layers.1.mlp": dict(quant_algo="W4A16_NVFP4", group_size=16),
}


@pytest.fixture
def configured(tiny, tmp_path):
    """Returns a folder with a family's tiny config, a quantization config and other changes."""

    def folder(config, family="qwen3", **changes):
        return weightless(tiny(family), tmp_path / family, config, **changes)

    return folder


def uses_of(setup, op_name):
    return [use for use in setup.requirements.op_uses if use.op.name == op_name]


@pytest.mark.parametrize(
    ("name", "weight_type", "group_size", "scale_dtype", "zero_points", "quantizes_activations"),
    [
        ("fp8_block", "fp8", 128, torch.bfloat16, False, True),
        ("fp8_tensor", "fp8", None, torch.float32, False, True),
        ("ct_fp8", "fp8", None, torch.float32, False, True),
        ("ct_w8a8", "int8", None, torch.float32, False, True),
        ("ct_w4a16", "int4", 32, torch.bfloat16, False, False),
        ("ct_w4a16_asymmetric", "int4", 32, torch.bfloat16, True, False),
        ("ct_nvfp4", "fp4", 16, torch.float8_e4m3fn, False, False),
        ("modelopt_fp8", "fp8", None, torch.float32, False, True),
        ("modelopt_nvfp4", "fp4", 16, torch.float8_e4m3fn, False, False),
        ("awq", "int4", 128, torch.bfloat16, True, False),
        ("gptq", "int4", 128, torch.bfloat16, False, False),
    ],
)
def test_each_format_s_layers(
    configured, name, weight_type, group_size, scale_dtype, zero_points, quantizes_activations
):
    setup = setup_for(configured(CONFIGS[name]))
    products = products_by_role(setup)
    assert set(products) == DECODER_ROLES
    for spec in products.values():
        assert (spec.weight_type, spec.group_size) == (weight_type, group_size)
        assert (spec.scale_dtype, spec.zero_points) == (scale_dtype, zero_points)
        assert spec.shared_weight == quantizes_activations
    assert bool(uses_of(setup, "w8a8_linear")) == quantizes_activations
    assert setup_as_json(setup)["model"]["quantization"] == CONFIGS[name]["quant_method"]


@pytest.mark.parametrize(
    ("config", "platform", "dtype"),
    [
        (FP8_BLOCK, H100, "float32"),
        (FP8_BLOCK, PRESETS["a100"], "auto"),
        (FP8_BLOCK, PRESETS["cpu"], "auto"),
        (compressed("float", FP8_WEIGHTS), H100, "auto"),
    ],
)
def test_activations_are_quantized_only_if_declared_and_the_device_gains(
    configured, config, platform, dtype
):
    setup = setup_for(configured(config), platform, dtype=dtype)
    assert not uses_of(setup, "w8a8_linear")
    assert not any(spec.shared_weight for spec in products_by_role(setup).values())


@pytest.mark.parametrize(
    ("config", "family", "roles"),
    [
        (FP8_BLOCK | dict(modules_to_not_convert=["mlp"]), "qwen3", {"qkv", "attention output"}),
        (FP8_BLOCK | dict(ignored_layers=["visual"]), "qwen3_vl", DECODER_ROLES),
        (w4a16() | dict(ignore=["lm_head", "re:model.visual.*"]), "qwen2_5_vl", DECODER_ROLES),
        (w4a16() | dict(ignore=["re:visual.*"]), "qwen3_vl", DECODER_ROLES),  # whose head is tied
        (w4a16() | dict(ignore=[]), "qwen3", {*DECODER_ROLES, "output head"}),
        (compressed("pack", INT4_WEIGHTS, targets=["re:.*down_proj"]), "qwen3", {"down"}),
        (AWQ, "qwen2_5_omni", DECODER_ROLES),
        (AWQ | dict(modules_to_not_convert=[".mlp."]), "qwen3", {"qkv", "attention output"}),
        (MIXED | dict(quantized_layers=MIXED_LAYERS), "qwen3", DECODER_ROLES - {"qkv"}),
        (GPTQ | dict(lm_head=True), "qwen3", {*DECODER_ROLES, "output head"}),
        (GPTQ | dict(dynamic={"-:.*attn.*": {}}), "qwen3", {"gate and up", "down"}),
        (
            CONFIGS["modelopt_fp8"] | dict(ignore=["lm_head", "model.layers.*.self_attn*"]),
            "qwen3",
            {"gate and up", "down"},
        ),
        (
            compressed("float", FP8_WEIGHTS, targets=["re:.*self_attn.*"]),
            "gpt_oss",
            {"qkv", "attention output"},
        ),
    ],
)
def test_the_config_s_lists_predict_which_layers_are_quantized(configured, config, family, roles):
    assert set(products_by_role(setup_for(configured(config, family)))) == roles


@pytest.mark.parametrize(
    ("config", "plain"),
    [
        (w4a16() | dict(sparsity_config=dict(format="dense", global_sparsity=0.14)), w4a16()),
        (compressed("pack", dict(num_bits=4, group_size=32)), w4a16()),
        (compressed("int", dict(group_size=-1), dict(dynamic=True)), CONFIGS["ct_w8a8"]),
        (compressed("pack", INT4_WEIGHTS, targets=["re:^(?!.*embed).*proj$"]), w4a16()),
        (GPTQ | dict(desc_act=True, static_groups=True), GPTQ),
        (GPTQ | dict(desc_act=True, meta=dict(static_groups=True)), GPTQ),
    ],
)
def test_other_ways_to_declare_the_same_layers(configured, config, plain):
    products = products_by_role(setup_for(configured(config)))
    assert products == products_by_role(setup_for(configured(plain)))


def test_the_config_may_be_under_llm_compressor_s_older_key(configured):
    setup = setup_for(configured(None, compression_config=w4a16()))
    assert set(products_by_role(setup)) == DECODER_ROLES
    only_pruned = dict(sparsity_config=dict(format="dense"))
    assert not products_by_role(setup_for(configured(None, compression_config=only_pruned)))


def test_gptq_s_patterns_change_some_layers(configured):
    config = GPTQ | dict(dynamic={"+:.*down_proj": dict(group_size=32, sym=False)})
    products = products_by_role(setup_for(configured(config)))
    assert (products["down"].group_size, products["down"].zero_points) == (32, True)
    assert (products["qkv"].group_size, products["qkv"].zero_points) == (128, False)


@pytest.mark.parametrize(
    ("file", "content", "weight_type"),
    [
        ("quantize_config.json", dict(bits=4, group_size=32), "int4"),
        ("quant_config.json", dict(w_bit=4, q_group_size=32, version="GEMM"), "int4"),
        ("hf_quant_config.json", dict(quantization=dict(quant_algo="NVFP4")), "fp4"),
    ],
)
def test_the_config_may_be_in_the_quantizer_s_own_file(configured, file, content, weight_type):
    folder = configured(None)
    (folder / file).write_text(json.dumps(content))
    assert products_by_role(setup_for(folder))["down"].weight_type == weight_type

    (folder / file).write_text(json.dumps(dict(bits=2, quant_algo="INT2")))
    with pytest.raises(ValueError, match=f"is not supported as it stands in {file}: "):
        setup_for(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(quant_method="bitsandbytes"), "bitsandbytes is not supported; .* awq, compressed"),
        (dict(bits=4), "quantization of an unnamed kind is not supported"),
        (FP8_BLOCK | dict(fmt="e5m2"), 'fmt is "e5m2"'),
        (FP8_BLOCK | dict(scale_fmt="ue8m0"), 'scale_fmt is "ue8m0"'),
        (FP8_BLOCK | dict(weight_block_size=[128]), "weight_block_size must be a list of two"),
        (FP8_BLOCK | dict(weight_block_size=[128, 0]), "weight_block_size must be an integer"),
        (FP8_BLOCK | dict(ignored_layers="lm_head"), "ignored_layers must be a list of names"),
        (FP8_BLOCK | dict(weight_scale_semantics="inverse"), 'weight_scale_semantics is "inverse"'),
        (FP8_BLOCK | dict(modules_to_convert=["embed_tokens"]), "modules_to_convert is"),
        (w4a16(actorder="group"), 'actorder is "group"'),
        (w4a16(num_bits=3), "num_bits is 3, but Turnout supports only 4 or 8"),
        (w4a16(num_bits=8), 'format is "pack-quantized"'),
        (w4a16(group_size=None), "group_size must be an integer"),
        (w4a16() | dict(transform_config=dict(config_groups=1)), "transform_config is"),
        (w4a16() | dict(sparsity_config=dict(format="sparse-24-bitmask")), "sparsity_config is"),
        (w4a16() | dict(format="marlin-24"), 'format is "marlin-24"'),
        (w4a16() | dict(format="dense"), 'format is "dense"'),
        (w4a16() | dict(ignore=["re:("]), "is not a regular expression"),
        (w4a16() | dict(config_groups={}), "config_groups is empty"),
        (w4a16() | dict(config_groups=dict(FP8=["Linear"])), "FP8 must be a dict"),
        (compressed("pack", INT4_WEIGHTS, FP8_TOKENS), "input_activations is {"),
        (compressed("pack", INT4_WEIGHTS, targets=["Embedding"]), "embeddings must not be"),
        (compressed("float", FP8_WEIGHTS, INT8_TOKENS), 'input_activations.type is "int"'),
        (compressed("int", INT8_WEIGHTS | dict(symmetric=False)), "symmetric is false"),
        (compressed("mxfp4-pack", NVFP4_WEIGHTS), 'format is "mxfp4-pack-quantized"'),
        (compressed("nvfp4-pack", NVFP4_WEIGHTS | dict(group_size=32)), "group_size is 32"),
        (CONFIGS["modelopt_fp8"] | dict(quant_algo="W4A8_AWQ"), 'quant_algo is "W4A8_AWQ"'),
        (MIXED, "quantized_layers is empty"),
        (MIXED | dict(quantized_layers=dict(lm_head=dict(quant_algo="MXFP8"))), 'is "MXFP8"'),
        (AWQ | dict(bits=3), "bits is 3, but Turnout supports only 4"),
        (AWQ | dict(version="gemv"), 'version is "gemv"'),
        (AWQ | dict(backend="llm-awq"), "backend is llm-awq"),
        (AWQ | dict(rotation="hadamard"), 'rotation is "hadamard"'),
        (GPTQ | dict(adapter=dict(name="lora")), "adapter is {"),
        (GPTQ | dict(bits=8), "bits is 8"),
        (GPTQ | dict(desc_act=True), "desc_act is true"),
        (GPTQ | dict(checkpoint_format="marlin"), 'checkpoint_format is "marlin"'),
        (GPTQ | dict(dynamic={"+:.*mlp.*": dict(bits=8)}), "bits is 8"),
    ],
)
def test_other_variants_are_refused_by_name_without_the_weights(configured, config, message):
    with pytest.raises(ValueError, match=message) as refusal:
        setup_for(configured(config))
    assert "\n" not in str(refusal.value)


def test_4_bit_weights_need_an_even_number_of_inputs(configured):
    with pytest.raises(
        ValueError, match=r"layers\.0\.mlp\.down_proj has 4-bit weights, which need"
    ):
        setup_for(configured(w4a16(), intermediate_size=191))


@pytest.mark.parametrize(
    ("changes", "is_fp8"),
    [
        ({}, False),
        (dict(kv_cache_scheme=dict(num_bits=8, type="float", strategy="tensor")), True),
        (dict(kv_cache_scheme=dict(num_bits=8, type="int")), False),
        (dict(kv_cache_quant_algo="FP8"), True),
        (dict(kv_cache_quant_algo="NVFP4"), False),
    ],
)
def test_any_kv_cache_scheme_loads_with_a_16_bit_cache(configured, changes, is_fp8):
    setup = setup_for(configured(CONFIGS["modelopt_fp8"] | changes))
    assert setup.model_config.fp8_kv_cache == is_fp8


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("awq", "awq"),
        ("awq", "awq_marlin"),
        ("gptq", "gptq_marlin"),
        ("ct_w4a16", "compressed-tensors"),
        ("modelopt_fp8", "modelopt"),
        ("modelopt_nvfp4", "modelopt_fp4"),
        ("fp8_block", "fp8"),
        ("ct_fp8", "fp8"),
    ],
)
def test_a_setting_that_agrees_with_the_checkpoint_changes_nothing(configured, name, setting):
    folder = configured(CONFIGS[name])
    with_setting = setup_for(folder, quantization=setting)
    assert with_setting.requirements.op_uses == setup_for(folder).requirements.op_uses


@pytest.mark.parametrize(
    ("config", "setting", "message"),
    [
        (AWQ, "gptq", "quantization is gptq, but .* is already quantized, as awq"),
        (AWQ, "fp8", "quantization is fp8, but .* is already quantized, as awq"),
        (FP8_BLOCK, "int8", "quantization is int8, but .* is already quantized, as fp8"),
        (None, "awq", "is not stored that way; a 16-bit checkpoint can be converted to fp8, "),
        (None, "gguf", "quantization 'gguf' is not supported; Turnout converts"),
    ],
)
def test_a_setting_that_conflicts_is_refused(configured, config, setting, message):
    with pytest.raises(ValueError, match=message):
        setup_for(configured(config), quantization=setting)


def test_the_flag_and_its_help(configured, turnout):
    _, output, _ = turnout("explain", configured(None), "-q", "int8", "--platform", "t4", "--json")
    assert json.loads(output)["model"]["quantization"] == "int8"
    _, help_text, _ = turnout("explain", "--help")
    assert all(name in help_text for name in ONLINE_SCHEMES)


@pytest.mark.parametrize(
    ("family", "roles"),
    [("qwen2_5_omni", DECODER_ROLES), ("gpt_oss", {"qkv", "attention output"})],
)
def test_the_setting_leaves_heads_routers_and_towers_alone(tiny, family, roles):
    assert set(products_by_role(setup_for(tiny(family), quantization="fp8"))) == roles


def test_the_memory_check_counts_quantized_bytes(configured):
    sizes = dict(QWEN3_8B, num_hidden_layers=36)
    small_card = card("sm_89", 11.6)
    folder = configured(None, **sizes)
    whole = setup_for(folder, small_card)
    with pytest.raises(ValueError, match=r"does not fit .* needs 15\.3 GiB for weights"):
        plan_memory(whole, 11 * GIB)
    converted = setup_for(folder, small_card, quantization="fp8_per_channel")
    assert plan_memory(converted, 11 * GIB).cache_length >= 4096

    weights = 36 * 4096 * (6144 + 4096 + 3 * 12288)
    rows = 36 * (6144 + 4096 + 2 * 12288 + 4096)
    others = whole.requirements.weight_bytes - 2 * weights
    assert converted.requirements.weight_bytes == others + weights + 4 * rows
    awq = setup_for(configured(AWQ, **sizes), small_card)
    assert awq.requirements.weight_bytes == others + weights // 2 + 3 * weights // 128


@pytest.mark.parametrize("tp_size", [1, 2, 8, 16])
def test_published_sizes_keep_whole_blocks_on_every_rank(configured, tp_size):
    folder = configured(FP8_BLOCK, **QWEN3_8B)
    setup = setup_for(folder, tensor_parallel_size=tp_size)
    specs = [use.spec for use in uses_of(setup, "w8a8_linear")]
    assert {(spec.group_size, spec.block_scales) for spec in specs} == {(128, True)}


def test_ragged_blocks_are_not_declared_whole(configured):
    setup = setup_for(configured(FP8_BLOCK))
    whole = {use.role for use in uses_of(setup, "w8a8_linear") if use.spec.block_scales}
    assert whole == {"qkv"}  # whose parts have 256, 128 and 128 rows


@pytest.mark.parametrize("name", ["fp8_block", "awq", "ct_nvfp4"])
def test_every_rank_has_the_same_ops(configured, name, monkeypatch):
    monkeypatch.setattr("turnout.engine.startup.model_setup.count_local_devices", lambda *_: 4)
    config = EngineConfig(model=str(configured(CONFIGS[name], "qwen2")), tensor_parallel_size=4)
    ranks = [replace(RankInfo.driver(4), rank=rank) for rank in range(4)]
    first, *others = (make_setup(config, H100, rank).requirements.op_uses for rank in ranks)
    assert all(op_uses == first for op_uses in others)


@pytest.mark.parametrize(
    ("size", "group_size", "tp_size", "unit", "padded_size"),
    [
        (18944, 128, 8, 128, 2432),
        (3420, 1, 4, 128, 896),
        (384, 128, 2, 192, 192),
        (96, 16, 4, 32, 32),
    ],
)
def test_an_mlp_is_split_between_groups_with_little_padding(
    size, group_size, tp_size, unit, padded_size
):
    shards = [TPInfo(rank, tp_size).shard_in_groups(size, group_size) for rank in range(tp_size)]
    assert {(shard.unit, shard.padded_size) for shard in shards} == {(unit, padded_size)}
    held = [index for shard in shards for index in range(shard.start, shard.stop)]
    assert held == list(range(size))
