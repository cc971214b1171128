"""The node's plan: what the first rank has worked out, for the other ranks of its launch on this node.

It is a file, and its lock is what makes a rank the first. The others wait for that lock, and then find the plan and
the agent's pid in it. The file's name stands for the launcher's process and for the ranks' words, so no other launch
finds it. Within it, each recipe has a digest of all else that it has assumed. A rank that fits no recipe plans for
itself, and joins the same agent.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import sys
import time
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypedDict

    class Recipe(TypedDict):
        """How to start the command."""

        assumed: int  # the digest of a rank's circumstances
        varying: list[str]  # the launcher's variables that are left out of that
        rank_variables: tuple[str, str]  # those of them that hold the rank and the local rank
        except_rank_0: bool
        path: str
        argv: list[str]
        changes: dict[str, str | None]  # None removes a variable
        sources: dict[str, str]  # for a variable that takes the rank's own value, the one that has it
        limits: list[tuple[int, int]]
        has_parent: bool

    class NodePlan(TypedDict):
        agent: tuple[int, int] | None  # its pid and start; None where it is above the launcher
        record: str
        recipes: list[Recipe]
        is_complete: bool  # no further recipe will be added


# How the names begin of the processes that start many ranks on one node. Under a launcher that is missing here, each
# rank plans for itself and has an agent of its own.
STARTERS = ("slurmstepd", "mpirun", "mpiexec", "orterun", "orted", "prte", "hydra_pmi_proxy", "flux-shell")
_LOCAL_FILE_SYSTEMS = (b"tmpfs", b"ext", b"xfs", b"btrfs", b"zfs", b"f2fs", b"overlay", b"rootfs")
_LINKS = ("cwd", "root", "ns/mnt", "ns/user", "ns/uts", "ns/ipc", "ns/pid")
_FIRST_DESCRIPTOR = 200  # a stale PMI_FD may name a low one
LOCK_SECONDS = 10
_POLL_SECONDS = 0.005


def identify(pid: int) -> tuple[str, int] | None:
    """Return the name and the start of a process that is alive."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            head, _, tail = stat.read().rpartition(b") ")
    except OSError:
        return None
    fields = tail.split()
    return (os.fsdecode(head.partition(b"(")[2]), int(fields[19])) if fields[0] not in b"ZX" else None


def is_alive(pid: int, start: int) -> bool:
    found = identify(pid)
    return found is not None and found[1] == start


def digest(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def circumstances(environ: dict[str, str], recipe: Recipe) -> int:
    """Return a digest of all that this rank's plan depends on, and that the file's name does not stand for."""
    variables = sorted((environ | dict.fromkeys(environ.keys() & recipe["varying"], "")).items())
    with open("/proc/self/limits", "rb") as limits:
        assumed: list[object] = [variables, limits.read(), len(os.sched_getaffinity(0))]
    rank, local_rank = (environ.get(name, "") for name in recipe["rank_variables"])
    if recipe["sources"]:  # a framework's number for the node is worked out from these
        assumed.append(int(rank) - int(local_rank or 0))
    if recipe["except_rank_0"]:
        assumed.append(rank == "0")
    return digest(assumed)


def _is_tmp_local() -> bool:
    """Looking at a shared /tmp may never return, and its files would be other nodes' too."""
    with open("/proc/self/mounts", "rb") as table:
        types = dict(line.split()[1:3] for line in table)
    return types.get(b"/tmp", types.get(b"/", b"")).startswith(_LOCAL_FILE_SYSTEMS) and not os.path.islink("/tmp")


def _make_own(directory: str) -> None:
    umask = os.umask(0o077)
    try:
        os.makedirs(directory, exist_ok=True)
    finally:
        os.umask(umask)
    found = os.lstat(directory)
    if found.st_uid != os.geteuid() or found.st_mode & 0o022:  # a symbolic link has those bits too
        raise PermissionError(directory)


class PlanFile:
    def __init__(self, path: str) -> None:
        self.path, self.fd = path, -1

    @classmethod
    def of_this_rank(cls, words: list[str], environ: dict[str, str]) -> PlanFile | None:
        """Return None unless a launcher has started this very process. A script may redirect or repeat it."""
        # A /proc that belongs to another PID namespace would name the wrong processes.
        if sys.platform != "linux" or os.readlink("/proc/self") != str(os.getpid()):
            return None
        parent = os.getppid()
        starter = identify(parent)
        if not (starter and starter[0].startswith(STARTERS) and _is_tmp_local()):
            return None
        links = [os.readlink(f"/proc/self/{name}") for name in _LINKS]
        settings = sorted(pair for pair in environ.items() if pair[0].startswith("MPILAUNCH_"))
        launch = digest([sys.executable, words, links, settings, os.getgroups(), os.getegid()])
        # With the caches, an empty file that a killed rank leaves is pruned in time.
        state_dir = f"/tmp/mpilaunch-{os.geteuid()}"
        _make_own(state_dir)
        _make_own(f"{state_dir}/cache")
        return cls(f"{state_dir}/cache/{parent}.{starter[1]}.{launch:08x}.plan")

    @property
    def state_dir(self) -> str:
        return os.path.dirname(os.path.dirname(self.path))

    @property
    def is_locked(self) -> bool:
        return self.fd >= 0

    def lock(self) -> bool:
        """Return False if the first rank has made no plan, or takes too long. Each rank is then on its own."""
        until = time.monotonic() + LOCK_SECONDS
        while not self.is_locked and time.monotonic() < until:
            low = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            os.fchmod(low, 0o600)
            self.fd = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, min(_FIRST_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") // 2))
            os.close(low)
            has_lock = self._wait_for_lock(until)
            found = os.fstat(self.fd)
            if has_lock and found.st_nlink:
                return True
            self.unlock()
            if not found.st_size:
                return False
        return self.is_locked

    def _wait_for_lock(self, until: float) -> bool:
        while time.monotonic() < until:
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
            else:
                return True
        return False

    def unlock(self) -> None:
        if self.is_locked:
            fcntl.flock(self.fd, fcntl.LOCK_UN)  # a fork of ours may have it open too
            os.close(self.fd)
            self.fd = -1

    def read(self) -> NodePlan | None:
        """Return None if there is no plan yet, or its agent has died."""
        try:
            plan: Any = marshal.loads(os.pread(self.fd, os.fstat(self.fd).st_size, 0))
        except (EOFError, ValueError):
            return None
        return plan if not plan["agent"] or is_alive(*plan["agent"]) else None

    def write(self, plan: NodePlan) -> None:
        os.ftruncate(self.fd, 0)
        os.pwrite(self.fd, marshal.dumps(plan), 0)  # type: ignore[arg-type]

    def give_up(self) -> None:
        """Let go of the lock without adding to the plan."""
        if self.is_locked and (found := os.fstat(self.fd)).st_nlink and not found.st_size:
            os.unlink(self.path)
        self.unlock()
