"""A matrix product for CPUs that reads weights as they are stored and sums in float32."""

import torch

from turnout.dispatch.kernel import ANY, ANY_COUNT
from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, launcher, numba_kernel
from turnout.ops.cpu.product import Job, Product, choose_unit, multiply
from turnout.ops.launch import FLOATS
from turnout.ops.linear.op import LINEAR, LinearSpec, check_arguments
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform


def load_product(dtype: torch.dtype, weight_dtype: torch.dtype | None) -> Product:
    """Returns the product for these dtypes, which is compiled if it is not cached."""
    return Product(launcher("linear", dtype, weight_dtype or dtype, choose_unit(dtype)))


def build(spec: LinearSpec, device: Device) -> Function:
    product = load_product(spec.dtype, spec.weight_dtype)
    results = spec.results
    parts = spec.outputs // spec.results

    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        tokens = x.shape[0]
        out = x.new_empty((tokens, results))
        job = Job(
            address("x", x),
            address("weight", weight),
            address("bias", bias),
            address("out", out),
            results,
            spec.inputs,
            residual=address("residual", residual),
            parts=parts,
        )
        multiply(product, job, tokens)
        return out

    return linear


def _fastest(spec: LinearSpec, platform: Platform) -> range:
    """Returns the token counts at which this kernel is faster than PyTorch's product.

    They were measured against MKL on two Ice Lake cores, with AVX-512 and with AVX2 alone.
    """
    if spec.dtype != torch.float32:
        # PyTorch's 16-bit products are four times slower without 16-bit arithmetic.
        return ANY_COUNT
    # There is nothing to widen, or too few tokens fit in the L2 cache.
    if spec.weight_dtype is None or spec.inputs > 4096:
        return range(1, 65)
    return range(1, 513)  # three times faster at 1 token, 1.6 times at 64, level at 512


KERNEL = numba_kernel(
    op=LINEAR,
    build=build,
    fastest=_fastest,
    handles=dict(
        dtype=FLOATS,
        outputs=ANY,
        inputs=ANY,
        weight_dtype=(None, torch.bfloat16, torch.float16),
        bias=ANY,
        activation=(None, "swiglu"),
        residual=ANY,
    ),
)
