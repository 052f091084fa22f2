"""`truncate_prompt_tokens` with a tokenizer that adds tokens around a text."""

import shutil
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, processors

from tests.support.engines import greedy, small_llm, turn
from tests.support.tiny import EOS, START
from turnout.config.engine import EngineConfig
from turnout.llm_engine import LLMEngine
from turnout.prompts.errors import FieldError
from turnout.server import ipc
from turnout.server.openai import protocol
from turnout.server.openai.chat import translate_chat
from turnout.server.openai.completions import translate_completion
from turnout.server.openai.conversation import chat_prompt
from turnout.server.openai.logprobs import LogprobWriter
from turnout.server.served_model import ServedModel
from turnout.server.settings import ServerConfig


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("truncation") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>",
        special_tokens=[("<|im_start|>", START), ("<|im_end|>", EOS)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    llm_engine = LLMEngine(
        EngineConfig.from_arguments(
            folder, trial=False, max_model_len=8, kv_cache_memory_bytes=1 << 20
        )
    )
    ready = ipc.Ready(
        llm_engine.prompts, llm_engine.validator, sampling_defaults={}, plan={}, host_memory=1 << 30
    )
    return ServedModel(ServerConfig(served_model_name=["tiny"]), ready)


def prompts(model, prompt, count, **fields):
    request = protocol.CompletionRequest.from_json(
        dict(prompt=prompt, truncate_prompt_tokens=count, max_tokens=1) | fields
    )
    return [translated.prompt.token_ids for translated in translate_completion(model, request)]


@pytest.mark.parametrize(("count", "kept"), [(2, b""), (3, b"j"), (4, b"ij"), (-1, b"fghij")])
def test_a_text_keeps_the_tokens_around_it(model, count, kept):
    assert prompts(model, "abcdefghij", count) == [[START, *kept, EOS]]


def test_the_echo_of_a_cut_text_lacks_the_tokens_around_it(model):
    body = dict(prompt="abcdef", truncate_prompt_tokens=4, max_tokens=1, echo=True)
    (translated,) = translate_completion(model, protocol.CompletionRequest.from_json(body))
    assert translated.prompt.text == "ef"


def test_the_tokens_of_an_echo_spell_its_text_without_the_start_token(model):
    output = SimpleNamespace(prompt_token_ids=[START, START, *b"ab"], prompt_logprobs=[None] * 4)
    writer = LogprobWriter(model.vocabulary, as_token_ids=False)
    columns = writer.for_echo(output, "<|im_start|>ab")
    assert columns["tokens"] == ["", "<|im_start|>", "a", "b"]
    assert columns["text_offset"] == [0, 0, 12, 13]


def test_each_text_of_a_batch_is_cut_only_if_it_must_be(model):
    assert prompts(model, ["ab", "abc"], 4) == [[START, *b"ab", EOS], [START, *b"bc", EOS]]


def test_what_fits_leaves_room_for_min_tokens(model):
    assert prompts(model, "abcdefghij", -1, max_tokens=None, min_tokens=4) == [[START, *b"ij", EOS]]


def test_a_count_that_the_added_tokens_exceed_is_refused(model):
    with pytest.raises(FieldError, match="the tokenizer adds 2") as caught:
        prompts(model, "abc", 1)
    assert caught.value.param == "truncate_prompt_tokens"


def test_a_prompt_to_which_nothing_was_added_keeps_its_last_tokens(model):
    assert prompts(model, [START, *b"abcd"], 3) == [[*b"bcd"]]
    assert prompts(model, "<|im_start|>abcd", 3, add_special_tokens=False) == [[*b"bcd"]]


def test_a_chat_keeps_the_start_token_that_its_template_wrote(model):
    request = protocol.ChatCompletionRequest.from_json(
        dict(messages=[dict(role="user", content="Hi")], truncate_prompt_tokens=4)
    )
    (translated,) = translate_chat(model, request, downloads={})
    assert translated.prompt.token_ids == [START, *b"nt\n"]


def test_a_chat_can_ask_for_the_tokens_that_the_tokenizer_adds(model):
    def tokens(**fields):
        body = dict(messages=[dict(role="user", content="Hi")]) | fields
        request = protocol.TokenizeChatRequest.from_json(body)
        return chat_prompt(model, model.long_prompt_builder, request, downloads={}).token_ids

    assert tokens(add_special_tokens=True) == [START, *tokens(), EOS]


def test_the_right_side_drops_the_end_of_the_text(model):
    assert prompts(model, "abcdefghij", 4, truncation_side="right") == [[START, *b"ab", EOS]]


def test_llm_keeps_the_same_tokens(folder):
    llm = small_llm(folder, enforce_eager=True)

    def kept(method, inputs, **kwargs):
        kwargs["truncate_prompt_tokens"] = 4
        outputs = method(inputs, greedy(1), tokenization_kwargs=kwargs)
        return [output.prompt_token_ids for output in outputs]

    assert kept(llm.generate, ["abcde", [START, *b"abcd"]]) == [[START, *b"de", EOS], [*b"abcd"]]
    assert kept(llm.generate, "abcde", add_special_tokens=False) == [[*b"bcde"]]
    assert kept(llm.chat, turn("Hi")) == [[START, *b"nt\n"]]
