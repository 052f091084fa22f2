"""Compares models that have experts with transformers: Qwen3-MoE, Qwen3-VL-MoE and 16-bit gpt-oss.

On a GPU they run in its kernels and in CUDA graphs.
"""

import functools
import shutil

import pytest
import torch

from tests.support.cases import sampled
from tests.support.engines import (
    TEXTS,
    assert_drained,
    assert_error_within_twice,
    assert_same,
    engine_of,
    greedy,
    logprobs_of,
    preempt_each_once,
    small_llm,
)
from tests.support.kernels import DEVICE
from tests.support.media_cases import media_cases, width_first
from tests.support.oracle import Oracle
from tests.support.quantized.comparisons import (
    assert_error_is_within_twice_the_peers,
    generate,
    random_prompt,
)
from tests.support.quantized.experts import RECORDED_EXPERTS, block_fp8_recipe
from tests.support.quantized.layers import copy_all_but_weights, read_tensors
from tests.support.ranks import split_llm
from tests.support.record import recorded
from tests.support.sweep import edit_json
from tests.support.trials import plan_of

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning:transformers")

TOLERANCE = 1e-4
MODELS = dict(
    qwen3_moe={},
    qwen3_vl_moe={},
    gpt_oss=dict(quantization_config=None, num_hidden_layers=2, layer_types=None),
)
VARIANTS = {
    "a softmax over all experts, in every other layer, with a window": dict(
        norm_topk_prob=False,
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
        use_sliding_window=True,
        sliding_window=10,
    ),
    "512 experts": dict(
        num_hidden_layers=1, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=32
    ),
}
QUANTIZED = {
    "qwen3_moe-fp8_block": block_fp8_recipe("qwen3_moe"),
    "qwen3_vl_moe-fp8_block": block_fp8_recipe("qwen3_vl_moe"),
    "qwen3_moe-gptq": RECORDED_EXPERTS["gptq"],
    "qwen3_moe-awq": RECORDED_EXPERTS["awq"],
    "qwen3_moe-nvfp4": RECORDED_EXPERTS["modelopt_nvfp4"],
}
# Every size is a multiple of 128, as in published models. Some kernels take no others.
ALIGNED_FP8 = block_fp8_recipe(
    "qwen3_moe", hidden_size=384, moe_intermediate_size=256, intermediate_size=128
)
MEDIA_CASES = ["images", "odd frame count", "video, image"]
# In 16 bits, most of the error comes from the few tokens for which rounding picks another expert.
# Two errors can be compared only over enough tokens for both sides to have their share of those.
MANY_PROMPTS = [random_prompt(length) for length in range(30, 46)]

exact_oracle = functools.cache(Oracle)


@pytest.fixture(autouse=True)
def as_on_any_pillow():
    with width_first():
        yield


def prompts_for(oracle):
    """Returns two texts, and images and videos if the model takes them."""
    names = MEDIA_CASES if oracle.family == "qwen3_vl_moe" else []
    media = [media_cases("qwen3_vl")[name].prompt("qwen3_vl") for name in names]
    return [TEXTS[0], TEXTS[2], *media]


@functools.cache
def score(oracle, index, reply):
    """Returns the oracle's log-probabilities for one of its prompts and a reply.

    Media get the tokens and positions that are recorded for Qwen3-VL, whose processor this family
    shares. So any version of transformers will do.
    """
    prompt = prompts_for(oracle)[index]
    if isinstance(prompt, str):
        return oracle.score(prompt, [], reply, raw=True)
    expected = recorded("qwen3_vl")[MEDIA_CASES[index - 2]]
    positions = [
        [*axis[:-1], *range(axis[-1], axis[-1] + len(reply))] for axis in expected.positions
    ]
    return oracle.score_at(prompt, [*expected.prompt_token_ids, *reply], positions)


def check(llm, oracle, count=8):
    """Asserts that the engine's replies are the oracle's greedy ones, and returns its outputs."""
    outputs = llm.generate(prompts_for(oracle), greedy(count))
    for index, output in enumerate(outputs):
        reply = output.outputs[0]
        scores = score(oracle, index, tuple(reply.token_ids))
        assert len(scores) == len(output.prompt_token_ids) + count
        likeliest = scores[-count - 1 : -1].max(dim=1)
        assert reply.token_ids == likeliest.indices.tolist()
        assert logprobs_of(reply) == pytest.approx(likeliest.values.tolist(), abs=TOLERANCE)
    assert_drained(llm)
    assert_experts_have_a_kernel(llm)
    return outputs


def assert_experts_have_a_kernel(llm):
    providers = {
        each.kernel.provider for each in plan_of(llm).choices if each.kernel.op.name == "moe"
    }
    assert providers
    if plan_of(llm).platform.kind != "cpu":
        assert all(provider.startswith("triton") for provider in providers)
        if llm._engine.setup.config.tensor_parallel_size == 1:  # Ranks that share a GPU have none.
            assert engine_of(llm).runner.graphs


@pytest.fixture(params=MODELS)
def folder(tiny, request):
    """A checkpoint in its family's published layout."""
    return tiny(request.param, **MODELS[request.param])


