"""`mpilaunch doctor`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

from mpilaunch import __version__, units
from mpilaunch.choose import placement
from mpilaunch.clean import audit
from mpilaunch.cli import nodes, options
from mpilaunch.cli.nodes import Answers, Document
from mpilaunch.cli.options import Given, Option
from mpilaunch.doctor import across, drill, examination, fleet, health
from mpilaunch.doctor.examination import Probe, Report
from mpilaunch.doctor.health import Health
from mpilaunch.errors import Error
from mpilaunch.front import inheritance
from mpilaunch.launch import fallback
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, errors, weigh
from mpilaunch.model.machine import SHM, Allocation
from mpilaunch.model.request import Profile
from mpilaunch.model.site import Device
from mpilaunch.nodes import finder
from mpilaunch.output import documents, render
from mpilaunch.plan import places
from mpilaunch.profile import lookup
from mpilaunch.system import host
from mpilaunch.text import plural

_FORMATS = ("nhc", "prometheus")
OPTIONS = (
    Option("--all-users", "", "as root, count everyone's leftovers"),
    Option("--drill", "", "plant faults in small jobs, and show which are seen"),
    nodes.OPTION,
    Option("--format", "|".join(_FORMATS), "one line for a health check, or metrics"),
    options.JSON,
    options.PROFILE,
    options.HELP,
)
USAGE = f"""\
usage: mpilaunch doctor [OPTIONS] [-- COMMAND...]
       mpilaunch doctor --drill [--nodes LIST] [--profile NAME] [--json]

Check this node and its MPI, with real trial runs. A command is looked at,
but never run. The exit status is 1 if there is an error, or if
the drill has planted a fault that was not seen.

