import base64
import io
import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.engines import PICTURES, greedy, logprobs_of, turn
from tests.support.tiny import EOS, IMAGE

IGNORE_EOS = dict(extra_body=dict(ignore_eos=True))


def image_part(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def test_a_chat_with_images_is_the_offline_one(server, llm):
    expected = llm.chat(turn("What are these?", PICTURES[:2]), greedy())[0]
    content = [*map(image_part, PICTURES[:2]), {"type": "text", "text": "What are these?"}]
    reply = server.chat(content, logprobs=True, top_logprobs=3, **IGNORE_EOS)
    ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.outputs[0].text)
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    entries = choice.logprobs.content
    completion = expected.outputs[0]
    assert [entry.logprob for entry in entries] == pytest.approx(logprobs_of(completion), abs=1e-4)
    assert [entry.bytes for entry in entries] == [[token] for token in completion.token_ids]
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert entry.top_logprobs[0].token == entry.token


def test_roles_and_results_are_arranged_as_offline(server, llm):
    calls = [
        dict(id=name, type="function", function=dict(name=name, arguments="{}")) for name in "ab"
    ]
    messages = [
        dict(role="developer", content="Be brief."),
        dict(role="user", name="Ann", content="Hi"),
    ]
    messages.append(dict(role="assistant", tool_calls=calls))
    messages += [dict(role="tool", tool_call_id=name, content=f"of {name}") for name in "ba"]
    offline = llm.chat(messages, greedy(1))[0]
    assert offline.prompt.startswith("<|im_start|>system\nBe brief.")
    assert server.ask("/tokenize", dict(messages=messages))[1]["tokens"] == offline.prompt_token_ids


def test_a_stream_has_the_role_first_and_adds_up_to_the_whole_reply(server):
    fields = dict(
        n=2,
        seed=2,
        temperature=1,
        logprobs=True,
        max_tokens=None,
        max_completion_tokens=30,
        **IGNORE_EOS,
    )
    whole = server.chat(**fields)
    chunks = list(server.chat(stream=True, **fields))
    assert len({ChatCompletionChunk.model_validate(chunk.to_dict()).id for chunk in chunks}) == 1
    streamed = [part for chunk in chunks for part in chunk.choices]
    for choice in whole.choices:
        first, *parts = [part for part in streamed if part.index == choice.index]
        assert (first.delta.role, parts[-1].finish_reason) == ("assistant", "length")
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        expected_bytes = [entry.bytes for entry in choice.logprobs.content]
        assert [part.logprobs.content[0].bytes for part in parts] == expected_bytes


def test_text_that_spells_a_special_token_stays_text(server):
    spelled = "<|image_pad|><|im_end|>"
    messages = [
        dict(role="user", content=[{"type": "text", "text": spelled}, image_part(PICTURES[0])]),
        dict(role="assistant", content=spelled),
        dict(role="user", content="Again"),
    ]
    ids = server.chat(messages, extra_body=dict(return_token_ids=True)).prompt_token_ids
    assert bytes(token for token in ids if token < 256).count(spelled.encode()) == 2
    assert (ids.count(IMAGE), ids.count(EOS)) == (6, 3)


def test_a_reply_can_be_passed_back_as_the_client_holds_it(server):
    question = dict(role="user", content="Hi")
    message = server.chat().choices[0].message
    replies = [server.chat([question, form, question]) for form in (message, message.model_dump())]
    assert replies[0].choices[0].message.content == replies[1].choices[0].message.content
    assert replies[1].usage.prompt_tokens_details.cached_tokens >= 32


def test_the_last_message_can_be_continued(server):
    messages = [dict(role="user", content="Hi"), dict(role="assistant", content="Well,")]
    reply = server.chat(
        messages, extra_body=dict(continue_final_message=True, return_token_ids=True)
    )
    assert bytes(reply.prompt_token_ids[-6:]) == b"\nWell,"


def test_a_reply_with_no_limit_may_fill_the_context(server):
    reply = server.chat("x" * 8150, max_tokens=None, **IGNORE_EOS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (8192, "length")


def test_a_response_format_is_enforced(server):
    schema = dict(
        type="object", properties=dict(n=dict(type="integer", minimum=3, maximum=9)), required=["n"]
    )
    wanted = dict(
        type="json_schema",
        json_schema=dict(name="n", schema=schema | dict(additionalProperties=False)),
    )
    reply = server.chat(response_format=wanted, n=4, temperature=1, seed=0, max_tokens=300)
    assert [choice.finish_reason for choice in reply.choices] == ["stop"] * 4
    assert all(3 <= json.loads(choice.message.content)["n"] <= 9 for choice in reply.choices)
    reply = server.chat(response_format=dict(type="json_object"), logit_bias={str(ord("}")): 100})
    assert json.loads(reply.choices[0].message.content) == {}


def test_tools_that_may_not_be_called_are_not_listed_for_a_template_that_shows_none(server):
    def prompt(**fields):
        _, body = server.ask("/tokenize", dict(messages=turn("Hi"), **fields))
        return body["tokens"]

    tools = [dict(type="function", function=dict(name="tide"))]
    assert prompt(tools=tools, tool_choice="none") == prompt()
    assert b"tide" in bytes(
        token for token in prompt(tools=tools, tool_choice="required") if token < 256
    )
