"""The rule for a request's fields, and the forms in which clients write them."""

import base64
import logging
from dataclasses import replace

import pytest
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from PIL import Image

from tests.server.test_media import png
from tests.server.test_refusals import CHAT, COMPLETE, VALID, refusal
from tests.support.scripted_engine import served_model
from turnout.prompts.errors import FieldError
from turnout.server.errors import ApiError
from turnout.server.openai.chat import translate_chat
from turnout.server.openai.conversation import chat_prompt
from turnout.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from turnout.server.unknown_fields import MAX_LOGGED_NAMES, IgnoredFieldLog

BODY_TYPES = {CHAT: ChatCompletionRequest, COMPLETE: CompletionRequest}
# The fields of OpenAI's that change no reply, or that a model without OpenAI's training ignores.
LABELS = dict(
    metadata=dict(run="1"),
    prediction=dict(type="content", content="Hello"),
    prompt_cache_key="a",
    prompt_cache_options=dict(mode="implicit"),
    prompt_cache_retention="24h",
    safety_identifier="b",
    service_tier="priority",
    store=True,
    user="c",
    verbosity="low",
)
# What gateways, chat front ends and the clients of other servers add to a body.
FOREIGN_KEYS = """
    add_bos_token api_base cache_prompt do_sample dry_multiplier enable_thinking extra_body
    guided_decoding_backend keep_alive max_new_tokens max_output_tokens max_temperature
    min_length mirostat mode models n_predict n_probs num_ctx options promptCacheKey provider
    reasoning reasoningEffort reasoning_format repeat_penalty repetition_penalty_range rep_pen
    return_token_offsets route session_id speed stop_sequences stopping_strings stream_interval
    temperature_last think thinking thinking_budget timeout top_a top_n_sigma transforms
    truncation_length typical_p usage
"""


def answer(server, path=CHAT, **fields):
    """Returns the prompt's and the reply's tokens, for a request that must succeed."""
    defaults = dict(temperature=0, max_tokens=6, ignore_eos=True, return_token_ids=True)
    status, body = server.ask(path, VALID[path] | defaults | fields)
    assert status == 200, body
    (choice,) = body["choices"]
    return body.get("prompt_token_ids") or choice["prompt_token_ids"], choice["token_ids"]


def count_tokens(server, content, **fields):
    status, body = server.ask(
        "/tokenize", dict(messages=[dict(role="user", content=content)], **fields)
    )
    assert status == 200, body
    return body["count"]


def image_part(side, **fields):
    data = base64.b64encode(png(Image.new("RGB", (side, side)))).decode()
    return dict(type="image_url", image_url=dict(url=f"data:image/png;base64,{data}", **fields))


@pytest.mark.parametrize(
    ("path", "openai_type"),
    [
        (CHAT, chat_params.CompletionCreateParamsBase),
        (COMPLETE, completion_params.CompletionCreateParamsBase),
    ],
)
def test_each_field_of_openais_is_honoured_or_refused_or_only_a_label(server, path, openai_type):
    names = openai_type.__annotations__.keys()
    refused = names - BODY_TYPES[path].model_fields.keys() - LABELS.keys()
    assert refused
    for name in refused:
        assert refusal(server, path, VALID[path] | {name: "something"})["param"] == name
    assert server.ask(path, dict.fromkeys(names) | VALID[path])[0] == 200
    assert answer(server, path, **LABELS) == answer(server, path)


@pytest.mark.parametrize("path", BODY_TYPES)
def test_the_keys_of_other_servers_change_nothing(server, path):
    assert answer(server, path, **dict.fromkeys(FOREIGN_KEYS.split(), 1)) == answer(server, path)


