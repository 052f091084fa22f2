"""Whole models beside transformers. On a GPU they run through the Triton kernels and graphs."""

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
    small_llm,
    turn,
)
from tests.support.oracle import Oracle
from tests.support.tiny import FAMILIES, VISION_FAMILIES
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


def cases(family):
    texts = [(text, []) for text in TEXTS]
    return texts + (
        [(TEXTS[0], PICTURES[:1]), (TEXTS[1], PICTURES)] if family in VISION_FAMILIES else []
    )


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_greedy_tokens_and_logprobs(tiny, name):
    family, changes = VARIANTS.get(name, (name, {}))
    folder = tiny(family, **changes)
    llm, oracle = small_llm(folder), Oracle(folder)
    outputs = llm.chat([turn(*case) for case in cases(family)], greedy(16))
    for output, case in zip(outputs, cases(family), strict=True):
        assert_same(output, oracle.greedy(*case, count=16))
    if GPU:
        assert engine_of(llm).runner.graphs
        kernels = {
            (each.kernel.op.name, each.kernel.provider) for each in llm._engine.setup.plan.choices
        }
        on_triton = {op for op, provider in kernels if provider.startswith("triton")}
        assert on_triton == {
            "rope",
            "attention",
            "norm",
            "sampling",
            *(["mxfp4_moe"] if name == "gpt_oss" else []),
            *(["vision_attention"] if family in VISION_FAMILIES else []),
        }
        assert (("linear", "torch_triton") in kernels) == (name != "gpt_oss")


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("llama", "reference"),
        exhaustive("llama", "triton"),  # each takes over a minute in the interpreter
        ("qwen3_vl", "reference"),
        exhaustive("qwen3_vl", "triton"),
    ],
)
def test_forced_providers(tiny, family, kernels):
    if kernels == "triton":
        pytest.importorskip("triton")
    case = ("Hi", PICTURES[2:] if family == "qwen3_vl" else [])
    (output,) = small_llm(tiny(family), kernels=kernels).chat(turn(*case), greedy(3))
    assert_same(output, Oracle(tiny(family)).greedy(*case, count=3))


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name != "gpt_oss"]
)  # it would save experts expanded
def test_a_checkpoint_saved_by_transformers(tiny, tmp_path, family):
    """Of Omni, that is the thinker alone."""
    oracle, case = Oracle(tiny(family)), cases(family)[-1]
    expected = oracle.greedy(*case)
    oracle.model.save_pretrained(tmp_path)
    oracle.tokenizer.save_pretrained(tmp_path)
    if family in VISION_FAMILIES:
        from transformers import Qwen2VLImageProcessorPil

        Qwen2VLImageProcessorPil.from_pretrained(tiny(family)).save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert_same(small_llm(tmp_path).chat(turn(*case), greedy(16))[0], expected)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_error_is_within_twice_that_of_transformers(tiny, family, dtype, record_property):
    """Both are scored on the tokens that Turnout chose, and on the prompt, against transformers in float32."""
    exact, peer = Oracle(tiny(family)), Oracle(tiny(family), dtype, "cuda" if GPU else "cpu")
    outputs = small_llm(tiny(family), dtype=dtype).chat(
        [turn(*each) for each in cases(family)], greedy(32, prompt_logprobs=0)
    )
    scored = [
        (*case, output.outputs[0].token_ids)
        for case, output in zip(cases(family), outputs, strict=True)
    ]
    scores = ([oracle.score(*each) for each in scored] for oracle in (exact, peer))
    assert_error_within_twice(outputs, *scores, record_property)


@pytest.mark.hub
def test_smollm2_with_its_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    llm = small_llm(name)
    oracle, texts = (
        Oracle(ModelFiles.find(name).folder),
        ["Why is the sky blue?", "Count from 1 to 10 in French."],
    )
    for output, text in zip(
        llm.chat([turn(text) for text in texts], greedy(32)), texts, strict=True
    ):
        expected = oracle.greedy(text, count=32)
        assert_same(output, expected, tolerance=1e-3)
        assert output.outputs[0].text == oracle.tokenizer.decode(
            expected.token_ids, skip_special_tokens=True
        )
