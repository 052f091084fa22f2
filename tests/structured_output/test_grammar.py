"""Masks, walked at random and along scripted replies. Pydantic judges what comes out."""

import json
import pathlib
import pickle
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal
from unittest.mock import Mock

import numpy as np
import pytest
from pydantic import BaseModel, Field

from tests.outputs.sample_tokenizers import byte_level, harmony, qwen, sentence_piece, word_level
from tests.outputs.streams import stream
from tests.structured_output.masked_models import MaskedModel
from turnout import SamplingParams, StructuredOutputsParams
from turnout.config.structured import MAX_DEPTH, MAX_SIZE
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.structured_output import bitmask, compiler, constraints, masks


class Point(BaseModel, extra="forbid", strict=True):
    x: int = Field(ge=-5, le=99)
    label: str = Field(max_length=4)


class Path(BaseModel, extra="forbid", strict=True):
    points: list[Point] = Field(min_length=1, max_length=2)
    kind: Literal["天", "<think></tool_call><|im_end|><|end|>", "e\u0301"]


class Empty(BaseModel, extra="forbid"):
    pass


END = "<|im_end|>"
NEXT = "<|start|>assistant"
QWEN = MaskedModel(qwen(), f"<|im_start|>user\n<think>{END}\n<|im_start|>assistant\n", END)
HARMONY = MaskedModel(
    harmony(), f"<|start|>user<|message|>Hi<|end|>{NEXT}", "<|return|>", "<|call|>", "</s>"
)
BARE = MaskedModel(byte_level(), "Hi", "</s>")  # it has no tags for reasoning or calls
SENTENCE_PIECE = MaskedModel(sentence_piece(), "the", "</s>")
THOUGHT = f"<|channel|>analysis<|message|>Hm<|end|>{NEXT}"
FINAL = "<|channel|>final<|message|>"
PROMPT_ENDINGS = [
    (QWEN, ""),
    (QWEN, "<think>\n"),
    (QWEN, "<think>\n\n</think>\n\n"),
    (QWEN, "<think>\n\n</think>"),
    (HARMONY, ""),
    (HARMONY, "<|channel|>analysis<|message|>So"),
    (HARMONY, THOUGHT.removesuffix(NEXT)),
    (BARE, ""),
    (SENTENCE_PIECE, ""),
]
SCHEMAS = {"point": Point, "go.path-2": Path, "none": Empty}
TOOLS = (
    Tool("point", Point.model_json_schema()),
    Tool("go.path-2", Path.model_json_schema()),
    Tool("none"),
)
CHAT = ParseOptions("chat")
AUTO = ParseOptions("chat", TOOLS)
REQUIRED = ParseOptions("chat", TOOLS, must_call=True)
STRICT = ParseOptions("chat", tuple(replace(tool, strict=True) for tool in TOOLS))
PATH = dict(json=Path.model_json_schema())
CALL = '<tool_call>\n{"name": "point", "arguments": {"x": 1, "label": ""}}\n</tool_call>'
WRONG = CALL.replace("1", "true")


def allowed_ids(mask):
    return np.flatnonzero(bitmask.unpack(mask, len(mask) * bitmask.BITS_PER_WORD)).tolist()


def assert_calls_fit(completion):
    for call in completion.tool_calls:
        SCHEMAS[call.name].model_validate_json(call.arguments)


@pytest.mark.parametrize(("model", "after"), PROMPT_ENDINGS)
def test_any_walk_gives_an_answer_that_fits(model, after):
    for completion in model.walks(CHAT, PATH, after):
        Path.model_validate_json(completion.text)
        assert not completion.tool_calls


@pytest.mark.parametrize(("model", "after"), PROMPT_ENDINGS)
def test_any_walk_gives_the_required_call(model, after):
    for completion in model.walks(REQUIRED, after=after):
        assert completion.tool_calls and not completion.text
        assert_calls_fit(completion)
    named = ParseOptions("chat", TOOLS[1:2], must_call=True, parallel_calls=False)
    for completion in model.walks(named, after=after, count=4):
        assert [call.name for call in completion.tool_calls] == ["go.path-2"]


@pytest.mark.parametrize("model", [QWEN, HARMONY])
def test_a_schema_beside_tools_gives_a_call_or_an_answer_that_fits(model):
    completions = list(model.walks(STRICT, PATH, count=30))
    assert {bool(completion.tool_calls) for completion in completions} == {False, True}
    assert {bool(completion.reasoning) for completion in completions} == {False, True}
    for completion in completions:
        assert_calls_fit(completion)
        if completion.tool_calls:
            assert not completion.text
        else:
            Path.model_validate_json(completion.text)


