"""Judging many nodes at once: which did not answer, which differ from the rest, and which cannot join them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from mpilaunch import units
from mpilaunch.integrations import host_lists
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.remote_command import Reply
from mpilaunch.model.site import Suspects
from mpilaunch.model.trial import Trial


def grouped(values: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """The hosts that have each value, the largest group first."""
    ranked = Counter(values.values()).most_common()
    return {value: tuple(host for host in values if values[host] == value) for value, _ in ranked}


def unreachable(replies: Mapping[str, Reply], severity: Severity) -> Iterator[Finding]:
    # ssh names the node in its remark, which would keep equal ones apart.
    general = {
        host: f"{reply.problem} {reply.remark}".replace(f" {host} ", " NODE ") for host, reply in replies.items()
    }
    for hosts in grouped(general).values():
        first, fix = replies[hosts[0]], "try `ssh NODE mpilaunch --version`"
        yield finding("node-unreachable", severity, first.problem, first.remark, fix=fix)._replace(hosts=hosts)


def differences(traits: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    """For each host, what should be the same on all. Of equally large groups, the first host's is the usual one."""
    for name in dict.fromkeys(name for own in traits.values() for name in own):
        (usual, most), *odd = grouped({host: own.get(name, "none") for host, own in traits.items()}).items()
        for value, hosts in odd:
            evidence = (f"{host_lists.fold(hosts)}: {value}", f"{host_lists.fold(most)}: {usual}")
            yield finding("node-differs", Severity.WARNING, f"{name} differs", *evidence)._replace(hosts=hosts)


def cannot_join(suspects: Suspects, trial: Trial, total: int) -> Finding:
    if len(suspects.failed_with) == 1:
        message = "MPI cannot be started there"
    elif len(suspects.hosts) == 1:
        message = "MPI fails between it and other nodes"
    else:
        message = "MPI fails between these nodes" + (", and a third would tell which is at fault" if total == 2 else "")
    if trial.status is None:
        outcome = f"did not finish in {units.format_duration(round(trial.seconds))}"
    else:
        outcome = f"ended with status {trial.status}" if trial.status else "did not form one world"
    evidence = (f"MPI_Init and an allreduce on {host_lists.fold(suspects.failed_with)} {outcome}", *trial.remarks[:4])
    return finding("node-cannot-join", Severity.ERROR, message, *evidence)._replace(hosts=suspects.hosts)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Equal findings of several hosts become one, with the first one's evidence."""
    found: dict[tuple[str, Severity, str], Finding] = {}
    for item in findings:
        key = (item.rule, item.severity, item.message)
        first = found.get(key, item)
        found[key] = first._replace(hosts=tuple(dict.fromkeys((*first.hosts, *item.hosts))))
    return list(found.values())
