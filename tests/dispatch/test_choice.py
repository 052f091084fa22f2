"""From verdicts to choices. The verdicts are made up here, so nothing is timed."""

from dataclasses import replace

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.described import H100, setup_for
from tests.support.kernels import CATALOG
from tests.support.tiny import FAMILIES
from turnout.dispatch import ANY, Kernel, Layout, advice
from turnout.dispatch.candidates import OpUse
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.verdict import Timing, Verdict
from turnout.ops import NORM, NormSpec
from turnout.platforms.presets import PRESETS, preset_platform

OP, SPEC = replace(NORM, takes_layouts=True), NormSpec(dtype=torch.float32, size=8, eps=1e-6)
OWN = Layout(name="own", arrange=lambda spec: ())


def kernel(provider, priority, **declared):
    handles = dict(dtype=ANY, size=ANY, eps=ANY)
    return Kernel(
        op=OP,
        provider=provider,
        build=None,
        handles=handles,
        platforms=ANY,
        priority=priority,
        **declared,
    )


def decided(kernels, spread=0.0, platform=H100, **times):
    """Each provider's time is a number, or a function of the tokens. Returns the winners by their first count."""
    plan = make_plan(
        [OpUse(OP, SPEC, "test", captured=True)], platform, Catalog((OP,), kernels), Overrides()
    )
    (candidates,), verdicts = plan.candidates, {}
    for each in candidates.eligible:
        time = times.get(each.provider, 1e6)
        timings = {
            n: Timing(time(n) if callable(time) else time, spread)
            for n in candidates.counts_to_time(each)
        }
        verdicts[each.name, SPEC] = Verdict(errors={1: 0.0}, timings=timings)
    return {
        choice.tokens.start: choice.kernel.provider
        for choice in replace(plan, verdicts=verdicts).choices
    }


def test_priority_holds_unless_a_rival_wins_by_more_than_the_noise():
    rivals = kernel("first", 2), kernel("second", 1)
    assert decided(rivals, first=101, second=100) == {1: "first"}
    assert decided(rivals, first=105, second=100) == {1: "second"}
    assert decided(rivals, spread=0.04, first=105, second=100) == {1: "first"}
    assert decided(rivals, platform=replace(H100, graphs=False), first=115, second=100) == {
        1: "first"
    }
    assert decided(rivals, first=300, second=200, reference=100) == {1: "reference"}


def test_with_dependent_launch_a_rival_must_gain_more_than_an_overlap_could_hide():
    """That is 2 µs, or a fifth of a short kernel's time."""
    rivals, chained = (
        (kernel("first", 2), kernel("second", 1)),
        replace(H100, dependent_launch=True),
    )
    for second, near, far in ((20, 21.9, 22.1), (5, 5.9, 6.1)):
        assert decided(rivals, first=near, second=second) == {1: "second"}
        assert decided(rivals, platform=chained, first=near, second=second) == {1: "first"}
        assert decided(rivals, platform=chained, first=far, second=second) == {1: "second"}


def test_each_range_has_its_own_winner_and_times_overrule_the_declared_rule():
    rivals = (
        kernel("few", 2, tokens=range(1, 49), fastest=lambda spec, platform: range(1, 2)),
        kernel("many", 1),
    )
    assert decided(rivals, few=lambda tokens: tokens, many=20) == {1: "few", 17: "many"}
    assert decided(rivals, few=1, many=20) == {1: "few", 49: "many"}
    assert decided(rivals, few=20, many=20) == {1: "few", 2: "many"}


def test_a_kernel_that_ends_graphs_cannot_win_on_time():
    rivals = kernel("first", 2), kernel("eager", 1, capturable=False)
    assert decided(rivals, first=100, eager=1) == {1: "first"}
    assert decided(rivals, platform=replace(H100, graphs=False), first=100, eager=1) == {1: "eager"}


def test_the_layout_is_chosen_first_by_its_time_over_all_ranges():
    rivals = kernel("own", 3, layout=OWN), kernel("few", 2, tokens=range(1, 9)), kernel("many", 1)
    assert decided(rivals, own=lambda tokens: 90 if tokens == 1 else 150, few=100, many=110) == {
        1: "few",
        9: "many",
    }
    assert decided(rivals, own=lambda tokens: 120 if tokens == 1 else 50, few=100, many=110) == {
        1: "own"
    }
    assert decided(rivals, own=101, few=100, many=100) == {1: "own"}


