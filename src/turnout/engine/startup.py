"""The end of start-up, on rank 0: makes the engine core for a model runner, and warms it up."""

import numpy as np

from turnout.config.sampling import SamplingParams
from turnout.dispatch.trial.run import Progress
from turnout.distributed.tp_group import TPGroup
from turnout.engine.core import EngineCore
from turnout.engine.kv_cache.manager import KVCacheManager
from turnout.engine.memory import MemoryPlan
from turnout.engine.model_runner import ModelRunner
from turnout.engine.request_validator import RequestValidator
from turnout.engine.scheduler import Scheduler
from turnout.engine.tensor_parallel import DriverRunner
from turnout.engine.worker import Worker, timed_phase
from turnout.multimodal.items import MediaItem, Placeholder
from turnout.prompts.prompt import Prompt

_WARM_UP_PROMPT_TOKENS = 2
_WARM_UP_OUTPUT_TOKENS = 2


def start_engine_core(
    worker: Worker, runner: ModelRunner, validator: RequestValidator, progress: Progress
) -> EngineCore:
    """Returns an engine core that is ready for requests."""
    config = worker.setup.config
    memory = worker.memory
    group = worker.group
    is_gpu = runner.device.platform.asynchronous
    kv_cache = KVCacheManager(memory.kv_cache_spec, memory.num_blocks, config.enable_prefix_caching)
    core = EngineCore(
        validator,
        Scheduler(kv_cache, memory.max_num_seqs),
        DriverRunner(runner, group) if isinstance(group, TPGroup) else runner,
        overlap=is_gpu if config.async_scheduling is None else config.async_scheduling,
    )
    if is_gpu:
        with timed_phase("Warming up", progress):
            _warm_up(core, memory)
    group.ready()
    return core


def _warm_up(core: EngineCore, memory: MemoryPlan) -> None:
    """Takes each path once, so that no user's request waits for a compiler."""
    if memory.cache_length < _WARM_UP_PROMPT_TOKENS + _WARM_UP_OUTPUT_TOKENS:
        return
    prompt = _warm_up_prompt(memory)
    for penalty in (0, 1):
        params = SamplingParams(
            max_tokens=_WARM_UP_OUTPUT_TOKENS, seed=0, presence_penalty=penalty, logprobs=0
        )
        core.add_request("warm-up", prompt, params)
        while core.has_work:
            core.step()
    core.reset()


def _warm_up_prompt(memory: MemoryPlan) -> Prompt:
    """Returns a prompt with one token of media for each tower."""
    vision = memory.media.allowed.vision
    audio = memory.media.allowed.audio
    items = []
    if vision:
        pixels = np.zeros((1, vision.token_side, vision.token_side, 3), np.uint8)
        items.append(MediaItem.of("vision", pixels, tokens=1))
    if audio:
        spectrogram = np.zeros((4, audio.mel_bins), np.float32)
        items.append(MediaItem.of("audio", spectrogram, tokens=1))

    token_ids = [0] * _WARM_UP_PROMPT_TOKENS
    if not items:
        return Prompt(token_ids)
    placeholders = tuple(Placeholder(item, start, start + 1) for start, item in enumerate(items))
    positions = np.zeros((3, len(token_ids)), np.int32)
    return Prompt(token_ids, placeholders=placeholders, positions=positions)
