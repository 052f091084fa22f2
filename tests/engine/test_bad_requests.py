"""A bad or interrupted call of `LLM` leaves the engine as it was."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from tests.support.engines import PICTURES, assert_drained, engine_of, greedy, small_llm, turn
from turnout import SamplingParams, StructuredOutputsParams


@pytest.fixture(scope="module")
def llm(tiny):
    return small_llm(tiny("qwen3_vl"), max_model_len=64, enforce_eager=True)


def tokens(llm, prompt="Hello", count=5):
    return llm.generate(prompt, greedy(count))[0].outputs[0].token_ids


def with_nan_temperature():
    params = SamplingParams()
    params.temperature = float("nan")
    return params


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", greedy(), "empty"),
        ({"prompt_token_ids": []}, greedy(), "empty"),
        ([65] * 64, greedy(), "64 tokens, which leaves no room for a reply: max_model_len is 64"),
        ([65] * 65, greedy(), "65 tokens, but max_model_len is 64"),
        ([65, 288], greedy(), "token id .* 287, not 288"),
        ([-1], greedy(), "token id .* not -1"),
        (None, greedy(), "must be a string"),
        (
            {"prompt": "<|image_pad|>", "multi_modal_data": {"image": b"not an image"}},
            greedy(),
            "image",
        ),
        (
            {"prompt": "x" * 60 + "<|image_pad|>", "multi_modal_data": {"image": PICTURES[0]}},
            greedy(),
            "66 tokens",
        ),
        (
            "Hi",
            with_nan_temperature(),
            "temperature must be a finite number of at least 0, not nan",
        ),
        ("Hi", greedy(logprobs=21), "logprobs is 21, more than"),
        ("Hi", greedy(logit_bias={288: 1}), "logit_bias has the token id 288"),
        ("Hi", greedy(stop_token_ids=[999]), "stop_token_ids has the token id 999"),
        (
            "Hi",
            greedy(allowed_token_ids=[5], stop_token_ids=[5], min_tokens=2),
            "min_tokens cannot be met",
        ),
    ],
)
def test_a_bad_request_is_refused_and_the_engine_goes_on(llm, prompt, params, message):
    before = tokens(llm)
    with pytest.raises(ValueError, match=f"^prompt at index 1: .*{message}") as refusal:
        llm.generate(["Fine", prompt], [greedy(), params])
    assert "\n" not in str(refusal.value)
    assert_drained(llm)
    assert tokens(llm) == before


def test_the_context_can_be_filled_exactly(llm):
    reply = llm.generate([65] * 63, greedy(10))[0].outputs[0]
    assert (len(reply.token_ids), reply.finish_reason) == (1, "length")
    assert len(tokens(llm, [65] * 50, None)) == 14
    assert len(llm.generate([65] * 64, greedy(0, prompt_logprobs=0))[0].prompt_logprobs) == 64


def test_the_number_of_params_must_match(llm):
    with pytest.raises(ValueError, match="2 prompts but 1 SamplingParams"):
        llm.generate(["a", "b"], [greedy()])
    assert llm.generate([]) == []


def test_text_that_spells_a_placeholder_stays_text(llm):
    (output,) = llm.chat(turn("<|image_pad|>", PICTURES[:1]), greedy(2))
    assert output.prompt_token_ids.count(261) == 6
    assert b"<|image_pad|>" in bytes(token for token in output.prompt_token_ids if token < 256)


def test_a_request_larger_than_the_kv_cache_is_refused(tiny, caplog):
    llm = small_llm(
        tiny("qwen3"), kv_cache_memory_bytes=48 * 4096, max_model_len=None, enforce_eager=True
    )
    assert "the context is limited to 48 of 8192 tokens" in caplog.text
    with pytest.raises(
        ValueError,
        match=r"needs 49 tokens \(40 of prompt and 9 of reply\), but the KV cache holds 48",
    ):
        tokens(llm, [65] * 40, 9)
    assert len(tokens(llm, [65] * 40, 8)) == len(tokens(llm, [66] * 40, None)) == 8


def test_an_interrupted_step_leaves_nothing_half_written_in_the_cache(tiny, monkeypatch):
    llm = small_llm(tiny("qwen3"))
    prompt = list(range(60, 120))

    def interrupt(step):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine_of(llm).runner, "execute_model", interrupt)
        tokens(llm, prompt)
    assert_drained(llm)
    assert tokens(llm, prompt) == tokens(small_llm(tiny("qwen3"), enforce_eager=True), prompt)


def test_threads_take_turns(llm):
    prompts = ["one", "two", "three", "four"]
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda prompt: tokens(llm, prompt), prompts))
    assert replies == [tokens(llm, prompt) for prompt in prompts]


def test_dropping_an_llm_frees_its_memory(tiny):
    llm = small_llm(tiny("qwen3"))
    tokens(llm)
    weight = weakref.ref(engine_of(llm).runner.sampler.lm_head.weight)
    del llm
    gc.collect()
    assert weight() is None


def test_a_length_that_the_user_set_is_never_shortened(tiny):
    llm = small_llm(
        tiny("qwen3"), kv_cache_memory_bytes=48 * 4096, max_model_len=100, enforce_eager=True
    )
    with pytest.raises(ValueError, match="needs 100 tokens"):
        tokens(llm, [65] * 40, None)


@pytest.mark.parametrize("overlap", [False, True])
def test_logits_that_are_not_finite_fail_only_their_own_request(tiny, overlap, caplog):
    llm = small_llm(tiny("qwen3"), async_scheduling=overlap)
    expected = tokens(llm, [65, 66])
    with torch.inference_mode():
        engine_of(llm).runner.model.embed_tokens.weight[256] = torch.nan
    params = [greedy(5, presence_penalty=1), greedy(5)]
    outputs = llm.generate([[65, 256], [65, 66]], params)
    broken, sound = (output.outputs[0] for output in outputs)
    assert (broken.token_ids, broken.logprobs, broken.finish_reason) == ([], [], "error")
    assert sound.token_ids == expected == tokens(llm, [65, 66])
    assert "logits are not finite" in caplog.text
    assert_drained(llm)


def test_vllm_s_arguments_are_accepted_only_where_they_change_nothing(tiny):
    llm = small_llm(
        tiny("qwen3_vl"),
        mm_processor_kwargs={"min_pixels": 784, "fps": 1},
        runner="generate",
        enforce_eager=True,
    )
    prompt = {"prompt": "<|image_pad|>", "multi_modal_data": {"image": PICTURES[0], "video": None}}
    assert len(llm.generate(prompt, lora_request=None)[0].prompt_token_ids) == 6
    with pytest.raises(ValueError, match="lora_request='adapter' is not supported"):
        llm.generate("Hi", lora_request="adapter")
    part = {"type": "image", "image": PICTURES[0], "max_pixels": 4096}
    with pytest.raises(ValueError, match="max_pixels in a part is not supported"):
        llm.chat([{"role": "user", "content": [part]}])


def test_a_grammar_is_compiled_once_for_each_request(llm, monkeypatch):
    compile_spec = Mock(wraps=llm._engine.grammars.compile_spec)
    monkeypatch.setattr(llm._engine.grammars, "compile_spec", compile_spec)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="ok"))
    assert llm.generate("Hi", params)[0].outputs[0].text == "ok"
    compile_spec.assert_called_once()
