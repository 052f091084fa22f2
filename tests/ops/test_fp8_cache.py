"""The kernels that write and read an FP8 KV cache, against their references."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import sampled
from tests.support.kernels import DEVICE, bind, device_for, run_trial_check
from turnout.config.rope import Frequencies
from turnout.dispatch.kernel import reference_kernel
from turnout.dispatch.trial.check import Expected, KernelFault, check, relative_errors
from turnout.ops.attention.cache import FP8, QuantizedCache, dequantize, quantize
from turnout.ops.attention.op import ATTENTION, AttentionSpec, sample_batch
from turnout.ops.rope.op import ROPE, RopeSpec

BF16 = torch.bfloat16
HOPPER = pytest.param("gluon_hopper", marks=pytest.mark.gpu)
HEADS = dict(dtype=BF16, heads=4, kv_heads=2, head_dim=64, cache_dtype=FP8)
READ = AttentionSpec(**HEADS, block_size=16)
WRITE = RopeSpec(**HEADS, rotary_dim=64, frequencies=Frequencies(), cache_block=4)
READ_SHAPES = {
    "qwen3": dict(heads=4, kv_heads=1, head_dim=128),
    "gpt-oss sliding": dict(heads=16, sinks=True, window=37, block_size=32),
    "qwen3.5": dict(heads=6, kv_heads=1, head_dim=256, output_gate=True),
    "float16": dict(dtype=torch.float16, heads=7, kv_heads=1, sinks=True),
    "ragged float32": dict(dtype=torch.float32, heads=2, head_dim=22, block_size=4, window=90),
}
WRITE_SHAPES = {
    "qwen3": dict(head_dim=128, rotary_dim=128, norm_eps=1e-6),
    "qwen3.5": dict(head_dim=256, norm_eps=1e-6, norm_unit_offset=True, gated_q=True),
    "static": dict(static_scales=True, heads=9, kv_heads=9),
    "ragged float32": dict(dtype=torch.float32, head_dim=22, rotary_dim=12, norm_eps=1e-6),
}


def check_provider(op, spec, provider, tokens):
    """Runs the trial's check, whose caches hold NaN codes and scales where nothing may read.

    Returns the kernel's error, and the reference's own at the spec's dtype.
    """
    if provider == "gluon_hopper" and spec.dtype == torch.float32:
        pytest.skip("Hopper's kernels take 16 bits")
    kernel, expected, error = run_trial_check(op, spec, provider, tokens)
    lacks_gate = provider == "torch" and spec.output_gate
    assert kernel.implemented_spec(spec) == spec or lacks_gate
    return error, expected.reference_error


@pytest.mark.parametrize("provider", ["torch", "triton", "numba", HOPPER])
@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize("shape", READ_SHAPES)
def test_attention_reads_the_cache(provider, decode, shape):
    spec = replace(READ, decode=decode, **READ_SHAPES[shape])
    error, _ = check_provider(ATTENTION, spec, provider, tokens=5 if decode else 23)
    assert error < 4 * max(torch.finfo(spec.dtype).eps, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "gluon_hopper"])
@pytest.mark.parametrize(("decode", "tokens"), [(True, 1), (True, 70), (False, 1500)])
@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 8, 128), (16, 2, 256)])
def test_attention_at_the_sizes_of_qwen(
    provider, decode, tokens, window, heads, kv_heads, head_dim
):
    sizes = dict(heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    spec = replace(READ, **sizes, decode=decode, window=window)
    error, reference_error = check_provider(ATTENTION, spec, provider, tokens)
    assert error < 3 * reference_error


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "gluon_hopper"])
@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
def test_attention_reaches_blocks_past_two_billion_codes(provider, decode):
    spec = replace(READ, decode=decode)
    q, small, _, near, expected = sample_batch(spec, [1], [9], DEVICE.torch)
    last_block = (1 << 31) // small.codes[0].numel()
    large = QuantizedCache(*(part.new_empty(last_block + 1, *part.shape[1:]) for part in small[:2]))
    large.codes[-1] = small.codes[1]
    large.scales[-1] = small.scales[1]
    far = near._replace(block_table=torch.full_like(near.block_table, last_block))

    out = torch.empty_like(expected)
    attention = bind(ATTENTION, spec, provider)
    attention(q, small, small, near, expected)
    attention(q, large, large, far, out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("provider", ["triton", HOPPER])
@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize("factor", [2.0**-24, 2.0**24], ids=["tiny", "huge"])
def test_magnitudes_that_float16_lacks_lose_no_precision(provider, decode, factor):
    """The products are in float16, but queries and values may have bfloat16's whole range."""
    spec = replace(READ, decode=decode, sinks=True)
    device = device_for(provider)
    torch.manual_seed(0)
    q, keys, values, seqs, out, sinks = sample_batch(spec, [1], [150], device.torch)
    attention = bind(ATTENTION, spec, provider)
    attention(q, keys, values, seqs, out, sinks)

    scaled_out = torch.empty_like(out)
    keys.scales.div_(factor)
    values.scales.mul_(factor)
    attention(q * factor, keys, values, seqs, scaled_out, sinks)
    assert relative_errors(scaled_out / factor, out.float()).worst < 2**-7


