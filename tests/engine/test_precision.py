"""The dtypes that a CPU gets by default."""

from dataclasses import replace

import pytest
import torch

from turnout.checkpoint.files import ModelFiles
from turnout.engine.startup.precision import Precision, choose_precision
from turnout.models.hf_config import read_model_config
from turnout.platforms.presets import PRESETS


@pytest.mark.parametrize(
    ("family", "stored", "vectors", "wanted"),
    [
        ("llama", "bfloat16", "AVX512_BF16", (torch.bfloat16, None)),
        ("llama", "bfloat16", "AVX512", (torch.float32, torch.bfloat16)),
        ("llama", "float16", "AVX512_BF16", (torch.float32, torch.float16)),
        ("llama", "float32", "AVX512_BF16", (torch.float32, None)),
        ("gpt_oss", "bfloat16", "AVX512_BF16", (torch.float32, torch.bfloat16)),
    ],
)
def test_bfloat16_is_used_only_where_it_is_the_checkpoint_s_own_and_faster(
    tiny, family, stored, vectors, wanted
):
    model = replace(read_model_config(ModelFiles.find(str(tiny(family)), None)), dtype=stored)
    platform = replace(PRESETS["cpu"], details=f"some CPU, {vectors}")
    assert choose_precision("auto", platform, model) == Precision(*wanted)
