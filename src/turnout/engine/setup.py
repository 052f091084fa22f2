"""All that can be settled from a model's config alone: its dtype, its weights' shapes and its plan."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from turnout.checkpoint.files import ModelFiles
from turnout.config.allowed_media import AllowedMedia, allowed_media
from turnout.config.engine import EngineConfig
from turnout.config.model import ModelConfig
from turnout.config.vllm_switches import Switch, read_switches
from turnout.dispatch import advice
from turnout.dispatch.candidates import MaxBatch
from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Function
from turnout.dispatch.overrides import Overrides, read_overrides
from turnout.dispatch.pinned import pin
from turnout.dispatch.plan import Plan, make_plan
from turnout.dispatch.report import plan_as_json, value_as_json
from turnout.dispatch.trial.run import Progress, try_plan
from turnout.distributed.devices import detect_for, devices_found
from turnout.distributed.group import Group
from turnout.distributed.plan_sync import sync_plan
from turnout.distributed.rank_info import RankInfo
from turnout.engine.media_encoder import Towers
from turnout.engine.precision import Precision, choose_precision
from turnout.engine.sampler import sampling_ops, scored_at_once
from turnout.layers.builder import Builder
from turnout.layers.sharding import TPInfo, valid_tp_sizes
from turnout.models.audio import AudioTower
from turnout.models.decoder import Decoder
from turnout.models.hf_config import read_model_config
from turnout.models.vision import VisionTower
from turnout.multimodal.items import Tower
from turnout.ops.catalog import installed_catalog
from turnout.platforms.device import Device
from turnout.platforms.host import host_memory
from turnout.platforms.platform import Platform
from turnout.validation import listed


class Model(NamedTuple):
    """Everything that asks a Builder for an op or a weight."""

    decoder: Decoder
    sampling: dict[torch.dtype, Function]
    towers: Towers


@dataclass(frozen=True)
class ModelSetup:
    config: EngineConfig
    files: ModelFiles
    model: ModelConfig
    media: AllowedMedia
    requirements: Builder  # which has listed the model's needs, and holds no memory
    switches: list[Switch]
    overrides: Overrides
    plan: Plan

    @property
    def dtype(self) -> torch.dtype:
        return self.requirements.dtype

    @property
    def wants_graphs(self) -> bool:
        return self.plan.platform.graphs and not self.config.enforce_eager

    @property
    def padding(self) -> dict[Layout, int]:
        """The bytes that each of the plan's layouts adds to the weights."""
        added: Counter[Layout] = Counter()
        for op, spec, _ in self.requirements.repackable:
            if layout := self.plan.layout(op, spec):
                added[layout] += layout.extra_bytes(spec)
        return +added

    def without(self, layout: Layout, reason: str) -> "ModelSetup":
        """Planned again, with no kernel that reads this layout."""
        return replace(self, plan=self.plan.without(layout, reason))

    def untied(self) -> "ModelSetup":
        """Returns the setup with a head of its own. That takes more memory, and the same plan."""
        model = replace(self.model, tied_embeddings=False)
        requirements = replace(self.requirements, op_uses=[], params={}, repackable=[])
        build_model(requirements, model, self.media)
        return replace(self, model=model, requirements=requirements)

    def agreed(self, group: Group, device: Device) -> "ModelSetup":
        """With a plan whose kernels every rank can run, and has loaded."""
        with device.current():
            return replace(self, plan=sync_plan(self.plan, group, device))

    @property
    def kv_heads(self) -> int:
        """Of one rank."""
        return self.requirements.tp.heads(self.model)[1].width


def usual_batch(platform: Platform) -> MaxBatch:
    """What the limits are if the user sets none and memory allows."""
    if platform.kind == "cpu":
        return MaxBatch(tokens=1024, sequences=64)
    return MaxBatch(
        8192 if platform.memory > 39 << 30 else 2048, 256 if platform.memory > 20 << 30 else 128
    )


def build_model(builder: Builder, model: ModelConfig, media: AllowedMedia) -> Model:
    decoder, sampling = Decoder(builder, model), sampling_ops(builder, model.vocab_size)
    towers: dict[Tower, VisionTower | AudioTower] = {}
    if media.vision:
        towers["vision"] = VisionTower(builder, media.vision, model.hidden_size)
    if media.audio:
        towers["audio"] = AudioTower(builder, media.audio, model.hidden_size)
    return Model(decoder, sampling, towers)


