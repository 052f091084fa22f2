"""A failure keeps its cause, and one that comes from the machine's state counts as transient."""

import errno
import os
import subprocess

import filelock
import pytest

from tests.support.planted import fail_to_build
from turnout.dispatch import failures

NINJA = (
    "ninja: Entering directory `/cache'\n[1/2] nvcc -Werror=all -c error.cu\nFAILED: moe.o\n"
    "moe.cu(3): warning #177-D: unused\n{}\nninja: build stopped: subcommand failed."
)


@pytest.mark.parametrize(
    ("line", "transient"),
    [
        ("Killed", True),
        ("g++: fatal error: Terminated signal terminated program cc1plus", True),
        ("ptxas fatal   : Memory allocation failure", True),
        ("c++: fatal error: Killed signal terminated program cc1plus", True),
        ("nvcc error   : 'cicc' died due to signal 9 (Kill signal)", True),
        ("FAILED: [code=137] gemm.o", True),
        ("virtual memory exhausted: Cannot allocate memory", True),
        ("fatal error: error writing to /tmp/cc.s: No space left on device", True),
        ("curl: (6) Could not resolve host: example.org", True),
        ("/bin/sh: fork: Resource temporarily unavailable", True),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_90a'", False),
        ('moe.cu(12): error: identifier "killed_rows" is undefined', False),
        ("moe.cu:1:10: fatal error: cublasLt.h: No such file or directory", False),
        ("/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", False),
        ("/usr/bin/ld: cannot find -lcuda", False),
    ],
)
def test_a_build_s_cause_is_found_among_ninja_s_output(line, transient):
    with pytest.raises(RuntimeError) as raised:
        fail_to_build(NINJA.format(line))
    description = failures.describe(raised.value)
    assert description == f"RuntimeError: Ninja build failed. Ninja output: ({line})"
    assert failures.is_transient(raised.value) == transient


def test_a_cause_after_a_long_path_is_not_cut_off():
    with pytest.raises(RuntimeError) as raised:
        fail_to_build("/folder" * 99 + "/moe.cu(12): error: no such intrinsic")
    assert failures.describe(raised.value).endswith("moe.cu(12): error: no such intrinsic)")


@pytest.mark.parametrize(
    ("cause", "transient"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), True),
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), True),
        (filelock.Timeout("build.lock"), True),
        (subprocess.TimeoutExpired("nvcc", 60), True),
        (subprocess.CalledProcessError(-9, "ptxas"), True),
        (
            subprocess.CalledProcessError(
                1, "gcc", stderr=b"cc1: out of memory allocating 65536 bytes"
            ),
            True,
        ),
        (AssertionError("Failed to get checksums.txt from bmm/checksums.txt"), True),
        (subprocess.CalledProcessError(1, "gcc"), False),
        (RuntimeError("CUDA error: the launch timed out and was terminated"), False),
        (RuntimeError("out of resource: shared memory, Required: 232448"), False),
    ],
    ids=str,
)
def test_a_cause_counts_even_where_a_library_hides_it(cause, transient):
    with pytest.raises(RuntimeError) as raised:
        try:
            raise cause
        except Exception:
            raise RuntimeError("could not build") from None
    assert failures.is_transient(raised.value) == transient
