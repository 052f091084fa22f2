"""/v1/messages on the real server, through Anthropic's SDK."""

import base64
import io
from typing import Literal

import pydantic
import pytest

from tests.support.oracle import picture
from tests.support.scripted_model import WEATHER as CHAT_WEATHER

anthropic = pytest.importorskip("anthropic")

HI = [dict(role="user", content="Hi")]
WEATHER = dict(name="weather", input_schema=CHAT_WEATHER["function"]["parameters"])
THOUGHT = ("thinking", "The END is 東京?")
CALL = ("tool_use", "weather", dict(city="Zürich"))


class Verdict(pydantic.BaseModel):
    answer: Literal["yes"]


def arguments(server, **fields):
    defaults = dict(model=server.model, messages=HI, max_tokens=64)
    extra_body = dict(temperature=0) | fields.pop("extra_body", {})
    return defaults | fields | dict(extra_body=extra_body)


def contents(message):
    """Returns a message's blocks without their ids and signatures."""
    return [
        (block.type, block.name, block.input)
        if block.type == "tool_use"
        else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


def ask(server, **fields):
    """Returns a reply, which must be the same whole and streamed."""
    messages = server.anthropic.messages
    whole = messages.create(**arguments(server, **fields))
    anthropic.types.Message.model_validate(whole.to_dict())
    with messages.stream(**arguments(server, **fields)) as stream:
        streamed = stream.get_final_message()
    assert contents(streamed) == contents(whole)
    assert streamed.stop_reason == whole.stop_reason
    assert streamed.stop_sequence == whole.stop_sequence
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert prompt_tokens(streamed.usage) == prompt_tokens(whole.usage)
    return streamed


def count(server, messages, **fields):
    count_tokens = server.anthropic.messages.count_tokens
    return count_tokens(model=server.model, messages=messages, **fields).input_tokens


def image_block():
    file = io.BytesIO()
    picture(64, 48).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return dict(type="image", source=dict(type="base64", media_type="image/png", data=data))


def test_a_tool_round_trip_has_thinking_text_and_a_call(qwen):
    reply = ask(qwen, tools=[WEATHER])
    assert contents(reply) == [THOUGHT, ("text", "On it. END"), CALL]
    assert reply.stop_reason == "tool_use"
    assert reply.content[0].signature
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens

    result = dict(type="tool_result", tool_use_id=reply.content[-1].id, content="Sunny")
    history = [*HI, reply.to_param(), dict(role="user", content=[result])]
    second = ask(qwen, tools=[WEATHER], messages=history)
    assert second.id != reply.id
    assert second.content[-1].id != reply.content[-1].id
    assert prompt_tokens(second.usage) == count(qwen, history, tools=[WEATHER])
    assert prompt_tokens(second.usage) > prompt_tokens(reply.usage)


def test_by_default_a_new_prompt_is_all_input_tokens(qwen):
    messages = [dict(role="user", content="No other test sends this. " * 4)]
    reply = qwen.anthropic.messages.create(**arguments(qwen, messages=messages))
    assert reply.usage.input_tokens == count(qwen, messages)


def test_a_stream_opens_and_closes_each_block_in_turn(qwen):
    stream = qwen.anthropic.messages.create(**arguments(qwen, tools=[WEATHER], stream=True))
    events = list(stream)
    steps = [
        (event.index, event.delta.type if hasattr(event, "delta") else event.type)
        for event in events[1:-2]
    ]
    assert list(dict.fromkeys(steps)) == [
        *[(0, "content_block_start"), (0, "thinking_delta"), (0, "signature_delta")],
        *[(0, "content_block_stop"), (1, "content_block_start"), (1, "text_delta")],
        *[(1, "content_block_stop"), (2, "content_block_start"), (2, "input_json_delta")],
        (2, "content_block_stop"),
    ]
    assert events[0].type == "message_start"
    assert events[0].message.usage.output_tokens == 0
    assert [event.type for event in events[-2:]] == ["message_delta", "message_stop"]


def test_each_ending_has_its_stop_reason(qwen):
    stopped = ask(qwen, stop_sequences=["END"])
    assert contents(stopped) == [THOUGHT, ("text", "On it. ")]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
    assert ask(qwen, max_tokens=2).stop_reason == "max_tokens"
    finished = ask(qwen)
    assert (finished.stop_reason, finished.stop_sequence) == ("end_turn", None)


def test_thinking_can_be_switched_off_or_given_a_budget(qwen):
    answer = [("text", "On it. END"), CALL]
    assert contents(ask(qwen, tools=[WEATHER], thinking=dict(type="disabled"))) == answer
    no_budget = dict(type="enabled", budget_tokens=0)
    assert contents(ask(qwen, tools=[WEATHER], thinking=no_budget)) == answer
    assert contents(ask(qwen, thinking=dict(type="enabled", budget_tokens=1024)))[0] == THOUGHT


def test_a_prefill_is_continued(qwen):
    reply = ask(qwen, messages=[*HI, dict(role="assistant", content="1")], stop_sequences=["."])
    assert contents(reply) == [("text", "Yes")]


@pytest.mark.parametrize(
    ("name", "thinking"), [("qwen", {}), ("gpt_oss", dict(thinking=dict(type="disabled")))]
)
def test_parse_returns_the_model_of_a_schema_in_the_first_block(name, thinking, request):
    server = request.getfixturevalue(name)
    fields = arguments(server, output_format=Verdict, max_tokens=300, **thinking)
    reply = server.anthropic.messages.parse(**fields)
    assert reply.parsed_output == Verdict(answer="yes")
    assert reply.content[0].type == "text"


@pytest.mark.parametrize("tool_choice", [dict(type="any"), dict(type="tool", name="weather")])
def test_gpt_oss_makes_a_forced_call_and_takes_its_result(gpt_oss, tool_choice):
    fields = dict(tools=[WEATHER], thinking=dict(type="disabled"))
    reply = ask(gpt_oss, tool_choice=tool_choice, max_tokens=300, **fields)
    [call] = reply.content
    assert call.name == "weather"
    assert call.input["city"] in ("Zürich", "東京")
    assert reply.stop_reason == "tool_use"

    result = dict(type="tool_result", tool_use_id=call.id, content="Sunny")
    history = [*HI, reply.to_param(), dict(role="user", content=[result])]
    fields["tool_choice"] = dict(type="none")
    second = ask(gpt_oss, messages=history, max_tokens=2, **fields)
    assert prompt_tokens(second.usage) == count(gpt_oss, history, **fields)


def test_an_image_gives_the_reply_of_a_chat(server):
    image = image_block()
    question = dict(type="text", text="What is this?")
    url = f"data:image/png;base64,{image['source']['data']}"
    expected = server.chat([dict(type="image_url", image_url=dict(url=url)), question])
    messages = [dict(role="user", content=[image, question])]
    reply = ask(server, messages=messages, max_tokens=12)
    assert contents(reply) == [("text", expected.choices[0].message.content)]
    assert count(server, messages) == prompt_tokens(reply.usage) == expected.usage.prompt_tokens


def test_usage_shows_cache_writes_and_reads_of_one_key_and_any_billing_header(server):
    def usage(key, header_hash):
        header = f"x-anthropic-billing-header: cc_version=2.1.{header_hash};"
        system = [dict(type="text", text=text) for text in (header, "Count the hits. " * 10)]
        client = server.anthropic.with_options(api_key=key)
        events = list(client.messages.create(**arguments(server, system=system, stream=True)))
        first = events[0].message.usage
        assert prompt_tokens(events[-2].usage) == prompt_tokens(first)
        return first.cache_creation_input_tokens, first.cache_read_input_tokens

    num_written, num_read = usage(server.keys[0], "abc")
    assert num_written > 100
    assert num_read == 0
    assert usage(server.keys[0], "def") == (0, num_written)
    assert usage(server.keys[1], "abc") == (num_written, 0)


def test_max_tokens_is_clamped_and_a_full_context_has_anthropic_s_words(qwen):
    [card] = [card for card in qwen.anthropic.models.list() if card.id == "qwen"]
    anthropic.types.ModelInfo.model_validate(card.to_dict())
    length = card.max_input_tokens
    overhead = count(qwen, [dict(role="user", content="")])

    def of_length(num_tokens):
        return [dict(role="user", content="x" * (num_tokens - overhead))]

    reply = ask(qwen, messages=of_length(length - 3), max_tokens=20_000)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 3)
    for num_tokens in (length, length + 50):
        assert count(qwen, of_length(num_tokens)) == num_tokens
        with pytest.raises(anthropic.BadRequestError) as raised:
            ask(qwen, messages=of_length(num_tokens))
        expected = f"prompt is too long: {num_tokens} tokens > {length - 1} maximum"
        assert raised.value.body["error"]["message"] == expected


