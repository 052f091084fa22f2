"""Holds the stand-ins to the published wheels, which are downloaded and read, but neither installed nor imported."""

import ast
import json
import re
import subprocess
import sys
import zipfile

import pytest
import torch

from tests.vendors.aiter_forms import forms
from tests.vendors.machine import STANDINS
from tests.vendors.standins.flashinfer import formats
from turnout.ops.linear import aiter
from turnout.ops.mxfp4_moe import flashinfer_cache
from turnout.platforms.presets import preset_platform

pytestmark = pytest.mark.pypi

# By the file that defines each: the functions that the adapter calls.
FLASHINFER = {
    "fused_moe/core.py": ["cutlass_fused_moe", "trtllm_fp4_block_scale_moe"],
    "fused_moe/prepare.py": [
        "interleave_moe_weights_for_sm90_mixed_gemm",
        "interleave_moe_scales_for_sm90_mixed_gemm",
    ],
    "quantization/fp4_quantization.py": [
        "block_scale_interleave",
        "shuffle_matrix_a",
        "shuffle_matrix_sf_a",
    ],
    "quantization/fp8_quantization.py": ["mxfp8_quantize"],
}


@pytest.fixture
def wheel(tmp_path):
    """Downloads a wheel, and returns a reader of its files. Wheels are large, so they are deleted afterwards."""
    opened = []

    def download(requirement):
        target = [
            "--platform",
            "manylinux_2_28_x86_64",
            "--python-version",
            "3.11",
            "--only-binary",
            ":all:",
        ]
        command = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--dest",
            tmp_path,
            *target,
        ]
        subprocess.run([*command, requirement], check=True, timeout=600)
        (path,) = tmp_path.glob("*.whl")
        opened.append(archive := zipfile.ZipFile(path))

        def read(name):
            return archive.read(name).decode()

        read.names = archive.namelist()
        return read

    yield download
    for archive in opened:
        archive.close()
    for path in tmp_path.glob("*.whl"):
        path.unlink()


def definitions(source):
    """A module's functions, classes and constants, by name."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = node
    return found


def signature(function):
    """Names, order, kinds and defaults."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(function.args)


def exports(source):
    imports = (node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom))
    return {alias.asname or alias.name for node in imports for alias in node.names}


def members(enumeration):
    return {ast.unparse(node) for node in enumeration.body if isinstance(node, ast.Assign)}


def extracted(found, *names):
    """Just these definitions, run with PyTorch alone."""
    nodes = [found[name] for name in names]
    for node in nodes:
        node.decorator_list = []
    scope = dict(torch=torch)
    exec(compile(ast.Module(nodes, []), "<wheel>", "exec"), scope)
    return scope[names[-1]]


@pytest.mark.parametrize("version", ["0.7.6.post1", "0.7.8"])
def test_the_flashinfer_stand_in_has_the_real_signatures_and_layouts(wheel, version):
    read = wheel(f"flashinfer-python=={version}")
    real = {
        file: definitions(read(f"flashinfer/{file}"))
        for file in (*FLASHINFER, "utils.py", "tllm_enums.py")
    }
    ours = {}
    for file in ("formats.py", "fused_moe.py"):
        ours |= definitions((STANDINS / "flashinfer" / file).read_text())
    for file, names in FLASHINFER.items():
        assert {name: signature(ours[name]) for name in names} == {
            name: signature(real[file][name]) for name in names
        }
    assert exports((STANDINS / "flashinfer/__init__.py").read_text()) - {"CALLS"} <= exports(
        read("flashinfer/__init__.py")
    )
    assert set(FLASHINFER["fused_moe/prepare.py"]) <= exports(
        read("flashinfer/fused_moe/__init__.py")
    )
    assert members(ours["SfLayout"]) == members(real["tllm_enums.py"]["SfLayout"])
    assert "Renormalize = (1,)" in members(real["tllm_enums.py"]["RoutingMethodType"])

    modules = read("flashinfer/jit/fused_moe.py")
    for name in ("GENERIC_MODULE", "H100_MODULE", "H20_MODULE", "H100_NAME"):
        assert f'"{getattr(flashinfer_cache, name)}"' in modules
    assert f"multi_processor_count == {flashinfer_cache.H20_PROCESSORS}" in modules
    folders = read("flashinfer/jit/env.py")
    for part in (
        '"FLASHINFER_WORKSPACE_BASE"',
        '".cache" / "flashinfer"',
        '"cached_ops"',
        '"data" / "aot"',
    ):
        assert part in folders

    scales = torch.randint(256, (2, 256, 12), dtype=torch.uint8)
    fold = extracted(real["fused_moe/prepare.py"], "interleave_moe_scales_for_sm90_mixed_gemm")
    assert torch.equal(formats.interleave_moe_scales_for_sm90_mixed_gemm(scales), fold(scales))
    order = extracted(
        real["utils.py"],
        "srcToDstBlk32RowMap",
        "get_shuffle_block_size",
        "get_shuffle_matrix_a_row_indices",
    )
    assert torch.equal(formats.shuffle_matrix_a(scales[0], 128), scales[0][order(scales[0], 128)])


@pytest.mark.parametrize("version", ["2.9.0", "2.14.0"])
def test_the_torch_npu_stand_in_has_the_real_schema(wheel, version):
    read = wheel(f"torch-npu=={version}")
    schemas = ast.literal_eval(
        definitions((STANDINS / "torch_npu.py").read_text())["SCHEMAS"].value
    )
    assert f"func: {schemas[version]}\n" in read(
        "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
    )
    assert "torch_npu.npu_mrope = torch.ops.npu.npu_mrope\n" in read(
        "torch_npu/utils/custom_ops.py"
    )


def test_the_aiter_stand_in_has_the_real_signature_and_the_variants_cover_the_real_tiles(wheel):
    """PyPI has only this version. The others' signatures are from the tags of AMD's repository."""
    read = wheel("amd-aiter==0.1.7.post2.dev18")
    real = read("aiter/ops/triton/gemm_a16w16.py")
    ours = (STANDINS / "aiter/with_bias.py").read_text()
    assert signature(definitions(ours)["gemm_a16w16"]) == signature(
        definitions(real)["gemm_a16w16"]
    )

    assert "GRID_MN: tl.constexpr" in read("aiter/ops/triton/_triton_kernels/gemm_a16w16.py")
    counts = aiter.variants(None, preset_platform("mi300x", add=["aiter==0.1.7.post2.dev18"]))
    files = [name for name in read.names if re.search(r"X-GEMM-A16W16(-N.*)?\.json", name)]
    assert files
    for file in files:
        settings = json.loads(read(file))
        tiles = {
            int(key[6:]): value["BLOCK_SIZE_M"]
            for key, value in settings.items()
            if key.startswith("M_LEQ_")
        }
        if "any" in settings:
            tiles[None] = settings["any"]["BLOCK_SIZE_M"]
        most = 8192 if None in tiles else max(tiles)
        compiled = [count for count in counts if count <= most]
        assert forms(range(1, most + 1), tiles, (0, 1, 7)) <= forms(compiled, tiles, (0, 1, 7)), (
            file
        )
