"""Feeds tokens to the output processor as the engine would."""

from turnout import SamplingParams, ToolCall
from turnout.outputs.events import TokenEvent, TokenLogprobs
from turnout.outputs.parsers import detect_reply_format
from turnout.outputs.processor import RequestState


def stream(tokenizer, prompt, tokens, parse_options, ends=(), chat_template=None, **params):
    """Returns a completion and its deltas, one for each token, which must add up to it."""
    params = SamplingParams(max_tokens=None, **params)
    prompt_token_ids = tokenizer.encode(prompt).ids
    reply_format = detect_reply_format(tokenizer, chat_template)
    state = RequestState("r", prompt, prompt_token_ids, params, reply_format, parse_options)
    events = [TokenEvent("r", 0, [token]) for token in tokens] or [TokenEvent("r", 0, [])]
    events[-1].finish_reason = "stop" if tokens and tokens[-1] in ends else "length"
    deltas = [state.add(event) for event in events]
    (completion,) = state.output.outputs
    assert_deltas_add_up(deltas, completion)
    return completion, deltas


def assert_deltas_add_up(deltas, completion):
    calls = []
    for delta in deltas:
        for call in delta.tool_calls:
            if call.name is not None:
                calls.append(ToolCall(call.name, ""))
            assert call.index == len(calls) - 1
            calls[-1].arguments += call.arguments
    assert calls == completion.tool_calls
    assert "".join(delta.text for delta in deltas) == completion.text
    assert ("".join(delta.reasoning for delta in deltas) or None) == completion.reasoning


def fields(completion):
    """Returns a completion's reasoning, its text, and each tool call's name and arguments."""
    calls = [(call.name, call.arguments) for call in completion.tool_calls]
    return (completion.reasoning, completion.text, *calls)


def grouped_events(request_id, tokens, finish_reason, group_size, index=0):
    """Returns a completion's events, each with `group_size()` tokens and their log-probabilities.

    A log-probability depends only on the token's position, so it is the same in any grouping.
    """
    logprobs = [
        TokenLogprobs(token, -1 - position / 8, 2, [0], [-0.5])
        for position, token in enumerate(tokens)
    ]
    events = []
    start = 0
    while start < len(tokens):
        stop = start + group_size()
        events.append(TokenEvent(request_id, index, tokens[start:stop], logprobs[start:stop]))
        start = stop
    events[-1].finish_reason = finish_reason
    return events
