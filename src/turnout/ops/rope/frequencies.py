"""How fast each pair of a head turns, and which axis of the position turns it."""

import math

import torch

from turnout.config.rope import Frequencies


def inverse_frequencies(settings: Frequencies, rotary_dim: int) -> torch.Tensor:
    """Returns the radians per position of each of the `rotary_dim / 2` pairs.

    They are computed in float32, as they were when the models were trained.
    """
    if settings.type == "axial":
        return inverse_frequencies(Frequencies(settings.theta), rotary_dim // 2).repeat(2)
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
    base = 1.0 / settings.theta**exponents
    if settings.type == "default":
        return base
    if settings.type == "linear":
        return base / settings.factor
    # The other types interpolate between those two, along a ramp from 0 to 1.
    if settings.type == "llama3":
        turns = base * (settings.original_length / math.tau)
        ramp_width = max(settings.fast_turns - settings.slow_turns, 1e-3)
        ramp = (settings.fast_turns - turns) / ramp_width
    elif settings.type == "yarn":
        low, high = yarn_limits(settings, rotary_dim)
        pairs = torch.arange(len(base), dtype=torch.float32, device="cpu")
        ramp = (pairs - low) / ((high - low) or 1e-3)
    else:
        raise ValueError(f"rope type {settings.type!r} is not supported")
    return torch.lerp(base, base / settings.factor, ramp.clamp(0, 1))


def yarn_limits(settings: Frequencies, rotary_dim: int) -> tuple[float, float]:
    """Returns the pairs at which YaRN's ramp begins and ends."""
    low, high = (
        rotary_dim / 2 * math.log(settings.original_length / (turns * math.tau), settings.theta)
        for turns in (settings.fast_turns, settings.slow_turns)
    )
    if settings.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    return max(low, 0), min(high, rotary_dim - 1)


def frequency_axes(sections: tuple[int, ...], interleaved: bool) -> list[int]:
    """Returns the axis of the position that turns each pair.

    Chunked sections follow one another. Interleaved ones take turns, and axis 0 gets whatever is
    left.
    """
    if not interleaved:
        return [axis for axis, size in enumerate(sections) for _ in range(size)]
    turns = (divmod(pair, len(sections)) for pair in range(sum(sections)))
    return [axis if turn < sections[axis] else 0 for turn, axis in turns]
