"""Making the start itself work: safe repairs, and what a profile opts in to."""

from __future__ import annotations

import os

from mpilaunch.facts.command import Command
from mpilaunch.facts.model import Facts
from mpilaunch.facts.rank import Place
from mpilaunch.plan import mca
from mpilaunch.plan.draft import Plan
from mpilaunch.profile.model import Profile

ROOT_CONSENT = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM")
SITE_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "injected")

# What tells a process which rank of which job it is. Tuning variables stay.
_IDENTITY_PREFIXES = (
    *("PMIX_SERVER_", "PMIX_BFROP_", "PMIX_DSTORE_", "HYDI_", "HYDRA_BSTRAP_", "OMPI_COMM_WORLD_"),
    *("OMPI_WORLD_", "MV2_COMM_WORLD_", "OMPI_MCA_ess_base_", "OMPI_MCA_orte_ess_"),
)
_IDENTITY = (
    *(
        "PMIX_NAMESPACE",
        "PMIX_RANK",
        "PMIX_ID",
        "PMIX_SYSTEM_TMPDIR",
        "PMIX_SECURITY_MODE",
        "PMIX_GDS_MODULE",
    ),
    *("PMI_" + name for name in ("RANK", "SIZE", "FD", "PORT", "ID", "JOBID", "HOSTNAME", "SPAWNED", "KVSNAME")),
    *("PMIX_HOSTNAME", "PMIX_VERSION", "PMIX_PARAM_FILE_PASSED", "PRTE_LAUNCHED", "ORTE_SCHIZO_DETECTION"),
    *(
        "MPI_LOCALRANKID",
        "MPI_LOCALNRANKS",
        "OMPI_UNIVERSE_SIZE",
        "OMPI_APP_CTX_NUM_PROCS",
        "OMPI_NUM_APP_CTX",
    ),
    *("OMPI_FIRST_RANKS", "OMPI_FILE_LOCATION", "OMPI_COMMAND", "OMPI_ARGV"),
    *("OMPI_MCA_" + name for name in ("ess", "pmix", "num_procs", "initial_wdir", "mpi_oversubscribe")),
    *("OMPI_MCA_orte_" + name for name in ("hnp_uri", "local_daemon_uri", "launch", "app_num", "num_nodes")),
    *("OMPI_MCA_orte_" + name for name in ("precondition_transports", "bound_at_launch", "tmpdir_base")),
    *("OMPI_MCA_orte_top_session_dir", "OMPI_MCA_orte_jobfam_session_dir"),
)
_STEP = ("SLURM_STEP_ID", "SLURM_STEPID")


def scrub(plan: Plan, place: Place, command: Command) -> None:
    """Remove rank variables that are not the command's own."""
    if command.launcher:
        # torchrun's workers may well read the variables of the mpirun or srun around it.
        inherited = place.protocols or place.stale or "OMPI_UNIVERSE_SIZE" in plan.environ
        rule, reason = "nested-mpi-env", "left by the MPI job around this launcher"
        if not (inherited and command.launcher.mpi):
            return
    elif place.stale:
        rule, reason = place.stale, place.evidence
    else:
        return
    had_identity = any(name in plan.environ for name in ("PMIX_RANK", "PMI_RANK", "OMPI_UNIVERSE_SIZE"))
    for name in list(plan.environ):
        is_identity = had_identity and (name in _IDENTITY or name.startswith(_IDENTITY_PREFIXES))
        if is_identity or (name in _STEP and not command.launcher):
            plan.set(name, None, reason, rule)


def repair(plan: Plan, facts: Facts, profile: Profile) -> None:
    if not facts.has_ssh and facts.stays_here and facts.position != "rank":
        agents = ("plm", "plm_rsh_agent", "orte_rsh_agent")
        if all(mca.is_free(plan, facts, name) and f"{name} " not in facts.text for name in agents):
            reason = "there is no ssh, and one node needs none"
            plan.set("OMPI_MCA_plm", "^rsh", reason, "no-ssh-agent", local=True)
    if profile["mpi.allow_root"] and facts.host.uid == 0:
        for name in ROOT_CONSENT:
            plan.default(name, "1", "the profile allows root", profile.origin("mpi.allow_root"))
    if profile["mpi.oversubscribe"]:
        _oversubscribe(plan, facts, profile.origin("mpi.oversubscribe"))
    if profile["python.abort_on_exception"] and not facts.command.container:
        paths = plan.environ["PYTHONPATH"].split(":") if plan.environ.get("PYTHONPATH") else []
        if SITE_DIRECTORY not in paths:
            reason = "an uncaught exception in one rank must end all ranks"
            origin = profile.origin("python.abort_on_exception")
            plan.set("PYTHONPATH", ":".join([SITE_DIRECTORY, *paths]), reason, origin, local=True)


def _oversubscribe(plan: Plan, facts: Facts, origin: str) -> None:
    reason = "the profile allows more ranks than cores"
    refused = facts.command.option("nooversubscribe") or "nooversubscribe" in facts.text.lower()
    if refused or not mca.is_free(plan, facts, "rmaps_base_no_oversubscribe"):
        return
    mca.put(plan, facts, "rmaps_base_oversubscribe", "1", reason, origin)
    mca.put(plan, facts, "mpi_yield_when_idle", "1", "ranks that share a core must not spin", origin)
    # Version 5 has it as a modifier of the mapping policy.
    theirs = facts.mca.get("rmaps_default_mapping_policy")
    policy = theirs.value if theirs else ""
    if "oversubscribe" not in policy.lower():
        plan.set("PRTE_MCA_rmaps_default_mapping_policy", f"{policy}:oversubscribe", reason, origin)
