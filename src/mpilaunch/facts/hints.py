"""Turning the text of a command line and its scripts into hints. scripts.py finds those scripts.

Comments and docstrings do not count. Other strings do, since a program starts `sbatch` or `ssh` through one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from mpilaunch.facts.command import is_python
from mpilaunch.integrations import frameworks, gpus, launchers, mpi, prefixes, schedulers
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model.enums import Hint, Position
from mpilaunch.model.program import UNKNOWN, Command, TextHints
from mpilaunch.model.request import Profile
from mpilaunch.plan import tuning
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
    Hint.MPI4PY: ("mpi4py",),
    Hint.GLOO: ("gloo",),
    Hint.SETS_INTERFACE: ("_SOCKET_IFNAME",),
    Hint.LIGHTNING: ("lightning",),
    Hint.SETS_TRANSPORTS: ("FI_PROVIDER", "PSM2_", "PSM3_", "UCX_"),
    Hint.SETS_MPI_VARIABLES: ("PMIX_MCA_", "HWLOC_", "UCX_", "FI_PROVIDER", "mpi4py.rc"),
    Hint.SETS_TOPOLOGY: tuple(tuning.TOPOLOGY_SOURCES),
    Hint.SETS_THREADS: (tuning.THREADS_ENDING, "set_num_threads", "threadpool_limits"),
    Hint.MAKES_SOCKETS: ("multiprocessing", "concurrent.futures", "torch", "joblib", "import ray", "AF_UNIX", "socket"),
    Hint.SETS_VISIBLE_GPUS: tuple(
        name for vendor in gpus.ALL for name in (vendor.visible_variable, *vendor.other_variables)
    ),
}
# These are about what the programs do. A launcher's own words have been parsed, and need no guessing.
_OF_PROGRAMS_ONLY = {Hint.OTHER_NODES, Hint.SUBMITS_JOBS, Hint.CONTAINER, Hint.SETS_MPI_VARIABLES}
# These can only make mpilaunch do less, or look at what runs, so they count even in a script that may never be run.
RESTRAINING = _OF_PROGRAMS_ONLY | {
    *(Hint.JOINS_RANKS, Hint.ACCELERATE, Hint.LIGHTNING),
    *(Hint.SETS_INTERFACE, Hint.SETS_TRANSPORTS, Hint.SETS_TOPOLOGY, Hint.SETS_THREADS, Hint.SETS_VISIBLE_GPUS),
    *(Hint.GPU_BY_LOCAL_RANK, Hint.FORBIDS_OVERSUBSCRIPTION, Hint.NAMES_RENDEZVOUS_PORT),
    *(Hint.READS_TMPDIR, Hint.NEEDS_TMPDIR, Hint.AVOIDS_TMP, Hint.NAMES_WHOLE_TMPDIR, Hint.MOVES_FILES),
    *(Hint.STARTS_RANKS, Hint.SHARES_ALLOCATION, Hint.MPI4PY, Hint.ONE_DEVICE),
    *(Hint.MAY_EMPTY_TMPDIR, Hint.LINKS_TO_TMPDIR, Hint.MAKES_SOCKETS),
}
_COMMAND_START = r"(?:^|[\n;&|(])[ \t]{0,40}"
_WAYS_TO_SHARE = (
    r"(?<![&>|])&[ \t]*(?:\n|\)|done\b)|\$!",  # a command in the background
    rf"{_COMMAND_START}wait(?:[ \t]*[\n;]| +[-$\"])",
    r"mpilaunch(?: +[-\\](?:[^\n;|&]|(?<=\\)\n)*?)? +--?np?(?:[ =]*\d|[ =]+(?:auto|[\"$]))",
    # A launcher in a variable, a site's own, or GNU Parallel.
    rf"{_COMMAND_START}\"?\$\{{?(?:\w{{0,40}}(?i:run|exec|launch|mpi)\w*\}}?\"? |\w+\}}?\"? +-np? )",
    rf"{_COMMAND_START}(?:ibrun|aprun|jsrun|mpprun|ccc_mprun|parallel) +[^\s=]",
)
# The words are looked for first, since most texts have none of them.
_PATTERNS = {
    Hint.SHARES_ALLOCATION: (("&", "$", "mpilaunch", "run ", "parallel "), "|".join(_WAYS_TO_SHARE)),
    Hint.ONE_DEVICE: (("devices",), r"""devices["']?\s*[=: ]\s*(?:1\b|\[\d+\])"""),
    Hint.NAMES_WHOLE_TMPDIR: (
        ("TMPDIR", "gettempdir"),
        r"""\$\{?TMPDIR\b(?!\}?"?/[^\s"';)])|["']TMPDIR["']|gettempdir""",
    ),
    Hint.READS_TMPDIR: (("TMPDIR",), r"""\$\{?TMPDIR\}?\\?"?/|ENV[{[]["']?TMPDIR"""),
    # As Perl, Ruby, Julia and R read it. Shells and Python are parsed.
    Hint.MAY_EMPTY_TMPDIR: (("TMPDIR",), r"""(?:ENV[{[]|Sys\.getenv\()["']?TMPDIR\b(?!["']?[]})]/\w)"""),
    Hint.MOVES_FILES: (
        ("cp", "mv", "rm", "tar", "rsync", "zip", "move", "rename"),
        r"""(?:^|[\s;&|("'])(?:s?cp|mv|rmdir|rm +-\w+ +\S*[^*\s]|tar|rsync|zip)[\s"';]"""
        r"|shutil\.(?:move|rmtree)|tarfile|\.rename\(",
    ),
}
# How a script in any language but Python shows that it can do without a variable.
_OWN_DEFAULTS = (
    r"""\$\{(?P<name>\w+):?[-=](?P<default>/tmp/?\})?""",
    r"""\$\{(?P<name>\w+):?\+""",
    r"""(?:\[|\btest|&&|\|\||-[ao]) +(?:! +)?(?:-[nz] +"?\$\{?|-v +)(?P<name>\w+)\b(?!\}?"?/)""",
    r"""\$\{?\?(?P<name>\w+)""",
    r"""(?:getenv\(|environ\.(?:get|setdefault)\(|ENV(?:\{|\[|, *|\.fetch\())\\?["']?(?P<name>\w+)\\?["']?"""
    r"""(?: *,|[]})]+ *(?:or|\|\||//))""",
)
MAKES = ("make", "gmake")
_SCRIPT_ENDINGS = (".sh", ".bash", ".csh", ".py", ".slurm", ".sbatch")
_FIRST_ARGUMENTS = 33

