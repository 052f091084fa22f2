"""Where two plans differ, and where their replies do. Both as JSON values."""

import itertools
from collections.abc import Sequence
from typing import Any

from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.plan import Plan

Replies = Sequence[Sequence[int]]  # token ids, by request


def kernel_differences(a: Plan, b: Plan) -> list[dict[str, Any]]:
    """One entry for the uses of an op that differ in the same way. The plans are of one model."""
    roles: dict[tuple[str, range, str, str], dict[str, None]] = {}
    for contest in a.contests:
        for ours, theirs in itertools.product(
            *(plan.choices_for(contest.op, contest.spec) for plan in (a, b))
        ):
            tokens = range(
                max(ours.tokens.start, theirs.tokens.start),
                min(ours.tokens.stop, theirs.tokens.stop),
            )
            if tokens and ours.kernel.provider != theirs.kernel.provider:
                key = contest.op.name, tokens, ours.kernel.provider, theirs.kernel.provider
                roles.setdefault(key, {}).update(dict.fromkeys(contest.roles))
    return [
        {
            "op": op,
            "roles": list(named),
            "min_tokens": tokens.start,
            "max_tokens": None if tokens.stop == ANY_COUNT.stop else tokens.stop - 1,
            "a": in_a,
            "b": in_b,
        }
        for (op, tokens, in_a, in_b), named in roles.items()
    ]


def output_differences(a: Sequence[Replies], b: Sequence[Replies]) -> dict[str, Any]:
    """`a` and `b` hold the replies of each start. The first start's are compared, and the rest show if they repeat."""
    places = [
        (position, request, ours, theirs)
        for request, replies in enumerate(zip(a[0], b[0], strict=True))
        for position, (ours, theirs) in enumerate(zip(*replies, strict=True))
        if ours != theirs
    ]
    return {
        "requests": len(a[0]),
        "differing_requests": len({request for _, request, _, _ in places}),
        "tokens": sum(map(len, a[0])),
        "differing_tokens": len(places),
        "first": dict(zip(("position", "request", "a", "b"), min(places), strict=True))
        if places
        else None,
        "repeatable": {
            side: all(each == starts[0] for each in starts)
            for side, starts in dict(a=a, b=b).items()
        },
    }