@pytest.mark.parametrize("model", [QWEN, HARMONY])
def test_unforced_calls_keep_to_what_was_asked(model):
    completions = list(model.walks(replace(STRICT, parallel_calls=False), count=30))
    assert {len(completion.tool_calls) for completion in completions} == {0, 1}
    for completion in completions:
        assert_calls_fit(completion)
    for completion in model.walks(ParseOptions("chat", forbid_calls=True), count=30):
        assert not completion.tool_calls and "<tool_call>" not in completion.text
        assert "to=" not in (completion.reasoning or "")


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        (dict(regex=r"\n{0,3}[a/]{2}\s?"), r"\n{0,3}[a/]{2}\s?"),
        (dict(choice=["", "a", "ab", '"😀\n', "<think>"]), '|a|ab|"😀\n|<think>'),
        (dict(grammar='root ::= "(" root ")" | "~"'), r"\(*~\)*"),
        (dict(grammar='start: text text\ntext: "a"~2 | /~/ // a ~ b'), "(aa|~){2}"),
        (dict(json_object=True), r"(?s)\s*\{.*\}\s*"),
        (dict(json='{"type": "integer", "minimum": 1, "maximum": 99}'), r"\s*[1-9][0-9]?\s*"),
    ],
)
@pytest.mark.parametrize("model", [QWEN, HARMONY, BARE])
def test_each_kind_of_constraint_holds_the_text(model, structured, pattern):
    for options in (CHAT, ParseOptions(), ParseOptions("plain")):
        for completion in model.walks(options, structured, count=5):
            assert re.fullmatch(pattern, completion.text)


def test_reasoning_is_free_but_cannot_end_the_reply():
    yes = dict(choice=["yes"])
    assert QWEN.allows(f"<think>\nAny {WRONG} <tool_response>天\n</think>\n\nyes{END}", CHAT, yes)
    assert QWEN.allows(f"yes{END}", CHAT, yes)
    assert HARMONY.allows(
        f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>yes<|return|>", CHAT, yes
    )
    assert HARMONY.allows("yes<|return|>", CHAT, yes, FINAL)
    for reply in (
        END,
        f"<think>\nA{END}",
        f"<think>\nA\n</think>\n\n{END}",
        "<think>\n<|im_start|>",
    ):
        assert not QWEN.allows(reply, CHAT, yes)
    for reply in (
        "<|return|>",
        "<|channel|>analysis<|message|>Hm<|return|>",
        f"{THOUGHT}</s>",
        f"{FINAL}yes<|call|>",
    ):
        assert not HARMONY.allows(reply, CHAT, yes)
    assert not HARMONY.allows(FINAL, REQUIRED)
    assert not HARMONY.allows("<|channel|>commentary<|message|>", AUTO, yes)


def test_a_model_that_does_not_think_is_not_led_into_it():
    instruct = replace(REQUIRED, may_think=False)
    assert not QWEN.allows("<think>", instruct)
    assert QWEN.allows(CALL + END, instruct)
    assert QWEN.allows(f"A</think>\n\n{CALL}{END}", instruct, after="<think>\n")


def test_calls_are_as_free_as_the_request_leaves_them():
    single = replace(AUTO, parallel_calls=False)
    assert QWEN.allows(f"So:\n{WRONG}{END}", single)
    assert not QWEN.allows(f"{CALL}\n{CALL}", single)
    assert QWEN.allows(f"{CALL}\n{CALL}{END}", REQUIRED)
    assert not QWEN.allows(WRONG, REQUIRED)
    for model, options in [
        (QWEN, AUTO),
        (QWEN, CHAT),
        (HARMONY, single),
        (BARE, ParseOptions("chat", forbid_calls=True)),
    ]:
        assert model.compile(options, min_tokens=1) is None


