"""Any kind of pixel as 8-bit sRGB, the way a viewer shows it on a white page."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms


def to_srgb(image: Image.Image) -> Image.Image:
    """The image itself if it needs no change, else a new one."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode.removesuffix("A"))
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _transform(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale, which Pillow's own conversion clips to white."""
    values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False)
    white = 65535
    if not image.mode.startswith("I;16"):  # 32-bit pixels do not say what their range is
        ranges = (1, 255) if image.mode == "F" else (255,)
        # The margin is for resampling, which overshoots.
        white = next((top for top in ranges if values.max() <= 1.5 * top), white)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is broken, is for another kind of pixel, or is sRGB under any of its many names."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    cube = np.indices((6, 6, 6), dtype=np.uint8).reshape(3, 1, -1).T * np.uint8(51)
    sample = Image.fromarray(cube).convert(mode)
    change = np.array(transform.apply(sample), dtype=int) - np.array(sample.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
