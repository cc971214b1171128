"""Making the start itself work: safe repairs, and what a profile opts in to."""

from __future__ import annotations

from mpilaunch.inspection import targets
from mpilaunch.inspection.command import Command
from mpilaunch.inspection.rank import Place
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import mca
from mpilaunch.rules import pairing

ROOT_CONSENT = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM")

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
_MEMORY = ("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE")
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


def _reach_srun(plan: Plan, facts: Facts) -> None:
    starter = facts.starter(plan.environ)
    used = [s.library for s in facts.subjects if s.library and (s.target.use == targets.CERTAIN or facts.expect)]
    # Where the site's default is unknown, naming the right plugin does no harm.
    cut_off = [each for each in used if pairing.works(each, starter or "none", plan.environ) is False]
    wanted = {pairing.plugin(each) for each in cut_off}
    if facts.command.family == "srun" and not facts.plugins.chosen and len(wanted) == 1 and cut_off == used:
        for name in wanted.intersection(facts.plugins.offered):
            reason = f"{cut_off[0].label} needs it"
            plan.set("SLURM_MPI_TYPE", name, reason, "srun-pmi-mismatch", local=True)
    is_alone = facts.position == "rank" and facts.place.launcher == "srun" and facts.size == 1
    if is_alone and any(each.vendor == "Open MPI" for each in cut_off):
        for name in _STEP:
            plan.set(name, None, "a single task is a singleton", "singleton-in-slurm-step")


def _unnest_slurm(plan: Plan, facts: Facts) -> None:
    if facts.command.family != "srun" and not (
        facts.command.submits and facts.command.head.argv[0].endswith(("sbatch", "salloc"))
    ):
        return
    if "SLURM_STEP_ID" in facts.environ and "SLURM_CPU_BIND_LIST" in facts.environ:  # a user sets no list
        for name in [name for name in plan.environ if name.startswith("SLURM_CPU_BIND")]:
            plan.set(name, None, "it is the binding of the step around this one", "slurm-nested")
    rivals = [name for name in _MEMORY if name in plan.environ]
    if len(rivals) > 1 and not facts.command.option("mem", "mem-per-cpu", "mem-per-gpu"):
        message, fix = "Slurm refuses rival memory variables", f"unset all but one of {' '.join(rivals)}"
        plan.findings.append(finding("slurm-nested", "warning", message, fix=fix))


def repair(plan: Plan, facts: Facts, profile: Profile) -> None:
    _reach_srun(plan, facts)
    _unnest_slurm(plan, facts)
    if not facts.has_ssh and facts.stays_here and facts.position in ("singleton", "launcher"):
        agents = ("plm", "plm_rsh_agent", "orte_rsh_agent")
        if all(mca.is_free(plan, facts, name) and f"{name} " not in facts.text for name in agents):
            reason = "there is no ssh, and one node needs none"
            plan.set("OMPI_MCA_plm", "^rsh", reason, "no-ssh-agent", local=True)


def opt_in(plan: Plan, facts: Facts, profile: Profile) -> None:
    if profile["mpi.allow_root"] and facts.host.uid == 0:
        for name in ROOT_CONSENT:
            plan.default(name, "1", "the profile allows root", profile.origin("mpi.allow_root"))
    if profile["mpi.oversubscribe"]:
        _oversubscribe(plan, facts, profile.origin("mpi.oversubscribe"))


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
