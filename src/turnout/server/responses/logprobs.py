"""Finds the tokens that spell a reply's text, whose log-probabilities the API returns."""

from turnout.outputs.processor import CompletionUpdate
from turnout.outputs.request_output import CompletionOutput
from turnout.outputs.vocabulary import Vocabulary
from turnout.server.openai.logprobs import LogprobWriter, output_logprobs
from turnout.server.schema import Json


class TextLogprobs:
    """Collects the log-probabilities of the text, without those of reasoning, calls and tags.

    A delta's text may have been held back from earlier tokens, so it is looked for in their bytes.
    """

    def __init__(self, vocabulary: Vocabulary, num_top: int) -> None:
        self._vocabulary = vocabulary
        self._writer = LogprobWriter(vocabulary, as_token_ids=False)
        self._num_top = num_top
        self._entries: list[Json] = []
        # The bytes that no delta has shown yet, and the position of the token that each is from.
        self._unshown = bytearray()
        self._positions: list[int] = []
        self._next_position = 0  # the tokens before it have an entry already, or need none

    def add(self, output: CompletionOutput, update: CompletionUpdate) -> None:
        """Collects the entries of the tokens that spell an update's text."""
        for position in update.token_range:
            token_bytes = self._vocabulary.bytes(output.token_ids[position])
            self._unshown += token_bytes
            self._positions += [position] * len(token_bytes)

        delta = update.delta
        if delta.text:
            start, end = self._locate(delta.text.encode())
            self._collect(output, self._positions[start:end])
            self._discard(end)
        elif delta.reasoning or delta.tool_calls:
            self._discard(len(self._unshown))

    def take(self) -> list[Json]:
        """Returns the entries that have been collected since the last call."""
        entries = self._entries
        self._entries = []
        return entries

    def _locate(self, text: bytes) -> tuple[int, int]:
        """Returns where a text lies in the unshown bytes. Before it may be tags and headers."""
        start = 0 if self._unshown.startswith(text) else self._unshown.rfind(text)
        if start < 0:  # it has a replacement character, or a separator that the parser added
            return max(len(self._unshown) - len(text), 0), len(self._unshown)
        return start, start + len(text)

    def _collect(self, output: CompletionOutput, positions: list[int]) -> None:
        if not positions:
            return
        token_range = range(max(positions[0], self._next_position), positions[-1] + 1)
        self._next_position = token_range.stop
        tokens = output_logprobs(output, token_range)
        self._entries += self._writer.for_chat(tokens, self._num_top)["content"]

    def _discard(self, num_bytes: int) -> None:
        del self._unshown[:num_bytes]
        del self._positions[:num_bytes]
