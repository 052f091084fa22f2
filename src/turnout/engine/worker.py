"""One rank's part of an engine, from the settings to a runner. Every rank takes these steps, in this order."""

import logging
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

import torch

from turnout.config.engine import EngineConfig
from turnout.dispatch.hashing import digest, source_hash
from turnout.dispatch.trial.run import Progress
from turnout.distributed.devices import open_for
from turnout.distributed.group import Group
from turnout.distributed.plan_sync import require_same
from turnout.distributed.rank_info import RankInfo
from turnout.distributed.tp_group import TPGroup
from turnout.engine.loading import find_weights, untie_if_trained
from turnout.engine.memory import plan_memory
from turnout.engine.model_runner import ModelRunner
from turnout.engine.setup import advise, make_setup, run_trial
from turnout.engine.startup import start_runner
from turnout.models.loader import sample_checkpoint

# Paths may differ between machines, only the first rank samples, and the plan is compared by its choices.
_OWN_SETTINGS = (
    "model",
    "device",
    "allowed_local_media_path",
    "seed",
    "plan",
    "compilation_config",
)
logger = logging.getLogger(__name__)


class Worker:
    """`on_unheard` gets the reason if the ranks end while no call is there to raise it."""

    def __init__(
        self, config: EngineConfig, place: RankInfo, on_unheard: Callable[[str], None]
    ) -> None:
        # A mistake is found before others are started. If they run already, they must be there to hear of it.
        early = make_setup(config, place=place) if place.starts_others else None
        self.group = TPGroup(config, place, on_unheard) if place.world_size > 1 else Group()
        with self.group.working():
            self.setup = early or make_setup(config, place=place)
            self.device = open_for(place, self.setup.plan.platform)
            if place.world_size > 1:
                self._check_alike()
            self._share_memory()
            self.memory = plan_memory(self.setup, self._free)

    def start(self, progress: Progress) -> ModelRunner:
        def report(phase: str, done: float) -> None:
            self.group.report_progress()
            progress(phase, done)

        with self.group.working():
            with (
                self.group.one_rank_at_a_time()
            ):  # a machine's later ranks then find the files and the verdicts
                files = find_weights(
                    self.setup
                )  # before any progress is reported: a download draws its own bar
                self.setup = untie_if_trained(self.setup, files)
                self.memory = plan_memory(self.setup, self._free)  # an untied head takes memory
                read_ahead = (
                    files if self.group.rank_info.world_size == 1 else []
                )  # which would read every rank's share
                self.setup = run_trial(self.setup, report, read_ahead, self._free)
            if self.group.rank_info.launched:
                sample = sample_checkpoint(
                    files, self.setup.requirements.params, self.setup.model.family
                )
                require_same(self.group, {"the hash of a sample of the weights": sample})
            self._settle()
            logger.info("memory: %s", self.memory.summary)
            for message in self.memory.warnings:
                logger.warning(message)
            try:
                return self.load(files, report)
            finally:  # last, because the weights can change the plan; and it may explain a failure
                advise(self.setup)

    def load(self, files: list[Path], progress: Progress) -> ModelRunner:
        """With weights, a KV cache and graphs of its own."""
        self.setup, runner = start_runner(
            self.setup, files, self.device, self.memory, self.group, progress
        )
        return runner

    def _check_alike(self) -> None:
        config, requirements = self.setup.config, self.setup.requirements
        settings = {
            each.name: getattr(config, each.name)
            for each in fields(config)
            if each.name not in _OWN_SETTINGS
        }
        found = {
            "the hash of Turnout's source": source_hash(Path(__file__).parents[1]),
            "PyTorch's version": torch.__version__.partition("+")[0],
            "the kind of device": self.setup.plan.platform.kind,
            "the precision": (requirements.dtype, requirements.weight_dtype),
            "the hash of the model's config": digest(
                self.setup.model, [need.spec for need in requirements.op_uses]
            ),
        }
        require_same(self.group, settings | found)

    def _share_memory(self) -> None:
        """All go by the rank that has the least, so that their limits are the same."""
        plan = self.setup.plan
        with self.device.current():
            sharers = self.group.connect(self.device)
            parts = (
                1 if plan.platform.kind == "cpu" else sharers
            )  # a CPU's memory is divided already
            own = self.device.free_memory() // sharers, plan.platform.memory // parts
        self._free, memory = map(min, zip(*self.group.all_gather_object(own), strict=True))
        self.setup = replace(
            self.setup, plan=replace(plan, platform=replace(plan.platform, memory=memory))
        )

    def _settle(self) -> None:
        """The plan, and then the limits: only the trial can tell whether a layout that pads the weights will win."""
        while True:
            self.setup = self.setup.agreed(self.group, self.device)
            if not (padding := self.setup.padding):
                return
            try:
                self.memory = plan_memory(self.setup, self._free, sum(padding.values()))
                return
            except ValueError:
                layout = max(padding, key=padding.__getitem__)
                reason = f"pads the weights by {padding[layout] / 2**30:.2f} GiB, for which there is no room"
                self.setup = self.setup.without(layout, reason)
                logger.warning("using a slower kernel: the %s layout %s", layout.name, reason)
