"""Chat templates render as transformers renders them."""

import json
import shutil

import pytest

from tests.prompts.chats import TOOLS, published_models, template_in
from tests.support.oracle import picture
from tests.support.tiny import write_tokenizer
from turnout.checkpoint.files import ModelFiles
from turnout.prompts.template import ChatTemplate
from turnout.prompts.tokenizer import Tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": " Is 1 < 2 in Zürich?\n\n1. Say why <"}
ANSWER = {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\nYes. "}
CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Zürich"}},
}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Sun"}
CALLING = [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT]
CHATS = {
    "plain": ([USER], {}),
    "system": ([SYSTEM, USER], {}),
    "turns": ([SYSTEM, USER, ANSWER, USER], {}),
    "tools": ([SYSTEM, USER], {"tools": TOOLS}),
    "calls": (CALLING, {"tools": TOOLS}),
    "finished": ([USER, ANSWER], {"add_generation_prompt": False}),
    "continued": ([USER, ANSWER], {"add_generation_prompt": False, "continue_final_message": True}),
    "not thinking": ([USER], {"enable_thinking": False}),
    "thinking": (
        [USER],
        {"enable_thinking": True, "reasoning_effort": "high", "model_identity": "You are a test."},
    ),
}
DIALECT = """{{ bos_token }}{{ strftime_now("%Y") }} {{ documents }} {{ enable_thinking }}
{% if tools is not none %}
    {{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=True, ensure_ascii=True) }}
{% endif %}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "system" %}{{ message.content }}{% continue %}\
{% elif seen.turns > 5 %}{% break %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}
<|im_start|>{{ message.content | trim }}\
{{ message.tool_calls | default([]) | tojson }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>{% endif %}
"""


def transformers_tokenizer(files):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(files.folder)


def assert_same_as_transformers(files, make_builder, messages, options, template=None):
    ours = Tokenizer(files)
    theirs = transformers_tokenizer(files)
    options = {"add_generation_prompt": True} | options
    text = theirs.apply_chat_template(messages, tokenize=False, chat_template=template, **options)
    ids = theirs.encode(text, add_special_tokens=False)
    assert ours.apply_chat_template(messages, tokenize=False, **options) == text
    assert ours.apply_chat_template(messages, **options) == ids
    reads = ChatTemplate(ours.chat_template, {}).reads
    if "tools" in options and not reads("tools"):
        return  # where transformers drops the tools, `chat` refuses them
    field_names = ("tools", "add_generation_prompt", "continue_final_message")
    fields = {name: value for name, value in options.items() if name in field_names}
    variables = {
        name: value for name, value in options.items() if name not in fields and reads(name)
    }
    builder = make_builder(ours, vocab_size=len(ours), family="qwen3")
    prompt = builder.chat(messages, **fields, chat_template_kwargs=variables)
    assert (prompt.text, prompt.token_ids) == (text, ids)


@pytest.fixture
def files(tmp_path):
    """A tokenizer with no chat template."""
    write_tokenizer("qwen3_vl", tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    return ModelFiles.find(str(tmp_path))


def configure(files, **changes):
    (files.folder / "tokenizer_config.json").write_text(
        json.dumps(files.json("tokenizer_config.json") | changes)
    )


@pytest.mark.parametrize("chat", CHATS)
def test_the_jinja_dialect_is_that_of_transformers(chat, files, make_builder):
    (files.folder / "chat_template.jinja").write_text(DIALECT)
    assert_same_as_transformers(files, make_builder, *CHATS[chat])


@pytest.mark.hub
@pytest.mark.parametrize("chat", ["turns", "continued"])
def test_smollm2_chats_as_in_transformers(chat, smollm2_files, make_builder):
    assert_same_as_transformers(smollm2_files, make_builder, *CHATS[chat])


def test_the_newest_place_for_a_template_wins(files):
    configure(files, chat_template="config")
    assert Tokenizer(files).chat_template == "config"
    (files.folder / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert Tokenizer(files).chat_template == "json"
    (files.folder / "chat_template.jinja").write_text("jinja")
    assert Tokenizer(files).chat_template == "jinja"


@pytest.mark.parametrize("source", ["config", "files"])
def test_named_templates_are_chosen_by_tools_or_by_name(source, files):
    if source == "config":
        templates = [{"name": name, "template": name} for name in ("default", "tool_use", "rag")]
        configure(files, chat_template=templates)
    else:
        (files.folder / "chat_template.jinja").write_text("default")
        (files.folder / "additional_chat_templates").mkdir()
        for name in ("tool_use", "rag"):
            (files.folder / f"additional_chat_templates/{name}.jinja").write_text(name)
    for options, text in [
        ({}, "default"),
        ({"tools": TOOLS}, "tool_use"),
        ({"chat_template": "rag"}, "rag"),
    ]:
        assert Tokenizer(files).apply_chat_template([USER], tokenize=False, **options) == text


def test_a_missing_template_is_reported_and_can_be_assigned(files, make_builder):
    tokenizer = Tokenizer(files)
    with pytest.raises(ValueError, match="no chat template"):
        make_builder(tokenizer).chat([USER])
    tokenizer.chat_template = "{{ messages[0].role }}{{ messages[0].content }}"
    assert make_builder(tokenizer).chat([SYSTEM]).text == "systemBe brief."
    assert tokenizer.apply_chat_template([[USER], [SYSTEM]], tokenize=False)[1] == "systemBe brief."


def test_tensors_are_refused_by_name(vl_tokenizer):
    with pytest.raises(ValueError, match="return_tensors is not supported"):
        vl_tokenizer.apply_chat_template([USER], return_tensors="pt")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
        ("{{ 1 + messages }}", "chat template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("template.jinja", "must be Jinja source"),
    ],
)
def test_template_errors_are_one_line(template, message, builder):
    with pytest.raises(ValueError, match=message) as caught:
        builder.chat([USER], chat_template=template)
    assert "\n" not in str(caught.value)


def test_a_template_cannot_call_the_methods_of_an_image(vl_tokenizer):
    messages = [{"role": "user", "content": [{"type": "image", "image": picture(8, 8)}]}]
    template = "{{ messages[0].content[0].image.save is defined }}"
    text = vl_tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert text == "False"


@pytest.mark.parametrize("folder", published_models())
def test_published_templates_render_as_in_transformers(folder, files, make_builder):
    template = template_in(folder)
    for path in folder.glob("chat_template.*"):
        shutil.copyfile(path, files.folder / path.name)
    configure(
        files,
        chat_template=ModelFiles("", folder).json("tokenizer_config.json").get("chat_template"),
    )
    for messages, options in CHATS.values():
        assert_same_as_transformers(files, make_builder, messages, options, template)
    if "vision" in template:
        parts = [{"type": "image", "image": picture(64, 64)}, {"type": "text", "text": "Which?"}]
        messages = [SYSTEM, {"role": "user", "content": parts * 2}]
        for numbered in (False, True):
            options = dict(add_generation_prompt=True, tokenize=False, add_vision_id=numbered)
            theirs = transformers_tokenizer(files)
            text = theirs.apply_chat_template(messages, chat_template=template, **options)
            assert Tokenizer(files).apply_chat_template(messages, **options) == text
            if "<|image_pad|>" in text:
                prompt = make_builder(Tokenizer(files)).chat(
                    messages, chat_template_kwargs={"add_vision_id": numbered}
                )
                assert (prompt.text, len(prompt.placeholders)) == (text, 2)
