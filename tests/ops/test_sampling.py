"""The sampling op: the reference and Triton's kernel."""

import itertools

import pytest
import torch

from tests.support.kernels import DEVICE, DTYPES, bind, tensor
from turnout.ops.sampling import triton as sampling_triton
from turnout.ops.sampling.op import NO_TOKEN, SAMPLING, RowSettings, SamplingSpec

BOTH = pytest.mark.parametrize("provider", ["reference", "triton"])
FILTERS = list(itertools.product([0.6, 1.7], [0, 20, 300], [1.0, 0.8], [0.0, 0.05]))


def sample(provider, logits, rows):
    """Returns a token for each row of (temperature, top_k, top_p, min_p, draw)."""
    temperature, top_k, *others = tensor(rows, torch.float32).T
    settings = RowSettings(temperature.clone(), top_k.int(), *map(torch.clone, others))
    logits = logits.to(DEVICE.torch).expand(len(rows), -1).contiguous()
    spec = SamplingSpec(dtype=logits.dtype, vocab_size=logits.shape[1])
    return bind(SAMPLING, spec, provider)(logits, settings).tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_draws_the_reference_s_tokens(monkeypatch, dtype):
    # There are several tiles, and a top-k on either side of one.
    monkeypatch.setattr(sampling_triton, "TILE", 256)
    logits = (3 * torch.randn(len(FILTERS), 700)).to(dtype)
    rows = [(*settings, torch.rand(()).item()) for settings in FILTERS]
    assert sample("triton", logits, rows) == sample("reference", logits, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_triton_draws_the_reference_s_tokens_from_a_full_vocabulary(dtype):
    rows = [
        (*settings, torch.rand(()).item())
        for settings in [*FILTERS, (0, 0, 1, 0), (1, 50000, 0.99, 0)]
    ]
    logits = (5 * torch.randn(len(rows), 151936)).to(dtype)
    assert sample("triton", logits, rows) == sample("reference", logits, rows)


@BOTH
@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ((1, 0, 1, 0), [2, 8, 0, 4, 6]),
        ((0.5, 0, 1, 0), [1, 10, 0, 3, 6]),  # squared: 1, 16, 0, 4 and 9 in 30
        ((1, 2, 1, 0), [0, 11, 0, 0, 9]),
        ((1, 0, 0.75, 0), [0, 9, 0, 4, 7]),  # 0.4 and 0.3 fall short, so 0.2 is kept
        ((1, 3, 0.75, 0), [0, 11, 0, 0, 9]),  # but they are 7/9 of what top-k leaves
        ((1, 0, 1, 0.6), [0, 11, 0, 0, 9]),
        ((1, 0, 1, 1), [0, 20, 0, 0, 0]),
        ((1, 0, 1e-30, 0), [0, 20, 0, 0, 0]),
        ((1e30, 2, 1, 0), [0, 10, 0, 0, 10]),
        ((1e-5, 0, 1, 0), [0, 20, 0, 0, 0]),
    ],
)
def test_evenly_spread_draws_follow_the_filtered_distribution(provider, settings, counts):
    logits = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3]).log()
    tokens = sample(provider, logits, [(*settings, (step + 0.5) / 20) for step in range(20)])
    assert [tokens.count(token) for token in range(5)] == counts


@BOTH
def test_greedy_takes_the_first_of_equal_logits(monkeypatch, provider):
    monkeypatch.setattr(sampling_triton, "TILE", 256)
    logits = torch.zeros(700).index_fill(0, torch.tensor([300, 200, 456, 699]), 1)
    assert sample(provider, logits, [(0, 0, 1, 0, 0.9)]) == [200]


@BOTH
def test_the_ends_of_the_draw_never_take_a_banned_token(provider):
    logits = torch.tensor([-torch.inf, 1.0, 0.0, -torch.inf])
    assert sample(provider, logits, [(1, 0, 1, 0, 0), (1, 3, 1, 0, 1 - 2**-24)]) == [1, 2]


@BOTH
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "logits", [[1, torch.nan, 2], [torch.nan] * 3, [1, torch.inf, 2], [-torch.inf] * 3], ids=str
)
def test_broken_logits_give_no_token(provider, logits):
    rows = [(0, 0, 1, 0, 0.5), (1, 2, 0.9, 0.1, 0.5)]
    assert sample(provider, torch.tensor(logits), rows) == [NO_TOKEN] * 2
