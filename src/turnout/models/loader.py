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
from turnout.layers.builder import Param, Params
from turnout.layers.quantization.dummy import WEIGHT_DEVIATION
from turnout.layers.stored import (
    FLOAT_DTYPES,
    ConvertedParam,
    Expected,
    Header,
    LazyTensor,
    StoredModule,
    expect,
    expect_floats,
)
from turnout.models.tensor_names import (
    StoredTensor,
    TensorMatch,
    candidate_names,
    match_tensors,
    tied_weight_names,
)
from turnout.ops.mxfp4_moe.format import NAN_SCALE

_ROWS_PER_COMPARISON = 1024  # A head that differs from the embedding is then seldom read whole.
_SAMPLED_VALUES = 64  # of each tensor

logger = logging.getLogger(__name__)


class _OpenCheckpoint(NamedTuple):
    """A checkpoint's open files, with their tensors matched to a model's parameters."""

    files: dict[Path, Any]
    expected: dict[str, Expected]
    match: TensorMatch

    def lazy(self, tensor: StoredTensor) -> Any:
        """Returns a handle that has the tensor's shape and dtype, and reads it only if indexed."""
        return self.files[tensor.path].get_slice(tensor.name)


def read_headers(files: Collection[Path], family: Family) -> dict[str, Header]:
    """Returns each tensor's header, under every name that the model may have for the tensor."""
    headers: dict[str, Header] = {}
    for path in files:
        with _open_file(path) as file:
            for stored_name in file.offset_keys():
                header = _header(file.get_slice(stored_name))
                headers |= dict.fromkeys(candidate_names(stored_name, family), header)
    return headers


def _header(handle: Any) -> Header:
    return Header(handle.get_dtype(), tuple(handle.get_shape()))


def _expected_tensors(params: Params) -> dict[str, Expected]:
    """Returns the tensors that fill the params, by the model's names for them."""
    expected: dict[str, Expected] = {}
    for name, param in params.items():
        if not isinstance(param, Param):
            module = param.module
            expected |= {f"{module}.{own}": each for own, each in param.tensors.items()}
        elif param.destination.is_floating_point():
            expected[name] = expect_floats(param.shape)
        else:
            expected[name] = expect("U8", *param.shape)
    return expected


def check_checkpoint(files: Collection[Path], params: Params, family: Family) -> list[str]:
    """Checks the files' headers against the model, and returns the tensors that loading will round.

    Raises ValueError for a tensor that is missing, has the wrong shape or dtype, or would change
    the result and has no place in the model.
    """
    embedding_name, _ = tied_weight_names(family)
    rounded = []
    with _open_checkpoint(files, params, family) as checkpoint:
        expected = checkpoint.expected
        for name, tensor in checkpoint.match.matched.items():
            header = _header(checkpoint.lazy(tensor))
            # The only match that is not expected is a tied model's head.
            own_name = name if name in expected else embedding_name
            objection = expected[own_name].objection(header)
            if objection:
                raise ValueError(f"{tensor.subject} {objection}")
            param = params.get(own_name)
            exact_dtypes = (FLOAT_DTYPES.get(header.dtype), torch.float32, torch.uint8)
            if isinstance(param, Param) and param.destination.dtype not in exact_dtypes:
                rounded.append(name)
        _refuse_missing_tensors(checkpoint.match, expected, family)
        _check_extra_tensors(checkpoint)
    return rounded


def _refuse_missing_tensors(
    match: TensorMatch, expected: Mapping[str, Expected], family: Family
) -> None:
    missing = [name for name in expected if expected[name].required and name not in match.matched]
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
    tower_prefixes = tuple(f"{tower.prefix}." for tower in (family.vision, family.audio) if tower)
    if all(name.startswith(tower_prefixes) for name in missing):
        message += "; language_model_only runs the model without its encoders"
    raise ValueError(message)


def _check_extra_tensors(checkpoint: _OpenCheckpoint) -> None:
    """Refuses the extra tensors that would change the result, and warns of the others."""
    matched_names = {tensor.name for tensor in checkpoint.match.matched.values()}
    refused = []
    ignored = [tensor.name for tensor in checkpoint.match.unused]
    for tensor in checkpoint.match.unexpected:
        is_zero_bias = tensor.name.endswith(".bias") and not checkpoint.lazy(tensor)[...].any()
        # AutoGPTQ gives each of its layers a bias, so those are usual.
        is_in_gptq_layer = f"{tensor.name.removesuffix('.bias')}.qweight" in matched_names
        if not is_zero_bias:
            refused.append(tensor.name)
        elif not is_in_gptq_layer:
            ignored.append(tensor.name)
    if refused:
        raise ValueError(
            f"the checkpoint has the tensor {_summarize(sorted(refused))}, which the model in "
            "config.json has no place for; leaving it out would change the result"
        )
    if ignored:
        logger.warning(
            "the config gives no use to the checkpoint's tensor %s", _summarize(sorted(ignored))
        )


