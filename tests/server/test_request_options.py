"""`bad_words`, `thinking_token_budget`, `logprob_token_ids`, `priority` and `metrics` over HTTP."""

import json

import pytest

from tests.support.engines import greedy
from tests.support.scripted_engine import served_model
from tests.support.scripted_model import WEATHER
from tests.support.servers import eventually
from turnout.outputs.parse_options import ParseOptions
from turnout.prompts.prompt import Prompt

LETTERS = list(b"abcdefgh")


def test_bad_words_give_the_offline_reply(server, llm):
    fields = dict(allowed_token_ids=LETTERS)
    free = server.complete(extra_body=fields).choices[0].text
    fields["bad_words"] = [free[0], free[4:6]]
    (expected,) = llm.generate("Hi", greedy(**fields))
    choices = server.complete(["Hi", "Hi"], extra_body=fields).choices
    assert [choice.text for choice in choices] == [expected.outputs[0].text] * 2
    assert not any(word in choices[0].text for word in fields["bad_words"])


def test_bad_words_that_leave_no_token_fail_the_request_by_name(server):
    body = dict(prompt="Hi", allowed_token_ids=[ord("a")], bad_words=["aa"])
    status, answer = server.ask("/v1/completions", body)
    assert (status, answer["error"]["param"]) == (422, "bad_words")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(("budget", "reasoning"), [(0, None), (-1, "The END is 東京?")])
def test_a_budget_ends_the_reasoning_before_a_call(qwen, tool_choice, budget, reasoning):
    fields = dict(tools=[WEATHER], tool_choice=tool_choice, max_tokens=200)
    reply = qwen.chat(**fields, extra_body=dict(thinking_token_budget=budget))
    message = reply.choices[0].message
    assert message.reasoning == reasoning
    assert json.loads(message.tool_calls[0].function.arguments)["city"] in ("Zürich", "東京")


def test_a_budget_ends_the_analysis_of_gpt_oss(gpt_oss):
    prompt = "<|start|>user<|message|>Hi<|end|><|start|>assistant<|channel|>analysis<|message|>"
    fields = dict(thinking_token_budget=4, allowed_token_ids=LETTERS, skip_special_tokens=False)
    text = gpt_oss.complete(prompt, max_tokens=30, extra_body=fields).choices[0].text
    assert text[4:].startswith("<|end|><|start|>assistant<|channel|>")


def test_logprob_token_ids_replace_the_likeliest_tokens(server, llm):
    fields = dict(logprob_token_ids=[100, 7, 42], allowed_token_ids=[42])
    (expected,) = llm.generate("Hi", greedy(1, **fields))
    entries = expected.outputs[0].logprobs[0]
    by_name = {f"token_id:{token_id}": entry.logprob for token_id, entry in entries.items()}
    fields["return_tokens_as_token_ids"] = True

    logprobs = server.complete(max_tokens=1, logprobs=5, extra_body=fields).choices[0].logprobs
    assert logprobs.top_logprobs == [pytest.approx(by_name, abs=1e-4)]
    chunks = server.chat(max_tokens=2, logprobs=True, stream=True, extra_body=fields)
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].logprobs]
    content = [entry for choice in choices for entry in choice.logprobs.content]
    assert [{top.token for top in entry.top_logprobs} for entry in content] == [set(by_name)] * 2


def test_an_urgent_request_passes_those_that_wait(server):
    """The first request has sixteen times as many completions as can run at once."""
    body = dict(prompt="Hi", n=128, max_tokens=150, ignore_eos=True, priority=1)
    with server.open(body):
        eventually(lambda: server.load()[0])
        server.complete(max_tokens=1)
        _, num_waiting = server.load()
        assert num_waiting > 0
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("keys", "policy", "urgent"), [("a", "auto", -1), ("ab", "auto", 0), ("ab", "priority", -1)]
)
def test_one_key_goes_ahead_of_another_only_if_the_policy_says_so(tiny, keys, policy, urgent):
    model = served_model(tiny("qwen3"), scheduling_policy=policy, api_key=list(keys))
    for asked, granted in [(-1, urgent), (1, 1)]:
        (request,) = model.make_requests([Prompt([1])], greedy(), ParseOptions(), priority=asked)
        assert request.priority == granted


def test_a_response_of_one_completion_has_its_timings(gpt_oss):
    fields = dict(max_tokens=5, extra_body=dict(allowed_token_ids=LETTERS))
    whole = gpt_oss.complete(**fields).metrics
    *_, last_chunk = gpt_oss.complete(
        stream=True, stream_options=dict(include_usage=True), **fields
    )
    streamed = last_chunk.metrics
    for metrics in (whole, streamed):
        total_ms = metrics["time_to_first_token_ms"] + metrics["generation_time_ms"]
        assert metrics["queue_time_ms"] > 0
        assert metrics["mean_itl_ms"] == pytest.approx(metrics["generation_time_ms"] / 4)
        assert metrics["tokens_per_second"] == pytest.approx(5000 / total_ms)
    assert whole["time_to_first_content_token_ms"] is None
    assert streamed["time_to_first_content_token_ms"] == streamed["time_to_first_token_ms"]
    assert gpt_oss.complete(n=2).metrics is None
    assert gpt_oss.complete(echo=True, max_tokens=0).metrics["tokens_per_second"] == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(bad_words=[""]), "bad_words"),
        (dict(bad_words=["a" * 33]), "bad_words"),
        (dict(priority=2**31), "priority"),
        (dict(thinking_token_budget=-2), "thinking_token_budget"),
        (dict(logprob_token_ids=[1]), "logprob_token_ids needs logprobs"),
        (dict(logprob_token_ids=[999], logprobs=0), "outside the vocabulary"),
        (dict(logprob_token_ids=[1], logprobs=0, echo=True, max_tokens=0), "cannot be 0"),
        (dict(logprob_token_ids=list(range(256)), logprobs=0, n=33), "the most is 8,192"),
        (dict(truncate_prompt_tokens=1, truncation_side="middle"), "truncation_side"),
    ],
)
def test_bad_input_is_refused_by_name(server, fields, cause):
    status, body = server.ask("/v1/completions", dict(prompt="Hi") | fields)
    assert status == 400
    assert cause in body["error"]["message"]
