"""How fast each pair of a head turns, and which axis of the position turns it."""

import math

import torch

from turnout.config.rope import Frequencies


def inverse_frequencies(settings: Frequencies, rotary_dim: int) -> torch.Tensor:
    """Radians per position for each of the `rotary_dim / 2` pairs, in float32 as the models were trained."""
    if settings.type == "axial":
        return inverse_frequencies(Frequencies(settings.theta), rotary_dim // 2).repeat(2)
    base = 1.0 / settings.theta ** (
        torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
    )
    if settings.type == "default":
        return base
    if settings.type == "linear":
        return base / settings.factor
    if settings.type == "llama3":
        turns = base * (settings.original_length / math.tau)
        slowed = (settings.fast_turns - turns) / max(
            settings.fast_turns - settings.slow_turns, 1e-3
        )
    elif settings.type == "yarn":
        low, high = yarn_limits(settings, rotary_dim)
        slowed = (torch.arange(len(base), dtype=torch.float32, device="cpu") - low) / (
            (high - low) or 1e-3
        )
    else:
        raise ValueError(f"rope type {settings.type!r} is not supported")
    return torch.lerp(base, base / settings.factor, slowed.clamp(0, 1))


def yarn_limits(settings: Frequencies, rotary_dim: int) -> tuple[float, float]:
    """The pairs at which slowing begins and at which it is complete."""
    low, high = (
        rotary_dim / 2 * math.log(settings.original_length / (turns * math.tau), settings.theta)
        for turns in (settings.fast_turns, settings.slow_turns)
    )
    if settings.truncate:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, rotary_dim - 1)


def frequency_axes(sections: tuple[int, ...], interleaved: bool) -> list[int]:
    """Chunked sections follow one another. Interleaved ones take turns, and axis 0 gets whatever is left."""
    if not interleaved:
        return [axis for axis, size in enumerate(sections) for _ in range(size)]
    turns = (divmod(pair, len(sections)) for pair in range(sum(sections)))
    return [axis if turn < sections[axis] else 0 for turn, axis in turns]
