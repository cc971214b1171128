"""`mpilaunch clean`."""

from __future__ import annotations

from mpilaunch import units
from mpilaunch.clean import clean_all
from mpilaunch.cli import options
from mpilaunch.cli.options import Option
from mpilaunch.errors import Error
from mpilaunch.model.outcome import Item
from mpilaunch.output import documents, render
from mpilaunch.profile import lookup
from mpilaunch.rules import launch as rules
from mpilaunch.system import host, mounts
from mpilaunch.text import say

OPTIONS = (
    Option("--dry-run", "", "show the verdicts and change nothing"),
    Option("--older-than", "DURATION", "keep younger remains of unwrapped jobs (10m)"),
    Option("--all-users", "", "as root, clean up after everyone"),
    Option("--discard-damaged", "", "also remove damaged records, with their directories"),
    options.JSON,
    options.PROFILE,
    options.HELP,
)
USAGE = f"""\
usage: mpilaunch clean [OPTIONS]

Remove what dead MPI jobs left on this node. Whatever cannot be proved dead
is listed and kept. A failed job's private TMPDIR stays for a week;
only --older-than 0 removes it sooner.

{options.describe(OPTIONS)}"""


def main(words: list[str], environ: dict[str, str]) -> int:
    given = options.parse_all("clean", words, OPTIONS)
    if "--help" in given:
        print(USAGE)
        return 0
    here = host.supervised("clean")
    if "--all-users" in given and here.uid != 0:
        raise Error("--all-users is for root; without it, clean looks at what is yours")
    profile = lookup.load(given.last("--profile"), environ)
    older_than = given.parsed("--older-than", units.parse_duration)
    scope = clean_all.scope(profile, environ)._replace(all_users="--all-users" in given)
    scope = scope._replace(discards_damaged="--discard-damaged" in given)
    if older_than is not None:
        # A failed job's TMPDIR may hold its checkpoints, and `--older-than 1h` is meant to be careful.
        keep_failed = max(older_than, scope.keep_failed) if older_than else 0
        scope = scope._replace(older_than=older_than, keep_failed=keep_failed)
    dry_run = "--dry-run" in given
    items = clean_all.clean(here, scope, dry_run=dry_run)
    freed = sum(item.bytes for item in items if item.removed)
    findings = [*profile.findings, *rules.stalled(mounts.stalled_paths())]
    if "--json" in given:
        listed = list(map(documents.of_item, items))
        render.document(dry_run=dry_run, items=listed, bytes_freed=freed, findings=[f._asdict() for f in findings])
    else:
        say(*(line for each in findings for line in each.lines()))
        _print(items, freed, dry_run=dry_run, all_users=scope.all_users)
    return 0


def _print(items: list[Item], freed: int, *, dry_run: bool, all_users: bool) -> None:
    if not items:
        render.lines(["Nothing to clean."])
        return
    removed = "would remove" if dry_run else "removed"
    header = ["VERDICT", "KIND", "UID", "SIZE", "NAME", "REASON"]
    rows = [
        [
            removed if item.removed else "kept",
            item.kind,
            str(item.uid),
            units.format_size(item.bytes) if item.bytes else "-",
            f"{item.name} (pid {item.pid})" if item.pid else item.name,
            item.reason,
        ]
        for item in sorted(items, key=lambda item: not item.removed)
    ]
    if not all_users:
        column = header.index("UID")
        for row in (header, *rows):
            del row[column]
    render.table(header, rows)
    count = sum(item.removed for item in items)
    render.lines([f"{removed.capitalize()} {count} ({units.format_size(freed)}), kept {len(items) - count}."])
