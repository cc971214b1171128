"""What one snapshot of a job shows: whether its ranks are one job, which are missing, and which has failed.

A node that gave no answer is unknown, and unknown accuses nobody. timeline.py compares one snapshot with another.
"""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Iterable, Sequence

from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Recovery, Severity
from mpilaunch.model.exit_status import SIGNAL_BASE, as_shell_reports
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.watch import Activity, Answer, Blocker, Failure, JobSnapshot, JoinState, RankView
from mpilaunch.processes import blame
from mpilaunch.text import plural
from mpilaunch.watch import stack_tree

_LAST_CALL = "Finalize"
_LEFT_EARLY = "it left early"
# A rank that waits for a client, or for a server, may do so for as long as it likes.
_OPEN_ENDED_CALLS = ("Comm_accept", "Comm_connect", "Comm_join", "Lookup_name")
_JOINING_CALLS = ("Init", "init_process_group")
_SLOW_CALLS = (*_JOINING_CALLS, "Comm_spawn", "MPI")
# A launcher that has lost a rank to a KILL exits with one of these. After MPI_Abort it exits with the code given there.
_AFTER_KILL = (signal.SIGKILL, -signal.SIGKILL, SIGNAL_BASE + signal.SIGKILL, 255)
MAY_BE_ABORT = "if the job's output shows an MPI_Abort, the rank named there is the cause, and the launcher killed all"


def placed(found: Finding, ranks: Iterable[RankView | Failure]) -> Finding:
    own = list(ranks)
    return found._replace(hosts=tuple(sorted({e.host for e in own})), ranks=tuple(sorted({e.rank for e in own})))


def singletons(ranks: Sequence[RankView]) -> Finding | None:
    """Processes that one launcher has started, and that have each initialised MPI alone."""
    alone = [rank for rank in ranks if rank.join_state is JoinState.ALONE and (rank.size or 0) > 1]
    if not alone:
        return None
    first, launcher = alone[0], launchers.get(alone[0].launcher)
    message = (
        f"{launcher.title} started {first.size} processes, but each has initialised {first.library} as rank 0 of 1"
    )
    evidence = (
        f"seen in {stack_tree.numbered(rank.rank for rank in alone)} on {stack_tree.folded(e.host for e in alone)}"
    )
    return placed(finding(launcher.mismatch_rule, Severity.WARNING, message, evidence), alone)


def wrong_size(ranks: Sequence[RankView], expect: int) -> Finding | None:
    others = [rank for rank in ranks if rank.size not in (None, expect) and rank.join_state is not JoinState.UNKNOWN]
    if not others:
        return None
    launcher = launchers.get(others[0].launcher)
    message = f"expected {plural(expect, 'rank')}, but {launcher.title} has started {others[0].size}"
    return placed(finding("unexpected-size", Severity.ERROR, message), others)


def unseen(ranks: Sequence[RankView], facts: Facts, expect: int) -> Finding | None:
    """For a job that has ended under --expect, and was not seen to be wrong."""
    cut_off = [rank._replace(join_state=JoinState.ALONE) for rank in ranks if rank.join_state is JoinState.CUT_OFF]
    if cut_off or facts.size == expect or any(rank.size == expect for rank in ranks) or (expect == 1 and not ranks):
        return singletons(cut_off)
    message = f"expected {plural(expect, 'rank')}, but the job ended and no launch of that size was seen"
    return finding("unexpected-size" if ranks else "unverified", Severity.ERROR, message)


def is_all_here(ranks: Sequence[RankView]) -> bool:
    """Whether these are all the ranks of their launches."""
    counts = Counter(rank.launch for rank in ranks)
    return bool(ranks) and all(rank.size == counts[rank.launch] for rank in ranks)


def may_run_elsewhere(here: Answer, launcher_names: Sequence[str]) -> bool:
    """Whether the job may have ranks on other nodes. The names are those of its launchers' processes on this one."""
    if not is_all_here(here.ranks):
        return True
    # A script may run several launchers at once, and those that have no rank here have theirs elsewhere.
    launches = {rank.launch: launchers.get(rank.launcher) for rank in here.ranks}
    if remote := sum(name in launchers.REMOTE_PROCESS_NAMES for name in launcher_names):
        return remote > sum(launcher.is_remote for launcher in launches.values())
    may_have_spawned = any(rank.library for rank in here.ranks)
    return bool(here.peers) and (may_have_spawned or len(launcher_names) > len(launches))


def is_open_ended(snapshot: JobSnapshot, launch: str) -> bool:
    return any(rank.call in _OPEN_ENDED_CALLS for rank in snapshot.launches[launch])


def is_in_slow_call(rank: RankView) -> bool:
    """At a large scale, starting takes minutes, and its traffic is the daemons'. "MPI" is a call without a name."""
    return rank.call.startswith(_SLOW_CALLS)


def is_joining(rank: RankView) -> bool:
    return rank.call.startswith(_JOINING_CALLS)


