"""`mpilaunch profile`."""

from __future__ import annotations

import json

from mpilaunch.cli import options, render
from mpilaunch.errors import BAD_INPUT, Error
from mpilaunch.profile import lookup
from mpilaunch.text import say

OPTIONS = (options.JSON, options.HELP)
USAGE = """\
usage: mpilaunch profile list                   the profiles, and which files they shadow
       mpilaunch profile show [NAME] [--json]   every key, with the file and line that set it
       mpilaunch profile check FILE...          every fault in these files"""


def main(words: list[str], environ: dict[str, str]) -> int:
    given, rest = options.parse(words, OPTIONS, intermixed=True)
    action, names = rest[:1], rest[1:]
    if "--help" in given:
        print(USAGE)
    elif action == ["list"] and not names and not given:
        found = sorted(lookup.available(environ).items())
        render.table(("NAME", "FILE", "SHADOWS"), ([name, paths[0], ", ".join(paths[1:])] for name, paths in found))
    elif action == ["show"] and len(names) <= 1:
        _show(names[0] if names else None, environ, as_json="--json" in given)
    elif action == ["check"] and names and not given:
        return max(_check(name, environ) for name in names)
    else:
        raise Error(*USAGE.splitlines())
    return 0


def _show(name: str | None, environ: dict[str, str], *, as_json: bool) -> None:
    profile = lookup.load(name, environ)
    if as_json:
        render.document(name=profile.name, settings={key: each._asdict() for key, each in profile.settings.items()})
    else:
        rows = (
            [key, json.dumps(each.value, ensure_ascii=False), each.origin] for key, each in profile.settings.items()
        )
        render.table(("KEY", "VALUE", "FROM"), rows)


def _check(path: str, environ: dict[str, str]) -> int:
    try:
        lookup.load(path if "/" in path else f"./{path}", environ)
    except Error as error:
        say(*error.lines)
        return BAD_INPUT
    render.lines([f"{path}: fine"])
    return 0
