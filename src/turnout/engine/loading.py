"""Builds a model on its device and fills its weights, in the layouts that the plan's kernels read."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Function, Op
from turnout.distributed.group import Group
from turnout.engine.setup import Model, ModelSetup, build_model
from turnout.layers.builder import Builder
from turnout.models import loader
from turnout.platforms.device import Device

logger = logging.getLogger(__name__)


def find_weights(setup: ModelSetup) -> list[Path]:
    """The checkpoint's files, downloaded and checked against the config. None are needed for random weights."""
    if setup.config.load_format == "dummy":
        return []
    files = setup.files.weights()
    rounded = loader.check_checkpoint(files, setup.requirements.params, setup.model.family)
    requirements = setup.requirements
    # Either was chosen from the config, in the hope of losing nothing.
    guessed = requirements.weight_dtype or (
        setup.config.dtype == "auto" and setup.model.dtype is None
    )
    if rounded and guessed:
        message = "%d tensors, such as %s, are rounded to %s; dtype float32 would keep them whole"
        logger.warning(
            message, len(rounded), rounded[0], requirements.weight_dtype or requirements.dtype
        )
    return files


def untie_if_trained(setup: ModelSetup, files: list[Path]) -> ModelSetup:
    """Returns the setup, untied if the checkpoint's head differs from its embedding.

    Merging an adapter that trained the head leaves tie_word_embeddings set. transformers then
    keeps both tensors.
    """
    model = setup.model
    if not model.tied_embeddings or not loader.has_own_head(
        files, setup.requirements.params, model.family
    ):
        return setup
    logger.info(
        "tie_word_embeddings is set, but the checkpoint has a head of its own, which is used"
    )
    return setup.untied()


def load_model(
    setup: ModelSetup,
    files: list[Path],
    device: Device,
    group: Group,
    progress: Callable[[float], None],
) -> tuple[ModelSetup, Model]:
    """The setup returned has another plan if a layout could not represent these weights, on any rank."""
    while True:
        outcome = _attempt(setup, files, device, group, progress)
        own = None if isinstance(outcome, Model) else f"the {outcome[0].name} layout {outcome[1]}"
        refusal = next(filter(None, group.all_gather_object(own)), None)
        if not isinstance(outcome, Model):
            setup = setup.without(*outcome)
        elif not refusal:
            return setup, outcome
        del outcome
        setup = setup.agreed(group, device)
        setup.plan.compile(device)
        logger.warning("loading again for a slower kernel: %s", refusal)


def _attempt(
    setup: ModelSetup,
    files: list[Path],
    device: Device,
    group: Group,
    progress: Callable[[float], None],
) -> Model | tuple[Layout, str]:
    """The model, or a layout's objection. In that case nothing is left holding memory."""
    requirements, plan = setup.requirements, setup.plan

    def bind(op: Op[Any], spec: Any) -> Function:
        return device.activity.recorded(op, spec, plan.bind(op, spec, device))

    ranks = replace(requirements.tp, all_reduce=group.all_reduce, gather=group.gather)
    builder = Builder(
        requirements.dtype,
        requirements.block_size,
        device.torch,
        bind,
        ranks,
        requirements.weight_dtype,
    )
    parts = build_model(builder, setup.model, setup.media)
    if files:
        loader.load_checkpoint(files, builder.params, setup.model.family, progress)
    else:
        loader.load_dummy(builder.params, device.torch, split=ranks.size > 1)
    builder.params.clear()  # or they would keep alive the weights that a layout replaces
    for op, spec, weights in builder.repackable:
        if (layout := plan.layout(op, spec)) and (reason := layout.rearrange(spec, weights)):
            return layout, reason
    return parts
