"""Shares out the device's memory, and shrinks the limits that the user left open until they fit.

Working memory is worked out from the model's sizes rather than measured, so a model that cannot fit is refused
before its weights are downloaded.
"""

from dataclasses import dataclass
from typing import NamedTuple

from turnout.config.engine import EngineConfig
from turnout.config.model import ModelConfig
from turnout.config.vllm_switches import LONG_CONTEXT
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.media_limits import MediaLimits, fit_media
from turnout.engine.sampler import scored_at_once
from turnout.engine.setup import ModelSetup, usual_batch
from turnout.platforms.platform import Platform

GIB = 1 << 30
CPU_CACHE_BYTES = (
    4 * GIB
)  # unless one full context needs more; a CPU's memory is shared with everything else
_FIXED_BYTES = GIB // 2  # graphs, compiled kernels, library workspaces, and the references' pieces
_BYTES_PER_LOGIT = 32  # copies in float32, penalty counts and the sampler's candidates
_SLACK = 1.25  # for the gaps that the allocator leaves
_SHARES = (0.9, 0.98)  # of the memory, where the user names none
_USEFUL_CONTEXT = 4096  # tokens


@dataclass(frozen=True)
class MemoryPlan:
    layout: KVCacheSpec
    blocks: int  # the null block included
    max_seqs: int
    max_length: int
    cache_length: int  # the longest sequence that the cache holds, up to max_length
    media: MediaLimits
    summary: str  # of how the memory is shared out
    warnings: tuple[str, ...]


class _Batch(NamedTuple):
    budget: int  # bytes for everything
    max_seqs: int
    step_tokens: int


