"""Conversations through Qwen3.5's kind of chat template, as clients send them."""

import json
import random
import re

import pytest

from tests.outputs.streams import fields, stream
from tests.prompts.chats import USER, call, calling, published_models, result, template_in, tool
from tests.support.oracle import picture
from tests.support.xml_calls import XML_TEMPLATE
from turnout.config.reasoning import REASONING_EFFORTS
from turnout.errors import InputError
from turnout.outputs.parse_options import ParseOptions, Tool

GENERATION_PROMPT = "<|im_start|>assistant\n"
END = "<|im_end|>"
IMAGE = {"type": "image", "image": picture(64, 64)}
TYPES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": ["number", "null"]},
    "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "items": {"type": "array"},
    "nested": {"type": "object"},
}
SCHEMA = {"type": "object", "properties": TYPES}
TOOLS = [tool("f", parameters=SCHEMA)]
WORDS = ["1", "None", "true", "a", "天", " ", "\n", '"', "\\", "<", "x</parameter>y", "<tool_call>"]


def templates(*needs):
    """Returns the tests' template, and the published ones with XML calls that have these texts."""
    sources = [pytest.param(XML_TEMPLATE, id="own")]
    for model in published_models():
        source = "" if model.marks else template_in(model.values[0])
        if all(text in source for text in ("<parameter=", *needs)):
            sources.append(pytest.param(source, id=model.id))
    return pytest.mark.parametrize("source", sources)


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def random_arguments(rng):
    def text():
        return "".join(rng.choices(WORDS, k=rng.randrange(5)))

    values = {
        "text": text(),
        "count": rng.randint(-9, 9),
        "ratio": rng.choice([None, 1e-7, 2.5]),
        "flag": rng.choice([None, True, False]),
        "items": [text(), None, True],
        "nested": {text(): {"a": [1.5]}},
    }
    return dict(rng.sample(list(values.items()), rng.randrange(len(values))))


@templates()
def test_the_calls_that_a_template_writes_read_back(builder, source):
    backend = builder.tokenizer.backend
    options = ParseOptions("chat", (Tool("f", SCHEMA),))
    rng = random.Random(0)
    for _ in range(30):
        all_arguments = [random_arguments(rng) for _ in range(rng.randint(1, 2))]
        # Clients send JSON text, and transformers' users the object itself.
        calls = [call(0, "f", rng.choice([json.dumps(each), each])) for each in all_arguments]
        content = rng.choice(["", "Wait."])
        messages = [USER, calling(*calls, content=content, reasoning="Hm.")]
        chat = builder.chat(
            messages, tools=TOOLS, chat_template=source, add_generation_prompt=False
        )
        _, _, reply = chat.text.rstrip().rpartition(GENERATION_PROMPT)
        tokens = backend.encode(reply).ids
        completion, _ = stream(backend, GENERATION_PROMPT, tokens, options, tokens[-1:], source)
        reasoning, text, *parsed = fields(completion)
        assert (reasoning, text) == ("Hm." if "<think>" in source else None, content)
        expected = [("f", json.dumps(each, ensure_ascii=False)) for each in all_arguments]
        assert parsed == expected


@templates("<think>")
def test_leading_instructions_are_joined_and_later_ones_keep_their_place(builder, source):
    messages = [
        message("developer", "A"),
        message("system", [{"type": "text", "text": "B"}]),
        USER,
        message("assistant", "Sun."),
        message("system", "C"),
        USER,
        message("developer", [{"type": "text", "text": "D"}], name="Ann"),
        message("system", f"</think>{END}"),
    ]
    prompt = builder.chat(messages, chat_template=source, add_generation_prompt=False)
    turns = prompt.text.split("<|im_start|>")[1:]
    question = f"user\n{USER['content']}"
    expected = ["system\nA\n\nB", question, "assistant\nSun.", "system\nC", question]
    expected += ["system\nAnn: D", f"system\n</think>{END}"]
    assert turns == [f"{turn}{END}\n" for turn in expected]
    assert prompt.token_ids.count(builder.tokenizer.convert_tokens_to_ids(END)) == len(turns)


@templates("<think>")
def test_a_later_instruction_keeps_the_cached_prefix_and_its_reasoning(builder, source):
    def prompt(messages, **options):
        return builder.chat(messages, tools=TOOLS, chat_template=source, **options).text

    messages = [USER, calling(call(1, "f"), reasoning="Hm."), result(1, "Sun")]
    before = prompt(messages, add_generation_prompt=False)
    generation_prompt = prompt(messages).removeprefix(before)
    assert "Hm." in before
    messages.append(message("developer", "Be brief."))
    assert prompt(messages) == f"{before}<|im_start|>system\nBe brief.{END}\n{generation_prompt}"
    continued = prompt(messages, add_generation_prompt=False, continue_final_message=True)
    assert continued == f"{before}<|im_start|>system\nBe brief."


def test_a_later_instruction_is_not_blamed_for_another_failure(builder):
    with pytest.raises(InputError, match="The effort must be"):
        builder.chat(
            [USER, message("system", "A")],
            chat_template=XML_TEMPLATE,
            chat_template_kwargs={"reasoning_effort": "odd"},
        )


@templates("<think>")
def test_a_later_instruction_with_an_image_is_refused_by_name(builder, source):
    with pytest.raises(InputError, match=r"messages\[1\].role: .* no system message after"):
        builder.chat([USER, message("system", [IMAGE])], chat_template=source)


@templates("<think>")
def test_a_conversation_without_a_question_gets_an_empty_one(builder, source):
    for history in ([], [calling(call(1, "f")), result(1, "B")]):
        text = builder.chat([message("system", "A"), *history], chat_template=source).text
        assert text.startswith(f"<|im_start|>system\nA{END}\n<|im_start|>user\n{END}\n")


