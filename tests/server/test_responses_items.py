"""The prompts that the Responses API's items become, and the items that scripted replies become."""

import asyncio
import base64
import copy
import io
import json
import random
import wave

import pytest

from tests.outputs.streams import grouped_events
from tests.support.responses_events import check_stream, outline
from tests.support.scripted_engine import ScriptedServer, served_model
from tests.support.tiny import make_tiny
from tests.support.xml_calls import XML_TEMPLATE, xml_call
from turnout.server.errors import ApiError
from turnout.server.openai.conversation import chat_prompt
from turnout.server.openai.protocol import ChatCompletionRequest
from turnout.server.responses.custom_input import CustomInputDecoder
from turnout.server.responses.protocol import ResponsesRequest
from turnout.server.responses.translation import translate

PATH = "/v1/responses"
USER = dict(role="user", content="Hi")
COMMAND = dict(type="object", properties=dict(cmd=dict(type="string")))
RUN = dict(type="function", name="run", description="Runs.", parameters=COMMAND, strict=False)
LARK = dict(type="grammar", syntax="lark", definition='start: "*** Begin Patch"')
PATCH = dict(type="custom", name="apply_patch", description="Edits.", format=LARK)
SEARCH = dict(type="tool_search", execution="client")
ISSUES = dict(type="function", name="issues", description="Lists.", defer_loading=True)
JIRA = dict(type="namespace", name="jira", description="A tracker.", tools=[ISSUES])
# The fields that Codex 0.177 sends with every request.
CODEX = dict(
    tools=[RUN, PATCH, SEARCH, JIRA],
    tool_choice="auto",
    parallel_tool_calls=True,
    reasoning=dict(summary="auto"),
    store=False,
    include=["reasoning.encrypted_content"],
    prompt_cache_key="01a2",
    text=dict(verbosity="low"),
    client_metadata=dict(turn_id="01a2"),
)
PATCH_TEXT = '*** Begin Patch\n+print("東京 🚂\\n")\n*** End Patch'
FIND_JIRA = [
    dict(type="tool_search_call", call_id="s", execution="client", arguments=dict(query="jira")),
    dict(type="tool_search_output", call_id="s", execution="client", tools=[JIRA]),
]


@pytest.fixture(scope="module")
def qwen(tiny):
    return served_model(tiny("qwen3"), chat_template=XML_TEMPLATE, enable_per_request_metrics=True)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """A gpt-oss with no template, so that Turnout renders its prompts as the published model's."""
    folder = make_tiny("gpt_oss", tmp_path_factory.mktemp("harmony"))
    (folder / "chat_template.jinja").unlink()
    return served_model(folder)


def to_chat(**body):
    return translate(ResponsesRequest.from_json(body)).chat_request


def prompt_of(model, request):
    return chat_prompt(model, model.prompts, request, {}).text


def offered(**body):
    return {tool.function.name: tool.function for tool in to_chat(**body).tools}


def respond(model, reply, finish_reason="stop", group_size=lambda: 1, **fields):
    """Returns the checked response and the events of a stream in which the model writes `reply`."""
    tokens = model.tokenizer.encode(reply, add_special_tokens=False)

    def script(request):
        events = grouped_events(request.request_id, tokens, finish_reason, group_size)
        return [[event] for event in events]

    async def main():
        async with ScriptedServer(model, {PATH: dict(input="Hi")}) as server:
            server.engine.script = script
            return await server.whole(PATH, **fields), await server.chunks(PATH, **fields)

    whole, events = asyncio.run(main())
    response = check_stream(events)
    assert outline(whole) == outline(response)
    return response, events


def message(role, text, **fields):
    part_type = "output_text" if role == "assistant" else "input_text"
    return dict(type="message", role=role, content=[dict(type=part_type, text=text)], **fields)


def reasoning(text):
    return dict(type="reasoning", summary=[], content=[dict(type="reasoning_text", text=text)])


