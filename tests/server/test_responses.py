"""The Responses API of real servers, through OpenAI's client."""

import base64
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response

from tests.server.test_media import png
from tests.server.test_tools import reasons_briefly
from tests.support.engines import PICTURES
from tests.support.responses_events import check_stream, outline
from tests.support.scripted_model import CLOCK as CHAT_CLOCK
from tests.support.scripted_model import WEATHER as CHAT_WEATHER

WEATHER = dict(type="function", **CHAT_WEATHER["function"])
CLOCK = dict(type="function", **CHAT_CLOCK["function"])
USER = dict(role="user", content="Hi")
IMAGE_URL = "data:image/png;base64," + base64.b64encode(png(PICTURES[0])).decode()
IMAGE = dict(type="input_image", image_url=IMAGE_URL, detail="auto")
REASONING = ("reasoning", "The END is 東京?")
CALL = ("function_call", '{"city": "Zürich"}')


class Count(pydantic.BaseModel):
    count: int = pydantic.Field(ge=1, le=5)


def respond(server, **fields):
    """Returns a greedy response, having checked that its stream has the same content."""
    fields = dict(model=server.model, input="Hi", temperature=0) | fields
    whole = server.client.responses.with_raw_response.create(**fields).http_response.json()
    Response.model_validate(whole, strict=True)
    stream = server.client.responses.create(**fields, stream=True)
    streamed = check_stream([event.to_dict() for event in stream])
    assert (outline(streamed), streamed["status"]) == (outline(whole), whole["status"])
    assert streamed["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    return whole


def test_a_reply_is_reasoning_a_message_and_a_call(qwen):
    response = respond(qwen, tools=[CLOCK, WEATHER], instructions="Be brief.", metadata=dict(a="b"))
    assert outline(response) == [REASONING, ("message", "On it. END"), CALL]
    assert response["output"][2]["name"] == "weather"
    assert {item["status"] for item in [response, *response["output"]]} == {"completed"}
    echoed = [response[name] for name in ("instructions", "metadata", "temperature", "store")]
    assert echoed == ["Be brief.", dict(a="b"), 0, False]
    assert [tool["name"] for tool in response["tools"]] == ["clock", "weather"]

    messages = [dict(role="system", content="Be brief."), USER]
    expected = qwen.chat(messages, tools=[CHAT_CLOCK, CHAT_WEATHER]).usage
    usage = response["usage"]
    assert usage["input_tokens"] == expected.prompt_tokens
    assert usage["output_tokens"] == expected.completion_tokens
    num_reasoning_tokens = expected.completion_tokens_details.reasoning_tokens
    assert usage["output_tokens_details"]["reasoning_tokens"] == num_reasoning_tokens > 0


def test_the_client_s_stream_helper_and_a_second_turn(qwen):
    fields = dict(model="qwen", tools=[WEATHER | dict(strict=True)], temperature=0)
    with qwen.client.responses.stream(input=[USER], **fields) as stream:
        first = stream.get_final_response()
    call = first.output[-1]
    assert call.parsed_arguments == dict(city="Zürich")

    result = dict(type="function_call_output", call_id=call.call_id, output="Rain")
    history = [USER, *first.output, result]
    second = qwen.client.responses.create(input=history, **fields)
    assert second.usage.input_tokens > first.usage.input_tokens + len("On it. ENDRain")
    assert second.usage.input_tokens_details.cached_tokens > 0
    count = qwen.client.responses.input_tokens.count(input=history, tools=fields["tools"])
    assert count.input_tokens == second.usage.input_tokens


def test_reasoning_can_be_switched_off_or_hidden(qwen):
    hidden = respond(qwen, tools=[WEATHER], extra_body=dict(include_reasoning=False))
    assert outline(hidden) == [("message", "On it. END"), CALL]
    no_budget = respond(qwen, tools=[WEATHER], extra_body=dict(thinking_token_budget=0))
    assert outline(no_budget) == outline(hidden)
    assert outline(respond(qwen, tools=[WEATHER], reasoning=dict(effort="none"))) == outline(hidden)


def test_the_token_limit_leaves_the_last_item_incomplete(qwen):
    response = respond(qwen, tools=[WEATHER], max_output_tokens=6)
    assert outline(response)[-1] == ("function_call", '{"city"')
    statuses = [item["status"] for item in [*response["output"], response]]
    assert statuses == ["completed", "completed", "incomplete", "incomplete"]
    assert response["incomplete_details"] == dict(reason="max_output_tokens")


def steered(gpt_oss):
    fields = reasons_briefly(gpt_oss)
    return dict(max_output_tokens=fields.pop("max_tokens"), extra_body=fields)


def test_the_client_parses_gpt_oss_s_constrained_answer(gpt_oss):
    response = gpt_oss.client.responses.parse(
        input="Hi", text_format=Count, temperature=0, **steered(gpt_oss)
    )
    assert (response.status, response.text.format.name) == ("completed", "Count")
    assert isinstance(response.output_parsed, Count)


def test_gpt_oss_calls_a_named_tool_in_a_namespace(gpt_oss):
    tools = [WEATHER, dict(type="namespace", name="home", description="", tools=[CLOCK])]
    tool_choice = dict(type="function", name="clock")
    response = respond(gpt_oss, tools=tools, tool_choice=tool_choice, **steered(gpt_oss))
    reasoning, call = response["output"]
    assert "x" in reasoning["content"][0]["text"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("home", "clock", {})


def test_a_custom_tool_s_regex_is_enforced(gpt_oss):
    grammar = dict(type="grammar", syntax="regex", definition="ls|pwd")
    tools = [dict(type="custom", name="shell", format=grammar)]
    response = respond(gpt_oss, tools=tools, tool_choice="required", **steered(gpt_oss))
    assert outline(response)[-1] in [("custom_tool_call", "ls"), ("custom_tool_call", "pwd")]


def test_an_image_gives_the_text_that_it_gives_in_a_chat(server):
    content = [IMAGE, dict(type="input_text", text="What?")]
    response = respond(server, input=[dict(role="user", content=content)], max_output_tokens=12)
    parts = [dict(type="image_url", image_url=dict(url=IMAGE_URL)), dict(type="text", text="What?")]
    expected = server.chat(parts)
    assert outline(response) == [("message", expected.choices[0].message.content)]
    assert response["usage"]["input_tokens"] == expected.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (dict(max_output_tokens=9000), "max_output_tokens", "maximum context length"),
        (dict(input="x " * 9000), None, "max_model_len"),
        (dict(input="x " * 9000, truncation="auto"), "truncation", "is not supported; drop items"),
    ],
)
def test_a_full_context_has_the_code_that_codex_looks_for(server, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        server.client.responses.create(**dict(input="Hi", stream=True) | fields)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", param)


def test_the_routes_of_stored_responses_say_that_there_are_none(server):
    responses = server.client.responses
    stored = responses.create(input="Hi", max_output_tokens=1, store=True)
    for call in (
        responses.retrieve,
        responses.delete,
        responses.cancel,
        responses.input_items.list,
    ):
        with pytest.raises(openai.NotFoundError, match="stores no responses"):
            call(stored.id)
    with pytest.raises(openai.NotFoundError, match="does not compact"):
        responses.compact(model=server.model, input="Hi")


def parts(*content):
    return dict(instructions="Be brief.", input=[dict(role="user", content=list(content))])


def namespace(*tools):
    return dict(type="namespace", name="n", tools=list(tools))


DEEP = json.loads('{"items": ' * 70 + "{}" + "}" * 70)
FUNCTION_CALL = dict(type="function_call", call_id="a", name="clock", arguments="{}")
LARK = dict(type="grammar", syntax="lark", definition='start: "a"')
JSON_FORMAT = dict(format=dict(type="json_object"))
REFUSALS = [
    # What needs a store or a hosted tool.
    ("previous_response_id", dict(previous_response_id="resp_1"), "stores no responses"),
    ("conversation", dict(conversation=dict(id="c")), "stores no responses"),
    ("background", dict(background=True), "stores no responses"),
    ("prompt", dict(prompt=dict(id="p")), "stores no prompts"),
    ("input[0].type", dict(input=[dict(type="item_reference", id="a")]), "item_reference"),
    ("input[0].type", dict(input=[dict(id="a")]), "item_reference"),
    ("input[1].type", dict(input=[USER, dict(type="web_search_call")]), "web_search_call"),
    ("tools[1].type", dict(tools=[CLOCK, dict(type="web_search")]), "'web_search'"),
    ("tools[0].execution", dict(tools=[dict(type="tool_search")]), "hosted"),
    ("input[0].content[0].type", parts(dict(type="input_file", file_data="")), "input_file"),
    ("input[0].content[0].file_id", parts(dict(type="input_image", file_id="f")), "no files"),
    (
        "input[0].encrypted_content",
        dict(input=[dict(type="reasoning", encrypted_content="gAAA"), USER]),
        "another server",
    ),
    ("tools[0].format", dict(tools=[dict(type="custom", name="sql", format=LARK)]), "lark"),
    # The chat API's forms, and other slips.
    ("max_tokens", dict(max_tokens=5), "max_output_tokens"),
    ("max_output_token", dict(max_output_token=5), "did you mean max_output_tokens"),
    ("tools[0].function", dict(tools=[CHAT_CLOCK]), "in the tool itself"),
    ("n", dict(n=2), "no place"),
    ("input", dict(input=[]), "at least one item"),
    ("input[0]", dict(input=[5]), "JSON object"),
    ("input[0].type", dict(input=[dict(type=[])]), "it must be message, "),
    ("input[0].content", dict(input=[dict(role="user")]), "required"),
    ("input[0].content[0].text", parts(dict(type="input_text")), "needs this field"),
    ("input[0].content[0].text", parts(IMAGE | dict(text="Lost")), "cannot have"),
    ("text.format.schema", dict(text=dict(format=dict(type="json_schema"))), "json_schema"),
    ("tool_choice", dict(tool_choice=dict(type="function", name="f")), "not in tools"),
    ("tools[1]", dict(tools=[CLOCK | dict(name="n__clock"), CLOCK | dict(name="n__clock")]), "two"),
    # What the chat path refuses.
    ("input[0]", parts(IMAGE | dict(image_url="data:image/png;base64,@")), "base64"),
    ("input[0].content[0]", parts(IMAGE | dict(detail="huge")), "low"),
    ("input[2].arguments", dict(input=[USER, USER, FUNCTION_CALL | dict(arguments=5)]), "string"),
    ("tools[0].tools[1].name", dict(tools=[namespace(CLOCK, CLOCK | dict(name="?"))]), "pattern"),
    (
        "tools[1].parameters",
        dict(tools=[namespace(CLOCK, WEATHER), CLOCK | dict(parameters=DEEP)]),
        "nested",
    ),
    (None, dict(reasoning=dict(effort="huge")), "reasoning.effort 'huge'"),
    ("top_logprobs", dict(top_logprobs=21), "--max-logprobs"),
    (
        "structured_outputs",
        dict(text=JSON_FORMAT, structured_outputs=dict(regex="a")),
        "text.format",
    ),
    (None, dict(min_tokens=9, max_output_tokens=2), "more than max_output_tokens"),
    (
        "input",
        dict(
            input=[USER, dict(role="assistant", content="{", status="incomplete")], text=JSON_FORMAT
        ),
        "incomplete last message",
    ),
    # Limits.
    ("tools[0].name", dict(tools=[namespace(CLOCK) | dict(name="n" * 129)]), "128 characters"),
    ("input", dict(input=[0] * 16_385), "16,384 items"),
    ("input", dict(input=[USER] * 4097), "4,096 messages"),
    ("input", dict(input=[FUNCTION_CALL] * 8193), "8,192 tool calls"),
    ("input", dict(input=[dict(output=[0] * 16_385)]), "16,384 content parts"),
    ("input", dict(input=[dict(tools=[namespace(*[0] * 4096)])]), "4,096 tool definitions"),
    ("tools", dict(tools=[namespace(*[CLOCK | dict(name=f"f{i}") for i in range(513)])]), "512"),
    ("tools", dict(tools=[CLOCK | dict(parameters=dict(enum=[0] * 131_072))]), "JSON values"),
    ("metadata", dict(metadata=dict(a=[0] * 131_072)), "JSON values"),
]


@pytest.mark.parametrize(("param", "fields", "words"), REFUSALS)
def test_a_refusal_names_the_field_of_this_api(server, param, fields, words):
    status, body = server.ask("/v1/responses", dict(input="Hi", max_output_tokens=1) | fields)
    error = body["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]
    assert "messages[" not in error["message"]


def test_an_output_of_no_call_is_refused_where_the_prompt_must_name_its_tool(gpt_oss):
    output = dict(type="function_call_output", call_id="b", output="Rain")
    body = dict(instructions="Be brief.", input=[USER, output])
    assert gpt_oss.ask("/v1/responses", body)[1]["error"]["param"] == "input[1].call_id"
