"""Constrained replies from real engines."""

import json
import re

import pytest

from tests.support.engines import assert_drained, engine_of, small_llm, turn
from turnout import LLM, SamplingParams, StructuredOutputsParams
from turnout.outputs.parse_options import ParseOptions, Tool

SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/digit"}},
    "required": ["n"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
}
FITS = [{"n": digit} for digit in range(10)]


def sampling(structured=None, **settings):
    constraint = structured and StructuredOutputsParams(**structured)
    return SamplingParams(
        **(dict(max_tokens=300, seed=0, structured_outputs=constraint) | settings)
    )


def closing(llm):
    """A bias that ends a random model's reasoning soon."""
    ids = map(llm.get_tokenizer().backend.token_to_id, ("</think>", "<|end|>"))
    bias = {token: 6 for token in ids if token is not None}
    return bias | {ord("a"): -100}  # and begins no other "analysis"


def run(llm, prompt, params, options):
    """Returns a request's completions, parsed as the server would parse them."""
    engine = llm._engine
    make_mask_fn = engine.grammars.compile(prompt.token_ids, params, options)
    engine.core.add_request("r", prompt, params, make_mask_fn)
    output = engine.output_processor.add_request(
        "r", prompt.text, prompt.token_ids, params, options
    )
    while engine.core.has_work:
        engine.step()
    return output.outputs


@pytest.fixture(scope="module", params=["qwen3", "gpt_oss", "llama"])
def llm(request, tiny):
    return small_llm(tiny(request.param), async_scheduling=True)


def test_each_completion_of_an_offline_call_fits_the_schema(llm):
    (output,) = llm.chat(turn("Hi"), sampling(dict(json=SCHEMA), n=3, logit_bias=closing(llm)))
    assert all(
        json.loads(each.text) in FITS and each.finish_reason == "stop" for each in output.outputs
    )
    assert len({tuple(each.token_ids) for each in output.outputs}) > 1
    assert_drained(llm)


def test_a_named_call_follows_free_reasoning(llm):
    llm_engine = llm._engine
    is_harmony = llm_engine.reply_format.parses_offline
    opening = "<|channel|>analysis<|message|>" if is_harmony else "<think>\n"
    thinks = is_harmony or llm_engine.tokenizer.backend.token_to_id("<think>")
    text = llm_engine.tokenizer.apply_chat_template(
        turn("Hi"), tokenize=False, add_generation_prompt=True
    )
    prompt = llm_engine.prompts.build(text + (opening if thinks else ""))
    options = ParseOptions("chat", (Tool("pick", SCHEMA),), must_call=True, parallel_calls=False)
    completions = run(llm, prompt, sampling(n=3, logit_bias=closing(llm)), options)
    for completion in completions:
        (call,) = completion.tool_calls
        assert (call.name, completion.text, completion.finish_reason) == ("pick", "", "stop")
        assert json.loads(call.arguments) in FITS
    assert any(each.reasoning for each in completions) == bool(thinks)


def test_masks_survive_preemption_and_overlap(tiny):
    prompts = ["One, two", "Three", "Four, five, six", "Seven"]
    params = [
        sampling(dict(regex=f"([a-c][0-9]){{{20 + i}}}"), max_tokens=50) for i in range(3)
    ] + [sampling(max_tokens=9)]
    roomy = small_llm(tiny("qwen3"), async_scheduling=False)
    tight = small_llm(
        tiny("qwen3"), async_scheduling=True, max_model_len=80, kv_cache_memory_bytes=400 << 10
    )
    texts = [output.outputs[0].text for output in tight.generate(prompts, params)]
    assert engine_of(tight).stats().num_preemptions
    assert texts == [output.outputs[0].text for output in roomy.generate(prompts, params)]
    assert all(
        re.fullmatch(each.structured_outputs.regex, text)
        for each, text in zip(params[:3], texts, strict=False)
    )
    assert_drained(tight)


def test_a_grammar_that_fails_midway_ends_its_completion_alone(llm, caplog):
    dead_end = sampling(dict(grammar='start: "a" rest\nrest: rest "b"'))
    failed, other = (
        each.outputs[0]
        for each in llm.generate(["A", "B"], [dead_end, sampling(dict(choice=["yes"]))])
    )
    assert (failed.text, failed.finish_reason) == ("a", "error")
    assert (other.text, other.finish_reason) == ("yes", "stop")
    assert "grammar failed" in caplog.text
    assert_drained(llm)


def test_a_constraint_is_refused_before_anything_runs_and_never_ignored(llm):
    with pytest.raises(ValueError, match="index 1: the regex cannot be enforced"):
        llm.generate(["A", "B"], [sampling(), sampling(dict(regex="("))])
    with pytest.raises(ValueError, match="structured_outputs needs"):
        engine_of(llm).add_request("r", llm._engine.prompts.build("A"), sampling(dict(regex="a")))
    assert_drained(llm)


@pytest.mark.hub
def test_a_trained_model_fills_a_schema_and_a_required_call():
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", trial=False, max_model_len=256, max_num_seqs=2)
    schema = {
        "properties": {"capital": {"enum": ["Rome", "Paris", "Oslo"]}},
        "required": ["capital"],
        "additionalProperties": False,
    }
    question = turn("What is the capital of France? Answer in JSON.")
    (output,) = llm.chat(
        question, sampling(dict(json=schema | {"type": "object"}), temperature=0, max_tokens=40)
    )
    assert json.loads(output.outputs[0].text) == {"capital": "Paris"}
    options = ParseOptions("chat", (Tool("answer", schema),), must_call=True)
    (completion,) = run(
        llm, llm._engine.prompts.chat(question), sampling(temperature=0, max_tokens=40), options
    )
    assert [(call.name, json.loads(call.arguments)) for call in completion.tool_calls] == [
        ("answer", {"capital": "Paris"})
    ]
