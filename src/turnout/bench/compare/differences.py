"""Finds where two plans differ, and where their outputs do, as JSON values."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from turnout.dispatch.candidates import Candidates
from turnout.dispatch.plan import Plan
from turnout.dispatch.plan_file import tokens_as_json

Replies = Sequence[Sequence[int]]  # token ids, by request


class _KernelDifference(NamedTuple):
    op: str
    tokens: range
    a: str  # a provider
    b: str


class _TokenDifference(NamedTuple):
    position: int
    request: int
    a: int  # a token id
    b: int


def kernel_differences(a: Plan, b: Plan) -> list[dict[str, Any]]:
    """Returns the ops and token counts for which two plans use different kernels.

    Uses of an op that differ in the same way are listed in one entry.
    """
    roles_by_difference: dict[_KernelDifference, list[str]] = {}
    for candidates in a.candidates:
        a_choices = a.choices_for(candidates.op, candidates.spec)
        b_choices = [
            choice
            for counterpart in _counterparts(candidates, b)
            for choice in b.choices_for(counterpart.op, counterpart.spec)
        ]
        for a_choice, b_choice in itertools.product(a_choices, b_choices):
            difference = _KernelDifference(
                op=candidates.op.name,
                tokens=_intersect(a_choice.tokens, b_choice.tokens),
                a=a_choice.kernel.provider,
                b=b_choice.kernel.provider,
            )
            if difference.tokens and difference.a != difference.b:
                roles = [role for role in candidates.roles if role in b_choice.roles]
                roles_by_difference.setdefault(difference, []).extend(roles)
    return [
        {
            "op": difference.op,
            "roles": list(dict.fromkeys(roles)),
            **tokens_as_json(difference.tokens),
            "a": difference.a,
            "b": difference.b,
        }
        for difference, roles in roles_by_difference.items()
    ]


def own_kernels(plan: Plan, other: Plan) -> list[dict[str, Any]]:
    """Returns a plan's kernels for the roles in which the other plan does not use their op.

    A quantized layer and a 16-bit one are such a pair.
    """
    other_uses = {(use.op, role) for use in other.candidates for role in use.roles}
    roles_by_kernel: dict[tuple[str, range, str], list[str]] = {}
    for choice in plan.choices:
        kernel = choice.kernel
        for role in choice.roles:
            if (kernel.op, role) not in other_uses:
                key = (kernel.op.name, choice.tokens, kernel.provider)
                roles_by_kernel.setdefault(key, []).append(role)
    return [
        {
            "op": op,
            "roles": list(dict.fromkeys(roles)),
            **tokens_as_json(tokens),
            "provider": provider,
        }
        for (op, tokens, provider), roles in roles_by_kernel.items()
    ]


def output_differences(a: Sequence[Replies], b: Sequence[Replies]) -> dict[str, Any]:
    """Returns how the two sides' tokens differ, and whether each side repeats its own.

    `a` and `b` hold the replies of each engine start. Those of the first starts are compared.
    """
    differences = []
    for request, (a_reply, b_reply) in enumerate(zip(a[0], b[0], strict=True)):
        for position, (a_token, b_token) in enumerate(zip(a_reply, b_reply, strict=True)):
            if a_token != b_token:
                differences.append(_TokenDifference(position, request, a_token, b_token))
    return {
        "requests": len(a[0]),
        "differing_requests": len({difference.request for difference in differences}),
        "tokens": sum(map(len, a[0])),
        "differing_tokens": len(differences),
        "first": min(differences)._asdict() if differences else None,
        "repeatable": {"a": _is_repeatable(a), "b": _is_repeatable(b)},
    }


def _counterparts(use: Candidates, plan: Plan) -> list[Candidates]:
    """Returns a plan's uses of the same op in the same roles.

    Their spec is the same too, unless a setting such as the dtype has changed it.
    """
    in_same_role = [
        other
        for other in plan.candidates
        if other.op is use.op and set(other.roles) & set(use.roles)
    ]
    return [other for other in in_same_role if other.spec == use.spec] or in_same_role


def _intersect(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _is_repeatable(starts: Sequence[Replies]) -> bool:
    return all(replies == starts[0] for replies in starts)