def make_setup(
    config: EngineConfig, platform: Platform | None = None, place: RankInfo | None = None
) -> ModelSetup:
    """Its plan goes by the kernels' declarations, or by the plan file. `engine/proving.py` puts it to the trial.

    With no `place` it is the first rank's, whether or not there are devices for the others.
    """
    catalog, switches = installed_catalog(), read_switches(config.compilation_config)
    overrides = read_overrides(config.kernels, catalog, switches)
    own = place or RankInfo.first(config.tensor_parallel_size)
    platform = platform or detect_for(own, config.device, catalog.libraries)
    files = ModelFiles.find(config.model, config.revision)
    model, ranks = read_model_config(files), TPInfo(own.rank, own.world_size)
    if config.quantization and not model.experts:
        raise ValueError(
            f"quantization is {config.quantization}, but {config.model} is not stored that way"
        )
    media = allowed_media(config, model)

    def requirements(precision: Precision) -> Builder:
        builder = Builder(
            precision.dtype, config.block_size, tp=ranks, weight_dtype=precision.weight_dtype
        )
        build_model(builder, model, media)
        return builder

    builder = requirements(precision := choose_precision(config.dtype, platform, model))
    if (
        config.dtype == "auto"
        and precision == Precision(torch.float32)
        and builder.weight_bytes > platform.memory / 2
    ):
        builder = requirements(Precision(torch.float32, torch.bfloat16))
    if place and place.world_size > 1:
        _check_devices(config, model, place, platform)
    plan = make_plan(
        builder.op_uses, platform, catalog, overrides, _largest_batch(config, platform)
    )
    plan = pin(plan, Path(config.plan), own.world_size) if config.plan is not None else plan
    return ModelSetup(config, files, model, media, builder, switches, overrides, plan)


def _check_devices(
    config: EngineConfig, model: ModelConfig, place: RankInfo, platform: Platform
) -> None:
    if (found := devices_found(place, config.device, platform)) < place.local_world_size:
        sizes = listed((count for count in valid_tp_sizes(model) if count <= found), "or")
        raise ValueError(
            f"tensor_parallel_size puts {place.local_world_size} ranks on this machine, which has devices for {found}: "
            f"alone, it can run a size of {sizes}. For a slow test, device {platform.backend}:0 lets ranks share one"
        )


def _largest_batch(config: EngineConfig, platform: Platform) -> MaxBatch:
    """Never less than the usual one, so that lower limits share its verdicts."""
    usual = usual_batch(platform)
    sequences = max(config.max_num_seqs or 0, usual.sequences)
    return MaxBatch(
        max(config.max_num_batched_tokens or 0, usual.tokens),
        max(sequences, scored_at_once(sequences)),
    )


_READ_BYTES = 16 << 20
logger = logging.getLogger(__name__)


def run_trial(
    setup: ModelSetup,
    progress: Progress,
    files: Sequence[Path] = (),
    free: int | None = None,
    retry: bool = False,
) -> ModelSetup:
    """The setup with its plan decided by verdicts, unless the user wants no trial."""
    if not setup.config.trial:
        return setup
    done = threading.Event()
    reader = threading.Thread(target=_read_ahead, args=(files, done), daemon=True)

    def report(phase: str, share: float) -> None:
        if (
            reader.ident is None and setup.plan.platform.asynchronous
        ):  # it would disturb a CPU's times
            reader.start()
        progress(phase, share)

    try:
        return replace(setup, plan=try_plan(setup.plan, installed_catalog, report, free, retry))
    finally:
        done.set()


def advise(setup: ModelSetup) -> None:
    for message in filter(None, (advice.warning(setup.plan, setup.wants_graphs), setup.plan.hint)):
        logger.warning(message)


def _read_ahead(files: Sequence[Path], done: threading.Event) -> None:
    buffer, room = bytearray(_READ_BYTES), host_memory().available // 2
    with contextlib.suppress(OSError):  # loading reports it
        for path in files:
            with path.open("rb", buffering=0) as file:
                while room > 0 and not done.is_set() and (count := file.readinto(buffer)):
                    room -= count


def setup_as_json(setup: ModelSetup) -> dict[str, Any]:
    requirements, plan = setup.requirements, setup.plan
    model = {
        "name": setup.config.model,
        "architecture": setup.model.architecture,
        "dtype": value_as_json(requirements.dtype),
        "weight_dtype": value_as_json(requirements.weight_dtype or requirements.dtype),
        "weight_bytes": requirements.weight_bytes + sum(setup.padding.values()),
        "tensor_parallel_size": requirements.tp.size,
    }
    return {
        "model": model,
        **plan_as_json(plan),
        "switches": [
            {"name": each.name, "value": each.value, "effect": each.effect}
            for each in setup.switches
        ],
        "warning": advice.warning(plan, setup.wants_graphs),
        "hint": plan.hint,
    }
