"""Quantized checkpoints on several ranks, beside their dequantized weights."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import sampled
from tests.support.kernels import device_for
from tests.support.quantized.comparisons import assert_16_bit_error_is_bounded, assert_matches
from tests.support.quantized.formats import ALIGNED_FORMATS, FAMILY_FORMATS, FORMATS, MIXED
from tests.support.quantized.providers import (
    GPU_KERNELS,
    PORTABLE_PROVIDERS,
    forcing,
    llm_through,
)
from tests.support.ranks import split_llm
from turnout.config.engine import EngineConfig
from turnout.distributed.group import Group
from turnout.distributed.rank_info import RankInfo
from turnout.engine.startup.loading import load_weights
from turnout.engine.startup.model_setup import make_setup

RECIPES = FORMATS | FAMILY_FORMATS | dict(mixed=MIXED)


@pytest.mark.parametrize("name", sampled(RECIPES, "mixed", "qwen2_5_omni-fp8_block"))
def test_two_ranks_match_transformers(quantized, name):
    checkpoint = quantized(RECIPES[name])
    assert_matches(split_llm(checkpoint.folder), checkpoint.oracle)


# A worker process lacks the tests' corrections to Triton's interpreter, so Triton needs a GPU.
@pytest.mark.parametrize(
    "provider", ["reference", "numba", pytest.param("triton", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.usefixtures("compiled_on_demand")
def test_two_ranks_through_each_provider(quantized, name, provider):
    checkpoint = quantized(FORMATS[name])
    llm = split_llm(checkpoint.folder, enforce_eager=True, **forcing(provider))
    assert_matches(llm, checkpoint.oracle)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sampled(ALIGNED_FORMATS, "fp8_block", "ct_fp8_dynamic", "awq"))
def test_two_ranks_in_bfloat16_with_every_default_kernel(quantized, name, record_property):
    recipe = ALIGNED_FORMATS[name]
    llm = split_llm(quantized(recipe).folder, dtype="bfloat16")
    assert_16_bit_error_is_bounded(llm, quantized(recipe), recipe.activation_quant, record_property)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", GPU_KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("name", ALIGNED_FORMATS)
@pytest.mark.usefixtures("compiled_on_demand")
def test_two_ranks_in_bfloat16_through_each_gpu_kernel(quantized, name, kernel, record_property):
    recipe = ALIGNED_FORMATS[name]
    checkpoint = quantized(recipe)
    llm = llm_through(kernel, checkpoint.folder, world_size=2)
    assert_16_bit_error_is_bounded(llm, checkpoint, recipe.activation_quant, record_property)


@torch.inference_mode()
def partial_sums(folder, rank, world_size, provider):
    """Loads one rank in this process, and returns its share of what each block's products give.

    In place of attention, each head's query, key and value are combined element by element.
    """
    device = device_for(provider)
    settings = dict(dtype="float32", tensor_parallel_size=world_size, **forcing(provider))
    group = Group()  # whose all-reduce does nothing
    group.rank_info = replace(RankInfo.driver(world_size), rank=rank)
    config = EngineConfig.from_arguments(folder, **settings)
    setup = make_setup(config, device.platform, rank_info=group.rank_info)
    files = setup.files.weights()
    model = load_weights(setup.with_headers(files), files, device, group, lambda done: None)

    rng = torch.Generator().manual_seed(0)
    x = torch.randn(3, setup.model_config.hidden_size, generator=rng).to(device.torch)
    sums = []
    for layer in model.decoder.layers:
        attention = layer.mixer
        qkv = attention.qkv_proj(x).unflatten(1, attention.qkv_shape)
        query, key, value = qkv.split(attention.qkv_heads, dim=1)
        group_size = attention.num_heads // attention.num_kv_heads
        combined = query * (key + 2 * value).repeat_interleave(group_size, dim=1)
        sums += [attention.o_proj(combined.flatten(1)), layer.mlp(x)]
    return torch.stack(sums).cpu()


@pytest.mark.parametrize("provider", sampled(PORTABLE_PROVIDERS, "reference", "numba"))
@pytest.mark.parametrize("name", [*FORMATS, "mixed"])
def test_the_shards_add_up_to_the_dequantized_model(quantized, name, provider):
    """Four ranks pad the query heads of the models that have six."""
    checkpoint = quantized(RECIPES[name])
    expected = partial_sums(checkpoint.dequantized, 0, 1, "reference")
    has_six_heads = RECIPES[name].sizes["num_attention_heads"] == 6
    for world_size in (2, 4) if has_six_heads else (2,):
        ranks = range(world_size)
        total = sum(partial_sums(checkpoint.folder, rank, world_size, provider) for rank in ranks)
        torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-4)
