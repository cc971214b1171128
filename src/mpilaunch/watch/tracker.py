"""Following a job's ranks on this node for as long as it runs: which there are, and how each one ends."""

from __future__ import annotations

import math
import os
import resource
import select
import signal
import time
from collections.abc import Iterable

from mpilaunch.integrations import launchers
from mpilaunch.model.rank import Place
from mpilaunch.model.watch import Failure, JoinState, Question, RankView
from mpilaunch.processes import notes, own_ranks, ranks, roles
from mpilaunch.processes.memory_use import MemoryUse
from mpilaunch.processes.roles import Member
from mpilaunch.system import cgroups, linux, processes
from mpilaunch.watch import rank_ends
from mpilaunch.watch.hangups import Hangups
from mpilaunch.watch.rank_ends import RankEnds

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_FORMED_PAUSE = 3.0  # once the ranks have joined, only their notes are polled; a death wakes us at once
_LONGEST_RECHECK = 120
_DYING_SECONDS = 5  # a process that outlives its lifeline for longer has only closed it
_DESCRIPTORS_EACH = 4  # three for each rank, and some to spare
_TICK = 0.02  # the kernel rounds a process's start down
_YOUNG_SECONDS = 2  # a process this young is likely to exec, and so get another name and other variables
_RECHECK_SHARE = 0.25  # an older process may still exec, so it is read again after this share of its age
# The search for ranks that the program starts itself gets this share of a core, and may save up so many CPU seconds.
_SEARCH_SHARE, _SEARCH_SAVINGS = 0.0005, 0.5
_PARENT_SECONDS = 60  # after a rank's death, its parent may take so long to raise the rank's exception
_FINALIZING_SECONDS = 0.15  # Open MPI lets the other ranks live for at least a quarter of a second
_OOM_CAUSE = "the kernel killed it for want of memory"


