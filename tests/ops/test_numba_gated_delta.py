"""The CPU kernel of `gated_delta`: sizes, chunks, decays and the state that it leaves."""

from dataclasses import replace

import pytest
import torch

from tests.ops.test_numba import before_a_forbidden_page
from tests.ops.test_numba_ops import check_kernel
from tests.support.cases import exhaustive
from tests.support.kernels import CPU, DTYPES, copied
from tests.support.processes import run_python
from turnout.ops.gated_delta.numba import CHUNK_SIZE, KERNEL
from turnout.ops.gated_delta.op import GATED_DELTA, GatedDeltaSpec, sample_batch

# The values are one whole tile of columns and a part of another.
SPEC = GatedDeltaSpec(dtype=torch.float32, key_heads=2, value_heads=6, key_dim=20, value_dim=44)


def assert_matches_reference(spec, arguments):
    """Requires the reference's float32 outputs and state, and so the same NaN where none is due."""
    *_, expected_state, _, expected_out = expected = copied(arguments)
    GATED_DELTA.reference(spec, CPU)(*expected)
    KERNEL.bind(spec, CPU)(*arguments)
    *_, state, _, out = arguments
    torch.testing.assert_close(state.conv, expected_state.conv, rtol=0, atol=0, equal_nan=True)
    for actual, wanted in ((state.recurrent, expected_state.recurrent), (out, expected_out)):
        bound = 2e-5 * wanted.nan_to_num().abs().max().item()
        torch.testing.assert_close(actual, wanted, rtol=0, atol=bound, equal_nan=True)


def check_bounds():
    """Checks that the kernel reads nothing past its tensors. Such a read kills the process."""
    for decode, query_len in ((True, 1), (False, 5)):
        spec = replace(SPEC, decode=decode)
        *inputs, weights, state, seqs, out = sample_batch(spec, [query_len], [9], CPU.torch)
        seqs.slots.fill_(len(state.conv) - 1)
        weights, state = (
            type(group)(*map(before_a_forbidden_page, group)) for group in (weights, state)
        )
        *inputs, out = map(before_a_forbidden_page, (*inputs, out))
        assert_matches_reference(spec, (*inputs, weights, state, seqs, out))


@pytest.mark.parametrize("dtype", [*DTYPES[:2], exhaustive(DTYPES[2])], ids=str)
@pytest.mark.parametrize("decode", [False, True])
def test_it_passes_the_trial_s_check(dtype, decode):
    for tokens in (1, 9 if decode else 231):
        check_kernel(GATED_DELTA, replace(SPEC, dtype=dtype, decode=decode), tokens)


@pytest.mark.parametrize(
    "sizes",
    [
        dict(key_heads=1, value_heads=1, key_dim=1, value_dim=1, conv_kernel_size=1),
        dict(key_heads=3, value_heads=3, key_dim=67, value_dim=5, conv_kernel_size=2),
        dict(key_heads=1, value_heads=2, key_dim=7, value_dim=97, conv_kernel_size=7),
        dict(key_heads=2, value_heads=4, key_dim=128, value_dim=128, norm_eps=0.1),
    ],
    ids=str,
)
def test_it_takes_any_sizes(sizes):
    spec = replace(SPEC, **sizes)
    query_lens = [1, 1, 2, 3, CHUNK_SIZE, CHUNK_SIZE + 1]
    seq_lens = [1, 30, 0, 4, CHUNK_SIZE, CHUNK_SIZE + 11]
    assert_matches_reference(spec, sample_batch(spec, query_lens, seq_lens, CPU.torch))
    spec = replace(spec, decode=True)
    assert_matches_reference(spec, GATED_DELTA.awkward(spec, 8, CPU.torch))


def test_decays_from_none_to_total():
    """The kernel applies them at different times: never, every few tokens, or at each one."""
    spec = replace(SPEC, decode=False)
    arguments = qkv, _, b, a, weights, *_ = sample_batch(spec, [100], [150], CPU.torch)
    weights.a_log.copy_(torch.tensor([-100, -1, 1, 3, 4.5, 9]))
    qkv[:, 2 * spec.key_size :] *= 1e4
    a[7::9] = -100
    b[5::11] = 100
    # The reference's chunks lose precision at such decays, so it takes one token at a time.
    *inputs, _, state, seqs, out = copied(arguments)
    step = GATED_DELTA.reference(replace(spec, decode=True), CPU)
    for token in range(100):
        one = seqs._replace(seq_lens=seqs.seq_lens - 99 + token, host_seq_lens=[51 + token])
        rows = slice(token, token + 1)
        step(*(tensor[rows] for tensor in inputs), weights, state, one, out[rows])
    KERNEL.bind(spec, CPU)(*arguments)
    torch.testing.assert_close(arguments[-1], out, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(arguments[-3].recurrent, state.recurrent, rtol=1e-4, atol=1e-2)


def test_the_slots_may_have_any_stride():
    *inputs, state, seqs, out = sample_batch(SPEC, [1, 6], [8, 20], CPU.torch)
    spaced = type(state)(*(torch.stack([tensor, tensor], dim=1)[:, 1] for tensor in state))
    assert_matches_reference(SPEC, (*inputs, spaced, seqs, out))


def test_it_reads_nothing_past_its_tensors():
    done = run_python("-c", f"from {__name__} import check_bounds; check_bounds()")
    assert done.returncode == 0, done.stderr


def test_plain_x86_64_gives_the_same_results():
    code = f"from {__name__} import check_bounds; check_bounds()"
    done = run_python("-c", code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert done.returncode == 0, done.stderr
