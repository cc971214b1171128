"""Trying MPI_Init and a collective before the job does.

The trial is itself a supervised job with the same profile, so it gets the same environment, and
whatever it leaves is cleaned up by the same code, even if mpilaunch is killed meanwhile.
"""

from __future__ import annotations

import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping

from mpilaunch.clean import kinds, remove
from mpilaunch.clean.snapshot import ProcessSnapshot
from mpilaunch.diagnose import waits
from mpilaunch.inspection import library, mca, targets
from mpilaunch.model import catalogue
from mpilaunch.model.facts import Facts, Subject
from mpilaunch.model.finding import Finding
from mpilaunch.model.profile import Profile
from mpilaunch.plan import fabrics
from mpilaunch.rules import trial
from mpilaunch.rules.trial import Trial
from mpilaunch.state.cache import Cache
from mpilaunch.supervise import forks
from mpilaunch.system import files, host, linux, processes, sockets
from mpilaunch.system.processes import Process

Start = Callable[[list[str], dict[str, str]], int]  # runs a command under supervision

# mpirun's options that bear on whether start-up works. Placement and output files are left out.
_KEPT = """mca gmca omca prtemca pmixmca gpmixmca x env genv genvlist envlist genvnone envnone allow-run-as-root
    prefix tune am path wdir wd tmpdir launcher launcher-exec bootstrap iface pmi-port"""
_NO_DEFAULT_HOSTS = {"orte": "--mca orte_default_hostfile none", "prte": "--prtemca prte_default_hostfile none"}
_SRUN_DROPPED = "o output e error i input pty l label J job-name"
_SCHEDULERS = ("SLURM_", "PBS_", "LSB_", "LSF_", "SGE_", "PE_HOSTFILE", "FLUX_", "COBALT_", "LOADL_")
_TUNING = ("OMPI_", "OPAL_", "PRTE_", "PMIX_", "HWLOC_", "UCX_", "FI_", "PSM", "I_MPI_", "MPI", "MV2_", "HYDRA_")
_PROGRAM_SPECIFIC = ("SLURM_MPI_TYPE", "HOME", *fabrics.VARIABLES)  # the trial's own plan would not arrive at these
# Open MPI 4 with PMIx 4 can lose its own error message on the way to its daemon, above all on a busy node.
_GARBLED, _TRIES = "orte/util/show_help.c", 4
_X_PATIENCE = 3  # a real X server answers well within this many seconds


def verify(facts: Facts, environ: Mapping[str, str], profile: Profile, cache: Cache, start: Start) -> list[Finding]:
    always = profile["verify.mode"] == "always"
    found = []
    for subject in filter(lambda each: _is_tried(facts, each, always=always), facts.subjects):
        argv, _ = _command(facts, subject, always=always)
        key = _key(facts, subject, argv, environ)
        if not always and cache.get(key):
            continue
        result, output = attempt(facts, subject, environ, profile, start, always=always)
        fault = trial.judge(facts, subject, result, environ)
        found += [fault] if fault else []
        # srun cuts long lines and may interleave the pieces; without that line, the pass is not kept.
        loaded = next((each for each in library.reports(output) if each["stage"] == "loaded"), None)
        if loaded and not fault:
            watched = library.dependencies(loaded, environ, project=_selects(facts, subject))
            parameters = mca.parameter_files(facts.command, environ, facts.parameter_files)
            cache.put(key, True, [*watched, *_programs(argv, environ), *parameters])
    return found


def attempt(
    facts: Facts, subject: Subject, environ: Mapping[str, str], profile: Profile, start: Start, *, always: bool
) -> tuple[Trial, str]:
    argv, asked = _command(facts, subject, always=always)
    given = facts.environ | {name: environ[name] for name in _PROGRAM_SPECIFIC if name in environ}
    if not always and facts.command.launcher:
        given = {k: v for k, v in given.items() if not k.startswith(_SCHEDULERS) and k not in host.NODE_LISTS}
    for _ in range(_TRIES):
        result, output = _run(argv, given, start, profile["verify.timeout"])
        if not result.status or _GARBLED not in output:
            break
    return result._replace(asked=asked or max(len(result.sizes), 1), faithful=always or not facts.spans_nodes), output


def profile_for_trial(profile: Profile) -> Profile:
    """Two ranks must fit on any node, nothing of a trial is worth keeping, and the job's launch does the judging."""
    changed = {"verify.mode": "never", "mpi.oversubscribe": True, "cleanup.processes": "all", "cleanup.grace": 0}
    changed |= {"tmpdir.keep": "never", "gpus.one_per_rank": False}
    return profile.changed(changed | {f"rules.{rule}": "off" for rule in catalogue.RULES}, "trial")


def _is_tried(facts: Facts, subject: Subject, *, always: bool) -> bool:
    """Never inside a rank, where MPI_Init can be called only once."""
    if not (subject.target.python or subject.libmpi) or facts.position == "rank":
        return False
    if facts.command.family == "srun":
        return always and len(facts.subjects) == 1
    if facts.command.family not in ("", "mpirun"):
        return False
    possible = subject.target.use == targets.POSSIBLE and facts.position == "launcher"
    return always or possible or subject.target.use == targets.CERTAIN or (facts.expect or 0) > 1


def _selects(facts: Facts, subject: Subject) -> bool:
    return bool(subject.target.program.selectors or facts.command.head.selectors)