def plan_memory(setup: ModelSetup, free: int, padding: int = 0) -> MemoryPlan:
    """`padding` is the bytes that layouts add to the weights."""
    config, model, platform = setup.config, setup.model, setup.plan.platform
    on_cpu, itemsize = platform.kind == "cpu", setup.dtype.itemsize
    weights = setup.requirements.weight_bytes + padding
    max_length, warnings = config.max_model_len or model.max_length, []
    if max_length > model.max_length:
        message = f"max_model_len is {max_length}, but {config.model} was made for {model.max_length} tokens"
        if not any(switch.long_context for switch in setup.switches):
            raise ValueError(f"{message}; {LONG_CONTEXT}=1 allows it")
        warnings.append(f"{message}: beyond those, its output may be poor")
    batches = _batches(config, platform, free)
    budget, max_seqs, step_tokens = batch = _fit_batch(setup, batches, weights, max_length)
    if batch != batches[0]:
        steps = f"max_num_batched_tokens {step_tokens} and max_num_seqs {max_seqs}"
        warnings.append(f"memory is tight: taking {_gib(budget)}, with {steps}")
    layout = KVCacheSpec.for_layers(model.windows, config.block_size, step_tokens)
    block_bytes, working = (
        _block_bytes(setup, layout),
        _step_bytes(model, step_tokens, max_seqs, itemsize),
    )
    media, media_bytes = _fit_media(setup, max_length, step_tokens, budget - weights - working)
    working += media_bytes
    if (pixels := media.allowed.largest) < setup.media.largest:
        warnings.append(
            f"to fit in memory, images are scaled to {pixels} pixels, not {setup.media.largest}"
        )

    least = layout.peak_blocks(config.block_size) * block_bytes
    cache = config.kv_cache_memory_bytes or max(budget - weights - working, least)
    if weights + working + cache > budget:
        who = "it" if config.tensor_parallel_size == 1 else "each rank"
        raise ValueError(
            f"{config.model} does not fit on {platform.name}: {who} needs {_gib(weights)} for weights, {_gib(working)} "
            f"to work in and {'' if config.kv_cache_memory_bytes else 'more than '}{_gib(cache)} for the KV cache, "
            f"but {_gib(budget)} is available"
        )
    if cache < least:
        raise ValueError(
            f"kv_cache_memory_bytes is {cache}, but the smallest KV cache for this model takes {least}"
        )
    blocks = cache // block_bytes
    if config.kv_cache_memory_bytes is None:
        blocks = min(blocks, max_seqs * layout.peak_blocks(max_length))
        if on_cpu:
            blocks = min(
                blocks, max(CPU_CACHE_BYTES // block_bytes, layout.peak_blocks(max_length))
            )
    blocks = min(blocks, (1 << 31) // config.block_size - 2)  # slots are int32
    cache_length, cache_size = layout.longest(blocks, max_length), _gib(blocks * block_bytes)
    if cache_length < max_length:
        warnings.append(_short_context(config, cache_length, max_length, cache_size))
    summary = f"{_gib(weights)} of weights, {_gib(working)} to work in, {cache_size} of KV cache"
    return MemoryPlan(
        layout, blocks + 1, max_seqs, max_length, cache_length, media, summary, tuple(warnings)
    )


def _short_context(config: EngineConfig, held: int, wanted: int, cache_size: str) -> str:
    if config.max_model_len:
        return f"max_model_len is {wanted}, but the KV cache holds {held} tokens: longer requests will be refused"
    return f"the context is limited to {held} of {wanted} tokens, which is what a KV cache of {cache_size} holds"


def _fit_batch(setup: ModelSetup, batches: list[_Batch], weights: int, max_length: int) -> _Batch:
    """The first with room for the user's context, or for a useful one. Failing that, the roomiest."""
    config, model, itemsize = setup.config, setup.model, setup.dtype.itemsize
    wanted = config.max_model_len or min(max_length, _USEFUL_CONTEXT)

    def context(batch: _Batch) -> int:
        layout = KVCacheSpec.for_layers(model.windows, config.block_size, batch.step_tokens)
        working = _step_bytes(model, batch.step_tokens, batch.max_seqs, itemsize)
        left = batch.budget - weights - working
        left -= _fit_media(setup, max_length, batch.step_tokens, left)[1]
        if config.kv_cache_memory_bytes:
            return wanted if left >= config.kv_cache_memory_bytes else 0
        return layout.longest(left // _block_bytes(setup, layout), wanted)

    batch = max(batches, key=context)
    return (
        batch if context(batch) else batches[-1]
    )  # the refusal then gives the least that the model needs


def _batches(config: EngineConfig, platform: Platform, free: int) -> list[_Batch]:
    """The usual settings, then smaller steps, then a larger share of a GPU. What the user has set never changes."""
    on_cpu = platform.kind == "cpu"
    tokens, seqs = usual_batch(platform)
    shares = (
        [config.gpu_memory_utilization]
        if config.gpu_memory_utilization
        else _SHARES[: 1 if on_cpu else None]
    )
    # The share is of the device, or of what others have left of it.
    budgets = [
        int(share * (platform.memory if share * platform.memory + _FIXED_BYTES <= free else free))
        for share in shares
    ]
    if platform.unified_memory and not config.gpu_memory_utilization:
        budgets = [
            int(_SHARES[0] * free)
        ]  # unlike a CPU's cache, a GPU's takes all its pages at once
    return [
        _Batch(
            budget,
            config.max_num_seqs or seqs // part,
            config.max_num_batched_tokens or tokens // part,
        )
        for budget in (budgets if config.kv_cache_memory_bytes is None else [free])
        for part in (1, 2, 4, 8)
    ]


def _block_bytes(setup: ModelSetup, layout: KVCacheSpec) -> int:
    values = layout.group_size * 2 * setup.kv_heads * layout.block_size * setup.model.head_dim
    return values * setup.dtype.itemsize


def _step_bytes(model: ModelConfig, tokens: int, seqs: int, itemsize: int) -> int:
    attention = (3 * model.num_heads + 2 * model.num_kv_heads) * model.head_dim
    mlp = 3 * model.intermediate_size
    if model.experts:
        mlp = model.experts.top_k * (model.intermediate_size + 2 * model.hidden_size)
    values = tokens * (4 * model.hidden_size + attention + mlp)
    logits = max(seqs, scored_at_once(seqs) // 2) * _BYTES_PER_LOGIT * model.vocab_size
    return int(_SLACK * (values * itemsize + logits)) + _FIXED_BYTES


def _fit_media(
    setup: ModelSetup, max_length: int, step_tokens: int, left: int
) -> tuple[MediaLimits, int]:
    """With the bytes that they take: a third of what is `left`, if smaller images can bring them within that."""
    room = (left - (setup.config.kv_cache_memory_bytes or 0)) // 3
    value_bytes = _SLACK * setup.dtype.itemsize
    limits = fit_media(
        setup.media, setup.model.hidden_size, max_length, step_tokens, int(room / value_bytes)
    )
    return limits, int(limits.values * value_bytes)


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB // 10 else f"{size / (1 << 20):.2f} MiB"
