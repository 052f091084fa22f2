"""Chooses the positions in a prompt at which a hybrid model's recurrent state is saved.

Recurrent state cannot be rewound, so a later prompt can only start where a snapshot was taken. Each
takes as much memory as thousands of tokens of KV cache, and a prefill chunk must end there. So they
go only where another prompt is likely to diverge from this one.
"""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SnapshotPolicy:
    """The tokens and the distances that decide where snapshots go."""

    end_of_message_ids: Collection[int] = ()
    reasoning_start_id: int | None = None
    # A chat's next turn lacks the last few tokens of this prompt, such as an empty think block.
    tail_tokens: int = 8
    # A snapshot that would save less than this is not worth the extra step.
    min_saved_tokens: int = 128
    # A prompt that takes several steps anyway gets a snapshot between them, at most this often.
    interval_tokens: int = 4096

    def likely_branch_points(self, token_ids: list[int], num_cached_tokens: int) -> list[int]:
        """Returns how many of a prompt's tokens later prompts are likely to share.

        Other chats share the first message, if it is a system prompt. A prompt that starts beyond
        that point leaves it out, so that only new chats keep its snapshot from being evicted. After
        the user's next message, the template drops all the reasoning that this prompt has. Any
        other continuation shares all but the tail.
        """
        points = [max(len(token_ids) - self.tail_tokens, 0)]
        first_message_end = _first_index(token_ids, self.end_of_message_ids)
        if first_message_end is not None and first_message_end >= num_cached_tokens:
            points.append(first_message_end)
        if self.reasoning_start_id is not None:
            reasoning_start = _first_index(token_ids, [self.reasoning_start_id])
            if reasoning_start is not None:
                points.append(reasoning_start)
        return points


def _first_index(token_ids: list[int], wanted_ids: Collection[int]) -> int | None:
    """Returns the index of the first wanted token, or None if there is none."""
    indices = []
    for wanted_id in wanted_ids:
        with contextlib.suppress(ValueError):
            indices.append(token_ids.index(wanted_id))
    return min(indices, default=None)
