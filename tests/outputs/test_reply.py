import pytest

from tests.outputs.sample_tokenizers import byte_level, sentence_piece
from turnout.config.sampling import SamplingParams
from turnout.outputs.events import TokenEvent, TokenLogprobs
from turnout.outputs.processor import RequestState
from turnout.outputs.request_output import Logprob

BYTES, PIECES = byte_level(), sentence_piece()


def run(tokens, finish="length", stop_token_id=None, tokenizer=BYTES, **params):
    reply = RequestState(
        "r", "the", tokenizer.encode("the").ids, SamplingParams(**params), tokenizer
    )
    events = [TokenEvent("r", 0, [tokenizer.token_to_id(token)]) for token in tokens]
    assert [None] not in [event.token_ids for event in events]
    events[-1].finish_reason, events[-1].stop_token_id = finish, stop_token_id
    pieces = [reply.add(event).text for event in events]
    (completion,) = reply.output.outputs
    assert reply.output.finished
    assert "".join(pieces) == completion.text
    return completion


def ending(completion):
    return (
        completion.text,
        completion.finish_reason,
        completion.stop_reason,
        len(completion.token_ids),
    )


def test_a_stop_string_across_tokens_ends_the_reply_and_later_tokens_are_ignored():
    assert ending(run(["aE", "N", "Db", "x", "y"], stop="END")) == ("a", "stop", "END", 3)


def test_a_stop_string_can_be_included():
    assert ending(run(["aE", "N", "Db"], stop="END", include_stop_str_in_output=True)) == (
        "aEND",
        "stop",
        "END",
        3,
    )


def test_held_text_is_released_at_the_length_limit():
    assert ending(run(["aE", "N"], stop="END")) == ("aEN", "length", None, 2)


def test_a_character_cut_off_by_the_length_limit_is_shown_as_a_replacement():
    assert ending(run(["x", "â"], stop="a")) == ("x\ufffd", "length", None, 2)


def test_stop_strings_wait_for_min_tokens():
    assert ending(run("xaxaxa", stop="a", min_tokens=2)) == ("xax", "stop", "a", 4)


def test_a_newline_spelled_as_a_byte_stops_at_once_but_not_before_min_tokens():
    tokens = ["▁sky", "<0x0A>", "a", "<0x0A>", "b"]
    assert ending(run(tokens, tokenizer=PIECES, stop="\n")) == (" sky", "stop", "\n", 2)
    assert ending(run(tokens, tokenizer=PIECES, stop="\n", min_tokens=2)) == (
        " sky\na",
        "stop",
        "\n",
        4,
    )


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
    reply = RequestState("r", None, [1], SamplingParams(detokenize=False, logprobs=0), None)
    assert (
        reply.add(TokenEvent("r", 0, [7], [TokenLogprobs(7, -1.0, 3, [], [])], "length")).text == ""
    )
    (completion,) = reply.output.outputs
    assert (completion.text, completion.token_ids, completion.logprobs) == (
        "",
        [7],
        [{7: Logprob(-1.0, 3, None)}],
    )


def test_logprobs_list_the_chosen_token_first_and_add_up():
    start, the, sky = PIECES.encode("the sky").ids
    reply = RequestState(
        "r", "the", [start, the], SamplingParams(logprobs=2, prompt_logprobs=0), PIECES
    )
    scored = TokenLogprobs(sky, -1.5, 2, [the, sky], [-0.5, -1.5])
    reply.add(
        TokenEvent(
            "r",
            0,
            sky,
            scored,
            prompt_logprobs=[TokenLogprobs(the, -3.0, 9, [], [])],
            num_cached_tokens=1,
        )
    )
    reply.add(TokenEvent("r", 0, [sky], [scored], "length"))
    (completion,) = reply.output.outputs
    assert list(completion.logprobs[0].items()) == [
        (sky, Logprob(-1.5, 2, " sky")),
        (the, Logprob(-0.5, 1, " the")),
    ]
    assert completion.cumulative_logprob == -3.0
    assert reply.output.prompt_logprobs == [None, {the: Logprob(-3.0, 9, " the")}]
    assert reply.output.num_cached_tokens == 1


def test_a_request_for_no_tokens_finishes_empty():
    reply = RequestState(
        "r", None, [1], SamplingParams(max_tokens=0, prompt_logprobs=1, stop="x"), BYTES
    )
    reply.add(TokenEvent("r", 0, [], finish_reason="length", prompt_logprobs=[]))
    assert ending(reply.output.outputs[0]) == ("", "length", None, 0)
    assert reply.output.prompt_logprobs == [None]


def test_completions_are_independent_and_the_request_ends_with_the_last():
    reply = RequestState("r", None, [1], SamplingParams(n=2, stop="ab"), BYTES)
    for index, token in [(0, "a"), (1, "b"), (0, "b")]:
        reply.add(TokenEvent("r", index, [BYTES.token_to_id(token)]))
    assert [each.finished() for each in reply.output.outputs] == [True, False]
    assert not reply.output.finished
    reply.add(TokenEvent("r", 1, [BYTES.token_to_id("a")], finish_reason="length"))
    assert [each.text for each in reply.output.outputs] == ["", "ba"]
    assert reply.output.finished
