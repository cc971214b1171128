"""Trying MPI_Init and a collective before the job does.

The trial is a supervised job of its own, planned from the real job's facts. So it gets the same
environment, and what it leaves is cleaned up by the same code, even if mpilaunch is killed meanwhile.
"""

from __future__ import annotations

import fcntl
import os
import signal
import time

from mpilaunch.agent import prepare
from mpilaunch.agent.parent import ParentAgent
from mpilaunch.clean import remove
from mpilaunch.explain import logs
from mpilaunch.facts import command, library
from mpilaunch.front import inheritance, own_process
from mpilaunch.integrations import launchers, mpi
from mpilaunch.model import catalogue
from mpilaunch.model.enums import Severity, Verbosity
from mpilaunch.model.exit_status import SIGNAL_BASE, as_shell_reports
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Delegated, Profile, Request
from mpilaunch.model.trial import Trial
from mpilaunch.plan import planner
from mpilaunch.processes import roles, waits
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.system import deadline, linux, processes, sockets
from mpilaunch.system.processes import Process
from mpilaunch.trial.trial_design import Design, leads_off_node

TRIES = 4  # of a trial whose library has lost its own error message
_X_SECONDS = 3  # a real X server answers well within this time
_OUTPUT_BYTES = 2**20


def run(
    facts: Facts, designed: Design, profile: Profile, *, bare: bool = False, tries: int = TRIES
) -> tuple[Trial, str]:
    """The trial and its output. A bare one gets none of the plan's changes."""
    is_local = bool(facts.command.launcher) and not designed.everywhere
    environ = {name: value for name, value in facts.environ.items() if not (is_local and leads_off_node(facts, name))}
    job = os.urandom(6).hex()
    own = facts._replace(
        job=job,
        global_job=job,
        command=command.parse(designed.argv, profile, environ),
        environ=environ,
        unfound=(),
        has_limit=False,
        delegated=Delegated(),
        changes_break_mpi=bare,
    )
    request = Request(designed.argv, environ, _profile(profile, is_local=is_local), verbosity=Verbosity.QUIET)
    lost_signs = [library.lost_message_sign for library in mpi.ALL if library.lost_message_sign]
    for _ in range(tries):
        result, output = _run_once(request, own)
        if not result.status or not any(sign in output for sign in lost_signs):
            break
    # In an allocation, the job's own launcher takes its slots and its way of starting from the scheduler.
    has_all_hosts = not is_local or (facts.is_confined and not facts.allocation.id and not _has_remote_options(facts))
    asked = designed.ranks or max(len(result.sizes), 1)
    return result._replace(asked=asked, has_all_options=designed.has_all_options, has_all_hosts=has_all_hosts), output


def _has_remote_options(facts: Facts) -> bool:
    return bool(facts.command.option(*launchers.of(facts).remote_options.split()))


def _profile(profile: Profile, *, is_local: bool) -> Profile:
    """Two ranks must fit on any node, nothing of a trial is worth keeping, and the job's launch does the judging."""
    changed: dict[str, object] = {
        "mpi.oversubscribe": True,
        "cleanup.processes": "all",
        "cleanup.grace": 0,
        "tmpdir.keep": "never",
        "gpus.one_per_rank": False,
        "verify.mode": "never",
        "frameworks.env": [],
        "watch.deadlock": "off",
        "watch.stuck": "off",
        "watch.rank_failure": "off",
        **{f"rules.{rule}": "off" for rule in catalogue.RULES},
    }
    if is_local:
        changed["nodes.wrap"] = False
    return profile.changed(changed, "trial")


def _run_once(request: Request, facts: Facts) -> tuple[Trial, str]:
    output, launch_pid = linux.memory_file(), os.getpid()
    plan = planner.make(facts, request.profile)

    def supervise() -> int:
        own_process.die_with(launch_pid)
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for fd in (1, 2):
            os.dup2(output, fd)
        own_process.close_all_but((0, 1, 2))
        own_process.rename(own_process.TRIAL_NAME)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # under sanitize(), nobody has noted the mask yet
        inheritance.take_signals()
        own_process.block_signals()
        prepared = prepare.prepare(facts, plan, request.profile)
        status = ParentAgent(request, facts, plan, prepared).stay(post_mortem=False).status
        return as_shell_reports(status)

    fcntl.fcntl(output, fcntl.F_SETFL, os.O_APPEND)
    result = _watch(own_process.fork(supervise), request.profile["verify.timeout"])
    text = os.fsdecode(os.pread(output, _OUTPUT_BYTES, 0))
    os.close(output)
    return _with_output(result, text), text


def _with_output(result: Trial, text: str) -> Trial:
    reports, remarks = library.reports(text), tuple(dict.fromkeys(library.remarks(text)))
    sure = [
        finding
        for finding in logs.in_text("\n".join(remarks))
        if finding.severity is Severity.WARNING and result.status
    ]
    return result._replace(
        sizes=tuple(
            report["size"] for report in reports if report["stage"] == "done" and report["total"] == report["size"]
        ),
        library=next(filter(None, map(library.from_report, reports)), None),
        launcher=next((launchers.read_rank(report["ranks"]).launcher for report in reports if "ranks" in report), ""),
        absent=next((report["error"] for report in reports if report["stage"] == "absent"), ""),
        remarks=remarks,
        recognised=next((finding for finding in sure if finding.rule in catalogue.OF_TRIALS), None),
        likely=next(iter(sure), None),
        # A launcher may report the TERM that it sent to the other rank instead.
        had_bus_error=result.status == SIGNAL_BASE + signal.SIGBUS or "Bus error" in text,
    )


def _watch(pid: int, timeout: float) -> Trial:
    supervisor, began = processes.read(pid), time.monotonic()
    assert supervisor
    seconds_on_x = 0
    while processes.wait_gone([supervisor], min(1, began + timeout - time.monotonic())):
        snapshot = ProcessSnapshot()
        members = [p for p in snapshot.with_descendants(snapshot.children(pid)) if p.name not in roles.HELPER_NAMES]
        is_on_x = any(link.peer_port in sockets.X_PORTS for process in members for link in sockets.of(process.pid))
        seconds_on_x = seconds_on_x + 1 if is_on_x else 0
        if members and (seconds_on_x > _X_SECONDS or time.monotonic() >= began + timeout):
            result = _examine_hang(members)._replace(seconds=time.monotonic() - began)
            for process in members:
                remove.send(process.pid, process.start, signal.SIGKILL)
            with deadline.extended(timeout):
                os.waitpid(pid, 0)
            return result
        time.sleep(0.01)
    return Trial(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), time.monotonic() - began)


def _examine_hang(members: list[Process]) -> Trial:
    """A hang sleeps; a node that is only slow has processes that run, or wait for a disk."""
    samples, busy = 20, 0
    for _ in range(samples):
        states = [now.state for process in members if (now := processes.read(process.pid))]
        if "R" in states or "D" in states:
            busy += 1
        time.sleep(0.01)
    connections = waits.connections(members)
    return Trial(
        status=None,
        x_waits=tuple(wait.text for wait in connections if wait.port in sockets.X_PORTS),
        waits=(*(wait.text for wait in connections), *map(waits.sleeping_place, members)),
        idle=busy < samples / 2,
        # A scheduler's launcher may just be waiting for its turn.
        launcher_only=all(roles.may_start_ranks(process) and process.name not in roles.CARRIERS for process in members),
    )
