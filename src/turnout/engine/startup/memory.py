"""Divides the device's memory among the weights, the activations, the KV cache and any state.

Limits that the user left open shrink until the model fits. Activation memory is estimated from the
model's sizes rather than profiled, so a model that cannot fit is refused before its weights are
downloaded.
"""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from turnout.config.engine import EngineConfig
from turnout.config.vllm_switches import LONG_CONTEXT
from turnout.engine.kv_cache.recurrent_states import state_slot_bytes
from turnout.engine.kv_cache.spec import KVCacheSpec
from turnout.engine.kv_cache.tensors import block_bytes
from turnout.engine.startup.activation_memory import step_bytes
from turnout.engine.startup.media_memory import MediaMemory, plan_media_memory
from turnout.engine.startup.model_setup import GIB, ModelSetup, default_batch
from turnout.engine.startup.state_memory import CacheSizes, StateMemory, plan_state_memory
from turnout.platforms.platform import Platform

MIB = 1 << 20
# A CPU shares its memory with everything else, so its KV cache stops here, or at one full context.
_CPU_CACHE_BYTES = 4 * GIB
# Graphs, block tables, compiled kernels, library workspaces and the reference kernels' buffers.
_FIXED_BYTES = GIB // 2
_FRAGMENTATION = 1.25  # a factor for the gaps that the allocator leaves
_DEFAULT_UTILIZATION = 0.9
_TIGHT_UTILIZATION = 0.98  # of a GPU on which the default leaves too little
_USEFUL_CONTEXT_TOKENS = 4096
_USEFUL_STATE_SEQS = 4  # with recurrent state
_MAX_SLOTS = 1 << 31  # slot mappings are int32


@dataclass(frozen=True)
class MemoryPlan:
    """The engine's limits, as the device's memory allows them."""

    kv_cache_spec: KVCacheSpec
    num_blocks: int  # the null block included
    num_state_slots: int  # the null slot included; 0 for a model with no recurrent state
    max_num_seqs: int
    max_model_len: int  # the user's max_model_len, or the model's
    cache_length: int  # the longest sequence that the KV cache holds, up to max_model_len
    media: MediaMemory
    summary: str  # of how the memory is divided
    warnings: tuple[str, ...]


class _Limits(NamedTuple):
    """One choice of the settings that trade speed for memory."""

    budget_bytes: int  # for everything
    max_num_seqs: int
    max_num_batched_tokens: int


class _Estimate(NamedTuple):
    """What the model needs under some limits, apart from its weights and its KV cache."""

    kv_cache_spec: KVCacheSpec
    block_bytes: int
    slot_bytes: int  # of recurrent state; 0 if the model has none
    media: MediaMemory
    activation_bytes: int  # the towers' included

    def kv_bytes(self, num_tokens: int) -> int:
        """Returns the KV cache that one sequence needs to reach a length."""
        return self.kv_cache_spec.peak_blocks(num_tokens) * self.block_bytes

    def state_bytes(self, num_seqs: int) -> int:
        """Returns the recurrent state of some sequences, and of the null slot."""
        return (num_seqs + 1) * self.slot_bytes


