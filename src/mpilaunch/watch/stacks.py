"""Where ranks are: from samples of their threads to frames, the call that each one waits in, and what blocks it."""

from __future__ import annotations

import base64
import json
import os
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mpilaunch import text
from mpilaunch.model.watch import Activity, Blocker, Frame, Meeting, RankView, Task, Wait
from mpilaunch.processes import roles, waits
from mpilaunch.system import blockers, commands, files, linux, memory, processes, threads
from mpilaunch.system.memory import AddressSpace
from mpilaunch.watch import calls, catching, progress
from mpilaunch.watch.calls import Call, NativeFrame
from mpilaunch.watch.catching import Caught

_HELPER_SECONDS, _HELPER_SECONDS_EACH = 20, 1
_MOST_STAND_INS, _MOST_WORKERS = 2, 16  # whose stacks are read, for each rank
_MOST_RUNNING_THREADS = 16  # each has to be stopped for a moment; any further one counts as at work
_RETRIES = 2
_WORD, _ANCHOR_BYTES = 8, 4096
_PEEKS, _PEEK_SECONDS, _PEEKED_RANKS = 100, 0.001, 2
_SOURCE_BYTES, _NEAR_LINES = 2**20, 3
_CALLED_ONCE = ("Init", calls.FINALIZE, calls.FRAMEWORK_START)
_MEETING_VARIABLES = ("world_size", "rank", "hostname", "port")  # of PyTorch's own functions
_YAMA_FIX = "start the program itself with mpilaunch, not from a script, or have root set kernel.yama.ptrace_scope=0"


class Anchor(NamedTuple):
    """The part of a thread's stack that stays as it is until its call returns.

    That is the caller's frames, the return address, and the caller's registers, where the call has pushed them.
    The frames below belong to the library, whose polling changes them all the time.
    """

    pid: int
    thread: int
    start: int
    size: int
    slot: int  # where the return address is
    return_address: bytes

    def read(self) -> bytes:
        return memory.read(self.pid, self.start, self.size)

    def fits(self, sample: threads.Sample) -> bool:
        """Return whether that sample is of a call from the same place."""
        return sample.stack_pointer <= self.slot and sample.contents(self.slot, _WORD) == self.return_address


class Stacks(NamedTuple):
    ranks: list[RankView]
    anchors: list[Anchor]
    remarks: list[str]  # on what could not be had
    is_forbidden: bool = False  # this process may not trace some of them


class _Unwound(NamedTuple):
    """One process's frames, by thread."""

    python: dict[int, list[Frame]] = {}  # noqa: RUF012
    native: dict[int, list[NativeFrame]] = {}  # noqa: RUF012
    lock: str = ""  # the path of a lock file that its main thread polls
    remarks: Sequence[str] = ()
    meeting: Meeting | None = None
    is_unreadable: bool = False  # it runs Python, and the helper may not read its memory


class _Family:
    """A rank's threads and workers, as they were caught."""

    def __init__(self, rank: RankView, workers: Sequence[int], main: Caught) -> None:
        self.rank, self.pid, self.main = rank, rank.pid, main
        self.wait = blockers.wait_of(rank.pid, rank.pid)
        self.wakeups = threads.status(rank.pid).sleeps
        names = threads.others(rank.pid)
        self.threads = [
            progress.of_thread(rank.pid, thread, name)
            for thread, name in names.items()
            if not name.startswith(calls.BACKGROUND_THREADS)
        ]
        self.workers = list(filter(None, map(progress.of_process, workers)))
        self.others: dict[int, Caught] = {}

    @property
    def is_in_own_code(self) -> bool:
        return self.main.activity is Activity.WORKING and not self.main.only_spins

    def threads_to_catch(self) -> list[int]:
        if self.is_in_own_code or not self.main.sample:
            return []
        running = [thread.id for thread in self.threads if thread.wait.on is Blocker.NONE]
        is_team = calls.is_openmp(self.main.library)  # any one of which may be in MPI
        return [thread.id for thread in self.threads if is_team or thread.id not in running[_MOST_RUNNING_THREADS:]]

    def is_started_by_program(self, thread: Task) -> bool:
        program, caught = linux.read_link(f"/proc/{self.pid}/exe"), self.others.get(thread.id)
        return thread.name.startswith(calls.AUTOGRAD_THREADS) or any(
            library == program or calls.is_interpreter(library) or calls.is_openmp(library)
            for library in (caught.libraries() if caught else ())
        )

    def samples(self) -> dict[int, threads.Sample]:
        """Return the main thread's, and those of the threads that may be communicating in its place."""
        candidates = [
            thread.id
            for thread in self.threads
            if (caught := self.others.get(thread.id)) and not calls.is_communication(self.main.library)
            if calls.is_communication(caught.library) or calls.is_framework(caught.library)
            if self.is_started_by_program(thread)
        ]
        chosen = {self.pid: self.main} | {thread: self.others[thread] for thread in candidates[:_MOST_STAND_INS]}
        return {thread: caught.sample for thread, caught in chosen.items() if caught.sample}

    def workers_to_read(self) -> list[int]:
        if self.main.activity is not Activity.SLEEPING or calls.is_communication(self.main.library):
            return []
        busy = [worker for worker in self.workers if not _is_idle_loader(worker)]
        busy.sort(key=lambda worker: worker.wait.on in (Blocker.NONE, Blocker.SOCKET, Blocker.OTHER))
        return [worker.id for worker in busy[:_MOST_WORKERS]]


