"""The choice of a reply format, and what it takes to add one."""

import pickle
import sys

import pytest

from tests.outputs.sample_tokenizers import byte_level, harmony, qwen
from turnout import SamplingParams
from turnout.outputs import parsers
from turnout.outputs.delta import Delta, OutputToken
from turnout.outputs.parse_options import ParseOptions, Tool
from turnout.outputs.parsers.harmony import HarmonyFormat
from turnout.outputs.parsers.hermes import HermesFormat
from turnout.outputs.readers import make_readers
from turnout.structured_output.manager import StructuredOutputManager

NEW_FORMAT = """
from turnout.outputs.framing import Framing, write_lark
from turnout.outputs.reply_format import ReplyFormat, Turn


class ShoutingParser:
    in_text = True
    num_reasoning_tokens = 0

    def __init__(self, vocabulary):
        self.vocabulary = vocabulary

    def add(self, token_id, delta):
        delta.text += self.vocabulary.text(token_id).upper()

    def finish(self, delta, stopped):
        pass


class ShoutingTurn(Turn):
    def make_parser(self, vocabulary, skip_special_tokens):
        return ShoutingParser(vocabulary)

    def frame(self, answer, special_ids):
        return Framing(write_lark({"start": '"!" @arguments0'}), only_json=True)


class ShoutingFormat(ReplyFormat):
    tool_call_parser_names = ("shouting",)
    parses_tool_calls = True

    @classmethod
    def detect(cls, tokenizer, chat_template):
        return cls(tokenizer) if "<shout>" in chat_template else None

    def open_turn(self, prompt_token_ids, options):
        return ShoutingTurn()


FORMAT = ShoutingFormat
"""


@pytest.fixture
def new_format_file(tmp_path, monkeypatch):
    (tmp_path / "shouting.py").write_text(NEW_FORMAT)
    monkeypatch.setattr(parsers, "__path__", [*parsers.__path__, str(tmp_path)])
    yield
    sys.modules.pop(f"{parsers.__name__}.shouting", None)


@pytest.mark.parametrize(
    ("make_tokenizer", "format_class", "reasoning_parsers", "tool_call_parsers"),
    [
        (harmony, HarmonyFormat, ["openai_gptoss"], ["openai"]),
        (qwen, HermesFormat, ["qwen3", "deepseek_r1"], ["hermes"]),
        (byte_level, HermesFormat, [], []),
    ],
)
def test_the_tokenizer_decides_the_format_and_which_parser_flags_have_an_effect(
    make_tokenizer, format_class, reasoning_parsers, tool_call_parsers
):
    reply_format = pickle.loads(pickle.dumps(parsers.detect_reply_format(make_tokenizer())))
    assert type(reply_format) is format_class
    effective = filter(reply_format.has_reasoning_parser, parsers.reasoning_parser_names())
    assert list(effective) == reasoning_parsers
    effective = filter(reply_format.has_tool_call_parser, parsers.tool_call_parser_names())
    assert list(effective) == tool_call_parsers


def test_a_format_is_one_new_file_in_the_folder(new_format_file):
    tokenizer = qwen()
    assert "shouting" in parsers.tool_call_parser_names()
    assert type(parsers.detect_reply_format(tokenizer, "another template")) is HermesFormat
    reply_format = parsers.detect_reply_format(tokenizer, {"default": "", "tool_use": "<shout>"})
    assert reply_format.has_tool_call_parser("shouting")

    options = ParseOptions("chat", tools=(Tool("f"),), must_call=True)
    (reader,) = make_readers(reply_format, [], SamplingParams(), options)
    delta = Delta(0)
    reader.add(OutputToken(tokenizer.token_to_id("a")), 1, delta)
    assert delta.text == "A"

    eos_token_ids = frozenset([tokenizer.token_to_id("<|im_end|>")])
    manager = StructuredOutputManager(reply_format, tokenizer.get_vocab_size(), eos_token_ids)
    make_mask = manager.compile([], SamplingParams(), options)
    assert make_mask().accepts_reply(tokenizer.encode("!{}").ids)
    assert not make_mask().accepts_reply(tokenizer.encode("{}").ids)
