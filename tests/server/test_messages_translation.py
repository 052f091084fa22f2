"""What the model sees of a Messages request, and what comes of replies that a script sends."""

import asyncio
import base64
import json
import random
from contextlib import closing
from functools import partial

import pytest

from tests.outputs.streams import grouped_events
from tests.server.test_messages import image_block
from tests.support.scripted_engine import ScriptedServer, recite, served_model
from tests.support.tiny import make_tiny
from tests.support.xml_calls import XML_TEMPLATE, xml_call
from turnout.outputs.events import TokenEvent
from turnout.prompts import limits
from turnout.server.anthropic import pings

PATH = "/v1/messages"
HI = dict(role="user", content="Hi")
SCHEMA = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object"}
READ = dict(name="Read", description="Reads a file", input_schema=SCHEMA)
EDIT = dict(name="Edit", input_schema=SCHEMA, defer_loading=True)
HERMES_TEMPLATE = "{{ tools | tojson }}{{ messages | tojson }}<|im_start|>assistant\n<think>\n"


def text(content, **fields):
    return dict(type="text", text=content, **fields)


def user(*blocks):
    return dict(role="user", content=list(blocks))


def assistant(*blocks):
    return dict(role="assistant", content=list(blocks))


def system(*blocks, **fields):
    return dict(role="system", content=list(blocks), **fields)


def thinking(content):
    return dict(type="thinking", thinking=content, signature="another server's")


def tool_use(call_id="a", name="Read", **arguments):
    return dict(type="tool_use", id=call_id, name=name, input=arguments)


def result(content, call_id="a", **fields):
    return dict(type="tool_result", tool_use_id=call_id, content=content, **fields)


class Client:
    """Sends requests to the app, on an engine that answers each with `reply`."""

    def __init__(self, model):
        self.model = model
        self.sent = None  # the last request that the engine got
        self._runner = asyncio.Runner()  # the model's grammar check stays with one event loop

    def close(self):
        self.model.close()
        self._runner.close()

    def post(self, reply="<|im_end|>", group_size=lambda: 1, path=PATH, script=None, **fields):
        """Returns the response's body, or with `stream` its events."""
        script = script or recite(self.model.tokenizer.encode(reply), group_size)

        def record(request):
            self.sent = request
            return script(request)

        async def run():
            bodies = {path: dict(messages=[HI], max_tokens=1000)}
            async with ScriptedServer(self.model, bodies) as server:
                server.engine.script = record
                send = server.chunks if fields.get("stream") else server.whole
                return await send(path, **fields)

        return self._runner.run(run())

    def prompt(self, *messages, **fields):
        """Returns the text of the prompt that the engine gets."""
        response = self.post(messages=list(messages or [HI]), **fields)
        assert "error" not in response, response
        return self.model.tokenizer.decode(self.sent.prompt.token_ids, skip_special_tokens=False)

    def offered(self, *messages, **fields):
        prompt = self.prompt(*messages, **fields)
        return [name for name in ("Read", "Edit", "New") if f'"name": "{name}"' in prompt]

    def refusal(self, **fields):
        response = self.post(**fields)
        assert response["type"] == "error"
        assert response["error"]["type"] == "invalid_request_error"
        return response["error"]["message"]


@pytest.fixture(scope="module")
def xml(tiny):
    """A vision model with a template like Qwen3.5's."""
    with closing(Client(served_model(tiny("qwen3_vl"), chat_template=XML_TEMPLATE))) as client:
        yield client


@pytest.fixture(scope="module")
def hermes(tiny):
    """A text model whose prompt is the JSON of its messages, and that always thinks."""
    with closing(Client(served_model(tiny("qwen3"), chat_template=HERMES_TEMPLATE))) as client:
        yield client


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    """A gpt-oss whose prompts Turnout renders itself, as it does the published model's."""
    folder = make_tiny("gpt_oss", tmp_path_factory.mktemp("harmony"))
    (folder / "chat_template.jinja").unlink()
    with closing(Client(served_model(folder))) as client:
        yield client


