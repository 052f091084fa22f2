"""The model sees all that the user sent, or the request is refused by name."""

import itertools
import json
import pickle
import random

import pytest

from tests.prompts.chats import TOOLS, call, calling, published_models, result, template_in
from tests.support.oracle import picture
from turnout.prompts.errors import FieldError

USER = {"role": "user", "content": "When?"}
SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = calling(call(1, "tide", '{"port": "Ayr"}'))
IMAGE = {"type": "image", "image": picture(32, 32)}
CALLS = (
    "{% for c in m.tool_calls %}"
    "({{ c.function.name }} {{ c.function.arguments | tojson }})"
    "{% endfor %}"
)
PARTS = (
    "{% for p in m.content %}"
    "{{ p.text }}{{ '<|image_pad|>' if p.type == 'image' and m.role == 'user' }}"
    "{% endfor %}"
)


def template(body="{{ m.content }}", where="true", head=""):
    """Returns a template that writes `[ROLE:BODY]` for each message that passes `where`."""
    return head + "{% for m in messages if " + where + " %}[{{ m.role }}:" + body + "]{% endfor %}"


NO_LATE_SYSTEM = template(
    where="m.role in ['user', 'assistant'] or m == messages[0] and m.role == 'system'"
)
THINKING = template("{{ m.content.split('</think>')[-1] }}")


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        pytest.param(
            NO_LATE_SYSTEM,
            [message("developer", "A"), USER],
            "[system:A][user:When?]",
            id="developer",
        ),
        pytest.param(
            template(),
            [message("developer", "A")],
            "[system:A]",
            id="developer where any role is printed",
        ),
        pytest.param(
            NO_LATE_SYSTEM,
            [SYSTEM, message("developer", "A"), USER],
            "[system:Be brief.\n\nA][user:When?]",
            id="second system",
        ),
        pytest.param(
            NO_LATE_SYSTEM,
            [USER, SYSTEM, message("developer", "A")],
            "[system:Be brief.\n\nA][user:When?]",
            id="later system",
        ),
        pytest.param(
            template(),
            [message("observation", "A")],
            "[observation:A]",
            id="a role of the template's own",
        ),
        pytest.param(
            template("{{ m.content[0].text }}"),
            [message("user", ["A", "B"])],
            "[user:A\nB]",
            id="several parts",
        ),
        pytest.param(
            template(), [message("assistant", None, refusal="No.")], "[assistant:No.]", id="refusal"
        ),
        pytest.param(
            template(),
            [ASKED | {"content": "Wait."}],
            "[assistant:Wait.\n"
            '<tool_call>\n{"name": "tide", "arguments": {"port": "Ayr"}}\n</tool_call>]',
            id="call",
        ),
        pytest.param(
            template(
                "{{ m.content }}{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}"
            ),
            [calling(call(1, "clock")), calling(call(2, "tide", '{"port": "A'))],
            "[assistant:(clock)][assistant:"
            '<tool_call>\n{"name": "tide", "arguments": "{\\"port\\": \\"A"}\n</tool_call>]',
            id="arguments",
        ),
        pytest.param(
            template("{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}"),
            [calling(call(1, "a"), call(2, "b")), result(2, "B"), result(1, "A")],
            "[assistant:a][tool:A][assistant:b][tool:B]",
            id="second call",
        ),
        pytest.param(
            template(CALLS + "{{ m.content if not m.tool_calls }}"),
            [ASKED | {"content": "Wait."}],
            '[assistant:Wait.][assistant:(tide {"port": "Ayr"})]',
            id="text beside a call",
        ),
        pytest.param(
            template(where="m.role != 'tool'"),
            [USER, result(1, "A"), result(2, "")],
            "[user:When?]"
            "[user:<tool_response>\nA\n</tool_response>\n<tool_response>\n</tool_response>]",
            id="results",
        ),
        pytest.param(template(), [USER | {"name": "Ann"}], "[user:Ann: When?]", id="a user's name"),
        pytest.param(
            template("{{ m.name }}|{{ m.content }}"),
            [USER | {"name": "Ann"}],
            "[user:Ann|When?]",
            id="a name that is shown",
        ),
        pytest.param(
            template(),
            [
                USER | {"name": "user", "id": "7"},
                message("assistant", "A", name="agent"),
                result(1, "B") | {"name": "f"},
            ],
            "[user:When?][assistant:A][tool:B]",
            id="labels",
        ),
        pytest.param(
            THINKING,
            [
                message("assistant", "<think>Hm.</think>A", name="Bo"),
                message("assistant", "B", name="Cy"),
            ],
            "[assistant:Bo: A][assistant:Cy: B]",
            id="several assistants",
        ),
        pytest.param(
            THINKING,
            [
                message("user", "A</think>B"),
                message("assistant", "<think>Hm.</think>C</think>D"),
                message("assistant", "E</think>F"),
            ],
            "[user:A</think>B][assistant:C</think>D][assistant:E</think>F]",
            id="a think tag that ends no reasoning",
        ),
        pytest.param(
            THINKING + "{{ '<think>' if add_generation_prompt }}",
            [message("assistant", "Hm.</think>A")],
            "[assistant:A]<think>",
            id="reasoning that the template opened",
        ),
    ],
)
def test_what_a_template_would_drop_is_shown_another_way(builder, source, messages, expected):
    assert builder.chat(messages, chat_template=source).text == expected


