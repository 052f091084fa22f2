"""Reasoning and tool calls, with no flag to say that the model has them."""

import json
import re

import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.scripted_model import CALL_WHILE_THINKING, CLOCK, SCRIPT, WEATHER, token_id


class Count(pydantic.BaseModel):
    count: int = pydantic.Field(ge=1, le=5)


def parts_of(reply):
    """Returns a reply's reasoning, content, tool calls and finish reason."""
    (choice,) = reply.choices
    message = choice.message
    calls = []
    for call in message.tool_calls or []:
        assert call.id.startswith("call_")
        assert call.type == "function"
        calls.append((call.function.name, json.loads(call.function.arguments)))
    return getattr(message, "reasoning", None), message.content or "", calls, choice.finish_reason


def read(server, **fields):
    """Returns the parts of a reply, which must be the same whole and through OpenAI's stream."""
    messages = [dict(role="user", content="hi")]
    fields = dict(model=server.model, messages=messages, temperature=0) | fields
    state = ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **fields):
        state.handle_chunk(chunk)
    parts = parts_of(server.client.chat.completions.create(**fields))
    assert parts_of(state.current_completion_snapshot) == parts
    return parts


def detokenize(server, token_ids):
    _, body = server.ask("/detokenize", dict(tokens=token_ids))
    return body["prompt"]


CALLED = [("weather", {"city": "Zürich"})], "tool_calls"


def test_qwens_reasoning_answer_and_call_come_apart(qwen):
    assert read(qwen, tools=[CLOCK, WEATHER]) == ("The END is 東京?", "On it. END", *CALLED)


def test_reasoning_can_be_hidden_or_switched_off(qwen):
    hidden = dict(include_reasoning=False)
    kwargs = dict(chat_template_kwargs=dict(enable_thinking=False))
    for fields in (dict(extra_body=hidden), dict(extra_body=kwargs), dict(reasoning_effort="none")):
        assert read(qwen, tools=[WEATHER], **fields) == (None, "On it. END", *CALLED)


def test_usage_counts_the_reasoning_even_where_it_is_hidden(qwen):
    def count(**fields):
        return qwen.chat(**fields).usage.completion_tokens_details.reasoning_tokens

    assert count(n=2, reasoning_effort="high", extra_body=dict(include_reasoning=False)) == 2
    assert count(reasoning_effort="none") == 0


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(qwen):
    def allowing(mode, *tools):
        choice = dict(type="allowed_tools", allowed_tools=dict(mode=mode, tools=tools))
        return dict(tools=[CLOCK, WEATHER], tool_choice=choice)

    assert read(qwen, **allowing("auto", WEATHER))[2:] == CALLED
    message = qwen.chat(**allowing("auto", CLOCK), max_tokens=200).choices[0].message
    assert (message.content, message.tool_calls[0].function.name) == ("On it. END", "clock")
    forced = allowing("required", CLOCK) | dict(parallel_tool_calls=False, max_tokens=200)
    assert read(qwen, **forced)[2] == [("clock", {})]
    with_all = qwen.chat(tools=[CLOCK, WEATHER]).usage.prompt_tokens
    assert qwen.chat(**allowing("auto", CLOCK)).usage.prompt_tokens == with_all


def test_in_a_chat_a_stop_string_ends_the_answer_and_not_the_reasoning(qwen):
    assert read(qwen, stop="END") == ("The END is 東京?", "On it. ", [], "stop")


@pytest.mark.parametrize("fields", [{}, dict(parallel_tool_calls=False), dict(stop="</tool_call>")])
def test_a_call_that_ends_the_turn_inside_the_think_block_is_served(qwen, fields):
    logit_bias = {str(token_id(qwen, CALL_WHILE_THINKING[1])): 2}
    assert read(qwen, tools=[WEATHER], logit_bias=logit_bias, **fields) == ("So.", "", *CALLED)


