"""Each checkpoint format through each provider, beside transformers on the dequantized weights."""

import pytest
import torch

from tests.support.cases import exhaustive, sampled
from tests.support.described import H100
from tests.support.engines import small_llm
from tests.support.quantized.comparisons import (
    assert_16_bit_error_is_bounded,
    assert_error_is_within_twice_the_peers,
    assert_text_matches,
    generate,
    random_prompt,
)
from tests.support.quantized.formats import ALIGNED_FORMATS, FORMATS
from tests.support.quantized.providers import (
    GPU_KERNELS,
    QUANTIZED_OPS_ONLY,
    forcing,
    is_planned,
    llm_through,
)
from tests.support.trials import planned_kernels

GPU = torch.cuda.is_available()
# One format for each type of code.
QUICK_FORMATS = ("fp8_block", "ct_w8a8", "awq", "modelopt_nvfp4")
W8A8_FORMATS = [name for name, recipe in FORMATS.items() if recipe.activation_quant]


@pytest.mark.parametrize("provider", ["reference", "numba"])
@pytest.mark.parametrize("name", FORMATS)
def test_float32(quantized, name, provider):
    checkpoint = quantized(FORMATS[name])
    llm = small_llm(checkpoint.folder, **forcing(provider))
    assert f"quantized_linear.{provider}" in planned_kernels(llm)
    assert_text_matches(llm, checkpoint.oracle)


@pytest.mark.parametrize("name", sampled(FORMATS, *QUICK_FORMATS))
@pytest.mark.usefixtures("compiled_on_demand")
def test_float32_through_triton(quantized, name):
    """Without a GPU it runs in Triton's interpreter, which has time for a prefill and a decode."""
    checkpoint = quantized(FORMATS[name])
    llm = small_llm(checkpoint.folder, enforce_eager=True, **forcing("triton"))
    assert_text_matches(llm, checkpoint.oracle, lengths=(7, 90) if GPU else (19,), count=2)


@pytest.mark.parametrize("name", sampled(FORMATS, *QUICK_FORMATS))
@pytest.mark.usefixtures("compiled_on_demand")
def test_bfloat16_at_ragged_sizes(quantized, name, record_property):
    checkpoint = quantized(FORMATS[name])
    llm = small_llm(checkpoint.folder, dtype="bfloat16", **QUANTIZED_OPS_ONLY)
    assert_16_bit_error_is_bounded(llm, checkpoint, FORMATS[name].activation_quant, record_property)


@pytest.mark.skipif(GPU, reason="the tests of each GPU kernel cover this")
@pytest.mark.parametrize("name", sampled(W8A8_FORMATS, "fp8_block", "ct_w8a8"))
def test_8_bit_activations_as_on_a_gpu(quantized, name, monkeypatch, record_property):
    monkeypatch.setattr("turnout.engine.startup.precision._has_w8a8_kernel", lambda *_: True)
    checkpoint = quantized(FORMATS[name])
    llm = small_llm(checkpoint.folder, dtype="bfloat16", kernels="reference")
    assert "w8a8_linear.reference" in planned_kernels(llm)
    assert_16_bit_error_is_bounded(llm, checkpoint, FORMATS[name].activation_quant, record_property)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALIGNED_FORMATS)
@pytest.mark.usefixtures("compiled_on_demand")
def test_bfloat16_with_the_default_products(quantized, name, record_property):
    recipe = ALIGNED_FORMATS[name]
    llm = small_llm(quantized(recipe).folder, dtype="bfloat16", **QUANTIZED_OPS_ONLY)
    assert_16_bit_error_is_bounded(llm, quantized(recipe), recipe.activation_quant, record_property)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", sampled(ALIGNED_FORMATS, "fp8_block", "ct_fp8_dynamic", "ct_w4a16")
)
def test_bfloat16_with_every_default_kernel_and_cuda_graphs(quantized, name, record_property):
    recipe = ALIGNED_FORMATS[name]
    llm = small_llm(quantized(recipe).folder, dtype="bfloat16")
    assert_16_bit_error_is_bounded(llm, quantized(recipe), recipe.activation_quant, record_property)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_block", "ct_fp8_dynamic"])
def test_8_bit_activations_in_mixed_steps_and_large_decodes(quantized, name, record_property):
    """Prompts join the decodes in chunks, until 100 requests decode in a padded CUDA graph."""
    recipe = ALIGNED_FORMATS[name]
    settings = dict(dtype="bfloat16", max_num_seqs=128, max_num_batched_tokens=256)
    llm = small_llm(quantized(recipe).folder, **settings)
    prompts = [random_prompt(5 + index % 23) for index in range(100)]
    outputs = generate(llm, prompts, 16)[::7]
    assert_error_is_within_twice_the_peers(
        outputs,
        quantized(recipe),
        torch.bfloat16,
        recipe.activation_quant,
        record_property,
        replies=True,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["awq", "gptq", exhaustive("fp8_block"), exhaustive("ct_nvfp4")])
@pytest.mark.usefixtures("compiled_on_demand")
def test_float16_with_the_default_products(quantized, name, record_property):
    recipe = ALIGNED_FORMATS[name]
    llm = small_llm(quantized(recipe).folder, dtype="float16", **QUANTIZED_OPS_ONLY)
    assert_16_bit_error_is_bounded(llm, quantized(recipe), recipe.activation_quant, record_property)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", GPU_KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("name", ALIGNED_FORMATS)
@pytest.mark.usefixtures("compiled_on_demand")
def test_bfloat16_through_each_gpu_kernel(quantized, name, kernel, record_property):
    recipe = ALIGNED_FORMATS[name]
    checkpoint = quantized(recipe)
    llm = llm_through(kernel, checkpoint.folder)
    assert_16_bit_error_is_bounded(llm, checkpoint, recipe.activation_quant, record_property)


@pytest.mark.parametrize("kernel", GPU_KERNELS, ids=lambda kernel: kernel.name)
def test_on_an_h100_some_format_reaches_each_gpu_kernel(quantized, kernel):
    """Otherwise the test above would skip that kernel every time."""
    folders = (quantized(recipe).folder for recipe in ALIGNED_FORMATS.values())
    assert any(is_planned(kernel, folder, H100, dtype="bfloat16") for folder in folders)


@pytest.mark.parametrize("name", FORMATS)
def test_the_parts_of_a_merged_layer_have_different_scales(quantized, name):
    """The comparisons rely on it, to show that each part keeps its own."""
    tensors = quantized(FORMATS[name]).layers.tensors

    def scales(layer):
        prefix = f"model.layers.0.{layer}."
        names = [prefix + scale for scale in ("weight_scale", "weight_scale_inv", "scales")]
        (tensor,) = (tensors[name] for name in names if name in tensors)
        return tuple(tensor.flatten()[:8].tolist())

    assert len({scales(f"self_attn.{part}_proj") for part in "qkv"}) == 3
    assert scales("mlp.gate_proj") != scales("mlp.up_proj")
