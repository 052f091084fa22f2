"""The experiment: which engine starts when and goes first, and the report of what they did."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from turnout import validation
from turnout.bench.compare.contender import Contender
from turnout.bench.compare.differences import kernel_differences, output_differences
from turnout.bench.compare.intervals import CONFIDENCE, METRICS, estimate, overall
from turnout.bench.compare.rounds import Result, run_round
from turnout.bench.compare.workload import Workload
from turnout.config.engine import EngineConfig
from turnout.dispatch.report import platform_as_json
from turnout.dispatch.trial.run import Progress
from turnout.engine.core import EngineCore
from turnout.engine.setup import make_setup

REPORT_VERSION = 1
DEFAULT_PLAN = "default"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Method:
    starts: int  # of each setting
    rounds: int  # timed in each start
    threshold: float  # the smallest difference that counts, as a share

    def __post_init__(self) -> None:
        validation.integer("--starts", self.starts, 2)  # one has no spread to make an interval from
        validation.integer("--rounds", self.rounds, 1)
        validation.number("--threshold", self.threshold, 0, 1)


class Comparison:
    """Making one checks all that can be checked without weights. `sizes` are the workload's, where not the usual."""

    def __init__(
        self, config: EngineConfig, a: str, b: str, method: Method, sizes: Mapping[str, Any]
    ) -> None:
        if config.tensor_parallel_size > 1:
            raise ValueError(
                "bench compare runs on one rank; to compare split models, serve each and use bench serve"
            )
        self.settings, self.method = {"a": a, "b": b}, method
        blueprints = {
            side: make_setup(replace(config, kernels="" if setting == DEFAULT_PLAN else setting))
            for side, setting in self.settings.items()
        }
        self.workload = replace(Workload.usual(blueprints["a"].plan.platform), **sizes)
        self._contenders = {
            side: Contender(self.workload.engine_config(each)) for side, each in blueprints.items()
        }
        llm_engine = self._contenders["a"].llm_engine
        self._prompts = [
            self.workload.prompts(llm_engine, number) for number in range(method.rounds)
        ]

    def run(self, progress: Progress) -> dict[str, Any]:
        room = [contender.prove(progress) for contender in self._contenders.values()]
        if not (together := all(room)):
            logger.warning(
                "two engines do not fit in memory, so they run one after the other; intervals may be wider"
            )
        results: dict[str, list[list[Result]]] = {"a": [], "b": []}
        for start in range(self.method.starts):
            progress("Comparing", start / self.method.starts)
            order = (
                ["b", "a"] if start % 2 else ["a", "b"]
            )  # whatever the first to start gains, both gain as often
            for sides in [order] if together else [[side] for side in order]:
                rounds = self._measure(sides)
                self._release()
                for side in sides:
                    results[side].append([each[side] for each in rounds])
        return self._report(results, together)

    def start_engine(self, side: str) -> EngineCore:
        return self._contenders[side].start()

    def _measure(self, sides: Sequence[str]) -> list[dict[str, Result]]:
        engines, params = {side: self.start_engine(side) for side in sides}, self.workload.params
        rounds = []
        for prompts in [self._prompts[-1], *self._prompts]:
            rounds.append(run_round(engines, prompts, params))
            engines = dict(reversed(engines.items()))
        return rounds[1:]  # the first warms up

    def _release(self) -> None:
        gc.collect()
        device = self._contenders["a"].llm_engine.worker.device
        with device.current():
            device.release_memory()

    def _report(self, results: Mapping[str, list[list[Result]]], together: bool) -> dict[str, Any]:
        """Users' programs read this, so keys are only ever added."""
        setup, rival = (each.llm_engine.setup for each in self._contenders.values())
        a, b = (
            np.array([[each.figures for each in start] for start in results[side]]) for side in "ab"
        )
        replies = (
            [[reply for each in start for reply in each.replies] for start in results[side]]
            for side in "ab"
        )
        estimates = estimate(a, b, self.method.threshold)
        metrics = {
            metric.name: {
                "unit": metric.unit,
                "a": float(np.median(a[..., index])),
                "b": float(np.median(b[..., index])),
                **estimates[index]._asdict(),
                "samples": {"a": a[..., index].tolist(), "b": b[..., index].tolist()},
            }
            for index, metric in enumerate(METRICS)
        }
        return {
            "version": REPORT_VERSION,
            "model": {
                "name": setup.config.model,
                "random_weights": setup.config.load_format == "dummy",
            },
            "platform": platform_as_json(setup.plan.platform),
            "a": {"kernels": self.settings["a"], "plan_key": setup.plan.key},
            "b": {"kernels": self.settings["b"], "plan_key": rival.plan.key},
            "workload": asdict(self.workload),
            "seed": setup.config.seed,
            "method": {**asdict(self.method), "confidence": CONFIDENCE, "interleaved": together},
            "kernels": kernel_differences(setup.plan, rival.plan),
            "metrics": metrics,
            "verdict": overall([each.verdict for each in estimates]),
            "outputs": output_differences(*replies),
        }