@pytest.mark.parametrize(
    ("key", "field"),
    [
        ("max_token", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("max-completion-tokens", "max_completion_tokens"),
        ("max_toekns", "max_tokens"),
        ("temprature", "temperature"),
        ("presense_penalty", "presence_penalty"),
        ("topp", "top_p"),
        ("stops", "stop"),
        ("tool", "tools"),
        ("N", "n"),
        ("structured_output", "structured_outputs"),
    ],
)
def test_a_near_miss_is_refused_at_the_top_level_only(key, field):
    with pytest.raises(ApiError, match=rf"^{key}: .*; did you mean {field}\?$"):
        ChatCompletionRequest.from_json(VALID[CHAT] | {key: 1})
    message = {"role": "user", "content": "Hi", "names": "a", key: 1}
    assert ChatCompletionRequest.from_json(dict(messages=[message])).messages[0].name is None


def test_a_client_s_bookkeeping_does_not_reach_the_prompt(server):
    def conversation(**extra):
        call = dict(id="1", function=dict(name="f", arguments="{}", **extra), **extra)
        return [
            dict(role="user", content=[dict(type="text", text="Hi", **extra)], **extra),
            dict(role="assistant", content="So.", tool_calls=[call], **extra),
            dict(role="tool", tool_call_id="1", content="Done", **extra),
        ]

    extra = dict(
        provider_specific_fields=dict(refusal=None),
        cache_control=dict(type="ephemeral"),
        annotations=[dict(type="url_citation")],
        index=0,
        status="completed",
    )
    assert answer(server, messages=conversation(**extra)) == answer(server, messages=conversation())


def test_an_ignored_key_is_logged_once_without_its_value(server):
    variables = dict(unread_variable="a secret")
    for _ in range(2):
        answer(server, chat_template_kwargs=variables, **{"odd\nERROR: key": "a secret"})
    assert server.log.count(r"'odd\nERROR: key'") == server.log.count("'unread_variable'") == 1
    assert "a secret" not in server.log
    assert "\nERROR: key" not in server.log


def test_the_log_of_ignored_keys_is_bounded(caplog):
    log = IgnoredFieldLog()
    with caplog.at_level(logging.WARNING):
        for number in range(3 * MAX_LOGGED_NAMES):
            log.add(f"{number}{'k' * 1000}", "a request")
    assert len(caplog.messages) == MAX_LOGGED_NAMES + 1
    assert "no more will be" in caplog.messages[-1]
    assert max(map(len, caplog.messages)) < 200


@pytest.mark.parametrize("path", BODY_TYPES)
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (dict(top_p=0, temperature=2), dict(temperature=0)),
        (
            dict(max_tokens=3.0, n=1.0, top_k=2.0, seed=5.0, temperature=1, stop_token_ids=[7.0]),
            dict(max_tokens=3, top_k=2, seed=5, temperature=1, stop_token_ids=[7]),
        ),
        (dict(stop=""), {}),
        (dict(stop=["", "never"]), {}),
        (dict(logit_bias={"70": 1000, "71": -1e9}), dict(allowed_token_ids=[70])),
        (dict(max_tokens=2, max_completion_tokens=4), dict(max_tokens=4)),
    ],
)
def test_a_loosely_written_value_has_its_evident_meaning(server, path, written, meant):
    assert answer(server, path, **written) == answer(server, path, **meant)


def test_a_message_may_be_written_in_vllm_s_other_forms(server):
    def conversation(part, arguments, result):
        call = dict(function=dict(name="f", arguments=arguments))
        return [
            dict(role="user", content=[part]),
            dict(role="assistant", content=None, tool_calls=[call]),
            dict(role="tool", content=result),
        ]

    expected = answer(server, messages=conversation(dict(type="text", text="Hi"), '{"a": 1}', ""))
    for part in ("Hi", dict(text="Hi"), dict(type="input_text", text="Hi")):
        assert answer(server, messages=conversation(part, dict(a=1), None)) == expected


def test_any_other_role_is_taken_if_the_template_shows_it(tiny):
    request = ChatCompletionRequest.from_json(dict(messages=[dict(role="critic", content="Hi")]))

    def prompt(condition):
        template = "{% for m in messages if " + condition + " %}{{ m.role }}: {{ m.content }}"
        model = served_model(tiny("qwen3"), chat_template=template + "{% endfor %}")
        return chat_prompt(model, model.prompts, request, downloads={}).text

    assert prompt("true") == "critic: Hi"
    with pytest.raises(FieldError, match=r"messages\[0\].role"):
        prompt("m.role == 'user'")


def test_size_gives_the_pixel_bounds(server):
    def count(**options):
        return count_tokens(server, [image_part(256)], mm_processor_kwargs=options)

    size = dict(shortest_edge=4096, longest_edge=6144)
    assert count(size=size) == count(min_pixels=4096, max_pixels=6144) < count()
    assert count(size=size, max_pixels=16384) == count(max_pixels=16384) > count(size=size)


