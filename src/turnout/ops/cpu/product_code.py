"""The loops around the tiles, for one task of the product. `product.py` describes the work."""

from typing import Any

from turnout.ops.cpu.amx_code import arrange_squares, square_multiplier
from turnout.ops.cpu.language_code import entry, floats, inlined, int64s, reader
from turnout.ops.cpu.panels_code import MIN_TOKENS, PANEL, panel_multiplier
from turnout.ops.cpu.product import BLOCK, DEPTH, MIN_ROOM, TILE, Job, Schedule
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.strips_code import STRIP, make_strip, strip_multiplier
from turnout.ops.cpu.tiles_code import (
    ROWS,
    TOKENS,
    Format,
    arranger,
    packed_tile,
    wide_tile,
    widener,
)
from turnout.ops.cpu.vectors_code import LANES, get, put, spread

_job, _schedule, _JOB_BYTES = reader(Job), reader(Schedule), 8 * len(Job._fields)
# These were measured on Zen 4, with AVX-512 and with AVX2 alone.
_MAX_STREAMED, _LEAD = 8, 1536  # tokens; and the bytes by which a stream is fetched ahead
_MAX_PACKED = (
    16  # tokens for which 16-bit weights are widened again and again, rather than stored widened
)
_MIN_FOR_AMX = 5  # tokens, measured on Sapphire Rapids


