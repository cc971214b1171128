"""What a job takes from this node, and so needs on the others; and reading what injected/node.sh says of them."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping

from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model.facts import Facts
from mpilaunch.model.trial import Needs, NodeReport, Provided
from mpilaunch.model.watch import Failure
from mpilaunch.system import files, linux

SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
# The variables of communication libraries, and how the last words of a job that has failed in one mention it.
_TUNING = {
    "NCCL_": r"nccl",
    "GLOO_": r"gloo",
    "CUDA_VISIBLE": r"cuda|nccl",
    "MASTER_": r"c10d|rendezvous|store",
    "UCX_": r"ucx|\bmpi(?!launch)",
    "FI_": r"\bofi|fabric|\bmpi(?!launch)",
    "PSM": r"psm|\bmpi(?!launch)",
}
_OF_MPI = ("UCX_", "FI_", "PSM")
_ONLY_LOGS = re.compile(r"DEBUG|_LOG_|_TRACE|VERBOSE")
# Any login has its own, or does without.
_OF_THE_SESSION = re.compile(
    r"(?:MPILAUNCH|SSH|XDG|LC|LS|BASH|DBUS|TMUX|OMPI|PRTE|PMIX?)(?:_.*)?"
    r"|HOME|USER|LOGNAME|PWD|OLDPWD|SHLVL|SHELL|TERM|LANG|DISPLAY|HOSTNAME|TMPDIR|EDITOR|PAGER|MAIL|COLUMNS|LINES"
)
_SOURCE_BYTES = 2**20
_MOST = 32  # of each kind
_REPORT = re.compile(r"mpilaunch-node (\S+) (\w+) (.*)")


def gather(facts: Facts, environ: Mapping[str, str], last_words: str, first: Failure | None, began: float) -> Needs:
    """`began` is when the job did, or infinity before it has run."""
    command = facts.command
    exception = first.cause if first and first.status is not None else ""  # a rank that has left early has neither
    programs = {program.argv[0]: files.which(program.argv[0], environ) for program in command.programs if program.argv}
    words = [word.rpartition("=")[2] for program in command.programs for word in program.argv[1:]]
    mentioned = re.findall(r"No such file or directory: '([^'\n]+)'|(/[^\s:'\"]+)'?: No such file", last_words)
    paths = [os.path.abspath(path) for path in (*words, *map("".join, mentioned)) if path and files.exists(path)]
    scripts = [path for path in paths if path.endswith((".py", ".sh"))]
    # An exception names a file that it misses. A Python rank whose end nobody saw may have raised one too.
    may_have_raised = not first and began < math.inf and any(program.python for program in facts.programs)
    suspects = [] if exception else scripts if may_have_raised else paths
    inputs = [path for path in paths if path in suspects or os.path.basename(path) in last_words]
    inputs = [path for path in inputs if not _is_written_since(path, began)]  # the job's own are no inputs
    # A variable counts if the program could read it: its name is in the command, the script or the last words.
    interpreters = {program.python[0] for program in facts.programs if program.python}
    own = [
        path for name, path in programs.items() if name not in interpreters and not path.startswith(("/usr/", "/bin/"))
    ]
    modules = [path for program in facts.programs for path in program.modules]
    sources = [os.fsdecode(files.head(path, _SOURCE_BYTES)) for path in (*own, *scripts, *modules)[:_MOST]]
    typed = [word for program in command.programs for word in program.argv]
    named = set(re.findall(r"\w{3,}", " ".join([*sources, *typed, last_words]), re.ASCII))
    users = [name for name in environ if _is_the_users(name) and name not in SEARCH_PATHS]
    return Needs(
        directory=os.getcwd(),
        programs={name: path for name, path in programs.items() if path},
        files=list(dict.fromkeys(inputs))[:_MOST],
        variables=[name for name in users if name in named][:_MOST],
        tuning=[name for name in users if _may_have_mattered(name, facts, last_words, exception)][:_MOST],
        provided=list(_mentioned_imports(last_words, environ)),
    )


def _is_written_since(path: str, moment: float) -> bool:
    """A directory changes whenever something is put in it, so only its birth tells."""
    try:
        changed = os.stat(path).st_mtime if os.path.isfile(path) else linux.birth_time(path)
    except OSError:
        return False
    return bool(changed and moment <= changed <= time.time())


def _may_have_mattered(name: str, facts: Facts, last_words: str, exception: str) -> bool:
    """Whether it is a variable of the library in which the job has failed. A compiled rank may fail without a word."""
    mention = next((pattern for prefix, pattern in _TUNING.items() if name.startswith(prefix)), None)
    if not mention or _ONLY_LOGS.search(name):
        return False
    if exception:
        # PyTorch's exceptions from these libraries say so in their first line.
        return bool(re.search(mention, exception, re.IGNORECASE))
    return bool(re.search(mention, last_words, re.IGNORECASE)) or (facts.uses_mpi and name.startswith(_OF_MPI))


def _is_the_users(name: str) -> bool:
    is_a_launchers = schedulers.is_own_variable(name) or launchers.is_identity(name)
    return name.isidentifier() and not (_OF_THE_SESSION.fullmatch(name) or is_a_launchers)


def _mentioned_imports(last_words: str, environ: Mapping[str, str]) -> Iterator[Provided]:
    libraries = re.findall(r"([\w.+-]+\.so[.\d]*): cannot open shared object", last_words)
    yield from libraries_on_path(dict.fromkeys(libraries), environ)
    for module in dict.fromkeys(re.findall(r"No module named '?(\w+)", last_words)):
        yield from _on_path(module, (module, f"{module}.py"), "PYTHONPATH", environ)


def libraries_on_path(names: Iterable[str], environ: Mapping[str, str]) -> list[Provided]:
    return [provided for name in names for provided in _on_path(name, (name,), "LD_LIBRARY_PATH", environ)]


def _on_path(name: str, spellings: tuple[str, ...], variable: str, environ: Mapping[str, str]) -> list[Provided]:
    directories = filter(None, environ.get(variable, "").split(":"))
    holding = [path for path in directories if any(files.exists(f"{path}/{spelling}") for spelling in spellings)]
    return [Provided(name, variable, path) for path in holding[:1]]


def probe_words(needs: Needs) -> list[str]:
    script = os.fsdecode(linux.read(os.path.join(files.INJECTED, "node.sh")))
    asked = {
        "d": [needs.directory],
        "p": list(needs.programs),
        "f": [*needs.files, *(provided.directory for provided in needs.provided)],
        "v": [*needs.variables, *needs.tuning],
        "s": list(SEARCH_PATHS),
    }
    return ["/bin/sh", "-c", script, "sh", *(kind + name for kind, names in asked.items() for name in names)]


def reports(output: str) -> list[NodeReport]:
    """Those of the nodes that came to the end."""
    said: dict[str, dict[str, list[str]]] = {}
    for host, kind, text in dict.fromkeys(_REPORT.findall(output)):
        said.setdefault(host, {}).setdefault(kind, []).append(text)
    return [_report(host, kinds) for host, kinds in sorted(said.items()) if "done" in kinds]


def _report(host: str, kinds: Mapping[str, list[str]]) -> NodeReport:
    search_paths: dict[str, list[str]] = {name: [] for name in SEARCH_PATHS}
    for name, _, entry in (text.partition("=") for text in kinds.get("entry", ())):
        search_paths.setdefault(name, []).append(entry)
    programs = {name: path for name, _, path in (text.partition("=") for text in kinds.get("program", ()))}
    libraries, paths, variables = (kinds.get(kind, []) for kind in ("library", "file", "variable"))
    return NodeReport(host, programs, libraries, paths, variables, search_paths)