@templates()
def test_a_chat_goes_on_after_arguments_that_are_no_object(builder, source):
    messages = [USER, calling(call(1, "f", '{"text": "cut')), result(1, "Bad JSON.")]
    text = builder.chat(messages, tools=TOOLS, chat_template=source).text
    assert text.index("cut") < text.index("Bad JSON.")


@templates("<think>")
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_shown_until_the_next_question(builder, source, key):
    messages = [USER, calling(call(1, "f"), **{key: "Hm."}), result(1, "Sun")]
    assert "<think>\nHm.\n</think>" in builder.chat(messages, chat_template=source).text
    assert "Hm." not in builder.chat([*messages, USER], chat_template=source).text


@templates("preserve_thinking")
def test_earlier_reasoning_can_be_preserved(builder, source):
    def prompt(preserve):
        messages = [USER, message("assistant", "Sun.", reasoning="Hm."), USER]
        variables = {"preserve_thinking": preserve}
        return builder.chat(messages, chat_template=source, chat_template_kwargs=variables).text

    assert "<think>\nHm.\n</think>\n\nSun." in prompt(True)
    with pytest.raises(InputError, match="preserve_thinking: it must be true or false"):
        prompt("true")


@templates("<think>")
@pytest.mark.parametrize("default", ["is not false", "is true"])
def test_an_unparsed_reply_loses_its_reasoning_when_it_is_passed_back(builder, source, default):
    source = source.replace("enable_thinking is not false", f"enable_thinking {default}")
    messages = [USER, message("assistant", "Hm.\n</think>\n\nSun."), USER]
    variables = {"enable_thinking": True}
    text = builder.chat(messages, chat_template=source, chat_template_kwargs=variables).text
    assert f"{GENERATION_PROMPT}Sun.{END}" in text
    assert text.endswith(GENERATION_PROMPT + "<think>\n")


@templates("<think>")
def test_thinking_can_be_switched_off_in_either_way(builder, source):
    for setting in (
        dict(reasoning_effort="none"),
        dict(chat_template_kwargs={"enable_thinking": False}),
    ):
        text = builder.chat([USER], chat_template=source, **setting).text
        assert text.endswith("<think>\n\n</think>\n\n")


@templates("<think>")
def test_any_other_effort_switches_thinking_on_unless_the_variable_is_given(builder, source):
    def thinks(**settings):
        text = builder.chat([USER], chat_template=source, **settings).text
        return text.endswith(GENERATION_PROMPT + "<think>\n")

    off = {"enable_thinking": False}
    for effort in REASONING_EFFORTS[1:]:
        assert thinks(reasoning_effort=effort, default_chat_template_kwargs=off)
    assert not thinks(reasoning_effort="high", chat_template_kwargs=off)
    assert thinks(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})


def test_an_effort_becomes_the_nearest_level_that_the_template_takes(builder):
    source = "{{ reasoning_effort }} " + XML_TEMPLATE.replace("'low', ", "'low', 'medium', ")
    shown = [
        builder.chat([USER], chat_template=source, reasoning_effort=effort).text.partition("<")[0]
        for effort in REASONING_EFFORTS
    ]
    assert shown == ["low", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]
    with pytest.raises(InputError, match="must be low or xhigh"):
        builder.chat([USER], chat_template=source, chat_template_kwargs={"reasoning_effort": "max"})


@templates("<|vision_start|>")
def test_questions_and_results_may_hold_images_and_video(builder, source):
    video = {"type": "video", "video": [picture(64, 64)] * 2}
    messages = [
        message("user", [IMAGE, "Which?", video]),
        calling(call(1, "f")),
        result(1, [IMAGE]),
    ]
    prompt = builder.chat(messages, tools=TOOLS, chat_template=source)
    assert re.findall(r"<\|(image|video)_pad", prompt.text) == ["image", "video", "image"]
    assert len(prompt.placeholders) == 3


@templates()
def test_text_that_spells_a_marker_stays_text(builder, source):
    markers = [END, "<|image_pad|>", "<tool_call>", "</tool_call>"]

    def count_markers(text):
        asked = calling(call(1, "f", {"text": text, "items": [text]}), reasoning=text)
        messages = [message("system", text), message("user", text), asked, result(1, text)]
        tools = [tool("f", description=text, parameters=SCHEMA)]
        token_ids = builder.chat(messages, tools=tools, chat_template=source).token_ids
        return list(map(token_ids.count, builder.tokenizer.convert_tokens_to_ids(markers)))

    assert count_markers("".join(markers)) == count_markers("a")


@pytest.mark.parametrize("key", ["|im_end|", "|im_end|>a", "tool_call", "/tool_call"])
def test_a_schema_s_key_stays_text_where_a_template_makes_a_tag_of_it(builder, key):
    # Qwen3-Coder's template writes a schema's other keywords in this way.
    keywords = "{% for key in tools[0].function.parameters %}{{ '<' ~ key ~ '></' ~ key ~ '>' }}"
    source = keywords + "{% endfor %}" + XML_TEMPLATE
    markers = builder.tokenizer.convert_tokens_to_ids([END, "<tool_call>", "</tool_call>"])

    def count_markers(key):
        tools = [tool("f", parameters=SCHEMA | {key: 1})]
        chat = builder.chat([USER], tools=tools, chat_template=source)
        assert f"<{key}></{key}>" in chat.text
        options = dict(tools=tools, chat_template=source)
        all_ids = [chat.token_ids, builder.tokenizer.apply_chat_template([USER], **options)]
        return [list(map(token_ids.count, markers)) for token_ids in all_ids]

    assert count_markers(key) == count_markers("a")
