"""Converts any kind of pixel to 8-bit sRGB, the way a viewer shows it on a white page."""

import io
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

RGB_BYTES = 4  # of a pixel, as Pillow stores any that has several bands
_STRIP_PIXELS = 1 << 18
_BYTES_PER_STRIP_PIXEL = 24  # of the intermediate images and arrays together


def to_srgb(image: Image.Image) -> Image.Image:
    """Returns the image itself if it needs no change, else a new one.

    It is converted in strips, so that the intermediate copies stay small.
    """
    if is_srgb(image):
        return image
    white = _white_level(image)
    result = Image.new("RGB", image.size)
    for box in _strips(image):
        result.paste(_convert(image.crop(box), white), box)
    return result


def conversion_bytes(pixels: int) -> int:
    """Returns the most memory that `to_srgb` takes, with its result."""
    return RGB_BYTES * pixels + _BYTES_PER_STRIP_PIXEL * min(pixels, _STRIP_PIXELS)


def is_srgb(image: Image.Image) -> bool:
    """Returns whether an image needs no conversion. Its pixels need not be loaded."""
    if image.mode != "RGB" or image.has_transparency_data:
        return False
    return _transform_of(image, "RGB") is None


def _strips(image: Image.Image) -> Iterator[tuple[int, int, int, int]]:
    """Yields the boxes of horizontal strips that cover the image."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield 0, top, image.width, min(top + rows, image.height)


def _convert(strip: Image.Image, white: int | None) -> Image.Image:
    """Returns one strip in sRGB. `white` is the white level of deep greyscale."""
    image = strip if white is None else _to_8_bits(strip, white)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode.removesuffix("A"))
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    transform = _transform_of(strip, image.mode)
    if transform:
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    background = Image.new("RGB", image.size, "white")
    return Image.composite(image, background, alpha)


def _white_level(image: Image.Image) -> int | None:
    """Returns the value of white in deep greyscale, or None for other kinds of pixel."""
    if not image.mode.startswith(("I", "F")):
        return None
    if image.mode.startswith("I;16"):
        return 65535
    # 32-bit pixels do not say what their range is. The margin is for resampling, which overshoots.
    brightest = max(_values(image.crop(box)).max() for box in _strips(image))
    for level in (1, 255) if image.mode == "F" else (255,):
        if brightest <= 1.5 * level:
            return level
    return 65535


def _values(image: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.array(image, dtype=np.float32), copy=False)


def _to_8_bits(image: Image.Image, white: int) -> Image.Image:
    """Scales deep greyscale to 8 bits, which Pillow's own conversion would clip to white."""
    values = _values(image)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))


def _transform_of(image: Image.Image, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform to sRGB for the image's profile, once its pixels are in `mode`."""
    profile = image.info.get("icc_profile")
    return _transform(profile, mode) if isinstance(profile, bytes) else None


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from an ICC profile to sRGB, or None if none is needed or possible.

    A profile may be broken, be for another kind of pixel, or be sRGB under one of its many names.
    """
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # The transform is kept only if it changes one of 216 evenly spread colours.
    cube = np.indices((6, 6, 6), dtype=np.uint8).reshape(3, 1, -1).T * np.uint8(51)
    sample = Image.fromarray(cube).convert(mode)
    change = np.array(transform.apply(sample), dtype=int) - np.array(sample.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
