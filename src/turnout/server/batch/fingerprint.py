"""Identifies a model and the settings that shape its replies, so that a job never mixes two."""

import hashlib
import json
from pathlib import Path

from turnout.config.engine import EngineConfig
from turnout.output_files import model_files
from turnout.server.batch.rows import short_digest
from turnout.server.settings import ServerConfig

# The others, such as those for memory, devices and parallelism, may change when a job resumes.
_ENGINE_SETTINGS = (
    "revision",
    "load_format",
    "hf_overrides",
    "disable_sliding_window",
    "quantization",
    "quantization_config",
    "reasoning_config",
    "dtype",
    "kv_cache_dtype",
    "generation_config",
    "override_generation_config",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "seed",
)
_SERVER_SETTINGS = (
    "chat_template",
    "default_chat_template_kwargs",
    "return_tokens_as_token_ids",
    "exclude_tools_when_tool_choice_none",
)
_NUM_SAMPLES = 256
_SAMPLE_BYTES = 4096


def model_digest(engine_config: EngineConfig, config: ServerConfig) -> str:
    """Returns a digest of the model and of those settings.

    A folder counts by its content and not by its path: it may be moved, or be trained again.
    """
    files = {path.name: _sample_digest(path) for path in model_files(engine_config.model)}
    identity = {"model": files or engine_config.model}
    identity |= {name: getattr(engine_config, name) for name in _ENGINE_SETTINGS}
    identity |= {name: getattr(config, name) for name in _SERVER_SETTINGS}
    return short_digest(json.dumps(identity, sort_keys=True, default=dict).encode())


def _sample_digest(path: Path) -> str:
    """Returns a hash of a small file, or of evenly spaced samples of a large one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
