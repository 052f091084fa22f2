"""Bad words, thinking budgets, chosen log-probabilities, truncation and metrics, through `LLM`.

The engines overlap their steps and capture graphs, on the GPU if there is one.
"""

import itertools
import json
import random
import re
import time

import pytest
import torch

from tests.support.engines import (
    assert_drained,
    engine_of,
    greedy,
    preempt_each_once,
    small_llm,
    turn,
)
from tests.support.oracle import Oracle
from tests.support.tiny import EOS
from turnout import SamplingParams, StructuredOutputsParams
from turnout.config import ReasoningConfig
from turnout.config.engine import EngineConfig
from turnout.engine.reply_rules import describe_rules
from turnout.engine.token_masks import BannedWords
from turnout.llm_engine import LLMEngine
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.structured_output import bitmask

CHATML = "<|im_start|>user\nWhy <think>?<|im_end|>\n<|im_start|>assistant\n"
HARMONY = "<|start|>user<|message|>Why?<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
NEXT_HEADER = "<|end|><|start|>assistant<|channel|>"
LETTERS = list(b"abcdefgh")
DIGIT = dict(
    type="object",
    properties=dict(n=dict(enum=[1, 2])),
    required=["n"],
    additionalProperties=False,
)


class Model:
    """An engine, transformers' model of the same checkpoint, and a prompt in mid-thought."""

    def __init__(self, folder, is_harmony):
        self.llm = small_llm(folder, async_scheduling=True)
        self.encode = self.llm.get_tokenizer().encode
        self.decode = self.llm.get_tokenizer().decode
        self.is_harmony = is_harmony
        self.thinking = HARMONY + ANALYSIS + "\n" if is_harmony else CHATML + "<think>\n"
        self.ending = self.encode(NEXT_HEADER if is_harmony else "</think>")
        self._oracle = Oracle(folder)

    @torch.no_grad()
    def logprobs(self, output, completion):
        """Returns transformers' log-probabilities at each position of a reply."""
        token_ids = torch.tensor([output.prompt_token_ids + completion.token_ids[:-1]])
        logits = self._oracle.model(token_ids).logits[0, len(output.prompt_token_ids) - 1 :]
        return logits.log_softmax(-1)

    def reply(self, prompt, params, options):
        """Returns the completions of a request that is run and parsed as the server would."""
        engine = self.llm._engine
        prompt = engine.prompts.build(prompt)
        rules = describe_rules(engine.reply_format, prompt.token_ids, params, options, ())
        engine.core.add_request(
            "r",
            prompt,
            params,
            engine.grammars.compile(prompt.token_ids, params, options),
            make_forced_fn=engine.forced_tokens(rules, params),
        )
        output = engine.output_processor.add_request("r", None, prompt.token_ids, params, options)
        while engine.core.has_work:
            engine.step()
        return output.outputs


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_text", "gpt_oss"])
def model(request, tiny):
    return Model(tiny(request.param), is_harmony=request.param == "gpt_oss")


@pytest.fixture(scope="module")
def llm(tiny):
    config = ReasoningConfig(reasoning_start_str="<think>", reasoning_end_str=" Enough.</think>")
    return small_llm(
        tiny("qwen3"),
        async_scheduling=True,
        max_model_len=96,
        max_num_seqs=2,
        reasoning_config=config,
    )


def first(outputs):
    return outputs[0].outputs[0]


# Bad words.


def test_bad_words_leave_the_likeliest_token_that_completes_none(model, monkeypatch):
    free = first(model.llm.generate("Hi", greedy(24, allowed_token_ids=LETTERS))).text
    words = [free[2:4], free[5:8], free[-1], "i" + free[0]]  # the prompt's "i" must not count
    victims = preempt_each_once(model.llm, monkeypatch)
    params = greedy(24, allowed_token_ids=LETTERS, bad_words=words, n=2)
    before = engine_of(model.llm).stats().num_preemptions
    (output,) = model.llm.generate("Hi", params)
    assert len(victims) == 2
    assert output.metrics.num_preemptions == engine_of(model.llm).stats().num_preemptions - before

    completion, twin = output.outputs
    assert completion.text == twin.text != free
    for position, logprobs in enumerate(model.logprobs(output, completion)):
        before = completion.text[:position]
        legal = [token for token in LETTERS if not (before + chr(token)).endswith(tuple(words))]
        assert completion.token_ids[position] == max(legal, key=lambda token: logprobs[token])
    assert_drained(model.llm)


