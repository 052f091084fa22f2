"""The rope op: the reference and Triton's kernel."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.kernels import (
    DEVICE,
    DTYPES,
    assert_matches_reference,
    bind,
    copied,
    device_for,
    run_trial_check,
    tensor,
)
from turnout.config.rope import Frequencies
from turnout.ops.rope.frequencies import frequency_axes, inverse_frequencies, yarn_limits
from turnout.ops.rope.op import ROPE, CacheWrite, HeadNorm, RopeSpec

BOTH = pytest.mark.parametrize("provider", ["reference", "triton"])
YARN = Frequencies(150000, "yarn", 32, 4096, 1, 32, amplitude=1.3466)


def rope_spec(head_dim=64, **changes):
    sizes = dict(heads=5, kv_heads=1, head_dim=head_dim, rotary_dim=head_dim)
    return RopeSpec(**(dict(dtype=torch.float32, frequencies=Frequencies(100), **sizes) | changes))


def rotated(spec, provider, heads, positions):
    q = heads.to(DEVICE.torch, spec.dtype).expand(positions.shape[-1], spec.heads, -1).contiguous()
    k = q[:, : spec.kv_heads].clone()
    bind(ROPE, spec, provider)(q, k, positions)
    torch.testing.assert_close(k[:, 0], q[:, -1], rtol=0, atol=0)
    return q[:, 0].float().cpu()


SPECS = {
    "plain": rope_spec(),
    "qwen3-vl": rope_spec(128, heads=32, kv_heads=8, sections=(24, 20, 20), interleaved=True),
    "chunked": rope_spec(128, heads=28, kv_heads=4, sections=(16, 24, 24)),
    "adjacent and partial": rope_spec(128, rotary_dim=64, sections=(8, 12, 12), adjacent=True),
    "interleaved and partial": rope_spec(
        256, rotary_dim=64, sections=(11, 11, 10), interleaved=True
    ),
    "four axes": rope_spec(80, heads=9, kv_heads=9, sections=(7, 11, 9, 13)),
    "two alternating axes": rope_spec(6, sections=(2, 1), interleaved=True, adjacent=True),
    "yarn": rope_spec(96, rotary_dim=90, frequencies=YARN),
    "llama3": rope_spec(frequencies=Frequencies(500000, "llama3", 8, 8192, 1, 4)),
    "linear": rope_spec(2, frequencies=Frequencies(10000, "linear", 4)),
    "axial": rope_spec(72, kv_heads=5, frequencies=Frequencies(10000, "axial"), sections=(18, 18)),
}


@pytest.mark.parametrize(
    "fusions", [{}, dict(norm_eps=1e-6, cache_block=4)], ids=["alone", "fused"]
)
@pytest.mark.parametrize("name", SPECS)
def test_triton_matches_the_reference(name, fusions):
    spec = replace(SPECS[name], **fusions)
    assert_matches_reference(ROPE, spec, "triton", ROPE.sample(spec, 7, DEVICE.torch))


@pytest.mark.parametrize("fusions", [{}, dict(norm_eps=1e-6), dict(cache_block=16)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_triton_matches_the_reference_in_16_bits(dtype, fusions):
    spec = replace(SPECS["qwen3-vl"], dtype=dtype, **fusions)
    assert_matches_reference(ROPE, spec, "triton", ROPE.sample(spec, 5, DEVICE.torch))


@BOTH
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("adjacent", "partner"), [(False, 4), (True, 1)])
def test_pairing_is_independent_of_the_section_layout(provider, interleaved, adjacent, partner):
    spec = rope_spec(8, sections=(2, 1, 1), interleaved=interleaved, adjacent=adjacent)
    expected = torch.zeros(8)
    expected[0], expected[partner] = math.cos(1), math.sin(1)
    torch.testing.assert_close(
        rotated(spec, provider, torch.eye(8)[0], tensor([[1], [1], [1]]))[0], expected
    )


@BOTH
@pytest.mark.parametrize(("interleaved", "axes"), [(True, "THWTHWTT"), (False, "TTTTHHWW")])
def test_each_frequency_follows_its_own_axis(provider, interleaved, axes):
    spec = rope_spec(16, sections=(4, 2, 2), interleaved=interleaved)
    assert frequency_axes(spec.sections, interleaved) == ["THW".index(axis) for axis in axes]
    angles = torch.tensor(
        [dict(T=1, H=5, W=9)[axis] * 100 ** (-pair / 8) for pair, axis in enumerate(axes)]
    )
    actual = rotated(spec, provider, torch.tensor([1.0] * 8 + [0.0] * 8), tensor([[1], [5], [9]]))
    torch.testing.assert_close(actual[0], torch.cat([angles.cos(), angles.sin()]))


@BOTH
def test_dimensions_past_the_rotary_part_keep_their_bits(provider):
    spec = replace(SPECS["interleaved and partial"], dtype=torch.bfloat16)
    heads = torch.randn(256).bfloat16().float()
    actual = rotated(spec, provider, heads, tensor([[262143], [262142], [262141]]))[0]
    assert torch.equal(actual[64:], heads[64:])
    assert not torch.equal(actual[:64], heads[:64])


@BOTH
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(128, 96), (192, 192), (80, 80)])
def test_rotation_keeps_the_length_of_each_pair(provider, head_dim, rotary_dim):
    heads = torch.randn(head_dim)
    actual = rotated(
        rope_spec(head_dim, rotary_dim=rotary_dim, frequencies=YARN),
        provider,
        heads,
        tensor([3, 77]),
    )
    lengths = actual[:, :rotary_dim].unflatten(1, (2, -1)).norm(dim=1)
    torch.testing.assert_close(
        lengths, 1.3466 * heads[:rotary_dim].view(2, -1).norm(dim=0).expand(2, -1)
    )


@BOTH
@pytest.mark.parametrize("layout", ["slice", "transposed", "expanded", "one axis", "int64"])
def test_views_give_the_result_of_copies_and_nothing_else_changes(provider, layout):
    buffer = torch.randint(100, (3, 9), dtype=torch.int32, device=DEVICE.torch)
    positions = {
        "slice": buffer[:, :4],
        "transposed": buffer.T.contiguous().T[:, 1:5],
        "expanded": buffer[0, :4].expand(3, 4),
        "one axis": buffer[0, ::2][:4],
        "int64": buffer.long()[:, 5:],
    }[layout]
    spec = rope_spec(sections=(12, 10, 10), interleaved=True)
    qkv = torch.randn(6, 7, 64, device=DEVICE.torch)
    expected = qkv.clone()
    q = qkv[1:5, :5].clone()
    k = qkv[1:5, 5:6].clone()
    bind(ROPE, spec, "reference")(q, k, positions.expand(3, 4).contiguous())
    expected[1:5, :5] = q
    expected[1:5, 5:6] = k
    bind(ROPE, spec, provider)(qkv[1:5, :5], qkv[1:5, 5:6], positions)
    torch.testing.assert_close(qkv, expected)
    assert torch.equal(qkv[:, 6], expected[:, 6])
    assert torch.equal(qkv[::5], expected[::5])


def test_rows_more_than_two_billion_values_apart():
    spec = rope_spec(dtype=torch.bfloat16)
    # A CPU maps only what is touched.
    storage = torch.empty((1 << 31) + 6 * 64, dtype=spec.dtype, device=DEVICE.torch)
    rows = storage.as_strided((3, 6, 64), (1 << 30, 64, 1)).copy_(torch.randn(3, 6, 64))
    assert_matches_reference(ROPE, spec, "triton", (rows[:, :5], rows[:, 5:], tensor([1, 2, 3])))


def test_cache_slots_past_two_billion_values():
    spec = rope_spec(dtype=torch.bfloat16, cache_block=16)
    q, k, positions, _, write = ROPE.sample(spec, 1, DEVICE.torch)
    keys, values = (q.new_empty((1 << 21) + 1, 1, 16, 64) for _ in range(2))
    bind(ROPE, spec, "triton")(
        q, k, positions, None, CacheWrite(write.v, keys, values, tensor([(1 << 25) + 3]))
    )
    assert torch.equal(keys[-1, :, 3], k[0])
    assert torch.equal(values[-1, :, 3], write.v[0])


@BOTH
def test_padding_rows_write_to_no_sequence_s_block(provider):
    spec = rope_spec(cache_block=4)
    q, k, positions, _, write = ROPE.sample(spec, 3, DEVICE.torch)
    bind(ROPE, spec, provider)(
        q, k, positions, None, write._replace(slot_mapping=tensor([-1, 6, -1]))
    )
    for cache, written in ((write.key_cache, k), (write.value_cache, write.v)):
        assert torch.equal(cache[1, :, 2], written[1])
        assert cache[1:].count_nonzero() == 64


@BOTH
def test_angles_are_not_rounded_to_the_model_s_dtype(provider):
    positions = [256, 257, 131071]
    spec = rope_spec(dtype=torch.bfloat16, frequencies=Frequencies(1e6))
    actual = rotated(spec, provider, torch.tensor([1.0] * 32 + [0.0] * 32), tensor(positions))
    angles = torch.tensor(positions).double()[:, None] * 1e6 ** -(torch.arange(32).double() / 32)
    error = (actual - torch.cat([angles.cos(), angles.sin()], 1)).abs()
    # The bound is one step of bfloat16, plus the error of float32 in the angle.
    assert (error <= 2**-8 + angles.repeat(1, 2) * 2**-22).all()
    assert (actual[0] - actual[1]).abs().max() > 0.5


@BOTH
def test_positions_with_axes_are_refused_by_a_plain_spec(provider):
    q, k, *_ = ROPE.sample(rope_spec(), 3, DEVICE.torch)
    with pytest.raises(
        ValueError, match=r"positions must be integers of shape \[3\], not torch.int32 \[3, 3\]"
    ):
        bind(ROPE, rope_spec(), provider)(q, k, tensor([[0, 1, 2]] * 3))


def test_triton_declines_heads_that_are_not_contiguous():
    q, k, positions, *_ = copied(ROPE.sample(rope_spec(), 3, DEVICE.torch))
    with pytest.raises(ValueError, match="q must be contiguous"):
        bind(ROPE, rope_spec(), "triton")(q.mT.contiguous().mT, k, positions)


def test_yarn_limits_are_rounded_only_if_the_config_says_so():
    assert yarn_limits(YARN, 64) == pytest.approx((8.0928, 17.3980), abs=1e-4)
    assert yarn_limits(replace(YARN, truncate=True), 64) == (8, 18)
    slowdown = inverse_frequencies(Frequencies(150000), 64) / inverse_frequencies(YARN, 64)
    assert slowdown[:9].tolist() == [1] * 9
    assert slowdown[18:].tolist() == [32] * 14


QWEN3_5 = replace(
    SPECS["interleaved and partial"],
    heads=9,
    kv_heads=2,
    norm_eps=1e-6,
    norm_unit_offset=True,
    cache_block=4,
    gated_q=True,
)


@pytest.mark.parametrize("provider", ["triton", "numba"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_one_launch_does_all_that_qwen3_5_needs(provider, dtype):
    spec = replace(QWEN3_5, dtype=dtype)
    kernel, expected, error = run_trial_check(ROPE, spec, provider, tokens=5)
    assert kernel.implemented_spec(spec) == spec
    assert error < max(3 * expected.reference_error, 1e-5)


@pytest.mark.parametrize("provider", ["reference", "triton", "numba"])
def test_gates_keep_their_bits_and_the_norm_adds_one_to_its_weight(provider):
    q, k, positions, norm, write = ROPE.sample(QWEN3_5, 3, device_for(provider).torch)
    queries, gates = (half.contiguous() for half in q.chunk(2, dim=2))
    keys = k.clone()
    bind(ROPE, QWEN3_5, provider)(q, k, positions, norm, write)

    plain = replace(QWEN3_5, norm_unit_offset=False, cache_block=None, gated_q=False)
    folded = HeadNorm(1 + norm.q_weight, 1 + norm.k_weight)
    bind(ROPE, plain, provider)(queries, keys, positions, folded)
    torch.testing.assert_close((q[..., :256], k), (queries, keys))
    assert torch.equal(q[..., 256:], gates)
