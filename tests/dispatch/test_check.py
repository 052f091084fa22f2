"""The trial's comparison with the reference, in this process."""

import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.cases import exhaustive, sampled
from tests.support.kernels import CATALOG, DEVICE, DTYPES, device_for
from tests.support.planted import past_the_end
from turnout.config.rope import Frequencies
from turnout.dispatch.kernel import reference_kernel
from turnout.dispatch.trial.check import Expected, KernelFault, check
from turnout.dispatch.trial.guards import Guards, copy_arguments, flat_storage
from turnout.ops import (
    ATTENTION,
    EMBEDDING,
    LINEAR,
    MXFP4_MOE,
    NORM,
    ROPE,
    SAMPLING,
    VISION_ATTENTION,
    AttentionSpec,
    EmbeddingSpec,
    LinearSpec,
    MoeSpec,
    NormSpec,
    RopeSpec,
    SamplingSpec,
    VisionAttentionSpec,
)
from turnout.platforms.garbage_collection import gc_disabled

BF16 = torch.bfloat16
HEADS = dict(dtype=BF16, heads=2, kv_heads=1, head_dim=16)
MROPE = RopeSpec(
    **HEADS, rotary_dim=16, frequencies=Frequencies(), sections=(4, 2, 2), interleaved=True
)
PREFILL = AttentionSpec(**HEADS, block_size=16)
PRODUCT = LinearSpec(dtype=BF16, outputs=72, inputs=200)
GATED = replace(PRODUCT, outputs=6, bias=True, activation="swiglu")
CASES = [
    (LINEAR, GATED),
    (NORM, NormSpec(dtype=BF16, size=200, eps=1e-6, residual=True, centered=True)),
    (ROPE, replace(MROPE, norm_eps=1e-6, cache_block=4)),
    (ATTENTION, replace(PREFILL, sinks=True)),
    (ATTENTION, replace(PREFILL, decode=True, window=40, sinks=True)),
    (LINEAR, replace(PRODUCT, bias=True, activation="gelu", residual=True)),
    (MXFP4_MOE, MoeSpec(dtype=BF16, experts=4, top_k=2, hidden=64, inner=32)),
    (SAMPLING, SamplingSpec(dtype=BF16, vocab_size=101)),
    (VISION_ATTENTION, VisionAttentionSpec(dtype=BF16, heads=2, head_dim=16)),
]


@torch.inference_mode()
def check_wrapped(op, spec, wrap, tokens=35, in_graph=False, **declaration):
    """Checks a kernel that is `wrap(reference)`, and returns its error."""

    def build(spec, device):
        return wrap(op.reference(spec, device))

    kernel = replace(reference_kernel(op), build=build, **declaration)
    return check(kernel, spec, DEVICE, Expected(op, spec, tokens, DEVICE), in_graph)


def afterwards(change):
    """Returns a wrapper that passes the reference's result and arguments through `change`."""
    return lambda reference: lambda *arguments: change(reference(*arguments), *arguments)


def find_kernel(op, spec, provider):
    (kernel,) = (kernel for kernel in CATALOG.candidates(op, spec) if kernel.provider == provider)
    return kernel


def built_in_cases():
    for op, spec in CASES:
        for provider in CATALOG.providers(op.name):
            name = f"{op.name}-{provider}"
            if provider == "triton":
                yield exhaustive(op, spec, provider, id=name)
            elif provider in ("torch", "numba") or (provider == "torch_triton" and spec == GATED):
                yield pytest.param(op, spec, provider, id=name)