@pytest.mark.parametrize(
    ("grammar", "reply", "other"),
    [
        ('?start: "a"', "a", "b"),
        ('start[capture]: "a" // b ::= c', "a", "b"),
        ('start: "a" <tool_response> "b"', "a<tool_response>b", "ab"),
        ('start: "a" <[0]>', "a<|im_start|>", "a"),
        ('start: A\nA: /[a-z]+/ & ~"no"', "not", "no"),
        ('%llguidance {"ignore_once": true}\n%ignore " "\nstart: "a" "b"', "a b", "a  b"),
        ('%llguidance {"allow_invalid_utf8": true, "no_forcing": false}\nstart: /a+/', "aa", "b"),
        ('start: a "!"\na[suffix="."]: /.*/', "so.!", "so.."),
        ('start: a\na[stop="."]: /.*/', "so.", "so.."),
        ("start: a\na[temperature=2, max_tokens=9]: /a+/", "aa", "b"),
        (
            'start: "%json {" %json {"type": "string"} // %json {',
            '%json {"Z\\u00fcrich"',
            "%json {1",
        ),
        ('start: %lark {\nstart: %regex {"substring_words": "a b c"}\n}', "b c", "a c"),
        ("%import common.INT\nstart: INT", "12", "a"),
        ('# digits\nroot ::= [0-9]+ tail\ntail ::=\n "\\u00e9"', "12é", "12"),
        (
            r'root ::= "\u00e9ab\[" [\u0041-\u005d\]] "\U0001f600\\u0041"',
            "éab[]😀\\u0041",
            "éab[a😀\\u0041",
        ),
    ],
)
def test_any_grammar_that_llguidance_takes_is_enforced(grammar, reply, other):
    for options, before in [(ParseOptions(), ""), (CHAT, "<think>\nHm\n</think>\n\n")]:
        assert QWEN.allows(before + reply + END, options, dict(grammar=grammar))
        assert not QWEN.allows(before + other + END, options, dict(grammar=grammar))


def test_a_temperature_in_a_grammar_is_not_ignored_silently(caplog):
    BARE.compile(CHAT, dict(grammar='start: "[temperature=" // [temperature='))
    assert not caplog.text
    BARE.compile(CHAT, dict(grammar="start: b\nb[temperature=2]: /b/"))
    assert "temperature= has no effect" in caplog.text


def test_a_schemas_own_options_for_llguidance_hold():
    compact = dict(json={"type": "array", "x-guidance": {"whitespace_flexible": False}})
    assert BARE.allows("[1,2]</s>", CHAT, compact)
    assert not BARE.allows("[1, 2]", CHAT, compact)
    assert not BARE.allows(
        '"\\u0041', CHAT, dict(json={"x-guidance": {"json_allowed_escapes": "n"}})
    )


def test_a_tag_is_text_wherever_the_parser_reads_it_as_text():
    assert QWEN.allows(f"<think>a</think>b{END}", ParseOptions(), dict(regex="<think>a</think>b"))
    assert QWEN.allows(f'{{"a": "<think><tool_call>"}}{END}', CHAT, dict(json_object=True))
    single = replace(AUTO, parallel_calls=False)
    assert QWEN.allows(f"Use <think> and </think>.{END}", single)
    assert QWEN.allows(WRONG.replace('""', '"</tool_call>"') + END, single)
    assert not QWEN.allows("<think>", replace(CHAT, may_think=False), dict(regex=".*"))
    assert not QWEN.allows('{"a": "<tool_call>', AUTO, dict(json_object=True))
    assert not QWEN.allows("So <tool_call>", ParseOptions("chat", forbid_calls=True))


def test_a_second_call_ends_a_reply_that_may_have_only_one():
    single = replace(AUTO, parallel_calls=False)
    assert QWEN.allows(f"{CALL}\nDone.{END}", single)
    tokens = QWEN.tokenizer.encode(f"{CALL}\n<tool_call>{END}").ids
    assert QWEN.allows(tokens, single)
    assert allowed_ids(QWEN.compile(single)()(tokens[:-1])) == tokens[-1:]
    completion, _ = stream(QWEN.tokenizer, QWEN.prompt, tokens, single, QWEN.eos_token_ids)
    assert (completion.text, len(completion.tool_calls)) == ("", 1)


@pytest.mark.parametrize("after", ["", "<think>\n"])
def test_calls_inside_the_think_block_end_the_reply_only_if_they_fit(after):
    thought = "<think>\nSo.\n".removeprefix(after)
    for options, structured in [
        (STRICT, None),
        (STRICT, PATH),
        (STRICT, dict(regex="a")),
        (REQUIRED, None),
    ]:
        for ending in ("", "\n", "\n</think>\n\n"):
            assert QWEN.allows(
                f"{thought}{WRONG} No.\n{CALL}\n{CALL}{ending}{END}", options, structured, after
            )
            assert not QWEN.allows(f"{thought}{WRONG}{ending}{END}", options, structured, after)
        assert not QWEN.allows(f"{thought}{CALL} or not{END}", options, structured, after)
    assert not QWEN.allows(
        f"{thought}{CALL}\n{CALL}{END}", replace(STRICT, parallel_calls=False), after=after
    )


