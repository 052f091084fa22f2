"""Changes to Triton's interpreter, which runs the kernels where there is no GPU."""

import torch
import triton.language as tl
from triton.runtime import interpreter


def round_as_a_gpu_does():
    """It cuts float32 down to bfloat16, where a GPU rounds, and it loses subnormals."""
    convert = interpreter._convert_float

    def rounding(values, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if source.is_bf16() and target.is_fp32():
            return torch.tensor(values).view(torch.bfloat16).float().view(torch.uint32).numpy()
        return convert(values, source, target, mode)

    interpreter._convert_float = rounding


def compare_to_booleans():
    """It gives a comparison its operands' type, so a scalar's is spread as integers, which 3.9 refuses as a mask."""
    binary = interpreter.InterpreterBuilder.binary_op

    def typed(*arguments):
        result = binary(*arguments)
        return (
            interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        )

    interpreter.InterpreterBuilder.binary_op = typed


def patch_once_a_launch():
    """It patches `triton.language` again at each call of a device function, which takes a third of its time."""
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patching(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch(function)

    def launching(*arguments, **options):
        modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patching, launching
