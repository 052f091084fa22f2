"""AMD, Intel and Ascend, as far as they can be tested without one."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.support.engines import PICTURES, assert_same, greedy, small_llm, turn
from tests.support.oracle import Oracle
from tests.support.plugins import install, pretend
from tests.support.trials import plan_of, winners
from turnout.dispatch.backends import detect, open_device
from turnout.engine.precision import choose_precision

GIB = 1 << 30


def runtime(**properties):
    """The part of torch.cuda's interface that torch.xpu and torch.npu share."""
    return dict(
        is_available=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 1,
        get_device_properties=lambda index: SimpleNamespace(total_memory=48 * GIB, **properties),
        device=lambda index: nullcontext(),
        empty_cache=lambda: None,
        mem_get_info=lambda index: (index * GIB, 48 * GIB),
    )


def test_amd_is_found_behind_torch_cuda(monkeypatch):
    chip = dict(name="MI300X", gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304, major=9, minor=4)
    for name, function in runtime(**chip).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    platform = detect("cuda:0")
    assert (platform.kind, platform.arch, platform.shared_memory, platform.graphs) == ("rocm", "gfx942", 65536, True)


def test_intel_is_found_and_opened_through_torch_xpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, function in runtime(name="Max 1100", gpu_subslice_count=56, driver_version="1.6").items():
        assert hasattr(torch.xpu, name)
        monkeypatch.setattr(torch.xpu, name, function)
    device = open_device(detect())
    assert (device.platform.kind, device.platform.graphs, device.torch) == ("xpu", False, torch.device("xpu:1"))
    assert device.free_memory() == GIB
    with pytest.raises(ValueError, match="xpu:2 is not available"):
        detect("xpu:2")


def test_ascend_is_found_through_torch_npu(monkeypatch):
    with pytest.raises(ValueError, match="npu is not available"):
        detect("npu")
    monkeypatch.setattr(torch, "npu", SimpleNamespace(**runtime(name="Ascend910B3")), raising=False)
    platform = detect("npu")
    assert (platform.kind, platform.arch, platform.index, platform.graphs) == ("npu", "ascend910b3", 1, False)


@pytest.mark.parametrize(
    ("model", "vectors", "features", "dtype"),
    [
        ("AMD EPYC 9B14", "AVX512", ["avx512_bf16"], torch.bfloat16),
        ("AMD EPYC 9B14", "AVX2", ["avx512_bf16"], torch.float32),
        ("Intel(R) Xeon(R) Processor", "AVX512", [], torch.float32),
        ("Intel(R) Xeon(R) Processor", "AVX512", ["avx512_bf16"], torch.float32),
        ("INTEL(R) XEON(R) PLATINUM 8581C", "AVX512", ["avx512_bf16"], torch.float32),
        ("INTEL(R) XEON(R) PLATINUM 8581C", "AVX512", ["avx512_bf16", "amx_bf16"], torch.bfloat16),
    ],
)
def test_a_cpu_computes_in_bfloat16_only_where_that_is_faster(monkeypatch, model, vectors, features, dtype):
    monkeypatch.setattr("turnout.dispatch.backends._first_match", lambda path, pattern: model)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    assert choose_precision("auto", detect("cpu")).dtype == dtype


def assert_generates_with_no_graphs(folder, kind, **settings):
    llm = small_llm(folder, **settings)
    assert (plan_of(llm).platform.kind, llm._pipeline.engine.runner.graphs) == (kind, [])
    assert_same(llm.chat(turn("Hi", PICTURES[:1]), greedy(4))[0], Oracle(folder).greedy("Hi", PICTURES[:1], 4))
    return plan_of(llm)


@pytest.mark.parametrize(("preset", "kind"), [("mi300x", "rocm"), ("xpu", "xpu"), ("ascend-910b", "npu")])
def test_the_engine_runs_on_each_kind_of_platform(tiny, monkeypatch, tmp_path, preset, kind):
    device = pretend(monkeypatch, tmp_path, preset)
    assert_generates_with_no_graphs(tiny("qwen3_vl"), kind, device=device, async_scheduling=True)


@pytest.mark.gpu
def test_an_accelerator_without_graphs_runs_the_trial_and_the_engine(tiny, monkeypatch, tmp_path):
    """The class that Intel and Ascend devices get, on the one GPU that is here."""
    source = """
        from dataclasses import replace
        from turnout.dispatch import Accelerator, Backend
        from turnout.dispatch.backends import detect

        def find(index):
            return replace(detect("cuda"), kind="xpu", arch="xe", graphs=False)

        PLUGIN = Backend(name="plain", detect=find, open=lambda platform: Accelerator(platform, "cuda"))
    """
    install(monkeypatch, tmp_path, source, "turnout.platforms")
    plan = assert_generates_with_no_graphs(tiny("qwen3_vl"), "xpu", device="plain", trial=True)
    assert (plan.tried, winners(plan, "rope")) == (True, {"triton"})
