"""Comparing a job's nodes, by having its own launcher run a short script on each.

Only that launcher can show which variables arrive. If it cannot start the script, its steps are tried one by one.
"""

from __future__ import annotations

import math

from mpilaunch.explain import logs
from mpilaunch.integrations import launchers
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.outcome import Ending
from mpilaunch.model.request import Profile
from mpilaunch.model.watch import Failure
from mpilaunch.state.machine import LocalMachine
from mpilaunch.trial import differences, needs, running, trial_design
from mpilaunch.watch import reach

_LONGEST_JOB = 600  # seconds; one that has run for longer had what it needs to start
_LONGEST_PROBE = 10
# Any other finding has told the cause. Behind these, there may be a difference between the nodes.
_OPEN_QUESTIONS = frozenset(
    """rank-failed node-unreachable no-way-back remote-daemon-missing library-missing mpi-library-missing
    program-not-found module-missing mixed-install nodes-differ torch-env-missing""".split()
)
_UNREPORTED = ("no-way-back", "remote-daemon-missing")


def after_failure(facts: Facts, profile: Profile, ending: Ending, last_words: str) -> list[Finding]:
    launcher, first = launchers.of(facts), ending.first_failure
    if first and first.may_be_launchers:
        first = None
    is_withheld = bool(launcher.withholds_environment(facts.command, facts.environ))
    if not (facts.spans_nodes or is_withheld) or ending.seconds > _LONGEST_JOB or ending.was_interrupted:
        return []
    has_failed_here = first and first.host == facts.host.name and not is_withheld
    if has_failed_here or facts.stalled or not _OPEN_QUESTIONS.issuperset(ending.rules):
        return []
    return compare(facts, profile, last_words, first, ending.began)


def compare(
    facts: Facts, profile: Profile, last_words: str = "", first: Failure | None = None, began: float = math.inf
) -> list[Finding]:
    environ, failed_host = facts.variables(facts.environ), first.host if first else ""
    needed = needs.gather(facts, environ, last_words, first, began)
    designed = trial_design.on_each_node(facts, needs.probe_words(needed), failed_host)
    if not designed:
        return []
    limited = profile.changed({"verify.timeout": min(profile["verify.timeout"], _LONGEST_PROBE)}, "comparison")
    result, output = running.run(facts, designed, limited, tries=1)
    reports = [report for report in needs.reports(output) if failed_host in ("", report.host)]
    libraries = needs.libraries_on_path({name for report in reports for name in report.missing_libraries}, environ)
    found = differences.check(facts, needed, reports, libraries, failed_host)
    logins = launchers.of(facts).logins(facts, LocalMachine(environ))
    # If a rank has failed of itself, the launch has worked; the list may name hosts that the job has not used.
    if result.status != 0 and logins and not first:
        is_unreported = result.status is None or any(finding.rule in _UNREPORTED for finding in logs.in_text(output))
        return reach.check(logins, environ, has_failed_to_report=is_unreported) + found
    return found
