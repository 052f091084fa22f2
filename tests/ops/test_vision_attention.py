"""Attention within runs, as the towers of images and audio use it."""

import math

import pytest
import torch

from tests.support.kernels import DEVICE, DTYPES, assert_matches_reference, bind, device_for
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec
from turnout.ops.vision_attention.triton import split_head, tile_table

EVERY_DTYPE = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def spec_of(dtype=torch.bfloat16, heads=2, head_dim=16, window=None):
    return VisionAttentionSpec(dtype=dtype, heads=heads, head_dim=head_dim, window=window)


def arguments(spec, lengths):
    return *VISION_ATTENTION.awkward(spec, sum(lengths), DEVICE.torch)[:3], lengths


@EVERY_DTYPE
@pytest.mark.parametrize("provider", ["torch", "triton"])
@pytest.mark.filterwarnings("ignore:invalid value")  # from the interpreter, about the NaN
def test_attention_stays_within_each_run(provider, dtype):
    spec = spec_of(dtype, heads=3, head_dim=72)
    q, k, v, lengths = arguments(spec, [28, 1, 12])
    assert_matches_reference(VISION_ATTENTION, spec, provider, (q, k, v, lengths))
    attention = bind(VISION_ATTENTION, spec, provider)
    before = attention(q, k, v, lengths)
    torch.testing.assert_close(before[28], v[28])
    k[28] = math.nan
    v[28] = math.nan
    after = attention(q, k, v, lengths)
    assert torch.equal(after[:28], before[:28]) and torch.equal(after[29:], before[29:])


@EVERY_DTYPE
def test_runs_that_end_on_and_beside_the_edges_of_tiles(dtype):
    spec = spec_of(dtype, heads=1)
    assert_matches_reference(
        VISION_ATTENTION, spec, "triton", arguments(spec, (129, 4, 128, 63, 1, 257, 64))
    )


@pytest.mark.parametrize(
    ("head_dim", "parts"),
    [
        (6, (16, 0)),
        (24, (32, 0)),
        (40, (32, 16)),
        (64, (64, 0)),
        (72, (64, 16)),
        (80, (64, 16)),
        (96, (64, 32)),
        (100, (128, 0)),
        (256, (256, 0)),
    ],
)
def test_head_sizes(head_dim, parts):
    assert split_head(head_dim) == parts
    spec = spec_of(head_dim=head_dim)
    assert_matches_reference(VISION_ATTENTION, spec, "triton", arguments(spec, (140, 12)))


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("head_dim", "lengths"),
    [(80, (64, 16, 64, 4, 48)), (64, (100, 100, 37)), (16, (4, 1, 4)), (16, (3, 130))],
)
def test_windows(dtype, head_dim, lengths):
    spec = spec_of(dtype, head_dim=head_dim, window=max(lengths))
    assert_matches_reference(VISION_ATTENTION, spec, "triton", arguments(spec, lengths))


def test_each_argument_may_have_its_own_stride():
    spec = spec_of()
    q, k, v, lengths = arguments(spec, (140, 5))
    attention = bind(VISION_ATTENTION, spec, "triton")
    actual = attention(q, k.contiguous(), torch.stack([v, v], dim=1)[:, 1], lengths)
    assert torch.equal(actual, attention(q, k, v, lengths))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    spec = spec_of(heads=1)
    lengths = (4200, 100)
    wide = torch.empty(sum(lengths), 1, 1 << 19, dtype=spec.dtype, device=DEVICE.torch)
    q, k, v = (view.normal_() for view in wide[..., :48].split(16, dim=2))
    assert_matches_reference(VISION_ATTENTION, spec, "triton", (q, k, v, lengths))


def test_the_table_has_a_row_for_each_tile():
    assert tile_table((5, 4, 1), rows=4).tolist() == [[0, 5, 0], [0, 5, 4], [5, 4, 0], [9, 1, 0]]


def test_a_pass_uploads_each_table_once(monkeypatch):
    spec = spec_of(heads=1)
    device = device_for("triton")
    uploads = []
    upload = device.upload
    monkeypatch.setattr(device, "upload", lambda arrays: uploads.append(arrays) or upload(arrays))
    attention = bind(VISION_ATTENTION, spec, "triton")
    q, k, v, _ = arguments(spec, [8])
    for lengths in [(8,), (4, 4), [8], (4, 4)]:
        attention(q, k, v, lengths)
    assert len(uploads) == 2


def test_what_the_kernel_would_misread_is_refused():
    spec = spec_of(window=6)
    attention = bind(VISION_ATTENTION, spec, "triton")
    q, k, v, _ = arguments(spec, [8])
    for wrong, message in [
        ((q, k, v, (4, 5)), "add up to the 8 rows of q, not to 9"),
        ((q, k, v, (7, 1)), "from 1 to 6, not 7"),
        ((q, k, v, (5, -1, 4)), "from 1 to 6, not -1"),
        ((q, k[:7], v, (4, 4)), "k must be"),
        ((q, k, v.float(), (4, 4)), "v must be"),
        ((q.mT.contiguous().mT, k, v, (4, 4)), "q must be contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(*wrong)


def test_samples_keep_to_the_window():
    spec = spec_of(window=64)
    assert VISION_ATTENTION.sample(spec, 131, DEVICE.torch)[3] == [64, 64, 3]
    assert VISION_ATTENTION.awkward(spec, 131, DEVICE.torch)[3] == [52, 12, 64, 2, 1]
    assert VISION_ATTENTION.cost(spec, 128).flops == 2 * VISION_ATTENTION.cost(spec_of(), 64).flops
