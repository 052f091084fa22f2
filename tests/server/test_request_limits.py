"""A body that is past a limit is refused before pydantic validates it."""

import json
from unittest.mock import Mock

import pytest

from turnout.server import schema
from turnout.server.errors import ApiError
from turnout.server.openai import protocol

CHAT = dict(messages=[dict(role="user", content="Hi")])
BATCH = dict(prompt=["a"] * 4096)


@pytest.mark.parametrize(
    ("body_type", "content", "param"),
    [
        (
            protocol.ChatCompletionRequest,
            dict(messages=[dict(role="user", content=[dict(type="text", text="")] * 300_000)]),
            "messages",
        ),
        (
            protocol.TokenizeChatRequest,
            dict(messages=[dict(role="assistant", tool_calls=[{}] * 9000)]),
            "messages",
        ),
        (
            protocol.ChatCompletionRequest,
            CHAT | dict(tools=[dict(function=dict(description="x" * 3_000_000))]),
            "tools[0].function.description",
        ),
        (
            protocol.ChatCompletionRequest,
            CHAT | dict(chat_template_kwargs=dict(a=[0] * 200_000)),
            "chat_template_kwargs",
        ),
        (
            protocol.ChatCompletionRequest,
            CHAT | dict(mm_processor_kwargs=dict(fps=[1] * 200_000)),
            "mm_processor_kwargs",
        ),
        (
            protocol.CompletionRequest,
            dict(prompt="a", structured_outputs=dict(choice=["a"] * 200_000)),
            "structured_outputs",
        ),
        (protocol.CompletionRequest, dict(prompt=["東" * 400] * 4096), "prompt"),
        (
            protocol.CompletionRequest,
            BATCH | dict(logit_bias=dict.fromkeys(map(str, range(1024)), 1)),
            "logit_bias",
        ),
        (
            protocol.CompletionRequest,
            BATCH | dict(structured_outputs=dict(regex="a" * 3000)),
            "structured_outputs",
        ),
    ],
)
def test_a_request_past_a_limit_is_not_validated(monkeypatch, body_type, content, param):
    validate = Mock()
    monkeypatch.setattr(body_type, "model_validate", validate)
    with pytest.raises(ApiError) as caught:
        body_type.from_json(content)
    assert (caught.value.status, caught.value.param) == (400, param)
    validate.assert_not_called()


def test_a_body_of_a_million_arrays_is_not_parsed(monkeypatch):
    parse = Mock()
    monkeypatch.setattr(schema, "from_json", parse)
    with pytest.raises(ApiError, match="at most 1,048,576 of the characters"):
        schema.parse_json(bytearray(b'{"metadata": [' + b"[]," * 1_100_000 + b"[]]}"))
    parse.assert_not_called()


def test_an_evaluations_batch_is_within_the_limits():
    for prompts in (["word " * 800] * 1024, [[7] * 2000] * 512):
        body = json.dumps(dict(prompt=prompts, stop=["Question:", "\n\n"])).encode()
        assert (
            protocol.CompletionRequest.from_json(schema.parse_json(bytearray(body))).prompt
            == prompts
        )


def test_a_flat_array_of_millions_is_refused_before_it_is_parsed():
    with pytest.raises(ApiError, match="at most 2,097,152 commas"):
        schema.parse_json(bytearray(b'{"prompt": [' + b"1," * 3_000_000))
