"""The memory that the towers need. It goes by the largest media item, not by the prompt."""

from typing import NamedTuple

from turnout.config.allowed_media import AllowedMedia
from turnout.config.towers import BlockConfig, audio_tokens

# On an H100, Qwen3-VL-4B's tower gains only 4% by taking twice as many tokens at once.
_FULL_BATCH_TOKENS = 4096
_MIN_PIXELS = 512 * 512  # below this, shrinking images is worse than refusing to start
_AUDIO_ROWS_PER_TOKEN = 3  # it is 2, except in the shortest clips


class MediaMemory(NamedTuple):
    """The limits on media, and the memory that those take."""

    allowed: AllowedMedia
    max_batch_tokens: int  # that a tower encodes at once
    max_cached_tokens: int  # whose features are kept
    num_values: int  # that are in memory at once, at most


def plan_media_memory(
    allowed: AllowedMedia, hidden_size: int, max_model_len: int, step_tokens: int, max_values: int
) -> MediaMemory:
    """Returns limits that fit in `max_values`, or else the smallest that are possible.

    The largest image is halved while that helps, unless the user has chosen its size.
    """
    best = _memory_for(allowed, hidden_size, max_model_len, step_tokens)
    if not allowed.vision or allowed.options.max_pixels:
        return best
    min_pixels = max(_MIN_PIXELS, allowed.vision.min_pixels)
    pixels = allowed.max_pixels // 2
    while best.num_values > max_values and pixels >= min_pixels:
        smaller = _memory_for(
            allowed.with_max_pixels(pixels), hidden_size, max_model_len, step_tokens
        )
        if smaller.num_values < best.num_values:
            best = smaller
        pixels //= 2
    return best


def _memory_for(
    allowed: AllowedMedia, hidden_size: int, max_model_len: int, step_tokens: int
) -> MediaMemory:
    if not allowed.vision and not allowed.audio:
        return MediaMemory(allowed, 0, 0, 0)

    image_tokens = 0
    audio_window_tokens = 0
    activations_per_token = 0
    num_levels = 1
    if allowed.vision:
        vision = allowed.vision
        image_tokens = min(max(allowed.max_pixels // vision.token_side**2, 1), max_model_len)
        activations_per_token = vision.merge_size**2 * _activations_per_row(vision.block)
        num_levels += len(vision.deepstack_blocks)
    if allowed.audio:
        audio_window_tokens = audio_tokens(allowed.audio.window)
        audio_activations = _AUDIO_ROWS_PER_TOKEN * _activations_per_row(allowed.audio.block)
        activations_per_token = max(activations_per_token, audio_activations)

    batch_tokens = max(image_tokens, audio_window_tokens, min(step_tokens, _FULL_BATCH_TOKENS))
    cached_tokens = max(image_tokens + audio_window_tokens, step_tokens)
    feature_tokens = batch_tokens + cached_tokens + 2 * step_tokens
    num_values = batch_tokens * activations_per_token + feature_tokens * num_levels * hidden_size
    return MediaMemory(allowed, batch_tokens, cached_tokens, num_values)


def _activations_per_row(block: BlockConfig) -> int:
    """Returns how many values a tower's block holds at once for each of its rows."""
    mlp_copies = 2 if block.activation else 3  # a gated MLP has a third
    return mlp_copies * block.intermediate_size + 8 * block.hidden_size