def test_the_sdk_raises_the_error_of_each_status(server):
    client = server.anthropic
    cases = [
        (client.with_options(api_key="wrong"), {}, 401, "authentication_error"),
        (client, dict(model="claude"), 404, "not_found_error"),
        (client, dict(max_tokens=-1), 400, "invalid_request_error"),
        (client, dict(extra_headers={"origin": "http://a.example"}), 403, "permission_error"),
    ]
    for sender, fields, status, error_type in cases:
        with pytest.raises(anthropic.APIStatusError) as raised:
            sender.messages.create(**arguments(server, **fields))
        assert raised.value.status_code == status
        assert raised.value.body["type"] == "error"
        assert raised.value.body["error"]["type"] == error_type
        assert raised.value.request_id


def test_the_sdk_reports_the_id_of_a_request(server):
    fields = arguments(server, max_tokens=1, extra_headers={"x-request-id": "mine"})
    assert server.anthropic.messages.create(**fields)._request_id == "mine"
    with server.anthropic.messages.stream(**fields) as stream:
        assert stream.request_id == "mine"


def test_max_tokens_of_zero_only_fills_the_cache(server):
    fields = arguments(server, system="Warm this up. " * 10, max_tokens=0)
    reply = server.anthropic.messages.create(**fields)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    num_read = ask(server, system=fields["system"], max_tokens=0).usage.cache_read_input_tokens
    assert num_read == reply.usage.cache_creation_input_tokens > 0


def test_a_client_that_leaves_a_stream_frees_its_blocks(server):
    fields = arguments(server, max_tokens=20_000, stream=True, extra_body=dict(ignore_eos=True))
    aborted = server.metrics()["request_success_total[abort]"]
    with server.anthropic.messages.create(**fields) as stream:
        next(stream)
    server.wait_until_idle()
    assert server.metrics()["request_success_total[abort]"] == aborted + 1
