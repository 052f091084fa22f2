"""Reads an image, in whatever form it was given, and resizes it to a whole number of tokens."""

import io
import math
import os
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import (
    ExifTags,
    Image,
    ImageFile,
    ImageMode,
    JpegImagePlugin,
    PngImagePlugin,
    UnidentifiedImageError,
)

from turnout.config.media import MediaOptions
from turnout.config.towers import VisionConfig
from turnout.errors import InputError, MediaError
from turnout.multimodal import segments
from turnout.multimodal.colors import RGB_BYTES, conversion_bytes, is_srgb, to_srgb
from turnout.multimodal.io import name_with_path, open_path
from turnout.multimodal.items import MediaItem
from turnout.multimodal.memory import MemoryEstimate, reserve_memory
from turnout.multimodal.segments import Segment
from turnout.validation import one_line

MAX_PIXELS = 178_956_970  # where Pillow itself refuses
# For 200-megapixel phones: past MAX_PIXELS, a JPEG is decoded at half its size.
MAX_JPEG_PIXELS = 256_000_000
MAX_ASPECT_RATIO = 200  # as in Qwen's own preprocessing
_LOW_DETAIL_PIXELS = 512 * 512  # as in OpenAI's API
# Pillow knows more formats, but few of them hold photos, and it hands some to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_DELEGATED_FORMATS = ("EPS", "WMF", "IPTC")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Bytes a pixel that a format's decoder takes beside the image, as measured: canvases, planes of
# samples, or a TIFF's one strip. Those in the second table are for each band.
_DECODER_BYTES = {"WEBP": 14, "TIFF": 12, "PPM": 7, "AVIF": 3, "HEIF": 3, "GIF": 3, "BMP": 2}
_DECODER_BYTES_PER_BAND = {"JPEG2000": 6, "AVIF": 3, "HEIF": 3}
# A PIL image reads its file on first use, which two threads must not do at once. An image's
# address chooses its lock, and a prime number of locks spreads addresses evenly.
_READ_LOCKS = [threading.Lock() for _ in range(61)]

# Editors' XMP histories outgrow Pillow's 1 MB for a chunk. Its limit for all of a file's text still
# holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


@dataclass(frozen=True)
class LowDetailImage:
    """An image whose message asks for OpenAI's `detail: "low"`."""

    source: object


class ImageInput:
    """One image of a prompt. It is planned from its header, and only `expand` decodes it."""

    def __init__(
        self, source: object, name: str, vision: VisionConfig, options: MediaOptions
    ) -> None:
        min_pixels = options.min_pixels or vision.min_pixels
        max_pixels = options.max_pixels or vision.max_pixels
        if isinstance(source, LowDetailImage):
            source = source.source
            max_pixels = min(max_pixels, _LOW_DETAIL_PIXELS)
        self.source = source
        self._vision = vision
        self._image = ImageSource(source, name)
        self._resizer = Resizer(vision.token_side, min_pixels, max_pixels)
        self.cache_key = self._resizer  # all that decides the result, apart from the source
        self.header = self._image.header()
        self._grid = self._resizer.grid(*self.header.size)
        self.num_tokens = math.prod(self._grid)
        self.decoded_pixels = math.prod(self.header.size)

    def estimate_memory(self) -> MemoryEstimate:
        """Returns the memory that `expand` takes to decode the image and then to resize it."""
        resizing = estimate_resize_memory(self.header.size, self._grid, self._vision.token_side)
        working = max(self.header.peak_bytes, self.header.result_bytes + resizing.working)
        return MemoryEstimate(working, resizing.decoded)

    def expand(self) -> Segment:
        """Decodes and resizes the image, and returns its tokens."""
        image = self._image.decode()
        grid = self._resizer.grid(*image.size)  # anew, since decoding may have turned the image
        item = resize_frames([image], grid, self._vision.token_side, self._vision.resample)
        return segments.vision([item], grid, self._vision.image_token_id)