@pytest.mark.parametrize("dtype", sampled(DTYPES, BF16), ids=str)
@pytest.mark.parametrize(("op", "spec", "provider"), list(built_in_cases()))
def test_every_built_in_kernel_passes(op, spec, provider, dtype):
    spec = replace(spec, dtype=dtype)
    device = device_for(provider)
    kernel = find_kernel(op, spec, provider)
    tokens = 6
    if op is SAMPLING and dtype == BF16:
        tokens = 42
    elif op is ATTENTION and not spec.decode:
        tokens = 22
    # As in the engine, the vision tower runs outside any graph.
    in_graph = device.platform.graphs and kernel.capturable and op is not VISION_ATTENTION
    with torch.inference_mode():
        error = check(kernel, spec, device, Expected(op, spec, tokens, device), in_graph)
    assert error < 2 * max(torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize(("op", "spec"), CASES, ids=[op.name for op, _ in CASES])
@pytest.mark.parametrize("tokens", [1, 2, 13, 21])
def test_the_reference_passes_at_any_count(op, spec, tokens):
    assert check_wrapped(op, spec, lambda reference: reference, tokens) < 2**-6


def unwritten_tail(out, *arguments):
    partly = torch.empty_like(out)
    partly[:32] = out[:32]
    return partly


def one_wrong_value(out, *arguments):
    out[-1, -1] += 0.1 * out[-1].abs().max()
    return out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out, *_: out * 1.02, "returns wrong numbers: an error of 0.02"),
        (one_wrong_value, "returns wrong numbers"),
        (unwritten_tail, "an output left unwritten"),
        (
            lambda out, *_: out.float(),
            r"gives torch.float32 \[35, 72\] on \w+ in place of torch.bfloat16",
        ),
        (lambda out, *_: None, "gives nothing"),
        (lambda out, *_: (out, None), "returns a tuple in place of a tensor"),
        (lambda out, *_: out.T.contiguous().T, r"not contiguous: its strides are \(1, 35\)"),
        (lambda out, *_: out.repeat(1, 2)[:, :72], r"not contiguous: its strides are \(144, 1\)"),
        (lambda out, *_: past_the_end(out), "writes outside its output$"),
        (lambda out, *_: past_the_end(out + 0), "writes outside its output$"),
        (lambda out, x, *_: (past_the_end(x), out)[1], "writes outside its output$"),
        (lambda out, x, *_: (x[-1].zero_(), out)[1], "into its inputs"),
        (lambda out, x, weight, *_: (weight[0, 0].add_(1), out)[1], "into its inputs"),
    ],
)
def test_a_fault_is_named(change, message):
    assert check_wrapped(LINEAR, PRODUCT, afterwards(lambda out, *_: out)) < 2**-8
    with pytest.raises(KernelFault, match=message) as raised:
        check_wrapped(LINEAR, PRODUCT, afterwards(change))
    assert raised.value.corrupts_memory == str(raised.value).startswith("writes outside")


def test_a_write_into_the_rest_of_a_shared_buffer_is_found():
    def stray_write(out, q, *rest):
        flat_storage(q)[-1].mul_(1.01)

    with pytest.raises(KernelFault, match="into its inputs"):
        check_wrapped(ROPE, MROPE, afterwards(stray_write))


@pytest.mark.parametrize(
    "misread",
    [
        lambda positions: positions[0],
        lambda positions: positions.as_strided(positions.shape, (positions.shape[1], 1)),
        lambda positions: positions % 131072,
    ],
    ids=["only the first axis", "as if dense", "a table that is too short"],
)
def test_misread_positions_are_found(misread):
    def wrap(rope):
        return lambda q, k, positions, *rest: rope(q, k, misread(positions))

    with pytest.raises(KernelFault, match="wrong numbers"):
        check_wrapped(ROPE, MROPE, wrap)


def test_a_kernel_that_keeps_the_first_weights_it_saw_is_found():
    def packing(linear):
        kept = []
        return lambda x, weight, *rest: kept.append(weight.clone()) or linear(x, kept[0], *rest)

    with pytest.raises(KernelFault, match="wrong numbers"):
        check_wrapped(LINEAR, PRODUCT, packing, tokens=5)


@pytest.mark.parametrize("tokens", [1, 35])
def test_a_kernel_that_reuses_its_output_is_found(tokens):
    held = torch.empty(64, 72, dtype=BF16, device=DEVICE.torch)
    with pytest.raises(KernelFault, match="memory that is not new"):
        check_wrapped(LINEAR, PRODUCT, afterwards(lambda out, *_: held[:tokens].copy_(out)), tokens)


def test_a_kernel_that_returns_a_view_of_its_weights_is_found():
    spec = EmbeddingSpec(dtype=BF16, vocab_size=50, size=16)
    with pytest.raises(KernelFault, match="memory that is not new"):
        check_wrapped(
            EMBEDDING, spec, lambda _: lambda ids, weight: weight[int(ids[0])][None], tokens=1
        )


