"""Device code for prefill attention on Hopper.

It is in Gluon, because Triton cannot overlap the softmax with the products. A program has three
groups of four warps. One copies queries, keys and values to shared memory, and each of the others
computes half of a tile's rows. Tiles and their rows are numbered as in `triton_code.py`.

An FP8 cache is dequantized as it is copied, so that the computing warps do the same work for any
cache. One group cannot keep up with that, so a fourth takes the values. Heads of 256 leave no
registers for a fourth.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from turnout.ops.attention.triton_code import (
    Shape,
    first_key,
    load_gates,
    locate_tile,
    quantize_heads,
    weigh_values,
)
from turnout.ops.chain_code import wait
from turnout.ops.fp8_code import widen_fp8
from turnout.ops.gluon_names_code import load_values, sync_threads
from turnout.ops.ring_code import allocate_barriers, release, slot_of, wait_filled, wait_free

_LOG2_E = gl.constexpr(math.log2(math.e))
_THREADS = gl.constexpr(128)  # of a group
_ALIGNED = gl.constexpr(16)  # keys. Blocks and tiles begin at its multiples.


@gluon.constexpr_function
def _copiers(shape: Shape) -> int:
    """Returns the number of groups of warps that copy."""
    return 2 if shape.quantized and shape.head_dim < 256 else 1


@gluon.jit
def _channel(
    dtype: gl.constexpr,
    SLOTS: gl.constexpr,
    ROWS: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
    S: gl.constexpr,
) -> gl.tuple:
    """Allocates a ring of tiles, with a "filled" and a "free" barrier for each."""
    tiles = gl.allocate_shared_memory(
        dtype, [SLOTS, ROWS, S.head_dim], gl.NVMMASharedLayout(128, 16)
    )
    return tiles, allocate_barriers(SLOTS, WRITERS), allocate_barriers(SLOTS, READERS)


@gluon.jit
def _vectors(base: gl.tensor, starts: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Returns pointers to a head at each start.

    They are marked as aligned, because Triton 3.6 forgets that when warps are specialized.
    """
    dim = gl.arange(0, S.head_dim, gl.SliceLayout(0, starts.type.layout.parent))
    return gl.multiple_of(base + (starts[:, None] + dim[None, :]), [16, 16])


@gluon.jit
def _send(channel: gl.tuple, turn: gl.tensor, source: gl.tensor, mask: gl.tensor) -> None:
    """Starts a copy into the ring's next tile, once it is free. Masked values arrive as zeros."""
    tiles, filled, free = channel
    slot = slot_of(turn, tiles.shape[0])
    wait_free(free, turn)
    load_values(tiles.index(slot), source, mask)
    async_copy.mbarrier_arrive(filled.index(slot), increment_count=False)