def test_a_token_is_banned_exactly_where_it_completes_one_of_overlapping_words():
    rng = random.Random(0)
    for _ in range(50):
        words = [bytes(rng.choices(range(3), k=rng.randint(1, 5))) for _ in range(6)]
        banned_words = BannedWords(map(tuple, words), vocab_size=3)
        for _ in range(20):
            reply = rng.choices(range(3), k=rng.randint(0, 6))
            is_legal = [not bytes([*reply, token]).endswith(tuple(words)) for token in range(3)]
            assert bitmask.unpack(banned_words.mask_after(reply), 3).tolist() == is_legal


def test_bad_words_affect_no_other_request(llm):
    params = [greedy(allowed_token_ids=LETTERS), greedy(), greedy(bad_words=list("abcdefgh"))]
    alone = [first(llm.generate("Hi", each)).token_ids for each in params]
    assert [each.outputs[0].token_ids for each in llm.generate(["Hi"] * 3, params)] == alone


def test_a_grammar_avoids_bad_words(llm):
    constraint = StructuredOutputsParams(regex="x[ab]{20}")
    params = SamplingParams(max_tokens=30, structured_outputs=constraint, bad_words=["aa"])
    text = first(llm.generate("Hi", params)).text
    assert re.fullmatch("x[ab]{20}", text)
    assert "aa" not in text


@pytest.mark.parametrize(
    "fields",
    [
        dict(allowed_token_ids=[ord("a"), EOS], min_tokens=3),
        dict(structured_outputs=StructuredOutputsParams(choice=["aaa"])),
    ],
    ids=["min_tokens", "grammar"],
)
def test_a_completion_fails_rather_than_write_a_bad_word(llm, fields, caplog):
    failed, other = llm.generate(["Hi"] * 2, [SamplingParams(bad_words=["aa"], **fields), greedy()])
    assert (failed.outputs[0].text, failed.outputs[0].finish_reason) == ("a", "error")
    assert not failed.metrics.is_corrupted
    assert "bad_words left no token" in caplog.text
    assert other.outputs[0].token_ids == first(llm.generate("Hi", greedy())).token_ids


@pytest.mark.pypi
def test_a_bad_word_is_banned_with_and_without_a_space_before_it(real_vocab):
    config = EngineConfig.from_arguments(
        real_vocab("qwen3"), trial=False, load_format="dummy", max_model_len=64
    )
    engine = LLMEngine(config)
    params = SamplingParams(bad_words=[" giraffe", "\n"])
    rules = engine.make_request(engine.prompts.build("Hi"), params).rules
    texts = [engine.tokenizer.decode(word) for word in rules.bad_words]
    assert texts == ["giraffe", " giraffe", "\n", " \n"]


# Thinking budgets.


def test_reasoning_ends_at_its_budget_and_the_model_goes_on_from_there(model, monkeypatch):
    """The prompt holds one token of the reasoning, which counts, as in vLLM."""
    budgets = [0, 1, 7, None]
    all_params = [
        greedy(32, allowed_token_ids=LETTERS, thinking_token_budget=budget) for budget in budgets
    ]
    victims = preempt_each_once(model.llm, monkeypatch)
    outputs = model.llm.generate([model.thinking] * len(budgets), all_params)
    assert victims

    for budget, output in zip(budgets, outputs, strict=True):
        completion = output.outputs[0]
        best = model.logprobs(output, completion)[:, LETTERS].argmax(-1).tolist()
        expected = [LETTERS[index] for index in best]
        if budget is not None:
            ending = model.ending
            if model.is_harmony:
                is_final = model.decode(completion.token_ids).count("<|channel|>final")
                ending = ending + model.encode("final<|message|>" if is_final else "commentary")
            start = max(budget - 1, 0)
            expected[start : start + len(ending)] = ending
        assert completion.token_ids == expected[:32]
    assert_drained(model.llm)