{options.describe(OPTIONS)}"""
_CHECKS = {True: "right", False: "missed", None: "-"}
_OTHER_SECONDS = 30  # for all of a node's checks but its two trials


def main(words: list[str], environ: dict[str, str]) -> int:
    given, argv = options.parse(words, OPTIONS)
    if "--help" in given:
        print(USAGE)
        return 0
    here, form = host.supervised("doctor"), _format(given)
    if here.uid == 0 and form in _FORMATS:  # monitoring is about the node, whoever has filled it
        given.setdefault("--all-users", [""])
    all_users = nodes.wants_all_users(given, here, "doctor")
    inheritance.take_signals()
    profile = lookup.load(given.last("--profile"), environ, requested=lambda: fallback.requested(argv, environ))
    if "--drill" in given:
        return _drill(given, argv, environ)
    if "--nodes" in given:
        routes, passed = finder.routes(given["--nodes"][-1], environ), nodes.passed_on(given, OPTIONS, ["--format"])
        return _print_survey(_survey_nodes(routes, passed, argv, environ, profile), form, environ)
    try:
        report = examination.examine(argv, environ, profile, lambda step: render.progress(f"{step} ..."))
        checked = health.examine(report, environ, profile, all_users=all_users)
    finally:
        render.progress("")
    found = checked.report
    if form == "json":
        placed = list(map(placement.document, examination.placements(found.facts, profile)))
        render.document(profile=profile.name, **_with_health(_fields(found), checked), placement=placed)
    elif form == "nhc":
        render.lines([health.health_line(found.findings)])
    elif form == "prometheus":
        fields = _with_health(_fields(found), checked)
        render.lines(health.metrics({here.name: fields}, found.findings, label_nodes=False))
    else:
        render.lines(f"{label:10} {text}" for label, text in _rows(found, profile.name))
        if here.uid == 0 and not all_users:
            render.lines([f"{'':10} of root's own jobs; --all-users counts everyone's"])
        render.lines(["", *placement.picture(examination.placements(found.facts, profile))])
        render.lines([""] if found.findings else ["", "No findings."])
        render.findings(found.findings, environ)
    return 1 if errors(found.findings) else 0


def _drill(given: Given, argv: list[str], environ: dict[str, str]) -> int:
    if argv or "--format" in given or "--all-users" in given:
        raise Error("--drill runs programs of its own, and takes only --nodes, --profile and --json")
    passed = [f"--profile={name}" for name in given.get("--profile", [])]
    try:
        results = drill.run(_drill_hosts(given, environ), passed, environ, lambda step: render.progress(f"{step} ..."))
    except drill.Interrupted as interrupted:
        return -interrupted.number
    finally:
        render.progress("")
    missed = [row for row in results.rows if not row.seen.is_complete]
    if "--json" in given:
        rows = [{**row._asdict(), **row.seen._asdict(), "seen": row.seen.is_complete} for row in results.rows]
        render.document(system={label.lower(): text for label, text in results.system.items()}, drills=rows)
    else:
        render.lines([*(f"{label:10} {text}" for label, text in results.system.items()), ""])
        render.table(("FAULT", "STACK", "NODES", "TOLD", "RANK", "LINE", "SECONDS"), map(_drill_cells, results.rows))
        reasons = [f"{row.fault}, with {row.stack}: {row.seen.reason}" for row in missed]
        render.lines(["", *(reasons or ["Every fault was seen."])])
    return 1 if missed else 0


def _drill_hosts(given: Given, environ: dict[str, str]) -> list[str]:
    """Return two of the nodes at hand, the one that was named, or none to leave the choice to -n."""
    if "--nodes" in given:
        return list(finder.routes(given["--nodes"][-1], environ))[:2]
    with suppress(Error):  # outside an allocation
        hosts = list(finder.routes("all", environ))
        return hosts[:2] if len(hosts) > 1 else []
    return []


def _drill_cells(row: drill.Row) -> list[str]:
    checks = [_CHECKS[check] for check in (row.seen.right_rank, row.seen.right_line)]
    seconds = "-" if row.seconds is None else f"{row.seconds:.1f}"
    return [row.fault, row.stack, str(row.nodes), "yes" if row.seen.told else "no", *checks, seconds]


def _format(given: Given) -> str:
    form = given.last("--format")
    if form is not None and form not in _FORMATS:
        raise Error(f"--format: '{form}' is not one of {', '.join(_FORMATS)}; for JSON, write --json")
    if form and "--json" in given:
        raise Error("--json and --format exclude each other; leave one out")
    return form or ("json" if "--json" in given else "text")


def _print_survey(found: NodesReport, form: str, environ: dict[str, str]) -> int:
    if form == "json":
        render.document(
            nodes=[{**own, "host": name} for name, own in found.answers.documents.items()],
            unknown_hosts=list(found.answers.problems),
            probes=[found.probe._asdict()],
            findings=[finding._asdict() for finding in found.findings],
        )
    elif form == "nhc":
        render.lines([health.health_line(found.findings, "; ".join(found.summary()))])
    elif form == "prometheus":
        by_node = {name: found.answers.documents.get(name, {}) for name in found.hosts}
        render.lines(health.metrics(by_node, found.findings, label_nodes=True))
    else:
        faults = [finding for finding in found.findings if finding.severity is not Severity.INFO]
        render.lines([*found.summary(), f"MPI {found.probe.name}: {_result(found.probe)}"])
        if faults:
            render.lines([""])
        render.findings(nodes.located(faults), environ)
    return 1 if errors(found.findings) else 0


def _with_health(fields: dict[str, Any], checked: Health) -> dict[str, Any]:
    return {
        **fields,
        "mpilaunch": __version__,
        "mpi": fields["mpi"] and {**fields["mpi"], "sha256": checked.library_digest},
        "leftovers": [{**field, "user": audit.user_name(field["uid"])} for field in fields["leftovers"]],
        "disks": [
            {"path": space.path, "size": space.size, "free": space.free} for space in checked.spaces if space.size
        ],
        "hook_failures": {hook: failures.times for hook, failures in checked.hook_failures.items()},
    }


def _free(found: Report) -> dict[str, int]:
    environ, disks = found.facts.environ, found.facts.disks
    return {path: disks[path].free for path in (environ.get(places.chosen(environ), "/tmp"), SHM) if path in disks}


def _fields(found: Report) -> dict[str, object]:
    used, layout, node = found.library, found.topology, found.node
    return {
        "host": found.facts.host.name,
        "topology": {**layout._asdict(), "devices": [device._asdict() for device in layout.devices]},
        "cpu_quota": node.cpus.quota,
        "hardware": node.hardware,
        "visible_gpus": [gpu.name for gpu in node.gpus or ()],
        "free_bytes": _free(found),
        "mpi": {"vendor": used.vendor, "major": used.major, "library": used.path} if used else None,
        "launcher": found.launcher or None,
        "probes": [probe._asdict() for probe in found.probes],
        "leftovers": list(map(documents.of_item, found.leftovers)),
        "findings": [finding._asdict() for finding in found.findings],
    }


def _devices(devices: list[Device], kind: str) -> str:
    by_place: dict[str, list[str]] = {}
    for device in devices:
        if device.kind == kind:
            by_place.setdefault(device.numa, []).append(device.name.partition("/")[0])
    return "; ".join(f"{' '.join(names)} (NUMA {numa})" for numa, names in by_place.items()) or "none"


def _rows(found: Report, profile_name: str) -> list[tuple[str, str]]:
    layout, node = found.topology, found.node
    counts = {
        "package": layout.packages,
        "NUMA node": layout.numa_nodes,
        "core": layout.cores,
        "thread": layout.threads,
    }
    quota = f", with a quota of {node.cpus.quota:g}" if node.cpus.quota else ""
    size = units.format_size(sum(item.bytes for item in found.leftovers))
    return [
        ("node", f"{found.facts.host.name}, with the profile {profile_name}"),
        ("topology", ", ".join(plural(n, name) for name, n in counts.items()) + f" ({layout.source})"),
        ("own CPUs", layout.binding + quota),
        ("GPUs", _devices(layout.devices, "gpu") + (f"; {len(node.gpus)} visible" if node.gpus is not None else "")),
        ("NICs", _devices(layout.devices, "nic")),
        ("free", ", ".join(f"{units.format_size(free)} in {path}" for path, free in _free(found).items())),
        ("MPI", found.library.label if found.library else "none found"),
        ("launcher", found.launcher or "none found"),
        *((probe.name, _result(probe)) for probe in found.probes),
        ("leftovers", f"{len(found.leftovers)} ({size})" if found.leftovers else "none"),
    ]


def _result(probe: Probe) -> str:
    time = f" in {probe.seconds:.2f} s" if probe.seconds else ""
    return f"{probe.result}{time}: {probe.note}" if probe.note else f"{probe.result}{time}"


class NodesReport(NamedTuple):
    hosts: list[str]
    answers: Answers
    probe: Probe
    findings: list[Finding]

    def summary(self) -> list[str]:
        faults = [finding for finding in self.findings if finding.severity is not Severity.INFO]
        said = {host: ", ".join(finding.message for finding in faults if host in finding.hosts) for host in self.hosts}
        return nodes.summary({host: text or "fine" for host, text in said.items()})


def _survey_nodes(
    routes: dict[str, Allocation], options: list[str], argv: list[str], environ: dict[str, str], profile: Profile
) -> NodesReport:
    seconds = 2 * profile["verify.timeout"] + _OTHER_SECONDS
    answers = nodes.ask(["doctor", *options, "--", *argv], seconds, routes, environ)
    with_mpi = [host for host, document in answers.documents.items() if document["mpi"]]
    try:
        probe, failures = across.examine(with_mpi, argv, environ, profile, lambda step: render.progress(f"{step} ..."))
    finally:
        render.progress("")
    odd = fleet.differences({host: _traits(document) for host, document in answers.documents.items()})
    findings = [*answers.findings(Severity.ERROR), *fleet.merged(failures), *odd]
    return NodesReport(list(routes), answers, probe, weigh(findings, profile.table("rules")))


def _traits(document: Document) -> dict[str, str]:
    """What has to be the same on all nodes of one job. Their hardware need not be."""
    library = document["mpi"]
    return {
        "libmpi": f"{library['library']} (SHA-256 {library['sha256'][:12]})" if library else "none",
        "the launcher": document["launcher"] or "none",
        "mpilaunch": document["mpilaunch"],
    }
