"""Builds a model on its device, and loads its weights in the layouts that its kernels read."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from turnout.dispatch.op import Function, Op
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
    requirements = setup.requirements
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
    """Builds the model with the plan's kernels, fills its weights, and repacks them.

    Raises UnsupportedLayoutError if a kernel's layout cannot represent them.
    """
    requirements = setup.requirements

    def bind(op: Op[Any], spec: Any) -> Function:
        return device.activity.recorded(op, spec, setup.plan.bind(op, spec, device))

    builder = Builder(
        dtype=requirements.dtype,
        block_size=requirements.block_size,
        device=device.torch,
        bind=bind,
        tp=replace(requirements.tp, all_reduce=group.all_reduce, gather=group.gather),
        weight_dtype=requirements.weight_dtype,
    )
    model = build_model(builder, setup.model_config, setup.media)

    if files:
        loader.load_checkpoint(files, builder.params, setup.model_config.family, progress)
    else:
        loader.load_dummy(builder.params, device.torch, split=builder.tp.size > 1)
    builder.params.clear()  # or they would keep alive the weights that repacking replaces

    for op, spec, weights in builder.repackable:
        layout = setup.plan.layout(op, spec)
        if layout:
            layout.repack(spec, weights)
    return model
