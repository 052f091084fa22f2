"""The FlashInfer adapters, against a stand-in, and when the plan takes them."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from tests.support.described import setup_for
from tests.support.kernels import copied
from tests.vendors.machine import distance, plan_of, providers, reasons, scores
from turnout.dispatch.plan_file import plan_as_json
from turnout.ops.mxfp4_moe import flashinfer as adapter
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.platforms.presets import PRESETS, preset_platform

HOST = torch.device("cpu")
FP8 = torch.float8_e4m3fn
PATHS = [
    pytest.param("h100", "flashinfer", ("cutlass", torch.bfloat16), id="sm_90"),
    pytest.param("b200", "flashinfer", ("trtllm", torch.bfloat16), id="sm_100"),
    pytest.param("b200", "flashinfer_mxfp8", ("trtllm", FP8), id="sm_100-mxfp8"),
    pytest.param("rtx-pro-6000", "flashinfer_mxfp8", ("cutlass", FP8), id="sm_120-mxfp8"),
]


def moe(hidden=96, inner=96, experts=4, top_k=2, **others):
    return MoeSpec(
        dtype=torch.bfloat16, experts=experts, top_k=top_k, hidden=hidden, inner=inner, **others
    )


def chip(arch, *libraries):
    return replace(preset_platform("b200", add=libraries), arch=arch)


def calls():
    return sys.modules["flashinfer"].CALLS


@pytest.fixture
def poisoned_allocations(monkeypatch):
    """Fills new tensors with bytes of 0xFF, which are NaN as a float and as a scale."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **settings):
        tensor = new_empty(*arguments, **settings)
        tensor.untyped_storage().fill_(255)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.mark.parametrize(("preset", "provider", "kernel"), PATHS)
@pytest.mark.parametrize(
    ("spec", "tokens"),
    [
        (moe(), 1),
        (moe(hidden=288, inner=160, experts=6, top_k=3, limit=3.0, alpha=1.0), 131),
        (moe(hidden=256, inner=128, experts=3, top_k=3), 9),
        (moe(hidden=2880, experts=2, top_k=1), 2),
        (moe(inner=2880, experts=2, top_k=1), 2),
    ],
    ids=["three-groups", "ragged", "unpadded", "wide-hidden", "wide-inner"],
)
def test_experts_match_the_unpadded_reference(
    machine, poisoned_allocations, preset, provider, kernel, spec, tokens
):
    arguments = MXFP4_MOE.awkward(spec, tokens, HOST)
    nvidia = machine(preset).with_flashinfer()
    error, reference_error = nvidia.errors(MXFP4_MOE, spec, provider, arguments)
    assert error <= (adapter.MXFP8_BOUND if provider == "flashinfer_mxfp8" else 3 * reference_error)
    assert calls() == {kernel: 1}


@pytest.mark.parametrize("preset", ["b200", "rtx-pro-6000"])
def test_mxfp8_needs_its_own_bound(machine, preset):
    arguments = MXFP4_MOE.awkward(moe(), 131, HOST)
    blackwell = machine(preset).with_flashinfer()
    error, reference_error = blackwell.errors(MXFP4_MOE, moe(), "flashinfer_mxfp8", arguments)
    assert 4 * reference_error < error < adapter.MXFP8_BOUND


@pytest.mark.parametrize(("preset", "provider", "kernel"), PATHS)
def test_no_tokens_launch_nothing(machine, preset, provider, kernel):
    run = machine(preset).with_flashinfer().bind(MXFP4_MOE, moe(), provider)
    assert run(*MXFP4_MOE.sample(moe(), 0, HOST)).shape == (0, 96)
    assert not calls()


@pytest.mark.parametrize(
    ("preset", "kernel"), [("h100", "SM90"), ("b200", "SM100"), ("rtx-pro-6000", "SM120")]
)
@pytest.mark.parametrize("spec", [moe(), moe(hidden=256, inner=128)])
def test_a_layout_declares_the_memory_that_it_adds(machine, preset, kernel, spec):
    machine(preset).with_flashinfer()
    layout = getattr(adapter, kernel).layout
    weights = MXFP4_MOE.sample(spec, 1, HOST)[2:]
    before, after = (
        sum(
            tensor.untyped_storage().nbytes() for projection in projections for tensor in projection
        )
        for projections in (weights, layout.arrange(spec, *copied(weights)))
    )
    assert layout.extra_bytes(spec) == after - before


def test_a_changed_signature_is_refused_before_any_call(machine):
    renamed = "\ndef cutlass_fused_moe(input, out_dtype): ...\n"
    with pytest.raises(TypeError, match=r"cutlass_fused_moe is not the one expected.*output_dtype"):
        machine("h100").with_flashinfer(fused_moe=renamed).bind(MXFP4_MOE, moe(), "flashinfer")


