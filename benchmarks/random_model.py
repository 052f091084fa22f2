"""Makes a model's folder with no weights, which Turnout and vLLM fill with random ones.

    python random_model.py MODEL OUT_DIR [--quantize fp8|block-fp8|w4a16]

MODEL is a 16-bit model's folder or its name on the Hub, of which only the config and the tokenizer
are fetched. A folder that has no tokenizer gets a placeholder, since the workloads use token ids.
"""

import argparse
import json
import re
import shutil
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from turnout.checkpoint.files import ModelFiles
from turnout.models.hf_config import read_model_config


def compressed_tensors(storage, weights, activations=None):
    """Returns the config with which llm-compressor quantizes linear layers."""
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}
        },
    }


FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
INT4 = {"type": "int", "num_bits": 4, "symmetric": True}
QUANTIZATION_CONFIGS = {
    "fp8": compressed_tensors(
        "float-quantized",
        weights=FP8 | {"strategy": "channel", "dynamic": False},
        activations=FP8 | {"strategy": "token", "dynamic": True},
    ),
    "block-fp8": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
        "activation_scheme": "dynamic",
    },
    "w4a16": compressed_tensors(
        "pack-quantized", weights=INT4 | {"strategy": "group", "group_size": 128, "dynamic": False}
    ),
}


def quantization_config(name, model):
    """Returns a format's config, which leaves in 16 bits what published checkpoints do."""
    kept = ["lm_head"]
    for index, layer in enumerate(model.layers):
        prefix = f"{model.family.prefix}.layers.{index}"
        if layer.mlp != "dense":
            kept += [f"{prefix}.mlp.{part}" for part in ("gate", "shared_expert_gate")]
        if layer.mixer == "linear_attention":
            parts = ("conv1d", "in_proj_a", "in_proj_b")
            kept += [f"{prefix}.linear_attn.{part}" for part in parts]
    if model.vision:
        kept.append(model.family.vision.prefix)
    config = QUANTIZATION_CONFIGS[name]
    if config["quant_method"] == "fp8":
        return config | {"modules_to_not_convert": kept}
    patterns = [f"re:{re.escape(module)}(\\..*)?$" if "." in module else module for module in kept]
    return config | {"ignore": patterns}


def write_placeholder_tokenizer(folder, vocab_size):
    vocabulary = {f"<{token_id}>": token_id for token_id in range(vocab_size)}
    Tokenizer(WordLevel(vocabulary, unk_token="<0>")).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<0>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--quantize", choices=QUANTIZATION_CONFIGS, help="the checkpoint's format")
    arguments = parser.parse_args(argv)
    out = arguments.out
    if out.exists() and any(out.iterdir()):
        parser.error(f"{out} is not empty")

    try:
        files = ModelFiles.find(arguments.model, None)
        model = read_model_config(files)
    except ValueError as error:
        parser.error(str(error))
    if arguments.quantize and (model.quantization or model.audio):
        parser.error("--quantize takes a 16-bit model with no audio tower")

    out.mkdir(parents=True, exist_ok=True)
    for source in files.folder.iterdir():
        if source.suffix in (".json", ".jinja") and not source.name.endswith(".index.json"):
            shutil.copyfile(source, out / source.name)
    if not (out / "tokenizer.json").exists():
        write_placeholder_tokenizer(out, model.vocab_size)
    if arguments.quantize:
        config = json.loads((out / "config.json").read_bytes())
        config["quantization_config"] = quantization_config(arguments.quantize, model)
        (out / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
