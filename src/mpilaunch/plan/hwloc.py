"""Switching hwloc components off without losing a topology that the user supplies."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Draft
from mpilaunch.model.profile import Profile

COMPONENTS = "HWLOC_COMPONENTS"
_BLACKLIST = "HWLOC_PLUGINS_BLACKLIST"
# hwloc 2 ignores these once HWLOC_COMPONENTS is set, unless it names their component. In hwloc's own order.
TOPOLOGY_SOURCES = {
    "HWLOC_FSROOT": [],
    "HWLOC_CPUID_PATH": ["x86", "stop"],
    "HWLOC_SYNTHETIC": ["synthetic"],
    "HWLOC_XMLFILE": ["xml"],
}


def merge(environ: Mapping[str, str], excluded: list[str]) -> str:
    if COMPONENTS in environ:
        items = [item for item in environ[COMPONENTS].split(",") if item]
    else:
        items = next((components for name, components in TOPOLOGY_SOURCES.items() if environ.get(name)), [])
    added = [f"-{name}" for name in dict.fromkeys(excluded) if name not in items and f"-{name}" not in items]
    at = items.index("stop") if "stop" in items else len(items)
    return ",".join(items[:at] + added + items[at:])


def exclude(plan: Draft, facts: Facts, profile: Profile) -> None:
    excluded = profile["hwloc.exclude"]
    if not excluded:
        return
    origin = profile.origin("hwloc.exclude")
    reason = "gl hangs on any listener on ports 6000-6009" if excluded == ["gl"] else "the profile excludes them"
    if not plan.must_stay_unset(COMPONENTS):
        plan.set(COMPONENTS, merge(plan.environ, excluded), reason, origin, local=True)
    elif not plan.must_stay_unset(_BLACKLIST):
        # A blacklist switches no topology off, though it affects only components that are built as plugins.
        plugins = [*plan.environ.get(_BLACKLIST, "").split(","), *(f"hwloc_{name}" for name in excluded)]
        plan.set(_BLACKLIST, ",".join(dict.fromkeys(filter(None, plugins))), reason, origin, local=True)
