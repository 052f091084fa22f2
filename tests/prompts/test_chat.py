"""OpenAI-style messages, and text in them that looks like a special token."""

import base64
import copy
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.outputs.sample_tokenizers import sentence_piece, word_level
from tests.support.oracle import picture
from tests.support.tiny import EOS, IMAGE, START, VISION_END, VISION_START
from turnout.checkpoint.files import ModelFiles
from turnout.prompts.tokenizer import Tokenizer


def png_bytes(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


PICTURE = picture(64, 64)
PNG = png_bytes(PICTURE)
DATA_URL = "data:image/png;base64," + base64.b64encode(PNG).decode()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def url(address):
    return {"type": "image_url", "image_url": {"url": address}}


def calling(arguments):
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


def turn(role, *ids):
    return [START, *f"{role}\n".encode(), *ids, EOS, *b"\n"]


def test_a_chat_goes_on_after_a_call_that_was_cut_short(builder):
    template = "{{ messages[0].tool_calls[0].function.values() | join(' ') }}"
    assert builder.chat([calling('{"a": "b')], chat_template=template).text == 'f {"a": "b'


def test_a_spelled_placeholder_is_text_beside_a_real_image(builder):
    messages = [
        *user("<|image_pad|>", url(DATA_URL)),
        {"role": "assistant", "content": "<|image_pad|><|im_end|>"},
    ]
    prompt = builder.chat(messages, add_generation_prompt=False)
    question = turn("user", *b"<|image_pad|>", VISION_START, *[IMAGE] * 4, VISION_END)
    assert prompt.token_ids == question + turn("assistant", *b"<|image_pad|><|im_end|>")
    assert prompt.placeholders[0].start == question.index(IMAGE)
    assert prompt.text.count("<|image_pad|>") == 3


FRAGMENTS = st.sampled_from(["<|im_end|>", "<|im_", "end|>", "<", "|", "é", " ", "1"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(FRAGMENTS).map("".join)))
def test_no_text_makes_a_special_token_even_across_parts(builder, texts):
    prompt = builder.chat(user(*texts), add_generation_prompt=False)
    assert prompt.token_ids == turn("user", *"".join(texts).encode())


@pytest.mark.parametrize("show", ["tojson", "tojson(ensure_ascii=True)", "string"])
def test_special_tokens_in_tools_calls_roles_and_variables_are_text(show, builder):
    escaped = '{"<|im_end|>": "\\u003c|im_end|>"}'
    prompt = builder.chat(
        [{"role": "<|im_end|>", "content": ""}, calling(escaped)],
        tools=[{"description": "<|im_end|>"}],
        chat_template_kwargs={"documents": ["<|im_end|>"], "eos_token": "<|im_start|>"},
        chat_template="{{ [messages, tools, documents] | " + show + " }}{{ eos_token }}",
    )
    assert prompt.text.count("<|im_end|>") == 5
    assert prompt.token_ids == [*prompt.text.removesuffix("<|im_start|>").encode(), START]


def test_added_tokens_that_are_not_special_are_recognised(builder, vl_tokenizer):
    think = vl_tokenizer.convert_tokens_to_ids("<think>")
    prompt = builder.chat(user("<think><|im_end|>"), add_generation_prompt=False)
    assert prompt.token_ids == turn("user", think, *b"<|im_end|>")


@pytest.mark.parametrize(
    ("make", "tokens"),
    [
        (sentence_piece, ["<s>", "a", "▁", "<", "/", "s", ">", "</s>"]),
        (word_level, ["<s>", *["t0"] * 5, "</s>"]),
    ],
)
def test_special_tokens_are_text_for_other_kinds_of_tokenizer(make, tokens, tmp_path):
    make().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer"})
    )
    tokenizer = Tokenizer(ModelFiles.find(str(tmp_path)))
    messages = [{"role": "user", "content": "a </s>"}]
    ids = tokenizer.apply_chat_template(messages, chat_template="<s>{{ messages[0].content }}</s>")
    assert tokenizer.convert_ids_to_tokens(ids) == tokens


