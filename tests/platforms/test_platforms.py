"""AMD, Intel and Ascend, as far as they can be tested without one."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.cgroups import GIB, container
from tests.support.engines import PICTURES, assert_same, greedy, small_llm, turn
from tests.support.oracle import Oracle
from tests.support.plugins import install, pretend
from tests.support.trials import plan_of, winners
from turnout import SamplingParams
from turnout.dispatch.trial.check import Expected
from turnout.engine.startup.precision import choose_precision
from turnout.ops.sampling.op import SAMPLING, SamplingSpec
from turnout.platforms.backends import detect, open_device
from turnout.platforms.cpu_graph import find_tensors
from turnout.platforms.device import Accelerator, Device
from turnout.platforms.presets import PRESETS


@pytest.fixture(autouse=True)
def no_garbage_collection(monkeypatch):
    """An accelerator collects garbage before it reads its free memory, which takes long here."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


def runtime(**properties):
    """Returns the part of torch.cuda's interface that torch.xpu and torch.npu share."""
    return dict(
        is_available=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 1,
        get_device_properties=lambda index: SimpleNamespace(total_memory=48 * GIB, **properties),
        device=lambda index: nullcontext(),
        empty_cache=lambda: None,
        memory_reserved=lambda index: 2 * GIB,
        mem_get_info=lambda index: (index * GIB, 48 * GIB),
    )


def test_amd_is_found_behind_torch_cuda(monkeypatch):
    chip = dict(
        name="MI300X",
        gcnArchName="gfx942:sramecc+:xnack-",
        multi_processor_count=304,
        major=9,
        minor=4,
    )
    for name, function in runtime(**chip).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    platform = detect("cuda:0")
    assert platform.kind == "rocm"
    assert platform.arch == "gfx942"
    assert platform.shared_memory == 65536
    assert platform.graphs


def test_intel_is_found_and_opened_through_torch_xpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    xpu = runtime(name="Max 1100", gpu_subslice_count=56, driver_version="1.6")
    for name, function in xpu.items():
        assert hasattr(torch.xpu, name)
        monkeypatch.setattr(torch.xpu, name, function)
    device = open_device(detect())
    assert device.platform.kind == "xpu"
    assert not device.platform.graphs
    assert device.torch == torch.device("xpu:1")
    assert device.free_memory() == GIB
    with pytest.raises(ValueError, match="xpu:2 is not available"):
        detect("xpu:2")


def open_fake_gpu(monkeypatch, module, **properties):
    """Opens a GPU behind a fake torch.cuda or torch.xpu, whose driver has 1 GiB free."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    for name, function in runtime(name="GPU", **properties).items():
        monkeypatch.setattr(module, name, function)
    return open_device(detect())


@pytest.mark.parametrize(
    "properties", [dict(is_integrated_gpu=True), {}], ids=["integrated", "older-pytorch"]
)
@pytest.mark.parametrize(("available", "free"), [(20, 20), (100, 46)])
def test_an_intel_gpu_that_cannot_tell_its_free_memory_starts(
    monkeypatch, tmp_path, properties, available, free
):
    def refuse(index):
        raise RuntimeError(
            "The device (Intel(R) Graphics) doesn't support querying the available free memory."
        )

    container(monkeypatch, tmp_path, {}, available=available * GIB)
    device = open_fake_gpu(
        monkeypatch, torch.xpu, gpu_subslice_count=8, driver_version="1.6", **properties
    )
    monkeypatch.setattr(torch.xpu, "mem_get_info", refuse)
    assert device.free_memory() == free * GIB


@pytest.mark.parametrize(
    ("integrated", "files", "total", "free"),
    [
        (1, {}, 48, 40),
        (1, {"memory.max": 16 * GIB, "memory.current": 4 * GIB}, 16, 12),
        (0, {"memory.max": 16 * GIB, "memory.current": 4 * GIB}, 48, 1),
    ],
    ids=["unified", "unified-in-a-container", "discrete"],
)
def test_unified_memory_is_what_the_host_has_available(
    monkeypatch, tmp_path, integrated, files, total, free
):
    container(monkeypatch, tmp_path, files, available=40 * GIB)
    monkeypatch.setattr(torch.version, "hip", None)
    chip = dict(major=12, minor=1, multi_processor_count=48, is_integrated=integrated)
    device = open_fake_gpu(monkeypatch, torch.cuda, **chip)
    assert (device.platform.memory, device.free_memory()) == (total * GIB, free * GIB)


def test_an_accelerator_uploads_arrays_in_one_buffer_with_each_aligned(monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, dtype, pin_memory: empty(size, dtype=dtype))
    arrays = {
        "flags": np.array([True, False, True]),
        "none": np.zeros((0, 4), np.int32),
        "strided": np.arange(10).reshape(2, 5).T,
        "floats": np.ones(4, np.float32),
    }
    tensors = Accelerator(PRESETS["h100"], "cpu").upload(arrays)
    for name, array in arrays.items():
        torch.testing.assert_close(tensors[name], torch.from_numpy(array))
        assert tensors[name].data_ptr() % 16 == 0
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors.values()}) == 1


class NoFloat64(TorchFunctionMode):
    """Takes every tensor to be on a GPU without float64, unless it comes from a call of `cpu`."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if function is torch.Tensor.cpu:
            result = result.clone()
        inputs = find_tensors([*arguments, *(keywords or {}).values()])
        on_host = function is torch.Tensor.cpu or any(
            hasattr(tensor, "on_host") for tensor in inputs
        )
        for tensor in find_tensors(result):
            assert on_host or tensor.dtype != torch.float64, (
                f"{function} makes float64 on the device"
            )
            if on_host:
                tensor.on_host = True
        return result


