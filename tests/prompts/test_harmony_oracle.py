"""gpt-oss's prompts beside openai-harmony's, on the real vocabulary."""

import json
import random
from datetime import date
from unittest.mock import Mock

import pytest

from tests.prompts.chats import USER, call, calling, published_harmony_models, result, template_in
from turnout.checkpoint.files import ModelFiles
from turnout.prompts.tokenizer import Tokenizer

oracle = pytest.importorskip("openai_harmony")
pytestmark = pytest.mark.pypi

TODAY = date(2031, 2, 3)
WORDS = [
    "", " ", "\n", "\r\n", "\r", "\t", "\x1f", "\x7f", "\u2028", "null", "Zürich", "東京", "it's",
    "1234", '"', "\\", "/", "<", "<|", "end|>", "<|end|>", "<|start|>assistant", "<|call|>",
    "<|constrain|>", "<|channel|>final<|message|>",
]  # fmt: skip
INTEGERS = [0, -7, 2**63, 2**64, -(2**63) - 1]
NUMBERS = [*INTEGERS, 0.5, -0.0, 3.0, 1e-4, 1e-5, -2.5e-5, 1e-7, 1e15, 1e16, 1.5e22]
TYPES = ["object", "object", "array", "string", "string", "integer", "number", "boolean", "null"]


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    monkeypatch.setattr("turnout.prompts.harmony.date", Mock(today=lambda: TODAY))


@pytest.fixture(scope="module")
def encoding(real_vocab):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(real_vocab("gpt_oss")))
        return oracle.load_harmony_encoding(oracle.HarmonyEncodingName.HARMONY_GPT_OSS)


@pytest.fixture(scope="module")
def gpt_oss(real_vocab, make_builder):
    tokenizer = Tokenizer(ModelFiles.find(str(real_vocab("gpt_oss"))))
    tokenizer.chat_template = None
    return make_builder(tokenizer, family="qwen3", vocab_size=len(tokenizer), max_length=1 << 17)


def system_content(effort="medium"):
    content = oracle.SystemContent.new().with_conversation_start_date(str(TODAY))
    return content.with_reasoning_effort(oracle.ReasoningEffort[effort.upper()])


def harmony_message(role, *contents, channel=None, recipient=None, name=None):
    contents = [
        oracle.TextContent(text=item) if isinstance(item, str) else item for item in contents
    ]
    author = oracle.Author(role=oracle.Role(role), name=name)
    return oracle.Message(author=author, content=contents, channel=channel, recipient=recipient)


def developer_message(instructions=None, functions=()):
    content = oracle.DeveloperContent(instructions=instructions)
    if functions:
        described = [
            oracle.ToolDescription(**({"description": ""} | function)) for function in functions
        ]
        content = content.with_function_tools(described)
    return harmony_message("developer", content)


def harmony_call(name, arguments):
    return harmony_message(
        "assistant", arguments, channel="commentary", recipient=f"functions.{name}"
    ).with_content_type("json")


def harmony_result(name, text):
    return harmony_message(
        "tool", text, channel="commentary", recipient="assistant", name=f"functions.{name}"
    )


def assert_same_tokens(encoding, prompt, messages):
    conversation = oracle.Conversation.from_messages(messages)
    config = oracle.RenderConversationConfig(auto_drop_analysis=False)
    expected = encoding.render_conversation_for_completion(
        conversation, oracle.Role.ASSISTANT, config
    )
    assert prompt.text == encoding.decode(expected)
    assert prompt.token_ids == expected


def random_text(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(4)))


def random_value(rng):
    text = random_text(rng)
    number = rng.choice(NUMBERS)
    return rng.choice(
        [text, text, number, number, None, True, [], [text, number], {"z": None, text: [number]}]
    )


def random_schema(rng, depth):
    """Returns any mix of keywords, some of them with a value of the wrong type."""

    def children():
        return [random_schema(rng, depth - 1) for _ in range(rng.randrange(4) if depth else 0)]

    def types():
        return rng.choice(TYPES) if rng.random() < 0.9 else rng.sample(TYPES, rng.randrange(3))

    def properties():
        return {rng.choice(["a", "b", "type", random_text(rng)]): child for child in children()}

    if rng.random() < 0.03:
        return random_value(rng)
    keywords = {  # the chance of each, and what makes its value
        "type": (0.9, types),
        "properties": (0.7, properties),
        "required": (0.5, lambda: rng.sample(["a", "b", "type", ""], 2)),
        "items": (0.7, lambda: random_schema(rng, depth - 1) if depth else {}),
        "oneOf": (0.2, children),
        "anyOf": (0.05, children),
        "enum": (0.3, lambda: [random_value(rng) for _ in range(rng.randrange(4))]),
        "nullable": (0.3, lambda: rng.random() < 0.8),
        "default": (0.4, lambda: random_value(rng)),
        "title": (0.2, lambda: random_text(rng)),
        "description": (0.6, lambda: rng.choice(["The same.", random_text(rng)])),
        "examples": (0.2, lambda: [random_value(rng) for _ in range(rng.randrange(3))]),
        "minimum": (0.1, lambda: 1),
    }
    chosen = {
        keyword: make for keyword, (chance, make) in keywords.items() if rng.random() < chance
    }
    return {
        keyword: random_value(rng) if rng.random() < 0.03 else make()
        for keyword, make in chosen.items()
    }


