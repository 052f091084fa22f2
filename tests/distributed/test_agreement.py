"""Ranks come to one plan. They are threads here, and their verdicts are made up."""

from dataclasses import replace

import pytest
import torch

from tests.support.described import H100
from tests.support.kernels import DEVICE
from tests.support.ranks import on_threads
from turnout.dispatch import ANY, Kernel, Layout, advice
from turnout.dispatch.candidates import MaxBatch, OpUse
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.overrides import Overrides, read_overrides
from turnout.dispatch.plan import make_plan
from turnout.dispatch.verdict import Timing, Verdict
from turnout.distributed.plan_sync import require_same, sync_plan
from turnout.ops import NORM, NormSpec
from turnout.platforms.presets import PRESETS

OP, SPEC = replace(NORM, takes_layouts=True), NormSpec(dtype=torch.float32, size=8, eps=1e-6)


def kernel(provider, priority, build=NORM.reference, **declared):
    handles = dict(dtype=ANY, size=ANY, eps=ANY)
    return Kernel(
        op=OP,
        provider=provider,
        build=build,
        handles=handles,
        platforms=ANY,
        priority=priority,
        **declared,
    )


FIRST, SECOND = kernel("first", 2), kernel("second", 1)


def tried(kernels=(FIRST, SECOND), platform=H100, setting=None, tokens=8192, **found):
    """Each provider has a time or a failure."""
    catalog = Catalog((OP,), kernels)
    overrides = read_overrides(setting, catalog) if setting else Overrides()
    plan = make_plan([OpUse(OP, SPEC, "decoder")], platform, catalog, overrides, MaxBatch(tokens))
    (candidates,), verdicts = plan.candidates, {}
    for each in candidates.eligible:
        time = found.get(each.provider, 1e6 if each.provider == "reference" else 100)
        timings = dict.fromkeys(candidates.counts_to_time(each), Timing(time, 0))
        verdicts[each.name, SPEC] = (
            Verdict(time) if isinstance(time, str) else Verdict(errors={1: 0}, timings=timings)
        )
    return replace(plan, verdicts=verdicts, tried=True)


def agree(*plans):
    """The first rank's plan, once all are seen to have the same choices."""
    first, *others = on_threads(
        len(plans), lambda group: sync_plan(plans[group.rank_info.rank], group, DEVICE)
    )
    assert all(winners(each) == winners(first) for each in others)
    return first


def winners(plan):
    return {choice.tokens.start: choice.kernel.provider for choice in plan.choices}


def test_the_first_rank_s_times_decide():
    assert winners(agree(tried(first=200), tried(second=200))) == {1: "second"}
    assert winners(agree(tried(second=200), tried(first=200, tokens=1024))) == {1: "first"}


@pytest.mark.parametrize("rank", range(3))
def test_a_kernel_that_fails_on_any_rank_is_used_on_none(rank):
    plan = agree(*(tried(first="crashed the process" if each == rank else 1) for each in range(3)))
    assert winners(plan) == {1: "second"}
    told = f"is out on rank {rank}: failed its trial: it crashed the process"
    assert dict(plan.choices[0].rejected)["first"].startswith(told)
    assert f"norm.first {told}" in advice.warning(plan, graphs=True)


def test_a_failure_on_every_rank_is_told_as_on_one():
    plan = tried(first="crashed the process")
    assert advice.warning(agree(plan, plan), graphs=True) == advice.warning(plan, graphs=True)


def test_a_kernel_that_a_rank_lacks_or_cannot_load_is_used_on_none():
    needy = kernel("first", 2, requires=("vendor",))
    with_library = replace(H100, libraries={**H100.libraries, "vendor": "1"})
    broken = kernel("first", 2, build=lambda spec, device: 1 / 0)
    for own, other, why in (
        (tried(), tried([SECOND]), "is not installed"),
        (
            tried([needy, SECOND], with_library),
            tried([needy, SECOND]),
            "needs vendor, which is not installed",
        ),
        (tried(), tried([broken, SECOND]), "raised ZeroDivisionError as the engine loaded it"),
    ):
        plan = agree(own, other)
        assert winners(plan) == {1: "second"}
        assert why in dict(plan.choices[0].rejected)["first"]


def test_a_layout_that_one_rank_s_weights_do_not_fit_is_used_on_none():
    layout = Layout(name="own", arrange=lambda spec: ())
    plan = agree(*[tried([kernel("first", 2, layout=layout), SECOND])] * 2)
    assert winners(plan) == {1: "first"}
    assert winners(agree(plan, plan.without(layout, "cannot represent it"))) == {1: "second"}


def test_ranks_on_different_chips_go_by_the_first():
    choosy = kernel(
        "first", 2, fastest=lambda spec, platform: range(1, 25 if platform.arch == "sm_90" else 3)
    )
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
    with pytest.raises(ValueError, match="block_size is 16 on rank 0, but 32 on rank 2"):
        on_threads(
            3,
            lambda group: require_same(
                group, dict(dtype="auto", block_size=16 << group.rank_info.rank // 2)
            ),
        )
