"""From verdicts to choices. The verdicts are made up here, so nothing is timed."""

from dataclasses import replace
from random import Random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.described import H100, setup_for
from tests.support.kernels import CATALOG
from tests.support.norm_kernels import OP, SPEC, kernel
from tests.support.tiny import FAMILIES
from turnout.dispatch import Layout, advice
from turnout.dispatch.candidates import OpUse
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.overrides import Overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.verdict import Timing, Verdict
from turnout.platforms.presets import PRESETS, preset_platform

A100 = PRESETS["a100"]  # it has graphs, but no dependent launch
NO_GRAPHS = replace(A100, graphs=False)
FIRST_AND_SECOND = (kernel("first", priority=2), kernel("second", priority=1))


def plan_for(kernels, platform=A100):
    op_use = OpUse(OP, SPEC, "test", in_decode_graph=True)
    return make_plan([op_use], platform, Catalog((OP,), kernels), Overrides())


def timed_plan(kernels, spread=0.0, platform=A100, **times):
    """Returns a plan with invented timings.

    Each provider's time is a number, or a function of the token count.
    """
    plan = plan_for(kernels, platform)
    (candidates,) = plan.candidates
    verdicts = {}
    for candidate in candidates.eligible:
        time = times.get(candidate.provider, 1e6)
        timings = {
            tokens: Timing(time(tokens) if callable(time) else time, spread)
            for tokens in candidates.counts_to_time(candidate)
        }
        verdicts[candidate.name, SPEC] = Verdict(errors={1: 0.0}, timings=timings)
    return replace(plan, verdicts=verdicts)


def select(kernels, **settings):
    """Returns the winners of a timed plan, by their first token count."""
    choices = timed_plan(kernels, **settings).choices
    return {choice.tokens.start: choice.kernel.provider for choice in choices}


def test_a_choice_lists_only_the_rivals_that_were_clearly_slower():
    (choice,) = timed_plan(FIRST_AND_SECOND, first=100, second=101, reference=500).choices
    assert choice.slower == ("reference",)


def test_priority_holds_unless_a_rival_wins_by_more_than_the_noise():
    rivals = FIRST_AND_SECOND
    assert select(rivals, first=101, second=100) == {1: "first"}
    assert select(rivals, first=105, second=100) == {1: "second"}
    assert select(rivals, spread=0.04, first=105, second=100) == {1: "first"}
    assert select(rivals, platform=NO_GRAPHS, first=115, second=100) == {1: "first"}
    assert select(rivals, first=300, second=200, reference=100) == {1: "reference"}


def test_with_dependent_launch_a_rival_must_gain_more_than_an_overlap_could_hide():
    """That is 2 µs, or a fifth of a short kernel's time."""
    rivals = FIRST_AND_SECOND
    for second, near, far in ((20, 21.9, 22.1), (5, 5.9, 6.1)):
        assert select(rivals, first=near, second=second) == {1: "second"}
        assert select(rivals, platform=H100, first=near, second=second) == {1: "first"}
        assert select(rivals, platform=H100, first=far, second=second) == {1: "second"}


def test_each_range_has_its_own_winner_and_times_overrule_the_declared_rule():
    few = kernel("few", 2, tokens=range(1, 49), fastest=lambda spec, platform: range(1, 2))
    rivals = (few, kernel("many", 1))
    assert select(rivals, few=lambda tokens: tokens, many=20) == {1: "few", 17: "many"}
    assert select(rivals, few=1, many=20) == {1: "few", 49: "many"}
    assert select(rivals, few=20, many=20) == {1: "few", 2: "many"}


def test_a_kernel_that_cannot_be_captured_cannot_win_on_time():
    rivals = (kernel("first", 2), kernel("eager", 1, capturable=False))
    assert select(rivals, first=100, eager=1) == {1: "first"}
    assert select(rivals, platform=NO_GRAPHS, first=100, eager=1) == {1: "eager"}


def test_the_layout_is_chosen_first_by_its_time_over_all_ranges():
    def better_only_at_one(tokens):
        return 90 if tokens == 1 else 150

    def worse_only_at_one(tokens):
        return 120 if tokens == 1 else 50

    packed = kernel("packed", 3, layout=Layout(name="packed", arrange=lambda spec: ()))
    rivals = (packed, kernel("few", 2, tokens=range(1, 9)), kernel("many", 1))
    assert select(rivals, packed=better_only_at_one, few=100, many=110) == {1: "few", 9: "many"}
    assert select(rivals, packed=worse_only_at_one, few=100, many=110) == {1: "packed"}
    assert select(rivals, packed=101, few=100, many=100) == {1: "packed"}


