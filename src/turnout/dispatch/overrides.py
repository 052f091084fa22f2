"""Parses the `kernels` setting, which is the one way to override the choice of kernels.

The setting is a comma list. OP=PROVIDER or PROVIDER forces a provider, -[OP.]PROVIDER bans it,
and +[OP.]PROVIDER prefers it.
"""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from turnout.config.vllm_switches import Switch
from turnout.dispatch import disk_cache
from turnout.dispatch.catalog import Catalog
from turnout.dispatch.kernel import REFERENCE
from turnout.errors import warn_once

VARIABLE = "TURNOUT_KERNELS"

_BAN = "-"
_PREFER = "+"
_FORCE = ""

_OpAndProvider = tuple[str, str]


@dataclass(frozen=True)
class Overrides:
    """The kernels that the user forces, bans or prefers."""

    forced: dict[str, str] = field(default_factory=dict)  # the provider, by op
    banned: frozenset[_OpAndProvider] = frozenset()
    preferred: frozenset[_OpAndProvider] = frozenset()  # each wins wherever it can run

    def with_defaults(self, defaults: "Overrides") -> "Overrides":
        """Returns these overrides, plus those of `defaults` that do not conflict with them."""
        requested = self.preferred | self.forced.items()
        decided_ops = {op for op, _ in requested}

        def still_applies(op: str, provider: str) -> bool:
            return op not in decided_ops and (op, provider) not in self.banned

        forced = dict(pair for pair in defaults.forced.items() if still_applies(*pair))
        preferred = {pair for pair in defaults.preferred if still_applies(*pair)}
        return Overrides(
            forced=forced | self.forced,
            banned=self.banned | (defaults.banned - requested),
            preferred=self.preferred | preferred,
        )


class _Item(NamedTuple):
    """One element of the comma list."""

    action: str  # _BAN, _PREFER or _FORCE
    op: str | None  # None for every op that the provider has a kernel for
    provider: str


def read_overrides(
    setting: str | None, catalog: Catalog, switches: Iterable[Switch] = ()
) -> Overrides:
    """Returns the overrides in `setting`, or in TURNOUT_KERNELS if that is None.

    vLLM's `switches` apply wherever the setting does not overrule them.
    """
    _warn_of_unknown_variables()
    if setting is None:
        setting = os.environ.get(VARIABLE, "")
    from_setting = _parse(setting, catalog)
    from_switches = _parse(",".join(switch.kernels for switch in switches), catalog)
    return from_setting.with_defaults(from_switches)


def _warn_of_unknown_variables() -> None:
    # Kubernetes sets NAME_SERVICE_HOST, NAME_PORT and more for each Service, such as "turnout".
    services = [
        name.removesuffix("_SERVICE_HOST") for name in os.environ if name.endswith("_SERVICE_HOST")
    ]
    injected = tuple(f"{service}_{kind}" for service in services for kind in ("SERVICE_", "PORT"))
    for name in os.environ:
        is_known = name in (VARIABLE, disk_cache.VARIABLE) or name.startswith(injected)
        if name.startswith("TURNOUT_") and not is_known:
            warn_once(
                f"{name} has no effect: "
                f"Turnout's only variables are {VARIABLE} and {disk_cache.VARIABLE}"
            )


def _parse(setting: str, catalog: Catalog) -> Overrides:
    texts = [text.strip() for text in setting.split(",")]
    items = [_parse_item(text, catalog) for text in texts if text]

    banned: set[_OpAndProvider] = set()
    preferred: set[_OpAndProvider] = set()
    forced_everywhere: dict[str, str] = {}
    forced_by_op: dict[str, str] = {}
    for item in items:
        ops = _ops_of(item, catalog)
        if item.action == _BAN:
            banned |= {(op, item.provider) for op in ops}
            if item.op is None:
                banned |= _kernels_that_require(item.provider, catalog)
        elif item.action == _PREFER:
            preferred |= {(op, item.provider) for op in ops}
        else:
            forced = forced_by_op if item.op else forced_everywhere
            for op in ops:
                earlier = forced.get(op, item.provider)
                forced[op] = _resolve_forced(op, earlier, item.provider, catalog)

    return Overrides(
        forced=_merge_forced(forced_everywhere, forced_by_op, banned),
        banned=frozenset(banned),
        preferred=frozenset(preferred - banned),
    )


def _parse_item(text: str, catalog: Catalog) -> _Item:
    action = text[0] if text[0] in (_BAN, _PREFER) else _FORCE
    separator = "=" if action == _FORCE else "."
    op, names_op, provider = map(str.strip, text.removeprefix(action).rpartition(separator))
    if names_op:
        _check_name(text, "op", op, [known.name for known in catalog.ops])
        _check_name(text, f"provider of {op}", provider, catalog.providers(op))
    else:
        _check_name(text, "provider", provider, catalog.providers())
    if action == _BAN and provider == REFERENCE:
        raise ValueError(
            f"kernels: {text!r} is not possible, because the reference is every op's last resort"
        )
    return _Item(action, op or None, provider)


def _ops_of(item: _Item, catalog: Catalog) -> list[str]:
    """Returns the names of the ops that an item applies to."""
    if item.op:
        return [item.op]
    return [op.name for op in catalog.ops if item.provider in catalog.providers(op.name)]


def _kernels_that_require(library: str, catalog: Catalog) -> set[_OpAndProvider]:
    """Returns the kernels that a ban on a library takes with it, since it is presumably broken."""
    kernels = [kernel for kernel in catalog.kernels if library in kernel.libraries]
    return {(kernel.op.name, kernel.provider) for kernel in kernels}


def _resolve_forced(op: str, first: str, second: str, catalog: Catalog) -> str:
    """Returns the winner of two providers that are both forced for an op.

    A library's opt-in kernel wins over its default one. Any other pair is a contradiction.
    """
    if first == second:
        return first
    for kernel in catalog.kernels:
        if kernel.opt_in and kernel.op.name == op:
            others = {first, second}.difference(kernel.libraries)
            if others == {kernel.provider}:
                return kernel.provider
    raise ValueError(f"kernels: both {first} and {second} are forced for {op}")


def _merge_forced(
    everywhere: dict[str, str], by_op: dict[str, str], banned: set[_OpAndProvider]
) -> dict[str, str]:
    """Returns the forced provider for each op, or raises ValueError if a ban contradicts it.

    An item that names an op wins over one that does not, so "triton,-rope.triton" and
    "reference,rope=triton" both work.
    """
    conflicts = banned & by_op.items()
    if conflicts:
        op, provider = min(conflicts)
        raise ValueError(f"kernels: {op}.{provider} is both forced and banned")
    unbanned = {op: provider for op, provider in everywhere.items() if (op, provider) not in banned}
    wholly_banned = set(everywhere.values()) - set(unbanned.values())
    if wholly_banned:
        raise ValueError(f"kernels: {min(wholly_banned)} is both forced and banned")
    return unbanned | by_op


def _check_name(item: str, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(
            f"kernels: in {item!r}, {name!r} is not a known {kind}; choose from {', '.join(known)}"
        )