@pytest.mark.parametrize("forces_call", [False, True], ids=["schema", "call"])
def test_a_budget_leads_into_a_constrained_answer_or_a_forced_call(model, forces_call):
    options = ParseOptions("chat")
    constraint = StructuredOutputsParams(json=DIGIT)
    if forces_call:
        options = ParseOptions("chat", (Tool("pick", DIGIT),), must_call=True, parallel_calls=False)
        constraint = None
    # The bias keeps the reasoning from ending by itself, and its characters whole.
    bias = dict.fromkeys(b"abcdefgh", 30) | dict.fromkeys(model.encode("<|message|>"), 15)
    params = SamplingParams(
        n=3,
        seed=0,
        max_tokens=300,
        logit_bias=bias if model.is_harmony else dict.fromkeys(LETTERS, 30),
        structured_outputs=constraint,
        thinking_token_budget=6,
    )
    completions = model.reply(model.thinking, params, options)
    for completion in completions:
        assert (len(completion.reasoning), completion.finish_reason) == (5, "stop")
        answer = completion.tool_calls[0].arguments if forces_call else completion.text
        assert json.loads(answer) in [{"n": 1}, {"n": 2}]
    assert len({completion.reasoning for completion in completions}) > 1


def test_under_a_grammar_the_reasoning_finishes_its_character(model):
    """The bias makes every character one of three bytes, and the budget runs out in the second."""
    params = SamplingParams(
        max_tokens=300,
        seed=0,
        logit_bias={0xE6: 100},
        structured_outputs=StructuredOutputsParams(choice=["yes"]),
        thinking_token_budget=5,
    )
    (completion,) = model.reply(model.thinking, params, ParseOptions("chat"))
    assert (len(completion.reasoning), completion.num_reasoning_tokens) == (2, 6)
    assert completion.text == "yes"


def test_a_budget_that_is_not_reached_changes_nothing_and_sends_no_mask(model, monkeypatch):
    expected = first(model.llm.generate(model.thinking, greedy())).token_ids
    runner = engine_of(model.llm).runner
    sample_tokens = runner.sample_tokens
    masks = []

    def record_masks(metadata):
        masks.append(metadata.masks)
        return sample_tokens(metadata)

    monkeypatch.setattr(runner, "sample_tokens", record_masks)
    outputs = model.llm.generate(model.thinking, greedy(thinking_token_budget=100))
    assert first(outputs).token_ids == expected
    assert set(masks) == {None}


def test_the_reasoning_config_adds_a_phrase_before_the_end(llm):
    params = greedy(16, allowed_token_ids=LETTERS, thinking_token_budget=3)
    text = first(llm.generate(CHATML + "<think>", params)).text
    assert re.fullmatch(r"[a-h]{3} Enough\.</think>[a-h]{4}", text)


def test_an_end_that_is_a_stop_token_waits_for_min_tokens(llm):
    stop_token_ids = llm.get_tokenizer().encode("</think>")
    params = greedy(
        40,
        allowed_token_ids=LETTERS,
        thinking_token_budget=0,
        min_tokens=12,
        stop_token_ids=stop_token_ids,
    )
    completion = first(llm.generate(CHATML + "<think>", params))
    assert completion.finish_reason == "stop"
    assert len(completion.token_ids) > 12


def test_a_budget_does_not_touch_an_answer_that_a_grammar_begins_at_once(llm):
    constraint = StructuredOutputsParams(regex='"[ -~]{12}"')
    params = dict(temperature=0, max_tokens=20, structured_outputs=constraint)
    free, limited = llm.generate(
        [CHATML + "<think>"] * 2,
        [SamplingParams(**params), SamplingParams(**params, thinking_token_budget=2)],
    )
    assert limited.outputs[0].text == free.outputs[0].text


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("qwen3", dict(reasoning_start_str="[THINK]"), "must be '<think>'"),
        ("qwen3", dict(reasoning_end_str="</think>Answer:"), "must end in '</think>'"),
        ("qwen3", dict(reasoning_end=""), "key 'reasoning_end' is not supported"),
        ("llama", dict(reasoning_end_str="</think>"), "no reasoning markers"),
    ],
)
def test_a_reasoning_config_for_other_markers_is_refused(tiny, family, config, message):
    with pytest.raises(ValueError, match=message):
        small_llm(tiny(family), reasoning_config=config)


