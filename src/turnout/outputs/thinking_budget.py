"""Ends a completion's reasoning when it has used its `thinking_token_budget`.

A reply format describes its `Reasoning`. The engine sees only which tokens must come next.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from turnout.outputs.delta import Delta
from turnout.outputs.vocabulary import Vocabulary

TokenRun = tuple[int, ...]


class ReasoningParser(Protocol):
    """A parser that follows a completion's reasoning."""

    @property
    def num_reasoning_tokens(self) -> int:
        """How many of the tokens so far are reasoning, without the markers around it."""

    @property
    def in_reasoning(self) -> bool:
        """Whether the reply is in its reasoning, and not in the middle of a call there."""

    @property
    def is_past_reasoning(self) -> bool:
        """Whether no more reasoning can come."""

    def add(self, token_id: int, delta: Delta) -> None:
        """Reads the completion's next token."""


class Reasoning(NamedTuple):
    """How the reasoning of one request's replies is found and ended. It can be pickled."""

    make_parser: Callable[[Vocabulary], ReasoningParser]
    # The runs of tokens that end it, among which the model chooses. None is the start of another.
    endings: tuple[TokenRun, ...]
    num_prompt_tokens: int = 0  # of the reasoning that the prompt leaves open


def count_after_last(token_ids: Sequence[int], marker_id: int) -> int:
    """Returns how many tokens follow the last `marker_id`, or 0 if there is none."""
    counts = (count for count, token_id in enumerate(reversed(token_ids)) if token_id == marker_id)
    return next(counts, 0)


class ThinkingBudget:
    """Follows one completion, and forces an ending on its reasoning once the budget is spent."""

    def __init__(
        self, reasoning: Reasoning, budget: int, end_phrase: TokenRun, vocabulary: Vocabulary
    ) -> None:
        """`end_phrase` is written before a forced ending, as the last words of the reasoning."""
        self._reasoning = reasoning
        self._max_tokens = budget - reasoning.num_prompt_tokens
        self._end_phrase = end_phrase
        self._vocabulary = vocabulary
        self._parser: ReasoningParser | None = None  # made at first use, so waiting costs nothing
        self._num_parsed = 0
        self._forced: list[TokenRun] = []  # what is left of each ending that is under way

    def __call__(self, output: list[int]) -> Collection[int]:
        """Returns the tokens of which one must follow `output`, or none if any token may.

        `output` must extend that of the last call. If it does not take a forced token, which a
        grammar may forbid in the middle of a character, the ending begins again.
        """
        if self._parser is None:
            self._parser = self._reasoning.make_parser(self._vocabulary)
        parser = self._parser
        for token_id in output[self._num_parsed :]:
            self._forced = [run[1:] for run in self._forced if run[0] == token_id and len(run) > 1]
            if not parser.is_past_reasoning:
                parser.add(token_id, Delta(0))
        self._num_parsed = len(output)

        is_spent = parser.num_reasoning_tokens >= self._max_tokens
        if is_spent and parser.in_reasoning and not self._forced:
            self._forced = [self._end_phrase + ending for ending in self._reasoning.endings]
        return {run[0] for run in self._forced}
