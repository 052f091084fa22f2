"""The supported model families, with one file for each.

To add a model:

1. Copy the closest file (`qwen3.py` is the shortest) and edit its `FAMILY`. Files are found by
   being in this folder, so there is nothing to register.
2. In its `schema`, declare every field of transformers' config class: as honoured, with its
   default; as restricted; or as inert. `config/schema.py` explains these, and
   `models/base_schemas.py` has the fields that all classes share.
3. Say what config.json does not: the names of the tensors, and the classes of the layers.
   `Family`, in `config/family.py`, lists them. `qwen2_5_vl.py` shows how to add a vision tower,
   and `qwen2_5_omni.py` an audio tower.
4. If the model has a new kind of layer, write its class in `layers/`, and name it in the family's
   `LayerClasses`, as `qwen3_5_text.py` does. One decoder serves all families, so a family has no
   forward pass.
5. Add a tiny checkpoint to `tests/support/tiny.py`. The comparisons with transformers in
   `tests/models/` then cover the family.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from turnout.config.family import Family

FAMILIES: list[Family] = [
    importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
]


def find_family(config: Mapping[str, Any]) -> Family | None:
    """Returns the family of a config.json. As in transformers, `model_type` decides."""
    model_type = config.get("model_type")
    architectures = config.get("architectures") or [None]
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
        if not model_type and architectures[0] in family.architectures:
            return family
    return None
