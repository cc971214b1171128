"""Looking into the packages that are installed for a Python program. Only well-known ones are imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpilaunch.facts import imports, library
from mpilaunch.facts.imports import EntryPoint, ImportUse
from mpilaunch.model.enums import MpiUse
from mpilaunch.state.cache import Cache
from mpilaunch.system import commands, files

_LOCATE = os.path.join(files.INJECTED, "locate.py")
# These are large and common, and do not make a program parallel.
_SERIAL = """IPython PIL cv2 matplotlib networkx numba numpy pandas pip pkg_resources polars pyarrow pytest requests
    rich scipy seaborn setuptools skimage sklearn sympy tqdm yaml""".split()
_STANDARD = getattr(sys, "stdlib_module_names", ())  # before Python 3.10, the job's interpreter is asked about them
# These may choose their extension module or its library as they are imported, and do nothing else before they load it.
_IMPORTED = {
    "mpi4py": "mpi4py.MPI",
    "petsc4py": "petsc4py.PETSc",
    "slepc4py": "slepc4py.SLEPc",
    "h5py": "h5py",
    "netCDF4": "netCDF4",
}
_ROUNDS = 3  # of packages that import further packages
_MAX_DIRECTORIES = 60  # of one package, in which extension modules are looked for
_MAX_EXTENSIONS = 24


class Interpreter(NamedTuple):
    words: Sequence[str]
    environ: Mapping[str, str]
    cache: Cache
    timeout: float

    def locate(self, names: Sequence[str]) -> dict[str, str]:
        """For each top-level module that is installed, the directory that holds it."""
        words = [*self.words, "-B", _LOCATE, *names]

        def ask() -> tuple[dict[str, str], Iterable[str] | None]:
            for report in library.reports(commands.output_of(words, self.environ, self.timeout) or ""):
                return report["roots"], [path for path in report["watch"] if path]
            return {}, None

        key = ["locate", library.lookup_key(self.words, self.environ, project=True), list(names)]
        return {name: root for name, root in self.cache.ask(key, ask, self.timeout).items() if root}

    def library_after(self, steps: Sequence[str]) -> str:
        """The path of the MPI library that the last of these steps gets. Empty if there is none."""
        words = [*self.words, "-B", library.PROBE, "look", *steps]
        found = library.loaded_by(words, self.environ, self.cache, self.timeout, project=True)
        return found.path if found else ""

    def steps(self, names: Sequence[str]) -> dict[str, str]:
        """For each of these packages that loads an MPI library, the probe's step that does the same."""
        wanted = [name for name in names if name not in _SERIAL and name not in _STANDARD]
        roots = self.locate(wanted) if wanted else {}

        def ask() -> tuple[dict[str, str], Iterable[str] | None]:
            found: dict[str, str] = {}
            known_first = sorted(roots, key=lambda name: name not in _IMPORTED)
            extensions = [(name, path) for name in known_first for path in _extensions(name, roots[name])]
            for name, path in extensions[:_MAX_EXTENSIONS]:
                if name not in found and library.may_link(path, self.environ, self.timeout):
                    step = f"{_IMPORTED.get(name, '')}={path}"
                    found |= {name: step} if self.library_after([step]) else {}
            watched = {"watch": [*roots.values(), *(path for _, path in extensions[:_MAX_EXTENSIONS])]}
            return found, library.dependencies(watched, self.environ, project=False)

        key = ["steps", library.lookup_key(self.words, self.environ), roots]
        return dict(self.cache.ask(key, ask, self.timeout)) if roots else {}

    def steps_up_to(self, use: ImportUse) -> tuple[tuple[str, ...], bool]:
        """The steps for a program that imports MPI, and whether its library depends on an import that may not run."""
        has_own = use.through in imports.WITH_OWN_LIBRARY
        found = self.steps([*use.earlier, *([use.through] if has_own else [])])
        last = found.get(use.through, f"{_IMPORTED[use.through]}=") if has_own else f"{_IMPORTED['mpi4py']}="
        possible = [name for name in use.earlier if name in found]
        likely = [name for name in possible if use.earlier[name]]
        # Importing an unknown package need not load the extension module that was found in it.
        sure = [name for name in likely if name in _IMPORTED]
        chosen, *rivals = dict.fromkeys((*(found[name] for name in names), last) for names in (likely, possible, sure))
        is_open = any(self.library_after(steps) != self.library_after(chosen) for steps in rivals)
        return chosen if likely or has_own else (), is_open


def use(
    entry: EntryPoint, own_roots: Sequence[str], shallow: ImportUse, interpreter: Interpreter
) -> tuple[ImportUse, list[str]]:
    """Follow the program's imports into installed packages. Also return the names of those."""
    found = shallow
    installed: dict[str, str] = {}
    asked: list[str] = []
    for _ in range(_ROUNDS):
        names = [name for name in found.foreign if name not in asked and name not in _SERIAL]
        if not names or found.level is MpiUse.CERTAIN or found.framework:
            break
        asked += names
        installed |= interpreter.locate(names)
        # So many files would crowd out all else in the cache.
        found = imports.of(entry, imports.ModuleRoots(own_roots, installed), Cache(""))
    return found, list(installed)


def _extensions(name: str, root: str) -> Iterator[str]:
    """One from each of a package's directories: those that lie together are linked alike."""
    yield from (
        f"{root}/{entry}" for entry in files.entries(root) if entry.startswith(f"{name}.") and entry.endswith(".so")
    )
    waiting = [f"{root}/{name}"]
    for directory in waiting:
        entries = sorted(files.entries(directory))
        yield from [f"{directory}/{entry}" for entry in entries if entry.endswith(".so")][:1]
        inner = [f"{directory}/{entry}" for entry in entries if "." not in entry and entry != "__pycache__"]
        waiting += inner[: _MAX_DIRECTORIES - len(waiting)]
