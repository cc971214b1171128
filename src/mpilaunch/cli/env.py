"""`mpilaunch env`."""

from __future__ import annotations

import os
import re
import shlex
import sys

from mpilaunch.cli import options
from mpilaunch.cli.options import Option
from mpilaunch.errors import Error
from mpilaunch.facts import gather
from mpilaunch.model.request import Request
from mpilaunch.output import render
from mpilaunch.plan import environment, planner
from mpilaunch.profile import lookup
from mpilaunch.state import marker
from mpilaunch.text import say

OPTIONS = (options.PROFILE, Option("--format", "sh|csh|json", "the language to print (default: sh)"), options.HELP)
USAGE = f"""\
usage: mpilaunch env [OPTIONS]

Print the profile's variables that hold on any node, for eval or a modulefile.

{options.describe(OPTIONS)}

  eval "$(mpilaunch env)\""""


def main(words: list[str], environ: dict[str, str]) -> int:
    if any(word in ("-i", "-u", "-0") for word in words[:1]):
        raise Error("to run the program env, write: mpilaunch -- env ...")
    given = options.parse_all("env", words, OPTIONS)
    if "--help" in given:
        print(USAGE)
        return 0
    language = given.last("--format") or "sh"
    if language not in ("sh", "csh", "json"):
        raise Error(f"--format: '{language}' is not one of sh, csh, json")
    profile = lookup.load(given.last("--profile"), environ)
    say(*(line for finding in profile.findings for line in finding.lines()))
    variables = planner.portable(gather.facts(Request(["sh"], environ, profile, dry_run=True)), profile)
    additions = {table: profile.table(f"env.{table}") for table in ("prepend", "append")}
    after = {name: value for name, value in {**environ, **variables}.items() if value is not None}
    defaults = [name for name in variables if all(name not in table for table in additions.values())]
    marking = {marker.DEFAULTS: environment.listed(defaults, environ, after, profile)}
    if language == "json":
        listed = {key: [f"{name}={value}" for name, value in table.items()] for key, table in additions.items()}
        render.unmasked_document(profile=profile.name, variables=variables, marker=marking, **listed)
        return 0
    for name, value in (variables | marking).items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            say(f"{name} is left out: a shell cannot hold a variable of that name")
        elif sys.stdout:
            sys.stdout.buffer.write(os.fsencode((_sh if language == "sh" else _csh)(name, value) + ";\n"))
    return 0


def _sh(name: str, value: str | None) -> str:
    return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"


def _csh(name: str, value: str | None) -> str:
    if value is None:
        return f"unsetenv {name}"
    # History expansion works inside quotes, and tcsh's backslash_quote makes a backslash special there.
    line = f"setenv {name} '" + re.sub(r"['!\\]", r"'\\\g<0>'", value).replace("\n", "\\\n") + "'"
    if "\n" not in value:
        return line
    # eval turns newlines into spaces, so this line has to be read from a pipe.
    escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(line + "\n"))
    return f"/usr/bin/printf '{escaped}' | source /dev/stdin"