def test_whole_and_again_from_the_prefix_cache(folder):
    llm = small_llm(folder, block_size=4)
    check(llm, exact_oracle(folder))
    for output in check(llm, exact_oracle(folder)):
        assert output.num_cached_tokens == (len(output.prompt_token_ids) - 1) // 4 * 4


def test_in_chunks(folder):
    llm = small_llm(folder, max_num_batched_tokens=23, enable_prefix_caching=False)
    check(llm, exact_oracle(folder))


@pytest.mark.parametrize("caching", [False, True], ids=["recomputed", "cached"])
def test_preempted(folder, caching, monkeypatch):
    llm = small_llm(folder, enable_prefix_caching=caching, max_num_batched_tokens=101, block_size=4)
    victims = preempt_each_once(llm, monkeypatch)
    outputs = check(llm, exact_oracle(folder))
    assert engine_of(llm).scheduler.num_preemptions >= len(victims) == len(outputs)


@pytest.mark.parametrize("family", sampled(MODELS, "qwen3_moe"))
def test_on_two_ranks(tiny, family):
    folder = tiny(family, **MODELS[family])
    check(split_llm(folder), exact_oracle(folder))


def test_a_checkpoint_saved_by_transformers(folder, tmp_path):
    oracle = exact_oracle(folder)
    copy_all_but_weights(folder, tmp_path)
    oracle.model.save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    check(small_llm(tmp_path), oracle)


def test_experts_saved_as_transformers_holds_them(tiny, tmp_path):
    """Trainers that write the state dict stack Qwen3-MoE's experts."""
    oracle = exact_oracle(tiny("qwen3_moe"))
    copy_all_but_weights(tiny("qwen3_moe"), tmp_path)
    oracle.model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in read_tensors(tmp_path)
    check(small_llm(tmp_path), oracle)


def test_a_fine_tune_of_gpt_oss_that_kept_the_config_of_mxfp4(tiny, tmp_path):
    source = tiny("gpt_oss", **MODELS["gpt_oss"])
    folder = shutil.copytree(source, tmp_path / "model")
    edit_json(folder / "config.json", dict(quantization_config=dict(quant_method="mxfp4")))
    check(small_llm(folder), exact_oracle(source))


@pytest.mark.parametrize("name", VARIANTS)
def test_other_routing_and_layers(tiny, name):
    folder = tiny("qwen3_moe", **VARIANTS[name])
    check(small_llm(folder), Oracle(folder))


def test_a_config_with_no_experts_is_a_dense_model(tiny):
    folder = tiny("qwen3_moe", num_hidden_layers=1, num_experts=0)
    (output,) = small_llm(folder).generate(TEXTS[0], greedy(4))
    assert_same(output, Oracle(folder).greedy(TEXTS[0], count=4, raw=True))


def test_the_cpu_s_default_of_16_bit_weights_loses_nothing(folder):
    llm = small_llm(folder, dtype="auto", device="cpu")
    assert llm._engine.setup.requirements.weight_dtype == torch.bfloat16
    check(llm, exact_oracle(folder))


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_against_the_dequantized_weights(quantized, name):
    checkpoint = quantized(QUANTIZED[name])
    check(small_llm(checkpoint.folder), checkpoint.oracle)


@pytest.mark.parametrize("name", sampled(QUANTIZED, "qwen3_vl_moe-fp8_block"))
def test_quantized_on_two_ranks(quantized, name):
    checkpoint = quantized(QUANTIZED[name])
    check(split_llm(checkpoint.folder), checkpoint.oracle)


def test_bfloat16_error_is_within_twice_that_of_transformers(folder, record_property):
    """Both are compared with transformers in float32, on the prompt and on Turnout's tokens."""
    oracles = (exact_oracle(folder), Oracle(folder, torch.bfloat16, DEVICE.torch))
    llm = small_llm(folder, dtype="bfloat16")
    outputs = llm.generate(prompts_for(oracles[0]), greedy(32, prompt_logprobs=0))
    random_outputs = generate(llm, MANY_PROMPTS, 32)

    def scores(oracle):
        for index, output in enumerate(outputs):
            yield score(oracle, index, tuple(output.outputs[0].token_ids))
        for output in random_outputs:
            yield oracle.score(output.prompt_token_ids, [], output.outputs[0].token_ids)

    assert_error_within_twice(outputs + random_outputs, *map(scores, oracles), record_property)
    assert_experts_have_a_kernel(llm)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [ALIGNED_FP8, RECORDED_EXPERTS["awq"]], ids=["fp8_block", "awq"])
def test_quantized_in_bfloat16(quantized, recipe, record_property):
    checkpoint = quantized(recipe)
    llm = small_llm(checkpoint.folder, dtype="bfloat16")
    ops = {choice.kernel.op.name for choice in plan_of(llm).choices}
    assert ("w8a8_moe" in ops) == (recipe is ALIGNED_FP8 and "w8a8_linear" in ops)
    outputs = generate(llm, MANY_PROMPTS, 32)
    assert_error_is_within_twice_the_peers(
        outputs, checkpoint, torch.bfloat16, recipe.activation_quant, record_property
    )
    assert_experts_have_a_kernel(llm)
