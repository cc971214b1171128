"""A rank that takes the node's plan. On any doubt it returns, and the rest of mpilaunch plans for it.

A rank becomes its command where the launcher demands that, or an mpilaunch above the launcher sees to the job.
Elsewhere it stays as a plain parent. Before Linux 6.15 only a parent learns a status, and Slurm kills the agent as soon
as the last task has ended.
"""

from __future__ import annotations

import os
import time

from mpilaunch.front import inheritance, node_plan
from mpilaunch.front.node_plan import PlanFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable

    from mpilaunch.front.node_plan import Recipe
    from mpilaunch.front.parent import Parent
else:
    import _signal as signal

WAKE = signal.SIGURG  # by default it is ignored, so one that comes late does no harm
SAVING_SECONDS = 600  # after a notice such as Slurm's --signal, ranks may take this long over a checkpoint
_HOOK, _REPLACED = "MPILAUNCH_HOOK", "MPILAUNCH_REPLACED"
_NO_LAUNCH = ("doctor", "explain", "clean", "ps", "env", "profile", "slurm", "--question", "--version", "--help")
_JOINING_SECONDS, _CLEANING_SECONDS, _PATIENCE_SECONDS = 10, 60, 0.25
_DAY = 86400

# Like a descriptor, it belongs to the process. It is locked before the code that adds to it has been loaded.
plan_file: PlanFile | None = None


def main(words: list[str]) -> None:
    """Run the command if the node's plan fits this rank. Otherwise return, with the lock if the plan needs more."""
    global plan_file
    inheritance.die_of_interrupt()
    if plan_file or not words or words[0] in _NO_LAUNCH or "--dry-run" in words:
        return
    try:
        environ = inheritance.own_environ()
        plan_file = PlanFile.of_this_rank(words, environ)
        if not (plan_file and plan_file.lock() and (plan := plan_file.read())):
            return
        fitting = [
            recipe for recipe in plan["recipes"] if node_plan.circumstances(environ, recipe) == recipe["assumed"]
        ]
        if not fitting:
            if plan["is_complete"]:
                plan_file.unlock()
            return
        recipe, agent = fitting[0], None
        own = _own_environ(environ, recipe)
        inheritance.fill_standard_descriptors()
        inheritance.take_signals()
        if plan["agent"]:
            agent = Agent(*plan["agent"], os.open(plan["record"], os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW))
            agent.join(int(environ[recipe["rank_variables"][0]]), has_parent=recipe["has_parent"])
    except (LookupError, OSError, ValueError):
        return
    plan_file.unlock()

    def exec_job() -> int:
        inheritance.set_soft_limits(recipe["limits"])
        inheritance.restore_signals()
        try:
            os.execve(recipe["path"], recipe["argv"], agent.named_in(own) if agent else own)
        except OSError as error:
            os.write(2, f"mpilaunch: cannot run {recipe['path']!a}: {error.strerror}\n".encode())
            return 127 if isinstance(error, FileNotFoundError) else 126

    os._exit(start(recipe["argv"], exec_job, agent, has_parent=recipe["has_parent"]))


def give_up_plan() -> None:
    """Let the other ranks go on, if they are waiting for a plan that this process will not make."""
    if plan_file:
        plan_file.give_up()


def _own_environ(environ: dict[str, str], recipe: Recipe) -> dict[str, str]:
    changed = {**environ, **recipe["changes"]}
    own = {name: value for name, value in changed.items() if value is not None}
    for name, source in recipe["sources"].items():
        # The marker lists the values that are mpilaunch's, as JSON in hex.
        old, new = (f'"{name}":["{value}"'.encode().hex() for value in (own[name], environ[source]))
        own[name], own[_REPLACED] = environ[source], own[_REPLACED].replace(old, new)
    return own


def start(argv: list[str], exec_job: Callable[[], int], agent: Agent | None, *, has_parent: bool) -> int:
    """Run the command of a rank that has joined its agent. Return a status only if it could not be run."""
    if not agent:
        return exec_job()

    def exec_traceable() -> int:
        agent.admit_as_tracer()
        return exec_job()

    if has_parent:
        from mpilaunch.front import own_process, parent  # a rank that execs does not pay for these imports

        own_process.block_signals()
        try:
            pipes = _pipes()
            command = parent.Parent(argv, exec_traceable)
        except OSError:  # such as a limit on processes; the agent still cleans up
            return exec_traceable()
        for fd in pipes:
            os.close(fd)
        inheritance.fill_standard_descriptors()
        own_process.leave(_stay(command, agent))
    agent.wake_and_wait(_JOINING_SECONDS)  # or a short command's status would be gone before the agent could ask for it
    return exec_traceable()


