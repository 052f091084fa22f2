"""Writes log-probabilities in OpenAI's chat and completion formats, and in vLLM's for a prompt."""

import codecs
from collections.abc import Iterable
from typing import Any

from turnout.outputs.request_output import CompletionOutput, Logprob, RequestOutput
from turnout.outputs.vocabulary import Vocabulary
from turnout.server.schema import Json

PositionLogprobs = dict[int, Logprob]  # the entries at one position, by token id
Columns = dict[str, list[Any]]  # the completion format: parallel lists with an item for each token
MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def output_logprobs(
    output: CompletionOutput, token_range: range
) -> list[tuple[int, PositionLogprobs]]:
    """Returns each token in `token_range` with the log-probabilities at its position."""
    assert output.logprobs is not None
    return [(output.token_ids[index], output.logprobs[index]) for index in token_range]


def prompt_logprobs_json(request_output: RequestOutput) -> list[dict[int, Json] | None]:
    """Returns vLLM's `prompt_logprobs` field."""
    return [
        None if logprobs is None else _position_json(logprobs)
        for logprobs in request_output.prompt_logprobs or ()
    ]


class LogprobWriter:
    """Writes one choice's log-probabilities. It tracks text offsets, so tokens come in order."""

    def __init__(self, vocabulary: Vocabulary, *, as_token_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._as_token_ids = as_token_ids
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text_offset = 0  # in characters of the choice's text

    def for_chat(self, tokens: Iterable[tuple[int, PositionLogprobs]], num_top: int | None) -> Json:
        """Returns the chat format, with the `num_top` likeliest tokens at each position, or all."""
        content = []
        for token_id, logprobs in tokens:
            entry = self._chat_entry(token_id, logprobs[token_id])
            entry["top_logprobs"] = [
                self._chat_entry(top_id, logprob)
                for top_id, logprob in _likeliest_first(logprobs)[:num_top]
            ]
            content.append(entry)
        return {"content": content}

    def for_completion(
        self, tokens: Iterable[tuple[int, PositionLogprobs | None]], *, skip_special: bool
    ) -> Columns:
        """Returns the completion format. The first token of a prompt has no log-probabilities."""
        columns: Columns = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        for token_id, logprobs in tokens:
            columns["tokens"].append(self._token_name(token_id))
            columns["token_logprobs"].append(_finite(logprobs[token_id]) if logprobs else None)
            columns["top_logprobs"].append(self._by_name(token_id, logprobs) if logprobs else None)
            columns["text_offset"].append(self._text_offset)
            if not (skip_special and token_id in self._vocabulary.special_ids):
                text = self._utf8_decoder.decode(self._vocabulary.bytes(token_id))
                self._text_offset += len(text)
        return columns

    def for_echo(self, request_output: RequestOutput, prompt_text: str) -> Columns:
        """Returns the completion format for an echoed prompt.

        Offsets are aligned with the text's end, since a tokenizer may put a start token or a space
        before the text. Such a start token is written as "", so that the tokens spell the text.
        """
        prompt_logprobs = request_output.prompt_logprobs or ()
        tokens = zip(request_output.prompt_token_ids, prompt_logprobs, strict=True)
        columns = self.for_completion(tokens, skip_special=False)
        shift = len(prompt_text) - self._text_offset
        for index, token_id in enumerate(request_output.prompt_token_ids):
            is_before_text = columns["text_offset"][index] + shift < 0
            if self._as_token_ids or not is_before_text:
                break
            if token_id in self._vocabulary.special_ids:
                columns["tokens"][index] = ""
        columns["text_offset"] = [max(offset + shift, 0) for offset in columns["text_offset"]]
        self._text_offset = len(prompt_text)
        return columns

    def _chat_entry(self, token_id: int, logprob: Logprob) -> Json:
        return {
            "token": self._token_name(token_id),
            "logprob": _finite(logprob),
            "bytes": list(self._vocabulary.bytes(token_id)),
        }

    def _by_name(self, chosen_id: int, logprobs: PositionLogprobs) -> dict[str, float]:
        """Returns log-probabilities by token name. If two share a name, the likelier wins.

        The chosen token is first, as in vLLM, and the others follow from the likeliest down.
        """
        by_name: dict[str, float] = {}
        for token_id, logprob in _likeliest_first(logprobs):
            by_name.setdefault(self._token_name(token_id), _finite(logprob))
        chosen_name = self._token_name(chosen_id)
        return {chosen_name: by_name[chosen_name], **by_name}

    def _token_name(self, token_id: int) -> str:
        if self._as_token_ids:
            return f"token_id:{token_id}"
        token_bytes = self._vocabulary.bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:  # it is a part of a character, which OpenAI spells like this
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def _position_json(logprobs: PositionLogprobs) -> dict[int, Json]:
    return {
        token_id: {**vars(logprob), "logprob": _finite(logprob)}
        for token_id, logprob in logprobs.items()
    }


def _likeliest_first(logprobs: PositionLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(logprobs.items(), key=lambda item: -item[1].logprob)


def _finite(logprob: Logprob) -> float:
    return max(logprob.logprob, MIN_LOGPROB)
