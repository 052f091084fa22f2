"""The output processor: from token events to completions."""

import random
from functools import partial

import pytest

from tests.outputs.sample_tokenizers import byte_level, harmony, qwen, sentence_piece
from tests.outputs.streams import assert_deltas_add_up, grouped_events
from turnout.config.sampling import SamplingParams
from turnout.outputs.events import TokenEvent, TokenLogprobs
from turnout.outputs.parse_options import OFFLINE, ParseOptions, Tool
from turnout.outputs.parsers import detect_reply_format
from turnout.outputs.processor import OutputProcessor, RequestState
from turnout.outputs.request_output import Logprob

BYTES = byte_level()
PIECES = sentence_piece()


def new_state(tokenizer=BYTES, prompt_token_ids=(1,), **params):
    reply_format = detect_reply_format(tokenizer)
    return RequestState("r", None, prompt_token_ids, SamplingParams(**params), reply_format)


def run(tokens, finish="length", stop_token_id=None, tokenizer=BYTES, **params):
    """Returns the completion that these tokens make, one in each event."""
    state = new_state(tokenizer, tokenizer.encode("the").ids, **params)
    events = [TokenEvent("r", 0, [tokenizer.token_to_id(token)]) for token in tokens]
    assert [None] not in [event.token_ids for event in events]
    events[-1].finish_reason = finish
    events[-1].stop_token_id = stop_token_id
    texts = [state.add(event).text for event in events]
    (completion,) = state.output.outputs
    assert state.output.finished
    assert "".join(texts) == completion.text
    return completion


def ending(completion):
    num_tokens = len(completion.token_ids)
    return completion.text, completion.finish_reason, completion.stop_reason, num_tokens


def test_a_stop_string_across_tokens_ends_the_reply_and_later_tokens_are_ignored():
    assert ending(run(["aE", "N", "Db", "x", "y"], stop="END")) == ("a", "stop", "END", 3)


def test_a_stop_string_can_be_included():
    completion = run(["aE", "N", "Db"], stop="END", include_stop_str_in_output=True)
    assert ending(completion) == ("aEND", "stop", "END", 3)


def test_held_text_is_released_at_the_length_limit():
    assert ending(run(["aE", "N"], stop="END")) == ("aEN", "length", None, 2)


def test_a_character_cut_off_by_the_length_limit_is_shown_as_a_replacement():
    assert ending(run(["x", "â"], stop="a")) == ("x\ufffd", "length", None, 2)


def test_stop_strings_wait_for_min_tokens():
    assert ending(run("xaxaxa", stop="a", min_tokens=2)) == ("xax", "stop", "a", 4)


def test_a_newline_spelled_as_a_byte_stops_at_once_but_not_before_min_tokens():
    tokens = ["▁sky", "<0x0A>", "a", "<0x0A>", "b"]
    assert ending(run(tokens, tokenizer=PIECES, stop="\n")) == (" sky", "stop", "\n", 2)
    completion = run(tokens, tokenizer=PIECES, stop="\n", min_tokens=2)
    assert ending(completion) == (" sky\na", "stop", "\n", 4)


@pytest.mark.parametrize(("include", "text"), [(False, "a"), (True, "ab")])
def test_the_stop_token_is_counted_but_shown_only_on_request(include, text):
    b = BYTES.token_to_id("b")
    assert ending(run("ab", "stop", b, include_stop_str_in_output=include)) == (text, "stop", b, 2)


def test_special_tokens_are_shown_on_request_except_for_the_one_that_ends_the_reply():
    tokens = ["<s>", "<think>", "</s>"]
    assert ending(run(tokens, "stop")) == ("<think>", "stop", None, 3)
    assert run(tokens, "stop", skip_special_tokens=False).text == "<s><think>"


def test_nothing_is_scored_unless_asked():
    completion = run("ab")
    assert (completion.logprobs, completion.cumulative_logprob) == (None, None)