@pytest.mark.parametrize(
    ("source", "messages", "param"),
    [
        (NO_LATE_SYSTEM, [USER, message("developer", ["A", IMAGE])], "messages[1].role"),
        (NO_LATE_SYSTEM, [USER, message("function", "A")], "messages[1].role"),
        (template(where="m.role == 'user'"), [SYSTEM, USER], "messages[0].role"),
        (
            template("{{ raise_exception('no') if m.role != 'user' else m.content }}"),
            [USER, SYSTEM],
            "messages[1].role",
        ),
        (template(), [message("User", "A")], "messages[0]"),
        ("{{ messages[-1].content }}", [USER, USER], "messages[0].content"),
        (template("{{ m.content[:30] }}"), [message("user", "long " * 7)], "messages[0].content"),
        (template(where="m.role != 'assistant'"), [USER, ASKED], "messages[1].tool_calls[0]"),
        (
            template(PARTS),
            [message("user", [IMAGE]), message("tool", ["A", IMAGE])],
            "messages[1].content",
        ),
        (
            template(PARTS),
            [message("system", [IMAGE]), message("user", ["<|image_pad|>"])],
            "messages[0].content",
        ),
        (
            template(),
            [message("assistant", "A", function_call={"name": "f"})],
            "messages[0].function_call",
        ),
        (template(), [USER | {"images": ["photo.png"]}], "messages[0].images"),
        (template(), [USER | {"reasoning": "Hm."}], "messages[0].reasoning"),
        (
            template(CALLS),
            [calling({"name": "f", "parameters": {"a": 1}})],
            "messages[0].tool_calls[0].parameters",
        ),
        (template(PARTS), [message("user", [IMAGE | {"text": "A"}])], "messages[0]"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(builder, source, messages, param):
    with pytest.raises(FieldError) as caught:
        builder.chat(messages, chat_template=source)
    assert pickle.loads(pickle.dumps(caught.value)).param == param


def test_a_field_of_the_templates_own_reaches_it(builder):
    source = template("{{ m.mood }} {{ m.content }}")
    assert builder.chat([USER | {"mood": "calm"}], chat_template=source).text == "[user:calm When?]"


@pytest.mark.parametrize(
    ("head", "param"),
    [
        ("", "tools"),
        ("{{ tools | length }}", "tools"),
        ("{{ tools[0].function.name }}", "tools[0].function.description"),
        (
            "{{ tools[0].function.name }}{{ tools[0].function.description }}",
            "tools[0].function.parameters",
        ),
    ],
)
def test_tools_that_a_template_does_not_show_are_refused_or_listed(builder, head, param):
    with pytest.raises(FieldError) as caught:
        builder.chat([USER], tools=TOOLS, chat_template=template(head=head))
    assert caught.value.param == param
    text = builder.chat(
        [USER], tools=TOOLS, describe_tools=True, chat_template=template(head=head)
    ).text
    assert text.endswith(json.dumps(TOOLS[0]["function"], ensure_ascii=False) + "\n\nWhen?]")


def test_a_call_is_written_without_tags_for_a_model_that_has_none(make_builder):
    text = make_builder(family="llama").chat([ASKED], chat_template=template()).text
    assert text == '[assistant:{"name": "tide", "arguments": {"port": "Ayr"}}]'


def test_the_calls_of_the_last_message_are_not_cut_off_to_continue_it(builder):
    with pytest.raises(ValueError, match="the last message has tool calls"):
        builder.chat(
            [ASKED | {"content": "Wait"}], add_generation_prompt=False, continue_final_message=True
        )


@pytest.mark.parametrize(
    "history",
    [
        [calling(call(1, "a"), call(2, "b")), result(2, "B"), result(1, "A")],
        [calling(call(1, "a")), calling(call(2, "b")), result(2, "B"), result(1, "A")],
        [calling(call(1, "a"), call(2, "b")), message("tool", "B"), result(1, "A")],
        [
            calling(call(1, "a"), call(2, "b")),
            message("tool", "B", name="b"),
            message("tool", "A", name="a"),
        ],
        [calling(call(1, "a"), call(1, "b")), result(1, "A"), result(1, "B")],
    ],
)
def test_results_are_shown_in_the_order_of_their_calls(builder, history):
    assert builder.chat(history, chat_template=template()).text.endswith("[tool:A][tool:B]")


def test_calls_are_split_only_where_images_keep_their_order(builder):
    first_call = "{{ m.tool_calls[0].function.name if m.tool_calls }}"
    parts = (
        "{% for p in m.content %}{{ '<|image_pad|>' if p.type == 'image' else p.text }}{% endfor %}"
    )
    source = template(first_call + parts)
    asked = calling(call(1, "a"), call(2, "b"))
    text = builder.chat([asked, result(1, [IMAGE]), result(2, "B")], chat_template=source).text
    assert text == "[assistant:a][tool:<|image_pad|>][assistant:b][tool:B]"
    text = builder.chat(
        [asked, message("user", [IMAGE]), result(1, [IMAGE])], chat_template=source
    ).text
    assert text.endswith("</tool_call>][user:<|image_pad|>][tool:<|image_pad|>]")


def test_images_move_with_their_results(builder):
    wide = {"type": "image", "image": picture(128, 64)}
    prompt = builder.chat(
        [calling(call(1, "a"), call(2, "b")), result(2, [wide]), result(1, [IMAGE])]
    )
    assert [placeholder.item.data.shape for placeholder in prompt.placeholders] == [
        builder.chat([message("user", [part])]).placeholders[0].item.data.shape
        for part in (IMAGE, wide)
    ]


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"enable_thinking": "false"}, "true or false"),
        ({"tools": TOOLS}, "a field of the request itself"),
    ],
)
def test_a_variable_that_would_mislead_the_template_is_refused(builder, variables, problem):
    with pytest.raises(FieldError, match=problem):
        builder.chat([USER], chat_template_kwargs=variables)


