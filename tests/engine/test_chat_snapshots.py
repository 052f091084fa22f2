"""A hybrid model's next turn hits the prefix cache, though the template drops earlier reasoning."""

import pytest

from tests.prompts.chats import TOOLS, call, calling, published_models, result, template_in
from tests.support.engines import greedy, logprobs_of, small_llm

# Like Qwen3.5's, this keeps reasoning only after the user's last message.
TEMPLATE = """\
{% set last = namespace(user=0) %}{{ tools | tojson if tools }}
{%- for message in messages %}
{%- if message.role == "user" %}{% set last.user = loop.index %}{% endif %}
{%- endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}{{ "\\n" }}
{%- if message.role == "assistant" and loop.index > last.user -%}
<think>{{ "\\n" ~ message.reasoning_content ~ "\\n" }}</think>{{ "\\n\\n" }}
{%- endif %}
{{- message.content or "" }}{{ message.tool_calls | tojson if message.tool_calls }}<|im_end|>
{% endfor %}<|im_start|>assistant{{ "\\n" }}<think>{{ "\\n" }}
{%- if not enable_thinking %}{{ "\\n" }}</think>{{ "\\n\\n" }}{% endif %}"""

# Each letter is a token.
SYSTEM = {"role": "system", "content": "Answer from the notes. " * 30}
NOTES = {"role": "user", "content": "The points at the turnout were set for the branch line. " * 59}
ANSWER = {
    "role": "assistant",
    "reasoning_content": "They repeat one fact. " * 20,
    "content": "The notes say where the points were set, and say it many times.",
}
FOLLOW_UP = {"role": "user", "content": "And for which line were they set?"}


@pytest.fixture(scope="module")
def llm(tiny):
    folder = tiny("qwen3_5_text", num_hidden_layers=2)
    return small_llm(folder, max_model_len=8192, max_num_batched_tokens=1024)


def hybrid_models():
    """Returns those of `published_models` that have Gated DeltaNet."""
    return [
        model
        for model in published_models()
        if model.marks or "linear_attention" in (model.values[0] / "config.json").read_text()
    ]


@pytest.fixture(params=[pytest.param(None, id="own"), *hybrid_models()])
def chat(request, llm):
    """Returns a function that runs a chat under one template, starting from empty caches."""
    template = template_in(request.param) if request.param else TEMPLATE
    llm.reset_prefix_cache()

    def run(messages, thinking=True, **options):
        variables = dict(enable_thinking=thinking)
        (output,) = llm.chat(
            messages, greedy(3), chat_template=template, chat_template_kwargs=variables, **options
        )
        return output

    return run


@pytest.mark.parametrize("thinking", [True, False])
def test_the_second_turn_of_4000_tokens_recomputes_at_most_a_tenth(
    chat, llm, thinking, record_property
):
    first = chat([SYSTEM, NOTES], thinking).prompt_token_ids
    messages = [SYSTEM, NOTES, ANSWER, FOLLOW_UP]
    second = chat(messages, thinking)
    length = len(second.prompt_token_ids)
    record_property("computed", f"{length - second.num_cached_tokens} of {length}")
    assert len(first) >= 4000
    assert second.prompt_token_ids[: len(first)] != first
    assert length - second.num_cached_tokens <= length / 10

    llm.reset_prefix_cache()
    (cached,) = second.outputs
    (uncached,) = chat(messages, thinking).outputs
    assert cached.token_ids == uncached.token_ids
    assert logprobs_of(cached) == pytest.approx(logprobs_of(uncached), abs=1e-4)


def test_another_chat_with_the_same_system_prompt_hits(chat):
    chat([SYSTEM, {"role": "user", "content": "Why? " * 60}])
    assert chat([SYSTEM, FOLLOW_UP]).num_cached_tokens >= len(SYSTEM["content"]) - 16


def test_the_turn_after_a_tool_loop_hits_up_to_that_loop(chat, llm):
    """The engine sees the loop only once it has begun, so no prompt ends where it starts."""
    question = [SYSTEM, {"role": "user", "content": "Weather? " * 40}]
    start = len(chat(question, tools=TOOLS).prompt_token_ids)
    llm.reset_prefix_cache()

    loop = [calling(call(1, "weather"), reasoning_content="Look. " * 40), result(1, "Sun. " * 40)]
    chat(question + loop, tools=TOOLS)
    after = chat([*question, *loop, ANSWER, FOLLOW_UP], tools=TOOLS)
    assert start - 24 < after.num_cached_tokens < start