def test_a_slow_grammar_is_advanced_without_the_gil(monkeypatch):
    without_gil = Mock(wraps=masks._consume_without_gil)
    monkeypatch.setattr(masks, "_consume_without_gil", without_gil)
    monkeypatch.setattr(masks, "_MAX_SECONDS_WITH_GIL", 0)
    grammar = dict(grammar='start: s\ns: s s | s s s | "x"')
    assert BARE.allows("xxx</s>", CHAT, grammar)
    assert without_gil.call_count == 3
    assert not BARE.allows("xxy", CHAT, grammar)


def test_a_slow_compilation_holds_up_no_other_and_is_shared(monkeypatch):
    model = MaskedModel(BARE.tokenizer, BARE.prompt, "</s>")
    begun = threading.Semaphore(0)
    release = threading.Event()
    sources = []

    def to_lark(constraint):
        sources.append(constraint.source)
        if constraint.source == "slow":
            begun.release()
            assert release.wait(60)
        return constraints.to_lark(constraint)

    monkeypatch.setattr(compiler, "to_lark", to_lark)
    with ThreadPoolExecutor(2) as pool:
        slow = [pool.submit(model.allows, "slow</s>", CHAT, dict(regex="slow")) for _ in range(2)]
        assert begun.acquire(timeout=60)
        assert model.allows("quick</s>", CHAT, dict(regex="quick"))
        release.set()
    assert all(future.result() for future in slow)
    assert sources == ["slow", "quick"]


def test_a_schema_is_compiled_only_as_a_part_of_the_reply_unless_it_is_at_fault(monkeypatch):
    import llguidance

    matcher_class = Mock(wraps=llguidance.LLMatcher)
    monkeypatch.setattr(llguidance, "LLMatcher", matcher_class)
    model = MaskedModel(QWEN.tokenizer, QWEN.prompt, END)
    model.compile(REQUIRED, PATH)
    assert len(matcher_class.mock_calls) == 1

    unsatisfiable = {"type": "integer", "minimum": 2, "maximum": 1}
    with pytest.raises(ValueError, match=r"^the JSON schema cannot be enforced"):
        model.compile(REQUIRED, dict(json=unsatisfiable))
    faulty = Tool("faulty", {"properties": {"a": {"pattern": "(?=a)"}}})
    with pytest.raises(ValueError, match="'faulty' cannot be enforced: a pattern is not supported"):
        model.compile(replace(REQUIRED, tools=(*TOOLS, faulty)))


def test_no_grammar_reads_the_vocabulary_once_it_is_prepared(monkeypatch):
    model = MaskedModel(qwen(), QWEN.prompt, END)
    model.manager.prepare()
    monkeypatch.setattr("turnout.structured_output.manager.TokenIndex", None)
    monkeypatch.setattr("turnout.outputs.vocabulary.Vocabulary.all_bytes", None)
    assert model.allows(CALL + END, REQUIRED)
    # A model that no grammar can constrain can still serve free requests.
    MaskedModel(word_level(), "the", "</s>").manager.prepare()


@pytest.mark.parametrize(
    "structured",
    [
        dict(
            json={
                "x-guidance": {"coerce_one_of": True},
                "oneOf": [{"type": "number"}, {"type": "integer"}],
            }
        ),
        dict(
            grammar='start: %json {"x-guidance": {"lenient": true}, '
            '"type": "number", "not": {"const": 2}}'
        ),
    ],
)
def test_a_user_may_ask_llguidance_to_be_lenient(structured):
    assert BARE.allows("1.5</s>", CHAT, structured)
    assert not BARE.allows('"a"', CHAT, structured)


@pytest.mark.parametrize(
    ("names", "good", "bad"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "any key", None),
        ({"allOf": [{"type": "string"}, {"maxLength": 2}]}, "ab", "abc"),
        ({"anyOf": [{"const": "a"}, {"pattern": "^b+$"}, {"type": "null"}]}, "bb", "ab"),
        ({"format": "ipv4"}, "10.0.0.255", "10.0.0.256"),
        ({"format": "time"}, "23:59:00Z", "24:00:00Z"),
    ],
)
def test_property_names_may_be_composed_or_have_a_format(names, good, bad):
    structured = dict(json={"type": "object", "propertyNames": names})
    assert BARE.allows(json.dumps({good: 1}) + "</s>", CHAT, structured)
    assert bad is None or not BARE.allows(json.dumps({bad: 1}), CHAT, structured)


