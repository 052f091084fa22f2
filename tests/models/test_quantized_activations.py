"""Where a model rounds its activations to 8 bits: in the op before, wherever that op can."""

from dataclasses import replace

import pytest

from tests.support.cases import sampled
from tests.support.described import setup_for
from tests.support.engines import PICTURES, TEXTS, greedy, prompt_logprobs_of, small_llm, turn
from tests.support.quantized.comparisons import random_prompt
from tests.support.quantized.formats import ALIGNED, FAMILY_FORMATS, Recipe, compressed_tensors
from tests.support.tiny import VISION_FAMILIES
from turnout.layers.norm import Norm
from turnout.layers.products import build_product
from turnout.ops.quantize.format import ActivationFormat

FP8 = ActivationFormat("fp8")
FP8_GROUPS = ActivationFormat("fp8", 128)
INT8 = ActivationFormat("int8")
W8A8_RECIPES = {name: recipe for name, recipe in FAMILY_FORMATS.items() if "8" in name}


def roundings(folder, **settings):
    """Returns what each op rounds its result to on an H100, by the op's name and role."""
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


@pytest.mark.parametrize("world_size", [1, 2])
def test_only_the_inputs_of_o_proj_and_the_merger_are_rounded_apart(quantized, world_size):
    folder = quantized(FAMILY_FORMATS["qwen2_5_vl-ct_fp8_dynamic"]).folder
    rounded = [
        ("norm", "first layer to fp8"),
        ("norm", "decoder to fp8"),
        ("norm", "vision to fp8"),
        ("w8a8_linear", "gate and up"),
        ("w8a8_linear", "vision gate and up"),
        ("w8a8_linear", "merger up"),
        ("quantize", "attention output"),
        ("quantize", "vision attention output"),
        ("quantize", "merger up"),
    ]
    assert roundings(folder, tensor_parallel_size=world_size) == dict.fromkeys(rounded, FP8)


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
def test_an_op_rounds_to_the_format_of_the_layer_that_follows(quantized, recipe, expected):
    assert roundings(quantized(recipe).folder) == expected


@pytest.mark.parametrize(
    "name",
    sampled(W8A8_RECIPES, "gpt_oss-ct_fp8_dynamic", "qwen2_5_vl-fp8_block", "qwen3_vl-ct_w8a8"),
)
def test_rounding_in_the_op_before_changes_no_result(quantized, name, monkeypatch):
    recipe = W8A8_RECIPES[name]

    def logprobs():
        settings = dict(device="cpu", kernels="reference", enforce_eager=True)
        llm = small_llm(quantized(recipe).folder, **settings)
        params = greedy(1, prompt_logprobs=0)
        outputs = llm.generate(dict(prompt_token_ids=random_prompt(65)), params)
        if recipe.family in VISION_FAMILIES:
            outputs += llm.chat(turn(TEXTS[0], PICTURES), params)
        return [prompt_logprobs_of(output) for output in outputs]

    def build_unfused(builder, config):
        return build_product(builder, replace(config, quantized_input=False, output_format=None))

    weights_only = logprobs()
    monkeypatch.setattr("turnout.engine.startup.precision._has_w8a8_kernel", lambda *_: True)
    fused = logprobs()
    monkeypatch.setattr(Norm, "round_to", lambda *_: None)
    monkeypatch.setattr("turnout.layers.linear.build_product", build_unfused)
    assert fused == logprobs()
    assert all(rounded != plain for rounded, plain in zip(fused, weights_only, strict=True))
