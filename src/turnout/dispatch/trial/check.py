"""Compares a kernel with the float32 reference, on awkward arguments."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import Kernel, reference_kernel
from turnout.dispatch.layout import in_layout, sample_in
from turnout.dispatch.op import Op
from turnout.dispatch.trial.guards import Guards, copied, same_bits, share_memory, whole
from turnout.platforms.device import Device
from turnout.platforms.torch_calls import tensors

_TIMES_OWN_ERROR = (
    4  # the reference rounds once; a kernel may round its operands and partial sums too
)
_MIN_ROUNDING = (
    1e-4  # for float32, whose long sums differ with their order. TF32 is worse, and fails.
)
_MAX_PRIMED = 5  # tokens
_VALUES_AT_ONCE = 1 << 24


class Fault(Exception):
    """Says what the kernel did."""


class Errors(NamedTuple):
    """Both are relative to each row's largest value, so that outliers in some rows hide nothing in others."""

    worst: float
    rms: float


class Expected:
    """Awkward arguments, and what the reference makes of them in float32 and at the spec's dtype."""

    def __init__(self, op: Op[Any], spec: Any, tokens: int, device: Device) -> None:
        torch.manual_seed(tokens)
        self.op, self.tokens, self.arguments = op, tokens, op.awkward(spec, tokens, device.torch)
        plain, after = self._reference(spec, device)
        pairs = zip(self.beside_weights(self.arguments), after, strict=True)
        self.written = [not same_bits(*pair) for pair in pairs]
        self.has_result = bool(plain)
        self.plain = self.exact = [*plain, *self.outputs(after)]
        if spec.dtype != torch.float32:
            exact, after = self._reference(dataclasses.replace(spec, dtype=torch.float32), device)
            self.exact = [*exact, *self.outputs(after)]
        self.own = [
            _errors(own, wanted, own) for own, wanted in zip(self.plain, self.exact, strict=True)
        ]

    def beside_weights(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        return tensors(
            [each for index, each in enumerate(arguments) if index not in self.op.weight_arguments]
        )

    def outputs(self, found: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those of the arguments' tensors that the op writes to."""
        return [tensor for tensor, written in zip(found, self.written, strict=True) if written]

    def _reference(
        self, spec: Any, device: Device
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        def copy(row: torch.Tensor) -> torch.Tensor:
            return row.to(
                spec.dtype if row.is_floating_point() and spec.dtype == torch.float32 else None,
                copy=True,
            )

        weights = {index: self.arguments[index] for index in self.op.weight_arguments}
        others = copied(
            [None if index in weights else each for index, each in enumerate(self.arguments)], copy
        )
        arguments = tuple(weights.get(index, each) for index, each in enumerate(others))
        return tensors(
            reference_kernel(self.op).bind(spec, device)(*arguments)
        ), self.beside_weights(arguments)


def check(kernel: Kernel, spec: Any, device: Device, expected: Expected, in_graph: bool) -> float:
    """The kernel's error, or a Fault."""
    function, guards = kernel.bind(spec, device), Guards()
    before = in_layout(
        kernel.layout,
        kernel.op,
        spec,
        copied(expected.arguments) if kernel.layout else expected.arguments,
    )
    given = copied(before, guards.copy)
    # One function serves every layer, so it must keep nothing from another call.
    if expected.tokens <= max(_MAX_PRIMED, kernel.tokens.start):
        other = copied(
            sample_in(kernel.layout, kernel.op, spec, expected.tokens, device), guards.copy
        )
        with guards:
            function(*other)
    outputs, originals = (
        expected.outputs(expected.beside_weights(each)) for each in (given, before)
    )

    def restore() -> None:
        for output, original in zip(outputs, originals, strict=True):
            output.copy_(original)

    def judge(result: object) -> float:
        device.synchronize()
        if not guards.intact():
            raise Fault("writes outside its output")
        error = _compare([*tensors(result), *outputs], expected, kernel.error_bound)
        restore()
        pairs = zip(tensors(given), tensors(before), strict=True)
        if not all(
            same_bits(whole(now, torch.uint8), whole(then, torch.uint8)) for now, then in pairs
        ):
            raise Fault("writes outside its output, into its inputs")
        return error

    with guards:
        result = function(*given)
    error = judge(result)
    if expected.has_result:
        again = function(*given)
        _check_ownership(result, others=[given, again])
    if in_graph:  # a kernel on a stream of its own is not captured, and one that reads values on the host cannot be
        results, on_device = [], copied(given, lambda row: row, lists=False)
        graph = device.capture(lambda: results.append(function(*on_device)))
        restore()
        for tensor in tensors(results[-1]):
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)
        graph.replay()
        try:
            judge(results[-1])
        except Fault as fault:
            raise Fault(f"{fault} when it is replayed from a graph") from None
    return error


def _check_ownership(result: object, others: object) -> None:
    """Models keep results across calls, change them in place, and give them to kernels that take no strides."""
    if not isinstance(result, torch.Tensor):
        raise Fault(f"returns a {type(result).__name__} in place of a tensor")
    if not result.is_contiguous():
        raise Fault(f"returns a tensor that is not contiguous: its strides are {result.stride()}")
    if any(share_memory(result, other) for other in tensors(others)):
        raise Fault("returns memory that is not new: an argument or its next result has it too")


def _compare(found: list[torch.Tensor], expected: Expected, own_bound: float | None) -> float:
    if _forms(found) != _forms(expected.plain):
        raise Fault(f"gives {_forms(found) or 'nothing'} in place of {_forms(expected.plain)}")
    worst = 0.0
    for tensor, plain, exact, own in zip(
        found, expected.plain, expected.exact, expected.own, strict=True
    ):
        errors = _errors(tensor, exact, plain)
        if not math.isfinite(errors.worst):
            what = (
                "NaN, infinity or an output left unwritten"
                if tensor.is_floating_point()
                else "other integers"
            )
            raise Fault(f"returns wrong numbers: {what}")
        # A few values may round luckily in the reference, so its error counts as no less than one rounding's.
        rounding = (
            max(torch.finfo(tensor.dtype).eps, _MIN_ROUNDING) if tensor.is_floating_point() else 0
        )
        for error, reference, least in zip(errors, own, (rounding / 2, rounding / 4), strict=True):
            if error > (bound := own_bound or _TIMES_OWN_ERROR * max(reference, least)):
                raise Fault(
                    f"returns wrong numbers: an error of {error:.2g}, where {bound:.2g} is allowed"
                )
        worst = max(worst, errors.worst)
    return worst


def _forms(found: list[torch.Tensor]) -> str:
    return ", ".join(f"{each.dtype} {list(each.shape)} on {each.device.type}" for each in found)


def _errors(found: torch.Tensor, exact: torch.Tensor, plain: torch.Tensor) -> Errors:
    """Where the reference is not finite, as in a graph's padding, anything is allowed."""
    if not found.is_floating_point():
        return Errors(0.0, 0.0) if torch.equal(found, exact) else Errors(math.inf, math.inf)
    rows, step = [], max(_VALUES_AT_ONCE // max(found[0].numel(), 1), 1)
    for ours, wanted, own in zip(
        *(each.split(step) for each in (found, exact, plain)), strict=True
    ):
        free = ~(wanted.isfinite() & own.isfinite())
        both = (
            each.masked_fill(free, 0).reshape(len(each), -1)
            for each in (ours.float() - wanted, wanted.float())
        )
        rows.append(
            torch.stack(
                [
                    size
                    for each in both
                    for size in (each.abs().amax(1), each.square().sum(1).sqrt())
                ]
            )
        )
    worst, norm, largest, wanted_norm = torch.cat(rows, dim=1).cpu().double()
    scale = largest.clamp(
        min=max(largest.median().item(), 1e-30)
    )  # a short row may be small by chance
    rms = (norm / scale).norm() / (wanted_norm / scale).norm().clamp(min=1e-30)
    return Errors((worst / scale).max().item(), rms.item())