@pytest.mark.parametrize(("preset", "provider", "kernel"), PATHS)
def test_gpt_oss_runs_through_flashinfer(machine, gpt_oss, baseline, preset, provider, kernel):
    exact, reference_error = baseline(gpt_oss)
    mxfp8 = provider == "flashinfer_mxfp8"
    kernels = "+flashinfer_mxfp8" if mxfp8 else None
    llm = machine(preset).with_flashinfer().llm(gpt_oss, kernels=kernels)
    assert providers(plan_of(llm), "mxfp4_moe") == {provider}
    calls().clear()
    # E4M3 has four fewer bits than bfloat16.
    assert distance(scores(llm), exact) <= (2**4 if mxfp8 else 3) * reference_error
    assert list(calls()) == [kernel]


@pytest.mark.parametrize("installed", [False, True], ids=["without", "with"])
@pytest.mark.parametrize("arch", ["sm_100", "sm_103", "sm_110", "sm_120", "sm_121"])
def test_gpt_oss_starts_on_every_blackwell_with_or_without_flashinfer(
    machine, monkeypatch, gpt_oss, baseline, arch, installed
):
    used = installed and arch in ("sm_100", "sm_103")
    plan = setup_for(gpt_oss, chip(arch, *["flashinfer"] * installed)).plan
    assert providers(plan, "mxfp4_moe") == {"flashinfer" if used else "triton"}

    monkeypatch.setitem(PRESETS, arch, chip(arch))
    blackwell = machine(arch).with_flashinfer() if installed else machine(arch)
    exact, reference_error = baseline(gpt_oss)
    # With no Triton here, the reference is next.
    assert distance(scores(blackwell.llm(gpt_oss)), exact) <= 3 * reference_error
    assert bool(calls()) if used else "flashinfer" not in sys.modules


@pytest.mark.parametrize(
    ("arch", "setting", "provider"),
    [
        ("sm_90", None, "triton_hopper"),
        ("sm_90", "+flashinfer", "flashinfer"),
        ("sm_90", "flashinfer", "flashinfer"),
        ("sm_90", "+flashinfer_mxfp8", "triton_hopper"),
        ("sm_89", None, "triton"),
        ("sm_100", "-flashinfer", "triton"),
        ("sm_100", "flashinfer_mxfp8", "flashinfer_mxfp8"),
        ("sm_100", "flashinfer,flashinfer_mxfp8", "flashinfer_mxfp8"),
        ("sm_100", "+flashinfer_mxfp8,+flashinfer", "flashinfer_mxfp8"),
        ("sm_110", "+flashinfer_mxfp8", "triton"),
        ("sm_121", "+flashinfer_mxfp8", "flashinfer_mxfp8"),
    ],
)
def test_the_plan_with_flashinfer_installed(gpt_oss, arch, setting, provider):
    plan = setup_for(gpt_oss, chip(arch, "flashinfer"), kernels=setting).plan
    assert providers(plan, "mxfp4_moe") == {provider}


@pytest.mark.parametrize(
    ("library", "dtype", "reason"),
    [
        ("flashinfer==0.6.18", "bfloat16", "but 0.6.18 is installed"),
        ("flashinfer", "float32", "dtype=torch.float32"),
    ],
)
def test_triton_takes_what_flashinfer_cannot(gpt_oss, library, dtype, reason):
    plan = setup_for(gpt_oss, chip("sm_100", library), dtype=dtype).plan
    assert providers(plan, "mxfp4_moe") == {"triton"}
    (rejection,) = reasons(plan, "mxfp4_moe", "flashinfer")
    assert reason in rejection


@pytest.mark.parametrize(
    ("arch", "libraries", "install", "opt_in"),
    [
        ("sm_100", [], True, False),
        ("sm_100", ["flashinfer==0.6.18"], True, False),
        ("sm_100", ["flashinfer"], False, True),
        ("sm_120", [], True, True),
        ("sm_120", ["flashinfer"], False, True),
    ],
)
def test_blackwell_gets_one_hint(gpt_oss, arch, libraries, install, opt_in):
    platform = chip(arch, *libraries)
    plan = setup_for(gpt_oss, platform).plan
    (candidates,) = (candidates for candidates in plan.candidates if candidates.op is MXFP4_MOE)
    hints = [kernel.hint(platform) for kernel in candidates.excluded if kernel.is_for(platform)]
    assert list(filter(None, hints)) == [plan.hint]
    assert ("pip install" in plan.hint, "+flashinfer_mxfp8" in plan.hint) == (install, opt_in)


