"""A chat that is past a limit is refused before any template runs."""

import itertools
import json
from unittest.mock import Mock

import pytest

from tests.prompts.chats import USER, call, calling, result
from turnout.prompts import limits
from turnout.prompts.errors import PromptTooLongError
from turnout.prompts.template import ChatTemplate

EVERYTHING = "{{ tools | tojson }}{{ documents }}{{ messages | tojson }}"


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def parts(count):
    return {"role": "user", "content": [{"type": "text", "text": ""}] * count}


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (dict(messages=[USER] * 4097), "at most 4,096 messages"),
        (dict(messages=[parts(300_000)]), "at most 16,384 content parts"),
        (dict(messages=[parts(5)] * 4000), "at most 16,384 content parts"),
        (dict(messages=[calling(*[call(1, "f")] * 3)] * 4000), "at most 8,192 tool calls"),
        (
            dict(messages=[calling(call(1, "f", json.dumps({"a": [0] * 50_000})))] * 3),
            "131,072 JSON values",
        ),
        (
            dict(messages=[calling(call(1, "f", nested(65)))]),
            r"tool_calls\[0\] is nested more than 64",
        ),
        (dict(messages=[calling(reasoning="x" * 3000)] * 4000), "at most 8,388,608 characters"),
        (dict(tools=[tool()] * 513), "at most 512 tools"),
        (
            dict(tools=[tool(description="x" * 10_000)] * 300),
            "tools may hold at most 1,048,576 characters",
        ),
        (
            dict(tools=[tool(parameters={"enum": [0] * 1000})] * 300),
            "tools may hold at most 131,072 JSON values",
        ),
        (dict(tools=[tool(parameters=nested(65))]), "parameters is nested more than 64"),
        (
            dict(chat_template_kwargs={"documents": ["x" * 2000] * 1000}),
            "variables may hold at most 1,048,576",
        ),
        (
            dict(chat_template_kwargs={"documents": [[0] * 1000] * 1000}),
            "variables may hold at most 131,072",
        ),
    ],
)
def test_a_chat_past_a_limit_is_refused_before_it_is_rendered(
    builder, monkeypatch, fields, problem
):
    render = Mock()
    monkeypatch.setattr(ChatTemplate, "render", render)
    with pytest.raises(ValueError, match=problem):
        builder.chat(**({"messages": [USER]} | fields), chat_template=EVERYTHING)
    render.assert_not_called()


def test_a_long_session_of_an_agent_with_many_tools_is_within_the_limits(builder):
    properties = {
        f"option{number}": {"type": "string", "description": "word " * 20} for number in range(12)
    }
    tools = [
        tool(description="word " * 200, parameters={"type": "object", "properties": properties})
    ] * 256
    step = [
        calling(call(1, "f", json.dumps({"text": "x, [y]; " * 100}))),
        result(1, "line\n" * 200),
    ]
    chat, _ = builder.render_chat([USER, *step * 1000], tools=tools, chat_template=EVERYTHING)
    assert chat.text.count("x, [y]") == 100_000


def test_a_slow_template_is_stopped(builder, monkeypatch):
    monkeypatch.setattr("time.thread_time", itertools.count().__next__)  # a second at each look
    quadratic = (
        "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(ValueError, match=f"takes over {limits.MAX_RENDER_SECONDS} s"):
        builder.chat([USER] * 20, chat_template=quadratic)


def test_megabytes_of_long_tokens_are_not_tokenized(make_builder, vl_tokenizer, monkeypatch):
    encode = Mock(wraps=vl_tokenizer.encode)
    monkeypatch.setattr(vl_tokenizer, "encode", encode)
    with pytest.raises(
        PromptTooLongError, match=r"1,560,000 characters, but the most .* is 1,310,720"
    ):
        make_builder(max_length=131_072).build("<|endoftext|>" * 120_000)
    assert encode.call_count == 1
