"""Where a model quantizes its activations to 8 bits: in the op before, wherever that op can."""

import json
from dataclasses import replace

import pytest

from tests.support.cases import sampled
from tests.support.described import setup_for
from tests.support.engines import PICTURES, TEXTS, greedy, small_llm, turn
from tests.support.quantized.comparisons import all_logprobs_of, generate, random_prompt
from tests.support.quantized.formats import (
    ALIGNED,
    ALIGNED_FORMATS,
    FAMILY_FORMATS,
    FORMATS,
    Recipe,
    compressed_tensors,
)
from tests.support.quantized.published import published_fp8
from tests.support.tiny import VISION_FAMILIES
from turnout.dispatch.plan_file import plan_as_json
from turnout.layers.mixer_kernels import MixerKernels
from turnout.layers.norm import Norm
from turnout.layers.products import build_product
from turnout.ops.quantize.format import FP8_GROUPS, ActivationFormat
from turnout.platforms.presets import PRESETS

FP8 = ActivationFormat("fp8")
INT8 = ActivationFormat("int8")
W8A8_RECIPES = {name: recipe for name, recipe in FAMILY_FORMATS.items() if "8" in name}
# Gated DeltaNet quantizes its output only with value heads of 128.
W8A8_RECIPES["hybrid"] = Recipe(
    "qwen3_5_text", ALIGNED | dict(linear_value_head_dim=128), published_fp8
)


def output_formats(folder, **settings):
    """Returns what each op quantizes its result to, by the op's name and role."""
    return {
        (choice.kernel.op.name, role): choice.spec.output_format
        for choice in setup_for(folder, dtype="bfloat16", **settings).plan.choices
        for role in choice.roles
        if getattr(choice.spec, "output_format", None)
    }


def with_presets(**presets):
    """Returns the recipe of a model whose `<name>_proj` layers have these presets."""
    targets = {f"re:.*\\.{name}_proj": preset for name, preset in presets.items()}
    sizes = ALIGNED | dict(num_hidden_layers=1)
    return Recipe("qwen3", sizes, lambda source: compressed_tensors(source, targets))


@pytest.mark.parametrize(
    ("name", "preset", "world_size", "after_norms"),
    [
        ("ct_fp8_dynamic", "h100", 1, FP8),
        ("ct_fp8_dynamic", "h100", 2, FP8),
        ("ct_fp8_dynamic", "mi355x", 1, FP8),
        ("fp8_block", "h100", 2, FP8_GROUPS),
        ("fp8_block", "b200", 1, FP8_GROUPS),
    ],
)
def test_every_input_of_the_decoder_is_quantized_by_the_op_before(
    quantized, name, preset, after_norms, world_size
):
    folder = quantized(ALIGNED_FORMATS[name]).folder
    assert output_formats(folder, platform=PRESETS[preset], tensor_parallel_size=world_size) == {
        ("norm", "first layer to fp8"): after_norms,
        ("norm", "decoder to fp8"): after_norms,
        ("attention", "prefill to fp8"): FP8_GROUPS,
        ("attention", "decode to fp8"): FP8_GROUPS,
        ("w8a8_linear", "gate and up"): FP8_GROUPS,
    }


@pytest.mark.parametrize(
    ("name", "preset", "by_token"), [("ct_fp8_dynamic", "b200", FP8), ("ct_w8a8", "h100", INT8)]
)
def test_groups_never_rule_out_the_fastest_product(quantized, name, preset, by_token):
    formats = output_formats(quantized(ALIGNED_FORMATS[name]).folder, platform=PRESETS[preset])
    assert set(formats.values()) == {by_token}
    assert ("quantize", "attention output") in formats


@pytest.mark.parametrize(
    "kernels",
    [
        "w8a8_linear=torch_triton",
        "w8a8_linear=torch_triton,+gluon_hopper",
        "+torch_triton",
        "-gluon_hopper",
    ],
)
def test_groups_never_rule_out_the_product_of_a_setting_or_a_plan(quantized, kernels, tmp_path):
    folder = quantized(ALIGNED_FORMATS["ct_fp8_dynamic"]).folder
    plan = setup_for(folder, dtype="bfloat16", kernels=kernels).plan
    products = [choice.kernel for choice in plan.choices if choice.kernel.op.name == "w8a8_linear"]
    assert {kernel.provider for kernel in products} == {"torch_triton"}

    path = tmp_path / "plan.json"
    path.write_text(json.dumps(plan_as_json(plan)))
    assert setup_for(folder, dtype="bfloat16", plan=str(path)).plan.key == plan.key


