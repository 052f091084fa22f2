"""Harmony replies, from scripted and arbitrary tokens."""

import copy
import re
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.outputs import streams
from tests.outputs.sample_tokenizers import CORPUS, byte_level, harmony
from turnout import SamplingParams, ToolCall
from turnout.outputs.delta import Delta, ToolCallDelta
from turnout.outputs.events import TokenEvent
from turnout.outputs.parse_options import OFFLINE
from turnout.outputs.parsers import detect_reply_format
from turnout.outputs.parsers.harmony import MAX_HEADER_TOKENS, HarmonyFormat, HarmonyParser
from turnout.outputs.processor import RequestState
from turnout.outputs.vocabulary import Vocabulary

TOKENIZER = harmony()
LITERAL = copy.deepcopy(TOKENIZER)
LITERAL.encode_special_tokens = True
QUESTION = "<|start|>user<|message|>Hi<|end|>"
NEXT = "<|start|>assistant"
THINK = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
property_test = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def ids(text):
    return TOKENIZER.encode(text).ids


def stream(tokens, prompt=QUESTION + NEXT, **params):
    """Returns the completion and its deltas, which are checked to add up to it."""
    tokens = ids(tokens) if isinstance(tokens, str) else tokens
    completion, deltas = streams.stream(
        TOKENIZER, prompt, tokens, OFFLINE, ids("<|return|><|call|></s>"), **params
    )
    assert completion.finish_reason in ("stop", "length")
    assert completion.token_ids == tokens[: len(completion.token_ids) if "stop" in params else None]
    return completion, deltas


def parse(tokens, prompt=QUESTION + NEXT, **params):
    """Returns the reasoning, the text, and each call's name and arguments."""
    completion, _ = stream(tokens, prompt, **params)
    return streams.fields(completion)


def test_channels_become_reasoning_text_and_tool_calls():
    assert parse(f"{THINK}Easy.<|end|>{NEXT}{FINAL} 4\n<|return|>") == ("Easy.", " 4\n")
    preamble = f"{NEXT}<|channel|>commentary<|message|>Let me see.<|end|>"
    reply = f"{THINK}Hm.<|end|>{preamble}{NEXT}{CALL}{{}}<|call|>"
    assert parse(reply) == ("Hm.", "Let me see.", ("f", "{}"))


def test_the_text_of_analysis_messages_is_counted_as_reasoning():
    completion, _ = stream(f"{THINK}Hm.<|end|>{NEXT}{THINK}So 天<|end|>{NEXT}{CALL}{{}}<|call|>")
    assert completion.num_reasoning_tokens == len(ids("Hm.") + ids("So 天"))
    completion, _ = stream(f" more<|end|>{NEXT}{FINAL}4", prompt=f"{QUESTION}{NEXT}{THINK}Some")
    assert completion.num_reasoning_tokens == len(ids(" more"))


@pytest.mark.parametrize(
    ("header", "name"),
    [
        (" to=functions.get_sky<|channel|>commentary json", "get_sky"),
        (" to=functions.get-sky<|channel|>commentary", "get-sky"),
        ("<|channel|>commentary to=functions.a.b <|constrain|>json", "a.b"),
        ("<|channel|>commentary to=functions.f<|constrain|> json", "f"),
        ("<|channel|>commentary to=functions.f json", "f"),
        ("<|channel|>commentary <|constrain|>to=functions.f", "f"),
        ("<|channel|>analysis to=functions.f code", "f"),
        (" to=functions.f<|channel|>commentary to=functions.f<|channel|>commentary", "f"),
        ("<|channel|>commentary to=assistant<|channel|>commentary to=functions.f", "f"),
        (f"<|channel|>commentary to=functions.{'x' * 128} <|constrain|>json", "x" * 128),
        ("<|channel|>analysis to=browser.search <|constrain|>json", "browser.search"),
        ("<|channel|>analysis to=python code", "python"),
    ],
)
def test_every_form_of_a_recipient_gives_a_call(header, name):
    assert parse(f'{header}<|message|>{{"a":1}}]<|call|>') == (None, "", (name, '{"a":1}]'))


