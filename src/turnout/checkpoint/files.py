"""Finds and reads a model's files, in a local folder or on the Hugging Face Hub."""

import copy
import json
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path, PurePosixPath
from typing import Any

WEIGHTS_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHTS = "model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_DISTRIBUTED_SHARDS = "shard-?????-model-?????-of-?????.safetensors"
# The files in which quantizers keep their config, each with the `quant_method` that it is for.
QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quant_config.json": "awq",
    "quantize_config.json": "gptq",
}
# Every file that Turnout reads, except the weights. The names are whole, because a `*` would also
# match in folders that are not needed, such as original/.
_METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *QUANTIZATION_FILES,
    WEIGHTS_INDEX,
)


@dataclass(frozen=True)
class ModelFiles:
    """The files of one model.

    Everything but the weights is already in `folder`. The weights of a model on the Hub are
    downloaded only when `weights` is called, so `explain` and dummy weights need none.
    """

    name: str  # as the user gave it
    folder: Path
    on_hub: bool = False
    remote_files: frozenset[str] = frozenset()  # all that the Hub lists, if it answered
    cache_dir: Path | None = None  # in place of the Hub client's own cache
    # What readers get in place of config.json, after `hf_overrides`.
    overridden_config: dict[str, Any] | None = field(default=None, hash=False)

    @classmethod
    def find(
        cls, model: str, revision: str | None = None, download_dir: str | None = None
    ) -> "ModelFiles":
        """Returns the files in the folder `model`, or else those of that name on the Hub."""
        path = Path(model).expanduser()
        if path.is_dir():
            return cls(model, path)
        if path.exists():
            raise ValueError(f"{model} is a file; give the folder that holds config.json")
        if model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise ValueError(f"the model folder {model} does not exist")

        from turnout.checkpoint import hub  # It is slow to import.

        cache_dir = Path(download_dir).expanduser().absolute() if download_dir else None
        if cache_dir and cache_dir.exists() and not cache_dir.is_dir():
            raise ValueError(f"download_dir is {download_dir}, which is not a folder")
        repository = hub.Repository(model, cache_dir)
        folder, remote_files = hub.find_snapshot(
            repository, revision, _METADATA_FILES, _completeness
        )
        return cls(model, folder, on_hub=True, remote_files=remote_files, cache_dir=cache_dir)

    def text(self, name: str) -> str:
        """Returns a file's text, without a byte-order mark and with plain line feeds."""
        path = self.folder / name
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path} as UTF-8 text: {error}") from error

    def json(self, name: str) -> dict[str, Any]:
        """Returns the object in a JSON file, or an empty one if the model has no such file."""
        if name == "config.json" and self.overridden_config is not None:
            return copy.deepcopy(self.overridden_config)
        path = self.folder / name
        if not path.is_file():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def weights(self) -> list[Path]:
        """Returns the files that transformers would load, and downloads any that are missing."""
        self.refuse_adapter()
        self._refuse_distributed_checkpoint()
        name = self._weights_or_index_name()
        paths = self._fetch([name])
        if name.endswith(".index.json"):
            return self._fetch(self._shard_names(name))
        return paths

    def local_weights(self) -> list[Path]:
        """Returns what `weights` would, or no files if any is missing. It downloads nothing."""
        try:
            return replace(self, on_hub=False).weights()
        except ValueError:
            return []

    def refuse_adapter(self) -> None:
        """Refuses a PEFT adapter, which transformers would apply on top of the base weights."""
        if self._has(_ADAPTER_CONFIG) and any(self._has(name) for name in _ADAPTER_WEIGHTS):
            raise ValueError(
                f"{self.name} holds a PEFT adapter ({_ADAPTER_CONFIG}), which Turnout does not "
                "apply; merge it with merge_and_unload() and save the result in another folder"
            )

    def _refuse_distributed_checkpoint(self) -> None:
        """Refuses a folder with files for each rank, which transformers would prefer."""
        shard = next(self.folder.glob(_DISTRIBUTED_SHARDS), None)
        if shard is not None:
            raise ValueError(
                f"{shard} is part of a distributed checkpoint; save a consolidated one"
            )

    def _has(self, name: str) -> bool:
        return name in self.remote_files or (self.folder / name).is_file()

    def _weights_or_index_name(self) -> str:
        """Returns the name of the one weights file, or of the index of several."""
        explicit = self.json("config.json").get("transformers_weights")
        if explicit is None:
            # Saving over a sharded checkpoint leaves its index behind, so the single file wins.
            is_sharded = self._has(WEIGHTS_INDEX) and not self._has(SINGLE_WEIGHTS)
            return WEIGHTS_INDEX if is_sharded else SINGLE_WEIGHTS
        suffixes = (".safetensors", ".safetensors.index.json")
        if not _is_inside_folder(explicit) or not explicit.endswith(suffixes):
            raise ValueError(
                f"{self.name}: transformers_weights must name a safetensors file or index "
                f"in the model's folder, not {explicit!r}"
            )
        return str(explicit)

    def _shard_names(self, index_name: str) -> list[str]:
        """Returns the names of the files that an index lists."""
        weight_map = self.json(index_name).get("weight_map")
        names = list(weight_map.values()) if isinstance(weight_map, dict) else []
        # A few files hold tens of thousands of experts' tensors, so each name is checked once.
        are_strings = all(isinstance(name, str) for name in names)
        if not names or not are_strings or not all(map(_is_inside_folder, set(names))):
            raise ValueError(
                f"{self.folder / index_name}: weight_map must give each tensor's file, "
                "in the model's folder"
            )
        return sorted(set(names))

    def _fetch(self, names: list[str]) -> list[Path]:
        """Returns the paths of weights files, after downloading any that are missing."""
        paths = [self.folder / name for name in names]
        if self.on_hub and not all(path.is_file() for path in paths):
            from turnout.checkpoint import hub

            hub.download_into(hub.Repository(self.name, self.cache_dir), self.folder, names)
        for path in paths:
            if not path.is_file():
                raise ValueError(
                    f"{self.name} has no {path.name}; "
                    "Turnout reads weights in the safetensors format"
                )
        return paths


def _is_inside_folder(name: object) -> bool:
    """Returns whether a name from one of the model's files is a path within its folder."""
    if not isinstance(name, str):
        return False
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


class _Completeness(IntEnum):
    """How much of a model a cached snapshot holds."""

    LACKS_WEIGHTS = 0
    WEIGHTS = 1
    WEIGHTS_AND_TOKENIZER = 2


def _completeness(snapshot: Path) -> _Completeness:
    try:
        ModelFiles(snapshot.name, snapshot).weights()
    except ValueError:
        return _Completeness.LACKS_WEIGHTS
    if (snapshot / "tokenizer.json").is_file():
        return _Completeness.WEIGHTS_AND_TOKENIZER
    return _Completeness.WEIGHTS
