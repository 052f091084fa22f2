"""The statistics, on made-up times whose true ratio is known."""

import numpy as np
import pytest

from turnout.bench.compare.intervals import NO_DIFFERENCE, estimate, overall_verdict, student_t

REPORTS = 1000
MACHINES = {
    "engines differ far more than rounds": dict(engines=0.01, rounds=0.001),
    "noisy rounds": dict(engines=0.003, rounds=0.03),
    "outliers": dict(engines=0.003, rounds=0.01, outliers=0.02),
    "drift": dict(engines=0.003, rounds=0.01, drift=0.01),
    "the first to start or to run gains": dict(engines=0.003, rounds=0.005, first=0.01),
}


def figures(
    rng,
    slowdown=1.0,
    starts=6,
    count=4,
    engines=0.0,
    rounds=0.0,
    outliers=0.0,
    drift=0.0,
    first=0.0,
):
    """Returns A's and B's figures.

    The noise of each metric is independent, the hardest case for intervals that must all hold.
    """
    shape = (2, starts, count, 3)
    side, start, number, _ = np.indices(shape)
    order = (side + start + number + 1) % 2  # in its round
    logs = rng.normal(0, engines, (2, starts, 1, 3)) + rng.normal(0, rounds, shape)
    logs += (rng.random((2, starts, count, 1)) < outliers) * rng.uniform(0.3, 2, shape)
    logs += drift * (2 * (start * count + number) + order) + first * (order + (side + start) % 2)
    return np.exp((logs + side * np.log(slowdown)) * [-1, 1, 1])


def reports(threshold=0.01, **machine):
    rng = np.random.default_rng(0)
    return [estimate(*figures(rng, **machine), threshold) for _ in range(REPORTS)]


def fraction_with(verdict, all_reports):
    return np.mean(
        [
            overall_verdict([metric.verdict for metric in report]) == verdict
            for report in all_reports
        ]
    )


def coverage(all_reports, slowdown=1.0):
    truth = (1 / slowdown, slowdown, slowdown)
    return np.mean(
        [
            all(e.low <= true <= e.high for e, true in zip(report, truth, strict=True))
            for report in all_reports
        ]
    )


@pytest.mark.parametrize("machine", MACHINES)
def test_a_setting_against_itself_gives_no_difference_even_with_no_threshold(machine):
    # The bound is 0.95, less three standard errors.
    assert fraction_with(NO_DIFFERENCE, reports(threshold=0, **MACHINES[machine])) > 0.93


@pytest.mark.parametrize("machine", MACHINES)
def test_a_slowdown_of_a_tenth_is_found_and_lies_in_all_the_intervals(machine):
    all_reports = reports(slowdown=1.1, **MACHINES[machine])
    assert fraction_with("slower", all_reports) > 0.9
    assert fraction_with("faster", all_reports) == fraction_with("mixed", all_reports) == 0
    assert coverage(all_reports, 1.1) > 0.93


@pytest.mark.parametrize(("starts", "count"), [(2, 1), (3, 2), (6, 4), (6, 50), (20, 3)])
def test_the_intervals_are_neither_narrow_nor_wide_for_any_number_of_starts_and_rounds(
    starts, count
):
    assert 0.93 < coverage(reports(starts=starts, count=count, engines=0.01, rounds=0.001)) < 0.97


def test_one_spoilt_round_in_each_start_changes_nothing():
    a, b = figures(np.random.default_rng(0), slowdown=1.1)
    a[:3, 0] *= 5
    b[3:, 2] *= 9
    assert [metric.ratio for metric in estimate(a, b, 0.01)] == pytest.approx([1 / 1.1, 1.1, 1.1])


def test_a_difference_that_is_certain_but_below_the_threshold_does_not_count():
    a, b = figures(np.random.default_rng(0), slowdown=1.004, engines=0.0002)
    assert {metric.verdict for metric in estimate(a, b, 0.01)} == {NO_DIFFERENCE}
    assert {metric.verdict for metric in estimate(a, b, 0.002)} == {"slower"}


def test_swapping_the_sides_inverts_ratios_intervals_and_verdicts():
    a, b = figures(np.random.default_rng(0), slowdown=1.2, rounds=0.02)
    for one, other in zip(estimate(a, b, 0.01), estimate(b, a, 0.01), strict=True):
        assert (one.ratio * other.ratio, one.low * other.high) == pytest.approx((1, 1))
        assert (one.verdict, other.verdict) == ("slower", "faster")


def test_metrics_that_disagree_are_mixed():
    assert overall_verdict(["faster", NO_DIFFERENCE, "slower"]) == "mixed"
    assert overall_verdict(["faster", NO_DIFFERENCE, "faster"]) == "faster"


@pytest.mark.parametrize(
    ("probability", "degrees", "bound"),
    [
        (0.95, 1, 12.706),
        (0.99, 1, 63.657),
        (0.99, 2, 9.925),
        (0.95, 5, 2.571),
        (0.98, 5, 3.365),
        (0.95, 100, 1.984),
    ],
)
def test_student_t_matches_the_tables(probability, degrees, bound):
    assert student_t(probability, degrees) == pytest.approx(bound, abs=1e-3)