def test_several_messages_of_one_kind_are_joined_by_newlines():
    messages = [THINK + "a", FINAL + "b", THINK, THINK + "c", CALL + "1", FINAL + "d", CALL + "2"]
    assert parse(f"<|end|>{NEXT}".join(messages)) == ("a\nc", "b\nd", ("f", "1"), ("f", "2"))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (f"{CALL}{{}}<|call|>Done.", (None, "Done.", ("f", "{}"))),
        (f"{FINAL}Yes.<|end|><|return|>", (None, "Yes.")),
        (f"{THINK}Hm.<|end|>\n{FINAL}Yes.", ("Hm.", "Yes.")),
        (f"{THINK}Hm.{FINAL}Yes.", ("Hm.", "Yes.")),
        (f"{THINK}Hm.{NEXT}{FINAL}Yes.", ("Hm.", "Yes.")),
        (f"{FINAL}a<|message|>b<|constrain|>c<s>d</s>", (None, "abcd")),
        ("<|channel|>final?? so<|message|>Yes.", ("?? so", "Yes.")),
        (f" well{FINAL}Yes.", (" well", "Yes.")),
        ("<|channel|>commentary? to=functions.f<|message|>{}<|call|>", ("?", "", ("f", "{}"))),
        ("<|channel|>notes<|message|>Hm.", ("notes\nHm.", "")),
        ("<|channel|><|message|>Hm.", ("Hm.", "")),
        (f"<|channel|>analysis So 4.{FINAL}4", ("So 4.", "4")),
        ("<|channel|>final to=user <|constrain|>json<|message|>{}", (None, "{}")),
        ("<|message|>Yes.<|return|>", (None, "Yes.")),
        ("Set it to=5.<|return|>", (None, "Set it to=5.")),
        ("<|channel|>final Yes<|return|>", (None, "Yes")),
        ('<|channel|>commentary to=functions.f {"a":1}<|call|>', (None, "", ("f", '{"a":1}'))),
        ("<|channel|>commentary to=functions.f<|call|>", (None, "", ("f", ""))),
        (f" to=functions.f{NEXT}{CALL}{{}}<|call|>", (None, "", ("f", "{}"))),
    ],
)
def test_what_breaks_the_format_is_kept(tokens, expected):
    assert parse(tokens) == expected


@pytest.mark.parametrize(
    "header", [FINAL, THINK, CALL, " to=functions.f<|channel|>commentary json<|message|>"]
)
def test_a_header_cut_off_anywhere_adds_nothing(header):
    before = ids(f"{THINK}Hm.<|end|>")
    tokens = ids(NEXT + header)
    for length in range(len(tokens)):
        assert parse(before + tokens[:length]) == ("Hm.", "")


def test_a_call_streams_its_name_first_and_then_whole_characters():
    completion, deltas = stream(f"{CALL}€1")
    call_deltas = [call for delta in deltas for call in delta.tool_calls]
    assert call_deltas == [
        ToolCallDelta(0, "f"),
        ToolCallDelta(0, None, "€"),
        ToolCallDelta(0, None, "1"),
    ]
    assert completion.finish_reason == "length"


def test_a_cut_character_stays_in_its_own_message():
    first, *others = ids("€")
    tokens = [*ids(THINK), first, *ids(f"<|end|>{NEXT}{FINAL}"), *others]
    assert parse(tokens) == ("\ufffd", "\ufffd\ufffd")


def test_text_that_spells_a_special_token_stays_text():
    spelled = f"a<|end|>{NEXT}{THINK}b<|call|>"
    assert parse(ids(FINAL) + LITERAL.encode(spelled).ids) == (None, spelled)


@pytest.mark.parametrize(
    ("ending", "tokens", "expected"),
    [
        (f"{NEXT}{THINK}Hm.<|end|>{NEXT}{FINAL}It is", " 4.<|return|>", (None, " 4.")),
        (f"{NEXT}{THINK}Let me", f" see.<|end|>{NEXT}{FINAL}4", (" see.", "4")),
        (f'{NEXT}{CALL}{{"a":', "1}<|call|>", (None, "", ("f", "1}"))),
        (
            f"{NEXT}<|channel|>commentary to=functions.get_",
            "sky<|message|>{}",
            (None, "", ("get_sky", "{}")),
        ),
        (f"{NEXT}<|channel|>", "final<|message|>4", (None, "4")),
        (f"{NEXT} Once upon", " a time", (None, " a time")),
        ("", f"{NEXT}{THINK}Hm.", ("Hm.", "")),
        ("<|start|>", f"assistant{THINK}Hm.", ("Hm.", "")),
    ],
)
def test_a_reply_starts_where_the_prompt_ends(ending, tokens, expected):
    assert parse(tokens, QUESTION + ending) == expected


@pytest.mark.parametrize(
    "prompt", ["the sky", f"{NEXT}{FINAL}a<|end|><|start|>user<|message|>assistant"]
)
def test_a_prompt_that_is_not_the_assistants_turn_is_continued_as_plain_text(prompt):
    assert parse(f" is{THINK}blue", prompt) == (None, " isanalysisblue")


def test_asking_for_special_tokens_gives_the_unparsed_text():
    text = f"{THINK}Hm.<|end|>{NEXT}{CALL}{{}}"
    assert parse(f"{text}<|call|>", skip_special_tokens=False) == (None, text)


def test_a_tokenizer_with_only_some_of_the_special_tokens_is_not_harmony():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    assert HarmonyFormat.detect(tokenizer, "") is None


def test_a_turn_ends_at_return_and_call_but_not_at_end_whatever_the_config_says():
    configured = frozenset(ids("</s><|end|>"))
    eos_token_ids = detect_reply_format(TOKENIZER).eos_token_ids(configured)
    assert eos_token_ids == set(ids("</s><|return|><|call|>"))


