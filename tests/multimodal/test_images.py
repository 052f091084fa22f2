"""Images as cameras, phones and editors save them give the pixels of a clean one."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from tests.support.oracle import picture
from turnout.multimodal.image import ImageSource

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = picture(24, 40)
PIXELS = np.array(CLEAN)
GREY = PIXELS[..., 0]
COLOURS = np.array(
    [[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [230, 230, 230]]], dtype=np.uint8
)
# Lossy formats keep the middle of each block.
BLOCKS = Image.fromarray(COLOURS.repeat(32, 0).repeat(48, 1))
# What a camera stores for each orientation, given the upright scene.
STORED = {
    1: lambda scene: scene,
    2: np.fliplr,
    3: lambda scene: np.rot90(scene, 2),
    4: np.flipud,
    5: lambda scene: scene.swapaxes(0, 1),
    6: np.rot90,
    7: lambda scene: np.rot90(scene, 2).swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def read(source):
    image = ImageSource(source, "image 1").decode()
    assert image.mode == "RGB"
    return np.array(image)


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()


def assert_shows_the_blocks(pixels):
    """Allows three levels, by which quantized 8-bit YCbCr can move a flat colour."""
    assert pixels.shape == (64, 96, 3)
    assert np.abs(pixels[16::32, 24::48].astype(int) - COLOURS).max() <= 3


def png_claiming(width, height):
    data = saved(CLEAN, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def display_p3():
    """The sRGB profile with Display P3's primaries; the two share their white point and curve."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.51512, 0.24120, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.15710, 0.06657, 0.78407),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def test_every_form_of_an_image_gives_its_pixels(tmp_path):
    data = saved(CLEAN, "PNG")
    path = tmp_path / "wrong extension.jpg"
    path.write_bytes(data)
    for source in (
        CLEAN,
        data,
        bytearray(data),
        path,
        str(path),
        PIXELS,
        np.asfortranarray(PIXELS),
    ):
        assert ImageSource(source, "image 1").header().size == (40, 24)
        assert np.array_equal(read(source), PIXELS)


@pytest.mark.parametrize("format", ["BMP", "TIFF", "WEBP", "PPM", "JPEG2000"])
def test_lossless_formats_are_exact(format):
    assert np.array_equal(read(saved(CLEAN, format, lossless=True)), PIXELS)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {"compression": "jpeg"}),
        ("RGB", "MPO", {"save_all": True, "append_images": [CLEAN]}),
        ("RGB", "WEBP", {}),
        ("RGB", "AVIF", {}),
    ],
)
def test_lossy_formats_keep_their_colours(mode, format, options):
    assert_shows_the_blocks(read(saved(BLOCKS.convert(mode), format, quality=95, **options)))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied_once(format, orientation):
    data = saved(
        Image.fromarray(STORED[orientation](np.array(BLOCKS))),
        format,
        exif=exif(orientation),
        quality=95,
    )
    opened = Image.open(io.BytesIO(data))
    for source in (data, opened, opened):
        assert_shows_the_blocks(read(source))


def test_heic_is_read_upright():
    pillow_heif = pytest.importorskip("pillow_heif")
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(STORED[6](np.array(BLOCKS)))).save(
        file, quality=95, exif=exif(6)
    )
    assert_shows_the_blocks(read(file.getvalue()))
    with pytest.raises(ValueError, match="cannot use image 1"):
        read(file.getvalue()[:-100])


def test_heic_without_its_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        read(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    data = saved(BLOCKS, format, save_all=True, append_images=[BLOCKS.rotate(180)], lossless=True)
    assert np.array_equal(read(data), BLOCKS)


def test_palette_and_one_bit_images_keep_their_colours():
    assert np.array_equal(read(saved(BLOCKS.quantize(4), "PNG")), BLOCKS)
    assert np.array_equal(
        read(saved(Image.fromarray(GREY > 127), "PNG"))[..., 1], (GREY > 127) * 255
    )


def test_greyscale_of_any_depth_keeps_its_levels():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    big_endian = Image.frombytes("I;16B", deep.size, np.array(deep).astype(">u2").tobytes())
    files = [saved(deep, format) for format in ("PNG", "TIFF", "PPM")]
    wide = [
        Image.fromarray(values)
        for values in (GREY.astype(np.int32), GREY / np.float32(255), np.float32(GREY))
    ]
    for source in (
        GREY,
        GREY[..., None],
        saved(Image.fromarray(GREY), "PNG"),
        big_endian,
        *files,
        *wide,
    ):
        assert np.array_equal(read(source), np.dstack([GREY] * 3))


def test_alpha_is_laid_over_white():
    rgba = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 128]]], dtype=np.uint8)
    expected = [[[10, 20, 30], [255] * 3, [127] * 3]]
    for source in (
        rgba,
        saved(Image.fromarray(rgba), "PNG"),
        Image.fromarray(rgba).convert("RGBa"),
    ):
        assert read(source).tolist() == expected
    assert read(saved(Image.fromarray(rgba[..., 2:]), "PNG"))[0, :, 0].tolist() == [30, 255, 127]