def plan_memory(setup: ModelSetup, free_bytes: int, padding_bytes: int = 0) -> MemoryPlan:
    """Returns the limits that fit in `free_bytes`, or raises ValueError if none do.

    `padding_bytes` is what the plan's layouts add to the weights.
    """
    config = setup.config
    weight_bytes = setup.requirements.weight_bytes + padding_bytes
    max_model_len = config.max_model_len or setup.model_config.max_length
    warnings = _check_max_length(setup, max_model_len)

    candidates = _candidate_limits(config, setup.plan.platform, free_bytes)
    chosen = _choose_limits(setup, candidates, weight_bytes, max_model_len)
    limits, estimate = _limit_to_state_slots(setup, chosen, weight_bytes, max_model_len)
    if chosen != candidates[0]:
        warnings.append(
            f"memory is tight: taking {_format_bytes(limits.budget_bytes)}, with "
            f"max_num_batched_tokens {limits.max_num_batched_tokens} and "
            f"max_num_seqs {limits.max_num_seqs}"
        )

    max_pixels = estimate.media.allowed.max_pixels
    if max_pixels < setup.media.max_pixels:
        warnings.append(
            f"to fit in memory, images are scaled to {max_pixels} pixels, "
            f"not {setup.media.max_pixels}"
        )

    cache_bytes = _cache_bytes(setup, limits, estimate, weight_bytes)
    state = _plan_state(setup, limits, estimate, cache_bytes, max_model_len)
    warnings += _state_warnings(config, state, chosen.max_num_seqs)

    kv_bytes = cache_bytes - state.total_bytes
    num_blocks = _num_blocks(setup, estimate, kv_bytes, state.max_num_seqs, max_model_len)
    cache_length = estimate.kv_cache_spec.max_sequence_length(num_blocks, max_model_len)
    cache_size = _format_bytes(num_blocks * estimate.block_bytes)
    if cache_length < max_model_len:
        warnings.append(_short_context_warning(config, cache_length, max_model_len, cache_size))

    summary = (
        f"{_format_bytes(weight_bytes)} of weights, "
        f"{_format_bytes(estimate.activation_bytes)} to work in, {cache_size} of KV cache"
    )
    if state.num_slots:
        state_size = _format_bytes(state.total_bytes)
        slots = "1 slot" if state.num_usable_slots == 1 else f"{state.num_usable_slots} slots"
        summary += f", {state_size} of recurrent state in {slots}"

    return MemoryPlan(
        kv_cache_spec=estimate.kv_cache_spec,
        num_blocks=num_blocks + 1,
        num_state_slots=state.num_slots,
        max_num_seqs=state.max_num_seqs,
        max_model_len=max_model_len,
        cache_length=cache_length,
        media=estimate.media,
        summary=summary,
        warnings=tuple(warnings),
    )


def _check_max_length(setup: ModelSetup, max_model_len: int) -> list[str]:
    """Refuses a context longer than the model's, or returns a warning if the user allows that."""
    if max_model_len <= setup.model_config.max_length:
        return []
    message = (
        f"max_model_len is {max_model_len}, but {setup.config.model} was made for "
        f"{setup.model_config.max_length} tokens"
    )
    if not any(switch.long_context for switch in setup.switches):
        raise ValueError(f"{message}; {LONG_CONTEXT}=1 allows it")
    return [f"{message}: beyond those, its output may be poor"]


def _candidate_limits(config: EngineConfig, platform: Platform, free_bytes: int) -> list[_Limits]:
    """Returns the default limits, then smaller steps, then the same with more of a GPU's memory.

    What the user has set never changes.
    """
    default = default_batch(platform)
    return [
        _Limits(
            budget_bytes,
            max_num_seqs=config.max_num_seqs or default.sequences // divisor,
            max_num_batched_tokens=config.max_num_batched_tokens or default.tokens // divisor,
        )
        for budget_bytes in _candidate_budgets(config, platform, free_bytes)
        for divisor in (1, 2, 4, 8)
    ]


def _candidate_budgets(config: EngineConfig, platform: Platform, free_bytes: int) -> list[int]:
    """Returns the bytes that the engine may take, in order of preference."""
    if config.kv_cache_memory_bytes is not None:
        return [free_bytes]
    if config.gpu_memory_utilization:
        utilizations = [config.gpu_memory_utilization]
    elif platform.unified_memory:
        # A GPU's cache takes all its pages at once, and the host needs some of that memory.
        return [int(_DEFAULT_UTILIZATION * free_bytes)]
    elif platform.kind == "cpu":
        utilizations = [_DEFAULT_UTILIZATION]
    else:
        utilizations = [_DEFAULT_UTILIZATION, _TIGHT_UTILIZATION]

    budgets = []
    for utilization in utilizations:
        # The fraction is of the whole device, or else of what other processes have left of it.
        is_free = utilization * platform.memory + _FIXED_BYTES <= free_bytes
        budgets.append(int(utilization * (platform.memory if is_free else free_bytes)))
    return budgets


def _choose_limits(
    setup: ModelSetup, candidates: list[_Limits], weight_bytes: int, max_model_len: int
) -> _Limits:
    """Returns the first limits that leave room for the user's context, or for a useful one.

    Failing that, it returns those that leave the most room.
    """
    config = setup.config
    wanted_length = _wanted_length(config, max_model_len)

    def context_length(limits: _Limits) -> int:
        estimate = _estimate(setup, limits, weight_bytes, max_model_len)
        cache_bytes = limits.budget_bytes - weight_bytes - estimate.activation_bytes
        if config.kv_cache_memory_bytes:
            return wanted_length if cache_bytes >= config.kv_cache_memory_bytes else 0
        state_bytes = estimate.state_bytes(min(limits.max_num_seqs, _USEFUL_STATE_SEQS))
        num_blocks = (cache_bytes - state_bytes) // estimate.block_bytes
        return estimate.kv_cache_spec.max_sequence_length(num_blocks, wanted_length)

    best = max(candidates, key=context_length)
    # If none fits, the smallest limits make the error give the least that the model needs.
    return best if context_length(best) else candidates[-1]