def _is_idle_loader(worker: Task) -> bool:
    """Such a worker polls its queue, and has nothing to show."""
    return worker.name in roles.LOADER_NAMES and worker.wait == Wait(Blocker.SOCKET, is_short=True)


def read(ranks: Sequence[RankView], workers: Mapping[int, Sequence[int]]) -> Stacks:
    """Return the ranks with all that their stacks show. `workers` has the pids of each one's, by its own."""
    mains = _catch_as_usual({rank.pid: AddressSpace(rank.pid) for rank in ranks})
    families = [_Family(rank, workers.get(rank.pid, ()), mains[rank.pid]) for rank in ranks]
    others = catching.catch({thread: family.main.space for family in families for thread in family.threads_to_catch()})
    wanted: dict[int, dict[int, threads.Sample]] = {}
    for family in families:
        family.others = {thread.id: others[thread.id] for thread in family.threads if thread.id in others}
        wanted[family.pid] = family.samples()
        wanted |= {worker: {} for worker in family.workers_to_read() if _has_interpreter(worker)}
    unwound = _unwind(wanted)

    found, anchors = [], {}
    for family in families:
        rank, anchor = _interpret(family, unwound)
        found.append(rank)
        if anchor and (sample := wanted[family.pid][anchor.thread]):
            anchors[anchor] = sample.contents(anchor.start, anchor.size)
    have_returned = _returning(anchors)
    found = [rank._replace(mark=str(time.monotonic())) if rank.pid in have_returned else rank for rank in found]
    remarks = [remark for process in unwound.values() for remark in process.remarks]
    is_forbidden = any(caught.is_forbidden for caught in mains.values())
    if is_forbidden:
        remarks.append(why_forbidden(linux.yama_mode()))
    elif linux.yama_mode() == 1 and any(unwound[rank.pid].is_unreadable for rank in ranks if rank.pid in unwound):
        remarks.append(f"Python frames cannot be read under Yama's mode 1 without mpilaunch's hook; {_YAMA_FIX}")
    return Stacks(found, list(anchors), list(dict.fromkeys(remarks)), is_forbidden)


def why_forbidden(yama_mode: int) -> str:
    """Return the remark for ranks that may not be traced, with the way to allow it."""
    told = "stacks cannot be read: ptrace is forbidden"
    if yama_mode == 1:
        return f"{told} by Yama's mode 1; {_YAMA_FIX}"
    if yama_mode > 1:
        reboot = ", and reboot" if yama_mode > 2 else ""  # mode 3 cannot be left while the system runs
        return f"{told} by Yama's mode {yama_mode}; have root set kernel.yama.ptrace_scope=1{reboot}"
    return f"{told}, as by a container's seccomp profile; allow it there, as with Docker's --cap-add SYS_PTRACE"


