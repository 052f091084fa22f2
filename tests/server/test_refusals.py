import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from turnout.server.openai import protocol

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
VALID = {
    CHAT: dict(messages=[dict(role="user", content="Hi")], max_tokens=2),
    COMPLETE: dict(prompt="a", max_tokens=2),
}
TOOL = dict(type="function", function=dict(name="f"))


def with_message(**message):
    return dict(messages=[dict(role="user") | message])


def with_schema(schema):
    return dict(response_format=dict(type="json_schema", json_schema=dict(name="x", schema=schema)))


def nested(depth):
    return dict(type="array", items=nested(depth - 1)) if depth else dict(type="integer")


def refusal(server, path, body, status=400):
    """Returns the error that a request gets, which must be in OpenAI's format."""
    actual_status, response = server.ask(path, body)
    assert actual_status == status, response
    assert list(response) == ["error"]
    assert list(response["error"]) == ["message", "type", "param", "code"]
    return response["error"]


BAD_IN_BOTH = [
    (dict(max_token=5), "max_token: this field is not supported; did you mean max_tokens?"),
    (dict(best_of=3), "best_of: this field is not supported, except as 1"),
    (dict(cache_salt=""), "cache_salt"),
    (dict(structured_outputs=dict(json='{"const": ' + "9" * 5000 + "}")), "not valid JSON"),
    (dict(guided_json={}), "guided_json: this field is not supported; use structured_outputs.json"),
    (dict(use_beam_search=True), "use_beam_search: this field is not supported, except as false"),
    (dict(watermarking=True), "watermarking"),
    (dict(repetition_detection=dict(max_pattern_size=2)), "repetition_detection"),
    (dict(kv_transfer_params=dict(do_remote_decode=True)), "kv_transfer_params"),
    (dict(vllm_xargs=dict(a=1)), "vllm_xargs"),
    (dict(structured_outputs=dict(structural_tag="{}")), "structured_outputs.structural_tag"),
    (dict(structured_outputs=dict(json={}, disable_any_whitespace=True)), "disable_any_whitespace"),
    (dict.fromkeys(map(str, range(1024)), 1), "at most 1,024 fields"),
    (dict(temperature="0.5"), "temperature"),
    (dict(temperature=-1), "temperature"),
    (dict(top_p=-0.1), "top_p"),
    (dict(n=129), "n: input should be less than or equal to 128"),
    (dict(n=True), "n:"),
    (dict(seed=2**70), "seed"),
    (dict(max_tokens=-1), "max_tokens"),
    (dict(min_tokens=3), "min_tokens"),
    (dict(max_tokens=2.5), "max_tokens: input should be a valid integer"),
    (dict(stop=["a"] * 65), "at most 64"),
    (dict(stop=["a", 1]), "stop[1]"),
    (dict(logit_bias={"x": 1, "y": 1}), "logit_bias must be token ids, not 'x' or 'y'"),
    (dict(logit_bias={"999": 1}), "logit_bias has the token id 999"),
    (dict(logit_bias={"9": "1"}), "logit_bias"),
    (dict(prompt_logprobs=21), "max_logprobs of 20"),
    (dict(prompt_logprobs=1, stream=True), "prompt_logprobs"),
    (dict(stream_options=dict(include_usage=True)), "stream_options needs stream"),
    (dict(stream=True, stream_options=dict(include_usage=1)), "stream_options.include_usage"),
    (dict(truncate_prompt_tokens=0), "truncate_prompt_tokens"),
    (dict(response_format=dict(type="xml")), "response_format.type"),
    (dict(response_format=dict(type="json_schema")), "json_schema"),
    (dict(response_format=dict(type="json_object", schema={})), "response_format.schema"),
    (with_schema(nested(80)), "nested more than 64"),
    (with_schema(dict(type="array", uniqueItems=True)) | dict(stream=True), "uniqueItems"),
    (with_schema({}) | dict(structured_outputs=dict(regex="a")), "not both"),
    (dict(structured_outputs=dict(regex="(")), "regex"),
    (dict(structured_outputs=dict(regex="a\\")), "backslash"),
    (dict(min_tokens=1, stop_token_ids=list(range(288))), "every token is a stop token"),
]
BAD_IN_COMPLETIONS = [
    (dict(prompt=None), "prompt: field required"),
    (dict(prompt=""), "empty"),
    (dict(prompt=[]), "empty"),
    (dict(prompt=["a", ""]), "prompt[1]: the prompt is empty"),
    (dict(prompt=[1, "a"]), "token id"),
    (dict(prompt=[288]), "from 0 to 287"),
    (
        dict(prompt={"prompt": "<|image_pad|>", "multi_modal_data": {"image": "photo.png"}}),
        "string or a list",
    ),
    (dict(prompt=["a", {"prompt": "b"}]), "string or a list"),
    (dict(prompt=["a"] * 151, n=2), "300 completions"),
    (dict(logprobs=21), "logprobs is 21"),
    (dict(suffix="end"), "suffix"),
    (dict(prompt_embeds="AAAA"), "prompt_embeds"),
    (dict(prompt="a" * 2000, n=128, echo=True, logprobs=20), "5,376,000 log-probabilities"),
    (dict(prompt=["a"] * 200, allowed_token_ids=[1] * 6000), "allowed_token_ids"),
]
BAD_IN_CHATS = [
    (dict(messages=[]), "messages"),
    (with_message(role="function", name="f", content="a"), "messages[0].role"),
    (with_message(role="User", content="a"), "role"),
    (with_message(role="user\nHi", content="a"), "messages[0].role"),
    (with_message(), "no content"),
    (with_message(content=5), "messages[0].content"),
    (with_message(content="a", images=["AAAA"]), "messages[0].images"),
    (with_message(role="assistant", function_call=dict(name="f")), "messages[0].function_call"),
    (with_message(role="assistant", audio=dict(id="a")), "messages[0].audio"),
    (with_message(content=[dict(type="text", text="a", image="b")]), "content[0].image"),
    (with_message(content=[dict(image_url="data:,", max_pixels=9)]), "content[0].max_pixels"),
    (with_message(content=[dict(video_url=dict(url="data:,", fps=1))]), "video_url.fps"),
    (with_message(content=[{}]), "messages[0].content[0].type"),
    (with_message(content=[dict(type="file")]), "messages[0].content[0].type"),
    (with_message(content=[dict(type="text")]), "messages[0].content[0].text"),
    (with_message(content=[dict(type="text", text="a", image_url="b")]), "content[0].image_url"),
    (
        with_message(content=[dict(type="image_url", image_url=dict(url="data:,", detail="no"))]),
        "image_url.detail",
    ),
    (
        with_message(content=[dict(type="image_url", image_url="data:image/png;base64,AAAA")]),
        "image 1",
    ),
    (
        with_message(content=[dict(type="image_url", image_url="data:,")] * 4),
        "limit_mm_per_prompt allows 3",
    ),
    (dict(top_logprobs=2), "top_logprobs needs logprobs"),
    (dict(logprobs=True, top_logprobs=21), "top_logprobs is 21"),
    (dict(chat_template="{{ 1 }}"), "chat_template"),
    (dict(chat_template_kwargs=dict(tools=[])), "chat_template_kwargs"),
    (dict(chat_template_kwargs=dict(chat_template="{{ 1 }}")), "not a template's variable"),
    (dict(chat_template_kwargs=dict(max_length=4)), "max_length is not a template's variable"),
    (dict(documents=[dict(text="a")]), "does not show documents"),
    (dict(media_io_kwargs=dict(video=dict(fps=1))), "media_io_kwargs"),
    (dict(chat_template_kwargs=dict(enable_thinking="false")), "true or false"),
    (
        with_message(content="a", reasoning="b"),
        "messages[0].reasoning: only a message of the role assistant",
    ),
    (dict(mm_processor_kwargs=dict(size=1)), "mm_processor_kwargs"),
    (dict(reasoning_effort="most"), "reasoning_effort 'most'"),
    (dict(tools=[TOOL]), "does not show tools"),
    (dict(tools=[TOOL, TOOL], tool_choice="none"), "two tools are named f"),
    (dict(tools=[dict(type="function", function=dict(name="a b"))]), "tools[0].function.name"),
    (
        dict(tools=[dict(function=dict(name="f", parameters=nested(80)))]),
        "tools[0].function.parameters is nested",
    ),
    (dict(tool_choice="required"), "no tools"),
    (dict(tool_choice="always"), "tool_choice"),
    (
        dict(tools=[TOOL], tool_choice=dict(type="function", function=dict(name="g"))),
        "'g', which is not in tools",
    ),
    (dict(tool_choice=dict(type="allowed_tools")), "tool_choice.allowed_tools"),
    (dict(tools=[dict(type="custom", custom=dict(name="f"))]), "tools[0].type"),
    (dict(tools=[dict(function=dict(name="f", input_schema={}))]), "use parameters"),
    (
        dict(continue_final_message=True, response_format=dict(type="json_object")),
        "continue_final_message",
    ),
]
CASES = [
    *((CHAT, fields, message) for fields, message in BAD_IN_BOTH + BAD_IN_CHATS),
    *((COMPLETE, fields, message) for fields, message in BAD_IN_BOTH + BAD_IN_COMPLETIONS),
]
CASE_IDS = [f"{path.split('/')[2]}-{message}" for path, _, message in CASES]


