"""What holds for every route that generates: one reply, the key, the limits and the caches."""

import pytest
from PIL import Image

from tests.support.servers import eventually
from turnout.bench.serving.datasets import jpeg_url
from turnout.prompts.limits import MAX_MESSAGES, MAX_TOOLS

COMPLETE = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
ROUTES = [COMPLETE, CHAT, RESPONSES, MESSAGES]
COUNTING_ROUTES = [f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens"]
SYSTEM = "Answer in the language of Zürich."


def body_for(path, text="Hi", max_tokens=1, num_messages=1):
    """Returns the smallest request that a route takes."""
    messages = [dict(role="user", content=text)] * num_messages
    if path == COMPLETE:
        return dict(prompt=text, max_tokens=max_tokens)
    if path.startswith(RESPONSES):
        return dict(input=messages, max_output_tokens=max_tokens)
    return dict(messages=messages, max_tokens=max_tokens)


def num_cached_tokens(path, reply):
    usage = reply["usage"]
    if path == MESSAGES:
        return usage["cache_read_input_tokens"]
    details = "input_tokens_details" if path == RESPONSES else "prompt_tokens_details"
    return usage[details]["cached_tokens"]


def assert_refused(path, response, status, words):
    """Asserts the status, and an error in the shape of the route's API."""
    actual_status, reply = response
    assert actual_status == status
    assert words in reply["error"]["message"]
    if path.startswith(MESSAGES):
        assert reply["type"] == "error"
        assert set(reply["error"]) == {"type", "message"}
    else:
        assert set(reply["error"]) == {"type", "message", "param", "code"}


def chat_reply(server, turns, stream):
    messages = [dict(role="system", content=SYSTEM), *turns]
    if not stream:
        reply = server.chat(messages, max_tokens=24)
        return reply.choices[0].message.content, reply.usage.prompt_tokens
    options = dict(stream=True, stream_options=dict(include_usage=True))
    *chunks, last = server.chat(messages, max_tokens=24, **options)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, last.usage.prompt_tokens


def responses_reply(server, turns, stream):
    fields = dict(
        model=server.model, instructions=SYSTEM, input=turns, max_output_tokens=24, temperature=0
    )
    if not stream:
        response = server.client.responses.create(**fields)
        return response.output_text, response.usage.input_tokens
    events = list(server.client.responses.create(**fields, stream=True))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    return text, events[-1].response.usage.input_tokens


def messages_reply(server, turns, stream):
    fields = dict(model=server.model, system=SYSTEM, messages=turns, max_tokens=24)
    fields["extra_body"] = dict(temperature=0)
    if stream:
        with server.anthropic.messages.stream(**fields) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**fields)
    usage = message.usage
    num_cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    text = "".join(block.text for block in message.content if block.type == "text")
    return text, usage.input_tokens + num_cached


@pytest.mark.parametrize("stream", [False, True])
def test_the_three_apis_give_the_same_text_for_the_same_conversation(server, stream):
    url = jpeg_url(Image.radial_gradient("L").resize((96, 64)).convert("RGB"))
    source = dict(type="base64", media_type="image/jpeg", data=url.partition(",")[2])

    def turns(text_type, image_part):
        question = [image_part, dict(type=text_type, text="And 東京 in this picture?")]
        return [
            dict(role="user", content="Where is Bern?"),
            dict(role="assistant", content="On the Aare."),
            dict(role="user", content=question),
        ]

    chat_turns = turns("text", dict(type="image_url", image_url=dict(url=url)))
    response_turns = turns("input_text", dict(type="input_image", image_url=url))
    message_turns = turns("text", dict(type="image", source=source))
    expected = chat_reply(server, chat_turns, stream)
    assert len(expected[0]) > 10
    assert responses_reply(server, response_turns, stream) == expected
    assert messages_reply(server, message_turns, stream) == expected


@pytest.mark.parametrize("path", ROUTES + COUNTING_ROUTES)
def test_a_route_needs_the_key_in_either_header(server, path):
    body = body_for(path)
    for headers in ({}, {"X-Api-Key": "wrong"}, {"Authorization": "Bearer wrong"}):
        assert_refused(path, server.ask(path, body, headers), 401, "API key")
    right = {"X-Api-Key": server.key}
    for headers in (server.headers, right, right | {"Authorization": "Bearer another"}):
        assert server.ask(path, body, headers)[0] == 200


@pytest.mark.parametrize("path", ROUTES + COUNTING_ROUTES)
def test_a_route_refuses_a_foreign_page_a_large_body_and_broken_json(server, path):
    foreign = server.headers | {"Origin": "http://elsewhere.example"}
    assert_refused(path, server.ask(path, body_for(path), foreign), 403, "--allowed-origins")
    too_large = server.headers | {"Content-Length": str(2 << 20)}
    assert_refused(path, server.ask(path, b"", too_large), 413, "--max-body-bytes")
    assert_refused(path, server.ask(path, b'{"model": '), 400, "not valid JSON")
    assert_refused(path, server.ask(path, body_for(path) | dict(model="x")), 404, "not served")


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, *COUNTING_ROUTES])
def test_a_conversation_has_the_same_limits_on_every_route(server, path):
    long_history = body_for(path, num_messages=5 * MAX_MESSAGES)
    assert_refused(path, server.ask(path, long_history), 400, "at most")
    tools = [dict(type="function", name=f"f{index}") for index in range(MAX_TOOLS + 1)]
    assert_refused(path, server.ask(path, body_for(path) | dict(tools=tools)), 400, f"{MAX_TOOLS}")


@pytest.mark.parametrize("path", ROUTES)
def test_a_prompt_that_does_not_fit_is_refused(server, path):
    assert_refused(path, server.ask(path, body_for(path, "x" * 9000)), 400, "tokens")


@pytest.mark.parametrize("path", ROUTES)
def test_a_prefix_is_cached_for_one_key_and_one_salt(server, path):
    secret = f"{path}: the combination of the safe is 31, 41 and 59. " * 2

    def cached_tokens(key, **salt):
        status, reply = server.ask(path, body_for(path, secret) | salt, {"X-Api-Key": key})
        assert status == 200
        return num_cached_tokens(path, reply)

    first_key, second_key = server.keys
    cached_tokens(first_key)
    assert cached_tokens(second_key) == 0
    assert cached_tokens(first_key, cache_salt="team") == 0
    assert cached_tokens(second_key, cache_salt="team") == 0
    assert cached_tokens(first_key, cache_salt="team") >= 80
    assert cached_tokens(first_key) >= 80


def test_a_full_queue_refuses_every_route(server):
    endless = dict(prompt=["Hi"] * 3, n=100, max_tokens=8000, ignore_eos=True)
    with server.open(endless):
        eventually(lambda: sum(server.load()) == 300)
        for path in ROUTES:
            assert_refused(path, server.ask(path, body_for(path)), 429, "--max-num-queued-reqs")
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_client_that_leaves_frees_its_blocks(server, path, stream):
    num_aborted = server.metrics().get("request_success_total[abort]", 0)
    endless = body_for(path, max_tokens=8000) | dict(ignore_eos=True, stream=stream)
    with server.open(endless, path=path):
        eventually(lambda: server.metrics()["kv_cache_usage_perc"])
    server.wait_until_idle()
    assert server.metrics()["request_success_total[abort]"] == num_aborted + 1