def _catch_as_usual(spaces: Mapping[int, AddressSpace]) -> dict[int, Caught]:
    """A rank that spins may sleep for a moment, on a lock or a page. Among thousands, one always does."""
    found = catching.catch(spaces)
    for _ in range(_RETRIES):
        asleep = (pid for pid, caught in found.items() if caught.activity is Activity.SLEEPING)
        found |= catching.catch({pid: spaces[pid] for pid in asleep if threads.status(pid).state == "R"})
    return found


def python_frames(pids: Sequence[int]) -> dict[int, tuple[Frame, ...]]:
    """Return the main threads' frames of those that run Python. None of them is stopped."""
    unwound = _unwind({pid: {} for pid in pids if _has_interpreter(pid)})
    return {pid: calls.shown(calls.after_fork(found.python.get(pid, []))) for pid, found in unwound.items()}


def _returning(anchors: Mapping[Anchor, bytes]) -> set[int]:
    """Return the pids of those that are seen to leave their call. One that makes it again and again soon is."""
    left = {anchor.pid for anchor, contents in anchors.items() if anchor.read() != contents}
    watched = list(anchors)[:_PEEKED_RANKS]
    for _ in range(_PEEKS if watched else 0):
        if left:
            break
        time.sleep(_PEEK_SECONDS)
        left = {anchor.pid for anchor in watched if anchor.read() != anchors[anchor]}
    return left


def _unwind(wanted: Mapping[int, Mapping[int, threads.Sample]]) -> dict[int, _Unwound]:
    """A helper does it, since a crash in a library that reads debug information must not take the job with it."""
    if not wanted:
        return {}
    architecture = threads.ARCHITECTURE
    request = {
        "processes": [
            {
                "pid": pid,
                "is_python": _has_interpreter(pid),
                "samples": {thread: _encoded(sample) for thread, sample in samples.items()},
            }
            for pid, samples in wanted.items()
        ],
        "registers": [architecture.stack_pointer, *architecture.saved] if architecture else [],
        "locks": calls.POLLED_LOCKS,
        "meeting": [calls.FRAMEWORK_START, _MEETING_VARIABLES],
    }
    # Without the user's variables, it cannot be told to fetch debug information over the network.
    argv = files.own_python("from mpilaunch.injected import unwind; unwind.main()")
    output = commands.output_of(
        argv, {}, _HELPER_SECONDS + _HELPER_SECONDS_EACH * len(wanted), json.dumps(request).encode()
    )
    lines = [json.loads(line) for line in (output or "").splitlines() if line.startswith('{"pid"')]
    return {line["pid"]: _decoded(line) for line in lines}


def _encoded(sample: threads.Sample) -> dict[str, Any]:
    return {
        **sample._asdict(),
        "stack": {address: base64.b64encode(page).decode() for address, page in sample.stack.items()},
    }


def _decoded(line: Mapping[str, Any]) -> _Unwound:
    python = {int(thread): [Frame(*frame) for frame in frames] for thread, frames in line["python"].items()}
    native = {int(thread): [NativeFrame(*frame) for frame in frames] for thread, frames in line["native"].items()}
    return _Unwound(python, native, line["lock"], line["remarks"], _meeting(line["meeting"]), line["is_unreadable"])


def _meeting(values: Mapping[str, str] | None) -> Meeting | None:
    if values is None:
        return None
    size, rank, host, port = (values.get(name, "") for name in _MEETING_VARIABLES)
    return Meeting(text.whole_number(size), text.whole_number(rank), f"{host}:{port}" if host and port else "")


def _has_interpreter(pid: int) -> bool:
    return "python" in os.path.basename(linux.read_link(f"/proc/{pid}/exe")) or b"/libpython" in processes.maps(pid)


