"""Checks a kernel against the float32 reference, on arguments that are made to expose bugs."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import Kernel, reference_kernel
from turnout.dispatch.layout import apply_layout, sample_arguments
from turnout.dispatch.op import Op
from turnout.dispatch.trial import quantized
from turnout.dispatch.trial.guards import (
    Guards,
    copy_arguments,
    find_changed,
    flat_storage,
    same_storage,
)
from turnout.platforms.cpu_graph import find_tensors
from turnout.platforms.device import Device

# A kernel's error may be this many times the reference's at the same dtype. The reference rounds
# once, while a kernel may round its operands and partial sums too.
_TOLERANCE_FACTOR = 4
# This stands in for float32's epsilon, because long sums differ with their order. TF32 is worse
# than this, and fails.
_MIN_EPSILON = 1e-4
_MAX_PRIMED_TOKENS = 5  # checks up to this size first call the kernel on other inputs
_VALUES_PER_CHUNK = 1 << 24  # bounds the memory that a comparison takes
_TINY = 1e-30  # keeps a divisor from zero


class KernelFault(Exception):
    """A kernel failed its check. The message says what it did, worded to follow "it"."""

    def __init__(self, message: str, *, corrupts_memory: bool = False) -> None:
        super().__init__(message)
        self.corrupts_memory = corrupts_memory  # if so, nothing in this process can be trusted


class Errors(NamedTuple):
    """The largest error of any value, and the root mean square error."""

    worst: float
    rms: float


def relative_errors(
    actual: torch.Tensor, exact: torch.Tensor, plain: torch.Tensor | None = None
) -> Errors:
    """Returns how far `actual` is from `exact`, relative to the largest value in each row.

    Going by rows keeps outliers in some rows from hiding errors in others. Integers must be equal.
    Any value is allowed where `exact` is not finite, as in a CUDA graph's padding, or where
    `plain`, the reference's result at the kernel's dtype, is not.
    """
    if not actual.is_floating_point():
        return Errors(0.0, 0.0) if torch.equal(actual, exact) else Errors(math.inf, math.inf)
    if plain is None:
        plain = exact
    rows_per_chunk = max(_VALUES_PER_CHUNK // max(actual[0].numel(), 1), 1)
    splits = [tensor.split(rows_per_chunk) for tensor in (actual, exact, plain)]
    chunks = [_row_statistics(*chunk) for chunk in zip(*splits, strict=True)]
    # Some GPUs have no float64.
    error_max, error_norm, exact_max, exact_norm = torch.cat(chunks, dim=1).cpu().double()

    # A short row may be small by chance, so no row's scale is below the median.
    scale = exact_max.clamp(min=max(exact_max.median().item(), _TINY))
    worst = (error_max / scale).max()
    rms = (error_norm / scale).norm() / (exact_norm / scale).norm().clamp(min=_TINY)
    return Errors(worst.item(), rms.item())


def _row_statistics(actual: torch.Tensor, exact: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """Returns [4, rows]: the largest magnitude and the norm of the error, and then of `exact`."""
    ignored = ~(exact.isfinite() & plain.isfinite())
    statistics = []
    for values in (actual.float() - exact, exact.float()):
        rows = values.masked_fill(ignored, 0).reshape(len(values), -1)
        statistics.append(rows.abs().amax(1))
        statistics.append(rows.square().sum(1).sqrt())
    return torch.stack(statistics)


class Expected:
    """An op's awkward arguments for a token count, and the reference's outputs for them.

    The outputs are the tensors that the op returns, followed by the arguments that it writes to.
    `plain` has them at the spec's dtype and `exact` in float32.
    """

    def __init__(self, op: Op[Any], spec: Any, tokens: int, device: Device) -> None:
        torch.manual_seed(tokens)
        self.op = op
        self.spec = spec
        self.tokens = tokens
        self.arguments = op.awkward(spec, tokens, device.torch)

        self.result, arguments_after = self._run_reference(spec, device)
        before = self._activations(self.arguments)
        after = self._activations(arguments_after)
        self._is_written = find_changed(after, before)
        self.plain = self.outputs(self.result, arguments_after)

        self.exact = self.plain
        if spec.dtype != torch.float32:
            float32_spec = dataclasses.replace(spec, dtype=torch.float32)
            self.exact = self.outputs(*self._run_reference(float32_spec, device))

        self.plain_errors = [self.errors(self.plain, index) for index in range(len(self.plain))]

    @property
    def reference_error(self) -> float:
        """The reference's largest error at the spec's dtype."""
        return max(errors.worst for errors in self.plain_errors)

    def outputs(self, result: object, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        """Returns the outputs of a call that gave `result`, on a copy of the arguments."""
        return [*find_tensors(result), *self.written_arguments(arguments)]

    def errors(self, outputs: list[torch.Tensor], index: int) -> Errors:
        """Returns the errors of one of a call's outputs. Codes may be off by a step for free."""
        if not self.holds_codes(index):
            return relative_errors(outputs[index], self.exact[index], self.plain[index])
        exact = self.dequantized(self.exact, index)
        actual = quantized.without_rounding(self.dequantized(outputs, index), exact)
        return relative_errors(actual, exact.values, self.dequantized(self.plain, index).values)

    def holds_codes(self, index: int) -> bool:
        """Returns whether an output is quantized. The next one then has its scales."""
        return bool(self.op.expand_scales) and self.plain[index].dtype in quantized.CODE_DTYPES

    def dequantized(self, outputs: list[torch.Tensor], index: int) -> quantized.Dequantized:
        """Returns the values of one of a call's outputs that holds codes."""
        assert self.op.expand_scales is not None
        scales = self.op.expand_scales(self.spec, outputs[index + 1])
        return quantized.dequantize(outputs[index], scales.float())

    def precision(self, index: int) -> torch.dtype:
        """Returns the dtype whose rounding an output may show.

        Codes and their scales may be found from values that were rounded to the spec's dtype.
        """
        is_quantized = self.holds_codes(index) or (index > 0 and self.holds_codes(index - 1))
        dtype: torch.dtype = self.spec.dtype if is_quantized else self.plain[index].dtype
        return dtype

    def written_arguments(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        """Returns those tensors in a copy of the arguments that the op writes to."""
        pairs = zip(self._activations(arguments), self._is_written, strict=True)
        return [tensor for tensor, is_written in pairs if is_written]

    def _activations(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        """Returns the tensors in all the arguments but the weights."""
        return find_tensors(self._without_weights(arguments))

    def _without_weights(self, arguments: tuple[Any, ...]) -> list[Any]:
        weight_indices = self.op.weight_arguments
        return [None if index in weight_indices else value for index, value in enumerate(arguments)]

    def _run_reference(self, spec: Any, device: Device) -> tuple[object, tuple[Any, ...]]:
        """Calls the reference on a copy of the arguments, and returns its result and that copy."""

        def copy_storage(flat: torch.Tensor) -> torch.Tensor:
            has_16_bits = flat.is_floating_point() and flat.itemsize == 2  # FP8 codes stay codes
            widen = has_16_bits and spec.dtype == torch.float32
            return flat.to(torch.float32 if widen else flat.dtype, copy=True)

        # The weights are large and only read, so they are not copied.
        arguments = copy_arguments(self._without_weights(self.arguments), copy_storage)
        for index in self.op.weight_arguments:
            arguments[index] = self.arguments[index]
        result = reference_kernel(self.op).bind(spec, device)(*arguments)
        return result, tuple(arguments)


def check(kernel: Kernel, spec: Any, device: Device, expected: Expected, in_graph: bool) -> float:
    """Returns the kernel's largest relative error, or raises KernelFault.

    With `in_graph`, it also checks a replay of the kernel from a CUDA graph.
    """
    checker = _Checker(kernel, spec, device, expected)
    if expected.tokens <= max(_MAX_PRIMED_TOKENS, kernel.tokens.start):
        checker.call_on_other_inputs()
    error = checker.check_eager_call()
    if in_graph:
        checker.check_graph_replay()
    return error


class _Checker:
    """Calls one kernel on guarded copies of the expected arguments, and verifies what it did."""

    def __init__(self, kernel: Kernel, spec: Any, device: Device, expected: Expected) -> None:
        self._kernel = kernel
        self._spec = spec
        self._device = device
        self._expected = expected
        self._function = kernel.bind(spec, device)
        self._guards = Guards()
        # Repacking may overwrite the weights, which other kernels' checks still need.
        originals = copy_arguments(expected.arguments) if kernel.layout else expected.arguments
        self._originals = apply_layout(kernel.layout, kernel.op, spec, originals)
        self._arguments = copy_arguments(self._originals, self._guards.copy)

    def call_on_other_inputs(self) -> None:
        """Calls the kernel on a sample, so that anything it keeps makes the next call wrong.

        One function serves every layer, so it must keep nothing from an earlier call.
        """
        kernel = self._kernel
        tokens = self._expected.tokens
        sample = sample_arguments(kernel.layout, kernel.op, self._spec, tokens, self._device)
        guarded_sample = copy_arguments(sample, self._guards.copy)
        with self._guards:
            self._function(*guarded_sample)

    def check_eager_call(self) -> float:
        """Verifies a plain call, and returns its error."""
        with self._guards:
            result = self._function(*self._arguments)
        error = self._verify(result)
        if find_tensors(self._expected.result):
            next_result = self._function(*self._arguments)
            _require_new_result(result, self._expected.result, [self._arguments, next_result])
        return error

    def check_graph_replay(self) -> None:
        """Verifies a replay from a CUDA graph.

        Work on a kernel's own stream is not captured, and reading values on the host cannot be.
        """
        arguments = copy_arguments(self._arguments, lambda flat: flat, drop_host_lists=True)
        results = []
        graph = self._device.capture(lambda: results.append(self._function(*arguments)))

        # Capturing ran the kernel, so wipe its outputs for the replay to write again.
        self._restore_written_arguments()
        for tensor in find_tensors(results[-1]):
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)
        graph.replay()
        try:
            self._verify(results[-1])
        except KernelFault as fault:
            message = f"{fault} when it is replayed from a graph"
            raise KernelFault(message, corrupts_memory=fault.corrupts_memory) from None

    def _verify(self, result: object) -> float:
        """Verifies the latest call, restores the arguments that it wrote, and returns its error."""
        self._device.synchronize()
        if not self._guards.intact():
            raise KernelFault("writes outside its output", corrupts_memory=True)

        outputs = self._expected.outputs(result, self._arguments)
        error = _compare(outputs, self._expected, self._kernel.error_bound)

        self._restore_written_arguments()
        if any(find_changed(_storages(self._arguments), _storages(self._originals))):
            raise KernelFault("writes outside its output, into its inputs", corrupts_memory=True)
        return error

    def _restore_written_arguments(self) -> None:
        written = self._expected.written_arguments(self._arguments)
        originals = self._expected.written_arguments(self._originals)
        for tensor, original in zip(written, originals, strict=True):
            tensor.copy_(original)


def _storages(arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    """Returns the bytes of all the memory that each tensor is a view of."""
    return [flat_storage(tensor, torch.uint8) for tensor in find_tensors(arguments)]


def _require_new_result(result: object, expected: object, others: object) -> None:
    """Raises KernelFault unless the result is laid out as expected, in memory of its own.

    Models keep results across calls, change them in place, and pass them to kernels that take no
    strides.
    """
    if not isinstance(result, type(expected)):
        wanted = "tensor" if isinstance(expected, torch.Tensor) else type(expected).__name__
        raise KernelFault(f"returns a {type(result).__name__} in place of a {wanted}")
    for tensor, model in zip(find_tensors(result), find_tensors(expected), strict=True):
        strides = tensor.stride()
        if model.is_contiguous() and not tensor.is_contiguous():
            raise KernelFault(f"returns a tensor that is not contiguous: its strides are {strides}")
        if not model.is_contiguous() and strides != model.stride():
            raise KernelFault(f"returns strides of {strides} in place of {model.stride()}")
        if any(same_storage(tensor, other) for other in find_tensors(others)):
            raise KernelFault(
                "returns memory that is not new: an argument or its next result has it too"
            )


def _compare(outputs: list[torch.Tensor], expected: Expected, error_bound: float | None) -> float:
    """Returns the largest error of the outputs, or raises KernelFault if any is out of bounds."""
    if list(map(_signature, outputs)) != list(map(_signature, expected.plain)):
        actual = _format_signatures(outputs) or "nothing"
        raise KernelFault(f"gives {actual} in place of {_format_signatures(expected.plain)}")

    worst = 0.0
    for index in range(len(outputs)):
        errors = expected.errors(outputs, index)
        precision = expected.precision(index)
        if not precision.is_floating_point and errors.worst:
            raise KernelFault("returns wrong numbers: other integers")
        if not math.isfinite(errors.worst):
            raise KernelFault("returns wrong numbers: NaN, infinity or an output left unwritten")
        if error_bound:
            bounds = Errors(error_bound, error_bound)
        else:
            bounds = _derived_bounds(precision, expected.plain_errors[index])
        for error, bound in zip(errors, bounds, strict=True):
            if error > bound:
                raise KernelFault(
                    f"returns wrong numbers: an error of {error:.2g}, where {bound:.2g} is allowed"
                )
        if expected.holds_codes(index):
            _require_unbiased(outputs, expected, index)
        worst = max(worst, errors.worst)
    return worst


def _require_unbiased(outputs: list[torch.Tensor], expected: Expected, index: int) -> None:
    """Raises KernelFault if the codes of an output are not rounded to the nearest."""
    exact = expected.dequantized(expected.exact, index)
    bias = quantized.rounding_bias(expected.dequantized(outputs, index), exact)
    if bias:
        raise KernelFault(f"returns wrong numbers: its rounding is biased by {bias:.2g} of a step")


def _derived_bounds(dtype: torch.dtype, reference: Errors) -> Errors:
    """Returns the errors that a kernel may make, given the reference's at the same dtype.

    A few values may round luckily in the reference, so its error counts as at least one rounding.
    """
    epsilon = max(torch.finfo(dtype).eps, _MIN_EPSILON) if dtype.is_floating_point else 0
    return Errors(
        worst=_TOLERANCE_FACTOR * max(reference.worst, epsilon / 2),
        rms=_TOLERANCE_FACTOR * max(reference.rms, epsilon / 4),
    )


def _signature(tensor: torch.Tensor) -> tuple[torch.dtype, list[int], str]:
    return tensor.dtype, list(tensor.shape), tensor.device.type


def _format_signatures(tensors: list[torch.Tensor]) -> str:
    signatures = map(_signature, tensors)
    return ", ".join(f"{dtype} {shape} on {device}" for dtype, shape, device in signatures)
