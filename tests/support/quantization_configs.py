"""The `quantization_config` of each format, for models that have no weights."""

import json
import shutil

FP8_WEIGHTS = dict(num_bits=8, type="float", strategy="channel", symmetric=True, dynamic=False)
INT8_WEIGHTS = dict(FP8_WEIGHTS, type="int")
INT4_WEIGHTS = dict(INT8_WEIGHTS, num_bits=4, strategy="group", group_size=32)
NVFP4_WEIGHTS = dict(FP8_WEIGHTS, num_bits=4, strategy="tensor_group", group_size=16)
FP8_TOKENS = dict(num_bits=8, type="float", strategy="token", dynamic=True)
INT8_TOKENS = dict(FP8_TOKENS, type="int")


def compressed(storage, weights, activations=None, targets=("Linear",), **changes):
    """Returns a config of compressed-tensors with one group."""
    group = dict(targets=list(targets), weights=weights, input_activations=activations)
    config = dict(
        quant_method="compressed-tensors",
        format=f"{storage}-quantized",
        config_groups=dict(group_0=group),
        ignore=["lm_head"],
    )
    return config | changes


def w4a16(**changes):
    """Returns the config of W4A16, with changes to its weights."""
    return compressed("pack", INT4_WEIGHTS | changes)


CONFIGS = dict(
    fp8_block=dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128]),
    fp8_tensor=dict(quant_method="fp8", activation_scheme="static"),
    ct_fp8=compressed("float", FP8_WEIGHTS, FP8_TOKENS),
    ct_w8a8=compressed("int", INT8_WEIGHTS, INT8_TOKENS),
    ct_w4a16=w4a16(),
    ct_w4a16_asymmetric=w4a16(symmetric=False),
    ct_nvfp4=compressed("nvfp4-pack", NVFP4_WEIGHTS),
    modelopt_fp8=dict(quant_method="modelopt", quant_algo="FP8", ignore=["lm_head"]),
    modelopt_nvfp4=dict(quant_method="modelopt", quant_algo="NVFP4", ignore=["lm_head"]),
    awq=dict(quant_method="awq", bits=4, group_size=128, zero_point=True, version="gemm"),
    gptq=dict(quant_method="gptq", bits=4, group_size=128, sym=True, desc_act=False),
)


def weightless(source, folder, quantization_config, **changes):
    """Returns a copy of a checkpoint with another config, and without its weights."""
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True
    )
    config = json.loads((source / "config.json").read_text())
    config |= dict(changes, quantization_config=quantization_config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def products_by_role(setup):
    """Returns the specs of a setup's quantized products, whose activations are not quantized."""
    uses = setup.requirements.op_uses
    return {use.role: use.spec for use in uses if use.op.name == "quantized_linear"}
