import sys
from dataclasses import replace

import pytest
import torch

from tests.support.described import blueprint
from tests.vendors.machine import AITERS, NEW_GEMM, distance, plan_of, providers, reasons, scores
from turnout.dispatch.presets import described
from turnout.ops.linear.op import LINEAR, LinearSpec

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
    error, own = machine("mi355x").with_aiter(version).errors(LINEAR, spec, "aiter", LINEAR.awkward(spec, 131, HOST))
    assert error <= 3 * own
    assert calls() == {spec.bias and version != "0.1.5": 1}


def test_aiter_without_a_bias_argument_still_adds_the_bias(machine, gpt_oss, baseline):
    amd, spec = machine("mi300x").with_aiter("0.1.5"), replace(SPEC, bias=True)
    x, weight, bias, _ = LINEAR.sample(spec, 3, HOST)
    assert torch.equal(amd.bind(LINEAR, spec, "aiter")(torch.zeros_like(x), weight, bias), bias.expand(3, -1))

    exact, own = baseline(gpt_oss)  # whose attention and router have biases
    llm = amd.llm(gpt_oss)
    assert providers(plan_of(llm), "linear") == {"aiter"}
    calls().clear()
    assert distance(scores(llm), exact) <= 3 * own
    assert list(calls()) == [False]


@pytest.mark.parametrize("version", ["0.1.7", "0.1.20"], ids=["old-path", "new-path"])
def test_aiter_with_a_bias_argument_is_given_the_bias(machine, gpt_oss, baseline, version):
    exact, own = baseline(gpt_oss)
    llm = machine("mi355x").with_aiter(version).llm(gpt_oss)
    assert providers(plan_of(llm), "linear") == {"aiter"}
    calls().clear()
    assert distance(scores(llm), exact) <= 3 * own
    assert set(calls()) == {False, True}


@pytest.mark.parametrize(
    ("arch", "dtype", "reason"),
    [("gfx1201", "bfloat16", "is not made for gfx1201"), ("gfx942", "float32", "does not handle dtype=torch.float32")],
)
def test_aiter_is_left_out_where_it_cannot_run(gpt_oss, arch, dtype, reason):
    plan = blueprint(gpt_oss, replace(described("mi300x", add=["aiter"]), arch=arch), dtype=dtype).plan
    assert "aiter" not in providers(plan, "linear")
    assert {each[: len(reason)] for each in reasons(plan, "linear", "aiter")} == {reason}


def test_installed_aiter_comes_before_triton(gpt_oss):
    assert providers(blueprint(gpt_oss, described("mi300x", add=["aiter"])).plan, "linear") == {"aiter"}


def test_the_unrelated_package_called_aiter_is_named_as_the_cause(machine):
    with pytest.raises(ImportError, match="AMD's is distributed as amd-aiter"):
        machine("mi300x").install("aiter", "0.13", {"aiter/map_aiter.py": ""}).bind(LINEAR, SPEC, "aiter")


def test_a_missing_dependency_is_not_mistaken_for_an_old_version(machine):
    with pytest.raises(ModuleNotFoundError, match="aiter_meta"):
        machine("mi300x").install("aiter", "0.1.20", {NEW_GEMM: "import aiter_meta"}).bind(LINEAR, SPEC, "aiter")
