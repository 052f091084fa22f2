import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tests.support.oracle import picture
from turnout.multimodal.image import Resizer, resize_frames

RESIZER = Resizer(32, 4096, 65536)
sides = st.integers(1, 100) | st.integers(1, 12000)
areas = st.integers(1, 20_000) | st.integers(1, 1 << 24)


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(height=sides, width=sides, min_pixels=areas, max_pixels=areas)
# The short side stops at one token.
@example(height=40, width=8000, min_pixels=4096, max_pixels=65536)
# Rounding up to min_pixels passes max_pixels.
@example(height=50, width=70, min_pixels=65536, max_pixels=65536)
def test_the_size_is_that_of_transformers_unless_that_exceeds_max_pixels(
    height, width, min_pixels, max_pixels
):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    assume(max(height, width) <= 200 * min(height, width))
    resizer = Resizer(32, min_pixels, max_pixels)
    rows, columns = resizer.grid(width, height)
    assert min(rows, columns) >= 1
    assert rows * columns <= max(1, max_pixels // 1024)
    # Tokens are counted before EXIF turns the image.
    assert resizer.grid(height, width) == (
        columns,
        rows,
    )
    theirs = smart_resize(height, width, 32, min_pixels, max_pixels)
    if theirs[0] * theirs[1] <= max_pixels:
        assert (rows * 32, columns * 32) == theirs


@pytest.mark.parametrize("size", [(64, 96), (70, 113), (9, 20), (700, 333)])
def test_pixels_are_those_of_transformers(size, vl_files):
    from transformers import Qwen2VLImageProcessorPil

    image = picture(*size)
    processor = Qwen2VLImageProcessorPil.from_pretrained(vl_files.folder)
    patches = processor(images=[image], do_rescale=False, do_normalize=False, return_tensors="np")[
        "pixel_values"
    ]
    grid = RESIZER.grid(*image.size)
    pixels = resize_frames([image], grid, 32).data[0]
    theirs = patches.reshape(*grid, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0]
    assert np.array_equal(pixels, theirs.transpose(0, 2, 5, 1, 3, 6, 4).reshape(pixels.shape))
    assert pixels.dtype == np.uint8
    assert pixels.flags.c_contiguous
    assert pixels.flags.writeable


def test_the_digest_follows_the_pixels_and_their_shape():
    def digest(image):
        return resize_frames([image], RESIZER.grid(*image.size), 32).digest

    assert digest(picture(64, 96, 1)) == digest(picture(64, 96, 1))
    assert digest(picture(64, 96, 1)) != digest(picture(64, 96, 2))
    assert picture(64, 96, 1).tobytes() == picture(96, 64, 1).tobytes()
    assert digest(picture(64, 96, 1)) != digest(picture(96, 64, 1))