@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
def test_the_reference_is_attention_on_the_dequantized_cache(decode):
    spec = replace(READ, dtype=torch.float32, decode=decode)
    q, keys, values, seqs, out = sample_batch(spec, [1, 1], [40, 7], DEVICE.torch)
    bind(ATTENTION, spec, "reference")(q, keys, values, seqs, out)

    expected = torch.empty_like(out)
    wide = [cache.codes.float() * cache.scales[..., None] for cache in (keys, values)]
    bind(ATTENTION, replace(spec, cache_dtype=None), "reference")(q, *wide, seqs, expected)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("provider", ["triton", "numba"])
@pytest.mark.parametrize("shape", WRITE_SHAPES)
@pytest.mark.parametrize("tokens", sampled([1, 7], 7))
def test_rope_writes_the_cache(provider, shape, tokens):
    error, _ = check_provider(ROPE, replace(WRITE, **WRITE_SHAPES[shape]), provider, tokens)
    assert error < 2**-6


@pytest.mark.parametrize("provider", ["reference", "triton", "numba"])
def test_a_head_of_zeros_is_stored_as_zeros(provider):
    q, k, positions, _, write = ROPE.sample(WRITE, 3, device_for(provider).torch)
    write.v.zero_()
    bind(ROPE, WRITE, provider)(q, k, positions, None, write)
    assert not dequantize(*write.value_cache[:2], torch.float32).any()


@pytest.mark.parametrize("provider", ["triton", "numba"])
def test_every_finite_value_gets_the_nearest_code(provider):
    """A static scale of 1 shows ties, subnormal codes and saturation."""
    spec = replace(WRITE, heads=8, kv_heads=8, head_dim=1024, static_scales=True)
    q, k, positions, _, write = ROPE.sample(spec, 8, device_for(provider).torch)
    every_value = torch.arange(-(1 << 15), 1 << 15).short().view(BF16).nan_to_num()
    write.v.copy_(every_value.view(write.v.shape))
    write.value_cache.static_scales.fill_(1)
    slots = write.slot_mapping
    bind(ROPE, spec, provider)(q, k, positions, None, write)

    codes = write.value_cache.codes.view(torch.uint8)[slots // 4, :, slots % 4].view(FP8)
    assert torch.equal(codes.float().flatten().cpu(), every_value.clamp(-448, 448).to(FP8).float())


def test_kernels_that_know_no_fp8_cache_are_never_given_one():
    """An outside attention kernel is refused, and an outside rope kernel only rotates."""
    attention = reference_kernel(ATTENTION)
    handles = {name: values for name, values in attention.handles.items() if name != "cache_dtype"}
    objection = replace(attention, handles=handles).objection(READ, DEVICE.platform)
    assert objection == "does not handle cache_dtype=torch.float8_e4m3fn"

    rope = reference_kernel(ROPE)
    writes_16_bits = replace(rope, handles=dict(rope.handles, cache_block=[4]))
    only_rotation = replace(WRITE, cache_block=None, cache_dtype=None)
    assert writes_16_bits.implemented_spec(WRITE) == only_rotation


def test_a_found_scale_keeps_the_largest_value_and_a_static_one_saturates():
    heads = torch.tensor([[[896.0, -33.0, 0.01]]])
    assert dequantize(*quantize(heads)[:2], torch.float32).tolist() == [[[896, -32, 3 * 2**-8]]]
    saturated = quantize(heads, static_scales=torch.ones(1))
    assert dequantize(*saturated[:2], torch.float32).tolist() == [[[448, -32, 5 * 2**-9]]]


@pytest.mark.parametrize(
    "fault",
    [
        lambda write: write._replace(value_cache=write.value_cache._replace(static_scales=None)),
        lambda write: write._replace(
            key_cache=write.key_cache._replace(scales=write.key_cache.scales.clone())
        ),
        lambda write: write._replace(v=write.v * 1.1),
    ],
    ids=["ignores a checkpoint's scale", "writes no scales", "writes other values"],
)
@torch.inference_mode()
def test_the_trial_finds_a_wrong_write(fault):
    spec = replace(WRITE, static_scales=True)
    sound = reference_kernel(ROPE)
    rope = sound.bind(spec, DEVICE)
    handles = dict(sound.handles, cache_block=[4], cache_dtype=[FP8], static_scales=[True])

    def faulty(q, k, positions, norm, write):
        rope(q, k, positions, norm, fault(write))

    kernel = replace(sound, build=lambda spec, device: faulty, handles=handles)
    with pytest.raises(KernelFault, match="wrong numbers"):
        check(kernel, spec, DEVICE, Expected(ROPE, spec, 7, DEVICE), in_graph=False)


def test_a_cache_of_the_wrong_form_is_refused():
    q, keys, values, seqs, out = sample_batch(READ, [1], [9], DEVICE.torch)
    attention = bind(ATTENTION, READ, "triton")
    with pytest.raises(ValueError, match="value_cache must be quantized exactly where"):
        attention(q, keys, values.codes, seqs, out)
    with pytest.raises(ValueError, match=r"key_cache.scales must be torch.float32 \[2, 2, 16\]"):
        attention(q, QuantizedCache(keys.codes, keys.scales[:, :1]), values, seqs, out)