def test_a_cache_write_that_does_not_know_padding_is_found():
    def wrapping(rope):
        def fused(q, k, positions, norm, write):
            rope(q, k, positions)
            for cache, values in [(write.key_cache, k), (write.value_cache, write.v)]:
                cache[write.slot_mapping // 4, :, write.slot_mapping % 4] = values

        return fused

    spec = replace(MROPE, cache_block=4)
    handles = dict(reference_kernel(ROPE).handles, cache_block=[4])
    assert check_wrapped(ROPE, spec, wrapping, tokens=1, handles=handles) < 2**-7
    with pytest.raises(KernelFault, match="NaN"):
        check_wrapped(ROPE, spec, wrapping, handles=handles)


def test_sound_kernels_that_use_numpy_or_torch_compile_pass():
    def through_numpy(out, *arguments):
        array = np.empty(out.shape, np.float32)
        shared = torch.as_tensor(array)
        array[:] = out.float().cpu().numpy()
        return shared.to(out)

    assert check_wrapped(LINEAR, PRODUCT, afterwards(through_numpy)) < 2**-8
    compile_eagerly = partial(torch.compile, backend="eager", fullgraph=True)
    assert check_wrapped(LINEAR, GATED, compile_eagerly, tokens=5) < 2**-7


def test_reading_a_slot_that_nothing_wrote_is_found():
    def multiplies_by_zero(result, q, keys, values, seqs, out, *rest):
        out += 0 * values[seqs.block_table[1, 0]].sum()

    with pytest.raises(KernelFault, match="NaN"):
        check_wrapped(ATTENTION, replace(PREFILL, decode=True), afterwards(multiplies_by_zero))


@pytest.mark.parametrize("decode", [False, True])
def test_reading_a_key_before_the_window_is_found(decode):
    """As a kernel does that loads whole blocks, and gives the old slots a weight of zero."""

    def reading(age):
        def change(result, q, keys, values, seqs, out, *rest):
            sequence = 0 if decode else 1  # the first that is not padding
            position = seqs.host_seq_lens[sequence] - seqs.host_query_lens[sequence] - age
            out[-1] += 0 * keys[seqs.block_table[sequence, position // 16], 0, position % 16]

        return afterwards(change)

    spec = replace(PREFILL, decode=decode, window=40)
    assert check_wrapped(ATTENTION, spec, reading(39)) < 2**-6
    with pytest.raises(KernelFault, match="NaN"):
        check_wrapped(ATTENTION, spec, reading(40))


def test_a_prefill_that_writes_its_padding_rows_is_found():
    """In a graph, those rows hold the results of the step's decodes."""

    def clears_padding(result, q, keys, values, seqs, out, *rest):
        for start, count, length in zip(
            seqs.cu_seqlens, seqs.host_query_lens, seqs.host_seq_lens, strict=False
        ):
            if not length:
                out[start : start + count] = 0

    with pytest.raises(KernelFault, match="wrong numbers"):
        check_wrapped(ATTENTION, PREFILL, afterwards(clears_padding))


def test_16_bit_arithmetic_does_not_pass_for_float32_unless_the_kernel_has_its_own_bound():
    spec = replace(PRODUCT, dtype=torch.float32)
    rounding = afterwards(lambda out, *_: out.half().float())
    with pytest.raises(KernelFault, match="wrong numbers"):
        check_wrapped(LINEAR, spec, rounding)
    assert 1e-4 < check_wrapped(LINEAR, spec, rounding, error_bound=1e-3, opt_in=True) < 1e-3


@pytest.mark.parametrize(
    ("name", "off"), [("top_k", 0), ("top_p", 1), ("min_p", 0), ("temperature", 1)]
)
def test_ignoring_one_sampling_filter_is_found(name, off):
    def wrap(sampling):
        def without_filter(logits, rows):
            switched_off = torch.full_like(getattr(rows, name), off)
            return sampling(logits, rows._replace(**{name: switched_off}))

        return without_filter

    with pytest.raises(KernelFault, match="other integers"):
        check_wrapped(SAMPLING, SamplingSpec(dtype=BF16, vocab_size=101), wrap, tokens=42)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_what_a_kernel_leaves_unfilled_is_nan(dtype):
    with Guards() as guards:
        tensors = [torch.empty(3, 5, dtype=dtype, device=DEVICE.torch).T for _ in range(70)]
    assert all(tensor.isnan().all() and tensor.stride() == (1, 5) for tensor in tensors)
    assert guards.intact()


@pytest.mark.gpu
def test_a_kernel_that_a_graph_does_not_record_is_found():
    def absent_from_graphs(linear):
        return lambda x, *rest: (
            x.new_empty(len(x), 72)
            if torch.cuda.is_current_stream_capturing()
            else linear(x, *rest)
        )

    with pytest.raises(KernelFault, match="when it is replayed from a graph"):
        check_wrapped(LINEAR, PRODUCT, absent_from_graphs, in_graph=True)


@pytest.mark.gpu
def test_a_graph_has_no_lengths_on_the_host():
    with pytest.raises(ValueError, match="zip"):
        check_wrapped(
            ATTENTION, replace(PREFILL, decode=True), lambda reference: reference, in_graph=True
        )


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["torch", "triton"])
@pytest.mark.parametrize("tokens", [131, 4096])
def test_prefill_passes_at_the_sizes_of_qwen3(provider, tokens):
    spec = replace(PREFILL, heads=32, kv_heads=8, head_dim=128)
    kernel = find_kernel(ATTENTION, spec, provider)
    with torch.inference_mode():
        expected = Expected(ATTENTION, spec, tokens, DEVICE)
        assert check(kernel, spec, DEVICE, expected, in_graph=False) < 2**-6


def test_copies_of_arguments_are_freed_without_a_collection():
    with gc_disabled():
        (copy,) = copy_arguments((torch.zeros(3),))
        storage = weakref.ref(copy.untyped_storage())
        del copy
        assert storage() is None