def test_every_variant_a_ragged_count_and_the_largest_batch_are_checked(tiny):
    per_sequence_roles = {"output head", "logits", "adjusted logits", "decode", "sliding decode"}
    plan = setup_for(tiny("gpt_oss"), max_num_batched_tokens=20000, max_num_seqs=300).plan
    for candidates in plan.candidates:
        is_per_sequence = per_sequence_roles.issuperset(candidates.roles)
        assert candidates.max_tokens == (300 if is_per_sequence else 20000)
        *kernels, _reference = candidates.eligible
        for candidate in kernels:
            checked = candidates.counts_to_check(candidate)
            assert checked >= {1, min(candidates.max_tokens, candidate.tokens[-1])}
            assert checked >= set(candidate.variants(candidates.spec, H100))
            assert checked >= candidates.counts_to_time(candidate)
            assert any(count % 2 for count in checked - {1})


def test_a_faulty_declaration_is_a_reason():
    faulty = kernel("faulty", 2, fastest=lambda spec, platform: 1 / 0)
    (choice,) = plan_for((faulty,)).choices
    reason = choice.rejected[0].reason
    assert reason.startswith("has a faulty declaration, which raised ZeroDivisionError")


def test_all_that_one_missing_tool_costs_is_one_warning(tiny):
    plan = setup_for(tiny("gpt_oss")).plan
    assert advice.warning(plan, graphs=True) is None
    failure = Verdict("raised RuntimeError", cure="no C compiler: install gcc")
    verdicts = {}
    for candidates in plan.candidates:
        for candidate in candidates.eligible:
            if "triton" in candidate.libraries:
                verdicts[candidate.name, candidates.spec] = failure
    assert advice.warning(replace(plan, verdicts=verdicts), graphs=True) == (
        "attention, mxfp4_moe, norm, rope and sampling will be much slower, "
        "and no graphs are captured: triton finds no C compiler: install gcc"
    )


def test_a_library_that_was_asked_for_in_vain_is_a_warning(tiny):
    plan = setup_for(tiny("gpt_oss"), kernels="+flashinfer").plan
    warning = advice.warning(plan, graphs=True)
    assert "mxfp4_moe.flashinfer was asked for, but needs flashinfer" in warning

    platform = preset_platform("rtx-pro-6000", ["flashinfer"])
    plan = setup_for(tiny("gpt_oss"), platform, kernels="+flashinfer").plan
    assert "was asked for, but is not made for sm_120" in advice.warning(plan, graphs=True)
    assert "+flashinfer_mxfp8" in plan.hint


def random_verdicts(plan, random):
    """Returns verdicts in which three kernels in ten crash, and the rest have random timings."""
    verdicts = {}
    for candidates in plan.candidates:
        for candidate in candidates.eligible:
            counts = candidates.counts_to_time(candidate)
            timings = {count: Timing(10 ** random.random(), 0.01) for count in counts}
            verdict = Verdict("crashed") if random.random() < 0.3 else Verdict(timings=timings)
            verdicts[candidate.name, candidates.spec] = verdict
    return verdicts


def assert_valid_choices(plan, op, spec):
    choices = plan.choices_for(op, spec)
    starts = [choice.tokens.start for choice in choices]
    stops = [choice.tokens.stop for choice in choices]
    assert [1, *stops] == [*starts, ANY_COUNT.stop]
    assert len({choice.kernel.layout for choice in choices}) == 1
    for choice in choices:
        winner = choice.kernel
        assert winner.objection(spec, plan.platform) is None
        assert choice.tokens[0] in winner.tokens
        assert choice.tokens[-1] in winner.tokens
        assert not winner.opt_in
        assert winner.is_reference or not plan.verdicts.get((winner.name, spec), Verdict()).failure
        rejected = dict(choice.rejected)
        assert sorted([winner.provider, *rejected]) == sorted(CATALOG.providers(op.name))
        assert all(rejected.values())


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
    seed=st.integers(),
)
def test_every_platform_model_and_set_of_libraries_has_a_plan_whatever_the_trial_finds(
    tiny, preset, arch, family, dtype, libraries, seed
):
    added = [name + version for name, version in libraries.items()]
    platform = preset_platform(preset, add=added, remove=CATALOG.libraries - libraries.keys())
    platform = replace(platform, arch=arch or platform.arch)
    setup = setup_for(tiny(family), platform, dtype=dtype)
    tried = replace(setup.plan, verdicts=random_verdicts(setup.plan, Random(seed)))
    for plan in (setup.plan, tried):
        advice.warning(plan, platform.graphs)
        for op, spec in {(use.op, use.spec) for use in setup.requirements.op_uses}:
            assert_valid_choices(plan, op, spec)