def chat_call(call_id, name, **arguments):
    function = dict(name=name, arguments=json.dumps(arguments, ensure_ascii=False))
    return dict(id=call_id, type="function", function=function)


@pytest.mark.parametrize("family", ["qwen", "gpt_oss"])
def test_an_agent_s_history_gives_the_prompt_of_the_same_chat(request, family):
    items = [
        message("developer", "Be brief."),
        message("user", "Hi"),
        reasoning("Old."),
        message("assistant", "Hello.", phase="final_answer"),
        message("assistant", "Well?"),
        message("developer", "Be kind."),
        dict(
            type="agent_message", content=[dict(type="encrypted_content", encrypted_content="Go")]
        ),
        reasoning("Hm."),
        message("assistant", "On it.", phase="commentary"),
        dict(type="function_call", call_id="a", namespace="jira", name="issues", arguments="{}"),
        dict(type="custom_tool_call", call_id="b", name="apply_patch", input=PATCH_TEXT),
        dict(type="custom_tool_call_output", call_id="b", output="Patched"),
        dict(type="function_call_output", call_id="a", output=[dict(type="input_text", text="3")]),
    ]
    calls = [chat_call("a", "jira__issues"), chat_call("b", "apply_patch", input=PATCH_TEXT)]
    messages = [
        dict(role="system", content="Help."),
        dict(role="developer", content="Be brief."),
        USER,
        dict(role="assistant", reasoning="Old.", content="Hello."),
        dict(role="assistant", content="Well?"),
        dict(role="developer", content="Be kind."),
        dict(role="user", content="Go"),
        dict(role="assistant", reasoning="Hm.", content="On it.", tool_calls=calls),
        dict(role="tool", tool_call_id="a", content="3"),
        dict(role="tool", tool_call_id="b", content="Patched"),
    ]
    function = {key: value for key, value in RUN.items() if key != "type"}
    chat = ChatCompletionRequest.from_json(dict(messages=messages, tools=[dict(function=function)]))
    model = request.getfixturevalue(family)
    prompt = prompt_of(model, to_chat(instructions="Help.", input=items, tools=[RUN]))
    assert prompt == prompt_of(model, chat)
    assert "Hm." in prompt


def test_an_image_in_a_tool_s_output_stays_there():
    image = dict(type="input_image", image_url="data:image/png;base64,", detail="original")
    output = dict(type="function_call_output", call_id="a", output=[image])
    [result] = to_chat(input=[output]).messages
    assert (result.role, result.content[0].url) == ("tool", image["image_url"])


def test_audio_gives_the_prompt_of_the_same_chat(tiny):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(range(256)) * 64)
    data = base64.b64encode(file.getvalue()).decode()
    as_data = dict(type="input_audio", input_audio=dict(data=data, format="wav"))
    as_url = dict(type="input_audio", audio_url=f"data:audio/wav;base64,{data}")
    model = served_model(tiny("qwen2_5_omni"))
    chat = ChatCompletionRequest.from_json(dict(messages=[dict(role="user", content=[as_data])]))
    expected = chat_prompt(model, model.prompts, chat, {})
    for part in (as_data, as_url):
        request = to_chat(input=[dict(role="user", content=[part])])
        prompt = chat_prompt(model, model.prompts, request, {})
        assert prompt.token_ids == expected.token_ids
        assert prompt.media_bytes == expected.media_bytes > 0


def test_an_incomplete_last_message_is_continued(gpt_oss):
    items = [USER, message("assistant", "Once upon", status="incomplete")]
    assert prompt_of(gpt_oss, to_chat(input=items)).endswith("<|message|>Once upon")
    assert prompt_of(gpt_oss, to_chat(input=[*items, USER])).endswith("<|start|>assistant")


def test_deferred_tools_are_shown_once_a_search_has_found_them():
    assert list(offered(input="Hi", tools=[SEARCH, JIRA])) == ["tool_search"]
    assert list(offered(input="Hi", tools=[JIRA])) == ["jira__issues"]  # nothing could find it
    history = [USER, *FIND_JIRA, *FIND_JIRA]
    for tools in ([SEARCH], [SEARCH, JIRA]):
        functions = offered(input=history, tools=tools)
        assert list(functions) == ["tool_search", "jira__issues"]
    assert "A tracker." in functions["jira__issues"].description
    assert "jira__issues" in to_chat(input=history).messages[-1].content