class _Followed:
    """A process that may be a rank."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.view = ranks.view(member)
        self.pidfd = linux.open_pidfd(member.process.pid)
        self.notes = _open_notes(member)
        self.is_task = _is_task(member)
        self.threads = member.process.threads
        self.checked = time.monotonic()
        self.has_raised = self.has_sought_lifeline = False
        self.lifeline: int | None = None
        self.died = 0.0  # when its lifeline or its pidfd first told of its death

    def close_pidfd(self) -> None:
        if self.pidfd is not None:
            os.close(self.pidfd)
            self.pidfd = None

    def close(self) -> None:
        for fd in (self.pidfd, self.notes, self.lifeline):
            if fd is not None:
                os.close(fd)


class Tracker:
    def __init__(self, roots: Iterable[int], question: Question, ends: RankEnds) -> None:
        self.roots, self._question, self.ends = set(roots), question, ends
        self.whole_node = False  # whether to find the job's processes that are not below the root too
        self.awaited: set[int] = set()  # the pids whose parent will give their status, so that their end must wait
        self._questions = {question}
        self.members: dict[int, Member] = {}
        self.failures: list[Failure] = []
        self._lost_statuses: set[str] = set()  # launches with a rank that was reaped before we could look
        self._hangups = Hangups()
        self.seen: dict[tuple[str, int], RankView] = {}  # the last view of every rank that there has been
        self._followed: dict[int, _Followed] = {}
        self._settled: dict[int, float] = {}  # until when each pid needs no further look to tell what it is
        self._ends = select.epoll()  # unlike poll, it tells in which order its descriptors became ready
        self._searched: tuple[int, bool] | None = None  # the node's last pid and `whole_node` at the last search
        self._changed = time.monotonic()  # the longer ago this is, the longer `wait` pauses
        self._oom_kills = cgroups.oom_kills()
        self.memory = MemoryUse()
        self.joining: set[int] = set()  # the pids that have been seen in init_process_group
        self.last_own_launch = ""  # the latest launch, if the program has started its ranks itself
        self._own_ranks = own_ranks.OwnRanks(ends.state_dir, is_agent=True)
        self._places: dict[int, Place] = {}
        self._next_search = -math.inf
        self._failed_in: dict[int, tuple[str, int]] = {}  # the task of each such rank that has failed
        self._unexplained: dict[tuple[int, int], Failure] = {}  # by the rank's parent, and its index there

    @property
    def ranks(self) -> list[RankView]:
        return ranks.representatives({pid: followed.view for pid, followed in self._followed.items()}, self.members)

    @property
    def pause(self) -> float:
        """How long the next step can wait."""
        has_formed = self._followed and all(rank.join_state is JoinState.JOINED for rank in self.ranks)
        longest = _FORMED_PAUSE if has_formed else _LONGEST_PAUSE
        return min(max((time.monotonic() - self._changed) / 20, _SHORTEST_PAUSE), longest, self.memory.pause)

    def wake_for(self, fd: int) -> None:
        self._ends.register(fd, select.EPOLLIN)

    def wait(self, seconds: float) -> bool:
        """Wait until a rank has ended or such a descriptor can be read. Return False if the time was over first."""
        return bool(self._ends.poll(seconds))

    def step(self, known_statuses: dict[int, int] | None = None) -> None:
        self.note_ends(known_statuses)
        self._discover()
        self._place()
        self._explain_from_parents()
        for followed in self._followed.values():
            self._note_exception(followed)
            self._recheck(followed)
            self._hold_lifeline(followed)
        for view in self.ranks:
            if (view.launch, view.rank) not in self.seen:
                self.last_own_launch = view.launch if self._followed[view.pid].member.place else ""
            self.seen[view.launch, view.rank] = view
        self._withdraw_survived()
        self._hangups.step(self.ranks, self.members)
        self.memory.step(self.members, self.ranks)

    def note_ends(self, known_statuses: dict[int, int] | None = None) -> None:
        """A parent that has reaped a rank gives its exit code, which older kernels keep from anyone else."""
        ready = self._newly_dead()
        unwatched = [
            pid for pid, followed in self._followed.items() if followed.pidfd is None and not _is_alive(followed.member)
        ]
        for pid in ready + unwatched:
            if pid in self.awaited:
                self._followed[pid].close_pidfd()
            else:
                self._ended(pid, (known_statuses or {}).get(pid))

    def add_root(self, pid: int) -> None:
        self.roots.add(pid)
        self._searched = None

    def remove_root(self, pid: int, command: int, status: int | None) -> None:
        """Its command has ended with that status. The two may be one process."""
        self.roots.discard(pid)
        self.awaited.discard(command)
        self.note_ends({} if status is None else {command: status})

    def _newly_dead(self) -> list[int]:
        """Their pids. Deaths are timed in the order in which the kernel has told of them."""
        by_fd = {fd: followed for followed in self._followed.values() for fd in (followed.pidfd, followed.lifeline)}
        dead, now = [], time.time()
        for order, (fd, _) in enumerate(self._ends.poll(0)):
            if not (followed := by_fd.get(fd)):
                continue
            if followed.died < now - _DYING_SECONDS:
                followed.died = now + order * 1e-6
            if fd == followed.pidfd:
                dead.append(followed.view.pid)
            else:
                self._ends.unregister(fd)
        return dead

    def _hold_lifeline(self, followed: _Followed) -> None:
        """Hydra kills the other ranks as soon as one's connection closes, and on a busy node they may be gone first."""
        if followed.has_sought_lifeline or followed.notes is None or followed.view.join_state is not JoinState.JOINED:
            return
        followed.has_sought_lifeline = True
        if len(self._followed) * _DESCRIPTORS_EACH < resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            followed.lifeline = notes.open_lifeline(followed.view.pid, followed.notes)
        if followed.lifeline is not None:
            self._ends.register(followed.lifeline, select.EPOLLIN)

    def _withdraw_survived(self) -> None:
        """A rank that is joined to the others has outlived its helpers' failures, and those of an earlier attempt."""
        current = [failure for failure in self.failures if failure.status != 0]
        joined = {(rank.launch, rank.rank): rank.pid for rank in self.ranks if rank.join_state is JoinState.JOINED}
        for failure in current:
            pid = joined.get((failure.launch, failure.rank), failure.pid)
            if pid == failure.pid:
                continue
            began = time.time() - self._followed[pid].member.process.age
            if failure.join_state is not JoinState.JOINED or began > failure.time - _TICK:
                self._record(failure._replace(status=0))

    def include(self, questions: Iterable[Question]) -> None:
        """Take the processes that these are about for the job's too."""
        if new := set(questions) - self._questions:
            self._questions, self._settled, self._searched = self._questions | new, {}, None

    def started_by_program(self, launch: str, rank: int) -> set[int]:
        """Return the pids of the failed ranks that the program has started itself, in that task of a launcher."""
        return {pid for pid, task in self._failed_in.items() if task == (launch, rank)}

    def claim(self, failure: Failure) -> bool:
        """Whether it falls to us to tell of it. Several of a node's watchers may know of one failure."""
        with self.ends.turn(failure.launch):
            known = self.ends.failures([failure.launch])
            same = (other for other in known if (other.host, other.pid) == (failure.host, failure.pid))
            was_announced = any(failure.is_announced for failure in same)
            self._record(failure._replace(is_announced=True))
        return not was_announced

    def _discover(self) -> None:
        """New processes are looked for only if any has been started on the node."""
        state, now = (processes.last_pid(), self.whole_node), time.monotonic()
        settled = {pid for pid, until in self._settled.items() if until > now}
        if state == self._searched and self._settled.keys() >= self.members.keys():
            for pid in self.members.keys() - settled:
                self._consider(pid, is_below=True)  # no pid is new, so each is still the job's
            return
        self._searched = state
        below = processes.descendants(*self.roots)
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()} if self.whole_node else below
        self._settled = {pid: self._settled[pid] for pid in settled & pids}
        self.members = {pid: member for pid, member in self.members.items() if pid in pids or pid in self._followed}
        for pid in pids - settled - {os.getpid()}:
            self._consider(pid, is_below=pid in below)

    def _consider(self, pid: int, *, is_below: bool) -> None:
        process = processes.read(pid)
        if not process or not process.alive:
            return
        if process.age > _YOUNG_SECONDS:
            pause = math.inf if pid in self._followed else _RECHECK_SHARE * process.age
            self._settled[pid] = time.monotonic() + pause
        known = self.members.get(pid)
        if known and (known.process.name, known.process.is_fork) == (process.name, process.is_fork):
            return
        if not (is_below or ranks.is_ours(process)):
            return
        member = ranks.member(process)
        if known and not member.environ:  # it has overwritten its variables, to show a title
            member = known._replace(process=process)
        if not (is_below or any(ranks.is_meant(member, question) for question in self._questions)):
            return
        self.members[pid] = member._replace(place=None)
        self._forget(pid)
        if process.ppid not in self._followed:
            self._settled.pop(process.ppid, None)  # it may be a script that has just become a launcher
        if member.may_be_rank:
            self._follow(member)
        elif not self._followed:
            self._changed = max(self._changed, time.monotonic() - _YOUNG_SECONDS)

    def _place(self) -> None:
        """Follow the ranks that the program has started itself. Any process may become one, at any age."""
        now, began = time.monotonic(), time.thread_time()
        if now >= self._next_search:
            self._places = self._own_ranks.find(self.members.values(), self.joining)
            saved_since = max(self._next_search, now - _SEARCH_SAVINGS / _SEARCH_SHARE)
            self._next_search = saved_since + (time.thread_time() - began) / _SEARCH_SHARE
        self._places = {pid: place for pid, place in self._places.items() if pid in self.members}
        for member in own_ranks.placed(self.members.values(), self._places):
            pid = member.process.pid
            if member.place == self.members[pid].place:
                continue
            self.members[pid] = member
            if not member.may_be_rank:
                self._forget(pid)
            elif followed := self._followed.get(pid):
                followed.member, followed.view, followed.is_task = member, ranks.view(member), _is_task(member)
            else:
                self._follow(member)

    def _explain_from_parents(self) -> None:
        """`spawn` catches a rank's exception, and raises it in the parent, which may have the hook."""
        recent = time.time() - _PARENT_SECONDS
        self._unexplained = {key: failure for key, failure in self._unexplained.items() if failure.time > recent}
        for note in notes.passed_up() if self._unexplained else ():
            index, raised = notes.of_spawned(note) or (-1, note)
            failure = self._unexplained.get((note.pid, index))
            if failure and note.time > failure.time - _DYING_SECONDS:
                del self._unexplained[note.pid, index]
                self._record(failure._replace(cause=raised.cause, where=raised.where))

    def _follow(self, member: Member) -> None:
        # A loader's workers come and go all the time, and are no reason to look more often.
        if (member.launch, (member.place or member.rank.info).rank) not in self.seen or not self._followed:
            self._changed = time.monotonic()
        followed = self._followed[member.process.pid] = _Followed(member)
        if followed.pidfd is not None:
            self._ends.register(followed.pidfd, select.EPOLLIN)

    def _forget(self, pid: int) -> None:
        if pid in self._followed:
            self._followed.pop(pid).close()

    def _note_exception(self, followed: _Followed) -> None:
        """A rank may have left its program with an error, and live on in MPI_Finalize."""
        if followed.notes is None or followed.has_raised or followed.view.size == 1:
            return
        if note := notes.read(followed.notes):
            followed.has_raised = True
            self._record(self._failure(followed, notes.STATUS, note)._replace(is_alive=True))

    def _recheck(self, followed: _Followed) -> None:
        """Until it is known whether the rank has joined the others."""
        if followed.view.join_state in (JoinState.JOINED, JoinState.ALONE):
            return
        process = processes.read(followed.view.pid)
        if not process or process.is_exiting:
            return
        followed.member = self.members[process.pid] = followed.member._replace(process=process)  # it may have execed
        # Reading its maps is costly, so that is done less often as it grows old, unless it has started a thread.
        is_due = time.monotonic() - followed.checked >= min((process.age - 30) / 4, _LONGEST_RECHECK)
        if is_due or process.threads != followed.threads:
            view = ranks.view(followed.member)
            # As a process ends it unmaps its files, which must not undo what was seen.
            if view.join_state is not JoinState.UNKNOWN:
                followed.view = view
            followed.threads, followed.checked = process.threads, time.monotonic()
            if followed.notes is None:
                followed.notes = _open_notes(followed.member)

    def _ended(self, pid: int, code: int | None) -> None:
        followed = self._followed[pid]
        if code is None and (status := _wait_status(followed)) is not None:
            code = os.waitstatus_to_exitcode(status)
        note = _last_note(followed, code)
        is_parallel_rank = followed.view.size != 1 and any(view.pid == pid for view in self.ranks)
        if note and code is None:
            code = notes.STATUS
        is_unprompted = is_parallel_rank and self._hangups.was_unprompted(followed.view, self.members.values())
        if is_parallel_rank and code is None:
            self._note_lost_status(followed, is_unprompted=is_unprompted)
            if place := followed.member.place:  # it counts as failed once its parent raises its exception
                self._note_own_rank(self._failure(followed, notes.STATUS, None), place, followed.member.process.ppid)
        has_failed = code not in (0, None)
        has_recovered = followed.has_raised and code == 0  # recording status 0 withdraws its failure
        if has_recovered or (is_parallel_rank and has_failed):
            failure = self._failure(followed, code, note)._replace(is_unprompted=is_unprompted)
            self._record(failure)
            if followed.member.place:
                self._note_own_rank(failure, followed.member.place, followed.member.process.ppid)
        elif is_parallel_rank and code == 0 and followed.view.join_state is JoinState.JOINED:
            self.ends.add_departure(self._failure(followed, code, None))
        self._forget(pid)
        self.members.pop(pid, None)

    def _note_lost_status(self, followed: _Followed, *, is_unprompted: bool) -> None:
        view = followed.view
        is_first = view.launch not in self._lost_statuses
        self._lost_statuses.add(view.launch)
        if view.join_state is JoinState.UNKNOWN and not is_first:  # a rank's script may run thousands of commands
            return
        end = self._failure(followed, -signal.SIGKILL, None)  # so that it gets the cause of an OOM kill
        if is_first and view.join_state is not JoinState.UNKNOWN:
            is_unprompted = is_unprompted or self._others_stay_in_mpi(view)
        end = end._replace(status=None, may_be_launchers=False, is_unprompted=is_unprompted)
        self.ends.add_lost_end((view.launch, *self._question.jobs), end)

    def _others_stay_in_mpi(self, dead: RankView) -> bool:
        """MPI_Finalize returns only when all have called it. So if another rank stays in MPI, that one has failed."""
        others = [rank.pid for rank in self.ranks if rank.launch == dead.launch and rank.pid != dead.pid]
        until = time.monotonic() + _FINALIZING_SECONDS
        # A rank hangs up on its launcher in MPI_Finalize, while some of its segments stay mapped.
        while any(ranks.talks_to_pmix(self._followed[pid].member) for pid in others):
            if time.monotonic() > until:
                return True
            time.sleep(_SHORTEST_PAUSE)
        return False

    def _note_own_rank(self, failure: Failure, place: Place, parent: int) -> None:
        """A rank that the program has started itself has failed. The others keep their numbers, even if yet to meet."""
        self._failed_in[failure.pid] = (place.task_launch, place.task_rank)
        if failure.status == notes.STATUS and not failure.cause:
            # A fork server only starts the rank. The process that has asked for it raises its exception.
            above = self.members.get(parent)
            raiser = above.process.ppid if above and roles.is_fork_server(above.process) else parent
            self._unexplained[raiser, place.local_rank] = failure
        for member in self.members.values():
            if member.place and member.place.is_rank and member.launch == place.launch:
                self._own_ranks.settle(member, member.place)

    def _failure(self, followed: _Followed, status: int | None, note: notes.Note | None) -> Failure:
        view = followed.view
        cause, where = (note.cause, note.where) if note else ("", "")
        if status == -signal.SIGKILL and not cause and (kills := cgroups.oom_kills()) > self._oom_kills:
            cause, self._oom_kills = "; ".join(filter(None, [_OOM_CAUSE, self.memory.figures_of(view.pid)])), kills
        died = followed.died if followed.died > time.time() - _DYING_SECONDS else time.time()
        when = note.time if note else died
        failure = Failure(view.launch, view.rank, view.host, view.pid, when, status, cause, where, view.join_state)
        is_bare_kill = status == -signal.SIGKILL and not cause
        may_be_launchers = is_bare_kill and launchers.get(view.launcher).kills_at_once
        return failure._replace(may_be_launchers=may_be_launchers, library=view.library, is_task=followed.is_task)

    def _record(self, failure: Failure) -> None:
        self.failures = rank_ends.merged([*self.failures, failure])
        self.ends.add_failure((failure.launch, *self._question.jobs), failure)


