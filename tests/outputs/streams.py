"""Feeds tokens to a Reply as the engine would."""

from turnout import SamplingParams, ToolCall
from turnout.outputs.events import TokenEvent
from turnout.outputs.processor import RequestState


def stream(tokenizer, prompt, tokens, reading, ends=(), **params):
    """The completion and its deltas, which are checked to add up to it."""
    params = SamplingParams(max_tokens=None, **params)
    reply = RequestState("r", prompt, tokenizer.encode(prompt).ids, params, tokenizer, reading)
    events = [TokenEvent("r", 0, [token]) for token in tokens] or [TokenEvent("r", 0, [])]
    events[-1].finish_reason = "stop" if tokens and tokens[-1] in ends else "length"
    deltas = [reply.add(event) for event in events]
    (completion,) = reply.output.outputs
    calls = []
    for piece in (call for delta in deltas for call in delta.calls):
        if piece.name is not None:
            calls.append(ToolCall(piece.name, ""))
        assert piece.index == len(calls) - 1
        calls[-1].arguments += piece.arguments
    assert calls == completion.tool_calls
    assert "".join(delta.text for delta in deltas) == completion.text
    assert ("".join(delta.reasoning for delta in deltas) or None) == completion.reasoning
    return completion, deltas


def fields(completion):
    return (
        completion.reasoning,
        completion.text,
        *((call.name, call.arguments) for call in completion.tool_calls),
    )
