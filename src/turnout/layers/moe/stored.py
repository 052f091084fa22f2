"""The layouts in which checkpoints store a layer's experts.

With E experts, hidden size H and intermediate size I, the weights under `mlp.experts` are:

    separate      0.gate_proj.weight [I, H], 0.up_proj.weight [I, H], 0.down_proj.weight [H, I], ...
    stacked       gate_up_proj [E, 2I, H], down_proj [E, H, I]
    transposed    gate_up_proj [E, H, 2I], down_proj [E, I, H]

Each is read as a stack of linear layers: a `StoredModule` whose tensors have the names and shapes
of one layer's, after a first dimension of experts. A `Scheme` then converts many experts at once.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from turnout.config.experts import ExpertsConfig
from turnout.layers.moe.stacking import stack_on_device
from turnout.layers.stored import (
    FLOAT_DTYPES,
    Expected,
    Header,
    Headers,
    Index,
    LazyTensor,
    Shape,
    StoredModule,
)

# After the name of a stacked projection. Any other tensor's own name follows an underscore.
_STACKED_SUFFIXES = {"weight": "", "weight_scale_inv": "_scale_inv"}


@dataclass(frozen=True)
class SeparateProjection:
    """One projection, of which each expert has its own tensors."""

    module: str  # the experts'
    name: str
    num_experts: int

    @property
    def layer_name(self) -> str:
        """What a quantization config calls the first expert's projection."""
        return f"{self.module}.0.{self.name}"

    def tensors(self, one_expert: Mapping[str, Expected]) -> dict[str, Expected]:
        """Returns the stored tensors by their names after the module's, given one expert's."""
        return {
            f"{expert}.{self.name}.{tensor}": expected
            for tensor, expected in one_expert.items()
            for expert in range(self.num_experts)
        }

    def headers(self, headers: Headers, tensors: Collection[str]) -> dict[str, Header]:
        """Returns the headers that the first expert has, of the tensors with these names."""
        names = {tensor: f"{self.layer_name}.{tensor}" for tensor in tensors}
        return {tensor: headers[name] for tensor, name in names.items() if name in headers}

    def check_alike(self, headers: Headers, tensors: Collection[str]) -> None:
        """Raises ValueError if an expert has one of these tensors otherwise than the first."""
        for tensor in tensors:
            first_name = f"{self.layer_name}.{tensor}"
            first = headers.get(first_name)
            if first is None:
                continue
            for expert in range(1, self.num_experts):
                name = f"{self.module}.{expert}.{self.name}.{tensor}"
                header = headers.get(name, first)  # The loader reports what is missing.
                if header != first:
                    raise ValueError(
                        f"the experts of a layer must all have one format, but {name} is {header} "
                        f"and {first_name} is {first}"
                    )

    def select(
        self, stored: StoredModule, tensors: Collection[str], experts: range
    ) -> StoredModule:
        """Returns a run of experts as a stack of layers, with those of `tensors` that it has."""
        stacks = {}
        for tensor in tensors:
            names = (f"{expert}.{self.name}.{tensor}" for expert in experts)
            parts = [stored.tensors[name] for name in names if name in stored]
            if parts:
                handle = _SeparateHandle([part.handle for part in parts], stored.device)
                stacks[tensor] = LazyTensor(parts[0].subject, handle)
        return StoredModule(stacks, stored.device)


@dataclass(frozen=True)
class StackedProjection:
    """One projection, whose tensors have the experts as their first dimension."""

    module: str  # the experts'
    name: str
    num_experts: int
    transposed: bool  # The inputs come before the outputs, in the scales too.

    @property
    def layer_name(self) -> str:
        """What a quantization config calls the projection."""
        return f"{self.module}.{self.name}"

    def tensors(self, one_expert: Mapping[str, Expected]) -> dict[str, Expected]:
        """Returns the stored tensors by their names after the module's, given one expert's."""
        tensors = {}
        for tensor, expected in one_expert.items():
            shapes = tuple((self.num_experts, *self._oriented(shape)) for shape in expected.shapes)
            tensors[self._stored_name(tensor)] = expected._replace(shapes=shapes)
        return tensors

    def headers(self, headers: Headers, tensors: Collection[str]) -> dict[str, Header]:
        """Returns the headers that one expert would have, of the tensors with these names."""
        found = {}
        for tensor in tensors:
            header = headers.get(f"{self.module}.{self._stored_name(tensor)}")
            if header:
                found[tensor] = Header(header.dtype, self._oriented(header.shape[1:]))
        return found

    def check_alike(self, headers: Headers, tensors: Collection[str]) -> None:
        """Does nothing, because the experts in one tensor cannot differ."""

    def select(
        self, stored: StoredModule, tensors: Collection[str], experts: range
    ) -> StoredModule:
        """Returns a run of experts as a stack of layers, with those of `tensors` that it has."""
        stacks = {}
        for tensor in tensors:
            whole = stored.tensors.get(self._stored_name(tensor))
            if whole:
                handle = _StackedHandle(whole.handle, experts, self.transposed, stored.device)
                stacks[tensor] = LazyTensor(whole.subject, handle)
        return StoredModule(stacks, stored.device)

    def _stored_name(self, tensor: str) -> str:
        return self.name + _STACKED_SUFFIXES.get(tensor, f"_{tensor}")

    def _oriented(self, shape: Shape) -> Shape:
        return shape[::-1] if self.transposed else shape