def _limit_to_state_slots(
    setup: ModelSetup, limits: _Limits, weight_bytes: int, max_model_len: int
) -> tuple[_Limits, _Estimate]:
    """Returns the limits and their estimate for as many sequences as the state has slots for.

    Fewer sequences need less memory for logits. All of that goes to the state and the KV cache.
    """
    estimate = _estimate(setup, limits, weight_bytes, max_model_len)
    media_bytes = estimate.activation_bytes - _decoder_bytes(setup, limits)

    def with_num_seqs(num_seqs: int) -> tuple[_Limits, _Estimate]:
        fewer = limits._replace(max_num_seqs=num_seqs)
        activation_bytes = _decoder_bytes(setup, fewer) + media_bytes
        return fewer, estimate._replace(activation_bytes=activation_bytes)

    def lacks_slots(num_seqs: int) -> bool:
        fewer, smaller = with_num_seqs(num_seqs)
        cache_bytes = _cache_bytes(setup, fewer, smaller, weight_bytes)
        state = _plan_state(setup, fewer, smaller, cache_bytes, max_model_len)
        return state.max_num_seqs < num_seqs

    if not lacks_slots(limits.max_num_seqs):
        return limits, estimate
    # The index of the first count that lacks slots is the last count that has them.
    num_seqs = bisect.bisect_left(range(1, limits.max_num_seqs), True, key=lacks_slots)
    return with_num_seqs(num_seqs)


def _decoder_bytes(setup: ModelSetup, limits: _Limits) -> int:
    """Returns the memory that the decoder and the sampler work in."""
    exact_bytes = step_bytes(
        setup.model_config, setup.dtype.itemsize, limits.max_num_batched_tokens, limits.max_num_seqs
    )
    return int(_FRAGMENTATION * exact_bytes) + _FIXED_BYTES


def _estimate(
    setup: ModelSetup, limits: _Limits, weight_bytes: int, max_model_len: int
) -> _Estimate:
    model = setup.model_config
    itemsize = setup.dtype.itemsize
    caches = setup.requirements.paged_caches
    windows = tuple(cache.window for cache in caches)
    spec = KVCacheSpec.for_layers(windows, setup.config.block_size, limits.max_num_batched_tokens)
    decoder_bytes = _decoder_bytes(setup, limits)

    # The towers get a third of what is left, if smaller images can bring them within that.
    bytes_left = limits.budget_bytes - weight_bytes - decoder_bytes
    media_budget = (bytes_left - (setup.config.kv_cache_memory_bytes or 0)) // 3
    bytes_per_value = _FRAGMENTATION * itemsize
    media = plan_media_memory(
        setup.media,
        model.hidden_size,
        max_model_len,
        limits.max_num_batched_tokens,
        max_values=int(media_budget / bytes_per_value),
    )
    media_bytes = int(media.num_values * bytes_per_value)
    return _Estimate(
        kv_cache_spec=spec,
        block_bytes=block_bytes(spec, caches),
        slot_bytes=state_slot_bytes(setup.requirements.recurrent_states),
        media=media,
        activation_bytes=decoder_bytes + media_bytes,
    )


