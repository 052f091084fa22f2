"""Has ModelOpt and auto-round quantize a tiny checkpoint, and saves their layers in `records/`.

    pip install nvidia-modelopt auto-round
    python -m tests.support.quantized.record [FORMAT ...]

Each record names the version of the library that wrote it.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import modelopt.torch.quantization as mtq
import torch
import transformers as hf
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

from tests.support.quantized.formats import FORMATS, MODELOPT_KV_CACHE
from tests.support.quantized.layers import (
    Tensors,
    linear_weights,
    read_config,
    read_tensors,
    write_copy,
)
from tests.support.quantized.recorded import RECORDS, tensors_of, weight_hash
from tests.support.tiny import make_tiny, write_json


class Writer(NamedTuple):
    """How one library writes a format, and reads it back."""

    package: str
    quantize: Callable[[Path, Path], None]  # from one folder into another
    dequantize: Callable[[Tensors, torch.Size], torch.Tensor]  # a layer's tensors, and its shape


def load_model(folder: Path) -> Any:
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def run_modelopt(source: Path, folder: Path, config: dict[str, Any]) -> None:
    model = load_model(source)
    calibration_tokens = torch.arange(0, 256, 3)[None]
    mtq.quantize(model, config, forward_loop=lambda model: model(calibration_tokens))
    export_hf_checkpoint(model, export_dir=folder)


def with_fp8_kv_cache(config: dict[str, Any]) -> dict[str, Any]:
    kv_cache = mtq.FP8_KV_CFG["quant_cfg"]
    return mtq.utils.update_quant_cfg_with_kv_cache_quant(copy.deepcopy(config), kv_cache)


def run_auto_round(source: Path, folder: Path, export_format: str, **scheme: Any) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    no_tuning = dict(iters=0, disable_opt_rtn=True)
    quantizer = AutoRound(
        load_model(source), tokenizer, bits=4, device_map="cpu", **no_tuning, **scheme
    )
    quantizer.quantize_and_save(str(folder), format=export_format)


def dequantize_fp8(tensors: Tensors, shape: torch.Size) -> torch.Tensor:
    weight = FP8QTensor(shape, torch.float32, tensors["weight"])
    return weight.dequantize(scale=tensors["weight_scale"])


def dequantize_nvfp4(tensors: Tensors, shape: torch.Size) -> torch.Tensor:
    weight = NVFP4QTensor(shape, torch.float32, tensors["weight"])
    return weight.dequantize(
        scale=tensors["weight_scale"], double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
    )


def dequantize_awq(tensors: Tensors, shape: torch.Size) -> torch.Tensor:
    scales = tensors["scales"].float()
    group_size = shape[1] // len(scales)
    return dequantize_gemm(tensors["qweight"], tensors["qzeros"], scales, 4, group_size).T


def dequantize_gptq(tensors: Tensors, shape: torch.Size) -> torch.Tensor:
    outputs, inputs = shape
    group_size = int((tensors["g_idx"] == 0).sum())
    # The library's layer reads only whole groups, so a short last one is padded.
    padded_inputs = group_size * len(tensors["scales"])
    layer = QuantLinear(4, group_size, padded_inputs, outputs, bias=False).float()
    layer.qweight[: inputs // 8] = tensors["qweight"]
    layer.qzeros.copy_(tensors["qzeros"])
    layer.scales.copy_(tensors["scales"])
    return layer(torch.eye(inputs, padded_inputs)).T


def modelopt(config: dict[str, Any], dequantize: Any) -> Writer:
    return Writer("nvidia-modelopt", partial(run_modelopt, config=config), dequantize)


def auto_round(export_format: str, dequantize: Any, **scheme: Any) -> Writer:
    quantize = partial(run_auto_round, export_format=export_format, **scheme)
    return Writer("auto-round", quantize, dequantize)


WRITERS = dict(
    modelopt_fp8=modelopt(mtq.FP8_DEFAULT_CFG, dequantize_fp8),
    modelopt_kv_cache=modelopt(with_fp8_kv_cache(mtq.FP8_DEFAULT_CFG), dequantize_fp8),
    modelopt_nvfp4=modelopt(mtq.NVFP4_DEFAULT_CFG, dequantize_nvfp4),
    awq=auto_round("auto_awq", dequantize_awq, group_size=128, sym=False),
    gptq=auto_round("auto_gptq", dequantize_gptq, group_size=128, sym=True),
    gptq_asymmetric=auto_round("auto_gptq", dequantize_gptq, group_size=-1, sym=False),
)


def record(name: str, scratch: Path) -> None:
    """Writes one format's record."""
    writer = WRITERS[name]
    recipe = (FORMATS | dict(modelopt_kv_cache=MODELOPT_KV_CACHE))[name]
    tiny = make_tiny(recipe.family, scratch / "tiny", **recipe.sizes)
    weights = linear_weights(tiny)
    weights.pop("lm_head", None)
    originals = read_tensors(tiny) | {f"{layer}.weight": weights[layer] for layer in weights}
    write_copy(tiny, originals, scratch / "source")
    writer.quantize(scratch / "source", scratch / "output")
    (config_file,) = (scratch / "output").rglob("config.json")
    output = config_file.parent

    changed = {
        key: tensor
        for key, tensor in read_tensors(output).items()
        if key not in originals or tensor.dtype != originals[key].dtype
    }
    save_file(changed, RECORDS / f"{name}.safetensors")

    hashes = {}
    for layer, weight in weights.items():
        dequantized = writer.dequantize(tensors_of(layer, changed), weight.shape)
        assert (dequantized - weight).norm() < 0.2 * weight.norm(), layer
        hashes[layer] = weight_hash(dequantized)
    config = read_config(output)
    content = dict(
        written_by=f"{writer.package} {version(writer.package)}",
        config=dict(torch_dtype=config["dtype"], quantization_config=config["quantization_config"]),
        files={file.name: json.loads(file.read_text()) for file in output.glob("*quant*.json")},
        dequantized_sha256=hashes,
    )
    write_json(RECORDS / f"{name}.json", content)


if __name__ == "__main__":
    for format_name in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch_folder:
            record(format_name, Path(scratch_folder))