@pytest.mark.parametrize(("path", "fields", "message"), CASES, ids=CASE_IDS)
def test_a_bad_field_is_refused_by_name(server, path, fields, message):
    error = refusal(server, path, VALID[path] | fields)
    assert message in error["message"]
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b"[" * 9999,
        b'{"top_p": NaN}',
    ],
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    for path in (CHAT, COMPLETE, "/tokenize", "/detokenize"):
        assert "the body" in refusal(server, path, body)["message"]


def test_a_grammar_that_takes_too_long_is_refused_and_the_next_one_works(server):
    error = refusal(server, COMPLETE, dict(prompt="a", structured_outputs=dict(regex="a?" * 40000)))
    assert "takes over 2 s" in error["message"]
    reply = server.complete(extra_body=dict(structured_outputs=dict(regex="ok")))
    assert reply.choices[0].text == "ok"


def test_a_grammar_with_a_dead_end_fails_its_request_alone(server):
    grammar = 'start: "a" loop\nloop: loop "b"'
    error = refusal(
        server, COMPLETE, dict(prompt="a", structured_outputs=dict(grammar=grammar)), 422
    )
    assert "dead end" in error["message"]


def test_a_body_may_start_with_a_byte_order_mark(server):
    assert server.ask(COMPLETE, json.dumps(VALID[COMPLETE]).encode("utf-8-sig"))[0] == 200