@gluon.jit
def _receive(channel: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Waits until this turn's tile is filled, and returns it."""
    tiles, filled, _ = channel
    wait_filled(filled, turn)
    return tiles.index(slot_of(turn, tiles.shape[0]))


@gluon.jit
def _release(channel: gl.tuple, turn: gl.tensor) -> None:
    """Tells the copying warps that this turn's tile has been read."""
    _, _, free = channel
    release(free, turn)


@gluon.jit
def _work(batch: gl.tuple, wave: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Returns the coordinates of this program's tile in one wave.

    The longest tiles come first, and waves go back and forth, which evens out the work.
    """
    seq_lens, cu_seqlens, sequences, tiles = batch
    programs = gl.num_programs(0)
    program = gl.program_id(0)
    number = tiles - 1 - wave * programs - (programs - 1 - program if wave % 2 else program)
    tile = gl.maximum(number, 0) // S.kv_heads
    sequence, first_token, queries, first_row = locate_tile(cu_seqlens, sequences, tile, S)
    length = gl.load(seq_lens + sequence)
    cached = length - queries
    rows = queries * S.group if (number >= 0) & (length > 0) else 0
    oldest = first_key(cached + first_row // S.group, S)
    stop = gl.minimum(cached + (first_row + S.rows - 1) // S.group + 1, length)
    return sequence, number % S.kv_heads, first_token, first_row, rows, cached, oldest, stop


@gluon.jit
def _locate_keys(
    place: gl.tuple, first: gl.tensor, COUNT: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    """Returns the slots in the cache of COUNT keys from `first`, and whether each is seen."""
    table, kv_head, oldest, stop = place
    VECTOR: gl.constexpr = 16 if S.quantized else 8  # values in 16 bytes
    ACROSS: gl.constexpr = S.head_dim // VECTOR
    RUN: gl.constexpr = COUNT * ACROSS // _THREADS  # a thread's keys, which lie in one block
    KEYS: gl.constexpr = gl.BlockedLayout([RUN, VECTOR], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    RUNS: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    run = first + gl.arange(0, COUNT // RUN, gl.SliceLayout(1, RUNS)) * RUN
    block = gl.load(table + run // S.block_size, run < stop, 0)
    run_start = (block.to(gl.int64) * S.kv_heads + kv_head) * S.block_size + run % S.block_size
    in_run = gl.arange(0, RUN, gl.SliceLayout(0, RUNS))[None, :]
    slots = gl.ravel(run_start[:, None] + in_run)
    slots = gl.convert_layout(slots, gl.SliceLayout(1, KEYS), assert_trivial=True)
    key = first + gl.arange(0, COUNT, gl.SliceLayout(1, KEYS))
    return slots, (key < stop) & (key >= oldest if S.window else True)


@gluon.jit
def _staging(S: gl.constexpr) -> gl.tuple:
    """Allocates room for the codes and scales of half a tile."""
    KEYS: gl.constexpr = S.keys // 2
    ROWS: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    codes = gl.allocate_shared_memory(gl.uint8, [KEYS, S.head_dim], ROWS)
    scales = gl.allocate_shared_memory(gl.float32, [KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return codes, scales


@gluon.jit
def _stage(staging: gl.tuple, cache: gl.tuple, keys: gl.tuple, S: gl.constexpr) -> None:
    """Starts to copy the codes and scales of some keys. Masked ones arrive as zeros."""
    staged_codes, staged_scales = staging
    codes, scales = cache
    slots, seen = keys
    load_values(staged_codes, _vectors(codes, slots * S.head_dim, S), seen[:, None], ".cg")
    load_values(staged_scales, scales + slots, seen)
    async_copy.commit_group()


@gluon.jit
def _dequantize(staging: gl.tuple, target: gl.shared_memory_descriptor, S: gl.constexpr) -> None:
    """Writes the values of staged codes to half a tile."""
    KEYS: gl.constexpr = S.keys // 2
    ROWS: gl.constexpr = 16 if S.head_dim == 256 else 32  # at a time, as there are few registers
    ACROSS: gl.constexpr = S.head_dim // 8
    RUN: gl.constexpr = ROWS * ACROSS // _THREADS
    LAYOUT: gl.constexpr = gl.BlockedLayout([RUN, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    staged_codes, staged_scales = staging
    for first in gl.static_range(0, KEYS, ROWS):
        codes = staged_codes.slice(first, ROWS).load(LAYOUT)
        scales = staged_scales.slice(first, ROWS).load(gl.SliceLayout(1, LAYOUT))
        values = widen_fp8(codes, gl.float32) * scales[:, None]
        target.slice(first, ROWS).store(values.to(target.dtype))


@gluon.jit
def _send_dequantized(
    streams: gl.tuple, turn: gl.tensor, stagings: gl.tuple, place: gl.tuple, S: gl.constexpr
) -> gl.tensor:
    """Sends all the keys, or all the values, or both in turn, that a tile of queries sees.

    A stream is a channel and its cache. Half a tile of codes is on its way while the other is
    dequantized. Returns the next turn.
    """
    HALF: gl.constexpr = S.keys // 2
    _, _, oldest, stop = place
    start = oldest // _ALIGNED * _ALIGNED
    for half in gl.static_range(2):
        _stage(stagings[half], streams[0][1], _locate_keys(place, start + half * HALF, HALF, S), S)
    for first in range(start, stop, S.keys):
        for index in gl.static_range(len(streams)):
            tiles, filled, free = streams[index][0]
            slot = slot_of(turn, tiles.shape[0])
            wait_free(free, turn)
            next_cache = streams[(index + 1) % len(streams)][1]
            next_first = first + S.keys if index == len(streams) - 1 else first
            for half in gl.static_range(2):
                next_keys = _locate_keys(place, next_first + half * HALF, HALF, S)
                async_copy.wait_group(1)
                _dequantize(stagings[half], tiles.index(slot).slice(half * HALF, HALF), S)
                if half == 1:
                    fence_async_shared()
                    sync_threads()
                    mbarrier.arrive(filled.index(slot))
                _stage(stagings[half], next_cache, next_keys, S)
        turn += 1
    async_copy.wait_group(0)
    return turn


@gluon.jit
def _copy(
    channels: gl.tuple, batch: gl.tuple, sources: gl.tuple, COPIER: gl.constexpr, S: gl.constexpr
) -> None:
    """Copies this program's queries, keys and values to shared memory.

    Where there are two, copier 0 leaves the values to copier 1. Like `_compute`, each counts the
    tiles of queries that are `done`, and each `turn` of keys and values.
    """
    q, caches, block_table, q_stride, table_stride = sources
    ACROSS: gl.constexpr = S.head_dim // 8
    QUERIES: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    if S.quantized:
        stagings = (_staging(S), _staging(S))
    done = 0
    turn = 0
    for wave in range(gl.cdiv(batch[3], gl.num_programs(0))):
        sequence, kv_head, first_token, first_row, rows, _, oldest, stop = _work(batch, wave, S)
        if first_row < rows:
            for half in gl.static_range(2 if COPIER == 0 else 0):
                half_start = first_row + half * (S.rows // 2)
                row = half_start + gl.arange(0, S.rows // 2, gl.SliceLayout(1, QUERIES))
                token = (first_token + row // S.group).to(gl.int64)
                head = kv_head * S.group + row % S.group
                _send(
                    channels[half],
                    done,
                    _vectors(q, token * q_stride + head * S.q_width, S),
                    (row < rows)[:, None],
                )
            done += 1
            place = (block_table + sequence * table_stride, kv_head, oldest, stop)
            if S.quantized:
                streams: gl.tuple = ((channels[2], caches[0]), (channels[3], caches[1]))
                if _copiers(S) == 2:
                    streams = (streams[COPIER],)
                turn = _send_dequantized(streams, turn, stagings, place, S)
            else:
                for first in range(oldest // _ALIGNED * _ALIGNED, stop, S.keys):
                    slots, seen = _locate_keys(place, first, S.keys, S)
                    offsets = slots * S.head_dim
                    _send(channels[2], turn, _vectors(caches[0][0], offsets, S), seen[:, None])
                    _send(channels[3], turn, _vectors(caches[1][0], offsets, S), seen[:, None])
                    turn += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _softmax_step(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    distances: gl.tensor,
    masked: gl.tensor,
    S: gl.constexpr,
) -> gl.tuple:
    """Takes one tile of scores into the online softmax.

    `distances` says how far each row's query is past the tile's first key.
    """
    if masked:
        key = gl.arange(0, S.keys, gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = key <= distances[:, None]
        if S.window:
            visible &= key > distances[:, None] - S.window
        scores = gl.where(visible, scores, -float("inf"))
    return weigh_values(scores, S.scale, row_max, row_sum)


@gluon.jit
def _compute(
    channels: gl.tuple,
    batch: gl.tuple,
    sinks: gl.tensor,
    outputs: gl.tuple,
    HALF: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Computes and stores one half of each of this program's tiles.

    A tile's softmax runs while the tensor cores weigh the values of the one before.
    """
    ROWS: gl.constexpr = S.rows // 2
    KEYS: gl.constexpr = S.keys
    WIDTH: gl.constexpr = S.head_dim
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    q_base, q_stride, out, out_scales, scale_stride = outputs
    queries = channels[HALF]
    keys = channels[2]
    values = channels[3]
    zeros = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    done = 0
    turn = 0
    for wave in range(gl.cdiv(batch[3], gl.num_programs(0))):
        _, kv_head, first_token, first_row, rows, cached, oldest, stop = _work(batch, wave, S)
        if first_row < rows:
            first_row = first_row + HALF * ROWS
            start = oldest // _ALIGNED * _ALIGNED
            row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
            position = cached + row // S.group
            earliest = cached + first_row // S.group
            row_max = gl.full_like(row, -1e30, dtype=gl.float32)
            row_sum = gl.full_like(row, 0, dtype=gl.float32)
            if sinks is not None:
                row_max = gl.maximum(
                    gl.load(sinks + kv_head * S.group + row % S.group).to(gl.float32) * _LOG2_E,
                    row_max,
                )
                row_sum += 1
            acc = gl.zeros([ROWS, WIDTH], gl.float32, SUMS)
            q = _receive(queries, done)
            scores = warpgroup_mma(
                q, _receive(keys, turn).permute([1, 0]), zeros, use_acc=False, is_async=True
            )
            scores = warpgroup_mma_wait(0, [scores])
            _release(keys, turn)
            probs, rescale, row_max, row_sum = _softmax_step(
                scores, row_max, row_sum, position - start, True, S
            )
            weights = gl.convert_layout(probs.to(q.dtype), WEIGHTS)
            for first in range(start + S.keys, stop, S.keys):
                k = _receive(keys, turn + 1).permute([1, 0])
                scores = warpgroup_mma(q, k, zeros, use_acc=False, is_async=True)
                pending = warpgroup_mma(weights, _receive(values, turn), acc, is_async=True)
                scores = warpgroup_mma_wait(1, [scores])
                _release(keys, turn + 1)
                masked = True if S.window else first + S.keys > earliest + 1
                probs, rescale, row_max, row_sum = _softmax_step(
                    scores, row_max, row_sum, position - first, masked, S
                )
                # The values are long since there, but ptxas would otherwise wait for the product
                # first.
                _receive(values, turn)
                acc, weights = warpgroup_mma_wait(0, [pending, weights])
                _release(values, turn)
                acc *= gl.convert_layout(rescale, gl.SliceLayout(1, SUMS))[:, None]
                weights = gl.convert_layout(probs.to(q.dtype), WEIGHTS)
                turn += 1
            _release(queries, done)
            pending = warpgroup_mma(weights, _receive(values, turn), acc, is_async=True)
            acc, weights = warpgroup_mma_wait(0, [pending, weights])
            _release(values, turn)
            done = done + 1
            turn = turn + 1

            acc *= gl.convert_layout(1 / gl.maximum(row_sum, 1e-30), gl.SliceLayout(1, SUMS))[
                :, None
            ]
            in_tile = gl.arange(0, ROWS, gl.SliceLayout(1, STORED))
            stored = first_row + in_tile
            token = (first_token + stored // S.group).to(gl.int64)
            head = (token * S.kv_heads + kv_head) * S.group + stored % S.group
            result = gl.convert_layout(acc.to(q.dtype), STORED)
            if S.gated:
                q_head = kv_head * S.group + stored % S.group
                q_pointers = _vectors(q_base, token * q_stride + q_head * S.q_width, S)
                gates = load_gates(q_pointers, (stored < rows)[:, None], S)
                result = (result * gates).to(q.dtype)
            result = quantize_heads(
                result, in_tile, head, stored < rows, out_scales, scale_stride, S
            )
            gl.store(_vectors(out, head * S.head_dim, S), result, (stored < rows)[:, None])


@gluon.jit(
    do_not_specialize=["scale_stride", "table_stride", "sequences", "tiles"],
    do_not_specialize_on_alignment=["block_table"],
)
def prefill_kernel(
    q: gl.tensor,
    key_cache: gl.tensor,
    key_scales: gl.tensor,
    value_cache: gl.tensor,
    value_scales: gl.tensor,
    block_table: gl.tensor,
    seq_lens: gl.tensor,
    cu_seqlens: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    out_scales: gl.tensor,
    scale_stride: gl.tensor,
    q_stride: gl.tensor,
    table_stride: gl.tensor,
    sequences: gl.tensor,
    tiles: gl.tensor,
    S: gl.constexpr,
    STAGES: gl.constexpr,
    NEXT: gl.constexpr,
) -> None:
    """Computes prefill attention, with warps that are specialized to copy or to compute."""
    dtype: gl.constexpr = q.dtype.element_ty
    WRITERS: gl.constexpr = 1 if S.quantized else _THREADS
    channels = (  # each half of the queries, the keys, and the values
        _channel(dtype, 1, S.rows // 2, _THREADS, 1, S),
        _channel(dtype, 1, S.rows // 2, _THREADS, 1, S),
        _channel(dtype, STAGES, S.keys, WRITERS, 2, S),
        _channel(dtype, STAGES, S.keys, WRITERS, 2, S),
    )
    wait(NEXT)
    batch = (seq_lens, cu_seqlens, sequences, tiles)
    caches = ((key_cache, key_scales), (value_cache, value_scales))
    sources = (q, caches, block_table, q_stride, table_stride)
    outputs = (q, q_stride, out, out_scales, scale_stride)
    if _copiers(S) == 2:
        gl.warp_specialize(
            [
                (_compute, (channels, batch, sinks, outputs, gl.constexpr(0), S)),
                (_compute, (channels, batch, sinks, outputs, gl.constexpr(1), S)),
                (_copy, (channels, batch, sources, gl.constexpr(0), S)),
                (_copy, (channels, batch, sources, gl.constexpr(1), S)),
            ],
            [4, 4, 4],  # warps and registers, of all but the first
            [208, 48, 48],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (channels, batch, sinks, outputs, gl.constexpr(0), S)),
                (_compute, (channels, batch, sinks, outputs, gl.constexpr(1), S)),
                (_copy, (channels, batch, sources, gl.constexpr(0), S)),
            ],
            [4, 4],
            [224, 56],
        )
