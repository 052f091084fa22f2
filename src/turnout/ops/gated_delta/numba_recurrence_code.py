"""The delta rule on a CPU, for one head and a chunk of tokens.

A matrix's columns do not depend on each other. So a tile of columns stays in the L1 cache while
the tokens advance it one by one. One pass over the tile adds a token's delta, and multiplies the
result by that token's query and by the next token's key.

The decay is kept apart as a factor of the whole tile, and applied only when it gets small. That
leaves three multiply-adds for each element and token. The matrix form of the rule has those three
too, and a triangular solve besides.
"""

from typing import Any

from numba import float32, types
from numba.core import cgutils

from turnout.ops.cpu.language_code import (
    F32,
    INTEGER,
    fetch,
    floats,
    inlined,
    load,
    pointer,
    primitive,
    store,
)
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.tiles_code import at, procedure
from turnout.ops.cpu.vectors_code import LANES, VECTOR, broadcast, fma, get, put
from turnout.ops.gated_delta.numba import TILE_COLUMNS, Job

TILE_PITCH = 4 * TILE_COLUMNS
_OFFSETS = range(0, TILE_PITCH, 4 * LANES)  # of a row's vectors
_MIN_FACTOR = 2.0**-32  # Deltas are divided by the factor, and must not overflow.
_NEGLIGIBLE_FACTOR = 2.0**-80  # It counts as 0, because subnormal products are slow.
_read = storage("float32").read
_write = storage("float32").write


class _Products:
    """Emits the product of a vector with a tile, a row at a time."""

    def __init__(self, builder: Any, vector: Any) -> None:
        self._builder = builder
        self._vector = vector
        self._sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in _OFFSETS]
        self._element = None

    def start_row(self, row: Any) -> None:
        self._element = _element(self._builder, self._vector, row)

    def add(self, part: int, values: Any) -> None:
        """Adds one of the row's vectors."""
        total = fma(self._builder, self._element, values, self._builder.load(self._sums[part]))
        self._builder.store(total, self._sums[part])

    def write(self, target: Any) -> None:
        for offset, cell in zip(_OFFSETS, self._sums, strict=True):
            store(self._builder, pointer(self._builder, target), self._builder.load(cell), offset)


def _element(builder: Any, vector: Any, row: Any) -> Any:
    """Returns one float of an array, in every lane."""
    return broadcast(builder, load(builder, at(builder, vector, row, 4), F32))


@procedure(6)
def _recall(
    builder: Any, tile: Any, pitch: Any, rows: Any, key: Any, recalled: Any, ahead: Any
) -> None:
    """Writes key @ tile to `recalled`. It prefetches a line from `ahead` on for each row."""
    products = _Products(builder, key)
    with cgutils.for_range(builder, rows) as loop:
        fetch(builder, at(builder, ahead, loop.index, LINE))
        products.start_row(loop.index)
        for part, offset in enumerate(_OFFSETS):
            products.add(part, load(builder, at(builder, tile, loop.index, pitch), VECTOR, offset))
    products.write(recalled)


def _updater(applies_factor: bool) -> Any:
    """Returns a primitive that adds outer(key, delta) to a tile, or to the tile times `factor`.

    It replaces the delta with query @ tile, and writes next_key @ tile to `recalled`.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        tile, pitch, rows, query, key, next_key, delta, recalled, ahead, factor = arguments
        deltas = [load(builder, pointer(builder, delta), VECTOR, offset) for offset in _OFFSETS]
        outputs = _Products(builder, query)
        next_recalled = _Products(builder, next_key)
        with cgutils.for_range(builder, rows) as loop:
            if applies_factor:
                fetch(builder, at(builder, ahead, loop.index, LINE))
            row = at(builder, tile, loop.index, pitch)
            key_element = _element(builder, key, loop.index)
            outputs.start_row(loop.index)
            next_recalled.start_row(loop.index)
            for part, offset in enumerate(_OFFSETS):
                values = load(builder, row, VECTOR, offset)
                if applies_factor:
                    values = builder.fmul(values, broadcast(builder, factor))
                values = fma(builder, key_element, deltas[part], values)
                store(builder, row, values, offset)
                outputs.add(part, values)
                next_recalled.add(part, values)
        outputs.write(delta)
        next_recalled.write(recalled)

    return primitive(types.void(*[INTEGER] * 9, types.float32))(emit)


_update = _updater(applies_factor=False)
_scale_and_update = _updater(applies_factor=True)


@inlined
def advance(
    job: Job,
    matrix: int,
    is_new: bool,
    tokens: int,
    queries: int,
    keys: int,
    values: int,
    decays: int,
    betas: int,
    recalled: int,
) -> None:
    """Advances a head's matrix by some tokens, and replaces their values with their outputs.

    A matrix that `is_new` counts as zero. `recalled` has room for a row of a tile, and then a tile.
    """
    rows = job.key_dim
    matrix_pitch = 4 * job.value_dim
    for first in range(0, job.value_dim, TILE_COLUMNS):
        columns = min(job.value_dim - first, TILE_COLUMNS)
        stored = matrix + 4 * first
        # In the matrix, a tile's rows crowd into few of the cache's sets. A copy avoids that, but
        # one token does not repay it.
        in_place = tokens == 1 and columns == TILE_COLUMNS and not is_new
        tile = stored if in_place else recalled + TILE_PITCH
        pitch = matrix_pitch if in_place else TILE_PITCH
        for row in range(0 if in_place else rows):
            for column in range(0, TILE_COLUMNS, LANES):
                elements = broadcast(0)
                if column < columns and not is_new:
                    elements = _read(stored + row * matrix_pitch, column, columns)
                put(tile + row * pitch + 4 * column, elements)

        # Each tile prefetches its share of the next head's matrix, which follows this one.
        ahead = matrix + rows * (matrix_pitch + 4 * first)
        _recall(tile, pitch, rows, keys, recalled, ahead)
        ahead += rows * LINE

        factor = float32(1)  # the matrix is this times the tile
        for token in range(tokens):
            is_last = token == tokens - 1
            query = queries + token * job.pitch
            key = keys + token * job.pitch
            next_key = key if is_last else key + job.pitch
            value = values + token * job.pitch + 4 * first

            factor *= floats(decays)[token]
            if factor < _NEGLIGIBLE_FACTOR:
                factor = float32(0)
            applies_factor = is_last or factor < _MIN_FACTOR
            factor_left = float32(1) if applies_factor else factor
            gain = broadcast(floats(betas)[token] / factor_left)
            for offset in range(0, TILE_PITCH, 4 * LANES):
                error = get(value + offset) - broadcast(factor) * get(recalled + offset)
                put(value + offset, gain * error)

            if applies_factor:
                _scale_and_update(
                    tile, pitch, rows, query, key, next_key, value, recalled, ahead, factor
                )
            else:
                _update(
                    tile, TILE_PITCH, rows, query, key, next_key, value, recalled, ahead, factor
                )
            factor = factor_left
            for offset in range(0, TILE_PITCH, 4 * LANES):
                put(value + offset, broadcast(factor) * get(value + offset))

        for row in range(0 if in_place else rows):
            for column in range(0, columns, LANES):
                _write(
                    stored + row * matrix_pitch,
                    column,
                    columns,
                    get(tile + row * pitch + 4 * column),
                )
