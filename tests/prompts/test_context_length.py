"""The same request is clamped offline and refused by the server, by one set of rules."""

import pytest

from turnout import SamplingParams
from turnout.errors import InputError
from turnout.prompts.context_length import ContextLength
from turnout.prompts.errors import PromptTooLongError, ReplyTooLongError

CONTEXT = ContextLength(max_model_len=10, cache_length=10)


@pytest.mark.parametrize("on_overflow", ["clamp", "refuse"])
@pytest.mark.parametrize(("prompt_len", "max_tokens"), [(6, 4), (9, None), (10, 0)])
def test_a_request_may_fill_the_context(prompt_len, max_tokens, on_overflow):
    CONTEXT.check_reply(prompt_len, SamplingParams(max_tokens=max_tokens), on_overflow)
    assert CONTEXT.max_sequence_length(prompt_len, max_tokens) == 10


def test_max_tokens_past_the_context_is_clamped_or_refused():
    params = SamplingParams(max_tokens=5)
    CONTEXT.check_reply(6, params, "clamp")
    assert CONTEXT.max_sequence_length(6, params.max_tokens) == 10
    with pytest.raises(ReplyTooLongError, match="needs 11: 6 of prompt and 5 of reply"):
        CONTEXT.check_reply(6, params, "refuse")


def test_a_prompt_that_leaves_no_room_is_refused_either_way():
    with pytest.raises(InputError, match="leaves no room for a reply"):
        CONTEXT.check_reply(10, SamplingParams(), "clamp")
    with pytest.raises(PromptTooLongError):
        CONTEXT.check_reply(10, SamplingParams(), "refuse")


@pytest.mark.parametrize(
    ("preferred", "min_tokens", "expected"), [(None, 0, 4), (2, 0, 2), (9, 0, 4), (2, 3, 3)]
)
def test_the_default_max_tokens_fits_after_the_prompt(preferred, min_tokens, expected):
    assert CONTEXT.default_max_tokens(6, preferred, min_tokens) == expected