StoredProjection = SeparateProjection | StackedProjection


class ExpertsLayout(NamedTuple):
    """How a checkpoint stores one layer's experts."""

    gate_up: Sequence[StoredProjection]  # the gate and the up projection, or one that has both
    down: StoredProjection
    interleaved: bool = False  # The gate and up rows alternate. Otherwise the gates come first.
    bias: bool = False  # Each projection has one, in a tensor whose name ends in `_bias`.


def find_layout(
    headers: Headers | None, module: str, experts: ExpertsConfig, hidden_size: int
) -> ExpertsLayout:
    """Returns the layout that the tensors' names and shapes show. With none, it is separate."""
    headers = headers or {}
    if f"{module}.gate_up_proj" not in headers:
        gate, up, down = (
            SeparateProjection(module, name, experts.num_experts)
            for name in ("gate_proj", "up_proj", "down_proj")
        )
        return ExpertsLayout((gate, up), down)

    # Either projection may be square, but never both.
    inner = experts.intermediate_size
    shapes = {"gate_up_proj": (2 * inner, hidden_size), "down_proj": (hidden_size, inner)}
    name = "down_proj" if hidden_size == 2 * inner else "gate_up_proj"
    header = headers.get(f"{module}.{name}")
    transposed = header is not None and header.shape[1:] == shapes[name][::-1]
    return _stacked_layout(module, experts, transposed)


def gpt_oss_layout(headers: Headers | None, module: str, experts: ExpertsConfig) -> ExpertsLayout:
    """Returns the layout of gpt-oss's 16-bit experts. Raises ValueError if they are quantized."""
    for name, header in (headers or {}).items():
        if name.startswith(f"{module}.") and header.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"{name} is {header}, but gpt-oss's experts must be in MXFP4 or in 16 bits"
            )
    return _stacked_layout(module, experts, transposed=True)._replace(interleaved=True, bias=True)


def _stacked_layout(module: str, experts: ExpertsConfig, transposed: bool) -> ExpertsLayout:
    gate_up = StackedProjection(module, "gate_up_proj", experts.num_experts, transposed)
    down = StackedProjection(module, "down_proj", experts.num_experts, transposed)
    return ExpertsLayout((gate_up,), down)


@dataclass(frozen=True)
class _SeparateHandle:
    """Reads the same part of several experts' tensors, into one stack on a device."""

    handles: Sequence[Any]
    device: torch.device

    def get_shape(self) -> list[int]:
        return [len(self.handles), *self.handles[0].get_shape()]

    def __getitem__(self, index: Index) -> torch.Tensor:
        return stack_on_device([handle[index] for handle in self.handles], self.device)


@dataclass(frozen=True)
class _StackedHandle:
    """Reads the same part of a run of experts from a stacked tensor, with the outputs first."""

    handle: Any
    experts: range
    transposed: bool
    device: torch.device

    def get_shape(self) -> list[int]:
        _, *shape = self.handle.get_shape()
        return [len(self.experts), *(shape[::-1] if self.transposed else shape)]

    def __getitem__(self, index: Index) -> torch.Tensor:
        num_dims = len(self.handle.get_shape()) - 1
        slices = [] if index is ... else [index] if isinstance(index, slice) else list(index)
        slices += [slice(None)] * (num_dims - len(slices))
        is_swapped = self.transposed and num_dims == 2
        if is_swapped:
            slices.reverse()
        experts = slice(self.experts.start, self.experts.stop)
        # A GPU transposes much faster than the host.
        values: torch.Tensor = self.handle[(experts, *slices)].to(self.device)
        return values.mT if is_swapped else values
