"""What `--nodes` and `--all-users` have in common in `doctor`, `ps` and `clean`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mpilaunch.cli.options import Given, Option
from mpilaunch.doctor import fleet
from mpilaunch.errors import Error
from mpilaunch.integrations import host_lists
from mpilaunch.model import codec
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, weigh
from mpilaunch.model.machine import Allocation, Host
from mpilaunch.model.remote_command import Reply
from mpilaunch.nodes.ask import run_command
from mpilaunch.output import render

OPTION = Option("--nodes", "all|LIST", "on the allocation's nodes, or on 'gpu[01-64]'")
Document = dict[str, Any]


class Answers(NamedTuple):
    documents: dict[str, Document]  # the JSON of each node that answered
    problems: dict[str, Reply]  # and why each other one did not

    def findings(self, silence: Severity) -> list[Finding]:
        """With that severity for a node that did not answer."""
        theirs = [
            codec.decode(Finding, fields)._replace(hosts=(host,))
            for host, document in self.documents.items()
            for fields in document["findings"]
        ]
        return weigh([*fleet.unreachable(self.problems, silence), *fleet.merged(theirs)], {})

    def joined(self, field: str) -> list[Document]:
        """All nodes' lists of that name, with the host in each entry."""
        return [{**entry, "host": host} for host, document in self.documents.items() for entry in document[field]]


def wants_all_users(given: Given, here: Host, command: str) -> bool:
    if "--all-users" in given and here.uid != 0:
        raise Error(f"--all-users is for root; without it, {command} looks at what is yours")
    return "--all-users" in given


def passed_on(given: Given, options: Sequence[Option], but: Iterable[str] = ()) -> list[str]:
    """The options for each node's own command."""
    passed = [option for option in options if option.name in given and option.name not in (OPTION.name, "--json", *but)]
    return [f"{option.name}={given.last(option.name)}" if option.value else option.name for option in passed]


def run(
    words: Sequence[str], seconds: float, routes: Mapping[str, Allocation], environ: Mapping[str, str]
) -> dict[str, Reply]:
    try:
        return run_command(words, seconds, routes, environ, render.progress)
    finally:
        render.progress("")


def ask(words: Sequence[str], seconds: float, routes: Mapping[str, Allocation], environ: Mapping[str, str]) -> Answers:
    """Run a subcommand with --json on each node."""
    answers = Answers({}, {})
    for host, reply in run([words[0], "--json", *words[1:]], seconds, routes, environ).items():
        try:
            answers.documents[host] = json.loads(reply.output)
        except ValueError:
            answers.problems[host] = reply._replace(problem=reply.problem or "its answer cannot be read")
    return answers


def summary(texts: Mapping[str, str]) -> list[str]:
    """One line for each group of nodes of which the same is said, the largest first."""
    groups = fleet.grouped(texts).items()
    return [f"{host_lists.fold(hosts)}{'' if text == 'fine' else ':'} {text}" for text, hosts in groups]


def located(findings: Iterable[Finding]) -> list[Finding]:
    """For people, with the hosts before each message."""
    return [finding._replace(message=f"{host_lists.fold(finding.hosts)}: {finding.message}") for finding in findings]
