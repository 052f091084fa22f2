"""Builds a model on its device and fills its weights, in the layouts that the plan's kernels read."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from turnout.dispatch.layout import Layout
from turnout.dispatch.op import Function, Op
from turnout.distributed.group import Group
from turnout.engine.setup import Blueprint, Parts, build_parts
from turnout.layers.builder import Builder
from turnout.models import loader
from turnout.platforms.device import Device

logger = logging.getLogger(__name__)


def find_weights(blueprint: Blueprint) -> list[Path]:
    """The checkpoint's files, downloaded and checked against the config. None are needed for random weights."""
    if blueprint.config.load_format == "dummy":
        return []
    files = blueprint.files.weights()
    rounded = loader.check_checkpoint(files, blueprint.survey.slots, blueprint.model.family)
    survey = blueprint.survey
    # Either was chosen from the config, in the hope of losing nothing.
    guessed = survey.weight_dtype or (blueprint.config.dtype == "auto" and blueprint.model.dtype is None)
    if rounded and guessed:
        message = "%d tensors, such as %s, are rounded to %s; dtype float32 would keep them whole"
        logger.warning(message, len(rounded), rounded[0], survey.weight_dtype or survey.dtype)
    return files


def untie_if_trained(blueprint: Blueprint, files: list[Path]) -> Blueprint:
    """Returns the blueprint, untied if the checkpoint's head differs from its embedding.

    Merging an adapter that trained the head leaves tie_word_embeddings set. transformers then
    keeps both tensors.
    """
    model = blueprint.model
    if not model.tied_embeddings or not loader.has_own_head(files, blueprint.survey.slots, model.family):
        return blueprint
    logger.info("tie_word_embeddings is set, but the checkpoint has a head of its own, which is used")
    return blueprint.untied()


def load_model(
    blueprint: Blueprint, files: list[Path], device: Device, group: Group, progress: Callable[[float], None]
) -> tuple[Blueprint, Parts]:
    """The blueprint returned has another plan if a layout could not represent these weights, on any rank."""
    while True:
        outcome = _attempt(blueprint, files, device, group, progress)
        own = None if isinstance(outcome, Parts) else f"the {outcome[0].name} layout {outcome[1]}"
        refusal = next(filter(None, group.exchange(own)), None)
        if not isinstance(outcome, Parts):
            blueprint = blueprint.without(*outcome)
        elif not refusal:
            return blueprint, outcome
        del outcome
        blueprint = blueprint.agreed(group, device)
        blueprint.plan.compile(device)
        logger.warning("loading again for a slower kernel: %s", refusal)


def _attempt(
    blueprint: Blueprint, files: list[Path], device: Device, group: Group, progress: Callable[[float], None]
) -> Parts | tuple[Layout, str]:
    """The model, or a layout's objection. In that case nothing is left holding memory."""
    survey, plan = blueprint.survey, blueprint.plan

    def bind(op: Op[Any], spec: Any) -> Function:
        return device.activity.recorded(op, spec, plan.bind(op, spec, device))

    ranks = replace(survey.ranks, sum=group.sum, gather=group.gather)
    builder = Builder(survey.dtype, survey.block_size, device.torch, bind, ranks, survey.weight_dtype)
    parts = build_parts(builder, blueprint.model, blueprint.media)
    if files:
        loader.load_checkpoint(files, builder.slots, blueprint.model.family, progress)
    else:
        loader.load_dummy(builder.slots, device.torch, split=ranks.count > 1)
    builder.slots.clear()  # or they would keep alive the weights that a layout replaces
    for op, spec, weights in builder.arrangeable:
        if (layout := plan.layout(op, spec)) and (reason := layout.rearrange(spec, weights)):
            return layout, reason
    return parts
