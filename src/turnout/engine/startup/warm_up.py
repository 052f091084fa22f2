"""Warms up a GPU's engine, so that no user's request waits for a kernel to be loaded."""

import numpy as np

from turnout.config.sampling import SamplingParams
from turnout.engine.core import EngineCore
from turnout.engine.startup.memory import MemoryPlan
from turnout.multimodal.items import MediaItem, Placeholder
from turnout.prompts.prompt import Prompt

_WARM_UP_PROMPT_TOKENS = 2
_WARM_UP_OUTPUT_TOKENS = 2


def warm_up(core: EngineCore, memory: MemoryPlan) -> None:
    """Runs a tiny request with and without penalties, through every tower."""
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
