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
def wait_for_last_dot(b: tl.tensor) -> None:
    """Waits for the `dot(a, b, acc)` of a loop's last step, before `a` is computed again.

    On Hopper, Triton 3.6 lets a 16-bit product run on into the next step, which overwrites the
    registers of `a`. Call this after loading `b`, and before loading what `a` is made from.
    """
    IS_HOPPER: tl.constexpr = cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0)
    IS_WGMMA: tl.constexpr = b.dtype.primitive_bitwidth == 16 and b.shape[1] >= 16
    if _OVERWRITES_OPERANDS and IS_HOPPER and IS_WGMMA:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)
