"""Reading an image, in whatever form it was given, into upright sRGB pixels."""

import io
import math
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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

from turnout.errors import InputError
from turnout.multimodal.colors import RGB_BYTES, conversion_bytes, is_srgb, to_srgb
from turnout.multimodal.memory_budget import reserve_memory
from turnout.multimodal.paths import open_path, with_path
from turnout.validation import one_line

MAX_PIXELS = 178_956_970  # where Pillow itself refuses
MAX_JPEG_PIXELS = (
    256_000_000  # for 200-megapixel phones: past MAX_PIXELS, a JPEG is decoded at half its size
)
MAX_ASPECT_RATIO = 200  # as in Qwen's own preprocessing
# Pillow knows more formats, but few of them hold photos, and it hands some to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_DELEGATED_FORMATS = ("EPS", "WMF", "IPTC")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_UPRIGHT = {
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
# A PIL image reads its file on first use, which two threads must not do at once. A prime spreads addresses evenly.
_READING = [threading.Lock() for _ in range(61)]

# Editors' XMP histories outgrow Pillow's 1 MB for a chunk. Its limit for all of a file's text still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class ImageHeader(NamedTuple):
    """What is known of an image before it is decoded."""

    size: tuple[int, int]  # width and height, which decoding may swap
    peak_bytes: int  # while it is decoded
    result_bytes: int  # that the decoded image holds
    has_more_frames: bool  # than the first, in a file


class ImageSource:
    """A PIL image, a path, a file's bytes or an array. Whatever is wrong with it is an InputError that names it."""

    def __init__(self, source: object, name: str) -> None:
        self._source, self._name = source, with_path(name, source)

    def size(self) -> tuple[int, int]:
        """Width and height from the header alone. `decode` may swap them."""
        return self.header().size

    def header(self) -> ImageHeader:
        """Reads the header. It may wait for memory, so it must not be called under a reservation."""
        with reserve_memory(_opening_bytes(self._source)), self._opened() as image:
            pixels = image.width * image.height
            rgb = RGB_BYTES * pixels
            is_callers = image is self._source
            in_memory = is_callers and not isinstance(image, ImageFile.ImageFile)
            loaded = 0 if in_memory else _loading_bytes(image)
            # A PNG's orientation may follow its pixels, so there is always room to turn the image.
            if is_srgb(image):
                peak = loaded + rgb
                result = max(loaded, rgb)
            else:
                peak = max(loaded + conversion_bytes(pixels), 2 * rgb)
                result = rgb
            size = image.size  # before a GIF's second frame can enlarge it
            return ImageHeader(size, peak, result, not is_callers and _has_more_frames(image))

    def decode(self) -> Image.Image:
        """The result may be the caller's own image, so it must not be changed."""
        with self._opened() as image:
            image.load()  # first, because Pillow turns a TIFF upright as it loads
            turn = _turn(image)
            image = to_srgb(image)
        return image if turn is None else image.transpose(turn)  # with the stored pixels freed

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with ExitStack() as files, warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", module=r"PIL\."
                )  # about damaged EXIF, and sizes that are allowed
                image = _open(self._source, files)
                _check_size(*image.size)
                yield image
        except Image.DecompressionBombError as error:
            raise InputError(
                f"cannot use {self._name}: it has more than {MAX_PIXELS:,} pixels"
            ) from error
        except Exception as error:  # decoders report damage with nearly every built-in exception
            cause = one_line(getattr(error, "strerror", None) or error) or "it is damaged"
            raise InputError(f"cannot use {self._name}: {cause}") from error


def _open(source: object, files: ExitStack) -> Image.Image:
    if isinstance(source, Image.Image):
        if source.format in _DELEGATED_FORMATS:
            raise InputError(f"the {source.format} format is not supported")
        if isinstance(source, ImageFile.ImageFile):
            files.enter_context(_READING[id(source) % len(_READING)])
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
    """Returns the memory that reading the header takes: an array's copy, or two canvases for a GIF."""
    if isinstance(source, np.ndarray):
        return RGB_BYTES * math.prod(source.shape[:2])
    head = b""
    if isinstance(source, bytes | bytearray | memoryview):
        head = bytes(source[:10])
    elif isinstance(source, str | os.PathLike):
        with (
            suppress(OSError, RuntimeError, ValueError),
            open_path(source) as file,
        ):  # `_open` says why
            head = file.read(10)
    if not head.startswith(b"GIF8"):
        return 0
    pixels = int.from_bytes(head[6:8], "little") * int.from_bytes(head[8:], "little")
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
    """Returns whether a file is an animation or has pages. A phone's MPO only adds depth or gain."""
    try:
        return image.format != "MPO" and getattr(image, "is_animated", False)
    except Exception:  # the first frame is good whatever follows it
        return False


def _from_array(array: NDArray[Any]) -> Image.Image:
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or channels not in (1, 3, 4):
        wanted = "uint8 [height, width] or [height, width, 1, 3 or 4 channels]"
        raise InputError(f"an array must be {wanted}, not {array.dtype} {list(array.shape)}")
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
        return _halved(JpegImagePlugin.JpegImageFile(file))
    except UnidentifiedImageError:
        if header[4:8] != b"ftyp" or header[8:] not in _HEIF_BRANDS:
            raise InputError(
                f"it is damaged, or is none of {', '.join(_FORMATS)} and HEIC"
            ) from None
    try:
        import pillow_heif
    except ImportError:
        raise InputError("HEIC needs an optional package: pip install pillow-heif") from None
    pillow_heif.register_heif_opener()
    try:
        return Image.open(file, formats=["HEIF"])
    except UnidentifiedImageError:
        raise InputError("it is a damaged HEIC file") from None


def _halved(image: JpegImagePlugin.JpegImageFile) -> Image.Image:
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
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(f"at {width}x{height} its aspect ratio is over {MAX_ASPECT_RATIO}")


def _turn(image: Image.Image) -> Image.Transpose | None:
    """ImageOps.exif_transpose copies even an upright image, and fails on EXIF that it cannot write back."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (
        OSError,
        SyntaxError,
        TypeError,
        ValueError,
        struct.error,
    ):  # the pixels are good whatever the EXIF is
        return None
