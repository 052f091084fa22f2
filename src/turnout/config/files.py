"""A model's files, in a local folder or on the Hugging Face Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WEIGHTS_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHTS = "model.safetensors"
_DESCRIPTIONS = (
    "*config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    WEIGHTS_INDEX,
)


@dataclass(frozen=True)
class ModelFiles:
    """Everything but the weights is in `folder`. A hub model's weights arrive when `weights` is called."""

    name: str
    folder: Path
    on_hub: bool = False

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> "ModelFiles":
        path = Path(model).expanduser()
        if path.is_dir():
            return cls(model, path)
        if path.exists():
            raise ValueError(f"{model} is a file; give the folder that holds config.json")
        if model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise ValueError(f"the model folder {model} does not exist")
        from turnout.config import hub

        return cls(model, hub.snapshot(model, revision, _DESCRIPTIONS), on_hub=True)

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
        index = self.json(WEIGHTS_INDEX).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
            raise ValueError(f"{self.folder / WEIGHTS_INDEX}: weight_map must give each tensor's file")
        names = sorted(set(index.values())) or [SINGLE_WEIGHTS]
        paths = [self.folder / name for name in names]
        if self.on_hub and not all(path.is_file() for path in paths):
            from turnout.config import hub

            hub.download(self.name, self.folder, names)
        for path in paths:
            if not path.is_file():
                raise ValueError(f"{self.name} has no {path.name}; Turnout reads weights in the safetensors format")
        return paths
