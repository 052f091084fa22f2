"""vLLM's flags that change what a response holds, and fields that need a template of their own."""

import asyncio

import pytest

from tests.support.scripted_engine import ScriptedServer, recite, served_model

CHAT = "/v1/chat/completions"
BODY = dict(messages=[dict(role="user", content="Hi")])
TEMPLATE = """{{ tools | tojson if tools }}{% for d in documents or [] %}[{{ d.text }}]{% endfor %}
{{- messages[0].content }}"""


@pytest.fixture(scope="module")
def model(tiny):
    return served_model(
        tiny("llama"),
        chat_template=TEMPLATE,
        return_tokens_as_token_ids=True,
        enable_force_include_usage=True,
        exclude_tools_when_tool_choice_none=True,
    )


def ask(model, kind="whole", **fields):
    """Returns the `whole` response or the `chunks` for a reply of the tokens 70 and 71."""

    async def run():
        async with ScriptedServer(model, {CHAT: BODY}) as server:
            server.engine.script = recite([70, 71], lambda: 1)
            return await getattr(server, kind)(CHAT, **fields)

    return asyncio.run(run())


def test_usage_can_be_forced_into_every_chunk(model):
    chunks = ask(model, "chunks")
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 2]


def test_tokens_are_written_as_ids_unless_the_request_says_otherwise(model):
    def first_token(**fields):
        (choice,) = ask(model, logprobs=True, **fields)["choices"]
        return choice["logprobs"]["content"][0]["token"]

    assert first_token() == "token_id:70"
    assert first_token(return_tokens_as_token_ids=False) == model.tokenizer.decode([70])


def test_tools_that_may_not_be_called_can_be_left_out(model):
    tools = [dict(function=dict(name="f"))]
    reply = ask(model, tools=tools, tool_choice="none", return_prompt_text=True)
    assert reply["prompt_text"] == "Hi"


def test_documents_go_to_a_template_that_shows_them(model):
    reply = ask(model, documents=[dict(text="A"), dict(text="B")], return_prompt_text=True)
    assert reply["prompt_text"] == "[A][B]Hi"