@dataclass(frozen=True)
class Resizer:
    """Chooses the size, in whole tokens, of an image or of a video's frames."""

    token_side: int  # pixels on each side of the square that one token covers
    min_pixels: int
    max_pixels: int  # wins over min_pixels, because memory is set aside by it
    num_frames: int = 1  # the bounds are for so many frames together

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the rows and columns of tokens.

        They are those of Qwen's `smart_resize`, except where that would exceed `max_pixels`.
        """
        side = self.token_side
        pixels = self.num_frames * height * width
        pixels_per_token = self.num_frames * side**2
        rows = round(height / side)
        columns = round(width / side)

        rounded_pixels = rows * columns * pixels_per_token
        if rounded_pixels < self.min_pixels and rounded_pixels <= self.max_pixels:
            growth = math.sqrt(self.min_pixels / pixels)
            rows = math.ceil(height * growth / side)
            columns = math.ceil(width * growth / side)

        if rows * columns * pixels_per_token > self.max_pixels:
            shrink = math.sqrt(pixels / self.max_pixels)
            # Where the short side stops at one token, the long side has to give way.
            max_tokens = max(1, self.max_pixels // pixels_per_token)
            rows = min(max_tokens, max(1, math.floor(height / shrink / side)))
            columns = min(max_tokens, max(1, math.floor(width / shrink / side)))
        return rows, columns


def resize_frames(
    frames: Sequence[Image.Image],
    grid: tuple[int, int],
    token_side: int,
    resample: int = Image.Resampling.BICUBIC,
) -> MediaItem:
    """Resizes an image, or the frames of one step of a video, to a grid of tokens."""
    rows, columns = grid
    size = (columns * token_side, rows * token_side)
    arrays = [
        np.asarray(frame if frame.size == size else frame.resize(size, resample))
        for frame in frames
    ]
    return MediaItem.of("vision", np.stack(arrays), rows * columns)


def estimate_resize_memory(
    size: tuple[int, int], grid: tuple[int, int], token_side: int
) -> MemoryEstimate:
    """Returns the memory that `resize_frames` takes for one frame."""
    pixels = math.prod(grid) * token_side**2
    array_bytes = 3 * pixels
    # The sides are sorted, since an image may be turned upright after its header is read.
    short, long = sorted(size)
    new_short, new_long = sorted(tokens * token_side for tokens in grid)
    if (short, long) == (new_short, new_long):
        return MemoryEstimate(working=array_bytes, decoded=array_bytes)
    # Pillow resizes one direction at a time.
    intermediate_pixels = max(short * new_long, long * new_short)
    working = RGB_BYTES * (intermediate_pixels + pixels) + array_bytes
    return MemoryEstimate(working=working, decoded=array_bytes)


class ImageHeader(NamedTuple):
    """What is known of an image before it is decoded."""

    size: tuple[int, int]  # width and height, which decoding may swap
    peak_bytes: int  # while it is decoded
    result_bytes: int  # that the decoded image holds
    has_more_frames: bool  # than the first, in a file


class ImageSource:
    """Reads a PIL image, a path, a file's bytes or an array as upright sRGB pixels.

    Whatever is wrong with the source is an InputError that names it.
    """

    def __init__(self, source: object, name: str) -> None:
        self._source = source
        self._name = name_with_path(name, source)

    def header(self) -> ImageHeader:
        """Reads the header. This may wait for memory, so do not call it under a reservation."""
        with reserve_memory(_opening_bytes(self._source)), self._open() as image:
            pixels = image.width * image.height
            rgb_bytes = RGB_BYTES * pixels
            is_callers_image = image is self._source
            is_loaded = is_callers_image and not isinstance(image, ImageFile.ImageFile)
            loading_bytes = 0 if is_loaded else _loading_bytes(image)
            # A PNG's orientation may follow its pixels, so there is always room to turn the image.
            if is_srgb(image):
                peak_bytes = loading_bytes + rgb_bytes
                result_bytes = max(loading_bytes, rgb_bytes)
            else:
                peak_bytes = max(loading_bytes + conversion_bytes(pixels), 2 * rgb_bytes)
                result_bytes = rgb_bytes
            size = image.size  # before a GIF's second frame can enlarge it
            has_more_frames = not is_callers_image and _has_more_frames(image)
            return ImageHeader(size, peak_bytes, result_bytes, has_more_frames)

    def decode(self) -> Image.Image:
        """Returns the pixels. They may be the caller's own image, so they must not be changed."""
        with self._open() as image:
            image.load()  # first, because Pillow turns a TIFF upright as it loads
            transpose = _upright_transpose(image)
            image = to_srgb(image)
        # The stored pixels have been freed by now, which leaves room for the turned copy.
        return image if transpose is None else image.transpose(transpose)

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        """Opens the image, and turns any error in the block into a MediaError that names it."""
        try:
            with ExitStack() as files, warnings.catch_warnings():
                # Pillow warns of damaged EXIF, and of sizes that are allowed.
                warnings.filterwarnings("ignore", module=r"PIL\.")
                image = _open_source(self._source, files)
                _check_size(*image.size)
                yield image
        except Image.DecompressionBombError as error:
            raise MediaError(
                f"cannot use {self._name}: it has more than {MAX_PIXELS:,} pixels"
            ) from error
        except Exception as error:  # decoders report damage with nearly every built-in exception
            cause = one_line(getattr(error, "strerror", None) or error) or "it is damaged"
            raise MediaError(f"cannot use {self._name}: {cause}") from error


def _open_source(source: object, files: ExitStack) -> Image.Image:
    """Returns a source as a PIL image, with no pixels loaded. `files` gets what must be closed."""
    if isinstance(source, Image.Image):
        if source.format in _DELEGATED_FORMATS:
            raise InputError(f"the {source.format} format is not supported")
        if isinstance(source, ImageFile.ImageFile):
            files.enter_context(_READ_LOCKS[id(source) % len(_READ_LOCKS)])
            if source.tile and source.fp is None:
                raise InputError("its file was closed before its pixels were read")
        return source
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_file(io.BytesIO(source))
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise InputError("Turnout does not download images; give a file, its bytes or a PIL image")
    if isinstance(source, str | os.PathLike):
        return _from_file(files.enter_context(open_path(source)))
    raise InputError(
        f"it must be a PIL image, a path, bytes or a uint8 array, not {type(source).__name__}"
    )