def test_every_variant_a_ragged_count_and_the_largest_batch_are_checked(tiny):
    for candidates in setup_for(
        tiny("gpt_oss"), max_num_batched_tokens=20000, max_num_seqs=300
    ).plan.candidates:
        for each in candidates.eligible[:-1]:
            counts, most = (
                candidates.counts_to_check(each),
                min(candidates.max_tokens, each.tokens[-1]),
            )
            assert {
                1,
                most,
                *each.variants(candidates.spec, H100),
                *candidates.counts_to_time(each),
            } <= counts
            assert any(count % 2 for count in counts - {1})
        per_sequence = {"output head", "logits", "adjusted logits", "decode", "sliding decode"}
        assert candidates.max_tokens == (
            300 if per_sequence.issuperset(candidates.roles) else 20000
        )


def test_a_faulty_declaration_is_a_reason():
    faulty = kernel("faulty", 2, fastest=lambda spec, platform: 1 / 0)
    (choice,) = make_plan(
        [OpUse(OP, SPEC, "test")], H100, Catalog((OP,), (faulty,)), Overrides()
    ).choices
    assert choice.rejected[0].reason.startswith(
        "has a faulty declaration, which raised ZeroDivisionError"
    )


def test_all_that_one_missing_tool_costs_is_one_warning(tiny):
    plan = setup_for(tiny("gpt_oss")).plan
    assert advice.warning(plan, graphs=True) is None
    failure = Verdict("raised RuntimeError", cure="no C compiler: install gcc")
    failed = {
        (each.name, c.spec): failure
        for c in plan.candidates
        for each in c.eligible
        if "triton" in each.libraries
    }
    assert advice.warning(replace(plan, verdicts=failed), graphs=True) == (
        "attention, mxfp4_moe, norm, rope and sampling will be much slower, and no graphs are captured: "
        "triton finds no C compiler: install gcc"
    )


def test_a_library_that_was_asked_for_in_vain_is_a_warning(tiny):
    plan = setup_for(tiny("gpt_oss"), kernels="+flashinfer").plan
    assert "mxfp4_moe.flashinfer was asked for, but needs flashinfer" in advice.warning(
        plan, graphs=True
    )
    plan = setup_for(
        tiny("gpt_oss"), preset_platform("rtx-pro-6000", ["flashinfer"]), kernels="+flashinfer"
    ).plan
    assert "was asked for, but is not made for sm_120" in advice.warning(plan, graphs=True)
    assert "+flashinfer_mxfp8" in plan.hint


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    preset=st.sampled_from(list(PRESETS)),
    arch=st.sampled_from([None, None, None, "sm_89", "sm_110", "sm_121", "gfx1201", "unheard_of"]),
    family=st.sampled_from(FAMILIES),
    dtype=st.sampled_from(["auto", "float16", "float32"]),
    libraries=st.dictionaries(
        st.sampled_from(sorted(CATALOG.libraries)), st.sampled_from(["", "==0.1", "==99"])
    ),
    random=st.randoms(use_true_random=False),
)
def test_every_platform_model_and_set_of_libraries_has_a_plan(
    tiny, preset, arch, family, dtype, libraries, random
):
    """Whatever the trial then finds."""
    platform = preset_platform(
        preset, map("".join, libraries.items()), CATALOG.libraries - libraries.keys()
    )
    platform = replace(platform, arch=arch or platform.arch)
    made = setup_for(tiny(family), platform, dtype=dtype)
    verdicts = {}
    for candidates in made.plan.candidates:
        for each in candidates.eligible:
            timings = {
                count: Timing(10 ** random.random(), 0.01)
                for count in candidates.counts_to_time(each)
            }
            verdicts[each.name, candidates.spec] = (
                Verdict("crashed") if random.random() < 0.3 else Verdict(timings=timings)
            )
    for plan in (made.plan, replace(made.plan, verdicts=verdicts)):
        advice.warning(plan, platform.graphs)
        for op, spec in {need[:2] for need in made.requirements.op_uses}:
            choices = plan.choices_for(op, spec)
            assert [1, *(each.tokens.stop for each in choices)] == [
                *(e.tokens.start for e in choices),
                ANY_COUNT.stop,
            ]
            assert len({each.kernel.layout for each in choices}) == 1
            for choice in choices:
                won = choice.kernel
                assert won.objection(spec, platform) is None
                assert (
                    choice.tokens[0] in won.tokens,
                    choice.tokens[-1] in won.tokens,
                    won.opt_in,
                ) == (
                    True,
                    True,
                    False,
                )
                assert (
                    won.provider == "reference"
                    or not plan.verdicts.get((won.name, spec), Verdict()).failure
                )
                assert sorted([won.provider, *dict(choice.rejected)]) == sorted(
                    CATALOG.providers(op.name)
                )
                assert all(dict(choice.rejected).values())
