"""Gathering what shapes a launch: from its facts, from files, and from one of its running processes.

One process stands for all: this node's lowest rank, or else the job's largest program. What is kept is masked.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from mpilaunch import masking, text
from mpilaunch.facts import programs
from mpilaunch.facts.command import is_python
from mpilaunch.history import known, program
from mpilaunch.history.packages import IN_PACKAGE, Packages
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.history import LoadedLibrary, Setup, WatchSummary
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import DEFAULT_ORIGIN, Profile
from mpilaunch.model.watch import RankMemory
from mpilaunch.profile import schema
from mpilaunch.state.cache import Cache
from mpilaunch.system import files, linux, processes
from mpilaunch.version import __version__

_MAPPED_CODE = rb" r-xp \S+ \S+ \d+ +(/.*)"
_LIBRARY = r"(lib.*?)(?:-[0-9a-f]{8})*(?:[-.][\d.]+)?\.so(?:\.[\w.]+)?"  # a wheel adds a hash to its copy's name
_OWN_NAMES = ("mpilaunch", "_mpilaunch")  # the command or module, and the script that the command starts
_AGE_SHARE, _LONGEST_PAUSE = 0.2, 600  # a process loads most of its libraries while it is young


class Observer:
    def __init__(self, facts: Facts, plan: Plan, profile: Profile, directory: str) -> None:
        self._facts, self._plan, self._profile, self._directory = facts, plan, profile, directory
        self.setup = Setup()  # it is replaced as a whole, so any thread may read it
        self._packages: Packages | None = None
        self._mapped: set[str] = set()
        self._imported: tuple[str, ...] = ()
        self._process, self._executable = 0, ""
        self._since = self._due = 0.0
        self._began = self._search_due = time.monotonic()
        self.scheduled_peaks: dict[int, RankMemory] = {}  # by rank; it is replaced as a whole too

    def observe(self, seen: WatchSummary) -> None:
        if not self.setup.mpilaunch:
            target = program.find_target(self._facts, self._profile, self._directory)
            self.setup = self._from_facts(target)
            self._read_files(target)
        self.setup = self.setup._replace(nodes=self._nodes(seen), size=seen.size or self.setup.size)
        main_pid = seen.main_pid or self._scheduled_rank()
        if main_pid and (main_pid != self._process or time.monotonic() >= self._due):
            self._observe_process(main_pid)

    def _scheduled_rank(self) -> int:
        """Now and then, note the memory of the ranks that a scheduler has started here, and return the lowest's pid."""
        now = time.monotonic()
        if not self._facts.command.is_remote or now < self._search_due:
            return 0
        from mpilaunch.history import scheduled  # other launches do not pay for this import

        self._search_due = now + min(_AGE_SHARE * (now - self._began), _LONGEST_PAUSE)
        found, peaks = scheduled.ranks(self._facts.global_job), dict(self.scheduled_peaks)
        for rank, (peak, _) in found.items():
            now_seen = RankMemory(rank, self._facts.host.name, peak)
            peaks[rank] = max(now_seen, peaks.get(rank, now_seen))
        self.scheduled_peaks = peaks
        return found[min(found)][1] if found else 0

    def _from_facts(self, target: program.Target) -> Setup:
        facts = self._facts
        environ = facts.variables(facts.environ)
        return Setup(
            program=program.identify(target, self._directory),
            launcher=facts.rank.launcher if facts.is_rank else facts.command.launcher,
            modules=_modules(environ),
            variables=_shaping(environ),
            settings=_settings(self._profile),
            size=facts.size if facts.command.launcher or facts.is_rank else None,
            mpilaunch=__version__,
        )

    def _read_files(self, target: program.Target) -> None:
        """A job may end before any of its processes is seen, or have none on this node."""
        facts, command = self._facts, self._facts.command
        environ = facts.variables(self._plan.environ)
        code = program.with_state(self.setup.program, target, facts, self._directory)
        self.setup = self.setup._replace(program=code)
        self._imported = program.imported(target, self._directory, Cache(self._plan.state_dir))
        if not command.is_remote:
            self._note_node()
        launcher = self._which(command.head.argv[0], environ) if command.launcher else ""
        if launcher:
            self.setup = self.setup._replace(
                launcher=f"{command.launcher} ({masking.masked(files.real_path(launcher))})"
            )
        first = command.programs[0]
        if first.argv and not (first.selectors or command.head.selectors or command.container or command.submits):
            path = launcher if launchers.get(command.launcher).runs_python else self._which(first.argv[0], environ)
            word = path if is_python(path) else text.first(programs.interpreter_line(path))
            if is_python(word) and (interpreter := self._which(word, environ)):
                self._note_python(interpreter, files.real_path(interpreter), environ)
        self._note_libraries([files.real_path(library.path) for library in facts.libraries])

    def _which(self, word: str, environ: Mapping[str, str]) -> str:
        found = files.which(os.path.join(self._directory, word) if "/" in word else word, environ)
        return found and os.path.normpath(os.path.join(self._directory, found))

    def _note_node(self) -> None:
        versions = ((name, linux.read(f"/sys/module/{name}/version").decode().strip()) for name in known.GPU_DRIVERS)
        driver = ", ".join(f"{name} {version}" for name, version in versions if version)
        self.setup = self.setup._replace(kernel=os.uname().release, gpu_driver=driver)

    def _nodes(self, seen: WatchSummary) -> tuple[str, ...]:
        """Return all of them or none, since a part would make a known node look new."""
        facts = self._facts
        here = schedulers.node_name(facts.environ) or facts.host.name
        is_all_here = len({rank.rank for rank in seen.ranks if rank.host == facts.host.name}) == seen.size
        has_inner_launcher = not facts.command.launcher and (seen.size or Hint.STARTS_LAUNCHER in facts.hints)
        if is_all_here or (facts.stays_here and not (facts.is_rank or has_inner_launcher or seen.hosts)):
            return (here,)
        scheduler = schedulers.get(facts.allocation.scheduler)
        if parts := scheduler.parts(facts.environ):
            return tuple(hosts for _, hosts in parts)
        if allocated := scheduler.hosts(facts.environ):
            return (allocated,)
        if seen.allocated_hosts:
            return seen.allocated_hosts
        return tuple(sorted({*seen.hosts, *([here] if seen.has_ranks else [])})) if seen.hosts else ()

    def _observe_process(self, pid: int) -> None:
        argv = processes.argv(pid)  # first, so that all the rest is read after the same exec
        if not argv or _is_mpilaunch(argv):
            return
        executable, now = linux.read_link(f"/proc/{pid}/exe"), time.monotonic()
        environ = processes.intact_environ(pid) if (pid, executable) != (self._process, self._executable) else None
        maps = processes.maps(pid)
        is_apart = linux.read_link(f"/proc/{pid}/ns/mnt") not in ("", linux.read_link("/proc/self/ns/mnt"))
        root = f"/proc/{pid}/root" if is_apart else ""
        if not (maps and executable):
            return
        if environ is not None:
            if self._executable not in ("", executable):  # a script has gone on to another program
                self._mapped = set()
                self.setup = self.setup._replace(libraries={}, transports=())
            self._process, self._executable, self._since = pid, executable, now
            self._note_node()
            if environ:
                self._note_variables(environ)
            if environ and is_python(executable) and is_python(argv[0]):
                interpreter = argv[0] if argv[0].startswith("/") else "" if root else self._which(argv[0], environ)
                self._note_python(interpreter or executable, executable, environ, root)
        self._due = now + min(_AGE_SHARE * (now - self._since), _LONGEST_PAUSE)
        paths = {os.fsdecode(path).removesuffix(" (deleted)") for path in re.findall(_MAPPED_CODE, maps)}
        self._note_libraries(paths, root)
        transports = {name for name, pattern in known.TRANSPORTS.items() if re.search(pattern, maps)}
        self.setup = self.setup._replace(transports=tuple(sorted({*self.setup.transports, *transports})))

    def _note_variables(self, environ: Mapping[str, str]) -> None:
        given, found = _shaping(self._facts.variables(self._plan.environ)), _shaping(environ)
        changed = {name: found.get(name) for name in sorted({*given, *found}) if found.get(name) != given.get(name)}
        if known.MODULES_VARIABLE in environ and _modules(environ) != self.setup.modules:
            changed[known.MODULES_VARIABLE] = ":".join(_modules(environ))
        self.setup = self.setup._replace(program_variables=changed)

    def _note_python(self, interpreter: str, executable: str, environ: Mapping[str, str], root: str = "") -> None:
        found = re.search(r"\d\.\d+t?$", executable) or re.search(r"\d\.\d+t?$", interpreter)
        # A virtual environment may hold a copy of the interpreter, without a version in its name.
        libraries = [] if found else files.entries(f"{root}{os.path.dirname(os.path.dirname(interpreter))}/lib")
        version = found[0] if found else text.last(re.findall(r"\bpython(\d\.\d+t?)", " ".join(sorted(libraries))))
        self._packages = Packages(interpreter, version, environ, root)
        self._packages.note_mapped(self._mapped)
        self._packages.note_imported(self._imported)
        self.setup = self.setup._replace(interpreter=masking.masked(interpreter), python_version=version)
        self._note_packages(self._packages)

    def _note_packages(self, packages: Packages) -> None:
        self.setup = self.setup._replace(packages=packages.versions, loaded_packages=tuple(sorted(packages.loaded)))

    def _note_libraries(self, paths: Iterable[str], root: str = "") -> None:
        new, libraries = sorted(set(paths) - self._mapped), {}
        self._mapped.update(new)
        for path in new:
            if name := _library_name(path):
                libraries[name] = LoadedLibrary(masking.masked(path), _size(root + path))
        if libraries:
            self.setup = self.setup._replace(libraries=dict(sorted((self.setup.libraries | libraries).items())))
        if new and self._packages:
            self._packages.note_mapped(new)
            self._note_packages(self._packages)