def _open_notes(member: Member) -> int | None:
    """A fork has only its parent's."""
    return None if member.process.is_fork else notes.open_for(member.process.pid)


def _is_task(member: Member) -> bool:
    """Return whether its launcher has started it, with at most mpilaunch in between."""
    if member.place:
        return False
    above = (process.name for process in processes.ancestors(member.process.pid) if process.name != "mpilaunch")
    return next(above, "") in launchers.get(member.rank.launcher).daemon_names


def _is_alive(member: Member) -> bool:
    return processes.is_alive(member.process.pid, member.process.start)


def _last_note(followed: _Followed, code: int | None) -> notes.Note | None:
    if followed.notes is not None:
        return notes.read(followed.notes)
    # It may have failed before a second look. An older note is that of another process with this pid.
    began = time.time() - followed.member.process.age - _TICK
    passed_up = notes.passed_up() if code != 0 else []
    return next((note for note in passed_up if note.pid == followed.view.pid and note.time > began), None)


def _wait_status(followed: _Followed) -> int | None:
    """A zombie shows its status. Once its parent has reaped it, only Linux 6.15 and later still has that."""
    zombie = processes.read(followed.view.pid)
    if zombie and zombie.start == followed.member.process.start:
        return zombie.status
    return None if followed.pidfd is None else linux.reaped_status(followed.pidfd)
