"""Lays out text and media as tokens, with their M-RoPE positions in time, height and width."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnout.multimodal.items import MediaItem, Placeholder


class Segment(NamedTuple):
    """A run of tokens.

    Its indices and positions count from its own start, so it can go anywhere in a prompt.
    """

    token_ids: list[int]
    positions: NDArray[np.int64]  # [3, tokens]
    placeholders: list[Placeholder]
    next_position: int  # of whatever follows the segment


def text(token_ids: Sequence[int], placeholders: Iterable[Placeholder] = ()) -> Segment:
    """Returns a segment in which all three axes advance together."""
    positions = np.tile(np.arange(len(token_ids)), (3, 1))
    return Segment(list(token_ids), positions, list(placeholders), len(token_ids))


def audio(windows: Sequence[MediaItem], token_id: int) -> Segment:
    """Returns the segment of an audio clip, whose positions advance as those of text do."""
    placeholders = _consecutive_placeholders(windows)
    return text([token_id] * placeholders[-1].stop, placeholders)


def vision(
    steps: Sequence[MediaItem], grid: tuple[int, int], token_id: int, times: Iterable[int] = (0,)
) -> Segment:
    """Returns the segment of an image or a video.

    A token's position is (its step's time, row, column). Text resumes after the largest of them.
    """
    rows, columns = grid
    axes = np.meshgrid(list(times), np.arange(rows), np.arange(columns), indexing="ij")
    positions = np.array(axes).reshape(3, -1)
    return Segment(
        token_ids=[token_id] * positions.shape[1],
        positions=positions,
        placeholders=_consecutive_placeholders(steps),
        next_position=int(positions.max()) + 1,
    )


def join(segments: Iterable[Segment]) -> Segment:
    """Returns the segments one after another, as one."""
    token_ids: list[int] = []
    positions = []
    placeholders = []
    next_position = 0
    for segment in segments:
        placeholders += [placeholder.moved(len(token_ids)) for placeholder in segment.placeholders]
        token_ids += segment.token_ids
        positions.append(segment.positions + next_position)
        next_position += segment.next_position
    return Segment(token_ids, np.concatenate(positions, axis=1), placeholders, next_position)


def interleave(video: Segment, track: Segment, chunk_size: int, marks: tuple[int, int]) -> Segment:
    """Returns a video and its audio track in alternating chunks, the video first.

    Both start at one origin, and a chunk covers `chunk_size` positions in time. The track's marks
    share their positions with the video's marks, which stand just outside this segment.
    """
    num_video_tokens = len(video.token_ids)
    # As in transformers, a video token is at most one chunk after the token before it, even if its
    # step is several chunks later.
    indices = np.arange(num_video_tokens)
    video_chunks = np.minimum.accumulate(video.positions[0] // chunk_size - indices) + indices
    track_chunks = track.positions[0] // chunk_size
    order = np.argsort(np.concatenate([video_chunks, track_chunks]), kind="stable")
    token_ids = np.array(video.token_ids + track.token_ids)[order].tolist()
    positions = np.concatenate([video.positions, track.positions], axis=1)[:, order]

    new_indices = np.argsort(order) + 1  # after the opening mark
    placeholders = []
    for placeholder in video.placeholders:
        placeholders += _scatter(placeholder, new_indices[:num_video_tokens])
    for placeholder in track.placeholders:
        placeholders += _scatter(placeholder, new_indices[num_video_tokens:])
    placeholders.sort(key=lambda placeholder: placeholder.start)

    # Also as in transformers, text resumes after the last chunk, although an earlier one may have
    # reached further.
    ends_with_video = order[-1] < num_video_tokens
    if ends_with_video:
        last_chunk = video.positions[:, video_chunks == video_chunks[-1]]
        next_position = int(last_chunk.max()) + 1
    else:
        next_position = track.next_position
    positions = np.column_stack([np.full(3, -1), positions, np.full(3, next_position)])
    return Segment([marks[0], *token_ids, marks[1]], positions, placeholders, next_position)


def _consecutive_placeholders(items: Sequence[MediaItem]) -> list[Placeholder]:
    """Returns a placeholder for each item, with no tokens between them."""
    placeholders = []
    start = 0
    for item in items:
        placeholders.append(Placeholder(item, start, start + item.tokens))
        start += item.tokens
    return placeholders


def _scatter(placeholder: Placeholder, new_indices: NDArray[np.int64]) -> list[Placeholder]:
    """Returns the runs that a placeholder becomes when token i moves to `new_indices[i]`."""
    indices = new_indices[placeholder.start : placeholder.stop]
    run_starts = np.flatnonzero(np.diff(indices) > 1) + 1
    bounds = [0, *run_starts.tolist(), len(indices)]
    return [
        Placeholder(placeholder.item, int(indices[first]), int(indices[stop - 1]) + 1, first)
        for first, stop in itertools.pairwise(bounds)
    ]