Words = Mapping[Hint, Sequence[str]]


def of_command(command: Command, position: Position, words: Words) -> TextHints:
    found = search(" ".join(command.argv), words)
    if position is Position.DAEMON or (command.launcher and not command.unknown):
        programs = [] if position is Position.DAEMON else [" ".join(program.argv) for program in command.programs]
        found = found._replace(hints=found.hints - _OF_PROGRAMS_ONLY).joined(search("\n".join(programs), words))
    return found.joined(own_defaults(" ".join(command.argv)))


def is_only_compiled(argv: Sequence[str], environ: Mapping[str, str]) -> bool:
    if not argv or files.head(files.which(argv[0], environ), 4) != b"\x7fELF":
        return False
    is_interpreted = any(is_shell(word) or is_python(word) or os.path.basename(word) in MAKES for word in argv)
    return not (is_interpreted or any(map(is_script, argv[1:_FIRST_ARGUMENTS])))


def is_script(path: str) -> bool:
    return path.endswith(_SCRIPT_ENDINGS) or bool(files.shebang(path))


def all_words(profile: Profile) -> dict[Hint, list[str]]:
    words = {hint: list(_WORDS.get(hint, ())) for hint in Hint}
    words[Hint.CONTAINER] += profile["commands.containers"]
    tables = [launcher.hint_words for launcher in launchers.ALL] + [library.hint_words for library in mpi.ALL]
    for added in tables + [framework.hint_words for framework in frameworks.ALL]:
        for hint, more in added.items():
            words[hint] += [word for word in more if word not in words[hint]]
    return words


def search(text: str, words: Words) -> TextHints:
    hints = {hint for hint, own in words.items() if any(word in text for word in own)}
    for hint, (signs, pattern) in _PATTERNS.items():
        if any(sign in text for sign in signs) and re.search(pattern, text + "\n"):
            hints.add(hint)
    patterns = [library.parameter_pattern for library in mpi.ALL if library.parameter_pattern]
    return TextHints(frozenset(hints), frozenset(name for pattern in patterns for name in re.findall(pattern, text)))


def own_defaults(text: str) -> TextHints:
    found = TextHints()
    for pattern in _OWN_DEFAULTS if "$" in text or "-v " in text or "env" in text.lower() else ():
        for hit in re.finditer(pattern, text):
            found = found.joined(of_default(hit["name"], (hit.groupdict().get("default") or UNKNOWN).rstrip("}")))
    return found


def of_default(name: str, default: str) -> TextHints:
    """Return the hints of a script that takes that value where the variable is not set."""
    found = TextHints(own_defaults=frozenset([name]))
    return found.adding(Hint.AVOIDS_TMP) if name == "TMPDIR" and default.rstrip("/") != "/tmp" else found
