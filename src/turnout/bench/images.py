"""Says whether a workload can have images, and how many tokens one takes."""

from turnout.config.allowed_media import AllowedMedia
from turnout.multimodal.image import Resizer


def why_no_images(media: AllowedMedia) -> str | None:
    """Returns why the engine takes no images, or None if it does."""
    if "image" not in media.placeholders:
        return "the model takes only text"
    if media.counts.get("image") == 0:
        return f"{media.counts_setting} switches images off"
    return None


def image_tokens(media: AllowedMedia, size: tuple[int, int]) -> int:
    """Returns the tokens of an image of this width and height, without the two marks around it."""
    vision = media.vision
    assert vision
    rows, columns = Resizer(vision.token_side, vision.min_pixels, vision.max_pixels).grid(*size)
    return rows * columns
