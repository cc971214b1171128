"""Where profiles are kept, and reading one."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from mpilaunch.errors import Error
from mpilaunch.model.request import Setting
from mpilaunch.profile import invisible, schema, values
from mpilaunch.state.cache import Cache
from mpilaunch.system import files, mounts

ENDINGS = (".yaml", ".yml")
SITE = "/etc/mpilaunch/site.yaml"
SITE_PROFILES = "/etc/mpilaunch/profiles"
MAX_BYTES = 10**6
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SHIPPED = f"{_PACKAGE}/configs"
BUILT_INS = _SHIPPED if os.path.isdir(_SHIPPED) else os.path.normpath(f"{_PACKAGE}/../../configs")  # a checkout


def directories(environ: Mapping[str, str]) -> list[str]:
    """Relative entries are dropped: a profile must never come from the working directory by accident."""
    config = environ.get("XDG_CONFIG_HOME") or os.path.join(environ.get("HOME", ""), ".config")
    listed = [
        *environ.get("MPILAUNCH_PROFILE_PATH", "").split(":"),
        f"{config}/mpilaunch/profiles",
        f"{sys.prefix}/etc/mpilaunch/profiles",
        SITE_PROFILES,
        BUILT_INS,
    ]
    return [directory for directory in dict.fromkeys(listed) if os.path.isabs(directory)]


def available(environ: Mapping[str, str]) -> dict[str, list[str]]:
    """Each name with its files, in the order of lookup; a name's first file shadows its others."""
    found: dict[str, list[str]] = {}
    for directory in directories(environ):
        for entry in sorted(files.entries(directory)):
            name, ending = os.path.splitext(entry)
            if ending in ENDINGS and files.is_file(path := os.path.join(directory, entry)):
                found.setdefault(name, []).append(path)
    return found


def closed_site_directory() -> list[str]:
    """Return the fault if we may not look into the site's directories, whose files would then pass for missing."""
    for directory, needed in ((os.path.dirname(SITE), os.X_OK), (SITE_PROFILES, os.R_OK | os.X_OK)):
        if files.exists(directory) and not os.access(directory, needed, effective_ids=True):
            return [f"cannot read the directory {directory}: Permission denied; check its mode"]
    return []


def is_built_in(path: str) -> bool:
    return os.path.dirname(path) == BUILT_INS


def is_path(name: str) -> bool:
    return "/" in name or name.endswith(ENDINGS)


class ProfileReader(NamedTuple):
    trusted: bool = False  # accept only files that nobody but root can change
    cache: Cache = Cache("")  # importing PyYAML takes longer than starting Python

    def read(self, path: str, asker: str = "") -> dict[str, Setting]:
        if self.trusted and files.not_roots(path):
            raise Error(f"{asker}others can change {files.not_roots(path)}; a hook's profile must be root's alone")
        if not mounts.answers(path):
            raise Error(f"{asker}cannot read the profile {path}: its file system does not answer")
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise Error(f"{asker}cannot read the profile {path}: {error.strerror}; check its path and mode") from None
        if len(data) > MAX_BYTES:
            raise Error(f"{path} is over 1 MB, so it is not a profile; check the path")
        key = ["profile", __file__, path, data.hex()]
        known = self.cache.get(key)
        if known is not None:
            return {name: Setting(*setting) for name, setting in known.items()}
        from mpilaunch.profile import reader  # only a file that is not in the cache needs PyYAML

        settings = reader.parse(data, f"<built-in>/{os.path.basename(path)}" if is_built_in(path) else path)
        self.cache.put(key, settings, [module.__file__ or "" for module in (invisible, reader, schema, values)])
        return settings