@pytest.mark.parametrize(
    ("mode", "format", "key"),
    [("P", "PNG", 0), ("P", "GIF", 0), ("L", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_a_transparent_colour_is_white(mode, format, key):
    image = Image.fromarray(np.array([[0, 102]], dtype=np.uint8)).convert(mode)
    assert read(saved(image, format, transparency=key)).tolist() == [[[255] * 3, [102] * 3]]


def test_a_transparent_level_in_16_bits_is_white():
    image = Image.fromarray(np.array([[300, 301]], dtype=np.uint16))
    assert read(saved(image, "PNG", transparency=300))[0, :, 0].tolist() == [255, 1]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_display_p3_is_converted_to_srgb(mode):
    srgb = np.array([200, 100, 50])
    linear = ((srgb / 255 + 0.055) / 1.055) ** 2.4
    to_p3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
    p3 = (255 * (1.055 * (to_p3 @ linear) ** (1 / 2.4) - 0.055)).round().astype(int)
    image = Image.new("RGB", (4, 4), tuple(p3.tolist())).quantize(1).convert(mode)
    assert np.abs(p3 - srgb).max() > 10
    # P3 was rounded to 8 bits.
    assert np.abs(read(saved(image, "PNG", icc_profile=display_p3())) - srgb).max() <= 1


def test_an_srgb_broken_or_mismatched_profile_changes_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"not a profile", display_p3()[:200]):
        assert np.array_equal(read(saved(CLEAN, "PNG", icc_profile=profile)), PIXELS)
    assert np.array_equal(
        read(saved(Image.fromarray(GREY), "PNG", icc_profile=display_p3()))[..., 0], GREY
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "tags", [b"Exif\0\0garbage!", exif(6)[:12], exif(6)[:20], exif(0), exif(9)]
)
def test_broken_exif_is_ignored(format, tags):
    assert np.array_equal(read(saved(CLEAN, format, exif=tags)), read(saved(CLEAN, format)))


def test_the_callers_image_is_not_changed(builder):
    image = Image.open(
        io.BytesIO(saved(CLEAN.convert("RGBA"), "PNG", exif=exif(6), icc_profile=display_p3()))
    )
    clean = picture(64, 64)  # needs no conversion and no resizing
    before = [
        (source.tobytes(), source.size, source.mode, dict(source.info)) for source in (image, clean)
    ]
    for placeholder in builder.raw("a", [("image", image), ("image", clean)]).placeholders:
        placeholder.item.data[0].fill(0)
    assert [
        (source.tobytes(), source.size, source.mode, source.info) for source in (image, clean)
    ] == before


def test_the_header_of_a_108_megapixel_photo_passes_without_a_warning():
    assert ImageSource(png_claiming(12000, 9000), "image 1").header().size == (12000, 9000)


EPS = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 10 10\n%%EndComments\n"
BAD = {
    "empty": (b"", "it is empty"),
    "no pixels": (Image.new("RGB", (0, 5)), "it is empty"),
    "html": (b"<html>404</html>", "is none of JPEG"),
    "eps": (EPS, "is none of JPEG"),
    "opened eps": (Image.open(io.BytesIO(EPS)), "EPS format is not supported"),
    "cut jpeg": (saved(CLEAN, "JPEG")[:-200], "truncated"),
    "cut png": (saved(CLEAN, "PNG")[:-200], "truncated"),
    "large": (png_claiming(16000, 11200), "more than 178,956,970 pixels"),
    "huge": (png_claiming(60000, 60000), "more than 178,956,970 pixels"),
    "thin": (Image.new("RGB", (201, 1)), "aspect ratio is over 200"),
    "floats": (PIXELS / 255, "must be uint8"),
    "channels first": (PIXELS.transpose(2, 0, 1), r"not uint8 \[3, 24, 40\]"),
    "url": ("https://example.invalid/a.png", "does not download"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_gets_one_line_with_its_number(case):
    source, message = BAD[case]
    with pytest.raises(ValueError, match=f"cannot use image 3.*{message}") as caught:
        ImageSource(source, "image 3").decode()
    assert "\n" not in str(caught.value)


def test_a_bad_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"gone\.jpg.*no such file"):
        read(tmp_path / "gone.jpg")
    with pytest.raises(ValueError, match="not a regular file"):
        read(tmp_path)
    CLEAN.save(tmp_path / "closed.png")
    with Image.open(tmp_path / "closed.png") as image:
        pass
    with pytest.raises(ValueError, match=r"closed\.png.*closed"):
        read(image)


def test_a_png_with_megabytes_of_editing_history():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "<rdf:li>step</rdf:li>" * 200_000, zip=True)
    assert np.array_equal(read(saved(CLEAN, "PNG", pnginfo=history)), PIXELS)


def test_a_200_megapixel_jpeg_is_read_at_half_its_size():
    photo = saved(Image.new("L", (16320, 12240), 90), "JPEG")
    image = ImageSource(photo, "image 1").decode()
    assert (image.size, image.getpixel((5, 5))) == ((8160, 6120), (90, 90, 90))
    with pytest.raises(ValueError, match="more than 256,000,000 pixels"):
        read(photo.replace(struct.pack(">HH", 12240, 16320), struct.pack(">HH", 20000, 20000), 1))
