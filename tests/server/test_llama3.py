"""A served Llama 3 with Meta's vocabulary, whose replies are scripted."""

import asyncio
import json
import random
from functools import partial

import pytest

from tests.prompts.chats import TOOLS, USER, tool
from tests.server.test_scripted_engine import CHAT, summarize
from tests.structured_output.masked_models import MaskedModel
from tests.support.llama3 import LLAMA3_TEMPLATE
from tests.support.scripted_engine import ScriptedServer, recite, served_model
from turnout.outputs.parse_options import ParseOptions, Tool

pytestmark = pytest.mark.pypi
CALLS = [f'{{"name": "weather", "parameters": {{"city": "{city}"}}}}' for city in ("Bern", "東京")]
NEXT_TURN = "<|start_header_id|>assistant<|end_header_id|>\n\n"


@pytest.fixture(scope="module")
def model(real_vocab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama3")
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        (folder / name).symlink_to(real_vocab("llama") / name)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|eot_id|>"}')
    (folder / "chat_template.jinja").write_text(LLAMA3_TEMPLATE)
    return served_model(folder, tool_call_parser="llama3_json")


def test_the_end_of_a_message_ends_a_reply_though_the_generation_config_lacks_it(model):
    assert model.validator.eos_token_ids == {128008, 128009}


def test_a_round_trip_with_two_calls_and_a_second_turn(model):
    rng = random.Random(0)
    body = dict(tools=[*TOOLS, tool("clock")], return_token_ids=True)

    async def ask(server, messages, reply):
        """Returns the whole response, which the streamed one must equal."""
        server.engine.script = recite(model.tokenizer.encode(reply), partial(rng.randint, 1, 4))
        whole = await server.whole(CHAT, messages=messages)
        chunks = await server.chunks(CHAT, messages=messages)
        assert summarize([chunk["choices"][0] for chunk in chunks]) == summarize(whole["choices"])
        return whole

    async def converse():
        async with ScriptedServer(model, {CHAT: body}) as server:
            first = await ask(server, [USER], f"On it.<|python_tag|>{'; '.join(CALLS)}<|eom_id|>")
            asked = first["choices"][0]["message"]
            results = [
                dict(role="tool", tool_call_id=call["id"], content=text)
                for call, text in zip(asked["tool_calls"], ["Rain<|eot_id|>", "Sun"], strict=True)
            ]
            second = await ask(server, [USER, asked, *results], '{"Bern": "wet"}<|eot_id|>')
            return first, second

    first, second = asyncio.run(converse())
    assert first["choices"][0]["finish_reason"] == "tool_calls"
    assert second["choices"][0]["finish_reason"] == "stop"
    assert second["choices"][0]["message"]["content"] == '{"Bern": "wet"}'

    first_prompt = model.tokenizer.decode(first["prompt_token_ids"])
    assert json.dumps(body["tools"], ensure_ascii=False) in first_prompt
    result = "<|eot_id|><|start_header_id|>ipython<|end_header_id|>\n\n"
    assert model.tokenizer.decode(second["prompt_token_ids"]) == (
        f"{first_prompt}On it.<|eot_id|>{NEXT_TURN}"
        f'{CALLS[0]}{result}"Rain<|eot_id|>"<|eot_id|>{NEXT_TURN}'
        f'{CALLS[1]}{result}"Sun"<|eot_id|>{NEXT_TURN}'
    )
    assert second["prompt_token_ids"].count(128009) == 7  # the one in the result is text


def test_responses_and_messages_make_the_round_trip_of_a_chat(model):
    weather = TOOLS[0]["function"]
    prompts = []

    def script(request):
        prompts.append(model.tokenizer.decode(request.prompt.token_ids))
        return recite(model.tokenizer.encode(f"{CALLS[1]}<|eot_id|>"), lambda: 1)(request)

    async def converse():
        async with ScriptedServer(model) as server:
            server.engine.script = script
            chat = partial(server.whole, CHAT, tools=TOOLS[:1])
            asked = (await chat(messages=[USER]))["choices"][0]["message"]
            result = dict(role="tool", tool_call_id=asked["tool_calls"][0]["id"], content="Sun")
            await chat(messages=[USER, asked, result])

            tools = [dict(type="function", **weather)]
            respond = partial(server.whole, "/v1/responses", tools=tools)
            [call] = (await respond(input=[USER], reasoning=dict(effort="high")))["output"]
            result = dict(type="function_call_output", call_id=call["call_id"], output="Sun")
            await respond(input=[USER, call, result])

            tools = [weather | dict(input_schema=weather["parameters"], parameters=None)]
            create = partial(server.whole, "/v1/messages", tools=tools, max_tokens=99)
            thinking = dict(type="enabled", budget_tokens=50)
            [use] = (await create(messages=[USER], thinking=thinking))["content"]
            result = dict(type="tool_result", tool_use_id=use["id"], content="Sun")
            turns = [dict(role="assistant", content=[use]), dict(role="user", content=[result])]
            await create(messages=[USER, *turns])
            assert json.loads(call["arguments"]) == use["input"] == dict(city="東京")

    asyncio.run(converse())
    assert prompts == prompts[:2] * 3


def test_the_grammar_takes_real_tokens_and_many_strict_tools(model):
    llama = MaskedModel(
        model.tokenizer.backend, NEXT_TURN, "<|eom_id|>", chat_template=LLAMA3_TEMPLATE
    )
    schema = {"properties": {"city": {"enum": ["Zürich", "東京"]}}}
    names = ["weather", *(f"weather_{number}" for number in range(127))]
    options = ParseOptions("chat", tuple(Tool(name, schema, strict=True) for name in names))
    for before in ("", "<|python_tag|>", 'A 5" 🌍.\n\n'):
        assert llama.allows(f"{before}{CALLS[1]}<|eom_id|>", options)
        assert not llama.allows(before + CALLS[0], options)
        assert llama.allows(
            before + r'{"name":"weather","parameters":{"city":"Z\u00fcrich"}}', options
        )
    assert llama.allows('{"name": "weather_station", "city": "Bern"}<|eom_id|>', options)
