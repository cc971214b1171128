"""Reaching the job's other nodes, where mpilaunch may be missing.

Exporting variables is not enough: some never arrive, and a path that does may not exist there. So
mpilaunch starts again on each node, in front of each rank or of Open MPI's daemon, and judges that
node itself. Every form here falls back to the bare command.
"""

from __future__ import annotations

import os

from mpilaunch.inspection.command import Option
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import mca, places
from mpilaunch.profile import travel
from mpilaunch.system import files, host
from mpilaunch.system.disks import SHM
from mpilaunch.text import is_secret

_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-+,:@")
# bash, because dash would drop exported functions such as `module`.
_RANK_SCRIPT = 'shopt -s execfail; [ -x "$0" ] && exec "$0" "$1" -- "${@:2}"; exec "${@:2}"'
# With these the launcher looks the program up, or copies it, in a way of its own.
_OWN_LOOKUP = ("bcast", "multi-prog", "s", "preload-binary", "path", "gpath", "app", "configfile")
_AGENTS = {"orte": ("OMPI_MCA_orte_launch_agent", "orted"), "prte": ("PRTE_MCA_prte_launch_agent", "prted")}
_HYDRA_ARGUMENTS = "HYDRA_LAUNCHER_EXTRA_ARGS"
_HYDRA_LAUNCHERS = ("HYDRA_LAUNCHER", "HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP", "HYDRA_BOOTSTRAP_EXEC", "HYDRA_RMK")
_Edits = dict[int, tuple[int, list[str]]]  # at which word, how many words go, and what comes instead


def reach(plan: Plan, facts: Facts, profile: Profile) -> None:
    if not facts.wrapper or not _PLAIN.issuperset(facts.wrapper + files.INJECTED):
        _not_reached(plan, "mpilaunch is not installed as a command under a path of plain characters")
        return
    edits: _Edits = {}
    has_agent = facts.mpirun in _AGENTS and facts.spans_nodes and _agent(plan, facts, profile, edits)
    if facts.mpirun == "hydra" and facts.spans_nodes:
        _proxy(plan, facts, profile)
    if not has_agent or _needs_ranks(plan, facts, profile):
        _ranks(plan, facts, profile, edits)
    for at, (length, words) in sorted(edits.items(), reverse=True):
        plan.argv[at : at + length] = words


def _not_reached(plan: Plan, why: str) -> None:
    plan.findings.append(finding("nodes-unwrapped", "info", "the ranks on other nodes run as they would bare", why))


def _needs_ranks(plan: Plan, facts: Facts, profile: Profile) -> bool:
    """What mpirun's own environment cannot give this node's ranks without giving it to all."""
    return bool(
        profile["tmpdir.mode"] == "private"
        or profile["cleanup.processes"] == "all"
        or profile["shm.dir"]
        or profile["threads.share"]
        or profile["gpus.one_per_rank"]
        or places.fault(facts.disks[SHM], profile["shm.min_free"])
        or len(os.fsencode(plan.environ.get("TMPDIR", ""))) > profile["tmpdir.max_length"]
    )


def _payload(role: str, plan: Plan, facts: Facts, profile: Profile) -> str:
    def travels(key: str, value: object) -> bool:
        section, _, rest = key.partition(".")
        if section == "env" and "." in rest:
            name = rest.partition(".")[2]
            # Anyone on the node can read a command line. And the user's own value won here, so it must there.
            return not is_secret(name) and plan.environ.get(name) == value
        # mpirun forwards its parameters itself.
        forwarded = ("mca.", "mpi.allow_root", "mpi.oversubscribe") if role == travel.DAEMON else ()
        return not key.startswith(("description", "extends", "version", "match.", *forwarded))

    settings = {
        k: each.value for k, each in profile.settings.items() if each.origin != "default" and travels(k, each.value)
    }
    settings["verify.mode"] = "never"
    if role == travel.DAEMON:  # it may detach, which must not look like the job's end
        settings |= {
            "tmpdir.mode": "auto",
            "cleanup.processes": "none" if profile["cleanup.processes"] == "none" else "mpi",
        }
        if facts.mentions_container(profile["commands.containers"]):
            settings |= {"shm.dir": None, "shm.min_free": 0}
    return travel.encode(role, os.path.basename(profile.name), settings)


