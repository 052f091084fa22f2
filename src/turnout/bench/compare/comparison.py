"""Runs an A/B comparison of two settings of the engine, and builds its report.

Each setting is a side, "a" or "b". Both sides' engines are started several times, and each start
runs several rounds of the same requests. Before that, `quality.py` runs both sides on a text.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from turnout import validation
from turnout.bench.compare.contender import Contender, run_trials, warnings_hidden
from turnout.bench.compare.differences import kernel_differences, output_differences, own_kernels
from turnout.bench.compare.intervals import CONFIDENCE, METRICS, estimate, overall_verdict
from turnout.bench.compare.quality import QualityComparison
from turnout.bench.compare.rounds import RoundResult, run_round
from turnout.bench.compare.sides import Side, make_setups
from turnout.bench.compare.text import QualityText
from turnout.bench.compare.workload import RoundWorkload
from turnout.dispatch.plan_file import platform_as_json
from turnout.engine.core import EngineCore
from turnout.engine.startup.model_setup import ModelSetup, setup_as_json
from turnout.progress import Progress

REPORT_VERSION = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ComparisonMethod:
    """How much is measured, and what counts as a difference."""

    starts: int  # of each setting
    rounds: int  # timed in each start
    threshold: float  # the smallest difference that counts, as a fraction

    def __post_init__(self) -> None:
        validation.integer("--starts", self.starts, 2)  # one has no spread to make an interval from
        validation.integer("--rounds", self.rounds, 1)
        validation.number("--threshold", self.threshold, 0, 1)


class Comparison:
    """One run of `turnout bench compare`."""

    def __init__(
        self,
        sides: Mapping[str, Side],
        method: ComparisonMethod,
        sizes: Mapping[str, Any],
        text: QualityText | None,
    ) -> None:
        """Checks all that can be checked without weights.

        `sizes` replace fields of the default workload. With no `text`, only speed is measured.
        """
        self.sides = sides
        self.method = method
        setups = make_setups(sides)
        self.workload = replace(RoundWorkload.default_for(setups["a"].plan.platform), **sizes)
        configs = {side: self.workload.engine_config(setup) for side, setup in setups.items()}
        self._quality = QualityComparison(setups, text) if text else None
        self._contenders = {side: Contender(config) for side, config in configs.items()}
        llm_engines = {side: contender.llm_engine for side, contender in self._contenders.items()}
        self._prompts_by_round = [
            self.workload.make_prompts(llm_engines, index) for index in range(method.rounds)
        ]

    def run(self, progress: Progress) -> dict[str, Any]:
        """Tries both sides' kernels, measures quality and speed, and returns the report."""
        try:
            interleaved = run_trials(self._contenders.values(), progress)
            if not interleaved:
                logger.warning(
                    "two engines do not fit in memory, so they run one after the other; "
                    "intervals may be wider"
                )
            with warnings_hidden():
                quality = self._quality.run(progress) if self._quality else None
            results = self._measure_speed(interleaved, progress)
        finally:
            for contender in self._contenders.values():
                contender.stop()
        return self._report(results, interleaved) | {"quality": quality}

    def start_engine(self, side: str) -> EngineCore:
        """Returns a fresh engine for one side."""
        return self._contenders[side].start()

    def _measure_speed(
        self, interleaved: bool, progress: Progress
    ) -> dict[str, list[list[RoundResult]]]:
        """Returns each side's results, by start and then by round."""
        results: dict[str, list[list[RoundResult]]] = {"a": [], "b": []}
        for start in range(self.method.starts):
            progress("Comparing", start / self.method.starts)
            # Whatever the first engine to start gains, both sides gain as often.
            order = ["b", "a"] if start % 2 else ["a", "b"]
            groups = [order] if interleaved else [[side] for side in order]
            for sides in groups:
                rounds = self._measure_start(sides)
                for side in sides:
                    self._contenders[side].stop()
                    results[side].append([round_results[side] for round_results in rounds])
        return results

    def _measure_start(self, sides: Sequence[str]) -> list[dict[str, RoundResult]]:
        """Starts an engine for each of these sides, and returns the results of the timed rounds."""
        engines = {side: self.start_engine(side) for side in sides}
        params = self.workload.sampling_params
        run_round(engines, self._prompts_by_round[-1], params)  # to warm up
        rounds = []
        for prompts in self._prompts_by_round:
            engines = dict(reversed(engines.items()))  # the sides go first in turn
            rounds.append(run_round(engines, prompts, params))
        return rounds

    def _report(
        self, results: Mapping[str, list[list[RoundResult]]], interleaved: bool
    ) -> dict[str, Any]:
        """Returns what `--json` prints. Users' programs read it, so keys are only ever added."""
        setup_a = self._contenders["a"].llm_engine.setup
        setup_b = self._contenders["b"].llm_engine.setup
        metrics = _compare_metrics(results["a"], results["b"], self.method.threshold)
        return {
            "version": REPORT_VERSION,
            "model": {
                "name": setup_a.config.model,
                "random_weights": setup_a.config.load_format == "dummy",
            },
            "platform": platform_as_json(setup_a.plan.platform),
            "a": _side_as_json(self.sides["a"], setup_a, other=setup_b),
            "b": _side_as_json(self.sides["b"], setup_b, other=setup_a),
            "workload": asdict(self.workload),
            "seed": setup_a.config.seed,
            "method": {**asdict(self.method), "confidence": CONFIDENCE, "interleaved": interleaved},
            "kernels": kernel_differences(setup_a.plan, setup_b.plan),
            "metrics": metrics,
            "verdict": overall_verdict([metric["verdict"] for metric in metrics.values()]),
            "outputs": output_differences(_replies(results["a"]), _replies(results["b"])),
        }


def _side_as_json(side: Side, setup: ModelSetup, other: ModelSetup) -> dict[str, Any]:
    return {
        "kernels": side.config.kernels or "default",
        "plan_key": setup.plan.key,
        "label": side.label,
        "settings": dict(side.settings),
        "model": setup_as_json(setup)["model"],
        "random_weights": setup.config.load_format == "dummy",
        "platform": platform_as_json(setup.plan.platform),
        "own_kernels": own_kernels(setup.plan, other.plan),
    }


def _compare_metrics(
    starts_a: list[list[RoundResult]], starts_b: list[list[RoundResult]], threshold: float
) -> dict[str, dict[str, Any]]:
    """Returns the report's entry for each metric."""
    a = np.array([[result.figures for result in rounds] for rounds in starts_a])
    b = np.array([[result.figures for result in rounds] for rounds in starts_b])
    estimates = estimate(a, b, threshold)
    return {
        metric.name: {
            "unit": metric.unit,
            "a": float(np.median(a[..., index])),
            "b": float(np.median(b[..., index])),
            **estimates[index]._asdict(),
            "samples": {"a": a[..., index].tolist(), "b": b[..., index].tolist()},
        }
        for index, metric in enumerate(METRICS)
    }


def _replies(starts: list[list[RoundResult]]) -> list[list[list[int]]]:
    """Returns, for each start, the replies of all its rounds."""
    return [[reply for result in rounds for reply in result.replies] for rounds in starts]
