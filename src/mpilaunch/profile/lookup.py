"""Choosing a profile, following `extends`, and applying site.yaml and `--set`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping

from mpilaunch.errors import Error
from mpilaunch.integrations.schedulers.base import JobQueue
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import finding
from mpilaunch.model.request import Profile, Setting
from mpilaunch.profile import schema, sources
from mpilaunch.profile.sources import ProfileReader, is_built_in
from mpilaunch.system import files
from mpilaunch.text import shortened, suggestion

Settings = dict[str, Setting]
_NOT_INHERITED = ("description", "match.")
_FILE_ONLY = ("extends", "version", "match.")
_MAX_CHAIN = 32


def load(
    chosen: str | None,
    environ: Mapping[str, str],
    overrides: Iterable[tuple[str, str, str]] = (),
    reading: ProfileReader = ProfileReader(),  # noqa: B008 (it is immutable)
    requested: Callable[[], JobQueue | None] = lambda: None,
) -> Profile:
    """Overrides are (key, text, origin). Only a fault in what the user named raises Error.

    Any other faulty file is passed over with a warning: it may be a site's, or meant for another machine.
    `requested` says where the command will run, if it asks a scheduler for nodes.
    """
    named, faults = chosen or environ.get("MPILAUNCH_PROFILE"), sources.closed_site_directory()
    name = named or _matching(environ, reading, requested, faults) or "default"
    try:
        settings = _resolve(name, "MPILAUNCH_PROFILE: " if named and not chosen else "", environ, [], reading, faults)
    except Error as error:
        if named:
            raise
        faults += error.lines
        name, settings = "default", _resolve(f"{sources.BUILT_INS}/default.yaml", "", environ, [], reading, faults)
    message = f"a faulty file was passed over, and the profile '{name}' is used"
    findings = [finding("profile-skipped", Severity.WARNING, message, *dict.fromkeys(faults))] if faults else []
    return Profile(name, schema.DEFAULTS | _overridden(settings, overrides), tuple(findings), is_named=bool(named))


def from_defaults(name: str, settings: Settings, overrides: Iterable[tuple[str, str, str]] = ()) -> Profile:
    """A profile for which no file is read."""
    return Profile(name, schema.DEFAULTS | _overridden(settings, overrides))


def _overridden(settings: Settings, overrides: Iterable[tuple[str, str, str]]) -> Settings:
    for key, text, origin in overrides:
        try:
            if key.startswith(_FILE_ONLY):
                raise ValueError(f"'{key}' can be set only in a file; choose a profile with --profile")
            settings = _overlay(settings, {schema.canonical(key): Setting(schema.convert(key, text), origin)})
        except ValueError as error:
            raise Error(f"{origin}: {error}") from None
    return settings


def _matching(
    environ: Mapping[str, str], reading: ProfileReader, requested: Callable[[], JobQueue | None], faults: list[str]
) -> str:
    # Most files have no conditions, and need not be parsed. The NUL bytes are those of UTF-16.
    candidates = {
        name: path
        for name, (path, *_) in sources.available(environ).items()
        if not is_built_in(path) and b"match" in files.head(path, sources.MAX_BYTES).replace(b"\0", b"")
    }
    if not candidates:
        return ""
    from mpilaunch.profile import match  # a launch without such profiles does not pay for this import

    situation = match.Situation(environ, requested)
    for name, path in candidates.items():
        try:
            if match.fits(reading.read(path), situation):
                return name
        except Error as error:
            faults += error.lines
    return ""


def _resolve(
    name: str, asker: str, environ: Mapping[str, str], chain: list[str], reading: ProfileReader, faults: list[str]
) -> Settings:
    if len(chain) >= _MAX_CHAIN:
        raise Error(f"{asker}'extends' leads through more than {_MAX_CHAIN} profiles from {chain[0]}; merge some")
    path = _find(name, asker, environ, chain)
    settings = reading.read(path, asker)
    if parent := settings.get("extends"):
        inherited = _resolve(parent.value, f"{parent.origin}: ", environ, [*chain, path], reading, faults)
        settings = _overlay(
            {k: setting for k, setting in inherited.items() if not k.startswith(_NOT_INHERITED)}, settings
        )
    if is_built_in(path) and not any(map(is_built_in, chain)) and files.exists(sources.SITE):
        try:
            return _overlay(settings, site(sources.SITE, reading))
        except Error as error:
            faults += error.lines
    return settings


def site(path: str, reading: ProfileReader) -> Settings:
    settings = reading.read(path)
    for key, given in settings.items():
        if key.startswith(("extends", "match.")):
            raise Error(f"{given.origin}: site.yaml applies to every built-in, so '{key}' belongs in a profile")
    return {key: setting for key, setting in settings.items() if key != "description"}


def _overlay(base: Settings, top: Settings) -> Settings:
    """The later word on a variable holds, whether it sets, defaults or unsets it."""
    named = {key.split(".", 2)[2] for key in top if key.startswith(("env.set.", "env.default."))}
    named.update(top["env.unset"].value if "env.unset" in top else ())
    outdated = {f"env.{table}.{name}" for name in named for table in ("set", "default")}
    replaced = {name for name in named if f"env.default.{name}" not in top}
    outdated |= {f"env.{table}.{name}" for name in replaced for table in ("prepend", "append")}
    return {key: setting for key, setting in base.items() if key not in outdated} | top


def _find(name: str, asker: str, environ: Mapping[str, str], chain: list[str]) -> str:
    if sources.is_path(name):
        paths = [os.path.join(os.path.dirname(chain[-1]) if chain else "", os.path.expanduser(name))]
    elif chain and is_built_in(chain[-1]):
        # A site's `default` that extends gpu-node must not come back under gpu-node's own parents.
        paths = [f"{sources.BUILT_INS}/{name}.yaml"]
    else:
        paths = [f"{place}/{name}{ending}" for place in sources.directories(environ) for ending in sources.ENDINGS]
        paths = [path for path in paths if files.is_file(path)]
    if not paths:
        known = sorted(sources.available(environ))
        nearby = [name + ending for ending in ("", *sources.ENDINGS) if files.is_file(name + ending)]
        hint = f"; for the file here, write ./{nearby[0]}" if nearby else suggestion(name.lower(), known)
        hint = hint or f"; the profiles are {shortened(', '.join(known))}"
        raise Error(f"{asker}there is no profile '{shortened(name)}'{hint}", *sources.closed_site_directory())
    # Skipping the files already in the chain lets a site's gpu-node extend the built-in of that name.
    seen = {_identity(path) for path in chain}
    for path in paths:
        if not seen or _identity(path) not in seen:
            return path
    raise Error(f"{asker}'extends' goes in a circle: {' -> '.join([*chain, paths[0]])}; remove one link")


def _identity(path: str) -> tuple[int, int] | None:
    found = os.stat(path) if files.exists(path) else None
    return (found.st_dev, found.st_ino) if found else None
