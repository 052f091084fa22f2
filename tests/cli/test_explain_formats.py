"""What `turnout explain` says of quantized weights, activations and the KV cache."""

import json

import pytest

from benchmarks import random_model
from tests.support.quantized.formats import MIXED

LAYERS = "qkv, attention output, gate and up, down"


@pytest.fixture
def heading(turnout):
    def lines(folder, *flags):
        status, out, err = turnout("explain", folder, *flags)
        assert status == 0, err
        return [" ".join(line.split()) for line in out.partition("\nPlatform")[0].splitlines()[1:]]

    return lines


def test_a_16_bit_model_has_no_lines_on_quantization(heading, tiny):
    assert heading(tiny("qwen3"), "--platform=h100") == []


def test_layers_whose_activations_differ_are_named(heading, tiny):
    """Attention quantizes in groups here. The MLP's units are not whole groups."""
    lines = heading(tiny("qwen3"), "--platform=h100", "-q", "fp8")
    prefix = "Activations bfloat16 in steps of up to 64 tokens; beyond that fp8, with a scale for"
    assert lines[2:4] == [
        f"{prefix} each token: qkv, gate and up, down",
        f"{prefix} each group of 128: attention output",
    ]


@pytest.mark.parametrize(
    ("platform", "method", "weights", "activations"),
    [
        ("b200", "fp8", "tensor", "token"),
        ("b200", "fp8_per_channel", "output channel", "token"),
        ("b200", "fp8_per_block", "block of 128×128", "group of 128"),
        ("h100", "fp8_per_block", "block of 128×128", "group of 128"),
    ],
)
def test_the_scales_of_weights_and_activations_are_named(
    heading, tiny, platform, method, weights, activations
):
    assert heading(tiny("qwen3"), "--platform", platform, "-q", method) == [
        f"Weights fp8, with a scale for each {weights}: {LAYERS}",
        "Weights bfloat16: output head",
        "Activations bfloat16 in steps of up to 64 tokens; "
        f"beyond that fp8, with a scale for each {activations}",
        "KV cache bfloat16",
    ]


@pytest.mark.parametrize(("platform", "dtype"), [("t4", "float16"), ("a100", "bfloat16")])
def test_a_gpu_without_fp8_tensor_cores_quantizes_only_weights(heading, tiny, platform, dtype):
    lines = heading(tiny("qwen3"), "--platform", platform, "-q", "fp8")
    assert f"Activations {dtype}; the format's fp8 activations are not used here" in lines


def test_an_fp8_cache_is_shown_by_itself(heading, tiny):
    lines = heading(tiny("qwen3"), "--platform=h100", "--kv-cache-dtype=fp8")
    assert lines == ["KV cache float8_e4m3fn"]


def test_experts_keep_their_format_beside_converted_attention(heading, tiny):
    assert heading(tiny("gpt_oss"), "--platform=h100", "-q", "int8")[:3] == [
        "Weights int8, with a scale for each group of 64: qkv, attention output",
        "Weights bfloat16: router, output head",
        "Weights mxfp4, with a scale for each group of 32: experts",
    ]


def test_each_part_of_a_merged_layer_shows_its_own_format(heading, quantized):
    lines = heading(quantized(MIXED).folder, "--platform=h100")
    assert "Weights fp8, with a scale for each tensor: qkv, gate and up, down" in lines
    assert "Weights int8, with a scale for each output channel: qkv, attention output" in lines
    assert "Weights bfloat16: qkv, gate and up" in lines


def test_a_checkpoint_s_formats_are_in_the_json(turnout, tiny, tmp_path):
    source = tiny("qwen3", hidden_size=128, intermediate_size=256)
    random_model.main([str(source), str(tmp_path), "--quantize", "w4a16"])
    _, out, _ = turnout("explain", tmp_path, "--platform=h100", "--json")
    layers, head = json.loads(out)["model"]["formats"]
    assert layers == {
        "roles": LAYERS.split(", "),
        "weight_type": "int4",
        "quantized": True,
        "block_rows": 1,
        "group_size": 128,
        "zero_points": False,
        "activation_type": None,
        "activation_min_tokens": None,
        "activation_group_size": None,
    }
    assert (head["roles"], head["quantized"]) == (["output head"], False)
