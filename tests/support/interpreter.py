"""Corrections and speed-ups for Triton's interpreter, which runs the kernels without a GPU."""

import dataclasses
import functools

import torch
import triton.language as tl
from triton.runtime import interpreter


def patch():
    """Applies every change below to this process's interpreter."""
    _round_as_a_gpu_does()
    _compare_to_booleans()
    _patch_language_once_a_launch()
    _skip_overflow_checks()
    _cache_numpy_dtypes()
    _cache_shapes()


def _round_as_a_gpu_does():
    """Rounds float32 to bfloat16. The interpreter truncates it, and loses subnormals."""
    convert = interpreter._convert_float

    def convert_with_rounding(values, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if source.is_bf16() and target.is_fp32():
            return torch.tensor(values).view(torch.bfloat16).float().view(torch.uint32).numpy()
        return convert(values, source, target, mode)

    interpreter._convert_float = convert_with_rounding


def _compare_to_booleans():
    """Makes a comparison's result boolean.

    The interpreter gives it the operands' type, so a scalar's is broadcast as integers, which
    Triton 3.9 refuses as a mask.
    """
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(*arguments):
        result = binary_op(*arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = typed_binary_op


def _patch_language_once_a_launch():
    """Patches `triton.language` once a launch for each module, and not at every function call."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_if_needed(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_if_needed
    interpreter.GridExecutor.__call__ = launch_afresh


def _skip_overflow_checks():
    """Stops each integer operation from being repeated in 64 bits.

    The result feeds a device assertion, which is dropped unless Triton is in debug mode.
    """
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _cache_numpy_dtypes():
    """Looks up each NumPy dtype once. The interpreter builds its whole table at every call."""
    look_up = interpreter._get_np_dtype
    look_up_scalar = functools.cache(look_up)

    def numpy_dtype(triton_type):
        scalar = triton_type.scalar
        return look_up(scalar) if scalar.is_ptr() else look_up_scalar(scalar)

    interpreter._get_np_dtype = numpy_dtype


def _cache_shapes():
    """Builds and validates the shape of each kind of tensor once, and not for every result."""
    init_block_type = tl.block_type.__init__
    init_tensor = tl.tensor.__init__
    block_type_fields = {}
    tensor_fields = {}

    def init_block_type_from_cache(self, element_ty, shape):
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in block_type_fields:
            init_block_type(self, element_ty, shape)
            block_type_fields[key] = dict(vars(self))
        vars(self).update(block_type_fields[key])

    def init_tensor_from_cache(self, handle, type):
        if type.name not in tensor_fields:
            init_tensor(self, None, type)
            tensor_fields[type.name] = dict(vars(self))
        vars(self).update(tensor_fields[type.name], handle=handle)

    tl.block_type.__init__ = init_block_type_from_cache
    tl.tensor.__init__ = init_tensor_from_cache
