"""Reading from /proc what groups.py needs to find the ranks that a program has started itself.

The reading goes in steps, so that an ordinary job pays for none or only the first: the names of threads where a task
has several processes, and their connections only when a group is forming.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from mpilaunch.integrations import launchers, mpi
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model import codec
from mpilaunch.model.rank import Place
from mpilaunch.processes import groups, identity, roles
from mpilaunch.processes.groups import Candidate, LauncherTask, Stage
from mpilaunch.processes.roles import Member
from mpilaunch.state import state_dirs
from mpilaunch.state.cache import Cache
from mpilaunch.system import linux, processes, sockets, threads

# How the names of torch.distributed's threads begin. Gloo starts its loop before it has reached the other ranks.
STORE_THREAD = "pt_tcpstore"
_STAGES = {STORE_THREAD: Stage.SERVING, "gloo_": Stage.JOINING, "pt_gloo": Stage.JOINED, "pt_nccl": Stage.JOINED}
_FIRST_USER_PORT = 1024  # a connection to a lower one is to a service, such as a download, and not to a rank
_SEMAPHORE = re.compile(rb" (\d+) +/dev/shm/sem\.")
_MANAGER_SOCKET = re.compile(rb" 00010000 \w+ \w+ +(\d+) \S*listener-")  # a listening one, in /proc/net/unix
_MOST_KEPT = 4000

_Key = tuple[int, int]  # a process's pid and start


class OwnRanks:
    """Settled places are kept on the node, so that `ps` and other nodes get the numbers that the agent has."""

    def __init__(self, state_dir: str | None = None, *, is_agent: bool = False) -> None:
        self._kept = Cache(state_dirs.own() if state_dir is None else state_dir, "cache/places", _MOST_KEPT)
        self._is_agent = is_agent
        self._settled: dict[_Key, Place] = {}
        self._last: dict[tuple[str, int], tuple[object, dict[int, Place]]] = {}  # by task: what was seen, and found

    def find(self, members: Collection[Member], joining: Collection[int] = ()) -> dict[int, Place]:
        """Return the ranks' places by pid. `joining` are pids that are known to be in init_process_group."""
        alive = set(map(_key, members))
        self._settled = {key: place for key, place in self._settled.items() if key in alive}
        last, self._last = self._last, {}
        found = {pid: place for (pid, _), place in self._settled.items()}
        for task, own in _by_task(members).items():
            if len(own) > 1 or not self._is_agent:
                names = {m.process.pid: threads.names(m.process.pid) for m in own if _key(m) not in self._settled}
                stages = {pid: _stage(names[pid], is_joining=pid in joining) for pid in names}
                stores = {pid for pid in names if any(name.startswith(STORE_THREAD) for name in names[pid])}
                seen = (stages, [(member.process.name, member.process.is_fork) for member in own])
                before, places = last.get(task[:2], (None, {}))
                if seen != before:
                    places = self._group(task, own, stages, stores)
                self._last[task[:2]] = (seen, places)
                found |= places
        return found

    def _group(
        self, task: LauncherTask, own: Sequence[Member], stages: dict[int, Stage], stores: set[int]
    ) -> dict[int, Place]:
        if not (any(stages.values()) or any("WORLD_SIZE" in member.environ for member in own)):
            return {}
        candidates = [
            Candidate(
                member.process.pid,
                member.process.ppid,
                member.process.start,
                member.environ,
                tuple(processes.argv(member.process.pid)),
                stages.get(member.process.pid, Stage.JOINED),
                has_store=member.process.pid in stores,
                is_fork=member.process.is_fork,
                is_worker=roles.is_worker(member.process),
                settled=self._settled_place(member),
            )
            for member in own
            if not roles.is_helper(member.process)
        ]
        is_own_rank = bool(task.launch) and _communicates_itself(candidates)
        if any(stages.values()) and len(candidates) > 1 and not is_own_rank:
            candidates = list(_with_connections(candidates))
        places = groups.places(candidates, task, os.uname().nodename, is_own_rank=is_own_rank)
        for member in own:
            place = places.get(member.process.pid)
            if self._is_agent and place and place.is_settled:
                self.settle(member, place)
        return places

    def settle(self, member: Member, place: Place) -> None:
        place = place._replace(is_settled=True)
        if self._settled.get(_key(member)) != place:
            self._settled[_key(member)] = place
            self._kept.append(_name(member), codec.encode(place))

    def _settled_place(self, member: Member) -> Place | None:
        if self._is_agent:
            return self._settled.get(_key(member))
        return next((codec.decode(Place, stored) for stored in self._kept.appended(_name(member))[-1:]), None)


