"""The matrix products that Triton kernels share."""

import triton
import triton.language as tl
from packaging.version import Version
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_OVERWRITES_OPERANDS = tl.constexpr(
    not INTERPRETED and Version(triton.__version__) < Version("3.9")
)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Returns acc + a @ b, with float32 operands kept at full precision."""
    if INTERPRETED:  # the interpreter multiplies bfloat16 values as if they were integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def dot_from_registers(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Returns acc + a @ b, for a loop that computes `a` and does not just load it.

    On Hopper, Triton 3.6 lets such a product run on into the loop's next step, which overwrites
    the registers of `a`. Reading the result, with no instruction, makes it wait.
    """
    acc = dot(a, b, acc)
    if _OVERWRITES_OPERANDS and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)
    return acc
