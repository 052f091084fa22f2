"""Fits the standard settings and workloads to a model and a device, before any weight is loaded."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from turnout.bench.engine.workloads import Workload, standard_settings
from turnout.bench.images import image_tokens, why_no_images
from turnout.config.engine import EngineConfig
from turnout.engine.memory import MemoryPlan, plan_memory
from turnout.engine.setup import ModelSetup


def fit_settings(
    setup: ModelSetup, given: Mapping[str, Any], size: str, free: int
) -> dict[str, Any]:
    """The arguments of `LLM`: the user's, and then as many of the standard ones as the device has room for."""
    platform, model = setup.plan.platform, setup.model
    settings = standard_settings(vision=model.vision is not None)
    settings["max_model_len"] = min(settings["max_model_len"], model.max_length)
    if platform.kind == "cpu" or not platform.bfloat16:
        del settings["dtype"]
    if size == "small" or platform.kind == "cpu" or "gpu_memory_utilization" in given:
        del settings["kv_cache_memory_bytes"]
    if size == "small":
        del settings["max_num_seqs"]
    for name in (
        "kv_cache_memory_bytes",
        "max_num_seqs",
    ):  # which the engine then fits to the memory by itself
        if not _has_room(setup, settings | dict(given), free):
            settings.pop(name, None)
    return settings | dict(given)


def _has_room(setup: ModelSetup, settings: Mapping[str, Any], free: int) -> bool:
    try:
        return not plan_memory(
            replace(setup, config=EngineConfig.from_arguments(**settings)), free
        ).warnings
    except ValueError:
        return False


def obstacle(workload: Workload, limits: MemoryPlan) -> str | None:
    """Why an engine with these limits cannot run the workload, or would give a figure that means something else."""
    length, media = 0, limits.media.allowed
    for call in workload.calls:
        if call.image and (cause := why_no_images(media)):
            return cause
        beside = image_tokens(media, call.image) + 2 if call.image else 0
        length = max(length, beside + max(map(sum, zip(call.prompts, call.replies, strict=True))))
    if length > limits.cache_length:
        return (
            f"it needs a context of {length:,} tokens, and the engine has {limits.cache_length:,}"
        )
    batch = workload.step.sequences if workload.step else 1
    if batch > (most := min(limits.max_seqs, limits.layout.max_step_tokens)):
        return f"it decodes {batch} sequences in one step, and the engine takes {most}"
    if batch > 1 and batch * limits.layout.peak_blocks(length) >= limits.blocks:
        return f"the KV cache cannot hold {batch} sequences of {length:,} tokens at once"
    return None