def _interpret(family: _Family, unwound: Mapping[int, _Unwound]) -> tuple[RankView, Anchor | None]:
    pid, own = family.pid, unwound.get(family.pid, _Unwound())
    thread, call = _communicating_thread(family, own)
    caught = family.others.get(thread, family.main)
    python, native = own.python.get(thread) or own.python.get(pid, []), own.native.get(thread, [])
    frames = calls.shown(python or calls.program_frames(native, call))
    line = calls.own_line(frames)
    rank = family.rank._replace(
        activity=caught.activity if native or python or not caught.sample else Activity.UNKNOWN,
        where=line.place if line else "",
        frames=frames,
        meeting=own.meeting,
        wait=_wait_of_main(family, own),
        threads=tuple(_threads(family, own, call, besides=thread)),
        workers=tuple(_worker(worker, unwound.get(worker.id), calls.root_of(python)) for worker in family.workers),
        polls=call.polls or (not call.waits and _is_near_poll(family, frames, has_python=bool(python))),
    )
    holders = [wait.holder for wait in (rank.wait, *(worker.wait for worker in rank.workers)) if wait.holder]
    rank = rank._replace(holder=progress.of_tree(holders[0]) if holders else None)
    # A thread that sleeps without a short time limit is woken only by what it waits for.
    wait, wakeups = next(
        ((task.wait, task.wakeups) for task in family.threads if task.id == thread), (family.wait, family.wakeups)
    )
    sleep = None if wait.is_short or caught.activity is Activity.WORKING else wakeups
    if not call.waits:
        if not python and caught.activity is Activity.SLEEPING and (process := processes.read(pid)):
            frames = (*frames, Frame(waits.kernel_function(process) or "asleep"))
        return rank._replace(frames=frames, mark="" if rank.wait.is_short else str(sleep)), None

    is_on_file = rank.wait.on in (Blocker.FILE, Blocker.FILE_LOCK) and call.name.startswith("File_")
    rank = rank._replace(
        activity=Activity.SLEEPING if is_on_file else Activity.WAITING,
        call=call.name,
        is_on_gpu=call.is_on_gpu,
        frames=(*frames, *_last_frame(call, native)),
    )
    if call.name.startswith(_CALLED_ONCE) or not caught.sample:
        return rank, None
    anchor = _anchor(pid, thread, caught.sample, native, call)
    state = (caught.sample.contents(anchor.start, anchor.size), native[call.depth - 1].registers) if anchor else None
    return rank._replace(mark=text.digest(repr((state, sleep)))), anchor


def _communicating_thread(family: _Family, own: _Unwound) -> tuple[int, Call]:
    """That is the main one, unless it only waits for another which is in a call."""

    def call_of(thread: int) -> Call:
        is_asleep = family.others.get(thread, family.main).activity is Activity.SLEEPING
        return calls.call_in(own.native.get(thread, []), own.python.get(thread) or main_python, is_asleep=is_asleep)

    main, main_python = family.pid, own.python.get(family.pid, [])
    call = call_of(main) if main in own.native else Call()
    if call.name or not calls.leaves_work_to_thread(own.native.get(main, []), main_python):
        return main, call
    return next(((thread, call_of(thread)) for thread in own.native if call_of(thread).waits), (main, call))


def _last_frame(call: Call, native: Sequence[NativeFrame]) -> list[Frame]:
    if call.is_mpi:
        return [Frame(call.name if call.name == calls.UNNAMED else f"MPI_{call.name}")]
    is_in_library = call.is_on_gpu and calls.is_communication(native[call.depth].library)
    return [Frame(native[call.depth].function or "?", native[call.depth].library)] if is_in_library else []


def _anchor(pid: int, thread: int, sample: threads.Sample, native: Sequence[NativeFrame], call: Call) -> Anchor | None:
    registers = native[call.depth - 1].registers if call.depth else ()
    if not (registers and registers[0]):
        return None
    start = slot = registers[0] - _WORD
    saved = registers[1:]
    for address in range(slot - _WORD, slot - _WORD * (len(saved) + 1), -_WORD):
        word = sample.contents(address, _WORD)
        if len(word) < _WORD or address < sample.stack_pointer or struct.unpack("Q", word)[0] not in saved:
            break
        if any(word):  # a zero may just as well be the library's own variable
            start = address
    # Above a thread's outermost frame lie its own variables, which the kernel and the library change.
    end = max(frame.registers[0] for frame in native if frame.registers)
    size = len(sample.contents(start, min(end - start, _ANCHOR_BYTES)))
    return Anchor(pid, thread, start, size, slot, sample.contents(slot, _WORD)) if size else None


