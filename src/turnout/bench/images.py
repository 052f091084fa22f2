"""What an image of a workload comes to in a prompt."""

from turnout.config.allowed_media import AllowedMedia
from turnout.multimodal.image import Resizer


def why_no_images(media: AllowedMedia) -> str | None:
    if "image" not in media.placeholders:
        return "the model takes only text"
    return "limit_mm_per_prompt switches images off" if media.counts.get("image") == 0 else None


def image_tokens(media: AllowedMedia, size: tuple[int, int]) -> int:
    """Without the two that mark its start and end. `size` is its width and height."""
    vision = media.vision
    assert vision
    rows, columns = Resizer(vision.token_side, vision.min_pixels, vision.max_pixels).grid(*size)
    return rows * columns
