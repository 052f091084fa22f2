"""Decodes tokens one at a time, into the text that decoding them all at once gives.

The tokenizers library decodes; this file decides which tokens to hand it, and which text can no
longer change. The library's own DecodeStream cannot be flushed when a reply ends inside a
character, and its work grows with the square of a run of invalid bytes.
"""

from collections.abc import Sequence

from turnout.outputs.vocabulary import Vocabulary

REPLACEMENT = "\ufffd"
_MAX_WINDOW_TOKENS = 12
_NUM_KEPT_TOKENS = 4  # an unfinished UTF-8 character lies within the last three


class Detokenizer:
    """The incremental detokenizer of one completion. It decodes a window of the latest tokens."""

    def __init__(
        self, vocabulary: Vocabulary, prompt_token_ids: Sequence[int], skip_special_tokens: bool
    ) -> None:
        self.num_held_bytes = 0  # byte tokens at the window's end
        self._tokenizer = vocabulary.tokenizer
        self._byte_ids = vocabulary.byte_ids
        self._skipped_ids = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._window: list[int] = []
        self._read_offset = 0  # the characters of the window's text before it have been returned
        if any(map(self._has_text, prompt_token_ids)):
            self._window = list(vocabulary.lead_in)
            self._read_offset = vocabulary.lead_in_length

    def add(self, token_id: int) -> str:
        """Returns the text that this token makes final."""
        if not self._has_text(token_id):
            return ""
        self._window.append(token_id)
        if token_id in self._byte_ids:
            # One bad byte turns its whole run into replacement characters, so the run must end.
            self.num_held_bytes += 1
            return ""
        self.num_held_bytes = 0
        text = self._final_text()
        new_text = text[self._read_offset :]
        self._read_offset = len(text)
        if len(self._window) > _MAX_WINDOW_TOKENS:
            del self._window[:-_NUM_KEPT_TOKENS]
            self._read_offset = len(self._final_text())
        return new_text

    def rest(self) -> str:
        """Returns the text that `add` has held back, as it reads if no more tokens come."""
        return self._decode()[self._read_offset :]

    def _has_text(self, token_id: int) -> bool:
        if token_id in self._skipped_ids:
            return False
        # Embedding tables are padded beyond the tokenizer, so a model can pick an id with no token.
        return self._tokenizer.id_to_token(token_id) is not None

    def _final_text(self) -> str:
        """Returns the window's text, without what may be the start of a character."""
        return self._decode().removesuffix(REPLACEMENT)

    def _decode(self) -> str:
        text: str = self._tokenizer.decode(self._window, skip_special_tokens=False)
        return text