def may_wake(rank: RankView) -> bool:
    """Whether another of its threads may yet send something. One that waits for a lock without a time limit cannot."""
    return any(thread.runs_program and thread.wait.on is not Blocker.LOCK for thread in rank.threads)


def is_doomed(snapshot: JobSnapshot, failure: Failure) -> bool:
    """For a launch whose ranks all wait: whether it provably cannot get past that failure."""
    ranks = snapshot.launches.get(failure.launch, [])
    others = [rank for rank in ranks if rank.rank != failure.rank]
    if is_open_ended(snapshot, failure.launch) or any(may_wake(rank) or rank.call == "MPI" for rank in others):
        return False
    # They may be waiting for processes that they have spawned, or that have spawned them.
    has_spawned = len(snapshot.launches) > snapshot.launcher_count and not all(
        all_wait(snapshot, launch) for launch in snapshot.launches
    )
    if has_spawned or snapshot.unknown_hosts or any(answer.has_partners for answer in snapshot.answers):
        return False
    is_dead = len(others) == len(ranks)
    return not (is_dead and any(answer.recovery is not Recovery.NONE for answer in snapshot.answers))


def awaits_restart(snapshot: JobSnapshot) -> bool:
    """Whether a launch has lost a rank, and its launcher is going to start all of them again."""
    lacks_ranks = any(len(ranks) < (ranks[0].size or 0) for ranks in snapshot.launches.values())
    has_failed = any(
        end.launch in snapshot.launches and end.status != 0 for end in (*snapshot.failures, *snapshot.lost_ends)
    )
    return lacks_ranks and has_failed and any(answer.recovery is Recovery.RESTARTS for answer in snapshot.answers)


def is_whole(snapshot: JobSnapshot, launch: str) -> bool:
    """Whether every rank of the launch is accounted for, alive or failed."""
    ranks = snapshot.launches.get(launch, [])
    numbers = {rank.rank for rank in ranks} | {
        failure.rank for failure in snapshot.failures if failure.launch == launch
    }
    numbers |= vanished(snapshot, launch)
    return bool(ranks) and all(rank.size == len(numbers) for rank in ranks)


def vanished(snapshot: JobSnapshot, launch: str) -> set[int]:
    """The ranks that have ended, and nobody knows how."""
    lost = {end.rank for end in snapshot.lost_ends if end.launch == launch and end.join_state is JoinState.JOINED}
    lost -= {rank.rank for rank in snapshot.launches.get(launch, [])}
    lost -= {failure.rank for failure in snapshot.failures if failure.launch == launch}
    return lost | _unfollowed(snapshot, launch)


def _unfollowed(snapshot: JobSnapshot, launch: str) -> set[int]:
    """The ranks that have ended where nobody followed them. A scheduler's tasks can only be in its allocation."""
    ranks = snapshot.launches.get(launch, [])
    if (
        not (ranks and snapshot.is_of_allocation and launchers.get(ranks[0].launcher).is_remote)
        or snapshot.may_hide_ranks
    ):
        return set()
    # Until the start is over, a missing rank may be yet to come.
    if not all(rank.join_state is JoinState.JOINED and not rank.call.startswith(_SLOW_CALLS) for rank in ranks):
        return set()
    failed = {failure.rank for failure in snapshot.failures if failure.launch == launch}
    return set(range(ranks[0].size or 0)) - {rank.rank for rank in ranks} - failed


def departed(snapshot: JobSnapshot, launch: str) -> set[int]:
    """The ranks that have exited with status 0."""
    own = [failure for failure in snapshot.failures if failure.launch == launch]
    others = {failure.rank for failure in own if failure.status != 0} | {
        rank.rank for rank in snapshot.launches.get(launch, [])
    }
    return {failure.rank for failure in own} - others


def all_wait(snapshot: JobSnapshot, launch: str) -> bool:
    ranks = snapshot.launches.get(launch, [])
    are_waiting = {rank.activity for rank in ranks} == {Activity.WAITING}
    return are_waiting and is_whole(snapshot, launch) and not is_ending(snapshot, launch)


def is_ending(snapshot: JobSnapshot, launch: str) -> bool:
    """Whether every rank is in its last call, or has left."""
    ranks = snapshot.launches[launch]
    if any(rank.call != _LAST_CALL for rank in ranks):
        return False
    numbers = {rank.rank for rank in ranks} | departed(snapshot, launch) | vanished(snapshot, launch)
    return all(rank.size == len(numbers) for rank in ranks)


def picture(snapshot: JobSnapshot, launch: str | None = None) -> list[str]:
    """The tree of stacks, and what could not be seen."""
    lines = [
        line for key, ranks in snapshot.launches.items() if launch in (None, key) for line in stack_tree.lines(ranks)
    ]
    if snapshot.unknown_hosts:
        lines.append(f"unknown: {stack_tree.folded(snapshot.unknown_hosts)} did not answer in time, or lacks mpilaunch")
    if snapshot.is_partial:
        lines.append("unknown: the scheduler has not told which nodes the job has, or it is still in the queue")
    return lines + list(dict.fromkeys(remark for answer in snapshot.answers for remark in answer.remarks))


