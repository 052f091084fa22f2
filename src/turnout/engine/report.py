"""A blueprint as `explain --json` prints it and the server's /plan gives it."""

from typing import Any

from turnout.dispatch import advice
from turnout.dispatch.report import plan_as_json, value_as_json
from turnout.engine.setup import Blueprint


def blueprint_as_json(blueprint: Blueprint) -> dict[str, Any]:
    survey, plan = blueprint.survey, blueprint.plan
    model = {
        "name": blueprint.config.model,
        "architecture": blueprint.model.architecture,
        "dtype": value_as_json(survey.dtype),
        "weight_dtype": value_as_json(survey.weight_dtype or survey.dtype),
        "weight_bytes": survey.weight_bytes + sum(blueprint.padding.values()),
        "tensor_parallel_size": survey.ranks.count,
    }
    return {
        "model": model,
        **plan_as_json(plan),
        "switches": [{"name": each.name, "value": each.value, "effect": each.effect} for each in blueprint.switches],
        "warning": advice.warning(plan, blueprint.wants_graphs),
        "hint": plan.hint,
    }
