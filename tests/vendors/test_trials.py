"""Installed is not the same as usable: the trial's child imports and calls a library first."""

import sys
from dataclasses import replace

import pytest

from tests.support.cases import exhaustive
from tests.vendors.machine import (
    NEW_GEMM,
    Machine,
    choices,
    distance,
    plan_of,
    providers,
    reasons,
    scores,
)
from turnout.dispatch.candidates import MaxBatch
from turnout.engine.startup import model_setup
from turnout.platforms.presets import PRESETS

FAILING_GEMM = """
def gemm_a16w16(x, w, bias=None, dtype=None):
    raise RuntimeError('HIP error: no kernel image')
"""
# As if a release had changed the order of rows that its kernel reads, and not the helper that makes
# it.
OTHER_ROW_ORDER = "\nshuffled_places = torch.arange\n"
QUICK = dict(trial=True, max_num_batched_tokens=16)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Caps the trial's batches. It would go up to a GPU's usual batch, which is slow on a CPU."""
    monkeypatch.setattr(
        model_setup, "default_batch", lambda platform: MaxBatch(tokens=16, sequences=8)
    )


def tripwire(path):
    """Returns a library that records its import, in whichever process, and then fails."""
    source = f"open({str(path)!r}, 'w').close()\nraise RuntimeError('no ROCm device was found')\n"
    return {"aiter/__init__.py": source}


@pytest.mark.parametrize(
    ("preset", "install", "op", "provider"),
    [
        exhaustive("h100", Machine.with_flashinfer, "mxfp4_moe", "flashinfer"),
        ("b200", Machine.with_flashinfer, "mxfp4_moe", "flashinfer"),
        exhaustive("rtx-pro-6000", Machine.with_flashinfer, "mxfp4_moe", "flashinfer_mxfp8"),
        ("mi355x", lambda amd: amd.with_aiter("0.1.5"), "linear", "aiter"),
        exhaustive("ascend-910b", Machine.with_torch_npu, "rope", "torch_npu"),
    ],
    ids=["sm_90", "sm_100", "sm_120-mxfp8", "aiter", "torch_npu"],
)
def test_a_working_library_passes_its_trial(machine, gpt_oss, preset, install, op, provider):
    """It is forced, because a stand-in need not be faster than the reference."""
    plan = plan_of(
        install(machine(preset)).llm(gpt_oss, kernels=f"reference,{op}={provider}", **QUICK)
    )
    assert providers(plan, op) == {provider}
    assert all(choice.error for choice in choices(plan, op))


@pytest.mark.parametrize(
    ("version", "files", "error"),
    [
        (
            "0.1.11",
            {"aiter/__init__.py": "raise RuntimeError('no ROCm device was found')"},
            "no ROCm device was found",
        ),
        exhaustive("0.1.12", {"aiter/ops/triton/__init__.py": ""}, "aiter has neither"),
        ("0.1.13", {NEW_GEMM: FAILING_GEMM}, "HIP error: no kernel image"),
    ],
    ids=["fails-on-import", "missing-submodule", "fails-at-first-call"],
)
def test_the_engine_starts_beside_a_broken_library(
    machine, gpt_oss, baseline, version, files, error
):
    """Each has its own version, because verdicts are stored under it."""
    exact, reference_error = baseline(gpt_oss)
    llm = machine("mi300x").install("aiter", version, files).llm(gpt_oss, **QUICK)
    assert distance(scores(llm), exact) <= 3 * reference_error
    rejections = reasons(plan_of(llm), "linear", "aiter")
    assert rejections
    assert all(version in reason and error in reason for reason in rejections), rejections
    assert "aiter" not in sys.modules


def test_a_library_that_runs_but_is_wrong_is_set_aside_even_at_the_mxfp8_bound(
    machine, gpt_oss, baseline
):
    exact, reference_error = baseline(gpt_oss)
    blackwell = machine("b200").with_flashinfer("0.9.0", fused_moe=OTHER_ROW_ORDER)
    llm = blackwell.llm(gpt_oss, kernels="+flashinfer_mxfp8", **QUICK)
    assert distance(scores(llm), exact) <= 3 * reference_error
    for provider in ("flashinfer", "flashinfer_mxfp8"):
        (reason,) = reasons(plan_of(llm), "mxfp4_moe", provider)
        assert "returns wrong numbers" in reason


def test_a_banned_library_is_never_imported(machine, tmp_path, gpt_oss):
    amd = machine("mi300x").install("aiter", "0.1.14", tripwire(tmp_path / "imported"))
    llm = amd.llm(gpt_oss, kernels="-aiter", **QUICK)
    assert scores(llm).isfinite().all()
    assert reasons(plan_of(llm), "linear", "aiter") == {"banned by the kernels setting"}
    assert not (tmp_path / "imported").exists()


def test_a_library_for_other_chips_is_never_imported(machine, monkeypatch, tmp_path, gpt_oss):
    monkeypatch.setitem(PRESETS, "radeon", replace(PRESETS["mi300x"], arch="gfx1201"))
    llm = machine("radeon").install("aiter", "0.1.14", tripwire(tmp_path / "imported")).llm(gpt_oss)
    assert scores(llm).isfinite().all()
    assert reasons(plan_of(llm), "linear", "aiter") == {"is not made for gfx1201"}
    assert not (tmp_path / "imported").exists()