def awaited_failure(snapshot: JobSnapshot, launch: str) -> Failure | None:
    """For a launch whose ranks all wait: the rank that has failed or left early. Without one, it is a deadlock."""
    failed = current_failures(snapshot, launch)
    # Since the other ranks live, a TERM was not the launcher's.
    ended = (failure for failure in failed if failure.status != 0 and not failure.cause)
    if first := blame.first_failure(failed) or min(ended, key=lambda failure: failure.time, default=None):
        return first
    if any(may_wake(rank) for rank in snapshot.launches[launch]):  # they may be waiting for that thread
        return None
    for rank in sorted(snapshot.launches[launch], key=lambda rank: rank.rank):
        if rank.call == _LAST_CALL:
            who = (launch, rank.rank, rank.host, rank.pid)
            return Failure(
                *who, snapshot.wall_time, cause=_LEFT_EARLY, where=rank.where, join_state=rank.join_state, is_alive=True
            )
    return None


def current_failures(snapshot: JobSnapshot, launch: str) -> list[Failure]:
    """Those of an earlier attempt are left out."""
    ranks = snapshot.launches[launch]
    alive = {(rank.host, rank.pid) for rank in ranks}
    gone = set(range(ranks[0].size or 0)) - {rank.rank for rank in ranks}
    own = (failure for failure in snapshot.failures if failure.launch == launch)
    return [failure for failure in own if (failure.host, failure.pid) in alive or failure.rank in gone]


def explains(failure: Failure, status: int) -> bool:
    """Whether a job with that status can have died of it. After MPI_Abort, Hydra kills all ranks in any order."""
    return not failure.may_be_launchers or status in _AFTER_KILL


def has_own_cause(failure: Failure) -> bool:
    """A compiled rank that has lost its peer exits with an error, or is killed, just as the one at fault may."""
    has_crashed = (failure.status or 0) < 0 and failure.status != -signal.SIGKILL
    return has_crashed or bool(failure.where or failure.cause)


def is_worth_telling(failure: Failure) -> bool:
    """One task of a farm may fail without harm to the others."""
    return failure.join_state in (JoinState.LOADED, JoinState.JOINED) and not failure.is_announced


def exit_status(failure: Failure) -> int:
    """As a shell would report it."""
    return as_shell_reports(failure.status or 1)


def latest_failures(failures: Iterable[Failure]) -> list[Failure]:
    """Those of the launch that failed last. A script may have gone on after an earlier one."""
    ordered = sorted((failure for failure in failures if failure.status != 0), key=lambda failure: failure.time)
    return [failure for failure in ordered if failure.launch == ordered[-1].launch]


def rank_failed(
    first: Failure, failures: Iterable[Failure], waiting: Sequence[RankView] = (), *evidence: str
) -> Finding:
    """Such as "rank 1 on n2 died first: ValueError: no data at train.py:17; 3 others followed"."""
    cause = first.cause or _ending(first.status)
    if first.cause and first.status == -signal.SIGKILL and not first.where:
        cause = f"SIGKILL: {first.cause}"
    told = "left early" if first.cause == _LEFT_EARLY else f"{'failed' if first.is_alive else 'died'} first: {cause}"
    message = f"rank {first.rank} on {first.host} {told}"
    if first.where:
        message += f" at {first.where}"
    followers = {failure.rank for failure in failures if failure.launch == first.launch and failure.status != 0} - {
        first.rank
    }
    others = [rank for rank in waiting if rank.rank != first.rank]
    if blame.has_timed_out(first):
        message += "; it had been waiting for another rank"
    if first.is_alive:
        message += "; it waits in MPI_Finalize"
    if followers:
        message += f"; {plural(len(followers), 'other')} followed"
    if others:
        message += f"; {stack_tree.sentence(others)}"
    return placed(finding("rank-failed", Severity.WARNING, message, *evidence), [first])


def failed_unnoticed(first: Failure, failures: Iterable[Failure], finished: Sequence[Failure]) -> Finding:
    """For a job that has exited 0, although that rank had failed. The finished ranks have exited 0 too."""
    found = rank_failed(first._replace(is_alive=False), failures)
    evidence = "the program starts its ranks itself, and has not passed that on"
    found = found._replace(message=f"{found.message}; yet the job exits 0", evidence=(evidence,))
    if has_own_cause(first) or not finished:
        return found
    others = stack_tree.numbered(rank.rank for rank in finished)
    doubt = f'{others} finished; if rank {first.rank} says "Connection closed by peer", it had more batches to train on'
    return found._replace(evidence=(evidence, doubt))


def _ending(status: int | None) -> str:
    if status is None:
        return "an unknown status"
    if status >= 0:
        return f"exit status {status}"
    return signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