def test_claude_code_s_request_gives_the_prompt_of_the_same_chat(xml):
    cached = dict(cache_control=dict(type="ephemeral"))
    prompt = xml.prompt(
        user(text("Read it.")),
        system(text("# Environment", **cached)),
        assistant(thinking("Two files."), text("On it."), tool_use("a", n=1), tool_use("b", n=2)),
        user(result("two", "b"), result([text("one")], "a", **cached), text("Go on.")),
        system=[text("x-anthropic-billing-header: cc_version=2.1.358.81b;"), text("Be brief.")],
        tools=[READ, EDIT],
        metadata=dict(user_id="7"),
        max_tokens=32_000,
        thinking=dict(type="adaptive", display="omitted"),
        context_management=dict(edits=[dict(type="clear_thinking_20251015", keep="all")]),
        output_config=dict(effort="high"),
    )
    calls = [
        dict(id=call_id, function=dict(name="Read", arguments=dict(n=number)))
        for call_id, number in (("a", 1), ("b", 2))
    ]
    function = dict(name="Read", description="Reads a file", parameters=SCHEMA)
    assert prompt == xml.prompt(
        dict(role="system", content="Be brief."),
        dict(role="user", content="Read it."),
        dict(role="system", content="# Environment"),
        dict(role="assistant", reasoning="Two files.", content="On it.", tool_calls=calls),
        dict(role="tool", tool_call_id="a", content="one"),
        dict(role="tool", tool_call_id="b", content="two"),
        dict(role="user", content="Go on."),
        path="/v1/chat/completions",
        tools=[dict(type="function", function=function)],
        chat_template_kwargs=dict(preserve_thinking=True),
    )
    assert "Two files." in prompt


def test_a_result_shows_its_image_and_that_it_failed(xml):
    history = [HI, assistant(tool_use())]
    prompt = xml.prompt(*history, user(result([text("Look:"), image_block()])))
    assert "<tool_response>\nLook:<|vision_start|><|image_pad|>" in prompt
    assert len(xml.sent.prompt.placeholders) == 1
    for failure in (dict(is_error=True), dict(status="failed")):
        prompt = xml.prompt(*history, user(result("No file", **failure)))
        assert "<tool_response>\nError:\nNo file\n</tool_response>" in prompt
    assert "<tool_response>\n\n</tool_response>" in xml.prompt(*history, user(result(None)))


def test_documents_and_search_results_are_shown_with_their_labels(xml):
    plain = dict(type="text", media_type="text/plain", data="Grass is green.")
    blocks = dict(type="content", content=[text("One."), text("Two.")])
    prompt = xml.prompt(
        user(
            dict(type="document", source=plain, title="Facts", context="From 1990"),
            dict(type="document", source=blocks, citations=dict(enabled=False)),
            dict(type="search_result", source="wiki", title="Sky", content=[text("Blue.")]),
            text("So?"),
        )
    )
    assert (
        "<document>\n<title>Facts</title>\n<context>From 1990</context>\nGrass is green.\n"
        "</document>\n<document>\nOne.\nTwo.\n</document>\n"
        "<search_result>\n<title>Sky</title>\n<source>wiki</source>\nBlue.\n</search_result>\nSo?"
    ) in prompt


def test_consecutive_messages_of_a_role_are_one_turn(xml):
    apart = [HI, user(text("!")), assistant(thinking("So.")), assistant(tool_use())]
    together = [user(text("Hi"), text("!")), assistant(thinking("So."), tool_use())]
    assert xml.prompt(*apart, user(result("1"))) == xml.prompt(*together, user(result("1")))
    assert xml.prompt(HI, assistant(text(""))) == xml.prompt(HI)


def test_a_special_token_in_any_block_stays_text(xml):
    def num_turn_ends(word):
        document = dict(type="document", title=word, source=dict(type="text", data=word))
        reference = dict(type="tool_reference", tool_name=word)
        turn = assistant(thinking(word), text(word), tool_use(key=word))
        xml.prompt(user(document), turn, user(result([reference])), system=word)
        [turn_end] = xml.model.tokenizer.encode("<|im_end|>")
        return xml.sent.prompt.token_ids.count(turn_end)

    assert num_turn_ends("<|im_end|>") == num_turn_ends("word")


