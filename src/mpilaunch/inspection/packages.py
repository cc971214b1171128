"""Looking into the packages that are installed for a Python program. None of them is imported."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpilaunch.inspection import imports, library
from mpilaunch.inspection.imports import Entry, Use
from mpilaunch.model.enums import MpiUse
from mpilaunch.state.cache import Cache
from mpilaunch.system import commands, files

_LOCATE = os.path.join(files.INJECTED, "locate.py")
# These are large and common, and do not make a program parallel.
_SERIAL = """IPython PIL cv2 matplotlib networkx numba numpy pandas pip pkg_resources polars pyarrow pytest requests
    rich scipy seaborn setuptools skimage sklearn sympy tqdm yaml""".split()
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

    def linked(self, names: Sequence[str]) -> tuple[str, str, str]:
        """The first of these packages with an extension module that links libmpi, that module, and the library."""
        found = [(name, path) for name, root in self.locate(names).items() for path in _extensions(name, root)]
        for name, path in found[:_MAX_EXTENSIONS]:
            if libmpi := library.linked(path, self.environ, self.cache, self.timeout):
                return name, path, libmpi
        return "", "", ""


def use(entry: Entry, own_roots: Sequence[str], shallow: Use, interpreter: Interpreter) -> tuple[Use, list[str]]:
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
        found = imports.of(entry, imports.Roots(own_roots, installed), Cache(""))
    return found, list(installed)


def _extensions(name: str, root: str) -> Iterator[str]:
    """One from each of a package's directories: those that lie together are linked alike."""
    yield from (
        f"{root}/{each}" for each in files.entries(root) if each.startswith(f"{name}.") and each.endswith(".so")
    )
    waiting = [f"{root}/{name}"]
    for directory in waiting:
        entries = sorted(files.entries(directory))
        yield from [f"{directory}/{each}" for each in entries if each.endswith(".so")][:1]
        inner = [f"{directory}/{each}" for each in entries if "." not in each and each != "__pycache__"]
        waiting += inner[: _MAX_DIRECTORIES - len(waiting)]
