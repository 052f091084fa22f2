"""Refuses the variables with which vLLM would reply differently, or accept less from clients.

`vllm_switches.py` has those that Turnout translates. The rest only tune vLLM, and are ignored.
"""

import math
import os
from pathlib import Path

from turnout.errors import Problems

# Each of these is refused unless it is off, for the reason given.
_CHANGE_REPLIES = {
    "VLLM_BATCH_INVARIANT": "a reply's rounding depends on the batch",
    "VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS": "instructions go into the developer message",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": "only the quantization setting converts a model",
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": "only the quantization setting converts a model",
    "VLLM_STRICT_QUANT_SCHEME": "short steps keep their activations in 16 bits",
}
# With these, a name stands for other files than the Hugging Face Hub has under it.
_CHANGE_HUB = ("VLLM_MODEL_REDIRECT_PATH", "VLLM_USE_MODELSCOPE")
# The lowest value that is accepted: vLLM's default, or Turnout's own limit if that is lower.
_REQUEST_LIMITS = {
    "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": 30,
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": 32 << 20,
    "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": 25,
    "VLLM_MAX_AUDIO_DECODE_BYTES": 256 << 20,
    "VLLM_MAX_AUDIO_DECODE_DURATION_S": 600,
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": 1024,
    "VLLM_MAX_COMPLETION_PROMPTS": 1024,
    "VLLM_MAX_IMAGE_PIXELS": 128_000_000,
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": 32,
    "VLLM_MAX_MEDIA_PREPROCESSING_BYTES": 715_827_880,
    "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": 715_827_880,
    "VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB": 32,
    "VLLM_MAX_NUM_BAD_WORDS": 128,
    "VLLM_MAX_N_SEQUENCES": 128,
    "VLLM_MAX_STOP_STRINGS": 4,
    "VLLM_MAX_STOP_TOKEN_IDS": 128,
    "VLLM_MAX_TOKENIZE_TOKENS": math.inf,
}


def check_engine_variables(model: str, problems: Problems) -> None:
    """Records each variable that would change vLLM's replies with this model."""
    for name in filter(_is_on, _CHANGE_REPLIES):
        problems.messages.append(f"{name} is not supported, so unset it; {_CHANGE_REPLIES[name]}")
    for name in filter(_is_on, _CHANGE_HUB):
        if not Path(model).expanduser().is_dir():
            problems.messages.append(f"{name} is not supported; unset it, or give a model's folder")


def check_limit_variables(problems: Problems) -> None:
    """Records each variable that tightens a limit on requests. With 0, vLLM has no such limit."""
    for name, lowest in _REQUEST_LIMITS.items():
        text = os.environ.get(name, "").strip()
        if text.replace(".", "", 1).isdecimal() and 0 < float(text) < lowest:
            problems.messages.append(
                f"{name}={text} would not be enforced, so unset it; "
                "`turnout serve --help` lists the limits that can be set"
            )


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false")
