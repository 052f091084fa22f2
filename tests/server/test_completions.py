import pytest
from openai.types import Completion

from tests.support.engines import TEXTS, greedy, logprobs_of, prompt_logprobs_of
from turnout import SamplingParams

IGNORE_EOS = dict(extra_body=dict(ignore_eos=True))


def joined(chunks, index=0):
    return "".join(
        choice.text for chunk in chunks for choice in chunk.choices if choice.index == index
    )


def test_a_completion_is_the_offline_one(server, llm):
    expected = llm.generate(TEXTS[0], greedy())[0]
    status, body = server.ask(
        "/v1/completions", dict(prompt=TEXTS[0], temperature=0, max_tokens=12, ignore_eos=True)
    )
    reply = Completion.model_validate(body)
    assert (status, reply.model, reply.object) == (200, server.model, "text_completion")
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (expected.outputs[0].text, "length")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (20, 12, 32)


@pytest.mark.parametrize("as_ids", [False, True])
def test_batched_prompts_number_their_choices_prompt_by_prompt(server, llm, as_ids):
    prompts = [llm.get_tokenizer().encode(text) for text in TEXTS] if as_ids else TEXTS
    expected = llm.generate(TEXTS, SamplingParams(n=2, seed=3, max_tokens=6, ignore_eos=True))
    reply = server.complete(prompts, n=2, seed=3, temperature=1, max_tokens=6, **IGNORE_EOS)
    assert [choice.index for choice in reply.choices] == list(range(8))
    texts = [completion.text for output in expected for completion in output.outputs]
    assert [choice.text for choice in reply.choices] == texts
    assert reply.usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in expected)
    assert reply.usage.completion_tokens == 48


@pytest.mark.parametrize(
    "field",
    [
        dict(top_p=0.3),
        dict(top_k=2),
        dict(min_p=0.6),
        dict(presence_penalty=-2),
        dict(frequency_penalty=-2),
        dict(repetition_penalty=0.3),
        dict(logit_bias={65: 9}),
        dict(allowed_token_ids=[65, 66]),
        dict(stop_token_ids=list(range(128)), min_tokens=3),
        dict(stop=[chr(code) for code in range(60, 124)], include_stop_str_in_output=True),
        dict(logit_bias={257: 100}, skip_special_tokens=False),
    ],
    ids=lambda field: next(iter(field)),
)
def test_each_sampling_field_acts_as_it_does_offline(server, llm, field):
    plain = dict(seed=5, max_tokens=24, ignore_eos=True)
    expected = llm.generate("Hi", SamplingParams(**plain, **field))[0].outputs[0]
    without_field = llm.generate("Hi", SamplingParams(**plain))[0].outputs[0]
    request = dict(prompt="Hi", return_token_ids=True, **plain, **field)
    _, body = server.ask("/v1/completions", request)
    (choice,) = body["choices"]
    assert choice["token_ids"] == expected.token_ids != without_field.token_ids
    for name in ("text", "finish_reason", "stop_reason"):
        assert choice[name] == getattr(expected, name)


@pytest.mark.parametrize(
    "text",
    ["héllo", "東京タワー", "नमस्ते दुनिया", "مرحبا", "👩‍👩‍👧 🇨🇭", "a\u2028b\x85c\r\nd\n\ndata: e"],
)
def test_streamed_text_equals_unstreamed_text_in_any_script(server, text):
    """The model writes it a byte at a time."""
    fields = dict(max_tokens=64, extra_body=dict(structured_outputs=dict(choice=[text])))
    assert server.complete(**fields).choices[0].text == text
    assert joined(server.complete(stream=True, **fields)) == text
    chunks = server.chat(stream=True, **fields)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


def test_streams_of_arbitrary_bytes_equal_the_whole_replies(server):
    fields = dict(
        prompt=TEXTS[:2],
        n=3,
        seed=1,
        temperature=2,
        max_tokens=40,
        stop=["a", "zz"],
        echo=True,
        logprobs=2,
    )
    whole = server.complete(**fields)
    chunks = list(server.complete(stream=True, **fields))
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert joined(chunks, choice.index) == choice.text
        finish_reasons = [part.finish_reason for part in parts]
        assert finish_reasons == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            streamed = [item for part in parts for item in getattr(part.logprobs, name)]
            assert streamed == getattr(choice.logprobs, name)