def _agent(plan: Plan, facts: Facts, profile: Profile, edits: _Edits) -> bool:
    variable, daemon = _AGENTS[facts.mpirun]
    flags = [
        each
        for each in facts.command.options
        if "launch_agent" in "".join((each.name, *each.values[:1])).replace("-", "_")
    ]
    theirs = (
        flags[-1].values[-1] if flags and flags[-1].values else mca.current(plan, facts, "orte_launch_agent") or daemon
    )
    # Other schedulers start the agent in ways that have not been tried.
    is_foreign = host.allocation(plan.environ) and "SLURM_JOB_ID" not in plan.environ
    if is_foreign or not _PLAIN.issuperset(theirs.replace(" ", "").replace("=", "")):
        return False
    agent = launch_agent(facts.wrapper, _payload(travel.DAEMON, plan, facts, profile), theirs)
    edits.update({each.at: (len(each.words), []) for each in flags})
    plan.set(variable, agent, "starts mpilaunch on the other nodes", profile.origin("nodes.wrap"), local=True)
    return True


def launch_agent(wrapper: str, payload: str, daemon: str) -> str:
    """One string with two readings: ssh gives it to a shell, and under Slurm it is split at spaces.

    To a shell the quoted part is a no-op, and agent.sh does the work. Split, it starts bash with a
    script (with tabs for spaces) that skips the words meant for the shell.
    """
    helper = os.path.join(files.INJECTED, "agent.sh")
    for_shell = f"true ; test -r {helper} && . {helper} ; env -u {wrapper} -u {payload}"
    script = _unsplittable(wrapper, payload, skip=len(for_shell.split()) - 5)
    return f"env -u ' {script} ' {for_shell} {daemon}"


def _unsplittable(wrapper: str, payload: str, skip: int = 0) -> str:
    """Three words, for a launcher that splits at spaces; the next one becomes bash's $0."""
    script = f'shift {skip};shopt -s execfail;test -x {wrapper}&&exec {wrapper} --forwarded {payload} -- "$@";exec "$@"'
    return "/bin/bash -pc " + script.replace(" ", "\t")


def _proxy(plan: Plan, facts: Facts, profile: Profile) -> None:
    """Slurm kills all that is left the moment its task ends, so the task has to be mpilaunch, not Hydra's proxy."""
    chosen = facts.command.option("launcher", "launcher-exec", "bootstrap", "bootstrap-exec", "rmk")
    variables = dict(facts.command.head.variables) | plan.environ
    overridden = any(variables.get(name, "slurm") != "slurm" for name in _HYDRA_LAUNCHERS)
    # Hydra would give these words to ssh just the same, so it must be certain to use srun.
    if chosen or overridden or not {"SLURM_JOB_ID", "SLURM_NODELIST", "SLURM_NNODES"} <= plan.environ.keys():
        return
    words = [
        plan.environ.get(_HYDRA_ARGUMENTS),
        _unsplittable(facts.wrapper, _payload(travel.DAEMON, plan, facts, profile)),
        "-",
    ]
    reason, origin = "starts mpilaunch on the other nodes", profile.origin("nodes.wrap")
    plan.set(_HYDRA_ARGUMENTS, " ".join(filter(None, words)), reason, origin, local=True)
    plan.default("HYDRA_LAUNCHER", "slurm", reason, origin, local=True)


def _ranks(plan: Plan, facts: Facts, profile: Profile, edits: _Edits) -> None:
    command = facts.command
    obstacle = command.option(*_OWN_LOOKUP if command.family == "mpirun" else _OWN_LOOKUP[:2])
    obstacle = obstacle or next((each for each in command.options if each.name.startswith("container")), None)
    if obstacle or "SLURM_BCAST" in plan.environ:
        _not_reached(plan, f"{obstacle.words[0] if obstacle else 'SLURM_BCAST'} decides how the program is started")
        return
    prefix = [
        "/bin/bash",
        "-pc",
        _RANK_SCRIPT,
        facts.wrapper,
        f"--forwarded={_payload(travel.RANK, plan, facts, profile)}",
    ]
    for program in command.programs:
        if not program.argv or program.at in facts.unfound:
            # A launcher also looks in the working directory, and has its own words for a missing program.
            _not_reached(plan, "the program is not on PATH here; name it with a slash, as in ./app")
            continue
        name = _job_name(plan, facts, command.argv[program.at])
        separated = command.argv[program.at - 1] == "--"
        edits[program.at - separated] = (separated, [*name, *["--"] * separated, *prefix])


def _job_name(plan: Plan, facts: Facts, program: str) -> list[str]:
    """Slurm names a new job after its program, which would now be bash."""
    named: Option | None = facts.command.option("J", "job-name")
    if facts.command.family != "srun" or named or "SLURM_JOB_NAME" in plan.environ:
        return []
    return [f"--job-name={os.path.basename(program)}"]
