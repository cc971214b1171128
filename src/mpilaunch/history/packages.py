"""The versions of an interpreter's packages, from the names of their metadata. No Python is started, nothing imported.

From outside, a package shows as loaded only if it has compiled code. So all that the interpreter finds are recorded,
and those are marked of which the job has a file mapped, or which the program's own files import.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mpilaunch.system import files

_METADATA = re.compile(r"([^-]+)-(\d[^-]*?)(?:-py\d.*)?\.(?:dist|egg)-info")
IN_PACKAGE = re.compile(r"(.*/(?:site|dist)-packages)/(.+)")
_TEXT_BYTES = 2**12
# Looking for another name's package reads a file of each. Python 3.9 does not have this list.
_STANDARD_MODULES: frozenset[str] = getattr(sys, "stdlib_module_names", frozenset())


class _Installed(NamedTuple):
    version: str
    metadata: str


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Packages:
    def __init__(self, interpreter: str, version: str, environ: Mapping[str, str], root: str = "") -> None:
        """The root is what must come before a path in a container."""
        self._root, self._listed = root, set[str]()
        self._installed: dict[str, _Installed] = {}
        self._owners: dict[str, str] | None = None
        self._places: set[tuple[str, ...]] = set()
        self.loaded: set[str] = set()
        for directory in reversed(self._search_path(interpreter, version, environ)):
            self._list(directory)

    @property
    def versions(self) -> dict[str, str]:
        return {name: self._installed[name].version for name in sorted(self._installed)}

    def _search_path(self, interpreter: str, version: str, environ: Mapping[str, str]) -> list[str]:
        """As `site` makes it, with Debian's and Red Hat's additions."""
        prefix = os.path.dirname(os.path.dirname(interpreter))
        lines = self._text(f"{prefix}/pyvenv.cfg").splitlines()
        venv = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}

        def sites(base: str) -> list[str]:
            own = [f"{base}/{lib}/python{version}/site-packages" for lib in ("local/lib", "lib64", "lib")]
            return [*own, f"{base}/local/lib/python{version}/dist-packages", f"{base}/lib/python3/dist-packages"]

        found = [entry for entry in environ.get("PYTHONPATH", "").split(":") if entry.startswith("/")]
        found += sites(prefix) if venv else []
        if not venv or venv.get("include-system-site-packages") == "true":
            user = environ.get("PYTHONUSERBASE") or f"{environ.get('HOME', '')}/.local"
            found += [] if environ.get("PYTHONNOUSERSITE") else [f"{user}/lib/python{version}/site-packages"]
            found += sites(os.path.dirname(venv.get("home", "")) if venv else prefix)
        return found

    def _text(self, path: str) -> str:
        return os.fsdecode(files.head(self._root + path, _TEXT_BYTES))

    def _list(self, directory: str) -> None:
        """Its packages hide those that were listed before."""
        self._listed.add(directory)
        for entry in sorted(files.entries(self._root + directory)):
            if entry.endswith("-info") and (found := _METADATA.fullmatch(entry)):
                self._installed[normalized(found[1])] = _Installed(found[2], f"{directory}/{entry}")
                self._owners = None

    def note_mapped(self, paths: Iterable[str]) -> None:
        for found in filter(None, map(IN_PACKAGE.fullmatch, paths)):
            if found[1] not in self._listed:  # a .pth file or the program has added it
                self._list(found[1])
            self._note_place(part.partition(".")[0] for part in found[2].split("/")[:2])

    def note_imported(self, modules: Iterable[str]) -> None:
        for parts in (module.split(".") for module in modules):
            if parts[0] not in _STANDARD_MODULES:
                self._note_place(parts)

    def _note_place(self, parts: Iterable[str]) -> None:
        place = tuple(map(normalized, parts))
        if place not in self._places:
            self._places.add(place)
            self.loaded.update(self._owner(place))

    def _owner(self, place: tuple[str, ...]) -> list[str]:
        """Return the packages that have installed a file below those one or two directories."""
        if place[0] in self._installed:
            return [place[0]]
        # In a namespace, nvidia/nccl belongs to nvidia-nccl-cu12.
        if inner := [name for name in self._installed if f"{name}-".startswith("-".join(place) + "-")]:
            return inner
        if self._owners is None:
            self._owners = {
                normalized(module): name
                for name, installed in self._installed.items()
                for module in self._top_modules(installed.metadata)
            }
        return [self._owners[place[0]]] if place[0] in self._owners else []

    def _top_modules(self, metadata: str) -> list[str]:
        """Only setuptools lists them. Other builders list each file, which takes longer to read."""
        listed = self._text(f"{metadata}/top_level.txt").split()
        return listed or re.findall(r"^(\w+)(?:/|\.py,)", self._text(f"{metadata}/RECORD"), re.MULTILINE)
