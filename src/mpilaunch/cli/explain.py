"""`mpilaunch explain`."""

from __future__ import annotations

import gzip
import io
import os
import zlib
from collections.abc import Iterator

from mpilaunch import units
from mpilaunch.cli import options
from mpilaunch.errors import Error
from mpilaunch.explain import logs
from mpilaunch.explain.culprit import Culprit
from mpilaunch.model.catalogue import RULES
from mpilaunch.output import render
from mpilaunch.text import say, suggestion

OPTIONS = (options.JSON, options.HELP)
USAGE = f"""\
usage: mpilaunch explain [--json] LOG... | - | RULE

Name the likely causes in a job's output, even gzipped; or describe a rule.

{options.describe(OPTIONS)}"""
_OTHER_FORMATS = {b"\xfd7zXZ": "xzcat", b"BZh": "bzcat", b"\x28\xb5\x2f\xfd": "zstdcat"}


def main(words: list[str], environ: dict[str, str]) -> int:
    given, names = options.parse(words, OPTIONS, intermixed=True)
    if "--help" in given:
        print(USAGE)
        return 0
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
            raise Error(f"cannot read {name}: {error.strerror}{hint}") from None
        finally:
            render.progress("")
    found, culprit, *_ = scanner.story()
    if "--json" in given:
        render.document(findings=[finding._asdict() for finding in found], culprit=culprit and _fields(culprit))
    elif found:
        render.findings(found, environ)
    else:
        render.lines(["No known cause. If the job hung without a word, try: mpilaunch doctor -- COMMAND"])
    return 0 if found else 1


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
