"""How text and media are laid out as tokens, with their positions in time, height and width."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.multimodal.items import MediaItem, Placeholder


class Segment(NamedTuple):
    """A run of tokens. Its indices and positions count from its own start, so it can go anywhere in a prompt."""

    token_ids: list[int]
    positions: NDArray[np.int64]  # [3, tokens]
    spans: list[Placeholder]
    next: int  # the position of what follows


def text(token_ids: Sequence[int], spans: Iterable[Placeholder] = ()) -> Segment:
    """All three axes advance together."""
    return Segment(
        list(token_ids), np.tile(np.arange(len(token_ids)), (3, 1)), list(spans), len(token_ids)
    )


def sound(windows: Sequence[MediaItem], token_id: int) -> Segment:
    """It advances as text does."""
    spans = _in_a_row(windows)
    return text([token_id] * spans[-1].stop, spans)


def pictures(
    steps: Sequence[MediaItem], grid: tuple[int, int], token_id: int, times: Iterable[int] = (0,)
) -> Segment:
    """An image or a video. A token is at (its step's time, row, column), and text resumes after the largest."""
    positions = np.array(np.meshgrid(list(times), *map(np.arange, grid), indexing="ij")).reshape(
        3, -1
    )
    return Segment(
        [token_id] * positions.shape[1], positions, _in_a_row(steps), int(positions.max()) + 1
    )


def join(passages: Iterable[Segment]) -> Segment:
    token_ids: list[int] = []
    positions, spans, origin = [], [], 0
    for each in passages:
        spans += [span.moved(len(token_ids)) for span in each.spans]
        token_ids += each.token_ids
        positions.append(each.positions + origin)
        origin += each.next
    return Segment(token_ids, np.concatenate(positions, axis=1), spans, origin)


def interleave(video: Segment, track: Segment, turn: int, marks: tuple[int, int]) -> Segment:
    """A video and its sound share one origin, and take turns of `turn` positions of time, the video first.

    The sound's marks share their positions with the video's, which stand just outside this passage.
    """
    index = np.arange(len(video.token_ids))
    # As in transformers, a token is at most one turn after the one before it, even if its step is several later.
    video_turns = np.minimum.accumulate(video.positions[0] // turn - index) + index
    order = np.argsort(np.concatenate([video_turns, track.positions[0] // turn]), kind="stable")
    token_ids = np.array(video.token_ids + track.token_ids)[order].tolist()
    positions = np.concatenate([video.positions, track.positions], axis=1)[:, order]
    places = np.argsort(order) + 1  # after the opening mark
    spans = [part for span in video.spans for part in _scattered(span, places)]
    spans += [part for span in track.spans for part in _scattered(span, places[len(index) :])]
    # Also as in transformers, text resumes after the last turn, although an earlier one may have reached further.
    last_turn = video.positions[:, video_turns == video_turns[-1]]
    end = int(last_turn.max()) + 1 if order[-1] < len(index) else track.next
    positions = np.column_stack([np.full(3, -1), positions, np.full(3, end)])
    return Segment(
        [marks[0], *token_ids, marks[1]], positions, sorted(spans, key=lambda span: span.start), end
    )


def _in_a_row(pieces: Sequence[MediaItem]) -> list[Placeholder]:
    stops = np.cumsum([piece.tokens for piece in pieces]).tolist()
    return [
        Placeholder(piece, stop - piece.tokens, stop)
        for piece, stop in zip(pieces, stops, strict=True)
    ]


def _scattered(span: Placeholder, places: NDArray[np.int64]) -> list[Placeholder]:
    """The runs that a span becomes when token i moves to places[i]."""
    own = places[span.start : span.stop]
    cuts = [0, *(np.flatnonzero(np.diff(own) > 1) + 1).tolist(), len(own)]
    return [
        Placeholder(span.item, int(own[a]), int(own[b - 1]) + 1, a)
        for a, b in itertools.pairwise(cuts)
    ]