def test_without_detokenizing_the_tokenizer_is_not_used():
    params = SamplingParams(detokenize=False, logprobs=0)
    state = RequestState("r", None, [1], params, reply_format=None)
    event = TokenEvent("r", 0, [7], [TokenLogprobs(7, -1.0, 3, [], [])], "length")
    assert state.add(event).text == ""
    (completion,) = state.output.outputs
    assert (completion.text, completion.token_ids) == ("", [7])
    assert completion.logprobs == [{7: Logprob(-1.0, 3, None)}]


def test_logprobs_list_the_chosen_token_first_and_add_up():
    start, the, sky = PIECES.encode("the sky").ids
    state = new_state(PIECES, [start, the], logprobs=2, prompt_logprobs=0)
    logprobs = [TokenLogprobs(sky, -1.5, 2, [the, sky], [-0.5, -1.5])]
    of_prompt = [TokenLogprobs(the, -3.0, 9, [], [])]
    state.add(TokenEvent("r", 0, [sky], logprobs, prompt_logprobs=of_prompt, num_cached_tokens=1))
    state.add(TokenEvent("r", 0, [sky], logprobs, "length"))
    (completion,) = state.output.outputs
    assert list(completion.logprobs[0].items()) == [
        (sky, Logprob(-1.5, 2, " sky")),
        (the, Logprob(-0.5, 1, " the")),
    ]
    assert completion.cumulative_logprob == -3.0
    assert state.output.prompt_logprobs == [None, {the: Logprob(-3.0, 9, " the")}]
    assert state.output.num_cached_tokens == 1


def test_a_request_for_no_tokens_finishes_empty():
    state = new_state(max_tokens=0, prompt_logprobs=1, stop="x")
    state.add(TokenEvent("r", 0, [], finish_reason="length", prompt_logprobs=[]))
    assert ending(state.output.outputs[0]) == ("", "length", None, 0)
    assert state.output.prompt_logprobs == [None]


def test_completions_are_independent_and_the_request_ends_with_the_last():
    state = new_state(n=2, stop="ab")
    for index, token in [(0, "a"), (1, "b"), (0, "b")]:
        state.add(TokenEvent("r", index, [BYTES.token_to_id(token)]))
    assert [completion.finished() for completion in state.output.outputs] == [True, False]
    assert not state.output.finished
    state.add(TokenEvent("r", 1, [BYTES.token_to_id("a")], finish_reason="length"))
    assert [completion.text for completion in state.output.outputs] == ["", "ba"]
    assert state.output.finished


@pytest.fixture
def processor():
    return OutputProcessor(detect_reply_format(BYTES))


def event_of(request_id, letters, index=0, finish_reason=None):
    token_ids = [BYTES.token_to_id(letter) for letter in letters]
    return TokenEvent(request_id, index, token_ids, finish_reason=finish_reason)


def test_a_stop_string_inside_an_event_drops_the_rest_and_aborts_the_completion(processor):
    output = processor.add_request("r", None, [1], SamplingParams(n=2, stop="b"))
    processed = processor.process_outputs([event_of("r", "abc"), event_of("r", "x", index=1)])
    assert ending(output.outputs[0]) == ("a", "stop", "b", 2)
    assert [update.token_range for update in processed.updates] == [range(2), range(1)]
    assert processed.to_abort == [("r", 0)]
    assert processor.process_outputs([event_of("r", "d")]) == ([], [], {})


def test_the_finish_reason_belongs_to_an_event_s_last_token(processor):
    output = processor.add_request("r", None, [1], SamplingParams())
    processed = processor.process_outputs([event_of("r", "abc", finish_reason="stop")])
    assert ending(output.outputs[0]) == ("ab", "stop", None, 3)
    assert processed.to_abort == []