@pytest.mark.parametrize(
    ("written", "max_tokens", "text", "reason"),
    [("aENDb", 9, "a", "stop"), ("aENDb", 3, "aEN", "length")],
)
def test_a_stop_string_is_held_back_and_what_is_held_is_not_lost(
    server, written, max_tokens, text, reason
):
    fields = dict(
        stop="END",
        max_tokens=max_tokens,
        extra_body=dict(structured_outputs=dict(choice=[written])),
    )
    chunks = list(server.complete(stream=True, **fields))
    (whole,) = server.complete(**fields).choices
    assert (joined(chunks), chunks[-1].choices[0].finish_reason) == (text, reason)
    assert (whole.text, whole.finish_reason) == (text, reason)


def test_a_stop_string_ends_the_work_too(server):
    reply = server.complete(stop="A", max_tokens=8000, logit_bias={"65": 100})
    assert reply.usage.completion_tokens == 1
    server.wait_until_idle()


def test_usage_comes_last_or_with_every_chunk(server):
    options = dict(include_usage=True)
    *chunks, last = server.complete(stream=True, stream_options=options, **IGNORE_EOS)
    assert {chunk.usage for chunk in chunks} == {None}
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 2, 12)
    options["continuous_usage_stats"] = True
    chunks = server.complete(stream=True, stream_options=options, logit_bias={"65": 100})
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(1, 13), 12]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_whole_prompt_also_when_it_is_cached(server, llm, max_tokens):
    prompt = list(range(70, 103))
    expected = llm.generate([prompt], greedy(max_tokens, prompt_logprobs=1))[0]
    expected_logprobs = prompt_logprobs_of(expected) + logprobs_of(expected.outputs[0])
    server.complete(prompt)
    for _ in range(2):
        reply = server.complete(
            prompt, echo=True, logprobs=1, max_tokens=max_tokens, n=2, **IGNORE_EOS
        )
        for choice in reply.choices:
            logprobs = choice.logprobs
            assert choice.text == bytes(prompt).decode() + expected.outputs[0].text
            assert len(logprobs.tokens) == len(logprobs.top_logprobs) == 33 + max_tokens
            assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
            assert logprobs.token_logprobs[1:] == pytest.approx(expected_logprobs, abs=1e-4)
            assert logprobs.text_offset == list(range(33 + max_tokens))
    # lm_eval tells a greedy token by equality.
    assert (logprobs.token_logprobs[-1] == max(logprobs.top_logprobs[-1].values())) == bool(
        max_tokens
    )


def test_parts_of_a_character_keep_distinct_names_and_one_offset(server):
    logprobs = server.complete("a東b", echo=True, logprobs=20, max_tokens=0).choices[0].logprobs
    assert logprobs.tokens == ["a", r"bytes:\xe6", r"bytes:\x9d", r"bytes:\xb1", "b"]
    assert logprobs.text_offset == [0, 1, 1, 1, 2]
    assert all(len(top) >= 20 for top in logprobs.top_logprobs[1:])


def test_prompt_logprobs_come_in_vllms_shape(server, llm):
    expected = llm.generate("abc", greedy(1, prompt_logprobs=0))[0].prompt_logprobs
    (choice,) = server.complete("abc", extra_body=dict(prompt_logprobs=0)).choices
    first, second, _ = choice.prompt_logprobs
    assert first is None
    assert second == {"98": pytest.approx(vars(expected[1][98]), abs=1e-4)}


def test_a_prompt_is_truncated_only_on_request(server):
    prompt = [65] * 9000 + [66, 67]
    assert server.ask("/v1/completions", dict(prompt=prompt))[0] == 400
    reply = server.complete(
        prompt, echo=True, max_tokens=0, extra_body=dict(truncate_prompt_tokens=3)
    )
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("ABC", 3)


def test_a_seeded_reply_is_the_same_among_others(server):
    fields = dict(seed=7, temperature=1, **IGNORE_EOS)
    alone = server.complete(TEXTS[0], **fields).choices[0].text
    others = [*TEXTS[1:] * 2, "x"]
    for index in (0, 3, 7):
        prompts = [*others[:index], TEXTS[0], *others[index:]]
        assert server.complete(prompts, **fields).choices[index].text == alone
    assert server.complete(TEXTS[0], **(fields | dict(seed=8))).choices[0].text != alone