def test_an_item_may_add_tools_and_a_custom_tool_shows_its_grammar():
    added = dict(type="additional_tools", role="developer", tools=[PATCH])
    functions = offered(input=[added, USER], tools=[RUN])
    assert list(functions) == ["run", "apply_patch"]
    assert functions["apply_patch"].description.startswith("Edits.")
    assert functions["apply_patch"].description.endswith(LARK["definition"])


def test_only_allowed_tools_are_called(gpt_oss):
    allowed = [dict(type="custom", name="apply_patch"), dict(type="namespace", name="jira")]
    fields = CODEX | dict(tool_choice=dict(type="allowed_tools", mode="auto", tools=allowed))
    for name, item_type in [("run", "reasoning"), ("jira__issues", "function_call")]:
        reply = f"<|channel|>commentary to=functions.{name}<|message|>{{}}<|call|>"
        response, _ = respond(gpt_oss, reply, **fields)
        assert [item["type"] for item in response["output"]] == [item_type]


def test_each_kind_of_tool_is_called_by_its_own_kind_of_item(qwen):
    calls = [
        xml_call("run", cmd="ls"),
        xml_call("apply_patch", input=PATCH_TEXT),
        xml_call("tool_search", query="wiki"),
        xml_call("jira__issues"),
    ]
    reply = "Hm.\n</think>\n\nOn it.\n" + "\n".join(calls) + "<|im_end|>"
    rng = random.Random(0)
    for group_size in (lambda: 1, lambda: rng.randint(1, 40), lambda: 1000):
        response, _ = respond(qwen, reply, "stop", group_size, input=[USER, *FIND_JIRA], **CODEX)
        assert outline(response) == [
            ("reasoning", "Hm."),
            ("message", "On it."),
            ("function_call", '{"cmd": "ls"}'),
            ("custom_tool_call", PATCH_TEXT),
            ("tool_search_call", dict(query="wiki")),
            ("function_call", "{}"),
        ]
    last = response["output"][-1]
    assert (last["namespace"], last["name"]) == ("jira", "issues")
    assert len({item["call_id"] for item in response["output"][2:]}) == 4

    [_, sent_back] = to_chat(input=[USER, *response["output"]]).messages
    names = [call.function.name for call in sent_back.tool_calls]
    assert names == ["run", "apply_patch", "tool_search", "jira__issues"]


def test_the_finished_response_has_timings_if_the_server_gives_them(qwen, gpt_oss):
    assert respond(qwen, "Hm</think>Yes<|im_end|>")[0]["metrics"]["generation_time_ms"] >= 0
    assert "metrics" not in respond(gpt_oss, "<|channel|>final<|message|>Yes<|return|>")[0]


def test_reasoning_comes_back_from_its_encrypted_content_alone(qwen):
    response, _ = respond(qwen, "東京?</think>Yes<|im_end|>", **CODEX)
    item = response["output"][0] | dict(content=None)
    assert to_chat(input=[USER, item]).messages[-1].reasoning == "東京?"
    assert "encrypted_content" not in respond(qwen, "Hm</think>Yes<|im_end|>")[0]["output"][0]


def cut_off_call(model, name, key):
    reply = "</think>" + xml_call(name, **{key: "rm -r build/tmp"}).partition("/tmp")[0]
    response, events = respond(model, reply, "length", **CODEX)
    [call] = response["output"]
    assert (response["status"], call["status"]) == ("incomplete", "incomplete")
    return call, events


def test_a_function_s_call_that_is_cut_off_is_not_json(qwen):
    call, _ = cut_off_call(qwen, "run", "cmd")
    assert call["arguments"] == '{"cmd": "rm -r build"'