def test_an_aborted_request_names_its_unfinished_completions_and_gets_no_more_updates(processor):
    processor.add_request("r", None, [1], SamplingParams(n=3))
    processor.process_outputs([event_of("r", "a", index=1, finish_reason="length")])
    assert processor.abort_request("r") == [("r", 0), ("r", 2)]
    assert processor.process_outputs([event_of("r", "a")]).updates == []
    assert processor.abort_request("r") == []


def test_a_failure_in_one_request_leaves_the_others_running(processor):
    processor.add_request("broken", None, [1], SamplingParams(n=2))
    output = processor.add_request("sound", None, [1], SamplingParams())
    events = [TokenEvent("broken", 0, [-1]), event_of("sound", "ab", finish_reason="length")]
    processed = processor.process_outputs(events)
    assert list(processed.failures) == ["broken"]
    assert processed.to_abort == [("broken", 0), ("broken", 1)]
    assert ending(output.outputs[0]) == ("ab", "length", None, 2)


PLAIN_FRAGMENTS = ["the sky", " END", "EN", "\n", "天空", "🌍", "a", "<s>", "</s>"]
HERMES_FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f", "arguments": {'),
    '<tool_call>{"name": "f", "arguments": {"a": "b"}}</tool_call>',
]
HARMONY_FRAGMENTS = [
    "<|channel|>analysis<|message|>",
    "<|channel|>final<|message|>",
    "<|channel|>commentary to=functions.f<|message|>{}<|end|><|start|>assistant",
    "<|end|><|start|>assistant",
]
# A tokenizer, a prompt, how the reply is parsed, and what the reply is drawn from.
REPLY_KINDS = {
    "byte level": (byte_level, "the", OFFLINE, []),
    "sentence piece": (sentence_piece, "the", OFFLINE, []),
    "hermes": (
        qwen,
        "<|im_start|>assistant\n",
        ParseOptions("chat", (Tool("f"),)),
        HERMES_FRAGMENTS,
    ),
    "harmony": (harmony, "<|start|>assistant", OFFLINE, HARMONY_FRAGMENTS),
}


@pytest.mark.parametrize("kind", REPLY_KINDS)
def test_any_grouping_of_the_same_tokens_into_events_gives_the_same_output(kind):
    make_tokenizer, prompt, parse_options, format_fragments = REPLY_KINDS[kind]
    tokenizer = make_tokenizer()
    processor = OutputProcessor(detect_reply_format(tokenizer))
    prompt_token_ids = tokenizer.encode(prompt).ids

    def process(params, events):
        output = processor.add_request("r", prompt, prompt_token_ids, params, parse_options)
        updates, to_abort, failures = processor.process_outputs(events)
        (completion,) = output.outputs
        assert not failures
        assert_deltas_add_up([update.delta for update in updates], completion)
        indices = [index for update in updates for index in update.token_range]
        assert indices == list(range(len(completion.token_ids)))
        reasons = [update.finish_reason for update in updates]
        assert reasons == [None] * (len(updates) - 1) + [completion.finish_reason]
        assert to_abort == ([("r", 0)] if len(updates) < len(events) else [])
        return output

    rng = random.Random(kind)
    for _ in range(150):
        fragments = rng.choices(PLAIN_FRAGMENTS + 3 * format_fragments, k=rng.randint(1, 10))
        tokens = tokenizer.encode("".join(fragments), add_special_tokens=False).ids
        finish_reason = rng.choice(["stop", "length"])
        params = SamplingParams(
            max_tokens=None,
            min_tokens=rng.choice([0, 0, 3]),
            stop=rng.sample(["END", "\n", "空", "a</s>", "</tool_call>"], rng.randint(0, 2)),
            include_stop_str_in_output=rng.random() < 0.3,
            logprobs=1,
        )
        expected = process(params, grouped_events("r", tokens, finish_reason, lambda: 1))
        for max_group_size in (2, 5, 100):
            group_size = partial(rng.randint, 1, max_group_size)
            events = grouped_events("r", tokens, finish_reason, group_size)
            assert process(params, events) == expected
