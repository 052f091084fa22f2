"""The interpreter accepts code that the compiler does not, so CI compiles every kernel as well."""

import json

import pytest

from tests.support.processes import run_python

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("arch", "dtype", "shared_memory"),
    [
        ("sm_90", "bfloat16", 232448),
        ("sm_89", "bfloat16", 101376),
        ("sm_75", "float16", 65536),
        ("gfx942", "bfloat16", 65536),
    ],
)
def test_every_kernel_compiles_and_fits_the_chip(arch, dtype, shared_memory):
    done = run_python("-m", "tests.support.compile_ahead", arch, dtype, shared_memory)
    assert done.returncode == 0, done.stderr
    used = json.loads(done.stdout)
    names = ["rope", "prefill", "decode", "merge", "norm", "activation", "sampling"]
    assert set(used) == {f"{name}_kernel" for name in names}
    assert max(used.values()) <= shared_memory, used
