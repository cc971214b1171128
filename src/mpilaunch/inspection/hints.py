"""Turning the text of a command line and its scripts into hints. No other code searches that text.

Comments and docstrings do not count. Other strings do, since a program starts `sbatch` or `ssh` through one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mpilaunch.inspection.command import is_python
from mpilaunch.integrations import frameworks, gpus, launchers, mpi, prefixes, schedulers
from mpilaunch.model.command import Command
from mpilaunch.model.enums import Hint, Position
from mpilaunch.model.profile import Profile
from mpilaunch.model.source import MAX_BYTES
from mpilaunch.plan import hwloc, threads
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_WORDS: dict[Hint, tuple[str, ...]] = {
    Hint.OTHER_NODES: prefixes.REMOTE_SHELLS,
    Hint.SUBMITS_JOBS: tuple(word for scheduler in schedulers.ALL for word in scheduler.submit_hints),
    Hint.CONTAINER: prefixes.CONTAINERS,
    Hint.STARTS_LAUNCHER: tuple(
        name for name in launchers.COMMANDS if len(name) > 4 or name in launchers.PROCESS_NAMES
    ),
    Hint.SPAWNS: ("Spawn", "_spawn", "UNIVERSE_SIZE", "mpi4py.futures", "MPIPoolExecutor"),
    Hint.GPU_PER_RANK: ("nccl", "set_device", "lightning"),
    Hint.NEEDS_SHARED_MEMORY: ("DataLoader", "nccl", "lightning", "deepspeed"),
    Hint.GLOO: ("gloo",),
    Hint.SETS_INTERFACE: ("_SOCKET_IFNAME",),
    Hint.LIGHTNING: ("lightning",),
    Hint.SETS_TRANSPORTS: ("FI_PROVIDER", "PSM2_", "PSM3_", "UCX_"),
    Hint.SETS_MPI_VARIABLES: ("PMIX_MCA_", "HWLOC_", "UCX_", "FI_PROVIDER", "mpi4py.rc"),
    Hint.SETS_TOPOLOGY: tuple(hwloc.TOPOLOGY_SOURCES),
    Hint.SETS_THREADS: (threads.VARIABLE_ENDING, "set_num_threads", "threadpool_limits"),
    Hint.SETS_VISIBLE_GPUS: tuple(name for each in gpus.ALL for name in (each.visible_variable, *each.other_variables)),
}
# These are about what the programs do. A launcher's own words have been parsed, and need no guessing.
_OF_PROGRAMS_ONLY = {Hint.OTHER_NODES, Hint.SUBMITS_JOBS, Hint.CONTAINER, Hint.SETS_MPI_VARIABLES}
_SCRIPT_ENDINGS = (".sh", ".bash", ".csh", ".py", ".slurm", ".sbatch")
# In a shell script: a quoted string, which stays, or a comment.
_SHELL_COMMENT = re.compile(r"""('[^'\n]*'|"(?:\\.|[^"\\\n])*")|(?:^|(?<=\s))#.*""", re.MULTILINE)


class Found(NamedTuple):
    hints: frozenset[Hint] = frozenset()
    parameters: frozenset[str] = frozenset()

    def joined(self, other: Found) -> Found:
        return Found(self.hints | other.hints, self.parameters | other.parameters)


def gather(command: Command, position: Position, profile: Profile, environ: Mapping[str, str], cache: Cache) -> Found:
    words = _all_words(profile)
    found = _search(" ".join(command.argv), words)
    if position is Position.DAEMON or (command.launcher and not command.unknown):
        programs = [] if position is Position.DAEMON else [" ".join(each.argv) for each in command.programs]
        found = found._replace(hints=found.hints - _OF_PROGRAMS_ONLY).joined(_search("\n".join(programs), words))
    for program in command.programs:
        for path in _scripts(program.argv, environ):
            found = found.joined(_in_script(path, words, cache))
    return found


def of_modules(paths: Iterable[str], profile: Profile, cache: Cache) -> Found:
    """A module of the program's own can set a variable or submit a job, just as its main script can."""
    words, absolute = _all_words(profile), [os.path.abspath(path) for path in paths]

    def ask() -> tuple[list[list[str]], list[str]]:
        from mpilaunch.inspection import python_source  # a program that is in the cache does not pay for this import

        found = Found()
        for path in absolute:
            found = found.joined(_in_script(path, words, Cache("")))
        return [sorted(found.hints), sorted(found.parameters)], [*absolute, python_source.__file__]

    hints, parameters = cache.ask(["module hints", absolute, words], ask, timeout=1)
    return Found(frozenset(map(Hint, hints)), frozenset(parameters))


def _all_words(profile: Profile) -> dict[Hint, list[str]]:
    words = {hint: list(_WORDS.get(hint, ())) for hint in Hint}
    words[Hint.CONTAINER] += profile["commands.containers"]
    tables = [each.hint_words for each in launchers.ALL] + [each.hint_words for each in mpi.ALL]
    for added in tables + [each.hint_words for each in frameworks.ALL]:
        for hint, more in added.items():
            words[hint] += [word for word in more if word not in words[hint]]
    return words


def _search(text: str, words: Mapping[Hint, Iterable[str]]) -> Found:
    hints = frozenset(hint for hint, own in words.items() if any(word in text for word in own))
    patterns = [library.parameter_pattern for library in mpi.ALL if library.parameter_pattern]
    return Found(hints, frozenset(name for pattern in patterns for name in re.findall(pattern, text)))


def _scripts(argv: tuple[str, ...], environ: Mapping[str, str]) -> list[str]:
    """The program if it is a script, and the first script among its first arguments."""
    if not argv:
        return []
    path = files.which(argv[0], environ)
    own = [path] if files.shebang(path) else []
    return own + [word for word in argv[:4] if word != path and _is_script(word)][:1]


def _is_script(word: str) -> bool:
    return word.endswith(_SCRIPT_ENDINGS) or bool(files.shebang(word))


def _in_script(path: str, words: Mapping[Hint, list[str]], cache: Cache) -> Found:
    text = os.fsdecode(files.head(path, MAX_BYTES))
    if _search(text, words) == Found():
        return Found()
    if not (path.endswith(".py") or any(map(is_python, files.shebang(path)))):
        return _search(_SHELL_COMMENT.sub(lambda found: found[1] or "", text), words)

    def ask() -> tuple[list[list[str]], list[str]]:
        from mpilaunch.inspection import python_source  # a program that is in the cache does not pay for this import

        found = _search(python_source.without_remarks(text), words)
        return [sorted(found.hints), sorted(found.parameters)], [os.path.abspath(path), python_source.__file__]

    # Taking a large program apart would cost every launch, and every rank, more than all else.
    hints, parameters = cache.ask(["hints", os.path.abspath(path), words], ask, timeout=1)
    return Found(frozenset(map(Hint, hints)), frozenset(parameters))
