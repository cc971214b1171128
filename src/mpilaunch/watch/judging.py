"""Judging a running job from its nodes' answers. A node that gave none is unknown, and unknown accuses nobody."""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Recovery, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.watch import Activity, Answer, Bond, Failure, RankView
from mpilaunch.processes import blame
from mpilaunch.text import plural
from mpilaunch.watch import stack_tree

_IDLE_SHARE = 0.02  # of one core
_MOST_DOUBTS = 4  # in a message
_TICK = 0.02  # the kernel counts CPU time no finer than this
_LAST_CALL = "Finalize"
_LEFT_EARLY = "it left early"
# A rank that waits for a client, or for a server, may do so for as long as it likes.
_OPEN_ENDED_CALLS = ("Comm_accept", "Comm_connect", "Comm_join", "Lookup_name")
_SLOW_CALLS = ("Init", "init_process_group", "Comm_spawn", "MPI")
# A launcher that has lost a rank to a KILL exits with one of these. After MPI_Abort it exits with the code given there.
_AFTER_KILL = (signal.SIGKILL, -signal.SIGKILL, 128 + signal.SIGKILL, 255)
MAY_BE_ABORT = "if the job's output shows an MPI_Abort, the rank named there is the cause, and the launcher killed all"


class Look(NamedTuple):
    """All nodes' answers at one time."""

    time: float
    answers: Sequence[Answer]
    is_of_allocation: bool = False  # every node of the job's allocation was asked
    is_partial: bool = False  # the job may have nodes that we do not know of
    wall_time: float = 0
    launcher_count: int = 1  # of the launchers that the job is running

    @property
    def launches(self) -> dict[str, list[RankView]]:
        found: dict[str, list[RankView]] = {}
        for answer in self.answers:
            for rank in answer.ranks:
                found.setdefault(rank.launch, []).append(rank)
        return found

    @property
    def failures(self) -> list[Failure]:
        return [failure for answer in self.answers for failure in answer.failures]

    @property
    def unknown_hosts(self) -> list[str]:
        return [answer.host for answer in self.answers if answer.problem]

    @property
    def lacks_nodes(self) -> bool:
        return self.is_partial or bool(self.unknown_hosts)

    @property
    def unseen_work(self) -> list[str]:
        return [sentence for answer in self.answers for sentence in answer.unseen_work]

    @property
    def may_hide_ranks(self) -> bool:
        """Whether a rank that nobody has found may be alive all the same."""
        return self.lacks_nodes or any(answer.has_nameless for answer in self.answers)


def _placed(found: Finding, ranks: Iterable[RankView | Failure]) -> Finding:
    own = list(ranks)
    return found._replace(hosts=tuple(sorted({e.host for e in own})), ranks=tuple(sorted({e.rank for e in own})))


def singletons(ranks: Sequence[RankView]) -> Finding | None:
    """Processes that one launcher has started, and that have each initialised MPI alone."""
    alone = [rank for rank in ranks if rank.bond is Bond.ALONE and (rank.size or 0) > 1]
    if not alone:
        return None
    first, launcher = alone[0], launchers.get(alone[0].launcher)
    message = (
        f"{launcher.title} started {first.size} processes, but each has initialised {first.library} as rank 0 of 1"
    )
    evidence = (
        f"seen in {stack_tree.numbered(rank.rank for rank in alone)} on {stack_tree.folded(e.host for e in alone)}"
    )
    return _placed(finding(launcher.mismatch_rule, Severity.WARNING, message, evidence), alone)


def wrong_size(ranks: Sequence[RankView], expect: int) -> Finding | None:
    others = [rank for rank in ranks if rank.size not in (None, expect) and rank.bond is not Bond.UNKNOWN]
    if not others:
        return None
    launcher = launchers.get(others[0].launcher)
    message = f"expected {plural(expect, 'rank')}, but {launcher.title} has started {others[0].size}"
    return _placed(finding("unexpected-size", Severity.ERROR, message), others)


def unseen(ranks: Sequence[RankView], facts: Facts, expect: int) -> Finding | None:
    """For a job that has ended under --expect, and was not seen to be wrong."""
    cut_off = [rank._replace(bond=Bond.ALONE) for rank in ranks if rank.bond is Bond.CUT_OFF]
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