def _wait_of_main(family: _Family, own: _Unwound) -> Wait:
    wait, python = family.wait, own.python.get(family.pid, [])
    native = own.native.get(family.pid, [])
    if wait.on in (Blocker.STOP, Blocker.DEBUGGER, Blocker.FILE_LOCK):
        return wait
    if calls.polls_lock(python) and family.main.activity is Activity.SLEEPING:
        return _on_polled_lock(own.lock)
    if wait.on not in (Blocker.NONE, Blocker.FILE) and family.workers and calls.waits_for_workers(python):
        return wait._replace(on=Blocker.CHILD)
    is_library_wait = bool(python) and calls.waits_on_condition(native)
    if wait.on is Blocker.LOCK and (is_library_wait or calls.leaves_work_to_thread(native, python)):
        return wait._replace(on=Blocker.OTHER)
    return wait


def _on_polled_lock(path: str) -> Wait:
    return Wait(Blocker.FILE_LOCK, is_short=True, path=path, holder=blockers.holder_of(path) if path else 0)


def _threads(family: _Family, own: _Unwound, call: Call, *, besides: int) -> Iterable[Task]:
    """Leave out those that are known to do none of the program's work, and a library's that have done next to none."""
    # mpi4py finalizes after the interpreter has shut down. Its daemon threads are still there, but never run again.
    if call.name == calls.FINALIZE and not own.python.get(family.pid) and _has_interpreter(family.pid):
        return
    for thread in family.threads:
        python, caught = own.python.get(thread.id, []), family.others.get(thread.id)
        if thread.id == besides or (python and calls.is_background(python)):
            continue
        # A thread of the program that spins in the GPU's driver waits for its own kernels.
        only_spins = bool(caught and caught.only_spins and not (python and calls.is_gpu(caught.library)))
        is_programs = bool(python) if own.python else not only_spins and family.is_started_by_program(thread)
        will_wake = thread.wait.on in (Blocker.CHILD, Blocker.FILE, Blocker.TIMER) and not only_spins
        if is_programs or (not only_spins and (will_wake or thread.cpu)):
            shown = calls.shown(python, calls.root_of(own.python.get(family.pid, [])))
            frames = tuple(filter(None, [calls.own_line(shown)])) or shown[-1:]
            yield thread._replace(frames=frames, runs_program=is_programs or will_wake, only_spins=only_spins)


def _worker(worker: Task, unwound: _Unwound | None, root: str) -> Task:
    if not unwound or not unwound.python.get(worker.id):
        process = processes.read(worker.id)
        # Go and Java keep their main thread on a lock, whatever the others do.
        is_unclear = process is not None and process.threads > 1 and worker.wait.on is Blocker.LOCK
        return worker._replace(
            runs_program=not _is_idle_loader(worker), wait=Wait(Blocker.OTHER) if is_unclear else worker.wait
        )
    python = calls.after_fork(unwound.python[worker.id])
    wait = _on_polled_lock(unwound.lock) if calls.polls_lock(python) and worker.wait.is_short else worker.wait
    if (
        wait.on not in (Blocker.NONE, Blocker.STOP)
        and calls.waits_for_workers(python)
        and processes.descendants(worker.id) != {worker.id}
    ):
        wait = wait._replace(on=Blocker.CHILD)
    threads_own = [frames for thread, frames in unwound.python.items() if thread != worker.id and frames]
    if wait.on is Blocker.LOCK and not all(map(calls.is_background, threads_own)):
        wait = Wait(Blocker.OTHER)  # it may be waiting for that thread
    has_task = calls.has_task(python)
    return worker._replace(wait=wait, frames=calls.shown(python, root) if has_task else (), runs_program=has_task)


def _is_near_poll(family: _Family, frames: Sequence[Frame], *, has_python: bool) -> bool:
    """A loop that sleeps between its polls is hardly ever caught in one, so its source is taken as a hint."""
    line, naps = calls.own_line(frames), family.wait == Wait(Blocker.TIMER, is_short=True)
    if not line or (has_python and line != frames[-1]) or not (naps or family.wait.on is Blocker.NONE):
        return False
    pattern = calls.POLLING_SOURCE if family.rank.library else calls.FRAMEWORK_POLLING_SOURCE
    lines = files.head(line.file, _SOURCE_BYTES).splitlines()
    return any(map(pattern.search, lines[max(line.line - 1 - _NEAR_LINES, 0) : line.line + _NEAR_LINES]))
