"""Holds the stand-ins to the published wheels, which are read but never installed or imported."""

import ast
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

from tests.support import caches
from tests.vendors.aiter_forms import forms
from tests.vendors.machine import STANDINS
from tests.vendors.standins.flashinfer import formats
from turnout.ops.linear import aiter
from turnout.ops.mxfp4_moe import flashinfer_cache
from turnout.platforms.presets import preset_platform

pytestmark = pytest.mark.pypi
TEXT_SUFFIXES = (".py", ".json", ".yaml")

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
def wheel():
    """Returns the folder of a wheel's unpacked source, downloaded once and kept between runs."""

    def unpacked(requirement):
        folder = caches.persistent_folder("wheels") / requirement
        return caches.build_once(folder, lambda target: download(requirement, target))

    return unpacked


def download(requirement, target):
    """Unpacks a wheel's text files into `target`. The rest is large, and is not kept."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    platform = ["--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
    with tempfile.TemporaryDirectory() as downloads:
        subprocess.run([*pip, *platform, "--dest", downloads, requirement], check=True, timeout=600)
        (path,) = Path(downloads).glob("*.whl")
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(TEXT_SUFFIXES)]
            archive.extractall(target, names)


def definitions(source):
    """Returns a module's functions, classes and constants, by name."""
    by_name = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            by_name[node.name] = node
        elif isinstance(node, ast.Assign):
            by_name[ast.unparse(node.targets[0])] = node
    return by_name


def signature(function):
    """Returns a function's parameters as text: their names, order, kinds and defaults."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(function.args)


def exports(source):
    imports = (node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom))
    return {alias.asname or alias.name for node in imports for alias in node.names}


def members(enumeration):
    return {ast.unparse(node) for node in enumeration.body if isinstance(node, ast.Assign)}


def extracted(by_name, *names):
    """Runs just these definitions, with PyTorch alone, and returns the last."""
    nodes = [by_name[name] for name in names]
    for node in nodes:
        node.decorator_list = []
    scope = dict(torch=torch)
    exec(compile(ast.Module(nodes, []), "<wheel>", "exec"), scope)
    return scope[names[-1]]


@pytest.mark.parametrize("version", ["0.7.6.post1", "0.7.8"])
def test_the_flashinfer_stand_in_has_the_real_signatures_and_layouts(wheel, version):
    source = wheel(f"flashinfer-python=={version}")
    real = {
        file: definitions((source / f"flashinfer/{file}").read_text())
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
        (source / "flashinfer/__init__.py").read_text()
    )
    assert set(FLASHINFER["fused_moe/prepare.py"]) <= exports(
        (source / "flashinfer/fused_moe/__init__.py").read_text()
    )
    assert members(ours["SfLayout"]) == members(real["tllm_enums.py"]["SfLayout"])
    assert "Renormalize = (1,)" in members(real["tllm_enums.py"]["RoutingMethodType"])

    modules = (source / "flashinfer/jit/fused_moe.py").read_text()
    for name in ("GENERIC_MODULE", "H100_MODULE", "H20_MODULE", "H100_NAME"):
        assert f'"{getattr(flashinfer_cache, name)}"' in modules
    assert f"multi_processor_count == {flashinfer_cache.H20_PROCESSORS}" in modules
    folders = (source / "flashinfer/jit/env.py").read_text()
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
    source = wheel(f"torch-npu=={version}")
    schemas = ast.literal_eval(
        definitions((STANDINS / "torch_npu.py").read_text())["SCHEMAS"].value
    )
    functions = source / "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
    assert f"func: {schemas[version]}\n" in functions.read_text()
    custom_ops = source / "torch_npu/utils/custom_ops.py"
    assert "torch_npu.npu_mrope = torch.ops.npu.npu_mrope\n" in custom_ops.read_text()


def test_the_aiter_stand_in_has_the_real_signature_and_the_variants_cover_the_real_tiles(wheel):
    """PyPI has only this version. The others' signatures are from the tags of AMD's repository."""
    source = wheel("amd-aiter==0.1.7.post2.dev18")
    real = (source / "aiter/ops/triton/gemm_a16w16.py").read_text()
    ours = (STANDINS / "aiter/with_bias.py").read_text()
    assert signature(definitions(ours)["gemm_a16w16"]) == signature(
        definitions(real)["gemm_a16w16"]
    )

    kernel = source / "aiter/ops/triton/_triton_kernels/gemm_a16w16.py"
    assert "GRID_MN: tl.constexpr" in kernel.read_text()
    counts = aiter.variants(None, preset_platform("mi300x", add=["aiter==0.1.7.post2.dev18"]))
    files = [
        path
        for path in source.rglob("*.json")
        if re.search(r"X-GEMM-A16W16(-N.*)?\.json", path.name)
    ]
    assert files
    for file in files:
        settings = json.loads(file.read_text())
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