def test_stop_strings_apply_to_the_answer_alone():
    before = f"{THINK}END<|end|>{NEXT}{CALL}END<|end|>{NEXT}{FINAL}"
    completion, _ = stream(f"{before}aENDb", stop=["END", "final"])
    assert (completion.reasoning, completion.tool_calls) == ("END", [ToolCall("f", "END")])
    assert completion.text == "a"
    assert (completion.finish_reason, completion.stop_reason) == ("stop", "END")
    assert parse(f"{FINAL}aEN", stop="END") == (None, "aEN")
    assert parse(f"{FINAL}xaxaxa", stop="a", min_tokens=len(ids(FINAL)) + 2) == (None, "xax")


def test_completions_are_parsed_independently():
    reply = RequestState(
        "r", None, ids(QUESTION + NEXT), SamplingParams(n=2), detect_reply_format(TOKENIZER)
    )
    for index, text in [(0, THINK), (1, FINAL), (0, "a"), (1, "b")]:
        assert {reply.add(TokenEvent("r", index, [token])).index for token in ids(text)} == {index}
    for index in range(2):
        reply.add(TokenEvent("r", index, [], finish_reason="error"))
    assert list(map(streams.fields, reply.output.outputs)) == [("a", ""), (None, "b")]


MARKERS = [
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call")
]
CHANNELS = ["analysis", "commentary", "final"]
WORDS = ["assistant", *CHANNELS, " to=", "functions.", "f", "python", " json", " ", "\n"]
FRAGMENTS = st.sampled_from([*MARKERS, *WORDS, NEXT, THINK, FINAL, CALL, "?" * MAX_HEADER_TOKENS])
ANY_IDS = st.lists(st.integers(0, TOKENIZER.get_vocab_size() + 3), max_size=4)
JUNK = st.lists(FRAGMENTS.map(ids) | ANY_IDS, max_size=25).map(
    lambda runs: [token for run in runs for token in run]
)


@property_test
@given(JUNK, st.lists(FRAGMENTS, max_size=5), st.sampled_from([{}, {"stop": ["a", "??\n"]}]))
def test_any_tokens_after_any_prompt_give_deltas_that_add_up(tokens, ending, params):
    completion, _ = stream(tokens, QUESTION + NEXT + "".join(ending), **params)
    assert all(call.name for call in completion.tool_calls)


@property_test
@given(st.lists(FRAGMENTS | st.just("🌍"), max_size=30))
def test_no_text_is_lost_or_repeated_wherever_it_falls(fragments):
    reasoning, text, *calls = parse("".join(fragments))
    assert str([reasoning, text, calls]).count("🌍") == fragments.count("🌍")


@property_test
@given(
    JUNK,
    st.lists(st.tuples(st.sampled_from([THINK, FINAL, CALL]), st.text(CORPUS + "<|>", min_size=1))),
)
def test_whole_messages_are_read_exactly_after_any_junk(junk, messages):
    # `ids` would make a special token of such a text.
    assume(not any(re.search(r"<\|\w+\|>", text) for _, text in messages))
    junk = junk + ids("<|end|>")
    tokens = [token for header, text in messages for token in ids(f"{NEXT}{header}{text}<|end|>")]
    reasoning, answer, *calls = parse(junk)

    def joined(first, kind):
        texts = [text for header, text in messages if header == kind]
        return "\n".join(filter(None, [first, *texts]))

    calls += [("f", text) for header, text in messages if header == CALL]
    assert parse(junk + tokens) == (joined(reasoning, THINK) or None, joined(answer, FINAL), *calls)


@pytest.mark.parametrize(
    "unit", ["x", " ", "€", "<s>", "<|channel|>", "<|constrain|>", "<|channel|>x to=", NEXT]
)
def test_an_endless_header_takes_linear_work_and_bounded_memory(unit):
    num_decoded = 0

    def decode(tokens, **options):
        nonlocal num_decoded
        num_decoded += len(tokens)
        return TOKENIZER.decode(tokens, **options)

    vocabulary = Vocabulary(TOKENIZER)
    vocabulary.tokenizer = SimpleNamespace(decode=decode, id_to_token=TOKENIZER.id_to_token)
    parser = HarmonyParser(detect_reply_format(TOKENIZER), vocabulary, open_message=[])
    tokens = (ids(unit) * 20_000)[:20_000]
    tracemalloc.start()
    for token in tokens:
        parser.add(token, Delta(0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert num_decoded < 15 * len(tokens)
    assert peak < 40_000


def test_a_reply_with_no_header_streams_once_it_is_too_long_to_be_one():
    text = "€" * MAX_HEADER_TOKENS
    completion, deltas = stream(text)
    assert completion.text == text
    assert re.fullmatch("€+", "".join(delta.text for delta in deltas[: MAX_HEADER_TOKENS + 1]))
