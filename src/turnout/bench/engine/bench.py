"""Fits the standard workloads to a model and a device, runs them on Turnout, and reports."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from turnout.bench.engine.floors import DecoderCosts
from turnout.bench.engine.runner import STANDARD_TOKENS, WorkloadRunner, prompt_tokens
from turnout.bench.engine.workloads import (
    Workload,
    default_names,
    make_workloads,
    standard_settings,
)
from turnout.bench.images import image_tokens, why_no_images
from turnout.config.engine import EngineConfig
from turnout.config.sampling import SamplingParams
from turnout.dispatch.disturbance import Monitor
from turnout.dispatch.plan_file import platform_as_json, value_as_json
from turnout.dispatch.timing import Ceilings, measure_ceilings, summarise
from turnout.distributed.devices import open_rank_device
from turnout.distributed.rank_info import find_rank_info
from turnout.engine.startup.memory import MemoryPlan, plan_memory
from turnout.engine.startup.model_setup import ModelSetup, make_setup
from turnout.llm import LLM
from turnout.progress import Progress

REPORT_VERSION = 1
_LONG_RUN_SECONDS = 120  # a run that will take longer is announced first

logger = logging.getLogger(__name__)


class EngineBench:
    """One run of `turnout bench engine`.

    The constructor checks all that can be checked without weights. Then call `measure_ceilings`,
    `start_engine`, `run` and `report`, in that order.
    """

    ceilings: Ceilings
    _ceilings_disturbed: bool
    llm: LLM

    def __init__(
        self, user_settings: Mapping[str, Any], names: Collection[str], size: str | None
    ) -> None:
        """Plans the workloads in `names`. `user_settings` are arguments of `LLM`."""
        config = EngineConfig.from_arguments(**user_settings)
        rank_info = find_rank_info(config.tensor_parallel_size)
        setup = make_setup(config, None, rank_info)
        platform = setup.plan.platform
        self._device = open_rank_device(rank_info, platform)
        with self._device.current():
            free_bytes = self._device.free_memory()

        self.size = size or ("small" if platform.kind == "cpu" else "standard")
        self._user_chose_workloads = bool(names)
        names = names or default_names(vision=_is_vision_model(setup))
        self._workloads = {
            name: workload for name, workload in make_workloads(self.size).items() if name in names
        }

        workloads = self._workloads.values()
        self.settings = fit_settings(setup, user_settings, self.size, free_bytes, workloads)
        self._setup = make_setup(EngineConfig.from_arguments(**self.settings), platform, rank_info)
        self._costs = DecoderCosts(self._setup)
        self._skip_reasons = self._find_skip_reasons(plan_memory(self._setup, free_bytes))

    def measure_ceilings(self) -> None:
        """Measures the device's bandwidth and FLOP/s, which needs the device to be empty."""
        with self._device.current():
            measure = partial(measure_ceilings, self._device, self._setup.dtype)
            self.ceilings, disturbance = Monitor(self._device).watch(measure)
        self._ceilings_disturbed = disturbance.spoils_timing
        self._warn_if_long()

    def start_engine(self) -> None:
        """Loads the model, and checks the workloads again, since the trial may change limits."""
        self.llm = LLM(**self.settings)
        self._setup = self.llm._engine.setup
        self._costs = DecoderCosts(self._setup)  # a checkpoint's tensors may differ from its config
        self._skip_reasons = self._find_skip_reasons(self.llm._engine.memory)

    def run(self, progress: Progress) -> Iterator[dict[str, Any]]:
        """Runs the workloads, and yields the result of each as it ends."""
        runner = WorkloadRunner(self.llm, SamplingParams, self._setup.model_config)
        for number, (name, workload) in enumerate(self._workloads.items(), 1):
            samples = []
            if name not in self._skip_reasons:
                phase = f"{workload.title} ({number} of {len(self._workloads)})"
                samples = runner.run(workload, partial(progress, phase))
            yield self._result(name, workload, samples)

    def report(self, start_seconds: float, results: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns what `--json` prints. Users' programs read it, so keys are only ever added."""
        config = self._setup.config
        plan = self._setup.plan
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

    def _find_skip_reasons(self, memory: MemoryPlan) -> dict[str, str]:
        """Returns why each workload that cannot run is skipped, by its name.

        It is an error if the user has chosen such a workload, or if no other is left.
        """
        reasons = {}
        for name, workload in self._workloads.items():
            reason = why_cannot_run(workload, memory)
            if workload.needs_prefix_caching and not self._setup.config.enable_prefix_caching:
                raise ValueError(f"the workload {name} cannot run without prefix caching")
            if reason:
                reasons[name] = reason
        if reasons and (self._user_chose_workloads or len(reasons) == len(self._workloads)):
            name, reason = next(iter(reasons.items()))
            if self.size != "small" and not why_cannot_run(make_workloads("small")[name], memory):
                reason += "; --size small fits"
            raise ValueError(f"the workload {name} cannot run: {reason}")
        return reasons

    def _warn_if_long(self) -> None:
        seconds = 0.0
        for name, workload in self._workloads.items():
            if name not in self._skip_reasons:
                for call in workload.calls:
                    seconds += self._costs.min_seconds(call, self.ceilings)
        if seconds > _LONG_RUN_SECONDS:
            flags = "--workload" if self.size == "small" else "--size small or --workload"
            message = "these workloads take this device %d minutes at the least; %s chooses less"
            logger.warning(message, seconds // 60, flags)

    def _result(self, name: str, workload: Workload, samples: list[float]) -> dict[str, Any]:
        return {
            "workload": name,
            "title": workload.title,
            "unit": workload.unit,
            "median": median(samples) if samples else None,
            "spread": abs(summarise(samples).spread) if len(samples) > 1 else None,
            "samples": samples,
            "floor": self._costs.floor_ms(workload.step, self.ceilings) if workload.step else None,
            "note": self._skip_reasons.get(name),
        }

    def _departures(self) -> Iterator[str]:
        """Yields all that keeps the figures from being compared with those of a standard run."""
        model = self._setup.model_config
        memory = self.llm._engine.memory
        if self._ceilings_disturbed:
            yield (
                "other work disturbed the measurement of the device's limits, "
                "so the floors are too high"
            )
        if self._setup.plan.disturbed:
            yield "other work disturbed the timing of kernels, so priority chose some of them"
        if self.size != "standard":
            yield f"the workloads are {self.size}"

        standard = standard_settings(vision=_is_vision_model(self._setup))
        if all(workload.needs_prefix_caching for workload in self._workloads.values()):
            standard["enable_prefix_caching"] = True
        actual = dict(self.settings)
        actual["dtype"] = value_as_json(self._setup.dtype)
        actual["max_num_seqs"] = memory.max_num_seqs
        for name, standard_value in standard.items():
            if actual.get(name) is None:
                yield f"{name} is left to the engine ({memory.summary})"
            elif actual[name] != standard_value:
                yield f"{name} is {actual[name]}, not {standard_value}"
        neutral_names = {"model", "revision", "download_dir", "device"}
        other_names = self.settings.keys() - standard.keys() - neutral_names
        for name in sorted(other_names):
            yield f"{name} is {self.settings[name]}"

        token_ids = prompt_tokens(model)
        if token_ids != list(STANDARD_TOKENS):
            yield f"prompts are drawn from token ids {token_ids[0]:,} to {token_ids[-1]:,}"


def fit_settings(
    setup: ModelSetup,
    user_settings: Mapping[str, Any],
    size: str,
    free_bytes: int,
    workloads: Iterable[Workload] = (),
) -> dict[str, Any]:
    """Returns the arguments of `LLM`: the user's, and the standard ones that suit the device."""
    platform = setup.plan.platform
    settings = standard_settings(_is_vision_model(setup), workloads)
    settings["max_model_len"] = min(settings["max_model_len"], setup.model_config.max_length)
    if platform.kind == "cpu" or not platform.bfloat16:
        del settings["dtype"]
    if size == "small" or platform.kind == "cpu" or "gpu_memory_utilization" in user_settings:
        del settings["kv_cache_memory_bytes"]
    if size == "small":
        del settings["max_num_seqs"]
    # Without one of these settings, the engine fits it to the memory by itself.
    for name in ("kv_cache_memory_bytes", "max_num_seqs"):
        if not _fits_in_memory(setup, {**settings, **user_settings}, free_bytes):
            settings.pop(name, None)
    return {**settings, **user_settings}


def _is_vision_model(setup: ModelSetup) -> bool:
    """Returns whether the model has a vision model's workloads and settings, or a text model's."""
    return setup.model_config.vision is not None and not setup.config.language_model_only


def _fits_in_memory(setup: ModelSetup, settings: Mapping[str, Any], free_bytes: int) -> bool:
    try:
        config = EngineConfig.from_arguments(**settings)
        memory = plan_memory(replace(setup, config=config), free_bytes)
    except ValueError:
        return False
    return not memory.warnings


def why_cannot_run(workload: Workload, memory: MemoryPlan) -> str | None:
    """Returns why an engine with these limits cannot run the workload, or None if it can.

    A decode batch that had to be split would run, but its figure would mean something else.
    """
    media = memory.media.allowed
    seq_len = 0
    for call in workload.calls:
        num_image_tokens = 0
        if call.image_size:
            reason = why_no_images(media)
            if reason:
                return reason
            num_image_tokens = image_tokens(media, call.image_size) + 2  # with its marks
        for input_len, output_len in zip(call.input_lens, call.output_lens, strict=True):
            seq_len = max(seq_len, num_image_tokens + input_len + output_len)
    if seq_len > memory.cache_length:
        return (
            f"it needs a context of {seq_len:,} tokens, and the engine has {memory.cache_length:,}"
        )

    batch_size = workload.step.num_seqs if workload.step else 1
    max_batch_size = min(memory.max_num_seqs, memory.kv_cache_spec.max_num_batched_tokens)
    if batch_size > max_batch_size:
        return (
            f"it decodes {batch_size} sequences in one step, and the engine takes {max_batch_size}"
        )
    if (
        batch_size > 1
        and batch_size * memory.kv_cache_spec.peak_blocks(seq_len) >= memory.num_blocks
    ):
        return f"the KV cache cannot hold {batch_size} sequences of {seq_len:,} tokens at once"
    return None
