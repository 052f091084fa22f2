"""Gated DeltaNet: its reference against transformers, and the Triton kernels against both."""

from dataclasses import replace

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as oracle

from tests.support.kernels import DEVICE, DTYPES, bind, copied, run_trial_check, tensor
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.trial.check import Expected, KernelFault, check
from turnout.dispatch.trial.guards import same_bits
from turnout.ops.gated_delta.op import (
    GATED_DELTA,
    GatedDeltaSpec,
    GatedDeltaState,
    StateSequences,
    sample_batch,
)
from turnout.ops.quantize.format import FP8_GROUPS
from turnout.platforms.cpu_graph import find_tensors

SPEC = GatedDeltaSpec(dtype=torch.float32, key_heads=2, value_heads=6, key_dim=24, value_dim=20)
# The interpreter's time goes with the number of heads.
SMALL = replace(SPEC, key_heads=1, value_heads=2)
QWEN = GatedDeltaSpec(
    dtype=torch.bfloat16, key_heads=16, value_heads=48, key_dim=128, value_dim=128
)
EVERY_PROVIDER = pytest.mark.parametrize("provider", ["reference", "triton"])
BOTH_PHASES = pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
# The interpreter warns about the NaN that samples hold, and about the exponential in SiLU.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow .* in exp2")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def by_transformers(spec, qkv, z, b, a, weights):
    """Returns a new sequence's output and final matrices, in float32, one token at a time."""
    qkv, z, b, a, weights = copied((qkv, z, b, a, weights), torch.float32)
    convolved = oracle.causal_conv1d_fn(qkv.T[None], weights.conv, activation="silu").mT
    q, k, v = convolved.split([spec.key_size, spec.key_size, spec.output_size], dim=2)

    def key_heads(x):
        heads = x.unflatten(2, (spec.key_heads, spec.key_dim))
        return heads.repeat_interleave(spec.value_heads // spec.key_heads, dim=2)

    result, matrices = oracle.torch_recurrent_gated_delta_rule(
        key_heads(q),
        key_heads(k),
        v.unflatten(2, (spec.value_heads, spec.value_dim)),
        g=-weights.a_log.exp() * torch.nn.functional.softplus(a + weights.dt_bias)[None],
        beta=b.sigmoid()[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    norm = oracle.Qwen3_5RMSNormGated(spec.value_dim, eps=spec.norm_eps)
    norm.weight = torch.nn.Parameter(weights.norm, requires_grad=False)
    return norm(result[0], z.reshape(result[0].shape)).flatten(1), matrices[0]


def new_sequence(spec, tokens):
    """Returns the arguments for one sequence from its start, in a state that is all NaN."""
    arguments = sample_batch(spec, [tokens], [tokens], DEVICE.torch)
    for state_tensor in arguments[5]:
        state_tensor.fill_(torch.nan)
    return arguments


def run_in_steps(spec, provider, arguments, query_lens):
    """Runs one new sequence in steps of these lengths, and returns its output and matrices.

    Steps of one token are decodes.
    """
    *inputs, weights, state, seqs, out = arguments
    start = 0
    for query_len in query_lens:
        end = start + query_len
        step = StateSequences(seqs.slots, tensor([end]), tensor([0, query_len]), [end], [query_len])
        function = bind(GATED_DELTA, replace(spec, decode=query_len == 1), provider)
        function(*(rows[start:end] for rows in inputs), weights, state, step, out[start:end])
        start = end
    return out, state.recurrent[seqs.slots[0]]


def relative_error(actual, expected):
    return ((actual.float() - expected).abs().max() / expected.abs().max()).item()


@EVERY_PROVIDER
@pytest.mark.parametrize("query_lens", [[35], [1, 1, 2, 1, 18, 3, 1]], ids=["whole", "in steps"])
def test_a_sequence_matches_transformers(provider, query_lens):
    arguments = new_sequence(SPEC, sum(query_lens))
    expected = by_transformers(SPEC, *arguments[:5])
    actual = run_in_steps(SPEC, provider, arguments, query_lens)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


def test_the_reference_carries_its_state_through_a_long_prompt():
    arguments = new_sequence(SMALL, 1100)
    expected = by_transformers(SMALL, *arguments[:5])
    actual = run_in_steps(SMALL, "reference", arguments, [1100])
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5)


@EVERY_PROVIDER
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 1e-4), (torch.float16, 0.002), (torch.bfloat16, 0.016)]
)
@pytest.mark.parametrize("beta_logit", [3, 6])
def test_a_repeated_token_with_beta_near_one_and_no_decay(provider, dtype, bound, beta_logit):
    spec = replace(SMALL, dtype=dtype, value_heads=1)
    qkv, _, b, a, *_ = arguments = new_sequence(spec, 70)
    qkv[1:] = qkv[0]
    b.fill_(beta_logit)
    a.fill_(-30)
    expected = by_transformers(spec, *arguments[:5])
    actual = run_in_steps(spec, provider, arguments, [70])
    assert max(map(relative_error, actual, expected)) < bound


