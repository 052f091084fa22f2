"""The CPU kernel of `moe`: every weight format, the routing, and graphs."""

import math
from dataclasses import replace

import pytest
import torch

from tests.ops.test_numba import before_a_forbidden_page
from tests.ops.test_numba_ops import check_kernel
from tests.support.kernels import CPU
from tests.support.processes import run_python
from turnout.ops.cpu.program import Program
from turnout.ops.moe.format import ExpertWeights
from turnout.ops.moe.numba import KERNEL
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec

# Both projections have inputs after their last whole block, and several tasks of rows.
SPEC = ExpertsSpec(dtype=torch.float32, experts=5, top_k=3, hidden=150, inner=70, bias=True)
OAI = dict(activation="swiglu_oai", limit=7.0, alpha=1.702)
# These share their compiled products with the tests of `linear` and `quantized_linear`.
FORMATS = {
    "float32": dict(),
    "bfloat16": dict(dtype=torch.bfloat16),
    "bfloat16 weights": dict(weight_dtype=torch.bfloat16),
    "fp8": dict(weight_type="fp8", group_size=128, block_scales=True, scale_dtype=torch.bfloat16),
    "int8": dict(weight_type="int8"),
    "int8 in bfloat16": dict(weight_type="int8", group_size=32, dtype=torch.bfloat16),
    "int4": dict(weight_type="int4", group_size=32, scale_dtype=torch.float16),
    "uint4": dict(weight_type="int4", group_size=64, zero_points=True, hidden=192, inner=128),
    "nvfp4": dict(weight_type="fp4", group_size=16, scale_dtype=torch.float8_e4m3fn),
    "mxfp4": dict(weight_type="mxfp4", hidden=160, inner=96),
}
# An expert then gets few enough tokens for each kind of tile, or enough for strips or panels.
TOKENS = (1, 5, 14, 37, 131)


def assert_matches_reference(spec, arguments, actual=None):
    """Requires the reference's float32 result, but for the order of the sums."""
    expected = MOE.reference(spec, CPU)(*arguments)
    if actual is None:
        actual = KERNEL.bind(spec, CPU)(*arguments)
    bound = 1e-5 * expected.nan_to_num().abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound, equal_nan=True)


def check_bounds():
    """Checks that the kernel reads nothing past its tensors. Such a read kills the process."""
    for name in ("bfloat16 weights", "nvfp4", "uint4", "mxfp4"):
        spec = replace(SPEC, top_k=5, shared_expert=True, **FORMATS[name])
        for tokens in (1, 49):
            x, logits, gate_up, down, shared = MOE.sample(spec, tokens, CPU.torch)
            x, logits, shared = map(before_a_forbidden_page, (x, logits, shared))
            projections = [
                ExpertWeights(
                    *(None if part is None else before_a_forbidden_page(part) for part in weights)
                )
                for weights in (gate_up, down)
            ]
            assert_matches_reference(spec, (x, logits, *projections, shared))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_every_format_passes_the_trial_s_check(name, interleaved):
    spec = replace(SPEC, interleaved=interleaved, shared_expert=interleaved, **FORMATS[name])
    for tokens in TOKENS:
        check_kernel(MOE, spec, tokens)


@pytest.mark.parametrize(
    "fields",
    [
        OAI,
        dict(interleaved=True, **OAI),
        dict(bias=False, renormalize=False, shared_expert=True),
        dict(experts=1, top_k=1, hidden=1, inner=1, interleaved=True),
        dict(experts=512, top_k=10, hidden=33, inner=7, shared_expert=True),
        dict(experts=512, top_k=10, hidden=33, inner=7, renormalize=False),
    ],
    ids=str,
)
def test_activations_routings_and_sizes(fields):
    spec = replace(SPEC, **fields)
    for tokens in (1, 6, 90):
        assert_matches_reference(spec, MOE.awkward(spec, tokens, CPU.torch))


def test_float16():
    check_kernel(MOE, replace(SPEC, dtype=torch.float16, shared_expert=True), 9)


def test_no_tokens():
    assert KERNEL.bind(SPEC, CPU)(*MOE.sample(SPEC, 0, CPU.torch)).shape == (0, SPEC.hidden)


def test_more_tokens_than_run_at_one_time():
    spec = replace(SPEC, hidden=32, inner=8, shared_expert=True)
    assert_matches_reference(spec, MOE.sample(spec, 2051, CPU.torch))


@pytest.mark.parametrize(
    "counts", [(25, 25, 25, 25, 25), (125,), (1, 1, 1, 1, 121), (24, 0, 48)], ids=str
)
def test_the_table_of_groups_has_room_for_any_routing(counts):
    """With so many inputs, a group has at most 24 slots. The first case needs every row."""
    spec = replace(SPEC, top_k=1, hidden=8192, inner=2)
    x, logits, *others = MOE.sample(spec, sum(counts), CPU.torch)
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    logits[torch.randperm(len(x)), experts] = 100
    assert_matches_reference(spec, (x, logits, *others))


@pytest.mark.parametrize("renormalize", [True, False])
def test_logits_that_tie_or_are_not_finite_route_as_in_the_reference(renormalize):
    spec = replace(SPEC, renormalize=renormalize)
    rows = [
        [1, 1, 1, 1, 1],
        [-1, -0.0, 0.0, -0.0, 0.0],
        [-math.inf, -math.inf, -math.inf, 0, -math.inf],
        [-30000, 30000, 0, 30000, 29999],
        [0, 1, 2, 3, math.nan],
        [math.nan] * 5,
        [-math.inf] * 5,
        [0, math.inf, 0, 0, 0],
    ]
    x, _, *others = MOE.sample(spec, len(rows), CPU.torch)
    arguments = (x, torch.tensor(rows), *others)
    actual = KERNEL.bind(spec, CPU)(*arguments)
    assert actual.isnan().any(1).tolist() == [False] * 4 + [True] * 4
    assert_matches_reference(spec, arguments, actual)


@pytest.mark.parametrize("name", ["bfloat16 weights", "fp8", "mxfp4"])
def test_a_graph_is_one_program_and_follows_the_routing(name):
    spec = replace(SPEC, shared_expert=True, **OAI, **FORMATS[name])
    moe = KERNEL.bind(spec, CPU)
    arguments = x, logits, *_ = MOE.sample(spec, 11, CPU.torch)
    results = []
    graph = CPU.capture(lambda: results.append(moe(*arguments)))
    assert [type(step) for step in graph._recorder.steps] == [Program]
    for bias in (0, 100, -100):
        x.normal_()
        logits.normal_()[:, :2] += bias
        graph.replay()
        assert_matches_reference(spec, arguments, results[0])


def test_it_reads_nothing_past_its_tensors():
    done = run_python("-c", f"from {__name__} import check_bounds; check_bounds()")
    assert done.returncode == 0, done.stderr
