"""`mpilaunch clean`."""

from __future__ import annotations

from mpilaunch import units
from mpilaunch.checks import preflight
from mpilaunch.clean import audit, clean_all
from mpilaunch.clean.remove import Listener
from mpilaunch.cli import nodes, options
from mpilaunch.cli.options import Given, Option
from mpilaunch.errors import Error
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import errors
from mpilaunch.model.outcome import Item
from mpilaunch.nodes import finder
from mpilaunch.output import documents, render
from mpilaunch.profile import lookup
from mpilaunch.system import host, mounts
from mpilaunch.text import say

OPTIONS = (
    Option("--dry-run", "", "show the verdicts and change nothing"),
    Option("--older-than", "DURATION", "keep younger remains of unwrapped jobs (10m)"),
    Option("--all-users", "", "as root, clean up after everyone"),
    Option("--discard-damaged", "", "also remove damaged records, with their directories"),
    Option("--ended-job", "ID", "in its epilog: also end that job's orphaned ranks"),
    nodes.OPTION,
    Option("--log", "FILE", "append a line of JSON for each kill and removal"),
    Option("--quiet", "", "print only warnings and errors", "-q"),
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
_NODE_SECONDS = 300  # a large tree takes long to remove


def main(words: list[str], environ: dict[str, str]) -> int:
    given = options.parse_all("clean", words, OPTIONS)
    if "--help" in given:
        print(USAGE)
        return 0
    here = host.supervised("clean")
    all_users = nodes.wants_all_users(given, here, "clean")
    profile = lookup.load(given.last("--profile"), environ)
    older_than = given.parsed("--older-than", units.parse_duration)
    if "--nodes" in given:
        return _on_nodes(given, environ)
    scope = clean_all.scope(profile, environ)._replace(all_users=all_users)
    scope = scope._replace(discards_damaged="--discard-damaged" in given, ended_job=given.last("--ended-job") or "")
    if older_than is not None:
        # A failed job's TMPDIR may hold its checkpoints, and `--older-than 1h` is meant to be careful.
        keep_failed = max(older_than, scope.keep_failed) if older_than else 0
        scope = scope._replace(older_than=older_than, keep_failed=keep_failed)
    dry_run = "--dry-run" in given
    items = clean_all.clean(here, scope, dry_run=dry_run, listener=_listener(given.last("--log")))
    freed = sum(item.bytes for item in items if item.removed)
    findings = [*profile.findings, *preflight.stalled(mounts.stalled_paths())]
    if "--json" in given:
        listed = list(map(documents.of_item, items))
        render.document(dry_run=dry_run, items=listed, bytes_freed=freed, findings=[f._asdict() for f in findings])
    else:
        say(*(line for finding in findings for line in finding.lines()))
        if "--quiet" not in given:
            _print(items, freed, dry_run=dry_run, all_users=scope.all_users)
    return 0


def _listener(path: str | None) -> Listener | None:
    """Nothing is removed if the log that was asked for cannot be opened."""
    if path is None:
        return None
    try:
        trail = audit.Trail("clean", audit.open_file(path))
    except OSError as error:
        raise Error(f"--log: cannot append to {path}: {(error.strerror or '').lower()}; name a plain file") from None

    def log(item: Item, job: str, dry_run: bool) -> None:
        if item.removed:  # a timer would list what it keeps at every run
            trail.item(item, job, dry_run)

    return log


def _on_nodes(given: Given, environ: dict[str, str]) -> int:
    routes = finder.routes(given["--nodes"][-1], environ)
    answers = nodes.ask(["clean", *nodes.passed_on(given, OPTIONS)], _NODE_SECONDS, routes, environ)
    findings, dry_run = answers.findings(Severity.ERROR), "--dry-run" in given
    if "--json" in given:
        render.document(
            dry_run=dry_run,
            items=answers.joined("items"),
            bytes_freed=sum(document["bytes_freed"] for document in answers.documents.values()),
            unknown_hosts=list(answers.problems),
            findings=[finding._asdict() for finding in findings],
        )
        return 1 if errors(findings) else 0
    say(*(line for finding in nodes.located(findings) for line in finding.lines()))
    if "--quiet" not in given:
        totals = {name: _total(answer["items"], dry_run=dry_run) for name, answer in answers.documents.items()}
        render.lines(nodes.summary(totals | dict.fromkeys(answers.problems, "unknown")))
    return 1 if errors(findings) else 0


def _total(items: list[nodes.Document], *, dry_run: bool) -> str:
    sizes = [item["bytes"] for item in items if item["verdict"] == "removed"]
    removed = f"{'would remove' if dry_run else 'removed'} {len(sizes)} ({units.format_size(sum(sizes))})"
    return f"{removed}, kept {len(items) - len(sizes)}" if items else "nothing to clean"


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