@pytest.mark.parametrize("family", ["qwen3_vl", "gpt_oss"])
def test_a_gpu_without_float64_is_checked_and_samples(tiny, monkeypatch, tmp_path, family):
    device = pretend(monkeypatch, tmp_path, "xpu")
    folder = tiny(family)
    messages = turn("Hi", PICTURES[:1] if family == "qwen3_vl" else ())
    params = SamplingParams(
        max_tokens=3, top_k=9, top_p=0.9, min_p=0.01, presence_penalty=1, logprobs=1, seed=1
    )
    with NoFloat64():
        llm = small_llm(folder, device=device)
        (output,) = llm.chat(messages, params)
        for candidates in plan_of(llm).candidates:
            Expected(candidates.op, candidates.spec, 5, open_device(plan_of(llm).platform))
    (expected,) = small_llm(folder, device="cpu", kernels="reference").chat(messages, params)
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids


def test_sampling_on_the_host_draws_the_same_tokens():
    spec = SamplingSpec(dtype=torch.float32, vocab_size=1000)
    arguments = SAMPLING.awkward(spec, 42, torch.device("cpu"))
    on_host, in_place = (
        SAMPLING.reference(spec, Device(PRESETS[name]))(*arguments) for name in ("xpu", "h100")
    )
    assert torch.equal(on_host, in_place)


def test_ascend_is_found_through_torch_npu(monkeypatch):
    with pytest.raises(ValueError, match="npu is not available"):
        detect("npu")
    monkeypatch.setattr(torch, "npu", SimpleNamespace(**runtime(name="Ascend910B3")), raising=False)
    platform = detect("npu")
    assert platform.kind == "npu"
    assert platform.arch == "ascend910b3"
    assert platform.index == 1
    assert not platform.graphs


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
def test_a_cpu_computes_in_bfloat16_only_where_that_is_faster(
    monkeypatch, model, vectors, features, dtype
):
    monkeypatch.setattr("turnout.platforms.backends._first_match", lambda path, pattern: model)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    assert choose_precision("auto", detect("cpu")).dtype == dtype


def assert_generates_on(folder, kind, **settings):
    llm = small_llm(folder, **settings)
    assert plan_of(llm).platform.kind == kind
    (output,) = llm.chat(turn("Hi", PICTURES[:1]), greedy(4))
    assert_same(output, Oracle(folder).greedy("Hi", PICTURES[:1], 4))
    return plan_of(llm)


@pytest.mark.parametrize(
    ("preset", "kind"), [("mi300x", "rocm"), ("xpu", "xpu"), ("ascend-910b", "npu")]
)
def test_the_engine_runs_on_each_kind_of_platform(tiny, monkeypatch, tmp_path, preset, kind):
    device = pretend(monkeypatch, tmp_path, preset)
    assert_generates_on(tiny("qwen3_vl"), kind, device=device, async_scheduling=True)


@pytest.mark.gpu
def test_an_accelerator_without_graphs_runs_the_trial_and_the_engine(tiny, monkeypatch, tmp_path):
    """This runs the class that Intel and Ascend devices get on the one GPU that is here."""
    source = """
        from dataclasses import replace
        from turnout.dispatch import Accelerator, Backend
        from turnout.platforms.backends import detect

        def find(index):
            return replace(detect("cuda"), kind="xpu", arch="xe", graphs=False)

        def open_gpu(platform):
            return Accelerator(platform, "cuda")

        PLUGIN = Backend(name="plain", detect=find, open=open_gpu)
    """
    install(monkeypatch, tmp_path, source, "turnout.platforms")
    plan = assert_generates_on(tiny("qwen3_vl"), "xpu", device="plain", trial=True)
    assert (plan.tried, winners(plan, "rope")) == (True, {"triton"})