def test_low_detail_scales_an_image_down(tiny):
    model = served_model(tiny("qwen3_vl"))
    media = model.prompts.media
    vision = replace(media.vision, max_pixels=1024 * 1024)
    builder = replace(model.prompts, media=replace(media, vision=vision))

    def side(detail):
        messages = [dict(role="user", content=[image_part(1024, detail=detail)])]
        request = ChatCompletionRequest.from_json(dict(messages=messages))
        (placeholder,) = chat_prompt(model, builder, request, downloads={}).placeholders
        return placeholder.item.data.shape[1]

    assert [side(detail) for detail in ("low", "auto", "high", "original")] == [512, *[1024] * 3]


def test_no_effort_is_no_budget_for_a_model_that_always_thinks(tiny):
    model = served_model(tiny("qwen3"), chat_template="{{ messages[0].content }}<think>\n")

    def budget(**fields):
        request = ChatCompletionRequest.from_json(VALID[CHAT] | fields)
        (translated,) = translate_chat(model, request, downloads={})
        return translated.params.thinking_token_budget

    assert budget(reasoning_effort="none") == 0
    assert budget(reasoning_effort="none", thinking_token_budget=1) == 1
    assert budget(reasoning_effort="low") is None


def test_a_model_that_cannot_reason_takes_any_effort(server):
    expected = answer(server)
    for effort in ("none", "medium", "max"):
        assert answer(server, reasoning_effort=effort) == expected


def test_vllm_s_keys_of_a_whole_response_are_null_unless_they_were_asked_for(server):
    (choice,) = server.complete().choices
    assert (choice.prompt_logprobs, choice.prompt_token_ids, choice.token_ids) == (None,) * 3
    reply = server.chat()
    assert (reply.prompt_logprobs, reply.prompt_token_ids) == (None, None)
    assert reply.choices[0].token_ids is None


def test_continuous_usage_starts_at_zero_and_needs_include_usage(server):
    options = dict(continuous_usage_stats=True)
    for create in (server.chat, server.complete):
        assert {chunk.usage for chunk in create(stream=True, stream_options=options)} == {None}
    role, second, *_ = server.chat(stream=True, stream_options=options | dict(include_usage=True))
    assert (role.choices[0].delta.role, role.usage.completion_tokens) == ("assistant", 0)
    assert second.usage.completion_tokens > 0


def test_with_token_ids_an_echoed_prompt_stays_out_of_the_text(server):
    extra_body = dict(return_token_ids=True, return_tokens_as_token_ids=True)
    fields = dict(echo=True, logprobs=0, extra_body=extra_body)
    (choice,) = server.complete(**fields).choices
    assert choice.text == server.complete().choices[0].text
    assert choice.logprobs.tokens == [f"token_id:{token_id}" for token_id in choice.token_ids]
    assert len(choice.prompt_logprobs) == len(choice.prompt_token_ids)
    streamed = [chunk.choices[0] for chunk in server.complete(stream=True, **fields)]
    assert "".join(part.text for part in streamed) == choice.text
    assert [token for part in streamed for token in part.logprobs.tokens] == choice.logprobs.tokens


def test_the_chosen_token_is_first_among_its_top_logprobs(server):
    logprobs = server.complete("Quite so", echo=True, logprobs=2).choices[0].logprobs
    assert [next(iter(top)) for top in logprobs.top_logprobs[1:]] == logprobs.tokens[1:]


def test_a_chat_can_echo_the_message_that_it_continues(server):
    messages = [dict(role="user", content="Hi"), dict(role="assistant", content="Well, ")]
    plain = dict(continue_final_message=True)
    echoed = plain | dict(echo=True)
    expected = "Well, " + server.chat(messages, extra_body=plain).choices[0].message.content
    assert server.chat(messages, extra_body=echoed).choices[0].message.content == expected
    chunks = server.chat(messages, extra_body=echoed, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_a_chat_can_return_its_prompt_as_text(server):
    reply = server.chat(extra_body=dict(return_prompt_text=True, return_token_ids=True))
    _, decoded = server.ask("/detokenize", dict(tokens=reply.prompt_token_ids))
    assert reply.prompt_text == decoded["prompt"]


def test_tokenizer_info_is_served_only_on_request(server, qwen, llm):
    _, info = server.ask("/tokenizer_info")
    tokenizer = llm.get_tokenizer()
    assert (info["eos_token"], info["chat_template"]) == (
        tokenizer.eos_token,
        tokenizer.chat_template,
    )
    assert server.ask("/tokenizer_info", headers={})[0] == 401
    assert qwen.ask("/tokenizer_info")[0] == 404