def is_open_ended(look: Look, launch: str) -> bool:
    return any(rank.call in _OPEN_ENDED_CALLS for rank in look.launches[launch])


def may_go_on(look: Look, launch: str) -> bool:
    """Whether what looks like a deadlock could yet pass by itself. That is worth a warning, and no more."""
    ranks = look.launches[launch]
    # At a large scale, starting takes minutes, and its traffic is the daemons'. "MPI" is a call without a name.
    is_slow = any(rank.call.startswith(_SLOW_CALLS) for rank in ranks)
    return is_slow or is_open_ended(look, launch) or any(rank.may_wake for rank in ranks)


def is_doomed(look: Look, failure: Failure) -> bool:
    """For a launch whose ranks all wait: whether it provably cannot get past that failure."""
    ranks = look.launches.get(failure.launch, [])
    others = [rank for rank in ranks if rank.rank != failure.rank]
    if is_open_ended(look, failure.launch) or any(rank.may_wake or rank.call == "MPI" for rank in others):
        return False
    # They may be waiting for processes that they have spawned, or that have spawned them.
    has_spawned = len(look.launches) > look.launcher_count and not all(
        all_wait(look, launch) for launch in look.launches
    )
    if has_spawned or look.unknown_hosts or any(answer.has_partners for answer in look.answers):
        return False
    is_dead = len(others) == len(ranks)
    return not (is_dead and any(answer.recovery is not Recovery.NONE for answer in look.answers))


def awaits_restart(look: Look) -> bool:
    """Whether a launch has lost a rank, and its launcher is going to start all of them again."""
    lacks_ranks = any(len(ranks) < (ranks[0].size or 0) for ranks in look.launches.values())
    has_failed = any(failure.launch in look.launches and failure.status != 0 for failure in look.failures)
    return lacks_ranks and has_failed and any(answer.recovery is Recovery.RESTARTS for answer in look.answers)


def is_whole(look: Look, launch: str) -> bool:
    """Whether every rank of the launch is accounted for, alive or failed."""
    ranks = look.launches.get(launch, [])
    numbers = {rank.rank for rank in ranks} | {failure.rank for failure in look.failures if failure.launch == launch}
    numbers |= _vanished(look, launch)
    return bool(ranks) and all(rank.size == len(numbers) for rank in ranks)


def _vanished(look: Look, launch: str) -> set[int]:
    """The ranks that have ended where nobody followed them. A scheduler's tasks can only be in its allocation."""
    ranks = look.launches.get(launch, [])
    if not (ranks and look.is_of_allocation and launchers.get(ranks[0].launcher).is_remote) or look.may_hide_ranks:
        return set()
    # Until the start is over, a missing rank may be yet to come.
    if not all(rank.bond is Bond.JOINED and not rank.call.startswith(_SLOW_CALLS) for rank in ranks):
        return set()
    failed = {failure.rank for failure in look.failures if failure.launch == launch}
    return set(range(ranks[0].size or 0)) - {rank.rank for rank in ranks} - failed


def _departed(look: Look, launch: str) -> set[int]:
    """The ranks that have exited with status 0."""
    own = [failure for failure in look.failures if failure.launch == launch]
    others = {failure.rank for failure in own if failure.status != 0} | {
        rank.rank for rank in look.launches.get(launch, [])
    }
    return {failure.rank for failure in own} - others


def all_wait(look: Look, launch: str) -> bool:
    ranks = look.launches.get(launch, [])
    are_waiting = {rank.activity for rank in ranks} == {Activity.WAITING}
    return are_waiting and is_whole(look, launch) and not _is_ending(look, launch)


def _is_ending(look: Look, launch: str) -> bool:
    """Whether every rank is in its last call, or has left."""
    ranks = look.launches[launch]
    if any(rank.call != _LAST_CALL for rank in ranks):
        return False
    numbers = {rank.rank for rank in ranks} | _departed(look, launch) | _vanished(look, launch)
    return all(rank.size == len(numbers) for rank in ranks)


def _pairs(before: Look, after: Look, launch: str) -> list[tuple[RankView, RankView]] | None:
    """Each rank as it was and as it is. None if the two looks have not found the same processes."""
    earlier = {(rank.host, rank.pid): rank for rank in before.launches.get(launch, [])}
    later = {(rank.host, rank.pid): rank for rank in after.launches.get(launch, [])}
    return [(earlier[key], later[key]) for key in later] if earlier.keys() == later.keys() else None


