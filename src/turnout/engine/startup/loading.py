"""Builds a model on its device, and loads its weights in the layouts that its kernels read."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from turnout.dispatch.op import Function, Op
from turnout.dispatch.plan import Plan
from turnout.distributed.group import Group
from turnout.engine.startup.model_setup import Model, ModelSetup, build_model
from turnout.layers.builder import Builder
from turnout.models import loader
from turnout.platforms.device import Device

logger = logging.getLogger(__name__)


def find_weights(setup: ModelSetup) -> list[Path]:
    """Returns the checkpoint's files, downloaded and checked against the config.

    Random weights need none.
    """
    if setup.config.load_format == "dummy":
        return []
    files = setup.files.weights()
    requirements = setup.with_headers(files).requirements
    rounded = loader.check_checkpoint(files, requirements.params, setup.model_config.family)
    # In either case Turnout chose the weights' dtype from the config, expecting to lose nothing.
    has_no_dtype = setup.config.dtype == "auto" and setup.model_config.dtype is None
    if rounded and (requirements.weight_dtype or has_no_dtype):
        logger.warning(
            "%d tensors, such as %s, are rounded to %s; dtype float32 would keep them whole",
            len(rounded),
            rounded[0],
            requirements.weight_dtype or requirements.dtype,
        )
    return files


def untie_if_trained(setup: ModelSetup, files: list[Path]) -> ModelSetup:
    """Returns the setup, untied if the checkpoint's LM head differs from its embedding.

    Merging an adapter that trained the head leaves tie_word_embeddings set. transformers then keeps
    both tensors.
    """
    if not setup.model_config.tie_word_embeddings:
        return setup
    if not loader.has_own_head(files, setup.requirements.params, setup.model_config.family):
        return setup
    logger.info(
        "tie_word_embeddings is set, but the checkpoint has a head of its own, which is used"
    )
    return setup.with_untied_head()


def load_weights(
    setup: ModelSetup,
    files: list[Path],
    device: Device,
    group: Group,
    progress: Callable[[float], None],
) -> Model:
    """Builds the model with the plan's kernels, and fills and repacks its weights layer by layer.

    Raises UnsupportedLayoutError if a kernel's layout cannot represent them.
    """
    requirements = setup.requirements

    def bind(op: Op[Any], spec: Any) -> Function:
        return device.activity.recorded(op, spec, setup.plan.bind(op, spec, device))

    tp = replace(requirements.tp, all_reduce=group.all_reduce, gather=group.gather)
    builder = requirements.fresh(device=device.torch, bind=bind, tp=tp)
    model = build_model(builder, setup.model_config, setup.media)

    on_loaded = _Repacker(builder, setup.plan, progress).on_loaded
    if files:
        loader.load_checkpoint(files, builder.params, setup.model_config.family, on_loaded)
    else:
        loader.load_dummy(builder.params, device.torch, tp.size > 1, on_loaded)
    return model


class _Repacker:
    """Repacks a layer's weights into its kernel's layout as soon as they are all filled."""

    def __init__(self, builder: Builder, plan: Plan, progress: Callable[[float], None]) -> None:
        self._unfilled = builder.params
        self._layers = {name: layer for layer in builder.repackable for name in layer.param_names}
        self._plan = plan
        self._progress = progress
        self._total_bytes = builder.weight_bytes
        self._filled_bytes = 0

    def on_loaded(self, name: str) -> None:
        # The param is dropped, or it would keep alive the weights that repacking replaces.
        self._filled_bytes += self._unfilled.pop(name).nbytes
        layer = self._layers.get(name)
        if layer and self._unfilled.keys().isdisjoint(layer.param_names):
            layout = self._plan.layout(layer.op, layer.spec)
            if layout:
                layout.repack(layer.spec, layer.weights)
        self._progress(self._filled_bytes / self._total_bytes)