def test_a_warning_about_one_tool_is_not_hidden_by_another_that_is_lenient():
    overlapping = {"properties": {"a": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}}
    lenient = Tool("lenient", overlapping | {"x-guidance": {"coerce_one_of": True}})
    assert QWEN.compile(replace(REQUIRED, tools=(lenient,)))
    with pytest.raises(ValueError, match="'exact' cannot be enforced"):
        QWEN.compile(replace(REQUIRED, tools=(lenient, Tool("exact", overlapping))))


def test_blanks_in_json_are_bounded():
    assert BARE.allows(
        json.dumps({"a": [{"b": 1}]}, indent=4) + "</s>", CHAT, dict(json_object=True)
    )
    assert BARE.allows(
        ' {  "a" :\t[1, \r\n\r\n' + " " * 64 + "2]}\n</s>", CHAT, dict(json_object=True)
    )
    for text in ("  {", "\n{", "{" + " " * 9, "{\n\n\n", "{\n" + " " * 65, "{}\n\n\n"):
        assert not BARE.allows(text, CHAT, dict(json_object=True))


@pytest.mark.parametrize(
    ("structured", "message"),
    [
        (dict(json={"not": {"type": "string"}}), "JSON schema cannot be enforced.*not"),
        (
            dict(json={"oneOf": [{"type": "number"}, {"type": "integer"}]}),
            "oneOf constraints are not supported$",
        ),
        (dict(json={"$id": "http://[x", "$ref": "a"}), "not a URI"),
        (dict(json={"$ref": "other.json"}), "other.json"),
        (dict(json={"$ref": "#"}), "only back to itself"),
        (dict(json={"$ref": "#/$defs/missing"}), "missing"),
        (dict(json={"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (dict(grammar='start: %json {"not": {}}'), "not"),
        (dict(grammar="start: <missing>"), "grammar cannot be enforced.*missing"),
        (dict(grammar="start: %json {"), "grammar cannot be enforced"),
        (dict(grammar="root ::= ("), "neither Lark nor GBNF"),
        (dict(regex="(a"), "regex cannot be enforced.*unclosed group"),
        (dict(regex=r"[^\s\S]"), "no text fits it"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_a_line(structured, message):
    with pytest.raises(ValueError, match=message) as raised:
        QWEN.compile(CHAT, structured)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("model", "options", "settings", "message"),
    [
        (QWEN, REQUIRED, dict(ignore_eos=True), "ignore_eos cannot be used with a required"),
        (
            QWEN,
            CHAT,
            dict(structured=PATH, min_tokens=1),
            "min_tokens cannot be used with structured",
        ),
        (BARE, CHAT, dict(structured=PATH, allowed_token_ids=[1]), "allowed_token_ids"),
        (HARMONY, CHAT, dict(structured=PATH, skip_special_tokens=False), "skip_special_tokens"),
        (HARMONY, AUTO, dict(skip_special_tokens=False), "skip_special_tokens"),
        (QWEN, CHAT, dict(structured=PATH, after="{"), "continue_final_message"),
        (HARMONY, REQUIRED, dict(after=FINAL), "continue_final_message"),
        (HARMONY, ParseOptions("chat", (Tool("a b"),), must_call=True), {}, "tool name 'a b'"),
        (QWEN, ParseOptions("chat", must_call=True), {}, "no tool"),
        (
            QWEN,
            ParseOptions("chat", (Tool("f", {"type": "string"}),), must_call=True),
            {},
            "'f' must have the type object",
        ),
        (
            QWEN,
            ParseOptions("chat", (Tool("f", {"not": {"required": ["a"]}}, strict=True),)),
            {},
            "'f' cannot be enforced",
        ),
        (
            QWEN,
            ParseOptions("chat", (Tool("f", {"title": "a" * 90_000}),) * 6, must_call=True),
            {},
            "together are longer",
        ),
        (
            MaskedModel(word_level(), "the", "</s>"),
            REQUIRED,
            {},
            "cannot use the model's tokenizer",
        ),
    ],
)
def test_what_contradicts_a_grammar_is_refused_by_name(model, options, settings, message):
    with pytest.raises(ValueError, match=message):
        model.compile(options, **settings)


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema


def test_the_limits_on_a_schema_are_exact_and_need_no_recursion():
    assert BARE.allows("[[]]</s>", CHAT, dict(json=nested(MAX_DEPTH)))
    circular = {}
    circular["a"] = circular["b"] = circular
    for schema in (nested(MAX_DEPTH + 1), nested(50_000), '{"a":' + "[" * 90_000):
        with pytest.raises(ValueError, match=f"nested more than {MAX_DEPTH}"):
            StructuredOutputsParams(json=schema)
    for schema in (circular, {"title": "a" * MAX_SIZE}):
        with pytest.raises(ValueError, match="longer than 100,000"):
            StructuredOutputsParams(json=schema)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        dict(json_object=False),
        dict(regex="a", choice=["a"]),
        dict(json="{"),
        dict(json="[]"),
        dict(json={"a": float("nan")}),
        dict(json={"a": {1}}),
        dict(choice="ab"),
        dict(choice=[]),
        dict(regex=1),
        dict(grammar="\ud800"),
    ],
)
def test_a_malformed_constraint_is_refused(fields):
    with pytest.raises(ValueError, match=r"(?i)json|choice|regex|grammar"):
        StructuredOutputsParams(**fields)


def test_a_long_chain_of_references_does_not_crash_and_nothing_heavy_is_imported():
    script = """
import sys
from tests.outputs.sample_tokenizers import byte_level
from turnout import SamplingParams, StructuredOutputsParams
from turnout.structured_output.manager import StructuredOutputManager
from turnout.outputs.parse_options import OFFLINE
from turnout.outputs.parsers import detect_reply_format
manager = StructuredOutputManager(detect_reply_format(byte_level()), 400, frozenset([1]))
assert manager.compile([5], SamplingParams(), OFFLINE) is None and "llguidance" not in sys.modules
links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(3000)} | {"3000": {"type": "null"}}
rules = "start:A0\\n" + "".join(f"A{i}:A{i + 1}\\n" for i in range(8000)) + 'A8000:"a"'
for fields in (dict(json={"$ref": "#/$defs/0", "$defs": links}), dict(grammar=rules)):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**fields))
    assert manager.compile([5], params, OFFLINE)()([]).any()
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=pathlib.Path(__file__).parents[2]
    )


def test_a_failed_matcher_allows_nothing_and_spoils_no_other(caplog):
    make_mask = BARE.compile(CHAT, dict(choice=["a"]))
    assert not make_mask()(BARE.tokenizer.encode("b").ids).any()
    assert "grammar failed" in caplog.text
    assert allowed_ids(make_mask()([])) == BARE.tokenizer.encode("a").ids


@pytest.mark.parametrize("text", ['"', '"\\', '"\\u0'])
@pytest.mark.parametrize("padding", [0, 5, 31])
def test_a_mask_has_a_bit_for_each_of_the_model_s_tokens_and_no_other(text, padding):
    model = MaskedModel(QWEN.tokenizer, QWEN.prompt, END, padding=padding)
    mask = model.compile(CHAT, dict(json={"type": "string"}))()(model.tokenizer.encode(text).ids)
    assert (mask.dtype, mask.shape) == (np.int32, (bitmask.num_words(model.vocab_size),))
    assert max(allowed_ids(mask)) < model.tokenizer.get_vocab_size()


@pytest.mark.parametrize("after", ["", "<think>\n"])
def test_one_process_can_describe_a_grammar_and_another_compile_it(after):
    prompt = QWEN.tokenizer.encode(QWEN.prompt + after).ids
    spec = QWEN.manager.describe(prompt, SamplingParams(), REQUIRED)
    received = pickle.loads(pickle.dumps(spec))
    assert {received} == {spec}  # so the compiler's cache finds it
    make_mask = MaskedModel(qwen(), "", END).manager.compile_spec(received)
    for call, may_end in [(CALL, True), (WRONG, False)]:
        reply = QWEN.tokenizer.encode(f"<think>\nSo.\n{call}".removeprefix(after)).ids
        assert bitmask.is_allowed(make_mask()(reply), *QWEN.eos_token_ids) == may_end


def test_threads_can_compile_at_once_what_another_process_sent():
    model = MaskedModel(QWEN.tokenizer, QWEN.prompt, END)
    options = pickle.loads(pickle.dumps(REQUIRED))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: model.allows(CALL + END, options), range(8)))