def _idle_cpu(before: Look, after: Look) -> float:
    """The CPU seconds that a process may use between two looks, and still count as idle."""
    return max(_TICK, _IDLE_SHARE * (after.time - before.time))


def stays_waiting(before: Look, after: Look, launch: str) -> bool:
    """Whether every rank has waited in the same place from one look to the other, and nothing has moved."""
    pairs = _pairs(before, after, launch)
    if not (pairs and all_wait(before, launch) and all_wait(after, launch)):
        return False
    # Another thread or a child may be working, and may send what the main one waits for.
    allowed = 2 * _idle_cpu(before, after)
    return all(
        (old.traffic, old.call, old.where) == (new.traffic, new.call, new.where)
        and abs(new.side_cpu - old.side_cpu) <= allowed
        for old, new in pairs
    )


def _rest_is_idle(before: Look, after: Look) -> bool:
    """Of the job's processes that are no ranks, such as a script that prepares their input."""
    if sum(answer.unmarked_bytes for answer in before.answers) != sum(
        answer.unmarked_bytes for answer in after.answers
    ):
        return False
    earlier = {answer.host: answer.other_cpu for answer in before.answers}
    return all(
        abs(answer.other_cpu - earlier.get(answer.host, 0)) <= 2 * _idle_cpu(before, after) for answer in after.answers
    )


def deadlocked(before: Look, after: Look) -> list[str]:
    """The launches that stay waiting, unless it could be for another part of the job, such as a spawned one."""
    if after.unknown_hosts or any(answer.has_partners for answer in after.answers) or not _rest_is_idle(before, after):
        return []
    waiting = [launch for launch in after.launches if stays_waiting(before, after, launch)]
    others = [rank for launch, own in after.launches.items() if launch not in waiting for rank in own]
    return [] if any(rank.bond is Bond.JOINED and rank.size != 1 for rank in others) else waiting


def stays_idle(before: Look, after: Look) -> bool:
    """Whether no rank on any node has done anything from one look to the other."""
    if before.lacks_nodes or after.lacks_nodes or before.launches.keys() != after.launches.keys():
        return False
    for launch in after.launches:
        pairs = _pairs(before, after, launch)
        if not pairs or any(new.activity is Activity.STOPPED for _, new in pairs):
            return False
        has_waiting = any(new.activity is Activity.WAITING for _, new in pairs)
        if not is_whole(after, launch) and (has_waiting or after.may_hide_ranks):
            return False  # a rank that we have not found may be at work, perhaps on a node that we do not know of
        for old, new in pairs:
            spins = old.activity is new.activity is Activity.WAITING
            used = new.side_cpu - old.side_cpu if spins else new.cpu - old.cpu
            if old.traffic != new.traffic or used > _idle_cpu(before, after):
                return False
    return bool(after.launches) and _rest_is_idle(before, after)


def picture(look: Look, launch: str | None = None) -> list[str]:
    """The tree of stacks, and what could not be seen."""
    lines = [line for key, ranks in look.launches.items() if launch in (None, key) for line in stack_tree.lines(ranks)]
    if look.unknown_hosts:
        lines.append(f"unknown: {stack_tree.folded(look.unknown_hosts)} did not answer in time, or lacks mpilaunch")
    if look.is_partial:
        lines.append("unknown: the scheduler has not told which nodes the job has, or it is still in the queue")
    return lines + list(dict.fromkeys(remark for answer in look.answers for remark in answer.remarks))


def sentence(ranks: Sequence[RankView]) -> str:
    return stack_tree.sentence(ranks)


def stalled(look: Look, seconds: float) -> Finding:
    ranks = [rank for own in look.launches.values() for rank in own]
    message = f"no rank has done anything for {units.format_duration(seconds)}: {sentence(ranks)}"
    return _placed(finding("stalled", Severity.ERROR, message, *picture(look)), ranks)


def unseen_stall(seconds: float, unseen_work: Sequence[str]) -> Finding:
    message = f"the job has shown no work for {units.format_duration(seconds)}, but is not ended: some may not show"
    return finding("watch-incomplete", Severity.WARNING, message, *unseen_work[:_MOST_DOUBTS])


def awaited_failure(look: Look, launch: str) -> Failure | None:
    """For a launch whose ranks all wait: the rank that has failed or left early. Without one, it is a deadlock."""
    failed = _current_failures(look, launch)
    # Since the other ranks live, a TERM was not the launcher's.
    ended = (failure for failure in failed if failure.status != 0 and not failure.cause)
    if first := blame.first_failure(failed) or min(ended, key=lambda failure: failure.time, default=None):
        return first
    if any(rank.may_wake for rank in look.launches[launch]):  # they may be waiting for that thread
        return None
    for rank in sorted(look.launches[launch], key=lambda rank: rank.rank):
        if rank.call == _LAST_CALL:
            who = (launch, rank.rank, rank.host, rank.pid)
            return Failure(*who, look.wall_time, cause=_LEFT_EARLY, where=rank.where, bond=rank.bond, is_alive=True)
    return None


def failure_behind_children(before: Look, after: Look) -> Failure | None:
    """Return the rank that the others have waited for from one look to the other, whatever their children wrote."""

    def own(look: Look) -> Look:
        ranks = (tuple(rank._replace(traffic=rank.own_traffic) for rank in answer.ranks) for answer in look.answers)
        return look._replace(answers=[answer._replace(ranks=some) for answer, some in zip(look.answers, ranks)])

    return next(filter(None, (awaited_failure(after, launch) for launch in deadlocked(own(before), own(after)))), None)


def _current_failures(look: Look, launch: str) -> list[Failure]:
    """Those of an earlier attempt are left out."""
    ranks = look.launches[launch]
    alive = {(rank.host, rank.pid) for rank in ranks}
    gone = set(range(ranks[0].size or 0)) - {rank.rank for rank in ranks}
    own = (failure for failure in look.failures if failure.launch == launch)
    return [failure for failure in own if (failure.host, failure.pid) in alive or failure.rank in gone]


def halted(look: Look, launch: str, seconds: float) -> tuple[Finding, Failure | None]:
    """For a launch whose ranks all wait: a deadlock, unless it is a failed rank that they wait for."""
    first = awaited_failure(look, launch)
    if not first:
        return deadlock(look, launch, seconds), None
    return rank_failed(first, _current_failures(look, launch), look.launches[launch], *picture(look, launch)), first


def deadlock(look: Look, launch: str, seconds: float) -> Finding:
    ranks = look.launches[launch]
    message = (
        f"every rank waits, and nothing has moved for {units.format_duration(seconds)}: {stack_tree.sentence(ranks)}"
    )
    if departed := _departed(look, launch):
        message += f"; {stack_tree.numbered(departed)} {'has' if len(departed) == 1 else 'have'} exited with status 0"
    if vanished := _vanished(look, launch):
        message += f"; {stack_tree.numbered(vanished)} {'is' if len(vanished) == 1 else 'are'} gone"
    return _placed(finding("deadlock", Severity.WARNING, message, *picture(look, launch)), ranks)


def explains(failure: Failure, status: int) -> bool:
    """Whether a job with that status can have died of it. After MPI_Abort, Hydra kills all ranks in any order."""
    return not failure.may_be_launchers or status in _AFTER_KILL


def has_own_cause(failure: Failure) -> bool:
    """A compiled rank that has lost its peer exits with an error, or is killed, just as the one at fault may."""
    has_crashed = (failure.status or 0) < 0 and failure.status != -signal.SIGKILL
    return has_crashed or bool(failure.where or failure.cause)


def is_worth_telling(failure: Failure) -> bool:
    """One task of a farm may fail without harm to the others."""
    return failure.bond in (Bond.ABLE, Bond.JOINED) and not failure.is_announced


def exit_status(failure: Failure) -> int:
    """As a shell would report it."""
    status = failure.status or 1
    return status if status > 0 else 128 - status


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
    if first.is_alive:
        message += "; it waits in MPI_Finalize"
    if followers:
        message += f"; {plural(len(followers), 'other')} followed"
    if others:
        message += f"; {stack_tree.sentence(others)}"
    return _placed(finding("rank-failed", Severity.WARNING, message, *evidence), [first])


def _ending(status: int | None) -> str:
    if status is None:
        return "an unknown status"
    if status >= 0:
        return f"exit status {status}"
    return signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
