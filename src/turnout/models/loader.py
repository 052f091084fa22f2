"""Fills a model's weights, from safetensors files or with random values.

The functions take `Builder.params`, which says where each of the checkpoint's tensors goes.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from turnout.config.family import Family
from turnout.dispatch.hashing import digest
from turnout.layers.builder import Param
from turnout.models.tensor_names import StoredTensor, TensorMatch, match_tensors, tied_weight_names
from turnout.ops.mxfp4_moe.format import NAN_SCALE

# By their names in a safetensors header.
_FLOAT_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_ROWS_PER_COMPARISON = 1024  # A head that differs from the embedding is then seldom read whole.
_SAMPLED_VALUES = 64  # of each tensor

logger = logging.getLogger(__name__)


class _OpenCheckpoint(NamedTuple):
    """A checkpoint's open files, with their tensors matched to a model's parameters."""

    files: dict[Path, Any]
    match: TensorMatch

    def lazy(self, tensor: StoredTensor) -> Any:
        """Returns a handle that has the tensor's shape and dtype, and reads it only if indexed."""
        return self.files[tensor.path].get_slice(tensor.name)


def check_checkpoint(
    files: Collection[Path], params: Mapping[str, Param], family: Family
) -> list[str]:
    """Checks the files' headers against the model, and returns the tensors that loading will round.

    Raises ValueError for a tensor that is missing, has the wrong shape or dtype, or would change
    the result and has no place in the model.
    """
    embedding_name, _ = tied_weight_names(family)
    rounded = []
    with _open_checkpoint(files, params, family) as checkpoint:
        for name, tensor in checkpoint.match.matched.items():
            # The only match without a parameter is a tied model's head.
            param = params[name] if name in params else params[embedding_name]
            header = checkpoint.lazy(tensor)
            _check_header(tensor, header, param)
            stored_dtype = _FLOAT_DTYPES.get(header.get_dtype())
            if param.destination.dtype not in (stored_dtype, torch.float32, torch.uint8):
                rounded.append(name)
        _refuse_missing_tensors(checkpoint.match, params, family)
        _check_extra_tensors(checkpoint)
    return rounded


def _check_header(tensor: StoredTensor, header: Any, param: Param) -> None:
    subject = f"{tensor.path}: tensor {tensor.name}"
    allowed_dtypes = list(_FLOAT_DTYPES) if param.destination.is_floating_point() else ["U8"]
    if header.get_dtype() not in allowed_dtypes:
        raise ValueError(
            f"{subject} is {header.get_dtype()}; the config implies {' or '.join(allowed_dtypes)}"
        )
    if header.get_shape() != list(param.shape):
        raise ValueError(
            f"{subject} has shape {header.get_shape()}; the config implies {list(param.shape)}"
        )


def _refuse_missing_tensors(
    match: TensorMatch, params: Mapping[str, Param], family: Family
) -> None:
    missing = [name for name in params if name not in match.matched]
    if not missing:
        return
    _, head_name = tied_weight_names(family)
    if missing == [head_name]:
        raise ValueError(
            f"the checkpoint lacks the tensor {head_name}, and tie_word_embeddings is not set"
        )
    message = f"the checkpoint lacks the tensor {_summarize(missing)}"
    if match.unused:  # The tensors may be there under a prefix that Turnout does not know.
        message += f"; it has {_summarize([tensor.name for tensor in match.unused])}"
    raise ValueError(message)


def _check_extra_tensors(checkpoint: _OpenCheckpoint) -> None:
    """Refuses the extra tensors that would change the result, and warns of the others."""
    refused = []
    ignored = [tensor.name for tensor in checkpoint.match.unused]
    for tensor in checkpoint.match.unexpected:
        is_zero_bias = tensor.name.endswith(".bias") and not checkpoint.lazy(tensor)[...].any()
        if is_zero_bias:
            ignored.append(tensor.name)
        else:
            refused.append(tensor.name)
    if refused:
        raise ValueError(
            f"the checkpoint has the tensor {_summarize(sorted(refused))}, which the model in "
            "config.json has no place for; leaving it out would change the result"
        )
    if ignored:
        logger.warning(
            "the config gives no use to the checkpoint's tensor %s", _summarize(sorted(ignored))
        )