def random_chat(rng):
    """Returns messages, tools, and the distinct words in them that the model must see."""
    words = []
    numbers = itertools.count()

    def word():
        words.append(f"w{len(words)}x")
        return words[-1]

    def content():
        return word() if rng.random() < 0.6 else [word() for _ in range(rng.randint(1, 3))]

    messages = [
        message(rng.choice(["system", "developer"]), content()) for _ in range(rng.randrange(3))
    ]
    for _ in range(rng.randint(1, 3)):
        messages.append(message("user", content(), name=word() if rng.random() < 0.2 else None))
        for _ in range(rng.randrange(3)):
            ids = [next(numbers) for _ in range(rng.randint(1, 3))]
            calls = [call(number, word(), json.dumps({word(): word()})) for number in ids]
            messages.append(
                calling(*calls, content=content() if rng.random() < 0.5 else None, reasoning="Hm.")
            )
            messages += [result(number, content()) for number in reversed(ids)]
        messages.append(message("assistant", content()))
    messages.append(message("user", content()))
    parameters = {
        "type": "object",
        "properties": {word(): {"type": "string", "description": word()}},
    }
    tools = [
        {
            "type": "function",
            "function": {"name": word(), "description": word(), "parameters": parameters},
        }
    ]
    return messages, tools, words


def assert_shows_everything(builder, source):
    for seed in range(20):
        messages, tools, words = random_chat(random.Random(seed))
        text = builder.chat(messages, tools=tools, describe_tools=True, chat_template=source).text
        assert [word for word in words if word not in text] == []
        try:
            late = builder.chat([*messages, message("system", "Late.")], chat_template=source).text
        except FieldError as error:
            assert error.param == f"messages[{len(messages)}].role"
        else:
            assert "Late." in late


@pytest.mark.parametrize(
    "source", [None, NO_LATE_SYSTEM, template(CALLS + "{{ m.content if not m.tool_calls }}")]
)
def test_a_lossy_template_shows_all_of_an_agents_conversation(builder, source):
    assert_shows_everything(builder, source)


@pytest.mark.parametrize("folder", published_models())
def test_a_published_template_shows_all_of_an_agents_conversation(builder, folder):
    assert_shows_everything(builder, template_in(folder))


@pytest.mark.hub
def test_smollm2s_template_shows_all_of_an_agents_conversation(builder, smollm2_files):
    assert_shows_everything(builder, template_in(smollm2_files.folder))


def test_a_script_may_pass_a_variable_that_only_other_models_read(builder):
    messages = [message("user", "Hi")]
    prompt = builder.chat(messages, chat_template_kwargs={"thinking_budget": 5})
    assert prompt.text == builder.chat(messages).text


def test_a_byte_order_mark_in_a_template_is_no_part_of_the_prompt(builder):
    prompt = builder.chat([message("user", "Hi")], chat_template="\ufeff{{ messages[0].content }}")
    assert prompt.text == "Hi"
