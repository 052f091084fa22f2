"""Gluon functions that were renamed after Triton 3.6. The second of each is its old name."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store_tile = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
load_values = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier
