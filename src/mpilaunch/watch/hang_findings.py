"""What is said of a launch that does not get on: who waits for whom, and what that one waits on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized

from mpilaunch import units
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.watch import Activity, Blocker, Failure, Frame, JobSnapshot, RankView, Task, Wait
from mpilaunch.watch import calls, contact, judging, stack_tree
from mpilaunch.watch.rank_states import JudgedRank, RankState
from mpilaunch.watch.timeline import HangState, Standstill

_MOST_DOUBTS, _MOST_CULPRITS = 4, 3  # in a message
_BLOCKED = {
    Blocker.NONE: "computes",
    Blocker.TIMER: "sleeps",
    Blocker.LOCK: "waits on a lock or queue",
    Blocker.TIMED_LOCK: "waits on a lock or queue, with a time limit",
    Blocker.FILE_LOCK: "waits for a lock file",
    Blocker.FILE: "waits for a file system",
    Blocker.PIPE: "waits on a queue or pipe",
    Blocker.CHILD: "waits for a child process",
    Blocker.TERMINAL: "waits for the terminal or a standard stream",
    Blocker.SOCKET: "waits for a connection",
    Blocker.STOP: "has been stopped",
    Blocker.DEBUGGER: "is held by a debugger",
    Blocker.OTHER: "waits",
}
_FIXES = {
    Blocker.LOCK: "find what should release that lock or fill that queue",
    Blocker.PIPE: "find what should be at the other end of that queue or pipe",
    Blocker.FILE_LOCK: "see why the lock is kept; if no process on any node has it, remove the stale lock file",
    Blocker.FILE: "see whether that path answers on that node, and tell your administrators if it does not",
    Blocker.STOP: "send that process SIGCONT",
    Blocker.TERMINAL: "take the input() or breakpoint() out of the program",
}
_FORKED_LOCK = (
    "find what should release that lock. If another thread had it when the worker was forked, nothing will; "
    "then start workers with 'spawn' or 'forkserver', which is a DataLoader's multiprocessing_context"
)
_IF_MEANT = "if that is meant to take so long, raise watch.patience"
_SAME_CALL = "the ranks' calls match, so look at the network between their nodes, or for a peer that is missing"
_NOT_MET = "the ranks have not found each other yet; `mpilaunch doctor -- COMMAND` checks their launcher and nodes"
_OTHER_CALLS = "change the program so that the ranks' calls match; the smallest group of ranks is shown first"
_UNEVEN_CALLS = "the ranks are in the same call; check that they have made it equally often, with one group and root"
_ALL_RECEIVE = "every rank waits for a message, or for one to be received; one has to go first, or use Sendrecv"
_UNEVEN_STEPS = "the ranks may have different numbers of batches; give each the same number, or use DDP's join()"
_POINT_TO_POINT = ("Send", "Ssend", "Rsend", "Recv", "Mrecv", "Probe", "Wait", "send", "recv")


def of(snapshot: JobSnapshot, found: Standstill) -> Finding:
    if found.failure:
        failures = judging.current_failures(snapshot, found.launch)
        return judging.rank_failed(found.failure, failures, found.waiting, *judging.picture(snapshot, found.launch))
    if found.state is HangState.UNSEEN:
        return _incomplete(snapshot, found)
    return _deadlock(snapshot, found) if found.state is HangState.DEADLOCKED else _stuck(snapshot, found)


def with_doubts(found: Finding, doubts: Sequence[str]) -> Finding:
    """For a job that the user wants ended, and that is not."""
    reasons = (f"it is not ended, since {doubt}" for doubt in doubts[:_MOST_DOUBTS])
    return found._replace(evidence=(*found.evidence, *reasons))


def culprit(snapshot: JobSnapshot, found: Standstill) -> Failure | None:
    """Return the rank that the others wait for, in the form of a failure, if there is one."""
    if found.failure or not found.culprits:
        return found.failure
    first = found.culprits[0]
    rank, line = first.rank, calls.own_line(first.cause.frames if first.cause else ())
    where = line.place if line else rank.where
    who, began = (rank.launch, rank.rank, rank.host, rank.pid), snapshot.wall_time - found.seconds
    return Failure(*who, began, cause=_doing(first), where=where, join_state=rank.join_state, is_alive=True)


def _deadlock(snapshot: JobSnapshot, found: Standstill) -> Finding:
    ranks, launch = found.waiting, found.launch
    lasted = units.format_duration(found.seconds)
    message = f"every rank waits, and nothing has moved for {lasted}: {stack_tree.sentence(ranks)}"
    departed, vanished = judging.departed(snapshot, launch), judging.vanished(snapshot, launch)
    if departed:
        message += f"; {stack_tree.numbered(departed)} {_has(departed)} exited with status 0"
    if vanished:
        message += f"; {stack_tree.numbered(vanished)} {'is' if len(vanished) == 1 else 'are'} gone"
    evidence = (*judging.picture(snapshot, launch), *_nccl_lines(snapshot, launch))
    told = judging.placed(finding("deadlock", Severity.WARNING, message, *evidence), ranks)
    if departed or vanished:
        return told
    return _with_obstacle(told._replace(fix=_deadlock_fix(snapshot, ranks)), snapshot, ranks)


def _with_obstacle(told: Finding, snapshot: JobSnapshot, ranks: Sequence[RankView]) -> Finding:
    obstacle = contact.obstacle(snapshot, ranks)
    if not obstacle:
        return told
    fix = obstacle.fix if obstacle.is_proven or not told.fix else f"{obstacle.fix}; if it still hangs, {told.fix}"
    return told._replace(message=f"{told.message}; {obstacle.sentence}", fix=fix)


def _deadlock_fix(snapshot: JobSnapshot, ranks: Sequence[RankView]) -> str:
    if all(map(judging.is_joining, ranks)):
        return _NOT_MET
    if len({rank.frames for rank in ranks}) > 1:
        return _UNEVEN_STEPS if any(rank.call == calls.BACKWARD for rank in ranks) else _OTHER_CALLS
    if ranks[0].call.startswith(_POINT_TO_POINT):
        return _ALL_RECEIVE
    is_uneven = snapshot.collectives and snapshot.collectives.are_uneven
    return _UNEVEN_CALLS if is_uneven or len({rank.host for rank in ranks}) == 1 else _SAME_CALL


def _nccl_lines(snapshot: JobSnapshot, launch: str) -> Iterator[str]:
    """NCCL names processes by pid and address. Two nodes may have the same pid, which then names neither."""
    if not (snapshot.collectives and snapshot.collectives.are_uneven):
        return
    by_pid: dict[int, list[RankView]] = {}
    for rank in snapshot.launches[launch]:
        by_pid.setdefault(rank.pid, []).append(rank)
    behind = [by_pid[pid][0].rank for pid in snapshot.collectives.behind if len(by_pid.get(pid, ())) == 1]
    if len(behind) == len(snapshot.launches[launch]):
        yield "by NCCL's own counts, each rank has launched a collective that another has not"
    else:
        who = stack_tree.numbered(behind) if behind else "some ranks"
        yield f"by NCCL's own counts, {who} {_has(behind)} launched fewer collectives than the others"


def _stuck(snapshot: JobSnapshot, found: Standstill) -> Finding:
    lasted, culprits = units.format_duration(found.seconds), [judged.rank for judged in found.culprits]
    waiting = stack_tree.sentence(found.waiting)
    if not culprits:
        message = f"no rank has been seen to get past its line for {lasted}: {waiting}"
    elif found.waiting and all(map(judging.is_joining, found.waiting)):
        late = "; ".join(
            f"{_who([judged.rank])} is in {_place(judged.rank.frames)}, and {_doing(judged)}"
            for judged in found.culprits[:_MOST_CULPRITS]
        )
        size = found.waiting[0].size or len(found.waiting) + len(culprits)
        message = f"{len(found.waiting)} of {size} {_has(found.waiting)} joined; {late}; that has lasted {lasted}"
    else:
        holds = f"{_who(culprits)} {'holds' if len(culprits) == 1 else 'hold'} up the job: {_deeds(found.culprits)}"
        message = "; ".join(filter(None, [holds, waiting, f"that has lasted {lasted}"]))
    evidence = (
        *judging.picture(snapshot, found.launch),
        *_worker_lines(found.culprits),
        *_nccl_lines(snapshot, found.launch),
    )
    fix = _fix(found.culprits[0]) if found.state is HangState.STUCK else _IF_MEANT
    return judging.placed(
        finding("rank-stuck", Severity.WARNING, message, *evidence, fix=fix), culprits or found.waiting
    )


def _has(ranks: Sized) -> str:
    return "has" if len(ranks) == 1 else "have"


def _who(ranks: Sequence[RankView]) -> str:
    return f"{stack_tree.numbered(rank.rank for rank in ranks)} on {stack_tree.folded(rank.host for rank in ranks)}"


def _deeds(culprits: Sequence[JudgedRank]) -> str:
    """Such as "it sleeps in load (data.py:12)". Ranks that do the same are named together."""
    groups: dict[str, list[int]] = {}
    for judged in culprits:
        is_in_cause = judged.cause and (judged.cause.frames or judged.cause in judged.rank.workers)
        deed = _located(_doing(judged), () if is_in_cause else judged.rank.frames)
        groups.setdefault(deed, []).append(judged.rank.rank)
    if len(groups) == 1:
        return f"{_subject(culprits[0].rank, 'it') if len(culprits) == 1 else 'each'} {next(iter(groups))}"
    named = (f"{'each of ' if len(own) > 1 else ''}{stack_tree.numbered(own)} {deed}" for deed, own in groups.items())
    return "; ".join(list(named)[:_MOST_CULPRITS])


def _subject(rank: RankView, otherwise: str) -> str:
    """A script's program is not known as a rank to its user."""
    return f"{rank.name} (pid {rank.pid})" if rank.name else otherwise


def _located(deed: str, frames: Sequence[Frame]) -> str:
    return f"{deed}{',' if ',' in deed else ''} in {_place(frames)}" if frames else deed


def _place(frames: Sequence[Frame]) -> str:
    frame = calls.telling_frame(frames)
    return frame.label if frame else "an unknown place"


def _doing(judged: JudgedRank) -> str:
    rank, cause = judged.rank, judged.cause
    if not cause:
        if judged.state is RankState.POLLS:
            return "polls"
        if rank.activity is Activity.WAITING:
            return "waits for its GPU"
        return "computes" if judged.state is RankState.COMPUTES else _blocked(rank.wait, rank.holder)
    deed = "computes" if judged.state is RankState.COMPUTES else _blocked(cause.wait, rank.holder)
    deed = _located(deed, cause.frames)
    if cause in rank.threads:
        return f"has a thread that {deed}"
    if rank.wait.on is not Blocker.CHILD:  # nothing shows that it waits for that one
        own = _located(_blocked(rank.wait, rank.holder), rank.frames)
        return f"{own}, while its child {cause.name} (pid {cause.id}) {deed}"
    waits = _located("waits", () if cause.frames else rank.frames)
    return f"{waits} for its worker {cause.name} (pid {cause.id}), which {deed}"


def _blocked(wait: Wait, holder: Task | None) -> str:
    path = f"{wait.path} on {wait.mount}" if wait.mount else wait.path
    if wait.on is Blocker.FILE_LOCK and path:
        held = (
            f"which {holder.name} (pid {holder.id}) has" if holder else "which no process on its node is seen to have"
        )
        return f"waits for the lock on {path}, {held}"
    return f"waits for {path}" if path else _BLOCKED[wait.on]


def _worker_lines(culprits: Sequence[JudgedRank]) -> Iterator[str]:
    for judged in culprits[:_MOST_CULPRITS]:
        if (worker := judged.cause) and worker.frames and worker in judged.rank.workers:
            yield f"{worker.name} (pid {worker.id}), a worker of rank {judged.rank.rank}"
            yield from (f"  {line}" for line in stack_tree.labels(worker.frames))


def _fix(judged: JudgedRank) -> str:
    if judged.cause and judged.cause.wait.on is Blocker.LOCK and judged.cause.is_fork:
        return _FORKED_LOCK
    return _FIXES.get((judged.cause or judged.rank).wait.on, "")


def _incomplete(snapshot: JobSnapshot, found: Standstill) -> Finding:
    ranks = snapshot.launches[found.launch]
    seen = {rank.rank for rank in ranks} | {
        failure.rank for failure in snapshot.failures if failure.launch == found.launch
    }
    missing = set(range(ranks[0].size or 0)) - seen
    part = stack_tree.numbered(missing) if missing else "a part of it"
    lasted = units.format_duration(found.seconds)
    message = f"the job has stood still for {lasted}, and {part} cannot be seen"
    if any(rank.activity is Activity.UNKNOWN for rank in ranks):
        message = f"the job has been silent for {lasted}, and it cannot be seen whether it works"
    message += f": {stack_tree.sentence(ranks)}"
    told = finding("watch-incomplete", Severity.WARNING, message, *judging.picture(snapshot, found.launch))
    return _with_obstacle(judging.placed(told, ranks), snapshot, ranks)


def stalled(snapshot: JobSnapshot, seconds: float) -> Finding:
    ranks = [rank for own in snapshot.launches.values() for rank in own]
    who = "the job has done nothing" if all(rank.size == 1 for rank in ranks) else "no rank has done anything"
    message = f"{who} for {units.format_duration(seconds)}: {stack_tree.sentence(ranks)}"
    blocked = [
        f"{_subject(rank, f'rank {rank.rank}')} {_blocked(rank.wait, rank.holder)}"
        for rank in ranks
        if rank.wait.path or rank.name
    ]
    workers = _worker_lines(
        [JudgedRank(rank, RankState.SLEEPS, worker) for rank in ranks for worker in rank.workers if worker.frames]
    )
    evidence = (*judging.picture(snapshot), *blocked[:_MOST_CULPRITS], *workers)
    return judging.placed(finding("stalled", Severity.ERROR, message, *evidence), ranks)


def unseen_stall(seconds: float, unseen_work: Sequence[str]) -> Finding:
    message = f"the job has shown no work for {units.format_duration(seconds)}, but is not ended: some may not show"
    return finding("watch-incomplete", Severity.WARNING, message, *unseen_work[:_MOST_DOUBTS])