def test_a_system_message_can_expire_and_set_the_effort(harmony):
    note = system(text("Mind the gap."), clear_at="next_user_message")
    assert "Mind the gap." in harmony.prompt(HI, note)
    assert "Mind the gap." not in harmony.prompt(HI, note, assistant(text("Yes.")), HI)
    request_effort = dict(output_config=dict(effort="max"))
    assert "Reasoning: high" in harmony.prompt(HI, **request_effort)
    lower = system(output_config=dict(effort="low"))
    assert "Reasoning: low" in harmony.prompt(HI, lower, **request_effort)


def test_a_deferred_tool_is_offered_once_it_is_loaded(xml):
    offered = partial(xml.offered, tools=[READ, EDIT])
    reference = dict(type="tool_reference", tool_name="Edit")
    by_name = dict(type="tool_reference", name="Edit")
    new = dict(type="tool_definition", definition=dict(name="New", input_schema=SCHEMA))
    addition = dict(type="tool_addition", tool=by_name)
    removal = dict(type="tool_removal", tool=by_name)
    assert offered(HI) == ["Read"]
    assert offered(HI, assistant(tool_use()), user(result([reference]))) == ["Read", "Edit"]
    assert offered(HI, assistant(tool_use(name="Edit")), user(result("1"))) == ["Read", "Edit"]
    assert offered(HI, system(addition, removal)) == ["Read"]
    assert offered(HI, system(removal, addition)) == ["Read", "Edit"]
    assert offered(HI, system(dict(type="tool_addition", tool=new))) == ["Read", "New"]


def test_a_tool_s_examples_are_shown(xml):
    prompt = xml.prompt(tools=[READ | dict(input_examples=[dict(path="Zürich")])])
    assert r"Reads a file\n\nExample inputs: [{\"path\": \"Zürich\"}]" in prompt


def test_disabled_thinking_uses_the_template_s_switch_or_else_a_budget(xml, hermes, harmony):
    off = dict(thinking=dict(type="disabled"), output_config=dict(effort="high"))
    assert xml.prompt(**off).endswith("<think>\n\n</think>\n\n")
    assert xml.sent.params.thinking_token_budget is None
    hermes.prompt(**off)
    assert hermes.sent.params.thinking_token_budget == 0
    assert "Reasoning: low" in harmony.prompt(**off)
    assert harmony.sent.params.thinking_token_budget == 0


def test_thinking_overrides_the_server_s_default_and_an_effort_does_not(tiny):
    defaults = dict(default_chat_template_kwargs=dict(enable_thinking=False))
    client = Client(served_model(tiny("qwen3"), chat_template=XML_TEMPLATE, **defaults))
    assert client.prompt(output_config=dict(effort="high")).endswith("</think>\n\n")
    assert client.prompt(thinking=dict(type="adaptive")).endswith("<think>\n")
    assert client.prompt(thinking=dict(type="enabled", budget_tokens=2000)).endswith("<think>\n")
    assert client.sent.params.thinking_token_budget == 2000
    client.close()


def test_omitted_thinking_comes_back_in_its_signature(xml):
    omitted = dict(thinking=dict(type="adaptive", display="omitted"), tools=[READ])
    reply = "Tōkyō?\n</think>\n\nOn it.<|im_end|>"
    whole = xml.post(reply, **omitted)["content"]
    streamed = assemble(xml.post(reply, stream=True, **omitted))["content"]
    for block, answer in (whole, streamed):
        assert block["thinking"] == ""
        prompt = xml.prompt(HI, assistant(block, answer, tool_use()), user(result("1")))
        assert "<think>\nTōkyō?\n</think>" in prompt
    assert whole[0]["signature"] != streamed[0]["signature"]


def test_context_management_keeps_the_thinking_of_the_last_turns(xml):
    history = [HI, assistant(thinking("first"), text("1")), HI]
    history += [assistant(thinking("second"), tool_use()), user(result("2"))]
    history += [assistant(thinking("third"), text("3")), HI]

    def kept(keep):
        edits = [dict(type="clear_thinking_20251015", keep=keep)]
        prompt = xml.prompt(*history, context_management=dict(edits=edits))
        return [word for word in ("first", "second", "third") if word in prompt]

    assert kept(None) == kept(dict(type="thinking_turns", value=1)) == ["second", "third"]
    assert kept("all") == kept(dict(type="thinking_turns", value=2)) == ["first", "second", "third"]


