"""A setup as `explain --json` prints it and the server's /plan gives it."""

from typing import Any

from turnout.dispatch import advice
from turnout.dispatch.report import plan_as_json, value_as_json
from turnout.engine.setup import ModelSetup


def setup_as_json(setup: ModelSetup) -> dict[str, Any]:
    requirements, plan = setup.requirements, setup.plan
    model = {
        "name": setup.config.model,
        "architecture": setup.model.architecture,
        "dtype": value_as_json(requirements.dtype),
        "weight_dtype": value_as_json(requirements.weight_dtype or requirements.dtype),
        "weight_bytes": requirements.weight_bytes + sum(setup.padding.values()),
        "tensor_parallel_size": requirements.tp.size,
    }
    return {
        "model": model,
        **plan_as_json(plan),
        "switches": [
            {"name": each.name, "value": each.value, "effect": each.effect}
            for each in setup.switches
        ],
        "warning": advice.warning(plan, setup.wants_graphs),
        "hint": plan.hint,
    }