def has_own_head(files: Collection[Path], params: Params, family: Family) -> bool:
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
    files: Collection[Path], params: Params, family: Family, on_loaded: Callable[[str], None]
) -> None:
    """Loads this rank's shard of every param, in the order of the files.

    `on_loaded` gets each param's name when it is filled, and may remove it from `params`. A plain
    shard is copied from the mapped file straight to its final place, and the other ranks' shards
    are never read.
    """
    with _open_checkpoint(files, params, family) as checkpoint:
        matched = checkpoint.match.matched
    param_names = {matched[_main_tensor(name, param)]: name for name, param in params.items()}

    for path in files:  # One at a time, so that few files' pages are ever mapped.
        with _open_file(path) as file:
            for stored_name in file.offset_keys():
                tensor = StoredTensor(path, stored_name)
                if tensor in param_names:
                    _load_param(params[param_names[tensor]], tensor, file, matched)
                    on_loaded(param_names[tensor])


def _main_tensor(name: str, param: Param | ConvertedParam) -> str:
    """Returns the name of a param's largest tensor."""
    return name if isinstance(param, Param) else f"{param.module}.{next(iter(param.tensors))}"


def _load_param(
    param: Param | ConvertedParam,
    tensor: StoredTensor,
    file: Any,
    matched: Mapping[str, StoredTensor],
) -> None:
    """Fills a param whose main tensor is in the open `file`. Its others may be in any file."""
    if isinstance(param, Param):
        _copy_shard(param, tensor, file)
        return
    with ExitStack() as stack:
        open_files = {tensor.path: file}
        tensors = {}
        module = param.module
        for name in param.tensors:
            stored = matched.get(f"{module}.{name}")
            if stored is None:
                continue
            if stored.path not in open_files:
                open_files[stored.path] = stack.enter_context(_open_file(stored.path))
            handle = open_files[stored.path].get_slice(stored.name)
            tensors[name] = LazyTensor(stored.subject, handle)
        param.load(StoredModule(tensors, param.device))


def _copy_shard(param: Param, tensor: StoredTensor, file: Any) -> None:
    for source, destination in param.copies:
        param.destination[destination].copy_(file.get_slice(tensor.name)[source])
    if tensor.name.endswith("_scales") and param.destination.max() == NAN_SCALE:
        raise ValueError(
            f"{tensor.subject} is damaged: it holds the scale {NAN_SCALE}, which is NaN"
        )


def sample_checkpoint(files: Collection[Path], params: Params, family: Family) -> str:
    """Returns a hash of each tensor's first values, which tells one fine-tune from another."""
    samples = []
    with _open_checkpoint(files, params, family) as checkpoint:
        for name, tensor in sorted(checkpoint.match.matched.items()):
            handle = checkpoint.lazy(tensor)
            first_row = handle[:1] if handle.get_shape() else handle[...]
            samples.append((name, first_row.flatten()[:_SAMPLED_VALUES].double().tolist()))
    return digest(samples)


def load_dummy(
    params: Params,
    device: torch.device,
    split: bool = False,
    on_loaded: Callable[[str], None] = lambda name: None,
) -> None:
    """Fills the params with random values, for benchmarks. `on_loaded` is as in `load_checkpoint`.

    `split` says that the model is split over several ranks. Each shard then has its own seed, so
    that replicated weights, such as a router's, are equal on all ranks and the others differ.
    """
    generator = torch.Generator(device).manual_seed(0)

    def seeded(name: str, shard: object) -> torch.Generator:
        return generator.manual_seed(int(digest(name, shard)[:8], 16)) if split else generator

    def fill(name: str, param: Param | ConvertedParam) -> None:
        if not isinstance(param, Param):
            param.fill_randomly(lambda shard: seeded(name, shard))
            return
        for source, destination in param.copies:
            if param.dummy_value is None:
                _fill_randomly(name, param.destination[destination], seeded(name, source))
            else:
                param.destination[destination].fill_(param.dummy_value)

    for name in list(params):
        fill(name, params[name])
        on_loaded(name)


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
        weight.normal_(std=WEIGHT_DEVIATION, generator=generator)


@contextmanager
def _open_checkpoint(
    paths: Collection[Path], params: Params, family: Family
) -> Iterator[_OpenCheckpoint]:
    with ExitStack() as stack:
        files = {path: stack.enter_context(_open_file(path)) for path in paths}
        stored = []
        for path, file in files.items():
            stored += [StoredTensor(path, name) for name in file.offset_keys()]
        expected = _expected_tensors(params)
        yield _OpenCheckpoint(files, expected, match_tensors(stored, expected, family))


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
