"""One run of the workloads on Turnout, and its report."""

import logging
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any

from turnout.bench.engine.caller import STANDARD_TOKENS, Caller, prompt_tokens
from turnout.bench.engine.fitting import fit_settings, obstacle
from turnout.bench.engine.floors import DecoderCosts
from turnout.bench.engine.workloads import Workload, standard_settings, usual_names, workloads
from turnout.config.engine import EngineConfig
from turnout.config.sampling import SamplingParams
from turnout.dispatch.disturbance import Monitor
from turnout.dispatch.report import platform_as_json, value_as_json
from turnout.dispatch.timing import Ceilings, measure_ceilings, summarise
from turnout.dispatch.trial.run import Progress
from turnout.distributed.devices import open_for
from turnout.distributed.rank_info import find_rank_info
from turnout.engine.memory import MemoryPlan, plan_memory
from turnout.engine.setup import make_setup
from turnout.llm import LLM

REPORT_VERSION = 1
_PATIENCE = 120  # seconds of work that start without a warning
logger = logging.getLogger(__name__)


class EngineBench:
    """Making one checks all that can be checked without weights. `given` are the user's arguments of `LLM`."""

    ceilings: Ceilings
    _ceilings_disturbed: bool
    llm: LLM

    def __init__(self, given: Mapping[str, Any], names: Collection[str], size: str | None) -> None:
        config = EngineConfig.from_arguments(**given)
        place = find_rank_info(config.tensor_parallel_size)
        setup = make_setup(config, place=place)
        platform = setup.plan.platform
        self._device = open_for(place, platform)
        with self._device.current():
            free = self._device.free_memory()
        self.size = size or ("small" if platform.kind == "cpu" else "standard")
        self.settings = fit_settings(setup, given, self.size, free)
        self._setup = make_setup(EngineConfig.from_arguments(**self.settings), platform, place)
        self._costs, self._asked = DecoderCosts(self._setup), bool(names)
        wanted = names or usual_names(vision=setup.model.vision is not None)
        self._workloads = {
            name: each for name, each in workloads(self.size).items() if name in wanted
        }
        self._obstacles: dict[str, str] = {}
        self._leave_out(plan_memory(self._setup, free))

    def measure_ceilings(self) -> None:
        """While the device is empty."""
        with self._device.current():
            measure = partial(measure_ceilings, self._device, self._setup.dtype)
            self.ceilings, disturbance = Monitor(self._device).watch(measure)
        self._ceilings_disturbed = disturbance.spoils_timing
        calls = [
            call
            for name, each in self._workloads.items()
            if name not in self._obstacles
            for call in each.calls
        ]
        if (
            seconds := sum(self._costs.least_seconds(call, self.ceilings) for call in calls)
        ) > _PATIENCE:
            less = (
                "--workload chooses"
                if self.size == "small"
                else "--size small or --workload chooses"
            )
            logger.warning(
                "these workloads take this device %d minutes at the least; %s less",
                seconds // 60,
                less,
            )

    def start(self) -> None:
        self.llm = LLM(**self.settings)
        self._setup = self.llm._engine.setup
        self._leave_out(self.llm._engine.memory)  # the trial can change them

    def results(self, progress: Progress) -> Iterator[dict[str, Any]]:
        caller = Caller(self.llm, SamplingParams, self._setup.model)
        for number, (name, workload) in enumerate(self._workloads.items(), 1):
            report = partial(progress, f"{workload.title} ({number} of {len(self._workloads)})")
            yield self._result(
                name, workload, [] if name in self._obstacles else caller.samples(workload, report)
            )

    def report(self, start_seconds: float, results: list[dict[str, Any]]) -> dict[str, Any]:
        """Users' programs read this, so keys are only ever added."""
        config, plan = self._setup.config, self._setup.plan
        return {
            "version": REPORT_VERSION,
            "model": {"name": config.model, "random_weights": config.load_format == "dummy"},
            "platform": platform_as_json(plan.platform),
            "plan_key": plan.key,
            "settings": {name: value for name, value in self.settings.items() if name != "model"},
            "size": self.size,
            "departures": list(self._departures()),
            "ceilings": self.ceilings._asdict(),
            "start_s": start_seconds,
            "results": results,
        }

    def _leave_out(self, limits: MemoryPlan) -> None:
        """Those that cannot run. It is an error if the user has named one, or if none is left."""
        self._obstacles = {
            name: why for name, each in self._workloads.items() if (why := obstacle(each, limits))
        }
        if self._obstacles and (self._asked or len(self._obstacles) == len(self._workloads)):
            name, why = next(iter(self._obstacles.items()))
            fits = self.size != "small" and not obstacle(workloads("small")[name], limits)
            raise ValueError(
                f"the workload {name} cannot run: {why}{'; --size small fits' if fits else ''}"
            )

    def _result(self, name: str, workload: Workload, samples: list[float]) -> dict[str, Any]:
        return {
            "workload": name,
            "title": workload.title,
            "unit": workload.unit,
            "median": median(samples) if samples else None,
            "spread": abs(summarise(samples).spread) if samples[1:] else None,
            "samples": samples,
            "floor": workload.step and self._costs.floor_ms(workload.step, self.ceilings),
            "note": self._obstacles.get(name),
        }

    def _departures(self) -> Iterator[str]:
        """All that keeps the figures from being compared with those of a standard run."""
        model, limits = self._setup.model, self.llm._engine.memory
        if self._ceilings_disturbed:
            yield "other work disturbed the measurement of the device's limits, so the floors are too high"
        if self._setup.plan.disturbed:
            yield "other work disturbed the timing of kernels, so priority chose some of them"
        if self.size != "standard":
            yield f"the workloads are {self.size}"
        standard = standard_settings(vision=model.vision is not None)
        fitted = dict(dtype=value_as_json(self._setup.dtype), max_num_seqs=limits.max_seqs)
        for name, usual in standard.items():
            if (value := (self.settings | fitted).get(name)) is None:
                yield f"{name} is left to the engine ({limits.summary})"
            elif value != usual:
                yield f"{name} is {value}, not {usual}"
        for name in sorted(
            self.settings.keys() - standard.keys() - {"model", "revision", "device"}
        ):
            yield f"{name} is {self.settings[name]}"
        if (tokens := prompt_tokens(model)) != list(STANDARD_TOKENS):
            yield f"prompts are drawn from token ids {tokens[0]:,} to {tokens[-1]:,}"
