"""Which MPI library a program will load: asked of its own interpreter, or of the loader."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpilaunch.integrations import mpi
from mpilaunch.integrations.mpi.base import MpiLibrary
from mpilaunch.model.program import Command, InspectedProgram, Library
from mpilaunch.state.cache import Cache
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import commands, files

PROBE = os.path.join(files.INJECTED, "probe.py")
_TAG = "mpilaunch-probe "
_LOOKUP_VARIABLES = (
    "PATH",
    "LD_",
    "PYTHON",
    "MPI4PY_",
    "PETSC_",
    "SLEPC_",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "UV_",
    "PIXI_",
    "HOME",
)
_LOOKUP_FILES = ("/etc/ld.so.cache", "/etc/alternatives")
_PROJECT_FILES = ("pyproject.toml", "uv.lock", "pixi.toml", "pixi.lock", "poetry.lock", ".python-version")
_PREFIX_DEPTH = 4  # how far below its install's prefix a library may be


def reports(output: str) -> list[dict[str, Any]]:
    """The probe's lines, which a launcher may have prefixed."""
    found = []
    for line in output.splitlines():
        try:
            found.append(json.loads(line.partition(_TAG)[2]))
        except ValueError:
            continue
    return found


def remarks(output: str) -> list[str]:
    """What MPI itself said, without the probe's lines and the rows of dashes around its messages."""
    lines = output.replace("\0", "").splitlines()
    return [line.strip() for line in lines if _TAG not in line and line.strip("-=* ")]


def selectors(command: Command, inspected: InspectedProgram) -> tuple[str, ...]:
    """The words of all prefixes that choose the program's environment."""
    return (command.head.selectors if command.launcher else ()) + inspected.program.selectors


def lookup_key(words: Sequence[str], environ: Mapping[str, str], *, project: bool = False) -> list[object]:
    """All that decides which files these words lead to. In a project, the working directory does too."""
    relevant = sorted(pair for pair in environ.items() if pair[0].startswith(_LOOKUP_VARIABLES))
    programs = [os.path.abspath(path) for path in programs_among(words, environ)]
    return [list(words), programs, relevant, os.getcwd() if project else ""]


def programs_among(words: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """The launcher, the interpreter and the prefixes. What follows the probe is not run."""
    before = words[: words.index(PROBE)] if PROBE in words else words
    return [path for word in before if not word.startswith("-") and (path := files.which(word, environ))]


def dependencies(report: Mapping[str, Any], environ: Mapping[str, str], *, project: bool) -> list[str]:
    """The files whose change could make the program load another library."""
    loaded = report.get("loaded", [])
    searched = f"{environ.get('LD_LIBRARY_PATH', '')}:{environ.get('MPI4PY_LIBMPI', '')}".split(":")
    found = [*loaded, *map(os.path.dirname, loaded), *report["watch"], *searched, *_LOOKUP_FILES, PROBE]
    if project:
        found += map(os.path.abspath, _PROJECT_FILES)
    return [path for path in found if path]


def linked(binary: str, environ: Mapping[str, str], cache: Cache, timeout: float) -> str:
    """The libmpi that the loader would give a compiled program. ldd runs the loader, not the program."""

    def ask() -> tuple[str, Iterable[str] | None]:
        listing = _listing(binary, environ, timeout)
        found = _main_library(re.findall(r"=> (/.*) \(0x", listing or ""))
        watched = {"loaded": [found] if found else [], "watch": [os.path.abspath(binary)]}
        return found, None if listing is None else dependencies(watched, environ, project=False)

    return str(cache.ask(["linked", lookup_key([binary], environ)], ask, timeout))


def may_link(extension: str, environ: Mapping[str, str], timeout: float) -> bool:
    """A hint only: ldd knows nothing of the interpreter, which may find what is missing here, or find it elsewhere."""
    return bool(re.search(r"libmpi|=> not found", _listing(extension, environ, timeout) or ""))


def _listing(path: str, environ: Mapping[str, str], timeout: float) -> str | None:
    ldd = files.which("ldd", {"PATH": "/usr/bin:/bin"})
    return commands.output_of([ldd, os.path.abspath(path)], environ, timeout)


def probe_words(inspected: InspectedProgram, action: str) -> list[str]:
    if inspected.python:
        return [*inspected.program.selectors, *inspected.python, "-B", PROBE, action, *inspected.steps]
    return [sys.executable, "-IBS", PROBE, action, "--linked", inspected.libmpi, os.path.abspath(inspected.binary)]


def of(
    command: Command, inspected: InspectedProgram, environ: Mapping[str, str], cache: Cache, timeout: float
) -> Library | None:
    """Loads the library, but never calls MPI_Init."""
    words = [*(command.head.selectors if command.launcher else ()), *probe_words(inspected, "look")]
    return loaded_by(words, environ, cache, timeout, project=bool(selectors(command, inspected)))


def loaded_by(
    words: Sequence[str], environ: Mapping[str, str], cache: Cache, timeout: float, *, project: bool
) -> Library | None:
    """The library that a run of the probe reports."""

    def ask() -> tuple[list[object], Iterable[str] | None]:
        found = reports(commands.output_of(words, environ, timeout) or "")
        if not found:
            return [], None
        return list(from_report(found[0]) or ()), dependencies(found[0], environ, project=project)

    fields = cache.ask(["library", Library._fields, lookup_key(words, environ, project=project)], ask, timeout)
    return Library(*fields) if fields else None


def obstacle(command: Command, inspected: InspectedProgram, environ: Mapping[str, str], timeout: float) -> str:
    """Why the library cannot be loaded; nothing if it can."""
    words = [*(command.head.selectors if command.launcher else ()), *probe_words(inspected, "look")]
    found = reports(commands.output_of(words, environ, timeout) or "")
    return next((probe["error"] for probe in found if probe["stage"] == "absent"), "")


def from_report(report: Mapping[str, Any]) -> Library | None:
    if report["stage"] != "loaded":
        return None
    version, loaded = report["version"], report["loaded"]
    vendor, major = mpi.identify(version)
    path, machine = _main_library(loaded), LocalMachine({})
    hwloc = next((mapped for mapped in loaded if os.path.basename(mapped).startswith("libhwloc")), "")
    library = Library(vendor.name, major, path, False, _own_launcher(vendor, path), hwloc)
    library = library._replace(lacks_munge=_lacks_munge(loaded))
    plain = bool(vendor.name) and vendor.is_plain(library, version, loaded, machine)
    return library._replace(plain=plain, parameters=vendor.own_parameter_file(library, machine))


def _lacks_munge(loaded: Sequence[str]) -> bool:
    """PMIx has it built in, and then links it, or has it as a component beside itself."""
    pmix = next((path for path in loaded if os.path.basename(path).startswith("libpmix")), "")
    names = [*map(os.path.basename, loaded), *files.entries(f"{os.path.dirname(pmix)}/pmix")]
    return bool(pmix) and not any("munge" in name for name in names)


def _main_library(paths: Iterable[str]) -> str:
    return next((path for path in paths if re.match(mpi.LIBRARY_NAME, os.path.basename(path))), "")


def _own_launcher(vendor: MpiLibrary, path: str) -> str:
    prefix = path
    for _ in range(_PREFIX_DEPTH):
        prefix = os.path.dirname(prefix)
        for name in vendor.launcher_names:
            if files.is_file(f"{prefix}/bin/{name}"):
                return f"{prefix}/bin/{name}"
    return ""