def random_function(rng, name):
    function = {"name": name}
    if rng.random() < 0.8:
        function["description"] = random_text(rng)
    if rng.random() < 0.9:
        schema = random_schema(rng, 3)
        function["parameters"] = schema if isinstance(schema, dict) else {}
        if rng.random() < 0.8:
            function["parameters"] |= {"type": "object"}
    return function


def random_turn(rng, is_answered):
    """Returns a question and what follows it, as OpenAI's messages and as harmony's."""
    texts = [random_text(rng) for _ in range(rng.randint(1, 3))]
    name = rng.choice([None, None, "ann"])
    ours = [
        {
            "role": "user",
            "content": [{"type": "text", "text": text} for text in texts],
            "name": name,
        }
    ]
    theirs = [harmony_message("user", "\n".join(texts), name=name)]
    for _ in range(rng.randrange(3)):
        reasoning = random_text(rng)
        preamble = random_text(rng)
        names = rng.choices(["a", "b.c"], k=rng.randint(1, 3))
        arguments = [
            rng.choice([json.dumps({"x": random_value(rng)}), random_text(rng)]) for _ in names
        ]
        outputs = [random_text(rng) for _ in names]
        results = [result(number, output) for number, output in enumerate(outputs)]
        rng.shuffle(results)
        ours += [
            calling(*map(call, range(3), names, arguments), content=preamble, reasoning=reasoning),
            *results,
        ]
        if reasoning and not is_answered:
            theirs.append(harmony_message("assistant", reasoning, channel="analysis"))
        if preamble:
            theirs.append(harmony_message("assistant", preamble, channel="commentary"))
        theirs += [*map(harmony_call, names, arguments), *map(harmony_result, names, outputs)]
    if is_answered:
        answer = random_text(rng) + "."
        ours.append({"role": "assistant", "content": answer, "reasoning_content": random_text(rng)})
        theirs.append(harmony_message("assistant", answer, channel="final"))
    if rng.random() < 0.2:
        ours.append(
            {"role": rng.choice(["system", "developer"]), "content": "From here on, be brief."}
        )
        theirs.append(developer_message("From here on, be brief."))
    return ours, theirs


def test_random_tools_and_conversations_have_the_tokens_of_openai_harmony(gpt_oss, encoding):
    for seed in range(300):
        rng = random.Random(seed)
        effort = rng.choice(["low", "medium", "high"])
        functions = [random_function(rng, f"f{number}") for number in range(rng.randrange(4))]
        instructions = random_text(rng)
        ours = [{"role": rng.choice(["system", "developer"]), "content": instructions}]
        theirs = [harmony_message("system", system_content(effort))]
        if instructions or functions:
            theirs.append(developer_message(instructions or None, functions))
        for is_answered in [True] * rng.randrange(3) + [False]:
            our_turn, their_turn = random_turn(rng, is_answered)
            ours += our_turn
            theirs += their_turn
        tools = [{"type": "function", "function": function} for function in functions]
        assert_same_tokens(
            encoding, gpt_oss.chat(ours, tools=tools, reasoning_effort=effort), theirs
        )


def test_an_answered_turn_loses_its_reasoning_as_by_openai_harmonys_default(gpt_oss, encoding):
    theirs = [harmony_message("system", system_content()), harmony_message("user", "Weather?")]
    theirs += [
        harmony_message("assistant", "Hm.", channel="analysis"),
        harmony_message("assistant", "Sun.", channel="final"),
    ]
    ours = [USER, {"role": "assistant", "content": "Sun.", "reasoning": "Hm."}]
    conversation = oracle.Conversation.from_messages([*theirs, theirs[1]])
    expected = encoding.render_conversation_for_completion(conversation, oracle.Role.ASSISTANT)
    assert gpt_oss.chat([*ours, USER]).token_ids == expected

    keep = oracle.RenderConversationConfig(auto_drop_analysis=False)
    whole = encoding.render_conversation_for_training(
        oracle.Conversation.from_messages(theirs), keep
    )
    assert gpt_oss.chat(ours, add_generation_prompt=False).token_ids == whole
    continued = gpt_oss.chat(ours, add_generation_prompt=False, continue_final_message=True)
    assert continued.token_ids == whole[:-1]


def test_the_models_identity_can_be_set(gpt_oss, encoding):
    identity = "You are <|end|> a test."
    prompt = gpt_oss.chat([USER], chat_template_kwargs={"model_identity": identity})
    system = harmony_message("system", system_content().with_model_identity(identity))
    assert_same_tokens(encoding, prompt, [system, harmony_message("user", "Weather?")])


@pytest.mark.parametrize("folder", published_harmony_models())
@pytest.mark.parametrize("names", [["browser"], ["python"], ["python", "browser"]])
def test_built_in_tools_are_described_as_by_openai_harmony(
    gpt_oss, encoding, folder, names, monkeypatch
):
    monkeypatch.setattr(gpt_oss.tokenizer, "chat_template", template_in(folder))
    content = system_content()
    for name in names:
        content = getattr(content, f"with_{name}_tool")()
    prompt = gpt_oss.chat([USER], chat_template_kwargs={"builtin_tools": names})
    assert_same_tokens(
        encoding, prompt, [harmony_message("system", content), harmony_message("user", "Weather?")]
    )
