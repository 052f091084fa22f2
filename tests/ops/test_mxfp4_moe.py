"""The op of the MXFP4 experts: the format, the reference, and the kernels against it."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.cases import exhaustive, sampled
from tests.support.described import H100, card
from tests.support.kernels import CATALOG, DEVICE, assert_matches_reference, bind, device_for
from turnout.dispatch.layout import sample_arguments
from turnout.ops.moe import op as moe_op
from turnout.ops.moe import triton as moe_triton
from turnout.ops.mxfp4_moe import format as mxfp4
from turnout.ops.mxfp4_moe import hopper, hopper_layout
from turnout.ops.mxfp4_moe import triton as portable
from turnout.ops.mxfp4_moe.format import Projection, unpack
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec

E2M1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
# Three groups of inputs fill no tile exactly.
SPEC = MoeSpec(dtype=torch.bfloat16, experts=4, top_k=2, hidden=96, inner=96)
PROVIDERS = ["triton", "triton_hopper", "numba"]
KERNELS = pytest.mark.parametrize("provider", PROVIDERS)
pytestmark = pytest.mark.usefixtures("new_buffers_hold_nan")
EVERY_PROVIDER = pytest.mark.parametrize("provider", ["reference", *PROVIDERS])


def with_dtypes(*providers):
    pairs = [
        (provider, dtype)
        for provider in providers
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    ]
    pairs = [pair for pair in pairs if pair != ("triton_hopper", torch.float16)]
    return pytest.mark.parametrize(("provider", "dtype"), pairs, ids=str)


def sample(spec, provider, tokens):
    """Returns sample arguments, each with NaN in the memory on both sides of it."""

    def surrounded(tensor):
        size = tensor.numel()
        return tensor.new_empty(size + 8192)[4096 : 4096 + size].view(tensor.shape).copy_(tensor)

    x, logits, *projections = MXFP4_MOE.sample(spec, tokens, device_for(provider).torch)
    return (
        surrounded(x),
        surrounded(logits),
        *(Projection(*map(surrounded, projection)) for projection in projections),
    )


def check(spec, provider, tokens):
    assert_matches_reference(MXFP4_MOE, spec, provider, sample(spec, provider, tokens))


def strategy_edges(spec, provider):
    """Returns the first and the last token count of each strategy."""
    kernel = next(
        kernel for kernel in CATALOG.candidates(MXFP4_MOE, spec) if kernel.provider == provider
    )
    lasts = list(kernel.variants(spec, device_for(provider).platform)) or [1, 7, 70]
    return sorted({1, *lasts, *(last + 1 for last in lasts)})


@with_dtypes(*PROVIDERS)
def test_every_strategy(provider, dtype):
    spec = replace(SPEC, dtype=dtype)
    for tokens in strategy_edges(spec, provider):
        check(spec, provider, tokens)


@KERNELS
@pytest.mark.parametrize(
    "sizes",
    [
        dict(experts=1, top_k=1, hidden=32, inner=32),
        dict(experts=3, top_k=3, hidden=288, inner=32),
        exhaustive(dict(experts=37, hidden=32, inner=160, limit=2.0, alpha=1.0)),
    ],
    ids=str,
)
def test_any_number_of_experts_and_any_multiple_of_32(provider, sizes):
    for tokens in (1, 5, 19):
        check(replace(SPEC, **sizes), provider, tokens)


@KERNELS
@pytest.mark.exhaustive
def test_90_groups_of_inputs(provider):
    check(replace(SPEC, hidden=32, inner=2880, top_k=1), provider, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "triton_hopper"])
@pytest.mark.parametrize("experts", [32, 128])
def test_at_the_sizes_of_gpt_oss(provider, experts):
    spec = replace(SPEC, experts=experts, top_k=4, hidden=2880, inner=2880)
    for tokens in [*strategy_edges(spec, provider), 4096]:
        check(spec, provider, tokens)


@EVERY_PROVIDER
def test_no_tokens(provider):
    assert bind(MXFP4_MOE, SPEC, provider)(*sample(SPEC, provider, 0)).shape == (0, 96)


@KERNELS
@pytest.mark.parametrize("tokens", sampled([1, 8, 17, 50, 129, 161, 193], 1, 17, 161))
def test_every_token_on_the_same_experts(provider, tokens):
    """The counts leave a last tile of each width."""
    x, logits, *weights = sample(SPEC, provider, tokens)
    logits[:, 1::2] += 100
    assert_matches_reference(MXFP4_MOE, SPEC, provider, (x, logits, *weights))


@EVERY_PROVIDER
@pytest.mark.parametrize("tokens", sampled([1, 5, 20], 20))
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([1, 1, 1, 1], 15),  # the lower number wins a tie
        ([-1, -0.0, 0.0, 0.0], 30),
        ([-3, -2, -5, -2], 50),
        ([-math.inf, -math.inf, 0, -math.inf], 40),
        ([1, 0, -1, 2], (10 + 80 * math.e) / (1 + math.e)),  # the softmax is over the chosen alone
        ([30000, 0, 30000, 0], 25),
    ],
)
def test_routing(provider, tokens, row, expected):
    spec = replace(SPEC, dtype=torch.float32, hidden=32, inner=32)
    x, logits, gate_up, down = sample(spec, provider, tokens)
    down.blocks.zero_()
    down.bias.copy_(torch.tensor([10, 20, 40, 80])[:, None])
    out = bind(MXFP4_MOE, spec, provider)(x, logits.copy_(torch.tensor(row)), gate_up, down)
    torch.testing.assert_close(out, torch.full_like(out, expected))


@EVERY_PROVIDER
@pytest.mark.parametrize("tokens", [4, 20])
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(provider, tokens):
    x, logits, *weights = sample(SPEC, provider, tokens)
    moe = bind(MXFP4_MOE, SPEC, provider)
    before = moe(x, logits, *weights)
    x[0, 5] = math.nan
    logits[1] = -math.nan
    logits[2, 3] = math.nan
    after = moe(x, logits, *weights)
    assert after[:3].isnan().all()
    torch.testing.assert_close(after[3:], before[3:])


@with_dtypes(*PROVIDERS)
@pytest.mark.parametrize("tokens", [1, exhaustive(20)])
def test_activations_in_the_tens_of_thousands(provider, dtype, tokens):
    """The weights are small enough to keep such inputs inside the clamp. Outputs are as large."""
    spec = replace(SPEC, dtype=dtype)
    x, logits, gate_up, down = sample(spec, provider, tokens)
    x.mul_(15000).clamp_(-60000, 60000)
    gate_up.scales.sub_(14)
    down.scales.add_(12)
    assert 10000 < bind(MXFP4_MOE, spec, provider)(x, logits, gate_up, down).abs().max() < math.inf
    assert_matches_reference(MXFP4_MOE, spec, provider, (x, logits, gate_up, down))


def test_all_16_codes_at_all_256_scales_unpack_to_their_values():
    blocks = torch.tensor(
        [[code | (15 - code) << 4 for code in range(16)]], dtype=torch.uint8
    ).expand(256, 1, 16)
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE.torch)[:, None]
    actual = unpack(blocks.to(DEVICE.torch), scales).cpu()
    expected = torch.tensor(
        [[value * 2.0 ** (scale - 127) for value in E2M1] for scale in range(255)]
    )
    assert torch.equal(actual[:255, 0::2], expected)
    assert torch.equal(actual[:255, 1::2], expected.flip(1))
    assert actual[[0, 127, 134], 4].tolist() == [2.0**-127, 1, 128]
    assert actual[255].isnan().all()


@with_dtypes("reference", *PROVIDERS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # the largest weights are infinite
def test_every_code_at_every_scale_is_exact(provider, dtype):
    """Expert e has one weight in each row, of code e, and row s has scale s.

    That weight meets an activation of exactly 1.
    """
    spec = MoeSpec(dtype=dtype, experts=16, top_k=1, hidden=256, inner=32, alpha=100.0)
    supported = hopper_layout.SCALES if provider == "triton_hopper" else range(255)
    scales = torch.arange(256).clamp(supported[0], supported[-1])
    x, logits, gate_up, down = sample(spec, provider, 16)
    gate_up.blocks.zero_()
    gate_up.bias.copy_(torch.tensor([1, 0] * 32))
    down.blocks.zero_()
    down.bias.zero_()
    down.scales.copy_(scales[:, None])
    for code in range(16):
        down.blocks[code, :, 0, code] = code << 4 * (code % 2)
    out = bind(MXFP4_MOE, spec, provider)(x, logits.copy_(torch.eye(16)), gate_up, down)
    expected = torch.tensor(E2M1, dtype=torch.float64)[:, None] * 2.0 ** (scales.double() - 127)
    assert torch.equal(out.cpu(), expected.to(dtype))


def test_the_hopper_layout_objects_to_exactly_the_scales_that_it_cannot_hold():
    def objection(scale, byte=0x10):
        _, _, _, down = MXFP4_MOE.sample(SPEC, 0, DEVICE.torch)
        down.scales[3, 95, 2] = scale
        down.blocks[3, 95, 2] = byte
        return hopper_layout.LAYOUT.objection(down)

    assert [scale for scale in range(256) if objection(scale) is None] == list(range(18, 145))
    assert objection(145) == "its scales lie outside 2^-109 to 2^17"
    assert objection(0, byte=0x80) is None  # a block of zeros
    assert objection(200, byte=0) is not None


def test_the_reference_unpacks_only_the_experts_in_use_a_piece_at_a_time(monkeypatch):
    x, logits, *weights = sample(SPEC, "reference", 1)
    moe = bind(MXFP4_MOE, SPEC, "reference")
    sizes = []
    whole = moe(x, logits, *weights)
    monkeypatch.setattr(moe_op, "_DEQUANTIZED_VALUES", 1000)

    def counting_unpack(blocks, scales):
        sizes.append(2 * blocks.numel())
        return unpack(blocks, scales)

    monkeypatch.setattr(mxfp4, "unpack", counting_unpack)
    torch.testing.assert_close(moe(x, logits, *weights), whole)
    assert (max(sizes), sum(sizes)) == (960, SPEC.top_k * 3 * 96 * 96)


@pytest.mark.parametrize(
    "sizes", [dict(hidden=48), dict(inner=48), dict(top_k=5), dict(top_k=0)], ids=str
)
def test_sizes_that_mean_nothing_are_refused(sizes):
    with pytest.raises(ValueError, match="multiples of 32, and top_k from 1"):
        replace(SPEC, **sizes)


@KERNELS
def test_a_tensor_that_a_kernel_would_misread_is_refused(provider):
    x, logits, gate_up, down = sample(SPEC, provider, 3)
    moe = bind(MXFP4_MOE, SPEC, provider)
    with pytest.raises(ValueError, match="logits must be contiguous"):
        moe(x, logits.T.contiguous().T, gate_up, down)
    with pytest.raises(ValueError, match=r"gate_up.blocks must be torch.uint8 \[4, 192, 3, 16\]"):
        moe(x, logits, down, down)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shared_memory", [16384, 49152, 65536, 101376])
def test_portable_tiles_shrink_to_the_chip_and_stay_right(shared_memory, monkeypatch):
    strategies = moe_triton.choose_strategies(SPEC.general, card("sm_86", 24, shared_memory))
    assert all(
        moe_triton.shared_bytes(tiles, SPEC.general, "down") <= shared_memory
        for strategy in strategies
        for tiles in strategy[:2]
    )
    assert (strategies == moe_triton.choose_strategies(SPEC.general, H100)) == (
        shared_memory == 101376
    )
    monkeypatch.setattr(moe_triton, "choose_strategies", lambda *_: strategies)
    for tokens in (1, 512):
        check(SPEC, "triton", tokens)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel", [portable.KERNEL, hopper.KERNEL], ids=lambda kernel: kernel.provider
)
@pytest.mark.parametrize("tokens", [1, 8, 70])
def test_a_graph_replays_on_another_routing(kernel, tokens):
    device = device_for(kernel.provider)
    outs = []
    x, logits, *weights = sample_arguments(kernel.layout, MXFP4_MOE, SPEC, tokens, device)
    moe = kernel.bind(SPEC, device)
    graph = device.capture(lambda: outs.append(moe(x, logits, *weights)))
    for bias in (0, 100):
        x.normal_()
        logits.normal_()[:, 2:] += bias
        graph.replay()
        assert torch.equal(outs[1], moe(x, logits, *weights))
