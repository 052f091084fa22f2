"""Prompts with different salts share no prefix, no media features and no compiled grammar."""

import pytest

from tests.support.engines import PICTURES, engine_of, greedy, small_llm
from tests.support.tiny import VL_PLACEHOLDERS
from turnout import SamplingParams, StructuredOutputsParams
from turnout.structured_output.compiler import Compiler

TEXT = "The combination of the safe is 31, 41 and 59. " * 2


@pytest.fixture(scope="module")
def llm(tiny):
    return small_llm(tiny("qwen3_vl"))


def run(llm, prompt, salt):
    salted = prompt if salt is None else prompt | {"cache_salt": salt}
    return llm.generate(salted, greedy(2), use_tqdm=False)[0]


def test_only_the_same_salt_hits_the_prefix_cache(llm):
    outputs = [run(llm, {"prompt": TEXT}, salt) for salt in ("a", "b", None, "a", None)]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 80, 80]
    assert len({output.outputs[0].text for output in outputs}) == 1


def test_only_the_same_salt_skips_the_tower(llm, monkeypatch):
    towers = engine_of(llm).runner.media_encoder.towers
    tower = towers["vision"]
    passes = []

    def counted(*arguments):
        passes.append(arguments)
        return tower(*arguments)

    monkeypatch.setitem(towers, "vision", counted)
    counts = []
    for number, salt in enumerate(("a", "b", None, "a")):
        prompt = {
            "prompt": f"{number}{VL_PLACEHOLDERS['image']}",
            "multi_modal_data": {"image": PICTURES[0]},
        }
        run(llm, prompt, salt)
        counts.append(len(passes))
    assert counts == [1, 2, 3, 3]


def test_only_the_same_salt_finds_a_compiled_grammar(llm, monkeypatch):
    compiled = []
    build = Compiler._build
    monkeypatch.setattr(
        Compiler, "_build", lambda self, spec: compiled.append(spec) or build(self, spec)
    )
    params = SamplingParams(
        max_tokens=1, structured_outputs=StructuredOutputsParams(choice=["a secret"])
    )
    counts = []
    for salt in ("a", "b", "a"):
        llm.generate({"prompt": "Hi", "cache_salt": salt}, params, use_tqdm=False)
        counts.append(len(compiled))
    assert counts == [1, 2, 2]


@pytest.mark.parametrize("salt", ["", 5, b"a"])
def test_a_salt_that_is_no_text_is_refused(llm, salt):
    with pytest.raises(ValueError, match="cache_salt"):
        run(llm, {"prompt": TEXT}, salt)
