"""The loops around the tiles, for one task of the product. `product.py` describes the work."""

from typing import Any

from turnout.ops.cpu.amx_code import square_arranger, square_multiplier
from turnout.ops.cpu.language_code import (
    I64,
    INTEGER,
    entry,
    floats,
    inlined,
    int64s,
    load,
    pointer,
    primitive,
    reader,
    record_type,
)
from turnout.ops.cpu.panels_code import MIN_TOKENS, PANEL, panel_multiplier
from turnout.ops.cpu.product import (
    BLOCK,
    DEPTH,
    GROUP_FIELDS,
    MIN_ROOM,
    SQUARE_ROWS,
    TILE,
    ExpertStrides,
    Job,
    Schedule,
)
from turnout.ops.cpu.program import LINE
from turnout.ops.cpu.storage_code import storage
from turnout.ops.cpu.strips_code import STRIP, make_strip, strip_multiplier
from turnout.ops.cpu.tiles_code import (
    LEAD,
    ROWS,
    RUN,
    TOKENS,
    Format,
    arranger,
    chunk_bounds,
    packed_tile,
    wide_tile,
    widener,
)
from turnout.ops.cpu.unscaled_code import MAX_UNSCALED, unscaled_arranger, unscaled_multiplier
from turnout.ops.cpu.vectors_code import LANES, broadcast, get, put

_job = reader(Job)
_schedule = reader(Schedule)
_JOB_BYTES = 8 * len(Job._fields)
_SCHEDULE_BYTES = 8 * len(Schedule._fields)
# These were measured on Zen 4, with AVX-512 and with AVX2 alone.
_MAX_STREAMED = 8  # tokens
# Up to this many tokens, 16-bit weights are widened again and again rather than stored widened.
_MAX_PACKED = 16
_MIN_FOR_AMX = 5  # tokens, measured on Sapphire Rapids


@primitive(record_type(Job)(record_type(Job), INTEGER, INTEGER))
def _for_expert(builder: Any, job: Any, strides: Any, expert: Any) -> Any:
    """Returns the job with one expert's tensors, given the address of their `ExpertStrides`."""
    for index, name in enumerate(ExpertStrides._fields):
        field = Job._fields.index(name)
        stride = load(builder, pointer(builder, strides), I64, 8 * index)
        address = builder.add(builder.extract_value(job, field), builder.mul(expert, stride))
        job = builder.insert_value(job, address, field)
    return job