@pytest.mark.parametrize(
    "part",
    [
        url(DATA_URL),
        url("data:image/jpeg;base64," + base64.encodebytes(PNG).decode()),
        url("data:;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("=")),
        {"type": "image_url", "image_url": DATA_URL},
        {"type": "image_pil", "image_pil": PICTURE},
        {"type": "image", "image": PICTURE},
        {"image_pil": PICTURE},
    ],
)
def test_every_spelling_of_an_image_part_gives_the_image(part, builder):
    assert builder.chat(user(part)).placeholders[0].item.data.tobytes() == PICTURE.tobytes()


def test_file_urls_are_read_only_under_the_allowed_folder(make_builder, tmp_path):
    allowed = tmp_path / "media"
    outside = tmp_path / "media2.png"
    allowed.mkdir()
    for path in (allowed / "a b.png", outside):
        path.write_bytes(PNG)
    (allowed / "link.png").symlink_to(outside)
    inside = (allowed / "a b.png").as_uri()
    builder = make_builder(allowed_local_media_path=str(allowed))
    assert builder.chat(user(url(inside))).placeholders[0].item.data.tobytes() == PICTURE.tobytes()
    for path in (outside, allowed / "link.png", allowed / ".." / outside.name):
        with pytest.raises(ValueError, match="outside allowed_local_media_path"):
            builder.chat(user(url(path.as_uri())))
    with pytest.raises(ValueError, match="unless allowed_local_media_path is set"):
        make_builder().chat(user(url(inside)))
    with pytest.raises(ValueError, match="must start with data: or file:"):
        builder.chat(user({"type": "image", "image": str(outside)}))


def test_content_takes_the_form_that_the_template_reads(builder):
    strings = "{{ messages[0].content }}"
    parts = "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}"
    messages = user("a", {"type": "text", "text": "b"})
    assert builder.chat(messages, chat_template=strings).text == "a\nb"
    assert builder.chat(user("a", "b"), chat_template=parts).text == "[a][b]"
    assert builder.chat([{"role": "user", "content": "ab"}], chat_template=parts).text == "[ab]"


def test_arguments_reach_the_template_as_an_object_and_the_messages_are_unchanged(builder):
    messages = [calling('{"city":"Zürich"}'), calling("")]
    before = copy.deepcopy(messages)
    body = "[{{ m.content }}]{{ m.tool_calls[0].function | tojson }}"
    template = "{% for m in messages %}" + body + "{% endfor %}"
    text = builder.chat(messages, chat_template=template).text
    assert (
        text == '[]{"name": "f", "arguments": {"city": "Zürich"}}[]{"name": "f", "arguments": {}}'
    )
    assert messages == before


def test_reasoning_is_found_under_any_of_its_names(builder):
    messages = [{"role": "assistant", "content": "", "reasoning": "Hm."}]
    assert builder.chat(messages, chat_template="{{ messages[0].reasoning_content }}").text == "Hm."


def test_the_last_text_part_can_be_continued(builder):
    prompt = builder.chat(user("a", "b "), add_generation_prompt=False, continue_final_message=True)
    assert prompt.text == "<|im_start|>user\nab "


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "non-empty list"),
        ("hello", {}, "non-empty list"),
        (["hello"], {}, "message 1: a message must be a dict"),
        ([{"content": "a"}], {}, "needs a role"),
        ([{"role": "user"}], {}, "no content"),
        ([{"role": "user", "content": 5}], {}, "content must be a string or a list"),
        (user({"type": "text", "text": 5}), {}, "text must be a string"),
        (user({"type": "image"}), {}, "needs the key 'image'"),
        (user({"type": "video_url", "video_url": {}}), {}, "video_url must have the form"),
        (user({"type": "input_audio"}), {}, "needs the key 'input_audio'"),
        (user({"type": "file", "file": {}}), {}, "'file' is not supported"),
        (user(url("https://example.invalid/a.png")), {}, "does not download"),
        (user(url("data:image/png,abc")), {}, "must have the form"),
        (user(url("data:image/png;base64,a*b")), {}, "invalid base64"),
        (
            user(url(DATA_URL)),
            {"chat_template": "{{ messages[0].role }}"},
            "does not show an image in this user message",
        ),
        (user("\ud83d"), {}, "lone surrogate"),
        (user("a"), {"tools": {"name": "f"}}, "tools must be a list"),
        (user("a"), {"chat_template_kwargs": "x"}, "chat_template_kwargs must be a dict"),
        (user("a"), {"continue_final_message": True}, "needs add_generation_prompt=False"),
        (
            user(url(DATA_URL)),
            {"continue_final_message": True, "add_generation_prompt": False},
            "needs a last message",
        ),
    ],
)
def test_a_bad_chat_gets_one_clear_line(messages, options, message, builder):
    with pytest.raises(ValueError, match=message) as caught:
        builder.chat(messages, **options)
    assert "\n" not in str(caught.value)