def test_wrong_routes_and_tokens_have_openais_shape_too(server):
    assert "/v1/embeddings" in refusal(server, "/v1/embeddings", {}, 404)["message"]
    assert "method not allowed" in refusal(server, CHAT, None, 405)["message"]
    assert "from 0 to 287" in refusal(server, "/detokenize", dict(tokens=[1, 288]))["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_does_not_fit_is_refused_with_the_counts_before_any_stream(server, stream):
    for length, max_tokens, counts in [
        (8192, None, "8192 of prompt"),
        (8193, 0, "8193 tokens"),
        (8190, 3, "needs 8193"),
    ]:
        error = refusal(
            server, COMPLETE, dict(prompt=[65] * length, max_tokens=max_tokens, stream=stream)
        )
        assert counts in error["message"]
        assert "8192" in error["message"]
        assert error["code"] == "context_length_exceeded"


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_comes(server):
    head = server.post_head(COMPLETE)
    chunked = b"Transfer-Encoding: chunked\r\n\r\n" + (b"10000\r\n" + b" " * 0x10000 + b"\r\n") * 17
    for rest in (b"Content-Length: 1048577\r\n\r\n", chunked):
        with server.connect() as connection:
            connection.sendall(head + rest)
            assert connection.recv(12) == b"HTTP/1.1 413"


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.integers()
    | st.floats(-3, 3)
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "json", "function", "role", "content", "7", "max_pixels"]),
            inner,
        )
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("path", "body_type"),
    [(CHAT, protocol.ChatCompletionRequest), (COMPLETE, protocol.CompletionRequest)],
)
@settings(
    max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_no_value_of_any_field_is_a_server_error(server, path, body_type, data):
    names = st.sampled_from(sorted(body_type.model_fields.keys() - {"max_tokens", "n"}))
    fields = data.draw(st.dictionaries(names, VALUES, min_size=1, max_size=2))
    assert server.ask(path, VALID[path] | fields)[0] in (200, 400, 404)
