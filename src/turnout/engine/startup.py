"""From a setup to an engine that is ready: weights, KV cache, graphs and compiled kernels."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from turnout.config.sampling import SamplingParams
from turnout.dispatch.trial.run import Progress
from turnout.distributed.group import Group
from turnout.distributed.tp_group import TPGroup
from turnout.engine.admission import Admission
from turnout.engine.core import EngineCore
from turnout.engine.graphs import Dimensions, decode_sizes, mixed_sizes
from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.loading import load_model
from turnout.engine.media_encoder import MediaEncoder
from turnout.engine.memory import MemoryPlan
from turnout.engine.model_runner import ModelRunner
from turnout.engine.sampler import Sampler
from turnout.engine.scheduler import Scheduler
from turnout.engine.setup import ModelSetup
from turnout.engine.tensor_parallel import DriverRunner
from turnout.layers.batch import KVCache
from turnout.multimodal.items import MediaItem, Placeholder
from turnout.ops.attention.op import ATTENTION
from turnout.platforms.device import Device
from turnout.platforms.threads import usable_threads, using_threads
from turnout.prompts.prompt import Prompt

logger = logging.getLogger(__name__)


@torch.inference_mode()
def start_runner(
    setup: ModelSetup,
    files: list[Path],
    device: Device,
    limits: MemoryPlan,
    group: Group,
    progress: Progress,
) -> tuple[ModelSetup, ModelRunner]:
    """The setup returned has the plan that runs, which the weights may have changed."""
    model, media = setup.model, limits.media
    with device.current(), using_threads(usable_threads()):  # a GPU's weights pass through the host
        with _phase("Compiling kernels", progress):  # first, while there is memory for samples
            setup.plan.compile(device)
        with _phase("Loading weights", progress) as report:
            setup, parts = load_model(setup, files, device, group, report)
        features = media.pass_tokens, media.kept_tokens, model.hidden_size, setup.dtype
        runner = ModelRunner(
            device,
            parts.decoder,
            _allocate_cache(setup, device, limits),
            MediaEncoder(parts.towers, device, *features) if parts.towers else None,
            Sampler(
                parts.decoder.lm_head, parts.sampling, device, limits.max_seqs, model.vocab_size
            ),
        )
        if setup.wants_graphs and not setup.plan.uncapturable and group.capturable:
            group.register_graphs(runner)
            with _phase("Capturing graphs", progress) as report:
                _capture(runner, setup, limits, report)
    return setup, runner


@torch.inference_mode()
def start_engine(
    setup: ModelSetup,
    runner: ModelRunner,
    limits: MemoryPlan,
    group: Group,
    admission: Admission,
    progress: Progress,
) -> EngineCore:
    """On the first rank."""
    config, platform = setup.config, runner.device.platform

    def new_scheduler() -> Scheduler:
        return Scheduler(
            KVCacheManager(limits.layout, limits.blocks, config.enable_prefix_caching),
            limits.max_seqs,
        )

    overlap = platform.asynchronous if config.async_scheduling is None else config.async_scheduling
    steps = DriverRunner(runner, group) if isinstance(group, TPGroup) else runner
    engine = EngineCore(admission, new_scheduler, steps, _axes(setup), overlap)
    if platform.asynchronous:
        with _phase("Warming up", progress):
            _warm_up(engine, limits)
    group.ready()
    return engine


def _capture(
    runner: ModelRunner, setup: ModelSetup, limits: MemoryPlan, report: Callable[[float], None]
) -> None:
    layout, plan = limits.layout, setup.plan
    barred = [
        each.tokens
        for each in plan.choices
        if each.kernel.op is ATTENTION and not each.kernel.capturable
    ]
    mixed = [
        size
        for size in mixed_sizes(layout.max_step_tokens, plan.platform)
        if all(size not in b for b in barred)
    ]
    dimensions = Dimensions(
        _axes(setup), len(layout.windows), layout.blocks(limits.cache_length), limits.max_seqs
    )
    runner.capture(decode_sizes(limits.max_seqs, plan.platform), mixed, dimensions, report)


def _axes(setup: ModelSetup) -> int:
    return len(setup.model.rope.sections) or 1


def _allocate_cache(setup: ModelSetup, device: Device, limits: MemoryPlan) -> list[KVCache]:
    """Left uninitialised: attention reads only what was written, and a CPU then commits only the pages in use."""
    model, layout = setup.model, limits.layout
    shape = (2, limits.blocks, setup.kv_heads, layout.block_size, model.head_dim)
    allocate = partial(torch.empty, dtype=setup.dtype, device=device.torch)
    memory: torch.Tensor | list[torch.Tensor]
    if device.platform.kind == "xpu":  # Arc A-series cards refuse an allocation of over 4 GiB
        memory = [allocate(shape) for _ in range(layout.group_size)]
    else:
        memory = allocate((layout.group_size, *shape))
    return [KVCache(group, memory[place][0], memory[place][1]) for group, place in layout.places]


def _warm_up(engine: EngineCore, limits: MemoryPlan) -> None:
    """Take each path once, so that no user's request waits for a compiler."""
    if limits.cache_length < 4:
        return
    pieces = []
    if vision := limits.media.allowed.vision:
        pieces.append(
            MediaItem.of(
                "vision", np.zeros((1, vision.token_side, vision.token_side, 3), np.uint8), 1
            )
        )
    if audio := limits.media.allowed.audio:
        pieces.append(MediaItem.of("audio", np.zeros((4, audio.mel_bins), np.float32), 1))
    spans = tuple(Placeholder(piece, start, start + 1) for start, piece in enumerate(pieces))
    prompt = Prompt([0, 0], None, spans, np.zeros((3, 2), np.int32) if spans else None)
    for penalty in (0, 1):
        engine.add_request(
            "warm-up",
            prompt,
            SamplingParams(max_tokens=2, seed=0, presence_penalty=penalty, logprobs=0),
        )
        while engine.has_work:
            engine.step()
    engine.reset()


@contextmanager
def _phase(name: str, progress: Progress) -> Iterator[Callable[[float], None]]:
    start = time.perf_counter()
    progress(name, 0.0)
    yield partial(progress, name)
    progress(name, 1.0)
    logger.info("%s took %.1f s", name.lower(), time.perf_counter() - start)