def _pipes() -> list[int]:
    """Return those that a parent must not hold: when the command closes one, its other end must see that.

    The agent speaks on stderr. Sockets stay too, since Hydra kills all ranks as soon as a PMI connection closes.
    """
    paths = {int(name): f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd") if name != "2"}
    return [fd for fd, path in paths.items() if os.path.islink(path) and os.readlink(path).startswith("pipe:")]


def _stay(command: Parent, agent: Agent) -> int:
    """Return the status to exit with, or minus the signal to die of."""
    started = node_plan.identify(command.pid)
    agent.tell("command", parent=os.getpid(), pid=command.pid, start=started[1] if started else 0)
    agent.wake()
    command.release()
    while (wait_status := command.wait(_DAY)) is None:
        pass
    # Slurm 26.05 answers MPI_Abort with a TERM for the task alone, and the call then returns to the program.
    status = os.waitstatus_to_exitcode(wait_status) or -command.missed_interrupt
    had_notice = command.had_notice(SAVING_SECONDS)
    command.witness.dismiss()
    if agent.tell(
        "exit", pid=os.getpid(), status=status, was_interrupted=command.was_interrupted, had_notice=had_notice
    ):
        agent.wake_and_wait(_CLEANING_SECONDS + SAVING_SECONDS * had_notice)
    command.reap()
    return agent.final_status(status)


class Agent:
    """The node's agent, as a rank sees it. They write to each other in the job's record, and signal that they have."""

    def __init__(self, pid: int, start: int, record: int) -> None:
        self.pid, self._start, self._record = pid, start, record
        self._known_bytes = 0

    def join(self, rank: int, *, has_parent: bool) -> None:
        """Call it with the lock on the node's plan, which the agent needs too before it leaves."""
        us = node_plan.identify(os.getpid())
        assert us
        signal.pthread_sigmask(signal.SIG_BLOCK, [WAKE])  # the answer may come at once
        sizes = {f"{name}_bytes": os.fstat(fd).st_size for fd, name in ((1, "stdout"), (2, "stderr"))}
        if not self.tell(
            "rank", pid=os.getpid(), start=us[1], agent=self.pid, rank=rank, has_parent=has_parent, **sizes
        ):
            raise OSError("the record cannot grow")

    def named_in(self, environ: dict[str, str]) -> dict[str, str]:
        """The hook in a Python rank would look for mpilaunch among its ancestors."""
        return {**environ, _HOOK: f"{environ[_HOOK]},agent={self.pid}"} if _HOOK in environ else environ

    def admit_as_tracer(self) -> None:
        """It is no ancestor of the command, which is all that Yama's mode 1 would admit."""
        try:
            with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
                if scope.read() == b"1\n":
                    from mpilaunch.front import own_process

                    own_process.admit_tracer(self.pid)
        except (ImportError, OSError):
            pass

    def tell(self, event: str, **numbers: int) -> bool:
        """Add a line to the record, and return whether that worked."""
        fields = "".join(f', "{name}": {str(number).lower()}' for name, number in numbers.items())
        line = f'{{"version": 1, "event": "{event}"{fields}}}\n'.encode()
        try:
            self._known_bytes = os.fstat(self._record).st_size
            return os.write(self._record, line) == len(line)
        except OSError:
            return False

    def wake(self, number: int = WAKE) -> bool:
        """Return whether it is still there."""
        try:
            if node_plan.is_alive(self.pid, self._start):
                os.kill(self.pid, number)
                return True
        except ProcessLookupError:
            pass
        return False

    def wake_and_wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self.wake() and time.monotonic() < until:
            answer = signal.sigtimedwait([WAKE], _PATIENCE_SECONDS)
            if answer and answer.si_pid == self.pid:
                return
            self.wake(signal.SIGCONT)  # it may have been stopped with the job, and not continued with it

    def final_status(self, own: int) -> int:
        """Return the status that the agent has given this rank, as when it has ended the job, or else its own."""
        size = os.fstat(self._record).st_size - self._known_bytes
        order = b'"event": "status", "pid": %d, "status": ' % os.getpid()
        given, is_whole, _ = os.pread(self._record, size, self._known_bytes).partition(order)[2].partition(b"}")
        return int(given) if is_whole else own