def _is_mpilaunch(argv: Sequence[str]) -> bool:
    """A rank may begin as mpilaunch, in our interpreter, and only then become the program."""
    return any(os.path.basename(word) in _OWN_NAMES for word in argv[:4])


def _library_name(path: str) -> str:
    """Return it without its version. A package's own copy is named with the package, as in torch/libgomp."""
    found, in_package = re.fullmatch(_LIBRARY, os.path.basename(path)), IN_PACKAGE.fullmatch(path)
    if not found or ".cpython-" in path:
        return ""
    return f"{in_package[2].partition('/')[0]}/{found[1]}" if in_package else found[1]


def _size(path: str) -> int:
    with suppress(OSError):
        return os.path.getsize(path) if files.is_file(path) else 0
    return 0


def _shaping(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment may be a rank's, with secrets that this process does not know of."""
    names = sorted(name for name in environ if known.shapes_launch(name) and not masking.is_secret(name))
    return {name: masking.masked(masking.masked_value(name, environ[name]), environ) for name in names}


def _modules(environ: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(masking.masked(name) for name in environ.get(known.MODULES_VARIABLE, "").split(":") if name)


def _settings(profile: Profile) -> dict[str, str]:
    shown = {}
    for key, setting in sorted(profile.settings.items()):
        is_default = setting.origin == DEFAULT_ORIGIN or (
            key in schema.DEFAULTS and setting.value == schema.DEFAULTS[key].value
        )
        if is_default or key.startswith(known.UNRECORDED_KEYS):
            continue
        section, _, name = key.rpartition(".")
        is_private = section.startswith("env.") and not known.shapes_launch(name)
        shown[key] = masking.HIDDEN if is_private else masking.masked_value(key, schema.show(key, setting.value))
    return shown
