"""Conversations for gpt-oss, through Turnout's renderer and through harmony templates."""

import copy
import json

import pytest

from tests.prompts.chats import (
    TOOLS,
    USER,
    call,
    calling,
    published_harmony_models,
    result,
    template_in,
)
from tests.support.tiny import write_tokenizer
from turnout import ToolCall
from turnout.checkpoint.files import ModelFiles
from turnout.prompts import harmony
from turnout.prompts.tokenizer import Tokenizer

# Like the published template, it shows no instructions but the first message's.
DUMP = """{# <|channel|> <|message|> #}{{ reasoning_effort }}
{{- messages[:1] | tojson }}|
{{- messages[1:] | rejectattr("role", "in", ["system", "developer"]) | list | tojson }}"""


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory, make_builder):
    folder = tmp_path_factory.mktemp("harmony")
    write_tokenizer("gpt_oss", folder)
    return make_builder(Tokenizer(ModelFiles.find(str(folder))), family="qwen3")


@pytest.fixture(scope="module")
def chat(gpt_oss):
    return gpt_oss.chat


@pytest.fixture
def with_template(gpt_oss, monkeypatch):
    """Returns `chat` for a checkpoint that came with this template."""

    def replace_template(source):
        monkeypatch.setattr(gpt_oss.tokenizer, "chat_template", source)
        return gpt_oss.chat

    return replace_template


def assert_renders_nested_tools_and_plain_results(chat):
    stop = {"type": "string", "enum": ["Ayr", "Oban"], "description": "A port"}
    legs = {
        "type": "array",
        "items": {"type": "object", "properties": {"from": stop}, "required": ["from"]},
    }
    function = {"name": "plan", "parameters": {"type": "object", "properties": {"legs": legs}}}
    messages = [USER, calling(call(1, "plan", '{"legs":[]}'), reasoning="Hm."), result(1, 'A "B"')]
    assert chat(messages, tools=[{"type": "function", "function": function}]).text.endswith(
        "type plan = (_: {\nlegs?: {\n"
        '    // A port\n    from: "Ayr" | "Oban",\n    }[],\n}) => any;\n\n'
        "} // namespace functions<|end|><|start|>user<|message|>Weather?<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant to=functions.plan<|channel|>commentary json<|message|>"
        '{"legs":[]}<|call|>'
        '<|start|>functions.plan to=assistant<|channel|>commentary<|message|>A "B"<|end|>'
        "<|start|>assistant"
    )


def test_a_checkpoint_with_no_template_gets_turnouts_renderer(with_template):
    assert_renders_nested_tools_and_plain_results(with_template(None))


@pytest.mark.parametrize("folder", published_harmony_models())
def test_a_checkpoint_with_the_published_template_gets_turnouts_renderer(with_template, folder):
    assert_renders_nested_tools_and_plain_results(with_template(template_in(folder)))


def test_only_the_checkpoints_unchanged_template_is_replaced(with_template, monkeypatch):
    source = "{# <|channel|> <|message|> #}\nOwn:\n  {{ messages[0].content }}"
    monkeypatch.setattr(harmony, "PUBLISHED_TEMPLATE_DIGEST", harmony.template_digest(source))
    for saved in (source, source.replace("\n", "\r\n") + "\n", "{# A licence. #}" + source):
        assert with_template(saved)([USER]).text.startswith(
            "<|start|>system<|message|>You are ChatGPT"
        )
    assert with_template(source)([USER], chat_template=source).text == "Own:\n  Weather?"
    assert with_template(source.replace("Own", "Tuned"))([USER]).text == "Tuned:\n  Weather?"


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (
            dict(messages=[{"role": "function", "content": "A"}]),
            r"messages\[0\].role: it must be system, developer",
        ),
        (
            dict(messages=[USER, result(1, "A")]),
            r"messages\[1\].tool_call_id: this result answers none",
        ),
        (dict(tools=[{"type": "web_search"}]), r"tools\[0\].type"),
        (dict(tools=[{"function": {"description": "A"}}]), "a function needs a name"),
        (dict(tools=[{"name": "f", "input_schema": {}}]), "input_schema: gpt-oss is shown only"),
        (dict(tools=[{"name": "f", "parameters": "{}"}]), "parameters: it must be a dict"),
        (dict(chat_template_kwargs={"model_identity": 5}), "model_identity: it must be a string"),
        (dict(chat_template_kwargs={"builtin_tools": ["shell"]}), "a list of browser or python"),
        (dict(chat_template_kwargs={"builtin_tools": ["python"]}), "needs gpt-oss's chat template"),
        (dict(reasoning_effort="most"), "reasoning_effort 'most' is not supported"),
    ],
)
def test_what_harmony_cannot_show_is_refused(with_template, fields, problem):
    with pytest.raises(ValueError, match=problem):
        with_template(None)(**({"messages": [USER]} | fields))


def test_an_effort_becomes_the_nearest_of_harmony_s_three(with_template):
    levels = dict(none="low", minimal="low", medium="medium", xhigh="high", max="high")
    for effort, level in levels.items():
        assert f"Reasoning: {level}\n" in with_template(None)([USER], reasoning_effort=effort).text


@pytest.fixture
def fitted(chat):
    def messages_in_template(messages):
        before = copy.deepcopy(messages)
        first, others = chat(messages, chat_template=DUMP).text.split("|")
        assert messages == before
        return json.loads(first) + json.loads(others)

    return messages_in_template


