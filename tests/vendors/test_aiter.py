"""The AITER adapter, against stand-ins for each of its signatures."""

import sys
from dataclasses import replace

import pytest
import torch
from packaging.version import Version

from tests.support.described import setup_for
from tests.vendors.aiter_forms import forms
from tests.vendors.machine import AITERS, NEW_GEMM, distance, plan_of, providers, reasons, scores
from turnout.dispatch.candidates import MaxBatch, OpUse
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import make_plan
from turnout.ops.catalog import installed_catalog
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.platforms.device import Device
from turnout.platforms.presets import preset_platform

HOST = torch.device("cpu")
SPEC = LinearSpec(dtype=torch.bfloat16, outputs=72, inputs=96)


def calls():
    return sys.modules["aiter.product"].CALLS


@pytest.mark.parametrize("version", AITERS)
@pytest.mark.parametrize(
    "spec",
    [
        SPEC,
        replace(SPEC, dtype=torch.float16, bias=True),
        replace(SPEC, bias=True, activation="gelu_tanh", residual=True),
    ],
    ids=["plain", "float16", "fusions"],
)
def test_every_version_matches_the_reference(machine, version, spec):
    amd = machine("mi355x").with_aiter(version)
    error, reference_error = amd.errors(LINEAR, spec, "aiter", LINEAR.awkward(spec, 131, HOST))
    assert error <= 3 * reference_error
    assert calls() == {spec.bias and version != "0.1.5": 1}


def test_aiter_without_a_bias_argument_still_adds_the_bias(machine, gpt_oss, baseline):
    amd = machine("mi300x").with_aiter("0.1.5")
    spec = replace(SPEC, bias=True)
    x, weight, bias, _ = LINEAR.sample(spec, 3, HOST)
    assert torch.equal(
        amd.bind(LINEAR, spec, "aiter")(torch.zeros_like(x), weight, bias), bias.expand(3, -1)
    )

    exact, reference_error = baseline(gpt_oss)  # whose attention and router have biases
    llm = amd.llm(gpt_oss)
    assert providers(plan_of(llm), "linear") == {"aiter"}
    calls().clear()
    assert distance(scores(llm), exact) <= 3 * reference_error
    assert list(calls()) == [False]


@pytest.mark.parametrize("version", ["0.1.7", "0.1.20"], ids=["old-path", "new-path"])
def test_aiter_with_a_bias_argument_is_given_the_bias(machine, gpt_oss, baseline, version):
    exact, reference_error = baseline(gpt_oss)
    llm = machine("mi355x").with_aiter(version).llm(gpt_oss)
    assert providers(plan_of(llm), "linear") == {"aiter"}
    calls().clear()
    assert distance(scores(llm), exact) <= 3 * reference_error
    assert set(calls()) == {False, True}


@pytest.mark.parametrize(
    ("arch", "dtype", "reason"),
    [
        ("gfx1201", "bfloat16", "is not made for gfx1201"),
        ("gfx942", "float32", "does not handle dtype=torch.float32"),
    ],
)
def test_aiter_is_left_out_where_it_cannot_run(gpt_oss, arch, dtype, reason):
    platform = replace(preset_platform("mi300x", add=["aiter"]), arch=arch)
    plan = setup_for(gpt_oss, platform, dtype=dtype).plan
    assert "aiter" not in providers(plan, "linear")
    assert {text[: len(reason)] for text in reasons(plan, "linear", "aiter")} == {reason}


def test_installed_aiter_comes_before_triton(gpt_oss):
    plan = setup_for(gpt_oss, preset_platform("mi300x", add=["aiter"])).plan
    assert providers(plan, "linear") == {"aiter"}


def test_the_unrelated_package_called_aiter_is_named_as_the_cause(machine):
    with pytest.raises(ImportError, match="AMD's is distributed as amd-aiter"):
        machine("mi300x").install("aiter", "0.13", {"aiter/map_aiter.py": ""}).bind(
            LINEAR, SPEC, "aiter"
        )


def test_a_missing_dependency_is_not_mistaken_for_an_old_version(machine):
    with pytest.raises(ModuleNotFoundError, match="aiter_meta"):
        machine("mi300x").install("aiter", "0.1.20", {NEW_GEMM: "import aiter_meta"}).bind(
            LINEAR, SPEC, "aiter"
        )


# Rows of a tile, as in AITER's settings for gfx942, and the fewest that any of its settings had
# before 0.1.12.
USUAL_TILES = {64: 64, 128: 128, 256: 128, 512: 128, 2048: 256, None: 256}
SMALL_TILES = {16: 1, 32: 16, 512: 16, 4096: 32, 8192: 128, None: 128}
UNEVEN_TILES = {
    4: 16,
    8: 4,
    16: 8,
    32: 8,
    64: 32,
    256: 16,
    512: 64,
    1024: 128,
    2048: 64,
    4096: 32,
    8192: 256,
    None: 64,
}


@pytest.mark.parametrize("max_tokens", [300, 5000, 8192, 10000])
@pytest.mark.parametrize(
    ("version", "tiles"),
    [("0.1.7", [USUAL_TILES, SMALL_TILES]), ("0.1.20", [USUAL_TILES, SMALL_TILES, UNEVEN_TILES])],
)
def test_every_form_is_compiled_before_the_engine_is_ready(machine, version, tiles, max_tokens):
    machine("mi355x").with_aiter(version)
    device = Device(preset_platform("mi355x", add=[f"aiter=={version}"]))
    spec = replace(SPEC, outputs=1, inputs=1)
    catalog = installed_catalog()
    overrides = read_overrides("linear=aiter", catalog)
    plan = make_plan(
        [OpUse(LINEAR, spec, "qkv")], device.platform, catalog, overrides, MaxBatch(max_tokens)
    )
    plan.compile(device)
    rows = sys.modules["aiter.product"].ROWS
    at_start = rows.copy()

    rows.clear()
    linear = plan.bind(LINEAR, spec, device)
    x, weight, _, _ = LINEAR.sample(spec, max_tokens, HOST)
    for count in {
        *range(1, 600),
        *range(600, max_tokens, 8),
        *range(601, max_tokens, 8),
        max_tokens,
    }:
        linear(x[:count], weight)
    release = Version(version).release
    for tile_rows in tiles:
        assert forms(rows, tile_rows, release) <= forms(at_start, tile_rows, release)


def test_an_old_version_takes_a_large_image_in_pieces_that_it_has_compiled(machine):
    spec = replace(SPEC, outputs=8, inputs=8, bias=True)
    amd = machine("mi300x").with_aiter("0.1.7")
    error, reference_error = amd.errors(LINEAR, spec, "aiter", LINEAR.sample(spec, 20000, HOST))
    assert error <= 3 * reference_error
    assert sys.modules["aiter.product"].ROWS == [8192, 8192, 3616]
