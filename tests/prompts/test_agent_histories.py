"""Agents' histories go through templates that were not written for them."""

import pytest

from tests.prompts.chats import call, calling, published_models, result, template_in, tool
from tests.prompts.test_nothing_dropped import assert_shows_everything, message, template
from tests.support.llama3 import LLAMA3_TEMPLATE
from tests.support.xml_calls import XML_TEMPLATE
from turnout.errors import InputError

SYSTEM = message("system", "Rules.")
USER = message("user", "When?")
TWO_CALLS = calling(call(1, "tide", '{"port": "Ayr"}'), call(2, "clock"), content="Wait.")
RESULTS = [result(2, ["Noon", "or so"]), result(1, "Low")]
TOOLS = [tool("clock")]
LISTING = '[{"type": "function", "function": {"name": "clock"}}]\n\n'
SHOWN_CALLS = [
    ("assistant", "Wait."),
    ("assistant", '{"name": "tide", "parameters": {"port": "Ayr"}}'),
    ("ipython", '"Low"'),
    ("assistant", '{"name": "clock", "parameters": {}}'),
    ("ipython", r'"Noon\nor so"'),
]


def llama_turns(builder, messages, tools):
    """Returns the role and the text of each finished turn of the prompt."""
    text = builder.chat(messages, tools=tools, chat_template=LLAMA3_TEMPLATE).text
    turns = text.replace("<|start_header_id|>", "").split("<|eot_id|>")[:-1]
    return [tuple(turn.split("<|end_header_id|>\n\n")) for turn in turns]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([USER, TWO_CALLS, *RESULTS], [("user", LISTING + "When?"), *SHOWN_CALLS]),
        ([TWO_CALLS, *RESULTS], [("user", LISTING), *SHOWN_CALLS]),
        (
            [message("assistant", "Hi."), USER],
            [("user", LISTING), ("assistant", "Hi."), ("user", "When?")],
        ),
        ([], [("user", LISTING)]),
    ],
)
def test_llama_is_shown_each_message_as_its_author_s(builder, history, expected):
    turns = llama_turns(builder, [SYSTEM, message("developer", "More."), *history], TOOLS)
    assert turns == [("system", "Environment: ipython\nRules.\n\nMore."), *expected]


def test_llama_is_shown_several_calls_after_the_tools_are_withdrawn(builder):
    turns = llama_turns(builder, [SYSTEM, TWO_CALLS, *RESULTS], tools=None)
    assert turns == [("system", "Rules."), *SHOWN_CALLS]


def test_llama_is_shown_all_of_an_agents_conversation(builder):
    assert_shows_everything(builder, LLAMA3_TEMPLATE)


def test_only_the_repairs_that_a_template_needs_are_made(builder):
    text = builder.chat([TWO_CALLS, *RESULTS], tools=TOOLS, chat_template=XML_TEMPLATE).text
    assert LISTING.strip() in text
    assert "</tool_call>\n<tool_call>" in text


@pytest.mark.parametrize("function", [{}, {"parameters": {}}, {"parameters": {"type": "object"}}])
def test_a_tool_is_completed_for_a_template_that_fails_on_it(builder, function):
    head = (
        "{% set f = tools[0].function %}"
        "{{ f.name + f.description }}{{ f.parameters.properties.keys() | list }}"
    )
    source = template(head="{% if tools %}" + head + "{% endif %}")
    prompt = builder.chat([USER], tools=[tool("clock", **function)], chat_template=source)
    assert prompt.text == "clock[][user:When?]"


def test_instructions_are_merged_for_a_template_that_shows_only_the_last(builder):
    instructions = "messages | selectattr('role', '==', 'system') | map(attribute='content')"
    head = "{{ " + instructions + " | list | last }}"
    source = template(where="m.role != 'system'", head=head)
    text = builder.chat([SYSTEM, USER, message("developer", "More.")], chat_template=source).text
    assert text == "Rules.\n\nMore.[user:When?]"


def test_a_failure_that_no_repair_avoids_is_passed_on(builder):
    source = template("{{ raise_exception('No tools.') if m.role == 'tool' else m.content }}")
    with pytest.raises(InputError, match=r"^the chat template failed: No tools\.$"):
        builder.chat([USER, TWO_CALLS, *RESULTS], chat_template=source)


@pytest.mark.parametrize("folder", published_models())
def test_a_published_template_takes_the_histories_of_agents(builder, folder):
    tools = [tool("tide", parameters={}), *TOOLS]
    for messages in [
        [SYSTEM],
        [SYSTEM, TWO_CALLS | {"reasoning": "Hm."}, *RESULTS],
        [USER, message("user", "Now?"), message("assistant", "So."), message("assistant", "Yes.")],
        [USER, TWO_CALLS, RESULTS[0], message("developer", "More."), RESULTS[1], SYSTEM],
    ]:
        source = template_in(folder)
        text = builder.chat(messages, tools=tools, describe_tools=True, chat_template=source).text
        contents = [m["content"] for m in messages if isinstance(m["content"], str)]
        assert all(content in text for content in contents)