@pytest.mark.parametrize(
    ("arch", "libraries", "setting"),
    [
        ("sm_90", [], None),
        ("sm_90", ["flashinfer"], None),
        ("sm_110", [], None),
        ("sm_100", [], "-flashinfer"),
        ("sm_120", ["flashinfer"], "+flashinfer_mxfp8"),
    ],
)
def test_no_hint_where_there_is_nothing_to_gain_or_the_user_has_decided(
    gpt_oss, arch, libraries, setting
):
    assert setup_for(gpt_oss, chip(arch, *libraries), kernels=setting).plan.hint is None


def prebuilt_wheel(module="fused_moe_90", version="0.7.8+cu130"):
    """Returns the files of flashinfer-jit-cache-sm90a."""
    info = f"site/flashinfer_jit_cache_sm90a-{version}.dist-info"
    package = "flashinfer_jit_cache.providers.sm90a"
    metadata = f"Metadata-Version: 2.1\nName: flashinfer-jit-cache-sm90a\nVersion: {version}\n"
    entry_points = f"[flashinfer.jit_cache.providers]\nsm90a = {package}:get_provider\n"
    return {
        f"{info}/METADATA": metadata,
        f"{info}/entry_points.txt": entry_points,
        f"site/{package.replace('.', '/')}/jit_cache/{module}/{module}.so": "",
    }


def compiled_earlier(module, version="0.7.8", suffix="so"):
    return {f"home/.cache/flashinfer/{version}/90a/cached_ops/{module}/{module}.{suffix}": ""}


H100_SXM = dict(name="NVIDIA H100 80GB HBM3")
H20 = dict(name="NVIDIA H20", processors=78)


@pytest.mark.parametrize(
    ("files", "gpu", "competes"),
    [
        pytest.param({}, {}, False, id="nothing"),
        pytest.param(prebuilt_wheel(), {}, True, id="wheel"),
        pytest.param(prebuilt_wheel(), H100_SXM, True, id="wheel-h100"),
        pytest.param(prebuilt_wheel(), H20, False, id="wheel-h20"),
        pytest.param(
            prebuilt_wheel(version="0.7.7+cu130"), {}, False, id="wheel-of-another-version"
        ),
        pytest.param(prebuilt_wheel(module="gemm_sm90"), {}, False, id="wheel-without-the-module"),
        pytest.param(compiled_earlier("fused_moe_90"), {}, True, id="compiled"),
        pytest.param(
            compiled_earlier("fused_moe_90_h100_prebuilt_d"), H100_SXM, True, id="compiled-h100"
        ),
        pytest.param(
            compiled_earlier("fused_moe_90"), H100_SXM, False, id="compiled-for-another-card"
        ),
        pytest.param(
            compiled_earlier("fused_moe_90", version="0.7.7"),
            {},
            False,
            id="compiled-before-an-upgrade",
        ),
        pytest.param(
            compiled_earlier("fused_moe_90", suffix="o"), {}, False, id="compiled-in-part"
        ),
    ],
)
def test_on_hopper_flashinfer_competes_only_if_nothing_is_left_to_compile(
    machine, monkeypatch, tmp_path, gpt_oss, files, gpu, competes
):
    machine("h100").with_flashinfer("0.7.8", prebuilt=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    platform = replace(preset_platform("h100", add=["flashinfer==0.7.8"]), **gpu)
    plan = setup_for(gpt_oss, platform, kernels="-triton_hopper").plan
    assert providers(plan, "mxfp4_moe") == {"flashinfer" if competes else "triton"}
    why = (
        "is not prebuilt for this GPU, and compiling it can take an hour, "
        "so it is opt-in: --kernels +flashinfer"
    )
    assert reasons(plan, "mxfp4_moe", "flashinfer") == (set() if competes else {why})
    assert "flashinfer" not in sys.modules


def test_on_hopper_a_plan_file_or_vllm_s_switch_asks_for_flashinfer(
    machine, monkeypatch, tmp_path, gpt_oss
):
    machine("h100").with_flashinfer(prebuilt=False)
    platform = preset_platform("h100", add=["flashinfer"])
    with monkeypatch.context() as switched:
        switched.setenv("VLLM_USE_FLASHINFER_MOE_MXFP4_BF16", "1")
        (tmp_path / "plan.json").write_text(
            json.dumps(plan_as_json(setup_for(gpt_oss, platform).plan))
        )
    plan = setup_for(gpt_oss, platform, plan=tmp_path / "plan.json").plan
    assert providers(plan, "mxfp4_moe") == {"flashinfer"}
