"""A checkpoint's tensors as layers see them: what is expected, what is there, and their values."""

from collections.abc import Callable, Mapping
from functools import cached_property
from types import EllipsisType
from typing import Any, NamedTuple, Protocol

import torch

# By their names in a safetensors header.
FLOAT_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
CHUNK_VALUES = 1 << 23  # of a weight, that are converted at one time

Shape = tuple[int, ...]
Index = slice | tuple[slice, ...] | EllipsisType


class Header(NamedTuple):
    """What a safetensors file says of one tensor."""

    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


Headers = Mapping[str, Header]  # by the model's names for the tensors


class Expected(NamedTuple):
    """The dtypes and shapes that a tensor may have in the checkpoint."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    required: bool = True

    def objection(self, header: Header) -> str | None:
        """Returns how a stored tensor differs, in words that follow its name, or None."""
        if header.dtype not in self.dtypes:
            return f"is {header.dtype}; the config implies {' or '.join(self.dtypes)}"
        if header.shape not in self.shapes:
            return f"has shape {list(header.shape)}; the config implies {list(self.shapes[0])}"
        return None


def expect(dtype: str, *shape: int, required: bool = True) -> Expected:
    """Describes a tensor that has one dtype and one shape."""
    return Expected((dtype,), (shape,), required)


def expect_floats(*shapes: Shape, required: bool = True) -> Expected:
    """Describes a tensor of any float dtype of 16 bits or more, with one of these shapes."""
    return Expected(tuple(FLOAT_DTYPES), shapes, required)


def expect_scalar(required: bool = True) -> Expected:
    """Describes a single number, in each of the shapes that libraries give one."""
    return expect_floats((1,), (), (1, 1), required=required)


class LazyTensor(NamedTuple):
    """A tensor in an open file."""

    subject: str  # how messages name it
    handle: Any  # reads a part of the tensor when it is indexed


class StoredModule:
    """Reads one module's tensors to a device. Their names follow the module's, as `weight` does.

    It may stand for a stack of experts. What it reads then has the experts as a first dimension,
    which an index does not count.
    """

    def __init__(self, tensors: Mapping[str, LazyTensor], device: torch.device) -> None:
        self.tensors = tensors
        self.device = device

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, index: Index = ...) -> torch.Tensor:
        """Returns a part of a tensor. Raises ValueError if any of its values is not finite."""
        values: torch.Tensor = self.tensors[name].handle[index].to(self.device).contiguous()
        if not _is_finite(values):
            raise self.error(name, "is damaged: it holds a value that is not finite")
        return values

    def check_finite(self, name: str) -> None:
        """Raises ValueError if the module has this tensor, and a value in it is not finite."""
        if name in self:
            self.read(name)

    def error(self, name: str, problem: str) -> ValueError:
        """Returns the error for a tensor. `problem` follows the tensor's name."""
        return ValueError(f"{self.tensors[name].subject} {problem}")

    @cached_property
    def largest_weight(self) -> torch.Tensor:
        """The largest magnitude in the whole of `weight`, or in each expert's, in float32."""
        *_, outputs, inputs = self.tensors["weight"].handle.get_shape()
        step = max(CHUNK_VALUES // inputs, 1)
        chunks = [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]
        maxima = [self.read("weight", rows).abs().amax((-2, -1)) for rows in chunks]
        return torch.stack(maxima).amax(0).float()


class ConvertedParam(Protocol):
    """Weights that are computed from some of a module's stored tensors, rather than copied."""

    @property
    def module(self) -> str:
        """The module's name in the checkpoint."""

    @property
    def tensors(self) -> Mapping[str, Expected]:
        """The stored tensors, by their names after the module's. The largest comes first."""

    @property
    def nbytes(self) -> int:
        """The memory that the weights take on this rank."""

    @property
    def device(self) -> torch.device:
        """Where the weights are."""

    def load(self, stored: StoredModule) -> None:
        """Fills the weights from the checkpoint."""

    def fill_randomly(self, generator_for: Callable[[slice], torch.Generator]) -> None:
        """Fills the weights with values for benchmarks. A run of stored rows has a generator."""


def _is_finite(values: torch.Tensor) -> bool:
    if values.dtype == torch.float8_e4m3fn:
        # It has no infinity, and NaN has every bit but the sign.
        return bool((values.view(torch.uint8) & 0x7F).max() < 0x7F)
    if values.is_floating_point():  # A NaN reaches both extremes.
        return bool(torch.stack(values.aminmax()).isfinite().all())
    return True
