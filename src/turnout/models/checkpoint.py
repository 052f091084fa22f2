"""Fills a model's weights, from safetensors files or at random."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from turnout.config.family import Family
from turnout.dispatch.hashing import digest
from turnout.models.builder import Slot
from turnout.ops.mxfp4_moe.format import NAN_SCALE

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
logger = logging.getLogger(__name__)


def check_checkpoint(files: Collection[Path], slots: Mapping[str, Slot], family: Family) -> list[str]:
    """Compare the files' headers with what the model needs, and return the tensors that loading will round."""
    found: set[str] = set()
    rounded = []
    for path in files:
        with _opened(path) as file:
            names = {family.own_name(stored): stored for stored in file.offset_keys()}
            for name in sorted(names.keys() & slots.keys()):
                header, wanted = file.get_slice(names[name]), list(slots[name].shape)
                kinds = _FLOATS if slots[name].destination.is_floating_point() else ("U8",)
                if header.get_dtype() not in kinds:
                    implied = " or ".join(kinds)
                    raise ValueError(f"{path}: tensor {name} is {header.get_dtype()}; the config implies {implied}")
                if header.get_shape() != wanted:
                    raise ValueError(
                        f"{path}: tensor {name} has shape {header.get_shape()}; the config implies {wanted}"
                    )
                if slots[name].destination.dtype not in (_FLOATS.get(header.get_dtype()), torch.float32, torch.uint8):
                    rounded.append(name)
            found |= names.keys()
    if missing := [name for name in slots if name not in found]:
        raise ValueError(f"the checkpoint lacks the tensor {_some(missing)}")
    skipped = family.spare(slots)
    spare = (name for name in found - slots.keys() if not name.startswith(skipped) and not name.endswith("inv_freq"))
    if unused := sorted(spare):
        logger.warning("the config gives no use to the checkpoint's tensor %s", _some(unused))
    return rounded


def load_checkpoint(
    files: Collection[Path], slots: Mapping[str, Slot], family: Family, progress: Callable[[float], None]
) -> None:
    """Each tensor goes from the mapped file straight to its final place. Other ranks' shares are not touched."""
    total, done = sum(slot.destination.nbytes for slot in slots.values()), 0
    for path in files:
        with _opened(path) as file:
            for stored in file.offset_keys():
                if (name := family.own_name(stored)) not in slots:
                    continue
                for there, here in slots[name].pieces:
                    slots[name].destination[here].copy_(file.get_slice(stored)[there])
                if name.endswith("_scales") and slots[name].destination.max() == NAN_SCALE:
                    raise ValueError(f"{path}: tensor {name} is damaged: it holds the scale {NAN_SCALE}, which is NaN")
                done += slots[name].destination.nbytes
                progress(done / total)


def sample_checkpoint(files: Collection[Path], slots: Mapping[str, Slot], family: Family) -> str:
    """A hash of each tensor's first values, which tells one fine-tune from another."""
    starts = {}
    for path in files:
        with _opened(path) as file:
            for stored in (stored for stored in file.offset_keys() if family.own_name(stored) in slots):
                starts[family.own_name(stored)] = file.get_slice(stored)[:1].flatten()[:64].tolist()
    return digest(sorted(starts.items()))


def load_dummy(slots: Mapping[str, Slot], device: torch.device, split: bool = False) -> None:
    """Weights for benchmarks. Large embeddings keep tokens apart through the layers, as trained ones do."""
    generator = torch.Generator(device).manual_seed(0)
    for name, there, here in ((name, *piece) for name, slot in slots.items() for piece in slot.pieces):
        piece = slots[name].destination[here]
        if split:  # what several ranks hold, such as a router, must be the same on each, and the rest must not
            generator.manual_seed(int(digest(name, there)[:8], 16))
        if name.endswith("bias"):
            piece.zero_()
        elif name.endswith("_blocks"):  # eight bytes a draw
            piece.view(torch.int64).random_(-(1 << 63), None, generator=generator)
        elif name.endswith("_scales"):
            piece.random_(118, 120, generator=generator)
        elif "norm" in name or ".ln_" in name:
            piece.fill_(1)
        else:
            piece.normal_(std=4 if "embed" in name else 0.01, generator=generator)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read {path} (is its download complete?): {error}") from error


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
