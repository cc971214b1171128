"""`mpilaunch explain`."""

from __future__ import annotations

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator

from mpilaunch import units
from mpilaunch.cli import options
from mpilaunch.cli.options import Given, Option
from mpilaunch.errors import Error
from mpilaunch.explain import logs
from mpilaunch.explain.culprit import Culprit
from mpilaunch.history import changes, past
from mpilaunch.model.catalogue import RULES
from mpilaunch.output import render
from mpilaunch.profile import lookup
from mpilaunch.text import say, suggestion

OPTIONS = (
    Option("--job", "ID|last", "an earlier run, by the scheduler's id or its own"),
    Option("--against", "ID", "with --job, all that differs from that run"),
    options.JSON,
    options.PROFILE,
    options.HELP,
)
USAGE = f"""\
usage: mpilaunch explain [--json] LOG... | - | RULE
       mpilaunch explain [--json] --job ID|last [--against ID]

Name the likely causes in a job's output, even gzipped; or describe a rule;
or tell how an earlier run ended, and what had changed since it last worked.

{options.describe(OPTIONS)}"""
_JOB_ID = rf"\d+(?:[._]\d+)?|[0-9a-f]{{12}}|{past.LAST}"
_OTHER_FORMATS = {b"\xfd7zXZ": "xzcat", b"BZh": "bzcat", b"\x28\xb5\x2f\xfd": "zstdcat"}


def main(words: list[str], environ: dict[str, str]) -> int:
    given, names = options.parse(words, OPTIONS, intermixed=True)
    if "--help" in given:
        print(USAGE)
        return 0
    if "--job" in given or "--against" in given:
        return _explain_run(given, names, environ)
    if not names:
        raise Error("name a log, or - for stdin, or a rule: mpilaunch explain slurm-123.out")
    if len(names) == 1 and names[0] in RULES and not os.path.lexists(names[0]):
        _describe(names[0], as_json="--json" in given)
        return 0
    scanner = logs.Scanner(own=True)
    for name in names:
        try:
            with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
                scanner.read(name, _blocks(name, file))
        except OSError as error:
            hint = suggestion(name, RULES) or "; name a log file or a rule"
            if re.fullmatch(_JOB_ID, name):
                hint = f"; for the run with that id, write: mpilaunch explain --job {name}"
            raise Error(f"cannot read {name}: {error.strerror}{hint}") from None
        finally:
            render.progress("")
    found, culprit, *_ = scanner.explain()
    if "--json" in given:
        render.document(findings=[finding._asdict() for finding in found], culprit=culprit and _fields(culprit))
    elif found:
        render.findings(found, environ)
    else:
        render.lines(["No known cause. If the job hung without a word, try: mpilaunch doctor -- COMMAND"])
    return 0 if found else 1


def _explain_run(given: Given, names: list[str], environ: dict[str, str]) -> int:
    wanted, against = given.last("--job"), given.last("--against")
    if wanted is None:
        raise Error(f"--against goes with --job; write: mpilaunch explain --job last --against {against}")
    if names:
        raise Error(f"--job finds the run's log itself; leave out either it or '{names[0]}'")
    history = past.History(lookup.load(given.last("--profile"), environ), environ)
    entry = history.find(wanted)
    run, fields = entry.whole, entry.fields
    if against is not None:
        other = history.find(against)
        differences = changes.between(other.whole, run)
        if "--json" in given:
            listed = [{**found._asdict(), "text": found.text} for found in differences]
            render.document(run=fields, against=other.fields, differences=listed)
        else:
            lines = [found.text for found in differences] or ["nothing recorded differs"]
            title = f"from {past.title_of(other.run)} to {past.title_of(run)}:"
            render.lines([title, *(f"  {line}" for line in lines)])
        return 0
    ending, found, remarks = history.summarize(run)
    remarks += past.others_remark(wanted, history.named(wanted))
    if "--json" in given:
        findings = [finding._asdict() for finding in found]
        render.document(findings=findings, culprit=fields.get("culprit"), ending=ending, remarks=remarks, run=fields)
    else:
        render.lines([*past.heading(run, ending), *(f"  {remark}" for remark in remarks)])
        render.findings(found, environ)
    return 0


def _fields(culprit: Culprit) -> dict[str, object]:
    """As in a report, as far as a log tells. Of several candidates, none is the rank."""
    is_one = len(culprit.ranks) == 1
    return {
        "rank": culprit.ranks[0] if is_one else None,
        "host": culprit.hosts[0] if len(culprit.hosts) == 1 else None,
        "where": culprit.where or None,
        "candidates": culprit.ranks,
    }


def _blocks(name: str, file: io.BufferedReader) -> Iterator[bytes]:
    start = file.peek(8)
    for magic, tool in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise Error(f"{name} is compressed, but not with gzip; write: {tool} FILE | mpilaunch explain -")
    source = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
    done = 0
    try:
        while block := source.read1(logs.BLOCK):
            yield block
            if (done := done + len(block)) % 2**24 < len(block):
                render.progress(f"{name}: {units.format_size(done)}")
    except (EOFError, gzip.BadGzipFile, zlib.error):
        say(f"{name} is cut off or damaged; the first {units.format_size(done)} were read")


def _describe(name: str, *, as_json: bool) -> None:
    rule = RULES[name]
    signs = [phrase.rstrip("$") for phrase in (*rule.signs, *rule.hints)]
    if as_json:
        render.document(rule={"id": name, "what": rule.what, "why": rule.why, "fix": rule.fix, "signs": signs})
    else:
        fields = [("what", rule.what), ("why", rule.why), ("fix", rule.fix), *(("log", sign) for sign in signs)]
        render.lines([name, *(f"  {label + ':':5} {text}" for label, text in fields)])