def assemble(events):
    """Returns the message that a client makes of a stream's events."""
    message = events[0]["message"]
    assert [event["type"] for event in events[-2:]] == ["message_delta", "message_stop"]
    block = None
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            assert block is None
            block = event["content_block"]
            message["content"].append(block)
        elif event["type"] == "content_block_delta":
            [(key, piece)] = [item for item in event["delta"].items() if item[0] != "type"]
            block[key] = block.get(key, "") + piece
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            block = None
        assert event["index"] == len(message["content"]) - 1
    return message | events[-2]["delta"] | dict(usage=events[-2]["usage"])


def without_ids(message):
    blocks = [block | dict(id=None, signature=None) for block in message["content"]]
    return message | dict(id=None, content=blocks)


def test_a_stream_adds_up_to_the_whole_message_and_to_a_chat_s_reply(hermes):
    call = '<tool_call>{"name": "Read", "arguments": {"a": "é"}}</tool_call>'
    fragments = ["So", " END", "EN", "\n", "東京", "</think>", "</think>", call, call]
    chat_tools = [dict(type="function", function=dict(name="Read"))]
    rng = random.Random(0)
    for _ in range(12):
        reply = "".join(rng.choices(fragments, k=rng.randint(1, 7))) + "<|im_end|>"
        stop = rng.choice([[], ["END"]])
        post = partial(hermes.post, reply, tools=[READ], stop_sequences=stop)
        whole = post()
        assert without_ids(assemble(post(stream=True))) == without_ids(whole)

        blocks = post(group_size=partial(rng.randint, 1, 40))["content"]
        chat = hermes.post(reply, path="/v1/chat/completions", tools=chat_tools, stop=stop)
        expected = chat["choices"][0]["message"]
        for key, chat_key in (("text", "content"), ("thinking", "reasoning")):
            assert "".join(block.get(key, "") for block in blocks) == (expected[chat_key] or "")
        inputs = [block["input"] for block in blocks if "input" in block]
        assert inputs == [dict(a="é")] * len(expected.get("tool_calls", []))


def test_a_gpt_oss_reply_has_its_reasoning_preamble_and_call(harmony):
    reply = (
        "<|channel|>analysis<|message|>So.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.Read<|message|>{"n":1}<|call|>'
    )
    message = assemble(harmony.post(reply, tools=[READ], stream=True))
    thought, preamble, call = message["content"]
    assert (thought["thinking"], preamble["text"], call["input"]) == ("So.", "On it.", dict(n=1))
    assert message["stop_reason"] == "tool_use"


@pytest.mark.parametrize("arguments", ['{"a": tru}', '{"a": NaN}', '{"a": "\\ud800"}', '{"a": "b'])
def test_arguments_that_are_not_json_are_returned_as_text(hermes, arguments):
    reply = f'</think><tool_call>{{"name": "Read", "arguments": {arguments}<|im_end|>'
    whole = hermes.post(reply, tools=[READ])
    streamed = assemble(hermes.post(reply, tools=[READ], stream=True))
    for message in (whole, streamed):
        assert message["content"][0]["input"] == dict(INVALID_JSON=arguments)


def test_an_eager_tool_s_input_streams_as_it_is_written(hermes):
    reply = '</think><tool_call>{"name": "Read", "arguments": {"a": 1}}</tool_call><|im_end|>'
    events = hermes.post(reply, tools=[READ | dict(eager_input_streaming=True)], stream=True)
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    assert [delta["partial_json"] for delta in deltas] == list('{"a": 1}')


