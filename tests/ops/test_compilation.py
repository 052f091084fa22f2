"""The interpreter accepts code that the compiler does not, so every kernel is compiled as well."""

import ast
import json

import pytest

from tests.support.cases import exhaustive
from tests.support.processes import ROOT, run_python
from tests.support.weight_formats import FORMATS
from turnout.ops.catalog import built_in_catalog

pytest.importorskip("triton")

from tests.support.compile_ahead import CHIPS
from tests.support.sass import overwritten_operands

ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950")
QUICK_ARCH = "sm_90"  # it has the most kernels; `make test-all` compiles for the others too
TENSOR_MEMORY = {"sm_100": 512}  # columns
THREADS = 1024
DEPENDENT_LAUNCH = ("sm_90", "sm_100", "sm_120")
GLUON = {
    "attention.gluon_hopper",
    "linear.gluon_hopper",
    "linear.gluon_hopper_prefill",
    "quantized_linear.gluon_hopper",
    "w8a8_linear.gluon_hopper",
    "w8a8_moe.gluon_hopper",
}
DTYPES = {"sm_75": ["float16", "float32,bfloat16"]}  # it has no bfloat16 arithmetic
GATHER = "turnout.ops.w8a8_moe.triton_code.gather_kernel"  # It needs FP8 tensor cores.
LEFT_OUT = {
    "sm_75": {"turnout.ops.w8a8_linear.triton_code.w8a8_kernel", GATHER},
    **{arch: {GATHER} for arch in ("sm_80", "sm_86", "gfx942")},
}
KERNELS = {
    kernel.name: kernel for kernel in built_in_catalog().kernels if kernel.libraries == ["triton"]
}


def launchable_functions(*languages):
    """Returns the device functions in `ops` that no other one calls, by name or as a `product`."""
    defined = []
    called = set()
    for path in (ROOT / "src/turnout/ops").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            for decorator in map(ast.unparse, getattr(node, "decorator_list", ())):
                if decorator.startswith(("triton.jit", "gluon.jit")):
                    defined.append((module, node.name, decorator.partition(".")[0]))
                    called |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return {
        f"{module}.{name}"
        for module, name, language in defined
        if language in languages and name not in called and not name.endswith("_product")
    }


def compile_and_check_fit(arch, *arguments):
    """Returns the launches that `compile_ahead` reports, after checking that each fits the chip."""
    done = run_python("-m", "tests.support.compile_ahead", arch, *arguments)
    assert done.returncode == 0, done.stderr
    launches = json.loads(done.stdout)
    for launch in launches:
        assert launch["shared_memory"] <= CHIPS[arch].shared_memory, launch
        assert launch["tensor_memory"] <= TENSOR_MEMORY.get(arch, 0), launch
        assert launch["threads"] <= THREADS, launch
        assert not launch["races"], launch
        assert launch["chained"] == (arch in DEPENDENT_LAUNCH), launch
        if launch["chained"]:
            assert (launch["order"][0], "store" in launch["order"]) == ("wait", True), launch
    return launches


@pytest.mark.parametrize(
    ("arch", "dtypes"),
    [
        (arch, dtypes) if arch == QUICK_ARCH else exhaustive(arch, dtypes)
        for arch in ARCHS
        for dtypes in DTYPES.get(arch, ["bfloat16"])
    ],
)
def test_every_kernel_compiles_and_fits_the_chip(arch, dtypes):
    launches = compile_and_check_fit(arch, dtypes)
    kernels = {launch["kernel"] for launch in launches}
    assert kernels == {name for name, kernel in KERNELS.items() if arch in kernel.archs}
    assert {name for name in kernels if "gluon" in name} == (GLUON if arch == "sm_90" else set())
    languages = ("triton", "gluon") if arch == "sm_90" else ("triton",)
    functions = launchable_functions(*languages) - LEFT_OUT.get(arch, set())
    assert {launch["function"] for launch in launches} == functions
    # This fails if Triton renames the field, which would make the check above say nothing.
    assert any(launch["tensor_memory"] for launch in launches) == (arch in TENSOR_MEMORY)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        *((arch, "float16" if arch == "sm_75" else "bfloat16") for arch in ARCHS),
        ("sm_86", "float16"),
        ("sm_86", "float32"),
    ],
)
def test_every_weight_format_compiles_and_fits_the_chip(arch, dtype):
    launches = compile_and_check_fit(arch, dtype, "formats")
    portable = [launch for launch in launches if launch["kernel"] == "quantized_linear.triton"]
    assert len({launch["spec"] for launch in portable}) == len(FORMATS)


@pytest.mark.parametrize("name", KERNELS)
def test_no_kernel_is_made_only_for_chips_that_are_left_out(name):
    assert any(arch in KERNELS[name].archs for arch in ARCHS)


@pytest.mark.parametrize(("num_pending", "races"), [(0, []), (1, ["LDS.64 R102, [R3]"])])
def test_an_operand_that_the_next_step_overwrites_is_a_race(num_pending, races):
    sass = f"""
        /*0000*/ LDS.64 R102, [R3] ;
        /*0010*/ HGMMA.64x128x16.F32.BF16 R24, R100, gdesc[UR20], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {num_pending:#x} ;
        /*0030*/ @P4 BRA 0x0 ;
    """
    assert overwritten_operands(sass) == races