def outline(messages):
    """Returns each message's content, or else the names of the tools that it calls."""
    return [
        message["content"] or [call["function"]["name"] for call in message["tool_calls"]]
        for message in messages
    ]


@pytest.mark.parametrize(
    "results",
    [
        [result(2, "B"), result(1, "A")],
        [{"role": "tool", "content": "A"}, {"role": "tool", "content": "B"}],
    ],
)
def test_each_call_gets_its_own_message_and_its_own_result(fitted, results):
    _, *messages = fitted([USER, calling(call(1, "a"), call(2, "b"), reasoning="Hm."), *results])
    assert [message.get("thinking") for message in messages] == ["Hm.", None, None, None]
    assert outline(messages) == [["a"], "A", ["b"], "B"]


def test_a_result_follows_its_own_call_across_messages(fitted):
    callers = [calling(call(1, "a")), calling(call(2, "b"))]
    _, *messages = fitted([USER, *callers, result(1, "A"), result(2, "B")])
    assert outline(messages) == [["a"], "A", ["b"], "B"]


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"enum": [1, 2], "default": 1}, "1"),
        ({"oneOf": [{}], "default": None}, "null"),
        ({"enum": ["a"], "default": "a"}, "a"),
    ],
)
def test_the_default_of_a_choice_can_be_of_any_type(chat, schema, shown):
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"x": schema}}},
    }
    template = (
        DUMP + '{{ tools }}{{ "default: " + tools[0].function.parameters.properties.x.default }}'
    )
    assert chat([USER], tools=[tool], chat_template=template).text.endswith(f"default: {shown}")


def test_a_reply_can_be_passed_back_as_it_came(fitted):
    asked = calling(ToolCall("a", '{"a":1}]'), content="Let me see.", reasoning="Hm.")
    _, reply = fitted([USER, asked])
    assert (reply["thinking"], reply["content"]) == ("Hm.\nLet me see.", "")
    assert reply["tool_calls"] == [{"name": "a", "arguments": '{"a":1}]'}]


def test_instructions_are_merged_only_for_a_template_that_would_drop_them(fitted, chat):
    messages = [{"role": "system", "content": "A"}, USER, {"role": "developer", "content": "B"}]
    assert fitted(messages) == [{"role": "system", "content": "A\n\nB"}, USER]
    assert "Weather?<|end|><|start|>developer<|message|>B" in chat(messages).text


@pytest.mark.parametrize(
    ("results", "variables", "message"),
    [
        ([result(3, "C")], {}, r"messages\[2\].tool_call_id: this result answers none"),
        (
            [{"role": "tool", "content": "A"}] * 3,
            {},
            r"messages\[4\].tool_call_id: this result answers none",
        ),
        ([{"role": "User", "content": "A"}], {}, "role 'User' is not supported"),
        (
            [],
            {"reasoning_effort": "most"},
            "reasoning_effort 'most' is not supported; .* low, medium, high",
        ),
    ],
)
def test_a_bad_chat_is_refused_with_its_cause(chat, results, variables, message):
    with pytest.raises(ValueError, match=message):
        chat(
            [USER, calling(call(1, "a"), call(2, "b")), *results],
            chat_template=DUMP,
            chat_template_kwargs=variables,
        )


@pytest.fixture(params=published_harmony_models())
def published(request, chat):
    return lambda messages, **options: (
        chat(messages, chat_template=template_in(request.param), **options).text
    )


def test_a_tool_round_trip_through_the_published_template(published):
    asked = calling(call(1, "weather", '{"city":"Zürich"}'), reasoning="Ask.", refusal=None)
    messages = [USER, asked, result(1, "Sun")]
    text = published(messages, tools=[*TOOLS, {"type": "function", "function": {"name": "time"}}])
    assert "type weather = (_: {" in text
    assert "type time = () => any;" in text
    assert text.endswith(
        "<|start|>user<|message|>Weather?<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Ask.<|end|>"
        "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>"
        '{"city": "Zürich"}<|call|>'
        '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"Sun"<|end|>'
        "<|start|>assistant"
    )
    answered = published(
        [*messages, {"role": "assistant", "content": "Sunny.", "tool_calls": []}, USER], tools=TOOLS
    )
    assert "Ask." not in answered
    assert "<|channel|>final<|message|>Sunny.<|end|>" in answered


def test_the_published_template_shows_all_of_a_conversation(published):
    instructions = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
    ]
    asked = calling(
        call(1, "a"), call(2, "b", "{]"), content="Let me see.", reasoning_content="Hm."
    )
    text = published(
        [*instructions, USER, asked, result(2, [{"type": "text", "text": "B"}]), result(1, "A")]
    )
    assert "Be brief.\n\nBe kind." in text
    assert "<|message|>Hm.\nLet me see.<|end|>" in text
    for name in "ab":
        header = f"<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"
        assert f'<|call|>{header}"{name.upper()}"' in text


@pytest.mark.parametrize(("effort", "shown"), [("low", "low"), (None, "medium")])
def test_the_published_template_takes_the_reasoning_effort(published, effort, shown):
    text = published([USER], chat_template_kwargs={"reasoning_effort": effort})
    assert f"Reasoning: {shown}\n" in text


def test_vllms_variable_pins_the_date(with_template, monkeypatch):
    monkeypatch.setenv("VLLM_SYSTEM_START_DATE", "2023-09-12")
    assert "Current date: 2023-09-12\n" in with_template(None)([USER]).text