def _cache_bytes(setup: ModelSetup, limits: _Limits, estimate: _Estimate, weight_bytes: int) -> int:
    """Returns the memory for the KV cache and the state, or raises ValueError if too little."""
    config = setup.config
    min_bytes = estimate.kv_bytes(config.block_size) + estimate.state_bytes(num_seqs=1)
    bytes_left = limits.budget_bytes - weight_bytes - estimate.activation_bytes
    cache_bytes = config.kv_cache_memory_bytes or max(bytes_left, min_bytes)
    cache_name = "KV cache with recurrent state" if estimate.slot_bytes else "KV cache"
    if cache_bytes > bytes_left:
        subject = "it" if config.tensor_parallel_size == 1 else "each rank"
        at_least = "" if config.kv_cache_memory_bytes else "more than "
        raise ValueError(
            f"{config.model} does not fit on {setup.plan.platform.name}: {subject} needs "
            f"{_format_bytes(weight_bytes)} for weights, "
            f"{_format_bytes(estimate.activation_bytes)} to work in and "
            f"{at_least}{_format_bytes(cache_bytes)} for the {cache_name}, "
            f"but {_format_bytes(limits.budget_bytes)} is available"
        )
    if cache_bytes < min_bytes:
        raise ValueError(
            f"kv_cache_memory_bytes is {cache_bytes}, but the smallest {cache_name} for this model "
            f"takes {min_bytes}"
        )
    return cache_bytes


def _plan_state(
    setup: ModelSetup, limits: _Limits, estimate: _Estimate, cache_bytes: int, max_model_len: int
) -> StateMemory:
    """Returns the recurrent state's part of `cache_bytes`."""
    config = setup.config
    preferred_bytes = cache_bytes
    has_user_size = config.kv_cache_memory_bytes or config.max_num_seqs
    if setup.plan.platform.kind == "cpu" and not has_user_size:
        preferred_bytes = min(cache_bytes, _CPU_CACHE_BYTES)

    # The context comes before concurrency, unless it is out of reach even for one sequence.
    min_kv_bytes = estimate.kv_bytes(_wanted_length(config, max_model_len))
    if min_kv_bytes + estimate.state_bytes(num_seqs=1) > cache_bytes:
        min_kv_bytes = estimate.kv_bytes(config.block_size)

    sizes = CacheSizes(
        available=cache_bytes,
        preferred=preferred_bytes,
        slot=estimate.slot_bytes,
        min_kv_cache=min_kv_bytes,
        full_context=estimate.kv_bytes(max_model_len),
    )
    return plan_state_memory(config, limits.max_num_seqs, sizes)


def _num_blocks(
    setup: ModelSetup, estimate: _Estimate, kv_bytes: int, max_num_seqs: int, max_model_len: int
) -> int:
    """Returns the KV cache's usable blocks, given the memory that it may take."""
    config = setup.config
    num_blocks = kv_bytes // estimate.block_bytes
    if config.kv_cache_memory_bytes is None:
        full_context_blocks = estimate.kv_cache_spec.peak_blocks(max_model_len)
        num_blocks = min(num_blocks, max_num_seqs * full_context_blocks)
        if setup.plan.platform.kind == "cpu":
            cpu_blocks = max(_CPU_CACHE_BYTES // estimate.block_bytes, full_context_blocks)
            num_blocks = min(num_blocks, cpu_blocks)
    return min(num_blocks, _MAX_SLOTS // config.block_size - 2)


def _wanted_length(config: EngineConfig, max_model_len: int) -> int:
    """Returns the user's context length, or a useful one."""
    return config.max_model_len or min(max_model_len, _USEFUL_CONTEXT_TOKENS)


def _state_warnings(config: EngineConfig, state: StateMemory, wanted_num_seqs: int) -> list[str]:
    """Returns a warning for each thing that the recurrent state has too few slots for."""
    slot_size = f"{state.slot_bytes / MIB:.3g} MiB of recurrent state"
    warnings = []
    if state.max_num_seqs < wanted_num_seqs:
        warnings.append(
            f"max_num_seqs is limited to {state.max_num_seqs} of {wanted_num_seqs}, because each "
            f"sequence takes {slot_size}: further requests wait"
        )
    if config.enable_prefix_caching and state.num_usable_slots == 1:
        warnings.append(f"prefix caching has no effect: there is no room for another {slot_size}")
    return warnings


def _short_context_warning(
    config: EngineConfig, cache_length: int, max_model_len: int, cache_size: str
) -> str:
    if config.max_model_len:
        return (
            f"max_model_len is {max_model_len}, but the KV cache holds {cache_length} tokens: "
            "longer requests will be refused"
        )
    return (
        f"the context is limited to {cache_length} of {max_model_len} tokens, which is what a KV "
        f"cache of {cache_size} holds"
    )


def _format_bytes(num_bytes: int) -> str:
    if num_bytes >= GIB // 10:
        return f"{num_bytes / GIB:.1f} GiB"
    return f"{num_bytes / MIB:.2f} MiB"
