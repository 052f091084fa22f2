"""Turns paired times into ratios, confidence intervals and verdicts.

Two engines of one setting differ by a small constant, which their rounds never average out. So
rounds only sharpen the figure of one start of both engines, and the interval comes from how those
figures differ from start to start.
"""

import math
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95  # that all of a report's intervals hold at once

# The verdicts, on B as against A.
FASTER = "faster"
SLOWER = "slower"
MIXED = "mixed"
NO_DIFFERENCE = "no detectable difference"


class ComparedMetric(NamedTuple):
    name: str
    title: str
    unit: str
    higher_is_faster: bool = False


METRICS = (
    ComparedMetric("throughput", "Output throughput", "tokens/s", higher_is_faster=True),
    ComparedMetric("ttft", "Time to first token", "ms"),
    ComparedMetric("tpot", "Time per output token", "ms"),
)


class Estimate(NamedTuple):
    """One metric's ratio of B over A, with its confidence interval."""

    ratio: float
    low: float
    high: float
    verdict: str
    start_ratios: list[float]


def estimate(a: NDArray[np.float64], b: NDArray[np.float64], threshold: float) -> list[Estimate]:
    """Returns an estimate for each metric. `a` and `b` are [starts, rounds, METRICS].

    A ratio within `threshold` of 1 is no difference, however certain it is.
    """
    num_starts, num_rounds, _ = a.shape
    # A trimmed mean of each start's rounds, since a busy machine spoils single rounds.
    num_trimmed = (num_rounds + 1) // 4  # at each end
    sorted_log_ratios = np.sort(np.log(b / a), axis=1)
    by_start = sorted_log_ratios[:, num_trimmed : num_rounds - num_trimmed].mean(axis=1)
    # The Bonferroni correction makes all the intervals hold at once.
    critical_t = student_t(1 - (1 - CONFIDENCE) / len(METRICS), num_starts - 1)

    estimates = []
    for metric, log_ratios in zip(METRICS, by_start.T, strict=True):
        mean = log_ratios.mean()
        margin = critical_t * log_ratios.std(ddof=1) / math.sqrt(num_starts)
        verdict = NO_DIFFERENCE
        if abs(mean) > max(margin, math.log1p(threshold)):
            verdict = FASTER if (mean > 0) == metric.higher_is_faster else SLOWER
        ratio, low, high = np.exp([mean, mean - margin, mean + margin]).tolist()
        estimates.append(Estimate(ratio, low, high, verdict, np.exp(log_ratios).tolist()))
    return estimates


def overall_verdict(verdicts: Collection[str]) -> str:
    """Returns the verdict on which all the metrics that show a difference agree, or MIXED."""
    differences = set(verdicts) - {NO_DIFFERENCE}
    if not differences:
        return NO_DIFFERENCE
    return differences.pop() if len(differences) == 1 else MIXED


@cache
def student_t(probability: float, degrees: int) -> float:
    """Returns the bound within which Student's |t| stays with this probability.

    SciPy is too large a dependency for one number.
    """
    # With t = sqrt(degrees) * tan(angle), the angle's density is a power of its cosine.
    edges = np.linspace(0, math.pi / 2, 4097)
    midpoints = (edges[:-1] + edges[1:]) / 2
    cumulative = np.cumsum(np.cos(midpoints) ** (degrees - 1))
    angle = np.interp(probability, cumulative / cumulative[-1], edges[1:])
    return math.sqrt(degrees) * math.tan(angle)
