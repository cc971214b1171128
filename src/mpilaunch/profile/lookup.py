"""Finding a profile by name, following `extends`, and applying `--set`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping

from mpilaunch.errors import Error
from mpilaunch.facts import files
from mpilaunch.profile import schema
from mpilaunch.profile.model import Profile, Setting
from mpilaunch.text import suggestion

_ENDINGS = (".yaml", ".yml")
_MAX_BYTES = 10**6


def _built_in_directory() -> str:
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    shipped = os.path.join(package, "configs")
    return shipped if os.path.isdir(shipped) else os.path.normpath(f"{package}/../../configs")  # a checkout


def directories(environ: Mapping[str, str]) -> list[str]:
    """Relative entries are dropped: a profile must never come from the working directory by accident."""
    config = environ.get("XDG_CONFIG_HOME") or os.path.join(environ.get("HOME", ""), ".config")
    listed = [
        *environ.get("MPILAUNCH_PROFILE_PATH", "").split(":"),
        f"{config}/mpilaunch/profiles",
        f"{sys.prefix}/etc/mpilaunch/profiles",
        "/etc/mpilaunch/profiles",
        _built_in_directory(),
    ]
    return [directory for directory in dict.fromkeys(listed) if os.path.isabs(directory)]


def available(environ: Mapping[str, str]) -> dict[str, list[str]]:
    """Each name with its files; the first shadows the others."""
    found: dict[str, list[str]] = {}
    for directory in directories(environ):
        for entry in sorted(os.listdir(directory)) if os.access(f"{directory}/.", os.R_OK) else ():
            name, ending = os.path.splitext(entry)
            if ending in _ENDINGS:
                found.setdefault(name, []).append(os.path.join(directory, entry))
    return found


def load(
    chosen: str | None,
    environ: Mapping[str, str],
    overrides: Iterable[tuple[str, str, str]] = (),
    *,
    trusted: bool = False,
) -> Profile:
    """Overrides are (key, text, origin). Trusted accepts only files that nobody but root can change."""
    name = chosen or environ.get("MPILAUNCH_PROFILE") or "default"
    settings = _resolve(name, "" if chosen else "MPILAUNCH_PROFILE: ", environ, [], trusted)
    for key, text, origin in overrides:
        try:
            if key in ("extends", "version"):
                raise ValueError(f"'{key}' can be set only in a file; choose a profile with --profile")
            settings = _overlay(settings, {key: Setting(schema.convert(key, text), origin)})
        except ValueError as error:
            raise Error(f"{origin}: {error}") from None
    return Profile(name, settings)


def _resolve(name: str, asker: str, environ: Mapping[str, str], chain: list[str], trusted: bool) -> dict[str, Setting]:
    path = _find(name, asker, environ, chain)
    if trusted and files.not_roots(path):
        raise Error(f"{asker}others can change {files.not_roots(path)}; a hook's profile must be root's alone")
    settings = _read(path, asker)
    parent = settings.get("extends")
    if not parent:
        return settings
    inherited = _resolve(parent.value, f"{parent.origin}: ", environ, [*chain, path], trusted)
    inherited.pop("description", None)
    return _overlay(inherited, settings)


def _overlay(base: dict[str, Setting], top: dict[str, Setting]) -> dict[str, Setting]:
    """The later word on a variable holds, whether it sets, defaults or unsets it."""
    named = {key.split(".", 2)[2] for key in top if key.startswith(("env.set.", "env.default."))}
    named.update(top["env.unset"].value if "env.unset" in top else ())
    outdated = {f"env.{table}.{name}" for name in named for table in ("set", "default")}
    return {key: setting for key, setting in base.items() if key not in outdated} | top


def is_path(name: str) -> bool:
    return "/" in name or name.endswith(_ENDINGS)


def _find(name: str, asker: str, environ: Mapping[str, str], chain: list[str]) -> str:
    if is_path(name):
        paths = [os.path.join(os.path.dirname(chain[-1]) if chain else "", os.path.expanduser(name))]
    else:
        paths = [f"{directory}/{name}{ending}" for directory in directories(environ) for ending in _ENDINGS]
        paths = [path for path in paths if os.path.exists(path)]
    if not paths:
        known = sorted(available(environ))
        nearby = [f"; for the file here, write ./{name}{e}" for e in ("", *_ENDINGS) if os.path.isfile(name + e)]
        hint = "".join(nearby[:1]) or suggestion(name, known) or f"; the profiles are {', '.join(known)}"
        raise Error(f"{asker}there is no profile '{name}'{hint}")
    # Skipping the files already in the chain lets a site's gpu-node extend the built-in of that name.
    seen = [os.path.realpath(path) for path in chain]
    for path in paths:
        if not seen or os.path.realpath(path) not in seen:
            return path
    raise Error(f"{asker}'extends' goes in a circle: {' -> '.join([*chain, paths[0]])}; remove one link")


def _read(path: str, asker: str) -> dict[str, Setting]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"{asker}cannot read the profile {path}: {error.strerror}; check its path and mode") from None
    if len(data) > _MAX_BYTES:
        raise Error(f"{path} is over 1 MB, so it is not a profile; check the path")
    from mpilaunch.profile import reader

    return reader.parse(data, path)
