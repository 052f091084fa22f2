"""Ranks come to one plan. They are threads here, and their verdicts are made up."""

from dataclasses import replace

import pytest

from tests.support.described import H100
from tests.support.kernels import DEVICE
from tests.support.norm_kernels import OP, SPEC, kernel
from tests.support.ranks import on_threads
from turnout.dispatch import Layout, advice
from turnout.dispatch.candidates import MaxBatch, OpUse
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.overrides import Overrides, read_overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.verdict import Timing, Verdict
from turnout.distributed.plan_sync import require_same, sync_plan
from turnout.platforms.presets import PRESETS

FIRST = kernel("first", priority=2)
SECOND = kernel("second", priority=1)


def tried(kernels=(FIRST, SECOND), platform=H100, setting=None, tokens=8192, **outcomes):
    """Returns one rank's plan after a trial, in which each provider had a time or a failure."""
    catalog = Catalog((OP,), kernels)
    overrides = read_overrides(setting, catalog) if setting else Overrides()
    plan = make_plan([OpUse(OP, SPEC, "decoder")], platform, catalog, overrides, MaxBatch(tokens))
    (candidates,) = plan.candidates
    verdicts = {}
    for candidate in candidates.eligible:
        outcome = outcomes.get(candidate.provider, 1e6 if candidate.is_reference else 100)
        if isinstance(outcome, str):
            verdicts[candidate.name, SPEC] = Verdict(failure=outcome)
        else:
            timings = dict.fromkeys(candidates.counts_to_time(candidate), Timing(outcome, 0))
            verdicts[candidate.name, SPEC] = Verdict(errors={1: 0}, timings=timings)
    return replace(plan, verdicts=verdicts, tried=True)


def agree(*plans):
    """Syncs one plan for each rank, checks that their choices match, and returns rank 0's."""

    def sync(group):
        return sync_plan(plans[group.rank_info.rank], group, DEVICE)

    first, *others = on_threads(len(plans), sync)
    assert all(winners(plan) == winners(first) for plan in others)
    return first


def winners(plan):
    return {choice.tokens.start: choice.kernel.provider for choice in plan.choices}


def test_the_first_rank_s_times_decide():
    assert winners(agree(tried(first=200), tried(second=200))) == {1: "second"}
    assert winners(agree(tried(second=200), tried(first=200, tokens=1024))) == {1: "first"}


@pytest.mark.parametrize("rank", range(3))
def test_a_kernel_that_fails_on_any_rank_is_used_on_none(rank):
    plans = [tried(first=1)] * 3
    plans[rank] = tried(first="crashed the process")
    plan = agree(*plans)
    assert winners(plan) == {1: "second"}
    reason = f"is out on rank {rank}: failed its trial: it crashed the process"
    assert dict(plan.choices[0].rejected)["first"].startswith(reason)
    assert f"norm.first {reason}" in advice.warning(plan, graphs=True)


def test_a_failure_on_every_rank_is_reported_as_on_one():
    plan = tried(first="crashed the process")
    assert advice.warning(agree(plan, plan), graphs=True) == advice.warning(plan, graphs=True)


def test_a_kernel_that_a_rank_lacks_or_cannot_load_is_used_on_none():
    needy = kernel("first", 2, requires=("vendor",))
    with_library = replace(H100, libraries={**H100.libraries, "vendor": "1"})
    broken = kernel("first", 2, build=lambda spec, device: 1 / 0)
    for first_plan, second_plan, reason in (
        (tried(), tried([SECOND]), "is not installed"),
        (
            tried([needy, SECOND], with_library),
            tried([needy, SECOND]),
            "needs vendor, which is not installed",
        ),
        (tried(), tried([broken, SECOND]), "raised ZeroDivisionError as the engine loaded it"),
    ):
        plan = agree(first_plan, second_plan)
        assert winners(plan) == {1: "second"}
        assert reason in dict(plan.choices[0].rejected)["first"]


def test_a_layout_that_one_rank_s_weights_do_not_fit_is_used_on_none():
    layout = Layout(name="packed", arrange=lambda spec: ())
    plan = agree(*[tried([kernel("first", 2, layout=layout), SECOND])] * 2)
    assert winners(plan) == {1: "first"}
    assert winners(agree(plan, plan.without(layout, "cannot represent it"))) == {1: "second"}


def test_ranks_on_different_chips_go_by_the_first():
    def fastest(spec, platform):
        return range(1, 25 if platform.arch == "sm_90" else 3)

    choosy = kernel("first", 2, fastest=fastest)
    plan = agree(tried([choosy, SECOND]), tried([choosy, SECOND], PRESETS["a100"]))
    assert winners(plan) == {1: "first", 25: "second"}


def test_a_forced_kernel_that_fails_on_another_rank_is_an_error():
    with pytest.raises(ValueError, match=r"norm=first is not possible .* is out on rank 1: failed"):
        agree(tried(setting="norm=first"), replace(tried(), verdicts=tried(first="hung").verdicts))


def test_ranks_that_prefer_different_kernels_are_refused():
    with pytest.raises(
        ValueError, match=r"the ranks must be alike: choice 1, for norm \(decoder\), is"
    ):
        agree(tried(), tried(setting="+second"))


def test_a_setting_that_differs_is_named():
    def compare_settings(group):
        block_size = 32 if group.rank_info.rank == 2 else 16
        require_same(group, dict(dtype="auto", block_size=block_size))

    with pytest.raises(ValueError, match="block_size is 16 on rank 0, but 32 on rank 2"):
        on_threads(3, compare_settings)
