"""The memory that the towers need. They take media in pieces, so it goes by the largest piece and not by length."""

from typing import NamedTuple

from turnout.config.allowed_media import AllowedMedia
from turnout.config.audio import audio_tokens
from turnout.config.towers import BlockConfig

_FULL_PASS = 4096  # tokens. On an H100, Qwen3-VL-4B's tower gains only 4% by taking twice as many.
_MIN_PIXELS = 512 * 512  # below this, shrinking images is worse than refusing to start
_AUDIO_ROWS = 3  # for each token. It is 2, except in the shortest clips.


class MediaLimits(NamedTuple):
    allowed: AllowedMedia
    pass_tokens: int  # that a tower takes at once
    kept_tokens: int  # whose features are kept
    values: int  # that are in memory at once, at most


def fit_media(
    allowed: AllowedMedia, hidden_size: int, max_length: int, step_tokens: int, room: int
) -> MediaLimits:
    """To fit in `room` values, the largest image is halved while that helps, unless the user has chosen its size."""
    best = _limits(allowed, hidden_size, max_length, step_tokens)
    if allowed.vision and not allowed.options.max_pixels:
        pixels = allowed.largest
        while best.values > room and (pixels := pixels // 2) >= max(
            _MIN_PIXELS, allowed.vision.min_pixels
        ):
            smaller = _limits(allowed.capped(pixels), hidden_size, max_length, step_tokens)
            best = min(best, smaller, key=lambda each: each.values)
    return best


def _limits(
    allowed: AllowedMedia, hidden_size: int, max_length: int, step_tokens: int
) -> MediaLimits:
    vision, audio = allowed.vision, allowed.audio
    if not vision and not audio:
        return MediaLimits(allowed, 0, 0, 0)
    picture = min(max(allowed.largest // vision.token_side**2, 1), max_length) if vision else 0
    window = audio_tokens(audio.window) if audio else 0
    pass_tokens, kept_tokens = (
        max(picture, window, min(step_tokens, _FULL_PASS)),
        max(picture + window, step_tokens),
    )
    seeing = vision.merge_size**2 * _row_values(vision.block) if vision else 0
    hearing = _AUDIO_ROWS * _row_values(audio.block) if audio else 0
    levels = 1 + (len(vision.deepstack_blocks) if vision else 0)
    features = (pass_tokens + kept_tokens + 2 * step_tokens) * levels * hidden_size
    return MediaLimits(
        allowed, pass_tokens, kept_tokens, pass_tokens * max(seeing, hearing) + features
    )


def _row_values(block: BlockConfig) -> int:
    return (2 if block.activation else 3) * block.inner + 8 * block.size
