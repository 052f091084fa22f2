"""Log-probabilities in the two shapes of OpenAI's API, and in vLLM's for a prompt."""

import codecs
from collections.abc import Iterable
from typing import Any

from turnout.outputs.request_output import Logprob, RequestOutput
from turnout.outputs.vocabulary import Vocabulary

Scores = dict[int, Logprob]
LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class LogprobWriter:
    """For one choice, whose tokens it is given in order."""

    def __init__(self, vocabulary: Vocabulary, top: int, as_ids: bool) -> None:
        self._vocabulary, self._top, self._as_ids = vocabulary, top, as_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0  # in characters of the choice's text

    def for_chat(self, tokens: Iterable[tuple[int, Scores]]) -> dict[str, Any]:
        def entry(token: int, score: Logprob) -> dict[str, Any]:
            return {
                "token": self._name(token),
                "logprob": _finite(score),
                "bytes": list(self._vocabulary.bytes(token)),
            }

        content = [
            entry(token, scores[token])
            | {"top_logprobs": [entry(*each) for each in _ranked(scores)[: self._top]]}
            for token, scores in tokens
        ]
        return {"content": content}

    def for_echo(
        self, tokens: Iterable[tuple[int, Scores | None]], text: str
    ) -> dict[str, list[Any]]:
        """Counted from the text's end, since a tokenizer may put a start token or a space before it."""
        columns = self.for_completion(tokens, skip_special=False)
        columns["text_offset"] = [
            max(offset + len(text) - self._offset, 0) for offset in columns["text_offset"]
        ]
        self._offset = len(text)
        return columns

    def for_completion(
        self, tokens: Iterable[tuple[int, Scores | None]], skip_special: bool
    ) -> dict[str, list[Any]]:
        """The first token of a prompt has no scores."""
        columns: dict[str, list[Any]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        for token, scores in tokens:
            top: dict[str, float] = {}
            for each, score in _ranked(scores or {}):
                top.setdefault(
                    self._name(each), _finite(score)
                )  # of two that read the same, the likelier
            row = self._name(token), scores and _finite(scores[token]), top or None, self._offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            if not (skip_special and token in self._vocabulary.special_ids):
                self._offset += len(self._decoder.decode(self._vocabulary.bytes(token)))
        return columns

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return self._vocabulary.bytes(token).decode()
        except UnicodeDecodeError:  # a part of a character, spelled as OpenAI does
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._vocabulary.bytes(token))


def prompt_logprobs(request: RequestOutput) -> list[Any]:
    return [
        scores
        and {token: vars(score) | {"logprob": _finite(score)} for token, score in scores.items()}
        for scores in request.prompt_logprobs or ()
    ]


def _ranked(scores: Scores) -> list[tuple[int, Logprob]]:
    return sorted(scores.items(), key=lambda item: -item[1].logprob)


def _finite(score: Logprob) -> float:
    return max(score.logprob, LOWEST)
