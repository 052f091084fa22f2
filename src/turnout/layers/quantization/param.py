"""Fills a rank's shard of one quantized layer, a chunk of rows at a time."""

from collections.abc import Callable, Iterator, Mapping

import torch

from turnout.layers.quantization.dummy import random_weight
from turnout.layers.quantization.scheme import ROW_ALIGNMENT, Scheme
from turnout.layers.sharding import Shard, slice_copies
from turnout.layers.stored import CHUNK_VALUES, Expected, StoredModule
from turnout.ops.launch import ceil_div
from turnout.ops.quantized_linear.format import CODES_PER_BYTE, INT4_ZERO, QuantizedWeight


class QuantizedParam:
    """Tells the loader which tensors one of the checkpoint's layers has, and converts them.

    `destination` is the layer's rows of a merged weight, whose groups have `group_size` inputs. It
    may be a stack of experts, which are then read and converted together.
    """

    def __init__(
        self,
        module: str,
        scheme: Scheme,
        output_shard: Shard,
        input_shard: Shard,
        destination: QuantizedWeight,
        group_size: int | None,
    ) -> None:
        self.module = module
        self.scheme = scheme
        self.output_shard = output_shard
        self.input_shard = input_shard
        self.destination = destination
        self.group_size = group_size
        self.tensors: Mapping[str, Expected] = scheme.tensors(
            output_shard.stored_size, input_shard.stored_size
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.destination if tensor is not None)

    @property
    def device(self) -> torch.device:
        return self.destination.codes.device

    def load(self, stored: StoredModule) -> None:
        self.scheme.check(stored, self.output_shard.stored_size, self.input_shard.stored_size)
        self._fill(lambda rows: self.scheme.read(stored, rows))

    def fill_randomly(self, generator_for: Callable[[slice], torch.Generator]) -> None:
        stack = self.destination.codes.shape[:-2]

        def draw(rows: slice) -> QuantizedWeight:
            shape = (*stack, _length(rows), self.input_shard.full_size)
            return random_weight(self.scheme, shape, generator_for(rows))

        self._fill(draw)

    def _fill(self, read: Callable[[slice], QuantizedWeight]) -> None:
        """Fills the destination from a function that converts a run of the checkpoint's rows."""
        shards = (self.output_shard, self.input_shard)
        if any(shard.length < shard.padded_size for shard in shards):
            for tensor in self.destination:
                if tensor is not None:
                    _as_bits(tensor).zero_()
        if self.input_shard.length == 0:
            return

        for (wanted,), (target,) in slice_copies([self.output_shard]):
            for chunk in self._chunks(wanted):
                rows = slice(max(chunk.start, wanted.start), min(chunk.stop, wanted.stop))
                source = read(chunk).rows(_shifted(rows, -chunk.start))
                destination = self.destination.rows(_shifted(rows, target.start - wanted.start))
                self._copy_scales(source, destination)
                self._copy_codes(source, destination)

    def _chunks(self, rows: slice) -> Iterator[slice]:
        """Yields aligned runs of the checkpoint's rows that cover `rows`."""
        runs_per_chunk = max(CHUNK_VALUES // (ROW_ALIGNMENT * self.input_shard.full_size), 1)
        step = runs_per_chunk * ROW_ALIGNMENT
        first = rows.start // ROW_ALIGNMENT * ROW_ALIGNMENT
        end = min(ceil_div(rows.stop, ROW_ALIGNMENT) * ROW_ALIGNMENT, self.output_shard.stored_size)
        for start in range(first, end, step):
            yield slice(start, min(start + step, end))

    def _copy_scales(self, source: QuantizedWeight, destination: QuantizedWeight) -> None:
        """Gives each of this rank's groups the scales of the stored group that it lies in."""
        shard = self.input_shard
        step = self.group_size or shard.length
        first_inputs = torch.arange(shard.start, shard.stop, step, device=self.device)
        stored_groups = first_inputs // (self.scheme.group_size or shard.full_size)
        groups = (..., slice(len(stored_groups)), slice(None))

        _as_bits(destination.scales)[groups] = _as_bits(source.scales)[..., stored_groups, :]
        if destination.zero_points is not None:
            stored = source.zero_points
            zero_points = INT4_ZERO if stored is None else stored[..., stored_groups, :]
            destination.zero_points[groups] = zero_points
        if destination.global_scales is not None and source.global_scales is not None:
            destination.global_scales.copy_(source.global_scales)

    def _copy_codes(self, source: QuantizedWeight, destination: QuantizedWeight) -> None:
        """Copies this rank's inputs, and pads them with codes that stand for zero."""
        shard = self.input_shard
        per_byte = CODES_PER_BYTE[self.scheme.weight_type]
        columns = slice(shard.start // per_byte, shard.stop // per_byte)
        codes = _as_bits(destination.codes)
        codes[..., : _length(columns)] = _as_bits(source.codes)[..., columns]

        if self.scheme.weight_type != "int4" or shard.length == shard.padded_size:
            return
        # Padding that shares the last group needs its zero point. Later groups have a scale of 0.
        zero: torch.Tensor | int = INT4_ZERO
        if destination.zero_points is not None:
            last_group = (shard.length - 1) // (self.group_size or shard.length)
            zero = destination.zero_points[..., last_group, :, None]
        codes[..., _length(columns) :] = zero | zero << 4


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an FP8 tensor as bytes, which every device can index, and any other as it is."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def _length(run: slice) -> int:
    return int(run.stop - run.start)


def _shifted(run: slice, offset: int) -> slice:
    return slice(run.start + offset, run.stop + offset)
