"""The tiles of Hopper's `quantized_linear`, which were tuned on the layers of Qwen3-8B.

Small layers get large rings. With dependent launch, programs start wherever there is room, so
small ones would crowd onto a few processors and leave the others idle.
"""

from typing import NamedTuple

from turnout.ops.launch import ceil_div
from turnout.ops.quantized_linear.hopper_layout import BLOCK_INPUTS
from turnout.ops.quantized_linear.op import QuantizedLinearSpec
from turnout.platforms.platform import Platform


class Tiles(NamedTuple):
    """The tile sizes and launch settings of a kernel.

    `hopper_code.Shape` explains the fields that it shares.
    """

    rows: int
    width: int
    step: int
    programs: int  # on each processor, which share its registers and its shared memory
    parts: int = 1
    splits: int = 1


_DECODE_TOKENS = (4, 16, 32, 64)  # the most that each kind of tile for decoding takes
_MAX_COMPARED_TOKENS = 2048  # beyond these, the widest tile always runs
_NARROW = Tiles(rows=64, width=64, step=128, programs=2)
_WIDEST = Tiles(rows=128, width=256, step=64, programs=1)
# The tiles for prompts, with the relative time of a wave.
_WAVE_TIMES = {_WIDEST: 42, Tiles(rows=128, width=128, step=64, programs=1): 25, _NARROW: 17}
# The tiles can change only after one of these token counts.
BOUNDARIES = (*_DECODE_TOKENS, *range(128, _MAX_COMPARED_TOKENS + 1, 64))


def choose_tiles(spec: QuantizedLinearSpec, platform: Platform, tokens: int) -> Tiles:
    """Returns the tiles for a token count. A launch with splits never takes a second wave."""
    if tokens <= _DECODE_TOKENS[-1]:
        return _decode_tiles(spec, platform, tokens)
    if tokens > _MAX_COMPARED_TOKENS:
        return _WIDEST
    if count_tiles(spec, _NARROW, tokens) <= platform.processors:
        return _NARROW._replace(splits=2)

    def time(tiles: Tiles) -> int:
        waves = ceil_div(count_tiles(spec, tiles, tokens), platform.processors * tiles.programs)
        return waves * _WAVE_TIMES[tiles]

    return min(_WAVE_TIMES, key=time)


def count_tiles(spec: QuantizedLinearSpec, tiles: Tiles, tokens: int) -> int:
    """Returns the number of tiles in a product, with each split counted as one."""
    across = ceil_div(tokens * tiles.parts, tiles.width)
    down = ceil_div(spec.outputs * tiles.parts, tiles.rows)
    return across * down * tiles.splits


def _decode_tiles(spec: QuantizedLinearSpec, platform: Platform, tokens: int) -> Tiles:
    """Returns tiles that hold all the tokens, and that are enough to keep the processors busy."""
    if tokens <= _DECODE_TOKENS[0] and _has_even_halves(spec):
        return Tiles(rows=64, width=8, step=256, programs=2, parts=2)
    width = next(width for width in _DECODE_TOKENS[1:] if tokens <= width)
    num_tiles = ceil_div(spec.outputs, 64)
    if num_tiles > platform.processors:
        return Tiles(rows=64, width=width, step=64 if width == 64 else 128, programs=3)
    if width == 16:
        return Tiles(rows=64, width=width, step=256, programs=2, splits=2)
    if width == 32:
        return Tiles(rows=64, width=width, step=256, programs=1)
    splits = 2 if 2 * num_tiles <= platform.processors else 1
    return Tiles(rows=64, width=width, step=128, programs=1, splits=splits)


def _has_even_halves(spec: QuantizedLinearSpec) -> bool:
    """Returns whether each half of a row's inputs has whole groups and whole blocks of codes."""
    if spec.zero_points and spec.group_size is None:
        return False
    return spec.inputs % (2 * max(spec.group_size or 0, BLOCK_INPUTS)) == 0
