"""Compares Qwen3.5's sparse, text-only and quantized checkpoints with transformers.

The dense model in 16 bits is one of the `FAMILIES`, which the other files compare.
"""

import functools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.cases import sampled
from tests.support.engines import (
    assert_drained,
    engine_of,
    greedy,
    logprobs_of,
    preempt_each_once,
    small_llm,
    with_dense_snapshots,
)
from tests.support.media_cases import media_cases, width_first
from tests.support.oracle import Oracle
from tests.support.quantized.comparisons import (
    assert_16_bit_error_is_bounded,
    assert_error_is_within_twice_the_peers,
    generate,
    random_prompt,
)
from tests.support.quantized.formats import FP8_BY_GROUP, Recipe
from tests.support.quantized.published import published_fp8, published_mixed_nvfp4
from tests.support.ranks import split_llm
from tests.support.record import recorded
from tests.support.tiny import PLACEHOLDERS
from tests.support.trials import plan_of

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning:transformers")

SEPARATE_EXPERTS = dict(experts_layout="separate")
FP8_RECIPES = dict(
    dense_fp8=Recipe("qwen3_5", {}, published_fp8),
    sparse_fp8=Recipe("qwen3_5_moe", SEPARATE_EXPERTS, published_fp8),
)
RECIPES = FP8_RECIPES | dict(
    sparse_nvfp4=Recipe("qwen3_5_moe", SEPARATE_EXPERTS, published_mixed_nvfp4)
)
CHECKPOINTS = ["qwen3_5_moe", *FP8_RECIPES]
# The published models' heads, which some kernels require. Every size is a multiple of 128.
PUBLISHED_HEADS = dict(
    num_hidden_layers=3,
    hidden_size=384,
    intermediate_size=512,
    moe_intermediate_size=256,
    head_dim=256,
    rope_scaling=dict(rope_type="default", mrope_section=[11, 11, 10]),
    linear_num_key_heads=2,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
# One token, a part of a chunk of the recurrence, and several chunks.
TEXT_LENGTHS = (1, 37, 150)
MEDIA_CASES = ("images", "video, image")
COUNT = 6


class Comparison:
    """A checkpoint, its prompts, and the oracle that its replies must agree with."""

    def __init__(self, folder: Path, oracle: Oracle) -> None:
        self.folder = folder
        self.oracle = oracle
        self.prompts = {
            length: dict(prompt_token_ids=random_prompt(length)) for length in TEXT_LENGTHS
        }
        if oracle.family in PLACEHOLDERS:
            cases = media_cases("qwen3_5")
            self.prompts |= {name: cases[name].prompt("qwen3_5") for name in MEDIA_CASES}
        self._scores = functools.cache(self._score)

    def check(self, llm):
        """Asserts that each reply has transformers' likeliest tokens, at its log-probabilities."""
        with width_first():
            outputs = llm.generate(list(self.prompts.values()), greedy(COUNT))
        for name, output in zip(self.prompts, outputs, strict=True):
            reply = output.outputs[0]
            likeliest = self._scores(name, tuple(reply.token_ids)).max(dim=1)
            assert reply.token_ids == likeliest.indices.tolist(), name
            assert logprobs_of(reply) == pytest.approx(likeliest.values.tolist(), abs=1e-4), name
        assert_drained(llm)
        return outputs

    def _score(self, name, reply):
        """Returns transformers' log-probabilities for each of a reply's places."""
        prompt = self.prompts[name]
        if name not in MEDIA_CASES:
            return self.oracle.score(prompt["prompt_token_ids"], [], reply)[-COUNT - 1 : -1]
        # The record has the tokens and positions, which an older transformers gives differently.
        record = recorded("qwen3_5")[name]
        positions = [[*axis[:-1], *range(axis[-1], axis[-1] + COUNT)] for axis in record.positions]
        with width_first():
            scores = self.oracle.score_at(prompt, [*record.prompt_token_ids, *reply], positions)
        return scores[-COUNT - 1 : -1]


@pytest.fixture(scope="module")
def comparison(tiny, quantized):
    """Returns the `Comparison` of a family's tiny checkpoint, or of one of `RECIPES`."""

    @functools.cache
    def make(name):
        if name in RECIPES:
            checkpoint = quantized(RECIPES[name])
            return Comparison(checkpoint.folder, checkpoint.oracle)
        return Comparison(tiny(name), Oracle(tiny(name)))

    return make


def providers_of(llm, op_name):
    choices = plan_of(llm).choices
    return {choice.kernel.provider for choice in choices if choice.kernel.op.name == op_name}


def assert_runs_gpu_kernels(llm):
    """Asserts that a GPU runs Gated DeltaNet, attention and any experts in Turnout's kernels."""
    if not torch.cuda.is_available():
        return
    providers = [providers_of(llm, name) for name in ("gated_delta", "attention", "moe")]
    assert set().union(*providers) <= {"triton", "triton_hopper", "gluon_hopper"}
    assert engine_of(llm).runner.graphs


@pytest.mark.parametrize("name", [*CHECKPOINTS, "qwen3_5_text", "qwen3_5_moe_text"])
def test_whole_and_again_from_the_prefix_cache(comparison, name):
    llm = with_dense_snapshots(small_llm(comparison(name).folder))
    comparison(name).check(llm)
    outputs = comparison(name).check(llm)
    for output in outputs:
        assert output.num_cached_tokens == (len(output.prompt_token_ids) - 1) // 16 * 16
    assert_runs_gpu_kernels(llm)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_in_chunks(comparison, name):
    folder = comparison(name).folder
    llm = small_llm(folder, max_num_batched_tokens=23, enable_prefix_caching=False)
    comparison(name).check(llm)


@pytest.mark.parametrize("caching", [False, True], ids=["recomputed", "cached"])
@pytest.mark.parametrize("name", sampled(CHECKPOINTS, "qwen3_5_moe", "dense_fp8"))
def test_preempted(comparison, name, caching, monkeypatch):
    folder = comparison(name).folder
    llm = small_llm(folder, enable_prefix_caching=caching, max_num_batched_tokens=101)
    victims = preempt_each_once(with_dense_snapshots(llm), monkeypatch)
    outputs = comparison(name).check(llm)
    assert engine_of(llm).scheduler.num_preemptions >= len(victims) == len(outputs)


@pytest.mark.parametrize("name", sampled(["qwen3_5", *CHECKPOINTS], "qwen3_5", "sparse_fp8"))
def test_on_two_ranks(comparison, name):
    llm = split_llm(comparison(name).folder, max_num_batched_tokens=101)
    comparison(name).check(llm)
    assert any(output.num_cached_tokens for output in comparison(name).check(llm))


def test_modelopt_s_mixed_precision(comparison):
    comparison("sparse_nvfp4").check(small_llm(comparison("sparse_nvfp4").folder))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"])
def test_a_checkpoint_saved_by_transformers(comparison, tmp_path, name):
    oracle = comparison(name).oracle
    oracle.model.save_pretrained(tmp_path)
    oracle.tokenizer.save_pretrained(tmp_path)
    if name in PLACEHOLDERS:
        oracle.processor.save(tmp_path)
    comparison(name).check(small_llm(tmp_path))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_bfloat16_error_with_the_published_heads(tiny, family, record_property):
    folder = tiny(family, **PUBLISHED_HEADS)
    llm = small_llm(folder, dtype="bfloat16")
    # Rounding sends a few tokens to other experts, so the error needs many tokens to be steady.
    outputs = generate(llm, map(random_prompt, (1, 9, 33, 64, 65, 100, 130, 203)), 32)
    assert_runs_gpu_kernels(llm)
    checkpoint = SimpleNamespace(dequantized=folder, oracle=Oracle(folder))
    assert_error_is_within_twice_the_peers(
        outputs, checkpoint, torch.bfloat16, None, record_property
    )


@pytest.mark.gpu
def test_bfloat16_error_with_the_published_heads_in_block_fp8(quantized, record_property):
    checkpoint = quantized(
        Recipe("qwen3_5_moe_text", PUBLISHED_HEADS | SEPARATE_EXPERTS, published_fp8)
    )
    llm = small_llm(checkpoint.folder, dtype="bfloat16")
    assert_runs_gpu_kernels(llm)
    assert_16_bit_error_is_bounded(llm, checkpoint, FP8_BY_GROUP, record_property)
