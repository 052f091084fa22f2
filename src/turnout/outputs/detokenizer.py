"""Text from tokens, one at a time, equal to what decoding them all at once gives.

The tokenizers library decodes; this file decides which tokens to hand it, and which text can no longer change.
Its own DecodeStream cannot be flushed when a reply ends inside a character, and its work grows with the square of
a run of invalid bytes.
"""

from collections.abc import Sequence

from turnout.outputs.vocabulary import Vocabulary

REPLACEMENT = "\ufffd"
_KEPT = 4  # tokens: an unfinished UTF-8 character lies within the last three
_WINDOW = 12


class Detokenizer:
    def __init__(
        self, vocabulary: Vocabulary, prompt_token_ids: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._byte_ids = vocabulary.byte_ids
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        continues_text = any(map(self._has_text, prompt_token_ids))
        self._window = list(vocabulary.lead_in) if continues_text else []
        self._given = (
            vocabulary.lead_in_length if continues_text else 0
        )  # characters of the window's text
        self.num_held_bytes = 0  # byte tokens at the window's end

    def add(self, token_id: int) -> str:
        """The text that this token settles."""
        if not self._has_text(token_id):
            return ""
        self._window.append(token_id)
        if (
            token_id in self._byte_ids
        ):  # one bad byte turns its whole run into replacement characters
            self.num_held_bytes += 1
            return ""
        self.num_held_bytes = 0
        text = self._settled()
        new, self._given = text[self._given :], len(text)
        if len(self._window) > _WINDOW:
            del self._window[:-_KEPT]
            self._given = len(self._settled())
        return new

    def rest(self) -> str:
        """The text that `add` has held back, as it reads if no more tokens come."""
        return self._decode()[self._given :]

    def _has_text(self, token_id: int) -> bool:
        # Embedding tables are padded beyond the tokenizer, so a model can pick an id that stands for nothing.
        return token_id not in self._skipped and self._tokenizer.id_to_token(token_id) is not None

    def _settled(self) -> str:
        return self._decode().removesuffix(REPLACEMENT)  # it may be the start of a character

    def _decode(self) -> str:
        text: str = self._tokenizer.decode(self._window, skip_special_tokens=False)
        return text