# Log-probabilities of chosen tokens.


def test_logprob_token_ids_are_reported_in_place_of_the_likeliest(model):
    all_token_ids = [[200, 5, 5], None, list(range(256)), [7]]
    all_params = [
        greedy(4, logprob_token_ids=all_token_ids[0], logprobs=None, logit_bias={5: 100}),
        greedy(3, logprobs=2),
        greedy(2, logprob_token_ids=all_token_ids[2], logprobs=256, n=2),
        greedy(5, logprob_token_ids=all_token_ids[3], temperature=1.5, prompt_logprobs=1),
    ]
    outputs = model.llm.generate(["Hi", "A longer prompt", "Why?", "So"], all_params)
    for token_ids, output in zip(all_token_ids, outputs, strict=True):
        for completion in output.outputs:
            exact = model.logprobs(output, completion)
            for position, entries in enumerate(completion.logprobs):
                wanted = token_ids or exact[position].topk(2).indices.tolist()
                assert list(entries) == [*dict.fromkeys([completion.token_ids[position], *wanted])]
                reported = [entry.logprob for entry in entries.values()]
                assert reported == pytest.approx(exact[position, list(entries)].tolist(), abs=1e-4)


# Truncation.


@pytest.mark.parametrize(
    ("kwargs", "kept"),
    [
        (dict(truncate_prompt_tokens=3), slice(-3, None)),
        (dict(truncate_prompt_tokens=3, truncation_side="right"), slice(3)),
        (dict(truncation=True, max_length=4, padding=False), slice(-4, None)),
        (dict(truncate_prompt_tokens=-1), slice(-95, None)),
        (dict(truncation=True, truncation_side="right", add_special_tokens=False), slice(95)),
    ],
)
def test_a_long_prompt_is_truncated_on_request(llm, kwargs, kept):
    text = "".join(map(str, range(100)))
    chat = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    outputs = llm.generate([text, list(text.encode()), "Hi"], greedy(4), tokenization_kwargs=kwargs)
    outputs += llm.chat(turn(text), greedy(4), tokenization_kwargs=kwargs)
    for output, whole in zip(outputs, [text, text, "Hi", chat], strict=True):
        assert output.prompt_token_ids == llm.get_tokenizer().encode(whole)[kept]
    assert outputs[0].prompt == text
    uncut = llm.generate(outputs[0].prompt_token_ids, greedy(4))
    assert first(outputs).token_ids == first(uncut).token_ids


def test_a_prompt_of_any_length_can_be_truncated(llm):
    kwargs = dict(truncate_prompt_tokens=3)
    (output,) = llm.generate("z" * 300_000 + "end", greedy(1), tokenization_kwargs=kwargs)
    assert output.prompt_token_ids == list(b"end")


def test_a_truncated_prompt_keeps_its_cache_salt(llm):
    prompts = [dict(prompt="z" * 200, cache_salt=salt) for salt in ("a", "b", "a")]
    outputs = [
        llm.generate(prompt, greedy(1), tokenization_kwargs=dict(truncate_prompt_tokens=40))[0]
        for prompt in prompts
    ]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 32]


# Priority and metrics.


def test_metrics_show_the_stages_of_requests_in_the_order_of_their_priority(llm):
    start_time = time.time()
    start_ts = time.monotonic()
    outputs = llm.generate(["A", "B", "C"], greedy(5, n=2), priority=[1, 2, -3])
    end_ts = time.monotonic()

    for output in outputs:
        metrics = output.metrics
        stages = [metrics.queued_ts, metrics.scheduled_ts, metrics.first_token_ts]
        stages = [start_ts, *stages, metrics.last_token_ts, end_ts]
        assert all(before < after for before, after in itertools.pairwise(stages))
        first_token_time = metrics.arrival_time + metrics.first_token_latency
        assert start_time <= metrics.arrival_time < first_token_time <= time.time()
        assert (metrics.num_generation_tokens, metrics.num_preemptions) == (10, 0)
        assert not metrics.is_corrupted
    by_turn = sorted(outputs, key=lambda output: output.metrics.scheduled_ts)
    assert [output.prompt for output in by_turn] == ["C", "A", "B"]