def _env(variables: tuple[tuple[str, str], ...]) -> list[str]:
    return ["env", *map("=".join, variables)] if variables else []


def _command(facts: Facts, subject: Subject, *, always: bool) -> tuple[list[str], int]:
    command, head = facts.command, facts.command.head
    words = _env(subject.target.program.variables) + library.probe_words(subject.target, subject.libmpi, "start")
    if not command.launcher:
        return words, 1
    launcher = [*_env(head.variables), *head.selectors, head.argv[0]]
    if command.family == "srun":
        options = [each for each in command.options if each.name not in _SRUN_DROPPED.split()]
        return [*launcher, *(word for each in options for word in each.words), *words], facts.size or 0
    kept = _KEPT.split() + (command.launcher.hosts.split() if always else [])
    options = [each for each in command.options if each.name in kept and (always or not _names_hosts(each.values))]
    if facts.has_default_hosts and not always:
        launcher += _NO_DEFAULT_HOSTS.get(facts.mpirun, "").split()
    size = 1 if facts.size == 1 else 2
    return [*launcher, *(word for each in options for word in each.words), "-n", str(size), *words], size


def _names_hosts(values: tuple[str, ...]) -> bool:
    return any(word in "".join(values[:1]) for word in ("hostfile", "dash_host", "rankfile", "HOST_FILE"))


def _programs(argv: list[str], environ: Mapping[str, str]) -> Iterator[str]:
    """The launcher, the interpreter and the prefixes. Building the job's own program again needs no new trial."""
    return filter(None, (files.which(word, environ) for word in argv[: argv.index(library.PROBE)]))


def _key(facts: Facts, subject: Subject, argv: list[str], environ: Mapping[str, str]) -> list[object]:
    """A pass holds only while all of this, and the files that it loaded, stay the same."""
    tuning = sorted(
        (name, value.replace(facts.job, ""))
        for name, value in environ.items()
        if name.startswith(_TUNING) and not name.startswith("MPILAUNCH_")
    )
    excludes_gl = "-gl" in environ.get("HWLOC_COMPONENTS", "").split(",")
    listeners = (
        [] if excludes_gl else [s for s in sockets.table() if s.port in sockets.X_PORTS and s.state == sockets.LISTEN]
    )
    machine = [facts.host.boot, facts.host.name, linux.read_link("/proc/self/ns/net"), listeners]
    return ["pass", library.lookup_key(argv, environ), tuning, machine, os.getcwd() if _selects(facts, subject) else ""]


def _run(argv: list[str], environ: dict[str, str], start: Start, seconds: float) -> tuple[Trial, str]:
    output, parent = linux.memory_file(), os.getpid()

    def supervise() -> int:
        linux.die_with(parent)
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for fd in (1, 2):
            os.dup2(output, fd)
        forks.close_all_but((0, 1, 2))
        linux.rename_self(kinds.TRIAL)
        status = start(argv, environ)
        return status if status >= 0 else 128 - status

    fcntl.fcntl(output, fcntl.F_SETFL, os.O_APPEND)
    pid = forks.fork(supervise)
    result = _watch(pid, seconds)
    text = os.fsdecode(os.pread(output, 2**20, 0))
    os.close(output)
    reports = library.reports(text)
    libraries = list(filter(None, map(library.from_report, reports)))
    return result._replace(
        sizes=tuple(each["size"] for each in reports if each["stage"] == "done" and each["total"] == each["size"]),
        library=libraries[0] if libraries else None,
        absent=next((each["error"] for each in reports if each["stage"] == "absent"), ""),
        remarks=tuple(dict.fromkeys(library.remarks(text))),
    ), text


def _watch(pid: int, seconds: float) -> Trial:
    supervisor, began = processes.read(pid), time.monotonic()
    assert supervisor
    on_x = 0
    while processes.wait_gone([supervisor], min(1, began + seconds - time.monotonic())):
        snapshot = ProcessSnapshot()
        members = [p for p in snapshot.with_descendants(snapshot.children(pid)) if p.name not in kinds.HELPER_NAMES]
        linked = any(link.peer_port in sockets.X_PORTS for each in members for link in sockets.of(each.pid))
        on_x = on_x + 1 if linked else 0
        if members and (on_x > _X_PATIENCE or time.monotonic() >= began + seconds):
            result = _autopsy(members)._replace(seconds=time.monotonic() - began)
            for each in members:
                remove.send(each.pid, each.start, signal.SIGKILL)
            os.waitpid(pid, 0)
            return result
        time.sleep(0.01)
    return Trial(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), time.monotonic() - began)


def _autopsy(members: list[Process]) -> Trial:
    """A hang sleeps; a node that is only slow has processes that run, or wait for a disk."""
    busy = 0
    for _ in range(20):
        busy += any((now := processes.read(each.pid)) and now.state in "RD" for each in members)
        time.sleep(0.01)
    connections = waits.connections(members)
    return Trial(
        status=None,
        x_waits=tuple(each.text for each in connections if each.port in sockets.X_PORTS),
        waits=(*(each.text for each in connections), *map(waits.sleeping_place, members)),
        idle=busy < 10,
        launcher_only=all(
            each.name.startswith(kinds.LAUNCHERS + kinds.DAEMONS) and each.name != "srun" for each in members
        ),
    )