@EVERY_PROVIDER
def test_a_decay_whose_inverse_overflows(provider):
    _, _, _, a, weights, *_ = arguments = new_sequence(SMALL, 21)
    weights.a_log.fill_(2.7)
    a += 100
    expected = by_transformers(SMALL, *arguments[:5])
    actual = run_in_steps(SMALL, provider, arguments, [20, 1])
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@EVERY_PROVIDER
def test_a_huge_decay_does_not_round_away_the_small_ones_after_it(provider):
    _, _, _, a, weights, *_ = arguments = new_sequence(SMALL, 30)
    weights.a_log.fill_(4.6)
    a -= 7
    a[1::16] = 100
    expected = by_transformers(SMALL, *arguments[:5])
    actual = run_in_steps(SMALL, provider, arguments, [30])
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("magnitude", [1e-7, 1e9])
def test_bfloat16_values_far_from_one(magnitude):
    spec = replace(SMALL, dtype=torch.bfloat16)
    arguments = new_sequence(spec, 70)
    arguments[0][:, 2 * spec.key_size :] *= magnitude
    expected = by_transformers(spec, *arguments[:5])
    actual = run_in_steps(spec, "triton", arguments, [40, 30])
    assert max(map(relative_error, actual, expected)) < 0.01


@BOTH_PHASES
@pytest.mark.parametrize(
    "fields",
    [
        *(dict(dtype=dtype) for dtype in DTYPES),
        dict(dtype=torch.bfloat16, conv_kernel_size=3, key_dim=8, value_dim=72, value_heads=1),
        dict(dtype=torch.bfloat16, value_dim=128, output_format=FP8_GROUPS),
    ],
    ids=[*map(str, DTYPES), "three taps", "to fp8"],
)
def test_triton_passes_the_trial(fields, decode):
    spec = replace(SMALL, decode=decode, **fields)
    run_trial_check(GATED_DELTA, spec, "triton", 9 if decode else 60)


@EVERY_PROVIDER
@BOTH_PHASES
def test_padding_and_other_slots_keep_their_bits(provider, decode):
    spec = replace(SMALL, decode=decode)
    query_lens = [1] * 4 if decode else [3, 5, 0, 2]
    *inputs, state, seqs, out = sample_batch(spec, query_lens, [0, 9, 0, 0], DEVICE.torch)
    slot = seqs.slots[1].item()
    seqs.slots[0] = slot  # padding may name any slot
    before = copied(state)
    bind(GATED_DELTA, spec, provider)(*inputs, state, seqs, out)

    for old, new in zip(before, state, strict=True):
        changed = [index for index in range(len(old)) if not same_bits(old[index], new[index])]
        assert changed == [slot]
    is_live = torch.tensor([False, True, False, False]).repeat_interleave(torch.tensor(query_lens))
    assert out[is_live].isfinite().all() and out[~is_live].isnan().all()


def test_more_sequences_than_a_program_searches_at_once():
    spec = replace(SMALL, value_heads=1)
    arguments = sample_batch(spec, [2, *[0] * 33, 17], [2, *[0] * 33, 20], DEVICE.torch)
    expected = copied(arguments)
    bind(GATED_DELTA, spec, "reference")(*expected)
    bind(GATED_DELTA, spec, "triton")(*arguments)
    torch.testing.assert_close(find_tensors(arguments), find_tensors(expected), rtol=0, atol=2e-5)


