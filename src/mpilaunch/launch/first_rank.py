"""A node's first rank plans for the further ones. Whichever it turns away launches itself in full."""

from __future__ import annotations

import os
import pickle

from mpilaunch.inspection import sibling
from mpilaunch.launch import judge, prepare
from mpilaunch.launch.judge import Judged
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding
from mpilaunch.model.request import Request
from mpilaunch.model.watch import Question
from mpilaunch.supervise import execute, parent
from mpilaunch.supervise.prepared import Admission, Offer
from mpilaunch.system import host
from mpilaunch.system.processes import Process


def offer(request: Request, first: Judged, seat: int, *, has_parent: bool) -> Offer:
    # The clean-up daemon will have another command line and working directory, so these are looked at now.
    own_circumstances = sibling.circumstances(os.getpid())
    path = execute.locate(first.plan.argv[0], first.plan.environ)

    def admit(process: Process) -> Admission | None:
        if sibling.circumstances(process.pid) != own_circumstances:
            return None
        facts = sibling.facts(first.facts, request.profile, process.pid)
        # Rank 0 leads the watch of the whole job, and writes its report.
        if not facts or facts.rank.info.rank == 0:
            return None
        theirs = request._replace(environ=facts.environ)
        judged = judge.from_facts(theirs, facts)
        if judged.plan.argv != first.plan.argv or not _notable(judged.findings) <= _notable(first.findings):
            return None
        prepared = prepare.prepare(facts, judged.plan, request.profile, process.pid)
        orders = {
            "path": path,
            "argv": list(judged.plan.argv),
            "environ": judged.plan.environ,
            "limits": host.by_number(judged.plan.limits),
            "has_parent": has_parent,
            "directories": parent.watched_directories(facts, prepared),
            "launch": pickle.dumps((theirs, judged, prepared.launch)),
        }
        return Admission(theirs, facts, judged.plan, prepared, has_parent, orders)

    question = Question((first.facts.global_job, first.facts.job), allocation=first.facts.allocation.id)
    return Offer(seat, admit, question, first.plan.state_dir)


def _notable(findings: list[Finding]) -> set[tuple[str, Severity]]:
    """A rank with a warning that the first has not given must print it."""
    return {(each.rule, each.severity) for each in findings if each.severity is not Severity.INFO}
