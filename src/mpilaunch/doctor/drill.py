"""`doctor --drill`: small jobs with planted faults, run through the installed mpilaunch as a user would run them.

Each job is an ordinary launch, so mpilaunch ends it and cleans up after it, on every node. The drill itself signals
only the processes that it has started, and removes only its own directory.
"""

from __future__ import annotations

import json
import os
import re
import select
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mpilaunch import __version__
from mpilaunch.choose import composing
from mpilaunch.doctor import drill_score
from mpilaunch.doctor.drill_score import FAULTS, Fault, Seen
from mpilaunch.errors import Error
from mpilaunch.facts import node
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import commands, files, linux
from mpilaunch.text import shortened

_SECONDS = 105  # for the whole drill; the rest of two minutes is for ending its last job
_JOB_SECONDS = 40
_LEAST_SECONDS = 5  # no job is started with less
_LINGER_SECONDS = 10  # mpilaunch only warns of some hangs, so the drill ends a job this long after it was told of
_END_SECONDS = 10
_SETTINGS = (
    "watch.silence=3s",
    "watch.deadlock=end",
    "watch.stuck=end",
    "watch.rank_failure=end",
    "cleanup.grace=2s",
    "history.keep=0",
    "mpi.allow_root=true",
    "mpi.oversubscribe=true",
)
_PLANTED = "drill: planted"
_DESCRIPTION = re.compile(r"drill: (\{.*?\})")
_NOT_INSTALLED = re.compile(r"No module named '(?:mpi4py|torch)'")


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.number = number  # of the signal


class Stack(NamedTuple):
    """A way to run ranks that this machine has."""

    name: str
    kind: str  # as --as takes it
    source: Path
    command: Sequence[str]  # the fault's name follows it
    arguments: Sequence[str] = ()  # and these follow that


class Row(NamedTuple):
    fault: str
    stack: str
    nodes: int
    seen: Seen
    seconds: float | None = None  # from the fault to mpilaunch's message


class Results(NamedTuple):
    system: dict[str, str]  # what a bug report needs
    rows: list[Row]


class _Output(NamedTuple):
    text: str
    seconds: float | None = None  # from the fault to the awaited words

    @property
    def last_words(self) -> str:
        """mpilaunch's first error, or else the last line."""
        lines = self.text.strip().splitlines() or ["it printed nothing in its time"]
        return shortened(next((line for line in lines if line.startswith("mpilaunch: error")), lines[-1]))


def run(hosts: Sequence[str], options: Sequence[str], environ: dict[str, str], tell: Callable[[str], None]) -> Results:
    """Drill on those one or two hosts, or else here. The options go to each job's mpilaunch."""
    with _noting_signals() as signals, _directory(is_shared=bool(hosts)) as directory:
        drill = _Drill(hosts, options, environ, directory, signals)
        tell("looking for MPI and PyTorch")
        stacks = [stack for stack in (drill.find_mpi4py() or drill.find_c(), drill.find_torch()) if stack]
        if not stacks:
            fix = "load the modules or activate the environment of your jobs, and try again"
            raise Error("there is nothing to drill with", *(f"  {line}" for line in drill.absent), f"  fix: {fix}")
        jobs, rows = [(stack, fault) for stack in stacks for fault in FAULTS], []
        for done, (stack, fault) in enumerate(jobs):
            tell(f"{done + 1} of {len(jobs)}: {fault.name}, with {stack.name}")
            rows.append(drill.plant(stack, fault, jobs_left=len(jobs) - done))
        return Results(drill.system, rows)