def make_worker(form: Format, dtype: str, finish: Any) -> Any:
    """`dtype` is that of x and the bias.

    `finish(job, slot, first, rows, sums, step)` is given a slot's sums over the whole blocks of some rows, with their
    bias. Each part's are `step` bytes after the last's.
    """
    size, read = storage(dtype).size, storage(dtype).read
    arrange, multiply, streamed = (
        arranger(form, storage(dtype)),
        _multiplier(form),
        form.block_bytes == LINE,
    )
    multiply_panel, widened = panel_multiplier(form), not form.paired
    multiply_strips, with_strips = (
        strip_multiplier(form),
        streamed and LANES == 8,
    )  # with AVX-512, tiles are faster
    multiply_squares, amx = square_multiplier(form), form.amx

    @entry
    def worker(message: int, task: int, scratch: int) -> None:
        job, schedule, x = _job(message), _schedule(message + _JOB_BYTES), scratch + LINE
        pieces, step = (job.outputs + schedule.rows - 1) // schedule.rows, 4 * schedule.rows
        wide, pitch = x + max(schedule.most_slots, MIN_ROOM) * schedule.pitch, job.parts * step
        sums, members = wide + 4 * TILE * DEPTH, int64s(schedule.groups + 24 * (task // pieces))
        origin, slot, tokens = members[0] * job.outputs, members[1], members[2]
        in_strips = tokens // STRIP * STRIP if with_strips and tokens < MIN_TOKENS else 0
        in_squares = amx and schedule.most_slots >= _MIN_FOR_AMX
        if task // pieces != int64s(scratch)[0]:
            int64s(scratch)[0] = task // pieces
            if amx and in_squares:
                arrange_squares(job, slot, tokens, x)
            for token in range(0 if in_squares else tokens):
                source = int64s(job.sources)[slot + token] if job.sources else slot + token
                arrange(
                    job.x + size * source * job.inputs,
                    x + token * schedule.pitch,
                    job.inputs // BLOCK,
                )
            for token in range(0, in_strips, STRIP):
                make_strip(x + token * schedule.pitch, schedule.pitch, job.inputs // BLOCK)
        # Memory is read fastest as several long streams, so with few tokens the rows of a tile are far apart.
        streams = (
            ROWS if streamed and schedule.most_slots <= _MAX_STREAMED and not in_squares else 1
        )
        length = schedule.rows // streams
        first, apart = task % pieces * length, pieces * length if streams > 1 else 1
        for at in range(sums, sums + tokens * pitch, 4 * LANES):
            put(at, spread(0))
        for part in range(job.parts):
            out, top, stop = (
                sums + part * step,
                origin + part * job.outputs,
                min(first + length, job.outputs),
            )
            if amx and in_squares:
                multiply_squares(job, top + first, stop - first, tokens, x, wide, out, pitch)
                continue
            if widened and tokens >= MIN_TOKENS:
                for row in range(first, stop, PANEL):
                    last, at = job.outputs - 1 - row, out + 4 * (row - first)
                    multiply_panel(job, top + row, last, tokens, x, schedule.pitch, wide, at, pitch)
                continue
            if in_strips:
                multiply_strips(
                    job, top + first, stop - first, in_strips, x, schedule.pitch, wide, out, pitch
                )
            rest, values, out = (
                tokens - in_strips,
                x + in_strips * schedule.pitch,
                out + in_strips * pitch,
            )
            for row in range(first, stop if rest else 0, ROWS // streams):
                last = min((job.outputs - 1 - row) // apart, ROWS - 1)
                multiply(
                    job, top + row, apart, last, rest, values, schedule.pitch, wide, out, pitch
                )
                out += 4 * ROWS
        for stream in range(streams):
            rows = min(length, job.outputs - first)
            for token in range(tokens):
                own = wide if streams > 1 else sums + token * pitch
                for part in range(job.parts):
                    for each in range(rows if streams > 1 else 0):
                        floats(own + part * step)[each] = floats(
                            sums + token * pitch + part * step
                        )[each * ROWS + stream]
                    for each in range(0, rows if job.bias else 0, LANES):
                        at, bias = (
                            own + part * step + 4 * each,
                            job.bias + size * (origin + part * job.outputs + first),
                        )
                        put(at, get(at) + read(bias, each, rows))
                finish(job, slot + token, first, rows, own, step)
            first += apart

    return worker


def _multiplier(form: Format) -> Any:
    widen, tile, block_bytes, paired = widener(form), wide_tile(form), form.block_bytes, form.paired
    one, two, three, full = (packed_tile(form, tokens) for tokens in (1, 2, 3, TOKENS))

    @inlined
    def multiply(
        job: Job,
        row: int,
        apart: int,
        last: int,
        tokens: int,
        x: int,
        x_pitch: int,
        wide: int,
        out: int,
        pitch: int,
    ) -> None:
        """A tile's rows times every token. Meanwhile the next tile's are fetched, at an even pace."""
        blocks, row_bytes = job.inputs // BLOCK, job.inputs * block_bytes // BLOCK
        weight, scales, stride = (
            job.weight + row * row_bytes,
            job.scales + row * blocks,
            apart * row_bytes,
        )
        whole, passes = tokens // TOKENS * TOKENS, (tokens + TOKENS - 1) // TOKENS
        ahead, pace, gap = weight + ROWS * stride, (ROWS * block_bytes + passes - 1) // passes, LINE
        if apart > 1:
            ahead, pace, gap = (
                weight + (_LEAD if passes == 1 else row_bytes),
                (LINE + passes - 1) // passes,
                stride,
            )
        if paired or (block_bytes == LINE and tokens <= _MAX_PACKED):
            for token in range(0, whole, TOKENS):
                values, sums = x + token * x_pitch, out + token * pitch
                full(
                    weight,
                    scales,
                    stride,
                    last,
                    blocks,
                    values,
                    x_pitch,
                    sums,
                    pitch,
                    ahead,
                    pace,
                    gap,
                )
                ahead += blocks * pace
        else:
            cuts = (blocks * BLOCK + DEPTH - 1) // DEPTH if whole else 0
            for cut in range(cuts):
                start = blocks * cut // cuts
                depth = blocks * (cut + 1) // cuts - start
                widen(weight + start * block_bytes, scales + start, stride, last, depth, wide)
                for token in range(0, whole, TOKENS):
                    values, sums = x + token * x_pitch + 4 * BLOCK * start, out + token * pitch
                    tile(wide, depth, values, x_pitch, sums, pitch, ahead, pace, gap)
                    ahead += depth * pace
        x, out = x + whole * x_pitch, out + whole * pitch
        if tokens - whole == 1:
            one(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace, gap)
        elif tokens - whole == 2:
            two(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace, gap)
        elif TOKENS > 3 and tokens - whole == 3:
            three(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace, gap)

    return multiply
