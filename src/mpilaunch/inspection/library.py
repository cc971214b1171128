"""Which MPI library a program will load: asked of its own interpreter, or of the loader."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mpilaunch.inspection import mca
from mpilaunch.inspection.targets import Target
from mpilaunch.state.cache import Cache
from mpilaunch.system import files, linux

PROBE = os.path.join(files.INJECTED, "probe.py")
_TAG = "mpilaunch-probe "
_LIBRARY = r"libmpi(?:ch|_abi|_cray|_gnu\w*|_intel\w*|_ibm)?(?:-[0-9a-f]+)?\.so"
_LOOKUP_VARIABLES = ("PATH", "LD_", "PYTHON", "MPI4PY_", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_", "PIXI_", "HOME")
_LOOKUP_FILES = ("/etc/ld.so.cache", "/etc/alternatives")
_PROJECT_FILES = ("pyproject.toml", "uv.lock", "pixi.toml", "pixi.lock", "poetry.lock", ".python-version")
_COMPANIONS = {"orte": "orted", "prte": "prted", "hydra": "hydra_pmi_proxy"}
_VENDORS = (
    ("Open MPI", r"Open MPI v(\d+)"),
    ("Intel MPI", r"Intel\(R\) MPI Library (\d+)"),
    ("MPICH", r"MPICH Version:\s+(\d+)"),
)


class Library(NamedTuple):
    vendor: str  # empty if it is none of _VENDORS
    major: int
    path: str
    plain: bool  # built with nothing beyond its usual way of reaching a launcher
    launcher: str  # the mpirun that came with it, if one was found
    hwloc: str = ""  # the libhwloc that it loads
    parameters: str = ""  # Open MPI's own parameter file, if it was found

    @property
    def label(self) -> str:
        return f"{self.vendor} {self.major} ({self.path})" if self.vendor else self.path


def output_of(argv: Sequence[str], environ: Mapping[str, str], seconds: float) -> str | None:
    """What a short-lived helper prints, or None if it could not finish. It never sees the job's stdin."""
    import subprocess

    parent = os.getpid()
    try:
        done = subprocess.run(
            argv,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
            preexec_fn=lambda: linux.die_with(parent),
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)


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
    """What MPI itself said, without the probe's lines and the rules around its messages."""
    return [line.strip() for line in output.splitlines() if _TAG not in line and line.strip("-=* ")]


def lookup_key(words: Sequence[str], environ: Mapping[str, str]) -> list[object]:
    """All that decides which files these words lead to."""
    relevant = sorted(pair for pair in environ.items() if pair[0].startswith(_LOOKUP_VARIABLES))
    return [list(words), [os.path.abspath(files.which(word, environ) or "/") for word in words], relevant]


def dependencies(report: Mapping[str, Any], environ: Mapping[str, str], *, project: bool) -> list[str]:
    """The files whose change could make the program load another library."""
    loaded = report.get("loaded", [])
    searched = f"{environ.get('LD_LIBRARY_PATH', '')}:{environ.get('MPI4PY_LIBMPI', '')}".split(":")
    found = [*loaded, *map(os.path.dirname, loaded), *report["watch"], *searched, *_LOOKUP_FILES, PROBE]
    return [path for path in found + list(map(os.path.abspath, _PROJECT_FILES if project else ())) if path]


def linked(binary: str, environ: Mapping[str, str], cache: Cache, seconds: float) -> str:
    """The libmpi that the loader would give a compiled program. ldd runs the loader, not the program."""

    def ask() -> tuple[str, Iterable[str] | None]:
        listing = output_of([files.which("ldd", {"PATH": "/usr/bin:/bin"}), os.path.abspath(binary)], environ, seconds)
        paths = re.findall(r"=> (/.*) \(0x", listing or "")
        found = next((path for path in paths if re.match(_LIBRARY, os.path.basename(path))), "")
        watched = {"loaded": [found] if found else [], "watch": [os.path.abspath(binary)]}
        return found, None if listing is None else dependencies(watched, environ, project=False)

    return str(cache.ask(["linked", lookup_key([binary], environ)], ask, seconds))


def probe_words(target: Target, libmpi: str, action: str) -> list[str]:
    if target.python:
        return [*target.program.selectors, *target.python, "-B", PROBE, action]
    return [sys.executable, "-IBS", PROBE, action, libmpi, os.path.abspath(target.binary)]


def identify(
    words: Sequence[str], environ: Mapping[str, str], cache: Cache, seconds: float, *, project: bool
) -> Library | None:
    """Loads the library, but never calls MPI_Init."""

    def ask() -> tuple[list[object], Iterable[str] | None]:
        found = reports(output_of(words, environ, seconds) or "")
        if not found:
            return [], None
        library = from_report(found[0])
        return list(library or ()), dependencies(found[0], environ, project=project)

    fields = cache.ask(["library", lookup_key(words, environ), os.getcwd() if project else ""], ask, seconds)
    return Library(*fields) if fields else None


def from_report(report: Mapping[str, Any]) -> Library | None:
    if report["stage"] != "loaded":
        return None
    version, loaded = report["version"], report["loaded"]
    path = next((each for each in loaded if re.match(_LIBRARY, os.path.basename(each))), "")
    vendor, major = next(((v, int(hit[1])) for v, sign in _VENDORS if (hit := re.match(sign, version))), ("", 0))
    hwloc = next((each for each in loaded if os.path.basename(each).startswith("libhwloc")), "")
    plain = _is_plain(vendor, major, path, version, loaded)
    launcher = _own_launcher(vendor, path)
    etc = mca.install_directory(os.path.dirname(os.path.dirname(launcher))) if launcher else ""
    return Library(vendor, major, path, plain, launcher, hwloc, etc and f"{etc}/{mca.FILE}")


def _is_plain(vendor: str, major: int, path: str, version: str, loaded: list[str]) -> bool:
    if vendor == "MPICH":
        return not re.search(r"--with-pmi|--with-pm=(?:no|slurm)", version) and not any("/libpmi" in p for p in loaded)
    if vendor != "Open MPI" or major >= 5:
        return bool(vendor)
    import glob

    directory = glob.escape(os.path.dirname(path))
    places = (f"{directory}/openmpi", f"{directory}/openmpi3", f"{directory}/openmpi/lib/openmpi3")
    components = [name for place in places for name in glob.glob(f"{place}/mca_pmix_*.so")]
    return bool(components) and not any(name.endswith(("_s1.so", "_s2.so", "_cray.so")) for name in components)


def launcher_kind(path: str) -> str:
    """Whose mpirun this is, from its real name or the daemon beside it."""
    directory, name = os.path.split(os.path.realpath(path))
    named = [kind for kind in _COMPANIONS if kind in name]
    beside = [kind for kind, companion in _COMPANIONS.items() if os.path.exists(f"{directory}/{companion}")]
    return named[0] if named else beside[0] if len(beside) == 1 else ""


def _own_launcher(vendor: str, path: str) -> str:
    # Debian gives each MPI's launcher a suffix, and Intel's mpirun takes mpiexec.hydra from PATH.
    names = ("mpirun.openmpi", "mpirun") if vendor == "Open MPI" else ("mpirun.mpich", "mpiexec")
    prefix = path
    for _ in range(4):
        prefix = os.path.dirname(prefix)
        for name in names:
            if os.path.isfile(f"{prefix}/bin/{name}"):
                return f"{prefix}/bin/{name}"
    return ""
