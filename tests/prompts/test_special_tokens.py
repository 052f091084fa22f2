"""Which added tokens a message can hold, and which stay text."""

import json

import pytest
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from tests.prompts.chats import call, calling
from tests.support.tiny import write_tokenizer
from turnout.checkpoint.files import ModelFiles
from turnout.prompts.tokenizer import Tokenizer

GROUNDING = [
    f"<|{name}_{edge}|>" for name in ("object_ref", "box", "quad") for edge in ("start", "end")
]
CALL_TAGS = ["<tool_call>", "</tool_call>"]
MARKERS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|vision_start|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
MARKERS += ["<tool_response>", "</tool_response>", *CALL_TAGS]
CONTENT = [*GROUNDING, "<think>", "</think>", "<|fim_prefix|>"]
SPELLED = " ".join(CONTENT + MARKERS)
BARE = (
    "{% for m in messages %}{{ m.content }}{{ m.tool_calls | default('') | tojson }}{% endfor %}"
    "{{ tools | tojson }}"
)


@pytest.fixture(scope="module")
def qwen(real_vocab, make_builder):
    tokenizer = Tokenizer(ModelFiles.find(str(real_vocab("qwen3"))))
    return make_builder(tokenizer, family="qwen3", vocab_size=len(tokenizer))


def added_tokens(tokenizer, token_ids):
    added = tokenizer.backend.get_added_tokens_decoder()
    return [added[token_id].content for token_id in token_ids if token_id in added]


@pytest.mark.pypi
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_grounding_tokens_stay_tokens_and_markers_stay_text(qwen, role):
    messages = [{"role": role, "content": SPELLED}]
    prompt = qwen.chat(messages, chat_template=BARE)
    expected = CONTENT + CALL_TAGS if role == "assistant" else CONTENT
    assert added_tokens(qwen.tokenizer, prompt.token_ids) == expected
    assert qwen.tokenizer.decode(prompt.token_ids) == prompt.text
    assert qwen.tokenizer.apply_chat_template(messages, chat_template=BARE) == prompt.token_ids


@pytest.mark.pypi
def test_markers_stay_text_in_arguments_and_tools(qwen):
    messages = [calling(call(1, "tap", json.dumps({"at": SPELLED})))]
    tools = [{"type": "function", "function": {"name": "tap", "description": SPELLED}}]
    native = qwen.chat(messages, tools=tools, chat_template=BARE)
    assert added_tokens(qwen.tokenizer, native.token_ids) == CONTENT * 2
    rewritten = qwen.chat(messages, chat_template="{{ messages[0].content }}")
    opening, closing = CALL_TAGS
    assert added_tokens(qwen.tokenizer, rewritten.token_ids) == [opening, *CONTENT, closing]


@pytest.mark.pypi
def test_a_marker_that_stays_text_has_the_tokens_of_ordinary_text(qwen):
    text = "Close it with </tool_call>, then <|im_end|>."
    backend = qwen.tokenizer.backend
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
    expected = [token.id for word in words for token in backend.model.tokenize(word)]
    prompt = qwen.chat(
        [{"role": "user", "content": text}], chat_template="{{ messages[0].content }}"
    )
    assert prompt.token_ids == expected


def test_a_fine_tunes_tokens_are_sorted_by_their_names_and_by_the_template(tmp_path, make_builder):
    grounding = ["<|point_start|>", "<ref>", "</box>", "<|det|>", "<loc0123>"]
    write_tokenizer("llama", tmp_path)
    backend = Backend.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_special_tokens([*grounding, "<|reference|>"])
    tags = ("<answer>", "<｜User｜>", "[TOOL_CALLS]")
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    backend.save(str(tmp_path / "tokenizer.json"))
    builder = make_builder(Tokenizer(ModelFiles.find(str(tmp_path))), family="llama")
    content = "".join(grounding) + "<|reference|><answer><｜User｜>[TOOL_CALLS]"
    prompt = builder.chat(
        [{"role": "user", "content": content}], chat_template="<｜User｜>{{ messages[0].content }}"
    )
    expected = ["<｜User｜>", *grounding, "<answer>"]
    assert added_tokens(builder.tokenizer, prompt.token_ids) == expected