def test_a_failure_in_mid_stream_is_an_error_event(hermes):
    def script(request):
        yield [TokenEvent(request.request_id, 0, [ord("a")])]
        yield [TokenEvent(request.request_id, 0, [], finish_reason="error")]

    last = hermes.post(script=script, stream=True)[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


def test_a_request_for_nothing_but_json_gets_that_before_the_thinking(hermes):
    def contents(**fields):
        post = partial(hermes.post, "So.</think>{}<|im_end|>", output_config=FORMAT, **fields)
        assert without_ids(assemble(post(stream=True))) == without_ids(post())
        return [block[block["type"]] for block in post()["content"]]

    assert contents() == ["{}", "So."]
    assert contents(thinking=dict(type="adaptive")) == contents(tools=[READ]) == ["So.", "{}"]
    assert contents(include_reasoning=False) == ["{}"]


@pytest.mark.parametrize("cut_before", ["/tmp", "<parameter"])
def test_a_call_that_is_cut_off_cannot_pass_for_a_whole_one(xml, cut_before):
    reply = "</think>" + xml_call("Read", cmd="rm -r build/tmp").partition(cut_before)[0]
    tokens = xml.model.tokenizer.encode(reply)

    def script(request):
        events = grouped_events(request.request_id, tokens, "length", lambda: 1)
        return [[event] for event in events]

    post = partial(xml.post, script=script, tools=[READ])
    for message in (post(), assemble(post(stream=True))):
        assert message["stop_reason"] == "max_tokens"
        assert list(message["content"][0]["input"]) == ["INVALID_JSON"]
    with pytest.raises(json.JSONDecodeError):
        assemble(post(stream=True, tools=[READ | dict(eager_input_streaming=True)]))


def test_a_chat_s_extensions_are_honoured(hermes):
    hermes.prompt(logit_bias={"5": 3}, bad_words=["no"], thinking_token_budget=7)
    params = hermes.sent.params
    assert (params.logit_bias, params.thinking_token_budget) == ({5: 3}, 7)
    assert list(params.bad_words) == ["no"]


def test_a_silent_stream_is_pinged_until_it_ends(hermes, monkeypatch):
    monkeypatch.setattr(pings, "PING_SECONDS", 0)
    assert dict(type="ping") in hermes.post("So.</think>Yes.<|im_end|>", stream=True)
    sent = []

    async def send(message):
        sent.append(message.get("body"))

    async def stream(scope, receive, send):
        for message in (
            dict(type="http.response.start"),
            dict(type="http.response.body", body=b""),
        ):
            for _ in range(3):
                await asyncio.sleep(0)
            await send(message)
        await asyncio.sleep(0)

    asyncio.run(pings.PingingResponse(stream)({}, None, send))
    headers, *middle, end = sent
    assert (headers, end) == (None, b"")
    assert set(middle) == {b'event: ping\ndata: {"type":"ping"}\n\n'}


def nested(depth):
    return dict(a=nested(depth - 1)) if depth else 1


PDF = dict(type="document", source=dict(type="base64", media_type="application/pdf", data="AA=="))
CITED = dict(type="document", source=dict(type="text", data="."), citations=dict(enabled=True))
FORMAT = dict(format=dict(type="json_schema", schema=SCHEMA))
PREFILL = [HI, assistant(text("{"))]
REFUSALS = [
    (dict(max_tokens=None), "max_tokens: field required"),
    (dict(max_token=5), "max_token: this field is not supported; did you mean max_tokens?"),
    (dict(messages=[]), "messages: list should have at least 1 item"),
    (dict(messages=[5]), "messages[0]: it must be a JSON object"),
    (dict(messages=[dict(role="tool")]), "messages[0].role: 'tool' is not supported here"),
    (dict(messages=[user(dict(type=[]))]), "messages[0].content[0].type: it must be text, image"),
    (dict(messages=[user(tool_use())]), "messages[0].content[0].type: 'tool_use' is not supported"),
    (dict(messages=[user(result([PDF]))]), "messages[0].content[0].content[0].source: could not "),
    (dict(messages=[user(CITED)]), "messages[0].content[0].citations: this field is not supported"),
    (dict(messages=[user(image_block())]), "Could not process image: this model takes"),
    (dict(messages=[user(dict(type="image", source=dict(type="file")))]), "messages[0].content[0]"),
    (dict(system=[image_block()]), "system[0].type: 'image' is not supported here; use text"),
    (dict(tools=[dict(type="web_search_20250305")]), "tools[0].type: 'web_search_20250305' is not"),
    (dict(tools=[READ, READ]), "tools[1].name: two tools are named 'Read'"),
    (dict(tools=[EDIT, READ | dict(name="a b")]), "tools[1].name: string should match"),
    (dict(tools=[EDIT, READ | dict(input_schema=nested(70))]), "tools[1].input_schema is nested"),
    (dict(tool_choice=dict(type="any")), "tool_choice is any, but there are no tools"),
    (dict(tool_choice=dict(type="tool")), "tool_choice.name: it must be given"),
    (dict(tool_choice=dict(type="tool", name="x")), "tool_choice names 'x', which is not in tools"),
    (dict(stop_sequences=["x"] * 65), "stop_sequences: "),
    (dict(stop=["x"]), "stop: this field is not supported; use stop_sequences"),
    (dict(n=2), "n: this API has no place for its result"),
    (dict(guided_regex="a"), "guided_regex: this field is not supported"),
    (dict(temperature=-1), "temperature must be"),
    (dict(messages=PREFILL, output_config=FORMAT), "a prefill (a last message of the role"),
    (dict(output_config=FORMAT, output_format=FORMAT["format"]), "output_format: give this or"),
    (dict(safeguards=[{}]), "safeguards: this field is not supported"),
    (dict(mcp_servers=[{}]), "mcp_servers: this field is not supported; Turnout runs no tools"),
    (
        dict(context_management=dict(edits=[dict(type="compact_20260112")])),
        "context_management.edits[0].type: 'compact_20260112' is not supported",
    ),
    (
        dict(messages=[HI, assistant(text("."), tool_use(a=nested(70))), HI], system="S"),
        "messages[1].content[1] is nested",
    ),
    (
        dict(messages=[HI] * (limits.MAX_MESSAGES + 1)),
        "messages: a request may have at most 4,096 messages",
    ),
    (
        dict(messages=[user(result([{}] * limits.MAX_PARTS))]),
        "messages: a request may have at most 16,384 content blocks",
    ),
    (dict(tools=[{}] * (limits.MAX_TOOLS + 1)), "tools: a request may have at most 512 tools"),
]


@pytest.mark.parametrize(("fields", "message"), REFUSALS, ids=[row[1][:50] for row in REFUSALS])
def test_a_refusal_names_the_field_that_was_sent(hermes, fields, message):
    assert hermes.refusal(**fields).startswith(message)


def test_a_refusal_of_the_prompt_names_the_block_and_not_the_chat_message(harmony):
    messages = [HI, assistant(tool_use("a"), tool_use("b")), user(result("1"), result("2", "c"))]
    refusal = harmony.refusal(messages=messages, system="S")
    assert refusal.startswith("messages[2].content[1].tool_use_id: this result answers none")


def test_any_image_that_fails_has_the_words_at_which_claude_code_drops_it(xml):
    png = base64.b64decode(image_block()["source"]["data"])
    for data, cause in [
        ("?", "messages[0]: the data is invalid base64"),
        (base64.b64encode(b"no image").decode(), "cannot use image 1: it is damaged"),
        (base64.b64encode(png[: len(png) // 2]).decode(), "cannot use image 1: "),
    ]:
        image = dict(type="image", source=dict(type="base64", data=data))
        refusal = xml.refusal(messages=[user(image)], system="S")
        assert refusal.startswith(f"Could not process image: {cause}")


def test_any_value_in_any_field_is_answered_or_refused(xml):
    turn = assistant(thinking("So."), text("."), tool_use(n=1))
    document = dict(type="document", title="T", source=dict(type="content", content=[text(".")]))
    addition = dict(type="tool_addition", tool=dict(type="tool_reference", name="Edit"))
    valid = dict(
        messages=[HI, system(addition), turn, user(result([document, image_block()]))],
        system=[text("S")],
        tools=[READ, EDIT],
        tool_choice=dict(type="auto"),
        thinking=dict(type="enabled", budget_tokens=5),
        context_management=dict(edits=[dict(type="clear_thinking_20251015", keep="all")]),
        stop_sequences=["x"],
        max_tokens=5,
    )

    def places(value):
        keys = range(len(value)) if isinstance(value, list) else value
        for key in keys:
            yield value, key
            if isinstance(value[key], list | dict):
                yield from places(value[key])

    rng = random.Random(0)
    for _ in range(100):
        fields = json.loads(json.dumps(valid))
        owner, key = rng.choice(list(places(fields)))
        owner[key] = rng.choice([None, True, -1, 1e300, 10**30, "", "é", [], [[]], {}, [{}]])
        response = xml.post(**fields)
        assert response["type"] == "message" or response["error"]["type"] != "api_error", fields
