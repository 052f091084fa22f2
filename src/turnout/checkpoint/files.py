"""A model's files, in a local folder or on the Hugging Face Hub."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

WEIGHTS_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHTS = "model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_DISTRIBUTED_SHARDS = "shard-?????-model-?????-of-?????.safetensors"
# Whole names, because a `*` would also match in folders that are not needed, such as original/.
_DESCRIPTIONS = (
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
    WEIGHTS_INDEX,
)


@dataclass(frozen=True)
class ModelFiles:
    """Everything but the weights is in `folder`. A hub model's weights arrive when `weights` is called."""

    name: str
    folder: Path
    on_hub: bool = False
    remote_files: frozenset[str] = frozenset()  # all that the Hub lists, if it answered

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> "ModelFiles":
        path = Path(model).expanduser()
        if path.is_dir():
            return cls(model, path)
        if path.exists():
            raise ValueError(f"{model} is a file; give the folder that holds config.json")
        if model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise ValueError(f"the model folder {model} does not exist")
        from turnout.checkpoint import hub

        folder, remote_files = hub.snapshot(model, revision, _DESCRIPTIONS, _completeness)
        return cls(model, folder, on_hub=True, remote_files=remote_files)

    def text(self, name: str) -> str:
        """Returns a file's text, without a byte-order mark and with plain line feeds."""
        path = self.folder / name
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path} as UTF-8 text: {error}") from error

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if the model has no such file."""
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
        """Returns the files that transformers would load, after downloading any that are missing."""
        self.refuse_adapter()
        for shard in self.folder.glob(_DISTRIBUTED_SHARDS):  # transformers would prefer these
            raise ValueError(
                f"{shard} is part of a distributed checkpoint; save a consolidated one"
            )
        (entry,) = self._fetch([self._weights_entry()])
        if not entry.name.endswith(".index.json"):
            return [entry]
        return self._fetch(self._shard_names(str(entry.relative_to(self.folder))))

    def refuse_adapter(self) -> None:
        """Refuses a PEFT adapter, which transformers would apply on top of the base weights."""
        if self._has(_ADAPTER_CONFIG) and any(self._has(name) for name in _ADAPTER_WEIGHTS):
            raise ValueError(
                f"{self.name} holds a PEFT adapter ({_ADAPTER_CONFIG}), which Turnout does not apply; "
                "merge it with merge_and_unload() and save the result in another folder"
            )

    def _has(self, name: str) -> bool:
        return name in self.remote_files or (self.folder / name).is_file()

    def _weights_entry(self) -> str:
        """Returns the name of the one weights file, or of the index of several."""
        explicit = self.json("config.json").get("transformers_weights")
        if explicit is None:
            # Saving over a sharded checkpoint leaves its index behind, so the single file wins.
            sharded = self._has(WEIGHTS_INDEX) and not self._has(SINGLE_WEIGHTS)
            return WEIGHTS_INDEX if sharded else SINGLE_WEIGHTS
        if not _is_inside(explicit) or not explicit.endswith(
            (".safetensors", ".safetensors.index.json")
        ):
            raise ValueError(
                f"{self.name}: transformers_weights must name a safetensors file or index "
                f"in the model's folder, not {explicit!r}"
            )
        return str(explicit)

    def _shard_names(self, index: str) -> list[str]:
        weight_map = self.json(index).get("weight_map")
        if (
            not weight_map
            or not isinstance(weight_map, dict)
            or not all(map(_is_inside, weight_map.values()))
        ):
            raise ValueError(
                f"{self.folder / index}: weight_map must give each tensor's file, in the model's folder"
            )
        return sorted(set(weight_map.values()))

    def _fetch(self, names: list[str]) -> list[Path]:
        paths = [self.folder / name for name in names]
        if self.on_hub and not all(path.is_file() for path in paths):
            from turnout.checkpoint import hub

            hub.download(self.name, self.folder, names)
        for path in paths:
            if not path.is_file():
                raise ValueError(
                    f"{self.name} has no {path.name}; Turnout reads weights in the safetensors format"
                )
        return paths


def _is_inside(name: object) -> bool:
    """Returns whether a name from one of the model's files is a path within its folder."""
    return (
        isinstance(name, str) and not name.startswith("/") and ".." not in PurePosixPath(name).parts
    )


def _completeness(snapshot: Path) -> int:
    """Ranks a cached snapshot: 0 without all its weights, 1 with them, 2 with a tokenizer too."""
    try:
        ModelFiles(snapshot.name, snapshot).weights()
    except ValueError:
        return 0
    return 2 if (snapshot / "tokenizer.json").is_file() else 1
