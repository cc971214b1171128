"""`mpilaunch profile`."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterator
from contextlib import suppress

from mpilaunch import masking
from mpilaunch.cli import options
from mpilaunch.errors import BAD_INPUT, Error
from mpilaunch.output import render
from mpilaunch.profile import lookup, schema, sources
from mpilaunch.system import files
from mpilaunch.text import say

OPTIONS = (options.JSON, options.HELP)
USAGE = """\
usage: mpilaunch profile list                  the profiles, and what they hide
       mpilaunch profile show [NAME] [--json]  every key, with its file and line
       mpilaunch profile check FILE|DIR...     every fault in these files
       mpilaunch profile schema                a JSON Schema for editors"""
ACTIONS = ("list", "show", "check", "schema")


def main(words: list[str], environ: dict[str, str]) -> int:
    given, rest = options.parse(words, OPTIONS, intermixed=True)
    action, names = rest[:1], rest[1:]
    if "--help" in given:
        print(USAGE)
    elif action == ["list"] and not names and not given:
        _list(environ)
    elif action == ["show"] and len(names) <= 1:
        _show(names[0] if names else None, environ, as_json="--json" in given)
    elif action == ["check"] and names and not given:
        return max((_check_directory if os.path.isdir(name) else _check)(name, environ) for name in names)
    elif action == ["schema"] and not names:
        print(json.dumps(schema.json_schema(), indent=2))
    else:
        raise Error(*USAGE.splitlines())
    return 0


def _list(environ: dict[str, str]) -> None:
    chosen = ""
    with suppress(Error):  # the list is how one finds the file at fault
        chosen = lookup.load(None, environ).name
    lines = []
    for name, (path, *shadowed) in sorted(sources.available(environ).items()):
        try:
            description = lookup.load(name, environ)["description"]
        except Error as error:
            description = f"FAULTY: {error.lines[0]}"
        title = f"{name}: {description}" if description else name
        lines += [f"{'*' if name == chosen else ' '} {title}", f"    {path}"]
        lines += [f"    shadows {other}" for other in shadowed]
    lines.append("")
    if chosen:
        lines.append("* is used here unless another is named.")
    if os.path.lexists(sources.SITE):
        lines.append(f"{sources.SITE} applies on top of the built-ins.")
    beside = sorted(glob.glob(f"{os.path.dirname(sources.SITE)}/*"))
    for path in beside:
        if path.endswith(sources.ENDINGS) and _is_misplaced(path):
            lines.append(f"{path} is not looked for there; {_remedy(path)}.")
    render.lines(lines)


def _show(name: str | None, environ: dict[str, str], *, as_json: bool) -> None:
    profile = lookup.load(name, environ)
    settings = {
        key: setting._replace(value=masking.masked_value(key, setting.value)) if type(setting.value) is str else setting
        for key, setting in profile.settings.items()
    }
    if as_json:
        fields = {key: setting._asdict() for key, setting in settings.items()}
        render.document(
            name=profile.name, settings=fields, findings=[finding._asdict() for finding in profile.findings]
        )
        return
    say(*(line for finding in profile.findings for line in finding.lines()))
    rows = [(f"{key}: {schema.show(key, setting.value)}".rstrip(), setting.origin) for key, setting in settings.items()]
    render.lines([f"# {profile.name}", *(f"{setting:48}  # {origin}" for setting, origin in rows)])


def _check_directory(directory: str, environ: dict[str, str]) -> int:
    """As if it were installed: a profile finds its siblings by name. Those in hidden directories are left out."""
    found = glob.glob(os.path.join(glob.escape(directory), "**"), recursive=True)
    paths = sorted(path for path in found if path.endswith(sources.ENDINGS) and not os.path.isdir(path))
    if not paths:
        say(f"{directory} holds no profile; their names end in {' or '.join(sources.ENDINGS)}")
        return BAD_INPUT

    def among_siblings(path: str) -> dict[str, str]:
        searched = [os.path.dirname(os.path.abspath(path)), environ.get("MPILAUNCH_PROFILE_PATH", "")]
        return {**environ, "MPILAUNCH_PROFILE_PATH": ":".join(searched)}

    return max(_check(path, among_siblings(path)) for path in paths)


def _check(path: str, environ: dict[str, str]) -> int:
    try:
        if os.path.basename(path) == os.path.basename(sources.SITE):
            lookup.site(path, sources.ProfileReader())
        is_here = "/" not in path and os.path.exists(f"./{path}")
        skipped = lookup.load(f"./{path}" if is_here else path, environ).findings
        if skipped:
            raise Error(*skipped[0].evidence)
    except Error as error:
        say(*error.lines)
        return BAD_INPUT
    render.lines([f"{path}: fine", *(f"  note: {surprise}" for surprise in _surprises(path))])
    return 0


def _surprises(path: str) -> Iterator[str]:
    """Ways in which a correct file does less than its author may think."""
    if _is_misplaced(path):
        yield f"it is not looked for there; {_remedy(path)}"
    is_sites = os.path.abspath(path).startswith(os.path.dirname(sources.SITE) + "/")
    if is_sites and (closed := files.closed_to_others(path)):
        yield f"it does not apply to users whom the mode of {closed} keeps out"
    is_own = os.path.isfile(path) and os.path.basename(path) != os.path.basename(sources.SITE)
    if is_own and os.path.lexists(sources.SITE) and "extends" not in sources.ProfileReader().read(path):
        yield f"{sources.SITE} does not apply to it; for that, add `extends: default`"


def _remedy(misplaced: str) -> str:
    is_meant_as_site = os.path.splitext(os.path.abspath(misplaced))[0] == os.path.splitext(sources.SITE)[0]
    return f"rename it to {sources.SITE}" if is_meant_as_site else f"move it to {sources.SITE_PROFILES}"


def _is_misplaced(path: str) -> bool:
    path = os.path.abspath(path)
    return path != sources.SITE and os.path.dirname(path) == os.path.dirname(sources.SITE) and os.path.isfile(path)