def test_a_plan_keeps_its_groups(quantized, tmp_path):
    folder = quantized(ALIGNED_FORMATS["ct_fp8_dynamic"]).folder
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(plan_as_json(setup_for(folder, dtype="bfloat16").plan)))
    assert output_formats(folder, plan=str(path))["attention", "prefill to fp8"] == FP8_GROUPS


def test_heads_that_fill_no_group_are_quantized_apart(quantized):
    formats = output_formats(quantized(FORMATS["ct_fp8_dynamic"]).folder)
    assert formats["quantize", "attention output"] == FP8


def test_a_tower_quantizes_apart_only_after_attention_and_before_the_merger(quantized):
    formats = output_formats(quantized(FAMILY_FORMATS["qwen2_5_vl-ct_fp8_dynamic"]).folder)
    apart = {role for op_name, role in formats if op_name == "quantize"}
    assert apart == {"vision attention output", "merger up"}


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (
            with_presets(gate="W8A8", up="W8A8", down="FP8_BLOCK"),
            {("norm", "decoder to int8"): INT8, ("w8a8_linear", "gate and up"): FP8_GROUPS},
        ),
        (
            with_presets(gate="W8A8", up="FP8", down="FP8_BLOCK"),
            {("quantize", "gate and up"): FP8, ("quantize", "down"): FP8_GROUPS},
        ),
        (with_presets(gate="FP8", up="FP8", down="W4A16"), {("norm", "decoder to fp8"): FP8}),
    ],
    ids=["another format", "parts that differ", "weights only"],
)
def test_an_op_quantizes_to_the_format_of_the_layer_that_follows(quantized, recipe, expected):
    assert output_formats(quantized(recipe).folder) == expected


def test_gated_delta_quantizes_its_output_for_out_proj(quantized):
    formats = output_formats(quantized(W8A8_RECIPES["hybrid"]).folder)
    assert formats["gated_delta", "prefill to fp8"] == FP8_GROUPS
    assert formats["gated_delta", "decode to fp8"] == FP8_GROUPS
    assert ("quantize", "linear attention output") not in formats


@pytest.mark.parametrize(
    "name",
    sampled(
        W8A8_RECIPES, "gpt_oss-ct_fp8_dynamic", "qwen2_5_vl-fp8_block", "qwen3_vl-ct_w8a8", "hybrid"
    ),
)
def test_quantization_in_the_op_before_changes_no_result(quantized, name, monkeypatch):
    recipe = W8A8_RECIPES[name]

    def logprobs():
        settings = dict(device="cpu", kernels="reference", enforce_eager=True)
        llm = small_llm(quantized(recipe).folder, max_num_batched_tokens=128, **settings)
        # The second step has a decode beside the rest of the long prompt.
        outputs = generate(llm, map(random_prompt, (5, 190)), 2)
        if recipe.family in VISION_FAMILIES:
            outputs += llm.chat(turn(TEXTS[0], PICTURES), greedy(1, prompt_logprobs=0))
        return [all_logprobs_of(output).tolist() for output in outputs]

    def build_unfused(builder, config):
        return build_product(builder, replace(config, quantized_input=False, output_format=None))

    weights_only = logprobs()
    monkeypatch.setattr("turnout.engine.startup.precision._has_w8a8_kernel", lambda *_: True)
    fused = logprobs()
    monkeypatch.setattr(MixerKernels, "for_step", lambda kernels, _: kernels.plain)
    monkeypatch.setattr(Norm, "fuse_output_quant", lambda *_: None)
    monkeypatch.setattr("turnout.layers.linear.build_product", build_unfused)
    assert fused == logprobs()
    assert all(w8a8 != plain for w8a8, plain in zip(fused, weights_only, strict=True))
