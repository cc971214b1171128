"""The code that a further rank runs. The first rank lends it, so that the others need not read it from the install.

An install is often on a shared file system, where each import would cost every rank several calls to the server.
Whatever is not lent is imported as usual.
"""

from __future__ import annotations

import marshal
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import CodeType

TYPE_CHECKING = False
if TYPE_CHECKING:
    # By name: a module's file, a package's directories, and its marshalled code unless it is written in C.
    Modules = dict[str, tuple[str, list[str] | None, bytes | None]]

_names: list[str] = []


def load_for_lending(module: str) -> None:
    """Import it, and note the modules that it brings."""
    before = set(sys.modules)
    __import__(module)
    _names.extend(sys.modules.keys() - before)


def collect() -> bytes:
    found: Modules = {}
    for name in _names:
        spec = getattr(sys.modules[name], "__spec__", None)
        if not spec or spec.name != name:  # it is another name for a module
            continue
        if isinstance(spec.loader, (SourceFileLoader, ExtensionFileLoader)):
            code = spec.loader.get_code(name)
            found[name] = (spec.loader.path, spec.submodule_search_locations, marshal.dumps(code) if code else None)
    return marshal.dumps(found)


def borrow(collected: bytes) -> None:
    if collected:
        sys.meta_path.insert(0, _Finder(marshal.loads(collected)))


class _Finder:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file, directories, code = self._modules.pop(name)
        loader = _Loader(name, file, marshal.loads(code)) if code else ExtensionFileLoader(name, file)
        spec = ModuleSpec(name, loader, origin=file)
        spec.has_location = True
        spec.submodule_search_locations = directories
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, code: CodeType) -> None:
        super().__init__(name, file)
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        return self._code
