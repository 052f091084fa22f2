"""Plans and specs as JSON values. Users' programs read these, so keys are only ever added, except in a spec."""

import dataclasses
from typing import Any

import torch

from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.plan import Plan
from turnout.dispatch.platform import Platform

PLAN_VERSION = 1


def plan_as_json(plan: Plan) -> dict[str, Any]:
    ops = [
        {
            "op": choice.kernel.op.name,
            "roles": list(choice.roles),
            "spec": spec_as_json(choice.spec),
            "min_tokens": choice.tokens.start,
            "max_tokens": None if choice.tokens.stop == ANY_COUNT.stop else choice.tokens.stop - 1,
            "provider": choice.kernel.provider,
            "reason": choice.reason,
            "rejected": [rejection._asdict() for rejection in choice.rejected],
        }
        for choice in plan.choices
    ]
    return {"version": PLAN_VERSION, "platform": platform_as_json(plan.platform), "key": plan.key, "ops": ops}


def platform_as_json(platform: Platform) -> dict[str, Any]:
    named = {name: getattr(platform, name) for name in ("kind", "arch", "name", "graphs", "libraries")}
    return {**named, "memory_bytes": platform.memory}


def spec_as_json(spec: Any) -> dict[str, Any]:
    return {
        name: str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        for name, value in dataclasses.asdict(spec).items()
    }