def placed(members: Iterable[Member], places: Mapping[int, Place]) -> list[Member]:
    """Return the members with those places. A rank's workers belong to its launch, and are no ranks."""
    by_pid = {member.process.pid: member for member in members}
    if not places and not any(member.place for member in by_pid.values()):
        return list(by_pid.values())
    tasks = _tasks(by_pid)
    # Where ranks have taken over their launcher's id, the task that has started them is no rank any more.
    replaced = {
        tasks[pid]: place for pid, place in places.items() if pid in tasks and place.launch == tasks[pid].launch
    }

    def with_place(member: Member) -> Member:
        pid, given = member.process.pid, identity.launch_of(member.rank)
        if pid in places:
            return member._replace(launch=places[pid].launch, place=places[pid])
        # A launcher that a rank runs has ranks of its own.
        above = (
            places[other] for other in _ancestors(member, by_pid) if other in places and tasks[other] == tasks[pid]
        )
        if owner := next(above, None) or replaced.get(tasks[pid]):
            return member._replace(launch=owner.launch, place=owner._replace(is_rank=False))
        return member._replace(launch=given, place=None)

    return list(map(with_place, by_pid.values()))


def _key(member: Member) -> _Key:
    return member.process.pid, member.process.start


def _name(member: Member) -> list[object]:
    return [os.uname().nodename, linux.read("/proc/sys/kernel/random/boot_id").decode(), *_key(member)]


def _ancestors(member: Member, by_pid: Mapping[int, Member]) -> Iterator[int]:
    for _ in by_pid:  # a reused pid could close a circle
        if member.process.ppid not in by_pid:
            return
        member = by_pid[member.process.ppid]
        yield member.process.pid


def _tasks(by_pid: Mapping[int, Member]) -> dict[int, LauncherTask]:
    """A task that changes a framework's variables for its children makes them look like torchrun's ranks."""

    def is_proven(member: Member) -> bool:
        proof = launchers.get(member.rank.launcher).proof_variable
        return bool(member.rank.launcher) and (not proof or proof in member.environ)

    def task(member: Member) -> LauncherTask:
        if not member.rank.launcher:
            return LauncherTask()
        above = (by_pid[pid] for pid in _ancestors(member, by_pid))
        rank = (member if is_proven(member) else next(filter(is_proven, above), member)).rank
        return LauncherTask(identity.launch_of(rank), rank.info.rank, rank.info.size or 1)

    return {pid: task(member) for pid, member in by_pid.items()}


def _by_task(members: Collection[Member]) -> dict[LauncherTask, list[Member]]:
    tasks = _tasks({member.process.pid: member for member in members})
    found: dict[LauncherTask, list[Member]] = {}
    for member in members:
        process = member.process
        if roles.is_program(process) and process.name not in roles.LOADER_NAMES and not is_shell(process.name):
            found.setdefault(tasks[process.pid], []).append(member)
    return found


def may_have_peers(pid: int) -> bool:
    """Whether it has a socket such as a process group and its store keep."""
    return any(link.state == sockets.LISTEN or link.peer_port >= _FIRST_USER_PORT for link in sockets.of(pid))


def stage_of(pid: int) -> Stage:
    return _stage(threads.names(pid), is_joining=False)


def _stage(thread_names: Collection[str], *, is_joining: bool) -> Stage:
    stages = [stage for prefix, stage in _STAGES.items() if any(name.startswith(prefix) for name in thread_names)]
    return max([*stages, Stage.JOINING if is_joining else Stage.NONE])


def _communicates_itself(candidates: Sequence[Candidate]) -> bool:
    """Return whether a launcher's task takes part itself. A child that does too is its helper, as for checkpoints."""
    parents = {process.ppid for process in candidates if process.stage}
    own = [process for process in candidates if not process.is_worker and not process.settled]
    return any(
        process.pid in parents and (process.stage > Stage.SERVING or mpi.is_initialised(processes.maps(process.pid)))
        for process in own
    )


def _with_connections(candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    table = {f"socket:[{socket.inode}]": socket for socket in sockets.table(candidates[0].pid)}
    listeners = {f"socket:[{int(inode)}]" for inode in _MANAGER_SOCKET.findall(linux.read("/proc/net/unix"))}
    is_forming = any(Stage.NONE < process.stage < Stage.JOINED for process in candidates)
    parents = {process.ppid for process in candidates if process.is_worker and is_forming}
    of_parent = {pid: _semaphores(pid) for pid in parents}
    for process in candidates:
        held = set(processes.descriptors(process.pid).values())
        links = [table[name] for name in held & table.keys() if table[name].peer_port >= _FIRST_USER_PORT]
        yield process._replace(
            own_ends=frozenset(_end(link.address, link.port) for link in links),
            far_ends=frozenset(_end(link.peer_address, link.peer_port) for link in links),
            is_manager=not held.isdisjoint(listeners),
            queues=_semaphores(process.pid) & of_parent[process.ppid] if process.ppid in parents else frozenset(),
        )


def _end(address: str, port: int) -> str:
    """An IPv6 socket shows an IPv4 peer's address at the end of a longer one."""
    return f"{address.removeprefix('0000000000000000FFFF0000')}:{port}"


def _semaphores(pid: int) -> frozenset[str]:
    return frozenset(map(os.fsdecode, _SEMAPHORE.findall(processes.maps(pid))))
