"""Fills a model's weights, from safetensors files or at random."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from turnout.config.family import Family
from turnout.dispatch.hashing import digest
from turnout.layers.builder import Param
from turnout.models.tensor_names import Inventory, StoredTensor, embedding_and_head, take_inventory
from turnout.ops.mxfp4_moe.format import NAN_SCALE

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_ROWS_COMPARED = 1024  # at a time, so that a head that differs is seldom read whole
logger = logging.getLogger(__name__)


def check_checkpoint(
    files: Collection[Path], slots: Mapping[str, Param], family: Family
) -> list[str]:
    """Compares the files' headers with what the model needs, and returns the tensors that loading will round."""
    embedding, head = embedding_and_head(family)
    with _open_checkpoint(files, slots, family) as (inventory, view):
        rounded = []
        for name, tensor in inventory.found.items():
            slot = (
                slots[name] if name in slots else slots[embedding]
            )  # a tied head is like the embedding
            header = view(tensor)
            _check_header(tensor, header, slot)
            if slot.destination.dtype not in (
                _FLOATS.get(header.get_dtype()),
                torch.float32,
                torch.uint8,
            ):
                rounded.append(name)
        missing = [name for name in slots if name not in inventory.found]
        if missing == [head]:
            raise ValueError(
                f"the checkpoint lacks the tensor {head}, and tie_word_embeddings is not set"
            )
        if missing:
            instead = (
                f"; it has {_some([tensor.name for tensor in inventory.unused])}"
                if inventory.unused
                else ""
            )
            raise ValueError(f"the checkpoint lacks the tensor {_some(missing)}{instead}")
        zero_biases = [
            tensor
            for tensor in inventory.intruding
            if tensor.name.endswith(".bias") and not view(tensor)[...].any()
        ]
    intruding = sorted(tensor.name for tensor in inventory.intruding if tensor not in zero_biases)
    if intruding:
        raise ValueError(
            f"the checkpoint has the tensor {_some(intruding)}, which the model in config.json has no place for; "
            "leaving it out would change the result"
        )
    unused = sorted(tensor.name for tensor in (*inventory.unused, *zero_biases))
    if unused:
        logger.warning("the config gives no use to the checkpoint's tensor %s", _some(unused))
    return rounded


def _check_header(tensor: StoredTensor, header: Any, slot: Param) -> None:
    kinds = _FLOATS if slot.destination.is_floating_point() else ("U8",)
    subject = f"{tensor.path}: tensor {tensor.name}"
    if header.get_dtype() not in kinds:
        raise ValueError(
            f"{subject} is {header.get_dtype()}; the config implies {' or '.join(kinds)}"
        )
    if header.get_shape() != list(slot.shape):
        raise ValueError(
            f"{subject} has shape {header.get_shape()}; the config implies {list(slot.shape)}"
        )


def has_own_head(files: Collection[Path], slots: Mapping[str, Param], family: Family) -> bool:
    """Returns whether a tied model's checkpoint stores a head that differs from its embedding.

    All rows count, not only this rank's, so that every rank comes to the same answer.
    """
    embedding, head = embedding_and_head(family)
    with _open_checkpoint(files, slots, family) as (inventory, view):
        if head not in inventory.found:
            return False
        embedding_rows = view(inventory.found[embedding])[...].split(_ROWS_COMPARED)
        head_rows = view(inventory.found[head])[...].split(_ROWS_COMPARED)
        return not all(map(_equal, embedding_rows, head_rows))


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.dtype != second.dtype:
        return torch.equal(first.double(), second.double())
    # Comparing bytes is several times faster than comparing 16-bit floats.
    return np.array_equal(first.view(torch.uint8).numpy(), second.view(torch.uint8).numpy())


def load_checkpoint(
    files: Collection[Path],
    slots: Mapping[str, Param],
    family: Family,
    progress: Callable[[float], None],
) -> None:
    """Each tensor goes from the mapped file straight to its final place. Other ranks' shares are not touched."""
    total = sum(slot.destination.nbytes for slot in slots.values())
    done = 0
    with _open_checkpoint(files, slots, family) as (inventory, _):
        names = {tensor: name for name, tensor in inventory.found.items() if name in slots}
    for path in files:  # one at a time, so that only one file's pages are ever mapped
        with _opened(path) as file:
            for stored in file.offset_keys():
                name = names.get(StoredTensor(path, stored))
                if name is None:
                    continue
                for there, here in slots[name].pieces:
                    slots[name].destination[here].copy_(file.get_slice(stored)[there])
                if name.endswith("_scales") and slots[name].destination.max() == NAN_SCALE:
                    raise ValueError(
                        f"{path}: tensor {name} is damaged: it holds the scale {NAN_SCALE}, which is NaN"
                    )
                done += slots[name].destination.nbytes
                progress(done / total)


def sample_checkpoint(files: Collection[Path], slots: Mapping[str, Param], family: Family) -> str:
    """A hash of each tensor's first values, which tells one fine-tune from another."""
    with _open_checkpoint(files, slots, family) as (inventory, view):
        starts = {name: view(inventory.found[name])[:1].flatten()[:64].tolist() for name in slots}
    return digest(sorted(starts.items()))


def load_dummy(slots: Mapping[str, Param], device: torch.device, split: bool = False) -> None:
    """Weights for benchmarks. Large embeddings keep tokens apart through the layers, as trained ones do."""
    generator = torch.Generator(device).manual_seed(0)
    for name, there, here in (
        (name, *piece) for name, slot in slots.items() for piece in slot.pieces
    ):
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
def _open_checkpoint(
    files: Collection[Path], slots: Mapping[str, Param], family: Family
) -> Iterator[tuple[Inventory, Callable[[StoredTensor], Any]]]:
    """Yields the checkpoint's inventory, and a function that gives a lazy view of one of its tensors."""
    with ExitStack() as stack:
        opened = {path: stack.enter_context(_opened(path)) for path in files}
        stored = [
            StoredTensor(path, name) for path, file in opened.items() for name in file.offset_keys()
        ]
        yield (
            take_inventory(stored, slots, family),
            lambda tensor: opened[tensor.path].get_slice(tensor.name),
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read {path} (is its download complete?): {error}") from error


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