def test_metrics_count_the_tokens_up_to_a_stop_string(llm):
    (output,) = llm.generate("Hi", SamplingParams(allowed_token_ids=[ord("a")], stop="aaa"))
    assert output.metrics.num_generation_tokens == len(output.outputs[0].token_ids) == 3


# All of them together.


def random_params(rng, think_end):
    """Returns a seeded request that writes letters, with any of the other options."""
    words = ["".join(rng.choices("abc", k=rng.randint(2, 3))) for _ in range(3)]
    options = dict(
        n=2,
        bad_words=words,
        thinking_token_budget=rng.randint(0, 6),
        logprob_token_ids=rng.sample(range(256), 3),
        structured_outputs=StructuredOutputsParams(regex="[a-d]{30}"),
    )
    chosen = {name: value for name, value in options.items() if rng.random() < 0.6}
    bias = dict.fromkeys(b"abcd", 30) | {think_end: -30}
    return SamplingParams(seed=rng.randrange(99), max_tokens=16, logit_bias=bias, **chosen)


def test_any_mix_of_options_is_kept_to_and_gives_the_replies_of_each_alone(model, monkeypatch):
    rng = random.Random(0)
    all_params = [random_params(rng, model.ending[0]) for _ in range(8)]
    alone = [model.llm.generate(model.thinking, params)[0] for params in all_params]
    victims = preempt_each_once(model.llm, monkeypatch)
    priorities = [rng.randint(-1, 1) for _ in all_params]
    outputs = model.llm.generate([model.thinking] * 8, all_params, priority=priorities)
    assert victims

    for params, output, expected in zip(all_params, outputs, alone, strict=True):
        for completion, twin in zip(output.outputs, expected.outputs, strict=True):
            assert (completion.token_ids, completion.finish_reason) == (twin.token_ids, "length")
            assert not any(word in completion.text for word in params.bad_words)
            for token_id in params.logprob_token_ids or ():
                assert all(token_id in entries for entries in completion.logprobs)
            is_all_answer = params.structured_outputs and not model.is_harmony
            if params.thinking_token_budget is not None and not is_all_answer:
                end = completion.token_ids.index(model.ending[0])
                assert end == max(params.thinking_token_budget - 1, 0)
    assert_drained(model.llm)


# Bad input.


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        (dict(bad_words="word"), {}, "bad_words must be a list"),
        (dict(bad_words=[""]), {}, "bad_words must be a list"),
        (dict(bad_words=["\ud800"]), {}, "not valid Unicode"),
        (dict(bad_words=list(map(str, range(129)))), {}, "the most is 128"),
        (dict(bad_words=["a" * 33]), {}, "has 33 tokens"),
        (dict(bad_words=["a"], allowed_token_ids=[97]), {}, "every one of allowed_token_ids"),
        (dict(thinking_token_budget=-2), {}, "thinking_token_budget must be an integer"),
        (dict(logprob_token_ids=[288]), {}, "outside the vocabulary"),
        (dict(logprob_token_ids=[1] * 257), {}, "the most is 256"),
        (dict(logprob_token_ids=[1], logprobs=5), {}, "logprobs cannot be 5"),
        ({}, dict(priority=[1, 2]), "1 prompts but 2 priorities"),
        ({}, dict(priority=2**31), "priority must be an integer"),
        ({}, dict(tokenization_kwargs=dict(truncate_prompt_tokens=0)), "at least 1, or -1"),
        ({}, dict(tokenization_kwargs=dict(truncation_side="middle")), "truncation_side 'middle'"),
        ({}, dict(tokenization_kwargs=dict(max_length=5)), "needs truncation=True"),
        ({}, dict(tokenization_kwargs=dict(padding="max_length")), "padding='max_length'"),
        ({}, dict(tokenization_kwargs=dict(truncate=True)), "did you mean truncation"),
    ],
)
def test_bad_input_is_refused_by_name(llm, params, arguments, message):
    with pytest.raises(ValueError, match=message):
        llm.generate("Hi", SamplingParams(**params), **arguments)
    assert_drained(llm)