def make_worker(
    weight_format: Format, dtype: str, finish: Any, bias_dtype: str | None = None
) -> Any:
    """Compiles a worker for weights of this format. `dtype` is that of x, and by default the bias.

    `finish(job, slot, first, rows, sums, step)` is given a slot's sums over the whole blocks of
    some rows, with their bias. Each part's are `step` bytes after the last's.
    """
    size = storage(dtype).size
    bias_size, _, _, read_bias, _ = storage(bias_dtype or dtype)
    arrange = arranger(weight_format, storage(dtype))
    multiply = _multiplier(weight_format)
    streamed = weight_format.block_bytes == LINE
    multiply_panel = panel_multiplier(weight_format)
    with_panels = not (weight_format.paired or weight_format.amx)
    multiply_strips = strip_multiplier(weight_format)
    with_strips = streamed and LANES == 8  # with AVX-512, tiles are faster
    multiply_squares = square_multiplier(weight_format)
    arrange_squares = square_arranger(weight_format)
    amx = weight_format.amx
    tabled = weight_format.table is not None
    fill_table: Any = weight_format.table and weight_format.table.fill
    unscaled = weight_format.unscaled
    with_unscaled = unscaled is not None
    arrange_unscaled: Any = unscaled and unscaled_arranger(weight_format, unscaled, storage(dtype))
    multiply_unscaled: Any = unscaled and unscaled_multiplier(weight_format, unscaled)

    @entry
    def worker(job_address: int, task: int, scratch: int) -> None:
        schedule = _schedule(job_address + _JOB_BYTES)
        row_tasks = (_job(job_address).outputs + schedule.rows - 1) // schedule.rows
        group = int64s(schedule.groups + 8 * GROUP_FIELDS * (task // row_tasks))
        slot = group[1]
        tokens = group[2]
        if not tokens:
            return
        job = _for_expert(_job(job_address), job_address + _JOB_BYTES + _SCHEDULE_BYTES, group[0])

        x = scratch + LINE
        step = 4 * schedule.rows
        wide = x + max(schedule.max_slots, MIN_ROOM) * schedule.pitch
        pitch = job.parts * step
        sums = wide + 4 * TILE * DEPTH
        copy = sums + schedule.max_slots * pitch
        table = copy + SQUARE_ROWS * schedule.pitch
        scale_pitch = 4 if tabled else job.inputs // BLOCK
        in_strips = tokens // STRIP * STRIP if with_strips and tokens < MIN_TOKENS else 0
        in_squares = amx and tokens >= _MIN_FOR_AMX
        very_few = tokens <= MAX_UNSCALED

        # Copy the group's activations, unless this thread's last task was of the same group.
        if task // row_tasks != int64s(scratch)[0]:
            int64s(scratch)[0] = task // row_tasks
            if amx and in_squares:
                arrange_squares(job, slot, tokens, x)
            for token in range(0 if in_squares else tokens):
                activations = job.x + size * (slot + token) * job.inputs
                target = x + token * schedule.pitch
                if with_unscaled and very_few:
                    arrange_unscaled(activations, target, schedule.pitch, job.inputs // BLOCK)
                else:
                    arrange(activations, target, job.inputs // BLOCK)
            for token in range(0, in_strips, STRIP):
                make_strip(x + token * schedule.pitch, schedule.pitch, job.inputs // BLOCK)

        # Memory is read fastest as several long streams, so with few tokens the rows of a tile are
        # far apart.
        few = tokens < MIN_TOKENS if tabled else streamed and tokens <= _MAX_STREAMED
        streams = ROWS if few and not in_squares else 1
        length = schedule.rows // streams
        first = task % row_tasks * length
        row_gap = row_tasks * length if streams > 1 else 1

        # Sum the products, with the inner loop that suits the number of tokens.
        for at in range(sums, sums + tokens * pitch, 4 * LANES):
            put(at, broadcast(0))
        for part in range(job.parts):
            out = sums + part * step
            base = part * job.outputs
            stop = min(first + length, job.outputs)
            scales = table if tabled else job.scales + (base + first) * scale_pitch
            if tabled:
                for run in range(ROWS):
                    row = first + run * (row_gap if streams > 1 else RUN)
                    if row < job.outputs:
                        fill_table(job, base + row, table + 4 * RUN * run)
            if amx and in_squares:
                multiply_squares(
                    job, base + first, scales, stop - first, tokens, x, wide, copy, out, pitch
                )
                continue
            if with_panels and tokens >= MIN_TOKENS:
                for row in range(first, stop, PANEL):
                    last = job.outputs - 1 - row
                    at = out + 4 * (row - first)
                    scale = scales + (row - first) * scale_pitch
                    multiply_panel(
                        job, base + row, scale, last, tokens, x, schedule.pitch, wide, at, pitch
                    )
                continue
            if with_strips and in_strips:
                multiply_strips(
                    job, base + first, stop - first, in_strips, x, schedule.pitch, wide, out, pitch
                )
            rest = tokens - in_strips
            values = x + in_strips * schedule.pitch
            out = out + in_strips * pitch
            for row in range(first, stop if rest else 0, ROWS // streams):
                last = min((job.outputs - 1 - row) // row_gap, ROWS - 1)
                scale = scales + (row - first) * scale_pitch
                if with_unscaled and very_few:
                    multiply_unscaled(
                        job,
                        base + row,
                        scale,
                        row_gap,
                        last,
                        tokens,
                        x,
                        schedule.pitch,
                        wide,
                        out,
                        pitch,
                    )
                else:
                    multiply(
                        job, base + row, scale, row_gap, last, rest, values, schedule.pitch, wide,
                        out, pitch,
                    )  # fmt: skip
                out += 4 * ROWS

        # Put each stream's sums back in the order of its rows, add the bias and write them.
        for stream in range(streams):
            rows = min(length, job.outputs - first)
            for token in range(tokens):
                token_sums = wide if streams > 1 else sums + token * pitch
                for part in range(job.parts):
                    for index in range(rows if streams > 1 else 0):
                        interleaved = floats(sums + token * pitch + part * step)
                        floats(token_sums + part * step)[index] = interleaved[index * ROWS + stream]
                    for index in range(0, rows if job.bias else 0, LANES):
                        at = token_sums + part * step + 4 * index
                        bias = job.bias + bias_size * (part * job.outputs + first)
                        put(at, get(at) + read_bias(bias, index, rows))
                finish(job, slot + token, first, rows, token_sums, step)
            first += row_gap

    return worker


def _multiplier(weight_format: Format) -> Any:
    """Returns the product's inner loop for tiles."""
    widen = widener(weight_format)
    tile = wide_tile(weight_format, TOKENS)
    # Where widening is so slow that few tokens go unscaled, it is not repeated for the last ones.
    widens_once = weight_format.unscaled is not None
    assert not widens_once or TOKENS == 3  # so one or two are left, after a whole tile
    wide_one, wide_two = (wide_tile(weight_format, tokens) for tokens in (1, 2))
    block_bytes = weight_format.block_bytes
    scale_bytes = weight_format.scale_bytes
    shared = weight_format.shared_blocks
    always_packed = weight_format.paired or weight_format.amx  # AMX leaves tiles few tokens
    may_pack = block_bytes == LINE
    one, two, three, full = (packed_tile(weight_format, tokens) for tokens in (1, 2, 3, TOKENS))

    @inlined
    def multiply(
        job: Job,
        row: int,
        scales: int,
        row_gap: int,
        last: int,
        tokens: int,
        x: int,
        x_pitch: int,
        wide: int,
        out: int,
        pitch: int,
    ) -> None:
        """Multiplies a tile's rows by every token, and prefetches the next at an even pace."""
        blocks = job.inputs // BLOCK
        row_bytes = job.inputs * block_bytes // BLOCK
        weight = job.weight + row * row_bytes
        stride = row_gap * row_bytes
        tiled_tokens = tokens // TOKENS * TOKENS
        passes = (tokens + TOKENS - 1) // TOKENS
        ahead = weight + ROWS * stride
        pace = (ROWS * block_bytes + passes - 1) // passes
        gap = LINE
        if row_gap > 1:
            ahead = weight + (LEAD if passes == 1 else row_bytes)
            pace = (LINE + passes - 1) // passes
            gap = stride
        if always_packed or (may_pack and tokens <= _MAX_PACKED):
            for token in range(0, tiled_tokens, TOKENS):
                values = x + token * x_pitch
                sums = out + token * pitch
                full(
                    weight, scales, stride, last, blocks, values, x_pitch, sums, pitch,
                    ahead, pace, gap,
                )  # fmt: skip
                ahead += blocks * pace
        else:
            chunks = (blocks * BLOCK + DEPTH - 1) // DEPTH if tiled_tokens else 0
            for chunk in range(chunks):
                start, depth = chunk_bounds(blocks, chunk, chunks, shared)
                scale = scales + start * scale_bytes
                widen(weight + start * block_bytes, scale, stride, last, depth, wide)
                for token in range(0, tiled_tokens, TOKENS):
                    values = x + token * x_pitch + 4 * BLOCK * start
                    sums = out + token * pitch
                    tile(wide, depth, values, x_pitch, sums, pitch, ahead, pace, gap)
                    ahead += depth * pace
                if widens_once:
                    values = x + tiled_tokens * x_pitch + 4 * BLOCK * start
                    sums = out + tiled_tokens * pitch
                    if tokens - tiled_tokens == 1:
                        wide_one(wide, depth, values, x_pitch, sums, pitch, ahead, pace, gap)
                    elif tokens - tiled_tokens == 2:
                        wide_two(wide, depth, values, x_pitch, sums, pitch, ahead, pace, gap)
        if widens_once:
            return
        x = x + tiled_tokens * x_pitch
        out = out + tiled_tokens * pitch
        if tokens - tiled_tokens == 1:
            one(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace, gap)
        elif tokens - tiled_tokens == 2:
            two(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace, gap)
        elif TOKENS > 3 and tokens - tiled_tokens == 3:
            three(weight, scales, stride, last, blocks, x, x_pitch, out, pitch, ahead, pace, gap)

    return multiply
