"""The variables that mpilaunch leaves unset, because the job's scripts may have a default of their own.

Any value, however harmless it looks, changes what `${TMPDIR:-$PWD/work}` means. What a profile sets by name is a
person's choice, and is set all the same.
"""

from __future__ import annotations

from mpilaunch.integrations import mpi
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Draft
from mpilaunch.model.request import Profile
from mpilaunch.plan import tuning

KEY = "env.leave"
# How the names begin that mpilaunch may set on another node.
_SET_ELSEWHERE = ("TMPDIR", "RAY_", "TORCHINDUCTOR_", "HWLOC_", "UCX_", "MPIR_CVAR_", "OMP_")


def names(facts: Facts, profile: Profile) -> frozenset[str]:
    found = {*profile[KEY], *facts.own_defaults}
    if facts.has_unread_calls and Hint.READS_TMPDIR not in facts.hints:
        found.add("TMPDIR")
    if facts.has_unread_calls:
        found.add("RAY_TMPDIR")
    # HWLOC_COMPONENTS would switch off a topology that the command sets later.
    if facts.has_unread_calls or Hint.SETS_TOPOLOGY in facts.hints:
        found.add(tuning.HWLOC_COMPONENTS)
    # One script has a default, and another counts on the variable: `rm -rf $TMPDIR/*` must never get an empty one.
    if Hint.NEEDS_TMPDIR in facts.hints and "TMPDIR" not in profile[KEY]:
        found.discard("TMPDIR")
    return frozenset(found)


def is_tmpdir_disputed(facts: Facts) -> bool:
    """Return whether one script needs TMPDIR, and another would take /tmp for a working directory of its own."""
    return Hint.NEEDS_TMPDIR in facts.hints and Hint.AVOIDS_TMP in facts.hints


def must_spare_tmp(facts: Facts) -> bool:
    """Return whether a script of the job may empty /tmp if that were its TMPDIR."""
    return Hint.MAY_EMPTY_TMPDIR in facts.hints or is_tmpdir_disputed(facts)


def for_other_nodes(plan: Draft, facts: Facts, profile: Profile) -> Profile:
    """Return the profile to send. In front of a launcher's daemon, mpilaunch does not see the job's scripts."""
    beginnings = _SET_ELSEWHERE + tuple(prefix for library in mpi.ALL for prefix in library.variable_prefixes)
    sent: dict[str, object] = {}
    if left_alone := sorted(name for name in plan.left_alone if name.startswith(beginnings) or name in profile[KEY]):
        sent[KEY] = left_alone
    if must_spare_tmp(facts) and "TMPDIR" in plan.changes and not plan.changes["TMPDIR"].local:
        sent["env.default.TMPDIR"] = plan.environ["TMPDIR"]
    return profile.changed(sent, "the job's scripts")