def has_own_head(files: Collection[Path], params: Mapping[str, Param], family: Family) -> bool:
    """Returns whether a tied model's checkpoint stores an LM head that differs from its embedding.

    All rows count, not only this rank's, so that every rank comes to the same answer.
    """
    embedding_name, head_name = tied_weight_names(family)
    with _open_checkpoint(files, params, family) as checkpoint:
        matched = checkpoint.match.matched
        if head_name not in matched:
            return False
        embedding_chunks = checkpoint.lazy(matched[embedding_name])[...].split(_ROWS_PER_COMPARISON)
        head_chunks = checkpoint.lazy(matched[head_name])[...].split(_ROWS_PER_COMPARISON)
        return not all(map(_equal, embedding_chunks, head_chunks))


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.dtype != second.dtype:
        return torch.equal(first.double(), second.double())
    # Comparing bytes is several times faster than comparing 16-bit floats.
    return np.array_equal(first.view(torch.uint8).numpy(), second.view(torch.uint8).numpy())


def load_checkpoint(
    files: Collection[Path],
    params: Mapping[str, Param],
    family: Family,
    progress: Callable[[float], None],
) -> None:
    """Loads this rank's shard of every parameter. `progress` gets the fraction that is done.

    Each shard is copied from the mapped file straight to its final place, and the other ranks'
    shards are never read.
    """
    with _open_checkpoint(files, params, family) as checkpoint:
        matched = checkpoint.match.matched
    param_names = {tensor: name for name, tensor in matched.items() if name in params}

    total_bytes = sum(param.destination.nbytes for param in params.values())
    loaded_bytes = 0
    for path in files:  # One at a time, so that only one file's pages are ever mapped.
        with _open_file(path) as file:
            for stored_name in file.offset_keys():
                name = param_names.get(StoredTensor(path, stored_name))
                if name is None:
                    continue
                param = params[name]
                for source, destination in param.copies:
                    param.destination[destination].copy_(file.get_slice(stored_name)[source])
                if name.endswith("_scales") and param.destination.max() == NAN_SCALE:
                    raise ValueError(
                        f"{path}: tensor {name} is damaged: "
                        f"it holds the scale {NAN_SCALE}, which is NaN"
                    )
                loaded_bytes += param.destination.nbytes
                progress(loaded_bytes / total_bytes)


def sample_checkpoint(files: Collection[Path], params: Mapping[str, Param], family: Family) -> str:
    """Returns a hash of each tensor's first values, which tells one fine-tune from another."""
    samples = []
    with _open_checkpoint(files, params, family) as checkpoint:
        for name in sorted(params):
            first_row = checkpoint.lazy(checkpoint.match.matched[name])[:1]
            samples.append((name, first_row.flatten()[:_SAMPLED_VALUES].tolist()))
    return digest(samples)


def load_dummy(params: Mapping[str, Param], device: torch.device, split: bool = False) -> None:
    """Fills the parameters with random values, for benchmarks.

    `split` says that the model is split over several ranks. Each shard then has its own seed, so
    that replicated weights, such as a router's, are equal on all ranks and the others differ.
    """
    generator = torch.Generator(device).manual_seed(0)
    for name, param in params.items():
        for source, destination in param.copies:
            if split:
                generator.manual_seed(int(digest(name, source)[:8], 16))
            _fill_randomly(name, param.destination[destination], generator)


def _fill_randomly(name: str, weight: torch.Tensor, generator: torch.Generator) -> None:
    """Fills a weight with values that suit its kind, which its name tells."""
    if name.endswith("bias"):
        weight.zero_()
    elif name.endswith("_blocks"):  # MXFP4 codes, drawn eight bytes at a time
        weight.view(torch.int64).random_(-(1 << 63), None, generator=generator)
    elif name.endswith("_scales"):  # MXFP4 scales of 2**-9 and 2**-8
        weight.random_(118, 120, generator=generator)
    elif "norm" in name or ".ln_" in name:
        weight.fill_(1)
    elif "embed" in name:
        # Large embeddings keep tokens apart through the layers, as trained ones do.
        weight.normal_(std=4, generator=generator)
    else:
        weight.normal_(std=0.01, generator=generator)


@contextmanager
def _open_checkpoint(
    paths: Collection[Path], params: Mapping[str, Param], family: Family
) -> Iterator[_OpenCheckpoint]:
    with ExitStack() as stack:
        files = {path: stack.enter_context(_open_file(path)) for path in paths}
        stored = []
        for path, file in files.items():
            stored += [StoredTensor(path, name) for name in file.offset_keys()]
        yield _OpenCheckpoint(files, match_tensors(stored, params, family))


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    """Maps a safetensors file. An error in reading it becomes a ValueError that names it."""
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read {path} (is its download complete?): {error}") from error


def _summarize(names: list[str]) -> str:
    """Returns the first name, and the number of the others."""
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {len(names) - 1} more"
