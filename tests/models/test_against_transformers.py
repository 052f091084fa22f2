"""Compares whole models with transformers. On a GPU they run in Triton kernels and CUDA graphs."""

import functools

import pytest
import torch

from tests.support.cases import exhaustive
from tests.support.engines import (
    PICTURES,
    SLIDING,
    TEXTS,
    assert_error_within_twice,
    assert_same,
    engine_of,
    greedy,
    logprobs_of,
    small_llm,
    turn,
)
from tests.support.oracle import Oracle
from tests.support.tiny import FAMILIES, VISION_FAMILIES, VL_PLACEHOLDERS
from turnout.checkpoint.files import ModelFiles

GPU = torch.cuda.is_available()
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
VARIANTS = {
    "llama3 rope": ("llama", dict(rope_scaling=dict(LLAMA3, original_max_position_embeddings=64))),
    "linear rope": ("llama", dict(rope_scaling=dict(type="linear", factor=4.0))),
    "yarn": (
        "qwen3",
        dict(rope_scaling=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256)),
    ),
    "biases": ("llama", dict(attention_bias=True, mlp_bias=True)),
    "sliding window": ("qwen2", SLIDING),
}
# Triton's interpreter takes time for every tile of every weight, so these models have few.
SMALLEST = dict(
    num_hidden_layers=2,
    hidden_size=64,
    intermediate_size=96,  # gate_up_proj is then wide enough for the matrix kernel.
    num_attention_heads=2,
    num_key_value_heads=1,
    vision_sizes=dict(size=32, inner=32, depth=1, deepstack_blocks=[0]),
)


@pytest.fixture(scope="module")
def oracle_for():
    """Returns the float32 oracle for a checkpoint, which is loaded once."""
    return functools.cache(Oracle)


def cases(family):
    """Returns the family's prompts, each as a text and a list of images."""
    prompts = [(text, []) for text in TEXTS]
    if family in VISION_FAMILIES:
        prompts += [(TEXTS[0], PICTURES[:1]), (TEXTS[1], PICTURES)]
    return prompts


def planned_kernels(llm):
    """Returns the op and the provider of every kernel in an engine's plan."""
    choices = llm._engine.setup.plan.choices
    return {(choice.kernel.op.name, choice.kernel.provider) for choice in choices}


def ops_on_triton(llm):
    return {op for op, provider in planned_kernels(llm) if provider.startswith("triton")}


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_greedy_tokens_and_logprobs(tiny, oracle_for, name):
    family, changes = VARIANTS.get(name, (name, {}))
    folder = tiny(family, **changes)
    llm = small_llm(folder)
    outputs = llm.chat([turn(*case) for case in cases(family)], greedy(16))
    for output, case in zip(outputs, cases(family), strict=True):
        assert_same(output, oracle_for(folder).greedy(*case, count=16))
    if GPU:
        assert engine_of(llm).runner.graphs
        expected_ops = {"rope", "attention", "norm", "sampling"}
        if family == "gpt_oss":
            expected_ops.add("mxfp4_moe")
        if family == "qwen3_5":
            expected_ops.add("gated_delta")
        if family in VISION_FAMILIES:
            expected_ops.add("vision_attention")
        assert ops_on_triton(llm) == expected_ops
        assert (("linear", "torch_triton") in planned_kernels(llm)) == (family != "gpt_oss")


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_a_whole_model_through_triton(tiny, family):
    """A prefill and two decodes, which without a GPU run in Triton's interpreter."""
    pytest.importorskip("triton")
    folder = tiny(family, **SMALLEST)
    images = PICTURES[2:] if family == "qwen3_vl" else []
    text = VL_PLACEHOLDERS["image"] + "Hi" if images else "Hello"
    llm = small_llm(folder, kernels="triton", enforce_eager=not GPU)
    assert ops_on_triton(llm) >= {"linear", "rope", "attention", "norm", "sampling"}
    assert ("vision_attention" in ops_on_triton(llm)) == bool(images)
    (output,) = llm.generate(dict(prompt=text, multi_modal_data=dict(image=images)), greedy(3))
    assert_same(output, Oracle(folder).greedy(text, images, count=3, raw=True))


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("llama", "reference"),
        ("qwen3_vl", "reference"),
        # The test above covers these with smaller models.
        exhaustive("llama", "triton"),
        exhaustive("qwen3_vl", "triton"),
    ],
)
def test_forced_providers(tiny, oracle_for, family, kernels):
    if kernels == "triton":
        pytest.importorskip("triton")
    images = PICTURES[2:] if family == "qwen3_vl" else []
    (output,) = small_llm(tiny(family), kernels=kernels).chat(turn("Hi", images), greedy(3))
    assert_same(output, oracle_for(tiny(family)).greedy("Hi", images, count=3))


# transformers would save gpt-oss with its experts expanded.
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt_oss"])
def test_a_checkpoint_saved_by_transformers(tiny, oracle_for, tmp_path, family):
    """For Omni, that is the thinker alone."""
    oracle = oracle_for(tiny(family))
    case = cases(family)[-1]
    expected = oracle.greedy(*case)
    oracle.model.save_pretrained(tmp_path)
    oracle.tokenizer.save_pretrained(tmp_path)
    if family in VISION_FAMILIES:
        from transformers import Qwen2VLImageProcessorPil

        Qwen2VLImageProcessorPil.from_pretrained(tiny(family)).save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    (output,) = small_llm(tmp_path).chat(turn(*case), greedy(16))
    assert_same(output, expected)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_error_is_within_twice_that_of_transformers(
    tiny, oracle_for, family, dtype, record_property
):
    """Both are compared with transformers in float32, on the prompt and on Turnout's tokens."""
    exact = oracle_for(tiny(family))
    peer = Oracle(tiny(family), dtype, device="cuda" if GPU else "cpu")
    llm = small_llm(tiny(family), dtype=dtype)
    outputs = llm.chat([turn(*case) for case in cases(family)], greedy(32, prompt_logprobs=0))
    exact_scores = []
    peer_scores = []
    for (text, images), output in zip(cases(family), outputs, strict=True):
        token_ids = output.outputs[0].token_ids
        exact_scores.append(exact.score(text, images, token_ids))
        peer_scores.append(peer.score(text, images, token_ids))
    assert_error_within_twice(outputs, exact_scores, peer_scores, record_property)


@pytest.mark.hub
def test_smollm2_with_its_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["Why is the sky blue?", "Count from 1 to 10 in French."]
    outputs = small_llm(name).chat([turn(text) for text in texts], greedy(32))
    oracle = Oracle(ModelFiles.find(name).folder)
    for output, text in zip(outputs, texts, strict=True):
        # If each token is the likeliest after those before it, greedy decoding gives these tokens.
        # One pass over them shows that, in place of 32 steps.
        reply = output.outputs[0]
        assert len(reply.token_ids) == 32
        assert output.prompt_token_ids == oracle.inputs(text, [])["input_ids"][0].tolist()
        likeliest = oracle.score(text, [], reply.token_ids)[-33:-1].max(dim=1)
        assert reply.token_ids == likeliest.indices.tolist()
        assert logprobs_of(reply) == pytest.approx(likeliest.values.tolist(), abs=1e-3)
        assert reply.text == oracle.tokenizer.decode(reply.token_ids, skip_special_tokens=True)