def test_a_custom_tool_s_call_that_is_cut_off_is_never_done(qwen):
    call, events = cut_off_call(qwen, "apply_patch", "input")
    assert call["input"] == "rm -r build"
    assert not [event for event in events if event["type"].endswith(".done")]


def test_a_failure_ends_the_stream_with_what_was_written(qwen):
    tokens = qwen.tokenizer.encode("Hm", add_special_tokens=False)

    def script(request):
        [written, failed] = grouped_events(request.request_id, tokens, "error", lambda: 1)
        return [[written], *[[]] * 20, [failed]]  # the empty steps let the first be sent

    async def main():
        async with ScriptedServer(qwen, {PATH: dict(input="Hi")}) as server:
            server.engine.script = script
            return await server.whole(PATH), await server.chunks(PATH)

    whole, events = asyncio.run(main())
    response = check_stream(events)
    assert (response["status"], outline(response)) == ("failed", [("reasoning", "H")])
    assert response["error"] == dict(code="server_error", message=whole["error"]["message"])


@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("qwen", "a final\n</think>\n\n", "\n" + xml_call("run", cmd="a") + "<|im_end|>"),
        (
            "gpt_oss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|return|>",
        ),
    ],
)
def test_logprobs_are_those_of_the_text_alone(request, family, before, after):
    model = request.getfixturevalue(family)
    text = "a final 東京\n\nEN a"
    start = len(model.tokenizer.encode(before, add_special_tokens=False))
    fields = dict(tools=[RUN], include=["message.output_text.logprobs"], top_logprobs=1, stop="END")
    rng = random.Random(0)
    for group_size in (lambda: 1, lambda: rng.randint(1, 5)):
        response, _ = respond(model, before + text + after, "stop", group_size, **fields)
        entries = response["output"][1]["content"][0]["logprobs"]
        assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == text
        positions = [8 * (-1 - entry["logprob"]) for entry in entries]
        assert positions == list(range(start, start + len(entries)))
        assert {len(entry["top_logprobs"]) for entry in entries} == {1}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps(dict(input=PATCH_TEXT)), PATCH_TEXT),
        (json.dumps(dict(input=PATCH_TEXT), ensure_ascii=False, indent=2), PATCH_TEXT),
        ('{"input": "a\nb"}', "a\nb"),
        ('{"input": "cut\\n', "cut\n"),
        # Nothing is lost of what is malformed.
        (PATCH_TEXT, PATCH_TEXT),
        ('{"patch": "a"}', '{"patch": "a"}'),
        ('{"input": "f("a")"}', 'f("a")"}'),
        ('{"input": "a\\ud83d"}', 'a\\ud83d"}'),
    ],
)
def test_a_custom_tool_s_input_is_the_same_however_it_is_split(arguments, text):
    for size in range(1, len(arguments) + 1):
        decoder = CustomInputDecoder()
        starts = range(0, len(arguments), size)
        pieces = [decoder.add(arguments[start : start + size]) for start in starts]
        assert "".join(pieces) + decoder.finish() == text


def test_a_wrong_value_anywhere_is_a_refusal_and_never_a_crash():
    image = dict(type="input_image", image_url="data:,")
    body = CODEX | dict(
        input=[
            dict(role="user", content=[image]),
            reasoning("Hm.") | dict(encrypted_content="x"),
            message("assistant", "Hm."),
            dict(type="function_call", call_id="a", name="run", arguments="{}"),
            dict(type="function_call_output", call_id="a", output="3"),
            *FIND_JIRA,
        ],
        tool_choice=dict(type="allowed_tools", tools=[dict(type="function", name="run")]),
    )

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    body = copy.deepcopy(body)
    statuses = set()
    for node, key in list(places(body)):
        right = node[key]
        for wrong in (None, 1, "", "x", [], [[]], {}):
            node[key] = wrong
            try:
                to_chat(**body)
            except (ApiError, ValueError) as error:
                statuses.add(ApiError.from_exception(error).status)
        node[key] = right
    assert statuses == {400}
