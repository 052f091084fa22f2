"""Turns `bad_words` and `thinking_token_budget` into rules about tokens, for the engine's masks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from turnout.config.sampling import SamplingParams
from turnout.errors import InputError
from turnout.outputs.parse_options import ParseOptions
from turnout.outputs.reply_format import ReplyFormat
from turnout.outputs.thinking_budget import Reasoning, TokenRun
from turnout.prompts.chat import check_text
from turnout.prompts.errors import FieldError
from turnout.validation import short_repr

MAX_BAD_WORD_TOKENS = 32  # each length of word is one more look-up at every step


class ReplyRules(NamedTuple):
    """What a request's replies must keep to, apart from a grammar. It can be pickled."""

    bad_words: tuple[TokenRun, ...] = ()
    reasoning: Reasoning | None = None  # set if it has a budget


NO_RULES = ReplyRules()


def describe_rules(
    reply_format: ReplyFormat,
    prompt_token_ids: Sequence[int],
    params: SamplingParams,
    options: ParseOptions,
    bad_words: tuple[TokenRun, ...],
) -> ReplyRules:
    """Returns the rules for the replies to one prompt. `bad_words` are from `encode_bad_words`."""
    if params.thinking_token_budget is None:
        return ReplyRules(bad_words)
    if params.structured_outputs:
        if reply_format.open_turn(prompt_token_ids, options) is None:
            return ReplyRules(bad_words)  # the grammar makes all of the reply its answer
        options = replace(options, constrains_answer=True)
    return ReplyRules(bad_words, reply_format.find_reasoning(prompt_token_ids, options))


def encode_bad_words(reply_format: ReplyFormat, params: SamplingParams) -> tuple[TokenRun, ...]:
    """Returns the tokens of each bad word, both at the start of a text and after a space."""
    if not params.bad_words:
        return ()
    texts = []
    for word in params.bad_words:
        bare = check_text(word).lstrip() or word
        texts += [bare, f" {bare}"]
    encodings = reply_format.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    words = [tuple(encoding.ids) for encoding in encodings]

    for text, word_ids in zip(texts[::2], words[::2], strict=True):
        if not 1 <= len(word_ids) <= MAX_BAD_WORD_TOKENS:
            problem = (
                f"{short_repr(text)} has {len(word_ids)} tokens, "
                f"but a word must have from 1 to {MAX_BAD_WORD_TOKENS}"
            )
            raise FieldError.at("bad_words", problem)
    allowed_token_ids = params.allowed_token_ids
    if allowed_token_ids:
        always_banned = {word_ids[0] for word_ids in words if len(word_ids) == 1}
        if always_banned.issuperset(allowed_token_ids):
            raise FieldError.at("bad_words", "every one of allowed_token_ids is a bad word")
    return tuple(dict.fromkeys(filter(None, words)))


def encode_end_phrase(reply_format: ReplyFormat, reasoning_config: Mapping[str, Any]) -> TokenRun:
    """Returns the tokens that `reasoning_end_str` puts before the end of the reasoning.

    Raises InputError if the config names other markers than the model's own.
    """
    start = reasoning_config.get("reasoning_start_str") or ""
    end = reasoning_config.get("reasoning_end_str") or ""
    if not start and not end:
        return ()
    if reply_format.reasoning_markers is None:
        raise InputError("reasoning_config cannot be used: this model has no reasoning markers")
    own_start, own_end = reply_format.reasoning_markers
    if start and start != own_start:
        raise InputError(
            f"reasoning_config's reasoning_start_str must be {own_start!r} for this model, "
            f"not {short_repr(start)}"
        )
    if end and not end.endswith(own_end):
        raise InputError(
            f"reasoning_config's reasoning_end_str must end in {own_end!r} for this model, "
            f"but it is {short_repr(end)}"
        )
    phrase = end.removesuffix(own_end)
    if own_end in phrase:
        raise InputError(f"reasoning_config's reasoning_end_str must have only one {own_end!r}")
    return tuple(reply_format.tokenizer.encode(phrase, add_special_tokens=False).ids)