class _Drill:
    def __init__(
        self, hosts: Sequence[str], options: Sequence[str], environ: dict[str, str], directory: Path, signals: list[int]
    ) -> None:
        self.system = _system(environ)
        self.absent: list[str] = []  # why each stack cannot be used
        self._hosts, self._options = hosts, options
        self._environ = environ | {"PET_LOG_DIR": str(directory)}  # torchrun would leave a directory in /tmp
        self._directory, self._signals = directory, signals
        self._python = files.which("python", environ) or files.which("python3", environ)
        self._deadline = time.monotonic() + _SECONDS

    def find_mpi4py(self) -> Stack | None:
        source = self._copy("drill_mpi4py.py")
        command = [self._python, str(source)]
        return Stack("mpi4py", "mpi", source, command) if self._describe("MPI", "mpi4py", command) else None

    def find_c(self) -> Stack | None:
        source, compiler = self._copy("drill_mpi.c"), files.which("mpicc", self._environ)
        program = str(source.with_suffix(""))
        if not compiler:
            self._note_absent("MPI", "C: there is no mpicc in PATH")
            return None
        built = self._run([compiler, "-g", "-O0", "-pthread", str(source), "-o", program], _JOB_SECONDS)
        if not files.is_file(program):
            self._note_absent("MPI", f"C: {compiler} failed: {built.last_words}")
            return None
        return Stack("MPI in C", "mpi", source, [program]) if self._describe("MPI", "C", [program]) else None

    def find_torch(self) -> Stack | None:
        source = self._copy("drill_torch.py")
        command = [self._python, str(source)]
        # The GPUs that count are those of the nodes on which the ranks will run.
        launch = self._launch("torch", _JOB_SECONDS) if self._hosts else []
        found = self._describe("PyTorch", "PyTorch", command, launch)
        backend = "nccl" if all(description["backend"] == "nccl" for description in found) else "gloo"
        return Stack(f"PyTorch, {backend}", "torch", source, command, [backend]) if found else None

    def _copy(self, name: str) -> Path:
        """In mpilaunch's own install, its lines would pass for a library's."""
        return Path(shutil.copyfile(f"{files.INJECTED}/drill/{name}", self._directory / name))

    def _describe(
        self, label: str, name: str, command: Sequence[str], launch: Sequence[str] = ()
    ) -> list[dict[str, str]]:
        """Return what each copy of the program says of its stack, which is nothing if it cannot run."""
        if not command[0]:
            self._note_absent(label, f"{name}: there is no python in PATH")
            return []
        output = self._run([*launch, *command, "describe"], _JOB_SECONDS)
        found = [json.loads(text, strict=False) for text in _DESCRIPTION.findall(output.text)]
        if not found:
            is_missing = _NOT_INSTALLED.search(output.text)
            self._note_absent(label, f"{name} is not installed" if is_missing else f"{name}: {output.last_words}")
        for description in found:
            self.system |= {key: " ".join(text.split()) for key, text in description.items() if key in self.system}
        return found

    def _note_absent(self, label: str, why: str) -> None:
        self.absent.append(why)
        self.system[label] = f"not drilled ({why})"

    def _launch(self, kind: str, seconds: float) -> list[str]:
        hosts = ["--hosts", ",".join(self._hosts), "--per-node", str(2 // len(self._hosts))] if self._hosts else []
        settings = [f"--set={setting}" for setting in _SETTINGS]
        limit = f"--timeout={seconds:.0f}s"
        return [*composing.own_words(), *self._options, *settings, limit, "-n", "2", "--as", kind, *hosts]

    def plant(self, stack: Stack, fault: Fault, *, jobs_left: int) -> Row:
        row = Row(fault.name, stack.name, len(self._hosts) or 1, Seen(told=False))
        # Most jobs end early, so one may take more than its share of the time.
        seconds = min(_JOB_SECONDS, 2 * (self._deadline - time.monotonic()) / (jobs_left + 1))
        if seconds < _LEAST_SECONDS:
            return row._replace(seen=Seen(told=False, reason="the drill had no time left to try it"))
        path = self._directory / f"{stack.kind}-{fault.name}.json"
        argv = [*self._launch(stack.kind, seconds), f"--report={path}", *stack.command, fault.name, *stack.arguments]
        output = self._run(argv, seconds + _LINGER_SECONDS, awaited=f"[{fault.rule}]")
        try:
            report = json.loads(path.read_text())
        except (OSError, ValueError):
            return row._replace(seen=Seen(told=False, reason=f"mpilaunch wrote no report: {output.last_words}"))
        if _PLANTED not in output.text:
            why = drill_score.obstacle(output.text) or output.last_words
            return row._replace(seen=Seen(told=False, reason=f"the job did not get as far as the fault: {why}"))
        places = drill_score.marked_places(stack.source.name, stack.source.read_text(), fault)
        return row._replace(seen=drill_score.score(fault, places, output.text, report), seconds=output.seconds)

    def _run(self, argv: Sequence[str], seconds: float, awaited: str = "") -> _Output:
        """Return when the command has ended. It gets SIGTERM after that time, or soon after it has said `awaited`."""
        try:
            job = commands.start(argv, self._environ)
        except OSError as error:
            return _Output(f"cannot run {argv[0]}: {error.strerror}")
        assert job.stdout
        text, planted, told, is_ending = "", 0.0, 0.0, False
        limit = min(time.monotonic() + seconds, self._deadline)
        try:
            while (now := time.monotonic()) < limit + _END_SECONDS:
                if not is_ending and (self._signals or now > limit):
                    job.terminate()
                    limit, is_ending = now, True
                if not select.select([job.stdout], [], [], 0.1)[0]:
                    continue
                if not (chunk := os.read(job.stdout.fileno(), 2**16)):
                    break
                text += chunk.decode(errors="replace")
                if not planted and _PLANTED in text:
                    planted = time.monotonic()
                if planted and not told and awaited in text:
                    told = time.monotonic()
                    limit = min(limit, told + _LINGER_SECONDS)
        finally:
            commands.finish(job, 1)
        if self._signals:
            raise Interrupted(self._signals[0])
        return _Output(text, round(told - planted, 1) if told else None)


def _system(environ: dict[str, str]) -> dict[str, str]:
    here, kernel = node.gather_hardware(LocalMachine(environ), list_gpus=True), os.uname()
    yama = linux.read("/proc/sys/kernel/yama/ptrace_scope").decode().strip()
    return {
        "mpilaunch": __version__,
        "kernel": f"{kernel.release} on {kernel.machine}",
        "Yama": f"mode {yama}" if yama else "absent",
        "MPI": "",
        "PyTorch": "",
        "GPUs": str(len(here.gpus or ()) or "none"),
        "hardware": ", ".join(here.hardware) or "no fabric or accelerator",
    }


@contextmanager
def _directory(*, is_shared: bool) -> Iterator[Path]:
    """Other nodes must see the programs, and a job's working directory is the one that they are sure to have."""
    try:
        made = tempfile.TemporaryDirectory(prefix="mpilaunch-drill-", dir=os.getcwd() if is_shared else None)
    except OSError as error:
        fix = "run the drill in a directory that you may write to, and that all nodes see"
        raise Error(f"cannot make a directory for the drill's programs: {error.strerror}; {fix}") from None
    with made as path:
        yield Path(path)


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """A signal is only noted, so that the job can be ended in good order and the directory removed."""
    noted: list[int] = []
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, lambda number, _: noted.append(number))
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