def test_a_served_completion_stops_at_a_special_token(qwen):
    (choice,) = qwen.complete("1", stop=".<|im_start|>user").choices
    assert (choice.text, choice.stop_reason) == ("Yes", ".<|im_start|>user")
    chunks = qwen.complete("1", stop=".<|im_start|>user", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Yes"


def test_completions_are_never_parsed(qwen):
    reply = qwen.complete("\n", max_tokens=20)
    assert (reply.choices[0].text, reply.model) == ("".join(SCRIPT[1:-1]), "qwen")


def test_a_call_and_its_result_go_back_to_the_model(qwen):
    question = [dict(role="developer", content="Be brief."), dict(role="user", content="hi")]
    call = qwen.chat(question, tools=[WEATHER]).choices[0].message
    messages = [
        *question,
        call,
        dict(role="tool", tool_call_id=call.tool_calls[0].id, content="Rain"),
    ]
    reply = qwen.chat(messages, tools=[WEATHER], extra_body=dict(return_token_ids=True))
    prompt = detokenize(qwen, reply.prompt_token_ids)
    assert prompt.startswith(
        json.dumps([WEATHER], ensure_ascii=False) + "<|im_start|>system\nBe brief."
    )
    assert '"arguments": {"city": "Zürich"}' in prompt
    assert "<|im_start|>tool\nRain" in prompt


def test_results_are_shown_in_the_order_of_their_calls_and_a_refusal_as_text(qwen):
    calls = [
        dict(id=name, type="function", function=dict(name=name, arguments="{}")) for name in "ab"
    ]
    results = [dict(role="tool", tool_call_id=name, content=f"of {name}") for name in "ba"]
    messages = [
        dict(role="assistant", refusal="No."),
        dict(role="assistant", tool_calls=calls),
        *results,
    ]
    _, body = qwen.ask("/tokenize", dict(messages=messages))
    assert re.findall(r"No\.|of .", detokenize(qwen, body["tokens"])) == ["No.", "of a", "of b"]


def test_a_parser_flag_that_does_not_suit_the_model_warns(gpt_oss):
    assert "--tool-call-parser hermes has no effect" in gpt_oss.log
    assert "--reasoning-parser" not in gpt_oss.log


def test_instructions_that_the_template_would_drop_are_moved_to_the_start(qwen):
    messages = [dict(role="user", content="hi"), dict(role="system", content="Be brief.")]
    _, body = qwen.ask("/tokenize", dict(messages=messages))
    assert detokenize(qwen, body["tokens"]).startswith("<|im_start|>system\nBe brief.")


def test_a_forced_call_shows_tools_and_earlier_calls_whatever_the_template(server):
    call = dict(id="a", type="function", function=dict(name="weather", arguments='{"city": "Ayr"}'))
    messages = [dict(role="user", content="hi"), dict(role="assistant", tool_calls=[call])]
    messages.append(dict(role="tool", tool_call_id="a", content="Rain"))
    body = dict(messages=messages, tools=[WEATHER], tool_choice="required")
    _, reply = server.ask("/v1/chat/completions", body | dict(max_tokens=1, return_token_ids=True))
    ids = reply["prompt_token_ids"]
    prompt = detokenize(server, ids)
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in prompt
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Ayr"}}\n</tool_call>' in prompt
    assert server.ask("/tokenize", body)[1]["tokens"] == ids
    assert server.ask("/tokenize", body | dict(tool_choice=None))[1]["error"]["param"] == "tools"


def test_qwens_answer_is_constrained_and_its_reasoning_is_not(qwen):
    reply = qwen.client.chat.completions.parse(
        model="qwen",
        messages=[dict(role="user", content="hi")],
        response_format=Count,
        temperature=0,
        max_tokens=400,
    )
    assert reply.choices[0].message.reasoning == "The END is 東京?"
    assert 1 <= reply.choices[0].message.parsed.count <= 5


def test_tool_choice_decides_whether_and_what_qwen_calls(qwen):
    named = dict(type="function", function=dict(name="clock"))
    parts = read(qwen, tools=[WEATHER, CLOCK], tool_choice=named)
    assert parts == ("The END is 東京?", "", [("clock", {})], "tool_calls")
    *_, calls, reason = read(qwen, tools=[WEATHER], tool_choice="required", max_tokens=400)
    assert (calls[0][1]["city"] in ("Zürich", "東京"), reason) == (True, "tool_calls")
    _, content, calls, _ = read(qwen, tools=[WEATHER], tool_choice="none", max_tokens=30)
    assert (content[:10], calls) == ("On it. END", [])


def reasons_briefly(server):
    """Returns fields that steer a random model into reasoning once, and soon out of it."""
    bias = {
        ord("a"): 12,
        token_id(server, "<|channel|>"): 20,
        ord("x"): 10,
        token_id(server, "<|end|>"): 9,
    }
    return dict(
        logit_bias={str(token): value for token, value in bias.items()},
        frequency_penalty=2,
        max_tokens=900,
    )


def test_gpt_osss_answer_is_constrained_and_its_reasoning_is_not(gpt_oss):
    response_format = dict(
        type="json_schema", json_schema=dict(name="count", schema=WEATHER["function"]["parameters"])
    )
    reasoning, content, calls, reason = read(
        gpt_oss, response_format=response_format, **reasons_briefly(gpt_oss)
    )
    assert "x" in reasoning
    assert (json.loads(content)["city"] in ("Zürich", "東京"), calls, reason) == (True, [], "stop")


def test_gpt_oss_calls_a_tool_that_is_required_though_it_was_only_greeted(gpt_oss):
    reasoning, content, calls, reason = read(
        gpt_oss, tools=[CLOCK], tool_choice="required", **reasons_briefly(gpt_oss)
    )
    assert "x" in reasoning
    assert (content, calls, reason) == ("", [("clock", {})], "tool_calls")