def _opening_bytes(source: object) -> int:
    """Returns the memory that opening takes: an array's copy, or two canvases for a GIF."""
    if isinstance(source, np.ndarray):
        return RGB_BYTES * math.prod(source.shape[:2])
    head = b""
    if isinstance(source, bytes | bytearray | memoryview):
        head = bytes(source[:10])
    elif isinstance(source, str | os.PathLike):
        # `_open_source` reports what is wrong with a path.
        with suppress(OSError, RuntimeError, ValueError), open_path(source) as file:
            head = file.read(10)
    if not head.startswith(b"GIF8"):
        return 0
    width = int.from_bytes(head[6:8], "little")
    height = int.from_bytes(head[8:10], "little")
    pixels = width * height
    return 2 * pixels if pixels <= MAX_PIXELS else 0  # a larger one is refused before that


def _loading_bytes(image: Image.Image) -> int:
    """Returns the memory that loading an opened image takes, with its decoder's own buffers."""
    mode = ImageMode.getmode(image.mode)
    bands = len(mode.bands)
    pixel_bytes = RGB_BYTES if bands > 1 else np.dtype(mode.typestr).itemsize
    pixel_bytes += _DECODER_BYTES.get(image.format or "", 0)
    pixel_bytes += _DECODER_BYTES_PER_BAND.get(image.format or "", 0) * bands
    if isinstance(image, JpegImagePlugin.JpegImageFile) and image.info.get("progressive"):
        scale = image.decoderconfig[0] if image.decoderconfig else 1
        pixel_bytes += 2 * bands * scale**2  # every coefficient of the full size, in 16 bits
    return pixel_bytes * image.width * image.height


def _has_more_frames(image: Image.Image) -> bool:
    """Returns whether a file is an animation or has pages.

    The further images in a phone's MPO file are only depth or gain maps.
    """
    try:
        return image.format != "MPO" and getattr(image, "is_animated", False)
    except Exception:  # the first frame is good whatever follows it
        return False


def _from_array(array: NDArray[Any]) -> Image.Image:
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or channels not in (1, 3, 4):
        expected = "uint8 [height, width] or [height, width, 1, 3 or 4 channels]"
        raise InputError(f"an array must be {expected}, not {array.dtype} {list(array.shape)}")
    _check_size(array.shape[1], array.shape[0])
    return Image.fromarray(array.reshape(array.shape[:2]) if channels == 1 else array)


def _from_file(file: IO[bytes]) -> Image.Image:
    header = file.read(12)
    if not header:
        raise InputError("it is empty")
    try:
        return Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError:
        if not header.startswith(b"\xff\xd8"):
            raise
        file.seek(0)
        return _halve_jpeg(JpegImagePlugin.JpegImageFile(file))
    except UnidentifiedImageError:
        if header[4:8] != b"ftyp" or header[8:] not in _HEIF_BRANDS:
            raise InputError(
                f"it is damaged, or is none of {', '.join(_FORMATS)} and HEIC"
            ) from None
    return _from_heif_file(file)


def _from_heif_file(file: IO[bytes]) -> Image.Image:
    try:
        import pillow_heif
    except ImportError:
        raise InputError("HEIC needs an optional package: pip install pillow-heif") from None
    pillow_heif.register_heif_opener()
    try:
        return Image.open(file, formats=["HEIF"])
    except UnidentifiedImageError:
        raise InputError("it is a damaged HEIC file") from None


def _halve_jpeg(image: JpegImagePlugin.JpegImageFile) -> Image.Image:
    """Makes a JPEG decode at half its width and height."""
    if image.width * image.height > MAX_JPEG_PIXELS:
        raise InputError(
            f"at {image.width}x{image.height} it has more than {MAX_JPEG_PIXELS:,} pixels"
        )
    image.draft(None, (image.width // 2, image.height // 2))
    return image


def _check_size(width: int, height: int) -> None:
    if not width or not height:
        raise InputError("it is empty")
    if width * height > MAX_PIXELS:
        raise InputError(f"at {width}x{height} it has more than {MAX_PIXELS:,} pixels")
    check_aspect_ratio(width, height)


def check_aspect_ratio(width: int, height: int) -> None:
    """Raises an InputError if an image or a frame is too narrow for the model."""
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(f"at {width}x{height} its aspect ratio is over {MAX_ASPECT_RATIO}")


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
    """Returns the transpose that the image's EXIF orientation asks for, if any.

    `ImageOps.exif_transpose` copies even an upright image, and fails on EXIF that it cannot write
    back.
    """
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return _TRANSPOSE_BY_ORIENTATION.get(orientation)
    except (OSError, SyntaxError, TypeError, ValueError, struct.error):
        return None  # the pixels are good whatever the EXIF is
