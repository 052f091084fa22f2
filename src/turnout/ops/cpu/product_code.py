"""The loops around the tiles, for one task of the product. `product.py` describes the work."""

from typing import Any

from turnout.ops.cpu.language_code import entry, inlined, int64s, reader
from turnout.ops.cpu.product import BLOCK, DEPTH, Job, Schedule
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.tiles_code import ROWS, TOKENS, Format, arranger, packed_tile, wide_tile, widener
from turnout.ops.cpu.vectors_code import LANES, put, spread

_job, _schedule, _JOB_BYTES = reader(Job), reader(Schedule), 8 * len(Job._fields)


def make_worker(form: Format, dtype: str, finish: Any) -> Any:
    """`dtype` is that of x and the bias.

    `finish(job, slot, first, rows, sums, step)` is given a slot's sums over the whole blocks of some rows, with their
    bias. Each part's are `step` bytes after the last's.
    """
    size, read = storage(dtype).size, storage(dtype).read
    arrange, multiply = arranger(form, storage(dtype)), _multiplier(form)

    @entry
    def worker(message: int, task: int, scratch: int) -> None:
        job, schedule, x = _job(message), _schedule(message + _JOB_BYTES), scratch + LINE
        wide = x + schedule.most_slots * schedule.pitch
        sums, pieces = wide + 4 * ROWS * DEPTH, (job.outputs + schedule.rows - 1) // schedule.rows
        group, first = task // pieces, task % pieces * schedule.rows
        members, rows = int64s(schedule.groups + 24 * group), min(schedule.rows, job.outputs - first)
        row, slot, tokens = members[0] * job.outputs + first, members[1], members[2]
        if group != int64s(scratch)[0]:
            int64s(scratch)[0] = group
            for token in range(tokens):
                source = int64s(job.sources)[slot + token] if job.sources else slot + token
                arrange(job.x + size * source * job.inputs, x + token * schedule.pitch, job.inputs // BLOCK)
        pitch = 4 * job.parts * schedule.rows
        for part in range(job.parts):
            own = sums + 4 * part * schedule.rows
            for each in range(0, rows, LANES):
                bias = read(job.bias + size * row, each, rows) if job.bias else spread(0)
                for token in range(tokens):
                    put(own + token * pitch + 4 * each, bias)
            for each in range(0, rows, ROWS):
                multiply(job, schedule, row + each, min(rows - each, ROWS) - 1, tokens, x, wide, own + 4 * each)
            row += job.outputs
        for token in range(tokens):
            finish(job, slot + token, first, rows, sums + token * pitch, 4 * schedule.rows)

    return worker


def _multiplier(form: Format) -> Any:
    widen, tile, block_bytes, paired = widener(form), wide_tile(form), form.block_bytes, form.paired
    one, two, three, four = (packed_tile(form, tokens) for tokens in (1, 2, 3, 4))

    @inlined
    def multiply(job: Job, schedule: Schedule, row: int, last: int, tokens: int, x: int, wide: int, out: int) -> None:
        """A tile's rows times every token. Meanwhile the next tile's are fetched, at an even pace."""
        blocks, stride = job.inputs // BLOCK, job.inputs * block_bytes // BLOCK
        weight, scales, x_pitch, pitch = (
            job.weight + row * stride,
            job.scales + row * blocks,
            schedule.pitch,
            4 * job.parts * schedule.rows,
        )
        whole, passes = tokens // TOKENS * TOKENS, (tokens + TOKENS - 1) // TOKENS
        ahead, pace = weight + ROWS * stride, (ROWS * block_bytes + passes - 1) // passes
        if paired:
            for token in range(0, whole, TOKENS):
                values, sums = x + token * x_pitch, out + token * pitch
                four(weight, scales, stride, last, blocks, values, x_pitch, sums, pitch, ahead, pace)
                ahead += blocks * pace
        else:
            cuts = (blocks * BLOCK + DEPTH - 1) // DEPTH if whole else 0
            for cut in range(cuts):
                start = blocks * cut // cuts
                depth = blocks * (cut + 1) // cuts - start
                widen(weight + start * block_bytes, scales + start, stride, last, depth, wide)
                for token in range(0, whole, TOKENS):
                    values, sums = x + token * x_pitch + 4 * BLOCK * start, out + token * pitch
                    tile(wide, depth, values, x_pitch, sums, pitch, ahead, pace)
                    ahead += depth * pace
        x, out = x + whole * x_pitch, out + whole * pitch
        if tokens - whole == 1:
            one(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace)
        elif tokens - whole == 2:
            two(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace)
        elif TOKENS > 3 and tokens - whole == 3:
            three(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace)

    return multiply