@BOTH_PHASES
def test_slots_past_two_billion_values(decode):
    """Only the pages that are touched take memory on a CPU."""
    spec = replace(SMALL, dtype=torch.bfloat16, decode=decode)
    *inputs, state, seqs, expected = sample_batch(spec, [1], [9], DEVICE.torch)
    slot = seqs.slots.item()
    far_state = []
    for near in state:
        try:
            far = near.new_empty_strided((3, *near.shape[1:]), (1 << 30, *near.stride()[1:]))
        except RuntimeError:
            pytest.skip("the device cannot reserve 12 GiB")
        far[2] = near[slot]
        far_state.append(far)

    function = bind(GATED_DELTA, spec, "triton")
    out = torch.empty_like(expected)
    function(*inputs, state, seqs, expected)
    function(*inputs, GatedDeltaState(*far_state), seqs._replace(slots=tensor([2])), out)
    assert torch.equal(out, expected)
    assert all(torch.equal(far[2], near[slot]) for far, near in zip(far_state, state, strict=True))


def forgets_the_matrices(reference, arguments):
    before = arguments[5].recurrent.clone()
    reference(*arguments)
    arguments[5].recurrent.copy_(before)


def forgets_the_ring(reference, arguments):
    before = arguments[5].conv.clone()
    reference(*arguments)
    arguments[5].conv.copy_(before)


def decays_the_slot_of_padding(reference, arguments):
    *_, state, seqs, _ = arguments
    reference(*arguments)
    state.recurrent[seqs.slots[seqs.seq_lens == 0].long()] *= 0.5


def continues_the_last_owner(reference, arguments):
    *inputs, seqs, out = arguments
    ring_size = SMALL.conv_kernel_size
    later = [seq_len and seq_len + ring_size for seq_len in seqs.host_seq_lens]
    reference(*inputs, seqs._replace(seq_lens=tensor(later), host_seq_lens=later), out)


@BOTH_PHASES
@pytest.mark.parametrize(
    "fault",
    [forgets_the_matrices, forgets_the_ring, decays_the_slot_of_padding, continues_the_last_owner],
)
def test_the_trial_finds_faults_in_the_state(fault, decode):
    spec = replace(SMALL, dtype=torch.bfloat16, decode=decode)
    reference = bind(GATED_DELTA, spec, "reference")
    kernel = Kernel(
        op=GATED_DELTA,
        provider="faulty",
        build=lambda spec, device: lambda *arguments: fault(reference, arguments),
        handles={},
        platforms=(),
    )
    with pytest.raises(KernelFault, match="wrong numbers"):
        check(kernel, spec, DEVICE, Expected(GATED_DELTA, spec, 16, DEVICE), in_graph=False)


def test_an_awkward_decode_holds_little_state_at_any_batch_size():
    state = GATED_DELTA.awkward(replace(QWEN, decode=True), 1024, torch.device("cpu"))[5]
    assert state.recurrent.nbytes < 64 << 20


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(value_heads=5), "5 value heads are not a multiple of its 2 key heads"),
        (dict(output_format=FP8_GROUPS), "value heads of 20 cannot quantize"),
    ],
)
def test_an_impossible_spec_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(SPEC, **fields)


def test_a_transposed_state_is_refused():
    *inputs, state, seqs, out = new_sequence(SPEC, 2)
    transposed = state._replace(recurrent=state.recurrent.mT.contiguous().mT)
    with pytest.raises(ValueError, match=r"state\.recurrent must be contiguous"):
        bind(GATED_DELTA, SPEC, "triton")(*inputs, transposed, seqs, out)


@pytest.mark.gpu
@pytest.mark.parametrize(("decode", "tokens"), [(True, 256), (False, 131), (False, 8192)])
@pytest.mark.parametrize(
    "fields",
    [{}, dict(output_format=FP8_GROUPS), dict(dtype=torch.float16), dict(dtype=torch.float32)],
    ids=["bfloat16", "to fp8", "float16", "float32"],
)
def test_the_heads_of_a_full_size_model(fields, decode, tokens):
    run_trial_check(GATED_DELTA, replace(QWEN, decode=decode, **fields), "triton", tokens)
