"""Setting Open MPI's parameters: spelled for versions 4 and 5, and never against what the user has set."""

from __future__ import annotations

from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Draft

_OMPI, _PRTE = PREFIXES = ("OMPI_MCA_", "PRTE_MCA_")
# Among a job's parameters, this name stands for a source that could not be read. Any parameter may be set there.
UNREAD = "?"
# How a name begins in version 4 and in version 5, and which variable prefix version 5 reads it under.
_RENAMED = (
    ("btl_vader_", "btl_sm_", _OMPI),
    ("orte_", "prte_", _PRTE),
    ("plm_rsh_", "plm_ssh_", _PRTE),
    ("odls_base_", "odls_base_", _PRTE),
    ("plm_slurm_", "plm_slurm_", _PRTE),
    ("oob_tcp_if_", "prte_if_", _PRTE),
    ("hwloc_base_binding_policy", "hwloc_default_binding_policy", _PRTE),
    ("rmaps_base_mapping_policy", "rmaps_default_mapping_policy", _PRTE),
)
# Version 5 took these over with other values.
_TRANSLATED = {
    "btl_vader_single_copy_mechanism": (
        "smsc",
        {
            "none": "^cma,knem,xpmem",
            "emulated": "^cma,knem,xpmem",
            "cma": "cma",
            "knem": "knem",
            "xpmem": "xpmem",
        },
    ),
}
# Version 5 passes most of version 4's names on to its launcher, but not these: the variable that it reads instead.
_IGNORED = {
    "hwloc_base_binding_policy": "PRTE_MCA_hwloc_default_binding_policy",
    "hwloc_base_cpu_list": "PRTE_MCA_hwloc_default_cpu_list",
    "hwloc_base_cpu_set": "PRTE_MCA_hwloc_default_cpu_list",
    "hwloc_base_mem_alloc_policy": "PRTE_MCA_hwloc_default_mem_alloc_policy",
    "hwloc_base_topo_file": "PRTE_MCA_hwloc_use_topo_file",
    "orte_rsh_agent": "PRTE_MCA_plm_ssh_agent",
    "rmaps_base_inherit": "PRTE_MCA_rmaps_default_inherit",
    "rmaps_base_mapping_policy": "PRTE_MCA_rmaps_default_mapping_policy",
    "rmaps_base_ranking_policy": "PRTE_MCA_rmaps_default_ranking_policy",
}
# These were switches, and are now values of the mapping policy.
_IGNORED_SWITCHES = {
    "rmaps_base_oversubscribe": ":oversubscribe",
    "rmaps_base_no_oversubscribe": ":nooversubscribe",
    "rmaps_base_no_schedule_local": ":nolocal",
    "rmaps_base_bynode": "node",
    "rmaps_base_byslot": "slot",
    "rmaps_base_bycore": "core",
    "rmaps_base_pernode": "ppr:1:node",
}
# Open MPI stops if a parameter is set beside one of its rivals. Any *_include and *_exclude are rivals too.
_RIVALS = {
    "orte_tmpdir_base": ("orte_local_tmpdir_base", "orte_remote_tmpdir_base"),
    "orte_local_tmpdir_base": ("orte_tmpdir_base",),
    "orte_remote_tmpdir_base": ("orte_tmpdir_base",),
    "mca_base_env_list": ("-x",),
}


def _spellings(name: str) -> dict[str, str]:
    """Variable to parameter name, version 4 first."""
    for old, new, prefix in _RENAMED:
        for start in (old, new):
            if name.startswith(start):
                rest = name[len(start) :]
                return {_OMPI + old + rest: old + rest, prefix + new + rest: new + rest}
    return {_OMPI + name: name}


def _names(name: str) -> list[str]:
    return list(_spellings(name).values())


def _rivals(name: str) -> list[str]:
    stem, _, last = name.rpartition("_")
    opposite = {"include": "exclude", "exclude": "include"}.get(last)
    rivals = (f"{stem}_{opposite}",) if opposite else _RIVALS.get(_names(name)[0], ())
    return [spelling for rival in rivals for spelling in _names(rival)]


def successor(name: str, value: str) -> tuple[str, str] | None:
    """For a parameter that version 5 ignores, the variable and the value that take its place."""
    if name in _IGNORED_SWITCHES:
        is_on = value.lower() not in ("", "0", "false", "no", "disabled")
        return (_IGNORED["rmaps_base_mapping_policy"], _IGNORED_SWITCHES[name]) if is_on else None
    if name in _TRANSLATED:
        new, translations = _TRANSLATED[name]
        return (_OMPI + new, translations[value]) if value in translations else None
    return (_IGNORED[name], value) if name in _IGNORED else None


def current(plan: Draft, facts: Facts, name: str) -> str | None:
    for variable, spelling in _spellings(name).items():
        if spelling in facts.parameters:
            return facts.parameters[spelling].value
        if variable in plan.environ:
            return plan.environ[variable]
    return None


def _has_rival(plan: Draft, facts: Facts, name: str) -> bool:
    """A script's own mpirun line counts: Open MPI would stop there just the same."""
    return any(current(plan, facts, rival) is not None or rival in facts.named_parameters for rival in _rivals(name))


def is_free(plan: Draft, facts: Facts, name: str) -> bool:
    """Whether it is certain that setting it neither overrides the user nor conflicts with them."""
    is_set = UNREAD in facts.parameters or current(plan, facts, name) is not None
    return not (is_set or _has_rival(plan, facts, name) or _has_own_default(plan, name))


def _has_own_default(plan: Draft, name: str) -> bool:
    return any(map(plan.must_stay_unset, _spellings(name)))


def put(plan: Draft, facts: Facts, name: str, value: str, reason: str, origin: str, *, local: bool = False) -> None:
    """Set a parameter unless the user has. Two lists of exclusions are merged."""
    theirs = current(plan, facts, name)
    if UNREAD in facts.parameters or (local and _has_own_default(plan, name)):
        return
    if theirs is not None:
        if not (theirs.startswith("^") and value.startswith("^")):
            return
        # A variable replaces a parameter file's line, so it has to repeat that line's exclusions.
        theirs = plan.environ.get(_OMPI + name, theirs)
        value = "^" + ",".join(dict.fromkeys(filter(None, f"{theirs[1:]},{value[1:]}".split(","))))
        if value == theirs or not plan.environ.get(_OMPI + name, "^").startswith("^"):
            return
    elif _has_rival(plan, facts, name):
        return
    for variable in _spellings(name):
        plan.set(variable, value, reason, origin, local=local)
    successor, translations = _TRANSLATED.get(_names(name)[0], ("", {}))
    if value in translations:
        put(plan, facts, successor, translations[value], reason, origin, local=local)
