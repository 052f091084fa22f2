"""Plans that follow from the kernels' declarations and the user's overrides."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from tests.support.described import H100, setup_for, without
from tests.support.engines import PICTURES, greedy, small_llm, turn
from tests.support.kernels import CATALOG, DEVICE, bind, floats
from tests.support.processes import run_python
from tests.support.trials import plan_of
from turnout.config.rope import Frequencies
from turnout.dispatch.candidates import OpUse
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.layout import Layout
from turnout.dispatch.overrides import Overrides, read_overrides
from turnout.dispatch.plan import make_plan
from turnout.ops.rope.op import ROPE, RopeSpec

TEXT_OPS = {"rope", "attention", "norm", "sampling", "linear"}
TRITON_OPS = {*TEXT_OPS, "vision_attention"}
PLAIN = RopeSpec(
    dtype=torch.float32, heads=2, kv_heads=1, head_dim=8, rotary_dim=8, frequencies=Frequencies()
)


def vendor_kernel(**changes):
    """Returns a kernel for plain rotary embedding, which knows nothing of sections or fusions."""
    fields = ["dtype", "heads", "kv_heads", "head_dim", "rotary_dim", "frequencies"]
    handles = dict.fromkeys(fields, ANY)
    kernel = Kernel(
        op=ROPE, provider="vendor", build=ROPE.reference, handles=handles, platforms=ANY
    )
    return replace(kernel, **changes)


def plan_for(spec, *kernels, overrides=None):
    op = kernels[0].op
    catalog = Catalog((op,), kernels)
    return make_plan([OpUse(op, spec, "test")], H100, catalog, overrides or Overrides())


def ops_with(plan, provider):
    return {choice.kernel.op.name for choice in plan.choices if choice.kernel.provider == provider}


@pytest.mark.parametrize("kind", ["cuda", "rocm", "xpu"])
def test_multimodal_rope_runs_on_triton_with_no_flag(tiny, kind):
    plan = setup_for(tiny("qwen3_vl"), replace(H100, kind=kind)).plan
    assert ops_with(plan, "triton") == TRITON_OPS
    assert ops_with(plan, "reference") == {"embedding"}
    assert not plan.uncapturable


@pytest.mark.parametrize(
    ("platform", "reason"),
    [
        (without(H100, "triton"), "needs triton>=3.6, which is not installed"),
        (replace(H100, libraries={"triton": "3.5.1"}), "needs triton>=3.6, but 3.5.1 is installed"),
        (replace(H100, kind="cpu", interpreted=("triton",)), "does not run on cpu"),
    ],
)
def test_a_missing_library_is_a_stated_reason(tiny, platform, reason):
    plan = setup_for(tiny("qwen3_vl"), platform).plan
    for choice in plan.choices:
        expected = reason if choice.kernel.op.name in TRITON_OPS else None
        assert dict(choice.rejected).get("triton") == expected
    assert plan.uncapturable == ["attention.torch"]


def test_every_kernel_is_chosen_or_has_a_reason(tiny):
    for choice in setup_for(tiny("qwen3_vl")).plan.choices:
        reasons = dict(choice.rejected) | {choice.kernel.provider: choice.reason}
        assert sorted(reasons) == sorted(CATALOG.providers(choice.kernel.op.name))
        assert all(reasons.values())


@pytest.mark.parametrize(("field", "value"), [("sections", (2, 1, 1)), ("adjacent", True)])
def test_a_plain_rotary_kernel_is_never_inherited_by_another_scheme(field, value):
    assert plan_for(PLAIN, vendor_kernel()).choices[0].kernel.provider == "vendor"
    (choice,) = plan_for(replace(PLAIN, **{field: value}), vendor_kernel()).choices
    assert choice.kernel.provider == "reference"
    assert choice.rejected == (("vendor", f"does not handle {field}={value}"),)


def test_an_unfused_kernel_is_completed_with_the_steps_that_it_lacks():
    spec = replace(PLAIN, norm_eps=1e-6, cache_block=4)
    build = Mock(wraps=ROPE.reference)
    completed = plan_for(spec, vendor_kernel(build=build)).bind(ROPE, spec, DEVICE)
    build.assert_called_once_with(PLAIN, DEVICE)
    outcomes = []
    for function in (completed, bind(ROPE, spec, "triton")):
        torch.manual_seed(0)
        arguments = ROPE.sample(spec, 5, DEVICE.torch)
        function(*arguments)
        outcomes.append(floats(arguments))
    torch.testing.assert_close(*outcomes)


def test_kernels_are_picked_by_token_count():
    def named(name, **declaration):
        return vendor_kernel(
            provider=name, build=lambda spec, device: lambda q: name, **declaration
        )

    plan = plan_for(PLAIN, named("many"), named("few", tokens=range(2, 17), priority=1))
    rope = plan.bind(ROPE, PLAIN, DEVICE)
    assert [rope(torch.empty(count)) for count in (1, 2, 16, 17)] == ["many", "few", "few", "many"]
    assert dict(plan.choices[2].rejected)["few"] == "handles 2 to 16 tokens"


def test_weights_are_held_in_one_layout_at_every_token_count():
    layout = Layout(name="vendor", arrange=lambda spec, *weights: weights)
    op = replace(ROPE, takes_layouts=True)
    few = vendor_kernel(op=op, provider="few", tokens=range(1, 9), priority=1)
    packed = vendor_kernel(op=op, layout=layout)
    choices = plan_for(PLAIN, few, packed).choices
    assert [choice.kernel.provider for choice in choices] == ["few", "reference"]
    plan = plan_for(PLAIN, few, packed, overrides=Overrides({"rope": "vendor"}))
    assert (len(plan.choices), plan.layout(op, PLAIN)) == (1, layout)
    (choice,) = plan_for(PLAIN, few, replace(packed, priority=2)).choices
    assert "holds the weights in another layout" in dict(choice.rejected)["few"]
    with pytest.raises(ValueError, match="must take any number of tokens"):
        replace(few, layout=layout)
    with pytest.raises(ValueError, match="the weights of rope cannot be rearranged"):
        vendor_kernel(layout=layout)


def test_each_variant_that_the_plan_can_reach_is_compiled_ahead():
    ran = []
    kernel = vendor_kernel(
        build=lambda spec, device: lambda q, *rest: ran.append(len(q)),
        variants=lambda spec, platform: (1, 8, 16, 32, 64),
        fastest=lambda spec, platform: range(2, 21),
    )
    plan_for(PLAIN, kernel).compile(DEVICE)
    assert ran == [2, 8, 16, 20]


def test_a_library_that_fails_to_load_in_the_engine_s_own_process_is_set_aside():
    def build(spec, device):
        raise OSError("libcuda.so.1 is missing")

    plan = plan_for(PLAIN, vendor_kernel(build=build, requires=("triton",)))
    (choice,) = plan.load_kernels(DEVICE).choices
    assert choice.kernel.provider == "reference"
    reason = choice.rejected[0].reason
    assert "with triton 3.6.0: it raised OSError as the engine loaded it: libcuda.so.1" in reason


def test_of_a_provider_s_kernels_the_one_that_fits_is_used():
    handles = vendor_kernel().handles
    kernels = {
        dtype: vendor_kernel(handles=dict(handles, dtype=[dtype]))
        for dtype in (torch.float32, torch.bfloat16)
    }
    for dtype, kernel in kernels.items():
        (choice,) = plan_for(replace(PLAIN, dtype=dtype), *kernels.values()).choices
        assert choice.kernel is kernel


def test_a_hint_that_raises_is_skipped(caplog):
    assert plan_for(PLAIN, vendor_kernel(opt_in=True, hint="a string")).hint is None
    assert "the hint of rope.vendor is skipped: TypeError" in caplog.text


def test_the_key_follows_the_choices_and_not_the_setting_or_the_folder(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny("llama") / "config.json").read_bytes())
    key = setup_for(tiny("llama")).plan.key
    assert setup_for(tmp_path, kernels="rope=triton").plan.key == key
    assert setup_for(tmp_path, kernels="rope=reference").plan.key != key
    newer_triton = replace(H100, libraries={**H100.libraries, "triton": "3.7.0"})
    assert setup_for(tmp_path, newer_triton).plan.key != key


@pytest.mark.parametrize(
    ("setting", "triton_ops"),
    [
        ("", TEXT_OPS),
        ("-triton", set()),
        ("reference", set()),
        ("-rope.triton, norm = reference,", TEXT_OPS - {"rope", "norm"}),
        ("reference,rope=triton", {"rope"}),
        ("triton,-rope.triton", TEXT_OPS - {"rope"}),
    ],
)
def test_the_override(tiny, setting, triton_ops):
    assert ops_with(setup_for(tiny("llama"), kernels=setting).plan, "triton") == triton_ops


def test_the_argument_wins_over_the_variable_and_a_misspelt_variable_is_reported(
    monkeypatch, caplog
):
    monkeypatch.setenv("TURNOUT_KERNELS", "rope=reference")
    monkeypatch.setenv("TURNOUT_KERNEL", "reference")
    assert read_overrides(None, CATALOG).forced == {"rope": "reference"}
    assert read_overrides("norm=triton", CATALOG).forced == {"norm": "triton"}
    assert "TURNOUT_KERNEL has no effect" in caplog.text


def test_the_variables_of_a_kubernetes_service_are_not_taken_for_misspelt_ones(monkeypatch, caplog):
    for service in ("TURNOUT", "TURNOUT_QWEN"):
        for kind in ("SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "PORT_8000_TCP_ADDR"):
            monkeypatch.setenv(f"{service}_{kind}", "set by Kubernetes")
    monkeypatch.setenv("TURNOUT_HTTP_PORT", "8000")
    read_overrides(None, CATALOG)
    assert [message.split()[0] for message in caplog.messages] == ["TURNOUT_HTTP_PORT"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("mrope=triton", "'mrope' is not a known op; choose from .*rope"),
        (
            "rope=tirton",
            "'tirton' is not a known provider of rope; "
            "choose from numba, torch_npu, triton, reference",
        ),
        ("embedding=triton", "not a known provider of embedding"),
        ("-marlin", "'marlin' is not a known provider"),
        ("=triton", "'' is not a known op"),
        ("-reference", "last resort"),
        ("rope=triton,rope=reference", "both triton and reference are forced for rope"),
        ("rope=triton,-triton", "rope.triton is both forced and banned"),
        ("triton,-triton", "triton is both forced and banned"),
        (
            "rope=triton",
            r"rope=triton is not possible \(decoder\): "
            "it needs triton>=3.6, which is not installed",
        ),
    ],
)
def test_unknown_names_and_impossible_choices_are_errors(tiny, setting, message):
    with pytest.raises(ValueError, match=message):
        setup_for(tiny("llama"), without(H100, "triton"), kernels=setting)


@pytest.mark.parametrize("setting", ["", "reference", "-attention.torch,rope=reference"])
def test_what_runs_is_what_the_plan_says(tiny, monkeypatch, setting):
    calls = set()
    original_bind = Kernel.bind

    def recording_bind(kernel, spec, device):
        function = original_bind(kernel, spec, device)

        def call(*arguments):
            calls.add((kernel.provider, spec, len(arguments[0])))
            return function(*arguments)

        return call

    monkeypatch.setattr(Kernel, "bind", recording_bind)
    llm = small_llm(tiny("qwen3_vl"), kernels=setting)
    llm.chat(turn("Hi", PICTURES[:1]), greedy(2))
    choices = plan_of(llm).choices
    assert {spec for _, spec, _ in calls} == {choice.spec for choice in choices}
    for provider, spec, tokens in calls:
        (choice,) = (
            choice for choice in choices if choice.spec == spec and tokens in choice.tokens
        )
        assert choice.kernel.provider == provider


def test_planning_imports_no_optional_library(tiny):
    script = f"""
import sys
import turnout
assert "torch" not in sys.modules
from tests.support.described import setup_for
setup_for({str(tiny("qwen3_vl"))!r})
optional = {{"triton", "numba", "transformers", "huggingface_hub", "flashinfer", "aiter"}}
print(sorted(optional & sys.modules.keys()))
"""
    done = run_python("-c", script)
    assert done.stdout == "[]\n", done.stderr
